//! Finds NCCL and binds the calls that we use. `tests/nccl_abi.c` holds these types to `nccl.h`.
//!
//! cudarc's loader never tries `libnccl.so.2`, the only name in NVIDIA's wheels, and its `nccl`
//! feature would make a program that links the driver link NCCL as well.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, ptr};

use super::NcclId;
use crate::device::cuda::driver::{Driver, static_text};
use crate::device::{DeviceError, Result};

const FILE: &str = "libnccl.so.2";
const PATH_VARIABLE: &str = "SHARDLOCK_NCCL";
/// The oldest whose source we have read. Up to 2.22, NCCL writes to peers' memory that ranks which
/// are threads cannot reach.
const VERSION_MIN: c_int = 22_600;
/// The first version with the whole of [`Config`].
const CONFIG_VERSION: c_uint = 21_700;

pub(super) const IN_PROGRESS: c_int = 7;
pub(super) const UINT8: c_int = 1;
pub(super) const FLOAT32: c_int = 7;
pub(super) const SUM: c_int = 0;

pub(super) type Comm = *mut c_void;
type Pointer = *mut c_void;

/// `ncclConfig_t` as of [`CONFIG_VERSION`]. Later versions take defaults for what they have added.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size_and_ctas: [c_int; 3],
    net_name: *const c_char,
}

impl Config {
    pub(super) const BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: CONFIG_VERSION,
        blocking: 1,
        cluster_size_and_ctas: [c_int::MIN; 3],
        net_name: ptr::null(),
    };
}

macro_rules! bindings {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "the names are NCCL's")]
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        impl Library {
            fn bind(library: libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the type is the header's, and the library is kept beside the pointer.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                    _library: library,
                })
            }
        }
    };
}

bindings! {
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetUniqueId(*mut NcclId) -> c_int;
    fn ncclCommInitRankConfig(*mut Comm, c_int, NcclId, c_int, *mut Config) -> c_int;
    fn ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    fn ncclCommFinalize(Comm) -> c_int;
    fn ncclCommDestroy(Comm) -> c_int;
    fn ncclCommAbort(Comm) -> c_int;
    fn ncclAllGather(Pointer, Pointer, usize, c_int, Comm, Pointer) -> c_int;
    fn ncclReduceScatter(Pointer, Pointer, usize, c_int, c_int, Comm, Pointer) -> c_int;
    fn ncclAllReduce(Pointer, Pointer, usize, c_int, c_int, Comm, Pointer) -> c_int;
    fn ncclBroadcast(Pointer, Pointer, usize, c_int, c_int, Comm, Pointer) -> c_int;
}

impl Library {
    pub(super) fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(DeviceError::clone)
    }

    fn load() -> Result<Self> {
        let unavailable = |reason| DeviceError::Unavailable { library: "NCCL", reason };
        // SAFETY: loading NCCL is harmless, and which file that is is the user's to say.
        let open = |path: PathBuf| unsafe { libloading::Library::new(path.as_os_str()) }.ok();
        let library = match env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => open(path.clone().into())
                .ok_or_else(|| format!("{PATH_VARIABLE}={} cannot be loaded", path.display())),
            // The bare name also finds a copy that PyTorch has loaded already.
            None => open(FILE.into())
                .or_else(|| in_wheels().find_map(open))
                .ok_or_else(|| format!("{FILE} was not found; {}", advice())),
        };
        let too_old = |why| unavailable(format!("{why}; 2.26 or newer is needed: {}", advice()));
        let library = Self::bind(library.map_err(unavailable)?)
            .map_err(|name| too_old(format!("it lacks {name}")))?;
        match library.version()? {
            version if version >= VERSION_MIN => Ok(library),
            version => Err(too_old(format!("it is {}", dotted(version)))),
        }
    }

    pub(super) fn version(&self) -> Result<c_int> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        self.check("ncclGetVersion", unsafe { (self.ncclGetVersion)(&mut version) })?;
        Ok(version)
    }

    /// Accepts success, and work that is still in progress.
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<()> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for every code.
        let text = unsafe { static_text((self.ncclGetErrorString)(code)) };
        let message = format!("{text} (NCCL_DEBUG=WARN shows more)");
        Err(DeviceError::Driver { call, code, message })
    }
}

/// The wheels for CUDA 12 and 13 install the same file, so the wrong one breaks PyTorch.
fn advice() -> String {
    let major = Driver::get().map_or_else(|_| "NN".to_owned(), |driver| driver.major.to_string());
    format!(
        "set {PATH_VARIABLE} to one, or pip install --upgrade nvidia-nccl-cu{major} \
         (beside PyTorch, end the name with the major version in torch.version.cuda)"
    )
}

pub(super) fn dotted(version: c_int) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

/// Where pip would have put NCCL: in the active environment, then beside each folder of programs.
fn in_wheels() -> impl Iterator<Item = PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let programs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let beside = programs.into_iter().filter_map(|bin| bin.parent().map(Path::to_owned));
    let user = env::home_dir().map(|home| home.join(".local"));
    (active.map(PathBuf::from).chain(beside).chain(user))
        .filter(|prefix| prefix.is_absolute())
        .filter_map(|prefix| prefix.join("lib").read_dir().ok())
        .flat_map(|entries| entries.flatten())
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|it| python.path().join(it)))
        .map(|packages| packages.join("nvidia/nccl/lib").join(FILE))
}

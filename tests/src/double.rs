//! Runs programs and tests over the driver double, which stands in for CUDA and NCCL.
//!
//! ```no_run
//! use shardlock_tests::double::Double;
//!
//! // In a test. The closure runs in a child process that sees two fake GPUs.
//! Double::cards(2).run(|driver| {
//!     let before = driver.calls("cuMemcpy");
//!     // ... use `Selection::new(Choice::Cuda, 2, ..)` or `CudaDevice::open(0)` ...
//!     assert_eq!(driver.calls("cuMemcpy"), before);
//! });
//! ```
//!
//! From a shell: `cargo run -p shardlock-tests --bin over-double -- CARDS PROGRAM [ARGUMENT...]`.
#![allow(clippy::expect_used, reason = "a failure here is a failed test")]

use std::ffi::{CString, OsStr, c_char, c_int};
use std::os::unix::fs::symlink;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use libloading::Library;
use shardlock_core::Bytes;
use tempfile::TempDir;

const FILE: &str = "libshardlock_driver_double.so";
const IN_CHILD: &str = "SHARDLOCK_DOUBLE_TEST";

/// A fake machine. Only the processes that it starts see it, and only while it lives.
pub struct Double {
    folder: TempDir,
    settings: Vec<(String, String)>,
}

impl Double {
    /// A machine with `count` GPUs of 80 GiB, which cost RAM only where they are used.
    pub fn cards(count: usize) -> Self {
        let program = env::current_exe().expect("the path of this program");
        let places = [program.with_file_name("deps").join(FILE), program.with_file_name(FILE)];
        let library = places.iter().find(|path| path.exists()).expect("cargo has built the double");
        let folder = TempDir::with_prefix("driver-double-").expect("a temporary folder");
        for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
            symlink(library, folder.path().join(name)).expect("a link to the double");
        }
        Self { folder, settings: Vec::new() }.env("SHARDLOCK_DOUBLE_CARDS", count)
    }

    /// Gives each GPU this much memory.
    #[must_use]
    pub fn memory(self, each: Bytes) -> Self {
        self.env("SHARDLOCK_DOUBLE_BYTES", each.0)
    }

    /// Puts a library that is no driver under the name `libcuda.so`, as a toolkit's stubs folder does.
    #[must_use]
    pub fn with_stub(self, library: &str) -> Self {
        let name = self.folder.path().join("libcuda.so");
        fs::remove_file(&name).and_then(|()| symlink(library, name)).expect("a link to the stub");
        self
    }

    /// Sets a variable in the processes that it starts.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// A command whose process, and all that it starts, finds the double in place of any driver.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = self.folder.path().as_os_str().to_owned();
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            path.extend([":".as_ref(), rest.as_os_str()]);
        }
        let mut command = Command::new(program);
        command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("SHARDLOCK_NCCL");
        command.env("LD_LIBRARY_PATH", path).env("SHARDLOCK_DOUBLE_DIR", self.folder.path());
        command.envs(self.settings.iter().cloned());
        command
    }

    /// Starts the calling test again over the double, where this call runs `body`. Use it once in
    /// a test, as its last statement.
    pub fn run(self, body: impl FnOnce(&Driver)) {
        self.in_children(1, |_| Vec::new(), body);
    }

    /// The same in `size` processes side by side, with the variables that torchrun would set.
    pub fn run_ranks(self, size: usize, body: impl FnOnce(&Driver)) {
        let probe = std::net::TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
        let port = usize::from(probe.expect("a free port").port());
        let variables = |rank| {
            let sizes = [("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size)];
            [&[("RANK", rank), ("LOCAL_RANK", rank), ("SHARDLOCK_PORT", port)], &sizes[..]].concat()
        };
        self.in_children(size, variables, body);
    }

    fn in_children(
        self,
        count: usize,
        variables: impl Fn(usize) -> Vec<(&'static str, usize)>,
        body: impl FnOnce(&Driver),
    ) {
        if env::var_os(IN_CHILD).is_some() {
            drop(self);
            return body(&Driver::open());
        }
        let test = thread::current().name().expect("the test's own thread").to_owned();
        let start = |index| {
            let mut command = self.command(env::current_exe().expect("the path of this program"));
            command
                .args([&test, "--exact", "--include-ignored", "--show-output"])
                .env(IN_CHILD, "1");
            command.envs(variables(index).into_iter().map(|(name, it)| (name, it.to_string())));
            command.stdout(Stdio::piped()).spawn().expect("a child process")
        };
        let children: Vec<Child> = (0..count).map(start).collect();
        let mut failures = String::new();
        for child in children {
            let output = child.wait_with_output().expect("the child's output");
            let text = String::from_utf8_lossy(&output.stdout);
            print!("{text}");
            // A name that matched no test would succeed as well.
            if !(output.status.success() && text.contains(" 1 passed")) {
                failures += &format!("over the double, {}:\n{text}", output.status);
            }
        }
        assert!(failures.is_empty(), "{failures}");
    }
}

/// The double's counters and faults, from inside a process that runs over it.
///
/// Calls are chosen by how their names begin: `"cuMemcpy"`, `"cuLaunchKernel"`, `"nccl"`, `""`.
pub struct Driver(Library);

#[allow(unsafe_code, reason = "the double is a C library")]
impl Driver {
    /// In a process that [`Double::command`] has started.
    pub fn open() -> Self {
        // SAFETY: the library path leads to the double, whose loading runs nothing.
        Self(unsafe { Library::new("libcuda.so.1") }.expect("the double"))
    }

    /// How many such calls there have been.
    pub fn calls(&self, prefix: &str) -> u64 {
        self.ask("shardlock_double_calls", prefix)
    }

    /// The memory in use on a GPU, by all ranks. It includes a granule for each open device,
    /// and the buffers of each NCCL group.
    pub fn used(&self, card: usize) -> Bytes {
        Bytes(self.gauge(&format!("GPU {card}")))
    }

    /// The most that [`used`](Self::used) has been since this was last called.
    pub fn take_peak(&self, card: usize) -> Bytes {
        Bytes(self.ask("shardlock_double_take_peak", &format!("GPU {card}")))
    }

    /// The pinned memory that is allocated.
    pub fn pinned(&self) -> Bytes {
        Bytes(self.gauge("pinned"))
    }

    /// The bytes of all the copies that have run.
    pub fn copied(&self) -> Bytes {
        Bytes(self.gauge("copied"))
    }

    /// The bytes that kernels were to read or write over the host link.
    pub fn crossed_in_kernels(&self) -> Bytes {
        Bytes(self.gauge("crossed in kernels"))
    }

    /// How often work has been queued, or memory unmapped, that could race with earlier work.
    pub fn races(&self) -> u64 {
        self.gauge("races")
    }

    /// How many primary contexts have been made, counting those that were destroyed again.
    pub fn contexts_made(&self) -> u64 {
        self.gauge("contexts made")
    }

    /// How many threads NCCL would have started to launch its calls.
    pub fn nccl_threads(&self) -> u64 {
        self.gauge("nccl threads")
    }

    /// How long `work` holds the calling thread, on the virtual clock.
    pub fn time(&self, work: impl FnOnce()) -> Duration {
        // SAFETY: this is the type that the double gives it.
        let now = unsafe { self.0.get::<extern "C" fn() -> u64>("shardlock_double_now") };
        let now = now.expect("the double");
        let start = now();
        work();
        Duration::from_nanos(now() - start)
    }

    /// The virtual time of all the work so far on all GPUs, of one kind: `"upload"`, `"download"`,
    /// `"kernels"`, `"nvlink"` or `"mapping"`.
    pub fn busy(&self, with: &str) -> Duration {
        Duration::from_nanos(self.gauge(&format!("busy with {with}")))
    }

    /// Queues a kernel of a trainer's, which does nothing but take `duration`, on a native stream.
    pub fn compute(&self, stream: u64, duration: Duration) {
        type Compute = extern "C" fn(u64, u64) -> c_int;
        // SAFETY: this is the type that the double gives it.
        let compute = unsafe { self.0.get::<Compute>("shardlock_double_compute") };
        assert_eq!(compute.expect("the double")(stream, duration.as_nanos() as u64), 0);
    }

    /// Makes every later call on a GPU fail with `code`, as a hardware fault does.
    pub fn poison(&self, card: c_int, code: c_int) {
        // SAFETY: this is the type that the double gives it.
        let poison =
            unsafe { self.0.get::<extern "C" fn(c_int, c_int)>("shardlock_double_poison") };
        poison.expect("the double")(card, code);
    }

    /// How many objects of any kind have been made and not freed.
    pub fn handles(&self) -> u64 {
        self.gauge("handles")
    }

    /// How many calls have been made to fail, or ignored.
    pub fn injected(&self) -> u64 {
        self.gauge("injected")
    }

    /// Lets `skip` more such calls through, then fails `count`. Calls that free never fail.
    pub fn fail(&self, prefix: &str, skip: u64, count: u64) {
        self.spoil(prefix, skip, count, false);
    }

    /// Lets `skip` more such calls through, then has one do nothing and report success.
    pub fn ignore(&self, prefix: &str, skip: u64) {
        self.spoil(prefix, skip, 1, true);
    }

    /// Lets `skip` more stream waits through, then counts [`races`](Self::races) as if the next had
    /// not been made. It is still obeyed, so that the ranks of a collective do not hang.
    pub fn overlook_wait(&self, skip: u64) {
        // SAFETY: this is the type that the double gives it.
        let overlook =
            unsafe { self.0.get::<extern "C" fn(u64)>("shardlock_double_overlook_wait") };
        overlook.expect("the double")(skip);
    }

    /// Spoils no more calls.
    pub fn heal(&self) {
        self.fail("", 0, 0);
    }

    fn gauge(&self, name: &str) -> u64 {
        self.ask("shardlock_double_gauge", name)
    }

    fn ask(&self, function: &str, name: &str) -> u64 {
        type Ask = unsafe extern "C" fn(*const c_char) -> u64;
        let name = CString::new(name).expect("a name");
        // SAFETY: this is the type that the double gives all three such functions.
        unsafe { self.0.get::<Ask>(function).expect("the double")(name.as_ptr()) }
    }

    fn spoil(&self, prefix: &str, skip: u64, count: u64, silent: bool) {
        type Spoil = unsafe extern "C" fn(*const c_char, u64, u64, bool);
        let prefix = CString::new(prefix).expect("a name");
        // SAFETY: this is the type that the double gives it.
        unsafe {
            let spoil = self.0.get::<Spoil>("shardlock_double_spoil").expect("the double");
            spoil(prefix.as_ptr(), skip, count, silent);
        }
    }
}

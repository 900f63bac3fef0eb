//! Which backend runs ranks that are threads, and why.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardlock_core::Bytes;

use super::{Rank, driver_double};
use crate::collectives::{InProcess, Nccl, NcclId};
use crate::device::cuda::driver::Driver;
use crate::device::error::require;
use crate::device::{Backend, Card, CudaDevice, Device, DeviceError, HostDevice, Result};
use crate::threads::on_threads;

/// The most ranks that run as threads of one process.
pub const THREADS_MAX: usize = 1024;

/// Which backend the user wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Choice {
    /// CUDA if it works and the job fits, and otherwise the host.
    #[default]
    Auto,
    /// CUDA or an error.
    Cuda,
    /// The host, without looking for a driver.
    Host,
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "host" => Ok(Self::Host),
            _ => Err(format!("there is no backend {text:?}; choose auto, cuda or host")),
        }
    }
}

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Transport {
    /// By copies within one GPU, or within host memory.
    InProcess,
    /// By NCCL, with a GPU each.
    Nccl,
}

/// A backend for some number of ranks. It prints as one line that says which and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Selection {
    /// The backend.
    pub backend: Backend,
    /// How the ranks communicate.
    pub transport: Transport,
    /// How many ranks there are.
    pub ranks: usize,
    /// The [`Card::granule`] that they will have.
    pub granule: Bytes,
    /// Why it was chosen.
    pub reason: String,
    /// The marker of the driver double, when that stands in for CUDA.
    pub double: Option<String>,
}

impl Selection {
    /// Chooses for `ranks` threads that each `need` so much GPU memory.
    ///
    /// CUDA uses NCCL when there is a GPU for each of several ranks, and otherwise puts them all on
    /// GPU 0. Only [`Choice::Auto`] looks at `need`.
    pub fn new(choice: Choice, ranks: usize, need: Bytes) -> Result<Self> {
        let holds = (1..=THREADS_MAX).contains(&ranks);
        require(holds, "choosing a backend", "one process runs from 1 to 1024 ranks")?;
        match choice {
            Choice::Host => Ok(Self::host(ranks, "it was asked for".to_owned())),
            Choice::Cuda => Self::cuda(ranks, Bytes::ZERO),
            Choice::Auto => {
                Self::cuda(ranks, need).or_else(|why| Ok(Self::host(ranks, why.to_string())))
            }
        }
    }

    /// Opens every rank, each with a GPU of `capacity`.
    pub fn open(&self, capacity: Bytes, timeout: Duration) -> Result<Vec<Rank>> {
        let size = self.ranks;
        if self.transport == Transport::Nccl {
            let id = NcclId::generate()?;
            return on_threads(0..size, |rank| Rank::join(id, rank, size, rank, capacity, timeout));
        }
        let open = |group| {
            let card = match self.backend {
                Backend::Cuda => Card::new(CudaDevice::open(0)?, capacity),
                Backend::Host => Card::new(HostDevice::shared_by(size), capacity),
            };
            Ok(Rank { card, group: Box::new(group) })
        };
        InProcess::group(size, timeout).into_iter().map(open).collect()
    }

    fn host(ranks: usize, reason: String) -> Self {
        let backend = Backend::Host;
        let granule = HostDevice::new().describe().granule;
        Self { backend, transport: Transport::InProcess, ranks, granule, reason, double: None }
    }

    fn cuda(ranks: usize, need: Bytes) -> Result<Self> {
        let cards = Driver::get()?.cards;
        let first = CudaDevice::open(0)?;
        let name = first.describe().name;
        let granule = first.describe().granule;
        let shared =
            |why| (Transport::InProcess, format!("{ranks} ranks share GPU 0 ({name}): {why}"));
        let (transport, reason) = match ranks {
            1 => (Transport::InProcess, format!("one rank on GPU 0 ({name})")),
            _ if cards < ranks => shared(format!("NCCL needs {ranks} GPUs and sees {cards}")),
            _ => match Nccl::version() {
                Ok(nccl) => (Transport::Nccl, format!("{ranks} GPUs ({name}) on NCCL {nccl}")),
                Err(error) => shared(error.to_string()),
            },
        };
        if transport == Transport::Nccl {
            (0..ranks).try_for_each(|ordinal| has_room(&CudaDevice::open(ordinal)?, need))?;
        } else {
            has_room(&first, need * ranks as u64)?;
        }
        let double = driver_double().map(str::to_owned);
        Ok(Self { backend: Backend::Cuda, transport, ranks, granule, reason, double })
    }
}

fn has_room(device: &CudaDevice, need: Bytes) -> Result<()> {
    match device.driver_free()? {
        Some(free) if free < need => {
            let reason =
                format!("GPU {} has {free} free and needs {need}", device.describe().ordinal);
            Err(DeviceError::Unavailable { library: "CUDA", reason })
        }
        _ => Ok(()),
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.backend, self.reason)?;
        self.double.iter().try_for_each(|marker| write!(f, " [{marker}]"))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InProcess => "in-process",
            Self::Nccl => "NCCL",
        })
    }
}

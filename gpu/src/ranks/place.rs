//! A process's place in a launch, from the variables that launchers set.

use std::str::FromStr;

use crate::device::{DeviceError, Result};

/// What started the processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// `torchrun`, or anything that sets `RANK` and `WORLD_SIZE` as it does.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpirun` of MPICH or Intel MPI.
    Hydra,
    /// Slurm's `srun`.
    Slurm,
}

/// The variables for the rank, the number of ranks, and the rank within the node. Launchers that
/// can run inside another come first. A batch script has `SLURM_NTASKS` too, but is no launch.
const VARIABLES: [(Launcher, [&str; 3]); 4] = [
    (Launcher::Torchrun, ["RANK", "WORLD_SIZE", "LOCAL_RANK"]),
    (
        Launcher::OpenMpi,
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ),
    (Launcher::Hydra, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"]),
    (Launcher::Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]),
];

/// Variables that tell one launch from another, and are the same on all its ranks.
const IDENTITY: [&str; 3] = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID"];

/// torchrun's own default.
const MASTER_PORT_DEFAULT: u64 = 29_500;

/// Where one process stands among those of a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// What started it.
    pub launcher: Launcher,
    /// Its index among all the processes.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Its index on its node.
    pub local_rank: usize,
    /// Rank 0's node, unless every rank is on this one.
    pub host: Option<String>,
    /// Where rank 0 hands out NCCL's id: `SHARDLOCK_PORT`, or a port derived from `MASTER_PORT`,
    /// which torchrun occupies itself.
    pub port: u16,
    pub(super) identity: String,
}

impl Place {
    /// This process's place, or `None` if no launcher started it.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// The same, with the variables that `get` gives.
    pub fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let get = |name: &str| Some(get(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let env = Variables(&get);
        // Slurm's own MPI plugin sets `PMI_RANK` as well, without Hydra's local rank.
        let is_present = |(launcher, [rank, size, local]): &(Launcher, [&str; 3])| {
            get(rank).and(get(size)).is_some()
                && (*launcher != Launcher::Hydra || get(local).is_some())
        };
        let Some((launcher, names)) = VARIABLES.into_iter().find(is_present) else {
            return Ok(None);
        };
        let [rank, size, local_rank] = names.map(|name| env.required(name));
        let rank = rank?;
        let size = size?;
        if rank >= size {
            let [rank_name, size_name, _] = names;
            return Err(DeviceError::Launch(format!(
                "{rank_name}={rank} is not below {size_name}={size}"
            )));
        }
        let local_rank = if size == 1 { local_rank.unwrap_or(0) } else { local_rank? };
        let host = if env.is_one_node(launcher, size)? { None } else { Some(env.host()?) };
        let identity = IDENTITY.map(|name| get(name).unwrap_or_default()).join(" ");
        Ok(Some(Self { launcher, rank, size, local_rank, host, port: env.port()?, identity }))
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let bad = |text| DeviceError::Launch(format!("{name}={text:?} is not a number in range"));
        self.0(name).map(|text| text.parse().map_err(|_| bad(text))).transpose()
    }

    fn required(&self, name: &str) -> Result<usize> {
        self.number(name)?.ok_or_else(|| DeviceError::Launch(format!("{name} is not set")))
    }

    fn is_one_node(&self, launcher: Launcher, size: usize) -> Result<bool> {
        let (name, on_one_node) = match launcher {
            Launcher::Torchrun => ("LOCAL_WORLD_SIZE", size),
            Launcher::OpenMpi => ("OMPI_COMM_WORLD_LOCAL_SIZE", size),
            Launcher::Hydra => ("MPI_LOCALNRANKS", size),
            Launcher::Slurm => ("SLURM_STEP_NUM_NODES", 1),
        };
        Ok(size == 1 || self.number(name)? == Some(on_one_node))
    }

    fn host(&self) -> Result<String> {
        let from_slurm = || self.0("SLURM_STEP_NODELIST").map(|list| first_node(&list));
        let missing = || DeviceError::Launch("set MASTER_ADDR to the node of rank 0".to_owned());
        self.0("MASTER_ADDR").or_else(from_slurm).ok_or_else(missing)
    }

    fn port(&self) -> Result<u16> {
        if let Some(port) = self.number::<std::num::NonZeroU16>("SHARDLOCK_PORT")? {
            return Ok(port.get());
        }
        let job = match self.number::<u16>("MASTER_PORT")? {
            Some(port) => port.into(),
            None => self.number("SLURM_JOB_ID")?.unwrap_or(MASTER_PORT_DEFAULT),
        };
        // Jobs share nodes, so each needs a port of its own. These lie below 29500 and its
        // neighbours, which people give their jobs, and below those of outgoing connections.
        Ok(20_000 + (job % 9_000) as u16)
    }
}

/// The first name in a Slurm list such as `rack[1-2]-gpu[07,09-12],spare`.
fn first_node(list: &str) -> String {
    let mut name = String::new();
    let mut in_brackets = false;
    let mut past_first = false;
    for letter in list.chars() {
        match letter {
            '[' | ']' => (in_brackets, past_first) = (letter == '[', false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => name.push(letter),
        }
    }
    name
}

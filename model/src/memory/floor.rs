//! What a process holds on a GPU that no tensor accounts for.

use shardlock_core::Bytes;

/// The least and the most that public reports show. It depends on the GPU, the driver and the
/// libraries, so it is never one number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Floor {
    /// The least.
    pub low: Bytes,
    /// The most.
    pub high: Bytes,
}

impl Floor {
    /// A process's CUDA context and loaded kernels.
    ///
    /// Low: a sleeping vLLM engine at about 0.7 GB (NVIDIA-NeMo/RL issue 33). High: an
    /// offloaded FSDP trainer at 796 MiB (SkyRL pull request 2051).
    const CONTEXT: Self = Self { low: Bytes(700_000_000), high: Bytes::mib(796) };

    /// The least that a context holds before it has run any kernel.
    pub(crate) const FRESH_CONTEXT: Bytes = Bytes::mib(256);

    /// NCCL's buffers in a process with peers.
    ///
    /// Low: what RLVRAMBench's A100s hold beyond two contexts and the graphs, rounded down
    /// (`docs/accuracy.md`). High: 958 MiB for an engine with tensor and expert parallelism (vLLM
    /// pull request 46234).
    pub(crate) const COMMUNICATORS: Self = Self { low: Bytes::mib(400), high: Bytes::mib(958) };

    /// cuBLAS's workspaces, which PyTorch allocates for the forward's thread and for autograd's.
    /// Each is 8 MiB before Hopper, and 32 MiB with 1 MiB for cuBLASLt from then on.
    pub const WORKSPACES: Self = Self { low: Bytes::mib(16), high: Bytes::mib(66) };

    /// The CUDA graphs of an engine of unknown version, which stay through sleep.
    ///
    /// Low: 0.45 GiB (NVIDIA-NeMo/RL pull request 3280). High: 1.4 GiB (vLLM issue 47654).
    pub const GRAPHS: Self = Self { low: Bytes::mib(461), high: Bytes(1_503_657_984) };

    /// A process in a group of `ranks`: its CUDA context, and with peers NCCL's buffers.
    pub fn process(ranks: u32) -> Self {
        match ranks {
            0 | 1 => Self::CONTEXT,
            2..=4 => Self::CONTEXT + Self::COMMUNICATORS,
            // A whole node has more channels, and several nodes have network buffers as well.
            _ => Self::CONTEXT + Self::COMMUNICATORS + Self::COMMUNICATORS.at_high_end(),
        }
    }

    /// The same, for what may not be there at all.
    pub(crate) const fn at_high_end(self) -> Self {
        Self { low: Bytes::ZERO, ..self }
    }
}

impl std::ops::Add for Floor {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { low: self.low + other.low, high: self.high + other.high }
    }
}

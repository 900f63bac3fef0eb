//! candle's device, and how its work is ordered against the executor's.
//!
//! On the CPU, every call has finished when it returns. On CUDA, candle has one stream, on which it
//! allocates, computes and frees. The executor's work on a tensor waits for that stream, and the
//! stream then waits for the work. So a tensor may be dropped at once, and the host never waits.

use candle_core::Device;
use shardlock_gpu::Pass;
use shardlock_gpu::device::{Backend, Card, DeviceError, ForeignStream, Piece, Span, Stream};

use crate::error::{Result, invalid};

/// One rank's device, as candle and the executor each see it.
#[derive(Clone)]
pub(crate) struct Compute {
    pub device: Device,
    pub card: Card,
    /// candle's stream, which `device` keeps alive.
    stream: Option<ForeignStream>,
}

impl Compute {
    pub(crate) fn new(card: &Card) -> Result<Self> {
        let device = match card.description().backend {
            Backend::Host => Device::Cpu,
            // candle's default is a stream for each thread, and a worker may change threads.
            Backend::Cuda => Device::new_cuda_with_stream(card.description().ordinal)?,
            other => return invalid(format!("the worker cannot compute on {other}")),
        };
        let stream = match &device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Some(crate::cuda::take_over_ordering(device)),
            _ => None,
        };
        Ok(Self { device, card: card.clone(), stream })
    }

    /// Runs `work`, during which candle reuses the memory that it frees. Afterwards all of it goes
    /// back to the driver, since the ledger then counts it as free, and a wake may need it.
    pub(crate) fn with_working_memory<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            let mut pool = crate::cuda::KeptPool::new(device)?;
            let outcome = work();
            let released = pool.release();
            return outcome.and_then(|result| released.map(|()| result));
        }
        work()
    }

    /// Orders the gathers and reductions of `pass` against candle's work.
    pub(crate) fn order(&self, pass: &mut Pass<'_>) {
        if let Some(stream) = self.stream {
            pass.order_with(stream);
        }
    }

    /// Copies to or from a tensor.
    pub(crate) fn copy(&self, from: Span<'_>, to: Span<'_>) -> Result<()> {
        self.copy_each(&[(from, to)])
    }

    /// Copies the first span of each pair to the second.
    pub(crate) fn copy_each(&self, pairs: &[(Span<'_>, Span<'_>)]) -> Result<()> {
        self.in_order(|| {
            pairs.iter().try_for_each(|&(from, to)| self.card.copy(Stream::Compute, from, to))
        })
    }

    /// Copies strided pieces to or from tensors.
    pub(crate) fn copy_pieces(&self, pieces: &[Piece<'_>]) -> Result<()> {
        self.in_order(|| self.card.convert(Stream::Compute, pieces))
    }

    /// Puts what `queue` adds to the compute stream between candle's earlier and later work.
    fn in_order(&self, queue: impl FnOnce() -> Result<(), DeviceError>) -> Result<()> {
        let Some(stream) = self.stream else {
            return Ok(queue().and(self.card.synchronize(Stream::Compute))?);
        };
        self.card.wait_for_foreign(Stream::Compute, stream)?;
        let ordered = queue().and_then(|()| self.card.signal_foreign(Stream::Compute, stream));
        if ordered.is_err() {
            // Some of the work may be queued, and the caller is about to free its tensors.
            let _ = self.card.synchronize(Stream::Compute);
        }
        Ok(ordered?)
    }
}

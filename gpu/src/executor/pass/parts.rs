//! Work on a part where it lies, with no gather: an engine's buffers, and a declared phase's parts.

use shardlock_core::{Access, Change, PartId};

use super::{Pass, writes};
use crate::device::{Span, Stream};
use crate::error::{Result, invalid};
use crate::executor::link::Region;
use crate::executor::store::PartCopy;
use crate::executor::training::Window;
use crate::executor::window::{Operand, sweep};

impl<'a> Pass<'a> {
    /// The buffer of a part that the transition uses, such as an engine's weights or KV pool.
    /// [`Executor::layout`](crate::Executor::layout) says what is where. Write it only if the transition does.
    pub fn resident(&self, part: PartId) -> Result<Span<'a>> {
        self.change_on_gpu(part)?;
        match self.stores.get(part)?.shard()?.region {
            Region::Card(span) => Ok(span),
            Region::Host { .. } => {
                invalid("that part is not on the GPU; if it is streamed, use `for_each_window`")
            }
        }
    }

    /// Shows this rank's shard of a part that a declared phase names to `visit`, on the GPU.
    ///
    /// A resident part is one window. A streamed part is uploaded a window at a time, and goes back
    /// to the host if the phase writes it. Queue the work on [`Stream::Compute`].
    pub fn for_each_window(
        &mut self,
        part: PartId,
        mut visit: impl FnMut(&Window<'_>, Span<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_written = writes(self.change_on_gpu(part)?);
        let PartCopy { layout, rank, region } = self.stores.get(part)?.shard()?;
        let dtype = layout.dtype();
        let operand = Operand { region, dtype, is_new: false, is_written };
        let elements = region.len() / dtype.width();
        let swept = self.follow_trainer().and_then(|()| {
            // The windows of the part before this one may still be in use.
            self.link.card.follow(Stream::Upload, Stream::Compute)?;
            sweep(self.link, elements, [operand], self.buckets, |offsets, [span]| {
                visit(&Window { layout, rank, offsets }, span)
            })
        });
        swept.inspect_err(|error| self.fail(error))
    }

    /// Shows this rank's host copy of one of a declared phase's `host_reads` to `visit`, piece by
    /// piece. After `load`, that is a whole copy, which only the ranks that loaded it have.
    pub fn read_host_copy(
        &self,
        part: PartId,
        mut visit: impl FnMut(&Window<'_>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.change_of(part)?.access != Access::ReadHost {
            return invalid("that part is not among the `host_reads` of this phase");
        }
        let store = self.stores.get(part)?;
        let Some(PartCopy { layout, rank, region: Region::Host { bytes, .. } }) =
            store.on_host().or(store.whole_on_host())
        else {
            return Ok(());
        };
        let width = layout.dtype().width();
        bytes.read(0..bytes.len(), |start, piece| {
            let offsets = start / width..(start + piece.len() as u64) / width;
            visit(&Window { layout, rank, offsets }, piece)
        })
    }

    fn change_on_gpu(&self, part: PartId) -> Result<&'a Change> {
        let change = self.change_of(part)?;
        if change.access == Access::ReadHost {
            return invalid("this phase reads the host copy of that part; use `read_host_copy`");
        }
        Ok(change)
    }

    fn change_of(&self, part: PartId) -> Result<&'a Change> {
        match self.changes.iter().find(|change| change.part == part) {
            Some(change) => Ok(change),
            None => invalid("this transition does not use that part on this rank"),
        }
    }
}

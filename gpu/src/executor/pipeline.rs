//! Fills, exchanges and drains a series of buckets, so that neighbouring buckets overlap.
//!
//! Two buckets take turns, and the collectives have a stream to themselves. Nothing here waits on
//! the CPU, so with NCCL a whole series is queued at once:
//!
//! ```text
//! compute stream:   fill 0  fill 1  .......  drain 0  fill 2  drain 1  .......  drain 2
//! exchange stream:          exchange 0 ....  exchange 1 ....  exchange 2 .....
//! ```
//!
//! Buckets that come from the host are filled on the upload stream instead. Either way the compute
//! stream ends up after all of it, so waiting for that stream is enough.

use super::link::Link;
use super::peers::{FirstError, Group, Peers};
use crate::collectives::Call;
use crate::device::{Event, Span, Stream};
use crate::error::Result;

/// Nothing else uses the download stream while buckets are exchanged.
const EXCHANGE: Stream = Stream::Download;

/// What happens to each bucket of a series.
pub(super) trait Stages<'a> {
    type Bucket;

    /// The stream that [`fill`](Self::fill) works on.
    fn filler(&self) -> Stream;

    fn fill(&self, link: &Link, bucket: &Self::Bucket) -> Result<()>;

    /// The collectives that it goes through, in order.
    fn exchanges(&self, bucket: &Self::Bucket) -> Result<Vec<(Group, Call, Span<'a>)>>;

    /// Reads it, on the compute stream.
    fn drain(&self, link: &Link, bucket: &Self::Bucket) -> Result<()>;
}

/// Queues all of `buckets`. Each lies in the same memory as the one two before it.
pub(super) fn run<'a, S: Stages<'a>>(
    stages: &S,
    buckets: &[S::Bucket],
    link: &Link,
    peers: &mut Peers,
) -> Result<()> {
    let card = &link.card;
    let filler = stages.filler();
    let fill = |index: usize| -> Result<Option<Event>> {
        let Some(bucket) = buckets.get(index) else { return Ok(None) };
        card.follow(filler, Stream::Compute)?;
        stages.fill(link, bucket)?;
        Ok(Some(card.record(filler)?))
    };
    let mut first_error = FirstError::default();
    let mut filled = None;
    first_error.attempt(|| fill(0).map(|event| filled = event));
    for (index, bucket) in buckets.iter().enumerate() {
        let mut exchanges = stages.exchanges(bucket)?;
        exchanges.retain(|&(group, ..)| group != Group::ALONE);
        let reader = if exchanges.is_empty() { Stream::Compute } else { EXCHANGE };
        first_error.attempt(|| {
            if let Some(filled) = &filled {
                card.follow_event(reader, filled)?;
            }
            fill(index + 1).map(|event| filled = event)
        });
        for (group, call, span) in exchanges {
            first_error.regardless(card, || peers.queue(group, call, EXCHANGE, span));
        }
        first_error.attempt(|| {
            card.follow(Stream::Compute, reader)?;
            stages.drain(link, bucket)
        });
    }
    first_error.end()
}

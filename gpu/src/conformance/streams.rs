//! Checks of ordering. On a device that runs work late, each fails if a wait is lost.

use bytemuck::cast_slice;
use shardlock_core::Bytes;
use shardlock_model::Dtype;

use super::{CardCheck, CheckResult, download, noise, refused, same_bits, upload};
use crate::device::{Card, DeviceError, ForeignStream, Piece, Span, Stream};

pub(super) const CHECKS: &[CardCheck] = &[
    ("events order a pipeline of three streams", pipeline),
    ("one arena carries copies in both directions at once", both_directions),
    ("work that could race is refused", races_are_refused),
    ("a buffer outlasts the work on it", outlasts_its_work),
    ("foreign memory is ordered against a foreign stream", foreign_stream),
];

const COUNT: usize = 50_000;
const LEN: u64 = 4 * COUNT as u64;

/// Streams four chunks through one slot, which each upload reuses once the slot has been read.
fn pipeline(card: &Card) -> CheckResult {
    let values = noise(2, 4 * COUNT);
    let arena = card.pin(Bytes(8 * LEN))?;
    let slot = card.alloc(Bytes(LEN))?;
    let sums = upload(card, &values)?;
    arena.write(0..4 * LEN)?.copy_from_slice(cast_slice(&values));
    for chunk in 0..4 {
        let range = chunk * LEN..(chunk + 1) * LEN;
        let out = (chunk + 4) * LEN..(chunk + 5) * LEN;
        card.copy(Stream::Upload, arena.span(range.clone())?, slot.all())?;
        card.wait(Stream::Compute, &card.record(Stream::Upload)?)?;
        let sum = sums.span(range)?;
        let piece = Piece::new(slot.all().floats(Dtype::F32), sum.floats(Dtype::F32));
        card.accumulate(Stream::Compute, &[piece], 1.0)?;
        let computed = card.record(Stream::Compute)?;
        card.wait(Stream::Upload, &computed)?;
        card.wait(Stream::Download, &computed)?;
        card.copy(Stream::Download, sum, arena.span(out)?)?;
    }
    card.record(Stream::Download)?.synchronize()?;
    let doubled: Vec<_> = values.iter().map(|value| value + value).collect();
    same_bits("results", cast_slice(&arena.read(4 * LEN..8 * LEN)?), &doubled)
}

fn both_directions(card: &Card) -> CheckResult {
    let leaving = noise(3, COUNT);
    let arriving = noise(4, COUNT);
    let old = upload(card, &leaving)?;
    let new = card.alloc(Bytes(LEN))?;
    let arena = card.pin(Bytes(2 * LEN))?;
    card.copy(Stream::Download, old.all(), arena.span(0..LEN)?)?;
    arena.write(LEN..2 * LEN)?.copy_from_slice(cast_slice(&arriving));
    card.copy(Stream::Upload, arena.span(LEN..2 * LEN)?, new.all())?;
    let left = card.record(Stream::Download)?;
    while !left.is_reached()? {
        std::thread::yield_now();
    }
    same_bits("offloaded", cast_slice(&arena.read(0..LEN)?), &leaving)?;
    card.synchronize_all()?;
    same_bits("onloaded", &download(card, new.all())?, &arriving)
}

fn races_are_refused(card: &Card) -> CheckResult {
    let unordered = |e: &_| matches!(e, DeviceError::Unordered { .. });
    let busy = |e: &_| matches!(e, DeviceError::Busy { .. });
    let buffer = card.alloc(Bytes(8))?;
    let arena = card.pin(Bytes(8))?;
    let too_early = card.record(Stream::Compute)?;
    card.zero(Stream::Compute, buffer.all())?;
    let offload = || card.copy(Stream::Download, buffer.all(), arena.all());
    card.wait(Stream::Download, &too_early)?;
    refused("a read after a write", offload(), unordered)?;
    card.wait(Stream::Download, &card.record(Stream::Compute)?)?;
    offload()?;
    refused("a write after a read", card.zero(Stream::Compute, buffer.span(7..8)?), unordered)?;
    refused("a CPU read under a copy", arena.read(0..1), unordered)?;
    card.synchronize(Stream::Download)?;
    let reading = arena.read(0..1)?;
    refused("a copy under a CPU read", offload(), busy)?;
    refused("a CPU write under a CPU read", arena.write(0..8), busy)?;
    same_bits("byte", &reading, &[0])
}

fn outlasts_its_work(card: &Card) -> CheckResult {
    let values = noise(5, COUNT);
    let source = upload(card, &values)?;
    let arena = card.pin(Bytes(LEN))?;
    card.copy(Stream::Download, source.all(), arena.all())?;
    drop(source);
    let target = card.alloc(Bytes(LEN))?;
    card.copy(Stream::Upload, arena.all(), target.all())?;
    drop(arena);
    same_bits("contents", &download(card, target.all())?, &values)
}

/// The upload stream plays the embedder, on memory whose owner the `Card` is not told.
#[allow(unsafe_code, reason = "it stands in for an embedder")]
fn foreign_stream(card: &Card) -> CheckResult {
    let values = noise(6, COUNT);
    let source = upload(card, &values)?;
    let tensor = card.alloc(Bytes(2 * LEN))?;
    let ours = card.alloc(Bytes(LEN))?;
    let result = card.alloc(Bytes(LEN))?;
    // SAFETY: the GPU's stream lives on, and `tensor` until every stream has been synchronised.
    let (theirs, memory) = unsafe {
        let handle = card.device().native_stream(Stream::Upload);
        (ForeignStream::new(handle), Span::foreign(tensor.address(), 2 * LEN))
    };
    let produced = memory.span(0..LEN)?;
    let consumed = memory.span(LEN..2 * LEN)?;
    let relay = || {
        card.copy(Stream::Upload, source.all(), produced)?;
        card.wait_for_foreign(Stream::Download, theirs)?;
        card.copy(Stream::Download, produced, ours.all())?;
        card.copy(Stream::Download, ours.all(), consumed)?;
        card.signal_foreign(Stream::Download, theirs)?;
        card.copy(Stream::Upload, consumed, result.all())?;
        card.synchronize(Stream::Upload)
    };
    relay().and(card.synchronize_all())?;
    same_bits("contents", &download(card, result.all())?, &values)
}

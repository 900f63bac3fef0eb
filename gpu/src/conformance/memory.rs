//! Checks of allocation and of plain copies.

use shardlock_core::Bytes;

use super::{CardCheck, CheckResult, download, equal, noise, refused, same_bits, upload};
use crate::device::{Card, DeviceError, Span, Stream};

pub(super) const CHECKS: &[CardCheck] = &[
    ("memory is counted in granules, under a hard capacity", counted_in_granules),
    ("a released buffer comes back at the same address", keeps_its_address),
    ("copies and fills touch only their own ranges", touch_only_their_ranges),
    ("empty buffers and ranges are harmless", empty_is_harmless),
    ("ranges that are out of bounds or overlap are refused", bad_ranges_are_refused),
];

fn counted_in_granules(card: &Card) -> CheckResult {
    let granule = card.granule();
    let base = card.used();
    card.reset_peak();
    let mut buffer = card.alloc(granule + Bytes(1))?;
    equal("used", card.used(), base + granule * 2)?;
    let too_much = card.alloc(card.capacity() - card.used() + Bytes(1));
    refused("a byte over capacity", too_much, |e| matches!(e, DeviceError::OutOfMemory { .. }))?;
    buffer.release()?;
    equal("used after a release", card.used(), base)?;
    equal("peak", card.reset_peak(), base + granule * 2)?;
    equal("peak after a reset", card.peak(), base)
}

fn keeps_its_address(card: &Card) -> CheckResult {
    let mut buffer = card.alloc(Bytes(4000))?;
    let address = buffer.address();
    for round in 0..3 {
        card.zero(Stream::Upload, buffer.all())?;
        buffer.release()?;
        let asleep = card.zero(Stream::Compute, buffer.all());
        refused("a released buffer", asleep, |e| matches!(e, DeviceError::Released { .. }))?;
        let _neighbour = card.alloc(Bytes(4000))?;
        buffer.acquire()?;
        equal("address", buffer.address(), address)?;
        let values = noise(round, 1000);
        card.copy(Stream::Compute, Span::of(&values), buffer.all())?;
        same_bits("contents", &download(card, buffer.all())?, &values)?;
    }
    Ok(())
}

fn touch_only_their_ranges(card: &Card) -> CheckResult {
    let mut expected: Vec<u8> = bytemuck::pod_collect_to_vec(&noise(1, 2_500_000));
    let buffer = upload(card, &expected)?;
    let arena = card.pin(Bytes(1001))?;
    card.copy(Stream::Compute, buffer.span(3..4_500_004)?, buffer.span(5_000_001..9_500_002)?)?;
    expected.copy_within(3..4_500_004, 5_000_001);
    card.zero(Stream::Compute, buffer.span(7..1006)?)?;
    expected[7..1006].fill(0);
    card.copy(Stream::Compute, buffer.span(501..1502)?, arena.all())?;
    card.copy(Stream::Compute, arena.span(400..1001)?, buffer.span(9_999_399..10_000_000)?)?;
    expected.copy_within(901..1502, 9_999_399);
    same_bits("GPU", &download(card, buffer.all())?, &expected)?;
    same_bits("pinned to a slice", &download(card, arena.all())?, &expected[501..1502])
}

fn empty_is_harmless(card: &Card) -> CheckResult {
    let mut buffer = card.alloc(Bytes::ZERO)?;
    let arena = card.pin(Bytes::ZERO)?;
    card.copy(Stream::Upload, arena.all(), buffer.all())?;
    card.zero(Stream::Compute, buffer.all())?;
    buffer.release()?;
    equal("length", arena.read(0..0)?.len(), 0)?;
    equal("sum", card.sum_squares(Stream::Compute, &[])?, 0.0)
}

fn bad_ranges_are_refused(card: &Card) -> CheckResult {
    let buffer = card.alloc(Bytes(100))?;
    let outside = |e: &_| matches!(e, DeviceError::OutOfRange { .. });
    refused("past the end", buffer.span(1..101), outside)?;
    refused("past a span's end", buffer.span(10..20)?.span(0..11), outside)?;
    let uneven = card.copy(Stream::Compute, buffer.span(0..10)?, buffer.span(10..21)?);
    refused("unequal lengths", uneven, |e| matches!(e, DeviceError::LengthMismatch { .. }))?;
    let invalid = |e: &_| matches!(e, DeviceError::Invalid { .. });
    let overlap = card.copy(Stream::Compute, buffer.span(0..10)?, buffer.span(9..19)?);
    refused("an overlap", overlap, invalid)?;
    let shared = card.copy(Stream::Compute, buffer.span(0..1)?, Span::of(&[0u8]));
    refused("a shared slice as destination", shared, invalid)
}

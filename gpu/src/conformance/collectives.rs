//! Checks of collectives, at any group size.

use shardlock_core::Bytes;

use super::{CheckResult, download, equal, noise, same_bits, upload};
use crate::collectives::{Collectives, NOTE_BYTES_MAX};
use crate::device::{Card, Stream};

type GroupCheck = (&'static str, fn(&Card, &mut dyn Collectives) -> CheckResult);

pub(super) const CHECKS: &[GroupCheck] = &[
    ("all-gather follows the work on its stream", all_gather),
    ("reduce-scatter sums each rank's chunk", reduce_scatter),
    ("all-reduce sums any length", all_reduce),
    ("broadcast works from the first and the last rank", broadcast),
    ("ranks exchange notes of any length", exchange),
    ("groups split into groups", split),
];

const CHUNK: usize = 1001;

/// Whole numbers, so that their sum is exact in whatever order NCCL takes it.
fn terms(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * 7 + rank * 13) % 101) as f32 - 50.0).collect()
}

fn sums(ranks: impl Iterator<Item = usize>, count: usize) -> Vec<f32> {
    let add =
        |sums: Vec<f32>, rank| sums.iter().zip(terms(rank, count)).map(|(a, b)| a + b).collect();
    ranks.fold(vec![0.0; count], add)
}

fn all_gather(card: &Card, group: &mut dyn Collectives) -> CheckResult {
    let chunk = |rank: usize| (0..CHUNK).map(move |index| (index * 3 + rank) as u8);
    let shard = upload(card, &chunk(group.rank()).collect::<Vec<_>>())?;
    let unit = card.alloc(Bytes((CHUNK * group.size()) as u64))?;
    let start = (CHUNK * group.rank()) as u64;
    card.copy(Stream::Upload, shard.all(), unit.span(start..start + CHUNK as u64)?)?;
    group.all_gather(Stream::Upload, unit.all())?;
    let expected: Vec<_> = (0..group.size()).flat_map(chunk).collect();
    same_bits("gathered", &download(card, unit.all())?, &expected)
}

fn reduce_scatter(card: &Card, group: &mut dyn Collectives) -> CheckResult {
    let count = CHUNK * group.size();
    let start = CHUNK * group.rank();
    let unit = upload(card, &terms(group.rank(), count))?;
    group.reduce_scatter(Stream::Compute, unit.all())?;
    let found = download(card, unit.all())?;
    let ours = start..start + CHUNK;
    same_bits("chunk", &found[ours.clone()], &sums(0..group.size(), count)[ours])
}

fn all_reduce(card: &Card, group: &mut dyn Collectives) -> CheckResult {
    [0, 1, CHUNK].into_iter().try_for_each(|count| {
        let buffer = upload(card, &terms(group.rank(), count))?;
        group.all_reduce(Stream::Compute, buffer.all())?;
        same_bits("sums", &download(card, buffer.all())?, &sums(0..group.size(), count))
    })
}

fn broadcast(card: &Card, group: &mut dyn Collectives) -> CheckResult {
    [0, group.size() - 1].into_iter().try_for_each(|root| {
        let buffer = upload(card, &noise(group.rank() as u64, CHUNK))?;
        group.broadcast(Stream::Compute, buffer.all(), root)?;
        same_bits("copy", &download(card, buffer.all())?, &noise(root as u64, CHUNK))
    })
}

fn exchange(_: &Card, group: &mut dyn Collectives) -> CheckResult {
    let note = |rank: usize| vec![rank as u8; [NOTE_BYTES_MAX, 0, 5][rank % 3]];
    equal("notes", group.exchange(&note(group.rank()))?, (0..group.size()).map(note).collect())
}

/// Even and odd ranks, with rank 2 in neither group.
fn split(card: &Card, group: &mut dyn Collectives) -> CheckResult {
    let color = |rank: usize| (rank != 2).then_some(rank as u32 % 2);
    let rank = group.rank();
    let part = group.split(color(rank))?;
    equal("has a group", part.is_some(), color(rank).is_some())?;
    let Some(mut part) = part else { return Ok(()) };
    let members: Vec<_> = (0..group.size()).filter(|&other| color(other) == color(rank)).collect();
    equal("place", (members.get(part.rank()), part.size()), (Some(&rank), members.len()))?;
    let buffer = upload(card, &terms(rank, CHUNK))?;
    part.all_reduce(Stream::Compute, buffer.all())?;
    same_bits("sums", &download(card, buffer.all())?, &sums(members.into_iter(), CHUNK))
}

//! The host backend and the in-process collectives.
#![cfg(test)]

mod host;
mod in_process;
mod ranks;

use bytemuck::Pod;
use shardlock_core::Bytes;
use shardlock_gpu::conformance::Outcome;
use shardlock_gpu::device::{Card, CardBuffer, Span, Stream};

fn upload<T: Pod>(card: &Card, values: &[T]) -> CardBuffer {
    let buffer = card.alloc(Bytes(size_of_val(values) as u64)).unwrap();
    card.copy(Stream::Compute, Span::of(values), buffer.all()).unwrap();
    buffer
}

fn download<T: Pod>(card: &Card, buffer: &CardBuffer) -> Vec<T> {
    let mut values = vec![T::zeroed(); buffer.size().0 as usize / size_of::<T>()];
    card.copy(Stream::Compute, buffer.all(), Span::of_mut(&mut values)).unwrap();
    values
}

fn failures(outcomes: Vec<Outcome>) -> Vec<Outcome> {
    assert!(!outcomes.is_empty());
    outcomes.into_iter().filter(|outcome| outcome.failure.is_some()).collect()
}

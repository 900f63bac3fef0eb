//! What every backend must do, as checks that run anywhere: in tests, and in `doctor` on a GPU.
//!
//! Kernels are compared bit for bit with plain scalar arithmetic, so backends that pass also agree
//! with each other. The checks need [`CAPACITY_MIN`] of a GPU that nothing else is using.

mod collectives;
mod kernels;
mod memory;
mod streams;

use std::fmt::Debug;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use shardlock_core::Bytes;

use crate::collectives::Collectives;
use crate::device::{Card, CardBuffer, DeviceError, Span, Stream};

/// The GPU memory that the checks need.
pub const CAPACITY_MIN: Bytes = Bytes::mib(64);

/// How one check went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// What it checks.
    pub name: String,
    /// What went wrong, if anything did.
    pub failure: Option<String>,
}

/// Runs every check of memory, streams and kernels.
pub fn check_card(card: &Card) -> Vec<Outcome> {
    let checks = [memory::CHECKS, streams::CHECKS, kernels::CHECKS].concat();
    checks.into_iter().map(|(name, check)| run(name, card, || check(card))).collect()
}

/// Runs every check of collectives. All the ranks of `group` call it.
pub fn check_group(card: &Card, group: &mut dyn Collectives) -> Vec<Outcome> {
    let checks = collectives::CHECKS.iter();
    checks.map(|(name, check)| run(name, card, || check(card, group))).collect()
}

type CheckResult<T = ()> = Result<T, Box<dyn std::error::Error>>;
type CardCheck = (&'static str, fn(&Card) -> CheckResult);

fn run(name: &str, card: &Card, check: impl FnOnce() -> CheckResult) -> Outcome {
    let before = (card.used(), card.pinned());
    let result = check().and_then(|()| equal("memory left", (card.used(), card.pinned()), before));
    Outcome { name: name.to_owned(), failure: result.err().map(|error| error.to_string()) }
}

fn equal<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> CheckResult {
    if found == expected {
        return Ok(());
    }
    Err(format!("{what}: found {found:?}, expected {expected:?}").into())
}

/// Compares bits, and reports the first element that differs.
fn same_bits<T: Pod + Debug>(what: &str, found: &[T], expected: &[T]) -> CheckResult {
    equal(what, found.len(), expected.len())?;
    let differ = |(a, b): (&T, &T)| bytemuck::bytes_of(a) != bytemuck::bytes_of(b);
    let Some(at) = found.iter().zip(expected).position(differ) else { return Ok(()) };
    Err(format!("{what}: element {at} is {:?}, expected {:?}", found[at], expected[at]).into())
}

/// Requires an error that `is_expected` accepts.
fn refused<T>(
    what: &str,
    result: Result<T, DeviceError>,
    is_expected: fn(&DeviceError) -> bool,
) -> CheckResult {
    match result {
        Err(error) if is_expected(&error) => Ok(()),
        Err(error) => Err(format!("{what}: refused for the wrong reason: {error}").into()),
        Ok(_) => Err(format!("{what}: was not refused").into()),
    }
}

fn upload<T: Pod>(card: &Card, values: &[T]) -> CheckResult<CardBuffer> {
    let buffer = card.alloc(Bytes(size_of_val(values) as u64))?;
    card.copy(Stream::Compute, Span::of(values), buffer.all())?;
    Ok(buffer)
}

fn download<T: Pod>(card: &Card, span: Span<'_>) -> CheckResult<Vec<T>> {
    let mut values = vec![T::zeroed(); span.len() as usize / size_of::<T>()];
    card.copy(Stream::Compute, span, Span::of_mut(&mut values))?;
    Ok(values)
}

/// Repeatable values of both signs over many binades, whose sums depend on their order.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let bits = (state >> 32) as u32;
        f32::from_bits(bits & 0x87ff_ffff | 0x3800_0000) * 8.0
    };
    (0..count).map(next).collect()
}

//! Times each kind of work until every stream has finished it: by events on a GPU, and otherwise by
//! the wall clock.

use shardlock_core::Bytes;
use shardlock_model::Dtype;

use super::report::{PLAIN_DOWNLOAD, PLAIN_UPLOAD, Rate};
use crate::collectives::Collectives;
use crate::device::Stream::{Compute, Download, Upload};
use crate::device::{AdamW, AdamWState, Backend, Card, CardBuffer, Piece, Result, Span};

/// Timed runs of each kind, after one that warms up. The median counts.
const RUNS: usize = 5;

/// The median rate of `work`, which moves `bytes`. `prepare` runs before each run, untimed.
fn time_prepared<S>(
    card: &Card,
    (name, bytes): (&str, u64),
    state: &mut S,
    prepare: impl Fn(&mut S) -> Result<()>,
    mut work: impl FnMut(&mut S) -> Result<()>,
) -> Result<Rate> {
    let mut run = |_| {
        prepare(state).and_then(|()| card.synchronize_all())?;
        let time = card.device().time(&mut || work(state))?;
        card.synchronize_all().map(|()| time)
    };
    let mut times = (0..=RUNS).map(&mut run).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort();
    let bytes_per_second = (bytes as f64 / times[RUNS / 2].as_secs_f64()) as u64;
    Ok(Rate { name: name.to_owned(), bytes_per_second, of_plain_copy: None })
}

fn time(card: &Card, name: &str, bytes: u64, mut work: impl FnMut() -> Result<()>) -> Result<Rate> {
    time_prepared(card, (name, bytes), &mut (), |()| Ok(()), |()| work())
}

fn against(plain: u64, rate: Rate) -> Rate {
    Rate { of_plain_copy: Some(rate.bytes_per_second as f64 / plain.max(1) as f64), ..rate }
}

pub(super) fn of_card(card: &Card, sample: Bytes) -> Result<Vec<Rate>> {
    let sample = sample.round_up(Bytes(64));
    Ok([link(card, sample)?, kernels(card, sample)?].concat())
}

/// An onload maps its memory first and an offload gives it back, which a plain copy does not.
fn link(card: &Card, sample: Bytes) -> Result<Vec<Rate>> {
    let arena = card.pin(sample)?;
    let mut buffer = card.alloc(sample)?;
    let len = sample.0;
    arena.write(0..len)?.fill(1);
    let up = time(card, PLAIN_UPLOAD, len, || card.copy(Upload, arena.all(), buffer.all()))?;
    let down = time(card, PLAIN_DOWNLOAD, len, || card.copy(Download, buffer.all(), arena.all()))?;
    let both = time(card, "both ways at once", len, || {
        card.copy(Upload, arena.span(0..len / 2)?, buffer.span(0..len / 2)?)?;
        card.copy(Download, buffer.span(len / 2..len)?, arena.span(len / 2..len)?)
    })?;
    // An `async` onload maps its memory while an offload runs. If this driver's mapping waits for
    // that copy, the two directions take turns, and this rate is that of one.
    let mut mapped = card.reserve(Bytes(1))?;
    let name = ("both ways, mapping between", len);
    let both_mapping = time_prepared(card, name, &mut mapped, CardBuffer::release, |mapped| {
        card.copy(Download, buffer.span(len / 2..len)?, arena.span(len / 2..len)?)?;
        mapped.acquire().and_then(|()| mapped.release())?;
        card.copy(Upload, arena.span(0..len / 2)?, buffer.span(0..len / 2)?)
    })?;
    let slice = vec![1u8; len as usize];
    let pageable = time(card, "pageable copy to the card", len, || {
        card.copy(Upload, Span::of(&slice), buffer.all())
    })?;
    let load =
        |it: &mut CardBuffer| it.acquire().and_then(|()| card.copy(Upload, arena.all(), it.all()));
    let onload = time_prepared(card, ("onload", len), &mut buffer, |it| it.release(), load)?;
    let offload = time_prepared(card, ("offload", len), &mut buffer, load, |it| {
        card.copy(Download, it.all(), arena.all()).and_then(|()| it.release())
    })?;
    let [onload, both, both_mapping, pageable] =
        [onload, both, both_mapping, pageable].map(|it| against(up.bytes_per_second, it));
    let offload = against(down.bytes_per_second, offload);
    Ok(vec![up, down, onload, offload, both, both_mapping, pageable])
}

/// Each rate counts the bytes read and the bytes written.
fn kernels(card: &Card, sample: Bytes) -> Result<Vec<Rate>> {
    let buffer = card.alloc(sample)?;
    let len = sample.0;
    // Ordinary values, since zeros and subnormals take slower paths through a division.
    card.copy(Compute, Span::of(&vec![0.5_f32; len as usize / 4]), buffer.all())?;
    let quarters = |from: u64, to: u64| buffer.span(from * len / 4..to * len / 4);
    let first = quarters(0, 2)?;
    let second = quarters(2, 4)?;
    let wide = first.floats(Dtype::F32);
    let params = quarters(0, 1)?.floats(Dtype::F32);
    let grads = quarters(1, 2)?;
    let mean = quarters(2, 3)?;
    let variance = quarters(3, 4)?;
    let state = AdamWState { params, grads, mean, variance };
    let betas = (0.9, 0.999);
    let step = AdamW { lr: 1e-3, betas, eps: 1e-8, weight_decay: 0.01, step: 1, grad_scale: 0.5 };
    let sum = Piece::new(wide, second.floats(Dtype::F32));
    let all = buffer.all().floats(Dtype::F32);
    let cast = Piece::new(wide, mean.floats(Dtype::Bf16));
    // A GPU reads the sample in about the time that the sums then take to reach the CPU.
    let passes = if card.description().backend == Backend::Cuda { 16 } else { 1 };
    let squared = vec![all; passes];

    let plain =
        time(card, "plain copy within the card", len, || card.copy(Compute, first, second))?;
    let rates = [
        time(card, "AdamW", len / 4 * 7, || card.adamw(Compute, state, &step))?,
        time(card, "sum of squares", len * passes as u64, || {
            card.sum_squares(Compute, &squared).map(drop)
        })?,
        time(card, "accumulate", len / 2 * 3, || card.accumulate(Compute, &[sum], 0.5))?,
        time(card, "cast f32 to bf16", len / 4 * 3, || card.convert(Compute, &[cast]))?,
    ];
    let rates = rates.map(|rate| against(plain.bytes_per_second, rate));
    Ok([plain].into_iter().chain(rates).collect())
}

/// Each rate counts the whole span once.
pub(super) fn of_group(
    card: &Card,
    group: &mut dyn Collectives,
    sample: Bytes,
) -> Result<Vec<Rate>> {
    let buffer = card.alloc(sample.round_up(Bytes(16) * group.size() as u64))?;
    let span = buffer.all();
    let len = buffer.size().0;
    card.zero(Compute, span)?;
    Ok(vec![
        time(card, "all-gather", len, || group.all_gather(Compute, span))?,
        time(card, "reduce-scatter", len, || group.reduce_scatter(Compute, span))?,
    ])
}

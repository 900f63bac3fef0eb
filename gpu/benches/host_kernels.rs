//! The host backend's casts, copies and clipped AdamW beside PyTorch's, on the same threads.
//!
//! `PYTHON=python cargo bench -p shardlock-gpu --bench host_kernels [-- --large]`
//!
//! `--large` adds ten times the parameters for casts and copies and four times for AdamW, and
//! needs 12 GB of memory. Each figure is the fastest of ten runs, on both sides.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use shardlock_core::Bytes;
use shardlock_gpu::device::Stream::Compute;
use shardlock_gpu::device::{
    AdamW, AdamWState, Card, CardBuffer, Float, Piece, Span, clip_coefficient,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// SmolLM2-135M.
const PARAMETERS: u64 = 134_515_008;
const RUNS: usize = 10;

fn main() -> Result<()> {
    let (card, threads) = (Card::host(Bytes::MAX), thread::available_parallelism()?.get());
    let large = env::args().any(|argument| argument == "--large");
    let sizes = |times: u64| [PARAMETERS].into_iter().chain(large.then_some(times * PARAMETERS));
    println!("{}", card.description().name);
    println!(
        "{:<16}{:>12}{:>12}{:>12}{:>10}",
        "work", "parameters", "shardlock", "PyTorch", "speed-up"
    );
    let report = |case: &str, count: u64, ours: Vec<f64>| -> Result<()> {
        let (ours, theirs) = (fastest(ours)?, fastest(pytorch(threads, count, case)?)?);
        println!("{case:<16}{count:>12}{ours:>10.3} s{theirs:>10.3} s{:>10.2}", theirs / ours);
        Ok(())
    };
    for count in sizes(10) {
        use Float::{Bf16, F16, F32};
        for (from, to) in [(F32, Bf16), (Bf16, F32), (F32, F16), (F16, F32)] {
            let case = format!("cast {from:?} {to:?}").to_lowercase();
            report(&case, count, cast(&card, count, from, to)?)?;
        }
        report("onload", count, onload(&card, count)?)?;
    }
    sizes(4).try_for_each(|count| report("adamw", count, adamw(&card, count)?))
}

fn fastest(seconds: Vec<f64>) -> Result<f64> {
    Ok(seconds.into_iter().reduce(f64::min).ok_or("there were no runs")?)
}

fn pytorch(threads: usize, count: u64, case: &str) -> Result<Vec<f64>> {
    let output = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/host_kernels.py"))
        .args([threads.to_string(), RUNS.to_string(), count.to_string()])
        .args(case.split(' '))
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err("the peer failed; set PYTHON to an interpreter that has PyTorch".into());
    }
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .map(str::parse)
        .collect::<std::result::Result<_, _>>()?)
}

/// Times each run of `work`, but not the dropping of what it returns.
fn time<T>(mut work: impl FnMut() -> Result<T>) -> Result<Vec<f64>> {
    let run = |_| {
        let start = Instant::now();
        work().map(|_kept| start.elapsed().as_secs_f64())
    };
    (0..RUNS).map(run).collect()
}

fn filled(card: &Card, count: u64, float: Float) -> Result<CardBuffer> {
    const BLOCK: u64 = 1 << 20;
    let block: Vec<_> = (0..BLOCK).map(|index| 0.01 + index as f32 / BLOCK as f32).collect();
    let buffer = card.alloc(Bytes(count * float.size()))?;
    for start in (0..count).step_by(BLOCK as usize) {
        let len = BLOCK.min(count - start);
        let from = Span::of(&block[..len as usize]).floats(Float::F32);
        let to = buffer.span(start * float.size()..(start + len) * float.size())?;
        card.convert(Compute, &[Piece::new(from, to.floats(float))])?;
    }
    Ok(buffer)
}

fn cast(card: &Card, count: u64, from: Float, to: Float) -> Result<Vec<f64>> {
    let (source, target) = (filled(card, count, from)?, card.alloc(Bytes(count * to.size()))?);
    let piece = Piece::new(source.all().floats(from), target.all().floats(to));
    time(|| Ok(card.convert(Compute, &[piece])?))
}

/// A copy into memory that has just come from the system.
fn onload(card: &Card, count: u64) -> Result<Vec<f64>> {
    let source = filled(card, count, Float::F32)?;
    time(|| {
        let target = card.alloc(source.size())?;
        card.copy(Compute, source.all(), target.all())?;
        Ok(target)
    })
}

/// The norm, the clip and the update.
fn adamw(card: &Card, count: u64) -> Result<Vec<f64>> {
    let new = || filled(card, count, Float::F32);
    let buffers = [new()?, new()?, new()?, new()?];
    let [params, grads, mean, variance] = buffers.each_ref().map(CardBuffer::all);
    card.zero(Compute, mean).and(card.zero(Compute, variance))?;
    let state = AdamWState { params: params.floats(Float::F32), grads, mean, variance };
    let mut step = 0;
    time(|| {
        let norm = card.sum_squares(Compute, &[grads.floats(Float::F32)])?.sqrt() as f32;
        let (betas, grad_scale) = ((0.9, 0.999), clip_coefficient(norm, 1.0));
        step += 1;
        let adamw = AdamW { lr: 1e-3, betas, eps: 1e-8, weight_decay: 0.01, step, grad_scale };
        Ok(card.adamw(Compute, state, &adamw)?)
    })
}

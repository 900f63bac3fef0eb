//! A trainer that computes nothing.

use shardlock_core::{Access, Bytes, Effects, Transition};
use shardlock_model::{Dtype, Tensor};
use twox_hash::XxHash3_64;

use crate::device::{Card, CardBuffer, Span, Stream};
use crate::error::Result;
use crate::executor::{Executor, Pass};
use crate::source::{Aligned, cast, random};

/// Gradients repeat after this many elements. It is prime, so rows and shards do not line up with it.
const PERIOD: u64 = 16_381;

#[derive(Default)]
pub(super) struct StandIn {
    /// Two periods of this rank's gradients.
    pattern: Vec<f32>,
}

impl StandIn {
    pub(super) fn work(&mut self, executor: &mut Executor, effects: &Effects) -> Result<()> {
        let transition = effects.transition();
        if let Transition::Run(_) = transition {
            return run_phase(executor, effects);
        }
        let (pool, rank) = executor.place();
        if self.pattern.is_empty() {
            self.pattern = pattern(rank, executor.machine().spec().pools[pool.index()].ranks);
        }
        // Gradients follow from what a checkpoint holds, so a resumed run gets the same ones.
        let (is_backward, steps) = match transition {
            Transition::Backward { model, .. } => {
                (true, executor.training(model)?.progress().steps)
            }
            _ => (false, 0),
        };
        let is_streamed = effects.traffic().total() > Bytes::ZERO;
        executor.work(transition, |pass| {
            let working = pass.card().alloc(pass.working())?;
            let dtype = pass.dtype();
            let mut pattern = Aligned::zeroed(dtype.bytes(2 * PERIOD).0);
            cast(bytemuck::cast_slice(&self.pattern), Dtype::F32, &mut pattern, dtype)?;
            let zeros = Aligned::zeroed(pattern.len() as u64);
            let order = pass.order().to_vec();
            // Further micro-batches change only the traffic of a streamed model. They hand in
            // zeros, so that the weights do not depend on whether they are run.
            let micro_batches = if is_streamed { pass.micro_batches() } else { 1 };
            for micro_batch in 0..micro_batches {
                let gradients = if micro_batch == 0 { &pattern } else { &zeros };
                for (index, &unit) in order.iter().enumerate() {
                    pass.gather_into(unit, &buffers(&working, &pass.tensors(unit), dtype)?)?;
                    if is_backward && index >= order.len() / 2 {
                        hand_in_gradients(pass, unit, &working, gradients, steps)?;
                    }
                }
            }
            Ok(())
        })
    }
}

/// Visits every part that a declared phase names, and leaves its values as they are.
fn run_phase(executor: &mut Executor, effects: &Effects) -> Result<()> {
    let (pool, _) = executor.place();
    let spec = executor.machine().spec();
    let mut changes = effects.changes().to_vec();
    changes.retain(|it| spec.model(it.part.model).is_some_and(|model| model.pool == pool));
    executor.work(effects.transition(), |pass| {
        let _working = pass.card().alloc(pass.working())?;
        for change in &changes {
            if change.access == Access::ReadHost {
                pass.read_host_copy(change.part, |_, _| Ok(()))?;
            } else {
                pass.for_each_window(change.part, |_, _| Ok(()))?;
            }
        }
        Ok(())
    })
}

fn hand_in_gradients(
    pass: &mut Pass<'_>,
    unit: usize,
    working: &CardBuffer,
    pattern: &[u8],
    steps: u64,
) -> Result<()> {
    let tensors = pass.trained_tensors(unit);
    let dtype = pass.dtype();
    let buffers = buffers(working, &tensors, dtype)?;
    for (tensor, &buffer) in tensors.iter().zip(&buffers) {
        let phase = XxHash3_64::oneshot_with_seed(steps, tensor.name.as_bytes()) % PERIOD;
        let period = Span::of(pattern).span(dtype.bytes(phase).0..dtype.bytes(phase + PERIOD).0)?;
        repeat(pass.card(), period, buffer)?;
    }
    pass.reduce_from(unit, dtype, &buffers)
}

/// Small multiples of a power of two, which every dtype holds and sums exactly. Ranks differ by
/// amounts that cancel in pairs, so the mean is the same for any number of them.
fn pattern(rank: u32, ranks: u32) -> Vec<f32> {
    let sign = if rank ^ 1 >= ranks { 0.0 } else { 1.0 - 2.0 * (rank % 2) as f32 };
    let draw = |key: u32, index: u64| (random(key.into(), index % PERIOD) % 127) as f32 - 63.0;
    (0..2 * PERIOD)
        .map(|index| (draw(0, index) + sign * draw(1 + rank / 2, index)) / 4096.0)
        .collect()
}

/// One buffer for each tensor, from the start of the working memory.
fn buffers<'a>(
    working: &'a CardBuffer,
    tensors: &[&Tensor],
    dtype: Dtype,
) -> Result<Vec<Span<'a>>> {
    let mut end = 0;
    let next = |tensor: &&Tensor| {
        let start = end;
        end += dtype.bytes(tensor.elements()).0;
        Ok(working.span(start..end)?)
    };
    tensors.iter().map(next).collect()
}

/// Fills `buffer` with copies of `period`.
fn repeat(card: &Card, period: Span<'_>, buffer: Span<'_>) -> Result<()> {
    let mut filled = period.len().min(buffer.len());
    card.copy(Stream::Compute, period.span(0..filled)?, buffer.span(0..filled)?)?;
    while filled < buffer.len() {
        let more = filled.min(buffer.len() - filled);
        card.copy(Stream::Compute, buffer.span(0..more)?, buffer.span(filled..filled + more)?)?;
        filled += more;
    }
    Ok(())
}

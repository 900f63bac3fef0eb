//! Generation, from the engine's own copy of the weights.

use std::ops::Range;

use candle_core::Tensor;
use shardlock_core::Part;
use shardlock_gpu::Pass;
use shardlock_gpu::device::Span;
use shardlock_model::layout::Layout;
use twox_hash::XxHash3_64;

use super::cache::{Cache, CacheRows};
use crate::compute::Compute;
use crate::error::{Result, invalid};
use crate::network::attention::{self, Attention, Grouped};
use crate::network::head::{Head, SOFTMAX_ROWS};
use crate::network::layer::{Heads, Layer};
use crate::network::matrix::Matrix;
use crate::network::packing::{Packing, Reads};
use crate::network::rotary::Rotary;
use crate::network::weights::Weights;
use crate::plan::RoleBinding;
use crate::{Config, Sequence, batch, spans};

/// How responses are drawn.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sampling<'a> {
    /// With a response's place in the batch, it decides every draw, whichever rank makes it.
    pub seed: u64,
    /// Tokens that end a response, and are its last.
    pub stop: &'a [u32],
}

impl<'a> Sampling<'a> {
    /// Draws from `seed`, until one of the `stop` tokens or `rollout.max_tokens`.
    pub fn new(seed: u64, stop: &'a [u32]) -> Self {
        Self { seed, stop }
    }
}

pub(super) struct Engine<'a> {
    pub config: &'a Config,
    pub binding: &'a RoleBinding,
    pub layout: &'a Layout,
    pub compute: &'a Compute,
    pub sampling: Sampling<'a>,
}

/// An engine inside its pass.
struct AwakeEngine<'a> {
    engine: &'a Engine<'a>,
    weights: Span<'a>,
    /// The same weights, where the CPU can read them.
    in_place: Option<&'a [f32]>,
    cache: Cache<'a>,
}

impl Engine<'_> {
    /// Writes the responses of the `chosen` sequences, as many at a time as the cache holds.
    pub(super) fn generate(
        &self,
        pass: &Pass<'_>,
        batch: &mut [Sequence],
        chosen: Range<usize>,
    ) -> Result<()> {
        let RoleBinding { model, network, .. } = self.binding;
        let card = pass.card();
        let weights = pass.resident(model.part(Part::Weights))?;
        let pool = pass.resident(model.part(Part::Kv))?;
        let slots = self.config.batched_sequences();
        let positions = self.config.length_max();
        let lent = card.read_in_place(weights)?;
        let in_place = lent.as_deref().and_then(|bytes| bytemuck::try_cast_slice(bytes).ok());
        let cache = Cache { compute: self.compute, pool, network, slots, positions };
        let awake = AwakeEngine { engine: self, weights, in_place, cache };
        let root = awake.unit(network.root())?;
        let head = Head { root: &root, temperature: self.config.rollout.temperature };
        chosen.clone().step_by(slots).try_for_each(|first| {
            awake.wave(&head, &mut batch[first..chosen.end.min(first + slots)], first)
        })
    }

    fn is_done(&self, Sequence { response, .. }: &Sequence) -> bool {
        response.len() >= self.config.rollout.max_tokens
            || response.last().is_some_and(|last| self.sampling.stop.contains(last))
    }
}

impl<'a> AwakeEngine<'a> {
    /// Finishes the sequences of `wave`, each in the slot of its index. `first` is its place in
    /// the batch.
    fn wave(&self, head: &Head<'_>, wave: &mut [Sequence], first: usize) -> Result<()> {
        let runs = batch::fill(self.engine.config, wave, 0, wave.len());
        let last_rows = runs.into_iter().map(|run| self.prefill(head.root, wave, run));
        let mut hidden = Tensor::cat(&last_rows.collect::<Result<Vec<_>>>()?, 0)?;
        let mut live = Vec::from_iter(0..wave.len());
        loop {
            let draws = live.iter().map(|&slot| [first + slot, wave[slot].response.len()]);
            let draws =
                Vec::from_iter(draws.map(|place| uniform(self.engine.sampling.seed, place)));
            let tokens = sample(head, &head.logits(&hidden)?, &draws)?;
            for (&slot, token) in live.iter().zip(tokens) {
                wave[slot].response.push(token);
            }
            live.retain(|&slot| !self.engine.is_done(&wave[slot]));
            if live.is_empty() {
                return Ok(());
            }
            hidden = self.decode(head.root, wave, &live)?;
        }
    }

    /// Caches the prompts of `run`, and returns the hidden state at the end of each.
    fn prefill(&self, root: &Weights<'_>, wave: &[Sequence], run: Range<usize>) -> Result<Tensor> {
        let Packing { tokens, positions, blocks, readouts } =
            Packing::new(wave, run, Reads::Last(None), true, 1);
        let entries = Vec::from_iter(readouts.iter().map(|last| {
            let slot = last.place.0;
            let end = last.row + 1;
            CacheRows { slot, position: 0, rows: end - wave[slot].prompt.len()..end }
        }));
        let attention = Attention::new(&blocks, &self.engine.compute.device)?;
        let attend = |_, heads: &Heads| attention.forward(&Grouped::new(heads)?);
        let hidden = self.forward(root, &tokens, &positions, &entries, attend)?;
        let last = Tensor::from_iter(
            readouts.iter().map(|it| it.row as u32),
            &self.engine.compute.device,
        )?;
        Ok(hidden.index_select(&last, 0)?)
    }

    /// The hidden state after the newest token of each `live` slot.
    fn decode(&self, root: &Weights<'_>, wave: &[Sequence], live: &[usize]) -> Result<Tensor> {
        let entries = Vec::from_iter(live.iter().enumerate().map(|(row, &slot)| CacheRows {
            slot,
            position: wave[slot].tokens() - 1,
            rows: row..row + 1,
        }));
        let tokens =
            Vec::from_iter(live.iter().flat_map(|&slot| wave[slot].response.last().copied()));
        let positions = Vec::from_iter(entries.iter().map(|entry| entry.position as u32));
        let longest = entries.iter().map(CacheRows::length).max().unwrap_or(0);
        let device = &self.engine.compute.device;
        let mask = attention::mask(entries.iter().map(CacheRows::length), longest, device)?;
        self.forward(root, &tokens, &positions, &entries, |layer, [q, ..]| {
            let cached = self.cache.read(layer, &entries, longest)?;
            attention::decode(q, &cached[0], &cached[1], &mask)
        })
    }

    fn forward(
        &self,
        root: &Weights<'_>,
        tokens: &[u32],
        positions: &[u32],
        entries: &[CacheRows],
        attend: impl Fn(usize, &Heads) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let network = &*self.engine.binding.network;
        let rotary = Rotary::new(network, positions, &self.engine.compute.device)?;
        let mut x = match network.embedding_unit() {
            Some(unit) => self.unit(unit)?.embed(tokens)?,
            None => root.embed(tokens)?,
        };
        for (index, unit) in network.layers().enumerate() {
            let layer =
                Layer { weights: &self.unit(unit)?, rotary: &rotary, head_size: network.head_size };
            let (heads, _) = layer.open(&x)?;
            self.cache.write(index, entries, &heads[1], &heads[2])?;
            x = layer.finish(&x, &attend(index, &heads)?)?;
        }
        Ok(x)
    }

    /// A unit's weights and its adapter's, which lie after all the units of the base.
    fn unit(&self, unit: usize) -> Result<Weights<'a>> {
        let Engine { layout, binding, compute, .. } = *self.engine;
        let mut matrices = Vec::new();
        let mut copied = Vec::new();
        for index in layout.unit(unit).chain(layout.unit(unit + binding.network.root() + 1)) {
            let tensor = &layout.tensors()[index];
            let start = layout.span(index..index).start as usize;
            let count = tensor.elements() as usize;
            let columns = tensor.columns() as usize;
            match self.in_place.filter(|_| tensor.shape.len() == 2) {
                Some(all) => {
                    let values = &all[start..start + count];
                    matrices.push((tensor, Matrix::InPlace { values, columns }));
                }
                None => copied.push((tensor, spans::elements(self.weights, start, count)?)),
            }
        }
        // One call for all the copies, so that the streams meet once for each unit.
        let (tensors, sources): (Vec<_>, Vec<_>) = copied.into_iter().unzip();
        let shapes = tensors.iter().map(|tensor| spans::shape_of(tensor)).collect();
        let copies = spans::filled(&compute.device, shapes, |to| {
            compute.copy_each(&Vec::from_iter(sources.into_iter().zip(to.iter().copied())))
        })?;
        matrices.extend(tensors.into_iter().zip(copies.into_iter().map(Matrix::Owned)));
        Ok(Weights::new(&binding.network, binding.lora_scale(), matrices.into_iter()))
    }
}

/// A number in `[0, 1)` that depends on its arguments alone.
pub(crate) fn uniform(seed: u64, place: [usize; 2]) -> f64 {
    let place = place.map(|index| (index as u64).to_le_bytes());
    (XxHash3_64::oneshot_with_seed(seed, place.as_flattened()) >> 11) as f64 / (1_u64 << 53) as f64
}

/// For each row, the token at which the cumulative probability passes its draw.
fn sample(head: &Head<'_>, logits: &Tensor, draws: &[f64]) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    for draws in draws.chunks(SOFTMAX_ROWS) {
        let odds = head.shifted(&logits.narrow(0, tokens.len(), draws.len())?)?.exp()?;
        for (odds, draw) in odds.to_vec2::<f32>()?.iter().zip(draws) {
            let goal = draw * odds.iter().map(|&it| f64::from(it)).sum::<f64>();
            let mut sum = 0.0;
            let found = odds.iter().position(|&it| {
                sum += f64::from(it);
                sum > goal
            });
            let Some(token) = found else {
                return invalid("the policy's logits are not finite; lower `actor.lr`");
            };
            tokens.push(token as u32);
        }
    }
    Ok(tokens)
}

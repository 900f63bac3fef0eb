//! The peaks of one stage under Megatron's pipeline schedules.

use std::cmp::max_by_key;
use std::mem::{replace, take};

use shardlock_core::Bytes;

use super::config::{Config, Recompute};
use super::layer::{Held, MicroBatch, only_if};
use super::layout::Chunk;
use super::parameters::Sliced;
use crate::memory::{Entropy, Moment, Peak, Term};

/// The schedule repeats itself once this many micro-batches for each stage have entered it.
const ROUNDS: u32 = 4;

/// One kind of pass over a model's chunks.
pub(super) struct Pass<'a> {
    batch: MicroBatch<'a>,
    sliced: &'a Sliced<'a>,
    /// For each kind of layer.
    layers: Vec<Held>,
    head: Held,
}

/// What a chunk holds for one micro-batch in training.
#[derive(Default)]
struct Training {
    kept: Bytes,
    /// From its backward to its next forward.
    left: Bytes,
    forward: Peak,
    backward: Peak,
}

/// The peak of a stage in training.
pub(super) struct Trained {
    pub(super) peak: Peak,
    /// The most forwards of a chunk that wait for their backward.
    pub(super) in_flight: u32,
}

fn higher(one: Peak, other: Peak) -> Peak {
    max_by_key(one, other, Peak::total)
}

fn peak(moment: Moment, kept: Bytes, term: Term, running: Bytes) -> Peak {
    Peak::default().with(moment, &[(Term::KeptActivations, kept), (term, running)])
}

impl<'a> Pass<'a> {
    pub(super) fn new(batch: MicroBatch<'a>, sliced: &'a Sliced<'a>, entropy: Entropy) -> Self {
        let layers = sliced.kinds.iter().map(|(unit, _)| batch.layer(unit)).collect();
        Self { head: batch.head(entropy), layers, batch, sliced }
    }

    /// The buffer into which sequence parallelism gathers the input of a matrix.
    pub(super) fn gather_buffer(&self) -> Bytes {
        self.batch.gathered()
    }

    /// What the dispatchers of all layers of `chunks` hold between their forwards.
    fn routing(&self, chunks: &[&Chunk]) -> Bytes {
        let kinds = chunks.iter().flat_map(|chunk| self.sliced.kinds_in(chunk));
        kinds.map(|kind| self.layers[kind].routing).sum()
    }

    /// The peak without gradients, for which one micro-batch is on a stage at a time.
    pub(super) fn inference(&self, chunks: &[&Chunk], micro_batches: u32) -> Peak {
        let stream = self.batch.stream();
        let config = self.batch.config;
        let repeats = config.pp > 1 && micro_batches > 1;
        let (is_full, run) = match config.recompute {
            Recompute::Uniform(layers) => (true, layers.max(1) as usize),
            Recompute::Block(_) => (true, 1),
            Recompute::None | Recompute::Selective(_) => (false, 1),
        };
        let mut most = Peak::default();
        for (position, chunk) in chunks.iter().enumerate() {
            // Each other chunk that has run still has the input that it last received.
            let have_run = if micro_batches > config.pp { chunks } else { &chunks[..=position] };
            let receivers = have_run.iter().filter(|it| !it.has_embedding && *it != chunk).count();
            // A plain pipeline still has the last micro-batch's output.
            let output = only_if(repeats && !chunk.has_head && chunks.len() == 1, stream);
            let left = stream * receivers as u64 + output;
            // As measured, that micro-batch's input is alive too unless whole layers are recomputed.
            let is_between = !chunk.has_embedding && !chunk.has_head;
            let received = only_if(repeats && is_between && !is_full, stream);
            for (index, kind) in self.sliced.kinds_in(chunk).into_iter().enumerate() {
                // The chunk's input stays until the chunk returns, and a run's until the run does.
                let of_run = only_if(index > run && index % run > 0, stream);
                let input = only_if(index > 0, stream) + of_run + received;
                let running = self.layers[kind].inference;
                most = higher(
                    most,
                    peak(Moment::Layer, left + input, Term::LayerActivations, running),
                );
            }
            if chunk.has_head {
                let input = only_if(!chunk.has_embedding, stream);
                most = higher(
                    most,
                    peak(Moment::Loss, left + input, Term::Logits, self.head.inference),
                );
            }
        }
        most.with(most.moment, &[(Term::KeptActivations, self.routing(chunks))])
    }

    /// The peak of forward and backward on `stage`, which has `chunks`.
    pub(super) fn training(&self, stage: u32, chunks: &[&Chunk]) -> Trained {
        let config = self.batch.config;
        let held: Vec<Training> = chunks.iter().map(|chunk| self.chunk(chunk)).collect();
        let schedule = Schedule::new(config, stage, held.len() as u32);
        let stream = self.batch.stream();
        let mut trained = Trained { peak: Peak::default(), in_flight: 0 };
        let mut kept = Bytes::ZERO;
        let mut raise = |peak: &Peak, beside: Bytes| {
            if peak.working() + beside > trained.peak.working() {
                trained.peak = peak.with(peak.moment, &[(Term::KeptActivations, beside)]);
            }
        };
        let mut done = 0;
        // What a chunk has left is gone by the peak of its own next forward or backward.
        let mut left = vec![Bytes::ZERO; held.len()];
        let mut all_left = Bytes::ZERO;
        for step in 0..schedule.steps + schedule.warm_up {
            // The schedule holds the gradient that it last sent until it has the next.
            let sent = only_if(done > 0 && stage > 0, stream);
            if step < schedule.steps {
                let index = schedule.chunk(step);
                let chunk = &held[index];
                all_left -= take(&mut left[index]);
                raise(&chunk.forward, kept + all_left + sent);
                kept += chunk.kept;
                trained.in_flight = trained.in_flight.max(step + 1 - done);
            }
            if step >= schedule.warm_up {
                let index = held.len() - 1 - schedule.chunk(done);
                let chunk = &held[index];
                kept -= chunk.kept;
                all_left -= replace(&mut left[index], chunk.left);
                // An interleaved pipeline sends a forward's output only after the next backward.
                let output = only_if(held.len() > 1 && step < schedule.steps, stream);
                raise(&chunk.backward, kept + all_left + sent + output);
                all_left += chunk.left;
                done += 1;
            }
        }
        let buffer = [(Term::KeptActivations, self.gather_buffer() + self.routing(chunks))];
        Trained { peak: trained.peak.with(trained.peak.moment, &buffer), ..trained }
    }

    fn chunk(&self, chunk: &Chunk) -> Training {
        let batch = &self.batch;
        let stream = batch.stream();
        let table = batch.settings.compute.bytes(self.sliced.table);
        let trains_table = chunk.has_embedding && batch.settings.trains_base();
        // The head's gradient of a tied embedding waits for the embedding's own.
        let is_tied_here = trains_table && chunk.has_head && self.sliced.is_tied;
        let waiting = only_if(is_tied_here, batch.weight_gradient(batch.columns()));
        let incoming = stream + waiting;

        let mut found = Training::default();
        if trains_table {
            let running = table + waiting * 2 + batch.gathered() + stream;
            found.backward =
                peak(Moment::EmbeddingBackward, Bytes::ZERO, Term::LayerActivations, running);
        }
        let mut add = |held: Held, moments: [Moment; 2], term, gradient| {
            found.forward = higher(found.forward, peak(moments[0], found.kept, term, held.forward));
            let backward = peak(moments[1], found.kept + gradient, term, held.backward);
            // The backward of all earlier pieces comes after this one's. The first gradient that is
            // left is one that they count already.
            let is_counted = found.left == Bytes::ZERO;
            let left = [(Term::KeptActivations, held.left - only_if(is_counted, stream))];
            found.backward = higher(found.backward.with(found.backward.moment, &left), backward);
            found.left += held.left;
            found.kept += held.kept;
        };
        for run in self.runs(chunk) {
            add(run, [Moment::Layer, Moment::LayerBackward], Term::LayerActivations, incoming);
        }
        let loss = [Moment::Loss, Moment::LossBackward];
        if chunk.has_head {
            // Each further token that is predicted has logits, of which the loss keeps an fp32 copy.
            for _ in 0..batch.config.mtp_layers {
                let kept = batch.logits() * 2;
                let peak = kept + batch.logits();
                let held = Held { kept, forward: peak, backward: peak, ..Held::default() };
                add(held, loss, Term::Logits, Bytes::ZERO);
            }
            let norm = Held::default().beside(stream * 2);
            add(norm, loss, Term::KeptActivations, Bytes::ZERO);
            add(self.head, loss, Term::Logits, Bytes::ZERO);
        }
        found
    }

    /// The layers of `chunk`, with those that are recomputed together as one.
    fn runs(&self, chunk: &Chunk) -> Vec<Held> {
        let stream = self.batch.stream();
        let mut layers: Vec<Held> =
            self.sliced.kinds_in(chunk).into_iter().map(|kind| self.layers[kind]).collect();
        match self.batch.config.recompute {
            Recompute::Uniform(count) => {
                let join = |run: &[Held]| run.iter().copied().fold(Held::default(), Held::then);
                let runs = layers.chunks(count.max(1) as usize);
                return runs.map(|run| join(run).recomputed(stream, stream)).collect();
            }
            Recompute::Block(count) => {
                for layer in layers.iter_mut().take(count as usize) {
                    *layer = layer.recomputed(stream, stream);
                }
            }
            Recompute::None | Recompute::Selective(_) => {}
        }
        layers
    }
}

/// One forward and one backward in turn, after a warm-up of forwards alone.
struct Schedule {
    stages: u32,
    chunks: u32,
    /// The forwards of all chunks.
    steps: u32,
    warm_up: u32,
}

impl Schedule {
    fn new(config: &Config, stage: u32, chunks: u32) -> Self {
        let stages = config.stage_count();
        let later = stages - stage - 1;
        let mut micro_batches = config.micro_batches.unwrap_or(u32::MAX).clamp(1, stages * ROUNDS);
        let mut warm_up = later;
        if chunks > 1 {
            // An interleaved pipeline takes whole rounds, so frameworks pad a step to them.
            micro_batches = micro_batches.next_multiple_of(stages);
            warm_up = later * 2 + (chunks - 1) * stages;
        }
        let steps = micro_batches * chunks;
        Self { stages, chunks, steps, warm_up: warm_up.min(steps) }
    }

    /// The chunk whose forward is at `step`. Backward takes the chunks in the opposite order.
    fn chunk(&self, step: u32) -> usize {
        (step / self.stages % self.chunks) as usize
    }
}

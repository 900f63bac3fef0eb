//! Simulates one pass, to find the moment at which most is alive.
//!
//! Nothing is computed. The simulation goes through the units in the order that PyTorch runs them,
//! adds and removes the bytes of each allocation, and notes the total wherever it could be highest.
//! The strategy says what its gathers and reductions allocate.
//!
//! Take a forward under FSDP2, with a root of 2 GiB and layers of 1 GiB. Gathering the root holds
//! 4 GiB: the all-gather buffer and the copy out of it. That buffer is freed only once the first
//! layer is copied out of its own, so gathering that layer holds 6 GiB. Every later layer holds
//! 5 GiB while it is gathered, and 4 GiB beside its activations while it runs. So the first gather
//! is the peak, unless a layer's activations, or the logits, take more than 2 GiB.

use shardlock_core::Bytes;

use super::strategy::{Pass, Reduction, TrainerStrategy};
use super::tracker::{Heights, Tracker};
use super::units::{Elements, UnitGroup, WrappedModel};
use crate::Architecture;
use crate::memory::Term::{GatherBuffers, GatheredUnits, Gradients, UnitGradients};
use crate::memory::Term::{KeptActivations, LayerActivations};
use crate::memory::activations::layer::{ActivationSizes, Operation};
use crate::memory::activations::logits::Logits;
use crate::memory::{Moment, Peak, Settings, Term};

struct Simulation<'a> {
    model: &'a WrappedModel<'a>,
    settings: &'a Settings,
    strategy: &'a dyn TrainerStrategy,
    pass: Pass,
    batch: ActivationSizes,
    logits: Logits,
    tracker: Tracker,
}

/// Simulates `pass` on a GPU that holds `held` throughout.
pub(super) fn simulate_pass(
    model: &WrappedModel<'_>,
    strategy: &dyn TrainerStrategy,
    pass: Pass,
    held: Peak,
) -> Heights {
    let WrappedModel { architecture, settings, .. } = *model;
    let training = pass != Pass::Inference;
    let tokens = if training { settings.backward_tokens } else { settings.forward_tokens };
    let batch = ActivationSizes::new(architecture, settings, tokens);
    let logits = Logits::new(architecture, settings, &batch, training);
    let tracker = Tracker::new(held);
    let mut simulation = Simulation { model, settings, strategy, pass, batch, logits, tracker };
    simulation.forward(training);
    if training {
        simulation.backward();
    }
    simulation.tracker.heights
}

/// Forward and backward.
impl Simulation<'_> {
    fn forward(&mut self, training: bool) {
        let model = self.model;
        let hidden = self.batch.hidden();
        self.gather_forward(&model.root);
        self.gather_forward(&model.embedding);
        self.tracker.note(Moment::Layer, &[(LayerActivations, hidden)]);
        self.release_forward(&model.embedding);
        // The model's forward holds on to the embeddings, and to the rotation's sines and cosines.
        let rotation = self.batch.of(model.architecture.dimensions.head_size) * 2;
        self.tracker.hold(KeptActivations, hidden + rotation + self.batch.scores.mask);
        for layer in &model.layers {
            self.gather_forward(layer);
            let operations = self.operations(layer);
            let saved = saved(&operations);
            let inference = operations.iter().map(|o| o.inference).max().unwrap_or_default();
            let keeps_all = training && !self.settings.checkpointing;
            // At the end come the residual, the MLP's output and their sum.
            let running = if keeps_all { saved + hidden * 3 } else { inference };
            self.tracker.note(Moment::Layer, &[(LayerActivations, running)]);
            if training {
                self.tracker.hold(KeptActivations, self.kept(layer, saved));
            }
            if !training || keeps_all {
                self.tracker.set(LayerActivations, hidden);
            }
            self.release_forward(layer);
        }
        self.tracker.set(LayerActivations, Bytes::ZERO);
        self.head_forward(training);
    }

    fn head_forward(&mut self, training: bool) {
        let model = self.model;
        let hidden = self.batch.hidden();
        let norm = self.batch.hidden_norm();
        // With gradients, the norm's fp32 input outlives the two casts of its output.
        let casts = if training { hidden * 2 } else { Bytes::ZERO };
        self.tracker.note(Moment::Head, &[(LayerActivations, hidden + norm.inference + casts)]);
        if training {
            // Of the embeddings and the last layer's output, one is no layer's kept input. It goes,
            // unless it is the leaf from which an adapter's gradients start.
            self.tracker.hold(KeptActivations, norm.saved);
            if self.settings.trains_base() || self.settings.checkpointing {
                self.tracker.free(KeptActivations, hidden);
            }
        } else {
            self.tracker.set(KeptActivations, Bytes::ZERO);
        }
        self.tracker.set(LayerActivations, hidden);
        self.gather_forward(&model.head);
        self.tracker.note(Moment::Head, &[(Term::Logits, self.logits.head)]);
        if !(training && self.settings.trains_base()) {
            self.tracker.set(LayerActivations, Bytes::ZERO);
        }
        self.release_forward(&model.head);
        if self.strategy.reshards_root() {
            self.release_forward(&model.root);
        }
        self.tracker.set(GatherBuffers, Bytes::ZERO);
        self.tracker.note(Moment::Loss, &[(Term::Logits, self.logits.loss)]);
    }

    fn backward(&mut self) {
        let model = self.model;
        self.tracker.note(Moment::LossBackward, &[(Term::Logits, self.logits.loss_backward)]);
        self.head_backward();
        if self.settings.checkpointing && !self.strategy.shards_weights() {
            // No layer has saved autocast's copies of its weights, and each makes its own again.
            let layers = model.layers.iter().map(|layer| model.gathered(layer));
            let copies = self.tracker.held(GatheredUnits).min(layers.max().unwrap_or_default());
            self.tracker.set(GatheredUnits, copies);
        }
        let mut layers = model.layers.iter().rev().peekable();
        while let Some(layer) = layers.next() {
            self.gather_backward(layer, layers.peek().copied().unwrap_or(&model.embedding));
            self.layer_backward(layer);
            self.reduce(layer, Bytes::ZERO);
        }
        self.embedding_backward();
    }

    fn head_backward(&mut self) {
        let model = self.model;
        let hidden = self.batch.hidden();
        let gradient = self.head_gradient();
        let no_layer = UnitGroup::default();
        let last_layer = model.layers.last().unwrap_or(&no_layer);
        self.tracker.set(Term::Logits, self.logits.waiting);
        if self.strategy.reshards_root() {
            self.gather_backward(&model.root, last_layer);
        }
        if !model.head.is_empty() {
            self.gather_backward(&model.head, last_layer);
        }
        self.tracker.set(Term::Logits, Bytes::ZERO);
        self.tracker.hold(UnitGradients, gradient);
        let logits = (Term::Logits, self.logits.head_backward);
        self.tracker.note(Moment::HeadBackward, &[logits, (LayerActivations, hidden)]);
        self.tracker.set(LayerActivations, hidden);
        self.reduce(&model.head, if model.head.is_empty() { Bytes::ZERO } else { gradient });
        let norm = self.batch.hidden_norm();
        self.tracker.note(Moment::HeadBackward, &[(LayerActivations, norm.backward - hidden)]);
        self.tracker.free(KeptActivations, norm.saved);
    }

    /// Each operation's backward finds what the ones before it saved, and the gradients of the
    /// ones after it. Checkpointing first runs the layer again to save all of that.
    fn layer_backward(&mut self, layer: &UnitGroup) {
        let operations = self.operations(layer);
        let mut saved = saved(&operations);
        let kept = self.kept(layer, saved);
        if !self.settings.checkpointing {
            self.tracker.free(KeptActivations, kept);
        }
        for operation in operations.iter().rev() {
            self.tracker.hold(UnitGradients, operation.gradient);
            let running = saved + operation.backward;
            self.tracker.note(Moment::LayerBackward, &[(LayerActivations, running)]);
            saved -= operation.saved;
        }
        if self.settings.checkpointing {
            self.tracker.free(KeptActivations, kept);
        }
    }

    /// The root and the embedding are reduced last, since no gradient flows into token ids.
    fn embedding_backward(&mut self) {
        let model = self.model;
        self.tracker.set(KeptActivations, Bytes::ZERO);
        self.gather_backward(&model.embedding, &UnitGroup::default());
        let gradient = self.table_gradient(model.architecture.dimensions.vocabulary);
        let tied = !model.architecture.ties.is_empty();
        self.tracker.hold(UnitGradients, gradient);
        self.tracker.note(Moment::EmbeddingBackward, &[]);
        self.tracker.free(LayerActivations, self.batch.hidden());
        if tied {
            // The head's gradient and the embedding's are added into a third.
            self.tracker.note(Moment::EmbeddingBackward, &[(UnitGradients, gradient)]);
            self.tracker.free(UnitGradients, gradient);
        }
        let head_in_root = !tied && model.head.is_empty();
        self.reduce(&model.root, if head_in_root { self.head_gradient() } else { Bytes::ZERO });
        self.reduce(&model.embedding, gradient);
    }
}

/// Gathering units, and reducing their gradients.
impl Simulation<'_> {
    fn gather_forward(&mut self, group: &UnitGroup) {
        if group.is_empty() {
            return;
        }
        self.gather(group);
        if self.strategy.keeps_gather_buffer() {
            self.tracker.set(GatherBuffers, self.gather_buffer(group));
        }
    }

    /// Takes `group` from its prefetched buffer, and prefetches `next`.
    fn gather_backward(&mut self, group: &UnitGroup, next: &UnitGroup) {
        if self.settings.reshard_after_forward {
            self.tracker.set(GatherBuffers, Bytes::ZERO);
            self.gather(group);
            self.tracker.set(GatherBuffers, self.gather_buffer(next));
        }
    }

    fn gather(&mut self, group: &UnitGroup) {
        self.tracker.hold(GatheredUnits, self.gathered(group));
        let scratch = self.strategy.gather_scratch(self.model, group);
        self.tracker.note(Moment::Gather, &[(GatherBuffers, scratch)]);
    }

    fn release_forward(&mut self, group: &UnitGroup) {
        if self.settings.reshard_after_forward {
            self.tracker.free(GatheredUnits, self.gathered(group));
        }
    }

    /// Ends the backward of `group`: frees it and reduces its gradients. `last` is the gradient of
    /// its last tensor, which is the last to be freed.
    fn reduce(&mut self, group: &UnitGroup, last: Bytes) {
        let compute = self.settings.compute;
        let trained = group.trained(self.settings);
        let fresh = compute.bytes(trained.whole);
        if self.strategy.flattens_gradients() {
            self.tracker.note(Moment::Reduce, &[(UnitGradients, fresh)]);
        }
        self.tracker.free(GatheredUnits, self.gathered(group));
        match (self.pass, self.strategy.deferred_dtype(self.settings)) {
            (Pass::Deferring, _) => self.tracker.free(UnitGradients, fresh),
            // The fresh gradients are added to the waiting ones, and those are reduced.
            (Pass::Flushing, Some(dtype)) => {
                let waiting = dtype.bytes(trained.whole);
                let waiting_last = dtype.bytes(last.0 / compute.width());
                self.tracker.free(UnitGradients, fresh - last);
                self.reduce_scatter(trained, waiting + last, waiting_last + last);
            }
            _ => self.reduce_scatter(trained, fresh, last),
        }
    }

    /// Reduces and frees `gradients`, of which `lingering` go last.
    fn reduce_scatter(&mut self, elements: Elements, gradients: Bytes, lingering: Bytes) {
        if elements.whole == 0 {
            return;
        }
        let makes_gradients =
            matches!(self.pass, Pass::Training | Pass::Flushing) && !self.settings.streamed;
        let reduction = Reduction { elements, freed_early: gradients - lingering, makes_gradients };
        self.strategy.reduce(self.model, reduction, &mut self.tracker);
        self.tracker.free(UnitGradients, gradients);
        if makes_gradients {
            self.tracker.hold(Gradients, self.settings.trained_storage().bytes(elements.shard));
        }
    }
}

/// Sizes.
impl Simulation<'_> {
    fn gathered(&self, group: &UnitGroup) -> Bytes {
        if self.strategy.shards_weights() { self.model.gathered(group) } else { Bytes::ZERO }
    }

    /// The buffer that an all-gather of `group` lands in. One rank runs none.
    fn gather_buffer(&self, group: &UnitGroup) -> Bytes {
        if self.model.dims.dp_shard > 1 { self.gathered(group) } else { Bytes::ZERO }
    }

    fn operations(&self, layer: &UnitGroup) -> Vec<Operation> {
        let stages = layer.stages.iter();
        stages.flat_map(|&(stage, trained)| self.batch.operations(stage, trained)).collect()
    }

    /// What a layer leaves behind for backward.
    fn kept(&self, layer: &UnitGroup, saved: Bytes) -> Bytes {
        if !self.settings.checkpointing {
            return saved;
        }
        let stages = layer.stages.iter();
        let pinned = stages.map(|&(stage, weights)| self.batch.pinned_inputs(stage, weights));
        self.batch.hidden() + pinned.sum()
    }

    fn head_gradient(&self) -> Bytes {
        let Architecture { value_head, dimensions, .. } = self.model.architecture;
        self.table_gradient(if *value_head { 1 } else { dimensions.vocabulary })
    }

    /// The gradient of an embedding or a head with this many rows.
    fn table_gradient(&self, rows: u64) -> Bytes {
        if !self.settings.trains_base() {
            return Bytes::ZERO;
        }
        self.settings.compute.bytes(self.model.architecture.dimensions.hidden) * rows
    }
}

fn saved(operations: &[Operation]) -> Bytes {
    operations.iter().map(|operation| operation.saved).sum()
}

//! A walk through one pass, which notes what is alive at every moment that could be its peak.
//!
//! It follows FSDP2. FSDP1 and ZeRO 3 take the same path with their own units and buffers, and
//! the strategies that gather nothing take it with only activations.

mod collectives;

use shardlock_core::Bytes;

use super::Term::{GatherBuffers, KeptActivations, LayerActivations, UnitGradients};
use super::layer::{Batch, Operation};
use super::logits::Logits;
use super::units::{Group, Groups};
use super::{Moment, Peak, Settings, Term};
use crate::Architecture;

/// Which pass to walk through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Inference,
    /// Forward and backward, in which each unit's reduction makes its gradient shard.
    Training,
    /// The same, when the shards exist and each reduction is added to them.
    Accumulating,
    /// Forward and backward that add to whole gradients, and reduce nothing.
    Deferring,
    /// The last of those, in which each unit's whole gradient is reduced and freed.
    Flushing,
}

/// The highest moments of a pass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Heights {
    pub(super) peak: Peak,
    /// The most that activations and logits take, whenever that is.
    pub(super) working: Bytes,
}

struct Walk<'a> {
    architecture: &'a Architecture,
    settings: &'a Settings,
    groups: &'a Groups,
    pass: Pass,
    batch: Batch,
    logits: Logits,
    live: Peak,
    /// The last reduction's input, which lives until the next one starts.
    reduce_input: Bytes,
    heights: Heights,
}

/// Walks through `pass` on a card that holds `state` throughout.
pub(super) fn walk(
    architecture: &Architecture,
    settings: &Settings,
    groups: &Groups,
    state: Peak,
    pass: Pass,
) -> Heights {
    let training = pass != Pass::Inference;
    let tokens = if training { settings.backward_tokens } else { settings.forward_tokens };
    let batch = Batch::new(architecture, settings, tokens);
    let mut walk = Walk {
        logits: Logits::new(architecture, settings, &batch, training),
        live: state,
        reduce_input: Bytes::ZERO,
        heights: Heights::default(),
        architecture,
        settings,
        groups,
        pass,
        batch,
    };
    walk.forward();
    if training {
        walk.backward();
    }
    walk.heights
}

/// Passes.
impl Walk<'_> {
    fn forward(&mut self) {
        let (groups, hidden) = (self.groups, self.batch.hidden());
        let training = self.pass != Pass::Inference;
        self.gather_forward(&groups.root);
        self.gather_forward(&groups.embedding);
        self.note(Moment::Layer, &[(LayerActivations, hidden)]);
        self.release_forward(&groups.embedding);
        // The model's forward holds on to the embeddings, and to the rotation's sines and cosines.
        self.live[KeptActivations] +=
            hidden + self.batch.of(self.architecture.dimensions.head_size) * 2;
        for layer in &groups.layers {
            self.gather_forward(layer);
            let operations = self.operations(layer);
            let saved = saved(&operations);
            let inference = operations.iter().map(|o| o.inference).max().unwrap_or_default();
            let keeps_all = training && !self.settings.checkpointing;
            // At the end come the residual, the MLP's output and their sum.
            let running = if keeps_all { saved + hidden * 3 } else { inference };
            self.note(Moment::Layer, &[(LayerActivations, running)]);
            if training {
                self.hold(KeptActivations, self.kept(saved));
            }
            if !training || keeps_all {
                self.live[LayerActivations] = hidden;
            }
            self.release_forward(layer);
        }
        self.live[LayerActivations] = Bytes::ZERO;
        self.head_forward(training);
    }

    fn head_forward(&mut self, training: bool) {
        let (groups, hidden) = (self.groups, self.batch.hidden());
        let norm = self.batch.hidden_norm();
        // With gradients, the norm's fp32 input outlives the two casts of its output.
        let normalising = norm.inference + hidden * 2 * u64::from(training);
        self.note(Moment::Head, &[(LayerActivations, hidden + normalising)]);
        if training {
            // Of the embeddings and the last layer's output, one is no layer's kept input. It goes,
            // unless it is the leaf from which an adapter's gradients start.
            self.live[KeptActivations] += norm.saved;
            if self.settings.trains_base() || self.settings.checkpointing {
                self.live[KeptActivations] -= hidden;
            }
        } else {
            self.live[KeptActivations] = Bytes::ZERO;
        }
        self.live[LayerActivations] = hidden;
        self.gather_forward(&groups.head);
        self.note(Moment::Head, &[(Term::Logits, self.logits.head)]);
        if !(training && self.settings.trains_base()) {
            self.live[LayerActivations] = Bytes::ZERO;
        }
        self.release_forward(&groups.head);
        if self.reshards_root() {
            self.release(&groups.root);
        }
        self.live[GatherBuffers] = Bytes::ZERO;
        self.note(Moment::Loss, &[(Term::Logits, self.logits.loss)]);
    }

    fn backward(&mut self) {
        let groups = self.groups;
        self.note(Moment::LossBackward, &[(Term::Logits, self.logits.loss_backward)]);
        self.head_backward();
        let mut layers = groups.layers.iter().rev().peekable();
        while let Some(layer) = layers.next() {
            self.gather_backward(layer, layers.peek().copied().unwrap_or(&groups.embedding));
            self.layer_backward(layer);
            self.reduce(layer, Bytes::ZERO);
        }
        self.embedding_backward();
    }

    fn head_backward(&mut self) {
        let (groups, hidden) = (self.groups, self.batch.hidden());
        let (none, gradient) = (Group::default(), self.head_gradient());
        let last_layer = groups.layers.last().unwrap_or(&none);
        self.live[Term::Logits] = self.logits.waiting;
        if self.reshards_root() {
            self.gather_backward(&groups.root, last_layer);
        }
        if groups.head != none {
            self.gather_backward(&groups.head, last_layer);
        }
        self.live[Term::Logits] = Bytes::ZERO;
        self.live[UnitGradients] += gradient;
        let logits = (Term::Logits, self.logits.head_backward);
        self.note(Moment::HeadBackward, &[logits, (LayerActivations, hidden)]);
        self.live[LayerActivations] = hidden;
        self.reduce(&groups.head, gradient * u64::from(groups.head != none));
        let norm = self.batch.hidden_norm();
        self.note(Moment::HeadBackward, &[(LayerActivations, norm.backward - hidden)]);
        self.live[KeptActivations] -= norm.saved;
    }

    /// Each operation's backward finds what the ones before it saved, and the gradients of the
    /// ones after it. Checkpointing first runs the layer again to save all of that.
    fn layer_backward(&mut self, layer: &Group) {
        let operations = self.operations(layer);
        let mut saved = saved(&operations);
        let kept = self.kept(saved);
        if !self.settings.checkpointing {
            self.live[KeptActivations] -= kept;
        }
        for operation in operations.iter().rev() {
            self.live[UnitGradients] += operation.gradient;
            self.note(Moment::LayerBackward, &[(LayerActivations, saved + operation.backward)]);
            saved -= operation.saved;
        }
        if self.settings.checkpointing {
            self.live[KeptActivations] -= kept;
        }
    }

    /// The root and the embedding are reduced last, since no gradient flows into token ids.
    fn embedding_backward(&mut self) {
        let (groups, hidden) = (self.groups, self.batch.hidden());
        self.live[KeptActivations] = Bytes::ZERO;
        self.gather_backward(&groups.embedding, &Group::default());
        let gradient = self.table_gradient(self.architecture.dimensions.vocabulary);
        let tied = !self.architecture.ties.is_empty();
        self.live[UnitGradients] += gradient;
        self.note(Moment::EmbeddingBackward, &[]);
        self.live[LayerActivations] -= hidden;
        if tied {
            // The head's gradient and the embedding's are added into a third.
            self.note(Moment::EmbeddingBackward, &[(UnitGradients, gradient)]);
            self.live[UnitGradients] -= gradient;
        }
        let head_in_root = !tied && groups.head == Group::default();
        self.reduce(&groups.root, self.head_gradient() * u64::from(head_in_root));
        self.reduce(&groups.embedding, gradient);
    }
}

/// Sizes and bookkeeping.
impl Walk<'_> {
    fn hold(&mut self, term: Term, bytes: Bytes) {
        self.live[term] += bytes;
    }

    fn note(&mut self, moment: Moment, passing: &[(Term, Bytes)]) {
        let now = self.live.with(moment, passing);
        self.heights.working = self.heights.working.max(now.working());
        if now.total() > self.heights.peak.total() {
            self.heights.peak = now;
        }
    }

    fn operations(&self, layer: &Group) -> Vec<Operation> {
        let stages = layer.stages.iter();
        stages.flat_map(|&(stage, trained)| self.batch.operations(stage, trained)).collect()
    }

    /// What a layer leaves behind for backward.
    fn kept(&self, saved: Bytes) -> Bytes {
        if self.settings.checkpointing { self.batch.hidden() } else { saved }
    }

    fn head_gradient(&self) -> Bytes {
        let Architecture { value_head, dimensions, .. } = self.architecture;
        self.table_gradient(if *value_head { 1 } else { dimensions.vocabulary })
    }

    /// The gradient of an embedding or a head with this many rows.
    fn table_gradient(&self, rows: u64) -> Bytes {
        let row = self.settings.compute.bytes(self.architecture.dimensions.hidden);
        row * rows * u64::from(self.settings.trains_base())
    }
}

fn saved(operations: &[Operation]) -> Bytes {
    operations.iter().map(|operation| operation.saved).sum()
}

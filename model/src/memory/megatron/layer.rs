//! What one micro-batch takes in one layer.
//!
//! Each module is the highest of a few moments, and each moment is the tensors that megatron-core
//! has alive then. Attention is a flash kernel.

use shardlock_core::Bytes;

use super::config::{Config, Modules, WHOLE, scaled, share};
use crate::architecture::Stage as Piece;
use crate::memory::Settings;
use crate::{Architecture, Dtype, Unit};

/// What a piece of a model holds for one micro-batch, above what was there when it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Held {
    /// From its forward to its backward.
    pub(super) kept: Bytes,
    /// At the peak of a forward with gradients, `kept` included.
    pub(super) forward: Bytes,
    /// At the peak of its backward, likewise.
    pub(super) backward: Bytes,
    /// At the peak of a forward without gradients.
    pub(super) inference: Bytes,
    /// What its dispatchers hold of their last routing, whatever the micro-batches in flight.
    pub(super) routing: Bytes,
    /// From its backward to its next forward.
    pub(super) left: Bytes,
}

impl Held {
    fn new(kept: Bytes, forward: Bytes, backward: Bytes, inference: Bytes) -> Self {
        Self { kept, forward, backward, inference, ..Self::default() }
    }

    /// This and then `next`.
    pub(super) fn then(self, next: Self) -> Self {
        Self {
            kept: self.kept + next.kept,
            forward: self.forward.max(self.kept + next.forward),
            backward: (self.backward + next.left).max(self.kept + next.backward),
            inference: self.inference.max(next.inference),
            routing: self.routing + next.routing,
            left: self.left + next.left,
        }
    }

    /// The same with `bytes` alive throughout, and kept.
    pub(super) fn beside(self, bytes: Bytes) -> Self {
        Self {
            kept: self.kept + bytes,
            forward: self.forward + bytes,
            backward: self.backward + bytes,
            inference: self.inference + bytes,
            ..self
        }
    }

    /// The same when it keeps only `input`, and runs again in backward to make `output`.
    ///
    /// A dispatcher's routing holds on to the graph of that second run, and so to the graph's input
    /// and the input's gradient. Both are as large as `output`.
    pub(super) fn recomputed(self, input: Bytes, output: Bytes) -> Self {
        let backward = self.forward.max(self.backward + output);
        let left = only_if(self.routing > Bytes::ZERO, output * 2);
        Self { kept: input, forward: self.inference, backward, left, ..self }
    }

    /// The same when `bytes` of what it keeps are dropped after forward, and made again in backward.
    fn dropping(self, bytes: Bytes) -> Self {
        Self { kept: self.kept - bytes, ..self }
    }
}

pub(super) fn highest<const N: usize>(moments: [Bytes; N]) -> Bytes {
    moments.into_iter().max().unwrap_or_default()
}

pub(super) fn only_if(condition: bool, bytes: Bytes) -> Bytes {
    if condition { bytes } else { Bytes::ZERO }
}

/// One micro-batch on one rank.
pub(super) struct MicroBatch<'a> {
    pub(super) model: &'a Architecture,
    pub(super) config: &'a Config,
    pub(super) settings: &'a Settings,
    /// The tokens that the rank's matrices see.
    pub(super) tokens: u64,
    /// Those of them that are in its part of the residual stream.
    own_tokens: u64,
}

impl<'a> MicroBatch<'a> {
    pub(super) fn new(
        model: &'a Architecture,
        config: &'a Config,
        settings: &'a Settings,
        tokens: u64,
    ) -> Self {
        let tokens = share(tokens, config.cp);
        let own_tokens = share(tokens, if config.sequence_parallel { config.tp } else { 1 });
        Self { model, config, settings, tokens, own_tokens }
    }

    pub(super) fn matrix(&self, rows: u64, columns: u64) -> Bytes {
        self.settings.compute.bytes(rows) * columns
    }

    /// A rank's slice of a tensor that is `width` wide.
    fn slice(&self, width: u64) -> Bytes {
        self.matrix(self.tokens, share(width, self.config.tp))
    }

    /// The rank's part of the residual stream.
    pub(super) fn stream(&self) -> Bytes {
        self.matrix(self.own_tokens, self.model.dimensions.hidden)
    }

    /// All of it, as sequence parallelism gathers it. Without that, nothing.
    pub(super) fn gathered(&self) -> Bytes {
        let whole = self.matrix(self.tokens, self.model.dimensions.hidden);
        only_if(self.own_tokens < self.tokens, whole)
    }

    /// The gradient of a weight with `outputs` rows on this rank, before it is added to the buffer.
    pub(super) fn weight_gradient(&self, outputs: u64) -> Bytes {
        let is_made = !self.config.fused_kernels && self.settings.trains_base();
        only_if(is_made, self.matrix(outputs, self.model.dimensions.hidden))
    }

    /// A decoder layer, with its input.
    pub(super) fn layer(&self, unit: &Unit) -> Held {
        let stream = self.stream();
        let recompute = self.config.recompute;
        let mut attention = Held::default();
        let mut dense = None;
        let mut routed = None;
        for &piece in &unit.stages {
            match piece {
                Piece::Norm => {}
                Piece::Attention { .. } => attention = self.attention(unit, piece),
                Piece::Mlp { width } => dense = Some(self.mlp(width)),
                Piece::Experts { width, active } => routed = Some(self.experts(width, active)),
            }
        }
        let again_if = |module, held: Held| {
            if recompute.has(module) { held.recomputed(Bytes::ZERO, stream) } else { held }
        };
        let feed_forward = match (routed, dense) {
            (Some(routed), Some(shared)) => {
                // The shared experts run first, and their output waits for the others'.
                let routed = routed.beside(stream).dropping(stream);
                again_if(Modules::MOE, again_if(Modules::SHARED_EXPERTS, shared).then(routed))
            }
            (Some(routed), None) => again_if(Modules::MOE, routed),
            (None, dense) => again_if(Modules::MLP, dense.unwrap_or_default()),
        };
        // A norm keeps its input, and the matrix after it keeps its output.
        let dropped = only_if(recompute.has(Modules::NORMS), stream);
        let normed = |held: Held| held.beside(stream * 2).dropping(dropped);
        // Its output is added to the stream in a new tensor.
        let summing = Held::new(Bytes::ZERO, stream * 2, Bytes::ZERO, stream * 2);
        let mut feed_forward = normed(feed_forward.then(summing));
        feed_forward.inference += stream;
        let mut attention = normed(attention);
        // The gradient of the residual stream is a tensor of its own by then.
        attention.backward += stream;
        let sandwiches = unit.stages.iter().filter(|&&piece| piece == Piece::Norm).skip(2).count();
        attention.then(Held::default().beside(stream * sandwiches as u64)).then(feed_forward)
    }

    fn attention(&self, unit: &Unit, piece: Piece) -> Held {
        let Piece::Attention { query, key, value, output, normed, .. } = piece else {
            return Held::default();
        };
        let Config { tp, recompute, fused_kernels, .. } = *self.config;
        let sizes = self.model.dimensions;
        let width_of = |norm: &str| -> u64 {
            let norms = unit.tensors.iter().filter(|it| it.name.contains(norm));
            norms.map(|tensor| tensor.elements()).sum()
        };
        let latent = width_of("_a_layernorm");
        let kv_heads = key / sizes.head_size.max(1);
        // Ranks that outnumber the KV heads gather all of the projection, and take a head each.
        let shares_heads = latent == 0 && u64::from(tp) > kv_heads;
        let kv =
            |width| self.slice(width).max(self.matrix(self.tokens, sizes.head_size.min(width)));
        let (q, k, v, o) = (self.slice(query), kv(key), kv(value), self.slice(output));
        let projected = self.gathered() + self.stream();
        let log_sums = Dtype::F32.bytes(self.tokens) * share(sizes.heads, tp);
        let core = q + k + v + o + log_sums;
        let gradients =
            highest([self.gathered() + o + self.weight_gradient(share(output, tp)), o + q + k + v]);

        if latent > 0 {
            let latents = self.matrix(self.own_tokens, latent) * 2;
            // The up-projections' outputs are cut apart and joined again.
            let peak = latents + highest([(q + k + v) * 2, core + projected]);
            // A divided down-projection is gathered whole, and the query's norm keeps a view of that.
            let others = self.matrix(self.tokens - self.own_tokens, width_of("q_a_layernorm"));
            let rotated = query.saturating_sub(value) / sizes.heads.max(1);
            let tables = only_if(!fused_kernels, self.matrix(self.tokens, rotated) * 4);
            let kept = latents + core + tables + only_if(!self.config.transformer_engine, others);
            let held = Held::new(kept, peak, kept + gradients, peak);
            return held.dropping(only_if(recompute.has(Modules::UP_PROJECTIONS), q + k + v));
        }

        let whole = self.matrix(self.tokens, query.saturating_add(key).saturating_add(value));
        let mixed = if shares_heads { whole } else { q + k + v };
        let tables = only_if(!fused_kernels, self.matrix(self.tokens, sizes.head_size) * 4);
        let rotating = q * if fused_kernels { 2 } else { 4 } + only_if(normed, k);
        let gathering = only_if(shares_heads, mixed + self.slice(query) + self.slice(key) * 2);
        let inference = mixed + highest([gathering, rotating, core + projected]);
        // Keys and values are views of the projection, so whatever keeps one of them keeps it all.
        let keeps_view = recompute.has(Modules::CORE_ATTENTION) && !fused_kernels;
        // With one KV head the queries are such a view too. Otherwise their norm keeps a copy.
        let queries = only_if(normed && u64::from(tp) < kv_heads, q);
        let kept = core + tables + queries + only_if(normed || keeps_view, mixed);
        let forward = inference + tables + queries;
        Held::new(kept, forward, kept + gradients, inference)
            .dropping(only_if(keeps_view, v + log_sums))
    }

    /// A gated MLP. It keeps both halves of its first product, and their activation.
    fn mlp(&self, width: u64) -> Held {
        let inner = self.slice(width);
        let down = self.weight_gradient(share(width, self.config.tp));
        let projected = self.gathered() + self.stream();
        let (activating, differentiating) = if self.config.fused_kernels { (3, 5) } else { (4, 7) };
        let kept = inner * 3;
        Held {
            kept,
            forward: highest([inner * activating, kept + projected]),
            backward: highest([
                kept + self.gathered() + inner + down,
                inner * differentiating,
                inner * 2 + projected + down * 2,
            ]),
            inference: highest([inner * activating, inner + projected]),
            ..Held::default()
        }
    }

    /// The routed experts, with the all-to-all dispatcher.
    fn experts(&self, width: u64, active: u64) -> Held {
        let Config { ep, etp, fused_kernels, pads_experts, recompute, .. } = *self.config;
        let sizes = self.model.dimensions;
        let local = share(sizes.experts, ep).max(1);
        let routed = self.own_tokens.saturating_mul(active);
        // At worst every rank sends a token to as many of this rank's experts as it can.
        let worst = u64::from(ep).saturating_mul(active.min(local)) * u64::from(WHOLE);
        let worst = u32::try_from(worst / active.max(1)).unwrap_or(u32::MAX);
        let load = self.config.load_thousandths.min(if pads_experts { u32::MAX } else { worst });
        let arriving = scaled(routed, load);
        let rows = arriving.saturating_mul(etp.into());

        let input = self.matrix(rows, sizes.hidden);
        let inner = self.matrix(rows, share(width, etp));
        let scores = Dtype::F32.bytes(self.own_tokens) * sizes.experts;
        let kept = input + inner * 3 + scores;
        let dropped = only_if(recompute.has(Modules::EXPERT_ACTIVATION), inner);
        if fused_kernels {
            // All experts run at once, and no dispatcher holds less than their input and output.
            let backward = kept + highest([input + inner, inner * 2]);
            let inference = input + highest([inner * 3, inner + input]);
            return Held::new(kept, kept + input, backward, inference).dropping(dropped);
        }

        let sent_rows = if pads_experts { arriving } else { routed };
        let sent = self.matrix(sent_rows, sizes.hidden);
        let received = self.matrix(arriving, sizes.hidden);
        let exchanged = only_if(ep > 1, received);
        let is_sorted = local > 1;
        let is_copied = is_sorted || etp > 1;
        // The dispatcher's tensors stay until the layer returns. The last of them is the input.
        let waiting = sent + exchanged - only_if(!is_copied, input);
        let one = |bytes: Bytes| Bytes(bytes.0.div_ceil(local));
        let earlier_outputs = input - one(input);
        let combining = input + only_if(is_sorted, input) + only_if(etp > 1, received);
        let returning = received + only_if(ep > 1, sent) + only_if(ep == 1, self.stream());
        let down = self.weight_gradient(share(width, etp));
        let forward = highest([earlier_outputs + one(inner), combining, returning]);
        let inference = highest([
            input + earlier_outputs + one(inner) * 4,
            input + input + one(inner),
            input + combining,
            only_if(!is_copied, input) + returning,
        ]);
        // The experts run one by one, and the gradient of their joined output stays until the last.
        let joined = only_if(is_sorted, input);
        let backward = highest([
            kept + highest([sent + exchanged, input + joined, input + one(inner) + down]),
            kept + joined + one(inner) * 5,
            kept + joined + one(input) + down * 2 - one(inner),
        ]);
        // A probability and a flag for each token and expert, and an index for each row that is sent.
        let routing = Bytes(3) * self.own_tokens * sizes.experts + Bytes(8) * sent_rows;
        let held = Held::new(kept, kept + waiting + forward, backward, waiting + inference);
        Held { routing, ..held }.dropping(dropped)
    }
}

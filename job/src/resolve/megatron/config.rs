//! From `[models.NAME.megatron]` to Megatron's settings.

use shardlock_model::memory::megatron::{
    CHUNKS_MAX, Config, LayerSplit, Layout, Modules, Recompute,
};
use shardlock_model::{Architecture, Dtype, UnitKind};

use crate::error::{JobError, Key};
use crate::file::{Factor, MegatronTable, RecomputeName};
use crate::range::{End, Range};
use crate::resolve::count::positive;
use crate::words::suggest;

/// Balanced routing, and a rank that gets twice its share. The second is an assumption: nothing
/// bounds the load but the number of experts, and no figure for it in RL has been published.
const LOAD: Range<Factor> = Range { low: Factor::new(1.0), high: Factor::new(2.0) };
/// Far more than any model predicts.
const MTP_LAYERS_MAX: u32 = 64;

/// A model's Megatron table, with what else its settings depend on.
pub(super) struct Keys<'a> {
    pub table: &'a MegatronTable,
    pub key: Key,
    pub architecture: &'a Architecture,
    pub ranks: u32,
    pub is_trained: bool,
    /// What the model or the batch gives.
    pub micro_batches: Option<u32>,
}

impl MegatronTable {
    /// Its settings at the high end, for `architecture` on `ranks` GPUs.
    #[doc(hidden)]
    pub fn config(
        &self,
        architecture: &Architecture,
        ranks: u32,
        is_trained: bool,
    ) -> Result<Config, JobError> {
        let key = Key::of(["megatron"]);
        Keys { table: self, key, architecture, ranks, is_trained, micro_batches: None }
            .config(End::High)
    }
}

impl Keys<'_> {
    pub(super) fn config(&self, end: End) -> Result<Config, JobError> {
        let table = self.table;
        let mut config = Config::default();
        config.ranks = self.ranks;
        config.tp = self.count(table.tensor_parallel, "tensor_parallel")?.unwrap_or(1);
        config.pp = self.count(table.pipeline_parallel, "pipeline_parallel")?.unwrap_or(1);
        config.cp = self.count(table.context_parallel, "context_parallel")?.unwrap_or(1);
        config.ep = self.count(table.expert_parallel, "expert_parallel")?.unwrap_or(1);
        config.etp = self
            .count(table.expert_tensor_parallel, "expert_tensor_parallel")?
            .unwrap_or(config.tp);
        config.sequence_parallel = table.sequence_parallel != Some(false);
        config.mtp_layers = table.mtp_layers.unwrap_or(0);
        config.vocabulary_multiple =
            self.count(table.vocabulary_multiple, "vocabulary_multiple")?.unwrap_or(0);
        self.split(&mut config)?;
        self.optimizer(&mut config)?;
        config.recompute = self.recompute()?;
        let micro_batches = table.micro_batches.map(|count| count.at(end));
        config.micro_batches = self.count(micro_batches, "micro_batches")?.or(self.micro_batches);

        config.pads_experts = table.pads_to_capacity == Some(true);
        let load = table.expert_load.unwrap_or(LOAD).at(end);
        config.load_thousandths = match table.expert_capacity {
            Some(capacity) if config.pads_experts => capacity,
            capacity => capacity.map_or(load, |capacity| capacity.min(load)),
        }
        .thousandths();
        config.deepep = table.deepep == Some(true);
        config.fp32_logits = table.fp32_logits != Some(false);
        config.entropy_copies_logits = table.entropy_copies_logits != Some(false);
        config.divides_logits = table.divides_logits == Some(true);
        config.loss_chunk = table.loss_chunk;
        config.extra_loss_forward = table.extra_loss_forward.unwrap_or_default().at(end).0;
        config.extra_loss_backward = table.extra_loss_backward.unwrap_or_default().at(end).0;
        config.releases_communicators = table.releases_communicators == Some(true);
        config.transformer_engine = table.transformer_engine != Some(false);
        config.fused_kernels = config.transformer_engine;
        // Bridges differ in whether they divide an encoder or wrap Transformers' own.
        config.splits_towers = end == End::Low;
        self.refuse_conflicts(&config)?;
        Ok(config)
    }

    /// A note on the experts' load, if the high end has ours and it matters.
    pub(super) fn assumed_load(&self, high: &Config) -> Option<String> {
        let is_ours =
            self.table.expert_load.or(self.table.expert_capacity.map(Range::from)).is_none();
        let note = "no `megatron.expert_load` is given, so the busiest rank's experts get 1 to 2 \
                    times their share of the tokens";
        (is_ours && high.ep > 1).then(|| note.to_owned())
    }

    fn count(&self, value: Option<u32>, name: &str) -> Result<Option<u32>, JobError> {
        positive(value, &self.key.name(name))
    }

    fn refuse(&self, name: &str, message: impl Into<String>, help: &str) -> JobError {
        self.key.name(name).error(message.into()).help(help)
    }

    fn layers(&self) -> u32 {
        self.architecture.units.iter().filter(|unit| unit.kind == UnitKind::Layer).count() as u32
    }

    fn split(&self, config: &mut Config) -> Result<(), JobError> {
        let table = self.table;
        let first = self.count(table.first_stage_layers, "first_stage_layers")?;
        let last = self.count(table.last_stage_layers, "last_stage_layers")?;
        let embedding = table.embedding_as_layer == Some(true);
        let loss = table.loss_as_layer == Some(true);
        let per_chunk = self.count(table.layers_per_virtual_stage, "layers_per_virtual_stage")?;
        let given = self.count(table.virtual_stages, "virtual_stages")?;
        let has_ends = first.or(last).is_some();
        let ways = [table.layout.is_some(), has_ends, embedding || loss || per_chunk.is_some()];
        if ways.into_iter().filter(|&way| way).count() > 1 || given.and(per_chunk).is_some() {
            let error = self.key.error("the layers are split among the stages in two ways");
            return Err(error.help(
                "keep one of `layout`, the layers of the first and last stages, and an even split",
            ));
        }

        config.virtual_stages = given.unwrap_or(1);
        config.split = LayerSplit::Even { embedding, loss };
        if let Some(text) = &table.layout {
            self.lay_out(text, config)?;
        } else if has_ends {
            config.split = LayerSplit::Ends { first, last };
            self.refuse_bad_ends([first, last], config.pp)?;
        } else if let Some(per_chunk) = per_chunk {
            let slots = self.layers() + u32::from(embedding) + u32::from(loss);
            let round = config.pp.saturating_mul(per_chunk);
            if slots == 0 || !slots.is_multiple_of(round) {
                let message =
                    format!("{slots} layers make no chunks of {per_chunk} on {} stages", config.pp);
                return Err(self.refuse(
                    "layers_per_virtual_stage",
                    message,
                    "choose a divisor of a stage's layers",
                ));
            }
            config.virtual_stages = slots / round;
        }
        if config.pp.saturating_mul(config.virtual_stages) > CHUNKS_MAX {
            let message = format!("a pipeline has at most {CHUNKS_MAX} chunks over all its stages");
            return Err(self.refuse("pipeline_parallel", message, "use fewer stages"));
        }
        Ok(())
    }

    fn lay_out(&self, text: &str, config: &mut Config) -> Result<(), JobError> {
        let refuse = |message: String| {
            self.refuse("layout", message, "write one such as \"Et*3|(tt|)*29,L\"")
        };
        let layout = text.parse::<Layout>().map_err(|error| refuse(error.to_string()))?;
        let (chunks, layers) = (layout.chunks(), self.layers());
        if layout.layers() != layers {
            return Err(refuse(format!(
                "it has {} layers, and the model {layers}",
                layout.layers()
            )));
        }
        let each = self.table.virtual_stages.unwrap_or(chunks / config.pp);
        if each.saturating_mul(config.pp) != chunks {
            return Err(refuse(format!("its {chunks} chunks do not fill {} stages", config.pp)));
        }
        if self.table.mtp_layers.is_some_and(|given| given != layout.mtp_layers()) {
            return Err(refuse("it has another number of m than `mtp_layers`".to_owned()));
        }
        config.virtual_stages = each;
        config.mtp_layers = layout.mtp_layers();
        config.split = LayerSplit::Layout(layout);
        Ok(())
    }

    fn refuse_bad_ends(&self, ends: [Option<u32>; 2], stages: u32) -> Result<(), JobError> {
        let name = if ends[0].is_some() { "first_stage_layers" } else { "last_stage_layers" };
        let given = ends.into_iter().flatten();
        let taken = given.clone().fold(0, u32::saturating_add);
        let layers = self.layers();
        let fits = match stages.checked_sub(given.count() as u32) {
            None => false,
            Some(0) => taken == layers,
            Some(_) => taken < layers,
        };
        if fits {
            return Ok(());
        }
        let message =
            format!("{stages} stages cannot share {layers} layers with {taken} at the ends");
        Err(self.refuse(
            name,
            message,
            "leave some layers for each stage between them, and no more",
        ))
    }

    fn optimizer(&self, config: &mut Config) -> Result<(), JobError> {
        let table = self.table;
        config.distributed_optimizer = table.distributed_optimizer != Some(false);
        config.gradients = table.gradient_dtype.unwrap_or(Dtype::F32);
        let moments =
            [table.exp_avg_dtype, table.exp_avg_sq_dtype].map(|it| it.unwrap_or(Dtype::F32));
        config.precision_aware = (table.precision_aware_optimizer == Some(true)).then_some(moments);
        if config.precision_aware.is_none() && moments != [Dtype::F32; 2] {
            let name = if moments[0] == Dtype::F32 { "exp_avg_sq_dtype" } else { "exp_avg_dtype" };
            let message = "only the precision-aware optimizer has narrower moments";
            return Err(self.refuse(name, message, "add `precision_aware_optimizer = true`"));
        }
        let fraction = table.optimizer_offload.unwrap_or(0.0);
        if !(0.0..=1.0).contains(&fraction) {
            let message = format!("{fraction} is not a fraction of the optimizer");
            return Err(self.refuse("optimizer_offload", message, "write a number from 0 to 1"));
        }
        config.offloaded_thousandths = Factor::new(fraction).thousandths();
        Ok(())
    }

    fn recompute(&self) -> Result<Recompute, JobError> {
        let layers = self.count(self.table.recompute_layers, "recompute_layers")?.unwrap_or(1);
        let and = |modules: Modules, name: &String| {
            modules.and(name).ok_or_else(|| {
                let known = suggest(name, Modules::NAMES);
                self.refuse("recompute_modules", format!("unknown module `{name}`"), &known)
            })
        };
        Ok(match self.table.recompute {
            None | Some(RecomputeName::None) => Recompute::None,
            Some(RecomputeName::Uniform) => Recompute::Uniform(layers),
            Some(RecomputeName::Block) => Recompute::Block(layers),
            Some(RecomputeName::Selective) => {
                Recompute::Selective(match &self.table.recompute_modules {
                    Some(names) => names.iter().try_fold(Modules::default(), and)?,
                    None => Modules::CORE_ATTENTION,
                })
            }
        })
    }

    /// What Megatron itself refuses, and keys that could do nothing beside the others.
    fn refuse_conflicts(&self, config: &Config) -> Result<(), JobError> {
        let table = self.table;
        let is_sparse = self.architecture.dimensions.experts > 0;
        let is_full = matches!(config.recompute, Recompute::Uniform(_) | Recompute::Block(_));
        let is_selective = matches!(config.recompute, Recompute::Selective(_));
        let conflicts = [
            (
                config.ep > 1 && !is_sparse,
                "expert_parallel",
                "the model has no routed experts",
                "remove it",
            ),
            (
                self.is_trained && is_sparse && config.tp > 1 && !config.sequence_parallel,
                "sequence_parallel",
                "Megatron trains experts under tensor parallelism only with sequence parallelism",
                "turn it on",
            ),
            (
                config.virtual_stages > 1 && config.pp == 1,
                "virtual_stages",
                "one stage has nothing to interleave",
                "raise `pipeline_parallel`, or remove it",
            ),
            (
                config.virtual_stages > 1
                    && config.pp == 2
                    && matches!(config.split, LayerSplit::Ends { first: Some(_), last: Some(_) }),
                "last_stage_layers",
                "Megatron cannot interleave two stages whose layers are both given",
                "give only the first stage's layers",
            ),
            (
                config.precision_aware.is_some() && !config.distributed_optimizer,
                "precision_aware_optimizer",
                "it needs the distributed optimizer",
                "remove `distributed_optimizer = false`",
            ),
            (
                table.recompute_layers.is_some() && !is_full,
                "recompute_layers",
                "no whole layers are recomputed",
                "set `recompute` to uniform or block, or remove it",
            ),
            (
                table.recompute_modules.is_some() && !is_selective,
                "recompute_modules",
                "recomputation is not selective",
                "add `recompute = \"selective\"`, or remove it",
            ),
            (
                config.pads_experts && table.expert_capacity.is_none(),
                "pads_to_capacity",
                "the experts have no capacity",
                "add `expert_capacity`, or remove it",
            ),
            (
                table.expert_load.is_some_and(|load| load.low < LOAD.low),
                "expert_load",
                "the busiest rank gets at least the mean",
                "write 1 or more",
            ),
            (
                table.loss_chunk == Some(0),
                "loss_chunk",
                "a chunk has at least one token",
                "remove it",
            ),
            (
                config.mtp_layers > MTP_LAYERS_MAX,
                "mtp_layers",
                "at most 64 are read",
                "write fewer",
            ),
        ];
        match conflicts.into_iter().find(|conflict| conflict.0) {
            Some((_, name, message, help)) => Err(self.refuse(name, message, help)),
            None => Ok(()),
        }
    }
}

//! From a launch's Megatron settings to `[models.NAME.megatron]`.

use shardlock_job::file::{Factor, MegatronTable, RecomputeName};
use shardlock_model::{Architecture, Dtype};

use super::Work;
use super::spelling::Reader;
use crate::Refusal;

/// Megatron-LM pads the vocabulary to a multiple of this times the tensor-parallel size.
const VOCABULARY_MULTIPLE: u32 = 128;

/// For each key of the table, the setting that it comes from.
const SOURCES: &[(&str, &str)] = &[
    ("tensor_parallel", "tensor_model_parallel_size"),
    ("pipeline_parallel", "pipeline_model_parallel_size"),
    ("context_parallel", "context_parallel_size"),
    ("expert_parallel", "expert_model_parallel_size"),
    ("expert_tensor_parallel", "expert_tensor_parallel_size"),
    ("virtual_stages", "virtual_pipeline_model_parallel_size"),
    ("layers_per_virtual_stage", "num_layers_per_virtual_pipeline_stage"),
    ("first_stage_layers", "num_layers_in_first_pipeline_stage"),
    ("last_stage_layers", "num_layers_in_last_pipeline_stage"),
    ("layout", "pipeline_model_parallel_layout"),
    ("mtp_layers", "mtp_num_layers"),
    ("precision_aware_optimizer", "use_precision_aware_optimizer"),
    ("optimizer_offload", "optimizer_offload_fraction"),
    ("recompute_layers", "recompute_num_layers"),
    ("pads_to_capacity", "moe_pad_expert_input_to_capacity"),
    ("megatron", "pipeline_model_parallel_size"),
];

/// Megatron's name for a key of the table.
pub(super) fn source_of(key: &str) -> &str {
    SOURCES.iter().find(|(own, _)| *own == key).map_or(key, |(_, name)| name)
}

/// Settings at which Megatron stops. The table has them as `value` for `name` would leave them.
pub(super) struct Conflict {
    pub message: &'static str,
    pub name: &'static str,
    pub value: &'static str,
}

/// A table as it is filled.
pub(super) struct Draft<'a> {
    reader: Reader<'a>,
    model: &'a Architecture,
    pub table: MegatronTable,
    pub conflicts: Vec<Conflict>,
}

impl<'a> Draft<'a> {
    pub(super) fn read(
        reader: Reader<'a>,
        model: &'a Architecture,
        work: Work,
    ) -> Result<Self, Refusal> {
        let mut draft =
            Self { reader, model, table: MegatronTable::default(), conflicts: Vec::new() };
        draft.refuse_another_shape()?;
        draft.read_sizes(work)?;
        draft.read_split()?;
        if model.dimensions.experts > 0 {
            draft.read_experts()?;
        }
        if work == Work::Trained {
            draft.read_recomputation()?;
            draft.read_optimizer()?;
        }
        Ok(draft)
    }

    fn conflict(&mut self, message: &'static str, name: &'static str, value: &'static str) {
        self.conflicts.push(Conflict { message, name, value });
    }

    /// Sizes come from the model's config, so Megatron must be building that model.
    fn refuse_another_shape(&self) -> Result<(), Refusal> {
        let sizes = self.model.dimensions;
        let mut shape = vec![
            ("num_layers", sizes.layers),
            ("hidden_size", sizes.hidden),
            ("num_attention_heads", sizes.heads),
            ("num_moe_experts", sizes.experts),
        ];
        shape.extend(self.model.experts_per_token().map(|active| ("moe_router_topk", active)));
        for (name, own) in shape {
            if self.reader.positive(name)?.is_some_and(|given| u64::from(given) != own) {
                let what = format!("a model that differs from its config, which has {own} here");
                return Err(self.reader.unmodelled(name, &what));
            }
        }
        Ok(())
    }

    /// A parallel size. Process groups and layers may take theirs from different keys.
    fn size(&self, name: &str) -> Result<Option<u32>, Refusal> {
        let keys = self.reader.keys;
        let size = self.reader.count(name)?;
        let given = self.reader.keys_with_values(name);
        if let Some(winner) = given.first().filter(|it| it.added && !self.reader.has_arguments()) {
            let own = given.iter().find(|it| !it.added).map(|it| keys.count(&it.key));
            if own.transpose()?.or(Some(1)) != size {
                let what = "layers with another parallel size than their process groups";
                return Err(keys.unmodelled(&winner.key, what));
            }
        }
        Ok(size)
    }

    fn read_sizes(&mut self, work: Work) -> Result<(), Refusal> {
        let reader = self.reader;
        let is_sparse = self.model.dimensions.experts > 0;
        let above_one = |size: Option<u32>| size.filter(|size| *size > 1);
        self.table.tensor_parallel = above_one(self.size("tensor_model_parallel_size")?);
        self.table.pipeline_parallel = above_one(self.size("pipeline_model_parallel_size")?);
        self.table.context_parallel = above_one(self.size("context_parallel_size")?);
        self.table.expert_parallel = above_one(self.size("expert_model_parallel_size")?);
        self.table.expert_tensor_parallel = self.size("expert_tensor_parallel_size")?;
        if !is_sparse && self.table.expert_parallel.take().is_some() {
            let message = "expert parallelism needs a model with routed experts";
            self.conflict(message, "expert_model_parallel_size", "1");
        }
        if !reader.flag("sequence_parallel")? {
            if is_sparse && work == Work::Trained && self.table.tensor_parallel.is_some() {
                let message = "Megatron trains experts under tensor parallelism only with sequence parallelism";
                self.conflict(message, "sequence_parallel", "true");
            } else {
                self.table.sequence_parallel = Some(false);
            }
        }
        self.table.mtp_layers = reader.positive("mtp_num_layers")?;
        let padding = reader.has_arguments().then_some(VOCABULARY_MULTIPLE);
        self.table.vocabulary_multiple = match reader.text("make_vocab_size_divisible_by")? {
            Some(_) => reader.positive("make_vocab_size_divisible_by")?,
            None => padding,
        };
        Ok(())
    }

    fn read_split(&mut self) -> Result<(), Refusal> {
        let reader = self.reader;
        let table = &mut self.table;
        let on = |name| Ok::<_, Refusal>(reader.flag(name)?.then_some(true));
        table.first_stage_layers = reader.count("num_layers_in_first_pipeline_stage")?;
        table.last_stage_layers = reader.count("num_layers_in_last_pipeline_stage")?;
        table.embedding_as_layer = on("account_for_embedding_in_pipeline_split")?;
        table.loss_as_layer = on("account_for_loss_in_pipeline_split")?;
        let name = "pipeline_model_parallel_layout";
        if reader.keys.settings.under(&reader.key_of(name)).next().is_some() {
            return Err(reader.unmodelled(name, "a pipeline layout that is written as a list"));
        }
        table.layout = reader.text(name)?;
        table.layers_per_virtual_stage = reader.count("num_layers_per_virtual_pipeline_stage")?;
        let name = "virtual_pipeline_model_parallel_size";
        table.virtual_stages = reader.count(name)?.filter(|chunks| *chunks > 1);
        if table.pipeline_parallel.is_none() && table.virtual_stages.take().is_some() {
            self.conflict("one stage has nothing to interleave", name, "null");
        }
        if self.table.pipeline_parallel.is_none() && reader.has_arguments() {
            let message = "a stage's own number of layers needs a pipeline";
            if self.table.first_stage_layers.take().is_some() {
                self.conflict(message, "num_layers_in_first_pipeline_stage", "null");
            }
            if self.table.last_stage_layers.take().is_some() {
                self.conflict(message, "num_layers_in_last_pipeline_stage", "null");
            }
        }
        Ok(())
    }

    fn read_experts(&mut self) -> Result<(), Refusal> {
        let reader = self.reader;
        // Megatron takes a negative factor as none.
        let capacity = reader.number("moe_expert_capacity_factor")?.filter(|it| *it > 0.0);
        self.table.expert_capacity = capacity.map(|factor| Factor::new(factor.max(0.001)));
        self.table.pads_to_capacity =
            reader.flag("moe_pad_expert_input_to_capacity")?.then_some(true);
        let name = "moe_token_dispatcher_type";
        match reader.word(name)?.as_str() {
            "" | "alltoall" | "alltoall_seq" => {
                if reader.flag("moe_enable_deepep")? {
                    self.conflict("DeepEP needs the flex dispatcher", name, "flex");
                    self.table.deepep = Some(true);
                }
            }
            "flex" => self.table.deepep = Some(true),
            "allgather" => return Err(reader.unmodelled(name, "the all-gather dispatcher")),
            _ => return Err(reader.bad(name, "expected alltoall, flex or allgather")),
        }
        Ok(())
    }

    fn read_recomputation(&mut self) -> Result<(), Refusal> {
        let reader = self.reader;
        let recomputes_experts = reader.flag("moe_layer_recompute")?;
        let mut granularity = reader.word("recompute_granularity")?;
        if reader.flag("recompute_activations")? || recomputes_experts && granularity != "full" {
            granularity = "selective".into();
        }
        match granularity.as_str() {
            "" | "none" => {}
            "selective" => {
                if reader.count("recompute_num_layers")?.is_some() {
                    let message = "selective recomputation takes no number of layers";
                    self.conflict(message, "recompute_num_layers", "null");
                }
                if reader.has_arguments() && reader.text("recompute_method")?.is_some() {
                    let message = "selective recomputation takes no method";
                    self.conflict(message, "recompute_method", "null");
                }
                let mut modules = reader.list("recompute_modules")?;
                if recomputes_experts {
                    modules.get_or_insert_with(|| vec!["core_attn".into()]).push("moe".into());
                }
                self.table.recompute = Some(RecomputeName::Selective);
                self.table.recompute_modules = modules;
            }
            "full" => self.read_full_recomputation(recomputes_experts)?,
            _ => return Err(reader.bad("recompute_granularity", "expected full or selective")),
        }
        Ok(())
    }

    fn read_full_recomputation(&mut self, recomputes_experts: bool) -> Result<(), Refusal> {
        let reader = self.reader;
        if recomputes_experts {
            let message = "full recomputation covers the experts already";
            self.conflict(message, "moe_layer_recompute", "false");
        }
        self.table.recompute = Some(match reader.word("recompute_method")?.as_str() {
            "uniform" => RecomputeName::Uniform,
            "block" => RecomputeName::Block,
            "" => {
                self.conflict("full recomputation needs a method", "recompute_method", "uniform");
                RecomputeName::Uniform
            }
            _ => return Err(reader.bad("recompute_method", "expected uniform or block")),
        });
        self.table.recompute_layers = reader.count("recompute_num_layers")?;
        if self.table.recompute_layers.is_none() {
            let message = "full recomputation needs a number of layers";
            self.conflict(message, "recompute_num_layers", "1");
        }
        Ok(())
    }

    fn has_fp32_gradients(&self) -> Result<bool, Refusal> {
        let reader = self.reader;
        if !reader.has_arguments() || reader.text("grad_reduce_in_fp32")?.is_some() {
            return reader.flag("grad_reduce_in_fp32");
        }
        // Megatron-LM's `validate_args` turns it on for bf16, unless it is asked not to.
        let is_narrow = reader.flag("fp16")?
            || reader.flag("grad_reduce_in_bf16")?
            || reader.dtype("main_grads_dtype")?.is_some_and(|dtype| dtype != Dtype::F32);
        Ok(reader.flag("accumulate_allreduce_grads_in_fp32")? || !is_narrow)
    }

    fn read_optimizer(&mut self) -> Result<(), Refusal> {
        let reader = self.reader;
        let narrow = |name| Ok::<_, Refusal>(reader.dtype(name)?.filter(|it| *it != Dtype::F32));
        self.table.gradient_dtype = (!self.has_fp32_gradients()?).then_some(Dtype::Bf16);
        self.table.exp_avg_dtype = narrow("exp_avg_dtype")?;
        self.table.exp_avg_sq_dtype = narrow("exp_avg_sq_dtype")?;
        let offloads = reader.flag("optimizer_cpu_offload")?;
        if offloads {
            let whole = if reader.has_arguments() { 1.0 } else { 0.0 };
            let fraction = reader.number("optimizer_offload_fraction")?.unwrap_or(whole);
            self.table.optimizer_offload = Some(fraction).filter(|fraction| *fraction != 0.0);
        }

        let name = "use_precision_aware_optimizer";
        let mut is_precision_aware = reader.flag(name)?;
        let has_narrow_state = self.table.exp_avg_dtype.or(self.table.exp_avg_sq_dtype).is_some()
            || narrow("main_grads_dtype")?.is_some();
        if !is_precision_aware && has_narrow_state {
            self.conflict("only the precision-aware optimizer has narrower state", name, "true");
            is_precision_aware = true;
        }
        if !is_precision_aware && offloads && reader.has_arguments() {
            let message = "Megatron's flags offload only the precision-aware optimizer";
            self.conflict(message, name, "true");
            is_precision_aware = true;
        }
        self.table.precision_aware_optimizer = is_precision_aware.then_some(true);
        if !reader.flag("use_distributed_optimizer")? {
            if is_precision_aware {
                let message = "the precision-aware optimizer needs the distributed optimizer";
                self.conflict(message, "use_distributed_optimizer", "true");
            } else {
                self.table.distributed_optimizer = Some(false);
            }
        }
        Ok(())
    }
}

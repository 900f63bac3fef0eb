//! What trainers built on Transformers share: processes, sharding, batches and generation.

use crate::read::{Invocation, Setting, Settings, Value};
use shardlock_core::{Bytes, Rule};
use shardlock_job::file::{LogprobName, StrategyName};
use shardlock_model::Dtype;
use shardlock_model::memory::{EngineSettings, engine};

use crate::Refusal;
use crate::recipe::builder::{FoundModel, JobBuilder, between, layers_bytes};
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::steps::Steps;
use crate::recipe::tunables::{ChangeKind, Override, divisors};

const MICRO_BATCH: &str = "per_device_train_batch_size";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// The sequences that ms-swift's GKD accumulates for a step, unless it is told how many.
const GKD_BATCH: u64 = 16;

/// Adds what the launcher and the environment say about processes.
pub(crate) fn add_launcher(run: &Invocation, settings: &mut Settings) {
    let sources = [
        (&run.environment, "NPROC_PER_NODE NNODES CUDA_VISIBLE_DEVICES"),
        (&run.launcher, "nproc_per_node nnodes num_gpus num_nodes"),
    ];
    for (source, names) in sources {
        for (name, setting) in names.split(' ').filter_map(|name| Some((name, source.get(name)?))) {
            settings.set(name, setting.value.clone(), &setting.origin);
        }
    }
    // `accelerate launch --gpu_ids 0,1` and `deepspeed --include localhost:0,1` choose cards too.
    let chosen = run.launcher.get("gpu_ids").or(run.launcher.get("include"));
    if let Some(Setting { value: Value::Text(cards), origin }) = chosen
        && !cards.contains('@')
        && cards.ends_with(|c: char| c.is_ascii_digit())
    {
        settings.set(VISIBLE, Value::Text(cards.clone()), origin);
    }
}

/// Lays the file that `key` names under `prefix`, unless it names a preset or is a table itself.
pub(crate) fn add_file(
    run: &Invocation,
    settings: &mut Settings,
    key: &str,
    prefix: &str,
    presets: &[&str],
) -> Result<(), Refusal> {
    let mut file = Settings::default();
    for (inner, setting) in settings.under(key) {
        file.set(
            inner.get(key.len() + 1..).unwrap_or(inner),
            setting.value.clone(),
            &setting.origin,
        );
    }
    if let Some((_, first)) = file.iter().next() {
        settings.set(key, Value::Text("{…}".into()), &first.origin);
    } else if let Some(setting) = settings.get(key)
        && let Some(name) = setting.value.written()
        && !presets.contains(&name)
    {
        file = match (run.companion(name, &setting.origin), &setting.value) {
            // The recipe reports what the name depends on.
            (Err(_), Value::Unknown { .. }) => return Ok(()),
            (file, _) => file?,
        };
    }
    settings.merge(prefix, &file);
    Ok(())
}

pub(crate) fn visible_gpus(keys: &Keys<'_>) -> Result<Option<u32>, Refusal> {
    let devices = keys.optional(VISIBLE)?;
    Ok(devices.map(|devices| devices.split(',').filter(|id| !id.is_empty()).count().max(1) as u32))
}

/// The nodes and the processes on each, if `torchrun`, `deepspeed` or the environment says.
pub(crate) fn processes(keys: &Keys<'_>) -> Result<Option<(u32, u32)>, Refusal> {
    let set = |names: [&'static str; 3]| names.into_iter().find(|key| keys.is_set(key));
    let Some(each) = set(["nproc_per_node", "num_gpus", "NPROC_PER_NODE"]) else { return Ok(None) };
    let nodes = set(["nnodes", "num_nodes", "NNODES"]).map_or(Ok(1), |key| keys.count(key))?;
    let each = match keys.word(each)?.as_str() {
        "gpu" | "auto" => {
            visible_gpus(keys)?.ok_or_else(|| keys.bad(each, "give their number with --gpus"))?
        }
        _ => keys.count(each)?,
    };
    match visible_gpus(keys) {
        Ok(Some(visible)) if visible < each => {
            Err(keys.bad(VISIBLE, format!("{each} processes need a card each")))
        }
        _ => Ok(Some((nodes, each))),
    }
}

/// One process, which spreads the model by layer if it sees several cards.
pub(crate) fn one_process(keys: &Keys<'_>) -> Result<(u32, u32), Refusal> {
    match visible_gpus(keys)? {
        Some(2..) => Err(keys.unmodelled(VISIBLE, "one process on several cards")),
        _ => Ok((1, 1)),
    }
}

/// How a model's state is divided.
#[derive(Clone, Copy)]
pub(crate) struct Sharding {
    pub strategy: StrategyName,
    pub streamed: bool,
    pub streamed_optimizer: bool,
    pub reshards: bool,
}

impl Sharding {
    pub(crate) const fn of(strategy: StrategyName) -> Self {
        Self { strategy, streamed: false, streamed_optimizer: false, reshards: true }
    }

    /// DeepSpeed, by the keys of its stage and of the devices that it offloads to.
    pub(crate) fn zero(
        keys: &Keys<'_>,
        [stage, optimizer, parameters]: [&str; 3],
    ) -> Result<Self, Refusal> {
        let offloads = |key| match keys.word(key)?.as_str() {
            "" | "none" => Ok(false),
            "cpu" => Ok(true),
            _ => Err(keys.unmodelled(key, "offload to anything but host memory")),
        };
        let strategy = match keys.positive(stage)? {
            None => return Err(keys.unmodelled(stage, "DeepSpeed without ZeRO")),
            Some(1) => StrategyName::Zero1,
            Some(2) => StrategyName::Zero2,
            Some(3) => StrategyName::Zero3,
            Some(_) => return Err(keys.bad(stage, "expected 1, 2 or 3")),
        };
        let (streamed, streamed_optimizer) =
            (strategy == StrategyName::Zero3 && offloads(parameters)?, offloads(optimizer)?);
        if streamed && !streamed_optimizer {
            return Err(
                keys.unmodelled(parameters, "offloaded parameters beside a resident optimizer")
            );
        }
        Ok(Self { streamed, streamed_optimizer, ..Self::of(strategy) })
    }

    /// DeepSpeed, by the file that [`add_file`] has laid under `deepspeed:`.
    pub(crate) fn zero_file(keys: &Keys<'_>) -> Result<Self, Refusal> {
        let names = ["stage", "offload_optimizer.device", "offload_param.device"]
            .map(|name| format!("deepspeed:zero_optimization.{name}"));
        Self::zero(keys, names.each_ref().map(String::as_str))
    }

    pub(crate) fn is_zero(self) -> bool {
        matches!(self.strategy, StrategyName::Zero1 | StrategyName::Zero2 | StrategyName::Zero3)
    }

    pub(crate) fn is_fsdp(self) -> bool {
        matches!(self.strategy, StrategyName::Fsdp1 | StrategyName::Fsdp2)
    }

    pub(crate) fn shards_weights(self) -> bool {
        self.is_fsdp() || self.strategy == StrategyName::Zero3
    }

    /// A frozen model is whole on each card under ZeRO 1 and 2.
    pub(crate) fn frozen(self) -> Self {
        if self.shards_weights() {
            Self { streamed_optimizer: false, ..self }
        } else {
            Self::of(StrategyName::Ddp)
        }
    }

    pub(crate) fn add(
        self,
        job: &mut JobBuilder<'_>,
        name: &str,
        model: &FoundModel,
        dtype: Dtype,
        tokens: Tokens,
    ) {
        let tokens = job.tokens(tokens);
        let table = job.table(name);
        (table.source, table.strategy) = (Some(model.source.clone()), Some(self.strategy));
        (table.dtype, table.tokens) = (Some(dtype), tokens);
        table.streamed = self.streamed.then_some(true);
        table.streamed_optimizer = (self.streamed_optimizer && !self.streamed).then_some(true);
        table.reshard_after_forward = (!self.reshards).then_some(false);
        table.logprob = Some(LogprobName::LogSoftmax);
    }
}

/// Reads a model straight onto the cards, with no whole copy on the host.
pub(crate) fn load_in_place(name: &'static str, model: &FoundModel) -> Steps {
    Steps::of(name).then("shard M, fill M").when(!model.architecture.ties.is_empty(), "tie M")
}

/// The batches of GRPO and GKD.
pub(crate) struct Batches {
    /// Sequences in a micro-batch.
    pub micro: u64,
    /// Micro-batches that one generation makes for each rank.
    pub generated: u64,
    accumulated: u64,
    /// Whether every generation comes between two optimizer steps, with no gradients held.
    aligned: bool,
}

impl Batches {
    pub(crate) fn read(
        job: &mut JobBuilder<'_>,
        gpus: u32,
        grouped: bool,
    ) -> Result<Self, Refusal> {
        let (keys, accumulation) = (job.keys, "gradient_accumulation_steps");
        let micro = u64::from(keys.count(MICRO_BATCH)?);
        let global = micro * u64::from(gpus);
        let accumulated = match grouped || keys.is_set(accumulation) {
            true => keys.count(accumulation)?.into(),
            false => GKD_BATCH.div_ceil(global.max(1)),
        };
        let group = if grouped { keys.count("num_generations")?.into() } else { 1 };
        let uneven =
            |all| format!("a generation of {all} sequences does not divide into groups of {group}");
        let generated = if let Some(all) = keys.positive("generation_batch_size")? {
            job.divide("generation_batch_size", 1, global, |all| {
                format!("a generation of {all} sequences does not divide into steps of {global}")
            })?;
            job.divide("generation_batch_size", 1, group, uneven)?;
            u64::from(all).div_ceil(global)
        } else {
            let key = if keys.is_set("steps_per_generation") {
                "steps_per_generation"
            } else {
                accumulation
            };
            job.divide(key, global, group, uneven)?;
            if key == accumulation { accumulated } else { keys.count(key)?.into() }
        };
        // Smaller micro-batches come with more of them, so that the batch stays what it is.
        let resized = |size| {
            let scaled = |key, count: u64| Override::new(key, count.saturating_mul(micro) / size);
            let steps = keys
                .is_set("steps_per_generation")
                .then(|| scaled("steps_per_generation", generated));
            [Override::new(MICRO_BATCH, size), scaled(accumulation, accumulated)]
                .into_iter()
                .chain(steps)
                .collect()
        };
        let sizes = divisors(micro * accumulated)
            .into_iter()
            .filter(|size| micro.saturating_mul(generated).is_multiple_of(*size));
        job.offer_together(ChangeKind::Batch, sizes.map(resized));
        job.blame("forward, backward", MICRO_BATCH);
        let aligned = generated
            .saturating_mul(keys.count("num_iterations")?.into())
            .is_multiple_of(accumulated);
        Ok(Self { micro, generated, accumulated, aligned })
    }

    /// `tokens` where only a `completion` has logits, which outweigh all else in a pass. The low
    /// end cannot count on a prompt's.
    pub(crate) fn scoring(&self, tokens: Tokens, completion: u64) -> Tokens {
        Tokens { low: tokens.low.min(self.micro.saturating_mul(completion)), ..tokens }
    }

    /// Completes the actor's table, and returns its update.
    pub(crate) fn train(
        &self,
        job: &mut JobBuilder<'_>,
        lora_rank: Option<u32>,
        checkpointing: bool,
    ) -> Result<Steps, Refusal> {
        let is_fused = job.keys.flag("use_liger_kernel")? | job.keys.flag("use_liger_loss")?;
        let fuses_adam = job.keys.word("optim")? == "adamw_torch_fused";
        let table = job.table("actor");
        table.fused_optimizer = fuses_adam.then_some(true);
        (table.lora_rank, table.checkpointing) = (lora_rank, Some(checkpointing));
        table.micro_batches = Some(self.accumulated.min(2) as u32);
        // The trainer accumulates under `no_sync`, in which FSDP keeps whole gradients.
        let is_fsdp = matches!(table.strategy, Some(StrategyName::Fsdp1 | StrategyName::Fsdp2));
        let defers = is_fsdp && self.accumulated > 1;
        table.may_defer_reduce = defers.then_some(true);
        if is_fused {
            table.logprob = Some(LogprobName::Chunked);
        }
        if defers && lora_rank.is_none() {
            job.assume_deferred_reduction();
        }
        let (backward, step) =
            (Steps::default().then("backward actor"), Steps::default().then("step actor"));
        Ok(if self.aligned { backward.and(step) } else { backward.maybe(step) })
    }

    /// Generation by the actor itself, which holds a KV cache for all of a rank's sequences.
    pub(crate) fn generate_in_place(
        &self,
        job: &mut JobBuilder<'_>,
        model: &FoundModel,
        sharding: Sharding,
        lengths: Lengths,
    ) -> Result<Steps, Refusal> {
        let per_token = engine(&model.architecture, &EngineSettings::default()).kv_per_token;
        let Tokens { low, high } = lengths.padded(self.micro.saturating_mul(self.generated));
        let key = "ds3_gather_for_generation";
        let gathers = sharding.strategy == StrategyName::Zero3 && job.keys.flag(key)?;
        let table = job.table("actor");
        let dtype = table.dtype.unwrap_or(Dtype::Bf16);
        let gathered = match (gathers, sharding.shards_weights()) {
            (true, _) => model.architecture.size(dtype, 1).whole,
            (false, true) => layers_bytes(&model.architecture, dtype).1,
            (false, false) => Bytes::ZERO,
        };
        table.extra_generate =
            Some(between(gathered + per_token * low, gathered + per_token * high));
        if gathers {
            job.offer(ChangeKind::Layout, key, [false]);
        }
        job.blame("generate", if gathers { key } else { MICRO_BATCH });
        Ok(Steps::default().then("generate actor"))
    }
}

/// A server that the launch only talks to. Sending to it still gathers weights on the trainer.
pub(crate) fn external_server(job: &mut JobBuilder<'_>, gathered: Bytes) -> Steps {
    let warning =
        "the vLLM server is started apart from this launch, so only the trainer is checked";
    job.out.warnings.push(warning.into());
    job.table("actor").extra_generate = Some(between(gathered, gathered));
    Steps::default().then("generate actor")
}

/// The tensor-parallel size of an engine that shares the trainer's `gpus`.
pub(crate) fn colocated_engine(job: &mut JobBuilder<'_>, gpus: u32) -> Result<(u32, f64), Refusal> {
    let (size_key, fraction_key) = ("vllm_tensor_parallel_size", "vllm_gpu_memory_utilization");
    let size = job.tensor_parallel("rollout", size_key)?;
    if !gpus.is_multiple_of(size) {
        let nearest =
            divisors(gpus.into()).into_iter().find(|other| *other < size.into()).unwrap_or(1);
        job.fault(
            Rule::Indivisible,
            true,
            format!("{gpus} GPUs do not divide into engines of {size}"),
            Override::new(size_key, nearest),
        );
    }
    job.blame("start, wake, generate", fraction_key);
    Ok((size, job.fraction(fraction_key)?))
}

//! A model in one of verl's workers, under FSDP, Megatron or VeOmni. Trinity-RFT uses them too.

use shardlock_core::{ModelId, Part, SaveMode, Transition};
use shardlock_job::file::StrategyName;

use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::models::FoundModel;
use crate::recipe::steps::{Steps, forward_without_adapter, load_on_every_rank};
use crate::recipe::tunables::ChangeKind;

pub(crate) const ENGINE_WORKERS: &str = "verl/workers/engine_workers.py";
pub(crate) const FSDP_ENGINE: &str = "verl/workers/engine/fsdp/transformer_impl.py";

/// The functions in which one kind of worker makes its moves.
pub(crate) struct WorkerCode {
    pub load: Function,
    pub shard: Function,
    pub build_optimizer: Function,
    pub first_offload: Function,
    pub forward: Function,
    pub update: Function,
    pub save: Function,
    pub resume: Function,
}

/// The worker that serves every role from verl 0.8 on.
pub(crate) const ENGINE_WORKER: WorkerCode = WorkerCode {
    load: Function::new(FSDP_ENGINE, "FSDPEngine._build_module"),
    shard: Function::new(FSDP_ENGINE, "FSDPEngine._build_fsdp_module"),
    build_optimizer: Function::new(FSDP_ENGINE, "FSDPEngine._build_optimizer"),
    first_offload: Function::new(FSDP_ENGINE, "FSDPEngine.initialize"),
    forward: Function::new(ENGINE_WORKERS, "TrainingWorker.infer_batch"),
    update: Function::new(ENGINE_WORKERS, "TrainingWorker.train_mini_batch"),
    save: Function::new(FSDP_ENGINE, "FSDPEngine.save_checkpoint"),
    resume: Function::new(FSDP_ENGINE, "FSDPEngine.load_checkpoint"),
};

/// Where the engine workers empty the allocator's cache, once all their models are built.
pub(crate) const ENGINE_WORKER_INIT: Function =
    Function::new(ENGINE_WORKERS, "ActorRolloutRefWorker.init_model");

/// The Ulysses sizes up to 8 that divide `gpus` and the heads of `model`, smallest first.
pub(crate) fn ulysses_sizes(model: &FoundModel, gpus: u32) -> Vec<u64> {
    let architecture = &model.architecture;
    // verl's Ulysses leaves the activations of linear attention at their full length.
    let is_linear = architecture.tensors().any(|tensor| tensor.name.contains("linear_attn"));
    let (heads, kv_heads) = (architecture.dimensions.heads, architecture.dimensions.kv_heads);
    let divides = |size: &u64| {
        u64::from(gpus).is_multiple_of(*size)
            && heads.is_multiple_of(*size)
            && (kv_heads.is_multiple_of(*size) || size.is_multiple_of(kv_heads))
    };
    (1..=if is_linear { 1 } else { 8 }).filter(divides).collect()
}

/// verl's fused head multiplies the last hidden states by the head's weights, and does no more. So
/// it would drop what these families do to their logits, or the images of those that it has no
/// forward for.
pub(crate) fn fusing_keeps_results(model: &FoundModel) -> bool {
    let architecture = &model.architecture;
    let is_among = |families: &[&str]| {
        families.iter().any(|family| architecture.model_type.starts_with(family))
    };
    !is_among(&["gemma", "granite", "cohere", "minicpm", "phimoe"])
        && (!model.has_tower()
            || is_among(&["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"]))
}

/// The library that holds a worker's model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backend {
    Fsdp1,
    Fsdp2,
    Megatron,
    /// FSDP2, as VeOmni sets it up.
    VeOmni,
}

/// What every worker is made from.
pub(crate) struct WorkerSetup<'a> {
    pub name: &'static str,
    pub model: FoundModel,
    /// The key that chooses between FSDP1 and FSDP2.
    pub strategy_key: &'a str,
    pub shards: u32,
    pub code: &'static WorkerCode,
    /// The release of verl in which `code` was read.
    pub read_in: &'static str,
}

/// The launch's keys behind a worker's moves.
#[derive(Default)]
pub(crate) struct WorkerKeys {
    pub load: Option<String>,
    pub shard: Option<String>,
    /// What decides the size of a rank's shard and optimizer state, for `onload` and `step`.
    pub state: Option<String>,
    pub forward: Option<String>,
    pub backward: Option<String>,
}

/// One model, and where it stays between its uses.
pub(crate) struct Worker {
    pub id: ModelId,
    pub name: &'static str,
    pub model: FoundModel,
    pub backend: Backend,
    pub shards: u32,
    pub lora: bool,
    pub offloads_weights: bool,
    /// Unsharded FSDP1 keeps views of its weights from start-up and from each state dict, so an
    /// offload after those frees nothing.
    pub has_stale_views: bool,
    /// Its first offload comes only after the engine has started.
    pub stays_after_loading: bool,
    /// Megatron's gradient buffer comes back with its weights even for a `forward`.
    pub forwards_with_gradients: bool,
    pub computes_in_fp8: bool,
    /// Optimizer steps in one update.
    pub optimizer_steps: u32,
    pub keys: WorkerKeys,
    trained: bool,
    /// FSDP's CPU offload keeps it on the host.
    streamed: bool,
    offloads_optimizer: bool,
    code: &'static WorkerCode,
    read_in: &'static str,
}

impl Worker {
    fn add(
        job: &mut JobBuilder<'_>,
        setup: WorkerSetup<'_>,
        backend: Backend,
    ) -> Result<Self, Refusal> {
        let id = job.add_model(setup.name)?;
        job.table_mut(id).source = Some(setup.model.source.clone());
        Ok(Self {
            id,
            name: setup.name,
            model: setup.model,
            backend,
            shards: setup.shards,
            lora: false,
            offloads_weights: false,
            has_stale_views: false,
            stays_after_loading: false,
            forwards_with_gradients: false,
            computes_in_fp8: false,
            optimizer_steps: 1,
            keys: WorkerKeys::default(),
            trained: false,
            streamed: false,
            offloads_optimizer: false,
            code: setup.code,
            read_in: setup.read_in,
        })
    }

    /// Adds a model that Megatron holds, whose offload flags are under `prefix`. The caller
    /// describes its layout.
    pub(crate) fn add_megatron(
        job: &mut JobBuilder<'_>,
        setup: WorkerSetup<'_>,
        prefix: &str,
        trained: bool,
    ) -> Result<Self, Refusal> {
        let mut worker = Self::add(job, setup, Backend::Megatron)?;
        worker.trained = trained;
        if trained {
            worker.read_offloads(job, prefix)?;
        } else {
            worker.keep_whole(job, &format!("{prefix}.param_offload"))?;
        }
        Ok(worker)
    }

    /// Adds a model that VeOmni holds, whose offload flags are under `prefix`.
    pub(crate) fn add_veomni(
        job: &mut JobBuilder<'_>,
        setup: WorkerSetup<'_>,
        prefix: &str,
        trained: bool,
    ) -> Result<Self, Refusal> {
        let mut worker = Self::add(job, setup, Backend::VeOmni)?;
        worker.trained = trained;
        if job.keys.flag(&format!("{prefix}.enable_fsdp_offload"))? {
            worker.streamed = true;
        } else if trained {
            worker.read_offloads(job, prefix)?;
        } else {
            worker.keep_whole(job, &format!("{prefix}.param_offload"))?;
        }
        let table = job.table_mut(worker.id);
        table.strategy = Some(StrategyName::Fsdp2);
        table.shards = Some(worker.shards);
        table.streamed = worker.streamed.then_some(true);
        Ok(worker)
    }

    /// Adds a frozen model, under FSDP's CPU offload.
    pub(crate) fn add_frozen(
        job: &mut JobBuilder<'_>,
        setup: WorkerSetup<'_>,
    ) -> Result<Self, Refusal> {
        let (backend, strategy) = match job.keys.word(setup.strategy_key)?.as_str() {
            "fsdp2" => (Backend::Fsdp2, StrategyName::Fsdp2),
            _ => (Backend::Fsdp1, StrategyName::Fsdp1),
        };
        let mut worker = Self::add(job, setup, backend)?;
        worker.streamed = true;
        let table = job.table_mut(worker.id);
        table.strategy = Some(strategy);
        table.shards = Some(worker.shards);
        table.streamed = Some(true);
        Ok(worker)
    }

    /// Takes a frozen model out of FSDP's CPU offload. It then stays on the GPU, unless the flag at
    /// `offload_key` moves all of it away between its uses.
    pub(crate) fn keep_whole(
        &mut self,
        job: &mut JobBuilder<'_>,
        offload_key: &str,
    ) -> Result<(), Refusal> {
        self.streamed = false;
        self.offloads_weights = job.keys.flag(offload_key)?;
        job.offer_flag(offload_key);
        job.table_mut(self.id).streamed = None;
        Ok(())
    }

    /// Adds a trained model, whose offload flags are under `prefix`.
    pub(crate) fn add_trained(
        job: &mut JobBuilder<'_>,
        setup: WorkerSetup<'_>,
        prefix: &str,
        lora_rank: Option<u32>,
    ) -> Result<Self, Refusal> {
        let mut worker = Self::add_frozen(job, setup)?;
        worker.trained = true;
        worker.lora = lora_rank.is_some();
        let policy_key = format!("{prefix}.offload_policy");
        worker.streamed = worker.is_fsdp2() && job.keys.flag(&policy_key)?;
        if worker.is_fsdp2() {
            job.offer(ChangeKind::Layout, &policy_key, [true]);
        }
        // The policy switches both offload flags off.
        if !worker.streamed {
            worker.read_offloads(job, prefix)?;
        }
        worker.has_stale_views = worker.offloads_weights
            && worker.is_fsdp1()
            && worker.shards == 1
            && !job.keys.flag(&format!("{prefix}.use_orig_params"))?;
        if worker.has_stale_views {
            job.warn(format!(
                "on one shard, FSDP1's {prefix}.param_offload leaves the weights on the GPU while \
                 the engine runs; FSDP2 frees them"
            ));
        }
        let pins = worker.is_fsdp1() && worker.shards > 1 && !worker.offloads_weights;
        let pins = pins && !job.has_expandable_segments();
        let table = job.table_mut(worker.id);
        table.pins_segments = pins.then_some(true);
        table.streamed = worker.streamed.then_some(true);
        table.lora_rank = lora_rank;
        Ok(worker)
    }

    fn read_offloads(&mut self, job: &mut JobBuilder<'_>, prefix: &str) -> Result<(), Refusal> {
        let optimizer_key = format!("{prefix}.optimizer_offload");
        let weights_key = format!("{prefix}.param_offload");
        self.offloads_optimizer = job.keys.flag(&optimizer_key)?;
        self.offloads_weights = job.keys.flag(&weights_key)?;
        job.offer_flag(&optimizer_key);
        job.offer_flag(&weights_key);
        Ok(())
    }

    pub(crate) fn is_fsdp1(&self) -> bool {
        self.backend == Backend::Fsdp1
    }

    pub(crate) fn is_fsdp2(&self) -> bool {
        self.backend == Backend::Fsdp2
    }

    pub(crate) fn is_megatron(&self) -> bool {
        self.backend == Backend::Megatron
    }

    /// Megatron keeps the gradients of a trained model in a buffer that outlives each step.
    fn has_gradient_buffer(&self) -> bool {
        self.is_megatron() && self.trained
    }

    /// Whether its weights are on the GPU when an engine starts.
    pub(crate) fn is_resident(&self) -> bool {
        let has_left = self.offloads_weights && !self.has_stale_views && !self.stays_after_loading;
        !self.streamed && !has_left
    }

    pub(crate) fn cite(&self, function: Function) -> Citation {
        function.read_in(self.read_in)
    }

    pub(crate) fn load(&self) -> Steps {
        let mut steps = self.build();
        if self.trained {
            steps.add_because(
                self.cite(self.code.build_optimizer),
                Transition::BuildOptimizer(self.id),
                self.keys.state.as_deref().filter(|_| self.is_megatron()),
            );
        }
        let source = self.cite(self.code.first_offload);
        if !self.has_stale_views && !self.stays_after_loading {
            self.offload_with_gradients(&mut steps, source);
        }
        // Megatron's master weights exist from the start.
        if self.is_megatron() {
            self.offload_optimizer(&mut steps, source);
        }
        steps
    }

    fn build(&self) -> Steps {
        let (load_source, load_key) = (self.cite(self.code.load), self.keys.load.as_deref());
        let mut steps = Steps::default();
        // These build a rank's share first, and read the checkpoint into that.
        let fills = matches!(self.backend, Backend::Megatron | Backend::VeOmni);
        if !fills {
            // Tied weights cannot be built on the meta device, so every rank reads them.
            let load = if self.model.has_tied_weights() {
                load_on_every_rank(self.id)
            } else {
                Transition::load(self.id)
            };
            steps.add_because(load_source, load, load_key);
        }
        let shard = Transition::Shard(self.id);
        steps.add_because(self.cite(self.code.shard), shard, self.keys.shard.as_deref());
        if fills {
            steps.add_because(load_source, Transition::Fill(self.id), load_key);
        }
        if self.backend == Backend::VeOmni && self.model.has_tied_weights() {
            steps.add(load_source, Transition::Tie(self.id));
        }
        steps
    }

    pub(crate) fn forward(&self) -> Steps {
        let source = self.cite(self.code.forward);
        let (forward, key) = (Transition::forward(self.id), self.keys.forward.as_deref());
        if self.forwards_with_gradients {
            self.with_gradients(source, forward, key)
        } else {
            self.with_weights(source, forward, key)
        }
    }

    pub(crate) fn forward_without_adapter(&self) -> Steps {
        let source = self.cite(self.code.forward);
        self.with_weights(source, forward_without_adapter(self.id), self.keys.forward.as_deref())
    }

    pub(crate) fn save(&self) -> Steps {
        let save = Transition::Save { model: self.id, mode: SaveMode::Blocking };
        self.with_gradients(self.cite(self.code.save), save, None)
    }

    pub(crate) fn resume(&self) -> Steps {
        let source = self.cite(self.code.resume);
        let mut steps = self.with_gradients(source, Transition::Resume(self.id), None);
        self.offload_optimizer(&mut steps, source);
        steps
    }

    /// The optimizer's state comes back for the whole update, and not only for its steps.
    pub(crate) fn update(&self) -> Steps {
        let source = self.cite(self.code.update);
        let state_key = self.keys.state.as_deref();
        let mut mini_batch = Steps::default();
        let backward = Transition::backward(self.id);
        mini_batch.add_because(source, backward, self.keys.backward.as_deref());
        mini_batch.add_because(source, Transition::Step(self.id), state_key);

        let mut steps = Steps::default();
        self.onload_with_gradients(&mut steps, source);
        if self.offloads_optimizer {
            steps.add_because(source, Transition::onload(self.id.part(Part::Optimizer)), state_key);
        }
        steps.repeat(self.optimizer_steps, mini_batch);
        self.offload_with_gradients(&mut steps, source);
        self.offload_optimizer(&mut steps, source);
        steps
    }

    /// `work`, which needs only the weights, with their moves around it.
    pub(crate) fn with_weights(
        &self,
        source: Citation,
        work: Transition,
        key: Option<&str>,
    ) -> Steps {
        let mut steps = Steps::default();
        self.onload_weights(&mut steps, source);
        steps.add_because(source, work, key);
        self.offload_weights(&mut steps, source);
        steps
    }

    /// The same, where verl also brings back Megatron's gradient buffer.
    fn with_gradients(&self, source: Citation, work: Transition, key: Option<&str>) -> Steps {
        let mut steps = Steps::default();
        self.onload_with_gradients(&mut steps, source);
        steps.add_because(source, work, key);
        self.offload_with_gradients(&mut steps, source);
        steps
    }

    pub(crate) fn onload_weights(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_weights {
            // The host copy of Megatron's parameter buffer is never freed.
            let keep_host = self.has_gradient_buffer().then_some(true);
            let onload =
                Transition::Onload { target: self.id.into(), asynchronous: false, keep_host };
            steps.add_because(source, onload, self.keys.state.as_deref());
        }
    }

    pub(crate) fn onload_with_gradients(&self, steps: &mut Steps, source: Citation) {
        self.onload_weights(steps, source);
        if self.offloads_weights && self.has_gradient_buffer() {
            let onload = Transition::onload(self.id.part(Part::Grads));
            steps.add_because(source, onload, self.keys.state.as_deref());
        }
    }

    /// verl's offload of a model also empties the allocator's cache.
    pub(crate) fn offload_weights(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_weights {
            steps.add(source, Transition::offload(self.id));
            steps.add(source, Transition::Trim);
        }
    }

    pub(crate) fn offload_with_gradients(&self, steps: &mut Steps, source: Citation) {
        self.free_gradient_buffer(steps, source);
        self.offload_weights(steps, source);
    }

    pub(crate) fn free_gradient_buffer(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_weights && self.has_gradient_buffer() {
            steps.add(source, Transition::Discard(self.id.part(Part::Grads).into()));
        }
    }

    fn offload_optimizer(&self, steps: &mut Steps, source: Citation) {
        if self.offloads_optimizer {
            steps.add(source, Transition::offload(self.id.part(Part::Optimizer)));
            if self.is_megatron() {
                steps.add(source, Transition::Trim);
            }
        }
    }
}

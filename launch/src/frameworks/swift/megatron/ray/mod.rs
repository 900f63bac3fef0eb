//! `megatron rlhf --use_ray`: a driver starts the trainer, its engines and a teacher's as Ray actors.

mod file;

use shardlock_core::{Bytes, ModelId, Part, Role, Rule, Transition};

pub(in crate::frameworks::swift) use self::file::{recognises, settings};
use super::super::checks::{Assertion, TEACHER_SERVER};
use super::super::colocated::{OFFLOAD_MODEL, OFFLOAD_OPTIMIZER, OffloadContext};
use super::super::engines::Engines;
use super::super::generation::{Rollout, Source};
use super::super::releases::Checks::Of4_0;
use super::super::{Method, add_extra, is_given, sequences};
use super::Run;
use super::code::{RAY_GENERATE, RAY_SLEEP, RAY_START, RAY_SYNC};
use super::models::Teacher;
use crate::Refusal;
use crate::backends::engines::EngineArguments;
use crate::backends::servers::add_gpus;
use crate::backends::trainer::ENGINE_FRACTION;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::keys::Keys;
use crate::recipe::steps::{Steps, start, sync_with};
use crate::recipe::tunables::{ChangeKind, Override};

/// The setting that tells a launch of the pipeline from one of `megatron rlhf` alone.
pub(super) const MARK: &str = "swift:ray";
const TRAINER_GPUS: &str = "train.gpus";
const ROLLOUT_GPUS: &str = "rollout.gpus";
const TEACHER_GPUS: &str = "teacher.gpus";
const TEACHER_FRACTION: &str = "teacher.vllm_gpu_memory_utilization";
const GROUPS: &str = "colocate_groups";

/// The trainer's buffer for an engine on its own GPUs, unless a variable says.
const IPC_BUCKET_MIB: u64 = 2048;
/// Each end of a broadcast has two buckets of 3 GiB.
const BROADCAST_BUFFERS: Bytes = Bytes::gib(6);

/// The trainer's GPUs. Every role is spread evenly over all nodes.
pub(super) fn nodes(keys: &Keys<'_>) -> Result<Nodes, Refusal> {
    let count = keys.positive("nnodes")?.unwrap_or(1);
    for key in [TRAINER_GPUS, ROLLOUT_GPUS, TEACHER_GPUS] {
        if keys.positive(key)?.is_some_and(|gpus| !gpus.is_multiple_of(count)) {
            return Err(keys.bad(key, format!("these GPUs do not divide among {count} nodes")));
        }
    }
    Ok(Nodes { count, gpus_each: keys.count(TRAINER_GPUS)? / count })
}

/// GKD asks engines of the teacher's own for its top logits.
pub(super) fn has_teacher_engines(keys: &Keys<'_>) -> Result<bool, Refusal> {
    Ok(keys.is_set(MARK) && keys.positive(TEACHER_GPUS)?.is_some())
}

/// Whether the engine is on the trainer's GPUs.
fn is_colocated(keys: &Keys<'_>) -> Result<bool, Refusal> {
    let mut roles = Vec::new();
    for (key, _) in keys.settings.under(GROUPS) {
        let role = keys.word(key)?;
        match role.as_str() {
            "teacher" => return Err(keys.unmodelled(key, "a teacher's engine on shared GPUs")),
            "train" | "rollout" if key.starts_with("colocate_groups.0.") => roles.push(role),
            _ => return Err(keys.bad(key, "expected [[train, rollout]]")),
        }
    }
    match roles.as_slice() {
        [] => Ok(false),
        [one, other] if one != other => match keys.count(ROLLOUT_GPUS)? {
            gpus if gpus == keys.count(TRAINER_GPUS)? => Ok(true),
            _ => Err(keys.bad(ROLLOUT_GPUS, "colocated roles need the same number of GPUs")),
        },
        _ => Err(keys.bad("colocate_groups.0.0", "expected [[train, rollout]]")),
    }
}

impl Run<'_> {
    #[rustfmt::skip]
    pub(super) fn of_ray(&self, job: &JobBuilder<'_>) -> Result<Vec<Assertion>, Refusal> {
        let keys = job.keys;
        let is_served = self.method == Method::Gkd && has_teacher_engines(keys)?;
        Ok(vec![
            Assertion(is_given(keys, TEACHER_SERVER), Of4_0,
                "the Ray pipeline takes no teacher's server; give `teacher.gpus`", TEACHER_SERVER, None),
            Assertion(self.method == Method::Grpo && keys.word("router_replay_mode")? == "r2", Of4_0,
                "the Ray pipeline replays only the engine's routing", "router_replay_mode", Some("R3")),
            Assertion(is_served && !keys.is_set("gkd_logits_topk"), Of4_0,
                "a teacher's engine gives only its top logits; say how many", "gkd_logits_topk", None),
            Assertion(is_served && keys.number("lmbda")? < 1.0, Of4_0,
                "a teacher's engine scores only what the student generates", "lmbda", Some("1")),
        ])
    }

    /// Adds the engines. The teacher's model is loaded only once they have started.
    pub(super) fn add_driver(
        &self,
        job: &mut JobBuilder<'_>,
        engines: &Engines<'_>,
        teacher: &mut Teacher,
    ) -> Result<Rollout, Refusal> {
        let keys = job.keys;
        job.out.reads_only_its_file = true;
        let mut rollout = Rollout::default();
        let mut sleep = None;
        if is_colocated(keys)? {
            sleep = self.add_colocated(job, engines, teacher.resident, &mut rollout)?;
        } else if self.source != Source::Data || keys.positive(ROLLOUT_GPUS)?.is_some() {
            self.add_separate(job, engines, teacher.resident, &mut rollout)?;
        }
        if has_teacher_engines(keys)? {
            let id = add_teacher_engines(job)?;
            rollout.after_loading.add_because(self.cite(RAY_START), start(id), TEACHER_FRACTION);
        }
        rollout.after_loading.append(std::mem::take(&mut teacher.load));
        if self.source == Source::Data {
            rollout.generate = Steps::default();
        } else if let Some(sleep) = sleep {
            // The engine stays awake until the first sync.
            rollout.after_loading.add(self.cite(RAY_SLEEP), sleep);
        }
        Ok(rollout)
    }

    /// Returns how the engine sleeps, if it does.
    fn add_colocated(
        &self,
        job: &mut JobBuilder<'_>,
        engines: &Engines<'_>,
        teacher: Option<ModelId>,
        rollout: &mut Rollout,
    ) -> Result<Option<Transition>, Refusal> {
        let keys = job.keys;
        // The flag is on by default here, and decides only about the engine's start.
        let leaves = !keys.is_set(OFFLOAD_MODEL) || keys.flag(OFFLOAD_MODEL)?;
        let sleeps = !keys.is_set("sleep_level") || keys.positive("sleep_level")?.is_some();
        if !leaves {
            job.offer(ChangeKind::Placement, OFFLOAD_MODEL, [true]);
        }
        if !sleeps {
            job.offer(ChangeKind::Placement, "sleep_level", [1]);
        }
        job.offer_flag(OFFLOAD_OPTIMIZER);
        let trainer = [self.actor.id].into_iter().chain(engines.reference);
        let engine = engines.add_engine(job, self.ranks, trainer.filter(|_| !leaves).collect())?;
        let table = job.table_mut(engine);
        table.own_process = Some(true);
        table.never_sleeps = (!sleeps).then_some(true);
        let given =
            keys.variable("SWIFT_RAY_WEIGHT_BUCKET_MB").and_then(|it| it.parse::<u16>().ok());
        keep_buffers(job, Bytes::mib(given.map_or(IPC_BUCKET_MIB, u64::from)));

        let mut starting = Steps::default();
        starting.add(self.cite(RAY_START), Transition::Trim);
        starting.add_because(self.cite(RAY_START), start(engine), ENGINE_FRACTION);
        if leaves {
            starting = self.offloads(job, engines, None)?.around(starting);
        }
        rollout.after_loading.append(starting);

        let away = self.offloads(job, engines, teacher)?;
        let (syncs_in, generates_in) = (self.cite(RAY_SYNC), self.cite(RAY_GENERATE));
        let wake = |part| Transition::wake(engine.part(part));
        let (mut sync, mut generate) = (Steps::default(), Steps::default());
        sync.add(syncs_in, Transition::Trim);
        sync.add(syncs_in, self.sync(job.keys, engine, true)?);
        generate.add(generates_in, Transition::Trim);
        if sleeps {
            rollout.generate.add_because(syncs_in, wake(Part::Weights), ENGINE_FRACTION);
            generate.add_because(generates_in, wake(Part::Kv), ENGINE_FRACTION);
        }
        generate.add_because(generates_in, Transition::Generate(engine), ENGINE_FRACTION);
        // A deeper sleep is taken as level 1.
        let sleep = sleeps.then_some(Transition::Sleep { engine, deep: false });
        if let Some(sleep) = sleep {
            generate.add(generates_in, sleep);
        }
        rollout.generate.append(away.around(sync));
        rollout.generate.append(away.around(generate));
        job.assume("the trainer is offloaded during the sync, which is taken to read the host");
        Ok(sleep)
    }

    fn add_separate(
        &self,
        job: &mut JobBuilder<'_>,
        engines: &Engines<'_>,
        teacher: Option<ModelId>,
        rollout: &mut Rollout,
    ) -> Result<(), Refusal> {
        let keys = job.keys;
        let gpus = keys.count(ROLLOUT_GPUS)?;
        let engine = engines.add_engine(job, gpus, Vec::new())?;
        add_gpus(job, engine, gpus, true);
        keep_buffers(job, BROADCAST_BUFFERS);
        rollout.after_loading.add_because(self.cite(RAY_START), start(engine), ENGINE_FRACTION);
        rollout.generate.add(self.cite(RAY_SYNC), self.sync(keys, engine, false)?);
        let mut generate = Steps::default();
        generate.add_because(
            self.cite(RAY_GENERATE),
            Transition::Generate(engine),
            ENGINE_FRACTION,
        );
        // These make room on GPUs that the engine is not on.
        if keys.any_flag(&[OFFLOAD_MODEL, OFFLOAD_OPTIMIZER])? {
            generate = self.offloads(job, engines, teacher)?.around(generate);
        }
        rollout.generate.append(generate);
        Ok(())
    }

    /// GKD always sends merged weights.
    fn sync(
        &self,
        keys: &Keys<'_>,
        engine: ModelId,
        via_host: bool,
    ) -> Result<Transition, Refusal> {
        let has_slot = self.actor.lora_rank.is_some() && keys.flag("vllm_enable_lora")?;
        Ok(sync_with(self.actor.id, engine, |options| {
            options.only_adapter = has_slot && self.method == Method::Grpo;
            options.via_host = via_host;
        }))
    }

    /// A worker's offload takes all of its models, whatever `offload_model` says.
    fn offloads(
        &self,
        job: &JobBuilder<'_>,
        engines: &Engines<'_>,
        teacher: Option<ModelId>,
    ) -> Result<OffloadContext, Refusal> {
        let actor = self.actor.id;
        let mut targets = vec![(actor.into(), TRAINER_GPUS)];
        if job.keys.flag(OFFLOAD_OPTIMIZER)? {
            targets.push((actor.part(Part::Optimizer).into(), OFFLOAD_OPTIMIZER));
        }
        let frozen = engines.reference.into_iter().chain(teacher);
        targets.extend(frozen.map(|model| (model.into(), TRAINER_GPUS)));
        Ok(OffloadContext { source: engines.offloads_in, targets, buffered: Some(actor) })
    }
}

/// The buffers of a sync are never freed, so all work of the models so far has them beside it.
fn keep_buffers(job: &mut JobBuilder<'_>, size: Bytes) {
    for (name, table) in &mut job.out.file.models {
        let extras = match name.as_str() {
            "actor" => {
                vec![&mut table.extra_forward, &mut table.extra_backward, &mut table.extra_sync]
            }
            "rollout" => vec![&mut table.extra_generate],
            _ => vec![&mut table.extra_forward],
        };
        for extra in extras {
            add_extra(extra, size, size);
        }
    }
}

fn add_teacher_engines(job: &mut JobBuilder<'_>) -> Result<ModelId, Refusal> {
    let keys = job.keys;
    let model = job.find_model("teacher", "teacher.model")?;
    let (gpus, size_key) = (keys.count(TEACHER_GPUS)?, "teacher.vllm_tensor_parallel_size");
    let size = keys.count(size_key)?;
    if !gpus.is_multiple_of(size) {
        let message = format!("the teacher's {gpus} GPUs do not divide into engines of {size}");
        job.add_fault(Rule::Indivisible, message, Override::new(size_key, 1));
    }
    let length = sequences::length_or_positions(keys, "teacher.vllm_max_model_len", &model)?;
    let mut arguments = EngineArguments::new(size, keys.fraction(TEACHER_FRACTION)?, length);
    arguments.eager = keys.flag("teacher.vllm_enforce_eager")?;
    arguments.batched_sequences = keys.positive("teacher.vllm_max_num_seqs")?;
    let id = job.add_model("teacher_engine")?;
    add_gpus(job, id, gpus, true);
    job.set_server(id, Role::Teacher, &model, &arguments);
    Ok(id)
}

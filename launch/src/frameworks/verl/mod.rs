//! verl 0.5 to main, on FSDP or FSDP2 with vLLM.
//!
//! This file is the order of moves. The others read the settings that shape it.

mod batches;
mod keys;
mod servers;
mod workers;

use std::sync::LazyLock;

use crate::read::{Invocation, Setting, Settings, Value};

pub(super) use self::workers::Worker;
use self::{batches::StepBatch, servers::Handover};
use super::{Framework, Release, Style};
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::steps::Steps;
use crate::recipe::table::Table;

const V0_6: usize = 1;
const V0_7: usize = 2;
const V0_7_1: usize = 3;
const V0_8: usize = 4;
const V0_9: usize = 5;

pub(super) static VERL: Framework = Framework {
    names: &["verl"],
    tools: &[],
    releases: &[
        Release::new("0.5", [0, 5, 0], &[[0, 8, 5], [0, 10, 0]]),
        Release::new("0.6", [0, 6, 0], &[[0, 11, 0]]),
        Release::new("0.7.0", [0, 7, 0], &[[0, 11, 0]]).only_by_name(),
        Release::new("0.7", [0, 7, 1], &[[0, 11, 0]]),
        Release::new("0.8", [0, 8, 0], &[[0, 11, 0]]),
        Release::new("main", [0, 9, 0], &[[0, 24, 0]]),
    ],
    table: LazyLock::new(|| Table::new(&[keys::KEYS])),
    style: Style::Hydra,
    recognises: |run| run.program.contains("main_ppo") || run.mentions("actor_rollout_ref."),
    settings,
    recipe,
};

fn recipe(job: &mut JobBuilder<'_>) -> Result<(), Refusal> {
    let keys = job.keys;
    let program = &job.invocation.program;
    if !program.is_empty() && !program.contains("main_ppo") {
        job.out
            .warnings
            .push(format!("{program} is taken to move its models as verl's PPO trainer does"));
    }
    let nodes = keys.count("trainer.nnodes");
    let gpus =
        job.cluster(nodes.and_then(|nodes| Ok((nodes, keys.count("trainer.n_gpus_per_node")?))))?;
    warn_of_hidden_cards(job);
    let batch = StepBatch::read(job, gpus)?;
    let actor = workers::actor(job, &batch)?;
    let critic = workers::critic(job, &batch)?;
    let has_kl = keys.flag("actor_rollout_ref.actor.use_kl_loss")?
        | keys.flag("algorithm.use_kl_in_reward")?;
    let reference = (has_kl && !actor.lora).then(|| workers::reference(job, &batch)).transpose()?;
    let reward = workers::reward(job, &batch)?;
    let resident: Vec<_> = critic.iter().chain([&actor]).filter_map(Worker::resident).collect();
    let engine = Handover::read(job, &actor, &batch, &resident)?;
    let (start_servers, score) = servers::scorers(job, &batch, &resident)?;

    let trained = || critic.iter().chain([&actor]);
    let each =
        |order: fn(&Worker) -> Steps| trained().map(order).fold(Steps::default(), Steps::and);
    let models = critic.iter().chain(&reference).chain(&reward).chain([&actor]);
    let start = models
        .map(Worker::load)
        .fold(Steps::default(), Steps::and)
        .then("trim")
        .and(start_servers)
        .and(engine.start())
        .and((keys.word("trainer.resume_mode")? == "resume_path").then(|| each(Worker::resume)));
    let takes_old_log_probs = !keys.flag("algorithm.rollout_correction.bypass_mode")?;
    let learn = score
        .and(reward.as_ref().map(|reward| reward.pass("forward M")))
        .and(takes_old_log_probs.then(|| actor.pass("forward M")))
        .and(reference.as_ref().map(|reference| reference.pass("forward M")))
        .and((has_kl && actor.lora).then(|| actor.pass("forward M adapter=off")))
        .and(critic.as_ref().map(|critic| critic.pass("forward M")))
        .and(each(Worker::update));
    let save = each(|worker| worker.pass("save M"));

    let validates_first = keys.flag("trainer.val_before_train")?;
    let (test_period, save_period) =
        (keys.positive("trainer.test_freq")?, keys.positive("trainer.save_freq")?);
    let (init, step) = if validates_first && keys.flag("trainer.val_only")? {
        job.assume("`val_only` ends the run after one validation, which is shown as its step");
        (start, engine.hand_over(&actor).then("validate rollout").and(engine.sleep()))
    } else if keys.release < V0_7_1 {
        // Each generation has a hand-over of its own.
        let cycle = |work| engine.hand_over(&actor).then(work).and(engine.sleep());
        let init = start.and(validates_first.then(|| cycle("validate rollout")));
        let step = cycle("generate rollout").and(learn);
        (init, step.every(test_period, cycle("validate rollout")).every(save_period, save))
    } else {
        // The hand-over ends a step, so the next begins with the engine awake.
        let init = start.and(engine.hand_over(&actor)).when(validates_first, "validate rollout");
        let step = Steps::default().then("generate rollout").and(engine.sleep()).and(learn);
        let step = step.every(save_period, save).and(engine.hand_over(&actor));
        (init, step.every(test_period, Steps::default().then("validate rollout")))
    };
    job.schedule(init, step);
    Ok(())
}

impl Handover {
    fn start(&self) -> Steps {
        // A dummy base under an adapter is overwritten before its first use.
        let start = if self.only_adapter { "start rollout" } else { "start rollout weights=dummy" };
        Steps::default().then(start).and(self.sleep())
    }

    fn sleep(&self) -> Steps {
        let sleep = if self.sleeps_deeply { "sleep rollout level=2" } else { "sleep rollout" };
        Steps::default().when(self.sleeps, sleep)
    }

    /// From a sleeping engine to one that is awake with the actor's weights.
    fn hand_over(&self, actor: &Worker) -> Steps {
        let staged = actor.offloads_weights && self.streams_tensors;
        let leaves_early = actor.offloads_weights && self.exports_to_host;
        let sync = match (self.only_adapter, staged || leaves_early) {
            (true, true) => "sync actor rollout only=adapter via=host",
            (true, false) => "sync actor rollout only=adapter",
            (false, true) => "sync actor rollout via=host",
            (false, false) => "sync actor rollout",
        };
        let export = Steps::default()
            .when(actor.offloads_weights && !staged, "onload actor")
            .when(self.summons_all, "gather actor, reshard actor, trim")
            .when(leaves_early, "offload actor, trim");
        let wake = Steps::default().when(self.sleeps, "wake rollout.weights");
        let (first, second) = if self.wakes_first { (wake, export) } else { (export, wake) };
        // From 0.6 on the offload comes before the sync, but an export on the card keeps the shard alive.
        Steps::default()
            .then("trim")
            .and(first)
            .and(second)
            .then(sync)
            .when(actor.offloads_weights && !staged && !leaves_early, "offload actor")
            .then("trim")
            .when(self.sleeps, "wake rollout.kv")
    }
}

fn warn_of_hidden_cards(job: &mut JobBuilder<'_>) {
    let per_node = job.out.file.cluster.gpus_per_node.unwrap_or(1);
    if let Some(Setting { value: Value::Text(cards), origin }) =
        job.keys.environment.get("CUDA_VISIBLE_DEVICES")
        && cards.split(',').count() < per_node as usize
    {
        job.out.warnings.push(format!(
            "{origin}: CUDA_VISIBLE_DEVICES has fewer than {per_node} cards, which will do only if \
             Ray is already running with more"
        ));
    }
}

fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let unmodelled = |what: &str, setting| Err(Refusal::NotModelled { what: what.into(), setting });
    let others =
        ["async", "one_step", "prime", "spin", "main_generation", "main_eval", "sft_trainer"];
    if others
        .iter()
        .any(|other| run.program.split(['.', '/']).rev().take(2).any(|part| part.contains(other)))
    {
        return unmodelled(
            "a loop other than verl's PPO trainer",
            format!("{}: {}", run.origin, run.program),
        );
    }
    let composed = run.hydra(&|name| {
        name.contains("megatron") || name.starts_with("ppo_") && name.ends_with("_trainer")
    })?;
    match composed
        .bases
        .iter()
        .find(|(base, _)| !["ppo_trainer", "model_engine: dp"].contains(&base.as_str()))
    {
        Some((base, at)) if base.contains("megatron") => {
            unmodelled("Megatron", format!("{at}: {base}"))
        }
        Some((base, at)) => {
            unmodelled("a configuration other than `ppo_trainer`", format!("{at}: {base}"))
        }
        None => Ok(composed.settings),
    }
}

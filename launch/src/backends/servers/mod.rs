//! A server that the trainer's own script starts.

mod arguments;
mod place;

use shardlock_core::{ModelId, Rule, Transition};

use self::arguments::{Arguments, PREFIX};
use self::place::{Address, Place};
use super::trainer::{Actor, Generation};
use crate::Refusal;
use crate::read::Invocation;
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::keys::UsedSetting;
use crate::recipe::steps::start;
use crate::recipe::translation::Fault;

const SWIFT_START: Citation =
    Function::new("swift/pipelines/infer/rollout.py", "llm_worker").read_in("ms-swift 4.5.0");
const TRL_START: Citation =
    Function::new("trl/scripts/vllm_serve.py", "llm_worker").read_in("trl 1.9.0");
const VLLM_START: Citation =
    Function::new("vllm/entrypoints/openai/api_server.py", "run_server").read_in("vllm 0.11.0");

/// A program that serves a model until it is stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    SwiftRollout,
    TrlServe,
    VllmServe,
    /// It takes no weights from a trainer, so it can only judge or teach.
    SwiftDeploy,
    /// Likewise: a trainer that generates with SGLang starts its own.
    SglangServe,
}

impl Program {
    fn of(run: &Invocation) -> Option<Self> {
        let name = run.program.trim_end_matches(".py").replace('/', ".").replace('-', "_");
        let is = |endings: [&str; 2]| endings.iter().any(|ending| name.ends_with(ending));
        if is(["swift rollout", "swift.cli.rollout"]) {
            Some(Self::SwiftRollout)
        } else if is(["trl vllm_serve", "scripts.vllm_serve"]) {
            Some(Self::TrlServe)
        } else if is(["vllm serve", "vllm.entrypoints.openai.api_server"]) {
            Some(Self::VllmServe)
        } else if is(["sglang serve", "sglang.launch_server"]) {
            Some(Self::SglangServe)
        } else {
            is(["swift deploy", "swift.cli.deploy"]).then_some(Self::SwiftDeploy)
        }
    }

    /// Where it starts its engine, if a trainer can generate with it.
    fn start(self) -> Option<Citation> {
        match self {
            Self::SwiftRollout => Some(SWIFT_START),
            Self::TrlServe => Some(TRL_START),
            Self::VllmServe => Some(VLLM_START),
            Self::SwiftDeploy | Self::SglangServe => None,
        }
    }
}

/// The server that generates for the actor.
pub(crate) struct Server {
    /// The tokens of the longest sequence that it takes, if it is told.
    pub max_length: Option<u64>,
    /// It runs several turns of a conversation for each prompt.
    pub has_turns: bool,
    /// The command and its line, for messages.
    name: String,
    start: Citation,
    arguments: Arguments,
    place: Place,
}

/// Finds the server that the trainer sends its weights to, if it `uses_one` and the script starts
/// it. Every server that is not counted is named in a warning.
pub(crate) fn find_rollout(
    job: &mut JobBuilder<'_>,
    uses_one: bool,
) -> Result<Option<Server>, Refusal> {
    let others = job.others;
    let trainer = others.iter().position(|run| std::ptr::eq(run, job.invocation));
    let (before, after) = others.split_at(trainer.unwrap_or(others.len()));
    let address = Address::of_rollout(job.keys.settings);
    let mut found = None;
    let mut is_wanted = uses_one;
    // In a sweep, the server of this run is the last one before it.
    let nearest_first = before.iter().rev().map(|run| (run, true));
    for (run, is_up) in nearest_first.chain(after.iter().map(|run| (run, false))) {
        let Some(program) = Program::of(run) else { continue };
        let start = program.start().filter(|_| address.is_of(run));
        if let Some(start) = start.filter(|_| is_wanted) {
            is_wanted = false;
            match Server::read(job, run, start, &address) {
                Ok(server) => found = Some(server),
                Err(refusal) => leave_out(job, run, &refusal.to_string(), address.is_local),
            }
        } else if is_up {
            let is_for_another_run = uses_one && start.is_some();
            if !is_for_another_run {
                leave_out(job, run, "the trainer does not generate with it", true);
            }
        }
    }
    if is_wanted {
        job.warn(
            "the vLLM server is started apart from this launch, so only the trainer is checked",
        );
    }
    Ok(found)
}

fn name(run: &Invocation) -> String {
    format!("`{}` ({})", run.program, run.origin)
}

/// Names a server that is not counted. If it may be on the trainer's GPUs, no fit is certain.
fn leave_out(job: &mut JobBuilder<'_>, run: &Invocation, reason: &str, may_be_local: bool) {
    let name = name(run);
    job.warn(format!("the server {name} is not counted: {reason}"));
    let gpus = match Program::of(run) {
        Some(Program::SglangServe) => arguments::sglang_gpus(run).unwrap_or(1),
        _ => Arguments::read(job, run).map_or(1, |arguments| arguments.gpus()),
    };
    if may_be_local && Place::find(job, run, gpus).is_ok_and(Place::is_shared) {
        let message = format!(
            "{name} takes memory on the trainer's GPUs for as long as it runs; give it GPUs of its own"
        );
        add_fault(job, message, place::setting(run), false);
    }
}

/// No fix is offered, since an argument after the launch's name does not reach the server.
fn add_fault(job: &mut JobBuilder<'_>, message: String, setting: UsedSetting, certain: bool) {
    job.out.faults.push(Fault { rule: Rule::ModeConflict, message, setting, certain, fix: None });
}

impl Server {
    fn read(
        job: &mut JobBuilder<'_>,
        run: &Invocation,
        start: Citation,
        address: &Address,
    ) -> Result<Self, Refusal> {
        let name = name(run);
        let arguments = Arguments::read(job, run)?;
        let gpus = arguments.gpus();
        let place = if address.is_local { Place::find(job, run, gpus)? } else { Place::Elsewhere };
        if place.is_shared() && !job.gpus().is_multiple_of(arguments.engine.tensor_parallel) {
            let what = "a server on part of the trainer's GPUs, whose number it does not divide";
            return Err(Refusal::NotModelled { what: what.into(), setting: name });
        }
        if place == Place::Elsewhere {
            job.assume(format!("{name} runs on another machine, with GPUs of the same kind"));
        }
        if place == Place::WithSender {
            let which = if job.sends_from_last_rank { "last" } else { "first" };
            let message = format!(
                "{name} shares a GPU with the trainer's {which} rank, and NCCL cannot send weights \
                 from a GPU to itself; give the two different GPUs"
            );
            add_fault(job, message, place::setting(run), true);
        }
        if let Some(visible) = place::visible(run).filter(|visible| *visible < gpus) {
            let message = format!("{name} needs {gpus} GPUs and sees {visible}");
            add_fault(job, message, place::setting(run), true);
        }
        for setting in &arguments.unknown {
            job.warn(format!("{setting} is not known, and is taken to use no memory"));
        }
        Ok(Self {
            max_length: arguments.max_length,
            has_turns: arguments.has_turns,
            name,
            start,
            arguments,
            place,
        })
    }
}

/// Has the `actor` send its weights to a server, which generates. `gather_key` is the setting that
/// decides how much it gathers to send them. With no `server`, only the trainer's side is counted.
///
/// The server's GPUs join the cluster, and its start goes before all else.
pub(crate) fn add_generation(
    job: &mut JobBuilder<'_>,
    server: Option<Server>,
    actor: &Actor,
    source: Citation,
    gather_key: Option<&str>,
) -> Result<Generation, Refusal> {
    let mut generation = Generation::default();
    let server = server.filter(|server| server.is_modelled(job, actor));
    let Some(Server { start: started_in, arguments, place, max_length, .. }) = server else {
        job.table_mut(actor.id).external_engine = Some(true);
        generation.generate.add_because(source, Transition::Generate(actor.id), gather_key);
        return Ok(generation);
    };
    let engine = job.add_model("rollout")?;
    if !place.is_shared() {
        add_gpus(job, engine, arguments.gpus(), place == Place::Beside);
    }
    let Arguments { engine: mut engine_arguments, fraction_key, parallel_key, used, .. } =
        arguments;
    engine_arguments.max_length = max_length.unwrap_or(actor.model.positions());
    engine_arguments.own_process = place.is_shared();
    engine_arguments.never_sleeps = place.is_shared();
    job.set_rollout_engine(engine, &engine_arguments);
    // It starts on empty GPUs.
    job.table_mut(engine).charged_for = None;
    job.set_parallel_key(engine, &parallel_key);
    job.out.used.extend(used.into_iter().filter(|setting| setting.key.starts_with(PREFIX)));

    generation.start.add_because(started_in, start(engine), fraction_key.as_str());
    generation.generate.add_because(source, Transition::sync(actor.id, engine), gather_key);
    generation.generate.add_because(source, Transition::Generate(engine), fraction_key.as_str());
    Ok(generation)
}

impl Server {
    /// vLLM spreads experts over data-parallel replicas too, unless each is an engine of its own.
    fn is_modelled(&self, job: &mut JobBuilder<'_>, actor: &Actor) -> bool {
        let has_experts = actor.model.architecture.dimensions.experts > 0;
        let is_spread = has_experts && self.arguments.replicas_are_one_engine;
        if is_spread {
            job.warn(format!(
                "the server {} is not counted: it spreads experts over data-parallel replicas",
                self.name
            ));
        }
        !is_spread
    }
}

/// Adds `gpus` to the cluster for `engine` alone: in the trainer's nodes, or in further ones.
pub(crate) fn add_gpus(job: &mut JobBuilder<'_>, engine: ModelId, gpus: u32, is_beside: bool) {
    let is_one_node = job.gpus() <= job.gpus_per_node();
    let cluster = &mut job.out.file.cluster;
    cluster.gpus = cluster.gpus.saturating_add(gpus);
    if is_beside && is_one_node {
        cluster.gpus_per_node = Some(cluster.gpus);
    }
    job.add_pool(engine, gpus);
}

//! A job that is known to fit, before any weights are read.

mod models;
mod source;

use std::path::{Path, PathBuf};
use std::thread;

pub(crate) use models::RoleBinding;
use shardlock_core::{Bytes, Machine, NoPlan, PlanOptions, Pool, Role, Scheduler};
use shardlock_core::{Rule, SyncOptions, Traffic, Transition, Violation};
use shardlock_gpu::Setup;
use shardlock_gpu::checkpoint::{Checkpoints, Export};
use shardlock_gpu::ranks::{Choice, Selection, TIMEOUT};
use shardlock_job::source::{Source, show_progress};

use self::models::ModelSet;
use crate::config::{Backend, refusal};
use crate::error::{Error, Result, invalid};
use crate::{Config, Worker};

/// The models of some roles, and the scheduler's moves around their work.
#[derive(Clone)]
pub struct Plan {
    pub(crate) config: Config,
    pub(crate) setup: Setup,
    pub(crate) scheduler: Scheduler,
    roles: Vec<Role>,
    bindings: Vec<RoleBinding>,
    selection: Selection,
}

impl Plan {
    /// Plans for any combination of `roles`; [`Config::roles`] gives the usual ones. Whatever cannot
    /// work or does not fit is refused before any weights are downloaded.
    pub fn new(config: &Config, roles: &[Role]) -> Result<Self> {
        config.check()?;
        if roles.is_empty() || roles.contains(&Role::Teacher) {
            return invalid("a worker has one or more of actor, rollout, ref, critic and reward");
        }
        if config.micro_tokens() < config.length_max() {
            let problem = format!("is less than the longest sequence, {}", config.length_max());
            return Err(refusal("batch.tokens", problem).into());
        }
        let Config { cluster, run, .. } = config;
        let choice = if cluster.backend == Backend::Cuda { Choice::Cuda } else { Choice::Host };
        let selection = Selection::new(choice, cluster.ranks, Bytes::ZERO)?;
        let mut pool = Pool::new(cluster.ranks as u32, Bytes::MAX);
        pool.capacity = cluster.gpu_memory.map(|it| it.0);
        pool.granule = selection.granule;
        let mut setup = Setup::colocated(pool);
        setup.spec.host_capacity = cluster.host_memory.map(|it| it.0);
        setup.spec.supplied_batches = !roles.contains(&Role::Rollout);
        let folder = run.output.join("checkpoints");
        setup.checkpoints = Some(Checkpoints::new(folder, run.keep));

        let mut models = ModelSet::new(config, setup, roles)?;
        if cluster.gpu_memory.is_some() {
            models.setup.spec.pools[0].offload_chunk = offload_chunk(&models.setup);
        }
        let scheduler = schedule(&models.setup, &cycle(&models.bindings, roles))?;
        models.find_weights()?;
        let ModelSet { setup, bindings, .. } = models;
        let roles = roles.to_vec();
        Ok(Self { config: config.clone(), setup, scheduler, roles, bindings, selection })
    }

    /// What one rank's offloads and onloads move in a step.
    pub fn traffic(&self) -> Traffic {
        self.scheduler.traffic()
    }

    /// The folder of the actor's newest checkpoint, if it has one.
    pub fn checkpoint(&self) -> Result<Option<PathBuf>> {
        match self.setup.checkpoints.as_ref().map(|it| it.newest(Role::Actor.name())) {
            None | Some(Err(shardlock_gpu::Error::Checkpoint { .. })) => Ok(None),
            Some(newest) => Ok(Some(newest?)),
        }
    }

    /// Writes that checkpoint to the new folder `to`: as a PEFT adapter under LoRA, and otherwise as
    /// a model for transformers.
    pub fn export(&self, to: &Path) -> Result<()> {
        let Self { config: Config { actor, folder, .. }, .. } = self;
        let binding = self.binding(Role::Actor)?;
        let name = actor.source.clone().unwrap_or_default();
        let checkpoint =
            self.checkpoint()?.map_or_else(|| invalid("nothing has been saved yet"), Ok)?;
        let config = Source::new(&name, folder)?.file("config.json", &mut show_progress())?;
        let mut export =
            Export::new(&binding.network.architecture, config.parent().unwrap_or(folder));
        export.lora_alpha = binding.adapter.as_ref().map(|it| it.scale * f64::from(it.rank));
        if !folder.join(&name).exists() {
            export.base_name = name;
        }
        Ok(export.write(&checkpoint, to).map(drop)?)
    }

    /// Runs `body` for every rank, on a thread each, and returns their results in order.
    pub fn run<R: Send>(&self, body: impl Fn(&mut Worker) -> Result<R> + Sync) -> Result<Vec<R>> {
        let capacity = self.config.cluster.gpu_memory.map_or(Bytes::MAX, |memory| memory.0);
        let ranks = self.selection.open(capacity, TIMEOUT)?;
        let body = &body;
        let outcomes: Vec<Result<R>> = thread::scope(|scope| {
            let threads = Vec::from_iter(ranks.into_iter().map(|rank| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || body(&mut Worker::new(self, rank)?))
            }));
            let joined = threads.into_iter().map(|thread| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|_| invalid("a rank panicked")),
                Err(error) => invalid(format!("a rank could not get a thread: {error}")),
            });
            joined.collect()
        });
        // The rank that failed first knows why. The others have only heard of it.
        let (causes, others): (Vec<_>, Vec<_>) =
            outcomes.into_iter().partition(|it| it.as_ref().is_err_and(|error| !error.is_echo()));
        causes.into_iter().chain(others).collect()
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub(crate) fn binding(&self, role: Role) -> Result<RoleBinding> {
        let found = self.bindings.iter().find(|binding| binding.role == role && self.has(role));
        found
            .cloned()
            .ok_or_else(|| Error::Invalid(format!("this worker has no {} role", role.name())))
    }

    pub(crate) fn cycle(&self) -> Vec<Transition> {
        cycle(&self.bindings, &self.roles)
    }

    /// The transition that brings the engine up to date.
    pub(crate) fn sync(&self) -> Option<Transition> {
        sync(&self.bindings)
    }
}

/// Up to 64 MiB, and small enough that the largest weights have 16 chunks or more.
fn offload_chunk(setup: &Setup) -> Bytes {
    let largest = setup.spec.models.iter().map(|model| model.sizes.weights.shard.0).max();
    Bytes(1 << (largest.unwrap_or(0) / 16).max(1).ilog2()).min(Bytes::mib(64))
}

fn sync(bindings: &[RoleBinding]) -> Option<Transition> {
    let [actor, engine] =
        [Role::Actor, Role::Rollout].map(|role| bindings.iter().find(|it| it.role == role));
    let mut options = SyncOptions::default();
    options.only_adapter = actor?.adapter.is_some();
    Some(Transition::Sync { from: actor?.model, to: engine?.model, options })
}

/// The work of one step. This is all that the worker says about placement.
fn cycle(bindings: &[RoleBinding], roles: &[Role]) -> Vec<Transition> {
    use Role::{Actor, Critic, Reference, Reward, Rollout};
    let binding_of = |role| bindings.iter().find(|it| it.role == role && roles.contains(&role));
    let generate = binding_of(Rollout).map(|engine| Transition::Generate(engine.model));
    let passes = [Reward, Actor, Reference, Critic].into_iter().filter_map(binding_of);
    let updates = [Critic, Actor].into_iter().filter_map(binding_of).flat_map(
        |&RoleBinding { model, .. }| {
            [Transition::backward(model), Transition::Clip(model), Transition::Step(model)]
        },
    );
    sync(bindings)
        .into_iter()
        .chain(generate)
        .chain(passes.map(RoleBinding::forward))
        .chain(updates)
        .collect()
}

fn schedule(setup: &Setup, cycle: &[Transition]) -> Result<Scheduler> {
    let mut spec = setup.spec.clone();
    let mut shortfall = None;
    loop {
        let machine = Machine::new(spec.clone()).map_err(|it| Error::Invalid(it.to_string()))?;
        let (key, problem) =
            match (Scheduler::plan(&machine, cycle, &PlanOptions::default()), shortfall) {
                // Later work may need more still, and the user should hear the figure that is enough.
                (Err(NoPlan::Card { slot, needed, capacity, .. }), _) if needed > capacity => {
                    (spec.pools[0].capacity, shortfall) =
                        (Some(needed), Some((cycle[slot], needed)));
                    continue;
                }
                (_, Some((work, needed))) => {
                    let work = setup.names.show(&work);
                    let mib = needed.0.div_ceil(1 << 20);
                    let advice = "raise it, add ranks, shrink `batch.tokens`, or set `streamed`";
                    let need = format!("`{work}` needs {mib}MiB with all else offloaded");
                    ("cluster.gpu_memory", format!("is too small: {need}; {advice}"))
                }
                (Ok(scheduler), None) => match host_overflow(machine, scheduler.clone(), cycle) {
                    Some(it) => {
                        ("cluster.host_memory", format!("is too small: {}", setup.names.show(&it)))
                    }
                    None => return Ok(scheduler),
                },
                (Err(why), None) => ("cluster.host_memory", format!("is too small: {why}")),
            };
        return Err(refusal(key, problem).into());
    }
}

/// The scheduler plans steps that repeat, but the weights first arrive through the host.
fn host_overflow(
    mut machine: Machine,
    mut scheduler: Scheduler,
    cycle: &[Transition],
) -> Option<Violation> {
    let refusal = cycle.iter().try_for_each(|&work| {
        while let Some(next) = scheduler.next_move(&machine, work) {
            machine.apply(next)?;
        }
        scheduler.done(work);
        machine.apply(work).map(drop)
    });
    refusal.err().filter(|violation| violation.rule == Rule::HostOverBudget)
}

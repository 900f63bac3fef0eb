//! Runs a schedule on real bytes with no model code, and checks every byte on the way.
//!
//! Ranks are threads. Passes gather every unit and reserve the trainer's working memory, and
//! `backward` hands in generated gradients. Everything else is what a trainer would run.

mod audit;
mod executors;
mod lora;
mod ram;
mod stand_in;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use ram::available_ram;
use shardlock_core::{Bytes, Cursor, Effects, Machine, ModelId, Next, Op, Part, Rule, Spec};
use shardlock_core::{Names, PartId, PoolId, Traffic, Transition};

use self::audit::Audit;
use self::executors::{Executors, on_threads};
use self::stand_in::StandIn;
use crate::device::{Backend, excess_ram};
use crate::error::{Error, Result, invalid, text};
use crate::executor::{Executor, Pass, Setup};
use crate::ranks::Rank;

/// How far the executors are told the schedule ahead.
const FORECAST_STEPS_MAX: u64 = 1000;

/// What to rehearse. Every `maybe` block is entered.
#[derive(Clone, Copy, Debug)]
pub struct Script<'a> {
    /// Runs once, as step 0.
    pub init: &'a [Op],
    /// Runs as each of the steps from 1 on.
    pub step: &'a [Op],
    /// The last step.
    pub steps: u64,
    /// A transition that breaks one of these rules is skipped.
    pub tolerated: &'a [Rule],
}

/// What a rehearsal will take of the machine that it runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// The most on any one GPU.
    pub card: Bytes,
    /// The most that all ranks' GPUs hold, without what is only reserved.
    touched: Bytes,
    /// The most that all ranks hold on the host.
    host: Bytes,
}

impl Needs {
    /// The RAM that it takes on `backend`.
    pub fn ram(&self, backend: Backend) -> Bytes {
        self.host + if backend == Backend::Host { self.touched } else { Bytes::ZERO }
    }
}

/// One transition, as predicted and as measured. Figures are for the busiest rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Line {
    /// Its step; 0 is init.
    pub step: u64,
    /// The position of its op in that step's list.
    pub at: usize,
    /// The prediction.
    pub effects: Effects,
    /// The predicted peak on a GPU.
    pub predicted_peak: Bytes,
    /// The most that was mapped on a GPU.
    pub measured_peak: Bytes,
    /// How much of that was reserved in place of computing: working memory and KV pools.
    pub reserved: Bytes,
    /// What crossed the host link.
    pub moved: Traffic,
    /// How long it took, without the checks.
    pub time: Duration,
}

/// The ranks of a job, as threads.
pub struct Rehearsal {
    setup: Setup,
    ranks: Executors,
    /// One for each rank.
    stand_ins: Vec<StandIn>,
    audit: Audit,
    is_interrupted: Arc<AtomicBool>,
}

impl Script<'_> {
    /// Whether any of its transitions saves or resumes, and so needs a folder for checkpoints.
    pub fn uses_checkpoints(&self) -> bool {
        self.has(|transition| matches!(transition, Transition::Save { .. } | Transition::Resume(_)))
    }

    fn has(&self, is_wanted: impl Fn(Transition) -> bool) -> bool {
        let mut ops = self.init.iter().chain(self.step);
        ops.any(|op| matches!(*op, Op::Do(transition) if is_wanted(transition)))
    }

    /// What this takes, from a run that moves no bytes.
    pub fn needs(&self, spec: &Spec) -> Result<Needs> {
        let mut machine = Machine::new(spec.clone()).map_err(text)?;
        let nodes =
            spec.pools.iter().map(|pool| u64::from(pool.ranks.div_ceil(pool.ranks_per_node)));
        let mut needs = Needs::default();
        let nodes = nodes.max().unwrap_or(1);
        let hosts = spec.pools.iter().map(|pool| pool.node).collect::<BTreeSet<_>>();
        let mut peaks = vec![Bytes::ZERO; spec.pools.len()];
        self.walk(&mut machine, |_, machine, effects| {
            for ((id, _), peak) in spec.each_pool().zip(&mut peaks) {
                needs.card = needs.card.max(effects.gpu_peak(id));
                *peak = (*peak).max(effects.gpu_peak(id) - reserved(machine, effects, id));
            }
            needs.host = needs.host.max(effects.host_peak() * nodes * hosts.len() as u64);
            Ok(())
        })?;
        // A GPU keeps the pages that it releases, so the pools' peaks add up whenever they come.
        for ((id, pool), peak) in spec.each_pool().zip(peaks) {
            let sizes = spec.models.iter().filter(|model| model.pool == id).flat_map(|model| {
                model.parts().filter(|&part| part != Part::Kv).map(|part| model.size(part).shard)
            });
            needs.touched += (peak + excess_ram(sizes)) * u64::from(pool.ranks);
        }
        Ok(needs)
    }

    /// Shows each transition to `visit`, with its step and position and the machine just before it.
    fn walk(
        &self,
        machine: &mut Machine,
        mut visit: impl FnMut((u64, usize), &Machine, &Effects) -> Result<()>,
    ) -> Result<()> {
        let mut run = |place, machine: &mut Machine, transition| match machine.check(transition) {
            Ok(effects) => {
                visit(place, machine, &effects).map(|()| drop(machine.apply(transition)))
            }
            Err(violation) if self.tolerated.contains(&violation.rule) => Ok(()),
            Err(violation) => Err(Error::refused(violation, Names::NONE)),
        };
        for step in 0..=self.steps {
            let ops = if step == 0 { self.init } else { self.step };
            let mut cursor = Cursor::default();
            loop {
                match cursor.next(ops, step, machine).map_err(text)? {
                    Next::Do { at, transition } => run((step, at), machine, transition)?,
                    Next::Choice { .. } => cursor.enter(),
                    Next::Done => break,
                }
            }
        }
        Ok(())
    }
}

/// What a GPU of `pool` holds during `effects` that a rehearsal leaves unwritten, but for the one
/// unit that is gathered into the working memory.
fn reserved(machine: &Machine, effects: &Effects, pool: PoolId) -> Bytes {
    let granule = machine.spec().pools.get(pool.index()).map_or(Bytes(1), |pool| pool.granule);
    let pools = machine.spec().each_model().filter(|(id, model)| {
        let kv = id.part(Part::Kv);
        let wakes = effects.changes().iter().any(|change| change.part == kv && change.takes_card());
        model.pool == pool && (wakes || machine.part(kv).card.is_some())
    });
    effects.cost(pool).working + pools.map(|(_, model)| model.sizes.kv.round_up(granule)).sum()
}

impl Rehearsal {
    /// Makes an executor of each of `ranks`. For the prediction to be comparable with what they
    /// measure, the spec should have no floors.
    pub fn new(setup: &Setup, ranks: Vec<Rank>) -> Result<Self> {
        let executors =
            on_threads(ranks, |Rank { card, group }| Executor::new(setup, card, group))?;
        if executors.is_empty() {
            return invalid("a rehearsal needs at least one rank");
        }
        Ok(Self {
            setup: setup.clone(),
            stand_ins: executors.iter().map(|_| StandIn::default()).collect(),
            ranks: Executors(executors),
            audit: Audit::default(),
            is_interrupted: Arc::default(),
        })
    }

    /// Every rank's executor, in order.
    pub fn executors(&mut self) -> impl Iterator<Item = &mut Executor> {
        self.ranks.0.iter_mut()
    }

    /// Makes [`run`](Self::run) end with an error before its next transition, once `flag` is set.
    pub fn interrupt_on(&mut self, flag: Arc<AtomicBool>) {
        self.is_interrupted = flag;
    }

    /// Runs `script`, and then waits for whatever it leaves in flight. It is a mismatch if a GPU
    /// ever holds more than was predicted, or the host link carries anything else in all.
    pub fn run(&mut self, script: &Script<'_>, mut report: impl FnMut(Line)) -> Result<()> {
        self.audit.ignores_saves = !script.has(|transition| {
            matches!(
                transition,
                Transition::Resume(_) | Transition::Reload { checkpoint: true, .. }
            )
        });
        let mut current = None;
        let mut predicted = Traffic::default();
        let mut moved = Traffic::default();
        let mut coming = Vec::new();
        let foreseen = Script { steps: script.steps.min(FORECAST_STEPS_MAX), ..*script };
        // A refusal is reported when the run itself comes to it.
        let _ = foreseen.walk(&mut self.machine().clone(), |(step, _), _, effects| {
            coming.extend((step > 0).then(|| effects.transition()));
            Ok(())
        });
        script.walk(&mut self.machine().clone(), |(step, at), _, effects| {
            if self.is_interrupted.load(Ordering::Relaxed) {
                return invalid("the rehearsal was interrupted");
            }
            if current.replace(step) != Some(step) {
                for executor in self.executors() {
                    executor.mark_step(step);
                }
                let coming = if step > 0 { std::mem::take(&mut coming) } else { Vec::new() };
                on_threads(self.executors(), |executor| executor.expect(&coming))?;
            }
            let next = match if step == 0 { script.init } else { script.step }.get(at + 1) {
                Some(&Op::Do(next)) => next,
                _ => Transition::Trim,
            };
            let line = Line { step, at, ..self.transition_before(effects.transition(), next)? };
            predicted += effects.traffic();
            moved += line.moved;
            let measured = line.measured_peak.0;
            let allowed = line.predicted_peak.0;
            report(line);
            if measured > allowed {
                let transition = effects.transition();
                return Err(Error::Mismatch(format!(
                    "`{}` took {measured} bytes of a GPU, and {allowed} were predicted",
                    self.setup.names.show(&transition)
                )));
            }
            Ok(())
        })?;
        let last = self.transition(Transition::Wait(None))?;
        predicted += last.effects.traffic();
        moved += last.moved;
        if moved != predicted {
            let moved = moved.total().0;
            let predicted = predicted.total().0;
            return Err(Error::Mismatch(format!(
                "{moved} bytes crossed the host link, and {predicted} were predicted"
            )));
        }
        Ok(())
    }

    /// Runs one transition on every rank, and checks the bytes that it has moved.
    pub fn transition(&mut self, transition: Transition) -> Result<Line> {
        self.transition_before(transition, Transition::Trim)
    }

    /// The same through [`Executor::run_before`].
    pub fn transition_before(&mut self, transition: Transition, next: Transition) -> Result<Line> {
        let before = self.machine().clone();
        let effects =
            before.check(transition).map_err(|it| Error::refused(it, &self.setup.names))?;
        self.audit.before(&self.setup, &mut self.ranks, &effects)?;
        let start = Instant::now();
        on_threads(self.ranks.0.iter_mut().zip(&mut self.stand_ins), |(executor, stand_in)| {
            if Pass::is_for(transition) {
                stand_in.work(executor, &effects)
            } else {
                executor.run_before(transition, next)
            }
        })?;
        let line = self.measure(&before, effects, start.elapsed());
        self.audit.after(&self.setup, &mut self.ranks, &line.effects)?;
        Ok(line)
    }

    /// How many bytes have been compared with what they should be.
    pub fn verified(&self) -> Bytes {
        self.audit.verified
    }

    /// A hash of the trained parameters of `model`, which does not depend on how they are divided
    /// or where they are. Every replica is checked to have the same. `None` if it has no values.
    pub fn digest(&mut self, model: ModelId) -> Result<Option<u64>> {
        let part = self.setup.spec.model(model).map(|spec| model.part(spec.trained_part()));
        part.map_or(Ok(None), |part| self.audit.digest_of_replicas(&self.setup, &self.ranks, part))
    }

    /// All of one tensor of a part, put together from the ranks.
    pub fn tensor(&self, part: PartId, index: usize) -> Result<Vec<u8>> {
        self.ranks.assemble(part, index).map(|whole| whole.to_vec())
    }

    /// The machine, which is the same on every rank.
    pub fn machine(&self) -> &Machine {
        self.ranks.machine()
    }

    fn measure(&self, before: &Machine, effects: Effects, time: Duration) -> Line {
        let mut fullest = (Bytes::ZERO, Bytes::ZERO);
        let mut moved = Traffic::default();
        let mut predicted_peak = Bytes::ZERO;
        for (pool, _) in before.spec().each_pool() {
            let ranks = self.ranks.0.iter().filter(|executor| executor.place().0 == pool);
            let measured = ranks.map(Executor::last);
            let peak = measured.clone().map(|it| it.gpu_peak).max().unwrap_or_default();
            fullest = fullest.max((peak, reserved(before, &effects, pool)));
            predicted_peak = predicted_peak.max(effects.gpu_peak(pool));
            moved += measured.map(|it| it.traffic).max_by_key(|it| it.total()).unwrap_or_default();
        }
        let (measured_peak, reserved) = fullest;
        Line { step: 0, at: 0, effects, predicted_peak, measured_peak, reserved, moved, time }
    }
}

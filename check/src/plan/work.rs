//! A job's work without its moves, and the ways to lay it out as a cycle for the scheduler.
//!
//! The scheduler takes a flat list of work, and decides what moves between neighbours. For the step
//! `generate, repeat 3 [backward, step], maybe [validate]`, the loop can be given to it
//!
//! - *unbroken*, as `generate, backward, step` with no move allowed between the last two;
//! - *unrolled*, as seven pieces of work, so that the optimizer may leave between two steps;
//! - or not at all, as just `generate`. Work *outside* the cycle makes room for itself when it runs,
//!   and puts everything back afterwards.
//!
//! The `maybe` block is either outside or unbroken. Each combination is one [`Cycle`].

use shardlock_core::limits::CYCLE_MAX;
use shardlock_core::{
    AdapterChoice, AdapterId, Block, ModelId, Op, Role, SaveMode, Spec, Transition,
};
use shardlock_job::{End, Job};

/// Saves and optional blocks take no slot, so this bounds a loop that has nothing else.
const UNROLLED_TASKS_MAX: usize = 4 * CYCLE_MAX;

/// Work, in the blocks that decide how often it runs.
#[derive(Clone, Debug)]
pub(super) enum Task {
    Do(Transition),
    Block(Block, Vec<Task>),
}

pub(super) struct Work {
    pub(super) init: Vec<Task>,
    step: Vec<Task>,
}

/// What the scheduler is told of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Treatment {
    /// Its body is in the cycle once, and nothing moves inside it.
    Unbroken,
    /// Its body is in the cycle as often as it repeats.
    Unrolled,
    /// Nothing. It gets moves on demand, and puts everything back afterwards.
    Outside,
}

/// What the scheduler is told of a save that every step makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Saves {
    /// A blocking one is in the cycle, and reads its parts wherever the plan has them.
    Anywhere,
    /// The same with its parts on the GPU, so that they may leave in chunks before and after it.
    FromGpu,
    /// Nothing.
    Outside,
    /// Nothing, and it follows the moves for the next work, which may take its parts to the host.
    Late,
}

/// A step's work, laid out.
#[derive(Clone)]
pub(super) struct Cycle {
    /// Each task, and whether it is in `slots`.
    pub(super) tasks: Vec<(Task, bool)>,
    pub(super) slots: Vec<Transition>,
    /// How often each slot's work is sure to run in a step.
    pub(super) times: Vec<f64>,
    /// Bit `n` forbids moves just ahead of slot `n`.
    pub(super) unbroken: u64,
    loops: Treatment,
    pub(super) saves: Saves,
    /// A loop was too long to unroll, so some of the work is missing.
    is_cut_short: bool,
}

impl Work {
    pub(super) fn of(job: &Job) -> Self {
        let spec = job.spec(End::Low);
        let tasks = |ops: &[Op]| tasks(&mut ops.iter(), spec);
        match (&job.schedule, &job.work) {
            (Some(schedule), _) => {
                Self { init: tasks(&schedule.init), step: tasks(&schedule.step) }
            }
            (None, Some(work)) => Self { init: Vec::new(), step: tasks(work) },
            (None, None) => Self {
                init: Vec::new(),
                step: usual_step(spec).into_iter().map(Task::Do).collect(),
            },
        }
    }

    pub(super) fn generates_async(&self) -> bool {
        let mut found = false;
        for task in self.init.iter().chain(&self.step) {
            task.each(&mut |work| found |= matches!(work, Transition::GenerateAsync(_)));
        }
        found
    }

    /// Every layout that differs from the others and is short enough, the tidiest first.
    pub(super) fn cycles(&self) -> Vec<Cycle> {
        use Treatment::{Outside, Unbroken, Unrolled};
        let has = |wanted: fn(Block) -> bool| self.step.iter().any(|task| task.has_block(wanted));
        let loops = if has(is_loop) { &[Unbroken, Unrolled, Outside][..] } else { &[Unrolled] };
        let optional =
            if has(|block| !is_loop(block)) { &[Outside, Unbroken][..] } else { &[Outside] };
        let mut cycles = Vec::new();
        for &optional in optional {
            for &loops in loops {
                let all = [Saves::Anywhere, Saves::FromGpu, Saves::Outside, Saves::Late];
                let always_saves = self.cycle(loops, optional, Saves::Outside).skips_a_save();
                let ways = all.into_iter().filter(|&it| always_saves || it == Saves::Outside);
                let ways = ways.map(|saves| self.cycle(loops, optional, saves));
                cycles.extend(ways.filter(Cycle::is_usable));
            }
        }
        cycles
    }

    /// The layout that allows the most moves.
    pub(super) fn finest_cycle(&self) -> Cycle {
        let unrolled = self.cycle(Treatment::Unrolled, Treatment::Outside, Saves::Outside);
        if unrolled.is_usable() {
            unrolled
        } else {
            self.cycle(Treatment::Unbroken, Treatment::Outside, Saves::Outside)
        }
    }

    fn cycle(&self, loops: Treatment, optional: Treatment, saves: Saves) -> Cycle {
        let mut cycle = Cycle {
            tasks: Vec::new(),
            slots: Vec::new(),
            times: Vec::new(),
            unbroken: 0,
            loops,
            saves,
            is_cut_short: false,
        };
        cycle.extend(&self.step, optional);
        cycle
    }
}

impl Cycle {
    fn is_usable(&self) -> bool {
        !self.is_cut_short && self.slots.len() <= CYCLE_MAX
    }

    /// Whether the scheduler weighs all that an ordinary step does, so that its best is the best.
    pub(super) fn has_all_work(&self) -> bool {
        self.loops != Treatment::Outside && !self.skips_a_save()
    }

    /// Whether an ordinary step has a save, whose cost the scheduler does not weigh.
    fn skips_a_save(&self) -> bool {
        self.tasks.iter().any(|(task, is_planned)| task.is_save() && !is_planned)
    }

    fn extend(&mut self, tasks: &[Task], optional: Treatment) {
        for task in tasks {
            let treatment = match *task {
                Task::Do(Transition::Save { mode: SaveMode::Blocking, .. })
                    if matches!(self.saves, Saves::Anywhere | Saves::FromGpu) =>
                {
                    Treatment::Unbroken
                }
                // These work wherever the parts are.
                Task::Do(Transition::Save { .. } | Transition::ResetOptimizer(_)) => {
                    Treatment::Outside
                }
                Task::Do(_) => Treatment::Unbroken,
                Task::Block(Block::Repeat(_), _) => self.loops,
                Task::Block(..) => optional,
            };
            if let (Treatment::Unrolled, Task::Block(Block::Repeat(times), body)) =
                (treatment, task)
            {
                for _ in 0..*times {
                    if !self.is_usable() || self.tasks.len() > UNROLLED_TASKS_MAX {
                        self.is_cut_short = true;
                        return;
                    }
                    self.extend(body, optional);
                }
                continue;
            }
            if treatment != Treatment::Outside {
                let first = self.slots.len();
                task.each(&mut |work| self.slots.push(work));
                task.count(1.0, &mut self.times);
                for slot in first + 1..self.slots.len().min(CYCLE_MAX) {
                    self.unbroken |= 1 << slot;
                }
            }
            self.tasks.push((task.clone(), treatment != Treatment::Outside));
        }
    }
}

impl Task {
    /// Visits each piece of work once, whatever its blocks say.
    pub(super) fn each(&self, visit: &mut impl FnMut(Transition)) {
        match self {
            Self::Do(work) => visit(*work),
            Self::Block(_, body) => {
                for task in body {
                    task.each(visit);
                }
            }
        }
    }

    /// Appends how often each piece of work is sure to run, if this task runs `times`.
    fn count(&self, times: f64, counts: &mut Vec<f64>) {
        let Self::Block(block, body) = self else { return counts.push(times) };
        let rounds = if let Block::Repeat(rounds) = *block { rounds.into() } else { 0.0 };
        for task in body {
            task.count(times * rounds, counts);
        }
    }

    pub(super) fn is_save(&self) -> bool {
        matches!(self, Self::Do(Transition::Save { .. }))
    }

    fn has_block(&self, wanted: fn(Block) -> bool) -> bool {
        let Self::Block(block, body) = self else { return false };
        wanted(*block) || body.iter().any(|task| task.has_block(wanted))
    }
}

pub(super) fn is_loop(block: Block) -> bool {
    matches!(block, Block::Repeat(_))
}

/// Reads ops up to the end of the current block, dropping moves and whatever only holds moves.
fn tasks(ops: &mut std::slice::Iter<'_, Op>, spec: &Spec) -> Vec<Task> {
    let mut all = Vec::new();
    loop {
        match ops.next() {
            None | Some(Op::End) => return all,
            Some(&Op::Do(transition)) => {
                // Resetting the optimizer moves nothing: it is a decision about training.
                let is_work = transition.phase(spec).is_some()
                    || matches!(transition, Transition::ResetOptimizer(_));
                if is_work {
                    all.push(Task::Do(transition));
                }
            }
            Some(&Op::Begin(block)) => match (block, tasks(ops, spec)) {
                (Block::Repeat(0), _) => {}
                (Block::Offloaded(_) | Block::Repeat(1) | Block::Every(1), body) => {
                    all.extend(body)
                }
                (_, body) if body.is_empty() => {}
                (_, body) => all.push(Task::Block(block, body)),
            },
        }
    }
}

/// One PPO step, with whichever of its models the job has. Every pass comes before any update,
/// since advantages may need them all, and the actor is updated last, next to its sync.
fn usual_step(spec: &Spec) -> Vec<Transition> {
    let with_role = |role| spec.each_model().filter(move |(_, model)| model.role == role);
    let mut work = Vec::new();
    for (engine, model) in with_role(Role::Rollout) {
        work.extend(model.serves.map(|actor| Transition::sync(actor, engine)));
        work.push(Transition::Generate(engine));
    }
    let scorers = [Role::Reward, Role::Teacher, Role::Reference, Role::Actor, Role::Critic];
    for (id, model) in scorers.into_iter().flat_map(with_role) {
        for adapter in (0..model.adapters.len() as u8).map(AdapterId) {
            if Some(adapter) != model.own_adapter() {
                work.push(pass(id, adapter));
            }
        }
        work.push(Transition::forward(id));
    }
    for (id, model) in [Role::Critic, Role::Actor].into_iter().flat_map(with_role) {
        work.push(Transition::backward(id));
        if model.clipped {
            work.push(Transition::Clip(id));
        }
        work.push(Transition::Step(id));
    }
    work
}

fn pass(model: ModelId, adapter: AdapterId) -> Transition {
    Transition::Forward { model, adapter: AdapterChoice::Named(adapter), purpose: None }
}

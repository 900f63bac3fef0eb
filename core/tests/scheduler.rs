//! The scheduler against brute force, which tries every choice for every gap on a real machine.

#![cfg(test)]

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use shardlock_core::Transition as T;
use shardlock_core::*;

const ACTOR: ModelId = ModelId(0);
const POOL: PoolId = PoolId(0);
/// The optimizer's state exists from the second lap, and its host copy from the third.
const LAPS: usize = 3;
/// Brute force is exponential in this.
const GAPS_MAX: usize = 6;

#[derive(Clone, Debug)]
struct Case {
    spec: Spec,
    cycle: Vec<T>,
    rates: (u64, u64),
}

fn sizes(weights: u64) -> Sizes {
    let weights = Size::split(Bytes(2 * weights), 2);
    Sizes::trained(weights, weights.shard, weights.shard * 2)
}

prop_compose! {
    fn model(role: Role)(weights in 1..30_u64, costs in [0..30_u64, 1..30, 0..30], streamed in 0..8) -> ModelSpec {
        let mut model = ModelSpec::new(role, 2, sizes(weights));
        let [forward, backward, other] = costs.map(|bytes| Cost { working: Bytes(bytes), ..Cost::default() });
        let costs = &mut model.costs;
costs.forward = forward;
costs.backward = backward;
costs.step = other;
costs.sync = other;
        model.streaming = [Streaming::All, Streaming::Optimizer].get(streamed as usize).copied().unwrap_or_default();
        model
    }
}

prop_compose! {
    fn case()(
        mut actor in model(Role::Actor),
        lora in proptest::option::weighted(0.25, 1..10_u64),
        critic in proptest::option::weighted(0.4, model(Role::Critic)),
        frozen in proptest::collection::vec((model(Role::Reward), 0..3_usize, proptest::option::weighted(0.2, 1..40_u64)), 0..3),
        engine in proptest::option::weighted(0.7, (1..30_u64, 1..60_u64)),
        order in Just((0..16).collect::<Vec<usize>>()).prop_shuffle(),
        sync_at in 0..4_usize,
        card_percent in 97..135_u64,
        host in proptest::option::of(40..320_u64),
        caching in any::<bool>(),
        rates in (1..4_u64, 1..4_u64),
    ) -> Case {
        let mut pool = Pool::new(2, Bytes::ZERO);
        pool.allocator = if caching { Allocator::Caching } else { Allocator::Exact };
        let mut spec = Spec::colocated(pool);
        spec.host_capacity = host.map(Bytes);
        spec.supplied_batches = engine.is_none();
        actor.adapters.extend(lora.map(|bytes| Adapter::new(Role::Actor, sizes(bytes).weights)));
        spec.add(actor).unwrap();

        // The actor's old log-probs come first, and everything else in any order after them.
        let mut tasks = vec![vec![T::backward(ACTOR), T::Step(ACTOR)]];
        for (mut model, uses, kv) in frozen {
            // `start` leaves a server awake, and a plan has room for that only if it uses the server.
            if let Some(kv) = kv.filter(|_| uses > 0) {
                model = ModelSpec::server(Role::Reward, 2, Sizes::engine(model.sizes.weights, Bytes(kv)));
            }
            let id = spec.add(model).unwrap();
            tasks.extend(vec![vec![T::forward(id)]; uses]);
        }
        if let Some(critic) = critic {
            let id = spec.add(critic).unwrap();
            tasks.push(vec![T::backward(id), T::Step(id)]);
        }
        let mut shuffled: Vec<_> = order.iter().filter_map(|&index| tasks.get(index)).flatten().copied().collect();
        if sync_at % 2 == 0 {
            shuffled.insert(0, T::forward(ACTOR));
        }
        if let Some((weights, kv)) = engine {
            let id = spec.add(ModelSpec::engine(ACTOR, 2, Sizes::engine(sizes(weights).weights, Bytes(kv)))).unwrap();
            let mut options = SyncOptions::default();
            options.only_adapter = lora.is_some() && sync_at < 2;
            let stepped = shuffled.iter().position(|&work| work == T::Step(ACTOR)).unwrap();
            shuffled.insert((stepped + 1 + sync_at).min(shuffled.len()), T::Sync { from: ACTOR, to: id, options });
            shuffled.insert(0, T::Generate(id));
        }
        // GPUs near the least that could do are the ones that leave something to choose.
        let no_room = Scheduler::plan(&Machine::new(spec.clone()).unwrap(), &shuffled, &PlanOptions::default());
        let Err(NoPlan::Card { needed, .. }) = no_room else { panic!("it fits in nothing") };
        spec.pools[0].capacity = Some(Bytes(needed.0 * card_percent / 100));
        Case { spec, cycle: shuffled, rates }
    }
}

impl Case {
    fn options(&self) -> PlanOptions {
        let mut options = PlanOptions::default();
        options.upload_rate = Bytes(self.rates.0);
        options.download_rate = Bytes(self.rates.1);
        options
    }

    fn time(&self, traffic: Traffic) -> u64 {
        traffic.up.0 * self.rates.1 + traffic.down.0 * self.rates.0
    }

    /// Written from the transitions' documentation, not asked of the machine.
    fn needs(&self, work: T) -> Vec<PartId> {
        let parameters = |id: ModelId| self.spec.parts_of(id.into()).iter().collect::<Vec<_>>();
        let trained = |id: ModelId| id.part(self.spec.models[id.index()].trained_part());
        match work {
            T::Forward { model, .. } if self.spec.models[model.index()].server => {
                vec![model.part(Part::Weights), model.part(Part::Kv)]
            }
            T::Forward { model, .. } => parameters(model),
            T::Backward { model, .. } => {
                [parameters(model), vec![model.part(Part::Grads)]].concat()
            }
            T::Step(id) => vec![trained(id), id.part(Part::Grads), id.part(Part::Optimizer)],
            T::Sync { from, to, options } if options.only_adapter => {
                vec![trained(from), to.part(Part::Weights)]
            }
            T::Sync { from, to, .. } => [parameters(from), vec![to.part(Part::Weights)]].concat(),
            T::Generate(id) => vec![id.part(Part::Weights), id.part(Part::Kv)],
            _ => panic!("no cycle here has {work:?}"),
        }
    }

    /// Each part that could leave, with the boundary at which it would, if the cycle uses it.
    fn gaps(&self) -> Vec<(PartId, Option<usize>)> {
        let length = self.cycle.len();
        let mut gaps = Vec::new();
        for id in self.spec.parts() {
            let model = &self.spec.models[id.model.index()];
            let uses = |slot: usize| self.needs(self.cycle[slot % length]).contains(&id);
            if model.streams(id.part) || matches!(id.part, Part::Kv | Part::Grads) {
                continue;
            }
            if id.part.is_parameters() && !(0..length).any(uses) {
                gaps.push((id, None));
            }
            // An engine may sleep between two uses in a row, to be rid of its KV pool.
            let leaves =
                (0..length).filter(|&slot| uses(slot) && (model.is_engine() || !uses(slot + 1)));
            gaps.extend(leaves.map(|slot| (id, Some((slot + 1) % length))));
        }
        gaps
    }

    /// The least time of any choices that pass every rule and fit.
    fn brute_force(&self) -> Option<u64> {
        let gaps = self.gaps();
        let mut all: Vec<Vec<Choice>> = vec![Vec::new()];
        for (id, _) in &gaps {
            let mut choices = vec![Choice::Stay, Choice::Leave { keep: true }];
            choices.extend(self.spec.host_capacity.map(|_| Choice::Leave { keep: false }));
            if self.spec.moves_in_chunks(*id) {
                let size = self.spec.models[id.model.index()].size(id.part).shard;
                let chunks = size.0.div_ceil(self.spec.pools[0].offload_chunk.0);
                choices.extend((1..chunks as u16).map(Choice::Chunks));
            }
            choices.extend(self.spec.models[id.model.index()].is_engine().then_some(Choice::Drop));
            all = all
                .iter()
                .flat_map(|start| choices.iter().map(move |&last| [&start[..], &[last]].concat()))
                .collect();
        }
        let ready = self.all_loaded();
        all.iter().filter_map(|choices| self.try_choices(ready.clone(), &gaps, choices)).min()
    }

    fn all_loaded(&self) -> Machine {
        let mut machine = Machine::new(self.spec.clone()).unwrap().unbounded();
        for (id, model) in self.spec.each_model() {
            let mut set_up = if model.is_engine() {
                vec![T::Start { engine: id, dummy: false }]
            } else {
                vec![T::load(id), T::Shard(id)]
            };
            set_up.extend(model.role.is_trained().then_some(T::BuildOptimizer(id)));
            for transition in set_up {
                machine.apply(transition).unwrap();
            }
        }
        machine
    }

    fn try_choices(
        &self,
        mut machine: Machine,
        gaps: &[(PartId, Option<usize>)],
        choices: &[Choice],
    ) -> Option<u64> {
        let mut keeps = PartSet::EMPTY;
        let mut traffic = Traffic::default();
        for lap in 0..=LAPS {
            for (slot, &work) in self.cycle.iter().enumerate() {
                let mut run = |machine: &mut Machine, transition| {
                    let effects = machine.apply(transition).ok()?;
                    if lap < LAPS {
                        return Some(());
                    }
                    traffic += effects.traffic();
                    let fits = effects.gpu_peak(POOL).fits(self.spec.pools[0].capacity);
                    (fits && effects.host_peak().fits(self.spec.host_capacity)).then_some(())
                };
                let is_engine = |id: PartId| self.spec.models[id.model.index()].is_engine();
                for (&(id, leaves), &choice) in gaps.iter().zip(choices) {
                    if choice == Choice::Stay
                        || leaves.unwrap_or(0) != slot
                        || !machine.part(id).is_on_card()
                    {
                        continue;
                    }
                    if let Choice::Leave { keep: true } | Choice::Chunks(_) = choice {
                        keeps.insert(id)
                    } else {
                        keeps.remove(id)
                    }
                    let departure = match choice {
                        Choice::Chunks(chunks) => {
                            T::OffloadChunks { part: id, chunks, asynchronous: false }
                        }
                        _ if is_engine(id) => {
                            T::Sleep { engine: id.model, deep: choice == Choice::Drop }
                        }
                        _ => T::offload(id),
                    };
                    run(&mut machine, departure)?;
                }
                run(&mut machine, T::Trim)?;
                for id in self.needs(work) {
                    let target = id.into();
                    let keep_host = Some(keeps.contains(id));
                    if is_engine(id) && !machine.part(id).is_on_card() {
                        run(&mut machine, T::Wake { target, keep_host })?;
                    } else if !is_engine(id) && !self.spec.models[id.model.index()].streams(id.part)
                    {
                        run(&mut machine, T::Onload { target, asynchronous: false, keep_host })?;
                    }
                }
                run(&mut machine, work)?;
            }
        }
        Some(self.time(traffic))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    Stay,
    Leave {
        keep: bool,
    },
    /// So many leave, and the host keeps them.
    Chunks(u16),
    /// Sleep at level 2.
    Drop,
}

/// Runs `work` as an embedder would, and returns the moves and the traffic of it all.
fn drive(
    scheduler: &mut Scheduler,
    machine: &mut Machine,
    work: &[T],
) -> Result<(Vec<T>, Traffic), Violation> {
    let mut moves = Vec::new();
    let mut traffic = Traffic::default();
    for &work in work {
        while let Some(next) = scheduler.next_move(machine, work) {
            traffic += machine.apply(next)?.traffic();
            moves.push(next);
            assert!(moves.len() < 500, "the moves never end: {moves:?}");
        }
        traffic += machine.apply(work)?.traffic();
        scheduler.done(work);
    }
    Ok((moves, traffic))
}

/// Runs `property` on seeded cases. It says whether a case was real, and not one that it had to skip.
/// At least `real_percent` of them must be.
fn for_all<S: Strategy>(
    cases: S,
    real_percent: u32,
    property: impl Fn(S::Value) -> Result<bool, TestCaseError>,
) {
    let mut config = ProptestConfig::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(3);
    }
    config.failure_persistence = None;
    config.max_local_rejects = u32::MAX;
    println!("seed: {}", config.rng_seed);
    let total = config.cases;
    let real = Cell::new(0);
    let outcome = TestRunner::new(config).run(&cases, |case| {
        if property(case)? {
            real.set(real.get() + 1);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(real.get() * 100 >= total * real_percent, "{} of {total} cases were real", real.get());
}

#[test]
fn a_plan_passes_and_costs_what_brute_force_finds() {
    let small_cases = case().prop_filter("too large", |case| case.gaps().len() <= GAPS_MAX);
    for_all(small_cases, 50, |case| {
        let mut machine = Machine::new(case.spec.clone()).unwrap();
        let mut scheduler = match Scheduler::plan(&machine, &case.cycle, &case.options()) {
            Ok(scheduler) => scheduler,
            Err(error) => {
                prop_assert!(matches!(error, NoPlan::Card { .. } | NoPlan::Host), "{error}");
                prop_assert_eq!(case.brute_force(), None);
                return Ok(false);
            }
        };
        prop_assert!(scheduler.is_exact());
        let mut traffic = Traffic::default();
        for _ in 0..=LAPS {
            traffic = drive(&mut scheduler, &mut machine, &case.cycle)?.1;
        }
        prop_assert_eq!(Some(case.time(traffic)), case.brute_force());
        Ok(true)
    });
}

impl Case {
    fn in_chunks_of(mut self, bytes: u64) -> Self {
        self.spec.pools[0].offload_chunk = Bytes(bytes);
        self
    }

    /// The plan, and what a lap of it moves once laps repeat, with what is streamed.
    fn run(&self) -> Result<Option<(Scheduler, Traffic)>, Violation> {
        let mut machine = Machine::new(self.spec.clone()).unwrap();
        let Ok(mut scheduler) = Scheduler::plan(&machine, &self.cycle, &self.options()) else {
            return Ok(None);
        };
        drive(&mut scheduler, &mut machine, &self.cycle.repeat(LAPS))?;
        let (_, traffic) = drive(&mut scheduler, &mut machine, &self.cycle)?;
        Ok(Some((scheduler, traffic)))
    }
}

#[test]
fn a_plan_in_chunks_costs_what_brute_force_finds() {
    let small_cases = case().prop_filter("too large", |case| (2..=4).contains(&case.gaps().len()));
    for_all((small_cases, 6..16_u64), 25, |(mut case, chunk)| {
        case.spec.host_capacity = None;
        let in_chunks = case.clone().in_chunks_of(chunk);
        let Some((scheduler, traffic)) = in_chunks.run()? else { return Ok(false) };
        prop_assert!(scheduler.is_exact());
        prop_assert_eq!(Some(case.time(traffic)), in_chunks.brute_force());
        Ok(case.time(traffic) < case.time(case.run()?.unwrap().1))
    });
}

#[test]
fn a_plan_in_chunks_fits_and_never_costs_more_than_one_of_whole_parts() {
    for_all((case(), 1..20_u64, 1..4_u64), 25, |(mut case, chunk, granule)| {
        if case.spec.host_capacity.is_none() {
            case.spec.pools[0].granule = Bytes(granule);
        }
        let Some((whole_plan, whole)) = case.run()? else { return Ok(false) };
        let (plan, traffic) = case.clone().in_chunks_of(chunk).run()?.unwrap();
        prop_assert!(case.time(traffic) <= case.time(whole));
        // What is streamed is the same under both, so the rest is what each has foreseen.
        let streamed =
            |moved: Traffic, plan: &Scheduler| case.time(moved) - case.time(plan.traffic());
        prop_assert_eq!(streamed(traffic, &plan), streamed(whole, &whole_plan));
        Ok(case.time(traffic) < case.time(whole))
    });
}

#[test]
fn where_one_phase_is_short_only_its_shortfall_moves() {
    let sizes = [1..2000_u64, 1..2000, 1..2000];
    for_all((sizes, 1..100_u64, 1..64_u64), 100, |([actor, reference, reward], percent, chunk)| {
        let mut spec = Spec::colocated(Pool::new(2, Bytes::ZERO));
        spec.supplied_batches = true;
        spec.add(ModelSpec::new(Role::Actor, 2, self::sizes(actor))).unwrap();
        let mut cycle = vec![T::Run(PhaseId(0))];
        for (role, bytes) in [(Role::Reference, reference), (Role::Reward, reward)] {
            cycle.push(T::forward(spec.add(ModelSpec::new(role, 2, self::sizes(bytes))).unwrap()));
        }
        cycle.extend([T::backward(ACTOR), T::Step(ACTOR)]);
        // The GPU has room for the gradients, and the phase takes that and the shortfall.
        let idle = 3 * actor + reference + reward;
        let short = (idle * percent).div_ceil(100);
        spec.pools[0].capacity = Some(Bytes(idle + actor));
        let mut phase = CustomPhase::default();
        phase.cost.working = Bytes(actor + short);
        spec.phases.extend([phase]);

        let (_, traffic) = Case { spec, cycle, rates: (1, 1) }.in_chunks_of(chunk).run()?.unwrap();
        prop_assert!((short..short + 2 * chunk).contains(&traffic.up.0), "{traffic:?}");
        // Clean bytes go first, and they need no copy out.
        prop_assert!(traffic.down.0 < short.saturating_sub(reference + reward) + 2 * chunk);
        Ok(true)
    });
}

#[test]
fn hidden_moves_fit_and_send_the_same_bytes() {
    let times = proptest::collection::vec(0..60_000_000_u64, 16);
    for_all((case(), 0..12_u64, times, any::<u64>()), 25, |(case, chunk, times, skips)| {
        let case = case.in_chunks_of(chunk);
        let Some((_, plain)) = case.run()? else { return Ok(false) };
        let mut options = case.options();
        options.microseconds[..times.len()].copy_from_slice(&times);
        let mut machine = Machine::new(case.spec.clone()).unwrap();
        let mut scheduler = Scheduler::plan(&machine, &case.cycle, &options)?;
        drive(&mut scheduler, &mut machine, &case.cycle.repeat(LAPS))?;
        let (moves, traffic) = drive(&mut scheduler, &mut machine, &case.cycle)?;
        prop_assert_eq!(traffic, plain);
        // A loop may leave out its passes without gradients.
        let kept = |&(slot, work): &(usize, T)| {
            skips >> slot & 1 == 0 || !matches!(work, T::Forward { .. })
        };
        let some: Vec<_> =
            case.cycle.iter().copied().enumerate().filter(kept).map(|it| it.1).collect();
        if case.spec.host_capacity.is_none() {
            drive(&mut scheduler, &mut machine, &[&some[..], &case.cycle].concat())?;
        }
        Ok(moves.iter().any(|it| matches!(it, T::Wait(_))))
    });
}

#[test]
fn a_save_in_the_cycle_is_priced() {
    let mut spec = Spec::colocated(Pool::new(2, Bytes(55)));
    spec.supplied_batches = true;
    spec.add(ModelSpec::new(Role::Actor, 2, sizes(10))).unwrap();
    let mut phase = CustomPhase::default();
    phase.cost.working = Bytes(20);
    spec.phases.extend([phase]);
    let reward = spec.add(ModelSpec::new(Role::Reward, 2, sizes(15))).unwrap();
    let save = T::Save { model: ACTOR, mode: SaveMode::Blocking };
    let mut cycle =
        vec![T::forward(reward), T::backward(ACTOR), T::Step(ACTOR), T::Run(PhaseId(0))];
    let moved = |cycle: &[T]| {
        let case = Case { spec: spec.clone(), cycle: cycle.to_vec(), rates: (1, 1) };
        case.run().unwrap().unwrap().0.traffic()
    };
    // The frozen model is cheapest to move, until a save would send the actor down anyway.
    assert_eq!(moved(&cycle), Traffic { up: Bytes(15), down: Bytes::ZERO });
    cycle.push(save);
    assert_eq!(moved(&cycle), Traffic { up: Bytes(10), down: Bytes(10) });
}

#[test]
fn with_room_for_everything_nothing_moves() {
    for_all(case(), 100, |mut case| {
        case.spec.pools[0] = Pool::new(2, Bytes::gib(1));
        case.spec.host_capacity = None;
        let mut machine = Machine::new(case.spec.clone()).unwrap();
        let mut scheduler = Scheduler::plan(&machine, &case.cycle, &case.options())?;
        drive(&mut scheduler, &mut machine, &case.cycle)?;
        prop_assert_eq!(drive(&mut scheduler, &mut machine, &case.cycle)?.0, []);
        prop_assert_eq!(scheduler.traffic(), Traffic::default());
        Ok(true)
    });
}

#[test]
fn work_outside_the_cycle_gets_safe_moves() {
    let chunks = prop_oneof![Just(0), 1..10_u64];
    let cases = (case(), chunks).prop_map(|(case, chunk)| case.in_chunks_of(chunk));
    for_all((cases, 0..20_usize, 0..4_usize), 70, |(mut case, after, which)| {
        case.spec.host_capacity = None;
        let mut machine = Machine::new(case.spec.clone()).unwrap();
        let Ok(mut scheduler) = Scheduler::plan(&machine, &case.cycle, &case.options()) else {
            return Ok(false);
        };
        drive(&mut scheduler, &mut machine, &case.cycle)?;
        let (before, rest) = case.cycle.split_at(after % case.cycle.len());
        drive(&mut scheduler, &mut machine, before)?;
        let engine = case.spec.each_model().find(|(_, model)| model.serves.is_some());
        let detour = match (which, engine) {
            (0 | 1, Some((engine, _))) => vec![T::sync(ACTOR, engine), T::Validate(engine)],
            (2, _) => vec![T::Save { model: ACTOR, mode: SaveMode::Async }],
            _ => vec![T::Save { model: ACTOR, mode: SaveMode::Blocking }],
        };
        for work in detour {
            while let Some(next) = scheduler.next_move_outside(&machine, work) {
                if machine.apply(next).is_err() {
                    break;
                }
            }
            if let Err(violation) = machine.apply(work) {
                // A whole sync may need more than the cycle's sync of an adapter did.
                let longer = [&case.cycle[..], &[work]].concat();
                let plan = Scheduler::plan(&machine, &longer, &case.options());
                prop_assert!(matches!(plan, Err(NoPlan::Card { .. })), "{violation}");
                return Ok(false);
            }
        }
        drive(&mut scheduler, &mut machine, &[rest, &case.cycle].concat())?;
        Ok(true)
    });
}

#[test]
fn a_search_that_is_cut_short_says_so_and_still_fits() {
    for_all((case(), 0..12_u32), 25, |(mut case, nodes_max)| {
        case.spec.host_capacity = None;
        let mut machine = Machine::new(case.spec.clone()).unwrap();
        let Ok(best) = Scheduler::plan(&machine, &case.cycle, &case.options()) else {
            return Ok(false);
        };
        let mut options = case.options();
        options.nodes_max = nodes_max;
        let mut scheduler = Scheduler::plan(&machine, &case.cycle, &options)?;
        if scheduler.is_exact() {
            prop_assert_eq!(case.time(scheduler.traffic()), case.time(best.traffic()));
        }
        drive(&mut scheduler, &mut machine, &case.cycle.repeat(LAPS))?;
        Ok(!scheduler.is_exact())
    });
}

#[test]
fn a_part_leaves_for_a_phase_that_reads_its_host_copy() {
    let mut spec = Spec::colocated(Pool::new(2, Bytes::gib(1)));
    spec.supplied_batches = true;
    spec.add(ModelSpec::new(Role::Actor, 2, sizes(10))).unwrap();
    let mut export = CustomPhase::default();
    export.host_reads.insert(ACTOR.part(Part::Weights));
    spec.phases.extend([export]);
    let work = [T::backward(ACTOR), T::Step(ACTOR), T::Run(PhaseId(0))];
    // With the phase in the planned cycle, and outside it.
    for cycle in [&work[..], &work[..2]] {
        let mut machine = Machine::new(spec.clone()).unwrap();
        let mut scheduler = Scheduler::plan(&machine, cycle, &PlanOptions::default()).unwrap();
        drive(&mut scheduler, &mut machine, &work).unwrap();
        let (_, traffic) = drive(&mut scheduler, &mut machine, &work).unwrap();
        assert_eq!(traffic, Traffic { up: Bytes(10), down: Bytes(10) });
    }
}

#[test]
fn a_cycle_holds_only_work_and_not_too_much() {
    let mut spec = Spec::colocated(Pool::new(2, Bytes(100)));
    spec.add(ModelSpec::new(Role::Actor, 2, sizes(1))).unwrap();
    let machine = Machine::new(spec).unwrap();
    let plan = |cycle: &[T]| Scheduler::plan(&machine, cycle, &PlanOptions::default()).map(drop);
    assert_eq!(plan(&[]), Ok(()));
    assert_eq!(plan(&[T::forward(ACTOR); limits::CYCLE_MAX]), Ok(()));
    assert_eq!(plan(&[T::forward(ACTOR); limits::CYCLE_MAX + 1]), Err(NoPlan::TooLong));
    assert_eq!(plan(&[T::forward(ACTOR), T::offload(ACTOR)]), Err(NoPlan::NotWork { slot: 1 }));
    assert_eq!(plan(&[T::forward(ModelId(9))]), Err(NoPlan::NotWork { slot: 0 }));
}

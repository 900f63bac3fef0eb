//! The simulator as a trainer's author uses it.

#![cfg(test)]

use std::time::Duration;

use shardlock_core::journal::Replay;
use shardlock_core::{Transition as T, *};
use shardlock_simulator::{Error, Fault, Faults, RANKS_MAX, Simulator};

const ACTOR: ModelId = ModelId(0);
const ENGINE: ModelId = ModelId(1);
const OPTIMIZER: PartId = ACTOR.part(Part::Optimizer);
const SAVE: T = T::Save { model: ACTOR, mode: SaveMode::Blocking };

/// The GPU cannot hold the trainer and the engine's KV pool at once.
fn grpo(ranks: u32, seed: u64) -> Result<Simulator, Error> {
    let mut spec = Spec::colocated(Pool::new(ranks, Bytes::gib(50)));
    let weights = Size { whole: Bytes::gib(10) * ranks.into(), shard: Bytes::gib(10) };
    let sizes = Sizes::trained(weights, weights.shard, weights.shard * 2);
    spec.add(ModelSpec::new(Role::Actor, ranks, sizes))?;
    spec.add(ModelSpec::engine(ACTOR, ranks, Sizes::engine(weights, Bytes::gib(35))))?;
    Simulator::new(spec, Names::default(), seed)
}

fn trained_once() -> Simulator {
    let mut job = grpo(4, 0).unwrap();
    Trainer::default().train(&mut job, 1).unwrap();
    job
}

fn refusal(outcome: Result<(), Error>) -> (u32, Rule) {
    let Err(Error::Refused { rank, violation }) = outcome else { panic!("{outcome:?}") };
    (rank, violation.rule)
}

/// Tries a transition again while that is safe, and otherwise restarts from its last save.
#[derive(Default)]
struct Trainer {
    saved: u64,
    restarts: u64,
    /// The bug: it believes that any transition can be tried again.
    retries_everything: bool,
}

impl Trainer {
    fn train(&mut self, job: &mut Simulator, steps: u64) -> Result<(), Error> {
        match self.attempt(job, steps) {
            Err(error) if error.rule().is_none_or(|rule| rule == Rule::LedgerMismatch) => {
                assert!(!matches!(error, Error::Defect(_)), "{error}");
                self.restarts += 1;
                job.restart()?;
                self.train(job, steps)
            }
            outcome => outcome,
        }
    }

    fn attempt(&mut self, job: &mut Simulator, steps: u64) -> Result<(), Error> {
        let cycle =
            [T::sync(ACTOR, ENGINE), T::Generate(ENGINE), T::backward(ACTOR), T::Step(ACTOR)];
        let mut scheduler =
            Scheduler::plan(job.machine(), &cycle, &PlanOptions::default()).unwrap();
        let resume = (self.saved > 0).then_some(T::Resume(ACTOR));
        let init = [T::load(ACTOR), T::Shard(ACTOR), T::BuildOptimizer(ACTOR)];
        init.into_iter().chain(resume).try_for_each(|transition| self.run(job, transition))?;
        while self.saved < steps {
            job.mark_step(self.saved + 1);
            for work in cycle.into_iter().chain([SAVE]) {
                while let Some(transition) = scheduler.next_move(job.machine(), work) {
                    self.run(job, transition)?;
                }
                self.run(job, work)?;
                scheduler.done(work);
            }
            self.saved += 1;
        }
        Ok(())
    }

    fn run(&self, job: &mut Simulator, transition: T) -> Result<(), Error> {
        let retries =
            self.retries_everything || !matches!(transition, T::Backward { .. } | T::Step(_));
        match job.run(transition) {
            Err(Error::Fault { fault, .. }) if retries && fault != Fault::DeadRank => {
                self.run(job, transition)
            }
            outcome => outcome,
        }
    }
}

#[test]
fn a_careful_loop_finishes_through_every_fault() {
    let mut restarts = 0;
    for seed in 0..20 {
        let mut job = grpo(4, seed).unwrap();
        let mut trainer = Trainer::default();
        job.set_faults(Faults::all(0.01));
        assert_eq!(trainer.train(&mut job, 5), Ok(()), "seed {seed}");
        restarts += trainer.restarts;
    }
    assert!(restarts > 0);
}

#[test]
fn a_loop_that_retries_a_half_done_update_is_caught() {
    let outcomes = (0..20).map(|seed| {
        let mut job = grpo(4, seed).unwrap();
        job.set_faults(Faults::NONE.with(Fault::PartialCopy, 0.1));
        Trainer { retries_everything: true, ..Trainer::default() }.train(&mut job, 5)
    });
    let mut rules: Vec<_> = outcomes.filter_map(|outcome| outcome.err()?.rule()).collect();
    rules.dedup();
    assert_eq!(rules, [Rule::UndefinedWeights]);
}

#[test]
fn a_rank_that_goes_its_own_way_is_an_error_and_not_a_hang() {
    let mut job = trained_once();
    let before = job.machine().state().clone();
    let extra_pass = job.run_each(|rank| [if rank == 2 { T::backward(ACTOR) } else { SAVE }]);
    assert_eq!(refusal(extra_pass), (2, Rule::RanksDiverge));

    let start = job.elapsed();
    assert_eq!(job.run_each(|rank| (rank == 0).then_some(SAVE)), Err(Error::Absent { rank: 1 }));
    assert_eq!(job.elapsed() - start, Duration::from_secs(600));
    assert_eq!(job.machine().state(), &before);
    assert_eq!(job.run_each(|_| [SAVE, T::Trim]), Ok(()));
}

#[test]
fn a_late_copy_can_be_waited_for_again_and_a_lost_one_leaves_its_source() {
    for (fault, placement) in [
        (Fault::LateCopy, Placement::Cpu(HostCopy::Shard)),
        (Fault::LostCopy, Placement::ShardedGpu),
    ] {
        let mut job = trained_once();
        job.inject(fault, 1);
        job.run(T::Offload { target: OPTIMIZER.into(), asynchronous: true }).unwrap();
        assert_eq!(job.run(T::Wait(None)), Err(Error::Fault { rank: 1, fault }));
        job.run(T::Wait(None)).unwrap();
        assert_eq!(job.machine().part(OPTIMIZER).placement(), placement);
    }
}

#[test]
fn a_crash_abandons_all_that_is_under_way() {
    let mut job = trained_once();
    let offload = job.begin(T::offload(OPTIMIZER)).unwrap();
    job.inject(Fault::Crash, 0);
    assert_eq!(job.run(T::Trim), Err(Error::Fault { rank: 0, fault: Fault::Crash }));
    assert_eq!(job.finish(offload), Err(Error::NotUnderway));
    assert_eq!(job.run(T::offload(OPTIMIZER)), Ok(()));
    assert_eq!(&Replay::new(job.journal(0).unwrap()).unwrap().recover(), job.machine());
}

#[test]
fn a_dead_rank_stops_the_job_until_it_restarts() {
    let mut job = trained_once();
    job.inject(Fault::DeadRank, 99);
    let dead = Err(Error::Fault { rank: 3, fault: Fault::DeadRank });
    assert_eq!([job.run(T::Trim), job.run(T::Trim)], [dead.clone(), dead]);
    job.restart().unwrap();
    assert_eq!(job.run(T::load(ACTOR)), Ok(()));
}

#[test]
fn a_leak_on_one_rank_is_reported_and_stays_charged() {
    let mut job = trained_once();
    job.inject(Fault::Leak, 2);
    assert_eq!(refusal(job.run(T::offload(OPTIMIZER))), (2, Rule::LedgerMismatch));
    job.run(T::offload(ACTOR)).unwrap();
    assert_eq!(refusal(job.run(T::wake(ENGINE.part(Part::Kv)))), (2, Rule::GpuOverBudget));
}

#[test]
fn too_many_ranks_or_none_are_refused() {
    assert_eq!(grpo(RANKS_MAX + 1, 0).unwrap_err(), Error::Ranks);
    assert_eq!(Simulator::new(Spec::default(), Names::default(), 0).unwrap_err(), Error::Ranks);
}

/// Two pipeline stages, the second of which needs 25 GiB more for a backward pass.
fn stages(ranks: u32) -> Vec<Spec> {
    let first = grpo(ranks, 0).unwrap().machine().spec().clone();
    let mut last = first.clone();
    last.models[ACTOR.index()].costs.backward.working = Bytes::gib(25);
    vec![first, last]
}

#[test]
fn a_class_of_rank_that_overflows_is_an_error_on_all_ranks() {
    let mut job = Simulator::with_classes(stages(4), Names::default(), 0).unwrap();
    let setup = [T::load(ACTOR), T::Shard(ACTOR), T::BuildOptimizer(ACTOR), T::Generate(ACTOR)];
    for transition in setup.into_iter().chain([T::backward(ACTOR), T::Step(ACTOR)]) {
        job.run(transition).unwrap();
    }
    let before = job.machine().state().clone();
    assert!(job.machine_of(1).unwrap().check(T::backward(ACTOR)).is_ok());
    assert_eq!(refusal(job.run(T::backward(ACTOR))), (2, Rule::GpuOverBudget));
    assert_eq!(*job.machine().state(), before);

    job.run(T::offload(OPTIMIZER)).unwrap();
    job.run(T::backward(ACTOR)).unwrap();
    for rank in 0..4 {
        let mut replay = Replay::new(job.journal(rank).unwrap()).unwrap();
        assert!(replay.by_ref().all(|record| record.is_ok()));
        assert_eq!(Some(replay.machine()), job.machine_of(rank));
    }
}

#[test]
fn classes_that_cannot_be_laid_out_are_refused() {
    let unlike = vec![stages(4).remove(0), stages(2).remove(0)];
    for classes in [Vec::new(), stages(1), unlike] {
        let job = Simulator::with_classes(classes, Names::default(), 0);
        assert_eq!(job.err(), Some(Error::Classes));
    }
}

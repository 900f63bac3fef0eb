//! Refusals, and ranks that stray, fail or die: always an error on all of them, and never a hang.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use shardlock_core::{Bytes, Rule, Transition};
use shardlock_gpu::collectives::InProcess;
use shardlock_gpu::device::{Card, DeviceError, Faults, HostDevice, Span};
use shardlock_gpu::ranks::{Choice, Rank};
use shardlock_gpu::{Error, Executor, MaxNorm, Setup};
use shardlock_model::Dtype;

use crate::support::*;
use crate::team::{Team, gather, on_threads, perform};

fn job(ranks: u32) -> Setup {
    with_engine(ranks, &sharded(ranks), 1)
}

fn ready(ranks: u32) -> Team {
    let mut team = Team::new(job(ranks));
    team.run(INIT);
    team
}

fn messages<T: std::fmt::Debug>(outcomes: Vec<Result<T, Error>>) -> Vec<String> {
    outcomes.into_iter().map(|outcome| outcome.unwrap_err().to_string()).collect()
}

#[test]
fn a_refused_transition_reaches_no_backend_and_changes_nothing() {
    let trained = &format!("{INIT}; start rollout; {TRAIN}");
    for (before, refused, rule) in [
        ("load actor", "onload actor", Rule::UnshardedReload),
        ("load actor by=shard", "forward actor", Rule::NotResident),
        ("shard actor", "forward actor", Rule::UndefinedWeights),
        ("shard actor; fill actor", "forward actor", Rule::BrokenTie),
        (INIT, "load actor", Rule::IllegalTransition),
        (INIT, "step actor", Rule::StepOrder),
        (&format!("{INIT}; backward actor"), "step actor", Rule::StepOrder),
        (&format!("{INIT}; offload actor async"), "discard actor", Rule::CopyInFlight),
        (&format!("{INIT}; gather actor"), "offload actor", Rule::LeftGathered),
        ("start rollout; sleep rollout", "sleep rollout", Rule::DoubleSleep),
        (trained, "backward rollout", Rule::WrongRole),
        (trained, "generate rollout", Rule::StaleRollout),
        (trained, "discard actor", Rule::LostUpdate),
    ] {
        let faults = Faults::default();
        let mut ranks = open(Choice::Host, &job(2));
        for rank in &mut ranks {
            rank.card = Card::new(faults.wrap(HostDevice::new()), CAPACITY);
        }
        let mut team = Team::on(ranks, job(2));
        team.run(before);
        let values = team.values();
        let machine = team.executors[1].machine().clone();
        let calls = faults.calls();
        for outcome in team.attempt(refused) {
            let is_right =
                matches!(&outcome, Err(Error::Refused { violation, .. }) if violation.rule == rule);
            assert!(is_right, "{refused}: {outcome:?}");
        }
        assert_eq!(faults.calls(), calls, "{refused}");
        assert!(*team.executors[1].machine() == machine && team.values() == values, "{refused}");
    }
}

#[test]
fn what_only_describes_other_frameworks_is_refused_by_name_and_changes_nothing() {
    let mut team = ready(2);
    team.run("start rollout");
    let machine = team.executors[1].machine().clone();
    for text in ["generate rollout async", "backup actor", "pause actor", "unpause actor"] {
        for message in messages(team.attempt(text)) {
            assert!(
                message.starts_with(&format!("this executor cannot run `{text}`")),
                "{message}"
            );
        }
    }
    assert!(*team.executors[1].machine() == machine);
    team.run("sleep rollout.kv; sleep rollout.weights; abort rollout; wake rollout");
    team.run("generate rollout");

    let mut setup = job(1);
    setup.spec.models[0].backups = 1;
    let Rank { card, group, .. } = open(Choice::Host, &setup).remove(0);
    let error = Executor::new(&setup, card, group).map(drop).unwrap_err();
    assert_eq!(error.to_string(), "`actor`: this executor cannot run a model with `backups`");
}

#[test]
fn a_budget_that_only_one_rank_breaks_stops_all_before_they_touch_their_cards() {
    let faults = Faults::default();
    let ranks = open(Choice::Host, &job(3));
    let outcomes = on_threads(ranks, |rank, Rank { group, .. }| {
        let mut setup = job(3);
        let card = Card::new(faults.wrap(HostDevice::new()), CAPACITY);
        setup.spec.pools[0].capacity = Some(if rank == 1 { Bytes(4096) } else { CAPACITY });
        let mut executor = Executor::new(&setup, card, group).unwrap();
        let machine = executor.machine().clone();
        let outcome = perform(&mut executor, "shard actor");
        assert_eq!(*executor.machine(), machine);
        outcome
    });
    let messages = messages(outcomes);
    assert!(messages[1].starts_with("gpu-over-budget"), "{messages:?}");
    assert!(messages[0].starts_with("ranks-diverge") && messages[0].contains("gpu-over-budget"));
    assert_eq!((&messages[2], faults.calls()), (&messages[0], 0));
}

#[test]
fn different_transitions_diverge_and_the_job_can_go_on() {
    let mut team = ready(3);
    let lines = ["gather actor", "gather actor", "offload actor"];
    for message in messages(team.each(|rank, executor| perform(executor, lines[rank]))) {
        assert!(message.starts_with("ranks-diverge") && message.contains("rank 2"), "{message}");
    }
    team.run(TRAIN);
}

#[test]
fn passes_that_differ_diverge() {
    for (case, theirs) in [(Some(1), "the gather of unit 1"), (None, "the end")] {
        let mut team = ready(2);
        let outcomes = team.each(|rank, executor| {
            let unit = if rank == 0 { Some(0) } else { case };
            executor.work(Transition::forward(ACTOR), |pass| {
                unit.map_or(Ok(()), |unit| gather::<u16>(pass, unit).map(drop))
            })
        });
        let expected = format!(
            "ranks-diverge: this rank is at the gather of unit 0, but rank 1 is at {theirs}"
        );
        assert_eq!(messages(outcomes)[0], expected);
        team.run(TRAIN);
    }
}

#[test]
fn a_wrong_buffer_on_one_rank_is_named_on_all_even_if_the_trainer_ignores_it() {
    let outcomes = ready(2).each(|rank, executor| {
        executor.work(Transition::forward(ACTOR), |pass| {
            let _ignored = match rank {
                0 => gather::<u16>(pass, 0).map(drop),
                _ => pass.gather_into(0, &[Span::of_mut(&mut [0_u16])]),
            };
            Ok(())
        })
    });
    let problem = "unit 0 needs 12 buffers, not 1";
    assert_eq!(messages(outcomes), [format!("rank 1 failed: {problem}"), problem.to_owned()]);
}

#[test]
fn a_trainer_that_gives_up_keeps_its_own_error() {
    type Own = Box<dyn std::error::Error + Send + Sync>;
    let mut team = ready(2);
    let outcomes = team.each(|rank, executor| {
        let outcome = executor.work(Transition::backward(ACTOR), |pass| match rank {
            0 => Ok(gather::<u16>(pass, 0).map(drop)?),
            _ => Err(Own::from("bad batch")),
        });
        outcome.unwrap_err().to_string()
    });
    assert_eq!(outcomes, ["rank 1 failed: the trainer gave the pass up", "bad batch"]);
    team.run(TRAIN);
}

#[test]
fn a_trainer_that_panics_spoils_only_its_gradients() {
    let mut team = ready(1);
    team.run("backward actor");
    let executor = &mut team.executors[0];
    let backward =
        || executor.work(Transition::backward(ACTOR), |_| -> Result<(), Error> { panic!() });
    assert!(catch_unwind(AssertUnwindSafe(backward)).is_err());
    assert!(team.errors("clip actor")[0].starts_with("undefined-weights"));
    team.run("discard actor.grads");
    assert_eq!(team.run(TRAIN), ready(1).run(TRAIN));
}

#[test]
fn different_learning_rates_diverge_before_any_weight_changes() {
    let mut team = ready(2);
    team.run("backward actor; clip actor");
    let values = team.values();
    team.executors[1].training(ACTOR).unwrap().progress().hyperparameters.lr = 0.25;
    for message in team.errors("step actor") {
        assert!(message.starts_with("ranks-diverge") && message.contains("lr: 0.25"), "{message}");
    }
    assert!(team.values() == values);
}

#[test]
fn ranks_that_were_given_different_jobs_do_not_start() {
    let outcomes = on_threads(open(Choice::Host, &job(2)), |rank, Rank { card, group }| {
        Executor::new(&setup(2, &llama(1 + rank as u32, true), &sharded(2)), card, group)
    });
    assert!(messages(outcomes).iter().all(|message| message.starts_with("ranks-diverge")));
}

#[test]
fn a_silent_peer_is_a_timeout_and_the_survivor_can_rejoin_with_its_state() {
    let mut team = ready(2);
    let rejoin = |team: &mut Team, timeout| {
        let seats = team.executors.iter_mut().zip(InProcess::group(2, timeout));
        on_threads(seats, |_, (executor, group)| executor.rejoin(Box::new(group)).unwrap());
    };
    rejoin(&mut team, Duration::from_secs(2));
    let outcome = perform(&mut team.executors[0], "forward actor");
    assert!(matches!(outcome, Err(Error::Device(DeviceError::Timeout { .. }))), "{outcome:?}");
    rejoin(&mut team, TIMEOUT);
    assert_eq!(team.run(TRAIN), ready(2).run(TRAIN));
}

#[test]
fn a_peer_that_is_gone_is_an_error_at_once() {
    let mut team = ready(3);
    team.executors.pop();
    assert!(team.errors("forward actor").iter().all(|message| message.contains("has left")));
}

#[test]
fn ranks_with_different_arithmetic_do_not_start() {
    const HALVES: [Dtype; 2] = [Dtype::Bf16, Dtype::F16];
    let jobs: [fn(usize) -> Setup; 3] = [
        |rank| {
            let mut setup = job(2);
            setup.models[0].clip = Some([1.0, 2.0][rank]);
            setup
        },
        |rank| with_engine(2, &sharded(2).with(|it| it.compute = HALVES[rank]), 1),
        |rank| with_engine(2, &sharded(2).with(|it| it.storage = HALVES[rank]), 1),
    ];
    for job in jobs {
        let outcomes = on_threads(open(Choice::Host, &job(0)), |rank, Rank { card, group }| {
            Executor::new(&job(rank), card, group)
        });
        assert!(messages(outcomes).iter().all(|message| message.starts_with("ranks-diverge")));
    }
}

#[test]
fn a_clip_that_was_set_later_cannot_be_skipped_either() {
    let mut setup = job(2);
    setup.models[0].clip = None;
    let mut team = Team::new(setup);
    team.each(|_, executor| executor.training(ACTOR).unwrap().set_clip(MaxNorm(0.5)));
    team.run(&format!("{INIT}; {TRAIN}; backward actor"));
    assert!(team.errors("step actor").iter().all(|message| message.starts_with("step-order")));
    team.run("clip actor; step actor");
}

#[test]
fn an_engine_whose_ranks_would_cut_through_heads_is_refused() {
    for (ranks, is_whole) in [(2, true), (3, false), (4, true), (8, false)] {
        let mut setup = setup(ranks, &llama(1, true), &sharded(1));
        let added = setup.add_engine("rollout", ACTOR, &engine(ranks));
        assert_eq!(added.is_ok(), is_whole, "{ranks} ranks: {added:?}");
    }
}

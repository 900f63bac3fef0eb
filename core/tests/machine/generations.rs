//! An engine that generates while the trainer steps, and one that forgives no redundant move.

use shardlock_core::*;

use crate::support::{INIT, Job, POOL, TRAIN};

const ENGINE: ModelId = ModelId(1);

fn started(max_lag: u8) -> Job {
    let mut job = Job::with(|spec| {
        spec.supplied_batches = false;
        let engine = &mut spec.models[ENGINE.index()];
        engine.max_lag = max_lag;
        engine.strict_moves = true;
        engine.costs.generate.working = Bytes(5);
    });
    job.run(INIT).run("start rollout");
    job
}

fn verdict(max_lag: u8, script: &str) -> Option<Rule> {
    started(max_lag).check(script).err().map(|violation| violation.rule)
}

#[test]
fn a_batch_is_as_old_as_it_is_when_it_arrives() {
    let step = format!("generate rollout async; {TRAIN}; {TRAIN}; wait rollout");
    for (max_lag, steps_between_syncs, rule) in [
        (0, 1, Some(Rule::StaleRollout)),
        (1, 1, None),
        (1, 2, Some(Rule::StaleRollout)),
        (2, 2, None),
    ] {
        let steps = vec![step.as_str(); steps_between_syncs].join(";");
        let script = format!("generate rollout; {steps}");
        assert_eq!(verdict(max_lag, &script), rule, "{max_lag}: {script}");
    }
    let mut job = started(1);
    job.run("generate rollout");
    for round in 0..3 {
        job.run(&step).run("sync actor rollout");
        assert_eq!(job.machine.batch_version(), Some(Version(2 * round)));
    }
}

#[test]
fn only_a_wait_makes_the_batch() {
    for (end, rule) in [
        ("trim", Some(Rule::PhaseOrder)),
        ("abort rollout", Some(Rule::PhaseOrder)),
        ("wait actor", Some(Rule::PhaseOrder)),
        ("wait rollout.kv", None),
        ("wait", None),
    ] {
        assert_eq!(verdict(0, &format!("generate rollout async; {end}; forward actor")), rule);
    }
}

#[test]
fn a_generation_holds_its_engine_and_its_memory_until_it_ends() {
    for text in ["sync actor rollout", "sleep rollout.kv", "reload rollout", "validate rollout"] {
        let refusal = verdict(0, &format!("generate rollout async; {text}"));
        assert_eq!(refusal, Some(Rule::GenerationInFlight), "{text}");
        assert_eq!(verdict(0, &format!("generate rollout async; abort rollout; {text}")), None);
    }
    let mut job = started(0);
    assert_eq!(job.run("generate rollout async").machine.gpu_bytes(POOL), Bytes(10 + 10 + 50 + 5));
    assert!(job.machine.gpu_holdings(POOL).any(|it| it.holder == Holder::Generation(ENGINE)));
    let ticket = job.begin("wait rollout");
    job.machine.fail(ticket).unwrap();
    assert_eq!(job.machine.gpu_bytes(POOL), Bytes(10 + 10 + 50));
    assert_eq!(job.machine.batch_version(), None);
}

#[test]
fn a_strict_engine_must_be_told_exactly_what_is_to_move() {
    for (script, rule) in [
        ("sleep rollout.kv; sleep rollout", Some(Rule::RedundantMove)),
        ("sleep rollout.kv; wake rollout", Some(Rule::RedundantMove)),
        ("sleep rollout; sleep rollout.kv", Some(Rule::RedundantMove)),
        ("sleep rollout.kv; sync actor rollout; wake rollout.kv; generate rollout", None),
        ("sleep rollout.kv; sleep rollout.weights; wake rollout; generate rollout", None),
        (
            "sleep rollout.weights level=2; wake rollout.weights; generate rollout",
            Some(Rule::UndefinedWeights),
        ),
    ] {
        assert_eq!(verdict(0, script), rule, "{script}");
    }
}

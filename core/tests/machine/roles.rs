//! Servers, the adapter that has a role, and work that stands for several micro-batches.

use shardlock_core::*;

use crate::support::{ACTOR, INIT, Job, TRAIN};

fn rule(job: &Job, script: &str) -> Option<Rule> {
    job.clone().check(script).err().map(|violation| violation.rule)
}

#[test]
fn a_server_scores_while_it_is_awake_and_makes_no_batch() {
    let job = Job::with(|spec| {
        let sizes = Sizes::engine(Size::split(Bytes(20), 1), Bytes(30));
        spec.models[6] = ModelSpec::server(Role::Reward, 1, sizes);
    });
    for (script, expected) in [
        ("forward solo", None),
        ("sleep solo; wake solo.weights; forward solo", Some(Rule::NotResident)),
        ("sleep solo level=2; wake solo; forward solo", Some(Rule::UndefinedWeights)),
        ("sleep solo level=2; wake solo; reload solo; forward solo", None),
        ("generate solo", Some(Rule::WrongRole)),
        ("sync actor solo", Some(Rule::WrongRole)),
        ("offload solo", Some(Rule::IllegalTransition)),
    ] {
        // Training the actor does not make it stale.
        let found = rule(&job, &format!("{INIT}; start solo; {TRAIN}; {script}"));
        assert_eq!(found, expected, "{script}");
    }
}

#[test]
fn the_bare_weights_are_no_reference_beside_an_adapter_that_is() {
    let with_reference = Job::with(|spec| spec.models[4].adapters[1].role = Role::Reference);
    for pass in ["forward peft adapter=off", "forward peft adapter=off as=ref"] {
        let script = format!("load peft; shard peft; {pass}");
        assert_eq!(rule(&Job::new(), &script), None);
        assert_eq!(rule(&with_reference, &script), Some(Rule::WrongAdapter));
    }
    let by_name = "load peft; shard peft; forward peft adapter=judge as=ref";
    assert_eq!(rule(&with_reference, by_name), None);
}

#[test]
fn values_come_before_the_critics_step() {
    let job = Job::with(|spec| spec.supplied_batches = false);
    let stepped = format!(
        "{INIT}; load critic; shard critic; build-optimizer critic; generate actor; \
         forward critic; backward critic; step critic"
    );
    assert_eq!(rule(&job, &format!("{stepped}; forward critic")), Some(Rule::PhaseOrder));
    assert_eq!(rule(&job, &format!("{stepped}; validate critic")), None);
    assert_eq!(rule(&job, &format!("{stepped}; generate actor; forward critic")), None);
}

#[test]
fn a_pass_of_several_micro_batches_streams_what_as_many_passes_do() {
    let traffic = |micro_batches, passes, pass: &str| {
        let mut job = Job::with(|spec| {
            spec.models[5].micro_batches = micro_batches;
            spec.models[5].forward_micro_batches = micro_batches;
        });
        job.run("load streamed; shard streamed");
        let mut sum = Traffic::default();
        for _ in 0..passes {
            sum += job.machine.apply(job.parse(pass)).unwrap().traffic();
        }
        sum
    };
    assert_eq!(traffic(3, 1, "forward streamed"), Traffic { up: Bytes(30), down: Bytes(0) });
    for pass in ["forward streamed", "backward streamed"] {
        assert_eq!(traffic(3, 2, pass), traffic(1, 6, pass), "{pass}");
    }
}

#[test]
fn a_phase_that_reads_the_host_copy_waits_for_it() {
    let job = Job::with(|spec| {
        let mut export = CustomPhase::default();
        export.host_reads.insert(ACTOR.part(Part::Weights));
        spec.phases.extend([export]);
    });
    let export = |script: &str| {
        let mut job = job.clone();
        let checked = job.run(INIT).run(script).machine.check(Transition::Run(PhaseId(0)));
        checked.map(|effects| effects.traffic()).map_err(|violation| violation.rule)
    };
    assert_eq!(export(""), Err(Rule::NotResident));
    assert_eq!(export("offload actor async"), Err(Rule::CopyInFlight));
    assert_eq!(export("offload actor async; wait"), Ok(Traffic::default()));
    assert_eq!(export("offload actor; onload actor host=keep"), Ok(Traffic::default()));
}

#[test]
fn a_reward_server_scores_the_samples_of_a_validation_but_a_critic_makes_none() {
    let mut job = Job::with(|spec| {
        spec.supplied_batches = false;
        let sizes = Sizes::engine(Size::split(Bytes(20), 2), Bytes(50));
        spec.models[6] = ModelSpec::server(Role::Reward, 2, sizes);
    });
    job.run("start solo; load actor; shard actor; load critic; shard critic");
    assert_eq!(job.check("validate critic; forward solo").unwrap_err().rule, Rule::PhaseOrder);
    assert!(job.check("validate actor; forward solo").is_ok());
    let refusal = job.check("offload solo").unwrap_err();
    assert!(refusal.to_string().contains("is a server"), "{refusal}");
}

//! A trainer that preallocates as Megatron does, and pauses as slime does.

use shardlock_core::*;

use crate::support::{ACTOR, INIT, Job, POOL, TRAIN};

/// Of its 13 bytes of optimizer state, 4 are master weights. The CPU has 3 more, and 1 at first.
fn slime() -> Job {
    Job::with(|spec| {
        spec.pools[0].allocator = Allocator::Caching;
        let actor = &mut spec.models[0];
        actor.preallocates = true;
        actor.backups = 1;
        actor.sizes.built_optimizer = Bytes(4);
        actor.sizes.host_optimizer = Bytes(3);
        actor.sizes.built_host_optimizer = Bytes(1);
        actor.costs.backward.working = Bytes(100);
        spec.models[2].swaps_into = Some(ACTOR);
        spec.models[2].backups = 1;
    })
}

fn verdict(script: &str) -> Option<Rule> {
    slime().run(INIT).check(script).err().map(|violation| violation.rule)
}

#[test]
fn a_step_of_slime_holds_what_its_buffers_hold() {
    let mut job = slime();
    for (script, gpu, host) in [
        // The pinned buffer is there before anything is in it.
        (INIT, 10 + 7 + 4, 2 * (10 + 1)),
        ("backup actor; load ref by=shard; pause actor", 0, 2 * (10 + 10 + 4 + 1)),
        ("unpause actor", 10 + 7 + 4, 2 * (10 + 10 + 1)),
        ("offload actor; onload ref; forward ref", 10 + 7 + 4, 2 * (10 + 10 + 1)),
        ("offload ref; onload actor", 10 + 7 + 4, 2 * (10 + 10 + 1)),
        // The activations stay cached, and the moments are cut from them.
        (TRAIN, 10 + 7 + 4 + 100, 2 * (10 + 10 + 3)),
        ("backup actor; pause actor", 0, 2 * (10 + 10 + 13 + 3)),
    ] {
        let machine = &job.run(script).machine;
        let held = (machine.gpu_bytes(POOL), machine.host_bytes(POOL));
        assert_eq!(held, (Bytes(gpu), Bytes(host)), "{script}");
    }
}

#[test]
fn a_pause_copies_the_optimizer_alone() {
    let mut job = slime();
    let pause = job.run(INIT).run(TRAIN).check("backup actor; pause actor").unwrap();
    assert_eq!(pause.traffic(), Traffic { up: Bytes(0), down: Bytes(13) });
    let unpause = job.check("pause actor; unpause actor").unwrap();
    assert_eq!(unpause.traffic(), Traffic { up: Bytes(10 + 13), down: Bytes(0) });
}

#[test]
fn a_paused_process_only_syncs_from_the_host() {
    let paused = "start rollout; load ref by=shard; backup actor; pause actor";
    for text in ["forward actor", "save actor", "onload actor", "onload ref", "sync actor rollout"]
    {
        assert_eq!(verdict(&format!("{paused}; {text}")), Some(Rule::PausedTrainer), "{text}");
    }
    assert_eq!(verdict(&format!("{paused}; sync actor rollout via=host")), None);
    assert_eq!(verdict(&format!("{paused}; load critic")), None);
    assert_eq!(verdict(&format!("{paused}; pause actor")), Some(Rule::RedundantMove));
    assert_eq!(verdict("unpause actor"), Some(Rule::RedundantMove));
    assert_eq!(verdict("pause ref"), Some(Rule::IllegalTransition));
}

#[test]
fn a_backup_from_before_the_step_is_neither_sent_nor_relied_on() {
    let stepped = format!("start rollout; backup actor; {TRAIN}");
    for text in ["pause actor", "sync actor rollout via=host"] {
        assert_eq!(verdict(&format!("{stepped}; {text}")), Some(Rule::StaleBackup), "{text}");
        assert_eq!(verdict(&format!("{stepped}; backup actor; {text}")), None, "{text}");
    }
    assert_eq!(verdict("backup actor; backward actor; pause actor"), Some(Rule::StaleBackup));
}

#[test]
fn two_tickets_cannot_both_find_the_shared_buffer_free() {
    assert_eq!(verdict("load ref by=shard; onload ref"), Some(Rule::ModeConflict));
    let mut job = slime();
    let ticket = job.run(INIT).run("offload actor; load ref by=shard").begin("onload ref");
    assert_eq!(job.check("onload actor").unwrap_err().rule, Rule::CopyInFlight);
    job.machine.cancel(ticket).unwrap();
    assert!(job.check("onload actor").is_ok());
}

#[test]
fn an_optimizer_that_is_built_again_has_lost_its_saved_state() {
    let rebuilt = format!("{TRAIN}; save actor; build-optimizer actor");
    assert_eq!(verdict(&format!("{rebuilt}; {TRAIN}")), Some(Rule::LostUpdate));
    assert_eq!(verdict(&format!("{rebuilt}; resume actor; {TRAIN}")), None);
}

//! What a checkpoint holds, and what a `resume` leaves behind.

use shardlock_core::Rule;

use crate::support::{INIT, Job, TRAIN};

/// The rule that the last transition of `script` breaks. The verdict must outlast a snapshot.
fn verdict(script: &str) -> Option<Rule> {
    let mut job = Job::new();
    let rule = job.check(script).err().map(|violation| violation.rule);
    assert_eq!(shardlock_core::Machine::restore(&job.snapshot()).unwrap().0, job.machine);
    rule
}

#[test]
fn gradients_from_before_a_resume_must_be_discarded() {
    let resumed = format!("{INIT}; save actor; backward actor; resume actor");
    for work in ["backward actor", "clip actor", "step actor"] {
        assert_eq!(verdict(&format!("{resumed}; {work}")), Some(Rule::StepOrder), "{work}");
    }
    assert_eq!(verdict(&format!("{resumed}; discard actor.grads; {TRAIN}")), None);
}

#[test]
fn a_resume_before_the_optimizer_is_built_reads_none_of_its_state() {
    let early = "load actor; shard actor; resume actor; build-optimizer actor";
    for work in [TRAIN, "save actor"] {
        assert_eq!(verdict(&format!("{early}; {work}")), Some(Rule::LostUpdate), "{work}");
        for cure in ["resume actor", "reset-optimizer actor"] {
            assert_eq!(verdict(&format!("{early}; {cure}; {work}")), None, "{cure}");
        }
    }
}

#[test]
fn a_checkpoint_that_never_had_optimizer_state_may_be_resumed_early() {
    let saved = "load actor; shard actor; save actor; resume actor; build-optimizer actor";
    assert_eq!(verdict(&format!("{saved}; {TRAIN}")), None);
    assert_eq!(verdict("load ref; shard ref; resume ref; save ref"), None);
}

#[test]
fn a_save_without_the_optimizers_state_does_not_bring_it_back() {
    let dropped = format!("{INIT}; {TRAIN}; save actor; discard actor.optimizer");
    assert_eq!(verdict(&format!("{dropped}; resume actor; {TRAIN}")), None);
    let overwritten = format!("{dropped}; save actor; resume actor");
    assert_eq!(verdict(&format!("{overwritten}; {TRAIN}")), Some(Rule::LostUpdate));
    assert_eq!(verdict(&format!("{overwritten}; reset-optimizer actor; {TRAIN}")), None);
}

#[test]
fn what_a_staged_save_holds_is_not_discarded_until_it_has_ended() {
    let saving = format!("{INIT}; {TRAIN}; save actor staged");
    for loss in ["discard actor", "discard actor.optimizer", "fill actor", "build-optimizer actor"]
    {
        assert_eq!(verdict(&format!("{saving}; {loss}")), Some(Rule::SaveInFlight), "{loss}");
        assert_eq!(verdict(&format!("{saving}; wait; {loss}")), None, "{loss}");
    }
    assert_eq!(verdict(&format!("{saving}; offload actor; onload actor; {TRAIN}")), None);
}

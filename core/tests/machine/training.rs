//! Checkpoints, deferred gradients and buffers, where no schedule can show them.

use shardlock_core::*;

use crate::support::{ACTOR, INIT, Job, POOL, TRAIN};

const ROLLOUT: ModelId = ModelId(1);
const RELOAD: &str = "reload rollout from=checkpoint";

fn started() -> Job {
    let mut job = Job::new();
    job.run(INIT).run("start rollout");
    job
}

#[test]
fn a_reloaded_engine_has_the_version_that_was_saved() {
    let mut job = started();
    job.run(TRAIN).run("save actor").run(TRAIN).run(RELOAD);
    let weights = ROLLOUT.part(Part::Weights);
    assert_eq!(job.machine.version(weights), Some(Version(1)));
    assert_eq!(job.run("reload rollout").machine.version(weights), Some(Version(0)));
}

#[test]
fn a_save_that_failed_leaves_no_checkpoint_to_reload() {
    for save in ["save actor async", "save actor staged"] {
        let mut job = started();
        let wait = job.run(TRAIN).run(save).begin("wait");
        job.machine.fail(wait).unwrap();
        assert_eq!(job.check(RELOAD).unwrap_err().rule, Rule::IllegalTransition, "{save}");
    }
}

#[test]
fn no_save_begins_while_an_engine_reads_the_checkpoint() {
    let mut job = started();
    let _reload = job.run("save actor").begin(RELOAD);
    assert_eq!(job.check("save actor").unwrap_err().rule, Rule::CopyInFlight);
}

#[test]
fn a_wait_does_not_end_a_save_that_began_after_it() {
    let mut job = started();
    let wait = job.run("backward actor; offload actor.grads async").begin("wait");
    job.run("save actor staged").machine.commit(wait, Observed::Nothing).unwrap();
    assert!(job.machine.host_holdings(POOL).any(|it| it.holder == Holder::StagedSave(ACTOR)));
}

#[test]
fn unreduced_gradients_are_charged_once_until_they_are_reduced() {
    let mut job = Job::with(|spec| spec.models[0].unreduced_grads = Bytes(100));
    job.run(INIT);
    for (backward, peak, after) in [("defer", 117, 117), ("defer", 117, 117), ("", 117, 17)] {
        let effects = job.machine.apply(job.parse(&format!("backward actor {backward}"))).unwrap();
        assert_eq!(effects.gpu_peak(POOL), Bytes(peak));
        assert_eq!(job.machine.gpu_bytes(POOL), Bytes(after));
        assert_eq!(job.machine.gpu_holdings(POOL).map(|it| it.bytes).sum::<Bytes>(), Bytes(after));
        assert_eq!(Machine::restore(&job.snapshot()).unwrap().0, job.machine);
    }
}

#[test]
fn the_scheduler_rebuilds_the_buffers_that_its_deep_sleeps_lose() {
    let Job { mut machine, names } = Job::with(|spec| {
        spec.models.truncate(2);
        spec.models[1].derived_buffers = true;
        spec.pools[0].capacity = Some(Bytes(60));
    });
    let cycle = ["sync actor rollout", "generate rollout", "backward actor", "step actor"];
    let cycle = cycle.map(|text| names.parse(text).unwrap());
    let scheduler = Scheduler::plan(&machine, &cycle, &PlanOptions::default()).unwrap();
    let mut rebuilt = 0;
    for (slot, &work) in cycle.iter().enumerate().cycle().take(3 * cycle.len()) {
        while let Some(next) = scheduler.next_move_to(&machine, Point::Before(slot)) {
            rebuilt += usize::from(next == Transition::RebuildBuffers(ROLLOUT));
            machine.apply(next).unwrap();
        }
        machine.apply(work).unwrap();
    }
    assert!(rebuilt >= 2, "{rebuilt}");
}

//! The keys that say which process a model runs in, and what it pins on the host.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Cursor, ModelId, Next, PoolId};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError, Section, Term};

const PAUSES: &str = include_str!("format-1/pauses.toml");

fn read(overrides: &[&str]) -> Result<Job, JobError> {
    let mut document = Document::new(Path::new("job.toml"), PAUSES);
    for &text in overrides {
        document.set(text);
    }
    Job::read(&document)
}

#[test]
fn the_pinned_job_keeps_its_meaning_and_its_schedule_runs() {
    let job = read(&[]).unwrap();
    let spec = job.spec(End::Low);
    let keys: Vec<_> = spec.models.iter().map(|it| (it.backups, it.swaps_into)).collect();
    assert_eq!(keys, [(2, None), (1, Some(ModelId(0))), (0, None), (0, None)]);
    assert!(!spec.supplied_batches);

    let mut machine = job.machine(End::Low).clone();
    for step in 0..3 {
        let ops = job.schedule.as_ref().unwrap().ops(Section::of_step(step));
        let mut cursor = Cursor::default();
        while let Next::Do { transition, .. } = cursor.next(ops, step, &machine).unwrap() {
            machine.apply(transition).unwrap();
        }
        assert!(machine.is_paused(ModelId(1)) && !machine.is_paused(ModelId(2)));
    }
}

#[test]
fn a_second_process_has_a_floor_of_its_own() {
    let [one, two] = [read(&["models.critic.own_process=false"]), read(&[])].map(Result::unwrap);
    for end in [End::Low, End::High] {
        let floor = one.spec(end).pools[0].floor;
        assert_eq!(two.spec(end).pools[0].floor, floor * 2);
        assert_eq!(two.lasting_terms(end, PoolId(0)), [(Term::OtherProcesses, floor)]);
    }
}

#[test]
fn a_swap_that_cannot_be_is_an_error_that_names_the_model() {
    for (text, message) in [
        ("models.ref.swaps_into=acter", "no model is called `acter`"),
        ("models.ref.swaps_into=ref", "`models.ref`: it must swap into a trained model"),
        ("models.ref.swaps_into=rollout", "`models.ref`: it must swap into a trained model"),
        ("models.ref.own_process=true", "`ref` runs in the process of `actor`"),
        ("models.actor.swaps_into=critic", "`models.actor`: only a frozen model swaps"),
        ("models.actor.streamed=true", "`models.actor`: an engine or a streamed model is neither"),
        ("models.rollout.backups=1", "`rollout` is an engine, so it takes no `backups`"),
    ] {
        let error = read(&[text]).unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}

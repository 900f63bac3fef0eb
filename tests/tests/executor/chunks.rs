//! Parts that leave the GPU in part. Every transition must take and move exactly what was predicted.

use shardlock_core::{Bytes, Part};
use shardlock_gpu::ranks::Choice;
use shardlock_tests::double::Double;

use crate::support::*;

/// From whole and from split, with no host copy, a partial one and a whole one.
const TRIPS: &str = "offload actor chunks=2; onload actor; offload actor chunks=1; onload actor;
    offload actor chunks=3 async; wait; offload actor chunks=4; onload actor async; wait;
    offload actor chunks=1; offload actor; onload actor; offload actor chunks=2;
    onload actor host=drop; offload actor chunks=900; onload actor;
    offload actor.optimizer chunks=7; onload actor.optimizer; offload actor.grads chunks=1";

fn trains_alike_with_trips(job: impl Fn() -> Job) {
    let trained = |between: &str| {
        let mut job = job();
        job.run(INIT).run(TRAIN);
        let weights = ACTOR.part(Part::Weights);
        let address = |job: &mut Job| job.rehearsal.executors().next().unwrap().address(weights);
        let before = address(&mut job);
        job.run(between).run(TRAIN).run(between).run(TRAIN);
        assert_eq!(address(&mut job), before);
        job.digest()
    };
    assert_eq!(trained(TRIPS), trained(""));
}

#[test]
fn trips_in_chunks_change_no_value_and_no_address() {
    for ranks in [1, 3] {
        trains_alike_with_trips(|| Job::new(in_chunks(ranks, Bytes(4096))));
    }
}

#[test]
fn the_driver_gets_back_exactly_the_chunks_that_leave() {
    Double::cards(1).run(|driver| {
        let setup = in_chunks(1, Bytes::mib(2));
        let job = || Job::on(open(Choice::Cuda, &setup), setup.clone());
        trains_alike_with_trips(job);

        let mut job = job();
        job.run(INIT);
        let whole = driver.used(0);
        job.run("offload actor chunks=2");
        assert_eq!(whole - driver.used(0), Bytes::mib(4));
    });
}

#[test]
fn a_split_part_can_be_read_and_cannot_be_used() {
    let mut job = Job::new(in_chunks(2, Bytes(4096)));
    let whole = job.run(INIT).digest();
    assert_eq!(job.run("offload actor chunks=2").digest(), whole);
    for work in ["forward actor", "save actor", "fill actor", "gather actor"] {
        let refusal = job.attempt(work).unwrap_err().to_string();
        assert!(
            refusal.starts_with("not-resident") && refusal.contains("last chunks"),
            "{refusal}"
        );
    }
}

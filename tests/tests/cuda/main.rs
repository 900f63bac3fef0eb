//! The CUDA backend and NCCL: over the driver double, and on real GPUs where there are some.
#![cfg(test)]

mod device;
mod doctor;
mod nccl;
mod selection;

use std::thread;

use shardlock_core::Bytes;
use shardlock_gpu::conformance::{CAPACITY_MIN, Outcome, check_card, check_group};
use shardlock_gpu::device::{Card, CudaDevice};
use shardlock_gpu::ranks::{Choice, Rank, Selection, TIMEOUT};

fn open_card() -> Card {
    Card::new(CudaDevice::open(0).unwrap(), CAPACITY_MIN)
}

fn failures(outcomes: Vec<Outcome>) -> Vec<Outcome> {
    assert!(!outcomes.is_empty());
    outcomes.into_iter().filter(|outcome| outcome.failure.is_some()).collect()
}

fn on_ranks<T: Send>(ranks: Vec<Rank>, body: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn assert_group_conforms(selection: &Selection) {
    let ranks = selection.open(CAPACITY_MIN, TIMEOUT).unwrap();
    let outcomes = on_ranks(ranks, |mut rank| check_group(&rank.card, &mut *rank.group));
    assert_eq!(failures(outcomes.concat()), [], "{selection}");
}

#[test]
fn this_machines_gpus_conform_or_their_absence_is_a_clear_error() {
    match Selection::new(Choice::Cuda, 2, Bytes::ZERO) {
        Ok(selection) => {
            assert_eq!(selection.double, None, "the double must never shadow a driver");
            assert_eq!(failures(check_card(&open_card())), []);
            assert_group_conforms(&selection);
        }
        Err(error) => {
            assert!(error.to_string().starts_with("CUDA is not usable: "), "{error}");
            let fallback = Selection::new(Choice::Auto, 2, Bytes::ZERO).unwrap();
            assert_eq!(fallback.to_string(), format!("host: {error}"));
        }
    }
}

use std::thread;
use std::time::Duration;

use shardlock_gpu::collectives::{Collectives, InProcess};
use shardlock_gpu::conformance::{CAPACITY_MIN, check_group};
use shardlock_gpu::device::{Card, DeviceError, Faults, HostDevice, Stream};

use crate::{download, failures, upload};

const PATIENT: Duration = Duration::from_secs(600);

fn on_ranks<T: Send>(size: usize, body: impl Fn(Card, InProcess) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let start = |group| scope.spawn(|| body(Card::host(CAPACITY_MIN), group));
        let threads: Vec<_> = InProcess::group(size, PATIENT).into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn conforms_at_every_size() {
    for size in 1..=5 {
        let outcomes = on_ranks(size, |card, mut group| check_group(&card, &mut group));
        assert_eq!(failures(outcomes.concat()), [], "{size} ranks");
    }
}

#[test]
fn sums_are_taken_in_rank_order() {
    let terms = [1e8_f32, 1.0, -1e8, 0.5];
    on_ranks(4, |card, mut group| {
        let [all, scattered] = [(); 2].map(|()| upload(&card, &[terms[group.rank()]; 4]));
        group.all_reduce(Stream::Compute, all.all()).unwrap();
        group.reduce_scatter(Stream::Compute, scattered.all()).unwrap();
        assert_eq!(download::<f32>(&card, &all), [0.5; 4]);
        assert_eq!(download::<f32>(&card, &scattered)[group.rank()], 0.5);
    });
}

#[test]
fn a_rank_that_never_comes_is_a_timeout_and_breaks_the_group() {
    let mut ranks = InProcess::group(2, Duration::from_millis(20));
    assert!(matches!(ranks[0].exchange(b""), Err(DeviceError::Timeout { .. })));
    let late = ranks[1].exchange(b"").unwrap_err().to_string();
    assert!(late.contains("rank 1 did not come"), "{late}");
}

#[test]
fn a_rank_that_leaves_ends_the_wait_at_once() {
    let results = on_ranks(2, |_, mut group| (group.rank() == 0).then(|| group.exchange(b"")));
    assert!(matches!(results[0], Some(Err(DeviceError::GroupBroken { .. }))), "{results:?}");
}

#[test]
fn ranks_that_diverge_all_hear_of_it_and_can_go_on() {
    on_ranks(3, |card, mut group| {
        let buffer = upload(&card, &[0f32; 6]);
        let odd = group.rank() == 1;
        let other_call = if odd {
            group.exchange(b"").map(drop)
        } else {
            group.all_gather(Stream::Compute, buffer.all())
        };
        let span = buffer.span(0..if odd { 12 } else { 24 }).unwrap();
        for result in [other_call, group.all_reduce(Stream::Compute, span)] {
            assert!(matches!(result, Err(DeviceError::Diverged { .. })), "{result:?}");
        }
        assert_eq!(group.all_reduce(Stream::Compute, buffer.all()), Ok(()));
    });
}

#[test]
fn a_device_failure_on_one_rank_reaches_all() {
    on_ranks(2, |_, mut group| {
        let faults = Faults::default();
        let card = Card::new(faults.wrap(HostDevice::new()), CAPACITY_MIN);
        let buffer = upload(&card, &[0f32; 4]);
        let before = faults.calls();
        group.all_reduce(Stream::Compute, buffer.all()).unwrap();
        for skip in 0..faults.calls() - before {
            if group.rank() == 1 {
                faults.fail_from(skip);
            }
            match (group.rank(), group.all_reduce(Stream::Compute, buffer.all())) {
                (0, Err(DeviceError::PeerFailed { rank: 1, .. }))
                | (1, Err(DeviceError::Injected { .. })) => faults.heal(),
                other => panic!("call {skip}: {other:?}"),
            }
        }
    });
}

#[test]
fn an_injected_failure_follows_a_split_and_spares_the_other_ranks() {
    let results = on_ranks(2, |_, group| {
        let faults = Faults::default();
        let mut world = faults.wrap(Box::new(group) as Box<dyn Collectives>);
        let mut part = world.split(Some(0)).unwrap().unwrap();
        if part.rank() == 1 {
            faults.fail_once(0);
        }
        [(); 2].map(|()| part.exchange(b"").is_ok())
    });
    assert_eq!(results, [[true, true], [false, true]]);
}

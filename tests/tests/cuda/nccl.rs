use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use shardlock_core::Bytes;
use shardlock_gpu::collectives::{Nccl, NcclId};
use shardlock_gpu::conformance::{CAPACITY_MIN, check_group};
use shardlock_gpu::device::{Card, CudaDevice, DeviceError, Span, Stream};
use shardlock_gpu::ranks::{Choice, Place, Rank, Selection, TIMEOUT, Transport};
use shardlock_tests::double::Double;

use crate::{assert_group_conforms, failures, on_ranks};

/// Long enough for ranks to meet on a busy machine, and short enough to wait out.
const BRIEF: Duration = Duration::from_secs(5);

fn select(ranks: usize) -> Selection {
    let selection = Selection::new(Choice::Cuda, ranks, Bytes::ZERO).unwrap();
    assert_eq!(selection.transport, Transport::Nccl);
    selection
}

#[test]
fn threads_conform_and_leave_nothing_behind() {
    Double::cards(4).run(|driver| {
        (2..=4).for_each(|ranks| assert_group_conforms(&select(ranks)));
        assert_eq!((driver.handles(), driver.calls("ncclCommAbort")), (0, 0));
    });
}

#[test]
fn processes_conform_even_when_a_stranger_calls_first() {
    Double::cards(3).run_ranks(3, |_| {
        let place = Place::from_env().unwrap().unwrap();
        if place.rank == 1 {
            let connect = |_| {
                std::thread::sleep(Duration::from_millis(10));
                TcpStream::connect(("127.0.0.1", place.port)).ok()
            };
            let mut stranger = (0..6000).find_map(connect).unwrap();
            stranger.write_all(b"shardlock \"another launch\" of 3 rank 1\n").unwrap();
        }
        let mut rank = Rank::launched(&place, CAPACITY_MIN, TIMEOUT).unwrap();
        assert_eq!(rank.card.description().ordinal, place.rank);
        assert_eq!(failures(check_group(&rank.card, &mut *rank.group)), []);
    });
}

#[test]
fn buffers_of_many_rounds_are_reduced_and_gathered() {
    const COUNT: usize = 3 * 500_001;
    Double::cards(3).run(|_| {
        on_ranks(select(3).open(CAPACITY_MIN, TIMEOUT).unwrap(), |Rank { card, mut group }| {
            let mut values: Vec<_> =
                (0..COUNT).map(|index| (index + group.rank()) as f32).collect();
            let buffer = card.alloc(Bytes(4 * COUNT as u64)).unwrap();
            card.copy(Stream::Compute, Span::of(&values), buffer.all()).unwrap();
            group.reduce_scatter(Stream::Compute, buffer.all()).unwrap();
            group.all_gather(Stream::Compute, buffer.all()).unwrap();
            card.copy(Stream::Compute, buffer.all(), Span::of_mut(&mut values)).unwrap();
            assert!(values.into_iter().eq((0..COUNT).map(|index| (3 * index + 3) as f32)));
        });
    });
}

#[test]
fn a_dead_process_is_a_timeout_after_which_the_card_still_works() {
    Double::cards(2).run_ranks(2, |driver| {
        let place = Place::from_env().unwrap().unwrap();
        let Rank { card, mut group } = Rank::launched(&place, CAPACITY_MIN, BRIEF).unwrap();
        if place.rank == 1 {
            return std::mem::forget(group);
        }
        let buffer = card.alloc(Bytes(8)).unwrap();
        let lost = group.all_reduce(Stream::Compute, buffer.all());
        assert_eq!(lost, Err(DeviceError::Timeout { operation: "all-reduce", waited: BRIEF }));
        assert!(matches!(group.exchange(b""), Err(DeviceError::GroupBroken { .. })));
        card.copy(Stream::Compute, Span::of(&[0u64]), buffer.all()).unwrap();
        assert_eq!(driver.calls("ncclCommAbort"), 1);
    });
}

#[test]
fn a_rank_that_never_starts_is_an_error() {
    Double::cards(2).run(|driver| {
        let soon = Duration::from_millis(50);
        let alone = Nccl::join(NcclId::generate().unwrap(), 0, 2, 0, soon).map(drop);
        assert!(matches!(alone, Err(DeviceError::Timeout { .. })), "{alone:?}");
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port();
        let launch = |rank: usize| {
            let number = |name: &str| match name {
                "RANK" | "LOCAL_RANK" => Some(rank),
                "WORLD_SIZE" | "LOCAL_WORLD_SIZE" => Some(2),
                "SHARDLOCK_PORT" => Some(port.into()),
                _ => None,
            };
            let place = Place::from_variables(|name| Some(number(name)?.to_string()));
            let rank = Rank::launched(&place.unwrap().unwrap(), CAPACITY_MIN, soon);
            rank.map(drop).unwrap_err().to_string()
        };
        assert!(launch(0).contains("set SHARDLOCK_PORT"));
        drop(taken);
        assert!(launch(0).contains("rank 1 did not reach"));
        assert!(launch(1).contains("rank 0 did not answer"));
        // NCCL cannot be interrupted while it waits for a rank, so that communicator stays.
        assert!(driver.handles() <= 1);
    });
}

#[test]
fn a_failure_of_any_call_under_a_collective_is_reported_and_leaks_nothing() {
    Double::cards(1).run(|driver| {
        let attempt = || {
            let mut rank = Rank::join(NcclId::generate()?, 0, 1, 0, CAPACITY_MIN, TIMEOUT)?;
            rank.group.all_reduce(Stream::Compute, rank.card.alloc(Bytes(8))?.all())?;
            rank.group.split(Some(0))?.unwrap().exchange(b"vote")
        };
        attempt().unwrap();
        for skip in 0.. {
            let injected = driver.injected();
            driver.fail("", skip, 1);
            match attempt() {
                Ok(notes) => assert_eq!(notes, [b"vote"]),
                Err(error) => assert!(matches!(error, DeviceError::Driver { .. }), "{error}"),
            }
            assert_eq!(driver.handles(), 0, "call {skip}");
            if driver.injected() == injected {
                break;
            }
        }
    });
}

#[test]
fn a_buffer_on_another_device_is_refused() {
    Double::cards(1).run(|_| {
        let mut rank = Rank::join(NcclId::generate().unwrap(), 0, 1, 0, Bytes(0), TIMEOUT).unwrap();
        let buffer = Card::host(CAPACITY_MIN).alloc(Bytes(8)).unwrap();
        let refused = rank.group.all_reduce(Stream::Compute, buffer.all());
        assert!(matches!(refused, Err(DeviceError::Invalid { .. })), "{refused:?}");
    });
}

#[test]
fn a_thread_launches_nothing_until_the_other_threads_of_its_group_have_come() {
    Double::cards(2).run(|driver| {
        let mut groups = on_ranks(select(2).open(CAPACITY_MIN, BRIEF).unwrap(), |mut rank| {
            rank.group.split(Some(0)).unwrap().unwrap()
        });
        let launches = driver.calls("ncclAllGather");
        let mut gather = |rank: usize| {
            let card = Card::new(CudaDevice::open(rank)?, CAPACITY_MIN);
            groups[rank].all_gather(Stream::Compute, card.alloc(Bytes(8))?.all())
        };
        let alone = gather(0);
        assert!(matches!(alone, Err(DeviceError::Timeout { .. })), "{alone:?}");
        assert!(matches!(gather(1), Err(DeviceError::GroupBroken { .. })));
        assert_eq!(driver.calls("ncclAllGather"), launches);
    });
}

#[test]
fn a_communicator_that_the_environment_makes_non_blocking_conforms_too() {
    Double::cards(2).env("NCCL_COMM_BLOCKING", 0).run(|driver| {
        assert_group_conforms(&select(2));
        assert!(driver.nccl_threads() > 0);
    });
}

#[test]
fn a_group_whose_votes_go_through_the_gpus_conforms_too() {
    let machine = Double::cards(3).env("SHARDLOCK_DOUBLE_ADDRESS_FAMILY", 0);
    machine.run(|_| assert_group_conforms(&select(3)));
}

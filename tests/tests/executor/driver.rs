//! The executor on the CUDA backend, over the driver double.

use std::ops::Range;
use std::time::Duration;

use shardlock_core::{Bytes, Part, PoolId, Transition};
use shardlock_gpu::device::{Card, CudaDevice, Device, DeviceError, ForeignStream, Span, Stream};
use shardlock_gpu::ranks::{Choice, Place, Rank};
use shardlock_gpu::{Error, Executor, Pass, Setup};
use shardlock_model::Tensor;
use shardlock_tests::double::{Double, Driver};

use crate::support::*;
use crate::team::{Team, perform};

const CYCLE: &str =
    "wake rollout; sync actor rollout; generate rollout; sleep rollout; forward actor;
    backward actor; backward actor; clip actor; step actor; save actor staged; wait";

fn on_cuda(setup: Setup) -> Team {
    Team::on(open(Choice::Cuda, &setup), setup)
}

/// An actor and an engine with buckets that hold all of them.
fn unbucketed(layers: u32, ranks: u32) -> Setup {
    let settings = sharded(ranks).with(|it| it.sync_bucket = Bytes::ZERO);
    let mut setup = setup(ranks, &llama(layers, true), &settings);
    let engine = engine(1).with(|it| it.sync_bucket = Bytes::ZERO);
    setup.add_engine("rollout", ACTOR, &engine).unwrap();
    setup
}

fn calls(driver: &Driver, prefix: &str, team: &mut Team, text: &str) -> u64 {
    let before = driver.calls(prefix);
    team.run(text);
    driver.calls(prefix) - before
}

#[test]
fn cuda_and_the_host_agree_bit_for_bit() {
    // Two ranks have a GPU each and use NCCL. More share one GPU.
    Double::cards(2).run(|_| {
        for (ranks, settings) in [
            (1, sharded(1).with(|it| it.streamed_optimizer = true)),
            (2, sharded(2)),
            (2, sharded(2).with(|it| (it.streamed, it.lora_rank) = (true, 2))),
            (4, sharded(2)),
        ] {
            let setup =
                with_engine(ranks, &settings.with(|it| it.sync_bucket = Bytes(6000)), ranks);
            let script =
                format!("{INIT}; start rollout; sleep rollout; {CYCLE}; resume actor; {CYCLE}");
            let [host, cuda] = [Choice::Host, Choice::Cuda]
                .map(|choice| Job::on(open(choice, &setup), setup.clone()).run(&script).digest());
            assert_eq!(host, cuda, "{settings:?}");
        }
    });
}

#[test]
fn the_driver_sees_the_predicted_peak_and_gets_its_memory_back() {
    Double::cards(1).run(|driver| {
        let setup = with_engine(1, &sharded(1), 1);
        let mut job = Job::on(open(Choice::Cuda, &setup), setup);
        let floor = driver.used(0);
        let leave = "offload actor; offload actor.optimizer";
        for line in lines(&format!("{INIT}; start rollout; sleep rollout; {CYCLE}; {leave}")) {
            driver.take_peak(0);
            let predicted = job.attempt(line).unwrap().predicted_peak;
            assert_eq!(driver.take_peak(0) - floor, predicted, "{line}");
            assert_eq!(
                driver.used(0) - floor,
                job.rehearsal.machine().gpu_bytes(PoolId(0)),
                "{line}"
            );
        }
        assert_eq!(driver.used(0), floor);
        let address = |job: &mut Job| {
            job.rehearsal.executors().next().unwrap().address(ACTOR.part(Part::Weights))
        };
        let before = address(&mut job).unwrap();
        assert_eq!(address(job.run("onload actor")), Some(before));
    });
}

#[test]
fn a_move_is_one_copy_and_no_call_depends_on_the_number_of_tensors() {
    Double::cards(1).run(|driver| {
        let moves = "offload actor; offload actor.optimizer; onload actor; onload actor.optimizer; sleep rollout; wake rollout";
        let [small, large] = [1, 4].map(|layers| {
            let mut team = on_cuda(unbucketed(layers, 1));
            team.run(&format!("{INIT}; start rollout; {TRAIN}; backward actor"));
            assert_eq!(calls(driver, "cuMemcpy", &mut team, moves), 6);
            ["clip actor; step actor", moves, "sync actor rollout"].map(|text| calls(driver, "", &mut team, text))
        });
        assert_eq!(small, large);
    });
}

#[test]
fn the_calls_of_a_pass_grow_with_units_and_not_with_tensors() {
    Double::cards(2).run(|driver| {
        // An adapter adds one more part to gather, and 14 tensors to the 12 of a layer.
        for (lora_rank, parts) in [(0, 1), (2, 2)] {
            let [two, three] = [2, 3].map(|layers| {
                let settings =
                    sharded(2).with(|it| (it.lora_rank, it.sync_bucket) = (lora_rank, Bytes::ZERO));
                let setup = setup(2, &llama(layers, true), &settings);
                let mut job = Job::on(open(Choice::Cuda, &setup), setup);
                job.run(INIT);
                let count = || ["cuLaunchKernel", "ncclAllGather"].map(|name| driver.calls(name));
                let before = count();
                job.run("forward actor");
                [0, 1].map(|index| count()[index] - before[index])
            });
            // For each rank and part, a pack and an unpack; and a gather. Votes take neither.
            assert_eq!([three[0] - two[0], three[1] - two[1]], [2 * 2 * parts, 2 * parts]);
        }
    });
}

#[test]
fn a_steady_step_pins_nothing() {
    Double::cards(2).run(|driver| {
        let step = format!(
            "onload actor; onload actor.optimizer; {CYCLE}; offload actor; offload actor.optimizer"
        );
        let mut team = on_cuda(unbucketed(1, 2));
        team.run(&format!("{INIT}; start rollout; sleep rollout"));
        assert!(calls(driver, "cuMemHostAlloc", &mut team, &format!("{step}; {step}")) > 0);
        let pinned = driver.pinned();
        assert_eq!(
            (calls(driver, "cuMemHostAlloc", &mut team, &step), driver.pinned()),
            (0, pinned)
        );
    });
}

#[test]
fn after_a_reservation_the_first_offload_and_staged_save_pin_nothing() {
    Double::cards(1).run(|driver| {
        for (shortfall, pins) in [(Bytes::ZERO, 0), (Bytes(64), 1)] {
            let mut team = on_cuda(unbucketed(1, 1));
            team.run(&format!("{INIT}; {TRAIN}"));
            let executor = &mut team.executors[0];
            let parts = [Part::Weights, Part::Optimizer];
            let sizes = parts.map(|part| executor.layout(ACTOR.part(part)).unwrap().bytes());
            let one_copy: Bytes = sizes.into_iter().map(|size| size.round_up(Bytes(64))).sum();
            assert!(executor.reserve_host(Bytes::MAX).is_err());
            for _ in 0..2 {
                executor.reserve_host(one_copy * 2 - shortfall).unwrap();
                assert_eq!(executor.card().pinned(), one_copy * 2 - shortfall);
            }
            let first = "save actor staged; wait; offload actor; offload actor.optimizer;
                save actor staged; wait";
            assert_eq!(calls(driver, "cuMemHostAlloc", &mut team, first), pins);
        }
    });
}

#[test]
fn one_rank_takes_gradients_from_host_slices_as_the_host_backend_does() {
    Double::cards(1).run(|_| {
        for lora_rank in [0, 2] {
            let setup = setup(1, &llama(2, true), &sharded(1).with(|it| it.lora_rank = lora_rank));
            let [host, cuda] = [Choice::Host, Choice::Cuda].map(|choice| {
                let mut team = Team::on(open(choice, &setup), setup.clone());
                team.run(&format!("{INIT}; backward actor; clip actor; {TRAIN}; backward actor"));
                team.values()
            });
            assert!(host == cuda, "rank {lora_rank}");
        }
    });
}

/// The double runs a copy only when something waits for it, so neither of these waited for the other.
#[test]
fn an_offload_and_an_onload_are_in_flight_together() {
    Double::cards(1).run(|driver| {
        let mut team = on_cuda(unbucketed(1, 1));
        team.run(&format!("{INIT}; {TRAIN}; offload actor.optimizer"));
        let values = team.values();
        let copied = driver.copied();
        let weights = team.executors[0].layout(ACTOR.part(Part::Weights)).unwrap().bytes();
        team.run("offload actor async; onload actor.optimizer async");
        assert_eq!(driver.copied(), copied);
        team.run("wait actor.optimizer");
        assert_eq!(driver.copied() - copied, weights * 2);
        team.run("wait");
        assert_eq!(driver.copied() - copied, weights * 3);
        assert!(team.values() == values);
    });
}

/// Has the driver skip the wait at `lost` in the last of `transitions`, on a streamed model.
fn assert_wait_is_needed(transitions: &str, lost: u64) {
    Double::cards(1).run(|driver| {
        let setup = with_engine(1, &sharded(1).with(|it| it.streamed = true), 1);
        let (before, last) = transitions.rsplit_once(';').unwrap();
        let outcome = |lost| {
            let mut team = on_cuda(setup.clone());
            team.run(&format!("{INIT}; {before}"));
            driver.ignore("cuStreamWaitEvent", lost);
            let seen = team.attempt(last).remove(0).ok()?;
            Some((seen, team.values()))
        };
        let right = outcome(u64::MAX / 2).unwrap();
        assert!(outcome(lost).is_none_or(|found| found != right));
    });
}

#[test]
fn a_pass_needs_its_wait_for_the_prefetch() {
    assert_wait_is_needed("; forward actor", 1);
}

#[test]
fn a_sync_needs_its_wait_for_the_bucket() {
    assert_wait_is_needed("start rollout weights=dummy; sync actor rollout", 0);
}

#[test]
fn a_streamed_step_needs_its_wait_for_the_upload() {
    assert_wait_is_needed("backward actor; clip actor; step actor", 0);
}

#[test]
fn a_streamed_pass_uploads_the_next_unit_before_it_is_asked_for() {
    Double::cards(1).run(|driver| {
        let mut team =
            on_cuda(setup(1, &llama(2, true), &sharded(1).with(|it| it.streamed = true)));
        team.run(INIT);
        let forward = |pass: &mut Pass<'_>| {
            let working = pass.card().alloc(pass.working())?;
            let mut uploads = Vec::new();
            for unit in pass.order().to_vec() {
                let before = driver.calls("cuMemcpy");
                let sizes = sizes(pass, unit);
                let buffers: Result<Vec<_>, _> =
                    sizes.into_iter().map(|it| working.span(it)).collect();
                pass.gather_into(unit, &buffers?)?;
                uploads.push(driver.calls("cuMemcpy") - before);
            }
            assert_eq!(uploads, [2, 1, 0]);
            Ok::<_, Error>(())
        };
        team.executors[0].work(Transition::forward(ACTOR), forward).unwrap();
    });
}

/// The bytes of a unit's tensors, one after another.
fn sizes(pass: &Pass<'_>, unit: usize) -> Vec<Range<u64>> {
    let next = |end: &mut u64, tensor: &Tensor| {
        let start = std::mem::replace(end, *end + pass.dtype().bytes(tensor.elements()).0);
        Some(start..*end)
    };
    pass.tensors(unit).into_iter().scan(0, next).collect()
}

/// The trainer is a second `Card` on the same GPU. It hands back what it gathers, by way of a copy
/// on its own stream, and never waits for that stream itself.
#[test]
#[allow(unsafe_code, reason = "it lends device pointers, as a tensor library does")]
fn a_trainers_own_stream_and_pointers_are_ordered_with_ours() {
    Double::cards(1).run(|_| {
        let device = CudaDevice::open(0).unwrap();
        // SAFETY: the stream lives as long as `trainer`, which outlives every pass.
        let stream = unsafe { ForeignStream::new(device.native_stream(Stream::Compute)) };
        let trainer = Card::new(device, CAPACITY);
        let [weights, grads] = [(); 2].map(|()| trainer.alloc(Bytes::mib(1)).unwrap());
        let gradients = |is_ordered: bool| {
            let mut team = on_cuda(unbucketed(2, 1));
            team.run(INIT);
            let backward = |pass: &mut Pass<'_>| {
                if is_ordered {
                    pass.order_with(stream);
                }
                (0..pass.units()).try_for_each(|unit| {
                    let [lent_weights, lent_grads] = [&weights, &grads].map(|buffer| {
                        // SAFETY: the range lies in the buffer, which outlives the pass.
                        let lend = |it: Range<u64>| unsafe {
                            Span::foreign(buffer.address() + it.start, it.end - it.start)
                        };
                        Vec::from_iter(sizes(pass, unit).into_iter().map(lend))
                    });
                    pass.gather_into(unit, &lent_weights)?;
                    trainer.copy(Stream::Compute, weights.all(), grads.all())?;
                    pass.reduce_from(unit, pass.dtype(), &lent_grads)
                })
            };
            team.executors[0].work(Transition::backward(ACTOR), backward).unwrap();
            team.whole::<u32>(Part::Grads)
        };
        let mut host = Team::new(unbucketed(2, 1));
        host.run(&format!("{INIT}; backward actor"));
        assert!(gradients(true) == host.whole::<u32>(Part::Grads));
        assert!(gradients(false) != host.whole::<u32>(Part::Grads));
    });
}

fn launched(setup: &Setup, timeout: Duration) -> (usize, Executor) {
    let place = Place::from_env().unwrap().unwrap();
    let Rank { card, group } = Rank::launched(&place, CAPACITY, timeout).unwrap();
    (place.rank, Executor::new(setup, card, group).unwrap())
}

#[test]
fn processes_train_as_threads_do_and_diverge_with_an_error() {
    Double::cards(2).run_ranks(2, |_| {
        let setup = unbucketed(1, 2);
        let script = format!("{INIT}; {TRAIN}; {TRAIN}; forward actor");
        let (rank, mut executor) = launched(&setup, TIMEOUT);
        let mut threads = Team::new(setup);
        for line in lines(&script) {
            assert_eq!(perform(&mut executor, line), threads.attempt(line)[rank]);
        }
        let strayed = perform(&mut executor, ["gather actor", "offload actor"][rank]);
        assert!(strayed.unwrap_err().to_string().starts_with("ranks-diverge"));
        perform(&mut executor, "gather actor").unwrap();
    });
}

/// An aborted collective ends like any other, with garbage in its bucket.
#[test]
fn a_queued_collective_that_a_process_never_joins_fails_the_transition() {
    Double::cards(2).run_ranks(2, |driver| {
        let (rank, mut executor) = launched(&unbucketed(1, 2), Duration::from_secs(5));
        perform(&mut executor, "load actor").unwrap();
        if rank == 1 {
            driver.ignore("ncclBroadcast", 0);
        }
        let error = perform(&mut executor, "shard actor").unwrap_err();
        let is_timeout = matches!(error, Error::Device(DeviceError::Timeout { .. }));
        assert!(is_timeout || error.is_echo(), "{error}");
        assert_eq!(executor.card().used(), Bytes::ZERO);
    });
}

#[test]
fn nccl_takes_all_its_memory_before_the_job_does() {
    Double::cards(2).run(|driver| {
        let mut team = on_cuda(unbucketed(1, 2));
        let floor = driver.used(0);
        team.run(&format!("{INIT}; start rollout; sleep rollout; {CYCLE}"));
        assert_eq!(driver.used(0) - team.executors[0].card().used(), floor);
    });
}

#[test]
fn a_schedule_that_is_expected_pins_exactly_what_it_will_need() {
    Double::cards(2).run(|driver| {
        let saving =
            "save actor staged; offload actor.optimizer; wait; onload actor.optimizer host=drop";
        let moving =
            "offload actor; onload actor host=drop; offload actor.optimizer; generate actor";
        for (ranks, shards, schedule) in
            [(1, 1, saving), (1, 1, moving), (2, 2, saving), (2, 1, saving)]
        {
            let [told, untold] = [true, false].map(|is_told| {
                let mut team = on_cuda(setup(ranks, &llama(1, true), &sharded(shards)));
                team.run(&format!("{INIT}; {TRAIN}"));
                for executor in team.executors.iter_mut().filter(|_| is_told) {
                    let coming = lines(schedule).map(|line| executor.names().parse(line).unwrap());
                    executor.expect(&Vec::from_iter(coming)).unwrap();
                }
                let pins = driver.calls("cuMemHostAlloc");
                lines(schedule).for_each(|line| drop(team.attempt(line)));
                (driver.calls("cuMemHostAlloc") - pins, team.executors[0].card().pinned())
            });
            assert!(told.0 == 0 && untold.0 > 0, "{schedule}: {told:?}, {untold:?}");
            // A staged copy that is written early makes room for the offload.
            assert!(
                told.1 == untold.1 || schedule == saving && told.1 < untold.1 * 2,
                "{schedule}"
            );
        }
    });
}

#[test]
fn a_process_that_leaves_is_an_error_at_the_next_vote() {
    Double::cards(2).run_ranks(2, |_| {
        let (rank, mut executor) = launched(&unbucketed(1, 2), Duration::from_secs(10));
        perform(&mut executor, "load actor").unwrap();
        if rank == 1 {
            // As in a crash, it says no goodbye.
            return std::mem::forget(executor);
        }
        let outcome = perform(&mut executor, "shard actor");
        // Its sockets close with it, so there is no timeout to wait out.
        assert!(
            matches!(outcome, Err(Error::Device(DeviceError::GroupBroken { .. }))),
            "{outcome:?}"
        );
        assert_eq!(executor.card().used(), Bytes::ZERO);
    });
}

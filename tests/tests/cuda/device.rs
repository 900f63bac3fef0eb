use shardlock_core::Bytes;
use shardlock_gpu::conformance::{CAPACITY_MIN, check_card};
use shardlock_gpu::device::{
    AdamW, AdamWState, Card, CudaDevice, DeviceError, Piece, Rows, Span, Stream,
};
use shardlock_model::Dtype;
use shardlock_tests::double::Double;

use crate::{failures, open_card};

/// The three that a GPU shows, and two for moves in the background.
const STREAMS: u64 = 5;

#[test]
fn conforms_and_leaves_nothing_behind() {
    Double::cards(1).run(|driver| {
        assert_eq!(failures(check_card(&open_card())), []);
        assert_eq!((driver.handles(), driver.used(0), driver.pinned()), (0, Bytes(0), Bytes(0)));
    });
}

/// Up, copied on the GPU, and down again, with a wait between each.
fn relay(card: &Card) -> Result<Vec<u8>, DeviceError> {
    let arena = card.pin(Bytes(8))?;
    let mut buffer = card.alloc(Bytes(8))?;
    arena.write(0..4)?.copy_from_slice(&1.5_f32.to_ne_bytes());
    let first = buffer.span(0..4)?;
    let second = buffer.span(4..8)?;
    card.copy(Stream::Upload, arena.span(0..4)?, first)?;
    card.wait(Stream::Compute, &card.record(Stream::Upload)?)?;
    let piece = Piece::new(first.floats(Dtype::F32), second.floats(Dtype::F32));
    card.convert(Stream::Compute, &[piece])?;
    card.wait(Stream::Download, &card.record(Stream::Compute)?)?;
    card.copy(Stream::Download, second, arena.span(4..8)?)?;
    card.record(Stream::Download)?.synchronize()?;
    let relayed = arena.read(4..8)?.to_vec();
    // With a wait lost, work is still queued that the `Card` believes to be finished.
    card.synchronize_all()?;
    card.sum_squares(Stream::Compute, &[second.floats(Dtype::F32)])?;
    buffer.release().map(|()| relayed)
}

#[test]
fn removing_any_wait_gives_wrong_data() {
    Double::cards(1).run(|driver| {
        let card = open_card();
        let right = 1.5_f32.to_ne_bytes();
        assert_eq!(relay(&card).unwrap(), right);
        let waits = [("cuStreamWaitEvent", 0), ("cuStreamWaitEvent", 1), ("cuEventSynchronize", 0)];
        for (wait, skip) in waits {
            driver.ignore(wait, skip);
            assert_ne!(relay(&card).unwrap(), right, "{wait} {skip}");
        }
    });
}

#[test]
fn the_conformance_suite_notices_a_lost_wait() {
    Double::cards(1).run(|driver| {
        driver.ignore("cuStreamWaitEvent", 0);
        let failed = failures(check_card(&open_card()));
        assert_eq!(failed[0].name, "events order a pipeline of three streams");
    });
}

#[test]
fn a_failure_of_any_driver_call_is_reported_and_leaks_nothing() {
    Double::cards(1).run(|driver| {
        let attempt = || relay(&Card::new(CudaDevice::open(0)?, CAPACITY_MIN));
        let right = attempt().unwrap();
        for count in [1, u64::MAX] {
            let mut errors = 0;
            for skip in 0.. {
                let injected = driver.injected();
                driver.fail("cu", skip, count);
                match attempt() {
                    // Only the waits made while the device closes have no caller to tell.
                    Ok(relayed) => assert_eq!(relayed, right),
                    Err(DeviceError::Driver { code: 999, .. }) => errors += 1,
                    Err(other) => panic!("call {skip}: {other}"),
                }
                assert_eq!((driver.handles(), driver.used(0)), (0, Bytes::ZERO), "call {skip}");
                if driver.injected() == injected {
                    assert_eq!(errors, skip - STREAMS);
                    break;
                }
            }
        }
    });
}

#[test]
fn released_memory_returns_to_the_driver_for_others_to_take() {
    Double::cards(1).memory(Bytes::gib(80)).run(|driver| {
        let [ours, theirs] = [(); 2].map(|()| Card::new(CudaDevice::open(0).unwrap(), Bytes::MAX));
        let floor = driver.used(0);
        let free = ours.driver_free().unwrap();
        let mut pool = ours.alloc(Bytes::gib(48)).unwrap();
        assert_eq!(driver.used(0) - floor, ours.used());
        let refusal = theirs.alloc(Bytes::gib(48)).unwrap_err();
        let needed = Bytes::gib(48);
        let used = driver.used(0);
        let capacity = Bytes::gib(80);
        assert_eq!(refusal, DeviceError::OutOfMemory { needed, used, capacity });
        pool.release().unwrap();
        assert_eq!(ours.driver_free().unwrap(), free);
        theirs.alloc(Bytes::gib(48)).unwrap();
        assert_eq!(driver.take_peak(0) - floor, ours.peak());
    });
}

#[test]
fn a_batch_of_pieces_is_one_launch() {
    Double::cards(1).run(|driver| {
        let card = open_card();
        let from = card.alloc(Bytes(256)).unwrap();
        let to = card.alloc(Bytes(128)).unwrap();
        let piece = |index: u64| {
            let from = from.span(4 * index..4 * index + 4).unwrap().floats(Dtype::F32);
            Piece::new(from, to.span(2 * index..2 * index + 2).unwrap().floats(Dtype::Bf16))
        };
        let work = || driver.calls("cu") - driver.calls("cuCtx");
        let before = work();
        card.convert(Stream::Compute, &(0..64).map(piece).collect::<Vec<_>>()).unwrap();
        assert_eq!(work() - before, 1);
    });
}

/// Large enough to pass through staging in several tiles, and for the double's faster mode.
#[test]
fn large_work_equals_the_hosts_bit_for_bit() {
    const COUNT: u64 = 1500 * 1000;
    let train = |card: Card| {
        let values: Vec<f32> =
            (0..COUNT).map(|index| (index % 9973) as f32 / 77.0 - 60.0).collect();
        let buffers = [(); 4].map(|()| card.alloc(Bytes(4 * COUNT)).unwrap());
        let [params, grads, mean, variance] = buffers.each_ref().map(|buffer| buffer.all());
        let stream = Stream::Compute;
        let params = params.floats(Dtype::F32);
        let input = Span::of(&values);
        [grads, mean, variance].into_iter().try_for_each(|span| card.zero(stream, span))?;
        card.convert(stream, &[Piece::new(input.floats(Dtype::F32), params)])?;
        let rows = Rows { count: 1500, len: 999, from_pitch: 999, to_pitch: 1000 };
        card.accumulate(stream, &[Piece::strided(params, grads.floats(Dtype::F32), rows)], 0.3)?;
        let norm = card.sum_squares(stream, &[grads.floats(Dtype::F32)])?.sqrt();
        let mut step = AdamW::default();
        step.lr = 0.1;
        step.grad_scale = norm.recip() as f32;
        card.adamw(stream, AdamWState::new(params, grads, mean, variance), &step)?;
        let mut output = vec![0u32; COUNT as usize];
        let to = Span::of_mut(&mut output).floats(Dtype::F32);
        card.convert(stream, &[Piece::strided(params, to, rows)])?;
        Ok::<_, DeviceError>((norm.to_bits(), output))
    };
    Double::cards(1).run(|_| {
        assert!(train(open_card()).unwrap() == train(Card::host(CAPACITY_MIN)).unwrap());
    });
}

#[test]
fn any_code_is_reported_and_those_that_stop_cuda_say_so() {
    Double::cards(1).run(|driver| {
        let card = open_card();
        // CUDA 12.0 knows only the first and the last. 12345 is in no release.
        for (code, is_fatal) in
            [(700, true), (226, true), (721, true), (12_345, false), (999, false)]
        {
            driver.poison(0, code);
            let error = card.alloc(Bytes(8)).and_then(|it| card.zero(Stream::Compute, it.all()));
            let error = error.unwrap_err();
            assert!(matches!(error, DeviceError::Driver { code: found, .. } if found == code));
            assert_eq!(error.to_string().ends_with("restart the process"), is_fatal, "{error}");
            let cause = Box::new(error.clone());
            let of_a_peer = DeviceError::PeerFailed { operation: "all-gather", rank: 1, cause };
            assert_eq!(of_a_peer.is_fatal(), is_fatal);
            assert_eq!(shardlock_gpu::Error::from(error).is_fatal(), is_fatal);
        }
    });
}

#[test]
fn the_double_counts_a_race_and_makes_pinning_wait() {
    Double::cards(1).run(|driver| {
        let ours = open_card();
        let theirs = open_card();
        let buffer = ours.alloc(Bytes(8)).unwrap();
        #[allow(unsafe_code, reason = "it hides the buffer from the checks of the `Card`")]
        // SAFETY: the buffer outlives the wait for both streams.
        let hidden = unsafe { Span::foreign(buffer.address(), 8) };
        ours.zero(Stream::Compute, buffer.all()).unwrap();
        theirs.zero(Stream::Compute, hidden).unwrap();
        assert_eq!(driver.races(), 1);
        drop(ours.pin(Bytes(8)).unwrap());
        ours.zero(Stream::Compute, hidden).and_then(|()| ours.synchronize_all()).unwrap();
        assert_eq!(driver.races(), 1);
    });
}

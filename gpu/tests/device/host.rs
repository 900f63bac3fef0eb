use std::num::NonZeroUsize;

use shardlock_core::Bytes;
use shardlock_gpu::conformance::{CAPACITY_MIN, check_card};
use shardlock_gpu::device::{
    AdamW, AdamWState, Card, DeviceError, Faults, HostDevice, Piece, Rows, Span, Stream,
};
use shardlock_model::Dtype;

use crate::{download, failures, upload};

fn card_with_threads(threads: usize) -> Card {
    Card::new(HostDevice::with_threads(NonZeroUsize::new(threads).unwrap()), CAPACITY_MIN)
}

#[test]
fn conforms() {
    assert_eq!(failures(check_card(&card_with_threads(3))), []);
}

#[test]
fn work_cut_into_tasks_equals_work_in_small_calls() {
    const COUNT: u64 = 1100 * 1000;
    let values: Vec<f32> = (0..COUNT).map(|index| (index % 9973) as f32 / 77.0).collect();
    let run = |threads, parts: u64| {
        let card = card_with_threads(threads);
        let [grads, mean, variance] = [(); 3].map(|()| upload(&card, &values));
        let params = card.alloc(Bytes(2 * COUNT)).unwrap();
        let count = COUNT / parts;
        let mut step = AdamW::default();
        step.lr = 0.5;
        step.step = 2;
        step.grad_scale = 0.5;
        for start in (0..parts).map(|part| part * count) {
            let [grads, mean, variance] = [&grads, &mean, &variance]
                .map(|buffer| buffer.span(4 * start..4 * (start + count)).unwrap());
            let params = params.span(2 * start..2 * (start + count)).unwrap().floats(Dtype::Bf16);
            let from = grads.floats(Dtype::F32);
            let rows = Rows { count: count / 1000, ..Rows::one(1000) };
            card.convert(Stream::Compute, &[Piece::strided(from, params, rows)]).unwrap();
            let sum = Piece::new(params, mean.floats(Dtype::F32));
            card.accumulate(Stream::Compute, &[sum], 3.0).unwrap();
            let state = AdamWState::new(params, grads, mean, variance);
            card.adamw(Stream::Compute, state, &step).unwrap();
        }
        (download::<u16>(&card, &params), download::<u32>(&card, &mean))
    };
    assert!(run(4, 1) == run(1, 11));
}

#[cfg(target_os = "linux")]
mod ram {
    use std::os::unix::fs::FileExt;

    use shardlock_gpu::device::CardBuffer;

    use super::*;

    const MIDDLE: u64 = 32 << 20;

    fn is_in_ram(buffer: &CardBuffer, offset: u64) -> bool {
        let pagemap = std::fs::File::open("/proc/self/pagemap").unwrap();
        let mut entry = [0; 8];
        // SAFETY: the call only reads a constant.
        #[allow(unsafe_code)]
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        pagemap.read_exact_at(&mut entry, (buffer.address() + offset) / page * 8).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    }

    fn used_and_released(card: &Card) -> CardBuffer {
        let mut buffer = card.alloc(Bytes(2 * MIDDLE)).unwrap();
        card.zero(Stream::Compute, buffer.all()).unwrap();
        buffer.release().unwrap();
        buffer
    }

    #[test]
    fn a_buffer_costs_ram_only_where_it_is_touched() {
        let card = Card::host(Bytes::gib(80));
        let mut pool = card.alloc(Bytes::gib(48)).unwrap();
        card.copy(Stream::Upload, Span::of(&[1u8]), pool.span(0..1).unwrap()).unwrap();
        assert!(is_in_ram(&pool, 0) && !is_in_ram(&pool, Bytes::gib(1).0));
        pool.release().unwrap();
        assert!(!is_in_ram(&pool, 0));
    }

    #[test]
    fn released_pages_make_way_for_a_large_buffer_and_then_take_turns() {
        let card = Card::host(Bytes::gib(1));
        let mut first = used_and_released(&card);
        assert!(is_in_ram(&first, MIDDLE));
        drop(card.alloc(Bytes::mib(512)).unwrap());
        assert!(!is_in_ram(&first, MIDDLE));

        let mut second = used_and_released(&card);
        first.acquire().unwrap();
        assert!(!is_in_ram(&second, MIDDLE));

        // Both are whole and apart, whichever pages they have.
        second.acquire().unwrap();
        let values = [1, 2].map(|value| vec![value; 2 * MIDDLE as usize]);
        for (buffer, values) in [&first, &second].into_iter().zip(&values) {
            card.copy(Stream::Compute, Span::of::<u8>(values), buffer.all()).unwrap();
        }
        assert!([&first, &second].map(|buffer| download::<u8>(&card, buffer)) == values);
    }

    #[test]
    fn small_buffers_in_turn_leave_a_bounded_excess() {
        let card = Card::host(Bytes::gib(1));
        let buffers = [(); 8].map(|()| used_and_released(&card));
        let mebibytes = buffers.iter().flat_map(|buffer| {
            (0..2 * MIDDLE).step_by(1 << 20).filter(move |&offset| is_in_ram(buffer, offset))
        });
        let mebibytes = mebibytes.count();
        assert!((48..=64 + 128).contains(&mebibytes), "{mebibytes} MiB");
    }

    #[test]
    fn released_pages_make_way_for_a_buffer_that_was_never_touched() {
        let card = Card::host(Bytes::gib(1));
        let mut dummy = card.alloc(Bytes::mib(512)).unwrap();
        dummy.release().unwrap();
        let used = used_and_released(&card);
        dummy.acquire().unwrap();
        assert!(!is_in_ram(&used, MIDDLE));
    }

    #[test]
    fn a_dropped_buffer_leaves_no_pages_to_take() {
        let card = Card::host(Bytes::gib(1));
        let mut first = used_and_released(&card);
        drop(card.pin(Bytes::mib(512)).unwrap());
        drop(used_and_released(&card));
        // It may well have the dropped one's address.
        let bystander = upload(&card, &vec![7_u8; 2 * MIDDLE as usize]);
        first.acquire().unwrap();
        assert!(download::<u8>(&card, &bystander) == vec![7; 2 * MIDDLE as usize]);
    }
}

#[test]
fn absurd_sizes_are_errors() {
    let card = Card::host(Bytes::MAX);
    for len in [u64::MAX, u64::MAX - 5000, 1 << 62] {
        assert!(card.alloc(Bytes(len)).is_err() && card.pin(Bytes(len)).is_err());
    }
    assert_eq!((card.peak(), card.pinned()), (Bytes::ZERO, Bytes::ZERO));
}

#[test]
fn buffers_and_events_stay_with_their_card() {
    let ours = Card::host(CAPACITY_MIN);
    let theirs = Card::host(CAPACITY_MIN);
    let buffer = theirs.alloc(Bytes(8)).unwrap();
    let event = theirs.record(Stream::Upload).unwrap();
    for result in [ours.zero(Stream::Compute, buffer.all()), ours.wait(Stream::Compute, &event)] {
        assert!(matches!(result, Err(DeviceError::Invalid { .. })), "{result:?}");
    }
}

#[test]
fn a_failure_of_any_call_is_reported_and_leaks_nothing() {
    let offload = |card: &Card| {
        let mut buffer = card.alloc(Bytes(8))?;
        let arena = card.pin(Bytes(8))?;
        card.zero(Stream::Compute, buffer.all())?;
        card.wait(Stream::Download, &card.record(Stream::Compute)?)?;
        card.copy(Stream::Download, buffer.all(), arena.all())?;
        card.record(Stream::Download)?.synchronize()?;
        buffer.release()
    };
    let faults = Faults::default();
    let card = Card::new(faults.wrap(HostDevice::new()), CAPACITY_MIN);
    offload(&card).unwrap();
    for skip in 0..faults.calls() {
        for fail in [Faults::fail_once, Faults::fail_from] {
            fail(&faults, skip);
            assert!(matches!(offload(&card), Err(DeviceError::Injected { .. })), "call {skip}");
            assert_eq!((card.used(), card.pinned()), (Bytes::ZERO, Bytes::ZERO));
            faults.heal();
            assert_eq!(offload(&card), Ok(()));
        }
    }
}

#[test]
fn a_copy_too_long_for_the_cache_keeps_every_byte_at_any_alignment() {
    let card = Card::host(Bytes::ZERO);
    let len = (20 << 20) + 5;
    let from = Vec::from_iter(0..251_u8).repeat(len / 251 + 2);
    let mut to = vec![255_u8; len + 8];
    card.copy(Stream::Compute, Span::of(&from[1..=len]), Span::of_mut(&mut to[3..3 + len]))
        .unwrap();
    assert!(to == [&[255; 3], &from[1..=len], &[255; 5]].concat());
}

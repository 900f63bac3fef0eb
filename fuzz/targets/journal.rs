//! Journals and snapshots: raw bytes, and edits of real ones with their checksums made good again.

#![no_main]

use std::sync::LazyLock;

use shardlock_core::journal::Replay;
use shardlock_core::{Machine, Names, SNAPSHOT_BYTES_MAX};
use shardlock_simulator::{ChoiceSource, swarm};

const HEADER_BYTES: usize = 6;
static CHECKSUM: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);

/// Made here, so that they never fall behind the format.
static FILES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let files = |seed| {
        let mut choices = ChoiceSource::seeded(seed);
        let tape: Vec<u8> = (0..400).map(|_| choices.below(256) as u8).collect();
        let job = swarm::run(&mut ChoiceSource::from_tape(&tape), &mut Default::default()).unwrap();
        [job.journal(0).unwrap().to_vec(), snapshot(job.machine(), job.names())]
    };
    (0..32).flat_map(files).collect()
});

fn snapshot(machine: &Machine, names: &Names) -> Vec<u8> {
    machine.snapshot(names, &mut [0; SNAPSHOT_BYTES_MAX]).unwrap().to_vec()
}

/// Each edit names a frame, a place in it and a byte, which it writes, inserts or removes.
fn edited(file: &[u8], edits: &[[u8; 4]]) -> Vec<u8> {
    let (header, mut rest) = file.split_at(HEADER_BYTES);
    let mut frames = Vec::new();
    while let Some((length, tail)) = rest.split_first_chunk() {
        let (frame, tail) = tail.split_at(u32::from_le_bytes(*length) as usize);
        frames.push(frame.to_vec());
        rest = &tail[4..];
    }
    for &[frame, high, low, byte] in edits {
        let index = usize::from(frame.saturating_sub(128)) % frames.len();
        let frame = &mut frames[index];
        let at = usize::from(u16::from_be_bytes([high & 15, low])) % (frame.len() + 1);
        match high >> 4 {
            // Seven bits of a number go in a byte, so this makes one large.
            13 => drop(frame.splice(at..at, [byte | 128; 9])),
            14 if at < frame.len() => drop(frame.remove(at)),
            ..13 if at < frame.len() => frame[at] = byte,
            _ => frame.insert(at, byte),
        }
    }
    frames.iter().fold(header.to_vec(), |file, frame| {
        let covered = [&(frame.len() as u32).to_le_bytes(), &frame[..]].concat();
        [file, covered.clone(), CHECKSUM.checksum(&covered).to_le_bytes().to_vec()].concat()
    })
}

/// Whatever was accepted must work as a machine, and lead only to states that are accepted too.
fn exercise(mut machine: Machine, names: &Names, seed: u64) {
    let mut choices = ChoiceSource::seeded(seed);
    let mut orders = swarm::TransitionGenerator::new(&mut choices);
    for _ in 0..20 {
        if let Err(violation) = machine.apply(orders.next(&machine, &mut choices)) {
            assert!(!names.show(&violation).to_string().is_empty());
        }
    }
    let (restored, _) = Machine::restore(&snapshot(&machine, names)).unwrap();
    assert_eq!(restored.state(), machine.state());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, seed, rest @ ..] = input else { return };
    let file = match FILES.get(usize::from(*choice) % (FILES.len() + 8)) {
        Some(file) => edited(file, rest.as_chunks().0),
        None => rest.to_vec(),
    };
    if let Ok((machine, names)) = Machine::restore(&file) {
        exercise(machine, &names, (*seed).into());
    }
    if let Ok(replay) = Replay::new(&file) {
        let names = replay.names().clone();
        exercise(replay.recover(), &names, (*seed).into());
    }
});

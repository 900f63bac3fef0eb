//! Jobs, orders of transitions and faults, against the simulator's reference model.

#![no_main]

use shardlock_simulator::{ChoiceSource, swarm};

libfuzzer_sys::fuzz_target!(|tape: &[u8]| {
    swarm::run(&mut ChoiceSource::from_tape(tape), &mut swarm::Tally::default()).unwrap();
});

//! Jobs, orders of transitions and faults, against the simulator's account.

#![no_main]

use shardlock_simulator::{Dice, swarm};

libfuzzer_sys::fuzz_target!(|tape: &[u8]| {
    swarm::run(&mut Dice::from_tape(tape), &mut swarm::Tally::default()).unwrap();
});

//! Swarm runs repeat, and hold on tapes. Seeded runs are in `core/tests` and `examples/soak.rs`.

#![cfg(test)]

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardlock_simulator::ChoiceSource;
use shardlock_simulator::swarm::{self, Tally};

#[test]
fn a_run_depends_on_its_seed_alone() {
    let outcome = |seed| {
        let job = swarm::run(&mut ChoiceSource::seeded(seed), &mut Tally::default()).unwrap();
        (job.journal(0).unwrap().to_vec(), job.elapsed(), job.counts())
    };
    assert_eq!(outcome(1), outcome(1));
    assert_ne!(outcome(1), outcome(2));
}

fn config() -> ProptestConfig {
    let base = ProptestConfig::default();
    let rng_seed = if base.rng_seed == RngSeed::Random { RngSeed::Fixed(6) } else { base.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..base }
}

proptest! {
    #![proptest_config(config())]

    /// A shorter tape is a shorter run and a lower byte a plainer choice, so a failure shrinks.
    #[test]
    fn taped_runs_hold(tape in prop::collection::vec(any::<u8>(), 0..1_500)) {
        let outcome = swarm::run(&mut ChoiceSource::from_tape(&tape), &mut Tally::default());
        prop_assert!(outcome.is_ok(), "{}", outcome.unwrap_err());
    }
}

//! The machine against the simulator's reference model, which shares no rule with it.
//!
//! Each run compares every verdict, peak and state, and checks that a refusal changes nothing.

use shardlock_core::Rule;
use shardlock_simulator::swarm::{self, Tally};
use shardlock_simulator::{ChoiceSource, Fault};

const RUNS: u64 = 400;

#[test]
fn seeded_runs_agree_with_the_reference_model_and_reach_every_rule_and_fault() {
    let mut tally = Tally::default();
    for seed in 0..RUNS {
        if let Err(failure) = swarm::run(&mut ChoiceSource::seeded(seed), &mut tally) {
            panic!("seed {seed}: {failure}");
        }
    }
    for rule in Rule::ALL {
        assert!(tally.refusals.contains_key(rule), "no run breaks {rule}");
    }
    for fault in Fault::ALL {
        assert!(tally.faults[fault] > 0, "{fault} never strikes");
    }
    assert!(tally.recovered > RUNS / 3 && tally.committed > RUNS * 100, "{tally:?}");
}

//! The long run: random jobs, orders and faults, until whole jobs have committed so many transitions.
//!
//! `cargo run --release -p shardlock-simulator --example soak -- [TRANSITIONS [FIRST_SEED]]`

use std::error::Error;
use std::time::Instant;

use shardlock_simulator::ChoiceSource;
use shardlock_simulator::swarm::{self, Tally};

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |a| a.parse());
    let (transitions, first): (u64, u64) = (argument(1, 100_000_000)?, argument(2, 0)?);
    let mut tally = Tally::default();
    let start = Instant::now();
    while tally.committed < transitions {
        let seed = first.wrapping_add(tally.runs);
        if let Err(failure) = swarm::run(&mut ChoiceSource::seeded(seed), &mut tally) {
            eprintln!("{failure}");
            return Err(format!("seed {seed} breaks a property").into());
        }
    }
    let rules = tally.refusals.iter().map(|(rule, count)| (rule.name(), count));
    for (name, count) in
        rules.chain(tally.faults.iter().map(|(fault, count)| (fault.name(), count)))
    {
        println!("{count:>12}  {name}");
    }
    let Tally { runs, committed, committed_on_ranks, recovered, refusals, .. } = tally;
    let refused: u64 = refusals.values().sum();
    println!("{runs} runs from seed {first} in {:.0?}, and no property broken", start.elapsed());
    println!("{committed} transitions of whole jobs, which are {committed_on_ranks} on ranks");
    println!("{refused} refusals, {recovered} recoveries");
    Ok(())
}

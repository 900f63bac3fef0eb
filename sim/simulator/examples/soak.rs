//! The long run: random jobs, orders and faults, until machines have committed so many transitions.
//!
//! `cargo run --release -p shardlock-simulator --example soak -- [TRANSITIONS [FIRST_SEED]]`

use std::error::Error;
use std::time::Instant;

use shardlock_core::Rule;
use shardlock_simulator::swarm::{self, Tally};
use shardlock_simulator::{Dice, Fault};

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |a| a.parse());
    let (transitions, first): (u64, u64) = (argument(1, 100_000_000)?, argument(2, 0)?);
    let (mut tally, start) = (Tally::default(), Instant::now());
    while tally.committed_on_ranks < transitions {
        let seed = first.wrapping_add(tally.runs);
        if let Err(failure) = swarm::run(&mut Dice::seeded(seed), &mut tally) {
            eprintln!("{failure}");
            return Err(format!("seed {seed} breaks a property").into());
        }
    }
    let rules = Rule::ALL.iter().map(|rule| rule.name()).zip(tally.refusals);
    for (name, count) in rules.chain(Fault::ALL.map(Fault::name).into_iter().zip(tally.faults)) {
        println!("{count:>12}  {name}");
    }
    let Tally { runs, committed, committed_on_ranks, recovered, refusals, .. } = tally;
    let refused: u64 = refusals.iter().sum();
    println!("{runs} runs from seed {first} in {:.0?}, and no property broken", start.elapsed());
    println!(
        "{committed_on_ranks} transitions committed by ranks, which are {committed} of whole jobs"
    );
    println!("{refused} refusals, {recovered} recoveries");
    Ok(())
}

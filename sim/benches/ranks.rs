//! The speed of the simulator on 100 steps of PPO, by the number of ranks.
//!
//! `cargo bench -p shardlock-simulator -- [RANKS...]`. It runs on one thread. Where the system
//! tells, it reports that thread's CPU time, which other processes disturb less than the clock.

use std::error::Error;
use std::time::{Duration, Instant};

use shardlock_core::{Transition as T, *};
use shardlock_simulator::Simulator;

const STEPS: usize = 100;

/// The job, and the transitions that the scheduler writes for it.
fn ppo(ranks: u32) -> Result<(Spec, Vec<T>), Box<dyn Error>> {
    let mut spec = Spec::colocated(Pool::new(ranks, Bytes::gib(40)));
    let weights = |gib| Size::split(Bytes::gib(gib) * ranks.into(), ranks);
    let sizes = |gib| Sizes::trained(weights(gib), weights(gib).shard, weights(gib).shard * 2);
    let mut add = |role, gib| spec.add(ModelSpec::new(role, ranks, sizes(gib)));
    let actor = add(Role::Actor, 7)?;
    let critic = add(Role::Critic, 7)?;
    let frozen = [add(Role::Reference, 4)?, add(Role::Reward, 2)?];
    let engine =
        spec.add(ModelSpec::engine(actor, ranks, Sizes::engine(weights(12), Bytes::gib(24))))?;
    let mut cycle = vec![T::sync(actor, engine), T::Generate(engine)];
    cycle.extend(frozen.into_iter().chain([actor, critic]).map(T::forward));
    cycle.extend([critic, actor].into_iter().flat_map(|id| [T::backward(id), T::Step(id)]));

    let mut machine = Machine::new(spec.clone())?;
    let mut scheduler = Scheduler::plan(&machine, &cycle, &PlanOptions::default())?;
    let mut transitions = Vec::new();
    for work in cycle.repeat(STEPS) {
        while transitions.last() != Some(&work) {
            let next = scheduler.next_move(&machine, work).unwrap_or(work);
            machine.apply(next)?;
            transitions.push(next);
        }
        scheduler.done(work);
    }
    Ok((spec, transitions))
}

fn cpu_time() -> Option<Duration> {
    let statistics = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    statistics.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!(
        "ranks  transitions per rank  seconds per run  ns per transition and rank  million a second"
    );
    let asked: Vec<u32> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    for ranks in if asked.is_empty() { vec![1, 8, 64, 256, 1_024, 4_096] } else { asked } {
        let (spec, transitions) = ppo(ranks)?;
        let runs = 2_048_u32.div_ceil(ranks);
        let clock = Instant::now();
        let cpu = cpu_time();
        for seed in 0..runs {
            let mut job = Simulator::new(spec.clone(), Names::default(), seed.into())?;
            transitions.iter().try_for_each(|&transition| job.run(transition))?;
        }
        let spent = cpu_time().zip(cpu).map_or(clock.elapsed(), |(end, start)| end - start);
        let seconds = (spent / runs).as_secs_f64();
        let count = transitions.len();
        let each = seconds * 1e9 / count as f64 / f64::from(ranks);
        println!("{ranks:>5}{count:>22}{seconds:>17.3}{each:>28.0}{:>18.2}", 1e3 / each);
    }
    Ok(())
}

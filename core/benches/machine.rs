//! The cost of checking and of planning, on PPO with five models.
//!
//! `cargo bench -p shardlock-core`. Neither can allocate: the crate is built without `alloc`.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use shardlock_core::Transition as T;
use shardlock_core::*;

/// What the documentation of `Scheduler` promises. Overflowing it aborts the benchmark.
const PLANNING_STACK_BYTES: usize =
    if cfg!(feature = "large-capacities") { 256 << 10 } else { 128 << 10 };

fn ppo(capacity: Bytes) -> Result<(Machine, Vec<T>), SpecError> {
    let mut spec = Spec::colocated(Pool::new(8, capacity));
    spec.host_capacity = Some(Bytes::gib(320));
    let weights = |gib| Size::split(Bytes::gib(gib), 8);
    let sizes = |gib| Sizes::trained(weights(gib), weights(gib).shard, weights(gib).shard * 2);
    let mut add = |role, gib| {
        let mut model = ModelSpec::new(role, 8, sizes(gib));
        model.costs.forward.working = Bytes::gib(6);
        model.costs.backward.working = Bytes::gib(14);
        spec.add(model)
    };
    let actor = add(Role::Actor, 56)?;
    let reference = add(Role::Reference, 28)?;
    let critic = add(Role::Critic, 52)?;
    let reward = add(Role::Reward, 14)?;
    let served = Sizes::engine(weights(100), Bytes(capacity.0 / 10 * 4));
    let engine = spec.add(ModelSpec::engine(actor, 8, served))?;
    let passes = [reward, reference, actor, critic].map(T::forward);
    let updates = [critic, actor].map(|id| [T::backward(id), T::Clip(id), T::Step(id)]).concat();
    let cycle = [&[T::sync(actor, engine), T::Generate(engine)], &passes[..], &updates].concat();
    Ok((Machine::new(spec)?, cycle))
}

/// The median time of one call, over rounds of `calls`.
fn time(calls: u32, mut call: impl FnMut()) -> Duration {
    let round = |_| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        start.elapsed() / calls
    };
    let mut rounds: [Duration; 21] = std::array::from_fn(round);
    rounds.sort();
    rounds[10]
}

fn checking() -> Result<(), Box<dyn Error>> {
    let (mut machine, cycle) = ppo(Bytes::gib(40))?;
    let mut scheduler = Scheduler::plan(&machine, &cycle, &PlanOptions::default())?;
    let mut times = Vec::new();
    for (index, &work) in cycle.repeat(3).iter().enumerate() {
        loop {
            let next = scheduler.next_move(&machine, work).unwrap_or(work);
            if index >= 2 * cycle.len() {
                times.push(time(5_000, || {
                    _ = black_box(&black_box(&machine).check(black_box(next)))
                }));
            }
            machine.apply(next)?;
            if next == work {
                break;
            }
        }
        scheduler.done(work);
    }
    let mean = times.iter().sum::<Duration>() / times.len() as u32;
    let slowest = times.iter().max().ok_or("no transition was timed")?;
    println!(
        "check, over the {} transitions of a step: mean {mean:?}, slowest {slowest:?}",
        times.len()
    );
    Ok(())
}

fn planning() -> Result<(), Box<dyn Error>> {
    let mut slowest = (Duration::ZERO, 0);
    for gib in (30..=100).step_by(2) {
        let (machine, cycle) = ppo(Bytes::gib(gib))?;
        let machine = Box::new(machine); // It is the caller's, and no part of planning's stack.
        let plan = move || {
            Scheduler::plan(&machine, &cycle, &PlanOptions::default()).map(|plan| plan.is_exact())
        };
        let timed = move || (plan(), time(3, || _ = black_box(&plan())));
        let thread = std::thread::Builder::new().stack_size(PLANNING_STACK_BYTES).spawn(timed)?;
        let (is_exact, time) = thread.join().map_err(|_| "planning panicked")?;
        if is_exact == Ok(false) {
            return Err(format!("the search was cut short on a {gib} GiB GPU").into());
        }
        slowest = slowest.max((time, gib));
    }
    println!("plan, on GPUs of 30 to 100 GiB: slowest {:?}, at {} GiB", slowest.0, slowest.1);
    Ok(())
}

/// Beside the plan of whole parts, and the one that a search a hundred times as long finds.
fn planning_in_chunks() -> Result<(), Box<dyn Error>> {
    let (mut slowest, mut worst_excess) = (Duration::ZERO, Bytes::ZERO);
    let (mut whole_bytes, mut bytes) = (Bytes::ZERO, Bytes::ZERO);
    let (mut sizes, mut exact) = (0, 0);
    for gib in (30..=100).step_by(2) {
        let (whole, cycle) = ppo(Bytes::gib(gib))?;
        let mut options = PlanOptions::default();
        let Ok(whole_plan) = Scheduler::plan(&whole, &cycle, &options) else { continue };
        let mut spec = whole.spec().clone();
        spec.pools[0].offload_chunk = Bytes::mib(64);
        let machine = Machine::new(spec)?;
        // Each piece of work takes a second, so moves are hidden too.
        options.microseconds.fill(1_000_000);
        (options.upload_rate, options.download_rate) = (Bytes::gib(25), Bytes::gib(25));
        let plan = std::thread::scope(|scope| {
            let summary = |plan: Scheduler| (plan.traffic().total(), plan.is_exact());
            let (machine, cycle, options) = (&machine, &cycle, &options);
            let plan = move || Scheduler::plan(machine, cycle, options).map(summary);
            let timed = move || (plan(), time(3, || _ = black_box(&plan())));
            let thread = std::thread::Builder::new().stack_size(PLANNING_STACK_BYTES);
            let (plan, time) = thread.spawn_scoped(scope, timed).ok()?.join().ok()?;
            slowest = slowest.max(time);
            plan.ok()
        });
        let (moved, is_exact) = plan.ok_or("planning in chunks failed")?;
        options.nodes_max *= 100;
        let best = Scheduler::plan(&machine, &cycle, &options)?;
        worst_excess = worst_excess.max(moved - best.traffic().total());
        whole_bytes += whole_plan.traffic().total();
        bytes += moved;
        sizes += 1;
        exact += u32::from(is_exact);
    }
    println!(
        "plan in chunks of 64 MiB, with hidden moves: slowest {slowest:?}; exact at {exact} of {sizes} \
         sizes, and at most {worst_excess} above the longer search; moves {}% of what whole parts do",
        bytes.0 * 100 / whole_bytes.0
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("machine: {} bytes", size_of::<Machine>());
    checking()?;
    planning()?;
    planning_in_chunks()
}

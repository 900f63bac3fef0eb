//! A toy trainer with an allocator of its own, guarded by `shardlock-core` alone.
//!
//! Its "GPU" is a few vectors under a hard limit, too small for an actor, its optimizer and an
//! engine at once. The loop names its work, and holds no placement code.
//!
//! Run it with `cargo run -p shardlock-core --example toy_trainer`.

use std::collections::BTreeMap;
use std::error::Error;

use shardlock_core::*;

const CARD: Bytes = Bytes(5_000);
const WEIGHTS: Bytes = Bytes(1_000);

/// Where the bytes are. It knows nothing of the rules: it only does what a ticket says.
#[derive(Default)]
struct Memory {
    card: BTreeMap<PartId, Vec<u8>>,
    host: BTreeMap<PartId, Vec<u8>>,
}

impl Memory {
    fn used(&self) -> Bytes {
        Bytes(self.card.values().map(|buffer| buffer.len() as u64).sum())
    }

    fn carry_out(&mut self, spec: &Spec, effects: &Effects) -> Result<(), &'static str> {
        for change in effects.changes() {
            let id = change.part;
            let size = spec.model(id.model).ok_or("no such model")?.size(id.part).shard;
            let fresh = || vec![0; size.0 as usize];
            if change.takes_card() {
                if self.used() + size > CARD {
                    return Err("out of memory");
                }
                self.card.insert(id, self.host.get(&id).cloned().unwrap_or_else(fresh));
            }
            if change.to.host.is_none() {
                self.host.remove(&id);
            } else if change.from.host.is_none() {
                self.host.insert(id, self.card.get(&id).cloned().unwrap_or_else(fresh));
            }
            if change.frees_card() {
                self.card.remove(&id);
            }
        }
        self.compute(effects.transition()).ok_or("a tensor is not on the GPU")
    }

    /// A step adds one to every weight, and a sync copies them.
    fn compute(&mut self, transition: Transition) -> Option<()> {
        if let Transition::Step(model) = transition {
            self.card.get_mut(&model.part(Part::Weights))?.iter_mut().for_each(|w| *w += 1);
        } else if let Transition::Sync { from, to, .. } = transition {
            let weights = self.card.get(&from.part(Part::Weights))?.clone();
            *self.card.get_mut(&to.part(Part::Weights))? = weights;
        }
        Some(())
    }
}

/// The whole protocol: begin, carry out, and commit with what the allocator measured.
fn run(machine: &mut Machine, memory: &mut Memory, next: Transition) -> Result<(), Box<dyn Error>> {
    let ticket = machine.begin(next)?;
    let before = memory.used();
    if let Err(fault) = memory.carry_out(machine.spec(), ticket.effects()) {
        machine.fail(ticket)?;
        return Err(fault.into());
    }
    Ok(machine.commit(ticket, Observed::Card { pool: PoolId(0), before, after: memory.used() })?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let weights = Size::split(WEIGHTS, 1);
    let sizes = Sizes::trained(weights, WEIGHTS, WEIGHTS * 2);
    let mut spec = Spec::colocated(Pool::new(1, CARD));
    let actor = spec.add(ModelSpec::new(Role::Actor, 1, sizes))?;
    let engine = spec.add(ModelSpec::engine(actor, 1, Sizes::engine(weights, WEIGHTS * 3)))?;
    let mut names = Names::default();
    names.add_model("actor")?;
    names.add_model("rollout")?;

    let mut machine = Machine::new(spec)?;
    let mut memory = Memory::default();
    let generate = Transition::Generate(engine);
    let cycle = [
        Transition::sync(actor, engine),
        generate,
        Transition::backward(actor),
        Transition::Step(actor),
    ];
    let mut scheduler = Scheduler::plan(&machine, &cycle, &PlanOptions::default())?;
    for step in 1..=3 {
        for work in cycle {
            while let Some(next) = scheduler.next_move(&machine, work) {
                run(&mut machine, &mut memory, next)?;
                println!("step {step}:   {}", names.show(&next));
            }
            run(&mut machine, &mut memory, work)?;
            scheduler.done(work);
            println!("step {step}: {}, with {} on the GPU", names.show(&work), memory.used());
        }
    }

    // Now forget the sync. Without the machine, this would generate garbage and say nothing.
    while let Some(next) = scheduler.next_move(&machine, generate) {
        run(&mut machine, &mut memory, next)?;
    }
    let refusal = machine.check(generate).err().ok_or("the missing sync went unnoticed")?;
    println!("refused as {}: {}", refusal.rule, names.show(&refusal));
    Ok(())
}

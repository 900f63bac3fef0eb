//! The single changes that can be made to the moves of a schedule.

use shardlock_core::{Allocator, Op, Part, Spec, Target, Transition};
use shardlock_job::{Schedule, Section};

/// One change. Positions are in the list as the changes before it have left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "fields are described with their variant")]
pub enum Variation {
    /// The move at `at` is left out.
    Drop { section: Section, at: usize },
    /// The move at `at` is taken out, and put back at `to` among what remains.
    Shift { section: Section, at: usize, to: usize },
    /// `transition` comes in at `at`.
    Insert { section: Section, at: usize, transition: Transition },
}

impl Variation {
    /// Makes this change. One that does not fit `schedule` does nothing.
    pub fn apply(self, schedule: &mut Schedule) {
        let (Self::Drop { section, at }
        | Self::Shift { section, at, .. }
        | Self::Insert { section, at, .. }) = self;
        let ops = schedule.ops_mut(section);
        match self {
            Self::Drop { .. } if at < ops.len() => _ = ops.remove(at),
            Self::Shift { to, .. } if at.max(to) < ops.len() => {
                let op = ops.remove(at);
                ops.insert(to, op);
            }
            Self::Insert { transition, .. } if at <= ops.len() => {
                ops.insert(at, Op::Do(transition))
            }
            _ => {}
        }
    }
}

/// Every change to `schedule`: drops, then shifts, then insertions of each of `moves`.
pub(super) fn variations(schedule: &Schedule, moves: &[Transition]) -> [Vec<Variation>; 3] {
    let [mut drops, mut shifts, mut inserts] = [const { Vec::new() }; 3];
    for section in [Section::Step, Section::Init] {
        let ops = schedule.ops(section);
        for at in (0..ops.len()).filter(|&at| matches!(ops[at], Op::Do(t) if is_varied(t))) {
            drops.push(Variation::Drop { section, at });
            let places = (0..ops.len()).filter(|&to| to != at);
            shifts.extend(places.map(|to| Variation::Shift { section, at, to }));
        }
        for at in 0..=ops.len() {
            inserts.extend(moves.iter().map(|&transition| Variation::Insert {
                section,
                at,
                transition,
            }));
        }
    }
    [drops, shifts, inserts]
}

/// The moves that may be inserted.
pub(super) fn vocabulary(spec: &Spec) -> Vec<Transition> {
    let mut moves = Vec::new();
    for (id, model) in spec.each_model() {
        if model.is_engine() {
            moves.extend([false, true].map(|deep| Transition::Sleep { engine: id, deep }));
            moves.extend([Part::Weights, Part::Kv].map(|part| Transition::wake(id.part(part))));
            continue;
        }
        let optimizer = model.role.is_trained().then(|| id.part(Part::Optimizer).into());
        for target in [Some(Target::from(id)), optimizer].into_iter().flatten() {
            moves.extend([Transition::offload(target), Transition::onload(target)]);
        }
        moves.extend([Transition::Shard(id), Transition::Gather(id), Transition::Reshard(id)]);
    }
    let caches = spec.pools.iter().any(|pool| pool.allocator == Allocator::Caching);
    moves.extend(caches.then_some(Transition::Trim));
    moves
}

/// The offload and sharding moves. Work, and what makes a model in the first place, stay put.
fn is_varied(transition: Transition) -> bool {
    use Transition::*;
    matches!(
        transition,
        Onload { .. }
            | Offload { .. }
            | Sleep { .. }
            | Wake { .. }
            | Discard(_)
            | Wait(_)
            | Trim
            | Shard(_)
            | Gather(_)
            | Reshard(_)
    )
}

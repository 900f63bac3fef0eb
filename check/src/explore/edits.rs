//! The single changes that can be made to the moves of a schedule.

use shardlock_core::{Allocator, Op, Part, Spec, Target, Transition};
use shardlock_job::{Schedule, Section};
use shardlock_simulator::ChoiceSource;

/// One change. Positions are in the list as the changes before it have left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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

#[derive(Clone, Copy)]
enum Kind {
    Drop,
    Shift,
    Insert,
}

const KINDS: [Kind; 3] = [Kind::Drop, Kind::Shift, Kind::Insert];

/// Every change to one schedule. They are numbered and not listed, since their count is the square
/// of its length.
pub(super) struct Variations<'a> {
    lists: [List; 2],
    insertable: &'a [Transition],
}

struct List {
    section: Section,
    length: usize,
    /// The positions of the moves that may be dropped or shifted.
    varied: Vec<usize>,
}

impl<'a> Variations<'a> {
    pub(super) fn of(schedule: &Schedule, insertable: &'a [Transition]) -> Self {
        let lists = [Section::Step, Section::Init].map(|section| {
            let ops = schedule.ops(section);
            let varied = (0..ops.len()).filter(|&at| matches!(ops[at], Op::Do(t) if is_varied(t)));
            List { section, length: ops.len(), varied: varied.collect() }
        });
        Self { lists, insertable }
    }

    /// Drops, then shifts, then insertions.
    pub(super) fn all(&self) -> impl Iterator<Item = Variation> {
        KINDS.into_iter().flat_map(move |kind| (0..).map_while(move |index| self.nth(kind, index)))
    }

    /// The three kinds are drawn equally often, though insertions far outnumber the rest.
    pub(super) fn draw(&self, choices: &mut ChoiceSource) -> Option<Variation> {
        let total = |kind| self.lists.iter().map(|list| self.count(kind, list)).sum::<usize>();
        let kind = choices.among(KINDS.into_iter().filter(|&kind| total(kind) > 0))?;
        self.nth(kind, choices.below(total(kind) as u64) as usize)
    }

    fn count(&self, kind: Kind, list: &List) -> usize {
        match kind {
            Kind::Drop => list.varied.len(),
            Kind::Shift => list.varied.len() * list.length.saturating_sub(1),
            Kind::Insert => (list.length + 1) * self.insertable.len(),
        }
    }

    fn nth(&self, kind: Kind, index: usize) -> Option<Variation> {
        let [first, second] = &self.lists;
        let past_first = index.checked_sub(self.count(kind, first));
        let (list, index) = past_first.map_or((first, index), |index| (second, index));
        let section = list.section;
        (index < self.count(kind, list)).then(|| match kind {
            Kind::Drop => Variation::Drop { section, at: list.varied[index] },
            Kind::Shift => {
                let others = list.length - 1;
                let at = list.varied[index / others];
                let other = index % others;
                // Its own position is not among the places that it can go to.
                let to = if other < at { other } else { other + 1 };
                Variation::Shift { section, at, to }
            }
            Kind::Insert => {
                let moves = self.insertable.len();
                let transition = self.insertable[index % moves];
                Variation::Insert { section, at: index / moves, transition }
            }
        })
    }
}

/// The moves that may be inserted.
pub(super) fn vocabulary(spec: &Spec) -> Vec<Transition> {
    let mut moves = Vec::new();
    for (id, model) in spec.each_model() {
        if model.is_engine() {
            moves.extend([false, true].map(|deep| Transition::Sleep { engine: id, deep }));
            moves.extend([Part::Weights, Part::Kv].map(|part| Transition::wake(id.part(part))));
            // With an engine that forgives a redundant move, one part alone adds little to find.
            if model.strict_moves {
                let release = |part| Transition::Release { part: id.part(part), deep: false };
                moves.extend([Part::Weights, Part::Kv].map(release));
            }
            if model.max_lag > 0 {
                moves.extend([Transition::Wait(Some(id.into())), Transition::Abort(id)]);
            }
            continue;
        }
        if model.backups > 0 && model.swaps_into.is_none() {
            moves.extend([Transition::Backup(id), Transition::Pause(id), Transition::Unpause(id)]);
        }
        let optimizer = model.role.is_trained().then(|| id.part(Part::Optimizer).into());
        for target in [Some(Target::from(id)), optimizer].into_iter().flatten() {
            moves.extend([Transition::offload(target), Transition::onload(target)]);
        }
        for part in [Part::Weights, Part::Optimizer].map(|part| id.part(part)) {
            if model.parts().any(|it| it == part.part) && spec.moves_in_chunks(part) {
                moves.push(Transition::OffloadChunks { part, chunks: 1, asynchronous: false });
            }
        }
        moves.extend([Transition::Shard(id), Transition::Gather(id), Transition::Reshard(id)]);
    }
    let caches = spec.pools.iter().any(|pool| pool.allocator == Allocator::Caching);
    if caches {
        moves.push(Transition::Trim);
    }
    moves
}

/// The offload and sharding moves. Work, and what makes a model in the first place, stay put.
fn is_varied(transition: Transition) -> bool {
    use Transition::*;
    matches!(
        transition,
        Onload { .. }
            | Offload { .. }
            | OffloadChunks { .. }
            | Sleep { .. }
            | Release { .. }
            | Wake { .. }
            | Abort(_)
            | Backup(_)
            | Pause(_)
            | Unpause(_)
            | Discard(_)
            | Wait(_)
            | Trim
            | Shard(_)
            | Gather(_)
            | Reshard(_)
    )
}

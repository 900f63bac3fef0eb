//! The edits worth trying for each rule. None of them drops work: only moves are ever removed.

use shardlock_core::Transition as T;
use shardlock_core::{AdapterChoice, Allocator, Facts, HostCopy, Machine, ModelId, Part, PartId};
use shardlock_core::{Block, Op, Placement, Rule, SaveMode, after_block};
use shardlock_job::Section;

use super::{Candidate, Position, transition};
use crate::check::search::Refused;
use crate::check::{Finding, Holder};

pub(super) fn mend(candidate: &Candidate, breach: &Refused) -> impl Iterator<Item = Candidate> {
    let Finding { mark, violation, .. } = breach.finding;
    let (section, refused) = (mark.section(), mark.transition);
    // A move that a loop needs is best made once, ahead of it.
    let places = loops_around(candidate.schedule.ops(section), mark.at).chain([mark.at]);
    let candidates = places.flat_map(move |at| {
        let site = Site { candidate, machine: &breach.machine, here: (section, at), refused };
        match (violation.rule, violation.part) {
            (Rule::GpuOverBudget, None) => site.make_room(&breach.finding),
            (Rule::HostOverBudget, _) => site.spare_the_host(),
            (rule, Some(part)) => site.mend_part(rule, part),
            _ => Vec::new(),
        }
    });
    candidates.flatten()
}

/// Where each `repeat` that holds the op at `at` begins, outermost first.
fn loops_around(ops: &[Op], at: usize) -> impl Iterator<Item = usize> {
    (0..at).filter(move |&begin| {
        matches!(ops.get(begin), Some(Op::Begin(Block::Repeat(_))))
            && after_block(ops, begin).is_ok_and(|end| end > at)
    })
}

/// The place of a breach.
struct Site<'a> {
    candidate: &'a Candidate,
    machine: &'a Machine,
    here: Position,
    refused: T,
}

impl Site<'_> {
    fn mend_part(&self, rule: Rule, part: PartId) -> Vec<Option<Candidate>> {
        let (model, spec) = (part.model, self.machine.spec());
        let served = spec.model(model).and_then(|engine| engine.serves);
        match (rule, self.refused) {
            (Rule::UnshardedReload, _) => vec![self.replace(&[]), self.replace(&[T::Shard(model)])],
            (Rule::IllegalTransition, T::Shard(_)) => {
                vec![self.replace(&[]), self.replace(&[T::onload(model)])]
            }
            (Rule::IllegalTransition, T::Onload { .. }) if served.is_some() => {
                vec![self.replace(&[T::wake(model)])]
            }
            (Rule::IllegalTransition, T::Offload { .. }) if served.is_some() => {
                vec![self.replace(&[sleep(model, false)])]
            }
            (Rule::IllegalTransition, T::Onload { .. } | T::Sleep { .. } | T::Wake { .. }) => {
                [self.bring(part), vec![self.replace(&[])]].concat()
            }
            (Rule::ModeConflict | Rule::WrongAdapter, T::Sync { from, to, mut options }) => {
                options.only_adapter = false;
                vec![self.replace(&[T::Sync { from, to, options }])]
            }
            (Rule::DoubleSleep, T::Wake { .. }) => {
                let sleep = sleep(model, false);
                vec![
                    self.replace(&[]),
                    self.after_last(T::Generate(model), sleep),
                    self.insert(&[sleep]),
                ]
            }
            (
                Rule::IllegalTransition | Rule::ModeConflict | Rule::DoubleSleep | Rule::WrongRole,
                _,
            ) => vec![self.replace(&[])],
            (Rule::WrongAdapter, _) if self.machine.check(T::Unmerge(model)).is_ok() => {
                vec![self.insert(&[T::Unmerge(model)])]
            }
            (Rule::WrongAdapter, T::Backward { .. }) => vec![self.replace(&[T::backward(model)])],
            (Rule::WrongAdapter, T::Forward { purpose, .. }) => {
                let named = (0..spec.model(model).map_or(0, |m| m.adapters.len() as u8))
                    .map(|index| AdapterChoice::Named(shardlock_core::AdapterId(index)));
                let choices = named.chain([AdapterChoice::Off]);
                choices
                    .map(|adapter| self.replace(&[T::Forward { model, adapter, purpose }]))
                    .collect()
            }
            (Rule::CopyInFlight | Rule::SaveInFlight, _) => {
                vec![self.insert(&[T::Wait(Some(spec.target(part)))])]
            }
            (Rule::LeftGathered, _) => vec![self.insert(&[T::Reshard(model)])],
            (Rule::NotResident, _) => self.bring(part),
            (Rule::UndefinedWeights, _) if self.machine.version(part).is_some() => {
                vec![self.insert(&[T::RebuildBuffers(model)])]
            }
            (Rule::UndefinedWeights | Rule::StaleRollout, _) => match served {
                Some(actor) => vec![self.insert(&[T::sync(actor, model)])],
                None => vec![self.after_last(T::Shard(model), T::Fill(model))],
            },
            (Rule::BrokenTie, _) => vec![self.after_last(T::Shard(model), T::Tie(model))],
            (Rule::LostUpdate, T::Discard(target)) => {
                vec![self.replace(&[T::offload(target)]), self.replace(&[])]
            }
            (Rule::LostUpdate, _) => vec![self.replace(&[]), self.insert(&[T::Resume(model)])],
            (Rule::StaleKv, _) => [
                self.rewrite(|t| match t {
                    T::Sync { from, to, mut options } if options.keep_kv => {
                        options.keep_kv = false;
                        Some(T::Sync { from, to, options })
                    }
                    _ => None,
                }),
                vec![self.insert(&[sleep(model, false), T::wake(model)])],
            ]
            .concat(),
            (Rule::StaleOptimizer, _) => {
                vec![self.moved_after(T::BuildOptimizer(model), T::Shard(model))]
            }
            (Rule::StepOrder, _) if part.part == Part::Optimizer => {
                vec![self.append_to_init(&[T::BuildOptimizer(model)])]
            }
            (Rule::StepOrder, _) if self.machine.check(T::Clip(model)).is_ok() => {
                vec![self.insert(&[T::Clip(model)])]
            }
            (Rule::StepOrder, _) if self.machine.part(part).exists() => self.rewrite(|t| match t {
                T::Backward { model, adapter, defer: true } => {
                    Some(T::Backward { model, adapter, defer: false })
                }
                _ => None,
            }),
            (Rule::StepOrder, _) => vec![self.insert(&[T::backward(model)])],
            (Rule::PhaseOrder, pass) => {
                let engines = spec.each_model().filter(|(_, model)| model.is_engine());
                engines.map(|(engine, _)| self.moved_after(pass, T::Generate(engine))).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The moves that put `part` on the card from wherever it is.
    fn bring(&self, part: PartId) -> Vec<Option<Candidate>> {
        let (model, spec) = (part.model, self.machine.spec());
        if spec.model(model).is_some_and(|model| model.is_engine()) {
            let start = T::Start { engine: model, dummy: false };
            return match self.machine.check(start).map_err(|violation| violation.rule) {
                Err(Rule::IllegalTransition) => {
                    vec![self.insert(&[T::wake(part)]), self.insert(&[T::wake(model)])]
                }
                _ => vec![self.append_to_init(&[start])],
            };
        }
        match self.machine.part(part).placement() {
            Placement::Meta => vec![self.append_to_init(&[T::load(model), T::Shard(model)])],
            Placement::Cpu(HostCopy::Shard) => vec![self.insert(&[T::onload(spec.target(part))])],
            _ => vec![self.append_to_init(&[T::Shard(model)])],
        }
    }

    /// Gets rid of each holder in turn that the refused transition does not use.
    fn make_room(&self, finding: &Finding) -> Vec<Option<Candidate>> {
        let (Facts::Budget { pool, .. }, spec) = (finding.violation.facts, self.machine.spec())
        else {
            return Vec::new();
        };
        let caches =
            spec.pools.get(pool.index()).is_some_and(|pool| pool.allocator == Allocator::Caching);
        let effects = self.machine.unbounded().check(self.refused);
        let is_used = |model, part: Option<Part>| {
            let mut changes = effects.iter().flat_map(|effects| effects.changes());
            changes.any(|c| c.part.model == model && part.is_none_or(|part| part == c.part.part))
        };
        let is_engine = |model| spec.model(model).is_some_and(|model| model.is_engine());
        let trim = (caches && self.refused.model().is_some_and(is_engine)).then_some(T::Trim);
        let mut candidates = Vec::new();
        for share in finding.shares.iter().take(5) {
            match share.holder {
                Holder::Lasting(shardlock_core::Holder::Cache) => {
                    candidates.push(self.insert(&[T::Trim]))
                }
                Holder::Lasting(shardlock_core::Holder::Part(id)) if is_engine(id.model) => {
                    candidates.push(
                        self.insert(&[sleep(id.model, false)]).filter(|_| !is_used(id.model, None)),
                    );
                }
                Holder::Lasting(shardlock_core::Holder::Part(id))
                    if !is_used(id.model, Some(id.part)) =>
                {
                    let moves: Vec<T> =
                        [T::offload(spec.target(id))].into_iter().chain(trim).collect();
                    candidates.push(self.insert(&moves));
                }
                _ => {}
            }
        }
        // The KV pool can wait until generation needs it, and so can a part that is onloaded early.
        match self.refused {
            T::Wake { target, .. } if target.part.is_none() => {
                candidates.push(self.replace(&[T::wake(target.model.part(Part::Weights))]));
            }
            T::Onload { .. } | T::Wake { .. } => candidates.push(self.replace(&[])),
            _ => {}
        }
        candidates
    }

    fn spare_the_host(&self) -> Vec<Option<Candidate>> {
        self.rewrite(|t| match t {
            T::Load { model, by: HostCopy::Whole } => Some(T::load(model)),
            T::Load { model, by: HostCopy::WholePerGroup } => {
                Some(T::Load { model, by: HostCopy::Shard })
            }
            T::Sleep { engine, deep: false } => Some(sleep(engine, true)),
            T::Onload { target, asynchronous, keep_host: None | Some(true) } => {
                Some(T::Onload { target, asynchronous, keep_host: Some(false) })
            }
            T::Wake { target, keep_host: None | Some(true) } if target.part != Some(Part::Kv) => {
                Some(T::Wake { target, keep_host: Some(false) })
            }
            T::Save { model, mode: SaveMode::Staged } => {
                Some(T::Save { model, mode: SaveMode::Blocking })
            }
            _ => None,
        })
    }

    fn insert(&self, new: &[T]) -> Option<Candidate> {
        Some(self.candidate.clone().splice(self.here, 0, new))
    }

    /// Puts `new` in place of the refused transition, unless a scope made it, or work would be lost.
    fn replace(&self, new: &[T]) -> Option<Candidate> {
        self.own_place()?;
        let keeps_work = !new.is_empty() || self.refused.phase(self.machine.spec()).is_none();
        keeps_work.then(|| self.candidate.clone().splice(self.here, 1, new))
    }

    /// `here`, if the refused transition is written there.
    fn own_place(&self) -> Option<Position> {
        self.transitions().any(|found| found == (self.here, self.refused)).then_some(self.here)
    }

    /// Inserts into init, as late as still comes before the breach.
    fn append_to_init(&self, new: &[T]) -> Option<Candidate> {
        let end = (Section::Init, self.candidate.schedule.init.len());
        Some(self.candidate.clone().splice(self.here.min(end), 0, new))
    }

    fn after_last(&self, anchor: T, new: T) -> Option<Candidate> {
        let (section, at) = self.last(anchor)?;
        Some(self.candidate.clone().splice((section, at + 1), 0, &[new]))
    }

    fn moved_after(&self, moved: T, anchor: T) -> Option<Candidate> {
        let old = if moved == self.refused { self.own_place()? } else { self.last(moved)? };
        let without = self.candidate.clone().splice(old, 1, &[]);
        Site { candidate: &without, ..*self }.after_last(anchor, moved)
    }

    /// One candidate for each transition that `new` has another form of.
    fn rewrite(&self, new: impl Fn(T) -> Option<T>) -> Vec<Option<Candidate>> {
        let rewritten = self.transitions().filter_map(|(place, old)| Some((place, new(old)?)));
        rewritten
            .take(32)
            .map(|(place, new)| Some(self.candidate.clone().splice(place, 1, &[new])))
            .collect()
    }

    fn last(&self, wanted: T) -> Option<Position> {
        self.transitions().filter(|&(_, found)| found == wanted).map(|(place, _)| place).last()
    }

    fn transitions(&self) -> impl Iterator<Item = (Position, T)> {
        [Section::Init, Section::Step].into_iter().flat_map(|section| {
            let ops = self.candidate.schedule.ops(section).iter().enumerate();
            ops.filter_map(move |(at, op)| Some(((section, at), transition(op)?)))
        })
    }
}

fn sleep(engine: ModelId, deep: bool) -> T {
    T::Sleep { engine, deep }
}

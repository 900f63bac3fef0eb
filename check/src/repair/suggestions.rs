//! The edits worth trying for each rule. None of them drops work: only moves are ever removed.

use shardlock_core::Transition as T;
use shardlock_core::{
    AdapterChoice, AdapterId, Allocator, Block, Contents, Facts, Holder, HostCopy,
};
use shardlock_core::{ModelId, Op, Part, PartId, Placement, Rule, SaveMode, after_block};

use super::Candidate;
use super::site::{Site, Suggestions};
use crate::check::search::Refused;
use crate::{Finding, PeakHolder};

/// How many of the largest holders are tried when a GPU overflows.
const HOLDERS_TRIED: usize = 5;

pub(super) fn suggest(candidate: &Candidate, refused: &Refused) -> Vec<Candidate> {
    let Refused { finding, machine } = refused;
    let mark = finding.mark;
    let section = mark.section();
    let mut suggestions = Vec::new();
    // A move that a loop needs is best made once, ahead of it.
    for at in loops_around(candidate.schedule.ops(section), mark.at).chain([mark.at]) {
        let site = Site { candidate, machine, here: (section, at), refused: mark.transition };
        suggestions.extend(site.for_rule(finding).into_iter().flatten());
    }
    suggestions
}

/// Where each `repeat` that holds the op at `at` begins, outermost first.
fn loops_around(ops: &[Op], at: usize) -> impl Iterator<Item = usize> {
    (0..at).filter(move |&begin| {
        matches!(ops.get(begin), Some(Op::Begin(Block::Repeat(_))))
            && after_block(ops, begin).is_ok_and(|end| end > at)
    })
}

impl Site<'_> {
    fn for_rule(&self, finding: &Finding) -> Suggestions {
        let rule = finding.violation.rule;
        match rule {
            // Only a change of settings makes an engine fit its share.
            _ if finding.violation.exceeds_engine_share() => return Vec::new(),
            Rule::GpuOverBudget => return self.gpu_over_budget(finding),
            Rule::HostOverBudget => return self.host_over_budget(),
            _ => {}
        }
        let Some(part) = finding.violation.part else { return Vec::new() };
        let model = part.model;
        match rule {
            Rule::UnshardedReload => vec![self.replace(&[]), self.replace(&[T::Shard(model)])],
            Rule::IllegalTransition => self.illegal_transition(part),
            // Another model is in the buffer that the refused weights swap into.
            Rule::ModeConflict if self.refused.model() != Some(model) => {
                vec![self.insert(&[T::offload(model)])]
            }
            Rule::ModeConflict if matches!(self.refused, T::OffloadChunks { .. }) => {
                vec![
                    self.replace(&[T::offload(self.machine.spec().target(part))]),
                    self.replace(&[]),
                ]
            }
            Rule::ModeConflict => self.with_whole_sync().unwrap_or_else(|| vec![self.replace(&[])]),
            Rule::WrongAdapter => {
                self.with_whole_sync().unwrap_or_else(|| self.wrong_adapter(model))
            }
            Rule::WrongRole => vec![self.replace(&[])],
            Rule::DoubleSleep => self.double_sleep(model),
            Rule::RedundantMove => self.redundant_move(part),
            // An `abort` would lose the batch.
            Rule::GenerationInFlight => vec![self.insert(&[T::Wait(Some(model.into()))])],
            Rule::PausedTrainer => self.paused_trainer(model),
            Rule::StaleBackup => self.stale_backup(part),
            Rule::CopyInFlight | Rule::SaveInFlight => {
                vec![self.insert(&[T::Wait(Some(self.machine.spec().target(part)))])]
            }
            Rule::LeftGathered => vec![self.insert(&[T::Reshard(model)])],
            Rule::NotResident => self.bring_to_gpu(part),
            Rule::UndefinedWeights if self.machine.version(part).is_some() => {
                vec![self.insert(&[T::RebuildBuffers(model)])]
            }
            Rule::StaleRollout if matches!(self.refused, T::Wait(_)) => self.stale_batch(model),
            Rule::UndefinedWeights | Rule::StaleRollout => vec![self.write_weights(model)],
            Rule::BrokenTie => vec![self.after_last(T::Shard(model), T::Tie(model))],
            Rule::LostUpdate => self.lost_update(part),
            Rule::StaleKv => self.stale_kv(model),
            Rule::StaleOptimizer => {
                vec![self.moved_after(T::BuildOptimizer(model), T::Shard(model))]
            }
            Rule::StepOrder => self.step_order(part),
            Rule::PhaseOrder => self.phase_order(),
            _ => Vec::new(),
        }
    }

    fn is_engine(&self, model: ModelId) -> bool {
        self.machine.spec().model(model).is_some_and(|model| model.is_engine())
    }

    fn illegal_transition(&self, part: PartId) -> Suggestions {
        let model = part.model;
        match self.refused {
            T::Shard(_) => vec![self.replace(&[]), self.replace(&[T::onload(model)])],
            T::Onload { .. } if self.is_engine(model) => vec![self.replace(&[T::wake(model)])],
            T::Offload { .. } | T::OffloadChunks { .. } if self.is_engine(model) => {
                vec![self.replace(&[light_sleep(model)])]
            }
            T::Onload { .. } | T::Sleep { .. } | T::Release { .. } | T::Wake { .. } => {
                let mut suggestions = self.bring_to_gpu(part);
                suggestions.push(self.replace(&[]));
                suggestions
            }
            _ => vec![self.replace(&[])],
        }
    }

    /// If a sync was refused, one that sends more than the adapter.
    fn with_whole_sync(&self) -> Option<Suggestions> {
        let T::Sync { from, to, mut options } = self.refused else { return None };
        options.only_adapter = false;
        Some(vec![self.replace(&[T::Sync { from, to, options }])])
    }

    fn wrong_adapter(&self, model: ModelId) -> Suggestions {
        if self.machine.is_merged(model) && !self.is_engine(model) {
            return vec![self.insert(&[T::Unmerge(model)])];
        }
        match self.refused {
            T::Backward { .. } => vec![self.replace(&[T::backward(model)])],
            T::Forward { purpose, .. } => {
                let count = self.machine.spec().model(model).map_or(0, |it| it.adapters.len());
                let named = (0..count as u8).map(|index| AdapterChoice::Named(AdapterId(index)));
                let choices = named.chain([AdapterChoice::Off]);
                choices
                    .map(|adapter| self.replace(&[T::Forward { model, adapter, purpose }]))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    fn double_sleep(&self, engine: ModelId) -> Suggestions {
        let mut suggestions = vec![self.replace(&[])];
        if matches!(self.refused, T::Wake { .. }) {
            suggestions.push(self.after_last(T::Generate(engine), light_sleep(engine)));
            suggestions.push(self.insert(&[light_sleep(engine)]));
        }
        suggestions
    }

    /// A move of a whole engine can name only the part that has yet to move.
    fn redundant_move(&self, moved: PartId) -> Suggestions {
        let engine = moved.model;
        let other = engine.part(if moved.part == Part::Kv { Part::Weights } else { Part::Kv });
        let narrowed = match self.refused {
            T::Sleep { deep, .. } => self.replace(&[T::Release { part: other, deep }]),
            T::Wake { target, keep_host } if target.part.is_none() => {
                self.replace(&[T::Wake { target: other.into(), keep_host }])
            }
            _ => None,
        };
        let mut suggestions = vec![narrowed];
        suggestions.extend(self.double_sleep(engine));
        suggestions
    }

    fn paused_trainer(&self, model: ModelId) -> Suggestions {
        let owner = self.machine.spec().model(model).and_then(|it| it.swaps_into).unwrap_or(model);
        let mut suggestions = Vec::new();
        if let T::Sync { from, to, mut options } = self.refused {
            options.via_host = true;
            suggestions.push(self.replace(&[T::Sync { from, to, options }]));
        }
        suggestions.push(self.insert(&[T::Unpause(owner)]));
        suggestions.push(self.replace(&[T::Unpause(owner), self.refused, T::Pause(owner)]));
        suggestions
    }

    fn stale_backup(&self, part: PartId) -> Suggestions {
        if part.part == Part::Grads {
            return vec![self.moved_after(self.refused, T::Step(part.model))];
        }
        vec![self.insert(&[T::Backup(part.model)])]
    }

    /// A batch that has aged in flight needs newer weights, or has to arrive before the update.
    fn stale_batch(&self, engine: ModelId) -> Suggestions {
        let actor = self.machine.spec().model(engine).and_then(|engine| engine.serves);
        let sync = actor.and_then(|actor| self.after_last(self.refused, T::sync(actor, engine)));
        vec![sync, self.moved_after(self.refused, T::GenerateAsync(engine))]
    }

    /// A rollout engine gets its weights from its actor, and any other model from its source.
    fn write_weights(&self, model: ModelId) -> Option<Candidate> {
        match self.machine.spec().model(model)?.serves {
            Some(actor) => self.insert(&[T::sync(actor, model)]),
            None if self.is_engine(model) => {
                self.insert(&[T::Reload { engine: model, checkpoint: false }])
            }
            None => self.after_last(T::Shard(model), T::Fill(model)),
        }
    }

    fn lost_update(&self, part: PartId) -> Suggestions {
        let model = part.model;
        if let T::Discard(target) = self.refused {
            return vec![self.replace(&[T::offload(target)]), self.replace(&[])];
        }
        let mut suggestions = vec![self.replace(&[]), self.insert(&[T::Resume(model)])];
        if part.part == Part::Optimizer {
            // A resume reads the optimizer's state only once there is an optimizer. Giving that
            // state up comes last, since it changes how the model trains.
            suggestions.push(self.after_last(T::BuildOptimizer(model), T::Resume(model)));
            suggestions.push(self.after_last(T::Resume(model), T::ResetOptimizer(model)));
        }
        suggestions
    }

    fn stale_kv(&self, engine: ModelId) -> Suggestions {
        let mut suggestions = self.rewrite(|transition| match transition {
            T::Sync { from, to, mut options } if options.keep_kv => {
                options.keep_kv = false;
                Some(T::Sync { from, to, options })
            }
            _ => None,
        });
        suggestions.push(self.insert(&[light_sleep(engine), T::wake(engine)]));
        suggestions
    }

    fn step_order(&self, part: PartId) -> Suggestions {
        let model = part.model;
        if part.part == Part::Optimizer {
            return vec![self.append_to_init(&[T::BuildOptimizer(model)])];
        }
        if self.machine.check(T::Clip(model)).is_ok() {
            return vec![self.insert(&[T::Clip(model)])];
        }
        let gradients = self.machine.part(part);
        if !gradients.exists() || gradients.contents == Contents::Source {
            return vec![self.insert(&[T::backward(model)])];
        }
        // The gradients have not been reduced, or are from before a resume.
        let mut suggestions = self.rewrite(|transition| match transition {
            T::Backward { model, adapter, defer: true } => {
                Some(T::Backward { model, adapter, defer: false })
            }
            _ => None,
        });
        suggestions.push(self.after_last(T::Resume(model), T::Discard(part.into())));
        suggestions
    }

    fn phase_order(&self) -> Suggestions {
        let engines = self.machine.spec().each_model().filter(|(_, model)| model.serves.is_some());
        engines.map(|(engine, _)| self.moved_after(self.refused, T::Generate(engine))).collect()
    }

    /// The moves that put `part` on the GPU from wherever it is.
    fn bring_to_gpu(&self, part: PartId) -> Suggestions {
        let model = part.model;
        if self.is_engine(model) {
            if self.machine.has_started(model) {
                return vec![self.insert(&[T::wake(part)]), self.insert(&[T::wake(model)])];
            }
            return vec![self.append_to_init(&[T::Start { engine: model, dummy: false }])];
        }
        vec![match self.machine.part(part).placement() {
            Placement::Meta => self.append_to_init(&[T::load(model), T::Shard(model)]),
            Placement::Cpu(HostCopy::Shard) => {
                self.insert(&[T::onload(self.machine.spec().target(part))])
            }
            _ => self.append_to_init(&[T::Shard(model)]),
        }]
    }

    /// Gets rid of each large holder in turn that the refused transition does not use.
    fn gpu_over_budget(&self, finding: &Finding) -> Suggestions {
        let Facts::Budget { pool, .. } = finding.violation.facts else { return Vec::new() };
        let spec = self.machine.spec();
        let effects = self.machine.unbounded().check(self.refused);
        let changes = effects.iter().flat_map(|effects| effects.changes());
        let used: Vec<PartId> = changes.map(|change| change.part).collect();
        // What the trainer frees under a caching allocator reaches an engine only after a `trim`.
        let needs_trim = self.refused.model().is_some_and(|model| self.is_engine(model))
            && spec
                .pools
                .get(pool.index())
                .is_some_and(|pool| pool.allocator == Allocator::Caching);

        let mut suggestions = Vec::new();
        for share in finding.shares.iter().take(HOLDERS_TRIED) {
            let moves = match share.holder {
                PeakHolder::Lasting(Holder::Cache) => vec![T::Trim],
                PeakHolder::Lasting(Holder::Part(id)) if self.is_engine(id.model) => {
                    if used.iter().any(|part| part.model == id.model) {
                        continue;
                    }
                    vec![light_sleep(id.model)]
                }
                PeakHolder::Lasting(Holder::Part(id)) if !used.contains(&id) => {
                    let offload = T::offload(spec.target(id));
                    if needs_trim { vec![offload, T::Trim] } else { vec![offload] }
                }
                _ => continue,
            };
            suggestions.push(self.insert(&moves));
        }
        // The KV pool can wait until generation needs it, and so can a part that is onloaded early.
        match self.refused {
            T::Wake { target, .. } if target.part.is_none() => {
                suggestions.push(self.replace(&[T::wake(target.model.part(Part::Weights))]));
            }
            T::Onload { .. } | T::Wake { .. } => suggestions.push(self.replace(&[])),
            _ => {}
        }
        suggestions
    }

    /// Each transition in turn, in a form that keeps less on the host.
    fn host_over_budget(&self) -> Suggestions {
        self.rewrite(|transition| match transition {
            T::Load { model, by: HostCopy::Whole } => Some(T::load(model)),
            T::Load { model, by: HostCopy::WholePerGroup } => {
                Some(T::Load { model, by: HostCopy::Shard })
            }
            T::Sleep { engine, deep: false } => Some(T::Sleep { engine, deep: true }),
            T::Release { part, deep: false } if part.part == Part::Weights => {
                Some(T::Release { part, deep: true })
            }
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
}

/// A sleep that keeps the engine's weights on the host.
fn light_sleep(engine: ModelId) -> T {
    T::Sleep { engine, deep: false }
}

//! Schedules that break no rule, and still are probably not what their author meant.

use shardlock_core::{Block, ModelId, Names, Op, Spec, Transition, after_block};
use shardlock_job::Schedule;

/// Something that is allowed, and probably a mistake. It changes no verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// No step updates this actor or critic.
    NeverSteps(ModelId),
    /// This engine or actor is there to make batches, and no step makes one with it.
    NeverGenerates(ModelId),
    /// A step moves more bytes than a count can hold, so its traffic is only a lower bound.
    TrafficOverflows,
}

impl Warning {
    /// What is missing, and what to do about it.
    pub fn message(self, names: &Names) -> String {
        match self {
            Self::NeverSteps(model) => {
                let model = names.show(&model);
                format!(
                    "`{model}` is never updated: no step runs `step {model}`; add that, or give \
                     the model a frozen role"
                )
            }
            Self::NeverGenerates(model) => {
                let model = names.show(&model);
                format!(
                    "`{model}` never generates training data: no step runs `generate {model}`; add \
                     that, unless the batches come from a data set"
                )
            }
            Self::TrafficOverflows => {
                "a step moves more bytes than can be counted, so the traffic \
                shown is too low; check the counts of the `repeat` blocks"
                    .to_owned()
            }
        }
    }
}

pub(super) fn find(spec: &Spec, schedule: &Schedule) -> Vec<Warning> {
    let in_init = reachable(&schedule.init);
    let in_steps = reachable(&schedule.step);
    // A job with no steps is only a start-up, and is not meant to train.
    if schedule.step.is_empty() {
        return Vec::new();
    }
    let has_batches = in_steps.iter().any(|it| it.generator().is_some());
    let mut warnings = Vec::new();
    for (id, model) in spec.each_model() {
        let updates = |transition: &Transition| match *transition {
            Transition::Step(stepped) => stepped == id,
            Transition::Run(phase) => (spec.phases.get(phase.index()))
                .is_some_and(|phase| phase.writes.contains(id.part(model.trained_part()))),
            _ => false,
        };
        if model.role.is_trained() && !in_steps.iter().any(updates) {
            warnings.push(Warning::NeverSteps(id));
        }

        let is_for_batches = model.serves.is_some() || makes_batch(&in_init, id);
        // Where something else makes the batches, an engine may be there only to validate.
        let is_used = makes_batch(&in_steps, id)
            || has_batches && in_steps.contains(&Transition::Validate(id));
        if is_for_batches && !is_used {
            warnings.push(Warning::NeverGenerates(id));
        }
    }
    warnings
}

/// A generation in the background that is only ever aborted makes none.
fn makes_batch(list: &[Transition], model: ModelId) -> bool {
    let collects = |it: &Transition| matches!(it, Transition::Wait(target) if target.is_none_or(|it| it.model == model));
    list.contains(&Transition::Generate(model))
        || list.contains(&Transition::GenerateAsync(model)) && list.iter().any(collects)
}

/// The transitions that are in no `repeat` block of zero rounds.
fn reachable(ops: &[Op]) -> Vec<Transition> {
    let mut transitions = Vec::new();
    let mut skip_until = 0;
    for (at, op) in ops.iter().enumerate() {
        match *op {
            _ if at < skip_until => {}
            Op::Do(transition) => transitions.push(transition),
            Op::Begin(Block::Repeat(0)) => skip_until = after_block(ops, at).unwrap_or(ops.len()),
            Op::Begin(_) | Op::End => {}
        }
    }
    transitions
}

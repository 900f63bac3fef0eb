use super::{Consequence, Proposal, Text};
use crate::machine::state::Binding;
use crate::{Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "stale-optimizer",
    consequence: Consequence::SilentlyWrong,
    summary: "stepping an optimizer that was built before the parameters were sharded or replaced",
    explanation: "\
An optimizer holds references to parameter objects. Sharding or reloading a model makes new
ones, and an optimizer built earlier keeps stepping the old: the loss stays flat and nothing
fails.

Offloading, onloading, filling and resuming keep the parameters' identity.",
    advice: "move `build-optimizer` after `shard`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let Transition::Step(id) = proposal.transition else { return None };
    proposal.subject.filter(|model| model.state.optimizer == Binding::Stale)?;
    let reason = "the optimizer of `{model}` was built for parameters that it no longer has";
    Some(Violation::new(Rule::StaleOptimizer, reason).on(id.part(Part::Optimizer)))
}

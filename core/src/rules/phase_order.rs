use super::{Consequence, Proposal, Text};
use crate::{Part, Phase, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "phase-order",
    consequence: Consequence::SilentlyWrong,
    summary: "a pass or update with no batch, or old log-probs or values taken after the \
        weights changed",
    explanation: "\
Passes and updates work on the batch that `generate` made. They may come in any order, and a
batch may serve several steps. `validate` makes no batch, but a reward model may score it.

Old log-probs are optional, but if they are taken it must be before the actor's first step on
that batch. Afterwards they equal the new ones, the importance ratio is always 1, and PPO's
clipping does nothing. Values likewise come before the critic's first step: afterwards they have
been fitted to the batch's own returns, which biases the advantages. A later pass of the critic that
only reports on it is `validate critic`.

A job that never generates gets its batches from elsewhere, and this rule does not apply to it,
unless it has an engine that it never uses.",
    advice: "`generate` first, and take the old log-probs and values before the first `step`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let (Transition::Forward { .. } | Transition::Backward { .. }) = proposal.transition else {
        return None;
    };
    let model = proposal.subject.filter(|_| !proposal.spec.supplied_batches)?;
    let scores_validation =
        proposal.effects.phase == Some(Phase::Reward) && proposal.state.has_validated;
    let reason = if !proposal.state.has_batch && !scores_validation {
        "there is no batch for `{model}` to work on yet"
    } else if proposal.effects.phase == Some(Phase::OldLogProbs) && model.state.changed_in_batch {
        "`{model}` has changed since this batch was made, so these are not its old log-probs"
    } else if proposal.effects.phase == Some(Phase::Values) && model.state.changed_in_batch {
        "`{model}` has changed since this batch was made, so these are not its old values"
    } else {
        return None;
    };
    Some(Violation::new(Rule::PhaseOrder, reason).on(model.id.part(Part::Weights)))
}

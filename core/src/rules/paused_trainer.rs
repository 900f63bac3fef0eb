use super::{Consequence, Proposal, Text};
use crate::{Access, Change, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "paused-trainer",
    consequence: Consequence::Crash,
    summary: "work on a model, or a move of it, while its process is paused",
    explanation: "\
`pause M` takes a whole process off the GPU, as slime does between steps. Its tensors keep their
addresses and still say that they are on the GPU, but nothing is mapped there, so the first kernel
or copy that touches one is an illegal memory access. That goes for a `save` too, and for every
model that `swaps_into` the paused one.

Only host copies can be read meanwhile: by `sync via=host`, or by a phase that declares it.",
    advice: "`unpause` the trainer first, or sync from its backup with `via=host`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    if let Transition::Unpause(_) | Transition::Wait(_) = proposal.transition {
        return None;
    }
    let is_via_host =
        matches!(proposal.transition, Transition::Sync { options, .. } if options.via_host);
    let stays_on_host = |change: &Change| {
        change.access == Access::ReadHost || is_via_host && change.access == Access::Read
    };
    let is_paused = |change: &Change| {
        let owner = proposal.model(proposal.spec.process(change.part.model));
        owner.is_some_and(|owner| owner.state.paused)
    };
    let change = proposal.find(|change| is_paused(change) && !stays_on_host(change))?;
    Some(Violation::new(Rule::PausedTrainer, "the process of `{model}` is paused").on(change.part))
}

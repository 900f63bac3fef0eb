use super::{Consequence, Proposal, Text};
use crate::{Pending, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "generation-in-flight",
    consequence: Consequence::SilentlyWrong,
    summary: "a sync, sleep or other work on an engine that is still generating",
    explanation: "\
`generate E async` returns while its requests run, so that the trainer can step meanwhile. They
hold the engine's weights and KV pool until `wait E`, which makes the batch, or `abort E`, which
makes none. A sync in between finishes each sample under another policy than it began with. A
sleep unmaps memory that kernels are reading, and SGLang stops at an assertion.

One generation is in flight at a time. A bare `wait` also waits for it.",
    advice: "`wait` for the engine first, or `abort` its generation",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    if let Transition::Abort(_) = proposal.transition {
        return None;
    }
    let change = super::copy_in_flight::disturbed(proposal, |it| it == Pending::Generate)?;
    Some(Violation::new(Rule::GenerationInFlight, "`{model}` is still generating").on(change.part))
}

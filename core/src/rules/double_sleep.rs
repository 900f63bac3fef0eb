use super::{Consequence, Proposal, Text};
use crate::{Change, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "double-sleep",
    consequence: Consequence::Waste,
    summary: "a sleep or wake that would change no part that it names",
    explanation: "\
Sleeping a sleeping engine, or waking what is awake, means that the caller has lost track of it.
vLLM logs a warning and returns, so a second sleep at a deeper level frees nothing. For
SGLang, which crashes, the rule is `redundant-move`.

A bare `wake` that finds only one of the two parts asleep wakes that one, and is allowed.",
    advice: "remove the repeated call, or make each branch leave the engine in the same state",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let reason = match proposal.transition {
        Transition::Sleep { .. } => "`{model}` is already asleep",
        Transition::Release { .. } => "`{part}` is already asleep",
        Transition::Wake { target, .. } if target.part.is_some() => "`{part}` is already awake",
        Transition::Wake { .. } => "`{model}` is already awake",
        _ => return None,
    };
    proposal.subject.filter(|engine| engine.state.started)?;
    let changes = &proposal.effects.changes;
    let first = changes.first().filter(|_| changes.iter().all(Change::is_idle))?;
    Some(Violation::new(Rule::DoubleSleep, reason).on(first.part))
}

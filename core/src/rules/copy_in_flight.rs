use super::{Consequence, Proposal, Text};
use crate::{Change, Pending, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "copy-in-flight",
    consequence: Consequence::SilentlyWrong,
    summary: "touching a buffer that a pending copy still uses",
    explanation: "\
An `async` move returns before its bytes have arrived. Until `wait`, reading the part gives a
mixture of old and new values, and writing or freeing it corrupts the copy. Both ends stay
charged.

The same holds for a part under an open ticket. Repeating a move that is already under way does
nothing and is allowed, but it does not wait.",
    advice: "`wait` for the part before using it, or drop `async`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let refuse =
        |change: &Change, reason| Violation::new(Rule::CopyInFlight, reason).on(change.part);
    if let Some(change) = proposal.find(|change| proposal.locked.contains(change.part)) {
        return Some(refuse(change, "`{part}` is in use by a transition that has not ended"));
    }
    let is_copy = |pending| matches!(pending, Pending::Onload { .. } | Pending::Offload);
    let change = disturbed(proposal, is_copy)?;
    Some(refuse(change, "`{part}` is still being copied"))
}

/// The first part that the transition would use while something of `kind` is pending on it.
pub(super) fn disturbed<'a>(
    proposal: &Proposal<'a>,
    kind: impl Fn(Pending) -> bool,
) -> Option<&'a Change> {
    if let Transition::Wait(_) = proposal.transition {
        return None;
    }
    proposal.find(|change| change.from.pending.is_some_and(&kind) && !change.is_idle())
}

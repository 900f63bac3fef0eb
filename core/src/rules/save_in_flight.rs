use super::{Consequence, Proposal, Text};
use crate::{Bytes, Change, Pending, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "save-in-flight",
    consequence: Consequence::SilentlyWrong,
    summary: "touching a buffer that a pending save still uses",
    explanation: "\
`save M async` writes from the live parameters and optimizer state, and holds them until `wait`.
A step in between puts two versions into one checkpoint, and an offload frees what is being
read. The damage shows only when somebody resumes.

`save M staged` copies its source to the host first and releases it at once, at the price of
that copy. After either kind, an engine cannot reload the checkpoint until `wait`.",
    advice: "`wait` before the part is next used, or save with `staged`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    if let Transition::Reload { checkpoint: true, .. } = proposal.transition {
        let is_staged =
            |id| proposal.model(id).is_some_and(|model| model.state.staged > Bytes::ZERO);
        let is_saving =
            |c: &Change| c.from.pending == Some(Pending::Save) || is_staged(c.part.model);
        let reason = "the checkpoint of `{model}` is still being written";
        return Some(Violation::new(Rule::SaveInFlight, reason).on(proposal.find(is_saving)?.part));
    }
    let change = super::copy_in_flight::disturbed(proposal, |pending| pending == Pending::Save)?;
    Some(Violation::new(Rule::SaveInFlight, "`{part}` is still being saved").on(change.part))
}

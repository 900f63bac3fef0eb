use super::{Consequence, Proposal, Text};
use crate::{Bytes, Change, Contents, Part, Pending, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "save-in-flight",
    consequence: Consequence::SilentlyWrong,
    summary: "touching a buffer that a pending save still uses",
    explanation: "\
`save M async` writes from the live parameters and optimizer state, and holds them until `wait`.
A step in between puts two versions into one checkpoint, and an offload frees what is being
read. The damage shows only when somebody resumes.

`save M staged` copies its source to the host first and releases it at once, at the price of
that copy. The source may then be moved and trained, but not discarded, since the save may yet
fail. After either kind, an engine cannot reload the checkpoint until `wait`.",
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
    if let Some(change) = lost_if_save_fails(proposal) {
        let reason = "`{part}` would be lost if its staged save fails";
        return Some(Violation::new(Rule::SaveInFlight, reason).on(change.part));
    }
    let change = super::copy_in_flight::disturbed(proposal, |pending| pending == Pending::Save)?;
    Some(Violation::new(Rule::SaveInFlight, "`{part}` is still being saved").on(change.part))
}

/// A part that is thrown away on the strength of a staged save that has not ended.
fn lost_if_save_fails<'a>(proposal: &Proposal<'a>) -> Option<&'a Change> {
    let model = proposal.subject.filter(|model| model.state.staged > Bytes::ZERO)?;
    if !super::lost_update::discards(proposal.transition) {
        return None;
    }
    proposal.find(|change| {
        [model.spec.trained_part(), Part::Optimizer].contains(&change.part.part)
            && change.from.contents == Contents::Copied
            && change.to.contents != Contents::Copied
    })
}

use super::{Consequence, Proposal, Text};
use crate::{Access, Change, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "stale-backup",
    consequence: Consequence::SilentlyWrong,
    summary: "a pause, or a sync from the host, while only the GPU has the newest values",
    explanation: "\
A model with `backups` keeps a pinned copy of its parameters on the host. `backup M` or an
`offload` writes it, and a step, a resume or any other write on the GPU leaves it behind. Nothing
checks that: `sync via=host` sends what the backup holds, so the engine gets an old policy. `pause`
drops the parameters without copying them, and `unpause` brings back the old ones.

No pause copies gradients, so it must not come between a `backward` and its `step`.",
    advice: "`backup` the model after its last `step`, and pause it only after that",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let refuse =
        |change: &Change, reason| Violation::new(Rule::StaleBackup, reason).on(change.part);
    let is_stale = |change: &Change| {
        let model = proposal.spec.model(change.part.model);
        model.is_some_and(|model| model.backs_up(change.part.part))
            && change.from.card.is_some()
            && change.from.host.is_none()
    };
    match proposal.transition {
        Transition::Sync { options, .. } if options.via_host => {
            let change = proposal.find(|it| it.access == Access::Read && is_stale(it))?;
            Some(refuse(change, "the backup of `{part}` is not of the values on the GPU"))
        }
        Transition::Pause(_) if proposal.subject?.spec.has_trainer_process() => {
            if let Some(change) = proposal.find(is_stale) {
                return Some(refuse(change, "`{part}` would be dropped with no current backup"));
            }
            let change = proposal.find(|it| it.part.part == Part::Grads && it.from.has_values())?;
            Some(refuse(change, "`{part}` would be dropped before a step has used them"))
        }
        _ => None,
    }
}

use super::{Consequence, Proposal, Text};
use crate::{Change, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "redundant-move",
    consequence: Consequence::Crash,
    summary: "repeating a sleep or wake of SGLang, or a pause or unpause of a trainer",
    explanation:
        "\
SGLang and a trainer that pauses both move their memory with torch_memory_saver, which ends the
process when it is told to release what it has released. Resuming what is awake is an error too.

Every part that the move names counts. A bare `sleep` or `wake` names the weights and the KV pool,
so after `wake E.weights` the rest is `wake E.kv`. Unlike `double-sleep`, this cannot be tolerated.",
    advice: "remove the repeated call, or name only the part that has yet to move",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let model = proposal.subject?;
    let is_strict = model.spec.strict_moves && model.state.started;
    let weights = model.id.part(Part::Weights);
    let (part, reason) = match proposal.transition {
        Transition::Sleep { .. } | Transition::Release { .. } if is_strict => {
            (proposal.find(Change::is_idle)?.part, "`{part}` is already asleep")
        }
        Transition::Wake { .. } if is_strict => {
            (proposal.find(Change::is_idle)?.part, "`{part}` is already awake")
        }
        Transition::Pause(_) if model.state.paused => (weights, "`{model}` is already paused"),
        Transition::Unpause(_) if !model.state.paused && model.spec.has_trainer_process() => {
            (weights, "`{model}` is not paused")
        }
        _ => return None,
    };
    Some(Violation::new(Rule::RedundantMove, reason).on(part))
}

use super::{Consequence, Proposal, Text};
use crate::{Facts, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "stale-rollout",
    consequence: Consequence::SilentlyWrong,
    summary: "generating from weights older than `max_lag`",
    explanation: "\
An engine has its own copy of the policy. If it misses a sync, on a branch or after a resume, it
generates from an older policy, the loss treats those samples as on-policy, and no error is
raised.

Lag counts the batches trained since the last sync, however many steps each took. Asynchronous
training declares what it tolerates with `max_lag`; the default is 0. A `resume` puts the engine
out of date by any measure.

So does anything that gives it the source's weights once training has begun: `reload`, or
`sync only=weights` while the adapter is not merged. After `reload from=checkpoint` it is as old
as the last save.

A batch from `generate E async` ages while the trainer steps, so it is judged again at its `wait`.
Training one step off needs a `max_lag` of 1.",
    advice: "`sync` the engine between the update and the next generation, or raise `max_lag`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    let engine = proposal.generator(|engine| engine.state.lag.batches > engine.spec.max_lag)?;
    let reason = match proposal.transition {
        Transition::Wait(_) => "the batch of `{model}` would come from weights {facts}",
        _ => "`{model}` would generate from weights {facts}",
    };
    let violation = Violation::new(Rule::StaleRollout, reason);
    Some(
        violation
            .on(engine.id.part(Part::Weights))
            .with(Facts::Lag { max_lag: engine.spec.max_lag }),
    )
}

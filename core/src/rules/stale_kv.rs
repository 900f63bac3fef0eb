use super::{Consequence, Proposal, Text};
use crate::{Facts, Part, Rule, Transition, Violation};

pub(super) const TEXT: Text = Text {
    name: "stale-kv",
    consequence: Consequence::SilentlyWrong,
    summary: "generating from a prefix cache older than `max_lag`",
    explanation: "\
A prefix cache holds keys and values that the old weights computed. With new weights and the old
cache, every prompt that shares a prefix is continued by a mixture of two policies.

A sync empties the cache unless it says `keep-kv`, and so does a sleep of the KV pool. A kept cache ages like
weights do, and has the same `max_lag`. A server tolerates no lag, so a sync that refreshes one
must empty its cache.",
    advice: "drop `keep-kv` from the sync, or raise `max_lag`",
};

pub(super) fn check(proposal: &Proposal<'_>) -> Option<Violation> {
    if let Transition::Sync { to, options, .. } = proposal.transition {
        let reason = "`{model}` would keep a prefix cache of the weights that this replaces";
        let keeps_cache = options.keep_kv && proposal.spec.model(to)?.server;
        return keeps_cache.then(|| Violation::new(Rule::StaleKv, reason).on(to.part(Part::Kv)));
    }
    let engine = proposal.generator(|engine| {
        engine.state.cache.is_some_and(|lag| lag.batches > engine.spec.max_lag)
    })?;
    let violation = Violation::new(Rule::StaleKv, "`{model}` would reuse a prefix cache {facts}");
    Some(violation.on(engine.id.part(Part::Kv)).with(Facts::Lag { max_lag: engine.spec.max_lag }))
}

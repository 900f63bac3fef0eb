use super::{Consequence, Proposal, Text};
use crate::{Bytes, Facts, Rule, Violation};

pub(super) const TEXT: Text = Text {
    name: "ledger-mismatch",
    consequence: Consequence::Crash,
    summary: "a move that did not free or take the bytes that it should have",
    explanation: "\
An offload frees nothing while something else still refers to the tensors, and the out-of-memory
error comes phases later. So a backend reports what the GPU held before and after each
transition, and the machine compares that with its ledger.

The transition still counts. Bytes that should have been freed stay charged, so later verdicts
remain true.",
    advice: "find what still refers to the part: a state dict, a hook, a view or a gathered copy",
};

/// This shows only afterwards. [`Machine::commit`](crate::Machine::commit) finds it.
pub(super) fn check(_: &Proposal<'_>) -> Option<Violation> {
    None
}

pub(crate) const fn violation(expected: Bytes, observed: Bytes) -> Violation {
    Violation::new(Rule::LedgerMismatch, "the GPU holds {facts}")
        .with(Facts::Mismatch { expected, observed })
}

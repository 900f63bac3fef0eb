//! What computing holds, whoever holds the weights.

pub(super) mod layer;
pub(super) mod logits;
pub(super) mod scores;
pub(super) mod towers;

//! What computing holds, whoever holds the weights.

pub(super) mod layer;
pub(super) mod logits;

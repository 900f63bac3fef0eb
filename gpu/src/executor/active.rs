//! What the code for each kind of transition is given.

use shardlock_core::{Change, Effects};

use super::peers::Voting;
use crate::device::Span;

/// A transition that is under way on this rank.
pub(super) struct ActiveTransition<'a> {
    pub effects: &'a Effects,
    /// The changes to this pool's parts.
    pub changes: &'a [Change],
    /// Exactly the ticket's buffers.
    pub scratch: Span<'a>,
    pub voting: &'a mut Voting,
}

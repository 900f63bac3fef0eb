//! Ranks agree before they communicate, so that a refusal on one is an error on all, not a hang.

use postcard::ser_flavors::Flavor;

use crate::rules::ranks_diverge;
use crate::{Effects, Machine, Rule, Ticket, Transition, Violation};

/// In place of a rule's number.
const ACCEPTED: u8 = u8::MAX;

/// What one rank is about to do. Exchange these, then call [`Vote::tally`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vote {
    /// Stands for every transition so far, and the proposed one.
    digest: u64,
    refused: Option<Rule>,
}

impl Vote {
    /// The size of a vote on the wire.
    pub const BYTES: usize = 9;

    /// The wire form.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let [a, b, c, d, e, f, g, h] = self.digest.to_le_bytes();
        [a, b, c, d, e, f, g, h, self.refused.map_or(ACCEPTED, |rule| rule as u8)]
    }

    /// Reads the wire form. A rule that this release does not know still counts as a refusal.
    pub fn from_bytes([digest @ .., rule]: [u8; Self::BYTES]) -> Self {
        let known = Rule::ALL.iter().copied().find(|&known| known as u8 == rule);
        let refused = (rule != ACCEPTED).then_some(known.unwrap_or(Rule::RanksDiverge));
        Self { digest: u64::from_le_bytes(digest), refused }
    }

    /// Compares every rank's vote, in rank order. All ranks get the same answer.
    ///
    /// # Errors
    /// `ranks-diverge`, naming the first rank that refused or that differs from rank 0. A rank
    /// that refused has its own, more precise, violation to report instead.
    pub fn tally(votes: impl IntoIterator<Item = Self>) -> Result<(), Violation> {
        let mut first = None;
        for (rank, vote) in (0..=u32::MAX).zip(votes) {
            if vote.refused.is_some() || *first.get_or_insert(vote.digest) != vote.digest {
                return Err(ranks_diverge::violation(rank, vote.refused));
            }
        }
        Ok(())
    }
}

impl Machine {
    /// This rank's vote on `transition`. Take it before `begin`, which it agrees with.
    pub fn vote(&self, transition: Transition) -> Vote {
        let verdict = self.judge(&mut Effects::empty(transition, &self.spec));
        let refusal = verdict.and_then(|()| self.has_ticket_to_spare()).err();
        Vote { digest: self.digest_with(transition), refused: refusal.map(|it| it.rule) }
    }

    /// [`vote`](Self::vote) and [`begin`](Self::begin) for the price of one check. If the tally
    /// fails, [`cancel`](Self::cancel) the ticket.
    pub fn propose(&mut self, transition: Transition) -> (Vote, Result<Ticket, Violation>) {
        let digest = self.digest_with(transition);
        let ticket = self.begin(transition);
        (Vote { digest, refused: ticket.as_ref().err().map(|violation| violation.rule) }, ticket)
    }
}

/// Stands for `transition` at a position in a run. It hashes the wire form, which unlike `Hash` is
/// the same on every platform.
pub(crate) fn term(position: u64, transition: Transition) -> u64 {
    postcard::serialize_with_flavor(&transition, Hash(scramble(position))).unwrap_or_default()
}

struct Hash(u64);

impl Flavor for Hash {
    type Output = u64;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0 = scramble(self.0 ^ u64::from(byte));
        Ok(())
    }

    fn finalize(self) -> postcard::Result<u64> {
        Ok(self.0)
    }
}

/// Terms are summed, so each bit of one must depend on all of its input. This is SplitMix64's step.
const fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

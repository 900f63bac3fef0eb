//! Ranks agree before they communicate, so that a refusal on one is an error on all, not a hang.

use crate::rules::ranks_diverge;
use crate::{Machine, Rule, Transition, Violation};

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
        [a, b, c, d, e, f, g, h, self.refused.map_or(u8::MAX, |rule| rule as u8)]
    }

    /// Reads the wire form. A rule that this release does not know still counts as a refusal.
    pub fn from_bytes([digest @ .., rule]: [u8; Self::BYTES]) -> Self {
        let known = Rule::ALL.iter().copied().find(|&known| known as u8 == rule);
        let refused = (rule != u8::MAX).then_some(known.unwrap_or(Rule::RanksDiverge));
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
    /// This rank's vote on `transition`. Take it before `begin`.
    pub fn vote(&self, transition: Transition) -> Vote {
        Vote {
            digest: extend(self.history.digest, transition),
            refused: self.check(transition).err().map(|violation| violation.rule),
        }
    }
}

/// FNV-1a over the wire form, which unlike `Hash` is the same on every platform.
pub(crate) fn extend(digest: u64, transition: Transition) -> u64 {
    let mut buffer = [0; 16];
    let bytes = postcard::to_slice(&transition, &mut buffer).map_or(&[][..], |bytes| bytes);
    let seed = digest ^ 0xcbf2_9ce4_8422_2325;
    bytes.iter().fold(seed, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

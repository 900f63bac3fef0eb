//! The first place where the ranks of a run asked for different things.

use super::calls::{Call, Ending, Recording};

/// The first place where journals differ.
#[derive(Clone, Debug)]
pub(crate) struct Divergence {
    /// The position among the calls of the first side that has one.
    pub(crate) at: usize,
    /// At least two.
    pub(crate) sides: Vec<DivergentSide>,
}

/// Ranks that do the same thing at a [`Divergence`].
#[derive(Clone, Debug)]
pub(crate) struct DivergentSide {
    /// `None` if their journals have ended.
    pub(crate) call: Option<Call>,
    /// The positions of their journals, of which there is at least one.
    pub(crate) journals: Vec<usize>,
}

/// The positions of the journals, in groups of ranks that run the same job.
pub(crate) fn groups(recordings: &[Recording]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, recording) in recordings.iter().enumerate() {
        let is_alone = recording.is_observed() && recording.ranks() == 1;
        let is_like = |&other: &usize| !is_alone && recordings[other].is_of_same_job(recording);
        match groups.iter_mut().find(|group| group.first().is_some_and(is_like)) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups
}

/// Where the ranks of `group` first ask for different transitions, or one gets done what another
/// does not. Ranks that only watched a trainer are held to their collectives alone.
///
/// A damaged journal is left out past its damage, since nobody knows what it held there.
pub(crate) fn divergence(recordings: &[Recording], group: &[usize]) -> Option<Divergence> {
    let is_observed = group.iter().all(|&index| recordings[index].is_observed());
    let calls = |index: usize| match &recordings[index].seen.collectives {
        Some(collectives) if is_observed => collectives,
        _ => &recordings[index].calls,
    };
    let longest = group.iter().map(|&index| calls(index).len()).max()?;
    let compared =
        |call: Option<Call>| call.map(|call| (call.mark.transition, call.ending == Ending::Done));
    for position in 0..longest {
        let mut sides: Vec<DivergentSide> = Vec::new();
        for &index in group {
            let call = calls(index).get(position).copied();
            let is_unknown = call.is_none_or(|call| call.ending == Ending::Open);
            if recordings[index].damage.is_some() && is_unknown {
                continue;
            }
            match sides.iter_mut().find(|side| compared(side.call) == compared(call)) {
                Some(side) => side.journals.push(index),
                None => sides.push(DivergentSide { call, journals: vec![index] }),
            }
        }
        if sides.len() > 1 {
            let at = sides.iter().find_map(|side| side.call)?.mark.at;
            return Some(Divergence { at, sides });
        }
    }
    None
}

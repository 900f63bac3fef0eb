//! The search for settings, on made-up jobs whose memory is plain arithmetic.

#![cfg(test)]

mod seeded;

use std::cell::Cell;

use proptest::prelude::*;
use shardlock_check::Verdict;
use shardlock_check::tune::{ChangeKind, Pick, Score, Search, Space, Tunable};

/// Offloads that are all off, and then perhaps a micro-batch of which each sequence takes a byte.
struct Offloads {
    /// The bytes that the job is short of.
    short: u64,
    /// What each offload saves, and what it moves.
    offloads: Vec<(u64, u64)>,
    sequences: usize,
    scored: Cell<usize>,
}

impl Offloads {
    fn new(short: u64, offloads: &[(u64, u64)], sequences: usize) -> Self {
        Self { short, offloads: offloads.to_vec(), sequences, scored: Cell::new(0) }
    }

    fn moved(&self, picks: &[Pick]) -> u64 {
        picks.iter().filter_map(|pick| self.offloads.get(pick.tunable)).map(|it| it.1).sum()
    }

    /// The traffic with `picks` made, if the job then fits.
    fn traffic(&self, picks: &[Pick]) -> Option<u64> {
        let saves =
            |pick: &Pick| self.offloads.get(pick.tunable).map_or(pick.choice as u64, |it| it.0);
        (picks.iter().map(saves).sum::<u64>() >= self.short).then(|| self.moved(picks))
    }

    fn least_traffic_by_brute_force(&self) -> Option<u64> {
        let count = self.offloads.len();
        let subset = |bits: u32| -> Vec<Pick> {
            (0..count).filter(|tunable| bits >> tunable & 1 == 1).map(on).collect()
        };
        (0..1 << count).filter_map(|bits| self.traffic(&subset(bits))).min()
    }
}

impl Space for Offloads {
    fn tunables(&self) -> Vec<Tunable> {
        let flag = Tunable::listed(ChangeKind::Placement, 2, vec![1]);
        let mut tunables = vec![flag; self.offloads.len()];
        tunables.push(Tunable::batch(self.sequences));
        tunables
    }

    fn score(&self, picks: &[Pick], _: Verdict) -> Option<Score> {
        self.scored.set(self.scored.get() + 1);
        let traffic = self.traffic(picks);
        Some(Score {
            verdict: if traffic.is_some() { Verdict::Ok } else { Verdict::Fails },
            cost: self.moved(picks),
            edits: picks.len(),
            ..Score::ZERO
        })
    }
}

fn on(tunable: usize) -> Pick {
    Pick { tunable, choice: 1 }
}

#[test]
fn the_worked_examples_hold() {
    let job = Offloads::new(10, &[(6, 6), (0, 1)], 8);
    let fix = Search::new(&job).fix(Verdict::Ok, &[ChangeKind::Placement, ChangeKind::Batch]);
    assert_eq!(fix, Some(vec![on(0), Pick { tunable: 2, choice: 4 }]));

    let job = Offloads::new(5, &[(8, 8), (6, 6), (2, 2)], 0);
    assert_eq!(Search::new(&job).cheapest(), [on(1)]);

    let job = Offloads::new(5, &[(20, 100), (4, 2), (3, 0)], 0);
    let picks = Search::new(&job).cheapest_of(&[ChangeKind::Placement], Verdict::Ok);
    assert_eq!(picks, Some(vec![on(1), on(2)]));
}

#[test]
fn the_number_of_scores_does_not_double_with_each_flag() {
    for flags in [8, 16, 32] {
        let offloads: Vec<(u64, u64)> = (0..flags).map(|flag| (10, 100 + flag)).collect();
        let cheaper_half: Vec<Pick> = (0..flags as usize / 2).map(on).collect();

        let job = Offloads::new(5 * flags, &offloads, 0);
        assert_eq!(Search::new(&job).cheapest(), cheaper_half);
        assert!(job.scored.get() as u64 <= 2 * flags * flags, "{flags}: {:?}", job.scored);

        let job = Offloads::new(5 * flags, &offloads, 0);
        let fix = Search::new(&job).fix(Verdict::Ok, &[ChangeKind::Placement]);
        assert_eq!(fix, Some(cheaper_half));
        assert!(job.scored.get() as u64 <= 3 * flags, "{flags}: {:?}", job.scored);
    }
}

#[test]
fn a_micro_batch_is_found_by_bisection() {
    let job = Offloads::new(700, &[], 1024);
    let nearest = Search::new(&job).nearest_of_kind(ChangeKind::Batch, &[], Verdict::Ok);
    assert_eq!(nearest, Some(Pick { tunable: 0, choice: 700 }));
    assert_eq!(job.scored.get(), 11);
}

/// An engine whose fraction, in percent, must be from 30 to 55.
struct Engine {
    percent: usize,
}

impl Space for Engine {
    fn tunables(&self) -> Vec<Tunable> {
        vec![Tunable::fraction(100)]
    }

    fn score(&self, picks: &[Pick], _: Verdict) -> Option<Score> {
        let percent = picks.first().map_or(self.percent, |pick| 100 - pick.choice);
        let fails_if = |fails| if fails { Verdict::Fails } else { Verdict::Ok };
        Some(Score {
            verdict: fails_if(!(30..=55).contains(&percent)),
            engine_verdict: fails_if(percent < 30),
            ..Score::ZERO
        })
    }
}

#[test]
fn a_fraction_moves_to_the_nearer_end_of_those_that_fit() {
    for (percent, expected) in [(90, 55), (56, 55), (29, 30), (1, 30)] {
        let engine = Engine { percent };
        let search = Search::new(&engine);
        let nearest = search.nearest_of_kind(ChangeKind::Fraction, &[], Verdict::Ok);
        assert_eq!(nearest.map(|pick| 100 - pick.choice), Some(expected), "{percent}");
        assert_eq!(search.largest(), [[Pick { tunable: 0, choice: 45 }]]);
    }
}

#[test]
fn the_cheapest_placement_fits_whenever_any_does_and_is_mostly_the_best() {
    let jobs = (1..120_u64, prop::collection::vec((0..50_u64, 1..50_u64), 1..=8));
    let fitting = Cell::new(0);
    let best = Cell::new(0);
    seeded::run(50, jobs, |(short, offloads)| {
        let job = Offloads::new(short, &offloads, 0);
        let picks = Search::new(&job).cheapest();
        let Some(least) = job.least_traffic_by_brute_force() else {
            prop_assert_eq!(picks, []);
            return Ok(false);
        };
        prop_assert!(job.traffic(&picks).is_some());
        fitting.set(fitting.get() + 1);
        if job.traffic(&picks) == Some(least) {
            best.set(best.get() + 1);
        }
        Ok(true)
    });
    assert!(best.get() * 100 >= fitting.get() * 95, "{best:?} of {fitting:?}");
}

//! A rehearsal's transitions, summed by step and phase.

use std::time::Duration;

use shardlock_check::report::{CheckedJob, step_name};
use shardlock_core::{Bytes, Names, Phase, Transition};
use shardlock_gpu::rehearsal::Line;
use shardlock_job::{End, Section};

use super::report::{MeasuredPhase, RehearsalReport};
use crate::report::BOLD;

/// A longer run prints its first steps and its last.
const STEPS_SHOWN: u64 = 5;

pub(super) struct Tally {
    names: Names,
    /// The phase of each op of init, and of a step.
    phases: [Vec<Phase>; 2],
    rows: Vec<Row>,
}

#[derive(Clone, Copy, Default)]
struct Row {
    step: u64,
    phase: Phase,
    predicted: Bytes,
    measured: Bytes,
    /// The share of `measured` that stands in for computing.
    reserved: Bytes,
    moved: Bytes,
    time: Duration,
}

impl Row {
    fn merge(self, other: &Self) -> Self {
        let fuller = if other.measured > self.measured { *other } else { self };
        Self {
            predicted: self.predicted.max(other.predicted),
            moved: self.moved + other.moved,
            time: self.time + other.time,
            ..fuller
        }
    }

    fn cells(&self) -> String {
        let Self { predicted, measured, reserved, moved, time, .. } = *self;
        let sizes = [predicted, measured, measured - reserved, reserved, moved];
        let sizes = sizes.map(|size| format!("{:>12}", size.to_string()));
        format!("{}{:>9.2}", sizes.concat(), time.as_secs_f64())
    }
}

impl Tally {
    pub(super) fn new(CheckedJob { job, schedule, .. }: &CheckedJob) -> Self {
        let phases = |section| schedule.phases(section, job.spec(End::Low));
        let phases = [Section::Init, Section::Step].map(phases);
        Self { names: job.names.clone(), phases, rows: Vec::new() }
    }

    pub(super) fn add(&mut self, line: &Line) {
        let phase = self.phases[usize::from(line.step > 0)].get(line.at);
        let step = line.step;
        let phase = phase.copied().unwrap_or_default();
        let mut row =
            Row { step, phase, moved: line.moved.total(), time: line.time, ..Row::default() };
        // A move that only frees would charge its phase with what the one before left behind.
        let frees = matches!(
            line.effects.transition(),
            Transition::Offload { .. }
                | Transition::OffloadChunks { .. }
                | Transition::Sleep { .. }
                | Transition::Release { .. }
                | Transition::Discard(_)
        );
        if !frees {
            row.predicted = line.predicted_peak;
            row.measured = line.measured_peak;
            row.reserved = line.reserved;
        }
        let this_step = self.rows.iter_mut().rev().take_while(|known| known.step == row.step);
        match this_step.into_iter().find(|known| known.phase == row.phase) {
            Some(known) => *known = known.merge(&row),
            None => self.rows.push(row),
        }
    }

    pub(super) fn table(&self) -> String {
        let titles = ["predicted", "measured", "= state", "+ reserved", "moved"];
        let titles = titles.map(|title| format!("{title:>12}")).concat();
        let mut text = format!("{BOLD}{:<28}{titles}{:>9}{BOLD:#}\n", "peak per GPU", "seconds");
        for rows in self.rows.chunk_by(|a, b| a.step == b.step) {
            let step = rows[0].step;
            if step >= STEPS_SHOWN && step < self.last_step() {
                text += if step == STEPS_SHOWN { "...\n" } else { "" };
                continue;
            }
            for (index, row) in rows.iter().enumerate() {
                let step = if index == 0 { step_name(step) } else { String::new() };
                let phase = self.names.show(&row.phase).to_string();
                text += &format!("{:<28}{}\n", format!("{step:<7} {phase}"), row.cells());
            }
        }
        text + &format!("{BOLD}{:<28}{}{BOLD:#}\n", "all", self.total(|_| true).cells())
    }

    /// Sets the figures of `report`. Its predicted peak becomes that of the steps that were run.
    pub(super) fn fill_in(&self, report: &mut RehearsalReport) {
        let phases = self.rows.iter().map(|row| MeasuredPhase {
            step: row.step,
            phase: self.names.show(&row.phase).to_string(),
            gpu_peak_bytes: row.predicted,
            measured_gpu_peak_bytes: row.measured,
            reserved_bytes: row.reserved,
            moved_bytes: row.moved,
            seconds: row.time.as_secs_f64(),
        });
        let all = self.total(|_| true);
        let last = self.total(|row| row.step > 0 && row.step == self.last_step());
        report.job.gpu_peak_bytes = all.predicted;
        report.run.measured_gpu_peak_bytes = Some(all.measured);
        report.run.reserved_bytes = Some(all.reserved);
        report.run.measured_moved_bytes_per_step = Some(last.moved);
        report.run.measured_phases = phases.collect();
    }

    fn last_step(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.step)
    }

    fn total(&self, counts: impl Fn(&&Row) -> bool) -> Row {
        self.rows.iter().filter(counts).fold(Row::default(), Row::merge)
    }
}

//! How a run died, in words: where, who held the memory, and what to change.

use shardlock_check::Verdict;
use shardlock_check::report::{Fact, FindingReport, LocationReport, OpenFact, step_name};
use shardlock_core::{Bytes, Names, Rule};
use shardlock_job::file::Location;

use super::shortage::{Room, clamped};
use super::{Held, Shortage, comparison, unmeasured};
use crate::Assessment;
use crate::logs::{Failure, FailureKind, LoggedRun};
use crate::report::{LaunchFindingReport, LaunchReport, instructions};

/// A run's death, as a finding at its line of the log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Death {
    /// The rule that it amounts to.
    pub rule: Rule,
    /// The best that can be said of the launch on account of it. It is `ok` once a change has made
    /// up for it.
    pub verdict: Verdict,
    /// What happened, and when.
    pub message: String,
    /// The error's place, with no more of its line than the words by which it was known.
    pub location: Option<Location>,
    /// What was asked for, and what was free.
    pub label: String,
    /// Who held the memory.
    pub notes: Vec<String>,
    /// What to change.
    pub help: Vec<String>,
    pub(super) predicted_holders: Vec<Held>,
    phase: Option<String>,
    step: Option<u64>,
}

impl LoggedRun {
    /// How the run died, or else its figures, for where no prediction can be made.
    pub fn explanation(&self) -> Option<String> {
        let Some(failure) = &self.failure else { return comparison::observed_alone(self) };
        let mut text = format!("{}: {}", self.place(failure.line), message(failure));
        let label = label(failure);
        if !label.is_empty() {
            text += &format!("; {label}");
        }
        Some([text].into_iter().chain(held_by_log(failure)).collect::<Vec<_>>().join("\n"))
    }
}

impl Death {
    /// `ran` is the prediction for the run as it was.
    pub(super) fn new(
        log: &LoggedRun,
        failure: &Failure,
        ran: &Assessment,
        shortage: Option<&Shortage>,
    ) -> Self {
        let is_on_host = matches!(failure.kind, FailureKind::HostMemory | FailureKind::Killed);
        let mut notes: Vec<String> = held_by_log(failure).into_iter().collect();
        let mut predicted_holders = Vec::new();
        // The run got to the GPU's size, so the end that is nearer to that describes it best.
        let capacity = ran.job.file.cluster.gpu_memory.0 + failure.shortfall().unwrap_or_default();
        let ends = [("low", &ran.report.low), ("high", &ran.report.high)];
        let peaks = ends.into_iter().filter_map(|(end, usage)| Some((end, shortage?.peak(usage)?)));
        if let Some((end, peak)) = peaks.min_by_key(|(_, peak)| peak.bytes.0.abs_diff(capacity.0)) {
            let held = peak.shares.iter().map(|it| (it.holder.name(&ran.job.names), it.bytes));
            let held: Vec<(String, Bytes)> = held.collect();
            let what = if is_on_host { "a node" } else { "the GPU at that point" };
            notes
                .extend(table(&format!("by the {end} end of the prediction, {what} holds"), &held));
            predicted_holders
                .extend(held.into_iter().map(|(holder, bytes)| Held { holder, bytes }));
        }
        notes.extend(circumstances(failure, ran));
        let excerpt = match failure.requested.filter(|_| failure.phrase.ends_with("allocate")) {
            Some(requested) => format!("{} {requested}", failure.phrase),
            None => failure.phrase.to_owned(),
        };
        Self {
            rule: if is_on_host { Rule::HostOverBudget } else { Rule::GpuOverBudget },
            verdict: Verdict::Fails,
            message: message(failure),
            location: log.origin(failure.line, &excerpt).locate(&excerpt),
            label: label(failure),
            notes,
            help: Vec::new(),
            predicted_holders,
            phase: phase_name(failure),
            step: failure.step,
        }
    }

    /// Adds the help, and returns the reason for the `assessment`'s verdict. `gain` is the room
    /// that the launch has beyond what the run had, and `verdict` is what that comes to.
    pub(super) fn conclude(
        &mut self,
        failure: &Failure,
        assessment: &Assessment,
        verdict: Verdict,
        gain: Option<Room>,
    ) -> String {
        self.verdict = verdict;
        if verdict != Verdict::Ok {
            self.help = help(failure, assessment);
        }
        let message = &self.message;
        let freed = gain.map_or(Bytes::ZERO, |gain| clamped(gain.low.max(gain.high)));
        if freed == Bytes::ZERO {
            return message.clone();
        }
        let lacked = failure.shortfall().map_or(String::new(), |size| format!(", {size} short"));
        let outcome = match (verdict, assessment.verdict) {
            (Verdict::Fails, _) => "which is too little",
            (Verdict::AtRisk, _) => "which may be too little",
            (Verdict::Ok, Verdict::Ok) => "which is enough",
            (Verdict::Ok, Verdict::AtRisk) => "but its own check leaves a risk",
            (Verdict::Ok, Verdict::Fails) => "but it fails its own check",
        };
        format!("{message}{lacked}; this launch has up to {freed} more room there, {outcome}")
    }

    /// Puts it first among the findings of `report`, unless a change has made up for it.
    pub(super) fn add_to(&self, report: &mut LaunchReport) {
        if self.verdict == Verdict::Ok {
            return;
        }
        let is_error = self.verdict == Verdict::Fails;
        let mut finding =
            FindingReport::new(self.rule, is_error, self.message.clone(), String::new());
        finding.step = self.step.unwrap_or_default();
        finding.phase = self.phase.clone().unwrap_or_default();
        finding.location = self.location.as_ref().map(LocationReport::from);
        finding.help.clone_from(&self.help);
        let phase = report.job.phases.iter().find(|phase| phase.phase == finding.phase);
        if let Some(phase) = phase.filter(|_| self.rule == Rule::GpuOverBudget) {
            finding.holders.clone_from(&phase.holders);
        }
        report.job.findings.insert(0, LaunchFindingReport { finding, setting: None });
    }
}

/// What is open about a launch that is at risk only because of `failure`.
pub(super) fn open_fact(failure: &Failure) -> OpenFact {
    if failure.kind != FailureKind::Killed {
        return unmeasured("how much more the run would have asked for, had it gone on");
    }
    let supply = "see whether `dmesg` on that node names the process".to_owned();
    OpenFact::new(Fact::Term, "whether it was killed for memory".to_owned(), supply, true)
}

fn phase_name(failure: &Failure) -> Option<String> {
    failure.phase.map(|phase| Names::default().show(&phase).to_string())
}

fn message(failure: &Failure) -> String {
    let what = match failure.kind {
        FailureKind::GpuMemory => "the run ran out of GPU memory",
        FailureKind::EngineWake => "the run ran out of GPU memory as its engine woke",
        FailureKind::EngineStart => "the run's engine found too little free GPU memory to start",
        FailureKind::EngineKv => "the run's engine had no room for its KV pool",
        FailureKind::HostMemory => "the run ran out of host memory",
        FailureKind::Killed => "a process of the run was killed, perhaps for lack of host memory,",
    };
    match (failure.step.map(step_name), phase_name(failure)) {
        (Some(step), Some(phase)) if step != phase => format!("{what} in {step} ({phase})"),
        (Some(when), _) | (None, Some(when)) => format!("{what} in {when}"),
        (None, None) => what.trim_end_matches(',').to_owned(),
    }
}

fn label(failure: &Failure) -> String {
    let of = failure.capacity.map_or(String::new(), |size| format!(" of {size}"));
    let short =
        failure.shortfall().map_or(String::new(), |size| format!(", which is {size} short"));
    match (failure.requested, failure.free) {
        (Some(asked), Some(free)) => format!("it asked for {asked} with {free}{of} free{short}"),
        (Some(asked), None) => format!("it asked for {asked}"),
        (None, Some(free)) => format!("{free}{of} was free"),
        (None, None) => String::new(),
    }
}

fn held_by_log(failure: &Failure) -> Option<String> {
    table("by the log, the memory was held by", &failure.holders)
}

fn table(heading: &str, holders: &[(String, Bytes)]) -> Option<String> {
    let row = |(holder, bytes): &(String, Bytes)| format!("\n{:>12}  {holder}", bytes.to_string());
    (!holders.is_empty()).then(|| heading.to_owned() + &holders.iter().map(row).collect::<String>())
}

/// What the figures of the error suggest, beyond the size of the job.
fn circumstances(failure: &Failure, ran: &Assessment) -> Vec<String> {
    let mut notes = Vec::new();
    if failure.phase.is_none() && failure.kind == FailureKind::GpuMemory {
        notes.push("no traceback shows the phase, so the fullest one stands for it".into());
    }
    if failure.in_other_processes > Bytes::ZERO {
        let has_engine_process =
            ran.job.file.models.values().any(|it| it.own_process == Some(true));
        let whose = if has_engine_process {
            "one of them is the job's own engine or trainer"
        } else {
            "the prediction has one process on each GPU, so they may be another job's, or left \
             from an earlier run"
        };
        notes.push(format!("other processes held {}; {whose}", failure.in_other_processes));
    }
    if failure.shortfall().is_some_and(|missing| failure.cached >= missing) {
        notes.push(format!(
            "PyTorch's cached blocks ({}) would have covered the request if they had been in one piece",
            failure.cached
        ));
    }
    if failure.kind == FailureKind::HostMemory
        && let Some((capacity, free)) = failure.capacity.zip(failure.free)
    {
        let listed: Bytes = failure.holders.iter().map(|(_, held)| *held).sum();
        let rest = capacity - free - listed;
        if listed > Bytes::ZERO && rest > listed {
            notes.push(format!(
                "Ray lists only its ten largest processes; another {rest} was held by smaller ones, \
                 by shared memory or by other jobs"
            ));
        }
    }
    if failure.kind == FailureKind::EngineStart {
        notes.push("vLLM wants its whole fraction free; `nvidia-smi` shows whether another job is on the GPU".into());
    }
    notes
}

fn help(failure: &Failure, assessment: &Assessment) -> Vec<String> {
    let otherwise = match failure.kind {
        FailureKind::Killed => {
            let help = "`dmesg` on that node says whether the kernel killed it for memory; if so, \
                        --host-memory SIZE has the launch's offloads judged";
            return vec![help.to_owned()];
        }
        FailureKind::HostMemory => {
            "no change to the launch's offloads frees enough of a node; use more nodes or fewer \
             data-loader and reward workers, or stop what else runs there"
        }
        _ => {
            "no change to the launch's offload, batch, engine or layout settings was found that \
             frees enough; try shorter sequences, more memory or more GPUs"
        }
    };
    let Some(fix) = &assessment.fix else { return vec![otherwise.to_owned()] };
    let version = fix.only_for.as_ref().map_or(String::new(), |name| format!("under {name} "));
    let outcome = if fix.verdict == Verdict::Ok { "is ok" } else { "fits at the low end" };
    let changes = instructions(&fix.changes, assessment.forwards_arguments);
    let mut text = format!("{version}it gains what it lacked, and {outcome}, if you {changes}");
    if fix.lowers_precision {
        text += "\nwhich stores weights in 16 bits, and so changes the results; `plan` tries larger changes that do not";
    }
    vec![text]
}

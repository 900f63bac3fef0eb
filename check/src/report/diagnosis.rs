//! A finding in words: the rule, the line, who holds the memory since when, and a fix.

use shardlock_core::{Facts, Names, Op, Rule, Transition, Violation};
use shardlock_job::file::{Document, Location};
use shardlock_job::{End, Schedule, Section};

use super::advice::Advice;
use super::overflow::{Ranked, higher, short};
use super::{CheckedJob, step_name};
use crate::{Choice, Edit, Finding, Mark, Severity, Verdict};

/// How many of the `maybe` blocks on the way to a finding are named.
const CHOICES_SHOWN: usize = 4;

/// A finding, in words. A launch replaces the place and the help with its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The finding.
    pub finding: Finding,
    /// How the rule is broken.
    pub message: String,
    /// The refused transition, and when it runs.
    pub label: String,
    /// Where that transition is written.
    pub location: Option<Location>,
    /// How the job got there, and who holds the memory.
    pub notes: Vec<String>,
    /// Ways to fix it.
    pub help: Vec<String>,
    /// The schedule with the edits of the first `help` made.
    pub fixed: Option<Schedule>,
    /// A smaller overflow, at which the run would stop before it came to this one.
    pub earlier: Option<Finding>,
}

/// `document` is the file in which the schedule is written, if there is one.
pub(super) fn diagnose(
    checked: &CheckedJob,
    findings: &[Ranked],
    document: Option<&Document>,
) -> Vec<Diagnosis> {
    let wording = Wording { names: &checked.job.names, schedule: &checked.schedule, document };
    let mut diagnoses = Vec::new();
    for Ranked { finding, earlier } in findings {
        let mut diagnosis = wording.diagnosis(finding);
        diagnosis.notes.extend(earlier.iter().map(|first| wording.earlier(first)));
        let higher = higher(finding, &checked.job, &checked.report);
        diagnosis.notes.extend(higher.map(|higher| higher.describe(wording.names)));
        diagnosis.earlier.clone_from(earlier);
        diagnoses.push(diagnosis);
    }
    let help = wording.advice(&checked.advice);
    if let Some(first) = diagnoses.first_mut().filter(|_| !help.is_empty()) {
        first.help = help;
        first.fixed = checked.advice.fix.as_ref().map(|(_, fix)| fix.schedule.clone());
    }
    diagnoses
}

impl Diagnosis {
    /// Words a finding that has no schedule to point into.
    pub(super) fn new(names: &Names, finding: &Finding) -> Self {
        Wording { names, schedule: &Schedule::default(), document: None }.diagnosis(finding)
    }
}

struct Wording<'a> {
    names: &'a Names,
    schedule: &'a Schedule,
    document: Option<&'a Document>,
}

impl Wording<'_> {
    fn diagnosis(&self, finding: &Finding) -> Diagnosis {
        let Finding { mark, violation, .. } = *finding;
        let mut message = self.breach(violation);
        if let Some(group) = &finding.group {
            message = format!("on {group}, {message}");
        }
        if finding.severity == Severity::Risk {
            message = format!("at the high end, {message}");
        }
        let refused = self.quoted(&[mark.transition]);
        let mut label = format!("{refused} is refused in {}", step_name(mark.step));
        if mark.step > 0 {
            label += &format!(" ({})", self.names.show(&finding.phase));
        }
        let notes = [self.path(&finding.choices), self.cause(finding), self.holders(finding)];
        let help = if violation.exceeds_engine_share() {
            "raise the engine's `tensor_parallel` or its fraction"
        } else {
            violation.rule.advice()
        };
        Diagnosis {
            finding: finding.clone(),
            message,
            label,
            location: self.locate(mark.section(), mark.at),
            notes: notes.into_iter().flatten().collect(),
            help: vec![help.to_owned()],
            fixed: None,
            earlier: None,
        }
    }

    fn breach(&self, violation: Violation) -> String {
        // The worst overflow of a whole GPU can be made from a breach of an engine's share, and then
        // still has that one's words.
        if violation.rule == Rule::GpuOverBudget && !violation.exceeds_engine_share() {
            return format!("each GPU needs {}", violation.facts);
        }
        self.names.show(&violation).to_string()
    }

    fn earlier(&self, first: &Finding) -> String {
        let would = if first.severity == Severity::Risk { "may" } else { "would" };
        let short = short(first).unwrap_or_default();
        let within = if first.violation.exceeds_engine_share() {
            " in the engine's share of the GPU"
        } else {
            ""
        };
        format!(
            "the run {would} stop earlier, at {}, which lacks {short}{within}",
            self.when(first.mark)
        )
    }

    fn advice(&self, advice: &Advice) -> Vec<String> {
        let outcome = |is_ok| if is_ok { "it passes" } else { "its low end fits" };
        let mut help = Vec::from_iter(advice.uneven_sizes.clone());
        if let Some((end, fix)) = &advice.fix {
            let edits: Vec<String> = fix.edits.iter().map(|edit| self.edit(edit)).collect();
            help.push(format!(
                "{} if you\n  {}",
                outcome(*end == End::High),
                edits.join(", and\n  ")
            ));
        }
        if advice.plan_helps {
            help.push("`shardlock plan` finds other moves for this work".to_owned());
        }
        for change in &advice.adjustments {
            let outcome = outcome(change.verdict == Verdict::Ok);
            let overrides = change.overrides.join(" ");
            help.push(format!("{outcome} with {}: `{overrides}`", change.summary));
        }
        if advice.layout_may_help {
            help.push("`shardlock plan` searches for a Megatron layout that fits".to_owned());
        }
        help
    }

    fn cause(&self, finding: &Finding) -> Option<String> {
        if matches!(finding.violation.facts, Facts::Budget { .. }) {
            return None;
        }
        let part = finding.violation.part?;
        let change = self.when(finding.cause?);
        Some(format!("`{}` was last changed by {change}", self.names.show(&part)))
    }

    fn holders(&self, finding: &Finding) -> Option<String> {
        let names: Vec<String> =
            finding.shares.iter().map(|share| share.holder.name(self.names)).collect();
        let width = names.iter().map(|name| name.chars().count()).max()?;
        let mut text = "the memory is held by".to_owned();
        for (share, name) in finding.shares.iter().zip(&names) {
            let since = match share.since {
                Some(mark) if mark == finding.mark => "from this transition".to_owned(),
                Some(mark) => format!("since {}", self.when(mark)),
                None => String::new(),
            };
            let row = format!("\n{:>11}  {name:width$}  {since}", share.bytes.to_string());
            text += row.trim_end();
        }
        Some(text)
    }

    /// The way through `maybe` blocks that leads to a finding.
    fn path(&self, choices: &[Choice]) -> Option<String> {
        let mut turns = Vec::new();
        for choice in choices.iter().skip(choices.len().saturating_sub(CHOICES_SHOWN)) {
            let line = self.line(Section::of_step(choice.step), choice.at);
            let outcome = if choice.entered { "runs" } else { "is skipped" };
            turns.push(format!("the `maybe` block{line} {outcome} in {}", step_name(choice.step)));
        }
        (!turns.is_empty()).then(|| format!("this is when {}", turns.join(",\nand ")))
    }

    fn edit(&self, Edit { section, at, removed, inserted }: &Edit) -> String {
        let new = self.quoted(inserted);
        let line = self.line(*section, *at);
        match (removed, self.schedule.ops(*section).get(*at)) {
            (Some(old), _) if inserted.is_empty() => {
                format!("remove {}{line}", self.quoted(&[*old]))
            }
            (Some(old), _) => format!("replace {}{line} with {new}", self.quoted(&[*old])),
            (None, Some(Op::Do(next))) => {
                format!("insert {new} before {}{line}", self.quoted(&[*next]))
            }
            (None, Some(Op::Begin(_))) => format!("insert {new} before the block{line}"),
            (None, Some(Op::End)) => format!("add {new} at the end of the block{line}"),
            (None, None) => format!("add {new} at the end of `{}`", section.name()),
        }
    }

    fn when(&self, mark: Mark) -> String {
        let line = self.line(mark.section(), mark.at);
        format!("{}{line} in {}", self.quoted(&[mark.transition]), step_name(mark.step))
    }

    fn quoted(&self, transitions: &[Transition]) -> String {
        let quote = |transition| format!("`{}`", self.names.show(transition));
        transitions.iter().map(quote).collect::<Vec<_>>().join(", ")
    }

    fn line(&self, section: Section, at: usize) -> String {
        match self.locate(section, at) {
            Some(location) => format!(" (line {})", location.line_and_column().0),
            None => String::new(),
        }
    }

    fn locate(&self, section: Section, at: usize) -> Option<Location> {
        self.document?.locate(&self.schedule.key(section, at))
    }
}

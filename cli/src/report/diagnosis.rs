//! A finding in words: the rule, the line, who holds the memory since when, and a fix.

use annotate_snippets::{AnnotationKind, Group, Level};
use shardlock_check::{Choice, Edit, Finding, Mark, Severity, Verdict};
use shardlock_core::{Facts, Names, Op, Rule, Transition};
use shardlock_job::file::{Document, Location};
use shardlock_job::{End, Schedule, Section};

use super::{Advice, Checked, holder_name, step_name};
use crate::output::{inert, render, snippet};

/// A finding, worded. A launch's front end replaces the place and the help with its own.
pub(crate) struct Diagnosis {
    pub(crate) finding: Finding,
    pub(crate) message: String,
    /// The refused transition, and when it runs.
    pub(crate) label: String,
    pub(crate) location: Option<Location>,
    pub(crate) notes: Vec<String>,
    pub(crate) help: Vec<String>,
    /// The schedule with the edits of the first help made.
    pub(crate) fixed: Option<Schedule>,
}

/// `document` is the file in which the schedule is written, if there is one.
pub(super) fn diagnose(checked: &Checked, document: Option<&Document>) -> Vec<Diagnosis> {
    let writer = Writer { names: &checked.job.names, schedule: &checked.schedule, document };
    let findings = checked.report.findings.iter();
    let mut diagnoses: Vec<_> = findings.map(|finding| writer.diagnosis(finding)).collect();
    let help = writer.advice(&checked.advice);
    if let Some(first) = diagnoses.first_mut().filter(|_| !help.is_empty()) {
        first.help = help;
        first.fixed = checked.advice.fix.as_ref().map(|(_, fix)| fix.schedule.clone());
    }
    diagnoses
}

impl Diagnosis {
    /// Words a finding that has no schedule to point into.
    pub(crate) fn new(names: &Names, finding: &Finding) -> Self {
        Writer { names, schedule: &Schedule::default(), document: None }.diagnosis(finding)
    }

    pub(crate) fn render(&self) -> String {
        let rule = self.finding.violation.rule;
        let level =
            if self.finding.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
        let mut group = Group::with_title(level.primary_title(&self.message).id(rule.name()));
        group = match &self.location {
            Some(location) => {
                let mark = AnnotationKind::Primary.span(location.span.clone()).label(&self.label);
                group.element(snippet(location).annotation(mark))
            }
            None => group.element(Level::NOTE.message(inert(&self.label))),
        };
        let more = format!("consequence: {}; see `shardlock explain {rule}`", rule.consequence());
        let notes = self.notes.iter().chain([&more]).map(|note| Level::NOTE.message(inert(note)));
        let help = self.help.iter().map(|help| Level::HELP.message(inert(help)));
        render(&[group.elements(notes).elements(help)])
    }
}

struct Writer<'a> {
    names: &'a Names,
    schedule: &'a Schedule,
    document: Option<&'a Document>,
}

impl Writer<'_> {
    fn diagnosis(&self, finding: &Finding) -> Diagnosis {
        let Finding { mark, violation, .. } = *finding;
        let names = self.names;
        let mut message = names.show(&violation).to_string();
        if finding.severity == Severity::Risk {
            message = format!("at the high end, {message}");
        }
        let mut label =
            format!("{} is refused in {}", self.quoted(&[mark.transition]), step_name(mark.step));
        if mark.step > 0 {
            label += &format!(" ({})", names.show(&finding.phase));
        }
        let cause = finding
            .cause
            .zip(violation.part)
            .filter(|_| !matches!(violation.facts, Facts::Budget { .. }));
        let cause = cause.map(|(cause, part)| {
            format!("`{}` was last changed by {}", names.show(&part), self.when(cause))
        });
        let notes = [self.path(&finding.choices), cause, self.holders(finding)];
        // Only an engine that exceeds its own share blames a part for a card's budget.
        let help = match (violation.rule, violation.part) {
            (Rule::GpuOverBudget, Some(_)) => {
                "raise the engine's `tensor_parallel` or its fraction"
            }
            (rule, _) => rule.advice(),
        };
        Diagnosis {
            finding: finding.clone(),
            message,
            label,
            location: self.locate(mark.section(), mark.at),
            notes: notes.into_iter().flatten().collect(),
            help: vec![help.to_owned()],
            fixed: None,
        }
    }

    fn advice(&self, advice: &Advice) -> Vec<String> {
        let outcome = |is_ok| if is_ok { "it passes" } else { "its low end fits" };
        let fix = advice.fix.iter().map(|(end, fix)| {
            let edits: Vec<String> = fix.edits.iter().map(|edit| self.edit(edit)).collect();
            format!("{} if you\n  {}", outcome(*end == End::High), edits.join(", and\n  "))
        });
        let plan = advice
            .plan_helps
            .then(|| "`shardlock plan` finds other moves for this work".to_owned());
        let adjustments = advice.adjustments.iter().map(|change| {
            let (outcome, keys) =
                (outcome(change.verdict == Verdict::Ok), change.overrides.join(" "));
            format!("{outcome} with {}: `{keys}`", change.summary)
        });
        fix.chain(plan).chain(adjustments).collect()
    }

    fn holders(&self, finding: &Finding) -> Option<String> {
        let names: Vec<String> =
            finding.shares.iter().map(|share| holder_name(self.names, share.holder)).collect();
        let width = names.iter().map(|name| name.chars().count()).max()?;
        let rows = finding.shares.iter().zip(&names).map(|(share, name)| {
            let since = match share.since {
                Some(mark) if mark == finding.mark => "from this transition".to_owned(),
                Some(mark) => format!("since {}", self.when(mark)),
                None => String::new(),
            };
            format!("\n{:>11}  {name:width$}  {since}", share.bytes.to_string())
                .trim_end()
                .to_owned()
        });
        Some(rows.fold("the memory is held by".to_owned(), |all, row| all + &row))
    }

    /// The way through `maybe` blocks that leads to a finding.
    fn path(&self, choices: &[Choice]) -> Option<String> {
        let turns = choices.iter().rev().take(4).rev().map(|choice| {
            let block =
                format!("the `maybe` block{}", self.line(Section::of_step(choice.step), choice.at));
            format!(
                "{block} {} in {}",
                if choice.entered { "runs" } else { "is skipped" },
                step_name(choice.step)
            )
        });
        let turns: Vec<String> = turns.collect();
        (!turns.is_empty()).then(|| format!("this is when {}", turns.join(",\nand ")))
    }

    fn edit(&self, Edit { section, at, removed, inserted, .. }: &Edit) -> String {
        let (new, line) = (self.quoted(inserted), self.line(*section, *at));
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
        let quoted =
            transitions.iter().map(|transition| format!("`{}`", self.names.show(transition)));
        quoted.collect::<Vec<_>>().join(", ")
    }

    fn line(&self, section: Section, at: usize) -> String {
        let location = self.locate(section, at);
        location
            .map_or(String::new(), |location| format!(" (line {})", location.line_and_column().0))
    }

    fn locate(&self, section: Section, at: usize) -> Option<Location> {
        self.document?.locate(&self.schedule.key(section, at))
    }
}

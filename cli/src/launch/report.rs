//! A launch's verdict and plan, in its own keys and lines.

use annotate_snippets::{AnnotationKind, Group, Level};
use serde_json::{Value, json};
use shardlock_check::report::{CheckedJob, LocationReport};
use shardlock_check::{Finding, Report, Severity, Verdict};
use shardlock_core::{Facts, Rule, Violation};
use shardlock_job::End;
use shardlock_job::file::Location;
use shardlock_launch::read::{Launch, Origin};
use shardlock_launch::{Assessment, BreakEven, Change, Fault, LaunchFix, LaunchPlan, UsedSetting};

use crate::output::{Answer, BadInput, Outcome, inert, render, snippet};
use crate::report::html::{self, Entry};
use crate::report::{BOLD, ReportArgs, text};

const WIDTH: usize = 100;

pub(crate) struct LaunchReport {
    assessment: Assessment,
    checked: CheckedJob,
    /// The fix and the break-even length, which go with the first finding.
    help: Vec<String>,
}

impl LaunchReport {
    pub(crate) fn new(mut assessment: Assessment, launch: &Launch) -> Result<Self, BadInput> {
        for name in launch.unset.iter().filter(|name| std::env::var_os(name).is_some()) {
            assessment.warnings.push(format!(
                "{name} is set in this shell, but is not used; pass it with --env {name}"
            ));
        }
        let mut checked = CheckedJob::new(assessment.job.clone(), None)?;
        checked.report.verdict = assessment.verdict;
        for (diagnosis, cause) in checked.diagnoses.iter_mut().zip(&assessment.causes) {
            diagnosis.help.clear();
            diagnosis.location = cause.as_ref().and_then(locate);
            diagnosis.notes.extend(higher_peak(&diagnosis.finding, &assessment.report));
            diagnosis.notes.extend(cause.iter().map(blame));
        }
        // A fault says the same in the launch's own terms.
        checked.diagnoses.retain(|diagnosis| {
            assessment
                .faults
                .iter()
                .all(|fault| !fault.certain || fault.rule != diagnosis.finding.violation.rule)
        });
        let help = help(&assessment);
        let leads = !assessment.faults.iter().any(|fault| fault.certain);
        if let Some(first) = checked.diagnoses.first_mut().filter(|_| leads) {
            first.help.clone_from(&help);
        }
        Ok(Self { assessment, checked, help })
    }

    pub(crate) fn answer(&self, args: &ReportArgs, plan: Option<&LaunchPlan>) -> Outcome {
        let faults = self.faults(true).chain(self.faults(false));
        let entries: Vec<_> = faults.map(|(fault, help)| fault_entry(fault, help)).collect();
        args.write_page(|| html::job_page(&self.checked, &self.summary(), &entries))?;
        let failed = args.is_failure(self.assessment.verdict);
        let mut answer = Answer::new(self.text(plan), &self.checked.to_report(), failed)?;
        answer.extend(self.json(&answer.json["findings"], plan));
        Ok(answer)
    }

    /// Each fault with its help. Certain ones come before the job's findings, and the others after.
    fn faults(&self, certain: bool) -> impl Iterator<Item = (&Fault, &[String])> {
        let faults = &self.assessment.faults;
        let leads = certain
            || self.checked.diagnoses.is_empty() && faults.iter().all(|fault| !fault.certain);
        let chosen = faults.iter().filter(move |fault| fault.certain == certain).enumerate();
        chosen.map(move |(index, fault)| {
            (fault, if leads && index == 0 { &self.help[..] } else { &[] })
        })
    }

    fn text(&self, plan: Option<&LaunchPlan>) -> String {
        let Assessment { versions, assumptions, warnings, settings, .. } = &self.assessment;
        let labelled =
            |label: &str, text: &str| format!("{BOLD}{label}{BOLD:#}: {}\n", inert(text));
        let faults = self.faults(true).chain(self.faults(false));
        let mut text: String =
            faults.map(|(fault, help)| render_fault(fault, help) + "\n\n").collect();
        text += &text::details(&self.checked.view());
        let defaults =
            settings.iter().filter(|setting| setting.origin.is_none() && !setting.value.is_empty());
        text += &labelled("defaults", &grouped(defaults)).replace(" \n", "\n");
        text.extend(assumptions.iter().map(|note| labelled("assumed", note)));
        text.extend(warnings.iter().map(|note| labelled("warning", note)));
        let tried = versions.iter().map(|(version, verdict)| match self.disagree() {
            true => format!("\n  {verdict:7}  {version}"),
            false => format!("\n  {version}"),
        });
        let tried: String = tried.collect();
        text +=
            &labelled("checked as", if versions.len() == 1 { tried.trim_start() } else { &tried })
                .replace(" \n", "\n");
        text.extend(plan.map(|plan| self.plan_text(plan)));
        text + &text::verdict_line(self.checked.report.verdict, &self.summary())
    }

    fn disagree(&self) -> bool {
        self.assessment.versions.windows(2).any(|pair| pair[0].1 != pair[1].1)
    }

    fn summary(&self) -> String {
        let Assessment { versions, break_even, faults, .. } = &self.assessment;
        match (versions.first(), faults.iter().find(|fault| fault.certain), break_even) {
            (Some((worst, verdict)), ..) if self.disagree() => {
                let count = versions.iter().filter(|(_, other)| other == verdict).count();
                format!(
                    "versions disagree ({verdict}: {count} of {}); this report is of {worst}, so name yours with --from and --vllm",
                    versions.len()
                )
            }
            (_, Some(fault), _) => format!("{} in init", fault.rule),
            (.., Some(BreakEven { tokens, suffices: true, .. })) => {
                format!("it fits with sequences of up to {tokens} tokens")
            }
            _ => self.checked.summary(),
        }
    }

    fn plan_text(&self, plan: &LaunchPlan) -> String {
        let moved = self.checked.report.traffic_per_step().total();
        let mut text = match plan.changes.is_empty() {
            true => format!("\n{BOLD}plan{BOLD:#}: no change of placement does better\n"),
            false => format!(
                "\n{BOLD}plan{BOLD:#}: {}\nEach rank then moves {moved} in a step, against {} now.\n",
                inert(&instructions(&plan.changes, self.assessment.forwards_arguments)),
                plan.moved_before
            ),
        };
        if plan.drops_versions {
            text += "This is only for the versions above. For another, name it with --from.\n";
        }
        if !plan.largest.is_empty() {
            text += &format!("{BOLD}advice{BOLD:#}: the largest that fit, each taken alone, are\n");
            let row = |change: &Change| {
                inert(&format!("  {}  (now {})\n", change.argument, shown(&change.from)))
            };
            text.extend(plan.largest.iter().map(row));
        }
        text + "\n"
    }

    /// What a launch adds to the JSON of its job, whose findings are `findings`.
    fn json(&self, findings: &Value, plan: Option<&LaunchPlan>) -> Value {
        let Assessment { versions, fix, break_even, settings, .. } = &self.assessment;
        let mut findings = findings.as_array().cloned().unwrap_or_default();
        for (finding, diagnosis) in findings.iter_mut().zip(&self.checked.diagnoses) {
            let mut causes = self.assessment.report.findings.iter().zip(&self.assessment.causes);
            let cause = causes.find(|(other, _)| other.violation == diagnosis.finding.violation);
            finding["setting"] =
                json!(cause.and_then(|(_, cause)| cause.as_ref()).map(setting_json));
        }
        let first = json!(self.checked.schedule_report())["init"][0].clone();
        let faults =
            |certain| self.faults(certain).map(|(fault, help)| fault_json(fault, help, &first));
        let arguments = |changes: &[Change]| {
            changes.iter().map(|change| change.argument.clone()).collect::<Vec<_>>()
        };
        let mut fields = json!({
            "findings": faults(true).chain(findings).chain(faults(false)).collect::<Vec<_>>(),
            "versions": versions.iter().map(|(version, verdict)| json!({ "version": version, "verdict": verdict.to_string() })).collect::<Vec<_>>(),
            "fix": fix.as_ref().map(|fix| json!({ "overrides": arguments(&fix.changes), "verdict": fix.verdict.to_string(), "only_for": fix.only_for })),
            "fits_up_to_tokens": break_even.as_ref().map(|length| length.tokens),
            "forwards_arguments": self.assessment.forwards_arguments,
            "settings": settings.iter().map(setting_json).collect::<Vec<_>>(),
            "assumptions": self.assessment.assumptions,
            "warnings": ([self.checked.view().warnings(), self.assessment.warnings.clone()].concat()),
        });
        if let Some(plan) = plan {
            fields["overrides"] = json!(arguments(&plan.changes));
            fields["advice"] = json!(arguments(&plan.largest));
            fields["schedule"] = json!(self.checked.schedule_report());
        }
        fields
    }
}

/// A finding is about the first transition that does not fit, and a later one may need far more.
fn higher_peak(finding: &Finding, report: &Report) -> Option<String> {
    let Violation { rule: Rule::GpuOverBudget, part: None, facts, .. } = finding.violation else {
        return None;
    };
    let end = if finding.severity == Severity::Risk { End::High } else { End::Low };
    let peak = report.gpu_peak(end);
    let is_higher = matches!(facts, Facts::Budget { needed, .. } if needed < peak);
    is_higher.then(|| format!("the most that a card needs at any time is {peak}"))
}

fn help(assessment: &Assessment) -> Vec<String> {
    let is_risky =
        assessment.versions.first().is_some_and(|(_, verdict)| *verdict == Verdict::AtRisk);
    let length = match &assessment.break_even {
        Some(length) => Some(length_help(length)),
        None => is_risky.then(|| "shorter sequences would not remove this risk".into()),
    };
    let fix = match &assessment.fix {
        Some(fix) => fix_help(fix, assessment.forwards_arguments),
        None if assessment.break_even.is_some() => {
            "no change to its settings was found that makes room for longer ones; if yours are no \
             longer, say so with --max-tokens"
                .into()
        }
        None => "no change to its offload, batch, engine or layout settings was found to cure \
                 this; try more memory, more cards or another sharding strategy"
            .into(),
    };
    length.into_iter().chain([fix]).collect()
}

fn length_help(BreakEven { tokens, change, suffices, .. }: &BreakEven) -> String {
    match change {
        _ if !suffices => format!(
            "the cards hold sequences of up to {tokens} tokens, but at any length the engine's \
             share may be too small for its KV pool"
        ),
        Some(change) => {
            format!("it fits with sequences padded to {tokens} tokens: {}", change.argument)
        }
        None => {
            format!("it fits with sequences of up to {tokens} tokens, prompt and response together")
        }
    }
}

fn fix_help(fix: &LaunchFix, can_append: bool) -> String {
    let version = fix.only_for.as_ref().map_or(String::new(), |name| format!("under {name} "));
    let outcome = if fix.verdict == Verdict::Ok { "is ok" } else { "fits at the low end" };
    let caveat = match fix.lowers_precision {
        true => "\nwhich stores weights in 16 bits, and so changes the results",
        false => "",
    };
    format!("{version}it {outcome} if you {}{caveat}", instructions(&fix.changes, can_append))
}

/// The arguments to append or, where they would be lost, the lines to edit.
fn instructions(changes: &[Change], can_append: bool) -> String {
    let line = |change: &Change| match &change.from.origin {
        _ if can_append => format!("\n  {}", change.argument),
        Some(origin @ Origin::File { .. }) => {
            format!("\n  {origin}: {}  (now {})", change.argument, shown(&change.from))
        }
        _ => format!("\n  add {}", change.argument),
    };
    let verb = if can_append { "append" } else { "edit the launch, which passes no arguments on:" };
    verb.to_owned() + &changes.iter().map(line).collect::<String>()
}

fn shown(setting: &UsedSetting) -> &str {
    if setting.value.is_empty() { "unset" } else { &setting.value }
}

/// Settings, with each prefix said once.
fn grouped<'a>(settings: impl Iterator<Item = &'a UsedSetting>) -> String {
    let split = |setting: &'a UsedSetting| {
        (setting.key.rsplit_once('.').unwrap_or(("", &setting.key)), &setting.value)
    };
    let mut settings: Vec<_> = settings.map(split).collect();
    settings.sort();
    let mut text = String::new();
    for group in settings.chunk_by(|a, b| a.0.0 == b.0.0) {
        let prefix = group.first().map_or("", |((prefix, _), _)| prefix);
        text += &if prefix.is_empty() { "\n ".to_owned() } else { format!("\n  {prefix}:") };
        for ((_, name), value) in group {
            let used = text.rsplit('\n').next().map_or(0, str::len);
            text += if used + name.len() + value.len() + 2 > WIDTH { "\n    " } else { " " };
            text += &format!("{name}={value}");
        }
    }
    text
}

fn locate(setting: &UsedSetting) -> Option<Location> {
    setting.origin.as_ref()?.locate(&setting.key)
}

fn blame(setting: &UsedSetting) -> String {
    format!("the setting behind it is {setting}")
}

fn fault_entry<'a>(fault: &'a Fault, help: &'a [String]) -> Entry<'a> {
    let Fault { rule, message, setting, certain, .. } = fault;
    // The label says where the setting is.
    let (label, location) = (blame(setting), None);
    Entry { rule: *rule, is_error: *certain, message, label, location, notes: &[], help }
}

fn render_fault(fault: &Fault, help: &[String]) -> String {
    let level = if fault.certain { Level::ERROR } else { Level::WARNING };
    let location = locate(&fault.setting);
    let group = Group::with_title(level.primary_title(&fault.message).id(fault.rule.name()));
    let group = match &location {
        Some(at) => {
            let label = format!("this is {}", inert(shown(&fault.setting)));
            group.element(
                snippet(at).annotation(AnnotationKind::Primary.span(at.span.clone()).label(label)),
            )
        }
        None => group.element(Level::NOTE.message(inert(&blame(&fault.setting)))),
    };
    render(&[group.elements(help.iter().map(|help| Level::HELP.message(inert(help))))])
}

/// A fault stops the launch before `first`, its first transition.
fn fault_json(fault: &Fault, help: &[String], first: &Value) -> Value {
    json!({
        "rule": fault.rule.name(),
        "severity": if fault.certain { "error" } else { "warning" },
        "consequence": fault.rule.consequence().to_string(),
        "message": fault.message,
        "transition": first,
        "step": 0,
        "phase": "init",
        "group": null,
        "location": locate(&fault.setting).as_ref().map(LocationReport::from),
        "holders": [],
        "help": help,
        "fixed_schedule": null,
        "setting": setting_json(&fault.setting),
    })
}

fn setting_json(setting: &UsedSetting) -> Value {
    json!({ "key": setting.key, "value": setting.value, "origin": setting.origin.as_ref().map(Origin::to_string) })
}

//! A launch's verdict and plan, for a terminal and for the page.

use std::collections::BTreeMap;

use annotate_snippets::{AnnotationKind, Group, Level};
use shardlock_check::Verdict;
use shardlock_launch::report::{CheckedLaunch, instructions};
use shardlock_launch::{Assessment, Fault, LaunchPlan, UsedSetting};

use crate::output::{BadInput, inert, render, snippet};
use crate::report::html::{self, Entry};
use crate::report::{BOLD, text};

/// The columns at which the list of defaults is wrapped.
const WIDTH: usize = 100;

pub(super) fn report(launch: &CheckedLaunch, plan: Option<&LaunchPlan>) -> String {
    let Assessment { verdict, assumptions, warnings, settings, .. } = &launch.assessment;
    let mut out = String::new();
    for (fault, help) in launch.faults() {
        out += &render_fault(fault, help);
        out += "\n\n";
    }
    out += &text::details(&launch.job.view());
    out += &labelled("defaults", &defaults(settings));
    for assumption in assumptions {
        out += &labelled("assumed", assumption);
    }
    for warning in warnings {
        out += &labelled("warning", warning);
    }
    out += &labelled("checked as", &versions(launch));
    if let Some(plan) = plan {
        out += &plan_text(launch, plan);
    }
    out + &text::verdict_line(*verdict, &launch.summary())
}

pub(super) fn page(launch: &CheckedLaunch) -> Result<String, BadInput> {
    let mut entries = Vec::new();
    for (fault, help) in launch.faults() {
        entries.push(Entry {
            rule: fault.rule,
            is_error: fault.certain,
            message: &fault.message,
            // The label says where the setting is.
            label: fault.setting.as_cause(),
            location: None,
            notes: &[],
            help,
        });
    }
    html::job_page(&launch.job, &launch.summary(), &entries)
}

/// `body` after its label, unless it begins on a line of its own.
fn labelled(label: &str, body: &str) -> String {
    let space = if body.is_empty() || body.starts_with('\n') { "" } else { " " };
    format!("{BOLD}{label}{BOLD:#}:{space}{}\n", inert(body))
}

fn versions(launch: &CheckedLaunch) -> String {
    let line = |(version, verdict): &(String, Verdict)| {
        if launch.versions_disagree() {
            format!("\n  {verdict:7}  {version}")
        } else {
            format!("\n  {version}")
        }
    };
    match launch.assessment.versions.as_slice() {
        [(only, _)] => only.clone(),
        several => several.iter().map(line).collect(),
    }
}

fn plan_text(launch: &CheckedLaunch, plan: &LaunchPlan) -> String {
    let mut out = String::from("\n");
    if plan.changes.is_empty() {
        out += &labelled("plan", "no change of placement does better");
    } else {
        out +=
            &labelled("plan", &instructions(&plan.changes, launch.assessment.forwards_arguments));
        let moved = launch.job.report.traffic_per_step().total();
        out += &format!(
            "Each rank then moves {moved} in a step, against {} now.\n",
            plan.moved_before
        );
    }
    if plan.drops_versions {
        out += "This is only for the versions above. For another, name it with --from.\n";
    }
    if !plan.largest.is_empty() {
        out += &labelled("advice", "the largest that fit, each taken alone, are");
        for change in &plan.largest {
            out += &inert(&format!("  {}  (now {})\n", change.argument, change.from.shown_value()));
        }
    }
    out + "\n"
}

/// The settings that were left at their defaults, with each prefix said once.
fn defaults(settings: &[UsedSetting]) -> String {
    let mut by_prefix: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for UsedSetting { key, value, origin } in settings {
        if origin.is_none() && !value.is_empty() {
            let (prefix, name) = key.rsplit_once('.').unwrap_or(("", key));
            by_prefix.entry(prefix).or_default().push(format!("{name}={value}"));
        }
    }
    let mut out = String::new();
    for (prefix, pairs) in by_prefix {
        let mut line = if prefix.is_empty() { " ".to_owned() } else { format!("  {prefix}:") };
        for pair in pairs {
            if line.len() + 1 + pair.len() > WIDTH {
                out += &format!("\n{line}");
                line = "   ".to_owned();
            }
            line += &format!(" {pair}");
        }
        out += &format!("\n{line}");
    }
    out
}

fn render_fault(fault: &Fault, help: &[String]) -> String {
    let level = if fault.certain { Level::ERROR } else { Level::WARNING };
    let location = fault.setting.location();
    let group = Group::with_title(level.primary_title(&fault.message).id(fault.rule.name()));
    let group = match &location {
        Some(at) => {
            let label = format!("this is {}", inert(fault.setting.shown_value()));
            let annotation = AnnotationKind::Primary.span(at.span.clone()).label(label);
            group.element(snippet(at).annotation(annotation))
        }
        None => group.element(Level::NOTE.message(inert(&fault.setting.as_cause()))),
    };
    render(&[group.elements(help.iter().map(|help| Level::HELP.message(inert(help))))])
}

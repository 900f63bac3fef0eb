//! A launch's verdict and plan, for a terminal and for the page.

use std::collections::BTreeMap;

use annotate_snippets::{AnnotationKind, Group, Level};
use shardlock_check::Verdict;
use shardlock_launch::observed::Observation;
use shardlock_launch::read::Origin;
use shardlock_launch::report::CheckedLaunch;
use shardlock_launch::{Assessment, Fault, Gauges, LaunchPlan, UsedSetting};

use super::observed;
use crate::output::{BadInput, inert, render, snippet};
use crate::report::html::{self, Entry, Extras};
use crate::report::{BOLD, bars, range, text};

/// The columns at which the list of defaults is wrapped.
const WIDTH: usize = 100;
const NEED_AND_USE: &str = "what the job needs decides the verdict; what the GPU would show includes \
                            cache that PyTorch would give back";

/// With `verbose`, every default and every version is listed.
pub(super) fn report(
    launch: &CheckedLaunch,
    plan: Option<&LaunchPlan>,
    observation: Option<&Observation>,
    verbose: bool,
) -> String {
    let Assessment { verdict, assumptions, left_out, warnings, settings, .. } = &launch.assessment;
    let view = launch.view();
    let faults = |faults: &[(&Fault, &[String])]| -> String {
        faults.iter().map(|(fault, help)| render_fault(fault, help) + "\n\n").collect()
    };
    let [ahead, after] = launch.faults_around_findings();

    let mut out = String::new();
    let death = observation.and_then(|it| it.death.as_ref());
    let is_said_next = death.map_or(!ahead.is_empty(), |death| death.message == view.headline);
    if *verdict != Verdict::Fails || !is_said_next {
        out += &text::lead(&view);
    }
    if let Some(plan) = plan {
        out += &super::plan::text(launch, plan);
    }
    out.extend(observation.map(observed::text));
    out += &[faults(&ahead), text::findings(&view), faults(&after), bars::render(&view)].concat();
    let [used, allocated] = gauges(launch);
    out += &labelled(
        "the GPU would show",
        &format!("{used}, with cache that PyTorch would give back, which decides no verdict"),
    );
    out += &labelled("the trainer would log", &format!("{allocated} as its peak allocated memory"));
    out += &text::notes(&view);
    for assumption in assumptions {
        out += &labelled("assumed", assumption);
    }
    for warning in warnings {
        out += &labelled("warning", warning);
    }
    if verbose {
        out += &labelled("defaults", &defaults(settings));
        out.extend(left_out.iter().map(|why| labelled("assumed", why)));
        out += &labelled("checked as", &versions(launch));
    } else {
        let count = settings.iter().filter(|setting| is_default(setting)).count();
        let plural = if count == 1 { "" } else { "s" };
        let tried = version_and_others(launch);
        out += &labelled(
            "checked as",
            &format!("{tried}, on {count} default{plural}; --verbose lists all"),
        );
    }
    out + &text::verdict_line(*verdict, &launch.summary())
}

pub(super) fn page(
    launch: &CheckedLaunch,
    observation: Option<&Observation>,
) -> Result<String, BadInput> {
    let Assessment { origin, assumptions, left_out, warnings, settings, .. } = &launch.assessment;
    let faults = launch.faults_around_findings().map(|faults| {
        let entries = faults.into_iter().map(|(fault, help)| Entry {
            rule: fault.rule,
            is_error: fault.certain,
            message: &fault.message,
            // The label says where the setting is.
            label: fault.setting.as_cause(),
            location: None,
            notes: &[],
            help,
        });
        entries.collect()
    });
    let name = match origin {
        Origin::File { path, .. } | Origin::Log { path, .. } => path.to_string(),
        Origin::CommandLine => "the command line".to_owned(),
    };
    let folded = |title: &str, text: String| {
        let text = html::escape(text.trim_start_matches('\n'));
        format!("<details><summary>{title}</summary><pre>{text}</pre></details>")
    };
    let [used, allocated] = gauges(launch);
    let mut extras = Extras {
        about: vec![("Launch", name), ("Framework", version_and_others(launch))],
        figures: vec![
            ("GPU would show, with cache", used),
            ("Trainer would log as allocated", allocated),
        ],
        faults,
        warnings,
        notes: [NEED_AND_USE.to_owned()].into_iter().chain(assumptions.iter().cloned()).collect(),
        more: folded("Versions tried", [&[versions(launch)], &left_out[..]].concat().join("\n"))
            + &folded("Defaults", defaults(settings)),
    };
    if launch.assessment.verdict != Verdict::Ok {
        extras.about.push(("Outcome", launch.summary()));
    }
    if let Some(observation) = observation {
        observed::add_to_page(observation, &mut extras);
    }
    html::job_page(&launch.job, &launch.view(), extras)
}

/// What the fullest GPU would show as used, and what the trainer would log as allocated.
fn gauges(launch: &CheckedLaunch) -> [String; 2] {
    let Gauges { gpu_used, torch_allocated, .. } = launch.assessment.gauges;
    [format!("about {gpu_used}"), range(torch_allocated.low, torch_allocated.high)]
}

/// The version that the report is of, and how many more were tried.
fn version_and_others(launch: &CheckedLaunch) -> String {
    match launch.assessment.versions.as_slice() {
        [] => String::new(),
        [(only, _)] => only.clone(),
        [(first, _), _] => format!("{first} and 1 other version"),
        [(first, _), others @ ..] => format!("{first} and {} other versions", others.len()),
    }
}

fn is_default(setting: &UsedSetting) -> bool {
    setting.origin.is_none() && !setting.value.is_empty()
}

/// `body` after its label, unless it begins on a line of its own.
pub(super) fn labelled(label: &str, body: &str) -> String {
    let space = if body.is_empty() || body.starts_with('\n') { "" } else { " " };
    format!("{BOLD}{label}{BOLD:#}:{space}{}\n", inert(body))
}

pub(super) fn versions(launch: &CheckedLaunch) -> String {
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

/// The settings that were left at their defaults, with each prefix said once.
fn defaults(settings: &[UsedSetting]) -> String {
    let mut by_prefix: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for UsedSetting { key, value, .. } in settings.iter().filter(|setting| is_default(setting)) {
        let (prefix, name) = key.rsplit_once('.').unwrap_or(("", key));
        by_prefix.entry(prefix).or_default().push(format!("{name}={value}"));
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
    let group = Group::with_title(level.primary_title(inert(&fault.message)).id(fault.rule.name()));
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

//! A launch's plan in words: its changes, what they cost, and advice.

use shardlock_check::Verdict;
use shardlock_launch::report::{CheckedLaunch, instructions};
use shardlock_launch::{Change, FewestGpus, LaunchPlan};

use super::text::{labelled, versions};
use crate::output::inert;
use crate::report::traffic;

/// Less than this many seconds is not worth naming.
const NOTICEABLE: f64 = 0.05;

pub(super) fn text(launch: &CheckedLaunch, plan: &LaunchPlan) -> String {
    let can_append = launch.assessment.forwards_arguments;
    let mut out = String::new();
    out.extend(plan.cluster.map(|cluster| fewest_gpus(cluster, launch.assessment.verdict)));
    if !plan.changes.is_empty() {
        out += &labelled("plan", &instructions(&plan.changes, can_append));
        out += &cost(launch, plan);
    } else if plan.cluster.is_none() {
        out += &labelled("plan", "no change does better");
    }
    if !plan.other_versions.is_empty() {
        out += &labelled("checked as", &versions(launch));
        out += "Other versions lack some of these keys. Without those keys they give the verdicts below,\n\
                and --from plans for one of them.\n";
        out.extend(
            plan.other_versions.iter().map(|(name, verdict)| format!("  {verdict:7}  {name}\n")),
        );
    }
    if let Some((changes, time)) = &plan.quicker {
        let step = seconds(time.total());
        let how = instructions(changes, can_append);
        let text = format!(
            "with smaller micro-batches a step takes about {step}; in place of the plan, {how}"
        );
        out += &labelled("quicker", &text);
    }
    if !plan.largest.is_empty() {
        let after = if plan.changes.is_empty() { "" } else { " after the plan" };
        out += &labelled(
            "advice",
            &format!("the largest that fit, each line taken alone{after}, are"),
        );
        out.extend(plan.largest.iter().map(|item| advice(item)));
    }
    out + "\n"
}

fn fewest_gpus(cluster: FewestGpus, verdict: Verdict) -> String {
    let FewestGpus { gpus, is_among_changes, without_streaming, .. } = cluster;
    let mut text = gpus.to_string();
    if verdict != Verdict::Ok {
        text += ", at the low end; no number of them holds the high end";
    }
    if !is_among_changes {
        text += &format!(
            "; have the launcher start that many processes, and check it with --gpus={gpus}"
        );
    }
    if let Some(more) = without_streaming {
        text +=
            &format!("\nThat trains from the host's memory, which is slow. {more} GPUs need not.");
    }
    labelled("fewest GPUs", &text)
}

fn cost(launch: &CheckedLaunch, plan: &LaunchPlan) -> String {
    let moved = traffic(launch.job.report.traffic_per_step().total());
    let step = seconds(plan.time.total());
    let mut out = if plan.cluster.is_some() {
        format!(
            "Each rank then moves {moved} in a step, which takes about {step} on a nominal GPU.\n"
        )
    } else {
        format!(
            "Each rank then moves {moved} in a step, against {} now.\n\
             On a nominal GPU a step then takes about {step}, against {} now.\n",
            traffic(plan.moved_before),
            seconds(plan.time_before.total())
        )
    };
    for (change, added) in plan.changes.iter().zip(&plan.added_seconds) {
        let Some(added) = added else { continue };
        let effect = match *added {
            added if added >= NOTICEABLE => format!("adds {}", seconds(added)),
            added if added <= -NOTICEABLE => format!("saves {}", seconds(-added)),
            _ => "adds no time".to_owned(),
        };
        out += &inert(&format!("  {effect:>14}  {}\n", change.from.key));
    }
    out
}

fn advice(item: &[Change]) -> String {
    let arguments: Vec<_> = item.iter().map(|change| change.argument.as_str()).collect();
    let values: Vec<_> = item.iter().map(|change| change.from.shown_value()).collect();
    inert(&format!("  {}  (now {})\n", arguments.join(" "), values.join(", ")))
}

fn seconds(count: f64) -> String {
    if count < 100.0 { format!("{count:.1} s") } else { format!("{count:.0} s") }
}

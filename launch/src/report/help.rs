//! What to do about a launch that is not `ok`, in words.

use shardlock_check::Verdict;
use shardlock_check::report::Fact;

use crate::read::Origin;
use crate::tune::assessment::FullBudget;
use crate::{Assessment, BreakEven, Change, LaunchFix, UsedSetting};

/// The length up to which the launch fits, if that matters, and then its fix.
pub(super) fn for_assessment(assessment: &Assessment) -> Vec<String> {
    let mut help = Vec::new();
    if assessment.translation.unseen_file.is_some() {
        return help;
    }
    let worst_verdict = assessment.versions.first().map(|(_, verdict)| *verdict);
    help.extend(assessment.full_budget.as_ref().map(for_full_budget));
    if let Some(break_even) = &assessment.break_even {
        help.push(for_length(break_even));
    } else if worst_verdict == Some(Verdict::AtRisk) {
        let is_lessened = assessment.open_fact.as_ref().is_some_and(|it| it.fact == Fact::Lengths);
        let but = if is_lessened { ", only lessen it" } else { "" };
        help.push(format!("shorter sequences would not remove this risk{but}"));
    }
    help.push(match (&assessment.fix, &assessment.break_even) {
        (Some(fix), _) => for_fix(fix, assessment.forwards_arguments),
        (None, Some(_)) => "no change to the launch's settings was found that makes room for \
                            longer sequences; if yours are no longer, say so with --max-tokens"
            .into(),
        (None, None) => without_fix(assessment),
    });
    help
}

/// A fault still has its own cure, where no change makes the whole launch fit.
fn without_fix(assessment: &Assessment) -> String {
    let cure = assessment.faults.iter().filter(|it| it.certain).find_map(|it| it.fix.as_ref());
    match cure {
        Some(cure) => format!(
            "`{}` must become {}, but that is not enough; `shardlock plan` searches further",
            cure.key, cure.value
        ),
        None => "no change to its offload, batch, engine or layout settings was found to cure \
                 this; try more memory, more GPUs or another sharding strategy"
            .into(),
    }
}

fn for_full_budget(FullBudget { setting, needs, has }: &FullBudget) -> String {
    let UsedSetting { key, value, .. } = setting;
    let text = format!("a micro-batch that fills {key}={value} needs at least {needs} of {has}");
    if needs > has {
        text + ", so the run fails once sequences are long enough to fill one"
    } else {
        text
    }
}

fn for_length(BreakEven { tokens, change, suffices, .. }: &BreakEven) -> String {
    if !suffices {
        return format!(
            "the GPUs hold sequences of up to {tokens} tokens, but at any length the engine's \
             share may be too small for its KV pool"
        );
    }
    match change {
        Some(change) => {
            format!("it fits with sequences padded to {tokens} tokens: {}", change.argument)
        }
        None => {
            format!("it fits with sequences of up to {tokens} tokens, prompt and response together")
        }
    }
}

fn for_fix(fix: &LaunchFix, can_append: bool) -> String {
    let version = fix.only_for.as_ref().map_or(String::new(), |name| format!("under {name} "));
    let outcome = if fix.verdict == Verdict::Ok { "is ok" } else { "fits at the low end" };
    let mut text =
        format!("{version}it {outcome} if you {}", instructions(&fix.changes, can_append));
    if fix.lowers_precision {
        text += "\nwhich stores weights in 16 bits, and so changes the results; `plan` tries larger changes that do not";
    }
    text
}

/// The arguments to append or, where the launch would drop them, the lines to edit.
pub fn instructions(changes: &[Change], can_append: bool) -> String {
    let removes_a_flag = changes.iter().any(|change| change.argument.starts_with('~'));
    let verb = match (can_append, removes_a_flag) {
        (true, false) => "append",
        (true, true) => "append or remove",
        (false, _) => "edit the launch, which passes no arguments on:",
    };
    let mut text = verb.to_owned();
    for Change { from, argument, .. } in changes {
        if let Some((name, _)) = argument.strip_prefix('~').and_then(|it| it.split_once('=')) {
            let place = from.origin.as_ref().map_or(String::new(), |at| format!(" from {at}"));
            text += &format!("\n  remove --{name}{place}");
            continue;
        }
        text += &match &from.origin {
            _ if can_append => format!("\n  {argument}"),
            Some(origin @ Origin::File { .. }) => {
                format!("\n  {origin}: {argument}  (now {})", from.shown_value())
            }
            _ => format!("\n  add {argument}"),
        };
    }
    text
}

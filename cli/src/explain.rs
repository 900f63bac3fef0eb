//! `shardlock explain`

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use shardlock_check::{Example, Side};
use shardlock_core::Rule;
use shardlock_job::suggest;

use crate::output::{Answer, BadInput, Outcome};
use crate::report::BOLD;

const EXAMPLES: &str = "\
Examples:
  shardlock explain
  shardlock explain unsharded-reload";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A rule's name, such as unsharded-reload
    rule: Option<String>,
}

#[derive(Serialize)]
struct RuleReport {
    rule: &'static str,
    consequence: String,
    summary: &'static str,
    explanation: &'static str,
    advice: &'static str,
    /// Left out in the list of all rules.
    #[serde(skip_serializing_if = "Option::is_none")]
    example: Option<ExampleReport>,
}

#[derive(Serialize)]
struct ExampleReport {
    failing: String,
    passing: String,
    transition: String,
    step: u64,
    message: String,
}

#[derive(Serialize)]
struct RulesReport {
    rules: Vec<RuleReport>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let Some(name) = &args.rule else { return list() };
    let rule = Rule::from_name(&name.trim().to_lowercase().replace('_', "-")).ok_or_else(|| {
        let known = suggest(name, Rule::ALL.iter().map(|rule| rule.name()));
        BadInput::new(format!("unknown rule `{name}`")).help(known)
    })?;
    let missing = || BadInput::new(format!("`{rule}` has no failing example"));
    let example = Example::of(rule).ok_or_else(missing)?;
    let refusal = example.run(Side::Failing)?.ok_or_else(missing)?;
    let text = format!(
        "{BOLD}{rule}{BOLD:#} ({})\n\nRefuses {}.\n\n{}\n\nTo fix it: {}.\n\n\
         {BOLD}Example{BOLD:#}: this job fails with the `-` lines, and passes with the `+` lines \
         instead.\n\n{}\nIt fails {}:\n  {}\n",
        rule.consequence(),
        rule.summary(),
        rule.explanation(),
        rule.advice(),
        example.diff().lines().map(coloured).collect::<String>(),
        refusal.place(),
        refusal.message,
    );
    let example = ExampleReport {
        failing: example.job_file(Side::Failing),
        passing: example.job_file(Side::Passing),
        transition: refusal.transition,
        step: refusal.step,
        message: refusal.message,
    };
    Answer::new(text, &RuleReport { example: Some(example), ..describe(rule) }, false)
}

fn coloured(line: &str) -> String {
    let style = match line.chars().next() {
        Some('-') => AnsiColor::Red.on_default(),
        Some('+') => AnsiColor::Green.on_default(),
        _ => Style::new(),
    };
    format!("  {style}{line}{style:#}\n")
}

fn list() -> Outcome {
    let line = |rule: &Rule| format!("{BOLD}{rule:19}{BOLD:#}{}\n", rule.summary());
    let rules = Rule::ALL.iter().copied().map(describe).collect();
    Answer::new(Rule::ALL.iter().map(line).collect(), &RulesReport { rules }, false)
}

fn describe(rule: Rule) -> RuleReport {
    RuleReport {
        rule: rule.name(),
        consequence: rule.consequence().to_string(),
        summary: rule.summary(),
        explanation: rule.explanation(),
        advice: rule.advice(),
        example: None,
    }
}

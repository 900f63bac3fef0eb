//! `shardlock explain`

use serde_json::{Value, json};
use shardlock_core::Rule;
use shardlock_job::suggest;

use crate::output::{Answer, BadInput, Outcome};
use crate::report::BOLD;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A rule's name, such as unsharded-reload
    rule: Option<String>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let Some(name) = &args.rule else { return Ok(list()) };
    let rule = Rule::from_name(&name.trim().to_lowercase().replace('_', "-")).ok_or_else(|| {
        let known = suggest(name, Rule::ALL.iter().map(|rule| rule.name()));
        BadInput::new(format!("unknown rule `{name}`")).help(known)
    })?;
    let text = format!(
        "{BOLD}{rule}{BOLD:#} ({})\n\nRefuses {}.\n\n{}\n\nTo fix it: {}.\n",
        rule.consequence(),
        rule.summary(),
        rule.explanation(),
        rule.advice(),
    );
    Ok(Answer { text, json: describe(rule), failed: false })
}

fn list() -> Answer {
    let line = |rule: &Rule| format!("{BOLD}{rule:19}{BOLD:#}{}\n", rule.summary());
    let rules: Vec<Value> = Rule::ALL.iter().copied().map(describe).collect();
    Answer {
        text: Rule::ALL.iter().map(line).collect(),
        json: json!({ "rules": rules }),
        failed: false,
    }
}

fn describe(rule: Rule) -> Value {
    json!({
        "rule": rule.name(),
        "consequence": rule.consequence().to_string(),
        "summary": rule.summary(),
        "explanation": rule.explanation(),
        "advice": rule.advice(),
    })
}

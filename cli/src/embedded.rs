//! The commands that give a verdict, for the Python package to call. They print nothing.
//!
//! Each takes its input, and then overrides and flags as the command does. An error is the
//! diagnostic, for input that is bad or not modelled.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Args, FromArgMatches};
use shardlock_check::Verdict;
use shardlock_check::report::FindingReport;

use crate::launch::sorted_words;
use crate::output::{Outcome, encode, printable};

/// A verdict, and the report on it.
#[derive(Debug)]
pub struct Reply {
    /// Whether the job will run.
    pub verdict: Verdict,
    /// Errors first.
    pub findings: Vec<FindingReport>,
    /// The report as the command prints it, without colour.
    pub text: String,
    /// The report as `--json` prints it.
    pub json: String,
}

/// Checks a job file or a launch.
pub fn check(input: OsString, flags: Vec<OsString>) -> Result<Reply, String> {
    let parser = parser::<crate::check::Args>("shardlock check");
    let words = sorted_words(&parser, [vec![input], flags].concat());
    reply(crate::check::run(&parse(parser, words)?))
}

/// Plans a job file or a launch.
pub fn plan(input: OsString, flags: Vec<OsString>) -> Result<Reply, String> {
    let parser = parser::<crate::plan::Args>("shardlock plan");
    let words = sorted_words(&parser, [vec![input], flags].concat());
    reply(crate::plan::run(&parse(parser, words)?))
}

/// Checks a recorded run again.
pub fn replay(input: OsString, flags: Vec<OsString>) -> Result<Reply, String> {
    let parser = parser::<crate::replay::Args>("shardlock replay");
    reply(crate::replay::run(&parse(parser, [vec![input], flags].concat())?))
}

/// Tries other orders of a job's moves.
pub fn explore(input: OsString, flags: Vec<OsString>) -> Result<Reply, String> {
    let parser = parser::<crate::explore::Args>("shardlock explore");
    reply(crate::explore::run(&parse(parser, [vec![input], flags].concat())?))
}

fn parser<A: Args>(name: &'static str) -> clap::Command {
    // A reply has both forms, so this flag is allowed and changes nothing.
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).hide(true);
    let mut parser = A::augment_args(clap::Command::new(name).no_binary_name(true)).arg(json);
    parser.build();
    parser
}

fn parse<A: FromArgMatches>(parser: clap::Command, words: Vec<OsString>) -> Result<A, String> {
    let parsed = parser.try_get_matches_from(words).and_then(|it| A::from_arg_matches(&it));
    parsed.map_err(|error| printable(&error.to_string()))
}

fn reply(outcome: Outcome) -> Result<Reply, String> {
    let plain = |text: &str| anstream::adapter::strip_str(text).to_string();
    let answer = outcome.map_err(|error| plain(&error.render()))?;
    let no_verdict = "these arguments give no verdict; run the `shardlock` command for them";
    Ok(Reply {
        verdict: answer.verdict.ok_or(no_verdict)?,
        findings: answer.findings,
        text: plain(&printable(&answer.text)),
        json: encode(answer.json),
    })
}

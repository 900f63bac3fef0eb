//! One line for each file, a summary, and annotations for GitHub.

use std::collections::BTreeMap;

use serde::Serialize;
use shardlock_check::Verdict;
use shardlock_check::report::LocationReport;
use shardlock_launch::RefusalKind;

use super::files::{Input, from_root};
use super::{Finding, Judged};
use crate::check::Args;
use crate::output::{Answer, BadInput, ErrorReport, Outcome, inert};

/// Every outcome, in the order of the summary.
const OUTCOMES: [&str; 7] =
    ["ok", "at-risk", "fails", "broken", "incomplete", "not-modelled", "not-a-launch"];

#[derive(Serialize)]
struct Report<'a> {
    results: Vec<FileReport<'a>>,
    /// How many files had each outcome.
    summary: BTreeMap<&'static str, usize>,
}

#[derive(Serialize)]
struct FileReport<'a> {
    input: String,
    #[serde(flatten)]
    outcome: OutcomeReport<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum OutcomeReport<'a> {
    Judged {
        verdict: Verdict,
        headline: &'a str,
        location: Option<&'a LocationReport>,
        unknown_keys: &'a [String],
        warnings: &'a [String],
    },
    Refused {
        error: ErrorReport<'a>,
    },
}

impl Finding {
    fn outcome(&self) -> String {
        match self {
            Self::Judged(judged) => judged.verdict.to_string(),
            Self::Refused(error) => error.kind.name().to_owned(),
        }
    }

    fn is_of_kind(&self, kind: RefusalKind) -> bool {
        matches!(self, Self::Refused(error) if error.kind == kind)
    }

    fn message(&self) -> String {
        match self {
            Self::Judged(Judged { headline, warnings, .. }) => match warnings.len() {
                0 => headline.clone(),
                1 => format!("{headline} (1 warning)"),
                count => format!("{headline} ({count} warnings)"),
            },
            Self::Refused(BadInput { message, help: Some(help), .. }) => {
                format!("{message}; {help}")
            }
            Self::Refused(error) => error.message.clone(),
        }
    }

    /// The exit status that it alone would give.
    fn status(&self, args: &Args) -> u8 {
        match self {
            Self::Judged(judged) => {
                args.report.is_launch_failure(judged.verdict, &judged.unknown_keys).into()
            }
            _ if self.is_of_kind(RefusalKind::NotALaunch) => 0,
            _ if self.is_of_kind(RefusalKind::NotModelled) && !args.report.is_strict() => 0,
            Self::Refused(_) => 2,
        }
    }

    fn to_report(&self) -> OutcomeReport<'_> {
        match self {
            Self::Judged(Judged {
                verdict, headline, location, unknown_keys, warnings, ..
            }) => {
                let location = location.as_ref();
                OutcomeReport::Judged {
                    verdict: *verdict,
                    headline,
                    location,
                    unknown_keys,
                    warnings,
                }
            }
            Self::Refused(error) => OutcomeReport::Refused { error: error.to_report() },
        }
    }
}

pub(super) fn answer(results: &[(Input, Finding)], args: &Args) -> Outcome {
    let count = |outcome| results.iter().filter(|(_, it)| it.outcome() == outcome).count();
    let is_listed = |(input, finding): &&(Input, Finding)| {
        input.is_named || args.launch.verbose || !finding.is_of_kind(RefusalKind::NotALaunch)
    };
    let listed: Vec<_> = results.iter().filter(is_listed).collect();
    let has_folder = args.job.path.is_dir() || results.iter().any(|(input, _)| !input.is_named);
    if has_folder && results.len() == count("not-a-launch") && !args.launch.verbose {
        return Err(BadInput::new("there is no launch or job file in these paths")
            .help("--verbose says why each file is none")
            .of_kind(RefusalKind::NotALaunch));
    }

    let mut text = String::new();
    for (input, finding) in &listed {
        let line =
            format!("{:<13} {}: {}", finding.outcome(), input.path.display(), finding.message());
        text += &format!("{}\n", inert(&line.replace('\n', " ")));
    }
    let counts = OUTCOMES.map(|outcome| (outcome, count(outcome)));
    let found = counts.iter().filter(|(_, count)| *count > 0);
    let found: Vec<_> = found.map(|(outcome, count)| format!("{count} {outcome}")).collect();
    let files = if results.len() == 1 { "file" } else { "files" };
    text += format!("\n{} {files}: {}", results.len(), found.join(", ")).trim_end_matches(": ");
    text += "\n";
    if count("at-risk") + count("fails") > 0 {
        text += "`shardlock check FILE` gives the whole report on one, with a fix.\n";
    }
    if args.github {
        // The runner would obey a command within the lines above, which have users' text.
        text = text.replace("##[", "# #[");
        text.extend(listed.iter().filter_map(|(input, it)| annotation(input, it, it.status(args))));
    }

    let report = Report {
        results: listed
            .iter()
            .map(|it| FileReport {
                input: it.0.path.display().to_string(),
                outcome: it.1.to_report(),
            })
            .collect(),
        summary: counts.into(),
    };
    // A launch that fails is the news, whatever else could not be read.
    let statuses = results.iter().map(|(_, finding)| finding.status(args));
    let status = statuses.filter(|status| *status > 0).min().unwrap_or(0);
    Ok(Answer { status, ..Answer::new(text, &report, false)? })
}

/// A workflow command, by which GitHub Actions marks a line of a pull request.
fn annotation(input: &Input, finding: &Finding, status: u8) -> Option<String> {
    let location = match finding {
        Finding::Judged(Judged { verdict: Verdict::Ok, unknown_keys, .. })
            if unknown_keys.is_empty() =>
        {
            return None;
        }
        _ if finding.is_of_kind(RefusalKind::NotALaunch) => return None,
        Finding::Judged(judged) => judged.location.clone(),
        Finding::Refused(error) => error.place(),
    };
    let (file, line) =
        location.map_or((input.path.display().to_string(), 1), |it| (it.file, it.line.max(1)));
    let data = |text: &str| inert(text).replace('%', "%25").replace('\n', "%0A");
    let property = |text: &str| data(text).replace(':', "%3A").replace(',', "%2C");
    let level = if status == 0 { "warning" } else { "error" };
    let title = property(&format!("shardlock: {} {}", input.path.display(), finding.outcome()));
    let file = property(&from_root(&file));
    Some(format!("::{level} file={file},line={line},title={title}::{}\n", data(&finding.message())))
}

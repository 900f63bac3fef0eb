//! Which one fact would settle a launch that is at risk, and the flag that supplies it.
//!
//! A job's own doubts are its tokens, its floors and its approximate terms. A launch adds its version,
//! and its tokens follow from the lengths of its sequences, which are tried by running the recipe again.

use shardlock_check::report::{Doubt, Fact, OpenFact, Source, doubts, widest};
use shardlock_check::{PeakHolder, Verdict, check};
use shardlock_core::Bytes;
use shardlock_job::{Job, Term};

use super::matrix::{VersionMatrix, VersionResult};
use crate::Options;
use crate::recipe::lengths::SHORTEST;

const GUARDED_RUN: &str = "run it once with SHARDLOCK_GUARD=1 SHARDLOCK_JOURNAL=run";

/// The other way to supply lengths, for whoever has not given a log.
pub(crate) const OR_A_LOG: &str = ", or --log with the log of an earlier run";

/// How to settle what no flag can.
pub(crate) fn measure_peaks() -> String {
    format!("{GUARDED_RUN}, and see the real peaks with `shardlock replay run`")
}

/// `None` unless the launch is at risk.
pub(super) fn find(matrix: &VersionMatrix<'_>) -> Option<OpenFact> {
    if matrix.verdict() != Verdict::AtRisk {
        return None;
    }
    // No other fact makes a version that fails agree with one that is ok, and where most versions
    // have a verdict, the user's probably does.
    let count = |verdict| matrix.results.iter().filter(|it| it.verdict == verdict).count();
    let is_split = count(Verdict::Ok) > 0 && count(Verdict::Fails) > 0;
    if is_split || count(Verdict::AtRisk) * 2 <= matrix.results.len() {
        return Some(version(matrix));
    }
    let open = matrix.results.iter().find(|it| it.verdict == Verdict::AtRisk)?;
    let mut fact = within_version(matrix, open);
    if count(Verdict::AtRisk) < matrix.results.len()
        && !fact.as_ref().is_some_and(|fact| fact.suffices && fact.fact == Fact::Lengths)
    {
        fact = Some(version(matrix));
    }
    fact
}

fn version(matrix: &VersionMatrix<'_>) -> OpenFact {
    let mut counts = Vec::new();
    for verdict in [Verdict::Fails, Verdict::AtRisk, Verdict::Ok] {
        let count = matrix.results.iter().filter(|it| it.verdict == verdict).count();
        if count > 0 {
            counts.push(format!("{verdict} under {count}"));
        }
    }
    let message = format!("the version; of those tried, the verdict is {}", counts.join(", "));

    // A label is the framework's release, and then perhaps ` with ` and the engine's.
    let release = |result| matrix.label(result).split(" with ").next().map(String::from);
    let mut needs_release = false;
    let mut needs_engine = false;
    for one in &matrix.results {
        for other in &matrix.results {
            let is_same_release = release(one) == release(other);
            needs_release |= !is_same_release;
            needs_engine |= is_same_release && one.verdict != other.verdict;
        }
    }
    let from = format!("--from {}@VERSION", matrix.framework.name());
    let name = matrix.results.first().map_or("vllm", |it| it.versions.engine.engine.name());
    let engine = format!("--{} VERSION", name.to_lowercase());
    let flags = match (needs_release, needs_engine) {
        (true, true) => format!("{from} and {engine}"),
        (true, false) => from,
        (false, _) => engine,
    };
    OpenFact::new(Fact::Version, message, format!("give {flags}"), true)
}

/// What is open under the one version that `open` is of.
fn within_version(matrix: &VersionMatrix<'_>, open: &VersionResult) -> Option<OpenFact> {
    let job = open.job();
    let lengths = lengths(matrix, open);
    if open.report().verdict == Verdict::Ok {
        // Only a fault that long sequences bring about is left.
        let doubt =
            Doubt { source: Source::Tokens, swing: Bytes::ZERO, can_pass: true, can_fail: false };
        return Some(of_lengths(doubt, "--max-tokens"));
    }
    let judge = |job: &Job| check(job, job.schedule.as_ref()?).ok();
    let mut all = doubts(job, open.report(), judge);
    if let Some((doubt, _)) = lengths {
        all.retain(|known| known.source != Source::Tokens);
        all.push(doubt);
    }
    let doubt = widest(all)?;
    if doubt.source == Source::Holder(PeakHolder::Buffers(Term::UnitGradients))
        && let Some(supply) = &open.translation.settles_deferral
    {
        return Some(doubt.worded(Fact::Version, "the version's way to reduce", supply.clone()));
    }
    let measure = measure_peaks();
    Some(match (doubt.source, lengths, open.versions.audit.savings.first()) {
        (Source::Tokens, Some((_, flags)), _) => of_lengths(doubt, flags),
        (Source::Tokens, None, Some(saving)) => {
            doubt.worded(Fact::Term, &format!("saving of {}", saving.what), measure)
        }
        // The lengths are known, and not how they fall into micro-batches.
        (Source::Tokens, None, None) => {
            doubt.worded(Fact::Term, "tokens in the fullest micro-batch", measure)
        }
        (Source::Floors, ..) if matrix.options.floor.is_some() => {
            doubt.worded(Fact::Term, "workspaces and the engine's graphs", measure)
        }
        (Source::Floors, ..) => {
            let supply = format!("{GUARDED_RUN}, and give --journals run");
            doubt.worded(Fact::Floors, "the process floors", supply)
        }
        (Source::Holder(holder), ..) => doubt.worded(Fact::Term, &holder.name(&job.names), measure),
    })
}

fn of_lengths(doubt: Doubt, flags: &str) -> OpenFact {
    let supply = format!("give {flags}{OR_A_LOG}");
    doubt.worded(Fact::Lengths, "the lengths of sequences", supply)
}

/// What the lengths that were not given can do, and the flags for them. `None` if they do nothing.
fn lengths(matrix: &VersionMatrix<'_>, open: &VersionResult) -> Option<(Doubt, &'static str)> {
    let Options { mean_tokens, max_tokens, .. } = matrix.options;
    let flags = match (mean_tokens, max_tokens) {
        (None, None) => "--mean-tokens and --max-tokens",
        (None, Some(_)) => "--mean-tokens",
        (Some(_), None) => "--max-tokens",
        (Some(_), Some(_)) => return None,
    };
    let only_open = matrix.narrowed(|_, result| std::ptr::eq(result, open));
    let with_length = |tokens: u64| {
        let mut options = matrix.options.clone();
        options.mean_tokens = mean_tokens.or(Some(tokens));
        options.max_tokens = max_tokens.or(Some(tokens));
        only_open.results_with(&[], &options).next().flatten()
    };
    let longest = open.translation.longest;
    let least = with_length(mean_tokens.unwrap_or(SHORTEST).min(longest))?;
    let most = with_length(longest)?;
    let doubt = Doubt {
        // Unlike the reports' own verdicts, these count the launch's faults.
        can_pass: least.verdict == Verdict::Ok,
        can_fail: most.verdict == Verdict::Fails,
        ..Doubt::between(Source::Tokens, open.job(), open.report(), least.report(), most.report())
    };
    (doubt.suffices() || doubt.swing > Bytes::ZERO).then_some((doubt, flags))
}

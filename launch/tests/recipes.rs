//! Seeded properties of checking and planning launches with any mix of settings.

use std::cell::RefCell;
use std::path::Path;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use shardlock_check::Verdict;
use shardlock_check::report::Fact;
use shardlock_core::{Bytes, Rule};
use shardlock_launch::read::Launch;
use shardlock_launch::{Change, Options, check, plan};

const SEED: u64 = 5;

/// A value of `--from`, and the launch's arguments.
type Case = (&'static str, Vec<String>);

/// The tables of every `draws.txt` in a framework's folder, with a blank line between two.
///
/// Each line is a key and the values that it may take, where `-` leaves it out. A table's first line
/// has the values of `--from`.
static TABLES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let frameworks = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/frameworks");
    let entries = std::fs::read_dir(frameworks).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|it| it.path()).filter(|it| it.is_dir()).collect();
    folders.sort();
    let mut tables = Vec::new();
    for folder in folders {
        let text = std::fs::read_to_string(folder.join("draws.txt")).unwrap_or_default();
        assert!(text.starts_with("--from "), "{} needs a draws.txt", folder.display());
        tables.extend(text.split("\n\n").map(String::from));
    }
    tables
});

/// Runs `test` on as many launches for each value of `--from`, each with a draw of `more`. Each
/// value starts from a fixed seed, so a new framework changes no other's launches. Returns their number.
fn for_each_launch<S: Strategy + Clone>(
    more: S,
    test: impl Fn(Case, S::Value) -> Result<(), TestCaseError>,
) -> u32 {
    let mut cases = 0;
    for table in TABLES.iter() {
        let (first, lines) = table.split_once('\n').unwrap_or_default();
        for (from, number) in first.split_whitespace().skip(1).zip(0..) {
            let arguments: Vec<_> = lines.lines().map(argument).collect();
            let config = config(number);
            cases += config.cases;
            let outcome = TestRunner::new(config).run(&(arguments, more.clone()), |(all, more)| {
                test((from, all.into_iter().flatten().collect()), more)
            });
            assert!(outcome.is_ok(), "{from}, default seed {SEED}: {outcome:?}");
        }
    }
    cases
}

/// One of the values on a line of a table, and now and then an absurd one.
fn argument(line: &'static str) -> impl Strategy<Value = Option<String>> {
    let mut words = line.split_whitespace();
    let key = words.next().unwrap_or_default();
    let usual = prop::sample::select(words.collect::<Vec<_>>());
    let absurd = prop::sample::select(vec!["0", "-1", "1000000000"]);
    prop_oneof![200 => usual, 1 => absurd]
        .prop_map(move |value| (value != "-").then(|| format!("{key}={value}")))
}

fn config(offset: u64) -> ProptestConfig {
    let mut config = ProptestConfig::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(SEED + offset);
    }
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 1;
    }
    ProptestConfig { failure_persistence: None, max_shrink_iters: 64, ..config }
}

/// How many cases reached each assertion.
#[derive(Debug, Default)]
struct Reached {
    verdicts: u32,
    fixes: u32,
    plans_with_changes: u32,
    advice: u32,
}

/// `PROPTEST_RNG_SEED` with `PROPTEST_CASES` widens the search.
#[test]
fn fixes_and_advice_pass_and_plans_do_no_harm() {
    let reached = RefCell::new(Reached::default());
    let cases = for_each_launch(Just(()), |case, ()| try_case(case, &mut reached.borrow_mut()));
    let reached = reached.into_inner();
    println!("{reached:?} of {cases}");
    assert!(reached.verdicts * 4 >= cases * 3);
    assert!(reached.advice >= cases);
    assert!(reached.fixes * 4 >= cases);
    assert!(reached.plans_with_changes * 4 >= cases);
}

fn try_case((from, arguments): Case, reached: &mut Reached) -> Result<(), TestCaseError> {
    let mut options = Options::new(Bytes::gib(48));
    options.from = Some(from.parse()?);
    options.models.push((None, "Qwen/Qwen2.5-7B".into()));
    let with = |changes: &[Change]| {
        let appended = changes.iter().map(|change| change.argument.clone());
        let all: Vec<String> = arguments.iter().cloned().chain(appended).collect();
        Launch::from_arguments(&all, &Default::default(), &[])
    };
    let Ok(found) = check(&with(&[]), &options) else { return Ok(()) };
    reached.verdicts += 1;
    // A recipe's own order of moves breaks no rule: only sizes can.
    let by_size = [Rule::GpuOverBudget, Rule::HostOverBudget, Rule::Indivisible];
    for finding in &found.report.findings {
        prop_assert!(by_size.contains(&finding.violation.rule), "{finding:?}");
    }

    let verdict_with =
        |changes: &[Change]| check(&with(changes), &options).map(|found| found.verdict).ok();
    if let Some(fix) = found.fix.as_ref().filter(|fix| fix.only_for.is_none()) {
        reached.fixes += 1;
        prop_assert!(verdict_with(&fix.changes).is_some_and(|verdict| verdict <= fix.verdict));
    }

    let planned = plan(&with(&[]), &options, Bytes::ZERO)?;
    if !planned.changes.is_empty() {
        reached.plans_with_changes += 1;
    }
    prop_assert_eq!(verdict_with(&planned.changes), Some(planned.assessment.verdict));
    prop_assert!(planned.assessment.verdict <= found.verdict);
    if found.verdict == Verdict::Ok {
        prop_assert!(planned.time.total() <= planned.time_before.total());
    }
    for item in &planned.largest {
        reached.advice += 1;
        let advised = [&planned.changes[..], item].concat();
        prop_assert_eq!(verdict_with(&advised), Some(Verdict::Ok), "{:?}", item);
    }
    if let Some((changes, _)) = &planned.quicker {
        prop_assert_eq!(verdict_with(changes), Some(Verdict::Ok));
    }
    Ok(())
}

/// Each launch is given a GPU between its two ends, with and without its version and its lengths.
#[test]
fn every_risk_names_a_fact_that_is_still_open() {
    let facts = RefCell::new(Vec::new());
    let knowledge = (any::<bool>(), 0..3_usize, 1..8_u64);
    let cases = for_each_launch(knowledge, |case, (has_version, lengths, eighths)| {
        let (from, arguments) = case;
        let name = from.split('@').next().unwrap_or_default();
        let mut options = Options::new(Bytes::gib(80));
        options.from = Some(if has_version { from } else { name }.parse()?);
        options.models.push((None, "Qwen/Qwen2.5-7B".into()));
        options.max_tokens = (lengths > 0).then_some(400);
        options.mean_tokens = (lengths > 1).then_some(300);
        let launch = Launch::from_arguments(&arguments, &Default::default(), &[]);
        let Ok(roomy) = check(&launch, &options) else { return Ok(()) };
        let [low, high] = [&roomy.report.low, &roomy.report.high].map(|usage| usage.gpu_peak());
        options.gpu_memory = low + Bytes((high - low).0 / 8 * eighths);

        for found in [roomy].into_iter().chain(check(&launch, &options)) {
            prop_assert_eq!(found.open_fact.is_some(), found.verdict == Verdict::AtRisk);
            let Some(open) = found.open_fact else { continue };
            prop_assert_eq!(open.term.is_some(), open.fact == Fact::Term);
            prop_assert!(open.fact != Fact::Version || found.versions.len() > 1);
            prop_assert!(open.fact != Fact::Lengths || lengths < 2, "{open:?}");
            facts.borrow_mut().push(open.fact);
        }
        Ok(())
    });
    let facts = facts.into_inner();
    println!("{facts:?}");
    assert!(facts.len() * 6 >= cases as usize, "{facts:?}");
}

//! Our verdicts against other people's runs on real GPUs. `docs/accuracy.md` describes the files
//! beside this one, and its table is what these tests print.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod recordings;
mod timings;

use std::collections::HashMap;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

const MIB: f64 = (1 << 20) as f64;
const GIB: f64 = (1 << 30) as f64;

/// The lengths that a run's authors observed.
#[derive(Clone, Copy, Default, Deserialize)]
struct Lengths {
    mean_tokens: Option<u64>,
    max_tokens: Option<u64>,
}

fn check(args: &[String], lengths: Lengths) -> Value {
    report("check", args, lengths)
}

fn report(subcommand: &str, args: &[String], lengths: Lengths) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardlock"));
    command.args([subcommand, "--json"]).env("HF_HUB_OFFLINE", "1");
    command.args(lengths.mean_tokens.map(|tokens| format!("--mean-tokens={tokens}")));
    command.args(lengths.max_tokens.map(|tokens| format!("--max-tokens={tokens}")));
    let report: Value =
        serde_json::from_slice(&command.args(args).output().unwrap().stdout).unwrap();
    assert!(report["verdict"].is_string(), "{report}");
    report
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole as f64
}

/// How a row of the benchmark becomes a launch.
#[derive(Deserialize)]
struct Benchmark {
    flags: Vec<String>,
    /// Its peaks are NVML's, which counts this much more than CUDA does.
    hidden_from_cuda_mib: f64,
    args: Vec<String>,
    /// The keys that each column sets.
    columns: HashMap<String, Vec<String>>,
    by_adaptation: HashMap<String, Vec<String>>,
}

struct Configuration {
    args: Vec<String>,
    lengths: Lengths,
    outcome: &'static str,
    /// As CUDA would report it.
    peak_mib: Option<f64>,
}

fn configurations() -> Vec<Configuration> {
    let benchmark: Benchmark = serde_json::from_str(include_str!("rlvrambench.json")).unwrap();
    let mut lines = include_str!("rlvrambench.csv").lines();
    let names: Vec<&str> = lines.next().unwrap().split(',').collect();
    let configuration = |line: &'static str| {
        let row: HashMap<&str, &str> = names.iter().copied().zip(line.split(',')).collect();
        let adaptation = &benchmark.by_adaptation[row["adaptation"]];
        let mut args = [&benchmark.flags[..], &benchmark.args, adaptation].concat();
        for (column, keys) in &benchmark.columns {
            args.extend(keys.iter().map(|key| format!("{key}={}", row[column.as_str()])));
        }
        let tokens = |column| row[column].parse().ok();
        let peak: Option<f64> = row["peak_mib"].parse().ok();
        Configuration {
            args,
            lengths: Lengths {
                mean_tokens: tokens("mean_tokens"),
                max_tokens: tokens("max_tokens"),
            },
            outcome: row["outcome"],
            peak_mib: peak.map(|peak| peak - benchmark.hidden_from_cuda_mib),
        }
    };
    lines.map(configuration).collect()
}

#[test]
fn the_benchmark_bears_out_our_verdicts() {
    let mut results = Vec::new();
    let mut errors = Vec::new();
    for configuration in configurations() {
        let report = check(&configuration.args, configuration.lengths);
        let used = report["gpu_used_bytes"].as_f64().unwrap() / MIB;
        errors.extend(configuration.peak_mib.map(|peak| (used / peak - 1.0).abs()));
        results.push((configuration.outcome, report["verdict"].clone()));
    }
    let count = |outcome| {
        let verdicts = ["ok", "at-risk", "fails"];
        verdicts
            .map(|verdict| results.iter().filter(|it| it.0 == outcome && it.1 == verdict).count())
    };
    let [failed, above, within] = ["memory_failure", "above_margin", "within_margin"].map(count);
    let mean_error = errors.iter().sum::<f64>() / errors.len() as f64;
    let worst_error = errors.iter().copied().fold(0.0, f64::max);
    println!("ok, at-risk, fails: failed {failed:?}, above margin {above:?}, within {within:?}");
    println!("gpu_used_bytes: mean error {mean_error:.4}, worst {worst_error:.4}");

    assert_eq!((failed[0], above[2], within[2]), (0, 0, 0));
    assert!(share(failed[2], failed.iter().sum()) >= 0.80);
    assert!(share(within[0], within.iter().sum()) >= 0.95);
    assert!(mean_error < 0.04);
}

#[test]
fn without_lengths_no_failure_of_the_benchmark_is_ok() {
    let mut failures = configurations();
    failures.retain(|configuration| configuration.outcome == "memory_failure");
    assert_eq!(failures.len(), 22);
    for Configuration { args, .. } in failures {
        assert_ne!(check(&args, Lengths::default())["verdict"], "ok", "{args:?}");
    }
}

#[derive(Deserialize)]
struct LoggedRun {
    name: String,
    ran: bool,
    allocated_gib: Option<f64>,
    #[serde(flatten)]
    lengths: Lengths,
    args: Vec<String>,
}

/// Checks that no run of `logs` contradicts its verdict, and that nine in ten of their peaks lie in
/// our range. Returns the median of that range's high end over its low end.
fn compare_with(logs: &str) -> f64 {
    let mut inside = 0;
    let mut widths = Vec::new();
    for line in logs.lines() {
        let run: LoggedRun = serde_json::from_str(line).unwrap();
        let report = check(&run.args, run.lengths);
        let contradiction = if run.ran { "fails" } else { "ok" };
        assert_ne!(report["verdict"], contradiction, "{}", run.name);
        assert_ne!(check(&run.args, Lengths::default())["verdict"], contradiction, "{}", run.name);

        let Some(logged) = run.allocated_gib else {
            println!("{}: ran {}, {}", run.name, run.ran, report["verdict"]);
            continue;
        };
        let ends = ["torch_allocated_bytes", "torch_allocated_high_bytes"];
        let [low, high] = ends.map(|field| report[field].as_f64().unwrap() / GIB);
        println!("{}: logged {logged:.1} GiB, ours {low:.1} to {high:.1}", run.name);
        inside += usize::from((low..=high).contains(&logged));
        widths.push(high / low);
    }
    widths.sort_by(f64::total_cmp);
    let median = widths[(widths.len() - 1) / 2].midpoint(widths[widths.len() / 2]);
    println!("{inside} of {} lie in the range, whose median width is {median:.3}", widths.len());
    assert!(share(inside, widths.len()) >= 0.90);
    median
}

#[test]
fn logged_peaks_lie_in_our_range() {
    assert!(compare_with(include_str!("logs.jsonl")) < 1.15);
}

/// These ranges are wider than 1.15, which `docs/accuracy.md` explains.
#[test]
fn runs_on_megatron_or_sglang_bear_out_our_verdicts() {
    assert!(compare_with(include_str!("megatron_sglang.jsonl")) < 1.4);
}

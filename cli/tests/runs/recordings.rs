//! Our figures against what the real frameworks allocate. `docs/recorder.md` describes the fixture.

use serde::Deserialize;
use serde_json::Value;
use shardlock_model::memory::Floor;

use super::{Lengths, MIB, check};

/// Figures that are within this share of a range count as inside it.
const TOLERANCE: f64 = 0.01;
/// A known error. For log-probs in chunks we count four fp32 buffers of 512 tokens by Qwen's
/// vocabulary, as verl has. TRL holds only one small tile.
const TRL_OVERCOUNT_MIB: f64 = 1187.0;

#[derive(Deserialize)]
struct Recording {
    name: String,
    framework: String,
    options: Vec<String>,
    settings: Vec<String>,
    phases: Vec<Phase>,
}

/// In MiB.
#[derive(Deserialize)]
struct Phase {
    name: String,
    allocated: f64,
    peak_allocated: f64,
    kept: f64,
}

fn recordings() -> impl Iterator<Item = Recording> {
    include_str!("recordings.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

impl Recording {
    fn option(&self, name: &str) -> Option<u64> {
        self.options.iter().skip_while(|word| *word != name).nth(1)?.parse().ok()
    }

    fn phase(&self, name: &str) -> Option<&Phase> {
        self.phases.iter().find(|phase| phase.name == name)
    }

    fn check(&self) -> Value {
        let gpus = self.option("--gpus").unwrap_or(1);
        let command = match self.framework.as_str() {
            "verl" => "--from=verl@0.9.1 python -m verl.trainer.main_ppo".to_owned(),
            "trl" => format!("--from=trl@1.20 --gpus={gpus} trl grpo"),
            _ => format!("--from=ms-swift@4.6 --gpus={gpus} swift rlhf"),
        };
        let mut args = vec!["--gpu=h100".to_owned()];
        args.extend(command.split(' ').map(str::to_owned));
        // The built-in table has the same models.
        args.extend(self.settings.iter().map(|word| {
            let word = word.replace("recorder/models/Qwen", "Qwen/Qwen");
            word.replace("recorder/models/Llama", "meta-llama/Llama")
        }));
        let mean_tokens = self.option("--mean-tokens");
        let max_tokens = self.option("--max-tokens").or(mean_tokens);
        check(&args, Lengths { mean_tokens, max_tokens })
    }
}

/// The MiB of the holders that `counts` picks at the peak of `phase`, at the low and the high end.
fn held(report: &Value, phase: &str, counts: impl Fn(&str) -> bool) -> [f64; 2] {
    let phases = report["phases"].as_array().unwrap();
    let phase = phases.iter().find(|it| it["phase"] == phase).unwrap();
    ["holders", "high_holders"].map(|end| {
        let holders = phase[end].as_array().unwrap().iter();
        let counted = holders.filter(|holder| counts(holder["holder"].as_str().unwrap()));
        counted.map(|holder| holder["bytes"].as_f64().unwrap() / MIB).sum()
    })
}

/// Whether a holder is live tensors of the trainer. The recorder has no engine.
fn is_allocated(holder: &str) -> bool {
    let others = ["rollout.", "process floor", "cached blocks", "segment", "fragmentation"];
    !others.iter().any(|other| holder.starts_with(other))
}

fn is_within(recorded: f64, [low, high]: [f64; 2]) -> bool {
    (low * (1.0 - TOLERANCE)..=high * (1.0 + TOLERANCE)).contains(&recorded)
}

#[test]
fn the_peak_of_each_recorded_update_lies_in_our_range() {
    let mut frameworks = Vec::new();
    for recording in recordings() {
        let Some(update) = recording.phase("update 2") else { continue };
        let [low, high] = held(&recording.check(), "actor update", is_allocated);
        // PyTorch allocates cuBLAS's workspaces, which we count in the process floor.
        let high = high + Floor::WORKSPACES.high.0 as f64 / MIB;
        println!("{}: {} against {low:.0} to {high:.0}", recording.name, update.peak_allocated);
        let overcount = if recording.framework == "trl" { TRL_OVERCOUNT_MIB } else { 0.0 };
        assert!(is_within(update.peak_allocated, [low - overcount, high]), "{}", recording.name);
        frameworks.push(recording.framework);
    }
    for framework in ["verl", "trl", "swift"] {
        assert!(frameworks.iter().any(|it| it == framework), "{framework} has no recording");
    }
}

/// Start-up and the syncs count too. In the other frameworks, so would the engine.
#[test]
fn the_peak_that_verl_would_log_lies_in_our_range() {
    let trained = recordings().filter(|it| it.framework == "verl" && it.phase("sync 2").is_some());
    for recording in trained {
        let logged = recording.phases.iter().take_while(|phase| phase.name != "sync 2");
        let peak = logged.map(|phase| phase.peak_allocated).fold(0.0, f64::max);
        let report = recording.check();
        let ends = ["torch_allocated_bytes", "torch_allocated_high_bytes"];
        let range = ends.map(|end| report[end].as_f64().unwrap() / MIB);
        println!("{}: {peak} in {range:.0?}", recording.name);
        assert!(is_within(peak, range), "{}", recording.name);
    }
}

#[test]
fn verls_start_up_pins_the_segments_that_we_count() {
    // What the pool of small blocks and the rounding of segments keep, which the term leaves out.
    const SLACK_MIB: f64 = 64.0;
    let mut most: f64 = 0.0;
    for recording in recordings().filter(|it| it.framework == "verl") {
        let start_up = recording.phase("start-up").unwrap();
        let recorded = start_up.kept - start_up.allocated;
        let [_, ours] = held(&recording.check(), "init", |it| it == "segments pinned by shards");
        println!("{}: {recorded} against {ours:.0}", recording.name);
        assert!((recorded - ours).abs() <= SLACK_MIB, "{}", recording.name);
        most = most.max(recorded);
    }
    assert!(most > 1024.0, "no recording pins enough to test the term");
}

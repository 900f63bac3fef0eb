//! Whole commands, from start to exit: `cargo bench -p shardlock --bench commands`. Memory is read by GNU `time`.
//!
//! With `PYTHON` set to a Python that has PyTorch, transformers and peft, it also times PyTorch's
//! memory tracker on one estimate.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn measure(label: &str, runs: usize, words: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut samples = Vec::new();
    for _ in 0..runs {
        let mut command = Command::new("time");
        command.args(["--format", "%M"]).args(words).current_dir(ROOT).stdout(Stdio::null());
        let start = Instant::now();
        let output = command.output().map_err(|error| format!("cannot run GNU time: {error}"))?;
        let elapsed = start.elapsed();
        let said = String::from_utf8(output.stderr)?;
        // A verdict of `fails` is an answer like any other.
        let kib = said.lines().last().filter(|_| matches!(output.status.code(), Some(0 | 1)));
        samples.push((elapsed, kib.ok_or(format!("{label}: {said}"))?.parse::<f64>()?));
    }
    samples.sort_by_key(|&(elapsed, _)| elapsed);
    let megabytes = samples.iter().map(|(_, kib)| kib * 1024e-6).fold(0.0, f64::max);
    println!("{label:<80}{:>9.1?}{megabytes:>8.0} MB", samples[runs / 2].0);
    Ok(())
}

/// The example launch, with five models and 200 lengths.
fn repository() -> Result<TempDir, Box<dyn Error>> {
    let script = std::fs::read_to_string(format!("{ROOT}/examples/grpo-verl.sh"))?;
    let folder = tempfile::tempdir()?;
    for size in ["0.5B", "3B", "7B", "14B", "32B"] {
        for length in 1000..1200 {
            let text = script.replace("14B", size).replace("=1024", &format!("={length}"));
            std::fs::write(folder.path().join(format!("{size}-{length}.sh")), text)?;
        }
    }
    Ok(folder)
}

fn main() -> Result<(), Box<dyn Error>> {
    for (runs, arguments) in [
        (21, "check examples/adam-state-fixed.toml"),
        (21, "check examples/adam-state.toml"),
        (21, "check cli/benches/long-loops.toml"),
        (21, "plan cli/benches/long-loops.toml --gpu-memory 9GiB"),
        (21, "check examples/deepseek-v3.toml"),
        (21, "plan examples/deepseek-v3.toml"),
        (21, "plan examples/deepseek-v3.toml --gpu-memory 110GB"),
        (21, "plan examples/deepseek-v3.toml --gpu-memory 40GB"),
        (21, "check examples/deepseek-v3-megatron.toml"),
        (5, "plan examples/deepseek-v3-megatron.toml models.actor.megatron.recompute=none"),
        (3, "plan examples/deepseek-v3-megatron.toml --fewest-gpus"),
        (21, "check cli/benches/deepseek-v3.sh --gpu h100 --from verl@main"),
        (5, "plan cli/benches/deepseek-v3.sh --gpu h100 --from verl@main --env SEQUENCES=4"),
        (21, "plan examples/ppo-planned.toml"),
        (21, "check examples/grpo-verl.sh --gpu h100"),
        (21, "plan examples/grpo-verl.sh --gpu h100"),
        (5, "plan examples/grpo-verl.sh --gpu h100 --fewest-gpus"),
        (3, "rehearse examples/smollm2-planned.toml --backend host"),
    ] {
        let words = [env!("CARGO_BIN_EXE_shardlock")].into_iter().chain(arguments.split(' '));
        measure(arguments, runs, &words.collect::<Vec<_>>())?;
    }
    let repository = repository()?;
    let folder = repository.path().to_string_lossy();
    let all = [env!("CARGO_BIN_EXE_shardlock"), "check", "--all", &folder, "--gpu", "h100"];
    measure("check --all, on 1,000 different launches", 3, &all)?;
    if let Ok(python) = std::env::var("PYTHON") {
        let records = tempfile::tempdir()?;
        let folder = records.path().to_string_lossy();
        let tracker = [&python, "model/tests/fixtures/record.py", &folder, "2", "1"];
        measure("PyTorch's tracker, on one model of a few layers", 1, &tracker)?;
    }
    Ok(())
}

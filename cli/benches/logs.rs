//! `check` of logs of 1 GB: `cargo bench -p shardlock --bench logs`. It needs GNU `time`, and 1 GB of disk.
//!
//! Each log is `examples/out-of-memory.log` with one kind of text repeated before its traceback.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

const EXAMPLE: &str = include_str!("../../examples/out-of-memory.log");
const LOG_BYTES: usize = 1_000_000_000;
const RUNS: usize = 3;

const PREFIX: &str = "\x1b[36m(TaskRunner pid=310)\x1b[0m ";
const SAMPLE: &str = "Let us think step by step: 12 + 30 is 42, and half of that is 21. ";

fn write_log(path: &Path, filler: &[u8]) -> Result<(), Box<dyn Error>> {
    let (start, end) = EXAMPLE.split_at(EXAMPLE.find("Traceback").ok_or("no traceback")?);
    let block = filler.repeat(1_000_000_usize.div_ceil(filler.len()));
    let mut file = File::create(path)?;
    file.write_all(start.as_bytes())?;
    for _ in 0..LOG_BYTES.div_ceil(block.len()) {
        file.write_all(&block)?;
    }
    Ok(write!(file, "\n{end}")?)
}

/// The seconds of CPU time, and the megabytes of resident memory.
fn measure(path: &Path) -> Result<(f64, f64), Box<dyn Error>> {
    let mut command = Command::new("time");
    command.args(["--format", "%U %S %M", env!("CARGO_BIN_EXE_shardlock"), "check", "--json"]);
    let output = command.arg(path).output().map_err(|error| format!("GNU time: {error}"))?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    if report["observed"]["failure"]["phase"] != "actor update" {
        return Err(format!("the error at the end of the log was missed: {report}").into());
    }
    let said = String::from_utf8(output.stderr)?;
    let figures = said.lines().last().unwrap_or_default().split(' ').map(str::parse);
    match figures.collect::<Result<Vec<f64>, _>>()?[..] {
        [user, system, kib] => Ok((user + system, kib * 1024e-6)),
        _ => Err(said.into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let metrics: String = (0..60).map(|n| format!(" - actor/metric_{n}:0.123456789")).collect();
    let step = format!("{PREFIX}step:2{metrics} - response_length/mean:1388.0\n");
    let bar = format!("{PREFIX}Training Progress:  40%|████      | 2/5 [01:02<01:33, 31.0s/it]\r");
    let sample = format!("{PREFIX}[response] {}\n", SAMPLE.repeat(20));
    let mixed = [step.clone(), bar.repeat(20), sample.repeat(20)].concat();
    let scrambled = (0..1_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 19) as u8);

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("train.log");
    for (label, filler) in [
        ("steps, progress bars and samples", mixed.into_bytes()),
        ("steps alone", step.into_bytes()),
        ("progress bars alone", bar.into_bytes()),
        ("one line of samples", SAMPLE.into()),
        ("bytes that are not text", scrambled.collect()),
    ] {
        write_log(&path, &filler)?;
        let mut samples = (0..RUNS).map(|_| measure(&path)).collect::<Result<Vec<_>, _>>()?;
        samples.sort_by(|one, other| one.0.total_cmp(&other.0));
        let megabytes = samples.iter().map(|(_, megabytes)| *megabytes).fold(0.0, f64::max);
        println!("{label:<40}{:>6.1} s{megabytes:>6.0} MB", samples[RUNS / 2].0);
    }
    Ok(())
}

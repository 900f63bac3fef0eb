//! `shardlock doctor`

use serde::Serialize;
use shardlock_core::Bytes;
use shardlock_gpu::device::Backend;
use shardlock_gpu::doctor::{SAMPLE, Section, examine, examine_launch};
use shardlock_gpu::ranks::{Choice, Place};
use shardlock_job::file::Memory;

use crate::backend::BackendArgs;
use crate::output::{Answer, Outcome};

const EXAMPLES: &str = "\
Examples:
  shardlock doctor
  shardlock doctor --backend host --sample 2MiB --json";

const SAMPLE_MIN: Bytes = Bytes::mib(1);
const SAMPLE_MAX: Bytes = Bytes::gib(4);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    backend: BackendArgs,
    /// How much memory each timing works on
    #[arg(long, value_name = "SIZE", default_value_t = Memory(SAMPLE), value_parser = sample)]
    sample: Memory,
}

#[derive(Serialize)]
struct DoctorReport<'a> {
    passed: bool,
    version: &'a str,
    backend: Backend,
    backend_reason: &'a str,
    driver_double: bool,
    cuda: Option<&'a str>,
    nccl: Option<&'a str>,
    sample_bytes: Bytes,
    cards: &'a [Section],
    groups: &'a [Section],
    overrides: &'a [String],
}

pub(crate) fn run(args: &Args) -> Outcome {
    let backend = args.backend.choice;
    let Memory(sample) = args.sample;
    let place = if backend == Choice::Host { None } else { Place::from_env()? };
    let report = match place.filter(|place| place.size > 1) {
        Some(place) => examine_launch(&place, sample)?,
        None => examine(backend, sample)?,
    };
    let overrides = report.link().map_or(Vec::new(), |(up, down)| {
        let [up, down] = [up, down].map(|rate| rate.div_ceil(1_000_000));
        vec![format!("cluster.upload_rate={up}MB/s"), format!("cluster.download_rate={down}MB/s")]
    });
    let mut text = report.to_string();
    if !overrides.is_empty() {
        text += &format!("to plan for this link, add: {}\n", overrides.join(" "));
    }
    let json = DoctorReport {
        passed: report.passed(),
        version: &report.version,
        backend: report.backend,
        backend_reason: &report.reason,
        driver_double: report.double.is_some(),
        cuda: report.cuda.as_deref(),
        nccl: report.nccl.as_deref(),
        sample_bytes: report.sample_bytes,
        cards: &report.cards,
        groups: &report.groups,
        overrides: &overrides,
    };
    Answer::new(text, &json, !report.passed())
}

/// Whole MiB, so that every kernel's element size divides it.
fn sample(text: &str) -> Result<Memory, String> {
    let Memory(size) = text.parse::<Memory>().map_err(|error| error.to_string())?;
    if !(SAMPLE_MIN..=SAMPLE_MAX).contains(&size) {
        return Err(format!("give a size from {SAMPLE_MIN} to {SAMPLE_MAX}"));
    }
    Ok(Memory(Bytes::mib(size.0 >> 20)))
}

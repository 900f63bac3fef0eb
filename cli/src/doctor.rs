//! `shardlock doctor`

use shardlock_core::Bytes;
use shardlock_gpu::doctor::{SAMPLE, examine, examine_launch};
use shardlock_gpu::ranks::{Choice, Place};

use crate::output::{Answer, Outcome};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// auto, cuda or host
    #[arg(long, default_value = "auto")]
    backend: Choice,
    /// How much memory each timing works on, in MiB
    #[arg(long, value_name = "N", default_value_t = SAMPLE.0 >> 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=4096))]
    sample_mib: u64,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let sample = Bytes::mib(args.sample_mib);
    let place = if args.backend == Choice::Host { None } else { Place::from_env()? };
    let report = match place.filter(|place| place.size > 1) {
        Some(place) => examine_launch(&place, sample)?,
        None => examine(args.backend, sample)?,
    };
    let mut json = serde_json::to_value(&report)?;
    json["passed"] = report.passed().into();
    let mut text = report.to_string();
    if let Some((up, down)) = report.link() {
        let [up, down] = [up, down].map(|rate| rate.div_ceil(1_000_000));
        let settings =
            [format!("cluster.upload_rate={up}MB/s"), format!("cluster.download_rate={down}MB/s")];
        text += &format!("to plan for this link, add: {}\n", settings.join(" "));
        json["overrides"] = settings.into();
    }
    Ok(Answer { text, json, failed: !report.passed() })
}

//! Checkpoints that format 1 wrote. They are never made again, and must always open.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardlock_gpu::Setup;
use twox_hash::XxHash3_64;

use crate::support::*;

/// The name of each fixture, the settings that two ranks saved it with, and what it holds.
fn fixtures(ranks: u32) -> [(PathBuf, Setup, &'static str); 2] {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/checkpoints-1");
    [("whole", 0, "actor.weights"), ("adapter", 2, "actor.lora")].map(|(name, lora_rank, part)| {
        let setup =
            setup(ranks, &llama(1, true), &sharded(ranks).with(|it| it.lora_rank = lora_rank));
        (folder.join(name), setup, part)
    })
}

/// A tensor as safetensors defines it, joined from the files of both ranks.
fn stored(folder: &Path, kind: &str, name: &str) -> Vec<u8> {
    let rows = |rank| {
        let file = format!("actor/000001/{kind}-0000{rank}-of-00002.safetensors");
        let bytes = fs::read(folder.join(file)).unwrap();
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let offsets = &serde_json::from_slice::<Value>(header).unwrap()[name]["data_offsets"];
        data[offsets[0].as_u64().unwrap() as usize..offsets[1].as_u64().unwrap() as usize].to_vec()
    };
    [0, 1].map(rows).concat()
}

#[test]
fn format_1_opens_whole_on_any_number_of_ranks() {
    for (folder, setup, parameters) in [1, 2, 3].into_iter().flat_map(fixtures) {
        let mut job = Job::new(saving_to(&folder, 1, setup));
        job.run(INIT);
        // The rehearsal's audit knows only saves that it has seen.
        let resume = job.setup.names.parse("resume actor").unwrap();
        let outcomes = crate::team::on_threads(job.rehearsal.executors(), |_, it| it.run(resume));
        outcomes.into_iter().for_each(Result::unwrap);

        for (kind, part) in [("parameters", parameters), ("optimizer", "actor.optimizer")] {
            let part = job.part(part);
            let layout = job.rehearsal.executors().next().unwrap().layout(part).unwrap().clone();
            for (index, tensor) in layout.tensors().iter().enumerate() {
                let found = job.rehearsal.tensor(part, index).unwrap();
                assert!(found == stored(&folder, kind, &tensor.name), "{}", tensor.name);
            }
        }
        for executor in job.rehearsal.executors() {
            let progress = executor.training(ACTOR).unwrap().progress();
            let settings = progress.hyperparameters;
            assert_eq!((progress.steps, progress.skipped, &*progress.notes), (2, 3, "epoch 4"));
            assert_eq!(
                (settings.lr, settings.betas, settings.eps, settings.weight_decay),
                (3e-4, (0.8, 0.95), 1e-6, 0.1)
            );
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name_whatever_its_fields() {
    let folder = tempfile::TempDir::new().unwrap();
    let manifest = r#"{"format": 2, "new": []}"#;
    let path = folder.path().join("actor/000001");
    fs::create_dir_all(&path).unwrap();
    fs::write(path.join("checkpoint.json"), manifest).unwrap();
    let checksum = format!("{:016x}", XxHash3_64::oneshot(manifest.as_bytes()));
    fs::write(path.join("checkpoint.json.xxh3"), checksum).unwrap();

    let [(_, setup, _), _] = fixtures(1);
    let mut job = Job::new(saving_to(folder.path(), 1, setup));
    let error = job.run(INIT).attempt("resume actor").unwrap_err().to_string();
    assert!(error.contains("checkpoint.json") && error.contains("format 2"), "{error}");
    assert!(error.contains("up to format 1; upgrade"), "{error}");
}

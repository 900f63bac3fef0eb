//! Megatron in job files: what its keys mean, and which layouts are refused.

#![cfg(test)]

use std::path::Path;

use shardlock_core::Bytes;
use shardlock_job::file::Document;
use shardlock_job::{End, Job, JobError};
use shardlock_model::Dtype;
use shardlock_model::memory::megatron::{Config, Modules, Recompute};

const EVERY_KEY: &str = include_str!("format-1/megatron.toml");
const PLAIN: &str = r#"
[cluster]
gpus = 8
gpu_memory = "80GiB"
allocator = "torch"
[models.actor]
source = "Qwen/Qwen3-30B-A3B"
strategy = "megatron"
"#;

/// `text` with these `KEY=VALUE` words in the actor's table.
fn read(text: &str, assignments: &str) -> Result<Job, JobError> {
    let mut document = Document::new(Path::new("job.toml"), text);
    for assignment in assignments.split_whitespace() {
        document.set(format!("models.actor.megatron.{assignment}"));
    }
    Job::read(&document)
}

fn config(job: &Job, model: usize, end: End) -> Config {
    job.models[model].megatron.clone().unwrap().at(end)
}

#[test]
fn every_key_means_the_same() {
    let job = read(EVERY_KEY, "").unwrap();
    let [low, high] = [End::Low, End::High].map(|end| config(&job, 0, end));
    assert_eq!([low.ranks, low.tp, low.pp, low.cp, low.ep, low.etp], [32, 2, 4, 2, 8, 1]);
    assert_eq!((low.stage_layers(48), low.virtual_stages), (vec![10, 14, 14, 10], 2));
    assert_eq!((low.mtp_layers, low.vocabulary_multiple), (1, 128));
    assert_eq!((low.gradients, low.offloaded_thousandths), (Dtype::Bf16, 250));
    assert_eq!(low.precision_aware, Some([Dtype::Bf16, Dtype::F16]));
    assert_eq!((low.recompute, low.loss_chunk), (Recompute::Block(3), Some(1024)));
    assert_eq!([low.micro_batches, high.micro_batches], [Some(4), Some(8)]);
    assert_eq!([low.load_thousandths, high.load_thousandths], [1200, 2500]);
    assert_eq!([high.extra_loss_forward, high.extra_loss_backward], [1, 2].map(Bytes::gib));
    assert!(low.deepep && low.divides_logits && low.releases_communicators);
    assert!(!(low.fp32_logits || low.entropy_copies_logits || low.transformer_engine));

    assert_eq!(config(&job, 1, End::Low).stage_layers(48), [25, 23]);
    let critic = config(&job, 2, End::Low);
    assert_eq!((critic.stage_layers(28), critic.virtual_stages), (vec![14, 14], 3));
    let modules = Modules::CORE_ATTENTION.and("mlp").unwrap();
    assert_eq!(critic.recompute, Recompute::Selective(modules));
}

#[test]
fn the_defaults_mean_the_same() {
    let job = read(PLAIN, "tensor_parallel=2").unwrap();
    let [low, high] = [End::Low, End::High].map(|end| config(&job, 0, end));
    assert_eq!([low.pp, low.cp, low.ep, low.etp, low.virtual_stages], [1, 1, 1, 2, 1]);
    assert_eq!((low.gradients, low.recompute), (Dtype::F32, Recompute::None));
    assert_eq!([low.load_thousandths, high.load_thousandths], [1000, 2000]);
    assert!(low.sequence_parallel && low.distributed_optimizer && low.transformer_engine);
    assert!(low.fp32_logits && low.entropy_copies_logits);
}

#[test]
fn what_megatron_would_refuse_is_refused_at_its_key() {
    for (assignments, key) in [
        ("tensor_parallel=0", "tensor_parallel"),
        ("tensor_parallel=2 sequence_parallel=false", "sequence_parallel"),
        ("virtual_stages=2", "virtual_stages"),
        ("pipeline_parallel=2 layers_per_virtual_stage=5", "layers_per_virtual_stage"),
        ("pipeline_parallel=4 first_stage_layers=48", "first_stage_layers"),
        (
            "pipeline_parallel=2 virtual_stages=2 first_stage_layers=20 last_stage_layers=28",
            "last_stage_layers",
        ),
        ("pipeline_parallel=2 layout=Et*9|t*9L", "layout"),
        ("pipeline_parallel=2 layout=Et*16|t*16|t*16L", "layout"),
        ("pipeline_parallel=2 layout=Et*24|t*24L last_stage_layers=24", "megatron"),
        ("precision_aware_optimizer=true distributed_optimizer=false", "precision_aware_optimizer"),
        ("exp_avg_dtype=bf16", "exp_avg_dtype"),
        ("optimizer_offload=1.5", "optimizer_offload"),
        ("recompute_layers=2", "recompute_layers"),
        ("recompute=selective recompute_modules=['mpl']", "recompute_modules"),
        ("pads_to_capacity=true", "pads_to_capacity"),
        ("expert_load=0.5", "expert_load"),
    ] {
        let error = read(PLAIN, assignments).err().unwrap_or_else(|| panic!("{assignments}"));
        let found = error.key().map(ToString::to_string).unwrap_or_default();
        assert!(found.ends_with(key), "{assignments}: {found}: {error}");
    }
}

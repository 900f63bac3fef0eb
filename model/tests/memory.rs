//! How the memory model's answers relate to each other, and to figures from public reports.

use shardlock_core::Bytes;
use shardlock_model::memory::{
    EngineSettings, Entropy, Footprint, Logprob, Settings, Strategy, Term, engine, footprint,
    working,
};
use shardlock_model::{Architecture, Dtype};

#[cfg(test)]
fn model(model_type: &str, sizes: [u64; 6], more: &str) -> Architecture {
    let [vocabulary, hidden, intermediate, layers, heads, kv_heads] = sizes;
    let config = format!(
        r#"{{ "model_type": "{model_type}", "vocab_size": {vocabulary}, "hidden_size": {hidden},
              "intermediate_size": {intermediate}, "num_hidden_layers": {layers},
              "num_attention_heads": {heads}, "num_key_value_heads": {kv_heads} {more} }}"#
    );
    Architecture::from_config(&config).unwrap()
}

fn qwen_7b() -> Architecture {
    model("qwen2", [152_064, 3584, 18_944, 28, 28, 4], "")
}

fn usual() -> Settings {
    Settings::default().with(|it| {
        it.shards = 8;
        it.forward_tokens = 4096;
        it.backward_tokens = 4096;
    })
}

fn gib(bytes: Bytes) -> f64 {
    bytes.0 as f64 / f64::from(1 << 30)
}

#[test]
fn parts_and_costs_add_up_to_the_peaks() {
    for settings in [
        usual(),
        usual().with(|it| (it.micro_batches, it.backward_tokens) = (4, 32_768)),
        usual().with(|it| (it.lora_rank, it.checkpointing) = (32, false)),
        usual().with(|it| (it.strategy, it.storage) = (Strategy::Zero2, Dtype::Bf16)),
    ] {
        let Footprint { sizes, adapter, costs, forward, backward, step, .. } =
            footprint(&qwen_7b(), &settings);
        let weights = sizes.weights.shard + adapter.shard;
        let state = weights + sizes.grads + sizes.optimizer;
        assert_eq!(weights + costs.forward.buffers + costs.forward.working, forward.total());
        assert_eq!(state + costs.backward.buffers + costs.backward.working, backward.total());
        assert_eq!(state + costs.step.buffers, step.total());
    }
}

#[test]
fn strategies_hold_the_bytes_per_parameter_of_the_zero_paper() {
    let qwen = qwen_7b();
    for (strategy, storage, eighths) in [
        (Strategy::Ddp, Dtype::F32, [32, 32, 64]),
        (Strategy::Zero1, Dtype::Bf16, [16, 16, 12]),
        (Strategy::Zero2, Dtype::Bf16, [16, 2, 12]),
        (Strategy::Zero3, Dtype::Bf16, [2, 2, 12]),
        (Strategy::Fsdp1, Dtype::F32, [4, 4, 8]),
    ] {
        let found =
            footprint(&qwen, &usual().with(|it| (it.strategy, it.storage) = (strategy, storage)));
        let parts = [found.sizes.weights.shard, found.sizes.grads, found.sizes.optimizer];
        assert_eq!(parts.map(|part| part.0 * 8 / qwen.parameters()), eighths, "{strategy:?}");
        assert!(found.approximate);
    }
}

#[test]
fn a_frozen_model_has_only_weights_and_a_forward() {
    let frozen = footprint(&qwen_7b(), &usual().with(|it| it.trained = false));
    assert_eq!(frozen.sizes.grads + frozen.sizes.optimizer + frozen.train().total(), Bytes::ZERO);
    assert_eq!(frozen.forward, footprint(&qwen_7b(), &usual()).forward);
}

#[test]
fn streaming_leaves_only_the_window_on_the_card() {
    let resident = footprint(&qwen_7b(), &usual());
    let streamed = footprint(&qwen_7b(), &usual().with(|it| it.streamed = true));
    assert_eq!((streamed.sizes, streamed.costs.forward), (resident.sizes, resident.costs.forward));
    let state = [Term::Weights, Term::Gradients, Term::Optimizer];
    assert_eq!(state.map(|term| streamed.train()[term]), [Bytes::ZERO; 3]);

    let by_unit = footprint(&qwen_7b(), &usual().with(|it| it.streamed_optimizer = true));
    let root = qwen_7b().units.last().unwrap().size(Dtype::F32, 8).shard;
    assert_eq!(by_unit.costs.step.buffers, root * 3);
}

#[test]
fn ulysses_divides_the_tokens_and_not_the_weights() {
    let split = usual().with(|it| {
        it.sequence_parallel = 4;
        it.forward_tokens = 16_384;
        it.backward_tokens = 16_384;
    });
    assert_eq!(working(&qwen_7b(), &split), working(&qwen_7b(), &usual()));
    assert_eq!(footprint(&qwen_7b(), &split).sizes, footprint(&qwen_7b(), &usual()).sizes);
}

#[test]
fn working_memory_depends_on_the_batch_and_not_on_the_sharding() {
    let alone = working(&qwen_7b(), &usual().with(|it| it.shards = 1));
    assert_eq!(alone, working(&qwen_7b(), &usual()));
    assert_eq!(working(&qwen_7b(), &Settings::default()).backward, Bytes::ZERO);
    let chunked = working(&qwen_7b(), &usual().with(|it| it.logprob = Logprob::Chunked));
    // Four copies of all logits give way to a chunk's, thrice in fp32 and once cast, and to two
    // gradients of the head.
    let saved = 152_064 * (4 * 4096 * 2 - 512 * (3 * 4 + 2) - 2 * 3584 * 2);
    assert!((alone.backward - chunked.backward).0.abs_diff(saved) < 64 << 20);
}

#[test]
fn the_entropy_counts_beside_a_chunked_head() {
    let peak = |entropy| {
        let settings = usual().with(|it| {
            it.logprob = Logprob::Chunked;
            it.backward_entropy = entropy;
        });
        working(&qwen_7b(), &settings).backward
    };
    let logits = Bytes(4096 * 152_064 * 2);
    assert!(peak(Entropy::Chunked) > peak(Entropy::Off));
    assert!(peak(Entropy::Whole) >= logits * 7);
}

#[test]
fn a_sync_holds_its_bucket_and_the_largest_tensor() {
    let costs = footprint(&qwen_7b(), &usual().with(|it| it.sync_bucket = Bytes::gib(2))).costs;
    assert_eq!(costs.sync.buffers, Bytes::gib(2) + Bytes(152_064 * 3584 * 4));
}

#[test]
fn an_engine_fills_its_fraction_and_never_more() {
    let settings =
        EngineSettings::default().with(|it| (it.card, it.tensor_parallel) = (Bytes::gib(80), 2));
    let roomy = engine(&qwen_7b(), &settings);
    assert_eq!(
        roomy.sizes.weights.shard + roomy.sizes.kv + roomy.costs.generate.working,
        Bytes::gib(40)
    );
    assert_eq!(roomy.kv_per_token, Bytes(28 * 2 * 2 * 128 * 2));
    let crowded = engine(&qwen_7b(), &settings.with(|it| it.charged = Bytes::gib(35)));
    assert_eq!(crowded.sizes.kv, Bytes::ZERO);
}

#[test]
fn the_kv_cache_counts_latent_and_linear_attention_as_they_are() {
    let per_token = |config: &str| {
        let settings = EngineSettings::default().with(|it| it.tensor_parallel = 8);
        engine(&Architecture::from_config(config).unwrap(), &settings).kv_per_token
    };
    assert_eq!(per_token(r#"{"model_type": "deepseek_v3"}"#), Bytes(61 * (512 + 64) * 2));
    assert_eq!(per_token(r#"{"model_type": "qwen3_5_moe"}"#), Bytes(10 * 2 * 256 * 2));
}

/// The table in `docs/memory.md`, which links each report.
#[test]
fn public_gpu_figures_differ_by_the_published_errors() {
    let tied = r#", "tie_word_embeddings": true"#;
    let half_billion = model("qwen2", [151_936, 896, 4864, 24, 14, 2], tied);
    let adamw = |storage| {
        let settings = Settings::default().with(|it| {
            it.strategy = Strategy::Ddp;
            it.storage = storage;
            it.compute = storage;
        });
        footprint(&half_billion, &settings)
    };
    let served = |model: &Architecture, settings| engine(model, &settings);
    let default = EngineSettings::default();
    let sparse = model("qwen3_moe", [151_936, 4096, 12_288, 94, 64, 4], r#", "head_dim": 128"#);
    let sparse = served(&sparse, default.with(|it| it.tensor_parallel = 4));
    let four_billion = served(&model("qwen3", [151_936, 2560, 9728, 36, 32, 8], tied), default);
    let profiled =
        served(&qwen_7b(), default.with(|it| (it.batched_tokens, it.sequences) = (4096, 256)));
    let llama = model("llama", [32_000, 8192, 28_672, 80, 64, 8], "");
    let wrapped = footprint(&llama, &usual().with(|it| it.strategy = Strategy::Fsdp1));
    let errors = [
        (adamw(Dtype::F32).sizes.optimizer, 3.681),
        (adamw(Dtype::F32).train().total(), 9.31),
        (adamw(Dtype::Bf16).train().total(), 4.697),
        (wrapped.sizes.weights.shard, 33.494),
        (four_billion.sizes.weights.shard, 7.56),
        (sparse.kv_per_token * 178_880, 8.11),
        (profiled.costs.generate.working, 1.42),
    ]
    .map(|(ours, reported)| {
        format!("{:.2} {:+.1}%", gib(ours), (gib(ours) / reported - 1.0) * 100.0)
    });
    assert_eq!(
        errors,
        [
            "3.68 -0.0%",
            "9.20 -1.2%",
            "4.60 -2.0%",
            "32.12 -4.1%",
            "7.49 -0.9%",
            "8.02 -1.1%",
            "1.30 -8.7%"
        ]
    );
}

#[test]
fn expert_parallel_ranks_gather_only_their_own_experts() {
    let sparse = model("qwen3_moe", [151_936, 2048, 6144, 48, 32, 4], "");
    let settings = usual().with(|it| (it.shards, it.forward_tokens) = (8, 1));
    let [all, own] =
        [1, 8].map(|ranks| footprint(&sparse, &settings.with(|it| it.expert_ranks = ranks)));
    assert_eq!(own.sizes, all.sizes);
    let experts = Dtype::Bf16.bytes(128 * 3 * 2048 * 768);
    let gathered =
        |it: &Footprint| it.forward[Term::GatheredUnits] + it.forward[Term::GatherBuffers];
    assert!(gathered(&all) - gathered(&own) >= Bytes(experts.0 / 8 * 7));
    assert!(own.costs.backward.buffers < all.costs.backward.buffers);
}

//! Our sizes against what megatron-core allocates. `-- --nocapture` prints the errors.
//!
//! `fixtures/megatron.py` wrote the fixture, and `docs/megatron.md` says how it was measured.

#![cfg(test)]

use std::collections::HashMap;

use serde_json::Value;
use shardlock_core::{Bytes, Divided};
use shardlock_model::memory::megatron::{
    Config, LayerSplit, Layout, LayoutError, Modules, Recompute, Stage, stages,
};
use shardlock_model::memory::{Entropy, Logprob, Settings, Term};
use shardlock_model::{Architecture, Dtype};

const FIXTURE: &str = include_str!("fixtures/megatron.jsonl");

fn lines() -> impl Iterator<Item = Value> {
    FIXTURE.lines().map(|line| serde_json::from_str(line).unwrap())
}

fn models() -> HashMap<String, Architecture> {
    let read = |line: Value| {
        let model = Architecture::from_config(&line.get("config")?.to_string()).unwrap();
        Some((line["model"].as_str()?.to_owned(), model))
    };
    lines().filter_map(read).collect()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64().map(|number| number as u32)
}

fn recompute(keys: &Value) -> Recompute {
    let layers = number(&keys["recompute_num_layers"]).unwrap_or(0);
    let and = |all: Modules, name: &Value| all.and(name.as_str().unwrap()).unwrap();
    match (keys["recompute_granularity"].as_str(), keys["recompute_method"].as_str()) {
        (None, _) => Recompute::None,
        (_, Some("uniform")) => Recompute::Uniform(layers),
        (_, Some("block")) => Recompute::Block(layers),
        _ => Recompute::Selective(match keys["recompute_modules"].as_array() {
            Some(names) => names.iter().fold(Modules::default(), and),
            None => Modules::CORE_ATTENTION,
        }),
    }
}

fn config(case: &Value) -> Config {
    let degree = |name: &str| number(&case[name]).unwrap_or(1);
    let keys = &case["transformer"];
    Config::default().with(|it| {
        it.ranks = degree("world_size");
        [it.tp, it.pp, it.cp, it.ep, it.virtual_stages] =
            ["tp", "pp", "cp", "ep", "vpp"].map(degree);
        it.etp = number(&case["etp"]).unwrap_or(it.tp);
        it.vocabulary_multiple = if case["vocab"].is_null() { 0 } else { 128 };
        it.distributed_optimizer = case["distributed_optimizer"] != false;
        if case["ddp"]["grad_reduce_in_fp32"] == false {
            it.gradients = Dtype::Bf16;
        }
        let first = number(&keys["num_layers_in_first_pipeline_stage"]);
        let last = number(&keys["num_layers_in_last_pipeline_stage"]);
        if first.or(last).is_some() {
            it.split = LayerSplit::Ends { first, last };
        }
        if keys["account_for_embedding_in_pipeline_split"] == true {
            let loss = keys["account_for_loss_in_pipeline_split"] == true;
            it.split = LayerSplit::Even { embedding: true, loss };
        }
        if let Some(layout) = keys["pipeline_model_parallel_layout"].as_str() {
            it.split = LayerSplit::Layout(layout.parse().unwrap());
        }
        it.sequence_parallel = keys["sequence_parallel"] != false;
        it.recompute = recompute(keys);
        it.micro_batches = Some(degree("micro_batches"));
        if let Some(capacity) = keys["moe_expert_capacity_factor"].as_f64() {
            (it.load_thousandths, it.pads_experts) = ((capacity * 1000.0) as u32, true);
        }
        it.transformer_engine = false;
    })
}

fn settings(tokens: u64) -> Settings {
    Settings::default().with(|it| {
        it.storage = Dtype::Bf16;
        (it.forward_tokens, it.backward_tokens) = (tokens, tokens);
    })
}

/// Each measured rank, with our sizes for it.
fn ranks() -> Vec<(Value, Stage)> {
    let models = models();
    let size = |row: Value| {
        let case = &row["case"];
        let (model, config) = (&models[case["model"].as_str().unwrap()], config(case));
        assert!(config.divisions(model).iter().all(|it| it.divides()), "{case}");
        let mut all = stages(model, &config, &settings(case["tokens"].as_u64().unwrap_or(0)));
        let stage = all.swap_remove(number(&row["stage"]).unwrap() as usize);
        (row, stage)
    };
    lines().filter(|line| line.get("case").is_some()).map(size).collect()
}

/// Ours over theirs, less 1, in percent.
fn error(ours: Bytes, theirs: &Value) -> f64 {
    (ours.0 as f64 / theirs.as_f64().unwrap() - 1.0) * 100.0
}

#[test]
fn the_state_is_megatrons_to_a_hundredth_of_a_percent() {
    let ranks = ranks();
    assert!(ranks.len() >= 49);
    let mut worst = 0.0_f64;
    for (row, Stage { state, layers, .. }) in ranks {
        let layers = layers.into_iter().flatten();
        assert_eq!(layers.clone().count(), row["layers"], "{row}");
        assert_eq!(layers.sum::<usize>(), row["layer_sum"], "{row}");
        let ours = [state.weights, state.gradients, state.master, state.moments];
        for (ours, theirs) in ours.into_iter().zip(row["state"].as_array().unwrap()) {
            assert!(error(ours, theirs).abs() <= 0.01, "{} for {theirs} in {row}", ours.0);
            worst = worst.max(error(ours, theirs).abs());
        }
    }
    println!("state: at most {worst:.5}% off");
}

#[test]
fn pass_peaks_are_within_five_percent() {
    let mut misses = Vec::new();
    let mut sets: Vec<(Value, Vec<[f64; 2]>)> = Vec::new();
    for (row, stage) in ranks().into_iter().filter(|(row, _)| row.get("peaks").is_some()) {
        assert_eq!(stage.in_flight, row["in_flight"], "{row}");
        let peaks = &row["peaks"];
        let errors =
            [error(stage.forward.total(), &peaks[0]), error(stage.backward.total(), &peaks[1])];
        if errors.iter().any(|error| error.abs() > 5.0) {
            misses.push(format!("{errors:+.1?} {row}"));
        }
        match sets.last_mut().filter(|(name, _)| *name == row["set"]) {
            Some((_, all)) => all.push(errors),
            None => sets.push((row["set"].clone(), vec![errors])),
        }
    }
    for (name, errors) in &sets {
        for (index, pass) in ["forward", "training"].into_iter().enumerate() {
            let errors: Vec<f64> = errors.iter().map(|both| both[index]).collect();
            let low = errors.iter().copied().fold(f64::MAX, f64::min);
            let high = errors.iter().copied().fold(f64::MIN, f64::max);
            let mean = errors.iter().map(|error| error.abs()).sum::<f64>() / errors.len() as f64;
            println!("{name}, {pass}: {low:+.1}% to {high:+.1}%, mean {mean:.1}%: {errors:+.1?}");
        }
    }
    assert!(sets[0].1.len() >= 19);
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

/// The only stage of `model` on 8 GPUs.
fn stage(model: &str, settings: &Settings, change: impl FnOnce(&mut Config)) -> Stage {
    let config = Config::default().with(|it| it.ranks = 8).with(change);
    stages(&models()[model], &config, settings).remove(0)
}

#[test]
fn each_optimizer_takes_its_bytes_for_a_parameter() {
    const OWNED: u64 = 7_615_616_512 / 8;
    let each = |change: fn(&mut Config)| {
        let it = stage("Qwen2.5-7B", &settings(0), change).state;
        [it.built, it.master + it.moments, it.step_scratch, it.built_host, it.host]
            .map(|it| it.0 / OWNED)
    };
    assert_eq!(each(|_| {}), [4, 12, 0, 0, 0]);
    assert_eq!(each(|it| it.gradients = Dtype::Bf16), [4, 12, 4, 0, 0]);
    assert_eq!(each(|it| it.precision_aware = Some([Dtype::F32; 2])), [0, 10, 0, 0, 0]);
    assert_eq!(each(|it| it.precision_aware = Some([Dtype::Bf16; 2])), [0, 6, 0, 0, 0]);
    assert_eq!(each(|it| it.precision_aware = Some([Dtype::F16, Dtype::F32])), [0, 8, 4, 0, 0]);
    assert_eq!(each(|it| it.offloaded_thousandths = 1000), [4, 4, 0, 4, 16]);
    let half = |it: &mut Config| {
        (it.precision_aware, it.offloaded_thousandths) = (Some([Dtype::F32; 2]), 500);
    };
    assert_eq!(each(half), [2, 6, 0, 2, 8]);
}

#[test]
fn transformer_engine_keeps_the_down_projections_whole() {
    let weights = |is_used| {
        let change = |it: &mut Config| (it.tp, it.transformer_engine) = (4, is_used);
        stage("DeepSeek-V3", &settings(0), change).state.weights.0
    };
    assert_eq!(weights(true) - weights(false), 61 * 2 * 15_138_816 * 3 / 4);
}

#[test]
fn an_adapter_is_all_that_gets_gradients() {
    let state =
        stage("Qwen2.5-7B", &settings(0).with(|it| it.lora_rank = 32), |it| it.tp = 2).state;
    assert_eq!(state.adapter.0, models()["Qwen2.5-7B"].lora(32).parameters());
    assert_eq!((state.weights.0, state.gradients), (7_615_820_800, state.adapter * 2));
}

#[test]
fn the_loss_decides_the_bytes_for_each_logit() {
    let each = |change: fn(&mut Settings)| {
        let stage = stage("Qwen2.5-7B", &settings(8192).with(change), |_| {});
        stage.forward[Term::Logits].0 / (8192 * 152_064)
    };
    assert_eq!(each(|_| {}), 6);
    assert_eq!(each(|it| it.copies_logits = true), 8);
    assert_eq!(each(|it| it.forward_entropy = Entropy::Whole), 12);
    assert_eq!(each(|it| it.forward_entropy = Entropy::Chunked), 9);
    assert_eq!(each(|it| it.logprob = Logprob::Chunked), 0);
}

#[test]
fn routing_bounds_the_load() {
    let peak = |ep, load| {
        let change = |it: &mut Config| (it.ep, it.load_thousandths) = (ep, load);
        stage("Mixtral-8x7B", &settings(4096), change).backward.total()
    };
    assert_eq!(peak(1, 1000), peak(1, 2000));
    assert!(peak(8, 2000) < peak(8, 4000));
    assert_eq!(peak(8, 4000), peak(8, 8000));
}

#[test]
fn what_does_not_divide_is_named() {
    let fault = |model: &str, change: fn(&mut Config)| {
        let divisions =
            Config::default().with(|it| it.ranks = 24).with(change).divisions(&models()[model]);
        divisions.into_iter().find(|it| !it.divides()).map(|it| it.what)
    };
    assert_eq!(fault("Qwen2.5-7B", |it| (it.tp, it.pp, it.cp) = (2, 2, 3)), None);
    assert_eq!(fault("Qwen2.5-7B", |it| it.cp = 5), Some(Divided::Ranks));
    assert_eq!(fault("Qwen2.5-7B", |it| it.tp = 8), Some(Divided::Heads));
    assert_eq!(fault("Qwen2.5-7B", |it| it.pp = 3), Some(Divided::Layers));
    assert_eq!(
        fault("Qwen2.5-7B", |it| (it.pp, it.virtual_stages) = (4, 2)),
        Some(Divided::Layers)
    );
    assert_eq!(fault("Mixtral-8x7B", |it| it.ep = 3), Some(Divided::Experts));
    assert_eq!(fault("Mixtral-8x7B", |it| it.etp = 3), Some(Divided::Width));
}

#[test]
fn layouts_are_read_as_megatron_reads_them() {
    let layout: Layout = "Et*3|(tt|)*29,m|L".parse().unwrap();
    assert_eq!((layout.chunks(), layout.layers(), layout.mtp_layers()), (32, 61, 1));
    for (text, error) in [
        ("Etx|L", LayoutError::Symbol('x')),
        ("Eté|L", LayoutError::Symbol('é')),
        ("E(tt|L", LayoutError::Repeat),
        ("E((t)*2)*2L", LayoutError::Repeat),
        ("Et*L", LayoutError::Repeat),
        ("tE|L", LayoutError::Ends),
        ("", LayoutError::Ends),
        ("Em|tL", LayoutError::Order),
        ("Et*9999999999L", LayoutError::TooLong),
        ("E|*2000L", LayoutError::TooLong),
    ] {
        assert_eq!(text.parse::<Layout>(), Err(error), "{text}");
    }
}

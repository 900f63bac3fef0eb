//! Compares the terms of quantised weights, optimizers and kernels with what the libraries took.
//!
//! `fixtures/record_savings.py` writes the records, and `--nocapture` prints every error.

#![cfg(test)]

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;
use shardlock_model::memory::{
    Entropy, LigerLoss, Logprob, Optimizer, Quantization, QuantizedFormat, Settings, Strategy,
    Term, footprint,
};
use shardlock_model::{Architecture, Dtype};

/// `forward` and `backward` are what a pass holds above the weights and the gradients.
#[derive(Deserialize)]
struct Record {
    name: String,
    config: Value,
    case: Case,
    weights: u64,
    optimizer: Option<u64>,
    forward: Option<u64>,
    backward: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    tokens: Option<u64>,
    rows: Option<u64>,
    dtype: Option<Dtype>,
    checkpointing: Option<bool>,
    lora_rank: u32,
    attention_only: bool,
    dropout: bool,
    eager: bool,
    entropy: bool,
    fused_layers: bool,
    fused_norms: bool,
    quantization: Option<String>,
    loss: String,
    optim: String,
}

impl Case {
    fn settings(&self) -> Settings {
        let tokens = self.tokens.unwrap_or(512);
        Settings::default().with(|it| {
            it.strategy = Strategy::Ddp;
            it.storage = self.dtype.unwrap_or(Dtype::Bf16);
            it.compute = it.storage;
            it.forward_tokens = tokens;
            it.backward_tokens = tokens;
            it.sequence_length = self.rows.map(|rows| tokens / rows);
            it.checkpointing = self.checkpointing.unwrap_or(true);
            it.scales_logits = false;
            it.lora_rank = self.lora_rank;
            it.lora_dropout = self.dropout;
            it.eager_attention = self.eager;
            it.fused_layers = self.fused_layers;
            it.fused_norms = self.fused_norms;
            it.quantization = self.quantization.as_deref().map(quantization);
            it.optimizer = optimizer(&self.optim);
            it.backward_entropy = if self.entropy { Entropy::Chunked } else { Entropy::Off };
            match self.loss.as_str() {
                "liger-tiles" => it.liger_loss = Some(LigerLoss::Tiles),
                "liger-sequences" => it.liger_loss = Some(LigerLoss::Sequences),
                "verl" => (it.logprob, it.forward_entropy) = (Logprob::Chunked, Entropy::Chunked),
                other => assert_eq!(other, ""),
            }
        })
    }
}

/// As under Transformers 5, with checkpointing that is not reentrant.
fn quantization(name: &str) -> Quantization {
    let mut quantization = Quantization::new(match name {
        "nf4" => QuantizedFormat::Nf4,
        "nf4-double" => QuantizedFormat::Nf4Double,
        _ => QuantizedFormat::Int8,
    });
    quantization.experts = false;
    quantization.pins_inputs = true;
    quantization
}

fn optimizer(optim: &str) -> Optimizer {
    match optim {
        "adamw_8bit" => Optimizer::AdamW8,
        "paged_adamw_32bit" => Optimizer::AdamW32,
        "lion_8bit" => Optimizer::Lion8,
        "lion_32bit" => Optimizer::Lion32,
        "adamw_torch_8bit" => Optimizer::Torchao8,
        "adamw_torch_4bit" => Optimizer::Torchao4,
        "adafactor" => Optimizer::Adafactor,
        "rmsprop" | "adagrad" => Optimizer::RmsProp,
        "sgd" => Optimizer::Sgd,
        _ => Optimizer::AdamW,
    }
}

/// Asserts that our figure for `what` is within `percent` of each record's, where it has one.
fn compare(what: &str, percent: RangeInclusive<f64>) {
    let mut compared = 0;
    let mut misses = Vec::new();
    for line in include_str!("fixtures/savings.jsonl").lines() {
        let record: Record = serde_json::from_str(line).unwrap();
        let mut model = Architecture::from_config(&record.config.to_string()).unwrap();
        if record.case.attention_only {
            model = model.with_lora_targets(&["q_proj".into(), "v_proj".into()]);
        }
        let ours = footprint(&model, &record.case.settings());
        let state = [Term::Weights, Term::Gradients, Term::Optimizer];
        let passing = |peak: shardlock_model::memory::Peak| {
            peak.terms().filter(|(term, _)| !state.contains(term)).map(|(_, bytes)| bytes).sum()
        };
        let (ours, theirs) = match what {
            "weights" => (ours.sizes.weights.shard, Some(record.weights)),
            "optimizer" => (ours.sizes.optimizer, record.optimizer),
            // A 4-bit product is one operation, in which the tracker sees no dequantised matrix.
            "forward" if record.name.contains("nf4") => continue,
            "forward" => (passing(ours.forward), record.forward),
            _ => (passing(ours.backward), record.backward),
        };
        let Some(theirs) = theirs else { continue };
        let error = (ours.0 as f64 - theirs as f64) / theirs.max(1) as f64 * 100.0;
        let Record { name, case, .. } = record;
        let line = format!("{what} {error:+6.1}% {name}: {} for {theirs} {}", ours.0, case.optim);
        println!("{line}");
        compared += 1;
        if !percent.contains(&error) {
            misses.push(line);
        }
    }
    assert!(compared > 10 && misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn weights_are_those_that_transformers_loads() {
    compare("weights", 0.0..=0.0);
}

#[test]
fn optimizer_states_are_those_that_the_trainer_builds() {
    // torchao adds a table of 1 KiB to each moment, which shows only in tensors as small as these.
    compare("optimizer", -2.0..=0.0);
}

#[test]
fn passes_without_gradients_are_near_the_trackers() {
    compare("forward", -1.0..=20.0);
}

#[test]
fn training_passes_are_near_the_trackers() {
    compare("backward", -4.5..=11.0);
}

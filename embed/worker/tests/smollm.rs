//! A real model against PyTorch. It downloads 270 MB, so it runs only when it is named:
//! `cargo test --test smollm`.
#![cfg(test)]

use serde::Deserialize;
use shardlock_worker::{Batch, Config, Plan, Role, Sequence};

#[derive(Deserialize)]
struct Reference {
    model: String,
    token_ids: Vec<u32>,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    temperature: f64,
    logprobs: Vec<f32>,
    entropies: Vec<f32>,
    grad_norm: f64,
}

fn largest_gap(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap().into()
}

#[test]
fn smollm_scores_and_differentiates_as_in_pytorch() {
    // Another file of the same form may be named in its place.
    let path = std::env::var("SMOLLM_REFERENCE").unwrap_or("tests/smollm.json".to_owned());
    let reference: Reference = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let (prompt, response) = reference.token_ids.split_at(1);
    // With these, the gradient is that of the mean negative log-likelihood.
    let advantages = vec![vec![1.0; response.len()]];
    let batch = Batch::new(vec![Sequence::new(prompt.to_vec(), response.to_vec())], advantages);
    for run in reference.runs {
        let mut config = Config::default();
        config.actor.source = Some(reference.model.clone());
        config.batch.mini_batch_sequences = Some(1);
        config.rollout.temperature = run.temperature;
        let gaps = Plan::new(&config, &[Role::Actor]).unwrap().run(|worker| {
            let scored = worker.compute_log_prob(&batch.sequences)?;
            Ok([
                largest_gap(&scored.log_probs[0], &run.logprobs),
                largest_gap(&scored.entropies[0], &run.entropies),
                (worker.update_actor(&batch)?["actor/grad_norm"] - run.grad_norm).abs(),
            ])
        });
        let gaps = gaps.unwrap()[0];
        println!("temperature {}: log-probs, entropies, norm differ by {gaps:?}", run.temperature);
        assert!(gaps.iter().all(|&gap| gap < 1e-3));
    }
}

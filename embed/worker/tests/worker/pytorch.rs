//! Passes, losses and updates against `vectors.json`, however the work is divided.

use serde_json::Value;
use shardlock_worker::config::{Loss, Schedule, Trained};
use shardlock_worker::objective::{gae, group_advantages, whiten};
use shardlock_worker::{Metrics, Result, Role, Worker};

use crate::fixtures::{Folder, VECTORS, assert_close, batch_around, numbers, sequences, wave};

/// Each must give PyTorch's figures, and so one another's.
const DIVISIONS: [&str; 8] = [
    "",
    "batch.packed=false",
    "batch.micro_batch_sequences=1 batch.offload_activations=true",
    "cluster.ranks=2",
    "cluster.ranks=2 cluster.shards=1 batch.tokens=145",
    "cluster.ranks=2 cluster.sequence_parallel=2",
    "cluster.ranks=4 cluster.sequence_parallel=2 cluster.shards=2 batch.packed=false",
    "cluster.ranks=4 cluster.sequence_parallel=4 actor.streamed=true critic.streamed=true",
];

type Figures = Vec<(&'static str, Vec<f32>)>;

fn of_update(role: &str, metrics: &Metrics) -> [(&'static str, Vec<f32>); 2] {
    ["loss", "grad_norm"].map(|name| (name, vec![metrics[&format!("{role}/{name}")] as f32]))
}

fn train_actor(worker: &mut Worker) -> Result<Figures> {
    let before = worker.compute_log_prob(&sequences())?;
    let metrics = worker.update_actor(&batch_around(&sequences(), &before.log_probs))?;
    assert!(metrics["actor/clip_fraction"] > 0.0);
    let after = worker.compute_log_prob(&sequences())?.log_probs;
    let columns = [("before", before.log_probs), ("entropies", before.entropies), ("after", after)];
    Ok([&columns.map(|(name, it)| (name, it.concat()))[..], &of_update("actor", &metrics)].concat())
}

fn assert_figures(case: &str, found: &Figures, expected: &Value) {
    for (name, found) in found {
        let expected = &expected[name];
        let expected = expected.as_f64().map_or_else(|| numbers(expected), |it| vec![it as f32]);
        assert_close(&format!("{case}: {name}"), found, &expected, 1e-4);
    }
}

#[test]
fn actors_score_and_learn_as_in_pytorch() {
    let folder = Folder::new();
    // The thinker has the weights of the plain Qwen2.
    for (source, like) in
        [("llama", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3"), ("omni", "qwen2")]
    {
        for division in DIVISIONS {
            let case = format!("actor.source={source} {division}");
            assert_figures(
                &case,
                &folder.score(&case, &[Role::Actor], train_actor),
                &VECTORS[like],
            );
        }
    }
}

#[test]
fn a_critic_values_and_learns_as_in_pytorch() {
    let folder = Folder::new();
    for division in DIVISIONS {
        let figures = folder.score(division, &[Role::Critic], |worker| {
            let before = worker.compute_values(&sequences())?;
            let metrics = worker.update_critic(&batch_around(&sequences(), &before))?;
            assert!(metrics["critic/clip_fraction"] > 0.0);
            let after = worker.compute_values(&sequences())?;
            let columns = [("before", before.concat()), ("after", after.concat())];
            Ok([columns, of_update("critic", &metrics)].concat())
        });
        assert_figures(division, &figures, &VECTORS["critic"]);
    }
}

#[test]
fn one_base_is_policy_reference_and_reward_by_its_adapter() {
    let folder = Folder::new();
    for division in DIVISIONS {
        let case = format!("actor.adapter=policy reward.adapter=judge {division}");
        let roles = [Role::Actor, Role::Reference, Role::Reward];
        let (figures, scores, reference) = folder.score(&case, &roles, |worker| {
            assert_eq!(worker.executor().names().models().count(), 1);
            let scores = worker.compute_scores(&sequences())?;
            let mut unknown = sequences();
            unknown[3].response.push(16);
            assert!(worker.compute_scores(&unknown).is_err());
            // Had scoring left its adapter on or made gradients, these would be off.
            let figures = train_actor(worker)?;
            assert_eq!(worker.compute_scores(&sequences())?, scores);
            Ok((figures, scores, worker.compute_ref_log_prob(&sequences())?.concat()))
        });
        assert_figures(&case, &figures, &VECTORS["lora"]);
        assert_close(&case, &scores, &numbers(&VECTORS["reward_adapter"]), 1e-4);
        assert_close(&case, &reference, &numbers(&VECTORS["qwen2"]["before"]), 1e-4);
    }
}

#[test]
fn frozen_models_score_as_in_pytorch() {
    let folder = Folder::new();
    let roles = [Role::Reference, Role::Reward];
    let (reference, scores) =
        folder.score("reward.model=scorer cluster.ranks=2", &roles, |worker| {
            let refusal = worker.compute_log_prob(&sequences()).unwrap_err();
            assert_eq!(refusal.to_string(), "this worker has no actor role");
            Ok((worker.compute_ref_log_prob(&sequences())?, worker.compute_scores(&sequences())?))
        });
    assert_close("reference", &reference.concat(), &numbers(&VECTORS["qwen2"]["before"]), 1e-4);
    assert_close("scores", &scores, &numbers(&VECTORS["reward_model"]), 1e-4);
}

#[test]
fn advantages_and_learning_rates_are_pytorchs() {
    let check = |name: &str, found: &[f32]| {
        assert_close(name, found, &numbers(&VECTORS["estimates"][name]), 1e-5);
    };
    check("grouped", &group_advantages(&wave("rewards", 12), 4));
    let mut loss = Loss::default();
    loss.gamma = 0.9;
    loss.lambda = 0.8;
    let (advantages, returns) = gae(&loss, &wave("rewards", 12), &wave("values", 12));
    check("advantages", &advantages);
    check("returns", &returns);
    let mut ragged = vec![advantages[..5].to_vec(), advantages[5..].to_vec()];
    whiten(&mut ragged);
    check("whitened", &ragged.concat());

    let mut actor = Trained::default();
    actor.lr = 2.0;
    actor.warmup_steps = 3;
    actor.min_lr_ratio = 0.1;
    for (name, schedule) in
        [("constant_with_warmup", Schedule::Constant), ("cosine_with_min_lr", Schedule::Cosine)]
    {
        actor.lr_schedule = schedule;
        check(name, &Vec::from_iter((0..10).map(|done| actor.learning_rate(done, 10) as f32)));
    }
}

#[test]
fn a_score_is_read_before_any_padding() {
    let folder = Folder::new();
    let config = std::fs::read_to_string(folder.path("scorer/config.json")).unwrap();
    let mut config: serde_json::Value = config.parse().unwrap();
    config["pad_token_id"] = 1.into();
    folder.write("scorer/config.json", config.to_string());
    let ending = |tokens: &[u32]| {
        let mut batch = sequences();
        for sequence in &mut batch {
            sequence.response = tokens.to_vec();
        }
        folder.score("reward.model=scorer", &[Role::Reward], |worker| worker.compute_scores(&batch))
    };
    assert_close("padded", &ending(&[5, 1, 1]), &ending(&[5]), 1e-5);
    assert_ne!(ending(&[5, 1, 6]), ending(&[5]));
}

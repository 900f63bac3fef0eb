//! The loop of `docs/training.md`, on a tiny model. `.ci/manual.py` finds that block here.
#![cfg(test)]

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "worker/fixtures.rs"]
mod fixtures;

use shardlock_worker::{Batch, PerToken, Plan, Result, Role, Sampling, Sequence};

fn my_advantages(sequences: &[Sequence]) -> PerToken {
    sequences.iter().map(|it| vec![1.0; it.response.len()]).collect()
}

#[test]
fn a_loop_of_ones_own_takes_a_step() -> Result<()> {
    let folder = fixtures::Folder::new();
    let config = folder.config("scoring.toml", "cluster.ranks=2 batch.mini_batch_sequences=4")?;
    let prompts = vec![vec![3, 9]; 4];
    let seed = 0;
    let end_of_turn = 1;

    let plan = Plan::new(&config, &[Role::Actor, Role::Rollout, Role::Reference])?;
    let metrics = plan.run(|worker| {
        worker.sync_weights()?;
        let sequences = worker.generate(&prompts, Sampling::new(seed, &[end_of_turn]))?;
        let ref_log_probs = Some(worker.compute_ref_log_prob(&sequences)?);
        let advantages = my_advantages(&sequences);
        let mut batch = Batch::new(sequences, advantages);
        batch.ref_log_probs = ref_log_probs;
        worker.update_actor(&batch)
    })?;

    assert_eq!(metrics[0]["actor/loss"], metrics[1]["actor/loss"]);
    assert!(metrics[0]["actor/grad_norm"] > 0.0 && metrics[0].contains_key("actor/kl"));
    Ok(())
}

//! What must not depend on where things are, or on how they are divided.

use shardlock_worker::{Plan, Role, Sampling, Sequence, Trainer, Worker};

use crate::fixtures::{Folder, VECTORS, assert_close, batch_around, sequences};

/// The least `cluster.gpu_memory` that a run on the tiny task is accepted with.
fn least_budget(folder: &Folder, changes: &str) -> usize {
    let budgets = Vec::from_iter((0..4096).map(|pages| pages * 4096));
    let is_refused = |bytes: &usize| {
        let config =
            folder.config("learning.toml", &format!("{changes} cluster.gpu_memory={bytes}B"));
        Trainer::new(&config.unwrap()).is_err()
    };
    budgets[budgets.partition_point(is_refused)]
}

#[test]
fn moves_change_no_bit_of_the_weights() {
    let jobs = [
        "loss.kl=0.1",
        "run.algorithm=ppo loss.kl=0.1 batch.mini_batch_sequences=16 reward.model=scorer",
        "actor.lora_rank=2 loss.kl=0.1 reward.adapter=judge",
    ];
    for job in jobs {
        let folder = Folder::new();
        if job.contains("reward") {
            folder.remove_rule();
        }
        let least = least_budget(&folder, job);
        let moved = |output: &str, placement: &str| {
            let reports = folder
                .train(&format!("{job} run.output={output} run.save_every=2 {placement}"))
                .unwrap();
            assert!(folder.saved(output) == folder.saved("roomy"), "{job} {placement}");
            reports[2].metrics["bytes/moved"]
        };
        assert_eq!(moved("roomy", ""), 0.0);
        assert!(moved("tight", &format!("cluster.gpu_memory={least}B")) > 0.0, "{job}");
        moved(
            "between",
            &format!("cluster.gpu_memory={}B batch.offload_activations=true", least + 16384),
        );
        assert!(moved("streamed", "actor.streamed=true critic.streamed_optimizer=true") > 0.0);
    }
}

#[test]
fn on_a_tight_gpu_parts_leave_in_part_and_move_beside_the_work() {
    let folder = Folder::new();
    let prompts = Vec::from_iter(sequences().into_iter().map(|it| it.prompt));
    let roles = [Role::Actor, Role::Rollout, Role::Reference];
    let job = |pages: usize| format!("loss.kl=0.1 cluster.gpu_memory={}B", pages * 4096);
    let is_refused = |pages: &usize| {
        Plan::new(&folder.config("scoring.toml", &job(*pages)).unwrap(), &roles).is_err()
    };
    let least = Vec::from_iter(0..4096).partition_point(is_refused);
    let seen = (least..least + 12).map(|pages| {
        folder.score(&job(pages), &roles, |worker| {
            let mut states = Vec::new();
            let mut look = |worker: &Worker| {
                let machine = worker.executor().machine();
                states.extend(machine.spec().parts().map(|id| machine.part(id)));
            };
            for _ in 0..3 {
                worker.sync_weights()?;
                look(worker);
                let batch = worker.generate(&prompts, Sampling::default())?;
                look(worker);
                let log_probs = worker.compute_log_prob(&batch)?.log_probs;
                look(worker);
                let mut batch = batch_around(&batch, &log_probs);
                batch.ref_log_probs = Some(worker.compute_ref_log_prob(&batch.sequences)?);
                worker.update_actor(&batch)?;
            }
            let is_hidden = states.iter().any(|it| it.pending.is_some());
            Ok([states.iter().any(|it| it.is_split()), is_hidden])
        })
    });
    let seen = Vec::from_iter(seen);
    assert!(seen.iter().any(|it| it[0]) && seen.iter().any(|it| it[1]), "{seen:?}");
}

#[test]
fn whole_runs_agree_however_they_are_divided() {
    let folder = Folder::new();
    let figures = |(output, division): (usize, &str)| {
        let job = format!("run.algorithm=ppo loss.kl=0.1 run.output=run{output} {division}");
        let reports = folder.train(&job).unwrap();
        let names = ["reward", "actor/entropy", "actor/grad_norm", "actor/kl", "critic/loss"];
        Vec::from_iter(reports[1..].iter().flat_map(|it| names.map(|name| it.metrics[name] as f32)))
    };
    let divisions = [
        "cluster.ranks=1",
        "",
        "cluster.sequence_parallel=2",
        "batch.packed=false rollout.batched_sequences=5",
    ];
    let runs = Vec::from_iter(divisions.into_iter().enumerate().map(figures));
    for (name, run) in divisions.iter().zip(&runs) {
        assert_close(name, run, &runs[0], 1e-3);
    }
}

#[test]
fn uneven_micro_batches_and_chunks_of_logits_change_nothing() {
    let sequence = |(seed, length): (u32, u32)| {
        Sequence::new(vec![seed], (0..length).map(|at| (at * at + at / 5 + seed) % 16).collect())
    };
    let folder = Folder::new();
    let batch = [(1, 200), (1, 180), (2, 3), (3, 9)].map(sequence);
    let figures = |division| {
        let job = format!(
            "data.max_prompt_tokens=1 rollout.max_tokens=200 \
             batch.mini_batch_sequences=4 {division}"
        );
        folder.score(&job, &[Role::Actor], |worker| {
            let before = worker.compute_log_prob(&batch)?.log_probs;
            let norm = worker.update_actor(&batch_around(&batch, &before))?["actor/grad_norm"];
            Ok([before.concat(), vec![norm as f32]].concat())
        })
    };
    assert_close("figures", &figures("cluster.ranks=2 batch.tokens=201"), &figures(""), 1e-4);
}

/// Near zero temperature the engine takes its likeliest token, so the actor must be sure of each.
#[test]
fn the_engine_decodes_what_the_actor_would() {
    let folder = Folder::new();
    let prompts =
        Vec::from_iter(sequences().into_iter().map(|it| it.prompt).chain([vec![7], vec![2, 8]]));
    let models =
        VECTORS["configs"].as_object().unwrap().keys().map(|name| format!("actor.source={name}"));
    for model in models.chain(["actor.source=omni".into(), "actor.adapter=policy".into()]) {
        let job = format!("{model} cluster.ranks=2 rollout.max_tokens=12 rollout.temperature=1e-5");
        folder.score(&job, &[Role::Actor, Role::Rollout], |worker| {
            for _ in 0..2 {
                worker.sync_weights()?;
                let batch = worker.generate(&prompts, Sampling::new(0, &[5]))?;
                let log_probs = worker.compute_log_prob(&batch)?.log_probs;
                assert!(log_probs.concat().iter().all(|&it| it > -0.1), "{model}: {log_probs:?}");
                worker.update_actor(&batch_around(&batch, &log_probs))?;
                let stale = worker.generate(&prompts, Sampling::default()).unwrap_err();
                assert!(stale.to_string().starts_with("stale-rollout"), "{stale}");
            }
            Ok(())
        });
    }
}

#[test]
fn samples_follow_the_policys_probabilities() {
    let folder = Folder::new();
    let job = "data.max_prompt_tokens=2 rollout.max_tokens=1 rollout.batched_sequences=500";
    folder.score(job, &[Role::Actor, Role::Rollout], |worker| {
        worker.sync_weights()?;
        let drawn = worker.generate(&vec![vec![3, 9]; 4000], Sampling::default())?;
        let each = Vec::from_iter((0..16).map(|it| Sequence::new(vec![3, 9], vec![it])));
        let expected = worker.compute_log_prob(&each)?.log_probs.concat().into_iter().map(f32::exp);
        let share =
            |it: &Sequence| drawn.iter().filter(|&other| other == it).count() as f32 / 4000.0;
        assert_close(
            "shares",
            &Vec::from_iter(each.iter().map(share)),
            &Vec::from_iter(expected),
            0.025,
        );
        Ok(())
    });
}

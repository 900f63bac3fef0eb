//! Whole runs on a tiny task.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use serde_json::json;
use shardlock_worker::config::Rule;
use shardlock_worker::{Plan, Report, Role, Start, Trainer};

use crate::fixtures::{Folder, assert_close, batch_around, sequences};

fn first_and_last(reports: &[Report]) -> (f64, f64) {
    (reports[0].metrics["held_out/reward"], reports[reports.len() - 1].metrics["held_out/reward"])
}

#[test]
fn grpo_and_ppo_learn() {
    for job in ["", "run.algorithm=ppo", "actor.lora_rank=4 rollout.temperature=0.5 loss.kl=0.001"]
    {
        let (before, after) =
            first_and_last(&Folder::new().train(&format!("run.steps=60 {job}")).unwrap());
        assert!(before < 0.2 && after > 0.8, "{job}: from {before} to {after}");
    }
}

#[test]
fn ppo_raises_the_score_of_a_reward_model_or_adapter() {
    for reward in
        ["actor.adapter=policy reward.adapter=judge critic.lora_rank=2", "reward.model=scorer"]
    {
        let folder = Folder::new();
        folder.remove_rule();
        let job = format!("run.algorithm=ppo run.steps=15 loss.kl=0.01 {reward}");
        let (before, after) = first_and_last(&folder.train(&job).unwrap());
        assert!(after > before + 0.1, "{reward}: from {before} to {after}");
    }
}

#[test]
fn a_closure_sees_each_response_with_its_record() {
    let folder = Folder::new();
    let stop = AtomicBool::new(false);
    let config = folder.config("learning.toml", "run.steps=1").unwrap();
    let trainer = Trainer::with_reward(&config, |response| {
        assert_eq!(response.is_finished, response.text.ends_with("<end>"));
        assert_eq!(response.text.split(' ').count(), response.tokens.len());
        if response.record["answer"] == "e" { 3.0 } else { 4.0 }
    });
    let rewards = Mutex::new(Vec::new());
    let note =
        |report: &Report| rewards.lock().unwrap().extend(report.metrics.get("reward").copied());
    trainer.unwrap().run(Start::Fresh, &stop, note).unwrap();
    assert_eq!(rewards.into_inner().unwrap(), [3.5]);

    let config = folder.config("learning.toml", "run.output=other").unwrap();
    let failure =
        Trainer::with_reward(&config, |_| f32::NAN).unwrap().run(Start::Fresh, &stop, |_| {});
    assert_eq!(failure.unwrap_err().to_string(), r#"the reward for "a b" is NaN"#);
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    for job in ["run.algorithm=ppo loss.kl=0.1 batch.epochs=2", "actor.lora_rank=2 loss.kl=0.1"] {
        let folder = Folder::new();
        let job = format!("{job} actor.warmup_steps=4");
        folder.train(&format!("{job} run.steps=5 run.output=unbroken")).unwrap();
        folder.train(&format!("{job} run.steps=2")).unwrap();
        let resumed = folder.train(&format!("{job} run.steps=5")).unwrap();
        assert_eq!(Vec::from_iter(resumed.iter().map(|report| report.step)), [3, 4, 5]);
        assert!(folder.saved("run") == folder.saved("unbroken"), "{job}");

        let [alone, together] =
            ["run.output=run cluster.ranks=1", "run.output=unbroken"].map(|place| {
                let reports = folder.train(&format!("{job} run.steps=7 {place}")).unwrap();
                Vec::from_iter(
                    reports.iter().map(|report| report.metrics["actor/grad_norm"] as f32),
                )
            });
        assert_close("at another size", &alone, &together, 1e-3);
    }
}

#[test]
fn a_cleared_optimizer_starts_as_a_new_one_does() {
    let folder = Folder::new();
    let after = |first_updates, clears: bool| {
        // Warm-up gives the first update a rate of zero, so that it fills the moments and no more.
        let job = format!("actor.warmup_steps={first_updates}");
        folder.score(&job, &[Role::Actor], |worker| {
            let batch =
                batch_around(&sequences(), &worker.compute_log_prob(&sequences())?.log_probs);
            (0..first_updates).try_for_each(|_| worker.update_actor(&batch).map(drop))?;
            clears.then(|| worker.clear_optimizer_state()).transpose()?;
            worker.update_actor(&batch)?;
            worker.compute_log_prob(&sequences())
        })
    };
    assert_eq!(after(1, true), after(0, false));
    assert_ne!(after(1, false), after(0, false));
}

#[test]
fn an_export_scores_as_the_policy_that_was_trained() {
    let cases = [
        ("", "actor.source=exported"),
        (
            "actor.lora_rank=2 actor.lora_alpha=5 actor.lora_targets=['v_proj']",
            "actor.adapter=exported",
        ),
    ];
    for (job, reloaded) in cases {
        let folder = Folder::new();
        let job = format!("cluster.ranks=2 {job}");
        let (before, after) = folder.score(&job, &[Role::Actor], |worker| {
            let before = worker.compute_log_prob(&sequences())?.log_probs;
            worker.update_actor(&batch_around(&sequences(), &before))?;
            worker.save_checkpoint()?;
            Ok((before, worker.compute_log_prob(&sequences())?.log_probs))
        });
        let plan = Plan::new(&folder.config("scoring.toml", &job).unwrap(), &[Role::Actor]);
        plan.unwrap().export(&folder.path("exported")).unwrap();
        let again = folder.score(reloaded, &[Role::Actor], |it| it.compute_log_prob(&sequences()));
        assert_ne!(before, after);
        assert_close(reloaded, &again.log_probs.concat(), &after.concat(), 1e-5);
    }
}

#[test]
fn the_number_rule_reads_numbers_as_people_write_them() {
    let cases = [
        ("3 + 4 = 7.", 7.0),
        ("It is -7", -7.0),
        ("10-7", 7.0),
        ("$1,234.50 in all", 1234.5),
        ("1,2,3", 3.0),
        ("so...5", 5.0),
        ("é \u{2212}2é", -2.0),
    ];
    for (response, answer) in cases {
        assert!(Rule::Number.accepts(&json!({ "answer": answer }), response), "{response}");
        assert!(!Rule::Number.accepts(&json!({ "answer": -answer }), response), "{response}");
    }
    assert!(!Rule::Number.accepts(&json!({ "answer": 7 }), "seven"));
    for answer in [json!("1/7"), json!("2^7"), json!(".7"), json!("-$7"), json!(0.000_000_7)] {
        assert!(!Rule::Number.accepts(&json!({ "answer": answer }), "7"), "{answer}");
    }
    assert!(Rule::Number.accepts(&json!({ "answer": "3 and 4 make 7\n#### 1,007" }), "1007"));
    assert!(Rule::Number.accepts(&json!({ "answer": -0.5 }), "it is -.5"));
    assert!(Rule::Exact.accepts(&json!({ "answer": 7.0 }), " 7\n"));
    assert!(!Rule::Exact.accepts(&json!({ "answer": "7" }), "17"));
}

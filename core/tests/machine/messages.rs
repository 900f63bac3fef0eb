//! Where a rule has several reasons, a refusal gives the right one about the right part.

use shardlock_core::*;

use crate::support::*;

/// A script whose last transition is refused, and words from the message.
const CASES: &[(&str, &str)] = &[
    ("start rollout; sleep rollout; sleep rollout", "`rollout` is already asleep"),
    ("start rollout; wake rollout", "`rollout` is already awake"),
    ("start rollout; wake rollout.kv", "`rollout.kv` is already awake"),
    ("generate rollout", "`rollout` has not been started"),
    ("start rollout; sleep rollout; generate rollout", "`rollout.weights` is asleep"),
    ("forward actor", "`actor.weights` is on meta"),
    ("load actor by=shard; forward actor", "`actor.weights` is on the host."),
    ("load solo; forward solo", "`solo.weights` is on the host."),
    ("load actor; forward actor", "and not sharded yet"),
    ("load streamed; forward streamed", "and not sharded yet"),
    ("shard actor; forward actor", "it was never filled"),
    ("start rollout weights=dummy; generate rollout", "no full sync has replaced"),
    ("start rollout; start rollout", "has already been started"),
    ("sleep rollout", "`rollout` has not been started"),
    ("start rollout; offload rollout", "`rollout` is an engine"),
    ("sleep actor", "`actor` is not an engine"),
    ("start rollout; reload rollout from=checkpoint", "has saved no checkpoint"),
    ("reset-optimizer actor", "has no optimizer to reset"),
    ("load actor; load actor", "is already loaded"),
    ("shard actor; shard actor", "is already sharded"),
    ("onload peft.judge", "`peft.judge` is on meta"),
    ("onload actor.kv", "that the job does not have"),
    ("start rollout; wake rollout.grads", "that the job does not have"),
    ("load peft; shard peft; merge peft; merge peft", "is already merged"),
    ("load peft; shard peft; unmerge peft", "is not merged"),
    ("load peft; shard peft; merge peft; backward peft", "is still merged"),
    ("backward peft adapter=judge", "through `peft.judge` alone"),
    ("forward peft as=reward", "under `peft.lora`, which has another role"),
    ("step ref", "`ref` is frozen, so it cannot be trained"),
    ("generate critic", "`critic` is neither a rollout engine nor the policy"),
    ("forward rollout", "it generates, and runs no passes"),
    ("forward critic as=ref", "does not have the role"),
    ("load ref; resume ref; forward ref", "no longer holds the original weights"),
    ("sync peft rollout", "`peft` is not the model that this engine serves"),
    ("sync actor critic", "`critic` is under training"),
    ("sync actor solo", "no refresh of it is declared"),
    ("load actor; resume actor; sync actor ref", "`ref` must keep the original weights"),
    ("load actor; shard actor; backward actor; step actor", "`actor` has no optimizer"),
    ("clip actor", "`actor` has no gradients"),
    ("load actor; shard actor; backward actor defer; clip actor", "have not been reduced"),
    ("load actor; shard actor; offload actor async; forward actor", "is still being copied"),
    ("load actor; save actor async; shard actor", "is still being saved"),
];

fn message(job: &mut Job, script: &str) -> String {
    let violation = job.check(script).expect_err(script);
    format!("{}.", job.names.show(&violation))
}

#[test]
fn each_refusal_gives_its_own_reason() {
    for (script, words) in CASES {
        let message = message(&mut Job::new(), script);
        assert!(message.contains(words), "{script}: {message}");
    }
}

#[test]
fn so_do_those_that_need_another_job() {
    type Case = (fn(&mut Spec), &'static str, &'static str);
    let cases: [Case; 4] = [
        (|spec| spec.models[2].refreshed = true, "sync solo ref", "`solo` is not trained"),
        (|spec| spec.models[5].shards = 1, "load streamed; forward streamed", "not sharded yet"),
        (
            |spec| spec.supplied_batches = false,
            "load ref; shard ref; forward ref",
            "there is no batch",
        ),
        (|spec| spec.models[1].share = Some(Bytes(59)), "start rollout", "needs 60 B but has 59 B"),
    ];
    for (change, script, words) in cases {
        let message = message(&mut Job::with(change), script);
        assert!(message.contains(words), "{script}: {message}");
    }
}

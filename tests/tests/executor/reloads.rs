//! `reload from=checkpoint`: an engine reads what its actor saved, and not what it has since become.

use shardlock_core::{Pool, PoolId};
use shardlock_gpu::Setup;
use shardlock_gpu::ranks::Choice;
use shardlock_model::Dtype;
use shardlock_tests::double::Double;

use crate::support::*;
use crate::team::{Team, perform};

/// Three shards, and an fp32 engine on two ranks of another pool.
fn in_two_pools(lora_rank: u32) -> Setup {
    let mut setup = setup(3, &llama(1, true), &sharded(3).with(|it| it.lora_rank = lora_rank));
    setup.add_engine("rollout", ACTOR, &engine(2).with(|it| it.dtype = Dtype::F32)).unwrap();
    setup.spec.pools.insert(0, Pool::new(2, CAPACITY)).unwrap();
    setup.spec.models[0].pool = PoolId(1);
    setup
}

fn colocated(lora_rank: u32) -> Setup {
    let mut setup = setup(2, &llama(1, true), &sharded(2).with(|it| it.lora_rank = lora_rank));
    setup.add_engine("rollout", ACTOR, &engine(2).with(|it| it.dtype = Dtype::F32)).unwrap();
    setup
}

fn reload_after_each_kind_of_save(choice: Choice, setup: Setup) {
    let has_adapter = !setup.models[0].adapters.is_empty();
    let mut job = Job::on(open(choice, &setup), setup);
    job.run(INIT).run("start rollout");
    for saving in [
        format!("save actor; {TRAIN}; reload rollout from=checkpoint"),
        format!("save actor staged; {TRAIN}; wait; reload rollout from=checkpoint"),
        "save actor async; wait; reload rollout from=checkpoint".to_owned(),
        format!("save actor; {TRAIN}; resume actor; {TRAIN}; reload rollout from=checkpoint"),
    ] {
        let mut saved = job.run(TRAIN).values("actor.weights");
        if has_adapter {
            saved.extend(job.values("actor.lora"));
        }
        assert!(job.values("rollout.weights") != saved);
        assert!(job.run(&saving).values("rollout.weights") == saved, "{saving}");
    }
}

#[test]
fn an_engine_gets_the_last_save() {
    for setup in [colocated(0), colocated(2), in_two_pools(0), in_two_pools(2)] {
        reload_after_each_kind_of_save(Choice::Host, setup);
    }
}

#[test]
fn an_engine_gets_the_last_save_on_cuda() {
    Double::cards(2).run(|_| {
        for setup in [colocated(0), colocated(2)] {
            reload_after_each_kind_of_save(Choice::Cuda, setup);
        }
    });
}

/// Here no rank waits for the others between transitions, as in a real job.
#[test]
fn an_engine_in_another_pool_does_not_run_ahead_of_the_save() {
    let script = format!(
        "start rollout; {INIT}; {TRAIN}; save actor; reload rollout from=checkpoint;
         {TRAIN}; save actor; {TRAIN}; save actor"
    );
    let mut in_step = Team::new(in_two_pools(0));
    in_step.run(&script);
    let mut free = Team::new(in_two_pools(0));
    free.each(|_, executor| {
        for line in lines(&script) {
            perform(executor, line).unwrap();
        }
    });
    assert!(free.values() == in_step.values());
}

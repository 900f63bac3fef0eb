//! Every transition, in every form, on numbers of ranks that divide nothing.

use std::sync::Arc;

use shardlock_core::{Adapter, Bytes, Op, Pool, PoolId, Role};
use shardlock_gpu::Initial;
use shardlock_gpu::device::Backend;
use shardlock_gpu::rehearsal::Script;
use shardlock_model::{Architecture, Dtype, layout};

use crate::support::*;

/// Ranks, and shards among them.
const MESHES: [(u32, u32); 6] = [(1, 1), (2, 1), (2, 2), (3, 3), (4, 2), (5, 5)];

#[test]
fn every_way_of_loading_gives_the_same_weights() {
    let ways = [
        "load actor; shard actor",
        "load actor by=all; shard actor",
        "load actor by=shard",
        "shard actor; fill actor; tie actor",
        "load actor; fill actor; shard actor; discard actor; load actor by=all",
    ];
    for storage in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
        let mut digests = Vec::new();
        for ((ranks, shards), streamed) in
            MESHES.into_iter().flat_map(|mesh| [(mesh, false), (mesh, true)])
        {
            let settings =
                sharded(shards).with(|it| (it.storage, it.streamed) = (storage, streamed));
            digests.extend(
                ways.map(|way| {
                    Job::new(setup(ranks, &llama(2, true), &settings)).run(way).digest()
                }),
            );
        }
        digests.dedup();
        assert_eq!(digests.len(), 1, "{storage}");
    }
}

#[test]
fn round_trips_change_nothing() {
    let trips = "offload actor; offload actor.optimizer; onload actor; offload actor; onload actor host=drop;
        offload actor async; onload actor.optimizer async; wait actor; wait; onload actor async host=drop; wait;
        gather actor; gather actor; forward actor; reshard actor; trim;
        backward actor; offload actor.grads; onload actor.grads; discard actor.grads; reset-optimizer actor";
    for (ranks, shards) in MESHES {
        let mut job = Job::new(setup(ranks, &llama(2, false), &sharded(shards)));
        let trained = job.run(INIT).run(TRAIN).digest();
        let verified = job.rehearsal.verified();
        assert_eq!(job.run(trips).digest(), trained);
        assert!(job.rehearsal.verified() > verified);
    }
}

#[test]
fn a_replicated_model_works_without_being_sharded() {
    let mut job = Job::new(with_engine(2, &sharded(1), 2));
    job.run("load actor; start rollout; sync actor rollout via=host; onload actor; build-optimizer actor");
    job.run(TRAIN)
        .run("offload actor; onload actor; sync actor rollout; shard actor; forward actor");
}

#[test]
fn engines_get_their_slices_from_wherever_the_actor_is() {
    let cycle = "sync actor rollout; generate rollout; sleep rollout; wake rollout.weights host=drop; wake rollout.kv;
        validate rollout; sleep rollout level=2; wake rollout; offload actor; sync actor rollout via=host;
        onload actor; gather actor; sync actor rollout keep-kv; reshard actor";
    for (ranks, shards, tensor_parallel) in
        [(1, 1, 1), (2, 2, 1), (2, 1, 2), (3, 3, 1), (4, 2, 4), (4, 4, 2)]
    {
        for by in ["first", "all"] {
            let mut job = Job::new(with_engine(ranks, &sharded(shards), tensor_parallel));
            job.run(&format!("start rollout; load actor by={by}; sync actor rollout via=host"));
            job.run("shard actor; build-optimizer actor").run(TRAIN).run(cycle);
        }
    }
}

#[test]
fn stacked_experts_reach_an_engine() {
    let config = r#"{ "model_type": "qwen3_moe", "vocab_size": 31, "hidden_size": 8, "moe_intermediate_size": 6,
        "num_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 1, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 4 }"#;
    let mut setup = setup(4, &Architecture::from_config(config).unwrap(), &sharded(4));
    setup.add_engine("rollout", ACTOR, &engine(2)).unwrap();
    Job::new(setup).run(INIT).run("start rollout").run(TRAIN).run("sync actor rollout");
}

#[test]
fn an_engine_in_another_pool_is_reached_by_broadcast() {
    for (pools, shards, streamed) in [([3, 2], 3, false), ([4, 2], 2, true), ([1, 4], 1, false)] {
        for trainer in [0, 1] {
            let settings = sharded(shards).with(|it| (it.streamed, it.lora_rank) = (streamed, 2));
            let mut setup = with_engine(pools[0], &settings, 2);
            setup.spec.pools.insert(1 - trainer, Pool::new(pools[1], CAPACITY)).unwrap();
            setup.spec.models[0].pool = PoolId(trainer as u8);
            setup.spec.models[1].pool = PoolId(1 - trainer as u8);
            let mut job = Job::new(setup);
            job.run(INIT).run("start rollout weights=dummy; sync actor rollout; generate rollout");
            job.run(TRAIN).run("sync actor rollout only=adapter; sleep rollout; wait");
        }
    }
}

#[test]
fn one_shard_reaches_every_kind_of_receiver_in_its_dtype() {
    let cases = [(1, 1, false), (1, 1, true), (2, 2, false), (2, 2, true)];
    for ((ranks, shards, streamed), lora_rank) in
        cases.into_iter().flat_map(|it| [(it, 0), (it, 2)])
    {
        let mut setup = with_engine(ranks, &sharded(1).with(|it| it.lora_rank = lora_rank), ranks);
        let frozen = sharded(shards).with(|it| (it.storage, it.streamed) = (Dtype::F16, streamed));
        let source = Arc::new(Initial(2));
        setup.add_model("ref", Role::Reference, &llama(2, true), &frozen, source).unwrap();
        setup.spec.models[2].refreshed = true;
        let mut job = Job::new(setup);
        job.run(INIT).run("start rollout weights=dummy; sync actor rollout").run(TRAIN);
        let verified = job.rehearsal.verified();
        job.run(match lora_rank {
            0 => "load ref; shard ref; sync actor ref; sync actor rollout",
            _ => "sync actor rollout only=adapter",
        });
        assert!(job.rehearsal.verified() > verified);
    }
}

#[test]
fn a_reference_is_refreshed_across_layouts() {
    for (shards, streamed) in [(4, false), (2, false), (1, false), (4, true), (2, true)] {
        let architecture = llama(2, false);
        let frozen = sharded(shards).with(|it| (it.storage, it.streamed) = (Dtype::Bf16, streamed));
        let mut setup = setup(4, &architecture, &sharded(4));
        setup
            .add_model("ref", Role::Reference, &architecture, &frozen, Arc::new(Initial(2)))
            .unwrap();
        setup.spec.models[1].refreshed = true;
        let mut job = Job::new(setup);
        job.run(INIT)
            .run("load ref; shard ref; forward ref")
            .run(TRAIN)
            .run("sync actor ref; forward ref");
    }
}

#[test]
fn streaming_changes_no_bit_of_training() {
    let steps = "forward actor; backward actor; backward actor; clip actor; step actor;
        generate actor; sync actor rollout; save actor; backward actor; clip actor; step actor; resume actor";
    for ((ranks, shards), storage) in
        MESHES.into_iter().zip([Dtype::F32, Dtype::Bf16].into_iter().cycle())
    {
        let [resident, optimizer, all] =
            [(false, false), (false, true), (true, false)].map(|(streamed, streamed_optimizer)| {
                let settings = sharded(shards).with(|it| {
                    it.streamed = streamed;
                    it.streamed_optimizer = streamed_optimizer;
                    it.storage = storage;
                });
                Job::new(with_engine(ranks, &settings, 1))
                    .run(INIT)
                    .run("start rollout")
                    .run(steps)
                    .run(TRAIN)
                    .digest()
            });
        assert_eq!([optimizer, all], [resident; 2], "{ranks} ranks");
    }
}

#[test]
fn a_streamed_model_crosses_the_link_for_each_micro_batch() {
    for (shards, lora_rank) in [(1, 0), (2, 0), (2, 2)] {
        let [one, three] = [1, 3].map(|micro_batches| {
            let settings =
                sharded(shards).with(|it| (it.streamed, it.lora_rank) = (true, lora_rank));
            let mut setup = setup(2, &llama(2, true), &settings);
            setup.spec.models[0].micro_batches = micro_batches;
            setup.spec.models[0].forward_micro_batches = micro_batches;
            let mut job = Job::new(setup);
            job.run(INIT).run("forward actor; backward actor").run(TRAIN);
            (job.attempt("forward actor").unwrap().moved.up, job.digest())
        });
        assert_eq!(three, (one.0 * 3, one.1));
    }
}

#[test]
fn only_the_trained_adapter_changes() {
    for streamed in [false, true] {
        let settings = sharded(3).with(|it| (it.lora_rank, it.streamed) = (2, streamed));
        let mut setup = with_engine(3, &settings, 1);
        let size = layout::adapter(&llama(2, true), &settings, 3);
        setup.spec.models[0].adapters.push(Adapter::new(Role::Reward, size)).unwrap();
        setup.models[0].adapters.push((3, Arc::new(Initial(5))));
        setup.names.add_adapter(ACTOR, "judge").unwrap();
        let mut job = Job::new(setup);
        job.run(INIT).run("start rollout; forward actor adapter=judge; forward actor adapter=off");
        let parts = ["actor.weights", "actor.judge", "actor.lora"];
        let before = parts.map(|part| job.values(part));
        job.run(TRAIN)
            .run("sync actor rollout only=adapter; generate rollout; save actor; resume actor");
        let changed = [0, 1, 2].map(|index| job.values(parts[index]) != before[index]);
        assert_eq!(changed, [false, false, true]);
    }
}

#[test]
fn a_value_head_trains_on_more_ranks_than_it_has_rows() {
    let mut setup = setup(3, &llama(1, true), &sharded(3));
    let critic = llama(1, true).with_value_head();
    setup.add_model("critic", Role::Critic, &critic, &sharded(3), Arc::new(Initial(1))).unwrap();
    let mut job = Job::new(setup);
    let before =
        job.run("load critic; shard critic; build-optimizer critic").values("critic.weights");
    let after = job.run("forward critic; backward critic; step critic").values("critic.weights");
    assert!(after.iter().all(|value| value.is_finite()));
    assert_ne!(before.last(), after.last(), "the bias is the last number");
}

#[test]
fn one_to_five_ranks_agree_within_rounding() {
    let train = |(ranks, shards)| {
        let mut job = Job::new(setup(ranks, &llama(2, true), &sharded(shards)));
        job.run(INIT).run(TRAIN).run("backward actor").run(TRAIN).run(TRAIN).values("actor.weights")
    };
    let alone = train((1, 1));
    for mesh in MESHES.into_iter().chain([(4, 4)]) {
        let worst = train(mesh).iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst < 1e-7, "{mesh:?} differs by {worst}, where a step is 1e-3");
    }
}

#[test]
fn addresses_survive_and_pinned_memory_stops_growing() {
    let step =
        "wake rollout; sync actor rollout; sleep rollout; onload actor.optimizer; backward actor;
        clip actor; step actor; offload actor.optimizer; offload actor; onload actor";
    let mut job = Job::new(with_engine(2, &sharded(2), 2));
    job.run(INIT).run("start rollout; sleep rollout").run(step).run(step);
    let parts = ["actor.weights", "actor.optimizer", "rollout.weights", "rollout.kv"]
        .map(|name| job.part(name));
    let look = |job: &mut Job| {
        let executor = job.rehearsal.executors().next().unwrap();
        (parts.map(|part| executor.address(part).unwrap()), executor.card().pinned())
    };
    let (addresses, pinned) = look(&mut job);
    assert_eq!(look(job.run(step)), (addresses, pinned));
    let held =
        parts[..3].iter().map(|id| job.setup.spec.models[id.model.index()].size(id.part).shard);
    assert_eq!(pinned, held.map(|bytes| bytes.round_up(Bytes(64))).sum());
}

#[test]
fn a_rehearsal_counts_the_pages_that_released_buffers_keep() {
    let config = r#"{ "model_type": "llama", "vocab_size": 32768, "hidden_size": 2048,
        "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4 }"#;
    let architecture = Architecture::from_config(config).unwrap();
    let mut setup = setup(1, &architecture, &sharded(1));
    let source = Arc::new(Initial(2));
    setup.add_model("ref", Role::Reference, &architecture, &sharded(1), source).unwrap();
    setup.spec.pools.push(Pool::new(1, CAPACITY)).unwrap();
    setup.spec.models[1].pool = PoolId(1);
    let in_turn = "load actor; shard actor; discard actor; load ref; shard ref";
    let init = &Vec::from_iter(lines(in_turn).map(|it| Op::Do(setup.names.parse(it).unwrap())));
    let needs = Script { init, step: &[], steps: 0, tolerated: &[] }.needs(&setup.spec).unwrap();
    let on_cards = needs.ram(Backend::Host) - needs.ram(Backend::Cuda);
    assert_eq!(on_cards, (needs.card + Bytes::mib(128)) * 2);
}

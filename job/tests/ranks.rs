//! Ranks fill nodes in order, and host memory is the sum over a node's ranks.

#![cfg(test)]

use std::path::Path;

use shardlock_core::{Bytes, HostCopy, Machine, ModelId, Rule, Spec, Transition};
use shardlock_job::file::Document;
use shardlock_job::{End, GroupKind, Job, RankClass, RankGroup};

const ACTOR: ModelId = ModelId(0);

/// Twelve GPUs train and four generate, so the second node has four ranks of each.
const MID_NODE: &str = r#"
cluster = { gpus = 16, gpu_memory = "80GiB", host_memory = "70GiB" }
pools.apart.gpus = 4
models.actor.source = "Qwen/Qwen2.5-7B"
models.rollout.pool = "apart"
[schedule]
init = [
  "load actor", "shard actor",
  "build-optimizer actor", "start rollout", "sync actor rollout", "generate rollout",
  "backward actor", "step actor", "sleep rollout", "offload actor.optimizer",
]
"#;

fn read(text: &str) -> Job {
    Job::read(&Document::new(Path::new("job.toml"), text)).unwrap()
}

fn host_bytes(machine: &Machine) -> Bytes {
    machine.spec().each_pool().map(|(pool, _)| machine.host_bytes(pool)).max().unwrap()
}

/// The fullest node once every rank has read its shard of each model.
fn loaded(spec: &Spec) -> Bytes {
    let mut machine = Machine::new(spec.clone()).unwrap();
    for (model, _) in spec.each_model() {
        machine.apply(Transition::Load { model, by: HostCopy::Shard }).unwrap();
    }
    host_bytes(&machine)
}

#[test]
fn a_node_on_which_a_pool_ends_is_judged_with_the_next_pools_ranks() {
    let job = read(MID_NODE);
    let first_refusal = |group: &RankGroup| {
        let mut machine = group.machine(End::Low).clone();
        job.schedule.as_ref().unwrap().init.iter().find_map(|op| match op {
            shardlock_core::Op::Do(transition) => {
                machine.apply(*transition).err().map(|it| it.rule)
            }
            _ => None,
        })
    };
    let refusals: Vec<_> =
        job.groups().iter().map(|group| (group.name(), first_refusal(group))).collect();
    assert_eq!(refusals, [("all ranks", None), ("node 1", Some(Rule::HostOverBudget))]);
}

#[test]
fn pools_that_end_with_a_node_or_fit_in_one_need_one_machine() {
    for (gpus, apart) in [(16, 8), (8, 2), (12, 4), (1 << 20, 64)] {
        let job = read(MID_NODE).with(|file| {
            file.cluster.gpus = gpus;
            file.pools["apart"].gpus = apart;
        });
        let job = job.unwrap();
        assert_eq!(job.groups().len(), 1, "{apart} of {gpus}");
        assert_eq!(&job.envelope(End::High), job.spec(End::High));
    }
}

/// Compares the machines with a count over every rank, in every small layout.
#[test]
fn the_fullest_node_of_any_group_is_the_fullest_real_node() {
    let shard = |model: usize, class: usize| 840 * [[7, 1, 4], [2, 9, 3]][model][class];
    let two_pools = read(
        r#"cluster = { gpus = 2, gpu_memory = "80GiB" }
           pools.apart.gpus = 1
           models.actor.source = "Qwen/Qwen2.5-0.5B"
           models.ref.pool = "apart""#,
    );
    let mut mixed_layouts = 0;
    for classes in 1..=3 {
        let stages = (0..classes).map(|class| {
            RankClass::new(format!("stage {class}"), move |model, _, spec| {
                spec.sizes.weights.shard = Bytes(shard(model.index(), class));
            })
        });
        let staged = two_pools.with_classes(stages.collect()).unwrap();
        for (main, apart) in [(3, 3), (6, 3), (12, 6), (9, 18), (21, 3)] {
            for per_node in [1, 2, 4, 5, 8] {
                let job = staged.with(|file| {
                    file.cluster.gpus = (main + apart) as u32;
                    file.cluster.gpus_per_node = Some(per_node as u32);
                    file.pools["apart"].gpus = apart as u32;
                });
                let job = job.unwrap();
                let mut ranks = Vec::new();
                for (model, count) in [main, apart].into_iter().enumerate() {
                    ranks.extend((0..count).map(|rank| shard(model, rank * classes / count)));
                }
                let real = ranks.chunks(per_node).map(|node| Bytes(node.iter().sum())).max();
                let found = job.groups().iter().map(|group| loaded(group.spec(End::Low))).max();
                assert_eq!(found, real, "{classes} classes, {main} + {apart} by {per_node}");
                assert!(Some(loaded(&job.envelope(End::Low))) >= real);
                if job.groups().iter().any(|group| group.kind() == GroupKind::Node) {
                    mixed_layouts += 1;
                }
            }
        }
    }
    assert!(mixed_layouts >= 20, "{mixed_layouts}");
}

#[test]
fn the_envelope_has_the_largest_of_each_size() {
    let first = RankClass::new("first", |_, _, spec| spec.sizes.grads = Bytes::gib(70));
    let last = RankClass::new("last", |_, _, spec| spec.costs.forward.working = Bytes::gib(60));
    let job = read(MID_NODE).with_classes(vec![first, last]).unwrap();
    assert!(job.spec(End::Low).models[0].costs.forward.working < Bytes::gib(60));
    let envelope = job.envelope(End::Low);
    let actor = envelope.model(ACTOR).unwrap();
    assert_eq!(actor.sizes.grads, Bytes::gib(70));
    assert_eq!(actor.costs.forward.working, Bytes::gib(60));
}

#[test]
fn a_class_may_change_only_sizes() {
    let job = read(MID_NODE);
    let class = RankClass::new("odd", |_, _, spec| spec.tied = !spec.tied);
    let error = job.with_classes(vec![class]).unwrap_err().to_string();
    assert!(error.contains("`odd` changes more than the sizes"), "{error}");
    assert!(job.with_classes(Vec::new()).is_err());
}

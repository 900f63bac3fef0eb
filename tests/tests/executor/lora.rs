//! What an adapter does to weights: in a `merge`, and on the way to an engine or a reference.
//!
//! Each rehearsal compares bits with its own arithmetic. These tests also compare with PEFT's
//! formulas, in `f64`, for tensors that they pair up by name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shardlock_core::{Bytes, Pool, PoolId, Role, Transition};
use shardlock_gpu::ranks::Choice;
use shardlock_gpu::{Error, Initial, Setup, Source};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype, Tensor};
use shardlock_tests::double::Double;

use crate::support::*;
use crate::team::{Team, gather};

const SCALE: f32 = 1.5;

/// Its attention output is square and stored transposed, so only the values can tell.
const GPT2: &str = r#"{ "model_type": "gpt2", "vocab_size": 31, "n_embd": 12, "n_layer": 1,
    "n_head": 2, "n_positions": 7 }"#;
const MOE: &str = r#"{ "model_type": "qwen3_moe", "vocab_size": 31, "hidden_size": 8,
    "moe_intermediate_size": 6, "num_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4 }"#;

/// An adapter whose `B` is not zero.
struct Pretrained;

impl Source for Pretrained {
    fn read(
        &self,
        it: &Tensor,
        at: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<(), Error> {
        let renamed = Tensor::new(it.name.replace("lora_", ""), it.shape.clone());
        Initial(3).read(&renamed, at, dtype, into)
    }
}

/// An actor with such an adapter, an fp32 engine and a reference that may be refreshed.
pub(crate) fn adapted(
    ranks: u32,
    model: &Architecture,
    actor: Settings,
    reference: Settings,
) -> Setup {
    let mut setup = setup(ranks, model, &actor.with(|it| it.lora_rank = 3));
    setup.models[0].adapters[0].1 = Arc::new(Pretrained);
    setup.models[0].lora_scale = Some(SCALE);
    let engine = engine(2 - ranks % 2).with(|it| it.dtype = Dtype::F32);
    setup.add_engine("rollout", ACTOR, &engine).unwrap();
    setup.add_model("ref", Role::Reference, model, &reference, Arc::new(Initial(2))).unwrap();
    setup.spec.models[2].refreshed = true;
    setup
}

fn streamed(shards: u32) -> Settings {
    sharded(shards).with(|it| it.streamed = true)
}

/// Ranks, and the settings of the actor and of the reference.
fn meshes() -> [(u32, Settings, Settings); 6] {
    let small = |settings: Settings| settings.with(|it| it.sync_bucket = Bytes(200));
    [
        (1, sharded(1), sharded(1)),
        (1, small(streamed(1)), streamed(1)),
        (2, small(sharded(2)), sharded(2)),
        (2, streamed(2), sharded(1)),
        (3, sharded(3), streamed(3)),
        (4, sharded(2), sharded(4)),
    ]
}

/// The shape and values of each tensor of an fp32 part.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn tensors(job: &mut Job, name: &str) -> Tensors {
    let part = job.part(name);
    let layout = job.rehearsal.executors().next().unwrap().layout(part).unwrap().clone();
    let mut values = job.values(name).into_iter();
    let each = layout.tensors().iter().map(|tensor| {
        let shape = tensor.shape.iter().map(|&size| size as usize).collect();
        (tensor.name.clone(), (shape, values.by_ref().take(tensor.elements() as usize).collect()))
    });
    each.collect()
}

/// `Linear.get_delta_weight` and `ParamWrapper.get_delta_weight` of PEFT 0.22, added to `base`.
fn merged_by_peft(base: &Tensors, adapter: &Tensors, fan_in_fan_out: bool) -> Tensors {
    let mut merged = base.clone();
    let mut used = 0;
    for (name, (shape, values)) in &mut merged {
        let (module, leaf) = name.rsplit_once('.').unwrap();
        let inner = if leaf == "gate_up_proj" { ".base_layer" } else { "" };
        let factor =
            |letter| adapter.get(&format!("base_model.model.{module}{inner}.lora_{letter}.weight"));
        let (Some((a_shape, a)), Some((b_shape, b)), 2..) = (factor('A'), factor('B'), shape.len())
        else {
            continue;
        };
        used += 2;
        let experts = if shape.len() == 3 { shape[0] } else { 1 };
        let [outputs, inputs, rank] = [b_shape[0], a_shape[1], a_shape[0] / experts];
        for (at, value) in values.iter_mut().enumerate() {
            let [e, o, i] = if fan_in_fan_out {
                [0, at % outputs, at / outputs]
            } else {
                [at / inputs / outputs, at / inputs % outputs, at % inputs]
            };
            // einsum("o r e, e r i -> e o i", B, A)
            let term = |r| {
                f64::from(b[(o * rank + r) * experts + e])
                    * f64::from(a[(e * rank + r) * inputs + i])
            };
            let delta: f64 = (0..rank).map(term).sum();
            *value = (f64::from(*value) + f64::from(SCALE) * delta) as f32;
        }
    }
    assert_eq!(used, adapter.len());
    merged
}

fn distance(found: &Tensors, expected: &Tensors) -> f32 {
    let pairs = expected.iter().flat_map(|(name, (_, values))| values.iter().zip(&found[name].1));
    pairs.map(|(a, b)| (a - b).abs()).inspect(|it| assert!(!it.is_nan())).fold(0.0, f32::max)
}

fn has_no_adapter(engine: &Tensors) -> bool {
    let mut adapter = engine.iter().filter(|(name, _)| name.contains(".lora_")).peekable();
    adapter.peek().is_some() && adapter.all(|(_, (_, values))| values.iter().all(|&it| it == 0.0))
}

/// Returns the merged weights.
fn merge_and_sync(choice: Choice, setup: Setup, fan_in_fan_out: bool) -> Tensors {
    let mut job = Job::on(open(choice, &setup), setup);
    job.run(INIT).run("shard ref; tie ref; start rollout; sync actor rollout");
    let base = tensors(&mut job, "actor.weights");
    let expected = merged_by_peft(&base, &tensors(&mut job, "actor.lora"), fan_in_fan_out);
    assert!(distance(&base, &expected) > 0.1);

    let refreshed = tensors(job.run("sync actor ref"), "ref.weights");
    assert!(distance(&refreshed, &expected) < 1e-6);
    assert!(tensors(&mut job, "actor.weights") == base);
    assert!(tensors(job.run("sync actor ref only=weights"), "ref.weights") == base);

    let merged = tensors(job.run("merge actor"), "actor.weights");
    assert!(merged == refreshed);
    assert!(tensors(job.run("sync actor ref"), "ref.weights") == merged);
    for sync in ["sync actor rollout only=weights", "sync actor rollout"] {
        let served = tensors(job.run(sync), "rollout.weights");
        assert!(distance(&served, &merged) == 0.0 && has_no_adapter(&served), "{sync}");
    }

    assert!(distance(&tensors(job.run("unmerge actor"), "actor.weights"), &base) < 1e-6);
    assert!(!has_no_adapter(&tensors(job.run("sync actor rollout"), "rollout.weights")));
    let served = tensors(job.run("sync actor rollout only=weights"), "rollout.weights");
    assert!(distance(&served, &base) < 1e-6 && has_no_adapter(&served));
    merged
}

#[test]
fn a_merge_is_pefts_and_the_same_on_every_mesh() {
    let [gpt2, moe] = [GPT2, MOE].map(|config| Architecture::from_config(config).unwrap());
    for (model, fan_in_fan_out) in [(llama(1, true), false), (gpt2, true), (moe, false)] {
        let mut results = Vec::from(meshes().map(|(ranks, actor, reference)| {
            merge_and_sync(Choice::Host, adapted(ranks, &model, actor, reference), fan_in_fan_out)
        }));
        results.dedup();
        assert_eq!(results.len(), 1, "{}", model.model_type);
    }
}

#[test]
fn cuda_merges_as_the_host_does_and_without_a_race() {
    Double::cards(2).run(|driver| {
        let [gpt2, moe] = [GPT2, MOE].map(|config| Architecture::from_config(config).unwrap());
        let models = [(llama(1, true), false), (gpt2, true), (moe, false)];
        for (mesh, (model, fan_in_fan_out)) in meshes().into_iter().zip(models.iter().cycle()) {
            let (ranks, actor, reference) = mesh;
            let [host, cuda] = [Choice::Host, Choice::Cuda].map(|choice| {
                merge_and_sync(choice, adapted(ranks, model, actor, reference), *fan_in_fan_out)
            });
            assert!(host == cuda, "{actor:?}");
        }
        assert_eq!(driver.races(), 0);
    });
}

#[test]
fn a_reference_gets_the_adapter_from_wherever_it_is_and_in_any_dtype() {
    let dtypes = [[Dtype::F32, Dtype::Bf16], [Dtype::Bf16, Dtype::F32], [Dtype::F16, Dtype::F16]];
    for ([ours, theirs], by) in dtypes.into_iter().zip(["first", "all", "shard"]) {
        let actor = sharded(2).with(|it| it.storage = ours);
        let reference = sharded(2).with(|it| it.storage = theirs);
        let mut job = Job::new(adapted(2, &llama(1, false), actor, reference));
        job.run(&format!("shard ref; load actor by={by}; sync actor ref via=host"));
        job.run("discard actor").run(INIT).run(TRAIN);
        job.run("offload actor.lora; sync actor ref via=host; onload actor; start rollout");
        job.run("gather actor; merge actor; sync actor rollout; sync actor ref; unmerge actor");
        job.run("reshard actor; merge actor; offload actor; sync actor ref via=host");
    }
}

#[test]
fn a_reference_in_another_pool_is_copied_without_being_refreshed() {
    for lora_rank in [0, 3] {
        let model = llama(1, true);
        let mut setup = setup(2, &model, &sharded(2).with(|it| it.lora_rank = lora_rank));
        setup.models[0].lora_scale = Some(SCALE);
        for (_, source) in &mut setup.models[0].adapters {
            *source = Arc::new(Pretrained);
        }
        setup.add_model("ref", Role::Reference, &model, &sharded(3), Arc::new(Initial(2))).unwrap();
        setup.spec.pools.push(Pool::new(3, CAPACITY)).unwrap();
        setup.spec.models[1].pool = PoolId(1);
        let mut job = Job::new(setup);
        job.run(INIT).run("shard ref; sync actor ref");
        let mut expected = tensors(&mut job, "actor.weights");
        if lora_rank > 0 {
            expected = merged_by_peft(&expected, &tensors(&mut job, "actor.lora"), false);
        }
        assert!(distance(&tensors(&mut job, "ref.weights"), &expected) < 1e-6);
    }
}

#[test]
fn a_pass_does_not_apply_a_merged_adapter_again() {
    let settings = sharded(2).with(|it| it.compute = Dtype::F32);
    let mut team = Team::new(adapted(2, &llama(1, true), settings, sharded(2)));
    team.run(INIT);
    let adapter_is_zero = |team: &mut Team| {
        team.each(|_, executor| {
            let mut is_zero = true;
            let outcome = executor.work(Transition::forward(ACTOR), |pass| {
                for unit in 0..pass.units() {
                    for (tensor, values) in
                        pass.tensors(unit).iter().zip(gather::<f32>(pass, unit)?)
                    {
                        is_zero &=
                            !tensor.name.contains(".lora_") || values.iter().all(|&it| it == 0.0);
                    }
                }
                Ok::<(), Error>(())
            });
            outcome.map(|()| is_zero).unwrap()
        })
    };
    team.run("merge actor");
    assert_eq!(adapter_is_zero(&mut team), [true; 2]);
    team.run("unmerge actor");
    assert_eq!(adapter_is_zero(&mut team), [false; 2]);
}

#[test]
fn an_adapter_is_never_merged_with_a_guessed_scale() {
    let mut setup = adapted(2, &llama(1, true), sharded(2), sharded(2));
    setup.models[0].lora_scale = None;
    let mut team = Team::new(setup);
    team.run(&format!("{INIT}; load ref; shard ref"));
    let before = team.values();
    for line in ["merge actor", "sync actor ref"] {
        assert!(team.errors(line).iter().all(|it| it.contains("Model::lora_scale")), "{line}");
    }
    assert!(team.values() == before);
    team.run("sync actor ref only=weights");
}

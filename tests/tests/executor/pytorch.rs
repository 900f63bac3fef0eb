//! Shards, clipped AdamW and rounding against what PyTorch computed. `SHARDLOCK_NUMERICS` names
//! another file of the same form as `fixtures/numerics.json`.

use std::ops::Range;
use std::sync::Arc;
use std::{env, fs};

use serde::Deserialize;
use shardlock_core::{Bytes, Part, Pool, Role, Transition};
use shardlock_gpu::{Hyperparameters, Result, Setup, Source};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype, Tensor, Unit, UnitKind};

use crate::support::*;
use crate::team::{Team, backward, gather};

#[derive(Deserialize)]
struct Fixture {
    shards: Vec<Sharding>,
    adamw: Vec<Run>,
    rounding: Rounding,
}

#[derive(Deserialize)]
struct Sharding {
    shape: Vec<u64>,
    rows: Vec<[u64; 2]>,
    padded_elements: u64,
}

#[derive(Deserialize)]
struct Run {
    max_norm: f32,
    #[serde(flatten)]
    hyperparameters: Hyperparameters,
    initial: Vec<f32>,
    steps: Vec<Step>,
    mean: Vec<f32>,
    variance: Vec<f32>,
}

#[derive(Deserialize)]
struct Step {
    grads: Vec<f32>,
    norm: f32,
    params: Vec<f32>,
}

#[derive(Deserialize)]
struct Rounding {
    f32: Vec<u32>,
    bf16: Vec<u16>,
    f16: Vec<u16>,
}

fn fixture() -> Fixture {
    let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/numerics.json");
    let path = env::var_os("SHARDLOCK_NUMERICS").unwrap_or(committed.into());
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The numbers of all tensors in turn. Each tensor is named after the index of its first.
struct Listed(Vec<f32>);

impl Source for Listed {
    fn read(&self, tensor: &Tensor, range: Range<u64>, _: Dtype, into: &mut [u8]) -> Result<()> {
        let values = &self.0[tensor.name.parse().unwrap()..];
        into.copy_from_slice(bytemuck::cast_slice(
            &values[range.start as usize..range.end as usize],
        ));
        Ok(())
    }
}

fn job(ranks: u32, shapes: &[&[u64]], values: Vec<f32>, settings: Settings) -> Setup {
    let mut architecture = Architecture::default();
    let mut tensors = Vec::<Tensor>::new();
    for &shape in shapes {
        let first: u64 = tensors.iter().map(Tensor::elements).sum();
        tensors.push(Tensor::new(first.to_string(), shape));
    }
    architecture.units.push(Unit::new("root", UnitKind::Root, tensors));
    let mut setup = Setup::colocated(Pool::new(ranks, CAPACITY));
    setup.spec.supplied_batches = true;
    setup
        .add_model("actor", Role::Actor, &architecture, &settings, Arc::new(Listed(values)))
        .unwrap();
    setup
}

/// Allows a few units in the last place, of the value or of the terms that cancelled to give it.
/// PyTorch's norm is summed in `f32`, and the second moment doubles that error.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], term: f32) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let allowed = 8.0 * f32::EPSILON * expected.abs().max(term);
        assert!((found - expected).abs() <= allowed, "{found} is not {expected}");
    }
}

#[test]
fn every_rank_holds_the_rows_that_fsdp2_gives_it() {
    for Sharding { shape, rows, padded_elements } in fixture().shards {
        let ranks = rows.len() as u32;
        let columns = shape[1..].iter().product::<u64>();
        let counting = |rows: [u64; 2]| {
            Vec::from_iter((rows[0] * columns..rows[1] * columns).map(|it| it as f32))
        };
        let settings = sharded(ranks).with(|it| it.sync_bucket = Bytes::ZERO);
        let mut team = Team::new(job(ranks, &[&shape], counting([0, shape[0]]), settings));
        team.run("load actor; shard actor");
        let part = ACTOR.part(Part::Weights);
        let values = team.values();
        for (rank, &rows) in rows.iter().enumerate() {
            let expected = counting(rows);
            assert_eq!(values[&(rank, part, 0, rows)], bytemuck::cast_slice::<_, u8>(&expected));
            assert_eq!(team.executors[rank].layout(part).unwrap().elements(), padded_elements);
        }
    }
}

#[test]
fn clipped_adamw_matches_on_any_mesh() {
    let meshes = [(1, 1), (2, 2), (3, 3), (4, 4), (4, 2), (8, 8)];
    for run in fixture().adamw {
        for ((ranks, shards), streamed) in
            meshes.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let settings =
                sharded(shards).with(|it| (it.streamed, it.sync_bucket) = (streamed, Bytes(64)));
            let mut setup = job(ranks, &[&[7, 5], &[7]], run.initial.clone(), settings);
            setup.models[0].clip = Some(run.max_norm);
            let mut team = Team::new(setup);
            team.run(INIT);
            for expected in &run.steps {
                team.each(|_, executor| {
                    executor.training(ACTOR).unwrap().progress().hyperparameters =
                        run.hyperparameters;
                    backward(executor, |index| expected.grads[index]).unwrap();
                });
                team.run("clip actor; step actor");
                let norm = team.executors[0].training(ACTOR).unwrap().norm().unwrap();
                assert_close(&[norm as f32], &[expected.norm], 0.0);
                let lr = run.hyperparameters.lr as f32;
                assert_close(&team.whole(Part::Weights), &expected.params, lr);
            }
            let moments = team.whole(Part::Optimizer);
            let (mean, variance) = moments.split_at(run.mean.len());
            assert_close(mean, &run.mean, 0.02);
            assert_close(variance, &run.variance, 0.0);
        }
    }
}

#[test]
fn gathering_rounds_as_pytorch_does() {
    let Rounding { f32: bits, bf16, f16 } = fixture().rounding;
    let values: Vec<f32> = bytemuck::cast_slice(&bits).to_vec();
    for (compute, expected, infinity) in [(Dtype::Bf16, bf16, 0x7f80), (Dtype::F16, f16, 0x7c00)] {
        // A NaN need only stay one.
        let plain = |all: &[u16]| {
            Vec::from_iter(all.iter().map(|&it| (it & 0x7fff <= infinity).then_some(it)))
        };
        for ranks in [1, 3] {
            let settings = sharded(ranks).with(|it| it.compute = compute);
            let mut team = Team::new(job(ranks, &[&[bits.len() as u64]], values.clone(), settings));
            team.run(INIT);
            team.each(|_, executor| {
                let check = |found: Vec<Vec<u16>>| assert_eq!(plain(&found[0]), plain(&expected));
                executor
                    .work(Transition::forward(ACTOR), |pass| gather(pass, 0).map(check))
                    .unwrap();
            });
        }
    }
}

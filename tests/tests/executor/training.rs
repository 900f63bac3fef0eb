//! Gradients, clipping and steps, and what a load reads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use shardlock_core::{ModelId, Part, Role, Transition};
use shardlock_gpu::device::{AdamW, AdamWState, Card, Piece, Span, Stream};
use shardlock_gpu::{Clip, Initial, Result, Source, Window};
use shardlock_model::memory::Settings;
use shardlock_model::{Dtype, Tensor};

use crate::support::*;
use crate::team::{Team, backward};

fn ready(ranks: u32, settings: &Settings) -> Team {
    let mut team = Team::new(setup(ranks, &llama(1, true), settings));
    team.run(INIT);
    team
}

#[test]
fn gradients_are_the_mean_over_all_ranks_summed_over_micro_batches() {
    for (ranks, shards, streamed) in [(4, 4, false), (4, 2, false), (4, 1, false), (4, 2, true)] {
        let mut team = ready(ranks, &sharded(shards).with(|it| it.streamed = streamed));
        for batch in [1.0, 2.0] {
            team.each(|rank, it| backward(it, |index| batch * (index * rank) as f32).unwrap());
        }
        let found: Vec<f32> = team.whole(Part::Grads);
        let expected = (0..llama(1, true).parameters()).map(|index| 3.0 * 1.5 * index as f32);
        assert!(found.into_iter().eq(expected), "{shards} shards");
    }
}

#[test]
fn bf16_gradients_are_summed_in_fp32() {
    let mut team = ready(2, &sharded(2));
    // One, then 2^-12: far below what a sum in bf16 could keep.
    for bits in [[0x3f80_u16, 0x3980], [0x3980, 0x3980]] {
        team.each(|rank, executor| {
            let reduced = executor.work(Transition::backward(ACTOR), |pass| {
                let sizes = pass.trained_tensors(0).into_iter().map(|it| it.elements() as usize);
                let tensors: Vec<_> = sizes.map(|size| vec![bits[rank]; size]).collect();
                pass.reduce_from(
                    0,
                    Dtype::Bf16,
                    &Vec::from_iter(tensors.iter().map(|it| Span::of(it))),
                )
            });
            reduced.unwrap();
        });
    }
    let mut found: Vec<f32> = team.whole(Part::Grads);
    found.dedup();
    assert_eq!(found, [0.5 + 1.5 / 4096.0, 0.0], "the unit that was never reduced has zeros");
}

#[test]
fn one_bad_gradient_on_one_rank_skips_the_step_on_all() {
    for (shards, streamed, clips) in
        [(4, false, true), (2, false, false), (2, true, true), (4, true, false)]
    {
        for bad in [f32::NAN, f32::INFINITY] {
            let mut job =
                setup(4, &llama(1, true), &sharded(shards).with(|it| it.streamed = streamed));
            job.models[0].clip = clips.then_some(0.5);
            let update = if clips { "clip actor; step actor" } else { "step actor" };
            let [mut team, mut unbroken] = [job.clone(), job].map(Team::new);
            team.run(INIT);
            team.each(|rank, it| {
                backward(it, |index| if (rank, index) == (3, 7) { bad } else { 0.1 }).unwrap()
            });
            team.run(update);
            for executor in &mut team.executors {
                let progress = executor.training(ACTOR).unwrap().progress();
                assert_eq!((progress.steps, progress.skipped), (0, 1));
            }
            team.run(&format!("backward actor; {update}"));
            unbroken.run(&format!("{INIT}; backward actor; {update}"));
            assert!(team.values() == unbroken.values());
        }
    }
}

/// Scales the largest gradient down to one.
struct Largest;

impl Clip for Largest {
    fn measure(&mut self, card: &Card, _: &Window<'_>, gradients: Span<'_>) -> Result<f64> {
        let mut values = vec![0_f32; gradients.len() as usize / 4];
        card.copy(Stream::Compute, gradients, Span::of_mut(&mut values))?;
        Ok(values.iter().fold(0.0, |most, value| value.abs().max(most)).into())
    }

    fn join(&self, a: f64, b: f64) -> f64 {
        a.max(b)
    }

    fn norm(&self, joined: f64) -> f64 {
        joined
    }

    fn scale(&mut self, norm: f64) -> f32 {
        norm.recip() as f32
    }
}

fn sgd(card: &Card, _: &Window<'_>, state: AdamWState<'_>, step: &AdamW) -> Result<()> {
    let piece = Piece::new(state.grads.floats(Dtype::F32), state.params);
    Ok(card.accumulate(Stream::Compute, &[piece], -step.grad_scale * step.lr as f32)?)
}

#[test]
fn a_trainers_own_clip_and_step_apply_to_their_model_alone() {
    for streamed in [false, true] {
        let model = llama(1, true);
        let settings = sharded(3).with(|it| it.streamed = streamed);
        let mut job = setup(3, &model, &settings);
        job.add_model("critic", Role::Critic, &model, &settings, Arc::new(Initial(2))).unwrap();
        job.add_model("ref", Role::Reference, &model, &settings, Arc::new(Initial(1))).unwrap();
        let [mut own, mut plain] = [job.clone(), job].map(Team::new);
        own.run(INIT);
        let before: Vec<f32> = own.whole(Part::Weights);
        let gradient = |index| if index == 1000 { -8.0 } else { 2.0 };
        own.each(|_, executor| {
            assert!(executor.training(ModelId(2)).is_err(), "a reference has no optimizer");
            let training = executor.training(ACTOR).unwrap();
            training.set_clip(Largest);
            training.set_step(sgd);
            training.progress().hyperparameters.lr = 0.5;
            backward(executor, gradient).unwrap();
        });
        own.run("clip actor; step actor");
        let expected = before.iter().enumerate().map(|(index, it)| it - gradient(index) / 16.0);
        assert!(own.whole::<f32>(Part::Weights).into_iter().eq(expected));

        let critic = format!("{INIT}; {TRAIN}; forward actor").replace("actor", "critic");
        assert_eq!(own.run(&critic), plain.run(&critic));
    }
}

#[derive(Default)]
struct Counted(AtomicU64);

impl Source for Counted {
    fn read(
        &self,
        tensor: &Tensor,
        range: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        self.0.fetch_add(range.end - range.start, Relaxed);
        Initial(0).read(tensor, range, dtype, into)
    }
}

#[test]
fn a_load_reads_and_holds_one_copy_between_all_ranks() {
    for by in ["shard", "first"] {
        let model = llama(2, true);
        let source = Arc::new(Counted::default());
        let mut job = setup(4, &model, &sharded(4));
        job.models[0].source = source.clone();
        let mut team = Team::new(job);
        team.run("load actor by=shard; discard actor");
        source.0.store(0, Relaxed);
        team.run(&format!("load actor by={by}"));
        assert_eq!(source.0.load(Relaxed), model.parameters(), "a tied embedding is read once");
        let pinned: u64 = team.executors.iter().map(|it| it.card().pinned().0).sum();
        let padded = 4 * model.size(Dtype::F32, 4).shard.0.next_multiple_of(64);
        assert_eq!(pinned, if by == "shard" { padded } else { 4 * model.parameters() });
    }
}

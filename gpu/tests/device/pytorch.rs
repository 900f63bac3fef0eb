//! Kernels against PyTorch. The conformance checks carry this over to every other backend.

use serde::Deserialize;
use shardlock_core::Bytes;
use shardlock_gpu::device::{
    AdamW, AdamWState, Card, Float, Piece, Span, Stream, clip_coefficient,
};

use crate::{download, upload};

#[derive(Deserialize)]
struct Fixture {
    adamw: Vec<Run>,
    rounding: Rounding,
}

#[derive(Deserialize)]
struct Run {
    max_norm: f32,
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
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
    serde_json::from_str(include_str!("../fixtures/kernels.json")).unwrap()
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
fn clipped_adamw_matches() {
    let card = Card::host(Bytes::mib(1));
    for run in fixture().adamw {
        let Run { lr, betas, eps, weight_decay, .. } = run;
        let weights = upload(&card, &run.initial);
        let [mean, variance] = [(); 2].map(|()| upload(&card, &vec![0f32; run.initial.len()]));
        for (step, expected) in (1..).zip(&run.steps) {
            let grads = upload(&card, &expected.grads);
            let (grads, params) = (grads.all(), weights.all().floats(Float::F32));
            let squares = card.sum_squares(Stream::Compute, &[grads.floats(Float::F32)]).unwrap();
            let norm = squares.sqrt() as f32;
            assert_close(&[norm], &[expected.norm], 0.0);
            let grad_scale = clip_coefficient(norm, run.max_norm);
            let adamw = AdamW { lr, betas, eps, weight_decay, step, grad_scale };
            let state = AdamWState { params, grads, mean: mean.all(), variance: variance.all() };
            card.adamw(Stream::Compute, state, &adamw).unwrap();
            assert_close(&download(&card, &weights), &expected.params, lr as f32);
        }
        assert_close(&download(&card, &mean), &run.mean, 0.02);
        assert_close(&download(&card, &variance), &run.variance, 0.0);
    }
}

#[test]
fn rounding_matches() {
    let (card, Rounding { f32, bf16, f16 }) = (Card::host(Bytes::ZERO), fixture().rounding);
    for (float, expected) in [(Float::Bf16, bf16), (Float::F16, f16)] {
        let mut found = vec![0u16; f32.len()];
        let to = Span::of_mut(&mut found).floats(float);
        card.convert(Stream::Compute, &[Piece::new(Span::of(&f32).floats(Float::F32), to)])
            .unwrap();
        assert_eq!(found, expected, "{float:?}");
    }
}

//! Checks of each kernel against scalar arithmetic.

use half::{bf16, f16};
use shardlock_core::Bytes;
use shardlock_model::Dtype;

use super::{CardCheck, CheckResult, download, equal, noise, refused, same_bits, upload};
use crate::device::backend::LANES;
use crate::device::{AdamW, AdamWState, Card, DeviceError, Piece, Rows, Span, Stream};
use crate::device::{Matrix, Product};

pub(super) const CHECKS: &[CardCheck] = &[
    ("every 16-bit value converts exactly", converts_narrow_values),
    ("f32 rounds to nearest even at every boundary", rounds_to_nearest_even),
    ("conversions start and end at any element", converts_at_any_alignment),
    ("batches of strided pieces reach every kind of memory", strided_batches),
    ("pieces that collide, overrun or split an element are refused", bad_pieces_are_refused),
    ("accumulation rounds the product before the sum", accumulates_unfused),
    ("sums of squares keep their order", sums_squares_in_order),
    ("AdamW follows its formula", adamw_follows_its_formula),
    ("a product of matrices is summed in order and rounded once", adds_products),
];

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];
const COMPUTE: Stream = Stream::Compute;

fn encode(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    let values = values.iter();
    match dtype {
        Dtype::Bf16 => values.flat_map(|&value| bf16::from_f32(value).to_ne_bytes()).collect(),
        Dtype::F16 => values.flat_map(|&value| f16::from_f32_const(value).to_ne_bytes()).collect(),
        _ => values.flat_map(|value| value.to_ne_bytes()).collect(),
    }
}

fn decode(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    let pairs = bytes.as_chunks().0.iter();
    match dtype {
        Dtype::Bf16 => pairs.map(|&pair| bf16::from_ne_bytes(pair).to_f32()).collect(),
        Dtype::F16 => pairs.map(|&pair| f16::from_ne_bytes(pair).to_f32_const()).collect(),
        _ => bytemuck::pod_collect_to_vec(bytes),
    }
}

fn converts_to_every_type(card: &Card, from: Dtype, bytes: &[u8]) -> CheckResult {
    let source = upload(card, bytes)?;
    let values = decode(from, bytes);
    for to in DTYPES {
        let expected = if from == to { bytes.to_vec() } else { encode(to, &values) };
        let target = card.alloc(Bytes(expected.len() as u64))?;
        card.convert(COMPUTE, &[Piece::new(source.all().floats(from), target.all().floats(to))])?;
        same_bits(&format!("{from:?} as {to:?}"), &download(card, target.all())?, &expected)?;
    }
    Ok(())
}

fn converts_narrow_values(card: &Card) -> CheckResult {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    converts_to_every_type(card, Dtype::Bf16, &all)?;
    converts_to_every_type(card, Dtype::F16, &all)
}

/// Every sign, exponent and upper mantissa, over lower bits at and beside each type's ties.
fn rounds_to_nearest_even(card: &Card) -> CheckResult {
    let lower = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x4000, 0x7fff, 0x8000, 0x8001, 0xf000];
    let bits = (0..=0xffff_u32).flat_map(|upper| lower.map(|lower| upper << 16 | lower));
    converts_to_every_type(card, Dtype::F32, &bits.flat_map(u32::to_ne_bytes).collect::<Vec<_>>())
}

/// Kernels take aligned elements several at a time, and the others one by one.
fn converts_at_any_alignment(card: &Card) -> CheckResult {
    const LEN: u64 = 4096 + 13;
    for (from, to) in DTYPES.into_iter().flat_map(|from| DTYPES.map(|to| (from, to))) {
        let bytes = encode(from, &noise(13, LEN as usize + 16));
        let source = upload(card, &bytes)?;
        let values = decode(from, &bytes);
        for (from_start, to_start) in [(0, 0), (1, 0), (0, 2), (4, 4), (8, 8)] {
            let mut expected = vec![0.0; LEN as usize + 16];
            let target = upload(card, &encode(to, &expected))?;
            let within = |dtype: Dtype, start| dtype.bytes(start).0..dtype.bytes(start + LEN).0;
            let read = source.span(within(from, from_start))?;
            let written = target.span(within(to, to_start))?;
            card.convert(COMPUTE, &[Piece::new(read.floats(from), written.floats(to))])?;
            expected[to_start as usize..][..LEN as usize]
                .copy_from_slice(&values[from_start as usize..][..LEN as usize]);
            same_bits("elements", &download(card, target.all())?, &encode(to, &expected))?;
        }
    }
    Ok(())
}

/// Reverses the columns of a matrix in narrow strips, so that the pieces' rows interleave.
fn strided_batches(card: &Card) -> CheckResult {
    const STRIPS: u64 = 70;
    let rows = Rows { count: 5, len: 3, from_pitch: 3 * STRIPS, to_pitch: 3 * STRIPS + 1 };
    let values = noise(7, 5 * 210);
    let blank = noise(8, 5 * 211);
    let mut moved = blank.clone();
    for (index, value) in values.iter().enumerate() {
        moved[index / 210 * 211 + (69 - index % 210 / 3) * 3 + index % 3] = *value;
    }
    let on_card = upload(card, &values)?;
    let pinned = card.pin(Bytes(4 * 5 * 210))?;
    card.copy(COMPUTE, on_card.all(), pinned.all())?;
    for dtype in [Dtype::F32, Dtype::Bf16] {
        let blank = encode(dtype, &blank);
        let target = upload(card, &blank)?;
        let mut slice = vec![0u32; blank.len().div_ceil(4)];
        let slice = Span::of_mut(&mut slice).span(0..blank.len() as u64)?;
        let sources = [on_card.all(), pinned.all(), Span::of(&values)];
        for (from, to) in sources.iter().flat_map(|&from| [(from, target.all()), (from, slice)]) {
            card.copy(COMPUTE, Span::of(&blank), to)?;
            let strip = |strip| -> CheckResult<_> {
                let from = from.span(strip * 12..from.len())?.floats(Dtype::F32);
                let to = to.span((STRIPS - 1 - strip) * 3 * dtype.width()..to.len())?;
                Ok(Piece::strided(from, to.floats(dtype), rows))
            };
            card.convert(COMPUTE, &(0..STRIPS).map(strip).collect::<CheckResult<Vec<_>>>()?)?;
            same_bits("matrix", &download(card, to)?, &encode(dtype, &moved))?;
        }
    }
    Ok(())
}

fn bad_pieces_are_refused(card: &Card) -> CheckResult {
    let buffer = card.alloc(Bytes(64))?;
    let at = |range| buffer.span(range).map(|span| span.floats(Dtype::F32));
    let from = at(0..32)?;
    let to = at(32..64)?;
    let strided = |count, to_pitch| {
        let rows = Rows { count, len: 2, from_pitch: 2, to_pitch };
        card.convert(COMPUTE, &[Piece::strided(from, to, rows)])
    };
    let outside = |e: &_| matches!(e, DeviceError::OutOfRange { .. });
    refused("a row past the end", strided(3, 4), outside)?;
    refused("rows that overflow", strided(u64::MAX, u64::MAX), outside)?;
    let invalid = |e: &_| matches!(e, DeviceError::Invalid { .. });
    refused("overlapping rows", strided(2, 1), invalid)?;
    refused("two writers", card.convert(COMPUTE, &[Piece::new(from, to); 2]), invalid)?;
    let split = card.convert(COMPUTE, &[Piece::new(at(2..6)?, at(32..36)?)]);
    refused("a split element", split, invalid)
}

fn accumulates_unfused(card: &Card) -> CheckResult {
    let mut expected = noise(9, 100_003);
    let sums = upload(card, &expected)?;
    for dtype in DTYPES {
        let bytes = encode(dtype, &noise(10, expected.len()));
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(&bytes);
        let terms = upload(card, &bytes)?;
        for from in [terms.all(), Span::of(&words).span(0..bytes.len() as u64)?] {
            let piece = Piece::new(from.floats(dtype), sums.all().floats(Dtype::F32));
            card.accumulate(COMPUTE, &[piece], 0.3)?;
            for (sum, x) in expected.iter_mut().zip(decode(dtype, &bytes)) {
                *sum += 0.3 * x;
            }
        }
    }
    same_bits("sums", &download(card, sums.all())?, &expected)
}

fn sums_squares_in_order(card: &Card) -> CheckResult {
    let mut lanes = vec![0.0; LANES];
    let mut buffers = Vec::new();
    for (dtype, count) in DTYPES.into_iter().zip([17 * LANES + 77, 5, LANES + 1]) {
        let bytes = encode(dtype, &noise(11, count));
        for (index, value) in decode(dtype, &bytes).into_iter().map(f64::from).enumerate() {
            lanes[index % LANES] += value * value;
        }
        buffers.push((upload(card, &bytes)?, dtype));
    }
    let inputs: Vec<_> = buffers.iter().map(|(it, dtype)| it.all().floats(*dtype)).collect();
    equal("sum", card.sum_squares(COMPUTE, &inputs)?, lanes.iter().sum())?;
    let spoiled = upload(card, &[1.0, f32::NAN, 2.0])?;
    let sum = card.sum_squares(COMPUTE, &[spoiled.all().floats(Dtype::F32)])?;
    equal("a sum with a NaN is NaN", sum.is_nan(), true)
}

fn adamw_follows_its_formula(card: &Card) -> CheckResult {
    const COUNT: usize = 30_011;
    // Gradients that start at an odd element are read one by one.
    for (dtype, skipped) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 0), (dtype, 1)]) {
        let mut expected = encode(dtype, &noise(12, COUNT));
        let mut m = vec![0f32; COUNT];
        let mut v = vec![0f32; COUNT];
        let params = upload(card, &expected)?;
        let mean = upload(card, &m)?;
        let variance = upload(card, &v)?;
        for step in 1..=3 {
            let betas = (0.9, 0.999);
            let grad_scale = 0.7;
            let adamw = AdamW { lr: 0.01, betas, eps: 1e-8, weight_decay: 0.1, step, grad_scale };
            let k = adamw.factors()?;
            let g = noise(step, COUNT);
            let grads = upload(card, &[&g[..skipped], &g].concat())?;
            let params = params.all().floats(dtype);
            let grads = grads.span(4 * skipped as u64..grads.size().0)?;
            let state = AdamWState { params, grads, mean: mean.all(), variance: variance.all() };
            card.adamw(COMPUTE, state, &adamw)?;
            let mut p = decode(dtype, &expected);
            for i in 0..COUNT {
                let g = g[i] * k.grad_scale;
                m[i] += (g - m[i]) * k.mean_rate;
                v[i] = v[i] * k.beta2 + g * k.variance_rate * g;
                let denominator = v[i].sqrt() * k.variance_correction + k.eps;
                p[i] = p[i] * k.decay - k.step_size * m[i] / denominator;
            }
            expected = encode(dtype, &p);
        }
        same_bits("first moment", &download(card, mean.all())?, &m)?;
        same_bits("second moment", &download(card, variance.all())?, &v)?;
        same_bits("parameters", &download(card, params.all())?, &expected)?;
    }
    Ok(())
}

/// Rows are longer than a tile, and both factors are tried row-major and column-major.
fn adds_products(card: &Card) -> CheckResult {
    const ROWS: u64 = 3;
    const COLUMNS: u64 = 4096 + 141;
    const DEPTH: u64 = 5;
    const SCALE: f32 = -0.3;
    let orders = [([DEPTH, 1], [COLUMNS, 1]), ([1, ROWS], [1, DEPTH])];
    for dtype in DTYPES {
        let matrix = |seed, elements: u64| encode(dtype, &noise(seed, elements as usize));
        let bytes = [matrix(14, ROWS * DEPTH), matrix(15, DEPTH * COLUMNS)];
        let [left, right] = bytes.each_ref().map(|bytes| decode(dtype, bytes));
        let on_gpu = [upload(card, &bytes[0])?, upload(card, &bytes[1])?];
        for (left_steps, right_steps) in orders {
            let before = matrix(16, ROWS * COLUMNS);
            let to = upload(card, &before)?;
            let product = Product {
                left: Matrix { span: on_gpu[0].all(), steps: left_steps },
                right: Matrix { span: on_gpu[1].all(), steps: right_steps },
                rows: ROWS,
                columns: COLUMNS,
                depth: DEPTH,
                scale: SCALE,
            };
            card.add_product(COMPUTE, to.all().floats(dtype), product)?;
            let mut expected = decode(dtype, &before);
            for (index, value) in (0..).zip(&mut expected) {
                let mut sum = 0.0;
                for k in 0..DEPTH {
                    let in_left = index / COLUMNS * left_steps[0] + k * left_steps[1];
                    let in_right = k * right_steps[0] + index % COLUMNS * right_steps[1];
                    sum += left[in_left as usize] * right[in_right as usize];
                }
                *value += SCALE * sum;
            }
            same_bits("sums", &download(card, to.all())?, &encode(dtype, &expected))?;
        }
    }
    Ok(())
}

//! Rotary position embeddings.

use std::f64::consts::TAU;

use candle_core::{D, Device, Tensor};
use serde_json::Value;

use super::Network;
use crate::error::Result;

/// The angle per position for each pair of elements, from the keys of transformers 4 or 5.
pub(super) fn frequencies(config: &Value, theta: f64, size: usize) -> Result<Vec<f32>, String> {
    let keys = if config["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
    let keys = &config[keys];
    let theta = keys["rope_theta"].as_f64().or(config["rope_theta"].as_f64()).unwrap_or(theta);
    let number = |key: &str| {
        let number = keys[key].as_f64().filter(|&number| number > 0.0);
        number.ok_or_else(|| format!("its rotary scaling needs a `{key}` above zero"))
    };
    let kind = keys["rope_type"].as_str().or(keys["type"].as_str()).unwrap_or("default");
    let scaled = |plain: f64| match kind {
        // For text, the three axes of multimodal rotation all hold the same position.
        "default" | "mrope" => Ok(plain),
        "linear" => Ok(plain / number("factor")?),
        "llama3" => {
            let turns = plain * number("original_max_position_embeddings")? / TAU;
            let low = number("low_freq_factor")?;
            let high = number("high_freq_factor")?;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            Ok(plain * (kept + (1.0 - kept) / number("factor")?))
        }
        _ => Err(format!("the worker has no {kind:?} rotary scaling; it knows linear and llama3")),
    };
    let plain = (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64));
    plain.map(|plain| scaled(plain).map(|it| it as f32)).collect()
}

/// The rotation of each row, for tensors of `[rows, heads, head size]`.
pub(crate) struct Rotary {
    cosines: Tensor,
    /// Negated in the first half of a head.
    sines: Tensor,
}

impl Rotary {
    pub(crate) fn new(network: &Network, positions: &[u32], device: &Device) -> Result<Self> {
        let positions = Tensor::from_iter(positions.iter().map(|&it| it as f32), device)?;
        let frequencies = Tensor::new(&network.frequencies[..], device)?;
        let angles = positions.reshape(((), 1, 1))?.broadcast_mul(&frequencies)?;
        let cosines = angles.cos()?;
        let sines = angles.sin()?;
        Ok(Self {
            cosines: Tensor::cat(&[&cosines, &cosines], 2)?,
            sines: Tensor::cat(&[&sines.neg()?, &sines], 2)?,
        })
    }

    pub(crate) fn turn(&self, x: &Tensor) -> Result<Tensor> {
        Ok((x.broadcast_mul(&self.cosines)? + self.across(x)?)?)
    }

    /// The inverse of [`turn`](Self::turn), which is also its backward.
    pub(crate) fn turn_back(&self, x: &Tensor) -> Result<Tensor> {
        Ok((x.broadcast_mul(&self.cosines)? - self.across(x)?)?)
    }

    fn across(&self, x: &Tensor) -> Result<Tensor> {
        let halves = x.chunk(2, D::Minus1)?;
        let swapped = [halves[1].contiguous()?, halves[0].contiguous()?];
        Ok(Tensor::cat(&swapped, 2)?.broadcast_mul(&self.sines)?)
    }
}

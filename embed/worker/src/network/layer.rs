//! A decoder layer, as the two halves around its attention. Training, prefill and decoding differ
//! only in what they do in between.

use candle_core::Tensor;

use super::rotary::Rotary;
use super::weights::{Gradients, Normed, Weights};
use crate::error::Result;

const PROJECTIONS: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
/// Qwen3 has a norm on each query and key head.
const HEAD_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

/// Queries, keys and values, or their gradients. Each is `[rows, heads, head size]`.
pub(crate) type Heads = [Tensor; 3];

pub(crate) struct Layer<'a> {
    pub weights: &'a Weights<'a>,
    pub rotary: &'a Rotary,
    pub head_size: usize,
}

/// What the first half leaves for its backward.
pub(crate) struct Opened {
    input: Normed,
    head_norms: [Option<Normed>; 2],
}

/// The second half, short of the last product, which backward has no use for.
pub(crate) struct Closing {
    attended: Tensor,
    residual: Tensor,
    normed: Normed,
    gate: Tensor,
    activated: Tensor,
    up: Tensor,
    product: Tensor,
}

impl Layer<'_> {
    /// From the layer's input to the inputs of attention.
    pub(crate) fn open(&self, x: &Tensor) -> Result<(Heads, Opened)> {
        let input = self.weights.norm("input_layernorm", x)?;
        let [q, k, v] = PROJECTIONS.map(|module| -> Result<Tensor> {
            let projected = self.weights.linear(module, &input.output)?;
            Ok(projected.reshape((x.dim(0)?, (), self.head_size))?)
        });
        let turned = |module, heads: Tensor| -> Result<_> {
            let normed = self.weights.has(module).then(|| self.weights.norm(module, &heads));
            let normed = normed.transpose()?;
            Ok((self.rotary.turn(normed.as_ref().map_or(&heads, |it| &it.output))?, normed))
        };
        let (q, q_norm) = turned(HEAD_NORMS[0], q?)?;
        let (k, k_norm) = turned(HEAD_NORMS[1], k?)?;
        Ok(([q, k, v?], Opened { input, head_norms: [q_norm, k_norm] }))
    }

    /// The gradient of the layer's input by way of attention.
    pub(crate) fn open_back(
        &self,
        opened: &Opened,
        mut d_heads: Heads,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        for ((d, module), normed) in d_heads.iter_mut().zip(HEAD_NORMS).zip(&opened.head_norms) {
            *d = self.rotary.turn_back(d)?;
            if let Some(normed) = normed {
                *d = self.weights.norm_back(module, normed, d, gradients)?;
            }
        }
        let input = &opened.input.output;
        let mut d_input = input.zeros_like()?;
        for (d, module) in d_heads.iter().zip(PROJECTIONS) {
            let term = self.weights.linear_back(module, input, &d.flatten_from(1)?, gradients)?;
            d_input = (d_input + term)?;
        }
        self.weights.norm_back("input_layernorm", &opened.input, &d_input, gradients)
    }

    /// From the layer's input and the output of attention onwards.
    pub(crate) fn close(&self, x: &Tensor, attended: &Tensor) -> Result<Closing> {
        let attended = attended.flatten_from(1)?;
        let residual = (x + self.weights.linear("self_attn.o_proj", &attended)?)?;
        let normed = self.weights.norm("post_attention_layernorm", &residual)?;
        let gate = self.weights.linear("mlp.gate_proj", &normed.output)?;
        let up = self.weights.linear("mlp.up_proj", &normed.output)?;
        let activated = gate.silu()?;
        let product = (&activated * &up)?;
        Ok(Closing { attended, residual, normed, gate, activated, up, product })
    }

    /// The layer's output.
    pub(crate) fn finish(&self, x: &Tensor, attended: &Tensor) -> Result<Tensor> {
        let Closing { residual, product, .. } = self.close(x, attended)?;
        Ok((residual + self.weights.linear("mlp.down_proj", &product)?)?)
    }

    /// The gradients of the layer's input by way of the residual, and of attention's output.
    pub(crate) fn close_back(
        &self,
        closing: Closing,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<(Tensor, Tensor)> {
        let Closing { attended, normed, gate, activated, up, product, .. } = closing;
        let mut back = |module, x, dy: &Tensor| self.weights.linear_back(module, x, dy, gradients);
        let d_product = back("mlp.down_proj", &product, dy)?;
        let by_up = back("mlp.up_proj", &normed.output, &(&d_product * &activated)?)?;
        // The slope of silu is its value, plus the sigmoid times one minus its value.
        let slope =
            (activated.affine(-1.0, 1.0)? / (gate.neg()?.exp()? + 1.0)?)?.add(&activated)?;
        let by_gate = back("mlp.gate_proj", &normed.output, &(d_product * up)?.mul(&slope)?)?;
        let d_normed = (by_up + by_gate)?;
        let by_mlp =
            self.weights.norm_back("post_attention_layernorm", &normed, &d_normed, gradients)?;
        let d_residual = (dy + by_mlp)?;
        let d_attended =
            self.weights.linear_back("self_attn.o_proj", &attended, &d_residual, gradients)?;
        Ok((d_residual, d_attended.reshape((dy.dim(0)?, (), self.head_size))?))
    }
}

//! One unit's parameters, and the three kinds of module that use them: linear maps with their
//! adapters, norms, and the embedding.

use std::collections::BTreeMap;

use candle_core::{D, DType, Tensor};

use super::Network;
use super::matrix::Matrix;
use crate::error::{Result, invalid};

const EMBEDDING: &str = "embed_tokens.weight";

/// A unit's tensors, by their [local names](Network::local_name).
pub(crate) struct Weights<'a> {
    tensors: BTreeMap<String, Matrix<'a>>,
    /// What the adapter's output is multiplied by. With an adapter on, the base is frozen.
    lora_scale: Option<f64>,
    norm_epsilon: f64,
}

/// The gradients of a unit's trained tensors, under the same names.
#[derive(Default)]
pub(crate) struct Gradients(BTreeMap<String, Tensor>);

/// The output of an RMS norm, with what its backward needs.
pub(crate) struct Normed {
    pub output: Tensor,
    unit: Tensor,
    scale: Tensor,
}

impl Gradients {
    pub(crate) fn take(&mut self, name: &str) -> Option<Tensor> {
        self.0.remove(name)
    }

    fn add(&mut self, name: String, term: Tensor) -> Result<()> {
        let sum = match self.take(&name) {
            Some(sum) => (sum + term)?,
            None => term,
        };
        self.0.insert(name, sum);
        Ok(())
    }
}

impl<'a> Weights<'a> {
    pub(crate) fn new<'t>(
        network: &Network,
        lora_scale: Option<f64>,
        tensors: impl Iterator<Item = (&'t shardlock_model::Tensor, Matrix<'a>)>,
    ) -> Self {
        let tensors = tensors.map(|(it, values)| (network.local_name(&it.name), values)).collect();
        Self { tensors, lora_scale, norm_epsilon: network.norm_epsilon }
    }

    /// Puts a reward adapter's head in place of the model's.
    pub(crate) fn replace_head(&mut self, score: Tensor) {
        self.tensors.retain(|name, _| !name.starts_with("head."));
        self.tensors.insert("head.weight".to_owned(), Matrix::Owned(score));
    }

    pub(crate) fn has(&self, module: &str) -> bool {
        self.tensors.contains_key(&format!("{module}.weight"))
    }

    fn get(&self, name: &str) -> Result<&Matrix<'a>> {
        self.tensors.get(name).map_or_else(|| invalid(format!("this unit has no {name}")), Ok)
    }

    /// The name of a module's matrix. A head without one is tied to the embedding.
    fn weight(&self, module: &str) -> String {
        match module {
            "head" if !self.has(module) => EMBEDDING.to_owned(),
            _ => format!("{module}.weight"),
        }
    }

    /// The names of a module's `A` and `B`, and their scale.
    fn adapter(&self, module: &str) -> Option<(String, String, f64)> {
        let scale = self.lora_scale?;
        let [a, b] = ['A', 'B'].map(|letter| format!("{module}.lora_{letter}.weight"));
        self.tensors.contains_key(&a).then_some((a, b, scale))
    }

    pub(crate) fn linear(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        let mut y = self.get(&self.weight(module))?.apply(x)?;
        if let Some(bias) = self.tensors.get(&format!("{module}.bias")) {
            y = y.broadcast_add(bias.tensor()?)?;
        }
        if let Some((a, b, scale)) = self.adapter(module) {
            y = (y + self.get(&b)?.apply(&(self.get(&a)?.apply(x)? * scale)?)?)?;
        }
        Ok(y)
    }

    /// Adds to the gradients of what is trained, and returns that of `x`.
    pub(crate) fn linear_back(
        &self,
        module: &str,
        x: &Tensor,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let weight = self.weight(module);
        let bias = format!("{module}.bias");
        let mut dx = dy.matmul(self.get(&weight)?.tensor()?)?;
        if let Some((a, b, scale)) = self.adapter(module) {
            let inner = (self.get(&a)?.apply(x)? * scale)?;
            let d_inner = (dy.matmul(self.get(&b)?.tensor()?)? * scale)?;
            dx = (dx + d_inner.matmul(self.get(&a)?.tensor()?)?)?;
            gradients.add(a, d_inner.t()?.matmul(x)?)?;
            gradients.add(b, dy.t()?.matmul(&inner)?)?;
        } else if self.lora_scale.is_none() {
            gradients.add(weight, dy.t()?.matmul(x)?)?;
            if self.tensors.contains_key(&bias) {
                gradients.add(bias, sum_of_rows(dy)?)?;
            }
        }
        Ok(dx)
    }

    /// An RMS norm over the last dimension.
    pub(crate) fn norm(&self, module: &str, x: &Tensor) -> Result<Normed> {
        let scale = (x.sqr()?.mean_keepdim(D::Minus1)? + self.norm_epsilon)?.sqrt()?.recip()?;
        let unit = x.broadcast_mul(&scale)?;
        let output = unit.broadcast_mul(self.get(&self.weight(module))?.tensor()?)?;
        Ok(Normed { output, unit, scale })
    }

    pub(crate) fn norm_back(
        &self,
        module: &str,
        Normed { unit, scale, .. }: &Normed,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let weight = self.weight(module);
        let d_unit = dy.broadcast_mul(self.get(&weight)?.tensor()?)?;
        if self.lora_scale.is_none() {
            gradients.add(weight, sum_of_rows(&(dy * unit)?)?)?;
        }
        let along = unit.broadcast_mul(&(&d_unit * unit)?.mean_keepdim(D::Minus1)?)?;
        Ok((d_unit - along)?.broadcast_mul(scale)?)
    }

    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        self.get(EMBEDDING)?.rows(tokens)
    }
}

/// Adds `dy` to the rows of `tokens` in place, since a tied head has its gradient there already.
pub(crate) fn embed_back(
    network: &Network,
    tokens: &[u32],
    dy: &Tensor,
    gradients: &mut Gradients,
) -> Result<()> {
    let zeros = || Tensor::zeros((network.vocabulary, network.hidden), DType::F32, dy.device());
    let sum = gradients.take(EMBEDDING).map_or_else(zeros, Ok)?;
    let rows = Tensor::new(tokens, dy.device())?.unsqueeze(1)?.broadcast_as(dy.shape())?;
    let counts = tokens.iter().map(|&token| f32::from(Some(token.into()) != network.pad_token));
    let counted = dy.broadcast_mul(&Tensor::from_iter(counts, dy.device())?.unsqueeze(1)?)?;
    sum.scatter_add_set(&rows.contiguous()?, &counted, 0)?;
    gradients.add(EMBEDDING.to_owned(), sum)
}

/// The sum over all dimensions but the last. A product with ones is far quicker than `sum(0)`.
fn sum_of_rows(x: &Tensor) -> Result<Tensor> {
    let x = x.reshape(((), x.dim(D::Minus1)?))?;
    Ok(Tensor::ones((1, x.dim(0)?), DType::F32, x.device())?.matmul(&x)?.squeeze(0)?)
}

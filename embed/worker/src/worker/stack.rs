//! A whole network inside one of the executor's passes: each unit is gathered, used and dropped.

use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};
use shardlock_core::{Bytes, Role};
use shardlock_gpu::Pass;
use shardlock_gpu::device::PinnedBuffer;
use shardlock_model::Dtype;

use crate::compute::Compute;
use crate::error::{Result, invalid};
use crate::network::attention::{Attention, Grouped};
use crate::network::head::{Head, Reading, Slopes};
use crate::network::layer::Layer;
use crate::network::matrix::Matrix;
use crate::network::packing::{Packing, Readout};
use crate::network::rotary::Rotary;
use crate::network::ulysses::Ulysses;
use crate::network::weights::{Gradients, Weights, embed_back};
use crate::plan::RoleBinding;
use crate::{Config, spans};

pub(super) struct Stack<'s, 'p> {
    pub pass: &'s mut Pass<'p>,
    pub config: &'s Config,
    pub binding: &'s RoleBinding,
    pub compute: &'s Compute,
    pub ulysses: &'s mut Ulysses,
    /// Grows by the time in `gather_into` and `reduce_from`.
    pub exchanging: &'s mut Duration,
}

/// This rank's rows of a micro-batch.
struct LocalRows<'a> {
    tokens: &'a [u32],
    readouts: Vec<Readout>,
    rotary: Rotary,
    attention: Attention<'a>,
}

/// The input of each layer, kept for its recomputation.
enum Inputs {
    OnCard(Vec<Tensor>),
    OnHost(PinnedBuffer),
}

impl Stack<'_, '_> {
    /// Reads the head in every micro-batch. Given `slopes`, it also hands in the gradients.
    pub(super) fn run(
        &mut self,
        micro_batches: &[Packing],
        slopes: Option<Slopes<'_>>,
    ) -> Result<Vec<(Readout, Reading)>> {
        self.compute.order(self.pass);
        let mut root = self.gather(self.binding.network.root())?;
        let score = self.binding.adapter.as_ref().and_then(|adapter| adapter.score.as_ref());
        if let Some(score) = score.filter(|_| self.binding.role == Role::Reward) {
            root.replace_head(score.to_device(&self.compute.device)?);
        }
        let head = Head { root: &root, temperature: self.config.rollout.temperature };
        let mut results = Vec::new();
        let mut of_root = Gradients::default();
        for packing in micro_batches {
            let share = self.share(packing)?;
            let readings = match slopes {
                Some(slopes) => self.train(&head, &share, slopes, &mut of_root)?,
                None => head.forward(&self.forward(&root, &share, None)?, &share.readouts)?,
            };
            results.extend(share.readouts.into_iter().zip(readings));
        }
        drop(root);
        self.reduce(self.binding.network.root(), of_root).map(|()| results)
    }

    fn share<'a>(&self, packing: &'a Packing) -> Result<LocalRows<'a>> {
        let rows = self.ulysses.rows(packing.tokens.len());
        let ours = packing.readouts.iter().filter(|readout| rows.contains(&readout.row));
        Ok(LocalRows {
            tokens: &packing.tokens[rows.clone()],
            readouts: ours.map(|&it| Readout { row: it.row - rows.start, ..it }).collect(),
            rotary: Rotary::new(
                &self.binding.network,
                &packing.positions[rows],
                &self.compute.device,
            )?,
            attention: Attention::new(&packing.blocks, &self.compute.device)?,
        })
    }

    /// The output of the last layer.
    fn forward(
        &mut self,
        root: &Weights<'_>,
        share: &LocalRows<'_>,
        mut inputs: Option<&mut Inputs>,
    ) -> Result<Tensor> {
        let network = &*self.binding.network;
        let mut x = match network.embedding_unit() {
            Some(unit) => self.gather(unit)?.embed(share.tokens)?,
            None => root.embed(share.tokens)?,
        };
        for (index, unit) in network.layers().enumerate() {
            inputs.as_mut().map(|inputs| self.keep(inputs, index, &x)).transpose()?;
            let weights = self.gather(unit)?;
            let layer =
                Layer { weights: &weights, rotary: &share.rotary, head_size: network.head_size };
            let grouped = Grouped::new(&self.ulysses.all_to_heads(&layer.open(&x)?.0)?)?;
            let attended =
                self.ulysses.split_rows(&share.attention.forward(&grouped)?, network.heads)?;
            x = layer.finish(&x, &attended)?;
        }
        Ok(x)
    }

    fn train(
        &mut self,
        head: &Head<'_>,
        share: &LocalRows<'_>,
        slopes: Slopes<'_>,
        of_root: &mut Gradients,
    ) -> Result<Vec<Reading>> {
        let network = &*self.binding.network;
        let all = Bytes(4 * (network.layers().len() * share.tokens.len() * network.hidden) as u64);
        let mut inputs = if self.config.batch.offload_activations {
            Inputs::OnHost(self.pass.card().pin(all)?)
        } else {
            Inputs::OnCard(Vec::new())
        };
        let hidden = self.forward(head.root, share, Some(&mut inputs))?;
        let (readings, mut dy) = head.backward(&hidden, &share.readouts, slopes, of_root)?;
        for (index, unit) in network.layers().enumerate().rev() {
            let x = self.recall(&inputs, index, &dy)?;
            dy = self.layer_back(unit, share, &x, &dy)?;
        }
        match network.embedding_unit() {
            _ if self.binding.adapter.is_some() => {}
            None => embed_back(network, share.tokens, &dy, of_root)?,
            Some(unit) => {
                let mut gradients = Gradients::default();
                embed_back(network, share.tokens, &dy, &mut gradients)?;
                self.reduce(unit, gradients)?;
            }
        }
        Ok(readings)
    }

    /// Computes a layer again from its input `x`, hands in its gradients and returns that of `x`.
    fn layer_back(
        &mut self,
        unit: usize,
        share: &LocalRows<'_>,
        x: &Tensor,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let network = &*self.binding.network;
        let weights = self.gather(unit)?;
        let layer =
            Layer { weights: &weights, rotary: &share.rotary, head_size: network.head_size };
        let (heads, opened) = layer.open(x)?;
        let grouped = Grouped::new(&self.ulysses.all_to_heads(&heads)?)?;
        let attended =
            self.ulysses.split_rows(&share.attention.forward(&grouped)?, network.heads)?;

        let mut gradients = Gradients::default();
        let (dx, d_attended) = layer.close_back(layer.close(x, &attended)?, dy, &mut gradients)?;
        let d_heads =
            share.attention.backward(&grouped, &self.ulysses.split_heads(&d_attended)?)?;
        let d_heads = self.ulysses.all_to_rows(network, &d_heads)?;
        let dx = (dx + layer.open_back(&opened, d_heads, &mut gradients)?)?;
        self.reduce(unit, gradients).map(|()| dx)
    }

    fn keep(&self, inputs: &mut Inputs, index: usize, x: &Tensor) -> Result<()> {
        match inputs {
            Inputs::OnCard(all) => all.push(x.clone()),
            Inputs::OnHost(all) => {
                let place = spans::elements(all.all(), index * x.elem_count(), x.elem_count())?;
                spans::lend_one(x, |x| self.compute.copy(x, place))?;
            }
        }
        Ok(())
    }

    fn recall(&self, inputs: &Inputs, index: usize, like: &Tensor) -> Result<Tensor> {
        match inputs {
            Inputs::OnCard(all) => Ok(all[index].clone()),
            Inputs::OnHost(all) => {
                let place =
                    spans::elements(all.all(), index * like.elem_count(), like.elem_count())?;
                spans::filled_one(&self.compute.device, like.shape(), |x| {
                    self.compute.copy(place, x)
                })
            }
        }
    }

    fn gather(&mut self, unit: usize) -> Result<Weights<'static>> {
        let tensors = self.pass.tensors(unit);
        let start = Instant::now();
        let shapes = tensors.iter().map(|tensor| spans::shape_of(tensor)).collect();
        let values = spans::filled(&self.compute.device, shapes, |to| {
            Ok(self.pass.gather_into(unit, to)?)
        })?;
        *self.exchanging += start.elapsed();
        let named = tensors.into_iter().zip(values.into_iter().map(Matrix::Owned));
        Ok(Weights::new(&self.binding.network, self.binding.lora_scale(), named))
    }

    fn reduce(&mut self, unit: usize, mut gradients: Gradients) -> Result<()> {
        let network = &self.binding.network;
        let trained = self.pass.trained_tensors(unit);
        if trained.is_empty() {
            return Ok(());
        }
        let ordered =
            trained.iter().map(|it| match gradients.take(&network.local_name(&it.name)) {
                Some(gradient) => Ok(gradient),
                // A Ulysses rank may have had no row at which the head is read.
                None if unit == network.root() && self.ulysses.ranks() > 1 => {
                    Ok(Tensor::zeros(spans::shape_of(it), DType::F32, &self.compute.device)?)
                }
                None => invalid(format!("backward left {} without a gradient", it.name)),
            });
        let ordered = ordered.collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        spans::lend(&ordered, |from| Ok(self.pass.reduce_from(unit, Dtype::F32, from)?))?;
        *self.exchanging += start.elapsed();
        Ok(())
    }
}

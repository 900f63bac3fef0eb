//! The final norm and the head, at the rows that are read and a chunk of them at a time.

use candle_core::{DType, Tensor};

use super::packing::Readout;
use super::weights::{Gradients, Weights};
use crate::error::Result;

/// The most rows whose logits exist at once.
pub(crate) const LOGIT_ROWS: usize = 256;
/// The rows that go through a softmax together, few enough to stay in a CPU's cache.
pub(crate) const SOFTMAX_ROWS: usize = 8;

/// What the head says at one row, or the slopes of a loss in those two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    /// The log-probability of the next token, or the output of a value head.
    pub value: f32,
    pub entropy: f32,
}

/// The slopes of the loss at the token with this sequence and index.
pub(crate) type Slopes<'a> = &'a dyn Fn((usize, usize), Reading) -> Reading;

pub(crate) struct Head<'a> {
    pub root: &'a Weights<'a>,
    pub temperature: f64,
}

impl Head<'_> {
    pub(crate) fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.root.linear("head", &self.root.norm("norm", hidden)?.output)
    }

    pub(crate) fn forward(&self, hidden: &Tensor, readouts: &[Readout]) -> Result<Vec<Reading>> {
        let mut readings = Vec::new();
        for readouts in readouts.chunks(LOGIT_ROWS) {
            let logits = self.logits(&hidden.index_select(&rows(readouts, hidden)?, 0)?)?;
            readings.extend(self.read(&logits, readouts, None)?);
        }
        Ok(readings)
    }

    /// The same readings, and the gradient of `hidden`.
    pub(crate) fn backward(
        &self,
        hidden: &Tensor,
        readouts: &[Readout],
        slopes: Slopes<'_>,
        gradients: &mut Gradients,
    ) -> Result<(Vec<Reading>, Tensor)> {
        let mut readings = Vec::new();
        let mut d_hidden = hidden.zeros_like()?;
        for readouts in readouts.chunks(LOGIT_ROWS) {
            let rows = rows(readouts, hidden)?;
            let normed = self.root.norm("norm", &hidden.index_select(&rows, 0)?)?;
            let logits = self.root.linear("head", &normed.output)?;
            readings.extend(self.read(&logits, readouts, Some(slopes))?);
            let d_normed = self.root.linear_back("head", &normed.output, &logits, gradients)?;
            let d_rows = self.root.norm_back("norm", &normed, &d_normed, gradients)?;
            d_hidden = d_hidden.index_add(&rows, &d_rows, 0)?;
        }
        Ok((readings, d_hidden))
    }

    /// Given `slopes`, this also overwrites the logits with their gradient.
    fn read(
        &self,
        logits: &Tensor,
        readouts: &[Readout],
        slopes: Option<Slopes<'_>>,
    ) -> Result<Vec<Reading>> {
        let mut readings = Vec::new();
        for readouts in readouts.chunks(SOFTMAX_ROWS) {
            let rows = logits.narrow(0, readings.len(), readouts.len())?;
            let (more, gradient) = match logits.dim(1)? {
                1 => values(&rows, readouts, slopes)?,
                _ => self.log_probs(&rows, readouts, slopes)?,
            };
            gradient.map(|gradient| logits.slice_set(&gradient, 0, readings.len())).transpose()?;
            readings.extend(more);
        }
        Ok(readings)
    }

    fn log_probs(
        &self,
        logits: &Tensor,
        readouts: &[Readout],
        slopes: Option<Slopes<'_>>,
    ) -> Result<(Vec<Reading>, Option<Tensor>)> {
        let next = Tensor::from_iter(readouts.iter().map(|it| it.next), logits.device())?;
        let next = next.unsqueeze(1)?;
        let shifted = self.shifted(logits)?;
        let odds = shifted.exp()?;
        // In f32, the tail of a large vocabulary would be lost beside one likely token.
        let sums = |x: &Tensor| x.to_dtype(DType::F64)?.sum(1)?.to_vec1::<f64>();
        let totals = sums(&odds)?;
        let moments = sums(&(&odds * &shifted)?)?;
        let chosen = shifted.gather(&next, 1)?.flatten_all()?.to_vec1::<f32>()?;
        let readings = Vec::from_iter((0..readouts.len()).map(|row| Reading {
            value: (f64::from(chosen[row]) - totals[row].ln()) as f32,
            entropy: (totals[row].ln() - moments[row] / totals[row]) as f32,
        }));
        let Some(slopes) = slopes else { return Ok((readings, None)) };

        // With p the softmax and s the shifted logits, the slope of the log-probability is
        // one-hot - p, and that of the entropy is p * (mean of s - s).
        let factors = (0..readouts.len()).flat_map(|row| {
            let Reading { value, entropy } = slopes(readouts[row].place, readings[row]);
            let [value, entropy] = [value, entropy].map(|it| f64::from(it) / self.temperature);
            let total = totals[row];
            let mean = moments[row] / totals[row];
            [-entropy / total, (entropy * mean - value) / total, value].map(|it| it as f32)
        });
        let factors = Tensor::from_iter(factors, logits.device())?.reshape(((), 3))?;
        let factor = |column| factors.narrow(1, column, 1)?.contiguous();
        let gradient = (shifted.broadcast_mul(&factor(0)?)?.broadcast_add(&factor(1)?)? * odds)?;
        gradient.scatter_add_set(&next, &factor(2)?, 1)?;
        Ok((readings, Some(gradient)))
    }

    /// The logits over the temperature, with the largest of each row at zero.
    pub(crate) fn shifted(&self, logits: &Tensor) -> Result<Tensor> {
        Ok((logits.broadcast_sub(&logits.max_keepdim(1)?)? / self.temperature)?)
    }
}

fn values(
    outputs: &Tensor,
    readouts: &[Readout],
    slopes: Option<Slopes<'_>>,
) -> Result<(Vec<Reading>, Option<Tensor>)> {
    let values = outputs.flatten_all()?.to_vec1::<f32>()?;
    let readings = Vec::from_iter(values.iter().map(|&value| Reading { value, entropy: 0.0 }));
    let gradient = slopes.map(|slopes| {
        let each = readouts.iter().zip(&readings).map(|(at, &it)| slopes(at.place, it).value);
        Tensor::from_iter(each, outputs.device())?.unsqueeze(1)
    });
    Ok((readings, gradient.transpose()?))
}

fn rows(readouts: &[Readout], hidden: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_iter(readouts.iter().map(|readout| readout.row as u32), hidden.device())?)
}

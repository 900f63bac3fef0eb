//! The first values of a model's weights.

use std::ops::Range;

use shardlock_gpu::{Result, Source};
use shardlock_model::{Checkpoint, Dtype, Tensor};

/// Weight files. A value head that they lack starts at zero, so that a new critic says nothing
/// rather than noise.
pub(super) struct Pretrained(pub Checkpoint);

impl Source for Pretrained {
    fn read(&self, tensor: &Tensor, range: Range<u64>, dtype: Dtype, to: &mut [u8]) -> Result<()> {
        if self.0.get(&tensor.name).is_none() && tensor.name.starts_with("score.") {
            to.fill(0);
            return Ok(());
        }
        self.0.read(tensor, range, dtype, to)
    }
}

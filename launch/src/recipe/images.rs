//! How many tokens a vision tower may have to make, when a launch only bounds its images.

use std::sync::Arc;

use shardlock_job::JobError;
use shardlock_job::file::{ModelTable, Range};
use shardlock_model::Architecture;

use super::builder::JobBuilder;
use super::models::FoundModel;
use crate::Refusal;

/// The tokens of the largest image that the processors of Qwen's models let through.
const IMAGE_TOKENS_MAX: u64 = 16384;

/// What a launch says of its images. The default says nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Images {
    /// The longest prompt, with its images, if no response brings more of them.
    pub prompt_tokens: Option<u64>,
    /// The most pixels of one image.
    pub pixels: Option<u64>,
    /// The most tokens of one image.
    pub image_tokens: Option<u64>,
    /// The most images in one prompt.
    pub per_prompt: Option<u64>,
    /// The actor's tower takes no gradients.
    pub frozen: bool,
    /// A micro-batch is cut by a budget of tokens, so short responses let more prompts into it.
    pub budgeted: bool,
}

impl Images {
    /// The most tokens of one image, where the launch says.
    fn tokens_each(&self, model: &Architecture) -> Option<u64> {
        let from_pixels = self.pixels.map(|pixels| pixels.div_ceil(pixels_per_token(model)));
        from_pixels.into_iter().chain(self.image_tokens).min()
    }

    /// The most tokens from images in a sequence of up to `longest`.
    fn tokens_per_sequence(&self, model: &Architecture, longest: u64) -> u64 {
        let each = self.tokens_each(model).unwrap_or(IMAGE_TOKENS_MAX);
        let all = self.per_prompt.map(|images| images.saturating_mul(each));
        all.into_iter().chain(self.prompt_tokens).fold(longest, u64::min)
    }
}

/// A token is 2 × 2 patches, whose side is the last dimension of the tower's convolution.
fn pixels_per_token(model: &Architecture) -> u64 {
    let convolution = model.tensors().find(|tensor| tensor.shape.len() > 3);
    let side = convolution.and_then(|tensor| tensor.shape.last()).copied().unwrap_or(1);
    side.saturating_mul(side).saturating_mul(4).max(1)
}

impl JobBuilder<'_> {
    /// Gives every model and engine that has a tower the tokens that it may encode, from none to the
    /// most that `images` allows. It comes last, once the tables have their tokens.
    pub(crate) fn count_images(&mut self, images: Images) -> Result<(), Refusal> {
        let longest = self.out.longest.max(1);
        // Under a count of sequences, a micro-batch has at least this many tokens for each.
        let typical = self.options.mean_tokens.map_or(longest, |mean| mean.clamp(1, longest));
        let names: Vec<String> = self.out.file.models.keys().cloned().collect();
        for name in names {
            let Some(model) = self.model_with_tower(&name)? else { continue };
            let per_sequence = images.tokens_per_sequence(&model, longest);
            let batch = &self.out.file.batch;
            let (batch_tokens, batch_forward_tokens) = (batch.tokens, batch.forward_tokens);
            let Some(table) = self.out.file.models.get_mut(&name) else { continue };
            if table.engine.is_some() {
                table.encoded_tokens = Some(engine_budget(table));
                continue;
            }
            let from_images = |tokens: Range<u64>| {
                let by_count = tokens.high.div_ceil(typical).saturating_mul(per_sequence);
                let high = if images.budgeted { tokens.high } else { by_count.min(tokens.high) };
                Range { low: 0, high }
            };
            let forward = table.forward_tokens.or(table.tokens).or(batch_forward_tokens);
            table.image_tokens = table.tokens.or(batch_tokens).map(from_images);
            table.forward_image_tokens = forward.or(batch_tokens).map(from_images);
            if name == "actor" {
                table.frozen_towers = images.frozen.then_some(true);
                self.assume_images(per_sequence, images);
            }
        }
        Ok(())
    }

    fn assume_images(&mut self, per_sequence: u64, images: Images) {
        let share = if images.budgeted {
            "images may fill a micro-batch's whole budget of tokens".to_owned()
        } else {
            format!("0 to {per_sequence} tokens of a sequence come from images")
        };
        let tower = if images.frozen { "frozen vision tower" } else { "vision tower" };
        self.assume(format!("{share}; the high end counts the {tower}'s activations for them"));
    }

    /// The model in the table called `name`, or else the actor's, if that has a tower.
    fn model_with_tower(&self, name: &str) -> Result<Option<Arc<Architecture>>, Refusal> {
        let source_of = |name: &str| self.out.file.models.get(name)?.source.as_deref();
        let Some(source) = source_of(name).or_else(|| source_of("actor")) else { return Ok(None) };
        let (_, architecture) =
            self.library.find(source).map_err(|error| JobError::new(error.to_string()))?;
        let model = FoundModel { source: source.to_owned(), architecture };
        Ok(model.has_tower().then_some(model.architecture))
    }
}

/// vLLM encodes as many tokens at once as it batches, or one largest image if that is more, and
/// profiles that at start-up. A framework's own limit on pixels does not reach it.
fn engine_budget(engine: &ModelTable) -> u64 {
    engine.batched_tokens.unwrap_or(0).max(IMAGE_TOKENS_MAX)
}

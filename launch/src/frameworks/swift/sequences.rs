//! How long ms-swift's sequences are, and how many tokens a micro-batch holds.

use super::{Method, is_given};
use crate::Refusal;
use crate::backends::servers::Server;
use crate::backends::trainer::Batches;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::{Lengths, Tokens};
use crate::recipe::models::FoundModel;

/// What bounds a generated sequence, beside its prompt and its completion.
pub(super) enum Generator<'a> {
    /// Nothing is generated.
    None,
    Actor,
    Engine,
    /// The server, if the script starts it. It ignores the trainer's `vllm_max_model_len`.
    Server(Option<&'a Server>),
}

/// The length at `key`, or else the model's positions.
pub(super) fn length_or_positions(
    keys: &Keys<'_>,
    key: &str,
    model: &FoundModel,
) -> Result<u64, Refusal> {
    if let Some(length) = keys.positive(key)? {
        return Ok(length.into());
    }
    if !keys.is_set("max_model_len") && is_given(keys, "rope_scaling") {
        return Err(keys.bad(key, "`rope_scaling` changes this default, so give a value for it"));
    }
    Ok(keys.positive("max_model_len")?.map_or(model.positions(), u64::from))
}

/// The tokens of the longest sequence. `max_length` bounds a prompt, or all of a sequence that is
/// not generated.
pub(super) fn longest(
    keys: &Keys<'_>,
    model: &FoundModel,
    generator: &Generator<'_>,
) -> Result<u64, Refusal> {
    let served = match generator {
        Generator::None => return length_or_positions(keys, "max_length", model),
        Generator::Actor => None,
        Generator::Engine => keys.positive("vllm_max_model_len")?.map(u64::from),
        Generator::Server(server) => server.and_then(|server| server.max_length),
    };
    // Several turns can fill all of the model's positions.
    let whole = if has_turns(keys, generator)? {
        served.map_or_else(|| length_or_positions(keys, "max_model_len", model), Ok)?
    } else {
        length_or_positions(keys, "max_length", model)? + completion(keys)?
    };
    Ok(whole.min(served.unwrap_or(u64::MAX)))
}

pub(super) fn has_turns(keys: &Keys<'_>, generator: &Generator<'_>) -> Result<bool, Refusal> {
    let schedulers = ["multi_turn_scheduler", "multi_turn_func", "gym_env"];
    Ok(schedulers.iter().any(|key| keys.is_set(key))
        || keys.flag("use_gym_env")?
        || matches!(generator, Generator::Server(Some(server)) if server.has_turns))
}

pub(super) fn completion(keys: &Keys<'_>) -> Result<u64, Refusal> {
    // `megatron rlhf` has neither as an alias.
    let mut aliases = None;
    if keys.has("response_length") {
        aliases = keys.positive("response_length")?.or(keys.positive("max_new_tokens")?);
    }
    aliases.map_or_else(|| keys.count("max_completion_length"), Ok).map(u64::from)
}

/// The tokens of a micro-batch.
pub(super) fn tokens(
    keys: &Keys<'_>,
    method: Method,
    batches: &Batches,
    lengths: Lengths,
) -> Result<Tokens, Refusal> {
    let mut sequences = batches.micro_batch_sequences;
    if keys.is_set("mini_batch_size") {
        sequences = sequences.min(keys.count("mini_batch_size")?.into());
    }
    let tokens = if keys.flag("packing")? {
        // Each item of a batch is a full row of several sequences.
        let row = keys.positive("packing_length")?.or(keys.positive("max_length")?);
        let row = row.map_or(lengths.longest, |row| lengths.longest.max(row.into()));
        Tokens { high: row.saturating_mul(sequences), ..lengths.padded(sequences) }
    } else if keys.flag("padding_free")? {
        lengths.packed(sequences)
    } else {
        lengths.padded(sequences)
    };
    if method != Method::Grpo {
        return Ok(tokens);
    }
    let mut tokens = batches.with_completion_logits(tokens, completion(keys)?);
    // CHORD's supervised sequences are in the same backward pass.
    if is_given(keys, "chord_sft_dataset") {
        let supervised = keys.count("chord_sft_per_device_train_batch_size")?;
        tokens.high = tokens.high.saturating_add(lengths.padded(supervised.into()).high);
    }
    Ok(tokens)
}

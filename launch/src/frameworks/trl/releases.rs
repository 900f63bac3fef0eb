//! How TRL's releases differ, and the functions that make each move.

use crate::Version;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::Function;

pub(super) const RELEASES: &[Release] = &[
    Release {
        name: "1.9",
        since: Version([1, 0, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: true,
        recipe: &TRL_1_9,
    },
    Release {
        name: "1.14",
        since: Version([1, 10, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: false,
        recipe: &TRL_1_14,
    },
    Release {
        name: "1.15",
        since: Version([1, 15, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: true,
        recipe: &TRL_1_15,
    },
    Release {
        name: "1.20",
        since: Version([1, 20, 0]),
        engines: &[vllm([0, 11, 0])],
        only_by_name: false,
        recipe: &TRL_1_20,
    },
];

/// What one release of TRL does.
pub(super) struct Trl {
    /// The published version whose source the moves cite.
    pub read_in: &'static str,
    /// In sleep mode, the engine reloads the checkpoint over the weights that were just synced.
    pub reloads_checkpoint_after_sync: bool,
    /// Log-probs are taken in chunks, without whole logits.
    pub chunks_logits: bool,
    /// The actor takes old log-probs of every batch from an engine, to correct the engine's own.
    pub scores_engine_batches: bool,
}

const TRL_1_9: Trl = Trl {
    read_in: "trl 1.9.0",
    reloads_checkpoint_after_sync: true,
    chunks_logits: false,
    scores_engine_batches: true,
};
const TRL_1_14: Trl =
    Trl { read_in: "trl 1.14.0", reloads_checkpoint_after_sync: false, ..TRL_1_9 };
const TRL_1_15: Trl = Trl { read_in: "trl 1.15.0", chunks_logits: true, ..TRL_1_14 };
const TRL_1_20: Trl = Trl { read_in: "trl 1.20.0", scores_engine_batches: false, ..TRL_1_15 };

const TRAINER: &str = "trl/trainer/grpo_trainer.py";
const VLLM: &str = "trl/generation/vllm_generation.py";

pub(super) const INIT: Function = Function::new(TRAINER, "GRPOTrainer.__init__");
pub(super) const GENERATE: Function = Function::new(TRAINER, "GRPOTrainer._generate_single_turn");
pub(super) const LOG_PROBS: Function =
    Function::new(TRAINER, "GRPOTrainer._generate_and_score_completions");
pub(super) const REWARDS: Function = Function::new(TRAINER, "GRPOTrainer._calculate_rewards");
pub(super) const ENGINE_START: Function = Function::new(VLLM, "VLLMGeneration._init_vllm");
pub(super) const ENGINE_SYNC: Function = Function::new(VLLM, "VLLMGeneration.sync_weights");
pub(super) const ENGINE_GENERATE: Function = Function::new(VLLM, "VLLMGeneration.generate");

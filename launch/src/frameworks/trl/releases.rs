//! How TRL's releases differ, and the functions that make each move.

use super::trainers::Trainer::{
    self, AsyncGrpo, Distillation, Gkd, Gold, Grpo, NashMd, OnlineDpo, Ppo, Rloo, Sdft, Sdpo, Xpo,
};
use crate::Version;
use crate::backends::engines::EngineVersion;
use crate::backends::engines::vllm::vllm;
use crate::frameworks::Release;
use crate::recipe::citation::{Citation, Function};

const V0_14: Version = Version([0, 14, 0]);
pub(super) const V0_15: Version = Version([0, 15, 0]);
pub(super) const V0_16: Version = Version([0, 16, 0]);
const V0_17: Version = Version([0, 17, 0]);
pub(super) const V0_18: Version = Version([0, 18, 0]);
pub(super) const V0_19: Version = Version([0, 19, 0]);
pub(super) const V0_22: Version = Version([0, 22, 0]);
pub(super) const V0_23: Version = Version([0, 23, 0]);
pub(super) const V0_26: Version = Version([0, 26, 0]);
pub(super) const V1_0: Version = Version([1, 0, 0]);
pub(super) const V1_10: Version = Version([1, 10, 0]);

const VLLM_0_7: &[EngineVersion] = &[vllm([0, 7, 2])];
const VLLM_0_8: &[EngineVersion] = &[vllm([0, 8, 5])];
const VLLM_0_10: &[EngineVersion] = &[vllm([0, 10, 2])];
const VLLM_0_11: &[EngineVersion] = &[vllm([0, 11, 0])];

pub(super) const RELEASES: &[Release] = &[
    by_name("0.14", V0_14, VLLM_0_7, &TRL_0_14),
    by_name("0.15", V0_15, VLLM_0_7, &TRL_0_15),
    by_name("0.16", V0_16, VLLM_0_8, &TRL_0_16),
    by_name("0.17", V0_17, VLLM_0_8, &TRL_0_17),
    by_name("0.18", V0_18, VLLM_0_8, &TRL_0_18),
    by_name("0.21", V0_19, VLLM_0_10, &TRL_0_21),
    by_name("0.22", V0_22, VLLM_0_10, &TRL_0_22),
    by_name("0.24", V0_23, VLLM_0_10, &TRL_0_24),
    by_name("0.25", Version([0, 25, 0]), VLLM_0_10, &TRL_0_25),
    by_name("0.29", V0_26, VLLM_0_11, &TRL_0_29),
    by_name("1.9", V1_0, VLLM_0_11, &TRL_1_9),
    Release { only_by_name: false, ..by_name("1.14", V1_10, VLLM_0_11, &TRL_1_14) },
    by_name("1.15", Version([1, 15, 0]), VLLM_0_11, &TRL_1_15),
    Release { only_by_name: false, ..by_name("1.20", Version([1, 20, 0]), VLLM_0_11, &TRL_1_20) },
];

const fn by_name(
    name: &'static str,
    since: Version,
    engines: &'static [EngineVersion],
    recipe: &'static Trl,
) -> Release {
    Release { name, since, engines, only_by_name: true, recipe }
}

/// What one release of TRL does.
pub(super) struct Trl {
    /// The published version whose source the moves cite.
    pub read_in: &'static str,
    /// Those of its trainers that are modelled.
    pub trainers: &'static [Trainer],
    pub grouping: Grouping,
    pub engine: EnginePlace,
    pub sleep: Sleep,
    pub fused_loss: FusedLoss,
    /// GRPO and RLOO divide the logits by the temperature into a copy, and not in place.
    pub copies_logits: bool,
    /// `max_prompt_length` cuts prompts short.
    pub bounds_prompts: bool,
    /// Its configs still take `max_prompt_length`, `use_liger_loss` and `torch_dtype`.
    pub takes_older_keys: bool,
    /// GRPO has a reference even when `beta` is 0.
    pub always_has_reference: bool,
    /// Where weights are sharded, GRPO loads a reference even beside an adapter.
    pub loads_sharded_reference: bool,
    /// FSDP shards the reference too.
    pub shards_reference_by_fsdp: bool,
    /// `trl grpo` and `trl rloo` load the model as `ModelConfig` says.
    pub commands_pass_dtype: bool,
    /// A model that is loaded with no dtype keeps its checkpoint's, as from Transformers 5.
    pub loads_checkpoint_dtype: bool,
    /// The most tokens in a forward of a colocated engine, if TRL fixes that.
    pub batched_tokens: Option<u32>,
    /// The actor takes old log-probs of every batch from an engine, to correct the engine's own.
    pub scores_engine_batches: bool,
    /// Under SDPA on some GPUs, `pad_to_multiple_of` is 128 unless it is given.
    pub pads_by_default: bool,
    /// It refuses sampling settings for which vLLM's log-probs cannot be corrected.
    pub asserts_sampling: bool,
    /// It refuses `sync_ref_model` where there is no reference.
    pub asserts_reference_to_sync: bool,
    /// Its engine loads a 4-bit model in 4 bits.
    pub quantises_engine: bool,
    /// `DistillationTrainer` bounds no prompt, and takes its loss in chunks.
    pub chunks_distillation: bool,
    /// `use_liger_kernel` takes a distillation's divergence in chunks.
    pub has_liger_divergence: bool,
    /// Its last versions no longer have Nash-MD, XPO and PPO.
    pub drops_older_trainers: bool,
    /// The engine's moves are in `VLLMGeneration`, and not in each trainer.
    pub has_generation_module: bool,
}

/// What GRPO generates at once, which must hold whole groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Grouping {
    /// The batch size counts prompts, so a micro-batch holds a group for each.
    Prompts,
    /// One micro-batch of every rank.
    MicroBatch,
    /// The micro-batches of a step, or as many as the launch says.
    Generation,
}

/// Where `use_vllm` puts the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EnginePlace {
    /// In the first rank's process, on `vllm_device`.
    Device,
    Server,
    /// As `vllm_mode` says.
    ByMode,
}

/// What `vllm_enable_sleep_mode` does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sleep {
    /// The release has no such key.
    Never,
    /// The engine keeps its weights on the host, and wakes whole before the sync.
    Shallow,
    /// It drops them, and wakes its KV pool after the sync.
    Deep,
    /// The same, but it reloads the checkpoint over the weights that were just synced.
    DeepAndReloads,
}

/// How GRPO can take its loss without whole logits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FusedLoss {
    None,
    /// By Liger's loss, if this flag is on. Passes without gradients still make whole logits.
    Liger(&'static str),
    /// By TRL's own tiled head in every pass, if this flag is on.
    TiledBy(&'static str),
    /// By that head always, in RLOO too.
    Tiled,
}

const TRL_0_14: Trl = Trl {
    read_in: "trl 0.14.0",
    trainers: &[Grpo],
    grouping: Grouping::Prompts,
    engine: EnginePlace::Device,
    sleep: Sleep::Never,
    fused_loss: FusedLoss::None,
    copies_logits: true,
    bounds_prompts: true,
    takes_older_keys: true,
    always_has_reference: true,
    loads_sharded_reference: true,
    shards_reference_by_fsdp: false,
    commands_pass_dtype: false,
    loads_checkpoint_dtype: false,
    batched_tokens: None,
    scores_engine_batches: false,
    pads_by_default: false,
    asserts_sampling: false,
    asserts_reference_to_sync: false,
    quantises_engine: false,
    chunks_distillation: false,
    has_liger_divergence: false,
    drops_older_trainers: false,
    has_generation_module: false,
};
const TRL_0_15: Trl = Trl {
    read_in: "trl 0.15.2",
    trainers: &[Grpo, OnlineDpo, NashMd, Xpo, Ppo, Gkd],
    grouping: Grouping::MicroBatch,
    ..TRL_0_14
};
const TRL_0_16: Trl = Trl {
    read_in: "trl 0.16.1",
    engine: EnginePlace::Server,
    always_has_reference: false,
    ..TRL_0_15
};
const TRL_0_17: Trl = Trl {
    read_in: "trl 0.17.0",
    grouping: Grouping::Generation,
    fused_loss: FusedLoss::Liger("use_liger_loss"),
    ..TRL_0_16
};
const TRL_0_18: Trl = Trl {
    read_in: "trl 0.18.0",
    engine: EnginePlace::ByMode,
    shards_reference_by_fsdp: true,
    ..TRL_0_17
};
const TRL_0_21: Trl = Trl {
    read_in: "trl 0.21.0",
    loads_sharded_reference: false,
    batched_tokens: Some(4096),
    ..TRL_0_18
};
const TRL_0_22: Trl = Trl {
    read_in: "trl 0.22.2",
    // The `RLOOTrainer` of earlier releases is another program, with PPO's keys.
    trainers: &[Grpo, Rloo, OnlineDpo, NashMd, Xpo, Ppo, Gkd],
    has_liger_divergence: true,
    ..TRL_0_21
};
const TRL_0_24: Trl =
    Trl { read_in: "trl 0.24.0", sleep: Sleep::Shallow, scores_engine_batches: true, ..TRL_0_22 };
const TRL_0_25: Trl = Trl {
    read_in: "trl 0.25.1",
    sleep: Sleep::Deep,
    fused_loss: FusedLoss::Liger("use_liger_kernel"),
    commands_pass_dtype: true,
    ..TRL_0_24
};
const TRL_0_29: Trl = Trl {
    read_in: "trl 0.29.1",
    sleep: Sleep::DeepAndReloads,
    bounds_prompts: false,
    loads_checkpoint_dtype: true,
    quantises_engine: true,
    has_generation_module: true,
    ..TRL_0_25
};
const TRL_1_9: Trl = Trl {
    read_in: "trl 1.9.0",
    trainers: &[
        Grpo,
        Rloo,
        OnlineDpo,
        NashMd,
        Xpo,
        Ppo,
        Gkd,
        Gold,
        Distillation,
        AsyncGrpo,
        Sdft,
        Sdpo,
    ],
    copies_logits: false,
    takes_older_keys: false,
    asserts_reference_to_sync: true,
    ..TRL_0_29
};
const TRL_1_14: Trl = Trl {
    read_in: "trl 1.14.0",
    sleep: Sleep::Deep,
    fused_loss: FusedLoss::TiledBy("use_liger_kernel"),
    chunks_distillation: true,
    drops_older_trainers: true,
    has_liger_divergence: false,
    ..TRL_1_9
};
const TRL_1_15: Trl = Trl {
    read_in: "trl 1.15.0",
    trainers: &[Grpo, Rloo, OnlineDpo, Gkd, Gold, Distillation, AsyncGrpo, Sdft, Sdpo],
    fused_loss: FusedLoss::Tiled,
    ..TRL_1_14
};
const TRL_1_20: Trl = Trl {
    read_in: "trl 1.20.0",
    scores_engine_batches: false,
    pads_by_default: true,
    asserts_sampling: true,
    quantises_engine: false,
    ..TRL_1_15
};

/// Where one trainer makes each kind of move.
#[derive(Clone, Copy)]
pub(super) struct Sources {
    pub init: Citation,
    pub generate: Citation,
    pub log_probs: Citation,
    pub rewards: Citation,
    pub engine_start: Citation,
    pub engine_sync: Citation,
    pub engine_generate: Citation,
}

/// The functions of a trainer's file that start it, generate, take log-probs and take rewards.
fn functions(trainer: Trainer) -> (&'static str, [&'static str; 4]) {
    const STEP: &str = "training_step";
    const SCORE: &str = "_generate_and_score_completions";
    let grouped = ["__init__", "_generate_single_turn", SCORE, "_calculate_rewards"];
    let paired = ["__init__", "_generate_completions", "_compute_logprobs", "_compute_rewards"];
    let distilled = ["__init__", STEP, "compute_loss", STEP];
    let prepared = ["__init__", "_prepare_inputs", "compute_loss", "_prepare_inputs"];
    match trainer {
        Grpo => ("trl/trainer/grpo_trainer.py", grouped),
        AsyncGrpo => {
            let names = ["__init__", "_sync_weight", "compute_loss", "compute_loss"];
            ("trl/experimental/async_grpo/async_grpo_trainer.py", names)
        }
        Rloo => ("trl/trainer/rloo_trainer.py", grouped),
        OnlineDpo => {
            ("trl/experimental/online_dpo/online_dpo_trainer.py", ["__init__", STEP, STEP, STEP])
        }
        NashMd => ("trl/experimental/nash_md/nash_md_trainer.py", paired),
        Xpo => ("trl/experimental/xpo/xpo_trainer.py", paired),
        Ppo => ("trl/experimental/ppo/ppo_trainer.py", ["__init__", "train", "train", "train"]),
        Gkd => ("trl/experimental/gkd/gkd_trainer.py", distilled),
        Sdft => ("trl/experimental/sdft/sdft_trainer.py", prepared),
        Sdpo => ("trl/experimental/sdpo/sdpo_trainer.py", prepared),
        Gold => ("trl/experimental/gold/gold_trainer.py", distilled),
        Distillation => ("trl/experimental/distillation/distillation_trainer.py", prepared),
    }
}

const VLLM: &str = "trl/generation/vllm_generation.py";

impl Trl {
    pub(super) fn sources(&self, trainer: Trainer) -> Sources {
        let (file, mut names) = functions(trainer);
        // The other trainers changed little, and were read in one release that has them all.
        let read_in = if trainer.has_groups() { self.read_in } else { TRL_1_9.read_in };
        if trainer.has_groups() && !self.has_generation_module {
            // These releases generate and score in one call, under various names.
            let all =
                if self.grouping == Grouping::Prompts { "compute_loss" } else { "_prepare_inputs" };
            names = ["__init__", all, all, all];
        }
        let [init, generate, log_probs, rewards] =
            names.map(|name| Function::new(file, name).read_in(read_in));
        let mut engine = [init, generate, generate];
        if self.has_generation_module && !matches!(trainer, OnlineDpo | AsyncGrpo) {
            engine = [
                "VLLMGeneration._init_vllm",
                "VLLMGeneration.sync_weights",
                "VLLMGeneration.generate",
            ]
            .map(|name| Function::new(VLLM, name).read_in(self.read_in));
        }
        let [engine_start, engine_sync, engine_generate] = engine;
        Sources { init, generate, log_probs, rewards, engine_start, engine_sync, engine_generate }
    }
}

//! TRL's trainers, and which of them a launch is for.

use crate::Refusal;
use crate::read::{Invocation, Settings};
use crate::recipe::keys::Keys;

/// The trainer's class. A script gives it, and so can the user.
pub(super) const CLASS: &str = "trainer_class";

/// The trainers that generate while they train.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trainer {
    Grpo,
    AsyncGrpo,
    Rloo,
    OnlineDpo,
    NashMd,
    Xpo,
    Ppo,
    Gkd,
    Gold,
    Distillation,
    Sdft,
    Sdpo,
}

/// Each trainer with its class, and the name of its command or example script.
const NAMES: [(Trainer, &str, &str); 14] = [
    (Trainer::Grpo, "GRPOTrainer", "grpo"),
    // These two differ from GRPO only in the arithmetic of the loss.
    (Trainer::Grpo, "GMPOTrainer", "gmpo"),
    (Trainer::Grpo, "GSPOTrainer", "gspo"),
    (Trainer::AsyncGrpo, "AsyncGRPOTrainer", "async_grpo"),
    (Trainer::Rloo, "RLOOTrainer", "rloo"),
    (Trainer::OnlineDpo, "OnlineDPOTrainer", "online_dpo"),
    (Trainer::NashMd, "NashMDTrainer", "nash_md"),
    (Trainer::Xpo, "XPOTrainer", "xpo"),
    (Trainer::Ppo, "PPOTrainer", "ppo"),
    (Trainer::Gkd, "GKDTrainer", "gkd"),
    (Trainer::Gold, "GOLDTrainer", "gold"),
    (Trainer::Distillation, "DistillationTrainer", "distillation"),
    (Trainer::Sdft, "SDFTTrainer", "sdft"),
    (Trainer::Sdpo, "SDPOTrainer", "sdpo"),
];

/// The trainers that learn from a fixed data set, likewise.
const OFFLINE: [(&str, &str); 9] = [
    ("SFTTrainer", "sft"),
    ("DPOTrainer", "dpo"),
    ("KTOTrainer", "kto"),
    ("RewardTrainer", "reward"),
    ("ORPOTrainer", "orpo"),
    ("CPOTrainer", "cpo"),
    ("BCOTrainer", "bco"),
    ("PRMTrainer", "prm"),
    ("TPOTrainer", "tpo"),
];

/// Keys that tell the trainer of a file of settings. The first that the file has decides.
const SIGNS: [(&str, &str); 20] = [
    ("normalize_advantages", "rloo"),
    ("reward_clip_range", "rloo"),
    ("use_uld_loss", "gold"),
    ("teacher_model_name_or_path", "gkd"),
    ("mixture_coef", "nash_md"),
    ("sft_model_path", "ppo"),
    ("num_ppo_epochs", "ppo"),
    ("response_length", "ppo"),
    ("reward_model_path", "online_dpo"),
    ("num_generations", "grpo"),
    ("reward_funcs", "grpo"),
    ("reward_model_name_or_path", "grpo"),
    ("use_vllm", "grpo"),
    ("precompute_ref_log_probs", "dpo"),
    ("desirable_weight", "kto"),
    ("max_completion_length", "grpo"),
    ("packing", "sft"),
    ("max_seq_length", "sft"),
    ("dataset_text_field", "sft"),
    ("max_length", "sft"),
];

impl Trainer {
    pub(super) fn of(keys: &Keys<'_>) -> Result<Self, Refusal> {
        let class = keys.optional(CLASS)?.unwrap_or_default();
        Self::find(&class).map_err(|what| keys.unmodelled(CLASS, &what))
    }

    /// The trainer with this class or command, or else what it is that is not modelled.
    pub(super) fn find(name: &str) -> Result<Self, String> {
        let is = |class: &str, command: &str| name.eq_ignore_ascii_case(class) || name == command;
        if let Some((trainer, ..)) = NAMES.iter().find(|(_, class, command)| is(class, command)) {
            return Ok(*trainer);
        }
        Err(match OFFLINE.iter().find(|(class, command)| is(class, command)) {
            Some((class, _)) => format!("TRL's {class}, which does no reinforcement learning"),
            None => format!("the trainer `{name}`"),
        })
    }

    pub(super) fn class(self) -> &'static str {
        NAMES.iter().find(|(trainer, ..)| *trainer == self).map_or("", |(_, class, _)| class)
    }

    /// Whether it compares a group of completions of each prompt.
    pub(super) fn has_groups(self) -> bool {
        matches!(self, Self::Grpo | Self::Rloo)
    }

    pub(super) fn has_teacher(self) -> bool {
        matches!(self, Self::Gkd | Self::Gold | Self::Distillation) || self.teaches_itself()
    }

    /// Whether its teacher is the policy, with more in its prompt.
    pub(super) fn teaches_itself(self) -> bool {
        matches!(self, Self::Sdft | Self::Sdpo)
    }

    /// Whether it makes logits for prompts too, and takes its loss of the completions' alone.
    pub(super) fn slices_logits(self) -> bool {
        matches!(self, Self::OnlineDpo | Self::NashMd | Self::Xpo | Self::Ppo | Self::Distillation)
    }

    /// Whether `use_vllm` changes how it generates.
    pub(super) fn takes_engine(self) -> bool {
        !matches!(self, Self::NashMd | Self::Xpo | Self::Ppo | Self::Gkd)
    }

    /// The key of the longest completion.
    pub(super) fn completion_key(self) -> &'static str {
        match self {
            Self::OnlineDpo | Self::NashMd | Self::Xpo | Self::Gkd => "max_new_tokens",
            Self::Ppo => "response_length",
            _ => "max_completion_length",
        }
    }

    /// Its defaults, where they are not GRPO's. The key table follows them.
    pub(super) fn defaults(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Grpo | Self::Ppo => &[],
            Self::AsyncGrpo => &[("by_trainer.completion", "2048")],
            Self::Sdft => &[
                ("by_trainer.completion", "256"),
                ("by_trainer.prompt", "512"),
                ("by_trainer.alpha", "0.5"),
            ],
            Self::Sdpo => &[("by_trainer.completion", "256"), ("by_trainer.prompt", "512")],
            Self::Rloo => &[("by_trainer.beta", "0.05"), ("by_trainer.group", "2")],
            Self::OnlineDpo | Self::NashMd | Self::Xpo => &[
                ("by_trainer.fraction", "0.55"),
                ("by_trainer.length", "512"),
                ("by_trainer.new_tokens", "64"),
            ],
            Self::Gkd => &[("by_trainer.beta", "0.5")],
            Self::Gold => &[
                ("by_trainer.beta", "0.5"),
                ("by_trainer.completion", "128"),
                ("by_trainer.fraction", "0.9"),
            ],
            Self::Distillation => &[("by_trainer.beta", "1"), ("by_trainer.completion", "512")],
        }
    }
}

/// The trainer's name, if `program` is a command of TRL or one of the scripts in its package.
pub(super) fn own_command(program: &str) -> Option<&str> {
    let path = program.strip_suffix(".py").unwrap_or(program);
    let (before, name) = path.rsplit_once([' ', '/', '.'])?;
    let is_own = ["trl", "trl.scripts", "trl/scripts"].contains(&before);
    (is_own || before.ends_with("/trl/scripts")).then_some(name)
}

/// The trainer that `program` is named after, if any.
pub(super) fn named_by(program: &str) -> Option<&str> {
    let name = program.trim_end_matches(".py").rsplit([' ', '/', '.']).next()?;
    let commands = NAMES.iter().map(|(.., command)| command);
    let mut commands = commands.chain(OFFLINE.iter().map(|(_, command)| command));
    commands.any(|command| *command == name).then_some(name)
}

/// The trainer that settings are for, where no program says.
pub(super) fn by_keys(settings: &Settings) -> &'static str {
    let has = |key: &str| settings.get(key).is_some() || settings.under(key).next().is_some();
    SIGNS.iter().find(|(key, _)| has(key)).map_or("grpo", |(_, command)| command)
}

/// Whether the arguments of `run` have a key that only a trainer with generation has.
pub(super) fn has_online_keys(run: &Invocation) -> bool {
    let online = SIGNS.iter().filter(|(_, command)| Trainer::find(command).is_ok());
    run.mentions("reward_") || online.into_iter().any(|(key, _)| run.mentions(key))
}

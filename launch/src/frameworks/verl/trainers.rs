//! Which library a launch trains with, and the keys that contradict its choice.

use super::models::Roles;
use crate::Refusal;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;

/// `ppo_megatron_trainer` sets this too.
pub(super) const STRATEGY: &str = "actor_rollout_ref.actor.strategy";
const MODEL_ENGINE: &str = "model_engine";
pub(super) const PREDICTS: &str = "actor_rollout_ref.model.mtp.enable";

/// The library that holds the trainer's models.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trainer {
    Fsdp,
    Megatron,
    VeOmni,
}

/// The key that chooses it.
pub(super) fn chosen_by(keys: &Keys<'_>) -> &'static str {
    if keys.is_set(MODEL_ENGINE) && !keys.is_set(STRATEGY) { MODEL_ENGINE } else { STRATEGY }
}

impl Trainer {
    pub(super) fn of(keys: &Keys<'_>) -> Result<Self, Refusal> {
        let key = chosen_by(keys);
        if keys.is_set(key) || Self::Fsdp.first_key(keys).is_some() {
            return Self::at(keys, key);
        }
        // Settings without their command, or those of a fork whose own file makes the choice.
        let mut others = [Self::Megatron, Self::VeOmni].into_iter();
        others.find(|other| other.first_key(keys).is_some()).map_or_else(|| Self::at(keys, key), Ok)
    }

    fn at(keys: &Keys<'_>, key: &str) -> Result<Self, Refusal> {
        Ok(match keys.word(key)?.as_str() {
            "megatron" => Self::Megatron,
            "veomni" => Self::VeOmni,
            _ => Self::Fsdp,
        })
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Fsdp => "FSDP",
            Self::Megatron => "Megatron",
            Self::VeOmni => "VeOmni",
        }
    }

    /// The first key with a value in one of its own tables.
    fn first_key<'k>(self, keys: &Keys<'k>) -> Option<&'k str> {
        let tables: &[&str] = match self {
            Self::Fsdp => &[".fsdp_config.", "critic.fsdp."],
            Self::Megatron => &[".megatron."],
            Self::VeOmni => &[".veomni."],
        };
        let mut given = keys.settings.iter().map(|(key, _)| key);
        given.find(|key| tables.iter().any(|table| key.contains(table)) && keys.is_set(key))
    }

    /// Refuses a launch that mixes two libraries, and warns of keys that its own never reads.
    pub(super) fn check_keys(self, job: &mut JobBuilder<'_>, roles: Roles) -> Result<(), Refusal> {
        let keys = job.keys;
        let choices = [
            (MODEL_ENGINE, true),
            ("critic.strategy", roles.has_critic),
            ("actor_rollout_ref.ref.strategy", roles.has_kl),
            ("reward_model.strategy", roles.has_reward),
        ];
        for (key, is_used) in choices {
            if is_used && keys.is_set(key) && Self::at(keys, key)? != self {
                return Err(keys.unmodelled(key, "two training back ends in one job"));
            }
        }
        if self != Self::Megatron && keys.is_set(PREDICTS) && keys.flag(PREDICTS)? {
            let what = format!("multi-token prediction under {}", self.name());
            return Err(keys.unmodelled(PREDICTS, &what));
        }
        let is_chosen = keys.is_set(chosen_by(keys));
        for owner in [Self::Fsdp, Self::Megatron, Self::VeOmni] {
            let Some(key) = owner.first_key(keys) else { continue };
            let name = owner.name();
            if owner != Self::Fsdp && !is_chosen && job.invocation.program.contains("verl.trainer")
            {
                return Err(keys.bad(key, owner.how_to_choose()));
            } else if owner != self {
                job.warn(format!("`{key}` is {name}'s, and does nothing under {}", self.name()));
            } else if owner != Self::Fsdp && !is_chosen {
                job.assume(format!(
                    "the launch has {name}'s keys, and is taken to train with that"
                ));
            }
        }
        Ok(())
    }

    fn how_to_choose(self) -> String {
        let (name, word) = (self.name(), self.name().to_lowercase());
        let older = match self {
            Self::Megatron => ", or `--config-name=ppo_megatron_trainer` before verl 0.7.1",
            _ => "",
        };
        format!(
            "this key is {name}'s, and nothing chooses that; add `{MODEL_ENGINE}={word}`{older}"
        )
    }
}

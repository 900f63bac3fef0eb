//! A run's settings, as they are written in TOML. `docs/training.md` lists the defaults.

mod check;

use std::path::{Path, PathBuf};

pub(crate) use check::refusal;
use serde::Deserialize;
use shardlock_core::Role;
use shardlock_job::file::{Document, Memory};

use crate::error::Result;

/// The newest format that this release reads.
const FORMAT: u32 = 1;

/// Declares a table once, with each key's type and default.
macro_rules! table {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $key:ident: $type:ty = $default:expr,)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $key: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

table! {
    /// All the settings of a run.
    Config {
        /// The version of the file's format.
        format: u32 = FORMAT,
        /// `[run]`
        run: Run = Run::default(),
        /// `[cluster]`
        cluster: Cluster = Cluster::default(),
        /// `[data]`
        data: Data = Data::default(),
        /// `[rollout]`
        rollout: Rollout = Rollout::default(),
        /// `[reward]`
        reward: Reward = Reward::default(),
        /// `[batch]`
        batch: Batching = Batching::default(),
        /// `[loss]`
        loss: Loss = Loss::default(),
        /// `[actor]`
        actor: Trained = Trained::default(),
        /// `[critic]`, which only PPO has.
        critic: Trained = Trained::default(),
        /// What the paths of models, adapters and data are relative to.
        #[serde(skip)]
        folder: PathBuf = PathBuf::new(),
    }
}

table! {
    /// What is run, and where it is kept.
    Run {
        /// How advantages are estimated.
        algorithm: Algorithm = Algorithm::Grpo,
        /// How many batches are generated and trained on.
        steps: u64 = 100,
        /// Decides the order of the prompts, every sample, and a new adapter.
        seed: u64 = 0,
        /// The folder for metrics and checkpoints, relative to the working directory.
        output: PathBuf = "run".into(),
        /// Steps between checkpoints. With 0, there is one only at the end.
        save_every: u64 = 0,
        /// How many checkpoints are kept.
        keep: usize = 2,
        /// Steps between evaluations. With 0, there is one only at the start and at the end.
        evaluate_every: u64 = 0,
    }
}

table! {
    /// The ranks and their memory.
    Cluster {
        /// Where tensors live.
        backend: Backend = Backend::Host,
        /// How many ranks there are.
        ranks: usize = 1,
        /// How many of them share one copy of a model. By default, all do.
        shards: Option<usize> = None,
        /// How many of them share each micro-batch, by Ulysses.
        sequence_parallel: usize = 1,
        /// The budget of each rank's GPU. Without one, nothing is offloaded.
        gpu_memory: Option<Memory> = None,
        /// The budget for what all ranks offload.
        host_memory: Option<Memory> = None,
        /// One rank's peak rate, for MFU. By default, that of a matrix product is measured.
        peak_tflops: Option<f64> = None,
    }
}

table! {
    /// The prompts.
    Data {
        /// The JSON Lines file to train on.
        train: Option<PathBuf> = None,
        /// The JSON Lines file to evaluate on.
        held_out: Option<PathBuf> = None,
        /// The longest prompt, with its chat template.
        max_prompt_tokens: usize = 512,
        /// A Jinja template in place of the model's.
        chat_template: Option<String> = None,
    }
}

table! {
    /// How responses are generated.
    Rollout {
        /// Prompts in a step, over all ranks.
        prompts: usize = 8,
        /// Responses to each.
        samples: usize = 8,
        /// Responses to each held-out prompt.
        held_out_samples: usize = 4,
        /// The longest response.
        max_tokens: usize = 128,
        /// Divides the logits, for sampling and for log-probs alike.
        temperature: f64 = 1.0,
        /// The sequences that one rank's KV cache holds. By default, its share of a step.
        batched_sequences: Option<usize> = None,
    }
}

table! {
    /// Where rewards come from, unless from a closure. One of the first three keys is set.
    Reward {
        /// A built-in rule, which compares with the prompt's `answer`.
        rule: Option<Rule> = None,
        /// A sequence classifier with one label and the actor's tokenizer.
        model: Option<String> = None,
        /// A PEFT folder with an adapter and a score head for the actor's base.
        adapter: Option<PathBuf> = None,
        /// What a rule pays for a right response that ran into `max_tokens`.
        cut_off: f64 = 0.0,
    }
}

table! {
    /// How a step's sequences are divided.
    Batching {
        /// Sequences in one optimizer step, over all ranks. By default, all of a step's.
        mini_batch_sequences: Option<usize> = None,
        /// Sequences in one pass of one rank.
        micro_batch_sequences: Option<usize> = None,
        /// Tokens in one pass of one rank, in place of that. If neither is set, 4,096.
        tokens: Option<usize> = None,
        /// How often each batch is trained on.
        epochs: usize = 1,
        /// Leaves out padding, and computes a prompt once for all its responses.
        packed: bool = true,
        /// Keeps the layers' inputs on the host between forward and backward.
        offload_activations: bool = false,
    }
}

table! {
    /// The objective.
    Loss {
        /// How far below 1 the importance ratio is clipped.
        clip_low: f64 = 0.2,
        /// How far above.
        clip_high: f64 = 0.2,
        /// The weight of the KL to the reference: in GRPO's loss, or in PPO's rewards.
        kl: f64 = 0.0,
        /// The weight of the entropy bonus.
        entropy: f64 = 0.0,
        /// How far a value may move from its old one before it is clipped.
        value_clip: f64 = 0.5,
        /// GAE's discount.
        gamma: f64 = 1.0,
        /// GAE's decay.
        lambda: f64 = 0.95,
    }
}

table! {
    /// A model under training.
    Trained {
        /// A folder or a hub id. A critic starts from the actor's by default.
        source: Option<String> = None,
        /// AdamW's learning rate, after warm-up.
        lr: f64 = 1e-6,
        /// AdamW's decay of its two moments.
        betas: (f64, f64) = (0.9, 0.999),
        /// AdamW's weight decay.
        weight_decay: f64 = 0.01,
        /// The norm that gradients are clipped to.
        clip: f64 = 1.0,
        /// How the learning rate goes on after warm-up.
        lr_schedule: Schedule = Schedule::Constant,
        /// The steps over which it rises from zero.
        warmup_steps: u64 = 0,
        /// The share of it that a cosine ends at.
        min_lr_ratio: f64 = 0.0,
        /// The rank of a new adapter, which then is all that trains.
        lora_rank: u32 = 0,
        /// Its output is scaled by this over its rank. By default, twice the rank.
        lora_alpha: Option<f64> = None,
        /// The modules that it adapts, such as `q_proj`. By default, all linear ones.
        lora_targets: Vec<String> = Vec::new(),
        /// A PEFT folder to go on training, in place of a new adapter.
        adapter: Option<PathBuf> = None,
        /// All of it stays on the host, and passes through the GPU in pieces.
        streamed: bool = false,
        /// Only its optimizer's state does.
        streamed_optimizer: bool = false,
    }
}

/// How advantages are estimated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Algorithm {
    /// Against the other responses to the same prompt.
    Grpo,
    /// By GAE, from a critic.
    Ppo,
}

/// Where tensors live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// In RAM, computed on by the CPU.
    Host,
    /// On NVIDIA GPUs. It needs the `cuda` feature.
    Cuda,
}

/// A built-in reward: 1 if the response is right, and otherwise 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Rule {
    /// Its last number is the answer.
    Number,
    /// It is the answer, apart from space around it.
    Exact,
    /// It has the answer in it.
    Contains,
}

/// How a learning rate goes on after warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// It stays.
    Constant,
    /// It falls along half a cosine until the last step.
    Cosine,
}

impl Config {
    /// Reads a TOML file, and then assignments such as `run.steps=20`.
    pub fn read(path: &Path, assignments: &[String]) -> Result<Self> {
        let mut document = Document::read(path)?;
        for assignment in assignments {
            document.set(assignment);
        }
        check::format(&document)?;
        let config = Self { folder: document.folder().to_owned(), ..document.parse_as()? };
        config.check().map_err(|error| document.place(error))?;
        Ok(config)
    }

    /// The roles that its algorithm, loss and reward need.
    pub fn roles(&self) -> Vec<Role> {
        let needed = [
            (Role::Actor, true),
            (Role::Rollout, true),
            (Role::Reference, self.loss.kl > 0.0),
            (Role::Critic, self.run.algorithm == Algorithm::Ppo),
            (Role::Reward, self.reward.model.is_some() || self.reward.adapter.is_some()),
        ];
        needed.into_iter().filter_map(|(role, is_needed)| is_needed.then_some(role)).collect()
    }

    /// The sequences of one step.
    pub(crate) fn sequences(&self) -> usize {
        self.rollout.prompts.saturating_mul(self.rollout.samples)
    }

    pub(crate) fn mini(&self) -> usize {
        self.batch.mini_batch_sequences.unwrap_or(self.sequences())
    }

    /// The groups of ranks that each take their own sequences.
    pub(crate) fn data_parallel(&self) -> usize {
        self.cluster.ranks / self.cluster.sequence_parallel
    }

    pub(crate) fn length_max(&self) -> usize {
        self.data.max_prompt_tokens.saturating_add(self.rollout.max_tokens)
    }

    /// The most tokens in a micro-batch. No memory is set aside for more than a step can have.
    pub(crate) fn micro_tokens(&self) -> usize {
        let of = |sequences: usize| sequences.saturating_mul(self.length_max());
        let asked = self.batch.micro_batch_sequences.map(of).or(self.batch.tokens);
        asked
            .unwrap_or(self.length_max().max(4096))
            .min(of(self.sequences() / self.data_parallel()))
    }

    pub(crate) fn batched_sequences(&self) -> usize {
        self.rollout.batched_sequences.unwrap_or(self.sequences().div_ceil(self.cluster.ranks))
    }
}

impl Trained {
    /// The learning rate of the step after `done` of `total`, as transformers schedules it.
    pub fn learning_rate(&self, done: u64, total: u64) -> f64 {
        let Some(past) = done.checked_sub(self.warmup_steps) else {
            return self.lr * done as f64 / self.warmup_steps as f64;
        };
        let progress = past as f64 / total.saturating_sub(self.warmup_steps).max(1) as f64;
        let cosine = (1.0 + (std::f64::consts::PI * progress.min(1.0)).cos()) / 2.0;
        match self.lr_schedule {
            Schedule::Constant => self.lr,
            Schedule::Cosine => self.lr * (self.min_lr_ratio + (1.0 - self.min_lr_ratio) * cosine),
        }
    }

    pub(crate) fn has_adapter(&self) -> bool {
        self.lora_rank > 0 || self.adapter.is_some()
    }
}

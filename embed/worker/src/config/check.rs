//! Settings that are out of range, or cannot work together.

use serde::Deserialize;
use shardlock_gpu::ranks::THREADS_MAX;
use shardlock_job::file::Document;
use shardlock_job::{JobError, Key};

use super::{Algorithm, Backend, Config, FORMAT, Trained};

/// No count of sequences or tokens comes near this.
const COUNT_MAX: usize = 1 << 24;

type CheckResult = Result<(), JobError>;

/// Comes before all other checks, since a newer format may have keys of its own.
pub(super) fn format(document: &Document) -> CheckResult {
    #[derive(Deserialize)]
    struct Versioned {
        format: Option<u32>,
    }
    let found = document.parse_as::<Versioned>()?.format.unwrap_or(FORMAT);
    let problem = format!("is {found}, and this release reads only format {FORMAT}");
    require(found == FORMAT, "format", problem).map_err(|error| document.place(error))
}

impl Config {
    pub(crate) fn check(&self) -> CheckResult {
        self.check_counts()?;
        self.check_numbers()?;
        self.check_divisions()?;
        self.check_combinations()?;
        self.actor.check("actor")?;
        self.critic.check("critic")
    }

    fn check_counts(&self) -> CheckResult {
        let Self { run, cluster, data, rollout, batch, .. } = self;
        let counts = [
            ("run.steps", Some(usize::try_from(run.steps).unwrap_or(0)), COUNT_MAX),
            ("run.keep", Some(run.keep), COUNT_MAX),
            ("cluster.ranks", Some(cluster.ranks), THREADS_MAX),
            ("cluster.shards", cluster.shards, THREADS_MAX),
            ("cluster.sequence_parallel", Some(cluster.sequence_parallel), THREADS_MAX),
            ("data.max_prompt_tokens", Some(data.max_prompt_tokens), COUNT_MAX),
            ("rollout.prompts", Some(rollout.prompts), 1 << 16),
            ("rollout.samples", Some(rollout.samples), 1 << 10),
            ("rollout.held_out_samples", Some(rollout.held_out_samples), 1 << 10),
            ("rollout.max_tokens", Some(rollout.max_tokens), COUNT_MAX),
            ("rollout.batched_sequences", rollout.batched_sequences, COUNT_MAX),
            ("batch.mini_batch_sequences", batch.mini_batch_sequences, COUNT_MAX),
            ("batch.micro_batch_sequences", batch.micro_batch_sequences, COUNT_MAX),
            ("batch.tokens", batch.tokens, COUNT_MAX),
            ("batch.epochs", Some(batch.epochs), COUNT_MAX),
        ];
        counts.into_iter().try_for_each(|(key, count, most)| {
            let holds = count.is_none_or(|count| (1..=most).contains(&count));
            require(holds, key, format!("must be from 1 to {most}"))
        })
    }

    fn check_numbers(&self) -> CheckResult {
        let Self { loss, .. } = self;
        positive("rollout.temperature", self.rollout.temperature)?;
        positive("cluster.peak_tflops", self.cluster.peak_tflops.unwrap_or(1.0))?;
        positive("loss.clip_high", loss.clip_high)?;
        positive("loss.value_clip", loss.value_clip)?;
        not_negative("loss.kl", loss.kl)?;
        not_negative("loss.entropy", loss.entropy)?;
        fraction("loss.clip_low", loss.clip_low)?;
        fraction("loss.gamma", loss.gamma)?;
        fraction("loss.lambda", loss.lambda)?;
        fraction("reward.cut_off", self.reward.cut_off)
    }

    fn check_divisions(&self) -> CheckResult {
        let Self { cluster, batch, .. } = self;
        let divides = |key, whole: usize, of: &str, part: usize| {
            let problem = format!("is {part}, which does not divide the {whole} {of}");
            require(whole.is_multiple_of(part), key, problem)
        };
        divides("cluster.shards", cluster.ranks, "ranks", cluster.shards.unwrap_or(1))?;
        divides("cluster.sequence_parallel", cluster.ranks, "ranks", cluster.sequence_parallel)?;
        let mini = self.mini();
        let among = self.data_parallel();
        divides("batch.mini_batch_sequences", self.sequences(), "sequences of a step", mini)?;
        require(
            mini.is_multiple_of(among),
            batch.mini_batch_sequences.map_or("rollout.prompts", |_| "batch.mini_batch_sequences"),
            format!(
                "gives {mini} sequences, which do not divide among {among} data-parallel ranks"
            ),
        )?;
        let of = "sequences that a rank has of a mini-batch";
        let micro = batch.micro_batch_sequences.unwrap_or(1);
        divides("batch.micro_batch_sequences", mini / among, of, micro)
    }

    fn check_combinations(&self) -> CheckResult {
        let Self { cluster, batch, reward, .. } = self;
        let rewards = [reward.rule.is_some(), reward.model.is_some(), reward.adapter.is_some()];
        let is_cuda = cluster.backend == Backend::Cuda;
        let faults = [
            (self.actor.source.is_none(), "actor.source", "is missing; name a folder or a hub id"),
            (
                is_cuda && !cfg!(feature = "cuda"),
                "cluster.backend",
                "is cuda, but this build has no CUDA; build with `--features cuda`",
            ),
            (
                is_cuda && cluster.gpu_memory.is_none(),
                "cluster.gpu_memory",
                "is missing; on a GPU, say how much of it the run may take",
            ),
            (
                batch.micro_batch_sequences.is_some() && batch.tokens.is_some(),
                "batch.tokens",
                "and `batch.micro_batch_sequences` are both set; keep one",
            ),
            (
                self.run.algorithm == Algorithm::Grpo && self.rollout.samples < 2,
                "rollout.samples",
                "must be at least 2, since GRPO compares the responses to one prompt",
            ),
            (
                rewards.iter().filter(|&&is_set| is_set).count() > 1,
                "reward",
                "has more than one of `rule`, `model` and `adapter`; keep one",
            ),
            (
                reward.adapter.is_some() && !self.actor.has_adapter(),
                "reward.adapter",
                "needs a base that does not change; set `actor.lora_rank` or `actor.adapter`",
            ),
        ];
        faults.into_iter().try_for_each(|(holds, key, problem)| require(!holds, key, problem))
    }
}

impl Trained {
    fn check(&self, table: &str) -> CheckResult {
        let key = |name: &str| format!("{table}.{name}");
        not_negative(&key("lr"), self.lr)?;
        not_negative(&key("weight_decay"), self.weight_decay)?;
        positive(&key("clip"), self.clip)?;
        positive(&key("lora_alpha"), self.lora_alpha.unwrap_or(1.0))?;
        fraction(&key("min_lr_ratio"), self.min_lr_ratio)?;
        let betas = <[f64; 2]>::from(self.betas).iter().all(|beta| (0.0..1.0).contains(beta));
        require(betas, &key("betas"), "must each be at least 0 and below 1")?;
        require(self.lora_rank <= 1 << 12, &key("lora_rank"), "must be at most 4096")?;
        let is_shaped = self.lora_alpha.is_some() || !self.lora_targets.is_empty();
        let problem = "is 0, so `lora_alpha` and `lora_targets` have no new adapter to describe";
        require(self.lora_rank > 0 || !is_shaped, &key("lora_rank"), problem)?;
        let problem = "brings its own rank; remove `lora_rank`";
        require(self.adapter.is_none() || self.lora_rank == 0, &key("adapter"), problem)
    }
}

/// An error about the dotted `key`, whose `problem` reads on from its name.
pub(crate) fn refusal(key: &str, problem: impl AsRef<str>) -> JobError {
    let place = key.split('.').fold(Key::default(), |key, name| key.name(name));
    JobError::new(format!("`{key}` {}", problem.as_ref())).at(place)
}

fn require(holds: bool, key: &str, problem: impl AsRef<str>) -> CheckResult {
    if holds { Ok(()) } else { Err(refusal(key, problem)) }
}

fn positive(key: &str, number: f64) -> CheckResult {
    require(number > 0.0 && number.is_finite(), key, "must be a number above 0")
}

fn not_negative(key: &str, number: f64) -> CheckResult {
    require(number >= 0.0 && number.is_finite(), key, "must be a number from 0 up")
}

fn fraction(key: &str, number: f64) -> CheckResult {
    require((0.0..=1.0).contains(&number), key, "must be from 0 to 1")
}

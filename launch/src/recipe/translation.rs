//! What a recipe makes of a launch: a job file, and what ties its parts to the launch's own keys.

use shardlock_check::{Finding, Verdict};
use shardlock_core::{Divided, Facts, ModelId, Rule};
use shardlock_job::Section;
use shardlock_job::file::{JobFile, ScheduleTable};

use super::keys::UsedSetting;
use super::steps::{Step, Steps};
use super::tunables::{Override, TunableKey};

/// A launch as one release would run it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Translation {
    pub file: JobFile,
    /// The file's `init`, as the recipe wrote it.
    pub init: Steps,
    /// The file's `step`, as the recipe wrote it.
    pub step: Steps,
    /// For each model, the key that decides among how many ranks its heads and shards are divided.
    pub parallel_keys: Vec<(ModelId, String)>,
    pub faults: Vec<Fault>,
    pub tunables: Vec<TunableKey>,
    /// Changes that are known to cure a breach of a rule.
    pub cures: Vec<(Rule, Override)>,
    /// Every setting that the recipe read.
    pub used: Vec<UsedSetting>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
    /// The tokens of the longest sequence.
    pub longest: u64,
    pub padding: Option<Padding>,
    /// What bounds a micro-batch of the update, if a budget of tokens does.
    pub token_budget: Option<TokenBudget>,
    pub step_size: StepSize,
    /// Left out where a launcher decides how many processes there are.
    pub cluster_keys: Option<ClusterKeys>,
    /// The GPUs that those keys leave out, because other roles have them.
    pub gpus_apart: u32,
    /// The keys of the roles that must be laid out as those say.
    pub matching_cluster_keys: Vec<ClusterKeys>,
    /// The keys of the number of engines and of each one's GPUs, where they must fill those GPUs.
    pub filling_engine_keys: Option<(&'static str, &'static str)>,
    /// Counts that, times the number of GPUs, give the size of a batch.
    pub counts_per_gpu: Vec<&'static str>,
    /// The launch lacks a key that this release demands, so it is probably for another.
    pub is_for_another_release: bool,
    /// The trainer takes no arguments, so a fix is an edit of its file.
    pub reads_only_its_file: bool,
    /// A file of settings that is not on this machine. Nothing is certain without it.
    pub unseen_file: Option<String>,
    /// What would tell whether gradients are reduced late, where the release leaves that open.
    pub settles_deferral: Option<String>,
}

/// The most tokens that one micro-batch may have.
#[derive(Clone, Debug)]
pub(crate) struct TokenBudget {
    pub key: String,
    pub tokens: u64,
}

/// The work of one step, for an estimate of its time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepSize {
    /// Over all GPUs.
    pub sequences: u64,
    /// How often each of them is trained on.
    pub epochs: u64,
}

/// The launch's own keys for the size of its cluster.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterKeys {
    pub nodes: &'static str,
    pub gpus_each: &'static str,
}

/// Every sequence is padded to the longest prompt and the longest response together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Padding {
    pub prompt_tokens: u64,
    /// The key of the longest response.
    pub response_key: &'static str,
}

/// Settings that the framework itself would stop at.
#[derive(Clone, Debug)]
pub struct Fault {
    /// The rule that they break.
    pub rule: Rule,
    /// How they break it.
    pub message: String,
    /// The setting to change.
    pub setting: UsedSetting,
    /// False if the run may escape it, as when its sequences are short.
    pub certain: bool,
    /// `None` if the setting is a variable.
    pub(crate) fix: Option<Override>,
}

impl Translation {
    /// Every step, in the order of the job file.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.init.by_position().into_iter().chain(self.step.by_position()).flatten()
    }

    /// The best verdict that its faults allow.
    pub(crate) fn verdict_of_faults(&self) -> Verdict {
        let verdict = |fault: &Fault| if fault.certain { Verdict::Fails } else { Verdict::AtRisk };
        self.faults.iter().map(verdict).max().unwrap_or(Verdict::Ok)
    }

    /// The setting behind a finding of this job's check.
    pub(crate) fn cause(&self, finding: &Finding) -> Option<&UsedSetting> {
        let key = match (finding.violation.facts, finding.violation.part) {
            (Facts::Division(division), Some(part)) if division.what != Divided::Sequences => {
                let (_, key) = self.parallel_keys.iter().find(|(model, _)| *model == part.model)?;
                key
            }
            _ => {
                let steps = match Section::of_step(finding.mark.step) {
                    Section::Init => &self.init,
                    Section::Step => &self.step,
                };
                let step = steps.by_position().get(finding.mark.at).copied().flatten()?;
                step.key.as_ref()?
            }
        };
        self.used.iter().find(|setting| setting.key == *key)
    }

    /// The job file, with a comment wherever its moves begin to come from another upstream function.
    pub(crate) fn cited_job_file(&self) -> String {
        let mut tables = self.file.clone();
        tables.schedule = ScheduleTable::default();
        let mut text = format!("{tables}\n");
        let mut steps = self.steps();
        let mut last_source = None;
        for line in self.file.schedule.to_string().lines() {
            // Each transition is a quoted string on a line of its own.
            if let Some((indent, _)) = line.split_once('"')
                && let Some(step) = steps.next()
            {
                if last_source != Some(step.source) {
                    text += &format!("{indent}# {}\n", step.source);
                }
                last_source = Some(step.source);
            } else {
                last_source = None;
            }
            text += line;
            text.push('\n');
        }
        text
    }
}

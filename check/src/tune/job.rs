//! The settings of a job file as a [`Space`], and the smallest change to one with which it fits.

use shardlock_core::{Bytes, ModelSpec};
use shardlock_job::file::{JobFile, ModelTable, Range};
use shardlock_job::{End, Job, ModelKind};

use super::{ChangeKind, Pick, Score, Search, Space, Tunable};
use crate::{Report, Verdict};

/// Fewer tokens than this train nothing, so a job that needs it does not fit.
const TOKENS_MIN: u64 = 64;
/// How often the number of nodes, or an engine's ranks, may be doubled.
const DOUBLINGS_MAX: u32 = 6;
/// How many other values of a parallel size are tried.
const SIZES_TRIED_MAX: usize = 4;
/// How many GPUs are added one at a time, before whole nodes are.
const SINGLE_GPUS_MAX: u32 = 8;

/// A change to one setting, or two.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adjustment {
    /// In words, as `2048 tokens per micro-batch`.
    pub summary: String,
    /// As `KEY=VALUE` arguments.
    pub overrides: Vec<String>,
    /// The verdict with it made.
    pub verdict: Verdict,
}

/// For each setting that can help, the value nearest to the job's own with which `judge` gives
/// `ok`; or, where none does and the job `fails` now, `at-risk`. Where no one setting is enough, an
/// engine that exceeds its share is widened as well.
pub fn adjustments(
    job: &Job,
    now: Verdict,
    judge: impl Fn(&Job) -> Option<Report>,
) -> Vec<Adjustment> {
    let alone = single_changes(job, now, &judge);
    if !alone.is_empty() {
        return alone;
    }
    let Some((wider, widening)) = widen_engine(job) else { return Vec::new() };
    let mut changes = single_changes(&wider, now, &judge);
    for change in &mut changes {
        change.summary = format!("{} and {}", widening.summary(), change.summary);
        change.overrides.splice(0..0, widening.apply(&mut job.file.clone()));
    }
    changes
}

type Judge<'a> = &'a dyn Fn(&Job) -> Option<Report>;

/// One change of each kind at most, for the best verdict that any of them reaches.
fn single_changes(job: &Job, now: Verdict, judge: Judge<'_>) -> Vec<Adjustment> {
    let space = JobSpace::new(job, judge);
    let search = Search::new(&space);
    let kinds = [ChangeKind::Batch, ChangeKind::Fraction, ChangeKind::Cluster, ChangeKind::Layout];
    for goal in [Verdict::Ok, Verdict::AtRisk].into_iter().filter(|goal| *goal < now) {
        let adjustment = |kind| {
            let pick = search.nearest_of_kind(kind, &[], goal)?;
            let change = space.change(pick)?;
            Some(Adjustment {
                summary: change.summary(),
                overrides: change.apply(&mut job.file.clone()),
                verdict: search.verdict_within(&[pick], goal)?,
            })
        };
        let found: Vec<Adjustment> = kinds.into_iter().filter_map(adjustment).collect();
        if !found.is_empty() {
            return found;
        }
    }
    Vec::new()
}

/// The job with an engine that is too large for its share spread over just enough GPUs.
fn widen_engine(job: &Job) -> Option<(Job, Change<'_>)> {
    let (id, engine) = job.spec(End::Low).each_model().find(|(_, model)| exceeds_share(model))?;
    let model = job.models.get(id.index())?.name.as_str();
    (1..=DOUBLINGS_MAX).find_map(|doublings| {
        let size = engine.shards.checked_mul(1 << doublings)?;
        let change = Change::Parallel { model, key: ParallelKey::Tensor, size };
        let wider = job.with(|file| drop(change.apply(file))).ok()?;
        (!exceeds_share(wider.spec(End::Low).model(id)?)).then_some((wider, change))
    })
}

fn exceeds_share(model: &ModelSpec) -> bool {
    model.share.is_some_and(|share| model.sizes.weights.shard + model.sizes.kv > share)
}

struct JobSpace<'a> {
    job: &'a Job,
    judge: Judge<'a>,
    settings: Vec<Setting<'a>>,
}

/// A setting of a job file, and what its choices stand for.
enum Setting<'a> {
    /// Multiples of [`TOKENS_MIN`], from `choices` times that downwards.
    Tokens { choices: usize },
    /// Percents, from 100 downwards.
    Fraction { model: &'a str },
    /// Whole nodes, where the job now takes up `now`.
    Nodes { now: u32, gpus_each: u32 },
    /// These changes, which are tried in order.
    Listed { kind: ChangeKind, changes: Vec<Change<'a>> },
}

impl<'a> JobSpace<'a> {
    fn new(job: &'a Job, judge: Judge<'a>) -> Self {
        let mut settings = Vec::new();
        let mut most_tokens = 0;
        for model in &job.models {
            match &model.kind {
                ModelKind::Trainer { settings: Range { high, .. }, .. } => {
                    most_tokens = most_tokens.max(high.backward_tokens).max(high.forward_tokens);
                }
                ModelKind::Engine(_) => settings.push(Setting::Fraction { model: &model.name }),
            }
        }
        let below_most = most_tokens.saturating_sub(1) / TOKENS_MIN;
        settings.push(Setting::Tokens { choices: below_most.try_into().unwrap_or(usize::MAX) });

        // GPU by GPU within a node, and by whole nodes beyond it.
        let gpus = job.file.cluster.gpus;
        let gpus_each = job.file.cluster.gpus_per_node.unwrap_or(8).max(1);
        let within_node =
            gpus.saturating_add(1)..=gpus_each.min(gpus.saturating_add(SINGLE_GPUS_MAX));
        let changes = within_node.map(Change::Gpus).collect();
        settings.push(Setting::Listed { kind: ChangeKind::Cluster, changes });
        settings.push(Setting::Nodes { now: gpus.div_ceil(gpus_each), gpus_each });

        for ((model, table), spec) in job.file.models.iter().zip(&job.spec(End::Low).models) {
            for key in [ParallelKey::Tensor, ParallelKey::Sequence, ParallelKey::Shards] {
                let default = (spec.is_engine() && key == ParallelKey::Tensor).then_some(1);
                let Some(now) = key.field(&mut table.clone()).or(default) else { continue };
                let sizes = nearest_divisors(gpus, now).into_iter();
                let changes = sizes.map(|size| Change::Parallel { model, key, size }).collect();
                settings.push(Setting::Listed { kind: ChangeKind::Layout, changes });
            }
        }
        Self { job, judge, settings }
    }

    fn change(&self, Pick { tunable, choice }: Pick) -> Option<Change<'a>> {
        Some(match *self.settings.get(tunable)? {
            Setting::Tokens { choices } => {
                Change::Tokens(choices.checked_sub(choice)? as u64 * TOKENS_MIN)
            }
            Setting::Fraction { model } => {
                Change::Fraction { model, percent: 100_u8.checked_sub(choice.try_into().ok()?)? }
            }
            Setting::Nodes { gpus_each, .. } => {
                Change::Gpus(gpus_each.checked_mul(choice.try_into().ok()?)?)
            }
            Setting::Listed { ref changes, .. } => *changes.get(choice)?,
        })
    }
}

impl Space for JobSpace<'_> {
    fn tunables(&self) -> Vec<Tunable> {
        let tunable = |setting: &Setting<'_>| match *setting {
            Setting::Tokens { choices } => Tunable::batch(choices),
            Setting::Fraction { .. } => Tunable::fraction(100),
            Setting::Nodes { now, .. } => {
                Tunable::nodes(now as usize, (now as usize).saturating_mul(1 << DOUBLINGS_MAX))
            }
            Setting::Listed { kind, ref changes } => {
                Tunable::listed(kind, changes.len(), (0..changes.len()).collect())
            }
        };
        self.settings.iter().map(tunable).collect()
    }

    fn score(&self, picks: &[Pick], _goal: Verdict) -> Option<Score> {
        let changes: Vec<Change<'_>> =
            picks.iter().map(|pick| self.change(*pick)).collect::<Option<_>>()?;
        let mut edits = 0;
        let changed = self.job.with(|file| {
            for change in &changes {
                edits += change.apply(file).len();
            }
        });
        let report = (self.judge)(&changed.ok()?)?;
        // A job file has no headroom beyond its floors.
        Some(Score { edits, ..Score::of(&report, End::High, Bytes::MAX) })
    }
}

/// The divisors of `gpus` that are nearest to `now`, nearest first.
fn nearest_divisors(gpus: u32, now: u32) -> Vec<u32> {
    let mut sizes: Vec<u32> =
        (1..=gpus).filter(|&size| gpus.is_multiple_of(size) && size != now).collect();
    sizes.sort_by_key(|size| size.abs_diff(now));
    sizes.truncate(SIZES_TRIED_MAX);
    sizes
}

/// One change to a job file.
#[derive(Clone, Copy)]
enum Change<'a> {
    /// No micro-batch has more tokens than this.
    Tokens(u64),
    Fraction {
        model: &'a str,
        percent: u8,
    },
    Gpus(u32),
    Parallel {
        model: &'a str,
        key: ParallelKey,
        size: u32,
    },
}

impl Change<'_> {
    fn summary(self) -> String {
        match self {
            Self::Tokens(most) => format!("{most} tokens per micro-batch"),
            Self::Fraction { model, percent } => {
                format!("a memory fraction of {:.2} for `{model}`", f64::from(percent) / 100.0)
            }
            Self::Gpus(gpus) => format!("{gpus} GPUs"),
            Self::Parallel { model, key, size } => {
                format!("`{} = {size}` for `{model}`", key.name())
            }
        }
    }

    /// Makes the change, and returns it as `KEY=VALUE` arguments.
    fn apply(self, file: &mut JobFile) -> Vec<String> {
        match self {
            Self::Tokens(most) => limit_tokens(file, most),
            Self::Fraction { model, percent } => {
                let fraction = f64::from(percent) / 100.0;
                if let Some(table) = file.models.get_mut(model) {
                    table.memory_fraction = Some(fraction);
                }
                vec![format!("models.{model}.memory_fraction={fraction:?}")]
            }
            Self::Gpus(gpus) => {
                file.cluster.gpus = gpus;
                vec![format!("cluster.gpus={gpus}")]
            }
            Self::Parallel { model, key, size } => {
                if let Some(table) = file.models.get_mut(model) {
                    *key.field(table) = Some(size);
                }
                vec![format!("models.{model}.{}={size}", key.name())]
            }
        }
    }
}

/// A key that counts the ranks among which something of a model is divided.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ParallelKey {
    Tensor,
    Sequence,
    Shards,
}

impl ParallelKey {
    fn name(self) -> &'static str {
        match self {
            Self::Tensor => "tensor_parallel",
            Self::Sequence => "sequence_parallel",
            Self::Shards => "shards",
        }
    }

    fn field(self, table: &mut ModelTable) -> &mut Option<u32> {
        match self {
            Self::Tensor => &mut table.tensor_parallel,
            Self::Sequence => &mut table.sequence_parallel,
            Self::Shards => &mut table.shards,
        }
    }
}

/// Lowers every count of tokens that is above `most`.
fn limit_tokens(file: &mut JobFile, most: u64) -> Vec<String> {
    let mut overrides = Vec::new();
    let mut limit = |key: String, tokens: &mut Option<Range<u64>>| {
        if let Some(range) = tokens.as_mut().filter(|range| range.high > most) {
            *range = Range { low: range.low.min(most), high: most };
            overrides.push(if range.low == most {
                format!("{key}={most}")
            } else {
                format!("{key}=[{},{most}]", range.low)
            });
        }
    };
    file.batch.tokens.get_or_insert(Job::DEFAULT_TOKENS.into());
    limit("batch.tokens".to_owned(), &mut file.batch.tokens);
    limit("batch.forward_tokens".to_owned(), &mut file.batch.forward_tokens);
    for (name, table) in &mut file.models {
        limit(format!("models.{name}.tokens"), &mut table.tokens);
        limit(format!("models.{name}.forward_tokens"), &mut table.forward_tokens);
    }
    overrides
}

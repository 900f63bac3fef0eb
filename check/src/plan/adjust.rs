//! The smallest change to one setting with which a job fits.

use shardlock_core::{ModelSpec, Rule};
use shardlock_job::file::{JobFile, ModelTable, Range};
use shardlock_job::{End, Job, ModelKind};

use crate::arithmetic::bisect;
use crate::{Report, Verdict};

/// Fewer tokens than this train nothing, so a job that needs it does not fit.
const TOKENS_MIN: u64 = 64;
/// How far the number of GPUs is raised.
const DOUBLINGS_MAX: usize = 6;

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
    let single = |job: &Job| {
        let goals = [Verdict::Ok, Verdict::AtRisk].into_iter().filter(|&goal| goal < now);
        let mut found = goals.map(|goal| {
            let trial = Trial { job, judge: &judge, goal };
            [trial.tokens(), trial.fraction(), trial.gpus(), trial.ranks()]
                .into_iter()
                .flatten()
                .collect()
        });
        found.find(|found: &Vec<_>| !found.is_empty())
    };
    let double = || {
        let (wider, name, size) = widened(job)?;
        let with_width = |mut change: Adjustment| {
            change.summary =
                format!("`tensor_parallel = {size}` for `{name}` and {}", change.summary);
            change.overrides.insert(0, format!("models.{name}.tensor_parallel={size}"));
            change
        };
        Some(single(&wider)?.into_iter().map(with_width).collect())
    };
    single(job).or_else(double).unwrap_or_default()
}

/// The job with an engine that is too large for its share spread over just enough cards.
fn widened(job: &Job) -> Option<(Job, &str, u32)> {
    let (id, engine) = job.spec(End::Low).each_model().find(|(_, model)| exceeds_share(model))?;
    let name = job.models.get(id.index())?.name.as_str();
    let sizes =
        (1..=DOUBLINGS_MAX).filter_map(|doublings| engine.shards.checked_mul(1 << doublings));
    sizes.into_iter().find_map(|size| {
        let set = |table: &mut ModelTable| table.tensor_parallel = Some(size);
        let wider = job.with(|file| file.models.get_mut(name).into_iter().for_each(set)).ok()?;
        (!exceeds_share(wider.spec(End::Low).model(id)?)).then_some((wider, name, size))
    })
}

fn exceeds_share(model: &ModelSpec) -> bool {
    model.share.is_some_and(|share| model.sizes.weights.shard + model.sizes.kv > share)
}

struct Trial<'a> {
    job: &'a Job,
    judge: &'a dyn Fn(&Job) -> Option<Report>,
    goal: Verdict,
}

/// Makes a change, and returns it as overrides.
type Change<'a> = &'a dyn Fn(&mut JobFile) -> Vec<String>;

impl Trial<'_> {
    fn report(&self, change: Change<'_>) -> Option<Report> {
        (self.judge)(&self.job.with(|file| drop(change(file))).ok()?)
    }

    fn passes(&self, change: Change<'_>) -> bool {
        self.report(change).is_some_and(|report| report.verdict <= self.goal)
    }

    fn offer(&self, summary: String, change: Change<'_>) -> Option<Adjustment> {
        let verdict = Some(self.report(change)?.verdict).filter(|&verdict| verdict <= self.goal)?;
        Some(Adjustment { summary, overrides: change(&mut self.job.file.clone()), verdict })
    }

    fn tokens(&self) -> Option<Adjustment> {
        let most = self.job.models.iter().filter_map(|model| match &model.kind {
            ModelKind::Trainer { settings, .. } => {
                Some(settings.high.backward_tokens.max(settings.high.forward_tokens))
            }
            ModelKind::Engine(_) => None,
        });
        let passes = |units: u64| self.passes(&|file| limit_tokens(file, units * TOKENS_MIN));
        let too_many = most.max()?.div_ceil(TOKENS_MIN);
        let tokens = passes(1).then(|| bisect(1, too_many, passes))? * TOKENS_MIN;
        self.offer(format!("{tokens} tokens per micro-batch"), &|file| limit_tokens(file, tokens))
    }

    fn fraction(&self) -> Option<Adjustment> {
        let engines = self.job.models.iter().zip(&self.job.spec(End::Low).models);
        engines.into_iter().find_map(|(model, spec)| {
            let ModelKind::Engine(settings) = &model.kind else { return None };
            let set = |percent: u64| {
                move |file: &mut JobFile| {
                    let fraction = percent as f64 / 100.0;
                    file.models
                        .get_mut(&model.name)
                        .into_iter()
                        .for_each(|t| t.memory_fraction = Some(fraction));
                    vec![format!("models.{}.memory_fraction={fraction:?}", model.name)]
                }
            };
            // Too small a share fails as well, and is the only budget finding that blames a part.
            let is_starved = |report: &Report| {
                report
                    .findings
                    .iter()
                    .any(|f| f.violation.rule == Rule::GpuOverBudget && f.violation.part.is_some())
            };
            let now = (settings.memory_fraction * 100.0).ceil() as u64;
            let percent = if exceeds_share(spec) {
                bisect(100, now.saturating_sub(1), |percent| {
                    self.report(&set(percent)).is_some_and(|r| !is_starved(&r))
                })
            } else {
                bisect(0, now, |percent| {
                    self.report(&set(percent))
                        .is_some_and(|r| r.verdict <= self.goal || is_starved(&r))
                })
            };
            self.offer(
                format!("a memory fraction of {:.2} for `{}`", percent as f64 / 100.0, model.name),
                &set(percent),
            )
        })
    }

    fn gpus(&self) -> Option<Adjustment> {
        let cluster = &self.job.file.cluster;
        let (now, node) = (u64::from(cluster.gpus), u64::from(cluster.gpus_per_node.unwrap_or(8)));
        let set = |gpus: u64| {
            move |file: &mut JobFile| {
                file.cluster.gpus = u32::try_from(gpus).unwrap_or(u32::MAX);
                vec![format!("cluster.gpus={gpus}")]
            }
        };
        // Card by card within a node, and by whole nodes beyond it.
        let passes = |gpus| self.passes(&set(gpus));
        let gpus = (now + 1..=node.min(now + 8)).find(|&gpus| passes(gpus)).or_else(|| {
            let counts = (1..=DOUBLINGS_MAX).map(|doublings| now.div_ceil(node) << doublings);
            let enough = counts.into_iter().find(|nodes| passes(nodes * node))?;
            Some(bisect(enough, enough / 2, |nodes| passes(nodes * node)) * node)
        })?;
        self.offer(format!("{gpus} GPUs"), &set(gpus))
    }

    /// The nearest parallel size that divides, or that makes an engine's slice small enough.
    fn ranks(&self) -> Option<Adjustment> {
        type Field = fn(&mut ModelTable) -> &mut Option<u32>;
        let keys: [(&str, Field); 3] = [
            ("tensor_parallel", |table| &mut table.tensor_parallel),
            ("sequence_parallel", |table| &mut table.sequence_parallel),
            ("shards", |table| &mut table.shards),
        ];
        let gpus = self.job.file.cluster.gpus;
        let models = self.job.file.models.iter().zip(&self.job.spec(End::Low).models);
        let mut settings = models.flat_map(|model| keys.map(|key| (model, key)));
        settings.find_map(|(((name, table), spec), (key, field))| {
            let default = (spec.is_engine() && key == "tensor_parallel").then_some(1);
            let now = field(&mut table.clone()).or(default)?;
            let mut sizes: Vec<u32> =
                (1..=gpus).filter(|&size| gpus.is_multiple_of(size) && size != now).collect();
            sizes.sort_by_key(|size| size.abs_diff(now));
            sizes.into_iter().take(4).find_map(|size| {
                self.offer(format!("`{key} = {size}` for `{name}`"), &|file| {
                    file.models
                        .get_mut(name)
                        .into_iter()
                        .for_each(|table| *field(table) = Some(size));
                    vec![format!("models.{name}.{key}={size}")]
                })
            })
        })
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

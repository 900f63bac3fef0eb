//! The layout search on a job file.

use std::rc::Rc;

use shardlock_core::{Bytes, ModelId, Rule};
use shardlock_job::file::Range;
use shardlock_job::{End, Job};

use super::queue::layout_of;
use super::{Choice, Goal, Subject, Timer, Trial, Workload, search, set_layout};
use crate::{Plan, Report, Verdict, check, eager, plan};

/// The GPUs of a node, unless a job has several nodes of another size.
const NODE: u32 = 8;
/// Every number of nodes up to this one is tried, and from there on the multiples of its half.
const SINGLE_NODES_MAX: u32 = 16;
const NODES_MAX: u32 = 128;
/// The micro-batches for each stage in a step of a job that does not say.
const ROUNDS: u32 = 4;

/// A number of nodes, and the GPUs of each.
#[derive(Clone, Copy, Debug)]
pub struct ClusterSize {
    /// The nodes.
    pub nodes: u32,
    /// The GPUs of one.
    pub gpus_each: u32,
}

impl ClusterSize {
    /// All of its GPUs.
    pub fn gpus(self) -> u32 {
        self.nodes.saturating_mul(self.gpus_each)
    }
}

/// The clusters to try for a job that now has `gpus` in nodes of `per_node`, smallest first.
pub fn cluster_sizes(gpus: u32, per_node: Option<u32>) -> impl Iterator<Item = ClusterSize> {
    let gpus_each = per_node.filter(|each| *each < gpus || *each > NODE).unwrap_or(NODE);
    let is_tried = |n: &u32| *n <= SINGLE_NODES_MAX || n.is_multiple_of(SINGLE_NODES_MAX / 2);
    let several = (2..=NODES_MAX).filter(is_tried);
    let one = (1..=gpus_each).map(|gpus_each| ClusterSize { nodes: 1, gpus_each });
    one.chain(several.map(move |nodes| ClusterSize { nodes, gpus_each }))
}

/// A job with a layout that fits, and its plan.
pub struct LaidOut {
    /// The job, with the changes made.
    pub job: Job,
    /// Its plan.
    pub plan: Plan,
    /// The changes, as `KEY=VALUE` arguments. There are none if its own layout does best.
    pub overrides: Vec<String>,
    /// The time of the first trained model's work, over that under the job's own layout and GPUs.
    pub relative_time: f64,
}

/// The plan for a job under Megatron: with its own layout if that is ok, or else with the quickest
/// that is. Where none is, the same for the low end. `None` if nothing fits, or Megatron trains
/// nothing.
pub fn lay_out(job: &Job) -> Option<LaidOut> {
    let subject = JobSubject { written: job, job };
    [End::High, End::Low].into_iter().find_map(|end| subject.search(end))
}

/// The same on the fewest GPUs, with a step of as many tokens as before.
pub fn fewest_gpus(written: &Job) -> Option<LaidOut> {
    let cluster = &written.file.cluster;
    [End::High, End::Low].into_iter().find_map(|end| {
        cluster_sizes(cluster.gpus, cluster.gpus_per_node).find_map(|size| {
            let job = written.with(|file| file.cluster.gpus = size.gpus()).ok()?;
            JobSubject { written, job: &job }.search(end)
        })
    })
}

/// Whether Megatron trains any model of `job`, so that it has a layout to search.
pub fn is_searched(job: &Job) -> bool {
    !groups(job).is_empty()
}

/// Each model that Megatron trains, with the frozen ones of its shape on its GPUs.
fn groups(job: &Job) -> Vec<Vec<ModelId>> {
    let models = || job.spec(End::Low).each_model().zip(&job.models);
    let mut groups: Vec<(_, Vec<ModelId>)> = Vec::new();
    for is_trained in [true, false] {
        for ((id, spec), model) in models().filter(|(_, model)| model.megatron.is_some()) {
            let kind = (spec.pool, model.architecture.dimensions);
            if spec.role.is_trained() != is_trained {
                continue;
            }
            match groups.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, group)) => group.push(id),
                None if is_trained => groups.push((kind, vec![id])),
                None => {}
            }
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

struct JobSubject<'a> {
    /// The job as the user gave it.
    written: &'a Job,
    /// The same, perhaps on another number of GPUs.
    job: &'a Job,
}

impl JobSubject<'_> {
    fn search(&self, end: End) -> Option<LaidOut> {
        let groups = groups(self.written);
        search(self, &groups, self.workload()?.1, Goal { end, headroom: Bytes::ZERO }, true)
    }

    /// The first trained model, and one step of it: a pass for each model of its group, and an
    /// update. A job file gives no lengths, so a micro-batch counts as its sequences, or as one.
    fn workload(&self) -> Option<(ModelId, Workload)> {
        let group = groups(self.written).into_iter().next()?;
        let id = *group.first()?;
        let (config, settings) = layout_of(self.written, id, End::High)?;
        let micro_batches = config.micro_batches.unwrap_or(config.pp.saturating_mul(ROUNDS));
        let tokens = settings.backward_tokens as f64;
        let sequences = self.written.file.batch.micro_batch_sequences.unwrap_or(1);
        let work = Workload {
            tokens: tokens * f64::from(micro_batches) * f64::from(config.data_parallel()),
            length: tokens / f64::from(sequences.max(1)),
            forwards: group.len() as f64,
            epochs: 1.0,
            optimizer_steps: 1.0,
        };
        Some((id, work))
    }

    fn changed(&self, choices: &[Choice]) -> Option<Job> {
        let laid_out = self.job.with(|file| {
            for choice in choices {
                set_layout(file, self.job, choice);
            }
        });
        let laid_out = laid_out.ok()?;
        let counts = self.micro_batches(&laid_out);
        if counts.is_empty() {
            return Some(laid_out);
        }
        let recounted = laid_out.with(|file| {
            for (name, count) in counts {
                if let Some(table) = file.models.get_mut(name) {
                    table.megatron.get_or_insert_default().micro_batches = Some(count);
                }
            }
        });
        recounted.ok()
    }

    /// Fewer data-parallel ranks each take more micro-batches, which a pipeline then has in flight.
    fn micro_batches(&self, changed: &Job) -> Vec<(&str, Range<u32>)> {
        let mut counts = Vec::new();
        for (before, after) in self.written.models.iter().zip(&changed.models) {
            let (Some(own), Some(new)) = (&before.megatron, &after.megatron) else { continue };
            let (Some(low), Some(high)) = (own.low.micro_batches, own.high.micro_batches) else {
                continue;
            };
            let (from, to) = (own.high.data_parallel(), new.high.data_parallel());
            if from != to {
                let [low, high] = [low, high].map(|it| it.saturating_mul(from).div_ceil(to));
                counts.push((before.name.as_str(), Range { low, high }));
            }
        }
        counts
    }

    fn overrides(&self, changed: &Job) -> Vec<String> {
        let mut overrides = Vec::new();
        let gpus = changed.file.cluster.gpus;
        if gpus != self.written.file.cluster.gpus {
            overrides.push(format!("cluster.gpus={gpus}"));
        }
        for ((name, before), after) in
            self.written.file.models.iter().zip(changed.file.models.values())
        {
            let Some(table) = &after.megatron else { continue };
            let before = before.megatron.clone().unwrap_or_default();
            overrides.extend(table.assignments(&format!("models.{name}.megatron"), &before));
        }
        overrides
    }

    fn relative_time(&self, changed: &Job) -> Option<f64> {
        let (id, work) = self.workload()?;
        let seconds = |job: &Job| {
            let (config, settings) = layout_of(job, id, End::High)?;
            Some(
                Timer::new(job, job.models.get(id.index())?).time(&config, &settings, work).total(),
            )
        };
        Some(seconds(changed)? / seconds(self.written)?.max(f64::MIN_POSITIVE))
    }
}

/// The check of the schedule that takes least of a GPU: the job's own where that is ok, or where it
/// has moves that offloading after every use cannot stand in for.
fn leanest(job: &Job) -> Option<Report> {
    let own = job.schedule.as_ref().and_then(|schedule| check(job, schedule).ok());
    if own.as_ref().is_some_and(|own| own.verdict == Verdict::Ok) {
        return own;
    }
    let only_overflows = |report: &Report| {
        let mut rules = report.findings.iter().map(|finding| finding.violation.rule);
        rules.all(|rule| matches!(rule, Rule::GpuOverBudget | Rule::HostOverBudget))
    };
    match eager(job).ok().map(|plan| plan.report) {
        Some(eager) if only_overflows(&eager) || own.is_none() => Some(eager),
        _ => own,
    }
}

impl Subject for JobSubject<'_> {
    type Plan = LaidOut;

    fn try_out(&self, choices: &[Choice]) -> Option<Trial> {
        let job = self.changed(choices)?;
        let report = leanest(&job)?;
        Some(Trial { checked: Rc::new((job, report)), is_indivisible: false })
    }

    fn plan(&self, choices: &[Choice], goal: Goal) -> Option<LaidOut> {
        let job = self.changed(choices)?;
        let reaches = |plan: &Plan| plan.report.verdict <= goal.verdict();
        // The scheduler plans for one stage at a time, and can miss what suits them all.
        let plan = plan(&job).ok().filter(reaches).or_else(|| eager(&job).ok().filter(reaches))?;
        let relative_time = self.relative_time(&job)?;
        Some(LaidOut { overrides: self.overrides(&job), relative_time, job, plan })
    }
}

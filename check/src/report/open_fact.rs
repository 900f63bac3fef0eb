//! Which one fact would settle a verdict of at-risk.
//!
//! The two ends of a job differ in its tokens, in its process floors, and in terms that are only
//! approximate. The job is checked again with its tokens held at each end, which shows what they do.
//! Whatever gap is left between the ends is then split by holder, into floors and terms.
//!
//! Say that an update needs 70 to 95 GiB of 80. With the most tokens it needs 91 to 95, and with the
//! fewest 70 to 74. So the tokens are worth 21 GiB, and can make the job ok or make it fail. The
//! other 4 GiB are floors, which can do neither.

use serde::Serialize;
use shardlock_core::{Bytes, Holder, Phase, PoolId};
use shardlock_job::file::{JobFile, Memory, Range};
use shardlock_job::{End, Job, Term};

use super::overflow::capacity;
use crate::{Peak, PeakHolder, Report, Verdict};

/// What is not known about a job that is at risk, and how to find it out.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpenFact {
    /// Its kind.
    pub fact: Fact,
    /// For an approximate term, its name.
    pub term: Option<String>,
    /// What it is, and how much it decides.
    pub message: String,
    /// How to supply it.
    pub supply: String,
    /// Whether it alone can make the verdict `ok` or `fails`. If no fact can, this one does most.
    pub suffices: bool,
}

/// A kind of [`OpenFact`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fact {
    /// The lengths of sequences, or the tokens in a micro-batch.
    Lengths,
    /// The version of the framework or of its engine.
    Version,
    /// What each process holds on a GPU without any tensor.
    Floors,
    /// The size of a term that is only approximate.
    Term,
    /// The rest of a journal that is cut short.
    Journal,
}

impl OpenFact {
    #[doc(hidden)]
    pub fn new(fact: Fact, message: String, supply: String, suffices: bool) -> Self {
        Self { fact, term: None, message, supply, suffices }
    }

    pub(super) fn rest_of_journal() -> Self {
        let message = "what the run did after its journal breaks off".to_owned();
        Self::new(Fact::Journal, message, "replay a whole copy of that journal".to_owned(), true)
    }
}

/// One reason for which the ends of a job differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The tokens in a micro-batch.
    Tokens,
    /// The floors of all processes.
    Floors,
    /// A holder that is larger at the high end, with the same tokens.
    Holder(PeakHolder),
}

/// A [`Source`], with what knowing it would do.
#[derive(Clone, Copy, Debug)]
pub struct Doubt {
    /// What is not known.
    pub source: Source,
    /// How far it moves the peak that is most over its budget.
    pub swing: Bytes,
    /// At its least, the job is ok.
    pub can_pass: bool,
    /// At its most, the job fails.
    pub can_fail: bool,
}

/// The doubt that can settle the verdict and moves the peak most, or else the one that moves it most.
pub fn widest(doubts: impl IntoIterator<Item = Doubt>) -> Option<Doubt> {
    doubts.into_iter().max_by_key(|doubt| (doubt.suffices(), doubt.swing))
}

/// The doubts about a job whose `report` is at-risk. `judge` checks a variant of the job.
pub fn doubts(job: &Job, report: &Report, judge: impl Fn(&Job) -> Option<Report>) -> Vec<Doubt> {
    let judge_with = |change: &dyn Fn(&mut JobFile)| judge(&job.with(change).ok()?);
    let mut doubts = Vec::new();
    let mut held = None;
    if !open_token_keys(&job.file).is_empty() {
        let fewest = judge_with(&|file| hold_tokens(file, End::Low));
        held = fewest.zip(judge_with(&|file| hold_tokens(file, End::High)));
    }
    let (fewest, most) = held.as_ref().map_or((report, report), |(fewest, most)| (fewest, most));
    if held.is_some() {
        doubts.push(Doubt::between(Source::Tokens, job, report, fewest, most));
    }

    let has_room_in_shares = report.findings.iter().all(|it| !it.violation.exceeds_engine_share());
    let (at_fewest, at_most) = (budgets(job, fewest), budgets(job, most));
    let Some(worst) = at_most.iter().filter(|it| it.is_over()).max_by_key(|it| it.excess()) else {
        doubts.push(of_engine_share(job, judge_with));
        return doubts;
    };
    for source in at_most.iter().filter(|it| it.is_over()).flat_map(Budget::sources) {
        if doubts.iter().any(|known| known.source == source) {
            continue;
        }
        let can_pass = has_room_in_shares && at_most.iter().all(|it| it.gap(source) >= it.excess());
        let can_fail = at_fewest.iter().any(|it| it.low.bytes + it.gap(source) > it.capacity);
        doubts.push(Doubt { source, swing: worst.gap(source), can_pass, can_fail });
    }
    doubts
}

/// Where all fits the GPU, the doubt is of an engine's own share. That is charged the engine's
/// activations, and under some engines the trainer's floor.
fn of_engine_share(
    job: &Job,
    judge_with: impl Fn(&dyn Fn(&mut JobFile)) -> Option<Report>,
) -> Doubt {
    // The pool's floor also has what its models leave there, which `cluster.floor` does not.
    let floor = |end| {
        let lasting = job.lasting_terms(end, PoolId(0)).into_iter().map(|(_, bytes)| bytes).sum();
        job.spec(end).pools.first().map_or(Bytes::ZERO, |pool| pool.floor - lasting)
    };
    let verdict_at = |end| {
        let held = judge_with(&|file| file.cluster.floor = Some(Memory(floor(end)).into()));
        held.map(|report| report.verdict)
    };
    let floors = Doubt {
        source: Source::Floors,
        swing: floor(End::High) - floor(End::Low),
        can_pass: verdict_at(End::Low) == Some(Verdict::Ok),
        can_fail: verdict_at(End::High) == Some(Verdict::Fails),
    };
    if floors.suffices() {
        return floors;
    }
    // Neither floor decides, so with either one the activations are all that is left to.
    let engines = job.spec(End::High).models.iter().filter(|model| model.is_engine());
    let swing = engines.map(|engine| engine.costs.generate.working).max().unwrap_or_default();
    Doubt { source: Source::Holder(PeakHolder::Working), swing, can_pass: true, can_fail: true }
}

impl Doubt {
    /// The doubt of a `source` at whose two ends the job gives the reports `least` and `most`.
    pub fn between(
        source: Source,
        job: &Job,
        report: &Report,
        least: &Report,
        most: &Report,
    ) -> Self {
        // How far the ends come together, where the job is most over its budget.
        let worst = budgets(job, report).into_iter().max_by_key(Budget::excess);
        let swing = worst.filter(Budget::is_over).and_then(|worst| {
            let same = |report| budgets(job, report).into_iter().find(|it| it.place == worst.place);
            let lowered = worst.high.bytes - same(least)?.high.bytes;
            Some(lowered.max(same(most)?.low.bytes - worst.low.bytes))
        });
        let can_pass = least.verdict == Verdict::Ok;
        let can_fail = most.verdict == Verdict::Fails;
        Self { source, swing: swing.unwrap_or_default(), can_pass, can_fail }
    }

    /// Whether it alone can settle the verdict.
    pub fn suffices(self) -> bool {
        self.can_pass || self.can_fail
    }

    /// In words. `what` names the fact, and `supply` says how to give it.
    pub fn worded(self, fact: Fact, what: &str, supply: String) -> OpenFact {
        let term = (fact == Fact::Term).then(|| what.to_owned());
        let mut message =
            if term.is_some() { format!("the approximate term `{what}`") } else { what.to_owned() };
        if self.swing > Bytes::ZERO {
            message += &format!(", worth {} of the range", self.swing);
        }
        if self.can_fail && !self.can_pass {
            message += ", though at best some risk remains";
        }
        OpenFact { term, ..OpenFact::new(fact, message, supply, self.suffices()) }
    }

    pub(super) fn in_job_file(self, job: &Job) -> OpenFact {
        let measure = "run it once with SHARDLOCK_GUARD=1 SHARDLOCK_JOURNAL=run, and see the real \
                       peaks with `shardlock replay run`";
        match self.source {
            Source::Tokens => {
                let keys = open_token_keys(&job.file).join("`, `");
                let supply = format!("give one number, or a narrower range, for `{keys}`");
                self.worded(Fact::Lengths, "the tokens in a micro-batch", supply)
            }
            Source::Floors => {
                let supply = "give one size for `cluster.floor`, and for an engine's `floor` in \
                              place of its `own_process` and `cuda_graphs`"
                    .to_owned();
                self.worded(Fact::Floors, "the process floors", supply)
            }
            Source::Holder(holder) => {
                let supply = match key_of(holder) {
                    Some(key) => format!("decide the model's {key}, which leaves it open"),
                    None => measure.to_owned(),
                };
                self.worded(Fact::Term, &holder.name(&job.names), supply)
            }
        }
    }
}

/// The key of a job file that makes a term differ between the ends.
fn key_of(holder: PeakHolder) -> Option<&'static str> {
    let PeakHolder::Buffers(term) = holder else { return None };
    Some(match term {
        Term::Declared => "`extra_forward`, `extra_backward`, `extra_sync` or `extra_generate`",
        Term::UnitGradients => "`may_defer_reduce`",
        Term::StateDictCopy => "`sync_copies_shard`",
        Term::MasterWeights => "`master_stays`",
        Term::TeacherLogits => "`teacher`",
        _ => return None,
    })
}

/// Every count of tokens in a job file, with its key.
fn token_ranges(file: &mut JobFile) -> Vec<(String, &mut Range<u64>)> {
    let mut all = vec![
        ("batch.tokens".to_owned(), &mut file.batch.tokens),
        ("batch.forward_tokens".to_owned(), &mut file.batch.forward_tokens),
    ];
    for (name, model) in &mut file.models {
        all.push((format!("models.{name}.tokens"), &mut model.tokens));
        all.push((format!("models.{name}.forward_tokens"), &mut model.forward_tokens));
        all.push((format!("models.{name}.generate_tokens"), &mut model.generate_tokens));
    }
    all.into_iter().filter_map(|(key, range)| Some((key, range.as_mut()?))).collect()
}

fn open_token_keys(file: &JobFile) -> Vec<String> {
    let mut file = file.clone();
    let open = token_ranges(&mut file).into_iter().filter(|(_, range)| range.low < range.high);
    open.map(|(key, _)| key).collect()
}

fn hold_tokens(file: &mut JobFile, end: End) {
    for (_, range) in token_ranges(file).into_iter().filter(|(_, it)| it.low < it.high) {
        *range = range.at(end).max(1).into();
    }
}

/// The two peaks of a phase on one pool, or of the host, and what they must fit.
struct Budget<'a> {
    /// `None` for the host.
    place: Option<(Phase, PoolId)>,
    low: &'a Peak,
    high: &'a Peak,
    capacity: Bytes,
}

fn budgets<'a>(job: &Job, report: &'a Report) -> Vec<Budget<'a>> {
    let spec = job.spec(End::High);
    let of_gpus = report.high.phases.iter().filter_map(|it| {
        Some(Budget {
            place: Some((it.phase, it.pool)),
            low: report.low.peak_of(it.phase, it.pool).unwrap_or(&it.peak),
            high: &it.peak,
            capacity: capacity(spec, it.pool)?,
        })
    });
    let (low, high) = (&report.low.host, &report.high.host);
    let of_host = spec.host_capacity.map(|capacity| Budget { place: None, low, high, capacity });
    of_gpus.chain(of_host).collect()
}

impl Budget<'_> {
    fn excess(&self) -> Bytes {
        self.high.bytes - self.capacity
    }

    fn is_over(&self) -> bool {
        self.high.bytes > self.capacity
    }

    /// Those that hold more at the high end. A part has one size, so it is among them only where the
    /// ends peak in different transitions, or where an engine sizes it; it counts if nothing else does.
    fn sources(&self) -> Vec<Source> {
        let all = self.high.shares.iter().map(|share| source_of(share.holder));
        let (parts, others): (Vec<_>, Vec<_>) = all
            .filter(|&source| self.gap(source) > Bytes::ZERO)
            .partition(|it| matches!(it, Source::Holder(PeakHolder::Lasting(Holder::Part(_)))));
        if others.is_empty() { parts } else { others }
    }

    /// How much of the gap between the ends is due to `source`.
    fn gap(&self, source: Source) -> Bytes {
        let held = |peak: &Peak| -> Bytes {
            let own = peak.shares.iter().filter(|share| source_of(share.holder) == source);
            own.map(|share| share.bytes).sum()
        };
        (held(self.high) - held(self.low)).min(self.high.bytes - self.low.bytes)
    }
}

fn source_of(holder: PeakHolder) -> Source {
    match holder {
        PeakHolder::Lasting(Holder::Floor | Holder::EngineFloor(_)) => Source::Floors,
        _ => Source::Holder(holder),
    }
}

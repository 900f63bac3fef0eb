//! The report of `replay`, on the journals of one run's ranks.

use serde::Serialize;
use shardlock_core::{Bytes, DecodeError, Violation};

use super::{Diagnosis, JobReport, MeasuredReport, OpenFact, View, step_name};
use crate::replay::{Call, Divergence, Ending, Exhaustion, Recording, Rerun};
use crate::replay::{divergence, groups, replay};
use crate::{Finding, Moment, Report, Verdict};

/// How many journals a sentence names before it counts the rest.
const NAMED_MAX: usize = 3;

/// A recorded run's verdict, and what became of its journals.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ReplayReport {
    /// The findings of all ranks, and the memory of one.
    #[serde(flatten)]
    pub job: JobReport,
    /// Each journal that was given.
    pub journals: Vec<JournalReport>,
    /// The first place where they differ.
    pub divergence: Option<DivergenceReport>,
    /// The times and peaks of the rank whose memory is reported, if it measured any.
    pub measured: Option<MeasuredReport>,
}

/// One rank's journal.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JournalReport {
    /// Where it is.
    pub path: String,
    /// How many transitions the rank asked for.
    pub transitions: usize,
    /// Why it cannot be read to its end.
    pub damage: Option<DamageReport>,
}

/// Damage to a journal.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DamageReport {
    /// What is wrong.
    pub message: String,
    /// How many bytes come before the damage.
    pub valid_bytes: Option<usize>,
}

/// The first call at which ranks differ.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DivergenceReport {
    /// Its number, counted from 1.
    pub call: usize,
    /// The different things that ranks do there.
    pub sides: Vec<SideReport>,
}

/// Ranks that do the same thing where others do not.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SideReport {
    /// The paths of their journals.
    pub journals: Vec<String>,
    /// What they ask for, unless their journals have ended.
    pub transition: Option<String>,
    /// The step that they are in.
    pub step: Option<u64>,
    /// Whether the transition happened.
    pub done: bool,
}

/// The journals of one run, each with its path.
#[derive(Clone, Debug)]
pub struct RecordedRun {
    paths: Vec<String>,
    recordings: Vec<Recording>,
    /// The positions of the journals of each kind of process.
    groups: Vec<Vec<usize>>,
    divergence: Option<Divergence>,
}

/// A [`RecordedRun`] that has been checked again.
#[derive(Clone, Debug)]
pub struct CheckedRun {
    /// The reason for the verdict, in one line.
    pub summary: String,
    /// The timeline of the journal that is shown, up to where the run goes wrong.
    pub moments: Vec<Moment>,
    /// What that journal measured.
    pub measured: Option<MeasuredReport>,
    run: RecordedRun,
    report: Report,
    diagnoses: Vec<Diagnosis>,
    notes: Vec<String>,
}

impl RecordedRun {
    /// `None` if there is no journal.
    pub fn new(journals: Vec<(String, Recording)>) -> Option<Self> {
        let (paths, recordings): (Vec<_>, Vec<_>) = journals.into_iter().unzip();
        let groups = groups(&recordings);
        let divergence = groups.iter().find_map(|group| divergence(&recordings, group));
        (!recordings.is_empty()).then_some(Self { paths, recordings, groups, divergence })
    }

    /// The position of the journal whose memory is reported: that of the rank that goes wrong first,
    /// or else the one that was measured to be fullest.
    pub fn shown(&self) -> usize {
        let breach = self.first_breach().map(|(_, journal)| journal);
        let exhausted = || self.first_exhaustion().map(|(journal, _)| journal);
        // A process that only starts others or serves requests has less to show than a trainer's.
        let fullness = |&journal: &usize| {
            let recording = &self.recordings[journal];
            let held = recording.machine.spec().models.iter().map(|it| it.sizes.weights.shard);
            (recording.gpu_used(), recording.is_observed().then(|| held.sum::<Bytes>()))
        };
        let fullest = || (0..self.recordings.len()).rev().max_by_key(fullness);
        breach.or_else(exhausted).or_else(fullest).unwrap_or(0)
    }

    /// Checks the run. `bytes` are those of the journal that is [`shown`](Self::shown).
    pub fn check(self, bytes: &[u8]) -> Result<CheckedRun, DecodeError> {
        let diverges_at = self.divergence.as_ref().map(|divergence| divergence.at);
        let exhausted_at = self.first_exhaustion().map(|(_, it)| it.calls_before.saturating_sub(1));
        let breach_at = self.first_breach().map(|(call, _)| call);
        let focus = breach_at.or(exhausted_at).or(diverges_at).unwrap_or(0);
        let Rerun { mut report, moments, moves } = replay(bytes, focus)?;
        let measured = MeasuredReport::of(&self.recordings[self.shown()], &report.low, moves);
        let diagnoses = self.diagnoses(&report.findings);
        let (verdict, summary) = self.verdict(&diagnoses);
        report.verdict = verdict;
        let notes = self.notes();
        Ok(CheckedRun { summary, moments, measured, report, diagnoses, notes, run: self })
    }

    /// The first journal that ends because memory ran out.
    fn first_exhaustion(&self) -> Option<(usize, Exhaustion)> {
        let mut recordings = self.recordings.iter().enumerate();
        recordings.find_map(|(journal, recording)| Some((journal, recording.fatal_exhaustion()?)))
    }

    /// The position of the earliest call that breaks a rule, and that of its journal.
    fn first_breach(&self) -> Option<(usize, usize)> {
        let first_in = |(journal, recording): (usize, &Recording)| {
            let call = recording.calls.iter().position(|call| call.violation.is_some())?;
            Some((call, journal))
        };
        self.recordings.iter().enumerate().filter_map(first_in).min()
    }

    /// The findings of the journal that is shown, the first of each further rule in the others, and
    /// the divergence, in the order of the run.
    fn diagnoses(&self, findings: &[Finding]) -> Vec<Diagnosis> {
        let shown = self.shown();
        let mut all: Vec<_> = findings.iter().map(|it| self.diagnosis(shown, it)).collect();
        for (journal, recording) in self.recordings.iter().enumerate() {
            for call in &recording.calls {
                if let Some(violation) = call.violation
                    && all.iter().all(|known| known.finding.violation.rule != violation.rule)
                {
                    all.push(self.diagnosis(journal, &recording.finding(violation, call.mark)));
                }
            }
        }
        all.extend(self.divergence_diagnosis());
        all.sort_by_key(|diagnosis| diagnosis.finding.mark.at);
        all
    }

    fn diagnosis(&self, journal: usize, finding: &Finding) -> Diagnosis {
        let recording = &self.recordings[journal];
        let mark = finding.mark;
        let label = format!(
            "{} {}, as call {} in {}",
            self.paths[journal],
            self.what_it_did(journal, recording.calls.get(mark.at).copied()),
            mark.at + 1,
            step_name(mark.step)
        );
        Diagnosis { label, ..Diagnosis::new(&recording.names, finding) }
    }

    fn divergence_diagnosis(&self) -> Option<Diagnosis> {
        let Divergence { at, sides } = self.divergence.as_ref()?;
        let (journal, call) = sides.iter().find_map(|side| Some((side.journals[0], side.call?)))?;
        let violation = Violation::diverged(sides.get(1)?.journals[0] as u32);
        let finding = self.recordings[journal].finding(violation, call.mark);
        let notes = sides.iter().map(|side| {
            let did = self.what_it_did(side.journals[0], side.call);
            format!("{} {did}", self.listed(&side.journals))
        });
        let step = step_name(call.mark.step);
        Some(Diagnosis {
            message: "the ranks do not run the same transitions".to_owned(),
            label: format!("they first differ at call {}, in {step}", at + 1),
            notes: notes.collect(),
            ..self.diagnosis(journal, &finding)
        })
    }

    fn verdict(&self, diagnoses: &[Diagnosis]) -> (Verdict, String) {
        // The other ranks go on without one that has run out of memory, which is then the cause.
        if let (None, Some((journal, exhaustion))) = (self.first_breach(), self.first_exhaustion())
        {
            return (Verdict::Fails, describe(exhaustion, &self.recordings[journal]));
        }
        if let Some(Diagnosis { finding, .. }) = diagnoses.first() {
            let step = step_name(finding.mark.step);
            return (Verdict::Fails, format!("{} in {step}", finding.violation.rule));
        }
        let damages: Vec<_> = self.recordings.iter().filter_map(|it| it.damage).collect();
        if damages.iter().any(|damage| matches!(damage, DecodeError::Invalid { .. })) {
            let reason = "a record has a good checksum, and could not have happened";
            return (Verdict::Fails, reason.to_owned());
        }
        if !damages.is_empty() {
            let reason = "no rule is broken, as far as the journals can be read";
            return (Verdict::AtRisk, reason.to_owned());
        }
        let shown = &self.recordings[self.shown()];
        let calls = shown.calls.len();
        let agreement = match (self.recordings.len(), self.groups.len()) {
            (1, _) => String::new(),
            (ranks, 1) if shown.is_observed() => {
                format!(", and {ranks} ranks agree on their collectives")
            }
            (ranks, 1) => format!(", on which {ranks} ranks agree"),
            (journals, _) => format!(", nor in the {} other journals", journals - 1),
        };
        (Verdict::Ok, format!("no rule is broken in {calls} transitions{agreement}"))
    }

    fn notes(&self) -> Vec<String> {
        // Journals with the same thing to say share one note.
        let mut shared: Vec<(String, Vec<usize>)> = Vec::new();
        for (journal, recording) in self.recordings.iter().enumerate() {
            for note in notes_on(recording) {
                match shared.iter_mut().find(|(known, _)| *known == note) {
                    Some((_, journals)) => journals.push(journal),
                    None => shared.push((note, vec![journal])),
                }
            }
        }
        let mut notes = Vec::new();
        for (note, journals) in shared {
            notes.push(format!("{}: {note}", self.listed(&journals)));
        }
        let shown = self.shown();
        for group in &self.groups {
            let (given, ranks) = (group.len() as u64, self.recordings[group[0]].ranks());
            if self.groups.len() > 1 {
                let names = group.iter().map(|&journal| &self.recordings[journal].names);
                let fullest = names.max_by_key(|names| names.models().count());
                let models: Vec<_> = fullest.iter().flat_map(|names| names.models()).collect();
                notes.push(format!("{} watched {}", self.listed(group), models.join(", ")));
            }
            if given < ranks || (given > ranks && self.groups.len() == 1) {
                notes
                    .push(format!("the job has {ranks} ranks, and the journals given are {given}"));
            }
        }
        if self.paths.len() > 1 {
            notes.push(format!("the memory is that of {}", self.paths[shown]));
        }
        notes
    }

    fn what_it_did(&self, journal: usize, call: Option<Call>) -> String {
        let Some(Call { mark, ending, violation, .. }) = call else {
            return "had stopped".to_owned();
        };
        let verb = match ending {
            Ending::Done => "ran",
            Ending::Declined if violation.is_some() => "refused",
            Ending::Declined => "gave up on",
            Ending::Failed => "failed in",
            Ending::Open => "never finished",
        };
        format!("{verb} `{}`", self.recordings[journal].names.show(&mark.transition))
    }

    fn listed(&self, journals: &[usize]) -> String {
        let named = journals.iter().take(NAMED_MAX).map(|&journal| self.paths[journal].as_str());
        let named = named.collect::<Vec<_>>().join(", ");
        match journals.len().saturating_sub(NAMED_MAX) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }
}

/// What went wrong in one journal without breaking a rule.
fn notes_on(recording: &Recording) -> Vec<String> {
    let Recording { calls, damage, names, seen, .. } = recording;
    let place = |call: &Call| {
        format!("`{}` in {}", names.show(&call.mark.transition), step_name(call.mark.step))
    };
    let ended = |ending| calls.iter().filter(move |call| call.ending == ending);
    let mut notes = Vec::new();
    if let Some(first) = ended(Ending::Failed).next() {
        let count = ended(Ending::Failed).count();
        notes.push(format!("{count} failed or abandoned, first {}", place(first)));
    }
    for call in ended(Ending::Open) {
        notes.push(format!("the journal ends during {}", place(call)));
    }
    notes.extend(seen.exhaustion.map(|exhaustion| describe(exhaustion, recording)));
    if let Some(damage) = damage {
        let last = calls.last().map_or("its opening".to_owned(), place);
        notes.push(format!("{damage}, so it is read as far as {last}"));
    }
    notes
}

fn describe(exhaustion: Exhaustion, recording: &Recording) -> String {
    let step = step_name(exhaustion.step);
    match exhaustion.during {
        Some(during) => format!("memory ran out in `{}` in {step}", recording.names.show(&during)),
        None => format!("memory ran out in {step}"),
    }
}

impl CheckedRun {
    /// The report, as data.
    pub fn to_report(&self) -> ReplayReport {
        let RecordedRun { paths, recordings, divergence, .. } = &self.run;
        let journals = paths.iter().zip(recordings).map(|(path, recording)| JournalReport {
            path: path.clone(),
            transitions: recording.calls.len(),
            damage: recording.damage.map(DamageReport::new),
        });
        let divergence = divergence.as_ref().map(|Divergence { at, sides }| {
            let sides = sides.iter().map(|side| {
                let names = &recordings[side.journals[0]].names;
                SideReport {
                    journals: side.journals.iter().map(|&index| paths[index].clone()).collect(),
                    transition: side.call.map(|call| names.show(&call.mark.transition).to_string()),
                    step: side.call.map(|call| call.mark.step),
                    done: side.call.is_some_and(|call| call.ending == Ending::Done),
                }
            });
            DivergenceReport { call: at + 1, sides: sides.collect() }
        });
        ReplayReport {
            job: self.view().to_report(),
            journals: journals.collect(),
            divergence,
            measured: self.measured.clone(),
        }
    }

    /// What the command's text and page are drawn from.
    #[doc(hidden)]
    pub fn view(&self) -> View<'_> {
        let Recording { machine, names, .. } = &self.run.recordings[self.run.shown()];
        View {
            spec: machine.spec(),
            names,
            pools: machine.spec().each_pool().map(|(id, _)| id.0.to_string()).collect(),
            classes: Vec::new(),
            report: &self.report,
            link_seconds: None,
            headline: self.summary.clone(),
            open_fact: (self.report.verdict == Verdict::AtRisk).then(OpenFact::rest_of_journal),
            diagnoses: &self.diagnoses,
            notes: &self.notes,
        }
    }
}

impl DamageReport {
    fn new(damage: DecodeError) -> Self {
        let valid_bytes = match damage {
            DecodeError::Truncated { at }
            | DecodeError::Corrupt { at }
            | DecodeError::Invalid { at, .. } => Some(at),
            _ => None,
        };
        Self { message: damage.to_string(), valid_bytes }
    }
}

//! `shardlock replay`

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardlock_check::{Call, Divergence, Ending, Finding, Recording, Verdict};
use shardlock_core::{Bytes, DecodeError, Violation};

use crate::output::{Answer, BadInput, Outcome, inert};
use crate::report::{Diagnosis, ReportArgs, View, step_name};

/// About forty million transitions.
const JOURNAL_BYTES_MAX: Bytes = Bytes::gib(1);
/// How many journals a sentence names before it counts the rest.
const NAMED_MAX: usize = 3;

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock rehearse examples/smollm2-ppo.toml --steps 1 --journals run
  shardlock replay run --html run.html
  shardlock replay run/rank-0.journal --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A rank's journal, several of one run, or a folder of them
    #[arg(value_name = "JOURNAL", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
}

struct Run {
    paths: Vec<PathBuf>,
    recordings: Vec<Recording>,
    divergence: Option<Divergence>,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let run = Run::read(&args.paths)?;
    // Memory is shown for the rank that goes wrong first.
    let (focus, shown) =
        run.first_breach().or(run.divergence.as_ref().map(|it| (it.at, 0))).unwrap_or_default();
    let (mut report, moments) = shardlock_check::replay(&read(&run.paths[shown])?, focus)?;
    let diagnoses = run.diagnoses(shown, &report.findings);
    let (verdict, summary) = run.verdict(&diagnoses);
    report.verdict = verdict;

    let Recording { machine, names, .. } = &run.recordings[shown];
    let pools: Vec<String> = machine.spec().each_pool().map(|(id, _)| id.0.to_string()).collect();
    let view = View {
        spec: machine.spec(),
        names,
        pools: pools.iter().map(String::as_str).collect(),
        report: &report,
        link_seconds: None,
        diagnoses: &diagnoses,
        notes: &run.notes(shown),
    };
    args.report.write_page(|| Ok(view.page(&summary, &[], &moments, "as the ledger has it")))?;
    let text = view.details() + &view.verdict_line(&summary);
    let mut answer = Answer { text, json: view.json(), failed: args.report.is_failure(verdict) };
    answer.extend(run.json());
    Ok(answer)
}

impl Run {
    fn read(arguments: &[PathBuf]) -> Result<Self, BadInput> {
        let paths =
            arguments.iter().map(|path| journals_at(path)).collect::<Result<Vec<_>, _>>()?.concat();
        let recording = |path: &PathBuf| {
            let bytes = read(path)?;
            Recording::read(&bytes).map_err(|error| {
                let bad = BadInput::new(format!("{}: {error}", path.display()));
                match error {
                    DecodeError::WrongKind { .. } if !bytes.is_empty() => {
                        bad.help("`shardlock rehearse JOB --journals FOLDER` writes some")
                    }
                    DecodeError::UnknownVersion { .. } => bad,
                    _ => {
                        bad.help("its opening is damaged, so none of it can be read; leave it out")
                    }
                }
            })
        };
        let recordings = paths.iter().map(recording).collect::<Result<Vec<_>, _>>()?;
        // A guard may add models as a run goes on, so a shorter journal may know fewer.
        let agrees = |other: &Recording| {
            recordings[0].names.models().zip(other.names.models()).all(|(a, b)| a == b)
                && ranks(&recordings[0]) == ranks(other)
        };
        if let Some(odd) = recordings.iter().position(|recording| !agrees(recording)) {
            let (first, odd) = (paths[0].display(), paths[odd].display());
            return Err(BadInput::new(format!("{first} and {odd} have different models or GPUs"))
                .help("give the journals of one run"));
        }
        Ok(Self { divergence: shardlock_check::divergence(&recordings), paths, recordings })
    }

    /// The position of the earliest call that breaks a rule, and of its journal.
    fn first_breach(&self) -> Option<(usize, usize)> {
        let first = |recording: &Recording| {
            recording.calls.iter().position(|call| call.violation.is_some())
        };
        self.recordings.iter().enumerate().filter_map(|(index, it)| Some((first(it)?, index))).min()
    }

    /// The findings of the journal that is shown, the first of each further rule in the others, and
    /// the divergence, in the order of the run.
    fn diagnoses(&self, shown: usize, findings: &[Finding]) -> Vec<Diagnosis> {
        let worded = |index: usize, finding: &Finding| {
            let mut diagnosis = Diagnosis::new(&self.recordings[index].names, finding);
            let mark = finding.mark;
            let call = self.recordings[index].calls.get(mark.at).copied();
            diagnosis.label = format!(
                "{} {}, as call {} in {}",
                self.listed(&[index]),
                self.deed(index, call),
                mark.at + 1,
                step_name(mark.step)
            );
            diagnosis
        };
        let finding = |index: usize, violation, call: &Call| {
            let phase = shardlock_check::phases(&self.recordings[index]).get(call.mark.at).copied();
            Finding::recorded(violation, call.mark, phase.unwrap_or_default())
        };
        let mut all: Vec<Diagnosis> =
            findings.iter().map(|finding| worded(shown, finding)).collect();
        for (index, recording) in self.recordings.iter().enumerate() {
            for (call, violation) in
                recording.calls.iter().filter_map(|call| Some((call, call.violation?)))
            {
                if all.iter().all(|known| known.finding.violation.rule != violation.rule) {
                    all.push(worded(index, &finding(index, violation, call)));
                }
            }
        }
        if let Some(Divergence { at, sides, .. }) = &self.divergence
            && let Some((index, call)) =
                sides.iter().find_map(|(call, members)| Some((members[0], (*call)?)))
        {
            let finding = finding(index, Violation::diverged(sides[1].1[0] as u32), &call);
            let side = |(call, members): &(Option<Call>, Vec<usize>)| {
                format!("{} {}", self.listed(members), self.deed(members[0], *call))
            };
            all.push(Diagnosis {
                message: "the ranks do not run the same transitions".to_owned(),
                label: format!(
                    "they first differ at call {}, in {}",
                    at + 1,
                    step_name(call.mark.step)
                ),
                notes: sides.iter().map(side).collect(),
                ..worded(index, &finding)
            });
        }
        all.sort_by_key(|diagnosis| diagnosis.finding.mark.at);
        all
    }

    fn verdict(&self, diagnoses: &[Diagnosis]) -> (Verdict, String) {
        let damages = || self.recordings.iter().filter_map(|recording| recording.damage);
        if let Some(Finding { violation, mark, .. }) = diagnoses.first().map(|first| &first.finding)
        {
            (Verdict::Fails, format!("{} in {}", violation.rule, step_name(mark.step)))
        } else if damages().any(|damage| matches!(damage, DecodeError::Invalid { .. })) {
            (Verdict::Fails, "a record has a good checksum, and could not have happened".to_owned())
        } else if damages().next().is_some() {
            (Verdict::AtRisk, "no rule is broken, as far as the journals can be read".to_owned())
        } else {
            let calls = self.recordings.first().map_or(0, |first| first.calls.len());
            let agreement = match self.recordings.len() {
                1 => String::new(),
                ranks => format!(", on which {ranks} ranks agree"),
            };
            (Verdict::Ok, format!("no rule is broken in {calls} transitions{agreement}"))
        }
    }

    fn notes(&self, shown: usize) -> Vec<String> {
        let mut notes: Vec<(String, Vec<usize>)> = Vec::new();
        for (index, Recording { calls, damage, names, .. }) in self.recordings.iter().enumerate() {
            let place = |call: &Call| {
                format!("`{}` in {}", names.show(&call.mark.transition), step_name(call.mark.step))
            };
            let ended = |ending| calls.iter().filter(move |call| call.ending == ending);
            let failed = ended(Ending::Failed).next().map(|first| {
                format!(
                    "{} failed or abandoned, first {}",
                    ended(Ending::Failed).count(),
                    place(first)
                )
            });
            let open =
                ended(Ending::Open).map(|call| format!("the journal ends during {}", place(call)));
            let last = calls.last().map_or("its opening".to_owned(), place);
            let damage = damage.map(|damage| format!("{damage}, so it is read as far as {last}"));
            for note in failed.into_iter().chain(open).chain(damage) {
                match notes.iter_mut().find(|(known, _)| *known == note) {
                    Some((_, members)) => members.push(index),
                    None => notes.push((note, vec![index])),
                }
            }
        }
        let whose = (self.paths.len() > 1)
            .then(|| format!("the memory is that of {}", self.listed(&[shown])));
        let (given, ranks) = (self.paths.len() as u64, ranks(&self.recordings[shown]));
        let count = (given != ranks)
            .then(|| format!("the job has {ranks} ranks, and the journals given are {given}"));
        notes
            .iter()
            .map(|(note, members)| format!("{}: {note}", self.listed(members)))
            .chain(count)
            .chain(whose)
            .collect()
    }

    fn json(&self) -> Value {
        let journals = self.paths.iter().zip(&self.recordings).map(|(path, recording)| {
            let valid_bytes = recording.damage.and_then(|damage| match damage {
                DecodeError::Truncated { at } | DecodeError::Corrupt { at } | DecodeError::Invalid { at, .. } => Some(at),
                _ => None,
            });
            json!({
                "path": path.display().to_string(),
                "transitions": recording.calls.len(),
                "damage": recording.damage.map(|damage| json!({ "message": damage.to_string(), "valid_bytes": valid_bytes })),
            })
        });
        let side = |(call, members): &(Option<Call>, Vec<usize>)| {
            let names = &self.recordings[members[0]].names;
            json!({
                "journals": members.iter().map(|&index| self.paths[index].display().to_string()).collect::<Vec<_>>(),
                "transition": call.map(|call| names.show(&call.mark.transition).to_string()),
                "step": call.map(|call| call.mark.step),
                "done": call.is_some_and(|call| call.ending == Ending::Done),
            })
        };
        let divergence = self.divergence.as_ref().map(|Divergence { at, sides, .. }| json!({ "call": at + 1, "sides": sides.iter().map(side).collect::<Vec<_>>() }));
        json!({ "journals": journals.collect::<Vec<_>>(), "divergence": divergence })
    }

    fn deed(&self, index: usize, call: Option<Call>) -> String {
        let Some(Call { mark, ending, violation, .. }) = call else {
            return "had stopped".to_owned();
        };
        let verb = match ending {
            Ending::Done => "ran",
            Ending::Declined if violation.is_some() => "refused",
            Ending::Declined => "gave up on",
            Ending::Failed => "failed in",
            _ => "never finished",
        };
        format!("{verb} `{}`", self.recordings[index].names.show(&mark.transition))
    }

    fn listed(&self, members: &[usize]) -> String {
        let named = members
            .iter()
            .take(NAMED_MAX)
            .map(|&index| inert(&self.paths[index].display().to_string()));
        let named = named.collect::<Vec<_>>().join(", ");
        match members.len().saturating_sub(NAMED_MAX) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }
}

fn ranks(recording: &Recording) -> u64 {
    recording.machine.spec().pools.iter().map(|pool| u64::from(pool.ranks)).sum()
}

/// A file, or a folder's journals with `rank-2` before `rank-10`.
fn journals_at(path: &Path) -> Result<Vec<PathBuf>, BadInput> {
    let Ok(entries) = fs::read_dir(path) else { return Ok(vec![path.to_owned()]) };
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "journal"));
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    match paths.is_empty() {
        true => Err(BadInput::new(format!("{} holds no `.journal` file", path.display()))
            .help("name the journals themselves")),
        false => Ok(paths),
    }
}

fn read(path: &Path) -> Result<Vec<u8>, BadInput> {
    let unreadable = |error| BadInput::new(format!("cannot read {}: {error}", path.display()));
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > JOURNAL_BYTES_MAX.0 {
        return Err(BadInput::new(format!(
            "{} is not a plain file of at most {JOURNAL_BYTES_MAX}",
            path.display()
        )));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(metadata.len()).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok(bytes)
}

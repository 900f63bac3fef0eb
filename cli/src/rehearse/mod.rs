//! `shardlock rehearse`

mod generated;
mod report;
mod setup;
mod tally;
mod temporary;

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use shardlock_check::Verdict;
use shardlock_check::report::{CheckedJob, PlanReport};
use shardlock_core::{Allocator, Block, Bytes, Op};
use shardlock_gpu::checkpoint::Checkpoints;
use shardlock_gpu::device::Backend;
use shardlock_gpu::ranks::{Selection, THREADS_MAX, TIMEOUT};
use shardlock_gpu::rehearsal::{Line, Rehearsal, Script, available_ram};
use shardlock_gpu::{Error, Setup};
use shardlock_job::End;
use shardlock_job::file::{Document, Memory};

use self::report::{RehearsalReport, RunReport};
use self::setup::Weights;
use self::tally::Tally;
use self::temporary::TemporaryFolder;
use crate::backend::BackendArgs;
use crate::input::JobArgs;
use crate::output::{Answer, BadInput, Outcome};
use crate::report::{BOLD, ReportArgs, html, text};

/// The most transitions that are really run in init, or in one step.
const TRANSITIONS_MAX: u64 = 100_000;

const EXAMPLES: &str = "\
Examples, from a checkout:
  shardlock rehearse examples/smollm2-planned.toml    # downloads 270 MB once
  shardlock rehearse examples/smollm2-ppo.toml --weights generated --backend host --steps 1
  shardlock rehearse examples/smollm2-ppo.toml --steps 1 --journals run";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_args(JobArgs::without_launches))]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    backend: BackendArgs,
    /// How many steps to run after init
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=100_000))]
    steps: u64,
    /// Where the first weights come from
    #[arg(long, value_enum, default_value_t)]
    weights: Weights,
    /// Where `save` and `resume` work [default: a temporary folder]
    #[arg(long, value_name = "FOLDER")]
    checkpoints: Option<PathBuf>,
    /// Write each rank's journal to this folder, for `shardlock replay`
    #[arg(long, value_name = "FOLDER")]
    journals: Option<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
}

pub(crate) fn run(args: &Args) -> Outcome {
    let (document, job) = args.job.read()?;
    let mut checked = CheckedJob::new(job, Some(&document))?;
    let mut selection = None;
    if checked.report.verdict != Verdict::Fails {
        let chosen = select(args, &checked)?;
        checked = in_granules(checked, chosen.granule, &document)?;
        selection = Some(chosen).filter(|_| checked.report.verdict != Verdict::Fails);
    }
    let mut json = RehearsalReport { job: checked.to_report(), run: RunReport::default() };
    let mut answer = crate::report::answer(&checked, &json, &args.report)?;
    let Some(selection) = selection else {
        answer.text += "nothing was run\n";
        return Ok(answer);
    };

    let mut setup = setup::of(&mut checked.job, args.weights, selection.granule)?;
    // It is declared before the rehearsal, so it outlives every save.
    let temporary = temporary_folder(args, &checked)?;
    let folder = args.checkpoints.as_deref().or(temporary.as_ref().map(TemporaryFolder::path));
    setup.checkpoints = folder.map(|folder| Checkpoints::new(folder, 1));
    let capacity = setup.spec.pools.iter().filter_map(|pool| pool.capacity).max();
    let ranks = selection.open(capacity.unwrap_or(Bytes::MAX), TIMEOUT)?;
    let mut rehearsal = Rehearsal::new(&setup, ranks)?;
    if let Some(temporary) = &temporary {
        rehearsal.interrupt_on(temporary.interruption());
    }
    if let Some(folder) = &args.journals {
        keep_journals(&mut rehearsal, folder)?;
    }

    let mut tally = Tally::new(&checked);
    let outcome = rehearsal.run(&script(args, &checked), |line| {
        show_progress(&setup, Some(&line));
        tally.add(&line);
    });
    show_progress(&setup, None);
    let (verdict, weights) = match outcome.and_then(|()| digests(&mut rehearsal, &setup)) {
        Ok(weights) => (text::verdict_line(checked.report.verdict, &checked.summary()), weights),
        Err(error @ Error::Mismatch(_)) => {
            checked.report.verdict = Verdict::Fails;
            let mut view = checked.view();
            view.headline = error.to_string();
            view.open_fact = None;
            args.report.write_page(|| html::job_page(&checked, &view, html::Extras::default()))?;
            json.job.headline = view.headline;
            (json.job.margin_bytes, json.job.host_margin_bytes, json.job.settled_by) =
                (None, None, None);
            answer.status = 1;
            json.job.verdict = Verdict::Fails;
            json.run.mismatch = Some(error.to_string());
            (text::verdict_line(checked.report.verdict, &error.to_string()), Vec::new())
        }
        Err(error) => return Err(error.into()),
    };

    let verified = rehearsal.verified();
    let hashes: Vec<_> = weights.iter().map(|(name, hash)| format!("{name} {hash}")).collect();
    let savings = match checked.job.schedule {
        Some(_) => String::new(),
        None => crate::plan::comparison(&checked, &PlanReport::new(&checked)?) + "\n",
    };
    let text = format!(
        "{}{}{BOLD}backend{BOLD:#} {selection}\n\n{}\n{savings}{BOLD}verified{BOLD:#}: {verified}\n\
         {BOLD}final weights{BOLD:#}: {}\n{}{verdict}",
        if json.job.settled_by.is_some() { text::lead(&checked.view()) } else { String::new() },
        text::findings(&checked.view()),
        tally.table(),
        if hashes.is_empty() { "none".to_owned() } else { hashes.join(", ") },
        text::notes(&checked.view()),
    );
    tally.fill_in(&mut json);
    json.job.notes = checked.job.notes;
    json.run.backend = Some(selection.backend);
    json.run.driver_double = selection.double.is_some();
    json.run.backend_reason = Some(selection.reason);
    json.run.verified_bytes = verified;
    json.run.weights = weights.into_iter().map(|(name, hash)| (name, hash.into())).collect();
    Ok(Answer::new(text, &json, answer.status > 0)?
        .with_verdict(json.job.verdict, json.job.findings))
}

fn script<'a>(args: &Args, checked: &'a CheckedJob) -> Script<'a> {
    let CheckedJob { job, schedule, .. } = checked;
    let init = &schedule.init;
    let step = &schedule.step;
    Script { init, step, steps: args.steps, tolerated: &job.tolerated }
}

/// A folder for the checkpoints of a job that needs one and is given none.
fn temporary_folder(
    args: &Args,
    checked: &CheckedJob,
) -> Result<Option<TemporaryFolder>, BadInput> {
    if args.checkpoints.is_some() || !script(args, checked).uses_checkpoints() {
        return Ok(None);
    }
    TemporaryFolder::new().map(Some).map_err(|error| {
        BadInput::new(format!("cannot make a temporary folder for checkpoints: {error}"))
            .help("name a folder with `--checkpoints`")
    })
}

/// Chooses a backend, and refuses what it cannot run before any weights are fetched.
fn select(args: &Args, checked: &CheckedJob) -> Result<Selection, BadInput> {
    let spec = checked.job.spec(End::Low);
    if let Some(model) = checked.job.models.iter().find(|model| model.megatron.is_some()) {
        let message = format!("Megatron runs `{}`, and shardlock's executor cannot", model.name);
        return Err(BadInput::new(message).help("use `shardlock check` or `shardlock plan`"));
    }
    if spec.pools.iter().any(|pool| pool.allocator != Allocator::Exact) {
        return Err(BadInput::new(
            "this job describes PyTorch's allocator, and a rehearsal has its own",
        )
        .help("add `cluster.allocator=shardlock` to the command"));
    }
    let ranks = checked.job.file.cluster.gpus as usize;
    if ranks > THREADS_MAX {
        let message = format!("a rehearsal runs at most {THREADS_MAX} ranks, not {ranks}");
        return Err(BadInput::new(message).help("add `--gpus N`, or use `shardlock check`"));
    }
    let CheckedJob { schedule, .. } = checked;
    if written_out(&schedule.init).max(written_out(&schedule.step)) > TRANSITIONS_MAX {
        let message = format!("a rehearsal runs at most {TRANSITIONS_MAX} transitions in a step");
        return Err(BadInput::new(message).help("lower the counts of the `repeat` blocks"));
    }
    let needs = script(args, checked).needs(&setup::without_floors(spec))?;
    let selection = Selection::new(args.backend.choice, ranks, needs.card).map_err(|error| {
        BadInput::from(error).help("`--backend host` rehearses in RAM, with no GPU")
    })?;
    let gathering_here = if selection.backend == Backend::Host { ranks as u64 } else { 0 };
    let gathered = setup::largest_unit(&checked.job) * gathering_here;
    match (needs.ram(selection.backend) + gathered, available_ram()) {
        (needed, Some(free)) if needed > free => Err(BadInput::new(format!(
            "rehearsing all {ranks} ranks here takes {needed} of RAM, and {free} is free"
        ))
        .help("give `--model` a smaller model, or use `shardlock check`, which moves no bytes")),
        _ => Ok(selection),
    }
}

/// How many transitions `ops` has once its `repeat` blocks are written out. An empty round counts.
fn written_out(ops: &[Op]) -> u64 {
    let mut total = 0_u64;
    let mut times = 1_u64;
    let mut outer_times = Vec::new();
    for op in ops {
        match *op {
            Op::Do(_) => total = total.saturating_add(times),
            Op::Begin(block) => {
                outer_times.push(times);
                if let Block::Repeat(count) = block {
                    times = times.saturating_mul(count.into());
                }
            }
            Op::End => {
                total = total.max(times);
                times = outer_times.pop().unwrap_or(times);
            }
        }
    }
    total
}

/// A budget is counted in pages, but CUDA maps larger blocks, so the job is checked again in those.
fn in_granules(
    checked: CheckedJob,
    granule: Bytes,
    document: &Document,
) -> Result<CheckedJob, BadInput> {
    if checked.job.spec(End::Low).pools.iter().all(|pool| pool.granule >= granule) {
        return Ok(checked);
    }
    let mut job = checked.job.with(|file| file.cluster.granule = Some(Memory(granule)))?;
    job.notes.push(format!("this backend maps memory in blocks of {granule}"));
    Ok(CheckedJob::new(job, Some(document))?)
}

fn keep_journals(rehearsal: &mut Rehearsal, folder: &Path) -> Result<(), BadInput> {
    let path_of = |rank: usize| folder.join(format!("rank-{rank}.journal"));
    let stale = path_of(rehearsal.executors().count());
    if stale.exists() {
        let message = format!("{} is from a run with more ranks", stale.display());
        return Err(
            BadInput::new(message).help("give `--journals` another folder, or empty this one")
        );
    }
    for (rank, executor) in rehearsal.executors().enumerate() {
        let path = path_of(rank);
        let file = fs::create_dir_all(folder).and_then(|()| File::create(&path));
        let file = file.map_err(|error| BadInput::unwritable(&path, &error))?;
        executor.keep_journal(BufWriter::new(file))?;
    }
    Ok(())
}

/// The name of each trained model, and a hash of what it has become.
fn digests(rehearsal: &mut Rehearsal, setup: &Setup) -> Result<Vec<(String, String)>, Error> {
    let mut digests = Vec::new();
    for (id, _) in setup.spec.each_model().filter(|(_, model)| model.role.is_trained()) {
        let name = setup.names.show(&id).to_string();
        digests.extend(rehearsal.digest(id)?.map(|digest| (name, format!("{digest:016x}"))));
    }
    Ok(digests)
}

/// Keeps a terminal's last line at the latest transition, or clears it.
fn show_progress(setup: &Setup, line: Option<&Line>) {
    if io::stderr().is_terminal() {
        let text = line.map_or(String::new(), |line| {
            format!("step {}: {}", line.step, setup.names.show(&line.effects.transition()))
        });
        // A closed terminal is no reason to stop.
        let _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

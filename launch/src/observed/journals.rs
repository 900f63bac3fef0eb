//! The lengths and the process floor that a guard has measured, and left beside its journals.

use std::fs;
use std::path::{Path, PathBuf};

use shardlock_core::Bytes;
use shardlock_job::file::{Memory, Range};
use shardlock_job::{End, Job, ModelKind};
use shardlock_model::memory::Floor;

use crate::Options;
use crate::read::{LaunchError, Origin, read_table};

/// How the guard's file beside `job.rank0.journal` ends.
const ENDING: &str = ".measured.json";
const FORMAT: u64 = 1;

/// The most that any rank of a guarded run measured.
#[derive(Clone, Debug)]
pub struct Measured {
    folder: String,
    mean_tokens: Option<u64>,
    max_tokens: Option<u64>,
    floor: Option<Bytes>,
}

impl Measured {
    /// Reads the measurements in a folder of journals, or beside one journal.
    pub fn read(path: &Path) -> Result<Self, LaunchError> {
        let folder = path.display().to_string();
        let refused = |path: &Path, reason: String| {
            let at = Origin::File { path: path.display().to_string().into(), line: 0 };
            LaunchError::Unreadable { at, reason }
        };
        let mut measured = Self { folder, mean_tokens: None, max_tokens: None, floor: None };
        for file in
            files(path).map_err(|error| refused(path, format!("cannot be read: {error}")))?
        {
            let table = read_table(&file)?;
            let number = |key: &str| match table.get(key).and_then(|it| it.value.written()) {
                None => Ok(None),
                Some(text) => {
                    text.parse::<u64>().ok().filter(|it| *it < 1 << 50).map(Some).ok_or_else(|| {
                        refused(
                            &file,
                            format!("`{key}` is not a whole number; leave this file out"),
                        )
                    })
                }
            };
            if number("format")? != Some(FORMAT) {
                let reason =
                    format!("is not of format {FORMAT}, the newest that this release reads");
                return Err(refused(&file, reason));
            }
            let positive = |key| Ok::<_, LaunchError>(number(key)?.filter(|it| *it > 0));
            measured.mean_tokens = measured.mean_tokens.max(positive("mean_tokens")?);
            measured.max_tokens = measured.max_tokens.max(positive("max_tokens")?);
            measured.floor = measured.floor.max(positive("floor_bytes")?.map(Bytes));
        }
        if measured.mean_tokens.or(measured.max_tokens).is_none() && measured.floor.is_none() {
            let reason = "has no measured lengths or floors; they come from a guarded run that got \
                          to an optimizer step, with SHARDLOCK_JOURNAL set";
            return Err(refused(path, reason.into()));
        }
        Ok(measured)
    }

    /// Adds what `options` do not already have, and says so.
    pub fn supply(&self, options: &mut Options) {
        let folder = &self.folder;
        let mean = self.mean_tokens.filter(|_| options.mean_tokens.is_none());
        let most = self.max_tokens.filter(|_| options.max_tokens.is_none());
        options.mean_tokens = options.mean_tokens.or(mean);
        options.max_tokens =
            options.max_tokens.or(most.map(|it| it.max(options.mean_tokens.unwrap_or(0))));
        if mean.or(most).is_some() {
            options
                .notes
                .push(format!("the lengths are the largest that the guard measured in {folder}, and do not hold under higher limits than that run had"));
        } else if options.mean_tokens.is_none() {
            options.notes.push(format!(
                "{folder} has no lengths; --mean-tokens and --max-tokens supply them"
            ));
        }
        options.floor = self.floor;
        options.notes.push(match self.floor {
            Some(floor) => format!(
                "the processes on a GPU hold {floor} beside their tensors, as the guard measured in {folder}"
            ),
            None => format!("{folder} has no process floor, which is measured only on a GPU"),
        });
    }
}

/// The `cluster.floor` with which the GPUs of `job` hold the `measured` bytes outside the allocator.
///
/// The guard sees the whole GPU, so its figure includes any engine's process there. The job counts
/// that with the engine, and so it is taken off here. The high end then has just what was measured,
/// and the low end has less by the engine's own range. A floor also has cuBLAS's workspaces, which
/// are inside the allocator.
///
/// It is `None` if such an engine never sleeps, since its pools are then in the figure too.
pub(crate) fn trainer_floor(measured: Bytes, job: &Job) -> Option<Range<Memory>> {
    let mut own = measured;
    for (spec, model) in job.spec(End::High).models.iter().zip(&job.models) {
        let ModelKind::Engine(engine) = &model.kind else { continue };
        if spec.pool.index() != 0 || !engine.own_process {
            continue;
        }
        if engine.never_sleeps {
            return None;
        }
        own -= spec.floor;
    }
    let Floor { low, high } = Floor::WORKSPACES;
    Some(Range { low: Memory(own + low), high: Memory(own + high) })
}

fn files(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if fs::metadata(path)?.is_file() {
        let beside = path.with_extension(ENDING.trim_start_matches('.'));
        return Ok([beside].into_iter().filter(|file| file.is_file()).collect());
    }
    let all = fs::read_dir(path)?.flatten().map(|entry| entry.path());
    let mut files: Vec<PathBuf> =
        all.filter(|file| file.to_string_lossy().ends_with(ENDING) && file.is_file()).collect();
    files.sort();
    Ok(files)
}

//! One model's numbered checkpoints, and the draft of the next.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use shardlock_model::layout::Layout;
use twox_hash::XxHash3_64;

use super::disk::{
    PARTIAL, listing, revalidate, sync_folder, sync_parent, with_suffix, write_durably,
};
use super::{MANIFEST, Manifest, TensorFile, TensorSet};
use crate::error::{Error, Result, at};

const CHECKSUM: &str = ".xxh3";
/// How long a network file system gets to show what another node has written.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub(crate) struct CheckpointDir {
    folder: PathBuf,
    keep: usize,
    ownership: Ownership,
}

/// Which of a model's checkpoints a run may remove.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ownership {
    /// The checkpoint of an earlier run that this one carries on from.
    resumed: Option<u64>,
    first_written: Option<u64>,
    /// The last draft that every rank has written, whether or not it could be published.
    spared: Option<u64>,
}

impl Ownership {
    pub(crate) fn write(&mut self, number: u64) {
        self.first_written = Some(self.first_written.map_or(number, |first| first.min(number)));
    }

    pub(crate) fn resume(&mut self, number: u64) {
        // Going back to a checkpoint of its own gives a run no right to another's.
        if !self.covers(number) {
            self.resumed = Some(number);
        }
    }

    pub(crate) fn spare(&mut self, draft: &DraftCheckpoint) {
        self.spared = Some(draft.number);
    }

    pub(crate) fn spares(&self, draft: &DraftCheckpoint) -> bool {
        self.spared == Some(draft.number)
    }

    fn covers(&self, number: u64) -> bool {
        self.resumed.is_some_and(|resumed| number <= resumed)
            || self.first_written.is_some_and(|first| number >= first)
    }
}

/// A checkpoint that ranks are writing.
#[derive(Clone, Debug)]
pub(crate) struct DraftCheckpoint {
    directory: CheckpointDir,
    number: u64,
    folder: PathBuf,
}

impl CheckpointDir {
    pub(super) fn new(folder: PathBuf, keep: usize) -> Self {
        Self { folder, keep, ownership: Ownership::default() }
    }

    pub(crate) fn owned(self, ownership: Ownership) -> Self {
        Self { ownership, ..self }
    }

    /// Makes the folder of a draft, with a number that no earlier attempt has had. One rank does.
    pub(crate) fn start_draft(&self) -> Result<u64> {
        fs::create_dir_all(&self.folder).map_err(at(&self.folder))?;
        let entries = self.entries()?;
        // What crashes and full disks left behind may be the room that this save needs.
        for &(old, is_published) in &entries {
            if !is_published && self.ownership.spared != Some(old) {
                let _ = fs::remove_dir_all(self.partial(old));
            }
        }
        if entries.iter().all(|&(_, is_published)| !is_published) {
            sync_parent(&self.folder)?;
        }
        let number = entries.last().map_or(1, |&(number, _)| number.saturating_add(1));
        let folder = self.partial(number);
        fs::create_dir(&folder).map_err(at(&folder))?;
        Ok(number)
    }

    pub(crate) fn draft(&self, number: u64) -> DraftCheckpoint {
        DraftCheckpoint { directory: self.clone(), number, folder: self.partial(number) }
    }

    /// Whether a save has ever been started here.
    #[cfg(feature = "diagnostics")]
    pub(crate) fn exists(&self) -> bool {
        self.folder.exists()
    }

    pub(crate) fn newest(&self) -> Result<u64> {
        let entries = match self.entries() {
            Err(Error::Io { kind: ErrorKind::NotFound, .. }) => Vec::new(),
            entries => entries?,
        };
        let newest = entries.into_iter().rfind(|&(_, is_published)| is_published);
        newest.map(|(number, _)| number).ok_or_else(|| Error::Checkpoint {
            path: self.folder.clone(),
            problem: "there is no finished checkpoint here to resume from".to_owned(),
        })
    }

    pub(crate) fn published(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:06}"))
    }

    fn partial(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:06}{PARTIAL}"))
    }

    /// The number of each of our folders, and whether it is published, oldest first.
    fn entries(&self) -> Result<Vec<(u64, bool)>> {
        let mut entries = Vec::new();
        for name in listing(&self.folder)? {
            let stem = name.strip_suffix(PARTIAL).unwrap_or(&name);
            let number = stem.parse::<u64>().ok().filter(|number| format!("{number:06}") == stem);
            entries.extend(number.map(|number| (number, stem == name)));
        }
        entries.sort_unstable();
        Ok(entries)
    }

    fn lists(&self, number: u64, is_published: bool) -> bool {
        self.entries().is_ok_and(|entries| entries.contains(&(number, is_published)))
    }

    /// Removes all but the newest of this run's. One that stays is tried again after the next save.
    fn prune(&self) {
        let published = self.entries().unwrap_or_default().into_iter().filter(|entry| entry.1);
        for (number, _) in
            published.filter(|entry| self.ownership.covers(entry.0)).rev().skip(self.keep)
        {
            // Renamed first, so that a crash leaves no half of one under a published name.
            let doomed = self.partial(number);
            let _ = fs::rename(self.published(number), &doomed)
                .and_then(|()| fs::remove_dir_all(doomed));
        }
    }
}

impl DraftCheckpoint {
    pub(crate) fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        let path = self.folder.join(MANIFEST);
        let text = serde_json::to_vec_pretty(manifest).map_err(|error| at(&path)(error.into()))?;
        write_durably(&path, &text)?;
        write_checksum(&path, XxHash3_64::oneshot(&text))
    }

    pub(crate) fn create<'a>(
        &self,
        kind: TensorSet,
        layout: &'a Layout,
        rank: u32,
    ) -> Result<TensorFile<'a>> {
        if !self.eventually(|| Ok(self.directory.lists(self.number, false)))? {
            return Err(self.not_shared("the first rank made it, and this rank cannot see it"));
        }
        TensorFile::create(
            &self.folder.join(kind.file_name(rank, layout.partition().ranks())),
            layout,
            rank,
        )
    }

    pub(crate) fn seal(&self, file: TensorFile<'_>) -> Result<()> {
        let path = file.path.clone();
        write_checksum(&path, file.finish()?)
    }

    /// Whether it is published now. Any number of ranks may call this at once.
    pub(crate) fn publish_if_complete(&self) -> Result<bool> {
        let published = self.directory.published(self.number);
        if self.is_complete() {
            match sync_folder(&self.folder).and_then(|()| fs::rename(&self.folder, &published)) {
                Ok(()) => {
                    sync_parent(&published)?;
                    self.directory.prune();
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(at(&self.folder)(error)),
            }
        }
        Ok(self.directory.lists(self.number, true))
    }

    /// For when every rank has said that its files are written.
    pub(crate) fn publish(&self) -> Result<()> {
        let is_published = self.eventually(|| self.publish_if_complete())?;
        let sign = "all ranks have written their files, but some are not here, so it stays a draft";
        is_published.then_some(()).ok_or_else(|| self.not_shared(sign))
    }

    /// Whether `is_so` within [`VISIBILITY_TIMEOUT`].
    fn eventually(&self, is_so: impl Fn() -> Result<bool>) -> Result<bool> {
        let start = Instant::now();
        while !is_so()? {
            if start.elapsed() > VISIBILITY_TIMEOUT {
                return Ok(false);
            }
            thread::sleep(POLL_INTERVAL);
            revalidate(&self.folder);
        }
        Ok(true)
    }

    fn not_shared(&self, sign: &str) -> Error {
        let problem = format!("{sign}; every rank must see the same folder");
        Error::Checkpoint { path: self.folder.clone(), problem }
    }

    /// Removes what has been written. Whatever stays goes with the next save.
    pub(crate) fn discard(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }

    fn is_complete(&self) -> bool {
        let names = listing(&self.folder).unwrap_or_default();
        let is_sealed = |name: &str| names.contains(&format!("{name}{CHECKSUM}"));
        let manifest =
            || serde_json::from_slice::<Manifest>(&fs::read(self.folder.join(MANIFEST)).ok()?).ok();
        is_sealed(MANIFEST) && manifest().is_some_and(|it| it.files().all(|name| is_sealed(&name)))
    }
}

pub(super) fn checksum_path(file: &Path) -> PathBuf {
    with_suffix(file, CHECKSUM)
}

/// A checksum's presence says that its file is whole, so it appears all at once itself.
fn write_checksum(file: &Path, checksum: u64) -> Result<()> {
    let path = checksum_path(file);
    let partial = with_suffix(&path, PARTIAL);
    write_durably(&partial, format!("{checksum:016x}\n").as_bytes())?;
    fs::rename(&partial, &path).map_err(at(&path))
}

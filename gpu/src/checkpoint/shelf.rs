//! One model's numbered checkpoints, and the draft of the next.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use shardlock_model::layout::{Layout, Partition};
use twox_hash::XxHash3_64;

use super::{Kind, MANIFEST, Manifest, TensorFile};
use crate::error::{Error, Result, at};
use crate::source::Source;

/// Ends the name of a folder that is being written or removed.
pub(super) const PARTIAL: &str = ".partial";

#[derive(Clone, Debug)]
pub(crate) struct Shelf {
    pub(super) folder: PathBuf,
    pub(super) keep: usize,
}

/// A checkpoint that ranks are writing.
#[derive(Clone, Debug)]
pub(crate) struct Draft {
    shelf: Shelf,
    number: u64,
    folder: PathBuf,
}

impl Shelf {
    /// Makes the folder of a draft, with a number that no earlier attempt has had. One rank does.
    pub(crate) fn start_draft(&self) -> Result<u64> {
        fs::create_dir_all(&self.folder).map_err(at(&self.folder))?;
        let entries = self.entries()?;
        if entries.iter().all(|&(_, is_published)| !is_published) {
            sync_parent(&self.folder)?;
        }
        let number = entries.last().map_or(1, |&(number, _)| number.saturating_add(1));
        let folder = self.partial(number);
        fs::create_dir(&folder).map_err(at(&folder))?;
        // What crashes and full disks left behind may be the room that this save needs.
        for (old, _) in entries.into_iter().filter(|&(_, is_published)| !is_published) {
            let _ = fs::remove_dir_all(self.partial(old));
        }
        Ok(number)
    }

    pub(crate) fn draft(&self, number: u64) -> Draft {
        Draft { shelf: self.clone(), number, folder: self.partial(number) }
    }

    /// Publishes the values of `source` as a checkpoint with no optimizer state.
    pub(crate) fn seed(&self, layout: &Layout, lora_rank: u32, source: &dyn Source) -> Result<()> {
        let (draft, whole) =
            (self.draft(self.start_draft()?), layout.partitioned(Partition::Shards(1)));
        let mut manifest = Manifest::new(layout.dtype(), lora_rank, Default::default());
        manifest.set_shards(Kind::Parameters, 1);
        draft.write_manifest(&manifest)?;
        let mut file = draft.create(Kind::Parameters, &whole, 0)?;
        file.append_all(source)?;
        draft.seal(file).and_then(|()| draft.publish())
    }

    /// Whether a save has ever been started here.
    pub(crate) fn exists(&self) -> bool {
        self.folder.exists()
    }

    pub(crate) fn newest(&self) -> Result<u64> {
        let entries = if self.exists() { self.entries()? } else { Vec::new() };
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
        for entry in fs::read_dir(&self.folder).map_err(at(&self.folder))? {
            let name = entry.map_err(at(&self.folder))?.file_name().to_string_lossy().into_owned();
            let stem = name.strip_suffix(PARTIAL).unwrap_or(&name);
            let number = stem.parse::<u64>().ok().filter(|number| format!("{number:06}") == stem);
            entries.extend(number.map(|number| (number, stem == name)));
        }
        entries.sort_unstable();
        Ok(entries)
    }

    /// Removes all but the newest. One that stays is tried again after the next save.
    fn prune(&self) {
        let published = self.entries().unwrap_or_default().into_iter().filter(|entry| entry.1);
        for (number, _) in published.rev().skip(self.keep) {
            // Renamed first, so that a crash leaves no half of one under a published name.
            let doomed = self.partial(number);
            let _ = fs::rename(self.published(number), &doomed)
                .and_then(|()| fs::remove_dir_all(doomed));
        }
    }
}

impl Draft {
    pub(crate) fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        let path = self.folder.join(MANIFEST);
        let text = serde_json::to_vec_pretty(manifest).map_err(|error| at(&path)(error.into()))?;
        write_durably(&path, &text)?;
        write_checksum(&path, XxHash3_64::oneshot(&text))
    }

    pub(crate) fn create<'a>(
        &self,
        kind: Kind,
        layout: &'a Layout,
        rank: u32,
    ) -> Result<TensorFile<'a>> {
        if !self.folder.is_dir() {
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
        let published = self.shelf.published(self.number);
        if self.is_complete() {
            match sync_folder(&self.folder).and_then(|()| fs::rename(&self.folder, &published)) {
                Ok(()) => {
                    sync_parent(&published)?;
                    self.shelf.prune();
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(at(&self.folder)(error)),
            }
        }
        Ok(published.is_dir())
    }

    /// For when every rank has said that its files are written.
    pub(crate) fn publish(&self) -> Result<()> {
        let is_published = self.publish_if_complete()?;
        is_published.then_some(()).ok_or_else(|| self.not_shared("some ranks' files are not here"))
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
        let is_sealed = |name: &str| checksum_path(&self.folder.join(name)).exists();
        let manifest =
            || serde_json::from_slice::<Manifest>(&fs::read(self.folder.join(MANIFEST)).ok()?).ok();
        is_sealed(MANIFEST) && manifest().is_some_and(|it| it.files().all(|name| is_sealed(&name)))
    }
}

pub(super) fn checksum_path(file: &Path) -> PathBuf {
    with_suffix(file, ".xxh3")
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// A checksum's presence says that its file is whole, so it appears all at once itself.
fn write_checksum(file: &Path, checksum: u64) -> Result<()> {
    let path = checksum_path(file);
    let partial = with_suffix(&path, PARTIAL);
    write_durably(&partial, format!("{checksum:016x}\n").as_bytes())?;
    fs::rename(&partial, &path).map_err(at(&path))
}

pub(super) fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    File::create(path).and_then(write).map_err(at(path))
}

/// Makes the name of `path` survive a loss of power.
pub(super) fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.join("..");
    sync_folder(&parent).map_err(at(&parent))
}

pub(super) fn sync_folder(folder: &Path) -> std::io::Result<()> {
    File::open(folder)?.sync_all()
}

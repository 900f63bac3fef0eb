//! Reads a published checkpoint, whatever the number of ranks that wrote it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value};
use shardlock_model::layout::{Layout, Partition};
use shardlock_model::{Dtype, Extent, Tensor};
use twox_hash::XxHash3_64;

use super::directory::checksum_path;
use super::file::{data_offsets, header};
use super::{FORMAT, MANIFEST, Manifest, TensorSet};
use crate::device::lock;
use crate::error::{Error, Result, at, invalid};
use crate::progress::Progress;
use crate::source::{Source, read_extents};

const FALL_BACK: &str =
    "restore it from a copy, or remove its folder to resume from the one before";

pub(crate) struct SavedCheckpoint {
    manifest: Manifest,
    parameters: Shards,
    optimizer: Shards,
}

/// The files of one kind.
struct Shards {
    folder: PathBuf,
    kind: TensorSet,
    count: u32,
    layout: Layout,
    indices: HashMap<String, usize>,
    /// Where each tensor starts in the files that have been read from.
    offsets: Mutex<HashMap<u32, Arc<[u64]>>>,
}

impl SavedCheckpoint {
    /// Opens a checkpoint that should have the tensors of `layout`.
    pub(crate) fn open(folder: &Path, layout: &Layout) -> Result<Self> {
        let manifest = Manifest::read(folder)?;
        let shards = |kind, count, layout: Layout| {
            let names = layout.tensors().iter().map(|tensor| tensor.name.clone());
            let indices = names.zip(0..).collect();
            let layout = layout.partitioned(Partition::Shards(count));
            Shards {
                folder: folder.to_owned(),
                kind,
                count,
                layout,
                indices,
                offsets: Mutex::default(),
            }
        };
        Ok(Self {
            parameters: shards(
                TensorSet::Parameters,
                manifest.parameter_shards,
                layout.typed(manifest.dtype),
            ),
            optimizer: shards(TensorSet::Optimizer, manifest.optimizer_shards, layout.moments()),
            manifest,
        })
    }

    /// Checks the checksums and tensors of one of `ranks` shares of the files.
    pub(crate) fn verify(&self, rank: u32, ranks: u32) -> Result<()> {
        [&self.parameters, &self.optimizer].into_iter().try_for_each(|shards| {
            (rank..shards.count)
                .step_by(ranks.max(1) as usize)
                .try_for_each(|file| shards.verify(file))
        })
    }

    /// Checks all the files of the parameters.
    pub(super) fn verify_parameters(&self) -> Result<()> {
        (0..self.parameters.count).try_for_each(|file| self.parameters.verify(file))
    }

    pub(crate) fn source(&self, kind: TensorSet) -> &dyn Source {
        if kind == TensorSet::Parameters { &self.parameters } else { &self.optimizer }
    }

    pub(crate) fn progress(&self) -> Progress {
        let steps = if self.optimizer.count > 0 { self.manifest.progress.steps } else { 0 };
        Progress { steps, ..self.manifest.progress.clone() }
    }
}

impl Manifest {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        check_sum(&path)?;
        let text = fs::read(&path).map_err(at(&path))?;
        // Every format has this field and the checksum of its file, whatever else changes.
        let format = serde_json::from_slice::<Value>(&text).map(|it| it["format"].as_u64());
        let problem = match (format, serde_json::from_slice::<Self>(&text)) {
            (Ok(Some(format)), _) if format > FORMAT.into() => format!(
                "it has format {format}, and this release reads up to format {FORMAT}; \
                 upgrade shardlock"
            ),
            (_, Ok(manifest)) if manifest.format > 0 && manifest.parameter_shards > 0 => {
                return Ok(manifest);
            }
            (_, Ok(_)) => format!("it names no format or no files; {FALL_BACK}"),
            (_, Err(error)) => format!("it is no checkpoint's manifest ({error}); {FALL_BACK}"),
        };
        Err(Error::Checkpoint { path, problem })
    }
}

impl Shards {
    fn path(&self, rank: u32) -> PathBuf {
        self.folder.join(self.kind.file_name(rank, self.count))
    }

    fn verify(&self, rank: u32) -> Result<()> {
        let path = self.path(rank);
        check_sum(&path)?;
        let (length, file) = open(&path)?;
        let found: Map<String, Value> =
            serde_json::from_reader(io::BufReader::new(file.take(length)))
                .map_err(|e| at(&path)(e.into()))?;
        let expected = header(&self.layout, rank);
        let differs = |key: &str| {
            let field = |header: &Map<String, Value>, name: &str| {
                header.get(name).map(|it| it[key].clone())
            };
            expected
                .keys()
                .chain(found.keys())
                .find(|name| field(&expected, name) != field(&found, name))
        };
        match ["shape", "dtype", "data_offsets"].into_iter().find_map(differs) {
            Some(name) => {
                let problem =
                    format!("it is of another model or adapter, which differs in {name:?}");
                Err(Error::Checkpoint { path, problem })
            }
            None => Ok(()),
        }
    }

    fn offsets(&self, rank: u32) -> Result<Arc<[u64]>> {
        if let Some(known) = lock(&self.offsets).get(&rank) {
            return Ok(known.clone());
        }
        let start = open(&self.path(rank))?.0.saturating_add(8);
        let offsets: Arc<[u64]> =
            data_offsets(&self.layout, rank).iter().map(|at| start.saturating_add(*at)).collect();
        lock(&self.offsets).insert(rank, offsets.clone());
        Ok(offsets)
    }
}

/// An optimizer that had no state reads as zeros, which is the same thing.
impl Source for Shards {
    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        let Some(&index) = self.indices.get(&tensor.name) else {
            return invalid(format!("the checkpoint has no {:?}", tensor.name));
        };
        if self.count == 0 {
            into.fill(0);
            return Ok(());
        }
        let each = tensor.shard_elements(self.count).max(1);
        let stored = self.layout.dtype();
        let extent = |rank: u64| {
            let start = elements.start.max(rank * each);
            let end = elements.end.min((rank + 1) * each);
            let offset = self.offsets(rank as u32)?[index] + stored.bytes(start - rank * each).0;
            Ok(Extent {
                file: self.path(rank as u32).into(),
                offset,
                bytes: stored.bytes(end - start).0,
            })
        };
        let extents: Result<Vec<_>> =
            (elements.start / each..elements.end.div_ceil(each)).map(extent).collect();
        read_extents(extents?, stored, dtype, into)
    }
}

/// The length of a file's header, and the file at the start of that header.
fn open(path: &Path) -> Result<(u64, File)> {
    let mut file = File::open(path).map_err(at(path))?;
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(at(path))?;
    Ok((u64::from_le_bytes(length), file))
}

fn check_sum(path: &Path) -> Result<()> {
    let damaged = |path: &Path, what: &str| Error::Checkpoint {
        path: path.to_owned(),
        problem: format!("{what}; {FALL_BACK}"),
    };
    let unreadable = |path: &Path, error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => damaged(path, "it is missing"),
        _ => at(path)(error),
    };
    let mut file = File::open(path).map_err(|error| unreadable(path, error))?;
    let sum_path = checksum_path(path);
    let recorded = fs::read(&sum_path).map_err(|error| unreadable(&sum_path, error))?;
    let mut hasher = XxHash3_64::new();
    let mut chunk = vec![0; 1 << 18];
    while let read @ 1.. = file.read(&mut chunk).map_err(at(path))? {
        hasher.write(&chunk[..read]);
    }
    let matches = recorded.trim_ascii() == format!("{:016x}", hasher.finish()).as_bytes();
    if matches { Ok(()) } else { Err(damaged(path, "it is corrupt: its checksum does not match")) }
}

//! Where each tensor of an architecture lies in a set of safetensors files.

mod error;
mod header;
mod infer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use error::CheckpointError;
use error::CheckpointFault;
use header::{Entries, HeaderEntry};
pub use header::{Extent, Header};

use crate::{Architecture, Dtype, Tensor};

/// An index of weight files that has been checked against an [`Architecture`].
///
/// Every tensor of that architecture is there, in its shape and within its file. Only a value head
/// may be absent, since a critic usually starts from a language model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Stored>,
    unused: Vec<String>,
}

/// One tensor of a [`Checkpoint`]: little-endian elements in row-major order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    /// The dtype in the file.
    pub dtype: Dtype,
    /// The same shape as in the architecture.
    pub shape: Vec<u64>,
    /// One piece, unless experts that are stacked in memory were saved one by one.
    pieces: Vec<Extent>,
}

impl Checkpoint {
    /// Finds every tensor of `architecture` in `headers`. Errors about no one file name `folder`.
    pub fn new(
        architecture: &Architecture,
        folder: &Path,
        headers: &[Header],
    ) -> Result<Self, CheckpointError> {
        let entries = header::merge(headers)?;
        let mut tensors = BTreeMap::new();
        for tensor in architecture.tensors() {
            match locate(tensor, architecture, &entries)? {
                Some(stored) => drop(tensors.insert(tensor.name.clone(), stored)),
                None if architecture.value_head && tensor.name.starts_with("score.") => {}
                None => {
                    let is_head = tensor.name == architecture.head;
                    return Err(CheckpointFault::Missing { tensor: tensor.name.clone(), is_head }
                        .at(folder));
                }
            }
        }
        refuse_further_layers(architecture, &entries)?;
        let pieces = tensors.values().flat_map(|stored| &stored.pieces);
        let used: BTreeSet<_> = pieces.map(|piece| (&piece.file, piece.offset)).collect();
        let unused =
            entries.iter().filter(|(_, it)| !used.contains(&(&it.extent.file, it.extent.offset)));
        let unused = unused.map(|(&name, _)| name.to_owned()).collect();
        Ok(Self { tensors, unused })
    }

    /// The tensors in the files that the architecture has no place for.
    pub fn unused(&self) -> &[String] {
        &self.unused
    }

    /// The tensor that the architecture lists as `name`.
    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    /// The files that the text of a `model.safetensors.index.json` at `path` names, sorted.
    pub fn indexed_files(path: &Path, text: &str) -> Result<Vec<String>, CheckpointError> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| CheckpointFault::Index(error.to_string()).at(path))?;
        let mut files: Vec<String> = index.weight_map.into_values().collect();
        files.sort();
        files.dedup();
        let outside = |name: &&String| name.contains(['/', '\\', ':']) || name.starts_with('.');
        match files.iter().find(outside) {
            Some(name) => {
                Err(CheckpointFault::Index(format!("{name:?} is not a plain file name")).at(path))
            }
            None => Ok(files),
        }
    }
}

impl Stored {
    /// The runs of bytes that hold `elements`, in order. Rows `a..b` are the elements
    /// `a * columns..b * columns`. Elements past the end have none.
    pub fn extents(&self, elements: Range<u64>) -> impl Iterator<Item = Extent> {
        let wanted = self.dtype.bytes(elements.start).0..self.dtype.bytes(elements.end).0;
        let mut passed = 0_u64;
        self.pieces.iter().filter_map(move |piece| {
            let start = wanted.start.saturating_sub(passed);
            let end = wanted.end.saturating_sub(passed).min(piece.bytes);
            passed = passed.saturating_add(piece.bytes);
            let file = &piece.file;
            (start < end).then(|| Extent {
                file: Arc::clone(file),
                offset: piece.offset + start,
                bytes: end - start,
            })
        })
    }
}

fn locate(
    tensor: &Tensor,
    architecture: &Architecture,
    entries: &Entries<'_>,
) -> Result<Option<Stored>, CheckpointError> {
    for name in spellings(&tensor.name, architecture) {
        if let Some(entry) = entries.get(name.as_str()) {
            return join(tensor, &[(name, entry)], &tensor.shape).map(Some);
        }
        if let Some((names, shape)) = unstacked(&name, &tensor.shape) {
            let find = |name: String| entries.get(name.as_str()).map(|&entry| (name, entry));
            if let Some(pieces) = names.map(find).collect::<Option<Vec<_>>>() {
                return join(tensor, &pieces, &shape).map(Some);
            }
        }
    }
    Ok(None)
}

/// The names under which publishers and the versions of transformers have saved one tensor.
fn spellings(name: &str, architecture: &Architecture) -> impl Iterator<Item = String> {
    let backbone = &architecture.backbone;
    let within = name.strip_prefix(backbone).and_then(|rest| rest.strip_prefix('.'));
    let tied = architecture.ties.iter().filter(move |tie| tie.tensor == name);
    let renamed = [
        within.map(str::to_owned),
        within.map(|rest| format!("{backbone}.language_model.{rest}")),
        name.starts_with("visual.").then(|| format!("model.{name}")),
        name.contains(".mlp.").then(|| name.replace(".mlp.", ".block_sparse_moe.")),
    ];
    std::iter::once(name.to_owned())
        .chain(renamed.into_iter().flatten())
        .chain(tied.map(|tie| tie.alias.clone()))
}

/// The matrices that make up stacked experts, in order, and the shape of each.
fn unstacked(name: &str, shape: &[u64]) -> Option<(impl Iterator<Item = String>, [u64; 2])> {
    let ((module, leaf), &[experts, rows, columns]) = (name.rsplit_once('.')?, shape) else {
        return None;
    };
    let matrices: &[&str] = match (leaf, module.contains("block_sparse_moe")) {
        ("gate_up_proj", false) => &["gate_proj", "up_proj"],
        ("gate_up_proj", true) => &["w1", "w3"],
        ("down_proj", false) => &["down_proj"],
        ("down_proj", true) => &["w2"],
        _ => return None,
    };
    let names = (0..experts).flat_map(move |expert| {
        matrices.iter().map(move |matrix| format!("{module}.{expert}.{matrix}.weight"))
    });
    Some((names, [rows / matrices.len() as u64, columns]))
}

/// Checks that each piece has `shape` and that all have one dtype that we can read.
fn join(
    tensor: &Tensor,
    pieces: &[(String, &HeaderEntry)],
    shape: &[u64],
) -> Result<Stored, CheckpointError> {
    let mut common = None;
    for (name, entry) in pieces {
        let tensor = name.clone();
        let file = &entry.extent.file;
        let dtype =
            entry.dtype.parse().ok().filter(|dtype| *common.get_or_insert(*dtype) == *dtype);
        if dtype.is_none() {
            return Err(CheckpointFault::Dtype { tensor, dtype: entry.dtype.clone() }.at(file));
        }
        if let &[experts, rows, columns] = shape
            && rows != columns
            && entry.shape == [experts, columns, rows]
        {
            return Err(CheckpointFault::TransposedExperts { tensor }.at(file));
        }
        if entry.shape != shape {
            let found = entry.shape.clone();
            let expected = shape.to_vec();
            return Err(CheckpointFault::Shape { tensor, found, expected }.at(file));
        }
    }
    let pieces = pieces.iter().map(|(_, entry)| entry.extent.clone()).collect();
    Ok(Stored { dtype: common.unwrap_or(Dtype::F32), shape: tensor.shape.clone(), pieces })
}

/// Loading the first layers of a deeper model would succeed, and give nonsense.
fn refuse_further_layers(
    architecture: &Architecture,
    entries: &Entries<'_>,
) -> Result<(), CheckpointError> {
    let layers = architecture.dimensions.layers;
    let next = format!("{}.layers.{layers}.", architecture.backbone);
    // Sparse models keep a layer for speculative decoding there.
    let found =
        entries.range(next.as_str()..).next().filter(|_| architecture.dimensions.experts == 0);
    match found.filter(|(name, _)| name.starts_with(&next)) {
        Some((&name, entry)) => {
            Err(CheckpointFault::FurtherLayer { tensor: name.to_owned(), layers }
                .at(&entry.extent.file))
        }
        None => Ok(()),
    }
}

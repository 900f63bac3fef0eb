//! The executors of all ranks, and whole tensors put together from what each holds.

use std::hash::Hasher;
use std::ops::Range;

use shardlock_core::{Machine, PartId};
use shardlock_model::layout::Layout;
use shardlock_model::{Dtype, Slice};
use twox_hash::XxHash3_64;

use crate::error::{Result, invalid};
use crate::executor::{Executor, View};
use crate::source::{Aligned, cast};

/// There is at least one.
pub(super) struct Executors(pub Vec<Executor>);

impl Executors {
    /// The machine, which is the same on every rank.
    pub(super) fn machine(&self) -> &Machine {
        self.0[0].machine()
    }

    pub(super) fn layout(&self, part: PartId) -> Result<&Layout> {
        self.0[0].layout(part)
    }

    /// One copy of `part` from each rank that has any.
    pub(super) fn first_views(&self, part: PartId) -> impl Iterator<Item = View<'_>> {
        self.0.iter().filter_map(move |executor| executor.views(part).into_iter().next())
    }

    /// Each rank's hash of its own bytes of `part`.
    pub(super) fn hash_on_each(&mut self, part: PartId) -> Result<Vec<Option<u64>>> {
        on_threads(&mut self.0, |executor| {
            executor.views(part).first().map(View::digest).transpose()
        })
    }

    /// A hash of all the tensors of `part`, which does not depend on how ranks divide them.
    pub(super) fn digest(&self, part: PartId) -> Result<u64> {
        let mut hasher = XxHash3_64::new();
        for index in 0..self.layout(part)?.tensors().len() {
            hasher.write(&self.assemble(part, index)?);
        }
        Ok(hasher.finish())
    }

    /// A whole tensor, from the first ranks that between them have all of it.
    pub(super) fn assemble(&self, part: PartId, index: usize) -> Result<Aligned> {
        let layout = self.layout(part)?;
        let mut views = self.first_views(part).peekable();
        let (Some(tensor), Some(first)) = (layout.tensors().get(index), views.peek()) else {
            return invalid("no rank has that tensor at rest");
        };
        let mut whole = Aligned::zeroed(layout.dtype().bytes(tensor.elements()).0);
        let sharing = first.layout().partition().ranks() as usize;
        for view in views.take(sharing) {
            let found = read(view, index)?;
            for (ours, theirs) in rows(view, index) {
                whole[theirs].copy_from_slice(&found[ours]);
            }
        }
        Ok(whole)
    }
}

/// A view's slice of one tensor.
pub(super) fn read(view: View<'_>, index: usize) -> Result<Aligned> {
    let mut bytes = Aligned::zeroed(view.layout().dtype().bytes(view.slice(index).elements()).0);
    view.read(index, &mut bytes)?;
    Ok(bytes)
}

/// The bytes of each row of a view's slice: in the slice, and in the whole tensor.
pub(super) fn rows(
    view: View<'_>,
    index: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<> {
    let Slice { rows, columns } = view.slice(index);
    let width = view.layout().dtype().width();
    let pitch = view.layout().tensors()[index].columns();
    let length = columns.end - columns.start;
    let bytes = move |start: u64| (start * width) as usize..((start + length) * width) as usize;
    (0..)
        .zip(rows)
        .map(move |(ours, row)| (bytes(ours * length), bytes(row * pitch + columns.start)))
}

/// The same elements in another dtype.
pub(super) fn recast(bytes: &[u8], from: Dtype, to: Dtype) -> Result<Aligned> {
    let mut converted = Aligned::zeroed(to.bytes(bytes.len() as u64 / from.width()).0);
    cast(bytes, from, &mut converted, to)?;
    Ok(converted)
}

/// Runs `body` on a thread for each input. Of several errors, it returns a cause and not an echo.
pub(super) fn on_threads<T: Send, R: Send>(
    inputs: impl IntoIterator<Item = T>,
    body: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let outcomes = crate::threads::on_threads(inputs, |input| Ok(body(input)))?;
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.min_by_key(|error| error.is_echo()) {
        Some(error) => Err(error.clone()),
        None => outcomes.into_iter().collect(),
    }
}

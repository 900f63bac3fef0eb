//! Checks what each transition leaves behind, by reading the ranks' memory directly.
//!
//! Where the layout stays, a hash from before is compared with one from after. Where it changes,
//! every rank's slice of every tensor is compared with the whole tensor, byte for byte.

use std::collections::BTreeMap;
use std::hash::Hasher;

use shardlock_core::{
    Access, Bytes, CardCopy, Change, Contents, Effects, ModelId, Part, PartId, Transition,
};
use shardlock_model::{Slice, Tensor};
use twox_hash::XxHash3_64;

use super::on_threads;
use super::stand_in::StandIn;
use crate::error::{Error, Result, invalid};
use crate::source::{Aligned, cast};
use crate::{Executor, Setup, View};

type Rank = (Executor, StandIn);

#[derive(Default)]
pub(super) struct Audit {
    pub verified: Bytes,
    /// Saves are only worth hashing if something reads them back.
    pub expects_resume: bool,
    /// Each rank's hash of a part that has moved since it was last written.
    hashes: BTreeMap<PartId, Vec<Option<u64>>>,
    /// The digest of each part in its model's newest checkpoint.
    saved: BTreeMap<PartId, u64>,
}

impl Audit {
    pub(super) fn before(
        &mut self,
        setup: &Setup,
        ranks: &mut [Rank],
        effects: &Effects,
    ) -> Result<()> {
        for change in
            effects.changes().iter().filter(|change| has_values(change.from.contents, change))
        {
            if crosses(effects, change) && !self.hashes.contains_key(&change.part) {
                self.hashes.insert(change.part, hash(ranks, change.part)?);
            }
        }
        match effects.transition() {
            Transition::Save { model, .. } if self.expects_resume => {
                self.saved.retain(|part, _| part.model != model);
                for change in effects.changes().iter().filter(|change| change.from.exists()) {
                    self.saved.insert(change.part, digest(ranks, change.part)?);
                }
                Ok(())
            }
            Transition::Resume(model) => seed_checkpoint(setup, model),
            _ => Ok(()),
        }
    }

    pub(super) fn after(
        &mut self,
        setup: &Setup,
        ranks: &mut [Rank],
        effects: &Effects,
    ) -> Result<()> {
        let transition = effects.transition();
        for change in effects.changes() {
            let (part, from, to) = (change.part, change.from, change.to);
            let is_reshaped = matches!(transition, Transition::Shard(_));
            if matches!(change.access, Access::Update | Access::Overwrite)
                || !to.exists()
                || is_reshaped
            {
                self.hashes.remove(&part);
            }
            if !has_values(to.contents, change) || to.pending.is_some() {
                continue;
            }
            let wrong = match transition {
                Transition::Load { .. }
                | Transition::Fill(_)
                | Transition::Start { .. }
                | Transition::Reload { .. }
                | Transition::Shard(_) => {
                    if to.contents == Contents::Source {
                        self.compare_with_source(setup, ranks, part)?
                    } else {
                        None
                    }
                }
                Transition::Gather(_) if from != to && to.card == Some(CardCopy::Gathered) => {
                    self.compare(ranks, part, |index, _| assemble(ranks, part, index))?
                }
                Transition::Sync { from, options, .. } if change.access == Access::Overwrite => {
                    self.compare_with_sender(setup, ranks, from, part, options.only_adapter)?
                }
                Transition::Resume(_) => self.compare_with_checkpoint(ranks, part)?,
                _ if crosses(effects, change) || from.pending.is_some() => {
                    self.compare_hashes(ranks, part)?
                }
                _ => None,
            };
            if let Some(what) = wrong {
                let (part, transition) = (setup.names.show(&part), setup.names.show(&transition));
                return Err(Error::Mismatch(format!(
                    "after `{transition}`, `{part}` is wrong {what}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn digest_of_replicas(
        &mut self,
        setup: &Setup,
        ranks: &[Rank],
        part: PartId,
    ) -> Result<Option<u64>> {
        if ranks
            .iter()
            .any(|(executor, _)| executor.machine().part(part).contents == Contents::Undefined)
        {
            return Ok(None);
        }
        match self.compare(ranks, part, |index, _| assemble(ranks, part, index))? {
            Some(what) => Err(Error::Mismatch(format!(
                "copies of `{}` differ {what}",
                setup.names.show(&part)
            ))),
            None => digest(ranks, part).map(Some),
        }
    }

    fn compare_hashes(&mut self, ranks: &mut [Rank], part: PartId) -> Result<Option<String>> {
        let Some(before) = self.hashes.get(&part) else { return Ok(None) };
        let after = hash(ranks, part)?;
        self.verified += ranks
            .iter()
            .filter_map(|rank| first_view(rank, part))
            .map(|it| it.layout().bytes())
            .sum();
        Ok(before
            .iter()
            .zip(&after)
            .position(|(a, b)| a != b)
            .map(|rank| format!("on rank {rank}")))
    }

    fn compare_with_source(
        &mut self,
        setup: &Setup,
        ranks: &[Rank],
        part: PartId,
    ) -> Result<Option<String>> {
        let index = part.model.index();
        let (layout, Some(source)) = setup.models[index].part(&setup.spec.models[index], part.part)
        else {
            return Ok(None);
        };
        self.compare(ranks, part, |_, tensor| {
            let mut whole = Aligned::zeroed(layout.dtype().bytes(tensor.elements()).0);
            source.read(tensor, 0..tensor.elements(), layout.dtype(), &mut whole).map(|()| whole)
        })
    }

    fn compare_with_sender(
        &mut self,
        setup: &Setup,
        ranks: &[Rank],
        sender: ModelId,
        part: PartId,
        only_adapter: bool,
    ) -> Result<Option<String>> {
        let layout = |part| ranks[0].0.layout(part);
        let (base, trained) = (
            sender.part(Part::Weights),
            sender.part(setup.spec.models[sender.index()].trained_part()),
        );
        let (in_base, dtype) = (layout(base)?.tensors().len(), layout(part)?.dtype());
        self.compare_from(ranks, part, if only_adapter { in_base } else { 0 }, |index, tensor| {
            let (sent, index) =
                index.checked_sub(in_base).map_or((base, index), |index| (trained, index));
            let mut whole = Aligned::zeroed(dtype.bytes(tensor.elements()).0);
            cast(&assemble(ranks, sent, index)?, layout(sent)?.dtype(), &mut whole, dtype)
                .map(|()| whole)
        })
    }

    fn compare_with_checkpoint(&mut self, ranks: &[Rank], part: PartId) -> Result<Option<String>> {
        let Some(&saved) = self.saved.get(&part) else { return Ok(None) };
        let whole = ranks[0].0.layout(part)?;
        self.verified +=
            whole.tensors().iter().map(|tensor| whole.dtype().bytes(tensor.elements())).sum();
        Ok((digest(ranks, part)? != saved).then(|| "against what was saved".to_owned()))
    }

    fn compare(
        &mut self,
        ranks: &[Rank],
        part: PartId,
        expected: impl Fn(usize, &Tensor) -> Result<Aligned>,
    ) -> Result<Option<String>> {
        self.compare_from(ranks, part, 0, expected)
    }

    /// Where the first copy of any tensor from `first` on differs from `expected`.
    fn compare_from(
        &mut self,
        ranks: &[Rank],
        part: PartId,
        first: usize,
        expected: impl Fn(usize, &Tensor) -> Result<Aligned>,
    ) -> Result<Option<String>> {
        let layout = ranks[0].0.layout(part)?;
        for (index, tensor) in layout.tensors().iter().enumerate().skip(first) {
            let whole = expected(index, tensor)?;
            for (rank, (executor, _)) in ranks.iter().enumerate() {
                for view in executor.views(part) {
                    let found = read(view, index)?;
                    self.verified += Bytes(found.len() as u64);
                    if rows(view, index).any(|(ours, theirs)| found[ours] != whole[theirs]) {
                        return Ok(Some(format!("in {} on rank {rank}", tensor.name)));
                    }
                }
            }
        }
        Ok(None)
    }
}

fn has_values(contents: Contents, change: &Change) -> bool {
    contents != Contents::Undefined && change.part.part != Part::Kv
}

/// Whether a part goes over the link as it is.
fn crosses(effects: &Effects, change: &Change) -> bool {
    let is_plain =
        change.access == Access::Move && !matches!(effects.transition(), Transition::Shard(_));
    is_plain && (change.uploads() || change.downloads())
}

fn first_view(rank: &Rank, part: PartId) -> Option<View<'_>> {
    rank.0.views(part).into_iter().next()
}

fn hash(ranks: &mut [Rank], part: PartId) -> Result<Vec<Option<u64>>> {
    on_threads(ranks, |rank| first_view(rank, part).map(|view| view.digest()).transpose())
}

fn digest(ranks: &[Rank], part: PartId) -> Result<u64> {
    let mut hasher = XxHash3_64::new();
    for index in 0..ranks[0].0.layout(part)?.tensors().len() {
        hasher.write(&assemble(ranks, part, index)?);
    }
    Ok(hasher.finish())
}

/// A whole tensor, from the first ranks that between them have all of it.
pub(super) fn assemble(ranks: &[Rank], part: PartId, index: usize) -> Result<Aligned> {
    let layout = ranks[0].0.layout(part)?;
    let mut views = ranks.iter().filter_map(|rank| first_view(rank, part)).peekable();
    let (Some(tensor), Some(first)) = (layout.tensors().get(index), views.peek()) else {
        return invalid("no rank has that tensor at rest");
    };
    let mut whole = Aligned::zeroed(layout.dtype().bytes(tensor.elements()).0);
    let sharing = first.layout().partition().ranks() as usize;
    for view in views.take(sharing) {
        let found = read(view, index)?;
        rows(view, index).for_each(|(ours, theirs)| whole[theirs].copy_from_slice(&found[ours]));
    }
    Ok(whole)
}

fn read(view: View<'_>, index: usize) -> Result<Aligned> {
    let mut bytes = Aligned::zeroed(view.layout().dtype().bytes(view.slice(index).elements()).0);
    view.read(index, &mut bytes).map(|()| bytes)
}

type Place = std::ops::Range<usize>;

/// The bytes of each row of a view's slice: in the slice, and in the whole tensor.
fn rows(view: View<'_>, index: usize) -> impl Iterator<Item = (Place, Place)> + use<> {
    let (Slice { rows, columns }, width) = (view.slice(index), view.layout().dtype().width());
    let (pitch, length) = (view.layout().tensors()[index].columns(), columns.end - columns.start);
    let bytes = move |start: u64| (start * width) as usize..((start + length) * width) as usize;
    (0..)
        .zip(rows)
        .map(move |(ours, row)| (bytes(ours * length), bytes(row * pitch + columns.start)))
}

/// A job that starts by resuming has nothing to resume from here, so it gets its source's values.
fn seed_checkpoint(setup: &Setup, model: ModelId) -> Result<()> {
    let Some(checkpoints) = &setup.checkpoints else { return Ok(()) };
    let shelf = checkpoints.shelf(&setup.names.show(&model).to_string());
    let spec = &setup.spec.models[model.index()];
    match setup.models[model.index()].part(spec, spec.trained_part()) {
        (layout, Some(source)) if !shelf.exists() => {
            shelf.seed(&layout, setup.trained_rank(model), &*source)
        }
        _ => Ok(()),
    }
}

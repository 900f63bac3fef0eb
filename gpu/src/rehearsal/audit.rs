//! Checks what each transition leaves behind, by reading the ranks' memory directly.
//!
//! Where a part only crosses the host link, each rank's hash from before is compared with one from
//! after. Otherwise the audit works out what each whole tensor should be, and compares every rank's
//! slice with that. If the transition destroys what that is worked out from, as `merge` does, the
//! audit works it out first and keeps only a hash of each tensor.

use std::collections::BTreeMap;

use shardlock_core::{
    Access, Bytes, CardCopy, Change, Contents, Effects, ModelId, Part, PartId, SyncOptions,
    Transition,
};
use shardlock_model::Tensor;
use shardlock_model::layout::Partition;
use twox_hash::XxHash3_64;

use super::executors::{Executors, read, recast, rows};
use super::lora;
use crate::checkpoint::{Manifest, TensorSet};
use crate::error::{Error, Result};
use crate::executor::Setup;
use crate::source::Aligned;

/// Says where a part is wrong, if it is.
type Discrepancy = Option<String>;

#[derive(Default)]
pub(super) struct Audit {
    pub verified: Bytes,
    /// Saves are only worth hashing if something reads them back.
    pub ignores_saves: bool,
    /// Each rank's hash of a part that has moved since it was last written.
    rank_hashes: BTreeMap<PartId, Vec<Option<u64>>>,
    /// The hash that each whole tensor of a part should have after the present transition.
    expected: BTreeMap<PartId, Vec<u64>>,
    /// The same after a part has read the newest checkpoint, by `resume` or by `reload`.
    saved: BTreeMap<PartId, Vec<u64>>,
}

impl Audit {
    pub(super) fn before(
        &mut self,
        setup: &Setup,
        ranks: &mut Executors,
        effects: &Effects,
    ) -> Result<()> {
        self.expected.clear();
        let transition = effects.transition();
        for change in effects.changes().iter().filter(|it| has_values(it.from.contents, it)) {
            let part = change.part;
            if crosses(effects, change) && !self.rank_hashes.contains_key(&part) {
                self.rank_hashes.insert(part, ranks.hash_on_each(part)?);
            }
            let is_written = change.access == Access::Update;
            let expected = match transition {
                Transition::Shard(_) => tensor_hashes(ranks, part, |at| ranks.assemble(part, at))?,
                // A rehearsal's phases write back what they read.
                Transition::Run(_) if is_written => {
                    tensor_hashes(ranks, part, |at| ranks.assemble(part, at))?
                }
                Transition::Merge(model) if is_written => {
                    tensor_hashes(ranks, part, |at| lora::merged(setup, ranks, model, at, 1.0))?
                }
                Transition::Unmerge(model) if is_written => {
                    tensor_hashes(ranks, part, |at| lora::merged(setup, ranks, model, at, -1.0))?
                }
                _ => continue,
            };
            self.expected.insert(part, expected);
        }
        match transition {
            Transition::Save { model, .. } => self.note_checkpoint(setup, ranks, model, effects),
            Transition::Resume(model) => seed_checkpoint(setup, model),
            Transition::Reload { engine, checkpoint: true } => self.expect_reload(ranks, engine),
            _ => Ok(()),
        }
    }

    pub(super) fn after(
        &mut self,
        setup: &Setup,
        ranks: &mut Executors,
        effects: &Effects,
    ) -> Result<()> {
        let transition = effects.transition();
        for change in effects.changes() {
            let is_written = matches!(change.access, Access::Update | Access::Overwrite);
            if is_written || !change.to.exists() || matches!(transition, Transition::Shard(_)) {
                self.rank_hashes.remove(&change.part);
            }
            if !has_values(change.to.contents, change) || change.to.pending.is_some() {
                continue;
            }
            if let Some(what) = self.check(setup, ranks, effects, change)? {
                let part = setup.names.show(&change.part);
                let transition = setup.names.show(&transition);
                return Err(Error::Mismatch(format!(
                    "after `{transition}`, `{part}` is wrong {what}"
                )));
            }
        }
        match transition {
            // The checkpoint may be an earlier run's, which this audit has not seen saved.
            Transition::Resume(model) => self.note_checkpoint(setup, ranks, model, effects),
            _ => Ok(()),
        }
    }

    /// A hash of all of a part, after checking that its replicas agree. `None` if it has no values.
    pub(super) fn digest_of_replicas(
        &mut self,
        setup: &Setup,
        ranks: &Executors,
        part: PartId,
    ) -> Result<Option<u64>> {
        if ranks.machine().part(part).contents == Contents::Undefined {
            return Ok(None);
        }
        match self.compare(ranks, part, 0, |index, _| ranks.assemble(part, index))? {
            Some(what) => {
                let part = setup.names.show(&part);
                Err(Error::Mismatch(format!("copies of `{part}` differ {what}")))
            }
            None => ranks.digest(part).map(Some),
        }
    }

    fn check(
        &mut self,
        setup: &Setup,
        ranks: &mut Executors,
        effects: &Effects,
        change: &Change,
    ) -> Result<Discrepancy> {
        let Change { part, from, to, .. } = *change;
        if let Some(expected) = self.expected.remove(&part) {
            return self.compare_with_hashes(ranks, part, &expected);
        }
        match effects.transition() {
            Transition::Load { .. }
            | Transition::Fill(_)
            | Transition::Start { .. }
            | Transition::Reload { checkpoint: false, .. } => {
                self.compare_with_source(setup, ranks, part)
            }
            Transition::Gather(_) if from != to && to.card == Some(CardCopy::Gathered) => {
                self.compare(ranks, part, 0, |index, _| ranks.assemble(part, index))
            }
            Transition::Sync { from, options, .. } if change.access == Access::Overwrite => {
                self.compare_with_sender(setup, ranks, from, part, options)
            }
            Transition::Resume(_) => match self.saved.get(&part).cloned() {
                Some(saved) => self.compare_with_hashes(ranks, part, &saved),
                None => Ok(None),
            },
            _ if crosses(effects, change) || from.pending.is_some() => {
                self.compare_rank_hashes(ranks, part)
            }
            _ => Ok(None),
        }
    }

    /// Notes that the newest checkpoint of `model` holds what its parts hold now.
    fn note_checkpoint(
        &mut self,
        setup: &Setup,
        ranks: &Executors,
        model: ModelId,
        effects: &Effects,
    ) -> Result<()> {
        if self.ignores_saves {
            return Ok(());
        }
        if let Transition::Save { .. } = effects.transition() {
            self.saved.retain(|part, _| part.model != model);
            for change in effects.changes().iter().filter(|change| change.from.exists()) {
                let part = change.part;
                self.saved.insert(part, tensor_hashes(ranks, part, |at| ranks.assemble(part, at))?);
            }
        }
        let trained = model.part(setup.spec.models[model.index()].trained_part());
        let stored = ranks.layout(trained)?.dtype();
        for (engine, _) in setup.spec.each_model().filter(|(_, it)| it.serves == Some(model)) {
            let weights = engine.part(Part::Weights);
            let dtype = ranks.layout(weights)?.dtype();
            let as_served = |at| recast(&ranks.assemble(trained, at)?, stored, dtype);
            self.saved.insert(weights, tensor_hashes(ranks, trained, as_served)?);
        }
        Ok(())
    }

    /// An engine's last tensors become the checkpoint's. Under LoRA, those before them stay.
    fn expect_reload(&mut self, ranks: &Executors, engine: ModelId) -> Result<()> {
        let part = engine.part(Part::Weights);
        let Some(saved) = self.saved.get(&part) else { return Ok(()) };
        let mut expected = Vec::new();
        for index in 0..ranks.layout(part)?.tensors().len().saturating_sub(saved.len()) {
            expected.push(XxHash3_64::oneshot(&ranks.assemble(part, index)?));
        }
        expected.extend(saved);
        self.expected.insert(part, expected);
        Ok(())
    }

    fn compare_rank_hashes(&mut self, ranks: &mut Executors, part: PartId) -> Result<Discrepancy> {
        let Some(before) = self.rank_hashes.get(&part) else { return Ok(None) };
        let after = ranks.hash_on_each(part)?;
        self.verified += ranks.first_views(part).map(|view| view.layout().bytes()).sum();
        let differing = before.iter().zip(&after).position(|(before, after)| before != after);
        Ok(differing.map(|rank| format!("on rank {rank}")))
    }

    fn compare_with_hashes(
        &mut self,
        ranks: &Executors,
        part: PartId,
        hashes: &[u64],
    ) -> Result<Discrepancy> {
        let mut wrong_tensor = None;
        let wrong_copy = self.compare(ranks, part, 0, |index, tensor| {
            let whole = ranks.assemble(part, index)?;
            if hashes.get(index) != Some(&XxHash3_64::oneshot(&whole)) {
                wrong_tensor.get_or_insert_with(|| format!("in {}", tensor.name));
            }
            Ok(whole)
        })?;
        Ok(wrong_copy.or(wrong_tensor))
    }

    fn compare_with_source(
        &mut self,
        setup: &Setup,
        ranks: &Executors,
        part: PartId,
    ) -> Result<Discrepancy> {
        let index = part.model.index();
        let (layout, Some(source)) = setup.models[index].part(&setup.spec.models[index], part.part)
        else {
            return Ok(None);
        };
        self.compare(ranks, part, 0, |_, tensor| {
            let mut whole = Aligned::zeroed(layout.dtype().bytes(tensor.elements()).0);
            source.read(tensor, 0..tensor.elements(), layout.dtype(), &mut whole)?;
            Ok(whole)
        })
    }

    fn compare_with_sender(
        &mut self,
        setup: &Setup,
        ranks: &Executors,
        sender: ModelId,
        part: PartId,
        options: SyncOptions,
    ) -> Result<Discrepancy> {
        let base = sender.part(Part::Weights);
        let trained = sender.part(setup.spec.models[sender.index()].trained_part());
        let in_base = ranks.layout(base)?.tensors().len();
        let stored = ranks.layout(base)?.dtype();
        let dtype = ranks.layout(part)?.dtype();
        let is_applied = options.only_adapter || !ranks.machine().is_merged(sender);
        let sends_adapter = trained != base && is_applied && !options.only_weights;
        let merges = sends_adapter && setup.spec.models[part.model.index()].serves.is_none();
        let first = if options.only_adapter { in_base } else { 0 };
        self.compare(ranks, part, first, |index, tensor| {
            let sent = match index.checked_sub(in_base) {
                None if merges => lora::merged(setup, ranks, sender, index, 1.0)?,
                None => ranks.assemble(base, index)?,
                Some(index) if sends_adapter => ranks.assemble(trained, index)?,
                Some(_) => Aligned::zeroed(stored.bytes(tensor.elements()).0),
            };
            recast(&sent, stored, dtype)
        })
    }

    /// Where the first copy of any tensor from index `first` on differs from `expected`.
    fn compare(
        &mut self,
        ranks: &Executors,
        part: PartId,
        first: usize,
        mut expected: impl FnMut(usize, &Tensor) -> Result<Aligned>,
    ) -> Result<Discrepancy> {
        for (index, tensor) in ranks.layout(part)?.tensors().iter().enumerate().skip(first) {
            let whole = expected(index, tensor)?;
            for (rank, executor) in ranks.0.iter().enumerate() {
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

/// The hash of `whole(index)` for each tensor of `part`.
fn tensor_hashes(
    ranks: &Executors,
    part: PartId,
    whole: impl Fn(usize) -> Result<Aligned>,
) -> Result<Vec<u64>> {
    let indices = 0..ranks.layout(part)?.tensors().len();
    indices.map(|index| Ok(XxHash3_64::oneshot(&whole(index)?))).collect()
}

/// A job that starts by resuming has nothing to resume from here, so it gets its source's values.
fn seed_checkpoint(setup: &Setup, model: ModelId) -> Result<()> {
    let Some(checkpoints) = &setup.checkpoints else { return Ok(()) };
    let directory = checkpoints.directory(&setup.names.show(&model).to_string());
    let spec = &setup.spec.models[model.index()];
    let (layout, source) = setup.models[model.index()].part(spec, spec.trained_part());
    let Some(source) = source.filter(|_| !directory.exists()) else { return Ok(()) };
    let whole = layout.partitioned(Partition::Shards(1));
    let mut manifest = Manifest::new(layout.dtype(), setup.trained_rank(model), Default::default());
    manifest.set_shards(TensorSet::Parameters, 1);
    let draft = directory.draft(directory.start_draft()?);
    draft.write_manifest(&manifest)?;
    let mut file = draft.create(TensorSet::Parameters, &whole, 0)?;
    file.append_all(&*source)?;
    draft.seal(file)?;
    draft.publish()
}

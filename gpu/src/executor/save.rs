//! `save`, `resume` and `reload from=checkpoint`.

use std::thread::{self, JoinHandle};

use shardlock_core::{Bytes, Change, HostCopy, ModelId, Part, SaveMode, Traffic};
use shardlock_model::layout::{Layout, Partition, buckets};

use super::Executor;
use super::active::ActiveTransition;
use super::arena::HostBytes;
use super::link::{Link, Region};
use super::peers::Voting;
use super::store::{SharedBytes, present};
use super::training::TrainingState;
use crate::checkpoint::{
    CheckpointDir, DraftCheckpoint, Manifest, Ownership, SavedCheckpoint, TensorFile, TensorSet,
    revalidate,
};
use crate::device::Stream;
use crate::device::backend::OwnStream;
use crate::error::{Error, Result, invalid};

/// Bytes of a host copy that are hashed and written at a time.
const CHUNK: u64 = 1 << 20;

/// One model's save that has not been waited for, and what its earlier ones have left.
#[derive(Default)]
pub(super) struct Saver {
    thread: Option<JoinHandle<(Traffic, Result<()>)>>,
    failure: Option<Error>,
    /// On the first rank, what is being written.
    draft: Option<DraftCheckpoint>,
    ownership: Ownership,
}

/// The checkpoint that the ranks have agreed to resume from.
pub(super) struct NewestCheckpoint {
    number: u64,
    saved: SavedCheckpoint,
}

impl Saver {
    /// Waits for this rank's files. A failure stays until the machine has been told of it.
    pub(super) fn join(&mut self, link: &Link) -> Result<()> {
        if let Some(thread) = self.thread.take() {
            let panicked = |_| (Traffic::default(), invalid("the thread of a save panicked"));
            let (traffic, outcome) = thread.join().unwrap_or_else(panicked);
            link.count(traffic);
            self.failure = outcome.err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Forgets a save that has failed, and gives its room on the disk back unless it is whole.
    pub(super) fn give_up(&mut self, link: &Link) {
        let _ = self.join(link);
        self.failure = None;
        if let Some(draft) = self.draft.take()
            && !self.ownership.spares(&draft)
        {
            draft.discard();
        }
    }

    /// For when every rank has said that its files are written.
    fn publish(&mut self) -> Result<()> {
        if let Some(draft) = &self.draft {
            self.ownership.spare(draft);
            draft.publish()?;
        }
        self.draft = None;
        Ok(())
    }
}

/// One rank's share of a save.
struct SaveJob {
    draft: DraftCheckpoint,
    manifest: Option<Manifest>,
    files: Vec<(TensorSet, Layout, u32, SharedBytes)>,
    /// For parts that are read from the GPU.
    staging: Option<HostBytes>,
}

impl SaveJob {
    fn run(self, link: &Link) -> Result<()> {
        if let Some(manifest) = &self.manifest {
            self.draft.write_manifest(manifest)?;
        }
        for (kind, layout, rank, bytes) in &self.files {
            let mut file = self.draft.create(*kind, layout, *rank)?;
            match (bytes, &self.staging) {
                (SharedBytes::Card(buffer), Some(staging)) => {
                    download(link, buffer.all().into(), staging, &mut file)?
                }
                (SharedBytes::Card(_), None) => {
                    return invalid("a save from the GPU needs staging memory");
                }
                (SharedBytes::Host(bytes), _) => buckets(0..bytes.len(), CHUNK)
                    .try_for_each(|range| bytes.read(range, |_, bytes| file.append(bytes)))?,
            }
            self.draft.seal(file)?;
        }
        // Whichever rank is last publishes, so a checkpoint counts without waiting for `wait`.
        self.draft.publish_if_complete().map(drop)
    }
}

fn kind(change: &Change) -> TensorSet {
    if change.part.part == Part::Optimizer { TensorSet::Optimizer } else { TensorSet::Parameters }
}

/// On a stream of the background, since the trainer may be using the others.
fn download(
    link: &Link,
    from: Region<'_>,
    staging: &HostBytes,
    file: &mut TensorFile<'_>,
) -> Result<()> {
    buckets(0..from.len(), staging.len()).try_for_each(|range| {
        let slot = 0..range.end - range.start;
        let copied = link.copy(
            OwnStream::Offload,
            from.bytes(range)?,
            Region::from(staging).bytes(slot.clone())?,
        );
        copied.and(link.card.synchronize_own(OwnStream::Offload).map_err(Error::from))?;
        staging.read(slot, |_, bytes| file.append(bytes))
    })
}

impl Executor {
    /// Before a save starts: sees the one before it published, and refuses settings that JSON
    /// cannot hold.
    pub(super) fn validate_save(&mut self, model: ModelId) -> Result<()> {
        self.models[model.index()].saver.publish()?;
        Ok(self.models[model.index()].training.state.next_step(0).factors().map(drop)?)
    }

    pub(super) fn save(
        &mut self,
        active: &mut ActiveTransition<'_>,
        model: ModelId,
        mode: SaveMode,
    ) -> Result<()> {
        let is_first = self.topology.rank == 0;
        let directory = self.directory(model);
        let number =
            directory.and_then(|directory| if is_first { directory.start_draft() } else { Ok(0) });
        let number = active.voting.cast(&mut self.peers, "the start of a checkpoint", number)?;
        let number = self.peers.share(active.voting.group, number)?[0];
        self.models[model.index()].saver.ownership.write(number);
        let draft = self.directory(model)?.draft(number);
        self.models[model.index()].saver.draft = is_first.then(|| draft.clone());
        let job = self.plan_save(active.changes, model, mode, draft);
        if mode == SaveMode::Blocking {
            let written = job.and_then(|job| job.run(&self.link));
            return self.finish_saves(active, &[model], written);
        }
        let job = job?;
        let link = Link::new(self.link.card.clone());
        let write = move || {
            let outcome = job.run(&link);
            (link.moved.get(), outcome)
        };
        let thread = thread::Builder::new().name("shardlock-save".to_owned()).spawn(write);
        let thread =
            thread.map_err(|error| Error::Invalid(format!("no thread for the save: {error}")))?;
        self.models[model.index()].saver.thread = Some(thread);
        Ok(())
    }

    /// Waits until every rank has written its files for `models`, and sees them published.
    pub(super) fn finish_saves(
        &mut self,
        active: &mut ActiveTransition<'_>,
        models: &[ModelId],
        so_far: Result<()>,
    ) -> Result<()> {
        let joined = models.iter().map(|model| self.models[model.index()].saver.join(&self.link));
        let written = joined.fold(so_far, Result::and);
        active.voting.cast(&mut self.peers, "the end of the copies and saves", written)?;
        // On a network file system, each rank may have missed the others' last files.
        let published = models.iter().map(|model| self.models[model.index()].saver.publish());
        published.collect::<Vec<_>>().into_iter().collect()
    }

    /// Waits for this rank's share of a staged save that no `wait` has ended.
    pub(super) fn join_earlier_save(&mut self, model: ModelId) -> Result<()> {
        self.models[model.index()].saver.join(&self.link).map_err(|cause| Error::EarlierSave {
            model: self.names.show(&model).to_string(),
            cause: cause.into(),
        })
    }

    fn plan_save(
        &self,
        changes: &[Change],
        model: ModelId,
        mode: SaveMode,
        draft: DraftCheckpoint,
    ) -> Result<SaveJob> {
        let runtime = &self.models[model.index()];
        let trained = self.trained_part(model);
        let dtype = self.layout(trained)?.dtype();
        let mut manifest =
            Manifest::new(dtype, runtime.lora_rank, runtime.training.state.progress.clone());
        let mut files = Vec::new();
        let mut staging = None;
        for change in changes.iter().filter(|change| change.from.exists()) {
            let kind = kind(change);
            let store = self.stores.get(change.part)?;
            let is_whole = change.from.card.is_none() && change.from.host != Some(HostCopy::Shard);
            let shards = if is_whole { 1 } else { store.layout.partition().ranks() };
            manifest.set_shards(kind, shards);
            // The other ranks hold copies of the same rows.
            let copy = store.current().zip(store.share()).filter(|_| self.topology.rank < shards);
            let Some((held, mut bytes)) = copy else { continue };
            if mode == SaveMode::Staged {
                let staged = self.arena.take(Bytes(held.region.len()))?;
                self.link.copy(Stream::Download, held.region, (&staged).into())?;
                self.link.card.synchronize(Stream::Download)?;
                bytes = SharedBytes::Host(staged.into());
            } else if !held.region.is_host() && staging.is_none() {
                staging = Some(self.staging(trained)?);
            }
            files.push((
                kind,
                held.layout.partitioned(Partition::Shards(shards)),
                held.rank,
                bytes,
            ));
        }
        Ok(SaveJob {
            draft,
            manifest: (self.topology.rank == 0).then_some(manifest),
            files,
            staging,
        })
    }

    /// Agrees on the newest checkpoint of `model`, and shares out the checking of its files among
    /// the ranks of `reader`: the model itself, or an engine that serves it.
    pub(super) fn open_newest(
        &mut self,
        model: ModelId,
        reader: ModelId,
        voting: &mut Voting,
    ) -> Result<NewestCheckpoint> {
        let spec = self.machine.spec();
        let is_first = self.topology.rank == 0 && self.topology.holds(spec, model);
        let is_reader = self.topology.holds(spec, reader);
        let ranks = spec.pools[self.topology.pool.index()].ranks;
        let directory =
            self.models[model.index()].saver.publish().and_then(|()| self.directory(model));
        let newest = directory
            .clone()
            .and_then(|directory| if is_first { directory.newest() } else { Ok(0) });
        let newest = voting.cast(&mut self.peers, "the choice of a checkpoint", newest)?;
        let number = self.peers.share(voting.group, newest)?.into_iter().max().unwrap_or(0);
        let folder = directory?.published(number);
        revalidate(&folder);
        let saved = SavedCheckpoint::open(&folder, self.layout(self.trained_part(model))?);
        let checked = saved.and_then(|saved| {
            if is_reader {
                saved.verify(self.topology.rank, ranks)?;
            }
            Ok(NewestCheckpoint { number, saved })
        });
        voting.cast(&mut self.peers, "the check of a checkpoint", checked)
    }

    /// The actor that `engine` generates for.
    pub(super) fn served(&self, engine: ModelId) -> Result<ModelId> {
        present(self.machine.spec().model(engine).and_then(|engine| engine.serves))
    }

    /// Reads the actor's checkpoint into an engine. Under LoRA that is the adapter alone, which is
    /// the last of the engine's tensors.
    pub(super) fn reload(&self, engine: ModelId, newest: &NewestCheckpoint) -> Result<()> {
        let weights = engine.part(Part::Weights);
        let saved = self.layout(self.trained_part(self.served(engine)?))?.tensors();
        let ours = self.layout(weights)?.tensors();
        let first = ours.len().saturating_sub(saved.len());
        self.fill_from(weights, first, newest.saved.source(TensorSet::Parameters))
    }

    pub(super) fn resume(
        &mut self,
        active: &ActiveTransition<'_>,
        model: ModelId,
        newest: &NewestCheckpoint,
    ) -> Result<()> {
        let NewestCheckpoint { number, saved } = newest;
        for change in active.changes {
            let kind = kind(change);
            self.fill_from(change.part, 0, saved.source(kind))?;
        }
        let runtime = &mut self.models[model.index()];
        runtime.training.state = TrainingState::at(saved.progress());
        runtime.saver.ownership.resume(*number);
        Ok(())
    }

    fn directory(&self, model: ModelId) -> Result<CheckpointDir> {
        match &self.checkpoints {
            Some(checkpoints) => {
                let directory = checkpoints.directory(&self.names.show(&model).to_string());
                Ok(directory.owned(self.models[model.index()].saver.ownership))
            }
            None => invalid("`save` and `resume` need a folder; set `Setup::checkpoints`"),
        }
    }
}

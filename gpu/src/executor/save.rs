//! `save`, `resume` and `reload from=checkpoint`.

use std::thread::{self, JoinHandle};

use shardlock_core::{Bytes, Change, HostCopy, ModelId, Part, SaveMode, Traffic};
use shardlock_model::layout::{Layout, Partition, buckets};

use super::Executor;
use super::act::Act;
use super::arena::HostBytes;
use super::link::{Link, Region};
use super::peers::Ballot;
use super::store::{Shared, present};
use super::training::State;
use crate::checkpoint::{Claim, Draft, Kind, Manifest, Saved, Shelf, TensorFile, revalidate};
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
    draft: Option<Draft>,
    claim: Claim,
}

/// The checkpoint that the ranks have agreed to resume from.
pub(super) struct Newest {
    number: u64,
    saved: Saved,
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
        self.draft.take().filter(|it| !self.claim.spares(it)).iter().for_each(Draft::discard);
    }

    /// For when every rank has said that its files are written.
    fn publish(&mut self) -> Result<()> {
        if let Some(draft) = &self.draft {
            self.claim.spare(draft);
            draft.publish()?;
        }
        self.draft = None;
        Ok(())
    }
}

/// One rank's share of a save.
struct Writing {
    draft: Draft,
    manifest: Option<Manifest>,
    files: Vec<(Kind, Layout, u32, Shared)>,
    /// For parts that are read from the card.
    staging: Option<HostBytes>,
}

impl Writing {
    fn run(self, link: &Link) -> Result<()> {
        self.manifest.iter().try_for_each(|manifest| self.draft.write_manifest(manifest))?;
        for (kind, layout, rank, bytes) in &self.files {
            let mut file = self.draft.create(*kind, layout, *rank)?;
            match (bytes, &self.staging) {
                (Shared::Card(buffer), Some(staging)) => {
                    download(link, buffer.all().into(), staging, &mut file)?
                }
                (Shared::Card(_), None) => {
                    return invalid("a save from the card needs staging memory");
                }
                (Shared::Host(bytes), _) => buckets(0..bytes.len(), CHUNK)
                    .try_for_each(|range| bytes.read(range, |_, bytes| file.append(bytes)))?,
            }
            self.draft.seal(file)?;
        }
        // Whichever rank is last publishes, so a checkpoint counts without waiting for `wait`.
        self.draft.publish_if_complete().map(drop)
    }
}

fn kind(change: &Change) -> Kind {
    if change.part.part == Part::Optimizer { Kind::Optimizer } else { Kind::Parameters }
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
    pub(super) fn vet_save(&mut self, model: ModelId) -> Result<()> {
        self.models[model.index()].saver.publish()?;
        Ok(self.models[model.index()].training.state.next_step(0).factors().map(drop)?)
    }

    pub(super) fn save(&mut self, act: &mut Act<'_>, model: ModelId, mode: SaveMode) -> Result<()> {
        let (is_first, shelf) = (self.topology.rank == 0, self.shelf(model));
        let number = shelf.and_then(|shelf| if is_first { shelf.start_draft() } else { Ok(0) });
        let number = act.ballot.cast(&mut self.peers, "the start of a checkpoint", number)?;
        let number = self.peers.share(act.ballot.group, number)?[0];
        self.models[model.index()].saver.claim.write(number);
        let draft = self.shelf(model)?.draft(number);
        self.models[model.index()].saver.draft = is_first.then(|| draft.clone());
        let writing = self.plan_writing(act.changes, model, mode, draft);
        if mode == SaveMode::Blocking {
            let written = writing.and_then(|writing| writing.run(&self.link));
            return self.finish_saves(act, &[model], written);
        }
        let (writing, link) = (writing?, Link::new(self.link.card.clone()));
        let write = move || {
            let outcome = writing.run(&link);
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
        act: &mut Act<'_>,
        models: &[ModelId],
        so_far: Result<()>,
    ) -> Result<()> {
        let joined = models.iter().map(|model| self.models[model.index()].saver.join(&self.link));
        let written = joined.fold(so_far, Result::and);
        act.ballot.cast(&mut self.peers, "the end of the copies and saves", written)?;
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

    fn plan_writing(
        &self,
        changes: &[Change],
        model: ModelId,
        mode: SaveMode,
        draft: Draft,
    ) -> Result<Writing> {
        let running = &self.models[model.index()];
        let trained = self.trained_part(model);
        let dtype = self.layout(trained)?.dtype();
        let mut manifest =
            Manifest::new(dtype, running.lora_rank, running.training.state.progress.clone());
        let (mut files, mut staging) = (Vec::new(), None);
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
                bytes = Shared::Host(staged.into());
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
        Ok(Writing {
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
        ballot: &mut Ballot,
    ) -> Result<Newest> {
        let spec = self.machine.spec();
        let is_first = self.topology.rank == 0 && self.topology.holds(spec, model);
        let is_reader = self.topology.holds(spec, reader);
        let ranks = spec.pools[self.topology.pool.index()].ranks;
        let shelf = self.models[model.index()].saver.publish().and_then(|()| self.shelf(model));
        let newest = shelf.clone().and_then(|shelf| if is_first { shelf.newest() } else { Ok(0) });
        let newest = ballot.cast(&mut self.peers, "the choice of a checkpoint", newest)?;
        let number = self.peers.share(ballot.group, newest)?.into_iter().max().unwrap_or(0);
        let folder = shelf?.published(number);
        revalidate(&folder);
        let saved = Saved::open(&folder, self.layout(self.trained_part(model))?);
        let checked = saved.and_then(|saved| {
            if is_reader {
                saved.verify(self.topology.rank, ranks)?;
            }
            Ok(Newest { number, saved })
        });
        ballot.cast(&mut self.peers, "the check of a checkpoint", checked)
    }

    /// The actor that `engine` generates for.
    pub(super) fn served(&self, engine: ModelId) -> Result<ModelId> {
        present(self.machine.spec().model(engine).and_then(|engine| engine.serves))
    }

    /// Reads the actor's checkpoint into an engine. Under LoRA that is the adapter alone, which is
    /// the last of the engine's tensors.
    pub(super) fn reload(&self, engine: ModelId, newest: &Newest) -> Result<()> {
        let weights = engine.part(Part::Weights);
        let saved = self.layout(self.trained_part(self.served(engine)?))?.tensors();
        let ours = self.layout(weights)?.tensors();
        let first = ours.len().saturating_sub(saved.len());
        self.fill_from(weights, first, newest.saved.source(Kind::Parameters))
    }

    pub(super) fn resume(&mut self, act: &Act<'_>, model: ModelId, newest: &Newest) -> Result<()> {
        let Newest { number, saved } = newest;
        for change in act.changes {
            let kind = kind(change);
            self.fill_from(change.part, 0, saved.source(kind))?;
        }
        let running = &mut self.models[model.index()];
        running.training.state = State::at(saved.progress());
        running.saver.claim.resume(*number);
        Ok(())
    }

    fn shelf(&self, model: ModelId) -> Result<Shelf> {
        match &self.checkpoints {
            Some(checkpoints) => {
                let shelf = checkpoints.shelf(&self.names.show(&model).to_string());
                Ok(shelf.claimed(self.models[model.index()].saver.claim))
            }
            None => invalid("`save` and `resume` need a folder; set `Setup::checkpoints`"),
        }
    }
}

//! From the keys of a model in the trainer to its settings and its spec.

use std::sync::Arc;

use shardlock_core::{Allocator, Divided, Division, Names, Role};
use shardlock_model::memory::{Logprob, Settings};
use shardlock_model::spec::{Extras, SizedModel, SyncGather};
use shardlock_model::{Architecture, Dtype};

use super::count::positive;
use super::declared::{Declared, role};
use super::library::{Library, Sizing};
use super::model::ModelKind;
use super::savings;
use crate::error::{JobError, Key};
use crate::file::BatchTable;
use crate::range::{End, Range};
use crate::words::suggest;

/// The name of the adapter that `lora_rank` makes.
const OWN_ADAPTER: &str = "lora";

/// A trained or frozen model's table, with what else its sizes depend on.
pub(super) struct Trainer<'a> {
    pub declared: &'a Declared<'a>,
    pub batch: &'a BatchTable,
    pub architecture: &'a Arc<Architecture>,
}

impl Trainer<'_> {
    pub(super) fn resolve(
        &self,
        all: &[Declared<'_>],
        library: &Library,
        names: &mut Names,
        notes: &mut Vec<String>,
    ) -> Result<(ModelKind, Range<SizedModel>), JobError> {
        let Declared { table, role, .. } = self.declared;
        self.refuse_bad_clip()?;
        let settings = Range::try_from_fn(|end| self.settings(end))?;
        let adapters = self.adapters(names)?;
        let teacher = self.teacher(all, library)?;
        let forward_micro_batches = self.count(
            table.forward_micro_batches,
            self.batch.forward_micro_batches,
            "forward_micro_batches",
        )?;
        let divisions = self.divisions(&settings.low, forward_micro_batches)?;

        let architecture = self.architecture;
        let allocator = self.allocator();
        let blame = |error| self.declared.blame(error);
        let sized = Range::try_from_fn(|end| {
            let settings = settings.get(end);
            let sizing = Sizing {
                role: *role,
                architecture: Arc::clone(architecture),
                settings: *settings,
                allocator,
                adapters: adapters.clone(),
            };
            let mut sized = library.size_trainer(sizing).map_err(blame)?;
            sized.add_zero_config(architecture, settings, end);
            match end {
                End::Low => sized.add_known_images(architecture, settings),
                End::High => sized.allow_for_estimates(architecture, settings, allocator),
            }
            let mut extras = self.extras(end)?;
            extras.teacher = teacher.as_ref().map(|(teacher, dtype)| (teacher.as_ref(), *dtype));
            sized.add_extras(architecture, settings, &extras, end);
            for &division in &divisions {
                sized.require(division).map_err(blame)?;
            }
            sized.spec.micro_batches = settings.micro_batches;
            sized.spec.forward_micro_batches =
                forward_micro_batches.unwrap_or(settings.micro_batches);
            sized.spec.clipped = table.clip.is_some();
            sized.spec.refreshed = table.refreshed == Some(true);
            Ok(sized)
        })?;
        self.note(&settings.low, notes);
        let adapter_ranks = adapters.into_iter().map(|(_, rank)| rank).collect();
        Ok((ModelKind::Trainer { settings, adapter_ranks, clip: table.clip }, sized))
    }

    pub(super) fn refuse_bad_clip(&self) -> Result<(), JobError> {
        if self.declared.table.clip.is_some_and(|norm| !(norm.is_finite() && norm > 0.0)) {
            let error = self.declared.key.name("clip").error("`clip` is a norm above zero");
            return Err(error.help("leave it out for no clipping"));
        }
        Ok(())
    }

    fn allocator(&self) -> Allocator {
        self.declared.pool.low.allocator
    }

    /// A count that the model's `own` key gives, or else the same key of `[batch]`.
    pub(super) fn count(
        &self,
        own: Option<u32>,
        batch: Option<u32>,
        name: &str,
    ) -> Result<Option<u32>, JobError> {
        let batch = positive(batch, &Key::of(["batch", name]))?;
        Ok(positive(own, &self.declared.key.name(name))?.or(batch))
    }

    pub(super) fn settings(&self, end: End) -> Result<Settings, JobError> {
        let Declared { table, key, role, .. } = self.declared;
        if table.strategy.is_some() && self.allocator() == Allocator::Exact {
            let error = key.name("strategy").error("`strategy` names a PyTorch library");
            return Err(error.help("add `allocator = \"torch\"` to [cluster], or remove it"));
        }
        let ranks = self.declared.pool.low.ranks;
        let mut settings = Settings::default();
        settings.strategy = table.strategy.map_or(settings.strategy, Into::into);
        settings.storage = self.declared.dtype();
        settings.compute = table.compute_dtype.unwrap_or(settings.compute);
        settings.shards = positive(table.shards, &key.name("shards"))?.unwrap_or(ranks);
        settings.replicas = (ranks / settings.shards).max(1);
        settings.trained = role.is_trained();
        settings.lora_rank = self.declared.own_rank();

        let tokens = self.tokens()?;
        let forward_tokens = table.forward_tokens.or(table.tokens).or(self.batch.forward_tokens);
        settings.forward_tokens = forward_tokens.unwrap_or(tokens).at(end);
        settings.backward_tokens = tokens.at(end);
        settings.micro_batches = self
            .count(table.micro_batches, self.batch.micro_batches, "micro_batches")?
            .unwrap_or(1);
        settings.sequence_parallel =
            positive(table.sequence_parallel, &key.name("sequence_parallel"))?.unwrap_or(1);

        settings.logprob = table.logprob.map_or(settings.logprob, Into::into);
        // Compiling may fuse the entropy's temporaries away.
        if end == End::High || table.compiled_entropy != Some(true) {
            settings.forward_entropy = table.forward_entropy.map(Into::into).unwrap_or_default();
            settings.backward_entropy = table.backward_entropy.map(Into::into).unwrap_or_default();
        }
        settings.compiled_entropy = table.compiled_entropy == Some(true);
        if let Some(fraction) = table.scored_fraction {
            if !(fraction > 0.0 && fraction <= 1.0) {
                let message = format!("{fraction} is not a fraction of the tokens");
                let error = key.name("scored_fraction").error(message);
                return Err(error.help("write a number above 0 and up to 1, such as 0.25"));
            }
            settings.scored_thousandths = (fraction * 1000.0).ceil() as u32;
        }
        settings.checkpointing = table.checkpointing.unwrap_or(settings.checkpointing);
        let may = |key: Option<bool>| end == End::High && key == Some(true);
        if settings.logprob == Logprob::Fused && may(table.may_lack_fused_loss) {
            settings.logprob = Logprob::ByRows;
        }
        settings.copies_logits = table.copies_logits == Some(true) || may(table.may_copy_logits);
        settings.scales_logits = settings.copies_logits || table.scales_logits != Some(false);
        settings.deferred_reduce = table.defers_reduce == Some(true) || may(table.may_defer_reduce);
        settings.expandable_segments = table.expandable_segments == Some(true);
        settings.fused_optimizer = table.fused_optimizer == Some(true);
        settings.separate_head = table.separate_head == Some(true);
        settings.reshard_after_forward = table.reshard_after_forward.unwrap_or(true);
        settings.streamed = table.streamed == Some(true);
        settings.streamed_optimizer = table.streamed_optimizer == Some(true);
        settings.sync_bucket = table.sync_bucket.unwrap_or_default().0;
        savings::apply(self.declared, &mut settings, end)?;
        Ok(settings)
    }

    /// The tokens of a training micro-batch.
    fn tokens(&self) -> Result<Range<u64>, JobError> {
        let (tokens, key) = match (self.declared.table.tokens, self.batch.tokens) {
            (Some(tokens), _) => (tokens, self.declared.key.name("tokens")),
            (None, Some(tokens)) => (tokens, Key::of(["batch", "tokens"])),
            (None, None) => return Ok(BatchTable::DEFAULT_TOKENS.into()),
        };
        if tokens.high == 0 {
            return Err(key.error(format!("`{key}` must be at least 1")));
        }
        Ok(tokens)
    }

    pub(super) fn extras<'t>(&self, end: End) -> Result<Extras<'t>, JobError> {
        let Declared { table, key, .. } = self.declared;
        let mut extras = Extras::default();
        extras.sync_gather = table.sync_gathers.map(Into::into).unwrap_or_default();
        if let Some(groups) = positive(table.sync_groups, &key.name("sync_groups"))? {
            if extras.sync_gather != SyncGather::Unit {
                let message = "`sync_groups` groups the layers of a sync that gathers by unit";
                let error = key.name("sync_groups").error(message);
                return Err(error.help("add `sync_gathers = \"unit\"`, or remove it"));
            }
            extras.sync_gather = SyncGather::Groups(groups);
        }
        extras.sync_copies_shard = table.sync_copies_shard == Some(true);
        extras.external_engine = table.external_engine == Some(true);
        extras.generate_tokens = table.generate_tokens.unwrap_or_default().at(end);
        extras.prefill_tokens = table.prefill_tokens.unwrap_or_default().at(end);
        extras.generate_gathers_model = table.generate_gathers_model == Some(true);
        extras.single_unit = table.single_unit == Some(true);
        extras.gather_copies_model = table.gather_copies_model == Some(true);
        extras.pins_segments = table.pins_segments == Some(true);
        extras.root_stays_gathered = table.root_stays_gathered == Some(true);
        Ok(extras)
    }

    /// The model that `teacher` names, and the dtype of its logits.
    fn teacher(
        &self,
        all: &[Declared<'_>],
        library: &Library,
    ) -> Result<Option<(Arc<Architecture>, Dtype)>, JobError> {
        let Some(name) = &self.declared.table.teacher else { return Ok(None) };
        let teacher = all.iter().find(|model| model.name == name).ok_or_else(|| {
            let known = suggest(name, all.iter().map(|model| model.name));
            self.declared.key.name("teacher").error(format!("unknown model `{name}`")).help(known)
        })?;
        let (_, architecture) = teacher.find(all, library)?;
        Ok(Some((architecture, teacher.dtype())))
    }

    /// Names the adapters, and returns the role and rank of each.
    pub(super) fn adapters(&self, names: &mut Names) -> Result<Vec<(Role, u32)>, JobError> {
        let Declared { id, table, key, .. } = self.declared;
        let mut add_name = |name: &str, key: &Key| {
            let added = names.add_adapter(*id, name);
            added.map_err(|error| key.error(format!("cannot add the adapter {name:?}: {error}")))
        };
        let mut adapters = Vec::new();
        if let Some(rank @ 1..) = table.lora_rank {
            add_name(OWN_ADAPTER, key)?;
            adapters.push((self.declared.role, rank));
        }
        for (name, adapter) in &table.adapters {
            let key = key.name("adapters").name(name);
            positive(Some(adapter.rank), &key.name("rank"))?;
            adapters.push((role(adapter.role.as_deref(), name, &key)?, adapter.rank));
            add_name(name, &key)?;
        }
        Ok(adapters)
    }

    /// How the pool's ranks and the batch's sequences must divide.
    fn divisions(
        &self,
        settings: &Settings,
        forward_micro_batches: Option<u32>,
    ) -> Result<Vec<Division>, JobError> {
        let ranks = self.declared.pool.low.ranks;
        let dims = settings.parallel_dims();
        let groups = [dims.dp_shard, dims.cp];
        let of_ranks = groups.map(|among| Division { what: Divided::Ranks, count: ranks, among });
        let data_parallel = (ranks / dims.cp).max(1);
        let of_batch = self.batch_divisions(settings, data_parallel, forward_micro_batches)?;
        Ok(of_ranks.into_iter().chain(of_batch).collect())
    }

    /// How the batch's sequences must divide, among `data_parallel` ranks and their micro-batches.
    pub(super) fn batch_divisions(
        &self,
        settings: &Settings,
        data_parallel: u32,
        forward_micro_batches: Option<u32>,
    ) -> Result<Vec<Division>, JobError> {
        let count = |value, name| positive(value, &Key::of(["batch", name]));
        let in_batch = count(self.batch.sequences, "sequences")?;
        let in_step = count(self.batch.mini_batch_sequences, "mini_batch_sequences")?.or(in_batch);
        let in_micro_batch = count(self.batch.micro_batch_sequences, "micro_batch_sequences")?;

        let mut divisions = Vec::new();
        let mut require = |what, count, among| divisions.push(Division { what, count, among });
        if let Some(sequences) = in_batch {
            require(Divided::Sequences, sequences, data_parallel);
            if let Some(micro_batches @ 2..) = forward_micro_batches {
                require(Divided::NonEmptyMicroBatches, sequences / data_parallel, micro_batches);
            }
        }
        if let Some(sequences) = in_step.filter(|_| settings.trained) {
            require(Divided::Sequences, sequences, data_parallel);
            let per_rank = sequences / data_parallel;
            if let Some(size) = in_micro_batch {
                require(Divided::MicroBatches, per_rank, size);
            }
            if settings.micro_batches > 1 {
                require(Divided::NonEmptyMicroBatches, per_rank, settings.micro_batches);
            }
        }
        Ok(divisions)
    }

    pub(super) fn note(&self, settings: &Settings, notes: &mut Vec<String>) {
        let Declared { name, table, .. } = self.declared;
        let assumed = format!(
            "no `batch.tokens` is given, so a micro-batch is {} tokens",
            BatchTable::DEFAULT_TOKENS
        );
        if table.tokens.or(self.batch.tokens).is_none() && !notes.contains(&assumed) {
            notes.push(assumed);
        }
        if let Some(method) = &self.architecture.quantization
            && settings.quantization.is_none()
        {
            let dtype = settings.storage;
            notes.push(format!("`{name}` is published quantised ({method}), and held as {dtype}"));
        }
        if shardlock_model::spec::is_estimate(self.architecture, settings, self.allocator()) {
            notes.push(format!("the working memory of `{name}` is approximate"));
        }
    }
}

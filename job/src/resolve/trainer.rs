//! The settings and sizes of a model in the trainer.

use shardlock_core::limits::DIVISIONS_MAX;
use shardlock_core::{Adapter, Allocator, Bytes, Divided, Division, ModelSpec, Names};
use shardlock_core::{Role, Streaming};
use shardlock_model::memory::{self, Settings};
use shardlock_model::{Dtype, layout};

use super::declared::{Declared, role};
use super::models::{ModelKind, Outcome, Sizing};
use super::{End, Job, positive};
use crate::error::{JobError, Key};
use crate::file::{EntropyName, Range};

/// The name of the adapter that `lora_rank` makes.
const OWN_ADAPTER: &str = "lora";

impl Sizing<'_> {
    pub(super) fn trainer(
        &self,
        names: &mut Names,
        notes: &mut Vec<String>,
    ) -> Result<Outcome, JobError> {
        let Declared { table, key, role, .. } = self.model;
        if table.clip.is_some_and(|norm| !(norm.is_finite() && norm > 0.0)) {
            let error = key.name("clip").error("`clip` is a norm above zero");
            return Err(error.help("leave it out for no clipping"));
        }
        let settings = Range { low: self.settings(End::Low)?, high: self.settings(End::High)? };
        let adapters = self.adapters(names)?;
        let divisions = self.divisions(&settings.low)?;
        let specs = [settings.low, settings.high].map(|settings| {
            let shards = settings.weight_shards();
            let (sizes, costs, unreduced_grads) = match self.pool.allocator {
                Allocator::Exact => {
                    let footprint = layout::footprint(self.architecture, &settings);
                    (footprint.sizes, footprint.costs, Bytes::ZERO)
                }
                _ => {
                    let footprint = memory::footprint(self.architecture, &settings);
                    (footprint.sizes, footprint.costs, footprint.unreduced_grads)
                }
            };
            let mut spec = ModelSpec::new(*role, shards, sizes);
            (spec.pool, spec.costs, spec.unreduced_grads) = (self.pool_id, costs, unreduced_grads);
            spec.overwrites_grads =
                settings.streamed && settings.strategy == memory::Strategy::Fsdp1;
            let size = |rank| {
                layout::adapter(self.architecture, &settings.with(|it| it.shards = shards), rank)
            };
            for &(role, rank) in &adapters {
                // `Names` has refused any adapter past the limit.
                let _ = spec.adapters.push(Adapter::new(role, size(rank)));
            }
            for &division in &divisions {
                // `divisions` has refused any past the limit.
                let _ = spec.divisions.push(division);
            }
            spec.streaming = match (settings.streamed, settings.streamed_optimizer) {
                (true, _) => Streaming::All,
                (false, true) => Streaming::Optimizer,
                (false, false) => Streaming::Off,
            };
            spec.tied = !self.architecture.ties.is_empty();
            (spec.clipped, spec.refreshed) = (table.clip.is_some(), table.refreshed == Some(true));
            spec
        });
        self.note(&settings.low, notes);
        let adapter_ranks = adapters.into_iter().map(|(_, rank)| rank).collect();
        Ok((ModelKind::Trainer { settings, adapter_ranks, clip: table.clip }, specs))
    }

    fn settings(&self, end: End) -> Result<Settings, JobError> {
        let (Declared { table, key, role, .. }, batch) = (self.model, &self.file.batch);
        if table.strategy.is_some() && self.pool.allocator == Allocator::Exact {
            let error = key.name("strategy").error("`strategy` names a PyTorch library");
            return Err(error.help("add `allocator = \"torch\"` to [cluster], or remove it"));
        }
        let shards = positive(table.shards, self.pool.ranks, &key.name("shards"))?;
        let tokens = table.tokens.or(batch.tokens).unwrap_or(Job::DEFAULT_TOKENS.into());
        if tokens.high == 0 {
            let key = if table.tokens.is_some() {
                key.name("tokens")
            } else {
                Key::of(["batch", "tokens"])
            };
            return Err(key.error(format!("`{key}` must be at least 1")));
        }
        let forward = table.forward_tokens.or(table.tokens).or(batch.forward_tokens);
        let micro_batches = positive(batch.micro_batches, 1, &Key::of(["batch", "micro_batches"]))?;
        let default = Settings::default();
        let is_fused = end == End::Low && table.compiled_entropy == Some(true);
        let entropy = |name: Option<EntropyName>| name.filter(|_| !is_fused).map(Into::into);
        let micro_batches =
            positive(table.micro_batches, micro_batches, &key.name("micro_batches"))?;
        let sequence_parallel =
            positive(table.sequence_parallel, 1, &key.name("sequence_parallel"))?;
        Ok(default.with(|it| {
            it.strategy = table.strategy.map_or(default.strategy, Into::into);
            it.storage =
                table.dtype.unwrap_or(if role.is_trained() { Dtype::F32 } else { Dtype::Bf16 });
            it.compute = table.compute_dtype.unwrap_or(default.compute);
            it.shards = shards;
            it.replicas = (self.pool.ranks / shards).max(1);
            it.trained = role.is_trained();
            it.lora_rank = self.model.own_rank();
            it.forward_tokens = forward.unwrap_or(tokens).at(end);
            it.backward_tokens = tokens.at(end);
            it.micro_batches = micro_batches;
            it.checkpointing = table.checkpointing.unwrap_or(default.checkpointing);
            it.logprob = table.logprob.map_or(default.logprob, Into::into);
            it.forward_entropy = entropy(table.forward_entropy).unwrap_or_default();
            it.backward_entropy = entropy(table.backward_entropy).unwrap_or_default();
            it.copies_logits = table.copies_logits == Some(true);
            it.deferred_reduce = end == End::High && table.may_defer_reduce == Some(true);
            it.fused_optimizer = table.fused_optimizer == Some(true);
            it.separate_head = table.separate_head == Some(true);
            it.reshard_after_forward = table.reshard_after_forward.unwrap_or(true);
            it.sequence_parallel = sequence_parallel;
            it.streamed = table.streamed == Some(true);
            it.streamed_optimizer = table.streamed_optimizer == Some(true);
            it.sync_bucket = table.sync_bucket.map_or(default.sync_bucket, |bucket| bucket.0);
        }))
    }

    /// Names the adapters, and returns the role and rank of each.
    fn adapters(&self, names: &mut Names) -> Result<Vec<(Role, u32)>, JobError> {
        let Declared { id, table, key, .. } = self.model;
        let mut adapters = Vec::new();
        let mut add = |name: &str, key: &Key, role, rank| {
            adapters.push((role, rank));
            let added = names.add_adapter(*id, name);
            added.map_err(|error| key.error(format!("cannot add the adapter {name:?}: {error}")))
        };
        if let Some(rank @ 1..) = table.lora_rank {
            add(OWN_ADAPTER, key, self.model.role, rank)?;
        }
        for (name, adapter) in &table.adapters {
            let key = key.name("adapters").name(name);
            let rank = positive(Some(adapter.rank), 1, &key.name("rank"))?;
            add(name, &key, role(adapter.role.as_deref(), name, &key)?, rank)?;
        }
        Ok(adapters)
    }

    fn divisions(&self, settings: &Settings) -> Result<Vec<Division>, JobError> {
        let (batch, ranks) = (&self.file.batch, self.pool.ranks);
        let count = |value: Option<u32>, name| {
            value.map(|_| positive(value, 1, &Key::of(["batch", name]))).transpose()
        };
        let (sequences, mini) = (
            count(batch.sequences, "sequences")?,
            count(batch.mini_batch_sequences, "mini_batch_sequences")?,
        );
        let groups = (ranks / settings.sequence_parallel).max(1);
        let stepped = mini.or(sequences).filter(|_| settings.trained);
        let micro = stepped
            .map(|count| count / groups)
            .zip(count(batch.micro_batch_sequences, "micro_batch_sequences")?);
        let divisions = [
            (Divided::Ranks, Some((ranks, settings.shards))),
            (Divided::Ranks, Some((ranks, settings.sequence_parallel))),
            (Divided::Sequences, sequences.map(|count| (count, groups))),
            (Divided::Sequences, stepped.map(|count| (count, groups))),
            (Divided::MicroBatches, micro),
        ];
        let divisions = divisions
            .into_iter()
            .filter_map(|(what, pair)| pair.map(|(count, among)| Division { what, count, among }));
        let divisions = Vec::from_iter(divisions.chain(self.heads(settings.sequence_parallel)));
        if divisions.len() > DIVISIONS_MAX {
            let problem =
                format!("a model has at most {DIVISIONS_MAX} counts to divide among ranks");
            return Err(self.model.key.error(problem));
        }
        Ok(divisions)
    }

    fn note(&self, settings: &Settings, notes: &mut Vec<String>) {
        let Declared { name, table, .. } = self.model;
        let assumed = format!(
            "no `batch.tokens` is given, so a micro-batch is {} tokens",
            Job::DEFAULT_TOKENS
        );
        if table.tokens.or(self.file.batch.tokens).is_none() && !notes.contains(&assumed) {
            notes.push(assumed);
        }
        if let Some(method) = &self.architecture.quantization {
            let dtype = settings.storage;
            notes.push(format!("`{name}` is published quantised ({method}), and held as {dtype}"));
        }
        let is_exact = self.pool.allocator == Allocator::Exact;
        if self.architecture.approximate || !is_exact && settings.is_approximate() {
            notes.push(format!("the working memory of `{name}` is approximate"));
        }
    }
}

//! From the keys of a model that Megatron runs to the spec of each of its stages.

mod config;

use shardlock_core::{Bytes, Divided, Division, Names};
use shardlock_model::Dtype;
use shardlock_model::memory::megatron::{Config, Recompute};
use shardlock_model::memory::{Settings, Term};
use shardlock_model::spec::{MegatronModel, SizedModel};

use self::config::Keys;
use super::declared::Declared;
use super::model::{Model, ModelKind};
use super::trainer::Trainer;
use crate::error::JobError;
use crate::file::{GatherName, LogprobName, MegatronTable};
use crate::range::{End, Range};

/// The keys of a model in the trainer that mean something under Megatron.
const KEYS: &[&str] = &[
    "role",
    "source",
    "pool",
    "dtype",
    "strategy",
    "megatron",
    "lora_rank",
    "lora_targets",
    "clip",
    "refreshed",
    "master_stays",
    "backups",
    "swaps_into",
    "own_process",
    "derived_buffers",
    "tokens",
    "forward_tokens",
    "micro_batches",
    "forward_micro_batches",
    "logprob",
    "scored_fraction",
    "forward_entropy",
    "backward_entropy",
    "copies_logits",
    "may_copy_logits",
    "image_tokens",
    "forward_image_tokens",
    "frozen_towers",
    "expandable_segments",
    "sync_bucket",
    "sync_gathers",
    "sync_groups",
    "external_engine",
    "extra_forward",
    "extra_backward",
    "extra_sync",
    "extra_generate",
];

pub(super) struct Resolved {
    pub kind: ModelKind,
    pub config: Range<Config>,
    pub first: Range<SizedModel>,
    /// Every stage, if there is more than one.
    pub stages: Vec<Range<SizedModel>>,
}

impl Trainer<'_> {
    pub(super) fn resolve_megatron(
        &self,
        earlier: &[Model],
        names: &mut Names,
        notes: &mut Vec<String>,
    ) -> Result<Resolved, JobError> {
        let Declared { table, key, role, .. } = self.declared;
        refuse_other_keys(self.declared)?;
        self.refuse_bad_clip()?;
        let default = MegatronTable::default();
        let keys = Keys {
            table: table.megatron.as_ref().unwrap_or(&default),
            key: key.name("megatron"),
            architecture: self.architecture,
            ranks: self.declared.pool.low.ranks,
            is_trained: role.is_trained(),
            micro_batches: self.count(
                table.micro_batches,
                self.batch.micro_batches,
                "micro_batches",
            )?,
        };
        let master_stays = table.master_stays == Some(true);
        let config = Range::try_from_fn(|end| {
            Ok(keys.config(end)?.with(|it| it.master_stays = master_stays))
        })?;
        let settings = Range::try_from_fn(|end| {
            Ok(self.settings(end)?.with(|it| {
                it.compute = it.storage;
                it.checkpointing =
                    matches!(config.low.recompute, Recompute::Uniform(_) | Recompute::Block(_));
            }))
        })?;
        let adapter_ranks = self.adapters(names)?.into_iter().map(|(_, rank)| rank).collect();
        let low = self.stages(&config.low, &settings.low, earlier, End::Low)?;
        let high = self.stages(&config.high, &settings.high, earlier, End::High)?;
        let mut stages: Vec<_> =
            low.into_iter().zip(high).map(|(low, high)| Range { low, high }).collect();
        let first = if stages.len() == 1 { stages.pop() } else { stages.first().cloned() };
        let first = first.ok_or_else(|| key.error("a pipeline has at least one stage"))?;

        self.note(&settings.low, notes);
        if let Some(note) = keys.assumed_load(&config.high).filter(|note| !notes.contains(note)) {
            notes.push(note);
        }
        let kind = ModelKind::Trainer { settings, adapter_ranks, clip: table.clip };
        Ok(Resolved { kind, config, first, stages })
    }

    fn stages(
        &self,
        config: &Config,
        settings: &Settings,
        earlier: &[Model],
        end: End,
    ) -> Result<Vec<SizedModel>, JobError> {
        let Declared { table, role, pool, pool_id, .. } = self.declared;
        let blame = |error| self.declared.blame(error);
        let forward_micro_batches = self.count(
            table.forward_micro_batches,
            self.batch.forward_micro_batches,
            "forward_micro_batches",
        )?;
        let mut divisions =
            self.batch_divisions(settings, config.data_parallel(), forward_micro_batches)?;
        divisions.extend(whole_rounds(config, &divisions));
        divisions.dedup();

        let model = MegatronModel::new(*role, self.architecture, config, settings, end);
        // The models of a pool share a process, and so its communicators.
        let neighbours =
            earlier.iter().map(|it| it.sized.get(end)).filter(|it| it.spec.pool == *pool_id);
        let made: Bytes = neighbours.map(|it| it.lasting_bytes(Term::Communicators)).sum();
        let lasting = model.communicators() - made;
        let has_floor = pool.get(end).floor > Bytes::ZERO;

        let mut stages = model.stages(&self.extras(end)?).map_err(blame)?;
        for sized in &mut stages {
            if has_floor && lasting > Bytes::ZERO && !config.releases_communicators {
                sized.lasting.push((Term::Communicators, lasting));
            }
            divisions.iter().try_for_each(|&division| sized.require(division)).map_err(blame)?;
            sized.spec.micro_batches = settings.micro_batches;
            sized.spec.forward_micro_batches =
                forward_micro_batches.unwrap_or(settings.micro_batches);
            sized.spec.clipped = table.clip.is_some();
            sized.spec.refreshed = table.refreshed == Some(true);
        }
        Ok(stages)
    }
}

/// An interleaved pipeline takes a micro-batch for each stage at a time. Where micro-batches have a
/// fixed size, no framework can pad a step to that.
fn whole_rounds(config: &Config, of_batch: &[Division]) -> Option<Division> {
    let fixed = of_batch.iter().find(|it| it.what == Divided::MicroBatches && it.divides())?;
    let count = fixed.count / fixed.among;
    let division = Division { what: Divided::PipelineRounds, count, among: config.pp };
    (config.virtual_stages > 1).then_some(division)
}

fn refuse_other_keys(declared: &Declared<'_>) -> Result<(), JobError> {
    let Declared { name, table, key, .. } = declared;
    let given = toml::Table::try_from(table).unwrap_or_default();
    if let Some(other) = given.keys().find(|key| !KEYS.contains(&key.as_str())) {
        let help = match other.as_str() {
            "shards" => "use `megatron.tensor_parallel` and `megatron.pipeline_parallel`",
            "sequence_parallel" => "use `megatron.context_parallel`",
            "checkpointing" => "use `megatron.recompute`",
            "streamed" | "streamed_optimizer" => "use `megatron.optimizer_offload`",
            _ => "remove it",
        };
        let message = format!("Megatron runs `{name}`, so it takes no `{other}`");
        return Err(key.name(other).error(message).help(help));
    }
    let values = [
        ("dtype", table.dtype == Some(Dtype::F32), "bf16 or fp16"),
        (
            "logprob",
            !matches!(table.logprob, None | Some(LogprobName::Fused | LogprobName::Chunked)),
            "fused or chunked",
        ),
        (
            "sync_gathers",
            matches!(table.sync_gathers, Some(GatherName::Layered | GatherName::StateDict)),
            "tensor, unit or model",
        ),
    ];
    match values.into_iter().find(|&(_, is_other, _)| is_other) {
        Some((name, _, known)) => {
            Err(key.name(name).error(format!("under Megatron, `{name}` is {known}")))
        }
        None => Ok(()),
    }
}

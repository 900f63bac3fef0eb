//! SGLang: its fraction is of what is free when it starts, and is for weights and the KV pool alone.

pub(super) mod defaults;
mod outside;
mod settings;

use shardlock_core::{Bytes, Divided, Division};

pub use self::settings::SglangSettings;
use super::forward::{FLASHINFER_SAMPLER_BYTES, profiled};
use super::library::{EngineLibrary, Outside, division};
use super::settings::EngineSettings;
use crate::architecture::Stage;
use crate::memory::{Encoder, Floor, QuantizedFormat};
use crate::{Architecture, Dtype, Tensor, Unit, UnitKind};

/// Under data-parallel attention a group's ranks divide the embedding, where each had all of it.
const GROUPS_DIVIDE_EMBEDDING: [u32; 3] = [0, 5, 10];
/// The smallest pool that `TpModelWorker` accepts. A pool below a sequence only cuts that short.
const LEAST_POOL_TOKENS: u64 = 7;
/// The tenths of another rank's free memory that each rank must have (`init_torch_distributed`).
const BALANCED_TENTHS: u64 = 9;
/// The rows of an FP8 block. A rank's slice of an MLP must be whole blocks (`Fp8MoEMethod`).
const FP8_BLOCK: u64 = 128;

pub(super) struct Sglang;

impl EngineLibrary for Sglang {
    fn budget(&self, settings: &EngineSettings) -> Bytes {
        // The cast saturates, and takes NaN to zero.
        Bytes(((settings.card - settings.charged).0 as f64 * settings.memory_fraction) as u64)
    }

    fn activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes {
        let tower = Encoder::inference(architecture, settings.dtype, settings.encoded_tokens);
        tower.kept + tower.running.max(self.least_activations(architecture, settings))
    }

    fn least_activations(&self, architecture: &Architecture, settings: &EngineSettings) -> Bytes {
        let own = settings.sglang;
        let mut tokens = defaults::prefill_tokens(settings);
        if !own.chunked_prefill {
            let longest = settings.max_length.unwrap_or(0);
            tokens = tokens.max(longest).saturating_mul(own.attention_groups.into());
        }
        let groups = u64::from(own.attention_groups.max(1));
        let in_group = defaults::requests(settings).unwrap_or(settings.sequences.div_ceil(groups));
        // A head that all ranks divide gives each of them the logits of every group.
        let sampled = in_group.saturating_mul(if own.head_in_each_group { 1 } else { groups });
        let forward = settings.with(|it| {
            it.batched_tokens = tokens;
            it.sequences = sampled;
            it.expert_parallel = own.expert_groups > 1;
        });
        profiled(architecture, &forward, FLASHINFER_SAMPLER_BYTES)
            .max(low_latency_experts(architecture, settings))
    }

    fn graphs(&self, architecture: &Architecture, settings: &EngineSettings) -> Floor {
        outside::lasting_graphs(architecture, settings)
    }

    fn own_charge(&self, _: &EngineSettings, process: Bytes, _: Bytes) -> Bytes {
        process
    }

    fn needs_free_at_start(&self, settings: &EngineSettings, process: Bytes) -> Bytes {
        let emptiest = settings.sglang.emptiest_gpu.filter(|_| settings.tensor_parallel > 1);
        emptiest.map_or(Bytes::ZERO, |held| {
            Bytes((settings.card - held - process).0 / 10) * BALANCED_TENTHS
        })
    }

    fn share(&self, settings: &EngineSettings, _: Bytes) -> Bytes {
        self.budget(settings)
    }

    fn least_pool_tokens(&self, _: &EngineSettings) -> Option<u64> {
        Some(LEAST_POOL_TOKENS)
    }

    fn attention_ranks(&self, settings: &EngineSettings) -> u32 {
        (settings.parallel_dims().tp / settings.sglang.attention_groups.max(1)).max(1)
    }

    fn elements(
        &self,
        architecture: &Architecture,
        settings: &EngineSettings,
        unit: &Unit,
        tensor: &Tensor,
    ) -> u64 {
        let own = settings.sglang;
        let in_group = self.attention_ranks(settings);
        let stage = tensor.stage.and_then(|index| unit.stages.get(index));
        let is_shared_expert = tensor.name.contains(".shared_expert");
        let ranks = match stage {
            Some(Stage::Attention { .. }) => in_group,
            Some(Stage::Mlp { .. }) if is_shared_expert && own.deepep_tokens.is_some() => 1,
            Some(Stage::Mlp { .. })
                if !is_shared_expert && own.whole_dense_mlps && unit.kind == UnitKind::Layer =>
            {
                1
            }
            _ if tensor.name == architecture.embedding && own.attention_groups > 1 => {
                if defaults::is_since(settings, GROUPS_DIVIDE_EMBEDDING) {
                    in_group
                } else {
                    1
                }
            }
            _ if tensor.name == architecture.head && own.head_in_each_group => in_group,
            // Expert parallelism trades the width of a rank's experts for their number.
            _ => settings.parallel_dims().tp,
        };
        // Latent attention decodes with a transposed copy of this matrix (`w_kc` and `w_vc`).
        let copies = if tensor.name.ends_with(".kv_b_proj.weight") { 2 } else { 1 };
        tensor.slice(ranks, 0).elements().saturating_mul(copies)
    }

    fn charges_draft(&self, settings: &EngineSettings) -> bool {
        defaults::is_since(settings, defaults::CHARGES_DRAFT)
    }

    fn outside(&self, architecture: &Architecture, it: &EngineSettings, tokens: u64) -> Outside {
        outside::outside(architecture, it, tokens)
    }

    fn divisions(&self, architecture: &Architecture, settings: &EngineSettings) -> Vec<Division> {
        let own = settings.sglang;
        let ranks = settings.parallel_dims().tp;
        let experts = architecture.dimensions.experts;
        let width = architecture.layer_stages().find_map(|stage| match stage {
            Stage::Experts { width, .. } => Some(width),
            _ => None,
        });
        let in_expert = (ranks / own.expert_groups.max(1)).max(1);
        let dense = architecture.layer_stages().find_map(|stage| match stage {
            Stage::Mlp { width } => Some((width, ranks)),
            _ => None,
        });
        let has_blocks = settings.quantization.is_some_and(|it| it.format == QuantizedFormat::Fp8);
        let blocks = width.map(|width| (width, in_expert)).or(dense).filter(|_| has_blocks);
        [
            division(Divided::Ranks, ranks.into(), own.attention_groups),
            division(Divided::Ranks, ranks.into(), own.expert_groups).filter(|_| experts > 0),
            division(Divided::Experts, experts, own.expert_groups),
            width.and_then(|width| division(Divided::Width, width, in_expert)),
            blocks.and_then(|(width, among)| {
                division(Divided::ScaleBlocks, width / FP8_BLOCK, among)
            }),
        ]
        .into_iter()
        .flatten()
        .filter(|it| !it.divides())
        .take(1)
        .collect()
    }
}

/// What a layer's experts hold in DeepEP's low-latency mode, which pads each to the most that it
/// could be sent: their input and output, the joined gate and up projection, and their product.
fn low_latency_experts(architecture: &Architecture, settings: &EngineSettings) -> Bytes {
    let dimensions = architecture.dimensions;
    let rows = dimensions.experts.saturating_mul(settings.sglang.deepep_tokens.unwrap_or(0));
    let row = architecture.layer_stages().map(|stage| match stage {
        Stage::Experts { width, .. } => {
            Dtype::Bf16.bytes(dimensions.hidden) * 2 + Dtype::Bf16.bytes(width) * 3
        }
        _ => Bytes::ZERO,
    });
    row.max().unwrap_or_default() * rows
}

//! The layouts that are considered, one kind of decision at a time.

use shardlock_core::Bytes;
use shardlock_model::memory::megatron::{Config, LayerSplit, Recompute};
use shardlock_model::{Architecture, Dtype};

const TENSOR_PARALLEL_MAX: u32 = 16;
const STAGES_MAX: u32 = 64;
const CONTEXT_PARALLEL_MAX: u32 = 32;
const EXPERT_PARALLEL_MAX: u32 = 512;
/// Context parallelism is not raised to where a rank would have fewer tokens of a micro-batch.
const RANK_TOKENS_MIN: u64 = 1024;
/// The thousandths of the optimizer that may go to the CPU.
const OFFLOADS: [u32; 4] = [250, 500, 750, 1000];
/// How many layers are moved from the last stage to the first, from equal ends. The last has the
/// logits, and the first has most micro-batches in flight.
const SHIFTS: [i64; 5] = [0, 1, -1, 2, -2];
const EVEN: LayerSplit = LayerSplit::Even { embedding: false, loss: false };

/// The layouts near a model's own.
pub(super) struct Choices<'a> {
    pub architecture: &'a Architecture,
    pub own: &'a Config,
}

/// The divisors of `number` up to `most`, and `own` if that is one.
fn divisors(number: u32, most: u32, own: u32) -> impl Iterator<Item = u32> + Clone {
    let sizes = (1..=most.min(number)).chain(Some(own).filter(|own| *own > most.min(number)));
    sizes.filter(move |size| number.is_multiple_of(*size))
}

impl Choices<'_> {
    fn layers(&self) -> u32 {
        u32::try_from(self.architecture.dimensions.layers).unwrap_or(u32::MAX)
    }

    /// Every set of parallel sizes that divides the ranks and the model, with the layers dealt as
    /// evenly as they can be. Tensor parallelism stays within a node.
    pub(super) fn sizes(&self, gpus_per_node: u32, tokens: u64) -> Vec<Config> {
        let own = self.own;
        let experts = u32::try_from(self.architecture.dimensions.experts).unwrap_or(1).max(1);
        let contexts = (tokens / RANK_TOKENS_MIN).clamp(1, CONTEXT_PARALLEL_MAX.into()) as u32;
        let mut found = Vec::new();
        for tp in divisors(own.ranks, gpus_per_node.min(TENSOR_PARALLEL_MAX), own.tp) {
            let mut slices = if experts > 1 { vec![1, tp, own.etp] } else { vec![tp] };
            slices.sort_unstable();
            slices.dedup();
            slices.retain(|&etp| self.slices_evenly(tp, etp));
            for pp in divisors(own.ranks / tp, STAGES_MAX.min(self.layers()), own.pp) {
                let stage_ranks = own.ranks / pp;
                let contexts = divisors(stage_ranks / tp, contexts, own.cp)
                    .filter(|cp| cp.is_power_of_two() || *cp == own.cp);
                for cp in contexts {
                    for &etp in slices.iter().filter(|etp| stage_ranks.is_multiple_of(**etp)) {
                        let spreads = divisors(stage_ranks / etp, EXPERT_PARALLEL_MAX, own.ep);
                        let spreads = spreads.filter(|ep| experts.is_multiple_of(*ep));
                        found.extend(spreads.map(|ep| self.sized([tp, pp, cp, ep, etp])));
                    }
                }
            }
        }
        found
    }

    fn slices_evenly(&self, tp: u32, etp: u32) -> bool {
        let alone = Config::default().with(|it| {
            (it.ranks, it.tp, it.etp) = (tp.saturating_mul(etp), tp, etp);
            it.vocabulary_multiple = self.own.vocabulary_multiple;
        });
        alone.divisions(self.architecture).iter().all(|division| division.divides())
    }

    fn sized(&self, sizes: [u32; 5]) -> Config {
        let own = self.own;
        own.clone().with(|it| {
            [it.tp, it.pp, it.cp, it.ep, it.etp] = sizes;
            (it.split, it.virtual_stages) = (EVEN, 1);
            it.sequence_parallel |= it.tp > 1;
            // The batch stays as it is, and a loss holds a rank's part of the logits.
            it.micro_batches = own.micro_batches.map(|count| {
                count.saturating_mul(own.data_parallel()).div_ceil(it.data_parallel())
            });
            let slices = |config: &Config| u64::from(config.tp) * u64::from(config.cp);
            let share = |bytes: Bytes| Bytes((bytes * slices(own)).0 / slices(it).max(1));
            (it.extra_loss_forward, it.extra_loss_backward) =
                (share(own.extra_loss_forward), share(own.extra_loss_backward));
        })
    }

    /// The ways to deal the layers to the stages of `sized`. The model's own is among them where it
    /// has as many stages, and no other is interleaved.
    pub(super) fn splits(&self, sized: &Config) -> Vec<Config> {
        let layers = self.layers();
        let stages = sized.pp;
        let mut splits = Vec::new();
        if stages == self.own.pp && self.own.splits_evenly(layers) {
            splits.push((self.own.split.clone(), self.own.virtual_stages));
        }
        if layers.is_multiple_of(stages) {
            splits.push((EVEN, 1));
        }
        if let Some(middle) = stages.checked_sub(2) {
            let least = layers / stages;
            for each in [least, least + 1, least + 2] {
                let rest = i64::from(layers) - i64::from(each) * i64::from(middle);
                for shift in SHIFTS {
                    let last = rest / 2 - shift;
                    let ends = [rest - last, last].map(|it| u32::try_from(it).ok());
                    let is_near =
                        |it: &Option<u32>| it.is_some_and(|it| (1..=each + 2).contains(&it));
                    if ends.iter().all(is_near) {
                        splits.push((LayerSplit::Ends { first: ends[0], last: ends[1] }, 1));
                    }
                }
            }
        }
        let mut found = Vec::new();
        for split in splits {
            let config = sized.clone().with(|it| (it.split, it.virtual_stages) = split);
            if !found.contains(&config) {
                found.push(config);
            }
        }
        found
    }

    /// The model's own recomputation, and kinds that keep less.
    pub(super) fn recomputations(&self, split: &Config) -> Vec<Config> {
        let most = split.stage_layers(self.layers()).into_iter().max().unwrap_or(1);
        let in_chunk = most.div_ceil(split.virtual_stages.max(1));
        let mut kinds = vec![split.recompute];
        let recomputed = match split.recompute {
            Recompute::Uniform(_) => in_chunk,
            Recompute::Block(layers) => layers,
            _ => 0,
        };
        let blocks = (1..4).map(|quarters| (in_chunk * quarters).div_ceil(4));
        let blocks = blocks.filter(|layers| recomputed < *layers && *layers < in_chunk);
        kinds.extend(blocks.map(Recompute::Block));
        kinds.push(Recompute::Uniform(1));
        kinds.dedup();
        kinds.into_iter().map(|kind| split.clone().with(|it| it.recompute = kind)).collect()
    }

    /// The model's own optimizer, and ones of which less is on the GPU.
    pub(super) fn optimizers(&self, config: &Config) -> Vec<Config> {
        let shared = config.clone().with(|it| it.distributed_optimizer = true);
        let more = OFFLOADS.into_iter().filter(|share| *share > config.offloaded_thousandths);
        let mut found = vec![config.clone(), shared];
        found.dedup();
        found.extend(more.map(|share| offloading(config, share)));
        found
    }

    /// How many settings a user would change.
    pub(super) fn edits(&self, config: &Config) -> usize {
        let own = self.own;
        let is_sparse = self.architecture.dimensions.experts > 0;
        let differences = [
            config.tp != own.tp,
            config.pp != own.pp,
            config.cp != own.cp,
            config.ep != own.ep,
            config.etp != own.etp && is_sparse,
            config.split != own.split,
            config.virtual_stages != own.virtual_stages,
            config.recompute != own.recompute,
            config.distributed_optimizer != own.distributed_optimizer,
            config.offloaded_thousandths != own.offloaded_thousandths,
        ];
        differences.into_iter().filter(|differs| *differs).count()
    }
}

/// `config` with `thousandths` of the optimizer on the CPU. Without the precision-aware optimizer,
/// the master weights would stay on the GPU.
pub(super) fn offloading(config: &Config, thousandths: u32) -> Config {
    config.clone().with(|it| {
        it.offloaded_thousandths = thousandths;
        it.distributed_optimizer = true;
        it.precision_aware.get_or_insert([Dtype::F32; 2]);
    })
}

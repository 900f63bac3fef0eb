//! The time of a model's passes under a layout, on the nominal machine.

use shardlock_job::{End, Job, Model};
use shardlock_model::memory::Settings;
use shardlock_model::memory::megatron::{Config, Modules, Recompute};

use crate::tune::rates::{
    ADAM_BYTES, COMPUTE_RATE, HOST_MEMORY_RATE, NETWORK_RATE, NODE_LINK_RATE,
};

/// The bytes of an activation or a weight.
const NARROW: f64 = 2.0;
/// An optimizer on the CPU is sent an fp32 gradient, and returns the weight in fp32.
const OFFLOAD_BYTES: f64 = 8.0;
/// The part of a layer that selective recomputation of more than attention runs again.
const MODULES_SHARE: f64 = 0.5;

/// What a model does in a step.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The tokens of the batch, over all ranks.
    pub tokens: f64,
    /// The tokens of one sequence.
    pub length: f64,
    /// Passes without gradients over the batch.
    pub forwards: f64,
    /// Passes with gradients.
    pub epochs: f64,
    /// Steps of the optimizer.
    pub optimizer_steps: f64,
}

/// The seconds of a [`Workload`]. Passes include the time that stages wait for one another.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayoutTime {
    /// Passes without gradients.
    pub forward: f64,
    /// Passes with gradients.
    pub update: f64,
    /// Running layers again in backward.
    pub recomputation: f64,
    /// The exchanges of every kind of parallelism, none of which is taken to be hidden.
    pub collectives: f64,
    /// An optimizer on the CPU, with its transfers.
    pub cpu_optimizer: f64,
}

impl LayoutTime {
    /// All of it.
    pub fn total(&self) -> f64 {
        self.forward + self.update + self.recomputation + self.collectives + self.cpu_optimizer
    }
}

/// What the time of one model depends on, beside its layout.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    layers: u32,
    hidden: f64,
    /// The width of a token's keys and values together.
    kv_width: f64,
    /// The parameters that a token meets in the layers, and in the head.
    in_layers: f64,
    in_head: f64,
    experts_per_token: f64,
    pub(super) dense_parameters: f64,
    pub(super) routed_parameters: f64,
    pub(super) gpus_per_node: u32,
    host_link_rate: f64,
}

impl Timer {
    /// For `model` of `job`.
    pub fn new(job: &Job, model: &Model) -> Self {
        let architecture = &model.architecture;
        let sizes = architecture.dimensions;
        let table = sizes.vocabulary as f64 * sizes.hidden as f64;
        let in_head = if architecture.value_head { 0.0 } else { table };
        let tables = if architecture.ties.is_empty() { table + in_head } else { table };
        let routed = architecture.routed_parameters() as f64;
        let per_node = job.spec(End::Low).pools.iter().map(|pool| pool.ranks_per_node).max();
        Self {
            layers: u32::try_from(sizes.layers).unwrap_or(u32::MAX).max(1),
            hidden: sizes.hidden as f64,
            kv_width: 2.0 * sizes.kv_heads as f64 * sizes.head_size as f64,
            in_layers: (architecture.active_parameters() as f64 - tables).max(0.0),
            in_head,
            experts_per_token: architecture.experts_per_token().unwrap_or(0) as f64,
            dense_parameters: architecture.parameters() as f64 - routed,
            routed_parameters: routed,
            gpus_per_node: job.file.cluster.gpus_per_node.or(per_node.max(Some(8))).unwrap_or(8),
            host_link_rate: job.download_rate.0.max(1) as f64,
        }
    }

    /// The time of `work` under `config`. The slowest stage sets the pace of the pipeline.
    pub fn time(&self, config: &Config, settings: &Settings, work: Workload) -> LayoutTime {
        let stages = config.stage_layers(self.layers);
        let most = f64::from(stages.iter().copied().max().unwrap_or(0));
        let last = f64::from(stages.last().copied().unwrap_or(0));
        // A token attends to half of its sequence, on average.
        let attention = self.hidden * work.length;
        let layer = self.in_layers / f64::from(self.layers) + attention;
        let slowest = (most * layer).max(last * layer + self.in_head);
        // A stage's ranks share its work on every token.
        let tokens = work.tokens * f64::from(config.pp) / f64::from(config.ranks.max(1));
        let pass = 2.0 * slowest * tokens / COMPUTE_RATE;
        let exchanges = most * self.exchanges(config, tokens);

        let replica_tokens = work.tokens / f64::from(config.data_parallel());
        let with_bubble = |tokens_in_a_go: f64, in_micro_batch: u64| {
            let micro_batches = (tokens_in_a_go / in_micro_batch.max(1) as f64).max(1.0);
            1.0 + f64::from(config.pp - 1) / (micro_batches * f64::from(config.virtual_stages))
        };
        let forwards = work.forwards * with_bubble(replica_tokens, settings.forward_tokens);
        let in_step = replica_tokens * work.epochs / work.optimizer_steps.max(1.0);
        let epochs = work.epochs * with_bubble(in_step, settings.backward_tokens);
        let again = match config.recompute {
            Recompute::Uniform(_) => 1.0,
            Recompute::Block(layers) => {
                (f64::from(layers) * f64::from(config.virtual_stages) / most.max(1.0)).min(1.0)
            }
            Recompute::Selective(Modules::CORE_ATTENTION) => attention / layer.max(1.0),
            Recompute::Selective(_) => MODULES_SHARE,
            _ => 0.0,
        };
        // Backward is two forwards' work, or one where the weights take no gradient.
        let is_adapted = settings.lora_rank > 0;
        let mut time = LayoutTime {
            forward: pass * forwards,
            update: pass * epochs * if is_adapted { 2.0 } else { 3.0 },
            recomputation: pass * epochs * again,
            collectives: exchanges * (forwards + epochs * (2.0 + again)),
            cpu_optimizer: 0.0,
        };
        if !is_adapted {
            self.add_steps(config, work.optimizer_steps, &mut time);
        }
        time
    }

    /// What a rank waits to receive the others' parts of `bytes` among `ranks`, where the group
    /// reaches over `span` consecutive GPUs.
    fn collective(&self, bytes: f64, ranks: u32, span: u32) -> f64 {
        let rate = if span <= self.gpus_per_node { NODE_LINK_RATE } else { NETWORK_RATE };
        bytes * (1.0 - 1.0 / f64::from(ranks.max(1))) / rate
    }

    /// The exchanges of one layer's forward, on a rank whose part of the stream has `tokens`.
    fn exchanges(&self, config: &Config, tokens: f64) -> f64 {
        let Config { tp, cp, ep, etp, .. } = *config;
        let stream = tokens * self.hidden * NARROW;
        // Attention and an MLP each gather their input and scatter their output.
        let blocks = if self.experts_per_token > 0.0 { 1.0 } else { 2.0 };
        let sliced = 2.0 * blocks * self.collective(stream * f64::from(tp), tp, tp);
        let cache = tokens * f64::from(cp) * self.kv_width * NARROW;
        let ring = self.collective(cache, cp, tp.saturating_mul(cp));
        let routed = stream * self.experts_per_token;
        let sent = self.collective(routed, ep, etp.saturating_mul(ep));
        sliced + ring + 2.0 * (sent + self.collective(routed * f64::from(etp), etp, etp))
    }

    /// Each step reduces the gradients, updates a rank's share and gathers the weights.
    fn add_steps(&self, config: &Config, steps: f64, time: &mut LayoutTime) {
        let stage_ranks = (config.ranks / config.pp.max(1)).max(1);
        let each = config.gradients.bytes(1).0 as f64 + NARROW;
        for (parameters, slices) in [
            (self.dense_parameters, config.tp),
            (self.routed_parameters, config.ep.saturating_mul(config.etp)),
        ] {
            let own = parameters / f64::from(slices.max(1)) / f64::from(config.pp.max(1));
            let copies = stage_ranks / slices.max(1);
            time.collectives += steps * self.collective(own * each, copies, stage_ranks);
        }
        let parameters = self.dense_parameters + self.routed_parameters;
        let fraction = f64::from(config.offloaded_thousandths) / 1000.0;
        let on_cpu = parameters / f64::from(config.ranks.max(1)) * fraction;
        let neighbours = f64::from(self.gpus_per_node.min(config.ranks));
        let each = ADAM_BYTES * neighbours / HOST_MEMORY_RATE + OFFLOAD_BYTES / self.host_link_rate;
        time.cpu_optimizer = steps * on_cpu * each;
    }
}

//! The spec of each pipeline stage of a model that Megatron runs.

use std::cmp::max_by_key;

use shardlock_core::{Adapter, Bytes, ModelSpec, Role, Size, Sizes, SpecError};

use super::allowance::{ACTIVATION_EXCESS, fragmentation, thousandths};
use super::extras::Extras;
use super::sized::{CostKind, End, SizedModel};
use crate::memory::megatron::{Config, Stage, stages};
use crate::memory::{Settings, Term};
use crate::{Architecture, Tensor};

/// A trained or frozen model under Megatron, at one end of its range.
#[derive(Clone, Copy, Debug)]
pub struct MegatronModel<'a> {
    role: Role,
    architecture: &'a Architecture,
    config: &'a Config,
    settings: Settings,
    end: End,
}

/// The most that a rank of any stage needs, at each kind of moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// With only its weights on the GPU.
    pub weights: Bytes,
    /// When its optimizer has just been built.
    pub built: Bytes,
    /// In a pass without gradients.
    pub forward: Bytes,
    /// In backward or in a step, with all of its state on the GPU.
    pub update: Bytes,
    /// On the host, with all of its state offloaded.
    pub host: Bytes,
}

/// What is the same on every stage.
struct Common {
    whole: Bytes,
    whole_adapter: Bytes,
    largest_tensor: Bytes,
    gathered: Bytes,
    communicators: Bytes,
}

impl<'a> MegatronModel<'a> {
    /// `architecture` under `config`. Of `settings`, it reads what [`stages`] does.
    pub fn new(
        role: Role,
        architecture: &'a Architecture,
        config: &'a Config,
        settings: &Settings,
        end: End,
    ) -> Self {
        let settings = settings.with(|it| it.trained = role.is_trained());
        Self { role, architecture, config, settings, end }
    }

    /// What its communicators hold beyond the process's floor. Models in one process share them.
    pub fn communicators(&self) -> Bytes {
        self.end.of(self.config.communicators(self.architecture))
    }

    /// What its fullest stages need. This takes far less time than [`stages`](Self::stages) and a
    /// check, and leaves out images and whatever else is on the GPU.
    pub fn needs(&self) -> Needs {
        let Self { config, settings, end, .. } = self;
        let with_allowance = |total: Bytes, working: Bytes| match end {
            End::Low => total,
            End::High => {
                total + thousandths(working, ACTIVATION_EXCESS) + fragmentation(total, settings)
            }
        };
        let mut needs = Needs::default();
        let found = self.unsized_stages();
        for (index, Stage { state, forward, backward, gather_buffer, .. }) in
            found.iter().enumerate()
        {
            let mut forward = with_allowance(forward.total() + *gather_buffer, forward.working());
            let mut backward = with_allowance(backward.total(), backward.working());
            if index + 1 == found.len() {
                forward += config.extra_loss_forward;
                backward += config.extra_loss_backward;
            }
            let weights = state.weights + state.adapter;
            needs.weights = needs.weights.max(weights);
            needs.built = needs.built.max(weights + state.gradients + state.built);
            needs.forward = needs.forward.max(weights + forward);
            needs.update = needs.update.max(state.on_gpu() + backward.max(state.step_scratch));
            needs.host = needs.host.max(weights + state.master + state.moments + state.host);
        }
        needs
    }

    /// The live tensors of each stage at this end.
    fn unsized_stages(&self) -> Vec<Stage> {
        let Self { architecture, config, settings, end, .. } = self;
        let mut found = stages(architecture, config, settings);
        if *end == End::High && config.fused_kernels {
            // Any of the fusions may be off, and a few of them hold more than what they replace.
            let unfused = Config::clone(config).with(|it| it.fused_kernels = false);
            for (stage, other) in found.iter_mut().zip(stages(architecture, &unfused, settings)) {
                stage.forward = max_by_key(stage.forward, other.forward, |it| it.total());
                stage.backward = max_by_key(stage.backward, other.backward, |it| it.total());
            }
        }
        found
    }

    /// Its stages, first to last. Of `extras`, it reads what is about a sync. Communicators that
    /// stay are left to the caller.
    pub fn stages(&self, extras: &Extras<'_>) -> Result<Vec<SizedModel>, SpecError> {
        let Self { architecture, config, settings, end, .. } = self;
        let found = self.unsized_stages();
        let dtype = settings.storage;
        let largest = architecture.tensors().map(|it| match it.shape.len() {
            3 => it.columns(),
            _ => Tensor::elements(it),
        });
        let adapters = architecture.tensors().filter_map(|it| it.lora_shapes(settings.lora_rank));
        let common = Common {
            whole: dtype.bytes(architecture.parameters()),
            whole_adapter: adapters
                .flatten()
                .map(|[rows, columns]| dtype.bytes(rows) * columns)
                .sum(),
            largest_tensor: dtype.bytes(largest.max().unwrap_or(0)),
            gathered: end.of(config.gathered_tensor(architecture, dtype))
                + extras.sync_gather.bytes(architecture, dtype, *end),
            communicators: self.communicators(),
        };
        let divisions = config.divisions(architecture);
        let size = |(index, stage)| {
            let mut model = self.state(stage, &common);
            self.add_work(&mut model, stage, index == 0);
            if index + 1 == found.len() {
                model.add(CostKind::Forward, Term::Declared, config.extra_loss_forward);
                model.add(CostKind::Backward, Term::Declared, config.extra_loss_backward);
            }
            self.add_transfers(&mut model, &common, extras);
            divisions.iter().try_for_each(|&division| model.require(division))?;
            Ok(model)
        };
        found.iter().enumerate().map(size).collect()
    }

    fn state(&self, stage: &Stage, common: &Common) -> SizedModel {
        let state = stage.state;
        let weights = Size { whole: common.whole, shard: state.weights };
        let mut sizes = Sizes::trained(weights, state.gradients, state.master + state.moments);
        sizes.built_optimizer = state.built;
        sizes.host_optimizer = state.host;
        sizes.built_host_optimizer = state.built_host;
        let shards = self.config.tp.saturating_mul(self.config.pp).max(1);
        let mut spec = ModelSpec::new(self.role, shards, sizes);
        spec.preallocates = self.settings.trained;
        spec.costs.host_staging = common.largest_tensor;
        if self.settings.lora_rank > 0 {
            let size = Size { whole: common.whole_adapter, shard: state.adapter };
            // A new spec has room for one.
            let _ = spec.adapters.push(Adapter::new(self.role, size));
        }
        SizedModel::new(spec)
    }

    fn add_work(&self, model: &mut SizedModel, stage: &Stage, is_first: bool) {
        let Self { architecture, settings, end, .. } = self;
        model.spec.costs.forward.working = stage.forward.working();
        model.spec.costs.backward.working = stage.backward.working();
        model.add(CostKind::Forward, Term::SequenceBuffer, stage.gather_buffer);
        model.add(CostKind::Step, Term::OptimizerScratch, stage.state.step_scratch);
        match end {
            _ if !is_first => {}
            End::Low => model.add_known_images(architecture, settings),
            End::High => {
                let forward = settings.forward_image_tokens.unwrap_or(settings.forward_tokens);
                let backward = settings.backward_image_tokens.unwrap_or(settings.backward_tokens);
                model.add_encoders(architecture, settings, forward, backward);
            }
        }
        if *end == End::High && self.config.master_stays {
            // An engine on the same GPUs takes the term of `Generate` over.
            for work in [CostKind::Forward, CostKind::Generate] {
                model.add(work, Term::MasterWeights, stage.state.master);
            }
        }
        if *end == End::High {
            // The state is exact, so only what the work itself holds is in doubt.
            for work in [CostKind::Forward, CostKind::Backward, CostKind::Step] {
                let cost = model.cost(work);
                model.add(work, Term::Allowance, thousandths(cost.working, ACTIVATION_EXCESS));
                let wasted = fragmentation(cost.buffers + cost.working, settings);
                model.add(work, Term::Fragmentation, wasted);
            }
        }
    }

    fn add_transfers(&self, model: &mut SizedModel, common: &Common, extras: &Extras<'_>) {
        let sync = if extras.external_engine { CostKind::Generate } else { CostKind::Sync };
        model.add(sync, Term::SyncBucket, self.settings.sync_bucket);
        model.add(sync, Term::SyncWeights, common.gathered);
        if self.settings.lora_rank > 0 {
            model.add(CostKind::SyncAdapter, Term::SyncWeights, common.whole_adapter);
            if self.end == End::High {
                model.add(CostKind::SyncAdapter, Term::SyncBucket, self.settings.sync_bucket);
            }
        }
        if !self.config.releases_communicators {
            return;
        }
        for work in [CostKind::Forward, CostKind::Backward, CostKind::Clip, CostKind::Step] {
            model.add(work, Term::Communicators, common.communicators);
        }
        // A sync makes only the groups that it gathers over, which is about the low end's count.
        if self.end == End::High {
            let used = self.config.communicators(self.architecture).low;
            model.add(sync, Term::Communicators, used);
        }
    }
}

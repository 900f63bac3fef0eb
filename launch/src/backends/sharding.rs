//! How a trainer that is built on Transformers shards a model: not at all, by ZeRO or by FSDP.

use shardlock_core::{ModelId, Role, Transition};
use shardlock_job::file::{LogprobName, StrategyName};
use shardlock_model::Dtype;

use super::{deepspeed, savings};
use crate::Refusal;
use crate::read::{Invocation, Settings, Value};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::Citation;
use crate::recipe::keys::Keys;
use crate::recipe::lengths::Tokens;
use crate::recipe::models::FoundModel;
use crate::recipe::steps::Steps;

/// How a model's state is divided.
#[derive(Clone, Copy)]
pub(crate) struct Sharding {
    pub strategy: StrategyName,
    /// The library's CPU offload keeps the parameters on the host.
    pub streamed: bool,
    /// The same for the optimizer's state.
    pub streamed_optimizer: bool,
    pub reshards_after_forward: bool,
}

/// The keys of DeepSpeed's stage, and of the devices that it offloads to.
pub(crate) struct ZeroKeys {
    pub stage: &'static str,
    pub optimizer_device: &'static str,
    pub parameter_device: &'static str,
}

/// In the file that [`add_deepspeed_file`] has read.
pub(crate) const DEEPSPEED_FILE_KEYS: ZeroKeys = ZeroKeys {
    stage: "deepspeed:zero_optimization.stage",
    optimizer_device: "deepspeed:zero_optimization.offload_optimizer.device",
    parameter_device: "deepspeed:zero_optimization.offload_param.device",
};

impl Sharding {
    pub(crate) const fn of(strategy: StrategyName) -> Self {
        Self { strategy, streamed: false, streamed_optimizer: false, reshards_after_forward: true }
    }

    pub(crate) fn zero(keys: &Keys<'_>, names: &ZeroKeys) -> Result<Self, Refusal> {
        let offloads = |key| match keys.word(key)?.as_str() {
            "" | "none" => Ok(false),
            "cpu" => Ok(true),
            _ => Err(keys.unmodelled(key, "offload to anything but host memory")),
        };
        let strategy = match keys.positive(names.stage)? {
            None => return Err(keys.unmodelled(names.stage, "DeepSpeed without ZeRO")),
            Some(1) => StrategyName::Zero1,
            Some(2) => StrategyName::Zero2,
            Some(3) => StrategyName::Zero3,
            Some(_) => return Err(keys.bad(names.stage, "expected 1, 2 or 3")),
        };
        let streamed = strategy == StrategyName::Zero3 && offloads(names.parameter_device)?;
        let streamed_optimizer = offloads(names.optimizer_device)?;
        if streamed && !streamed_optimizer {
            let what = "offloaded parameters beside a resident optimizer";
            return Err(keys.unmodelled(names.parameter_device, what));
        }
        Ok(Self { streamed, streamed_optimizer, ..Self::of(strategy) })
    }

    pub(crate) fn is_zero(self) -> bool {
        matches!(self.strategy, StrategyName::Zero1 | StrategyName::Zero2 | StrategyName::Zero3)
    }

    pub(crate) fn is_fsdp(self) -> bool {
        matches!(self.strategy, StrategyName::Fsdp1 | StrategyName::Fsdp2)
    }

    pub(crate) fn shards_weights(self) -> bool {
        self.is_fsdp() || self.strategy == StrategyName::Zero3
    }

    /// The sharding of a frozen model beside this one. ZeRO 1 and 2 leave it whole on each GPU.
    pub(crate) fn frozen(self) -> Self {
        if self.shards_weights() {
            Self { streamed_optimizer: false, ..self }
        } else {
            Self::of(StrategyName::Ddp)
        }
    }

    /// Adds a model that is sharded in this way, with what the launch says of all its models.
    pub(crate) fn add_model(
        self,
        job: &mut JobBuilder<'_>,
        name: &str,
        model: &FoundModel,
        dtype: Dtype,
        tokens: Tokens,
    ) -> Result<ModelId, Refusal> {
        let id = job.add_model(name)?;
        let tokens = job.token_range(tokens);
        let table = job.table_mut(id);
        table.source = Some(model.source.clone());
        table.strategy = Some(self.strategy);
        table.dtype = Some(dtype);
        table.tokens = Some(tokens);
        table.streamed = self.streamed.then_some(true);
        table.streamed_optimizer = (self.streamed_optimizer && !self.streamed).then_some(true);
        table.reshard_after_forward = (!self.reshards_after_forward).then_some(false);
        table.logprob = Some(LogprobName::LogSoftmax);
        let is_trained = Role::from_name(name).is_some_and(Role::is_trained);
        savings::describe_model(job, id, model, self)?;
        if is_trained {
            savings::describe_trained(job, id, model, self)?;
        }
        if self.is_zero() {
            deepspeed::describe(job, id, model, self, is_trained)?;
        }
        Ok(id)
    }
}

/// Reads a model straight onto the GPUs, with no whole copy on the host.
pub(crate) fn load_in_place(source: Citation, id: ModelId, model: &FoundModel, key: &str) -> Steps {
    let mut steps = Steps::default();
    steps.add_because(source, Transition::Shard(id), key);
    steps.add_because(source, Transition::Fill(id), key);
    if model.has_tied_weights() {
        steps.add(source, Transition::Tie(id));
    }
    steps
}

/// Adds the DeepSpeed settings at `key` under `deepspeed:`. They are a table, the name of a file,
/// or one of `presets`, which adds nothing.
pub(crate) fn add_deepspeed_file(
    run: &Invocation,
    settings: &mut Settings,
    key: &str,
    presets: &[&str],
) -> Result<(), Refusal> {
    let mut file = Settings::default();
    for (inner, setting) in settings.under(key) {
        file.set(
            inner.get(key.len() + 1..).unwrap_or(inner),
            setting.value.clone(),
            &setting.origin,
        );
    }
    if let Some((_, first)) = file.iter().next() {
        settings.set(key, Value::Text("{…}".into()), &first.origin);
    } else if let Some(setting) = settings.get(key)
        && let Some(name) = setting.value.written()
        && !presets.contains(&name)
    {
        file = match (run.companion(name, &setting.origin), &setting.value) {
            // The recipe reports what the name depends on.
            (Err(_), Value::Unknown { .. }) => return Ok(()),
            (file, _) => file?,
        };
    }
    settings.merge("deepspeed:", &file);
    Ok(())
}

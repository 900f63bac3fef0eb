//! The dataclasses of `shardlock/_job.py`, as a [`Spec`] and its [`Names`].

use pyo3::prelude::*;
use shardlock_core::{Adapter, Allocator, Bytes, Cost, ModelSpec, Names, Pool, Role, Size, Sizes};
use shardlock_core::{Spec, SpecError, Streaming};
use shardlock_job::suggest;

use crate::bad_input;

#[derive(FromPyObject)]
pub(crate) struct JobArgument {
    ranks: u32,
    ranks_per_node: u32,
    gpu_memory: Option<u64>,
    host_memory: Option<u64>,
    floor: u64,
    unreturned: u64,
    caching: bool,
    offload_chunk: u64,
    supplied_batches: bool,
    models: Vec<ModelArgument>,
}

#[derive(FromPyObject)]
struct ModelArgument {
    name: String,
    role: String,
    shards: u32,
    weights: (u64, u64),
    adapters: Vec<(String, String, (u64, u64))>,
    grads: u64,
    optimizer: u64,
    kv: u64,
    working: std::collections::HashMap<String, u64>,
    tied: bool,
    streamed: bool,
    refreshed: bool,
    server: bool,
    serves: Option<String>,
    max_lag: u8,
    floor: u64,
}

impl JobArgument {
    pub(crate) fn resolve(&self) -> PyResult<(Spec, Names)> {
        let mut pool = Pool::new(self.ranks, Bytes::ZERO);
        pool.ranks_per_node = self.ranks_per_node;
        pool.capacity = self.gpu_memory.map(Bytes);
        pool.floor = Bytes(self.floor) + Bytes(self.unreturned);
        pool.offload_chunk = Bytes(self.offload_chunk);
        pool.allocator = if self.caching { Allocator::Caching } else { Allocator::Exact };
        let mut spec = Spec::colocated(pool);
        let mut names = Names::default();
        spec.host_capacity = self.host_memory.map(Bytes);
        spec.supplied_batches = self.supplied_batches;
        for model in &self.models {
            let resolved = model.resolve(&mut names).map_err(|reason| model.error(&reason))?;
            spec.add(resolved).map_err(bad_input)?;
        }
        // An engine may come before its actor.
        for (model, resolved) in self.models.iter().zip(&mut spec.models) {
            let Some(served) = &model.serves else { continue };
            let actors = self.models.iter().filter(|model| model.role == Role::Actor.name());
            let known = || suggest(served, actors.map(|actor| actor.name.as_str()));
            let unknown = |_| model.error(&format!("it serves `{served}`; {}", known()));
            resolved.serves = Some(names.parse_target(served).map_err(unknown)?.model);
        }
        Ok((spec, names))
    }
}

impl ModelArgument {
    fn error(&self, reason: &str) -> PyErr {
        bad_input(format_args!("`{}`: {reason}", self.name))
    }

    fn resolve(&self, names: &mut Names) -> Result<ModelSpec, String> {
        let size = |(whole, shard)| Size { whole: Bytes(whole), shard: Bytes(shard) };
        let mut sizes =
            Sizes::trained(size(self.weights), Bytes(self.grads), Bytes(self.optimizer));
        sizes.kv = Bytes(self.kv);
        let mut spec = ModelSpec::new(role(&self.role)?, self.shards, sizes);
        let id = names.add_model(&self.name).map_err(|error| error.to_string())?;
        for (name, purpose, bytes) in &self.adapters {
            names.add_adapter(id, name).map_err(|error| format!("adapter `{name}`: {error}"))?;
            let adapter = Adapter::new(role(purpose)?, size(*bytes));
            spec.adapters.push(adapter).map_err(|_| "it has too many adapters")?;
        }
        let cost = |verb: &str| Cost {
            working: Bytes(self.working.get(verb).copied().unwrap_or(0)),
            ..Cost::default()
        };
        spec.costs.forward = cost("forward");
        spec.costs.backward = cost("backward");
        spec.costs.step = cost("step");
        spec.costs.sync = cost("sync");
        spec.costs.generate = cost("generate");
        spec.streaming = if self.streamed { Streaming::All } else { Streaming::Off };
        spec.server = self.server;
        spec.tied = self.tied;
        spec.refreshed = self.refreshed;
        spec.max_lag = self.max_lag;
        spec.floor = Bytes(self.floor);
        Ok(spec)
    }
}

fn role(name: &str) -> Result<Role, String> {
    // An engine is given its role by the package.
    let of_models = Role::ALL.iter().filter(|role| **role != Role::Rollout);
    let known = || suggest(name, of_models.map(|role| role.name()));
    Role::from_name(name).ok_or_else(|| format!("`{name}` is not a role; {}", known()))
}

/// A contradiction in a job, with the model's name in place of its number.
pub(crate) fn contradiction(error: SpecError, names: &Names) -> PyErr {
    match error {
        SpecError::Model { model, reason } => {
            bad_input(format_args!("`{}`: {reason}", names.show(&model)))
        }
        other => bad_input(other),
    }
}

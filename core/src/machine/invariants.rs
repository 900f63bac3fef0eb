//! What holds of every job, and of every state that a run of it can reach.

use crate::limits::{CHANGES_MAX, CHUNKS_MAX, LAG_MAX, POOLS_MAX, changes_max, lag_max};
use crate::machine::state::ModelState;
use crate::{Bytes, CardCopy, CustomPhase, HostCopy, ModelId, ModelSpec, Part, PartState, Pending};
use crate::{PartId, PhaseId, Pool, PoolId, Role, Spec, State, Streaming};

/// Why a [`Spec`] describes no job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum SpecError {
    #[error("a job holds at most {limit} {what}")]
    TooMany { what: &'static str, limit: usize },
    #[error("pool {}: {reason}", pool.0)]
    Pool { pool: PoolId, reason: &'static str },
    #[error("model {}: {reason}", model.0)]
    Model { model: ModelId, reason: &'static str },
    #[error("phase {}: {reason}", phase.0)]
    Phase { phase: PhaseId, reason: &'static str },
}

impl Spec {
    pub(crate) fn validate(&self) -> Result<(), SpecError> {
        for (pool, spec) in self.each_pool() {
            pool_fault(spec).map_or(Ok(()), |reason| Err(SpecError::Pool { pool, reason }))?;
        }
        for (model, spec) in self.each_model() {
            let fault = self.model_fault(spec);
            fault.map_or(Ok(()), |reason| Err(SpecError::Model { model, reason }))?;
        }
        for (phase, spec) in self.each_phase() {
            let fault = self.phase_fault(spec);
            fault.map_or(Ok(()), |reason| Err(SpecError::Phase { phase, reason }))?;
        }
        Ok(())
    }

    fn model_fault(&self, model: &ModelSpec) -> Option<&'static str> {
        let served = model.serves.and_then(|id| self.model(id));
        let trained = model.adapters.iter().filter(|adapter| adapter.role.is_trained());
        let is_rollout = model.role == Role::Rollout;
        let own = model.role.is_trained() && model.own_adapter().is_some();
        let can_host = |owner: &ModelSpec| {
            owner.role.is_trained() && owner.pool == model.pool && !owner.streams(Part::Weights)
        };
        let pool = self.pools.get(model.pool.index()).filter(|it| it.offload_chunk > Bytes::ZERO);
        let has_too_many_chunks = |part| {
            let is_left_over =
                |pool: &Pool| pool.head(model.size(part).shard, CHUNKS_MAX) > Bytes::ZERO;
            !model.is_engine() && pool.is_some_and(is_left_over)
        };
        let is_swapped = model.swaps_into.is_some();
        first_fault([
            (model.pool.index() >= self.pools.len(), "its pool does not exist"),
            (
                model.parts().any(has_too_many_chunks),
                "one of its parts has more than 65,535 chunks: raise `offload_chunk`",
            ),
            (model.shards == 0, "it needs at least one shard"),
            (model.max_lag > LAG_MAX, concat!("its max_lag is above the limit of ", lag_max!())),
            (
                model.micro_batches == 0 || model.forward_micro_batches == 0,
                "a pass needs at least one micro-batch",
            ),
            (!is_rollout && model.serves.is_some(), "only an engine for rollout serves a model"),
            (
                model.server && (is_rollout || model.role.is_trained()),
                "a server is a reward model, a teacher or a reference",
            ),
            (
                is_rollout && served.is_none_or(|served| served.role != Role::Actor),
                "an engine must serve an actor",
            ),
            (
                model.is_engine() && !model.adapters.is_empty(),
                "an engine has no adapters of its own: it gets its actor's",
            ),
            (
                model.is_engine() && model.streaming != Streaming::Off,
                "an engine cannot be streamed",
            ),
            (
                trained.count() != usize::from(own),
                "only one adapter can be trained, and it must have the model's own role",
            ),
            (
                model.adapters.iter().any(|adapter| adapter.role == Role::Rollout),
                "an adapter cannot be an engine",
            ),
            (model.strict_moves && !model.is_engine(), "only an engine has strict moves"),
            (
                (model.backups > 0 || is_swapped)
                    && (model.is_engine() || model.streams(Part::Weights)),
                "an engine or a streamed model is neither backed up nor swapped",
            ),
            (is_swapped && model.role.is_trained(), "only a frozen model swaps into another"),
            (
                model.swaps_into.is_some_and(|owner| !self.model(owner).is_some_and(can_host)),
                "it must swap into a trained model in its own pool that is not streamed",
            ),
        ])
    }

    fn phase_fault(&self, phase: &CustomPhase) -> Option<&'static str> {
        let parts = phase.parts();
        let on_gpu = phase.reads | phase.writes;
        first_fault([
            (phase.pool.index() >= self.pools.len(), "its pool does not exist"),
            (parts.iter().any(|id| !self.has(id)), "it names a part that does not exist"),
            (
                parts.iter().count() > CHANGES_MAX,
                concat!("it names more than ", changes_max!(), " parts"),
            ),
            (
                phase.host_reads.iter().any(|id| on_gpu.contains(id)),
                "it uses a part both on the GPU and on the host",
            ),
        ])
    }
}

fn pool_fault(pool: &Pool) -> Option<&'static str> {
    first_fault([
        (pool.ranks == 0, "it needs at least one rank"),
        (!(1..=pool.ranks).contains(&pool.ranks_per_node), "ranks per node must be 1 to its ranks"),
        (usize::from(pool.node) >= POOLS_MAX, "its node's number is too large"),
    ])
}

impl State {
    /// The first invariant that it breaks.
    pub(crate) fn fault(&self, spec: &Spec) -> Option<&'static str> {
        if self.models.len() != spec.models.len() {
            return Some("the state and the spec have different models");
        }
        let mut models = spec.models.iter().zip(&self.models);
        models
            .find_map(|(spec, state)| model_fault(spec, state))
            .or_else(|| spec.parts().find_map(|id| chunk_fault(spec, id, self.part(id))))
    }
}

fn chunk_fault(spec: &Spec, id: PartId, state: PartState) -> Option<&'static str> {
    let PartState { absent_chunks, host_chunks, .. } = state;
    let most = Some(absent_chunks.max(host_chunks)).filter(|&chunks| chunks > 0)?;
    let (model, pool) = spec.placed(id.model)?;
    let copying = matches!(state.pending, Some(Pending::Onload { .. } | Pending::Offload));
    let must_cover = state.card.is_none() || copying;
    first_fault([
        (!spec.moves_in_chunks(id), "a part that only moves whole is in chunks"),
        (pool.head(model.size(id.part).shard, most) == Bytes::ZERO, "a part has too few chunks"),
        (
            state.host != Some(HostCopy::Shard) || state.card == Some(CardCopy::Whole),
            "chunks are not of a shard that the host has",
        ),
        (absent_chunks > 0 && !must_cover, "a part is whole on the GPU and lacks chunks"),
        (
            must_cover && host_chunks > 0 && !(1..=host_chunks).contains(&absent_chunks),
            "some chunks are neither on the GPU nor on the host",
        ),
    ])
}

fn model_fault(spec: &ModelSpec, state: &ModelState) -> Option<&'static str> {
    let in_use = || state.parts.in_use();
    let oldest = { *state }.lags().map(|lag| lag.batches).max().unwrap_or(0);
    first_fault([
        (in_use().any(|part| !spec.has(part)), "a part that the model does not have is in use"),
        (oldest > spec.max_lag.saturating_add(1), "a lag is past its limit"),
        (state.started && !spec.is_engine(), "a model that is not an engine is started"),
        (
            spec.is_engine() && !state.started && in_use().count() > 0,
            "an engine holds memory before start",
        ),
        (
            state.grads_unreduced && !state.part(Part::Grads).has_values(),
            "absent gradients are unreduced",
        ),
        (
            state.paused && !spec.has_trainer_process(),
            "a model with no trainer process of its own is paused",
        ),
        (
            (state.part(Part::Weights).pending == Some(Pending::Generate)) != state.is_generating(),
            "a generation holds only one of the weights and the KV pool",
        ),
        (state.grads_stale && !state.part(Part::Grads).has_values(), "absent gradients are stale"),
    ])
    .or_else(|| spec.parts().find_map(|part| part_fault(spec, part, state.part(part))))
}

fn part_fault(spec: &ModelSpec, part: Part, state: PartState) -> Option<&'static str> {
    let copying = matches!(state.pending, Some(Pending::Onload { .. } | Pending::Offload));
    let whole = state.card.is_some_and(|copy| copy != CardCopy::Shard)
        || state.host.is_some_and(|copy| copy != HostCopy::Shard);
    first_fault([
        (!state.exists() && state != PartState::META, "a part on meta has contents"),
        (
            state.pending == Some(Pending::Generate)
                && (spec.serves.is_none() || state.card.is_none()),
            "a generation runs on something other than a rollout engine that is awake",
        ),
        (copying && (state.card.is_none() || state.host.is_none()), "a copy lacks one of its ends"),
        (state.card == Some(CardCopy::Whole) && spec.shards > 1, "an unsharded model is on a GPU"),
        (state.card.is_some() && spec.streams(part), "a streamed part is on a GPU"),
        (whole && (spec.is_engine() || !part.is_parameters()), "a part that has no whole is whole"),
    ])
}

fn first_fault<const N: usize>(faults: [(bool, &'static str); N]) -> Option<&'static str> {
    faults.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

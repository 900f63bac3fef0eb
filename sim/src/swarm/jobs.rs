//! Random jobs. Sizes are a few bytes, so that exact fits and near misses are common.

use shardlock_core::*;

use crate::ChoiceSource;

/// A random job, with names. If it is `sound`, memory has no limit and every count divides, so
/// that it can be trained.
pub(super) fn draw(
    choices: &mut ChoiceSource<'_>,
    sound: bool,
) -> Result<(Spec, Names), Box<dyn std::error::Error>> {
    let mut spec = Spec::colocated(pool(choices, sound));
    if choices.one_in(3) {
        spec.pools.extend([pool(choices, sound)]);
    }
    spec.host_capacity = (!sound && choices.one_in(2)).then(|| Bytes(40 + choices.below(256)));
    spec.supplied_batches = choices.one_in(4);

    let mut names = Names::default();
    let others = [Role::Reference, Role::Critic, Role::Reward, Role::Teacher, Role::Actor];
    let roles = [Some(Role::Actor), (!choices.one_in(4)).then_some(Role::Rollout)];
    let more = [(); 2].map(|()| choices.one_in(2).then(|| choices.pick(others)));
    for role in
        roles.into_iter().chain(more).chain([choices.one_in(8).then_some(Role::Rollout)]).flatten()
    {
        let model = model(choices, &spec, role, sound);
        let id = names.add_model(&format!("{}{}", role.name(), spec.models.len()))?;
        for index in 0..model.adapters.len() {
            names.add_adapter(id, &format!("lora{index}"))?;
        }
        spec.add(model)?;
    }
    for index in 0..choices.below(3) {
        names.add_phase(&format!("phase{index}"))?;
        let mut some_parts =
            || (0..choices.below(3)).filter_map(|_| choices.among(spec.parts())).collect();
        let (reads, mut writes): (PartSet, PartSet) = (some_parts(), some_parts());
        // No save holds other parameters, so a job that trains them can be left with no way on.
        let is_saved =
            |id: PartId| spec.model(id.model).is_some_and(|m| m.trained_part() == id.part);
        let unsaved = writes.iter().filter(|&id| sound && id.part.is_parameters() && !is_saved(id));
        for id in unsaved {
            writes.remove(id);
        }
        let pool = PoolId(choices.below(spec.pools.len() as u64) as u8);
        let mut phase = CustomPhase::new(reads, writes);
        phase.pool = pool;
        phase.cost = cost(choices);
        if choices.one_in(3) {
            let unused = spec.parts().filter(|&id| !(reads | writes).contains(id));
            phase.host_reads = choices.among(unused).into_iter().collect();
        }
        spec.phases.extend([phase]);
    }
    Ok((spec, names))
}

/// The classes of rank in a job whose first is `spec`. The others hold other amounts.
pub(super) fn classes(spec: Spec, choices: &mut ChoiceSource<'_>) -> Vec<Spec> {
    let ranks = spec.pools.iter().map(|pool| pool.ranks).max().unwrap_or(1);
    let mut classes = vec![spec; ranks.min(choices.pick([1, 1, 1, 1, 2, 3])) as usize];
    for model in classes.iter_mut().skip(1).flat_map(|spec| &mut spec.models) {
        let sizes = &mut model.sizes;
        sizes.weights = Size::split(Bytes(1 + choices.below(40)), model.shards);
        sizes.grads = Bytes(1 + choices.below(10));
        sizes.optimizer = sizes.built_optimizer + Bytes(1 + choices.below(20));
        sizes.kv = Bytes(1 + choices.below(30));
        model.share = None;
        model.costs = costs(choices);
    }
    classes
}

fn pool(choices: &mut ChoiceSource<'_>, sound: bool) -> Pool {
    let mut pool = Pool::new(choices.pick([2, 1, 2, 1, 3, 4]), Bytes(30 + choices.below(200)));
    pool.capacity.take_if(|_| sound);
    pool.ranks_per_node = pool.ranks - choices.below(pool.ranks.into()) as u32;
    pool.node = choices.pick([0, 1]);
    pool.floor = Bytes(choices.below(8));
    pool.granule = Bytes(choices.pick([1, 1, 0, 2, 3, 4]));
    pool.allocator = choices.pick([Allocator::Exact, Allocator::Caching]);
    pool.offload_chunk = Bytes(choices.pick([0, 1, 2, 5]));
    pool
}

fn model(choices: &mut ChoiceSource<'_>, spec: &Spec, role: Role, sound: bool) -> ModelSpec {
    let pool = choices.below(spec.pools.len() as u64) as usize;
    let ranks = spec.pools[pool].ranks;
    let fits = |shards: &u32| ranks.is_multiple_of(*shards) || !sound;
    let shards = Some(choices.pick([ranks, ranks, ranks, 1, 1, 2])).filter(fits).unwrap_or(ranks);
    let size =
        |choices: &mut ChoiceSource<'_>, most| Size::split(Bytes(1 + choices.below(most)), shards);
    let weights = size(choices, 40);
    let [grads, optimizer, kv] = [20, 40, 60].map(|most| size(choices, most).shard);

    let mut model = ModelSpec::new(role, shards, Sizes::trained(weights, grads, optimizer));
    model.sizes.kv = kv;
    model.pool = PoolId(pool as u8);
    model.costs = costs(choices);
    if !sound && choices.one_in(6) {
        let what = choices.pick([Divided::Heads, Divided::KvHeads, Divided::NonEmptyMicroBatches]);
        let [count, among] = [(); 2].map(|()| choices.pick([2, 4, 2, 4, 1, 3, 0]));
        model.divisions.extend([Division { what, count, among }]);
    }
    model.derived_buffers = choices.one_in(3);
    model.micro_batches = choices.pick([1, 1, 3]);
    model.forward_micro_batches = choices.pick([1, 1, 2]);
    if role == Role::Rollout {
        model.serves = Some(ModelId(0));
        model.max_lag = choices.pick([0, 0, 1, 2]);
    } else if !role.is_trained() && choices.one_in(4) {
        model.server = true;
        model.refreshed = choices.one_in(3);
    }
    if model.is_engine() {
        model.strict_moves = choices.one_in(3);
        model.floor = Bytes(choices.below(6));
        model.share = (!sound && choices.one_in(4))
            .then(|| weights.shard + kv + Bytes(2) - Bytes(choices.below(4)));
        return model;
    }
    model.streaming = choices.pick([
        Streaming::Off,
        Streaming::Off,
        Streaming::Off,
        Streaming::Optimizer,
        Streaming::All,
    ]);
    [model.tied, model.clipped, model.refreshed] = [2, 2, 3].map(|times| choices.one_in(times));
    model.overwrites_grads = choices.one_in(5);
    model.unreduced_grads = Bytes(choices.below(12));
    model.preallocates = choices.one_in(3);
    model.sizes.built_optimizer = Bytes(choices.below(optimizer.0 + 1));
    model.sizes.host_optimizer = Bytes(choices.pick([0, 0, 3, 8]));
    model.sizes.built_host_optimizer = Bytes(choices.below(model.sizes.host_optimizer.0 + 1));
    if !model.streams(Part::Weights) {
        model.backups = choices.pick([0, 0, 1, 3]);
        let can_host =
            |actor: &ModelSpec| actor.pool == model.pool && !actor.streams(Part::Weights);
        if !role.is_trained() && spec.models.first().is_some_and(can_host) && choices.one_in(2) {
            model.swaps_into = Some(ModelId(0));
        }
    }
    let frozen = choices.one_in(5).then(|| choices.pick([Role::Reward, Role::Reference]));
    let mut adapters = [frozen, choices.one_in(3).then_some(role)];
    adapters.rotate_left(choices.pick([0, 1]));
    model
        .adapters
        .extend(adapters.into_iter().flatten().map(|role| Adapter::new(role, size(choices, 8))));
    model
}

fn costs(choices: &mut ChoiceSource<'_>) -> Costs {
    let mut costs = Costs::default();
    costs.host_staging = Bytes(choices.below(6));
    let Costs {
        reshape,
        forward,
        backward,
        clip,
        step,
        sync,
        sync_adapter,
        generate,
        checkpoint,
        ..
    } = &mut costs;
    for slot in [reshape, forward, backward, clip, step, sync, sync_adapter, generate, checkpoint] {
        *slot = cost(choices);
    }
    costs.gather_or_start = cost(choices).buffers;
    costs
}

fn cost(choices: &mut ChoiceSource<'_>) -> Cost {
    let both = choices.below(64);
    Cost { buffers: Bytes(both % 8), working: Bytes(both / 8) }
}

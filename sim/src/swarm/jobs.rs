//! Random jobs. Sizes are a few bytes, so that exact fits and near misses are common.

use shardlock_core::*;

use crate::Dice;

/// A random job, with names. If it is `sound`, memory has no limit and every count divides, so
/// that it can be trained.
pub(super) fn draw(
    dice: &mut Dice<'_>,
    sound: bool,
) -> Result<(Spec, Names), Box<dyn std::error::Error>> {
    let mut spec = Spec::colocated(pool(dice, sound));
    if dice.one_in(3) {
        spec.pools.extend([pool(dice, sound)]);
    }
    spec.host_capacity = (!sound && dice.one_in(2)).then(|| Bytes(40 + dice.below(256)));
    spec.supplied_batches = dice.one_in(4);

    let mut names = Names::default();
    let others = [Role::Reference, Role::Critic, Role::Reward, Role::Teacher, Role::Actor];
    let roles = [Some(Role::Actor), (!dice.one_in(4)).then_some(Role::Rollout)];
    let more = [(); 2].map(|()| dice.one_in(2).then(|| dice.pick(others)));
    for role in
        roles.into_iter().chain(more).chain([dice.one_in(8).then_some(Role::Rollout)]).flatten()
    {
        let model = model(dice, &spec, role, sound);
        let id = names.add_model(&format!("{}{}", role.name(), spec.models.len()))?;
        for index in 0..model.adapters.len() {
            names.add_adapter(id, &format!("lora{index}"))?;
        }
        spec.add(model)?;
    }
    for index in 0..dice.below(3) {
        names.add_phase(&format!("phase{index}"))?;
        let mut some_parts =
            || (0..dice.below(3)).filter_map(|_| dice.among(spec.parts())).collect();
        let (reads, mut writes): (PartSet, PartSet) = (some_parts(), some_parts());
        // No save holds other parameters, so a job that trains them can be left with no way on.
        let is_saved =
            |id: PartId| spec.model(id.model).is_some_and(|m| m.trained_part() == id.part);
        let unsaved = writes.iter().filter(|&id| sound && id.part.is_parameters() && !is_saved(id));
        unsaved.for_each(|id| writes.remove(id));
        let pool = PoolId(dice.below(spec.pools.len() as u64) as u8);
        let mut phase = CustomPhase::new(reads, writes);
        phase.pool = pool;
        phase.cost = cost(dice);
        if dice.one_in(3) {
            let unused = spec.parts().filter(|&id| !(reads | writes).contains(id));
            phase.host_reads = dice.among(unused).into_iter().collect();
        }
        spec.phases.extend([phase]);
    }
    Ok((spec, names))
}

fn pool(dice: &mut Dice<'_>, sound: bool) -> Pool {
    let mut pool = Pool::new(dice.pick([2, 1, 2, 1, 3, 4]), Bytes(30 + dice.below(200)));
    pool.capacity.take_if(|_| sound);
    pool.ranks_per_node = pool.ranks - dice.below(pool.ranks.into()) as u32;
    pool.node = dice.pick([0, 1]);
    pool.floor = Bytes(dice.below(8));
    pool.granule = Bytes(dice.pick([1, 1, 0, 2, 3, 4]));
    pool.allocator = dice.pick([Allocator::Exact, Allocator::Caching]);
    pool
}

fn model(dice: &mut Dice<'_>, spec: &Spec, role: Role, sound: bool) -> ModelSpec {
    let pool = dice.below(spec.pools.len() as u64) as usize;
    let ranks = spec.pools[pool].ranks;
    let fits = |shards: &u32| ranks.is_multiple_of(*shards) || !sound;
    let shards = Some(dice.pick([ranks, ranks, ranks, 1, 1, 2])).filter(fits).unwrap_or(ranks);
    let size = |dice: &mut Dice<'_>, most| Size::split(Bytes(1 + dice.below(most)), shards);
    let weights = size(dice, 40);
    let [grads, optimizer, kv] = [20, 40, 60].map(|most| size(dice, most).shard);

    let mut model = ModelSpec::new(role, shards, Sizes::trained(weights, grads, optimizer));
    model.sizes.kv = kv;
    model.pool = PoolId(pool as u8);
    model.costs = costs(dice);
    if !sound && dice.one_in(6) {
        let what = dice.pick([Divided::Heads, Divided::KvHeads, Divided::NonEmptyMicroBatches]);
        let [count, among] = [(); 2].map(|()| dice.pick([2, 4, 2, 4, 1, 3, 0]));
        model.divisions.extend([Division { what, count, among }]);
    }
    model.derived_buffers = dice.one_in(3);
    model.micro_batches = dice.pick([1, 1, 3]);
    model.forward_micro_batches = dice.pick([1, 1, 2]);
    if role == Role::Rollout {
        model.serves = Some(ModelId(0));
        model.max_lag = dice.pick([0, 0, 1, 2]);
    } else if !role.is_trained() && dice.one_in(4) {
        model.server = true;
        model.refreshed = dice.one_in(3);
    }
    if model.is_engine() {
        model.floor = Bytes(dice.below(6));
        model.share = (!sound && dice.one_in(4))
            .then(|| weights.shard + kv + Bytes(2) - Bytes(dice.below(4)));
        return model;
    }
    model.streaming = dice.pick([
        Streaming::Off,
        Streaming::Off,
        Streaming::Off,
        Streaming::Optimizer,
        Streaming::All,
    ]);
    [model.tied, model.clipped, model.refreshed] = [2, 2, 3].map(|times| dice.one_in(times));
    (model.overwrites_grads, model.unreduced_grads) = (dice.one_in(5), Bytes(dice.below(12)));
    let frozen = dice.one_in(5).then(|| dice.pick([Role::Reward, Role::Reference]));
    let mut adapters = [frozen, dice.one_in(3).then_some(role)];
    adapters.rotate_left(dice.pick([0, 1]));
    model
        .adapters
        .extend(adapters.into_iter().flatten().map(|role| Adapter::new(role, size(dice, 8))));
    model
}

fn costs(dice: &mut Dice<'_>) -> Costs {
    let mut costs = Costs::default();
    costs.host_staging = Bytes(dice.below(6));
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
        *slot = cost(dice);
    }
    costs
}

fn cost(dice: &mut Dice<'_>) -> Cost {
    let both = dice.below(64);
    Cost { buffers: Bytes(both % 8), working: Bytes(both / 8) }
}

//! Combining the sizes that one model has in several classes of rank.

use shardlock_core::{Bytes, ModelSpec};

/// Every size of `model` that grows with what a rank holds, in a fixed order.
fn sizes(model: &mut ModelSpec) -> Vec<&mut Bytes> {
    let ModelSpec { sizes, costs, adapters, unreduced_grads, floor, .. } = model;
    let mut all = vec![
        &mut sizes.weights.whole,
        &mut sizes.weights.shard,
        &mut sizes.grads,
        &mut sizes.optimizer,
        &mut sizes.built_optimizer,
        &mut sizes.host_optimizer,
        &mut sizes.built_host_optimizer,
        &mut sizes.kv,
        &mut sizes.adapter,
        &mut costs.host_staging,
        &mut costs.gather_or_start,
        unreduced_grads,
        floor,
    ];
    for cost in [
        &mut costs.reshape,
        &mut costs.forward,
        &mut costs.backward,
        &mut costs.clip,
        &mut costs.step,
        &mut costs.sync,
        &mut costs.sync_adapter,
        &mut costs.generate,
        &mut costs.checkpoint,
    ] {
        all.extend([&mut cost.buffers, &mut cost.working]);
    }
    for adapter in adapters {
        all.extend([&mut adapter.size.whole, &mut adapter.size.shard]);
    }
    all
}

/// Whether the two are the same model, in whatever sizes.
pub(super) fn differ_only_in_size(model: &ModelSpec, resized: &ModelSpec) -> bool {
    let without_sizes = |model: &ModelSpec| {
        let mut model = model.clone();
        model.share = None;
        for size in sizes(&mut model) {
            *size = Bytes::ZERO;
        }
        model
    };
    without_sizes(model) == without_sizes(resized)
}

/// Raises each size of `model` to that of `other`.
pub(super) fn raise(model: &mut ModelSpec, other: &ModelSpec) {
    let mut other = other.clone();
    for (size, theirs) in sizes(model).into_iter().zip(sizes(&mut other)) {
        *size = (*size).max(*theirs);
    }
}

/// Sets each size of `model` to its mean over the ranks, of which each class has the given number.
pub(super) fn average(model: &mut ModelSpec, classes: &[(&ModelSpec, u32)]) {
    let mut means = sizes(model);
    let mut sums = vec![0_u128; means.len()];
    let mut all_ranks = 0;
    for &(class, ranks) in classes {
        for (sum, size) in sums.iter_mut().zip(sizes(&mut class.clone())) {
            *sum += u128::from(size.0) * u128::from(ranks);
        }
        all_ranks += u128::from(ranks);
    }
    for (mean, sum) in means.iter_mut().zip(sums) {
        **mean = Bytes(u64::try_from(sum.div_ceil(all_ranks.max(1))).unwrap_or(u64::MAX));
    }
}

//! What gathering a unit and reducing its gradients allocate, by strategy.

use shardlock_core::Bytes;

use super::{Pass, Walk};
use crate::memory::Term::{GatherBuffers, GatheredUnits, Gradients, ReduceBuffers, UnitGradients};
use crate::memory::units::{Elements, Group};
use crate::memory::{Moment, Settings, Strategy};

impl Walk<'_> {
    /// FSDP2 frees the previous unit's buffer only after this unit is copied out of its own.
    pub(super) fn gather_forward(&mut self, group: &Group) {
        if group.base.whole > 0 {
            self.gather(group);
            if self.settings.strategy == Strategy::Fsdp2 {
                self.live[GatherBuffers] = self.gather_buffer(group);
            }
        }
    }

    /// Takes `group` from its prefetched buffer, and prefetches `next`.
    pub(super) fn gather_backward(&mut self, group: &Group, next: &Group) {
        if self.settings.reshard_after_forward {
            self.live[GatherBuffers] = Bytes::ZERO;
            self.gather(group);
            self.live[GatherBuffers] = self.gather_buffer(next);
        }
    }

    pub(super) fn release_forward(&mut self, group: &Group) {
        if self.settings.reshard_after_forward {
            self.release(group);
        }
    }

    pub(super) fn release(&mut self, group: &Group) {
        let gathered = self.gathered(group);
        self.live[GatheredUnits] -= gathered;
    }

    pub(super) fn reshards_root(&self) -> bool {
        self.settings.reshard_after_forward && self.settings.strategy != Strategy::Fsdp1
    }

    /// Ends the backward of `group`: frees it and reduces its gradients. `last` is the gradient of
    /// its last tensor.
    pub(super) fn reduce(&mut self, group: &Group, last: Bytes) {
        let (trained, compute) = (group.trained(self.settings), self.settings.compute);
        let fresh = compute.bytes(trained.whole);
        if self.settings.strategy == Strategy::Fsdp1 {
            // Autograd joins the tensors' gradients into that of the flat parameter.
            self.note(Moment::Reduce, &[(UnitGradients, fresh)]);
        }
        self.release(group);
        match self.pass {
            Pass::Deferring => self.live[UnitGradients] -= fresh,
            // The fresh gradients are added to the waiting ones, and those are reduced.
            Pass::Flushing => {
                let waiting = self.settings.deferred_dtype();
                let waiting_last = waiting.bytes(last.0 / compute.width());
                self.live[UnitGradients] -= fresh - last;
                self.reduce_scatter(
                    trained,
                    waiting.bytes(trained.whole) + last,
                    waiting_last + last,
                );
            }
            _ => self.reduce_scatter(trained, fresh, last),
        }
    }

    /// Reduces and frees `gradients`, of which `lingering` go last.
    fn reduce_scatter(&mut self, trained: Elements, gradients: Bytes, lingering: Bytes) {
        match self.settings.strategy {
            _ if trained.whole == 0 => return,
            Strategy::Fsdp2 => self.reduce_by_rows(trained, gradients - lingering),
            Strategy::Fsdp1 => self.reduce_flat(trained),
            // DDP and ZeRO reduce in buckets that exist throughout.
            _ => {}
        }
        self.live[UnitGradients] -= gradients;
        if self.makes_gradients() {
            self.hold(Gradients, self.settings.storage.bytes(trained.shard));
        }
    }

    /// FSDP2 copies the gradients into one padded input, and has `freed` all but the last by the
    /// time it allocates the output.
    fn reduce_by_rows(&mut self, trained: Elements, freed: Bytes) {
        let Settings { reduce, storage, replicas, .. } = *self.settings;
        self.live[ReduceBuffers] -= self.reduce_input;
        self.reduce_input = reduce.bytes(trained.padded(self.settings));
        self.hold(ReduceBuffers, self.reduce_input);
        self.note(Moment::Reduce, &[]);
        let output = reduce.bytes(trained.shard);
        let cast = storage.bytes(trained.shard) * u64::from(reduce != storage);
        self.live[UnitGradients] -= freed;
        self.note(Moment::Reduce, &[(ReduceBuffers, output + cast)]);
        self.live[UnitGradients] += freed;
        // HSDP holds each output for its all-reduce until backward ends. That costs nothing where
        // the output itself becomes the gradient.
        if replicas > 1 && !(self.makes_gradients() && reduce == storage) {
            self.live[ReduceBuffers] += output;
        }
    }

    /// FSDP1 casts the flat gradient, and copies it again if the ranks do not divide it.
    fn reduce_flat(&mut self, trained: Elements) {
        let Settings { reduce, compute, shards, .. } = *self.settings;
        let uneven = !trained.whole.is_multiple_of(u64::from(shards.max(1)));
        let inputs =
            reduce.bytes(trained.whole) * (u64::from(reduce != compute) + u64::from(uneven));
        let output = reduce.bytes(trained.shard) * u64::from(shards > 1);
        self.note(Moment::Reduce, &[(ReduceBuffers, inputs + output)]);
    }

    /// Whether a reduction's result is new on the card, rather than added or sent to the host.
    fn makes_gradients(&self) -> bool {
        matches!(self.pass, Pass::Training | Pass::Flushing) && !self.settings.streamed
    }

    fn gather(&mut self, group: &Group) {
        let Settings { strategy, shards, storage, compute, streamed, .. } = *self.settings;
        let Elements { shard, largest, .. } = group.all();
        let arriving = |elements| storage.bytes(elements) * u64::from(streamed);
        let scratch = match strategy {
            Strategy::Fsdp2 if shards > 1 => self.gather_buffer(group),
            // On one rank, tensors are brought to the card and cast one at a time.
            Strategy::Fsdp2 => {
                arriving(largest) + compute.bytes(largest) * u64::from(storage != compute)
            }
            // The others gather straight into place, from a cast of the shard.
            _ => arriving(shard) + self.gather_buffer(group).min(compute.bytes(shard)),
        };
        self.hold(GatheredUnits, self.gathered(group));
        self.note(Moment::Gather, &[(GatherBuffers, scratch)]);
    }

    fn gathered(&self, group: &Group) -> Bytes {
        group.gathered(self.settings) * u64::from(self.settings.strategy.gathers())
    }

    /// The buffer that an all-gather of `group` lands in. One rank runs none.
    fn gather_buffer(&self, group: &Group) -> Bytes {
        self.gathered(group) * u64::from(self.settings.shards > 1)
    }
}

//! Whether PyTorch's allocator has fixed or expandable segments, and what follows from that.

use shardlock_core::{ModelId, Part, Transition};

use super::builder::JobBuilder;

impl JobBuilder<'_> {
    /// Whether the launch turns PyTorch's expandable segments on from the start.
    pub(crate) fn has_expandable_segments(&self) -> bool {
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"].into_iter().any(|name| {
            let value = self.keys.variable(name);
            value.is_some_and(|value| value.replace(' ', "").contains("expandable_segments:True"))
        })
    }

    /// Says what the kind of segments costs, once the models and the schedule are known.
    pub(super) fn describe_segments(&mut self) {
        let is_expandable = self.expands_segments || self.has_expandable_segments();
        let has = |wanted: &dyn Fn(Transition) -> bool| {
            self.out.steps().any(|step| wanted(step.transition))
        };
        let models = &self.out.file.models;
        let pinning = models.get_full("actor").is_some_and(|(index, _, actor)| {
            let is_actor = |id: ModelId| id.index() == index;
            let offloads = has(&|transition| {
                matches!(transition, Transition::Offload { target, .. }
                    if is_actor(target.model) && target.part == Some(Part::Optimizer))
            });
            // An adapter's state is small enough to fit the gaps between other blocks.
            let is_small = actor.lora_rank.is_some_and(|rank| rank > 0);
            let is_streamed = actor.streamed.or(actor.streamed_optimizer) == Some(true);
            !(is_expandable || offloads || is_small || is_streamed)
        });
        let sleeps = has(&|transition| matches!(transition, Transition::Sleep { .. }));
        for table in self.out.file.models.values_mut() {
            if table.engine.is_none() {
                table.expandable_segments = is_expandable.then_some(true);
            } else if pinning && sleeps && table.serves.is_some() && table.pool.is_none() {
                table.optimizer_pins_segment = Some(true);
            }
        }
    }
}

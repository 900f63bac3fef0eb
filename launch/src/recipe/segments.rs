//! Whether PyTorch's allocator has fixed or expandable segments, and what follows from that.

use shardlock_core::{ModelId, Part, Rule, Transition};

use super::builder::JobBuilder;
use super::keys::UsedSetting;
use super::translation::Fault;
use crate::backends::engines::EngineVersion;

const VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";

impl JobBuilder<'_> {
    /// Whether the launch turns PyTorch's expandable segments on from the start.
    pub(crate) fn has_expandable_segments(&self) -> bool {
        let asks = |name| {
            let value = self.keys.variable(name);
            value.is_some_and(|value| value.replace(' ', "").contains("expandable_segments:True"))
        };
        !self.overrides_segments && [VARIABLE, "PYTORCH_ALLOC_CONF"].into_iter().any(asks)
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
        if sleeps {
            self.check_engine_takes_segments();
        }
        for table in self.out.file.models.values_mut() {
            if table.engine.is_none() {
                table.expandable_segments = is_expandable.then_some(true);
            } else if pinning && sleeps && table.serves.is_some() && table.pool.is_none() {
                table.optimizer_pins_segment = Some(true);
            }
        }
    }

    fn check_engine_takes_segments(&mut self) {
        let EngineVersion { engine, version } = self.engine;
        let value = self.keys.variable(VARIABLE).unwrap_or_default();
        if value.contains("expandable_segments:True")
            && engine.sleep_refuses_expandable_segments(version)
            && !self.hides_segments_from_engine
        {
            let message = format!(
                "the sleep mode of {} refuses expandable segments; take them out of {VARIABLE}",
                self.engine
            );
            let origin = self.keys.environment.get(VARIABLE).map(|it| it.origin.clone());
            let setting = UsedSetting { key: VARIABLE.into(), value: value.into(), origin };
            let rule = Rule::ModeConflict;
            self.out.faults.push(Fault { rule, message, setting, certain: true, fix: None });
        }
    }
}

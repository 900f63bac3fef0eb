//! How much of a model one token passes through.

use crate::architecture::Stage;
use crate::{Architecture, Tensor, Unit, UnitKind};

impl Architecture {
    /// The numbers that a token of text is multiplied with: those of the layers and the head, and of
    /// routed experts only those that it is sent to.
    #[doc(hidden)]
    pub fn active_parameters(&self) -> u64 {
        let units = self.units.iter();
        let used = units.filter(|unit| matches!(unit.kind, UnitKind::Layer | UnitKind::Root));
        used.flat_map(|unit| unit.tensors.iter().map(move |tensor| self.active(unit, tensor)))
            .fold(0, u64::saturating_add)
    }

    fn active(&self, unit: &Unit, tensor: &Tensor) -> u64 {
        let experts = self.dimensions.experts;
        let is_stacked = tensor.shape.len() == 3 && tensor.shape.first() == Some(&experts);
        match tensor.stage.and_then(|stage| unit.stages.get(stage)) {
            Some(Stage::Experts { active, .. }) if is_stacked => {
                (tensor.elements() / experts.max(1)).saturating_mul(*active)
            }
            _ => tensor.elements(),
        }
    }
}

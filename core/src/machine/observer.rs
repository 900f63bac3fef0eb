//! For a machine inside a trainer that it does not own. There the job becomes known piece by
//! piece, and a refused transition may happen all the same.

use crate::{Machine, ModelId, Observed, Spec, SpecError, Transition, Violation};

/// Why a machine kept the job that it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum ReviseError {
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error("a job cannot change while a ticket is open")]
    TicketOpen,
    #[error("the new job does not fit the state: {0}")]
    State(&'static str),
}

impl Machine {
    /// Replaces the job and keeps the state, for sizes that were measured and models that came
    /// late. Models keep their ids, and new ones start on meta.
    ///
    /// A GPU may be over its budget afterwards, and then takes nothing more until it is not.
    ///
    /// # Errors
    /// While a ticket is open, or when no run of the new job could be in this state. Nothing has
    /// changed then.
    pub fn revise(&mut self, spec: Spec) -> Result<(), ReviseError> {
        if !self.is_at_rest() {
            return Err(ReviseError::TicketOpen);
        }
        let mut state = self.state.clone();
        let fresh = Self::new(spec)?;
        state.models.extend(fresh.state.models.into_iter().skip(state.models.len()));
        if let Some(fault) = state.fault(&fresh.spec) {
            return Err(ReviseError::State(fault));
        }
        *self = Self::from_parts(fresh.spec, state, self.history.clone());
        Ok(())
    }

    /// Puts a model or an engine back as it was before its first transition, for a trainer that has
    /// thrown it away. Engines that were given its training are stale afterwards.
    ///
    /// # Errors
    /// While a ticket is open.
    pub fn forget(&mut self, model: ModelId) -> Result<(), ReviseError> {
        if !self.is_at_rest() {
            return Err(ReviseError::TicketOpen);
        }
        let mut state = self.state.clone();
        let was_trained = state.model_mut(model).map(core::mem::take).is_some_and(|it| it.trained);
        for (spec, engine) in self.spec.models.iter().zip(&mut state.models) {
            if spec.serves == Some(model) && was_trained {
                engine.lag.batches =
                    if engine.started { spec.max_lag.saturating_add(1) } else { 0 };
            }
        }
        *self = Self::from_parts(self.spec.clone(), state, self.history.clone());
        Ok(())
    }

    /// Records a transition that happens whatever the rules say, so that one breach is one report
    /// and later verdicts are about the job as it really is.
    ///
    /// # Errors
    /// The rule that it broke. It counts all the same, unless a ticket is open or no state can
    /// express its result, such as an unsharded model on a GPU.
    pub fn witness(&mut self, transition: Transition) -> Result<(), Violation> {
        let Err(violation) = self.apply(transition) else { return Ok(()) };
        match self.is_at_rest().then(|| self.force(transition)).flatten() {
            Some(ticket) => self.commit(ticket, Observed::Nothing)?,
            // It takes a serial either way, so those in a journal do not depend on the verdict.
            None => self.history.tickets = self.history.tickets.wrapping_add(1),
        }
        Err(violation)
    }
}

//! Counters that explain a state and decide nothing: versions, and since when a part is where it is.

use serde::{Deserialize, Serialize};

use crate::format::tables::{PerPart, by_id};
use crate::limits::MODELS_MAX;
use crate::machine::progress::rewrites_parameters;
use crate::{Contents, Effects, Machine, ModelId, PartId, Phase, Transition};

/// How many times a model's parameters have changed. Its source is version 0.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Version(pub u32);

/// A moment in a run: the number of transitions committed before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Tick(pub u32);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) tickets: u64,
    pub(crate) digest: u64,
    now: Tick,
    phase: Phase,
    batch: Option<Version>,
    #[serde(with = "by_id")]
    versions: [Version; MODELS_MAX],
    /// The version in each model's newest checkpoint.
    #[serde(with = "by_id")]
    saved: [Version; MODELS_MAX],
    /// When each part last took memory on the GPU, and on the host.
    #[serde(with = "by_id")]
    arrivals: [PerPart<(Tick, Tick)>; MODELS_MAX],
}

impl History {
    pub(crate) fn record(&mut self, effects: &Effects, term: u64) {
        let transition = effects.transition;
        for change in &effects.changes {
            let PartId { model, part } = change.part;
            let arrivals = self.arrivals.get_mut(model.index());
            if let Some((card, host)) = arrivals.and_then(|parts| parts.get_mut(part)) {
                *card = if change.takes_card() { self.now } else { *card };
                *host = if change.to.host == change.from.host { *host } else { self.now };
            }
            let version = match transition {
                _ if !rewrites_parameters(change) => continue,
                Transition::Fill(_) | Transition::Merge(_) | Transition::Unmerge(_) => continue,
                Transition::Reload { checkpoint: false, .. } => Version(0),
                Transition::Reload { .. } => {
                    let actor = effects.changes.last().map_or(model, |saved| saved.part.model);
                    self.saved.get(actor.index()).copied().unwrap_or_default()
                }
                Transition::Sync { from, .. } => self.version(from),
                _ => Version(self.version(model).0.saturating_add(1)),
            };
            if let Some(slot) = self.versions.get_mut(model.index()) {
                *slot = version;
            }
        }
        if let Transition::Save { model, .. } | Transition::Resume(model) = transition {
            let version = self.version(model);
            if let Some(saved) = self.saved.get_mut(model.index()) {
                *saved = version;
            }
        }
        if let Transition::Generate(id) = transition {
            self.batch = Some(self.version(id));
        }
        if let Some(oldest) = effects.collected().map(|engine| self.version(engine)).min() {
            self.batch = Some(oldest);
        }
        self.phase = effects.phase.unwrap_or(self.phase);
        self.digest = self.digest.wrapping_add(term);
        self.now = Tick(self.now.0.saturating_add(1));
    }

    fn version(&self, id: ModelId) -> Version {
        self.versions.get(id.index()).copied().unwrap_or_default()
    }

    pub(crate) fn arrivals(&self, id: PartId) -> (Tick, Tick) {
        self.arrivals.get(id.model.index()).map(|parts| parts.get(id.part)).unwrap_or_default()
    }
}

impl Machine {
    /// The phase of the last piece of work.
    pub const fn phase(&self) -> Phase {
        self.history.phase
    }

    /// How many transitions have been committed.
    pub const fn now(&self) -> Tick {
        self.history.now
    }

    /// The version of the values in a part, unless they are undefined. An engine's weights have
    /// the version of the actor that they were synced from.
    pub fn version(&self, id: PartId) -> Option<Version> {
        match self.part(id).contents {
            Contents::Undefined => None,
            Contents::Source => Some(Version(0)),
            Contents::Trained | Contents::Copied => Some(self.history.version(id.model)),
        }
    }

    /// The version of the policy that made the current batch, if there is one.
    pub const fn batch_version(&self) -> Option<Version> {
        self.history.batch
    }
}

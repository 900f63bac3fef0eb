//! The names of a job's models, adapters and phases, and how things print with them.

use core::fmt;

use heapless::{String, Vec};
use serde::{Deserialize, Serialize};

use crate::limits::{ADAPTERS_MAX, CUSTOM_PHASES_MAX, MODELS_MAX, NAME_BYTES_MAX};
use crate::{AdapterId, Holder, ModelId, Part, PartId, Phase, PhaseId, Target};

type Name = String<NAME_BYTES_MAX>;
/// Each model's name, with those of its adapters.
type ModelNames = Vec<(Name, Vec<Name, ADAPTERS_MAX>), MODELS_MAX>;

/// Names for the ids of one [`Spec`](crate::Spec), added in the same order.
///
/// A machine knows only ids. This reads and writes the text form of transitions, and prints
/// violations for people.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Names {
    models: ModelNames,
    phases: Vec<Name, CUSTOM_PHASES_MAX>,
}

/// Stored names get printed, so they pass the same checks as any other.
#[derive(Deserialize)]
struct Unchecked {
    models: ModelNames,
    phases: Vec<Name, CUSTOM_PHASES_MAX>,
}

impl TryFrom<Unchecked> for Names {
    type Error = NameError;

    fn try_from(stored: Unchecked) -> Result<Self, NameError> {
        let mut names = Self::default();
        for (model, adapters) in &stored.models {
            let id = names.add_model(model)?;
            adapters.iter().try_for_each(|adapter| names.add_adapter(id, adapter).map(drop))?;
        }
        stored.phases.iter().try_for_each(|phase| names.add_phase(phase).map(drop))?;
        Ok(names)
    }
}

/// Why a name was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum NameError {
    #[error("a name is 1 to {NAME_BYTES_MAX} bytes long")]
    Length,
    #[error("a name cannot hold spaces, control characters, `.` or `=`")]
    Character,
    #[error("that name is taken")]
    Taken,
    #[error("there can be at most {0}")]
    TooMany(usize),
    #[error("its model has no name yet")]
    NoModel,
}

/// The parts that every model names alike.
pub(crate) const FIXED_PARTS: [(&str, Part); 4] = [
    ("weights", Part::Weights),
    ("grads", Part::Grads),
    ("optimizer", Part::Optimizer),
    ("kv", Part::Kv),
];

impl Names {
    /// No names: everything prints as its id.
    pub const NONE: &Self = &Self { models: Vec::new(), phases: Vec::new() };

    /// Names the next model.
    ///
    /// # Errors
    /// For a name that the text form could not read back.
    pub fn add_model(&mut self, name: &str) -> Result<ModelId, NameError> {
        let id = ModelId(self.models.len() as u8);
        let name = new_name(name, self.models())?;
        self.models.push((name, Vec::new())).map_err(|_| NameError::TooMany(MODELS_MAX))?;
        Ok(id)
    }

    /// Names the next adapter of `model`.
    ///
    /// # Errors
    /// For a name that the text form could not read back.
    pub fn add_adapter(&mut self, model: ModelId, name: &str) -> Result<AdapterId, NameError> {
        let reserved = FIXED_PARTS.iter().map(|&(name, _)| name).chain(["off"]);
        let name = new_name(name, self.adapters(model).chain(reserved))?;
        let (_, adapters) = self.models.get_mut(model.index()).ok_or(NameError::NoModel)?;
        let id = AdapterId(adapters.len() as u8);
        adapters.push(name).map(|()| id).map_err(|_| NameError::TooMany(ADAPTERS_MAX))
    }

    /// Names the next custom phase.
    ///
    /// # Errors
    /// For a name that the text form could not read back.
    pub fn add_phase(&mut self, name: &str) -> Result<PhaseId, NameError> {
        let id = PhaseId(self.phases.len() as u8);
        let name = new_name(name, self.phases())?;
        self.phases.push(name).map(|()| id).map_err(|_| NameError::TooMany(CUSTOM_PHASES_MAX))
    }

    /// The models' names, in order.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.models.iter().map(|(name, _)| name.as_str())
    }

    /// The names of one model's adapters, in order.
    pub fn adapters(&self, model: ModelId) -> impl Iterator<Item = &str> {
        let adapters = self.models.get(model.index()).map(|(_, adapters)| adapters);
        adapters.into_iter().flatten().map(Name::as_str)
    }

    /// The custom phases' names, in order.
    pub fn phases(&self) -> impl Iterator<Item = &str> {
        self.phases.iter().map(Name::as_str)
    }

    /// Prints a transition, violation, model, part, holder or phase with these names.
    pub fn show<T: Named + Copy>(&self, value: &T) -> impl fmt::Display + use<'_, T> {
        Shown(self, *value)
    }
}

fn new_name<'a>(name: &str, mut taken: impl Iterator<Item = &'a str>) -> Result<Name, NameError> {
    if name.chars().any(|c| c.is_whitespace() || c.is_control() || c == '.' || c == '=') {
        return Err(NameError::Character);
    }
    if taken.any(|other| other == name) {
        return Err(NameError::Taken);
    }
    Name::try_from(name).ok().filter(|name| !name.is_empty()).ok_or(NameError::Length)
}

/// Something that [`Names::show`] can print. Only this crate implements it.
pub trait Named {
    /// Writes `self`, with names in place of ids.
    #[doc(hidden)]
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

struct Shown<'a, T>(&'a Names, T);

impl<T: Named> fmt::Display for Shown<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.write(self.0, f)
    }
}

fn name_or_id(name: Option<&str>, kind: &str, id: u8, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match name {
        Some(name) => f.write_str(name),
        None => write!(f, "{kind}{id}"),
    }
}

impl Named for ModelId {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name_or_id(names.models().nth(self.index()), "model", self.0, f)
    }
}

impl Named for (ModelId, AdapterId) {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        name_or_id(names.adapters(self.0).nth(self.1.index()), "adapter", self.1.0, f)
    }
}

impl Named for PartId {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.", names.show(&self.model))?;
        if let Part::Adapter(adapter) = self.part {
            return (self.model, adapter).write(names, f);
        }
        let fixed = FIXED_PARTS.iter().filter(|(_, part)| *part == self.part);
        fixed.map(|(name, _)| name).try_for_each(|name| f.write_str(name))
    }
}

impl Named for Target {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.part {
            Some(part) => self.model.part(part).write(names, f),
            None => self.model.write(names, f),
        }
    }
}

impl Named for Phase {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Init => "init",
            Self::WeightSync => "weight sync",
            Self::Rollout => "rollout",
            Self::Reward => "reward",
            Self::OldLogProbs => "old log-probs",
            Self::ReferenceLogProbs => "reference log-probs",
            Self::Values => "values",
            Self::CriticUpdate => "critic update",
            Self::ActorUpdate => "actor update",
            Self::Validation => "validation",
            Self::Save => "save",
            Self::Resume => "resume",
            Self::Custom(id) => {
                return name_or_id(names.phases().nth(id.index()), "phase", id.0, f);
            }
        })
    }
}

impl Named for Holder {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Part(part) => part.write(names, f),
            Self::Floor => f.write_str("process floor"),
            Self::EngineFloor(engine) => write!(f, "process floor of {}", names.show(engine)),
            Self::Cache => f.write_str("cached blocks"),
            Self::Leak => f.write_str("memory that was not freed"),
            Self::OpenTickets => f.write_str("transitions under way"),
            Self::UnreducedGrads(model) => {
                write!(f, "unreduced gradients of {}", names.show(model))
            }
            Self::Generation(model) => write!(f, "generation of {}", names.show(model)),
            Self::StagedSave(model) => write!(f, "staged save of {}", names.show(model)),
        }
    }
}

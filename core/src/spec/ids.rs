//! How a machine refers to things: by their position in its [`Spec`](crate::Spec).

use core::ops::BitOr;

use heapless::Vec;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::limits::{ADAPTERS_MAX, MODELS_MAX};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u8);

        impl $name {
            /// The position as an index.
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A position in [`Spec::models`](crate::Spec::models).
    ModelId
}
id! {
    /// A position in [`Spec::pools`](crate::Spec::pools).
    PoolId
}
id! {
    /// A position in [`ModelSpec::adapters`](crate::ModelSpec::adapters).
    AdapterId
}
id! {
    /// A position in [`Spec::phases`](crate::Spec::phases).
    PhaseId
}

impl ModelId {
    /// One part of this model.
    pub const fn part(self, part: Part) -> PartId {
        PartId { model: self, part }
    }
}

/// A piece of a model that is placed on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Part {
    /// The parameters, without adapters.
    Weights,
    /// Accumulated gradients.
    Grads,
    /// Optimizer state.
    Optimizer,
    /// An engine's KV pool.
    Kv,
    /// One LoRA adapter.
    Adapter(AdapterId),
}

pub(crate) const PARTS_PER_MODEL: usize = 4 + ADAPTERS_MAX;
pub(crate) const PARTS_MAX: usize = MODELS_MAX * PARTS_PER_MODEL;

impl Part {
    /// Whether this is the weights or an adapter.
    pub const fn is_parameters(self) -> bool {
        matches!(self, Self::Weights | Self::Adapter(_))
    }

    pub(crate) const fn slot(self) -> usize {
        match self {
            Self::Weights => 0,
            Self::Grads => 1,
            Self::Optimizer => 2,
            Self::Kv => 3,
            Self::Adapter(adapter) => 4 + adapter.index(),
        }
    }

    pub(crate) const fn from_slot(slot: u8) -> Self {
        match slot {
            0 => Self::Weights,
            1 => Self::Grads,
            2 => Self::Optimizer,
            3 => Self::Kv,
            _ => Self::Adapter(AdapterId(slot - 4)),
        }
    }
}

/// One part of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartId {
    /// The model.
    pub model: ModelId,
    /// Its part.
    pub part: Part,
}

/// A set of parts. Ids past the capacities cannot be members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PartSet([u32; PARTS_MAX.div_ceil(WORD_BITS)]);

const WORD_BITS: usize = u32::BITS as usize;

impl PartSet {
    /// No parts.
    pub const EMPTY: Self = Self([0; _]);

    /// The word that holds `id`, and its bit there. An id past the capacities has no bit.
    const fn position(id: PartId) -> (usize, u32) {
        if id.model.index() >= MODELS_MAX || id.part.slot() >= PARTS_PER_MODEL {
            return (0, 0);
        }
        let number = id.model.index() * PARTS_PER_MODEL + id.part.slot();
        (number / WORD_BITS, 1 << (number % WORD_BITS))
    }

    /// Whether `id` is a member.
    #[expect(clippy::indexing_slicing, reason = "`position` is in range, and `get` is not const")]
    pub const fn contains(self, id: PartId) -> bool {
        let (word, bit) = Self::position(id);
        self.0[word] & bit != 0
    }

    /// Adds `id`.
    #[expect(clippy::indexing_slicing, reason = "as in `contains`")]
    pub const fn insert(&mut self, id: PartId) {
        let (word, bit) = Self::position(id);
        self.0[word] |= bit;
    }

    /// Removes `id`.
    #[expect(clippy::indexing_slicing, reason = "as in `contains`")]
    pub const fn remove(&mut self, id: PartId) {
        let (word, bit) = Self::position(id);
        self.0[word] &= !bit;
    }

    /// The members, model by model.
    pub fn iter(self) -> impl Iterator<Item = PartId> {
        let mut rest = self.0;
        core::iter::from_fn(move || {
            let (index, word) = rest.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
            let number = index * WORD_BITS + word.trailing_zeros() as usize;
            // Clears the lowest bit that is set.
            *word &= *word - 1;
            let model = ModelId((number / PARTS_PER_MODEL) as u8);
            Some(model.part(Part::from_slot((number % PARTS_PER_MODEL) as u8)))
        })
    }
}

/// As a list of its members, since the place of a bit depends on the capacities.
impl Serialize for PartSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.iter().collect::<Vec<_, PARTS_MAX>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PartSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let ids = Vec::<PartId, PARTS_MAX>::deserialize(deserializer)?;
        let set: Self = ids.iter().copied().collect();
        if ids.iter().all(|&id| set.contains(id)) {
            Ok(set)
        } else {
            Err(D::Error::custom("no such part"))
        }
    }
}

impl BitOr for PartSet {
    type Output = Self;
    fn bitor(mut self, other: Self) -> Self {
        for (word, theirs) in self.0.iter_mut().zip(other.0) {
            *word |= theirs;
        }
        self
    }
}

impl FromIterator<PartId> for PartSet {
    fn from_iter<I: IntoIterator<Item = PartId>>(ids: I) -> Self {
        let mut set = Self::EMPTY;
        for id in ids {
            set.insert(id);
        }
        set
    }
}

//! Tables with an entry for every possible id, stored so that no capacity shows in the bytes.

use heapless::Vec;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Part;
use crate::spec::ids::PARTS_PER_MODEL;

/// A value for each part of one model. It is stored as the pairs whose value is not the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PerPart<T>([T; PARTS_PER_MODEL]);

impl<T: Copy + Default + PartialEq> PerPart<T> {
    pub(crate) fn get(&self, part: Part) -> T {
        self.0.get(part.slot()).copied().unwrap_or_default()
    }

    pub(crate) fn get_mut(&mut self, part: Part) -> Option<&mut T> {
        self.0.get_mut(part.slot())
    }

    /// The parts whose value is not the default.
    pub(crate) fn in_use(&self) -> impl Iterator<Item = (Part, T)> {
        (0..=u8::MAX).map(Part::from_slot).zip(self.0).filter(|(_, value)| *value != T::default())
    }
}

impl<T: Copy + Default + PartialEq + Serialize> Serialize for PerPart<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.in_use().collect::<Vec<_, PARTS_PER_MODEL>>().serialize(serializer)
    }
}

impl<'de, T: Copy + Default + PartialEq + Deserialize<'de>> Deserialize<'de> for PerPart<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = Self::default();
        for (part, value) in Vec::<(Part, T), PARTS_PER_MODEL>::deserialize(deserializer)? {
            *table.get_mut(part).ok_or_else(|| D::Error::custom("no such part"))? = value;
        }
        Ok(table)
    }
}

/// For `#[serde(with)]`: an array by model or pool, stored as a list without its trailing defaults.
pub(crate) mod by_id {
    use super::*;

    pub(crate) fn serialize<S: Serializer, T: Default + PartialEq + Serialize>(
        table: &[T],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let last = table.iter().rposition(|value| *value != T::default());
        serializer.collect_seq(table.iter().take(last.map_or(0, |last| last + 1)))
    }

    pub(crate) fn deserialize<'de, D, T, const N: usize>(
        deserializer: D,
    ) -> Result<[T; N], D::Error>
    where
        D: Deserializer<'de>,
        T: Default + Deserialize<'de>,
    {
        let mut stored = Vec::<T, N>::deserialize(deserializer)?.into_iter();
        Ok(core::array::from_fn(|_| stored.next().unwrap_or_default()))
    }
}

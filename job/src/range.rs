//! What is uncertain about a job is a range, and the job is checked at both of its ends.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use shardlock_model::spec::End;

use crate::error::JobError;

/// One value, or `[low, high]` for what is uncertain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range<T> {
    /// The least.
    pub low: T,
    /// The most.
    pub high: T,
}

impl<T> Range<T> {
    /// The value at `end`.
    pub fn at(self, end: End) -> T {
        match end {
            End::Low => self.low,
            End::High => self.high,
        }
    }

    /// A reference to the value at `end`.
    pub(crate) fn get(&self, end: End) -> &T {
        match end {
            End::Low => &self.low,
            End::High => &self.high,
        }
    }

    pub(crate) fn from_fn(mut value: impl FnMut(End) -> T) -> Self {
        Self { low: value(End::Low), high: value(End::High) }
    }

    pub(crate) fn try_from_fn(
        mut value: impl FnMut(End) -> Result<T, JobError>,
    ) -> Result<Self, JobError> {
        Ok(Self { low: value(End::Low)?, high: value(End::High)? })
    }
}

impl<T: Copy> From<T> for Range<T> {
    fn from(value: T) -> Self {
        Self { low: value, high: value }
    }
}

impl<T: Serialize + PartialEq> Serialize for Range<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.low == self.high {
            self.low.serialize(serializer)
        } else {
            [&self.low, &self.high].serialize(serializer)
        }
    }
}

impl<'de, T: DeserializeOwned + Copy + Ord> Deserialize<'de> for Range<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = |value: &toml::Value| {
            T::deserialize(value.clone()).map_err(|error| D::Error::custom(error.message()))
        };
        let value = toml::Value::deserialize(deserializer)?;
        let range = match value.as_array().map(Vec::as_slice) {
            None => read(&value)?.into(),
            Some([low, high]) => Self { low: read(low)?, high: read(high)? },
            Some(_) => return Err(D::Error::custom("a range has two values, as [low, high]")),
        };
        if range.low > range.high {
            return Err(D::Error::custom("a range gives its low end first"));
        }
        Ok(range)
    }
}

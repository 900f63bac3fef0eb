//! One item of a schedule, as a job file writes it.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// A transition in its text form, or a block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Entry {
    /// `"offload actor"`
    Do(String),
    /// `{ repeat = 4, do = [...] }` and the like.
    Block(BlockEntry),
}

/// `maybe` alone, or `do` with one of the other three.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BlockEntry {
    /// Entries that may or may not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maybe: Option<Vec<Entry>>,
    /// How many times the body runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat: Option<u32>,
    /// The body runs in the steps that are multiples of this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<u32>,
    /// Parts that are off the GPU while the body runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offloaded: Option<Vec<String>>,
    /// `do`
    #[serde(rename = "do", skip_serializing_if = "Option::is_none")]
    pub body: Option<Vec<Entry>>,
}

impl Entry {
    /// `{ maybe = [...] }`
    pub fn maybe(body: Vec<Self>) -> Self {
        Self::Block(BlockEntry { maybe: Some(body), ..BlockEntry::default() })
    }

    /// `{ repeat = times, do = [...] }`
    pub fn repeat(times: u32, body: Vec<Self>) -> Self {
        Self::Block(BlockEntry { repeat: Some(times), body: Some(body), ..BlockEntry::default() })
    }

    /// `{ every = period, do = [...] }`
    pub fn every(period: u32, body: Vec<Self>) -> Self {
        Self::Block(BlockEntry { every: Some(period), body: Some(body), ..BlockEntry::default() })
    }

    /// `{ offloaded = [...], do = [...] }`
    pub(crate) fn offloaded(parts: Vec<String>, body: Vec<Self>) -> Self {
        Self::Block(BlockEntry {
            offloaded: Some(parts),
            body: Some(body),
            ..BlockEntry::default()
        })
    }
}

impl From<&str> for Entry {
    fn from(transition: &str) -> Self {
        Self::Do(transition.to_owned())
    }
}

/// By hand, because an untagged enum would hide which key of a block is wrong.
impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Entry;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a transition such as "trim", or a block such as { maybe = [...] }"#)
            }

            fn visit_str<E>(self, transition: &str) -> Result<Entry, E> {
                Ok(transition.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Entry, A::Error> {
                BlockEntry::deserialize(MapAccessDeserializer::new(map)).map(Entry::Block)
            }
        }

        deserializer.deserialize_any(Either)
    }
}

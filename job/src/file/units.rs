//! Sizes and rates, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shardlock_core::Bytes;

const UNITS: [(&str, u64); 11] = [
    ("PiB", 1 << 50),
    ("PB", 10_u64.pow(15)),
    ("TiB", 1 << 40),
    ("TB", 10_u64.pow(12)),
    ("GiB", 1 << 30),
    ("GB", 10_u64.pow(9)),
    ("MiB", 1 << 20),
    ("MB", 10_u64.pow(6)),
    ("KiB", 1 << 10),
    ("kB", 10_u64.pow(3)),
    ("B", 1),
];

/// A size with its unit, such as `80GiB` or `1.5 TB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Memory(pub Bytes);

/// Bytes per second, such as `25GB/s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(pub Bytes);

/// Why some text is no size or rate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum UnitError {
    #[error("the size {0} has no unit; write it as \"{0}GiB\", or with MiB, TiB, GB or B")]
    NoUnit(String),
    #[error(
        "\"{number}{prefix}\" could be binary or decimal; write \"{number}{prefix}iB\" or \"{number}{prefix}B\""
    )]
    Ambiguous { number: String, prefix: String },
    #[error(
        "{0:?} is not a size; write a number with a point for decimals, and a unit, as \"79.5GiB\""
    )]
    NotASize(String),
    #[error("{0:?} is larger than any machine's memory; check the unit")]
    TooLarge(String),
    #[error("{0:?} is not a rate; write bytes per second, above zero, as \"25GB/s\"")]
    NotARate(String),
}

impl FromStr for Memory {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let malformed = || UnitError::NotASize(text.to_owned());
        let text = text.trim();
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
        let (number, unit) = text.split_at(end.unwrap_or(text.len()));
        let number = number.replace('_', "");
        let unit = unit.trim_start();
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        let fraction = fraction.get(..15).unwrap_or(fraction);
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
        // Kubernetes writes `80Gi`.
        let is_named = |name: &str| {
            name.eq_ignore_ascii_case(unit)
                || name
                    .strip_suffix("iB")
                    .is_some_and(|p| format!("{p}i").eq_ignore_ascii_case(unit))
        };
        let Some(&(_, scale)) = UNITS.iter().find(|(name, _)| is_named(name)) else {
            return Err(match unit.to_ascii_uppercase().as_str() {
                "" => UnitError::NoUnit(number),
                prefix @ ("K" | "M" | "G" | "T") => {
                    UnitError::Ambiguous { number, prefix: prefix.to_owned() }
                }
                _ => malformed(),
            });
        };
        let bytes = digits.saturating_mul(scale.into()) / 10_u128.pow(fraction.len() as u32);
        match u64::try_from(bytes) {
            Ok(bytes) if bytes < 1 << 60 => Ok(Self(Bytes(bytes))),
            _ => Err(UnitError::TooLarge(text.to_owned())),
        }
    }
}

/// Exact, so that it reads back the same: the largest unit that divides it.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bytes(bytes) = self.0;
        let unit = UNITS.iter().find(|&&(_, scale)| bytes >= scale && bytes.is_multiple_of(scale));
        let (name, scale) = unit.copied().unwrap_or(("B", 1));
        write!(f, "{}{name}", bytes / scale)
    }
}

impl FromStr for Rate {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        // A small b is bits, which would be eight times off.
        let size = text.trim().strip_suffix("/s").filter(|size| size.ends_with('B'));
        match size.map(str::parse) {
            Some(Ok(Memory(bytes))) if bytes > Bytes::ZERO => Ok(Self(bytes)),
            _ => Err(UnitError::NotARate(text.to_owned())),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/s", Memory(self.0))
    }
}

macro_rules! as_text {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                // A bare number goes the same way, to be told that it lacks a unit.
                match toml::Value::deserialize(deserializer)? {
                    toml::Value::String(text) => text.parse(),
                    other => other.to_string().parse(),
                }
                .map_err(D::Error::custom)
            }
        }
    )*};
}

as_text!(Memory, Rate);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("80GiB", 80 << 30),
            (" 80 gib ", 80 << 30),
            ("80Gi", 80 << 30),
            ("80GB", 80_000_000_000),
            ("1.5TiB", 3 << 39),
            ("81_559MiB", 81_559 << 20),
            ("0.1kB", 100),
            ("7B", 7),
        ] {
            let memory: Memory = text.parse().unwrap();
            assert_eq!(memory.0, Bytes(bytes), "{text}");
            assert_eq!(memory.to_string().parse(), Ok(memory), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_size_says_how_to_write_one() {
        for (text, advice) in [
            ("80", "\"80GiB\""),
            ("80G", "\"80GiB\" or \"80GB\""),
            ("1,5TiB", "a point for decimals"),
            ("-1GiB", "not a size"),
            ("1.2.3GiB", "not a size"),
            ("", "not a size"),
            ("99999999999TiB", "check the unit"),
        ] {
            let message = text.parse::<Memory>().unwrap_err().to_string();
            assert!(message.contains(advice), "{text}: {message}");
        }
    }

    #[test]
    fn a_rate_in_bits_is_refused() {
        assert_eq!("25GB/s".parse(), Ok(Rate(Bytes(25_000_000_000))));
        assert!("200Gb/s".parse::<Rate>().is_err());
        assert!("0GB/s".parse::<Rate>().is_err());
    }
}

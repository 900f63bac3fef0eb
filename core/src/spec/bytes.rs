//! Byte counts.

use core::fmt;
use core::iter::Sum;
use core::ops::{Add, AddAssign, Mul, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// A number of bytes.
///
/// Arithmetic saturates, and [`Bytes::MAX`] fits no budget, so an overflow becomes a refusal
/// rather than a panic or a small wrong number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Bytes(pub u64);

impl Bytes {
    /// No bytes.
    pub const ZERO: Self = Self(0);
    /// Where arithmetic saturates.
    pub const MAX: Self = Self(u64::MAX);

    /// `count` times 2^20 bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// `count` times 2^30 bytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The next multiple of `granule`. A granule of zero rounds nothing.
    #[must_use]
    pub const fn round_up(self, granule: Self) -> Self {
        if granule.0.is_power_of_two() {
            // Every real granule comes this way, which spares `check` a division per part.
            return match self.0.checked_add(granule.0 - 1) {
                Some(sum) => Self(sum & !(granule.0 - 1)),
                None => Self::MAX,
            };
        }
        match self.0.checked_next_multiple_of(granule.0) {
            Some(rounded) => Self(rounded),
            None if granule.0 == 0 => self,
            None => Self::MAX,
        }
    }

    /// Whether this many bytes fit in `capacity`, where `None` sets no limit.
    pub fn fits(self, capacity: Option<Self>) -> bool {
        self != Self::MAX && capacity.is_none_or(|capacity| self <= capacity)
    }
}

impl Add for Bytes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Bytes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Bytes {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, Add::add)
    }
}

/// Prints one decimal of the largest binary unit that is not above the value, as `14.2 GiB`.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let Some((shift, unit)) = units.into_iter().find(|(shift, _)| self.0 >> shift > 0) else {
            return write!(f, "{} B", self.0);
        };
        let tenths = (u128::from(self.0) * 10 + (1 << (shift - 1))) >> shift;
        write!(f, "{}.{} {unit}", tenths / 10, tenths % 10)
    }
}

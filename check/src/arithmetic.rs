//! Whole-number arithmetic that several searches share.

/// The greatest common divisor, and at least 1, so that it can always be divided by.
pub fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a.max(1) } else { common_divisor(b, a % b) }
}

/// The last value from `good` towards `bad` that `holds`. Neither of those two is tried.
pub fn bisect(mut good: u64, mut bad: u64, holds: impl Fn(u64) -> bool) -> u64 {
    while good.abs_diff(bad) > 1 {
        let middle = good.midpoint(bad);
        if holds(middle) {
            good = middle;
        } else {
            bad = middle;
        }
    }
    good
}

//! Runs property tests. `PROPTEST_RNG_SEED` with `PROPTEST_CASES` widens the search.

use std::cell::Cell;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

const CASES: u32 = 64;

/// Runs `test` on inputs from `strategy`. It returns whether its case was a real one, in which the
/// property could have failed, and at least `real_percent` of them must be.
#[track_caller]
pub(crate) fn run<S: Strategy>(
    real_percent: u32,
    strategy: S,
    test: impl Fn(S::Value) -> Result<bool, TestCaseError>,
) {
    let base = Config::default();
    let (rng_seed, cases) = match base.rng_seed {
        RngSeed::Random => (RngSeed::Fixed(5), CASES),
        chosen => (chosen, base.cases),
    };
    println!("seed: {rng_seed}");
    let config =
        Config { rng_seed, cases, failure_persistence: None, max_shrink_iters: 64, ..base };
    let real = Cell::new(0);
    let outcome = TestRunner::new(config).run(&strategy, |input| {
        if test(input)? {
            real.set(real.get() + 1);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    let real = real.get();
    println!("{real} of {cases} cases were real");
    assert!(real * 100 >= cases * real_percent, "only {real} of {cases} cases were real");
}

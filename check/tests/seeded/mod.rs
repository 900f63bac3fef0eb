//! The settings of property tests. `PROPTEST_RNG_SEED` with `PROPTEST_CASES` widens the search.

use proptest::test_runner::{Config, RngSeed};

pub(crate) fn config(cases: u32) -> Config {
    let base = Config::default();
    let (rng_seed, cases) = match base.rng_seed {
        RngSeed::Random => (RngSeed::Fixed(5), cases),
        chosen => (chosen, base.cases),
    };
    println!("seed: {rng_seed}");
    Config { rng_seed, cases, failure_persistence: None, max_shrink_iters: 64, ..base }
}

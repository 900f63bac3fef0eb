//! Seeded fuzzing. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

use std::cell::Cell;
use std::fmt::Debug;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use shardlock_launch::read::LaunchError;

use crate::read_files;

const SEED: u64 = 5;

fn config() -> ProptestConfig {
    let base = ProptestConfig::default();
    let rng_seed =
        if base.rng_seed == RngSeed::Random { RngSeed::Fixed(SEED) } else { base.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..base }
}

pub(crate) fn one_of(choices: &'static str) -> impl Strategy<Value = String> + Clone {
    prop::sample::select(choices.split('¦').map(String::from).collect::<Vec<_>>())
}

fn word() -> impl Strategy<Value = String> + Clone {
    let leaf = one_of(
        "1¦-1¦0¦9223372036854775807¦é¦$a¦$b¦\"$@\"¦$1¦$?¦${#v[@]}¦\"${v[@]}\"¦${!a}¦''¦~¦*¦[a-¦a.b=1¦--k¦$(date)¦{1..3}¦\u{f0001}",
    );
    let forms = one_of(
        "${a:-X}¦${b:=X}¦${a#X}¦${a%%X}¦${a//X/Y}¦${a: X:Y}¦${v[X]}¦$((X/Y))¦$((X**Y))¦$((a<<X))¦$(echo X)¦$(seq X Y)¦\"X Y\"¦XY¦k=X",
    );
    leaf.prop_recursive(2, 6, 2, move |inner| (forms.clone(), inner.clone(), inner).prop_map(fill))
        .boxed()
}

pub(crate) fn fill((form, first, second): (String, String, String)) -> String {
    form.replace('X', &first).replace('Y', &second)
}

/// Scripts that mostly parse, so that the evaluator is what gets exercised.
fn script() -> impl Strategy<Value = String> {
    let forms = one_of(
        "a=X¦b+=X¦v+=(X Y)¦v[X]=Y¦local a=X¦declare -i b=X¦shift X¦set -- X Y¦[ X -lt Y ]¦[[ X == Y ]]¦[[ X =~ Y ]]¦\
         python -m a.main X Y¦tool train X Y¦eval X¦echo X >> Y¦printf X Y¦read -ra v <<< X¦read a b <<< X¦getopts X a¦OPTIND=X¦sleep 1¦\
         echo X | tr X Y¦cut -dX -fY <<< X¦IFS=X¦cd X¦f X¦break¦continue¦return X¦exit¦probe",
    );
    let blocks = one_of(
        "X; Y¦X; Y¦X && Y¦X || Y¦X | Y¦(X); Y¦if X; then Y; fi¦while probe; do X; done; Y¦for a in $b 1; do X; done; Y¦\
         f() { X; }; Y¦case $a in 1*) X;; *) Y;; esac¦a=$(X); Y",
    );
    let simple = (forms, word(), word()).prop_map(fill);
    simple.prop_recursive(4, 24, 2, move |inner| {
        (blocks.clone(), inner.clone(), inner).prop_map(fill)
    })
}

/// Runs `is_real` on every case, and asserts that it says so of at least `percent` of them.
pub(crate) fn for_all<T: Debug>(
    cases: impl Strategy<Value = T>,
    percent: u32,
    is_real: impl Fn(T) -> Result<bool, TestCaseError>,
) {
    let config = config();
    let all = config.cases;
    let real = Cell::new(0);
    let outcome = TestRunner::new(config).run(&cases, |case| {
        if is_real(case)? {
            real.set(real.get() + 1);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("default seed {SEED}: {failure}"));
    println!("{} of {all} cases were real ones", real.get());
    assert!(real.get() * 100 >= all * percent);
}

/// Whether the file is read to its end. The evaluator's own panics would surface as the error that
/// stands for a dead thread.
fn is_read(name: &str, text: &str) -> Result<bool, TestCaseError> {
    let read = read_files(&[(name, text.as_bytes())], &["a.b=2"], |launch| {
        for invocation in &launch.invocations {
            invocation.flags().and(invocation.hydra(&|_| false))?;
        }
        Ok(())
    });
    if let Err(LaunchError::Malformed { reason, .. }) = &read {
        prop_assert!(!reason.contains("parser cannot"));
    }
    Ok(read.is_ok())
}

#[test]
fn no_script_panics() {
    for_all(script(), 30, |text| is_read("run.sh", &text));
}

#[test]
fn no_damaged_script_panics() {
    let cases = (script(), any::<prop::sample::Index>(), "[ -~\n\té]{0,4}");
    for_all(cases, 20, |(text, at, damage)| {
        let mut characters: Vec<char> = text.chars().collect();
        let at = at.index(characters.len());
        characters.splice(at..=at, damage.chars());
        is_read("run.sh", &String::from_iter(characters))
    });
}

#[test]
fn no_yaml_panics() {
    let lines = one_of("a: 1\n¦b:\n¦  c: &x 2\n¦d: [1, é]\n¦e: {f: *x}\n¦g:\n  - 1\n");
    let scraps = one_of("a: ¦\n¦  ¦- ¦[¦]¦{¦}¦,¦&x ¦*x¦<<: ¦'¦é¦defaults: ¦job¦---\n¦? ");
    let cases = prop_oneof![
        prop::collection::vec(scraps.clone(), 0..24),
        prop::collection::vec(prop_oneof![4 => lines, 1 => scraps], 1..6),
    ];
    for_all(cases, 10, |parts| is_read("job.yaml", &parts.concat()));
}

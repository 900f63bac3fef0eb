//! Files as people save them, damaged files, and files past the limits.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::{listed, notebook, read, seen};
use crate::assert_says;

const SCRIPT: &str = include_str!("../../../../examples/grpo-trl.py");
const SEEDS: [(&str, &str); 3] = [
    ("a.py", include_str!("../../../../fuzz/seeds/python/flags")),
    ("a.py", include_str!("../../../../fuzz/seeds/python/control")),
    ("a.ipynb", include_str!("../../../../fuzz/seeds/python/notebook")),
];

#[test]
fn ordinary_variants_read_alike() {
    let expected = listed(read(&[("a.py", SCRIPT)], ""));
    assert_says(&expected, "per_device_train_batch_size=16");
    let compact = serde_json::json!({ "cells": [{ "cell_type": "code", "source": SCRIPT }] });
    for (name, text) in [
        ("a.py", SCRIPT.replace('\n', "\r\n")),
        ("a.py", SCRIPT.replace('\n', "\r")),
        ("a.py", format!("\u{feff}{SCRIPT}")),
        ("a.py", SCRIPT.replace("    ", "\t")),
        ("a.py", SCRIPT.replace("    ", "  ").replace('"', "'")),
        ("a.py", SCRIPT.replace('\n', "  # é \n\n# Note\n")),
        ("a.py", SCRIPT.replace(" = ", " = \\\n ")),
        ("a.py", SCRIPT.trim_end().into()),
        ("a.py", format!("#!/usr/bin/env python\n!pip install trl\n\u{c}\n{SCRIPT}")),
        ("A.PY", SCRIPT.into()),
        ("a.ipynb", notebook(&SCRIPT.split("\n\n\n").collect::<Vec<_>>())),
        ("a.ipynb", notebook(&[&SCRIPT.replace('\n', "\r\n")]).replace('\n', "\r\n")),
        ("a.ipynb", format!("\u{feff}{compact}")),
    ] {
        assert_eq!(listed(read(&[(name, &text)], "")), expected, "{text}");
    }
}

#[test]
fn an_error_names_its_line() {
    for (code, error) in [
        ("x = 1\ny = = 2", "train.py:7: not valid Python"),
        ("if x:\n    y = 1\n  z = 2", "train.py:8: not valid Python"),
        ("x = 1\n  y = 2", "train.py:7: not valid Python"),
        ("if x:\ny = 2", "not valid Python"),
        ("GRPOConfig(beta=1,\n  beta=2)", "train.py:7: not valid Python: `beta` is given twice"),
        ("if not os.getenv('DATA'): sys.exit(1)", "it asks for DATA"),
    ] {
        assert_says(&seen(&format!("{code}\nGRPOTrainer('m')"), ""), error);
    }
    assert_says(
        &listed(read(&[("a.ipynb", "{\n\"cells\": [\n}")], "")),
        "a.ipynb:3: not a notebook",
    );
}

#[test]
fn input_past_a_limit_is_refused() {
    let nested =
        |open: &str, close: &str| format!("x = {}y{}", open.repeat(20_000), close.repeat(20_000));
    let stairs: String = (0..600).map(|depth| format!("{}if x:\n", " ".repeat(depth))).collect();
    let calls: String =
        (0..40).map(|n| format!("def f{n}(): f{0}(); f{0}(); Trainer\n", n + 1)).collect();
    for (code, limit) in [
        (nested("(", ")"), "200 nested"),
        (nested("-", ""), "200 nested"),
        (nested("", ".a"), "200 nested"),
        (stairs, "256 different widths"),
        (format!("{calls}f0()"), "20000000 operations"),
        (format!("x = 1{}", "\\\n".repeat(100_000)), "20000000 operations"),
        ("x = 'ab'\nfor n in range(60): x += x".into(), "bytes of expanded text"),
        (format!("x = [1]{}", "\nx += x".repeat(60)), "20000000 operations"),
        ("x = [x] if p() else x\n".repeat(9_000), "20000000 operations"),
        ("for n in range(60): GRPOTrainer('m')".into(), "16 trainers"),
        ("#".repeat(300_000), "256 KiB"),
    ] {
        assert_says(&seen(&code, ""), limit);
    }
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.
#[test]
fn no_damaged_file_panics() {
    let base = ProptestConfig::default();
    let rng_seed = if base.rng_seed == RngSeed::Random { RngSeed::Fixed(5) } else { base.rng_seed };
    let (cases, read_whole) = (base.cases, std::cell::Cell::new(0));
    let config = ProptestConfig { rng_seed, failure_persistence: None, ..base };
    let edits = prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index)>(), 1..3);
    let damage = (prop::sample::select(&SEEDS[..]), edits, "[ -~\n\té]{0,2}");
    let outcome = TestRunner::new(config).run(&damage, |((name, seed), edits, noise)| {
        let (text, arguments) = seed.trim_end().rsplit_once('\n').unwrap();
        // Words are swapped too, which mostly leaves a file that parses.
        let mut words: Vec<&str> = text.split_inclusive(|c: char| !c.is_alphanumeric()).collect();
        let count = words.len();
        let swapped: Vec<String> = (edits.iter())
            .map(|(to, from)| {
                let name = from.get(&words).trim_end_matches(|c: char| !c.is_alphanumeric());
                let noise = if from.index(4) == 0 { noise.as_str() } else { "" };
                format!("{name}{noise}{}", to.get(&words).trim_start_matches(char::is_alphanumeric))
            })
            .collect();
        for ((to, _), word) in edits.iter().zip(&swapped) {
            words[to.index(count)] = word;
        }
        match read(&[(name, &words.concat())], arguments) {
            Ok(_) => read_whole.set(read_whole.get() + 1),
            Err(error) => prop_assert!(!error.contains("reader cannot"), "{}", words.concat()),
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(read_whole.get() * 10 >= cases, "only {} of {cases} had a trainer", read_whole.get());
}

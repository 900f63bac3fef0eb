//! Failures that people have reported, each as a job with the mistake and the job that repairs it.
//!
//! The `.diff` files beside this one hold them as [`Example`]s. Each cites its reports, and says
//! how it must be refused in a line `# Refused as RULE at ...`. They are model-written reductions:
//! models and sizes are chosen to show the mistake, and are not always the reporter's.

#![cfg(test)]

mod reference;

use shardlock_check::{Example, Side};

/// Everything that is wrong with the scenarios in `text`.
fn faults(text: &str) -> Vec<String> {
    let examples: Vec<Example<'_>> = Example::each(text).collect();
    assert!(!examples.is_empty());
    let mut faults = Vec::new();
    for example in examples {
        let diff = example.diff();
        let expected = diff.lines().find_map(|line| line.strip_prefix(" # Refused as ")).unwrap();
        for (side, expected) in [(Side::Failing, Some(expected)), (Side::Passing, None)] {
            let refusal = example.run(side).unwrap_or_else(|error| panic!("{diff}{error}"));
            let found = refusal.as_ref().map(|it| format!("{} {}.", it.rule, it.place()));
            if found.as_deref() != expected {
                let message = refusal.map(|it| it.message).unwrap_or_default();
                faults.push(format!("{} ({side:?}): {found:?} {message}", example.title()));
            }
        }
    }
    faults
}

macro_rules! scenarios {
    ($($kind:ident),*) => {$(
        #[test]
        fn $kind() {
            let faults = faults(include_str!(concat!(stringify!($kind), ".diff")));
            assert!(faults.is_empty(), "{}", faults.join("\n"));
        }
    )*};
}

scenarios!(gpu_memory, host_memory, contents, order, ranks, edges);

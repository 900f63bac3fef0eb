//! The manual of job files leaves nothing out.

#![cfg(test)]

use serde::de::DeserializeOwned;
use shardlock_core::GRAMMAR;
use shardlock_job::file::{BatchTable, ClusterTable, ModelTable, PhaseTable, ScheduleTable};

const MANUAL: &str = include_str!("../../docs/job-files.md");

/// Serde lists a table's keys when it meets one that is unknown.
fn keys<T: DeserializeOwned>() -> Vec<String> {
    let error = toml::from_str::<T>("unknown = 0").err().unwrap();
    error.message().split('`').skip(3).step_by(2).map(str::to_owned).collect()
}

#[test]
fn it_has_every_key_and_verb() {
    let verbs = GRAMMAR.iter().map(|usage| usage.split(' ').next().unwrap().to_owned()).collect();
    for words in [
        keys::<ClusterTable>(),
        keys::<BatchTable>(),
        keys::<ModelTable>(),
        keys::<PhaseTable>(),
        keys::<ScheduleTable>(),
        verbs,
    ] {
        assert!(!words.is_empty());
        for word in words {
            let is_listed =
                ['`', ' ', '.'].iter().any(|end| MANUAL.contains(&format!("`{word}{end}")));
            assert!(is_listed, "docs/job-files.md lacks `{word}`");
        }
    }
}

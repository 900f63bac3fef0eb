//! The manual of job files leaves nothing out, and nor do the files that pin their format.

#![cfg(test)]

use serde::de::DeserializeOwned;
use shardlock_core::GRAMMAR;
use shardlock_job::file::{AdapterTable, BatchTable, BlockEntry, ClusterTable, JobFile};
use shardlock_job::file::{
    MegatronTable, ModelTable, PhaseTable, PoolTable, ScheduleTable, SglangTable, ZeroTable,
};

const MANUAL: &str =
    concat!(include_str!("../../docs/job-files.md"), include_str!("../../docs/megatron.md"));
/// A new key or word gets a new file here, since those of earlier releases never change.
const PINNED: [&str; 9] = [
    include_str!("format-1/every-key.toml"),
    include_str!("format-1/defaults.toml"),
    include_str!("format-1/named-terms.toml"),
    include_str!("format-1/process-terms.toml"),
    include_str!("format-1/savings.toml"),
    include_str!("format-1/pauses.toml"),
    include_str!("format-1/sglang.toml"),
    include_str!("format-1/megatron.toml"),
    include_str!("format-1/chunks.toml"),
];

/// Serde lists a table's keys when it meets one that is unknown.
fn keys<T: DeserializeOwned>() -> Vec<String> {
    let error = toml::from_str::<T>("unknown = 0").err().unwrap();
    error.message().split('`').skip(3).step_by(2).map(str::to_owned).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
}

/// Every key, and every word of a transition that is not a placeholder.
fn vocabulary() -> Vec<String> {
    let grammar = GRAMMAR.iter().flat_map(|usage| words(usage));
    let literal = grammar.filter(|word| !word.is_empty() && !word.starts_with(char::is_uppercase));
    let lists = [
        keys::<JobFile>(),
        keys::<ClusterTable>(),
        keys::<PoolTable>(),
        keys::<BatchTable>(),
        keys::<ModelTable>(),
        keys::<AdapterTable>(),
        keys::<ZeroTable>(),
        keys::<SglangTable>(),
        keys::<MegatronTable>(),
        keys::<PhaseTable>(),
        keys::<ScheduleTable>(),
        keys::<BlockEntry>(),
        literal.map(str::to_owned).collect(),
    ];
    assert!(lists.iter().all(|list| !list.is_empty()));
    lists.concat()
}

#[test]
fn the_manual_has_every_key_and_word() {
    let code = MANUAL.split('`').skip(1).step_by(2);
    let listed: Vec<&str> = code.flat_map(words).collect();
    for word in vocabulary() {
        assert!(listed.contains(&word.as_str()), "the manual of job files lacks `{word}`");
    }
}

#[test]
fn every_key_and_word_is_pinned() {
    let lines = PINNED.iter().flat_map(|text| text.lines()).filter(|line| !line.starts_with('#'));
    let used: Vec<&str> = lines.flat_map(words).collect();
    for word in vocabulary() {
        assert!(used.contains(&word.as_str()), "no file in job/tests/format-1 has `{word}`");
    }
}

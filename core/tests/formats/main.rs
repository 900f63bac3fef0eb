//! Files and votes of every released format version, which must open for ever.
//!
//! If one of these fails, mend the code and not the fixture. `docs/formats.md` says how to add to a
//! format.

#![cfg(test)]

mod numbers;
mod recorder;
mod v1;
mod v2;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;

use shardlock_core::journal::Replay;
use shardlock_core::*;

use crate::recorder::Recorder;

/// The run behind the fixtures of each version, from 1 on.
const RUNS: [fn() -> Recorder; FORMAT_VERSION as usize] = [v1::run, v2::run];

fn path(version: u16, kind: &str) -> String {
    format!("{}/tests/formats/v{version}.{kind}", env!("CARGO_MANIFEST_DIR"))
}

fn fixture(version: u16, kind: &str) -> Vec<u8> {
    fs::read(path(version, kind)).unwrap()
}

fn newest_files() -> [(&'static str, Vec<u8>); 2] {
    let run = RUNS.last().unwrap()();
    [("snapshot", run.snapshot()), ("journal", run.journal)]
}

#[test]
fn every_snapshot_holds_the_machine_that_wrote_it() {
    for (version, run) in (1..).zip(RUNS.map(|run| run())) {
        assert_eq!(Machine::restore(&fixture(version, "snapshot")), Ok((run.machine, run.names)));
    }
}

/// The test above compares two things that the same code made. These were worked out from the run.
#[test]
fn the_first_snapshot_means_what_it_meant() {
    let (machine, names) = Machine::restore(&fixture(1, "snapshot")).unwrap();
    let weights = |model| names.parse_target(model).unwrap().model.part(Part::Weights);
    let placements =
        ["actor", "reward", "späte", "added"].map(|it| machine.part(weights(it)).placement());
    let leaving = Placement::Cpu(HostCopy::Shard);
    let loaded = Placement::Cpu(HostCopy::WholePerGroup);
    assert_eq!(placements, [Placement::ShardedGpu, Placement::FullGpu, leaving, loaded]);
    // The engine was last synced after one step and a resume, and has made every batch since.
    let versions = ["rollout", "reward", "tied"].map(|it| machine.version(weights(it)));
    assert_eq!(versions, [Some(Version(2)), Some(Version(0)), None]);
    assert_eq!((machine.batch_version(), machine.phase()), (Some(Version(2)), Phase::Save));
}

#[test]
fn every_journal_replays_to_its_end_as_it_was_run() {
    for (version, run) in (1..).zip(RUNS.map(|run| run())) {
        let bytes = fixture(version, "journal");
        let mut replay = Replay::new(&bytes).unwrap();
        assert_eq!((replay.machine(), replay.names()), (&run.opening.0, &run.opening.1));
        let calls: Vec<_> = (replay.by_ref().map(Result::unwrap))
            .map(|it| (format!("{:?}", it.record), it.violation.map(|violation| violation.rule)))
            .collect();
        assert_eq!(calls, run.calls);
        assert_eq!((replay.machine(), replay.names()), (&run.machine, &run.names));
    }
}

#[test]
fn this_release_writes_the_fixtures_of_its_version_byte_for_byte() {
    for (kind, bytes) in newest_files() {
        assert!(bytes == fixture(FORMAT_VERSION, kind), "another {kind} needs another version");
    }
}

#[test]
#[ignore = "writes the fixtures of a new version, and replaces none"]
fn write_fixtures() {
    for (kind, bytes) in newest_files() {
        File::create_new(path(FORMAT_VERSION, kind)).unwrap().write_all(&bytes).unwrap();
    }
}

#[test]
fn the_journals_have_every_verb() {
    let mut missing: BTreeSet<_> = GRAMMAR.iter().flat_map(|form| form.split(' ').next()).collect();
    for version in 1..=FORMAT_VERSION {
        let bytes = fixture(version, "journal");
        for transition in Replay::new(&bytes).unwrap().flat_map(|it| it.unwrap().transition) {
            missing.remove(Names::NONE.show(&transition).to_string().split(' ').next().unwrap());
        }
    }
    assert_eq!(missing, BTreeSet::new());
}

/// A field that only ever has its default could be lost or moved, and no fixture would show it.
#[test]
fn every_stored_field_has_two_values_in_the_fixtures() {
    let mut printed = format!("{:?}", State::default());
    for version in 1..=FORMAT_VERSION {
        let journal = fixture(version, "journal");
        let snapshot = fixture(version, "snapshot");
        let replay = Replay::new(&journal).unwrap();
        printed += &format!("{:?}{:?}", replay.machine(), Machine::restore(&snapshot).unwrap());
        printed.extend(replay.map(|it| format!("{:?}", it.unwrap().record)));
    }
    let mut values = BTreeMap::<_, BTreeSet<_>>::new();
    for (at, _) in printed.match_indices(": ") {
        let name = printed[..at].rsplit(' ').next().unwrap();
        let value = printed[at + 2..].split([',', '}']).next().unwrap();
        values.entry(name).or_default().insert(value.trim());
    }
    // What holds other fields is judged by those.
    values.retain(|_, seen| seen.len() < 2 && !seen.iter().any(|it| it.contains(['{', '['])));
    assert_eq!(values, BTreeMap::new());
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let found = FORMAT_VERSION + 1;
    let [snapshot, journal] = newest_files().map(|(_, mut bytes)| {
        bytes[4..6].copy_from_slice(&found.to_le_bytes());
        bytes
    });
    for error in [Machine::restore(&snapshot).unwrap_err(), Replay::new(&journal).unwrap_err()] {
        assert_eq!(error, DecodeError::UnknownVersion { found });
        let supported = format!("this release reads up to version {FORMAT_VERSION}");
        let message = format!("it has format version {found}, and {supported}: upgrade shardlock");
        assert_eq!(error.to_string(), message);
    }
}

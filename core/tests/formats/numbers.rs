//! The numbers that stand for variants and rules. Each list only ever grows at its end.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use shardlock_core::journal::{Note, Record};
use shardlock_core::*;

/// The names of an enum's variants, by their stored number.
fn variants<T: DeserializeOwned + Debug>() -> String {
    let decoded =
        (0..).map_while(|number| postcard::from_bytes::<T>(&[number, 0, 0, 0, 0, 0]).ok());
    let name = |value: T| format!("{value:?}").split([' ', '(']).next().unwrap().to_owned();
    decoded.map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn variants_keep_their_numbers() {
    for (found, expected) in [
        (
            variants::<Record>(),
            "Begin Refused Commit Cancel Fail Abandon Step Witness Revise Note Forget",
        ),
        (variants::<Note>(), "Observer Collective Took Peaks GpuSize OutOfMemory"),
        (
            variants::<Transition>(),
            "Load Shard Fill Tie Onload Offload Gather Reshard Discard BuildOptimizer \
             ResetOptimizer Start Sleep Wake Wait Trim Sync Generate Validate Forward Backward Clip \
             Step Save Resume Run Merge Unmerge Reload RebuildBuffers Release GenerateAsync Abort \
             Backup Pause Unpause OffloadChunks",
        ),
        (
            variants::<Phase>(),
            "Init WeightSync Rollout Reward OldLogProbs ReferenceLogProbs Values CriticUpdate \
             ActorUpdate Validation Save Resume Custom",
        ),
        (variants::<Observed>(), "Nothing Card"),
        (variants::<AdapterChoice>(), "Own Off Named"),
        (variants::<SaveMode>(), "Blocking Async Staged"),
        (variants::<Part>(), "Weights Grads Optimizer Kv Adapter"),
        (variants::<HostCopy>(), "WholePerGroup Whole Shard"),
        (variants::<CardCopy>(), "Shard Whole Gathered"),
        (variants::<Contents>(), "Undefined Source Trained Copied"),
        (variants::<Pending>(), "Onload Offload Save Generate"),
        (variants::<Role>(), "Actor Reference Critic Reward Teacher Rollout"),
        (variants::<Allocator>(), "Exact Caching"),
        (variants::<Streaming>(), "Off Optimizer All"),
        (
            variants::<Divided>(),
            "Ranks Heads KvHeads Sequences MicroBatches NonEmptyMicroBatches Layers Experts Width \
             Vocabulary PipelineRounds ScaleBlocks",
        ),
    ] {
        assert_eq!(found, expected);
    }
}

fn refusal(number: u8) -> Option<Rule> {
    match Vote::tally([Vote::from_bytes([0, 0, 0, 0, 0, 0, 0, 0, number])]).err()?.facts {
        Facts::Rank { refused, .. } => refused,
        other => panic!("{other:?}"),
    }
}

#[test]
fn rules_keep_their_numbers_and_an_unknown_one_is_still_a_refusal() {
    let names: Vec<_> =
        (1..).map(|number| refusal(number).unwrap().name()).take(Rule::ALL.len()).collect();
    assert_eq!(
        names.join(" "),
        "indivisible mode-conflict unsharded-reload wrong-role wrong-adapter copy-in-flight \
         save-in-flight double-sleep left-gathered not-resident undefined-weights broken-tie \
         lost-update stale-rollout stale-kv stale-optimizer step-order phase-order ranks-diverge \
         ledger-mismatch illegal-transition gpu-over-budget host-over-budget \
         generation-in-flight redundant-move paused-trainer stale-backup"
    );
    assert_eq!(
        [0, 254, 255].map(refusal),
        [Some(Rule::RanksDiverge), Some(Rule::RanksDiverge), None]
    );
    assert!(Rule::ALL.is_sorted());
}

#[test]
fn a_vote_keeps_its_bytes() {
    let (machine, names) = Machine::restore(&crate::fixture(1, "snapshot")).unwrap();
    let vote = |text| machine.vote(names.parse(text).unwrap()).to_bytes();
    assert_eq!(vote("trim"), [98, 5, 203, 121, 32, 2, 232, 29, 255]);
    assert_eq!(vote("onload teacher"), [221, 150, 31, 111, 109, 102, 165, 36, 2]);
}

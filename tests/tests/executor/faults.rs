//! Every call to a backend fails in turn, once and then for good, in every kind of transition.

use std::time::Duration;

use shardlock_core::{Bytes, Part, PoolId, Transition};
use shardlock_gpu::collectives::{InProcess, Nccl, NcclId};
use shardlock_gpu::device::{Card, DeviceError, Faults, HostDevice};
use shardlock_gpu::ranks::{Choice, Rank};
use shardlock_gpu::{Error, Executor, Result, Setup};
use shardlock_tests::double::{Double, Driver};

use crate::lora::adapted;
use crate::support::*;
use crate::team::{Team, Values, on_threads};

/// What comes first, what fails, and what gets to the same end afterwards. With nothing there, the
/// failure must change no state and a plain retry must do.
type Case = [&'static str; 3];

const MOVES: &[Case] = &[
    ["", "load actor", ""],
    ["", "load actor by=shard", ""],
    ["load actor", "shard actor", ""],
    ["load actor by=all", "shard actor", ""],
    ["shard actor", "fill actor", ""],
    ["load actor by=shard", "onload actor host=drop", ""],
    ["load actor by=shard; onload actor", "offload actor", ""],
    [INIT, "offload actor", ""],
    [INIT, "offload actor async; wait", "offload actor"],
    ["load actor by=shard", "onload actor async host=drop; wait", "onload actor host=drop"],
    [INIT, "gather actor", ""],
    ["load actor; shard actor; gather actor", "reshard actor", ""],
    [INIT, "discard actor", ""],
];

const SPLIT: &str = "load actor; shard actor; offload actor chunks=2";
const PARTLY_COPIED: &str = "load actor; shard actor; offload actor chunks=1; onload actor";

const CHUNKS: &[Case] = &[
    [INIT, "offload actor chunks=2", ""],
    [INIT, "offload actor chunks=2 async; wait", "offload actor chunks=2"],
    [PARTLY_COPIED, "offload actor chunks=3", ""],
    [SPLIT, "offload actor chunks=4", ""],
    [SPLIT, "offload actor", ""],
    [SPLIT, "onload actor", ""],
    [SPLIT, "onload actor async host=drop; wait", "onload actor host=drop"],
    ["load actor by=shard", "onload actor", ""],
];

const ENGINE: &[Case] = &[
    ["", "start rollout", ""],
    ["start rollout", "sleep rollout", ""],
    ["start rollout; sleep rollout", "wake rollout", ""],
    ["load actor; shard actor; start rollout", "sync actor rollout", "sync actor rollout"],
    ["load actor by=shard; start rollout weights=dummy", "sync actor rollout via=host", ""],
];

const ACCUMULATING: &str = "load actor; shard actor; build-optimizer actor; backward actor";
const STEPPED: &str =
    "load actor; shard actor; build-optimizer actor; backward actor; clip actor; step actor";
const SAVED: &str =
    "load actor; shard actor; build-optimizer actor; save actor; backward actor; clip actor";
const MOVED_ON: &str = "load actor; shard actor; build-optimizer actor; save actor;
    backward actor; clip actor; step actor";
const AGAIN: &str = "discard actor.grads; resume actor; backward actor; clip actor; step actor";

const TRAINING: &[Case] = &[
    [INIT, "forward actor", ""],
    [INIT, "backward actor", ""],
    [ACCUMULATING, "backward actor", "discard actor.grads; backward actor; backward actor"],
    [ACCUMULATING, "clip actor", ""],
    [SAVED, "step actor", AGAIN],
];

const SAVING: &[Case] = &[
    [STEPPED, "save actor", ""],
    [STEPPED, "save actor async; wait", "save actor"],
    [STEPPED, "save actor staged; wait", "save actor"],
    [MOVED_ON, "resume actor", "resume actor"],
];

const WITH_REFERENCE: &str = "load actor; shard actor; load ref; shard ref";
const SAVED_AND_SERVED: &str = "load actor; shard actor; save actor; start rollout";

const ADAPTED: &[Case] = &[
    [INIT, "merge actor", "fill actor; merge actor"],
    [WITH_REFERENCE, "sync actor ref", "sync actor ref"],
    [SAVED_AND_SERVED, "reload rollout from=checkpoint", "sync actor rollout"],
];

trait Saboteur {
    fn open(&self, setup: &Setup) -> Vec<Rank>;
    fn fail(&self, skip: u64, persists: bool);
    /// Stops failing, and returns how many calls have ever failed.
    fn heal(&self) -> u64;

    /// Whether any failure may break the group.
    fn breaks_groups(&self) -> bool {
        false
    }

    /// Readies a team for a failure.
    fn arm(&self, _: &mut Team) {}

    /// Gives a team a new group.
    fn regroup(&self, team: &mut Team) {
        let groups = InProcess::group(team.executors.len(), TIMEOUT);
        let rejoin = |_, (executor, group): (&mut Executor, _)| executor.rejoin(Box::new(group));
        on_threads(team.executors.iter_mut().zip(groups), rejoin)
            .into_iter()
            .for_each(Result::unwrap);
    }
}

/// The GPU and the groups of one rank fail.
struct Victim(usize, Faults);

impl Saboteur for Victim {
    fn open(&self, setup: &Setup) -> Vec<Rank> {
        let mut ranks = open(Choice::Host, setup);
        let card = self.1.wrap(HostDevice::new());
        let group = self.1.wrap(ranks.remove(self.0).group);
        ranks.insert(self.0, Rank { card: Card::new(card, CAPACITY), group: Box::new(group) });
        ranks
    }

    fn fail(&self, skip: u64, persists: bool) {
        if persists { self.1.fail_from(skip) } else { self.1.fail_once(skip) }
    }

    fn heal(&self) -> u64 {
        self.1.heal();
        self.1.injected()
    }
}

impl Saboteur for Driver {
    fn open(&self, setup: &Setup) -> Vec<Rank> {
        open(Choice::Cuda, setup)
    }

    fn fail(&self, skip: u64, persists: bool) {
        Driver::fail(self, "", skip, if persists { u64::MAX } else { 1 });
    }

    fn heal(&self) -> u64 {
        Driver::heal(self);
        self.injected()
    }
}

/// The calls of one NCCL function fail, on whichever rank makes them.
struct Fabric<'a>(&'a Driver, &'static str);

impl Fabric<'_> {
    fn rejoin(team: &mut Team, timeout: Duration) -> bool {
        let id = NcclId::generate().unwrap();
        let size = team.executors.len();
        let join = |rank, it: &mut Executor| {
            it.rejoin(Box::new(Nccl::join(id, rank, size, rank, timeout)?))
        };
        team.each(join).iter().all(Result::is_ok)
    }
}

impl Saboteur for Fabric<'_> {
    fn open(&self, setup: &Setup) -> Vec<Rank> {
        self.0.open(setup)
    }

    fn fail(&self, skip: u64, persists: bool) {
        self.0.fail(self.1, skip, if persists { u64::MAX } else { 1 });
    }

    fn heal(&self) -> u64 {
        Saboteur::heal(self.0)
    }

    fn breaks_groups(&self) -> bool {
        true
    }

    /// The other rank has to wait out its timeout. On a busy machine, joining may miss it too.
    fn arm(&self, team: &mut Team) {
        assert!((0..100).any(|_| Self::rejoin(team, Duration::from_millis(300))));
    }

    fn regroup(&self, team: &mut Team) {
        assert!(Self::rejoin(team, TIMEOUT));
    }
}

/// Small, with two or three buckets to a part.
fn job(ranks: u32, shards: u32, streamed: bool) -> Setup {
    let settings =
        sharded(shards).with(|it| (it.streamed, it.sync_bucket) = (streamed, Bytes(8000)));
    let mut setup = setup(ranks, &llama(1, true), &settings);
    let engine = engine(shards).with(|it| it.sync_bucket = Bytes(8000));
    setup.add_engine("rollout", ACTOR, &engine).unwrap();
    setup
}

/// Fails each call of each case, and returns how many failures that made.
fn sweep(saboteur: &impl Saboteur, setup: &Setup, cases: &[Case]) -> u64 {
    let mut trials = 0;
    for &[prefix, tested, recovery] in cases {
        let start = || {
            let mut team = Team::on(saboteur.open(setup), setup.clone());
            team.run(prefix);
            team
        };
        let mut unbroken = start();
        let before = unbroken.values();
        unbroken.run(tested);
        let trial = Trial { tested, recovery, before, after: unbroken.values() };
        drop(unbroken);
        for persists in [false, true] {
            let fails = |&skip: &u64| {
                println!("call {skip} of `{tested}` fails, persists: {persists}");
                trial.run(start(), saboteur, skip, persists)
            };
            let calls = (0..).take_while(fails).count() as u64;
            assert!(calls > 0, "`{tested}` makes no call");
            trials += calls;
        }
    }
    trials
}

struct Trial {
    tested: &'static str,
    recovery: &'static str,
    before: Values,
    after: Values,
}

impl Trial {
    /// Whether there was such a call.
    fn run(&self, mut team: Team, saboteur: &impl Saboteur, skip: u64, persists: bool) -> bool {
        let state = team.executors[0].machine().state().clone();
        let injected = saboteur.heal();
        saboteur.arm(&mut team);
        saboteur.fail(skip, persists);
        let mut attempts = lines(self.tested).map(|line| team.attempt(line));
        let outcomes = attempts.find(|all| all.iter().any(Result::is_err)).unwrap_or_default();
        let has_failed = saboteur.heal() > injected;
        let is_late = |it: &_| matches!(it, Err(Error::Device(DeviceError::Timeout { .. })));
        assert!(has_failed || outcomes.is_empty() || outcomes.iter().any(is_late), "{outcomes:?}");

        let is_done = |outcome: &Result<u64>| matches!(outcome, Ok(_) | Err(Error::Afterwards(_)));
        for outcome in outcomes.iter().filter(|outcome| !is_done(outcome)) {
            assert!(matches!(outcome, Err(Error::Device(_) | Error::Peer { .. })), "{outcome:?}");
        }
        for (key, bytes) in team.values() {
            let expected =
                if outcomes.get(key.0).is_none_or(is_done) { &self.after } else { &self.before };
            assert!(expected.get(&key) == Some(&bytes), "{key:?} is claimed valid: {outcomes:?}");
        }
        // Chunks that could not be unmapped go with the next transition, even a refused one.
        if team.executors.iter().any(|it| it.machine().part(ACTOR.part(Part::Weights)).is_split()) {
            let refusals = team.each(|_, it| it.run(Transition::Pause(ACTOR)));
            assert!(refusals.iter().all(Result::is_err));
        }
        assert_ledger_holds(&team);

        let lost_a_vote = saboteur.breaks_groups()
            || outcomes.iter().any(|outcome| {
                use DeviceError::{GroupBroken, Injected};
                matches!(
                    outcome,
                    Err(Error::Device(Injected { call: "exchange", .. } | GroupBroken { .. }))
                )
            });
        // A rank that is already in trouble reports that, and not the vote that it then misses.
        if lost_a_vote || persists {
            saboteur.regroup(&mut team);
        }
        match outcomes.iter().filter(|outcome| is_done(outcome)).count() {
            done if done == outcomes.len() => assert!(team.values() == self.after),
            0 => {
                if self.recovery.is_empty() {
                    assert!(team.executors.iter().all(|it| *it.machine().state() == state));
                }
                // What is still in flight may have failed too, and `wait` then says so.
                team.attempt("wait");
                team.run(if self.recovery.is_empty() { self.tested } else { self.recovery });
                assert!(team.values() == self.after, "the retry after {outcomes:?}");
                assert_ledger_holds(&team);
            }
            // No protocol can tell a rank that the last vote was lost on another. It is noticed.
            _ => {
                assert!(lost_a_vote, "{outcomes:?}");
                assert!(team.errors("trim").iter().all(|it| it.starts_with("ranks-diverge")));
            }
        }

        let cards: Vec<_> = team.executors.iter().map(|it| it.card().clone()).collect();
        drop(team);
        assert!(cards.iter().all(|card| card.used() + card.pinned() == Bytes::ZERO));
        has_failed
    }
}

fn assert_ledger_holds(team: &Team) {
    for executor in &team.executors {
        assert_eq!(executor.card().used(), executor.machine().gpu_bytes(PoolId(0)));
    }
}

fn victim(rank: usize) -> Victim {
    Victim(rank, Faults::default())
}

#[test]
fn in_moves() {
    for rank in [0, 1] {
        sweep(&victim(rank), &job(2, 2, false), MOVES);
    }
}

#[test]
fn in_moves_of_chunks() {
    sweep(&victim(1), &in_chunks(2, Bytes(4096)), CHUNKS);
}

#[test]
fn in_moves_of_chunks_by_the_driver() {
    Double::cards(1).run(|driver| {
        let setup = in_chunks(1, Bytes::mib(2));
        drop(driver.open(&setup));
        let handles = driver.handles();
        sweep(driver, &setup, &[CHUNKS[0], CHUNKS[5]]);
        assert_eq!((driver.handles(), driver.used(0)), (handles, Bytes::ZERO));
    });
}

/// Fails each call of an offload whose memory an onload takes over, and of that onload.
fn sweep_takeover(saboteur: &impl Saboteur, setup: &Setup, [prefix, offload]: [&str; 2]) {
    let parse = |text| setup.names.parse(text).unwrap();
    let [offload, onload] = [offload, "onload ref"].map(parse);
    let start = || {
        let mut team = Team::on(saboteur.open(setup), setup.clone());
        team.run(&format!("load ref by=shard; {prefix}"));
        team
    };
    let hand_over = |team: &mut Team| {
        let is_ok = |all: Vec<Result<()>>| all.iter().all(Result::is_ok);
        is_ok(team.each(|_, it| it.run_before(offload, onload)))
            && is_ok(team.each(|_, it| it.run(onload)))
    };
    let mut unbroken = start();
    assert!(hand_over(&mut unbroken));
    let expected = unbroken.values();
    drop(unbroken);
    for persists in [false, true] {
        let has_such_call = |&skip: &u64| {
            let mut team = start();
            let injected = saboteur.heal();
            saboteur.fail(skip, persists);
            let is_done = hand_over(&mut team) || persists && hand_over(&mut team);
            let has_failed = saboteur.heal() > injected;
            assert!(is_done || has_failed);
            // A vote that one rank alone has missed leaves them apart, which `Trial` tests.
            let state = team.executors[0].machine().state().clone();
            if team.executors.iter().all(|it| *it.machine().state() == state) {
                saboteur.regroup(&mut team);
                assert!(hand_over(&mut team), "call {skip}, persists: {persists}");
                assert!(team.values() == expected, "call {skip}, persists: {persists}");
                assert_ledger_holds(&team);
            }
            has_failed
        };
        assert!((0..).take_while(has_such_call).count() > 10);
    }
}

#[test]
fn in_a_takeover() {
    for case in
        [[INIT, "offload actor"], [INIT, "offload actor chunks=3"], [SPLIT, "offload actor"]]
    {
        sweep_takeover(&victim(1), &with_reference(in_chunks(2, Bytes(4096))), case);
    }
    let case = [PARTLY_COPIED, "offload actor chunks=3"];
    sweep_takeover(&victim(0), &with_reference(in_chunks(1, Bytes(4096))), case);
}

#[test]
fn in_a_takeover_by_the_driver() {
    Double::cards(1).run(|driver| {
        let setup = with_reference(in_chunks(1, Bytes::mib(2)));
        sweep_takeover(driver, &setup, ["load actor; shard actor", "offload actor chunks=2"]);
        assert_eq!((driver.races(), driver.used(0)), (0, Bytes::ZERO));
    });
}

#[test]
fn in_an_engine() {
    sweep(&victim(1), &job(2, 2, false), ENGINE);
}

#[test]
fn in_training() {
    sweep(&victim(0), &job(2, 2, false), TRAINING);
}

#[test]
fn in_saves() {
    sweep(&victim(0), &job(2, 2, false), SAVING);
}

#[test]
fn in_training_that_is_streamed() {
    sweep(&victim(1), &job(2, 2, true), &[TRAINING[0], TRAINING[1], TRAINING[3], TRAINING[4]]);
}

#[test]
fn in_merges_and_reloads() {
    let config = r#"{ "model_type": "gpt2", "vocab_size": 5, "n_embd": 4, "n_layer": 1,
        "n_head": 2, "n_positions": 3 }"#;
    let model = shardlock_model::Architecture::from_config(config).unwrap();
    let setup = adapted(2, &model, sharded(2), sharded(2));
    sweep(&victim(1), &setup, ADAPTED);
}

#[test]
fn in_a_reduction_over_replicas() {
    sweep(&victim(3), &job(4, 2, false), &TRAINING[1..2]);
}

#[test]
fn in_the_driver() {
    Double::cards(1).run(|driver| {
        // The driver's context outlives every device.
        drop(driver.open(&job(1, 1, false)));
        let handles = driver.handles();
        let moves = [MOVES[0], MOVES[2], MOVES[4], MOVES[5], MOVES[7], MOVES[8], MOVES[9]];
        let trials = sweep(driver, &job(1, 1, false), &[&moves, ENGINE, TRAINING, SAVING].concat());
        assert!(trials > 200, "{trials}");
        assert_eq!((driver.handles(), driver.used(0)), (handles, Bytes::ZERO));
    });
}

fn sweep_nccl(function: &'static str, shards: u32, case: Case) {
    Double::cards(2).run(|driver| {
        sweep(&Fabric(driver, function), &job(2, shards, false), &[case]);
        assert_eq!([driver.used(0), driver.used(1)], [Bytes::ZERO; 2]);
    });
}

#[test]
fn in_the_broadcasts_of_nccl() {
    sweep_nccl("ncclBroadcast", 2, MOVES[2]);
}

#[test]
fn in_the_gathers_of_nccl() {
    sweep_nccl("ncclAllGather", 2, ENGINE[3]);
}

#[test]
fn in_the_scatters_of_nccl() {
    sweep_nccl("ncclReduceScatter", 2, TRAINING[2]);
}

#[test]
fn in_the_reductions_of_nccl() {
    sweep_nccl("ncclAllReduce", 1, TRAINING[1]);
}

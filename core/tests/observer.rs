//! A job that changes as it runs, and transitions that happen against the rules.
#![cfg(test)]

use shardlock_core::journal::{self, Record, Replay};
use shardlock_core::*;

const ACTOR: ModelId = ModelId(0);
const CARD: PoolId = PoolId(0);

fn job(shards: u32, weights_gib: &[u64]) -> Spec {
    let mut spec = Spec::colocated(Pool::new(2, Bytes::gib(10)));
    for &gib in weights_gib {
        let sizes = Sizes::frozen(Size::split(Bytes::gib(gib), shards));
        spec.add(ModelSpec::new(Role::Actor, shards, sizes)).unwrap();
    }
    spec
}

fn loaded(spec: Spec) -> Machine {
    let mut machine = Machine::new(spec).unwrap();
    machine.apply(Transition::load(ACTOR)).unwrap();
    machine
}

#[test]
fn a_revision_recounts_what_is_held_and_adds_models_on_meta() {
    let mut machine = loaded(job(1, &[4]));
    machine.apply(Transition::onload(ACTOR)).unwrap();
    machine.revise(job(1, &[6, 3])).unwrap();
    assert_eq!(machine.gpu_bytes(CARD), Bytes::gib(6));
    assert_eq!(machine.part(ModelId(1).part(Part::Weights)).placement(), Placement::Meta);
}

#[test]
fn a_refused_revision_changes_nothing() {
    let mut machine = loaded(job(1, &[4]));
    let ticket = machine.begin(Transition::onload(ACTOR)).unwrap();
    assert_eq!(machine.revise(job(1, &[5])), Err(ReviseError::TicketOpen));
    machine.commit(ticket, Observed::Nothing).unwrap();

    let before = machine.clone();
    assert!(matches!(machine.revise(job(2, &[4])), Err(ReviseError::State(_))));
    assert!(matches!(machine.revise(job(1, &[])), Err(ReviseError::State(_))));
    assert!(matches!(machine.revise(job(0, &[4])), Err(ReviseError::Spec(_))));
    assert_eq!(machine, before);
}

#[test]
fn a_witnessed_breach_counts_only_if_a_state_can_express_it() {
    for (spec, rule, held) in [
        (job(1, &[11]), Rule::GpuOverBudget, Bytes::gib(11)),
        (job(2, &[4]), Rule::UnshardedReload, Bytes::ZERO),
    ] {
        let mut machine = loaded(spec);
        assert_eq!(machine.witness(Transition::onload(ACTOR)).unwrap_err().rule, rule);
        assert_eq!(machine.gpu_bytes(CARD), held);
        assert_eq!(machine.begin(Transition::Trim).unwrap().serial(), 2);
    }
}

#[test]
fn a_journal_replays_revisions_and_breaches() {
    let mut machine = loaded(job(1, &[4]));
    let mut names = Names::default();
    let mut buffer = [0; SNAPSHOT_BYTES_MAX];
    let mut bytes = journal::open(&machine, &names, &mut buffer).unwrap().to_vec();
    let opened = bytes.len();

    machine.revise(job(1, &[11])).unwrap();
    names.add_model("actor").unwrap();
    bytes.extend(journal::revision(&machine, &names, &mut buffer).unwrap());
    let breach = machine.witness(Transition::onload(ACTOR)).unwrap_err();
    bytes.extend(Record::Witness(Transition::onload(ACTOR)).encode(&mut buffer).unwrap());

    let torn = Replay::new(&bytes[..opened + 20]).unwrap().next();
    assert_eq!(torn, Some(Err(DecodeError::Truncated { at: opened })));
    let mut replay = Replay::new(&bytes).unwrap();
    let met: Vec<_> = replay.by_ref().map(|replayed| replayed.unwrap().violation).collect();
    assert_eq!(met, [None, Some(breach)]);
    assert_eq!((replay.machine(), replay.names()), (&machine, &names));
}

#[test]
fn a_forgotten_actor_leaves_the_ledger_and_its_engine_is_stale() {
    let mut spec = job(1, &[4]);
    spec.supplied_batches = true;
    let sizes = Sizes::engine(Size::split(Bytes::gib(1), 1), Bytes::gib(1));
    let engine = spec.add(ModelSpec::engine(ACTOR, 1, sizes)).unwrap();
    let mut machine = loaded(spec);
    let start = [Transition::onload(ACTOR), Transition::BuildOptimizer(ACTOR)];
    let training = [Transition::backward(ACTOR), Transition::Step(ACTOR)];
    let serving = [Transition::Start { engine, dummy: false }, Transition::sync(ACTOR, engine)];
    for transition in [start, training, serving].concat() {
        machine.apply(transition).unwrap();
    }
    assert!(machine.check(Transition::Generate(engine)).is_ok());

    machine.forget(ACTOR).unwrap();
    assert_eq!(machine.gpu_bytes(CARD), Bytes::gib(2));
    machine.apply(Transition::load(ACTOR)).unwrap();
    assert_eq!(machine.check(Transition::Generate(engine)).unwrap_err().rule, Rule::StaleRollout);
}

//! Holds what a machine says against the reference model.

use std::fmt::Debug;

use shardlock_core::{CardCopy, Contents, Effects, Facts, HostCopy, Machine, Pending, PoolId};
use shardlock_core::{Rule, Violation, Vote};

use crate::reference::{
    Attempt, Harm, ReferenceModel, Rows, Slot, Transfer, Value, left_by, narrow,
};

/// How the two differ, in words.
pub(crate) type Audit = Result<(), String>;

pub(crate) fn verdict(refusal: Option<&Violation>, harm: Option<Harm>) -> Audit {
    match (refusal, harm) {
        (None, None) => Ok(()),
        (None, Some(harm)) => Err(format!("it was accepted, and it {}", harm.what)),
        (Some(refusal), None) => Err(format!("it does no harm, and was refused as {refusal}")),
        (Some(refusal), Some(harm)) if harm.rule.is_none_or(|rule| rule == refusal.rule) => Ok(()),
        (Some(refusal), Some(harm)) => {
            Err(format!("it {}, and was refused as {refusal}", harm.what))
        }
    }
}

/// A rank that votes one way and then begins another leaves the others in a collective.
pub(crate) fn vote(vote: Vote, refusal: Option<Rule>) -> Audit {
    let voted = match Vote::tally([vote]) {
        Err(Violation { facts: Facts::Rank { refused, .. }, .. }) => refused,
        _ => None,
    };
    if voted == refusal {
        Ok(())
    } else {
        Err(format!("its vote refused for {voted:?}, and `begin` for {refusal:?}"))
    }
}

pub(crate) fn peaks(
    reference: &ReferenceModel,
    attempt: &Attempt,
    effects: &Effects,
    leaked_in: impl Fn(PoolId) -> u128,
) -> Audit {
    for (pool, _) in reference.spec.each_pool() {
        let peak = attempt.gpu_peaks[pool.index()] + leaked_in(pool);
        same(("the GPU peak of", pool), effects.gpu_peak(pool), narrow(peak))?;
    }
    same("the host peak", effects.host_peak(), narrow(attempt.host_peak))
}

pub(crate) fn state(
    reference: &ReferenceModel,
    machine: &Machine,
    leaked_in: impl Fn(PoolId) -> u128,
) -> Audit {
    let held = reference.in_use();
    for (id, slot) in reference.slots() {
        let part = machine.part(id);
        same(id, (part.card, part.host, part.contents, part.pending), described(slot))?;
        let model = &reference.spec.models[id.model.index()];
        let pool = &reference.spec.pools[model.pool.index()];
        let head =
            |chunks| if chunks == 0 { 0 } else { left_by(model.size(id.part).shard, pool, chunks) };
        same(("what chunks leave on the GPU of", id), head(part.absent_chunks), slot.left_on_gpu)?;
        same(("what the host lacks of", id), head(part.host_chunks), slot.not_on_host)?;
    }
    for (id, pool) in reference.spec.each_pool() {
        let gpu = reference.on_gpu(&held, id) + leaked_in(id);
        same(("a GPU of", id), machine.gpu_bytes(id), narrow(gpu))?;
        let host = reference.on_node(&held, pool.node);
        same(("a node of", id), machine.host_bytes(id), narrow(host))?;
    }
    Ok(())
}

/// A slot in a machine's words.
fn described(slot: &Slot) -> (Option<CardCopy>, Option<HostCopy>, Contents, Option<Pending>) {
    let gpu = slot.gpu.map(|buffer| match buffer.rows {
        Rows::Own if slot.is_gathered => CardCopy::Gathered,
        Rows::Own => CardCopy::Shard,
        Rows::All | Rows::AllOnFirst => CardCopy::Whole,
    });
    let host = slot.host.map(|buffer| match buffer.rows {
        Rows::Own => HostCopy::Shard,
        Rows::All => HostCopy::Whole,
        Rows::AllOnFirst => HostCopy::WholePerGroup,
    });
    let contents = match slot.value() {
        Value::Garbage => Contents::Undefined,
        Value::Source => Contents::Source,
        Value::Written(_) if slot.is_only_copy() => Contents::Trained,
        Value::Written(_) => Contents::Copied,
    };
    let pending = slot.transfer.map(|transfer| match transfer {
        Transfer::Up { keeps_host } => Pending::Onload { keep_host: keeps_host },
        Transfer::Down => Pending::Offload,
        Transfer::Save => Pending::Save,
        Transfer::Generation => Pending::Generate,
    });
    (gpu, host, contents, pending)
}

fn same<T: PartialEq + Debug>(what: impl Debug, said: T, found: T) -> Audit {
    if said == found {
        Ok(())
    } else {
        Err(format!("{what:?} is {said:?} by the machine and {found:?} by the reference model"))
    }
}

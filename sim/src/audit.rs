//! Holds what a machine says against the account.

use std::fmt::Debug;

use shardlock_core::{CardCopy, Contents, Effects, HostCopy, Pending, Violation};

use crate::account::{Account, Attempt, Flight, Harm, Rows, Slot, Value, narrow};
use crate::rank::Rank;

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

pub(crate) fn peaks(account: &Account, rank: &Rank, attempt: &Attempt, effects: &Effects) -> Audit {
    for (pool, _) in account.spec.each_pool() {
        let peak = attempt.card_peaks[pool.index()] + rank.leaked_in(pool);
        same(("the GPU peak of", pool), effects.gpu_peak(pool), narrow(peak))?;
    }
    same("the host peak", effects.host_peak(), narrow(attempt.host_peak))
}

pub(crate) fn state(account: &Account, rank: &Rank) -> Audit {
    let (machine, held) = (&rank.machine, account.in_use());
    for (id, slot) in account.slots() {
        let part = machine.part(id);
        same(id, (part.card, part.host, part.contents, part.pending), described(slot))?;
    }
    for (id, pool) in account.spec.each_pool() {
        let card = account.on_card(&held, id) + rank.leaked_in(id);
        same(("a GPU of", id), machine.gpu_bytes(id), narrow(card))?;
        let host = account.on_node(&held, pool.node);
        same(("a node of", id), machine.host_bytes(id), narrow(host))?;
    }
    Ok(())
}

/// A slot in a machine's words.
fn described(slot: &Slot) -> (Option<CardCopy>, Option<HostCopy>, Contents, Option<Pending>) {
    let card = slot.card.map(|buffer| match buffer.rows {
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
    let pending = slot.flight.map(|flight| match flight {
        Flight::Up { keeps_host } => Pending::Onload { keep_host: keeps_host },
        Flight::Down => Pending::Offload,
        Flight::Save => Pending::Save,
    });
    (card, host, contents, pending)
}

fn same<T: PartialEq + Debug>(what: impl Debug, said: T, found: T) -> Audit {
    match said == found {
        true => Ok(()),
        false => Err(format!("{what:?} is {said:?} by the machine and {found:?} by the account")),
    }
}

//! Tests and times this machine's GPUs, or the host backend where there are none.

mod rates;
mod report;

use std::time::Duration;

use shardlock_core::Bytes;

pub use self::report::{Rate, Report, Section};
use crate::collectives::{Nccl, NcclId};
use crate::conformance::{CAPACITY_MIN, Outcome, check_card, check_group};
use crate::device::cuda::driver::Driver;
use crate::device::{Backend, Card, CudaDevice, Result};
use crate::ranks::{Choice, Rank, Selection, Transport, on_threads};

/// A sample large enough that no cache holds it and the cost of a call vanishes.
pub const SAMPLE: Bytes = Bytes::mib(256);

/// A group that hangs costs this much once, and then fails at once.
const TIMEOUT: Duration = Duration::from_secs(45);

/// Runs the conformance checks on every card and between them, and times each kind of work on a
/// `sample` of memory. It takes seconds for each card, and twice the sample of its memory.
///
/// What fails is in the report; the only error is a `choice` that this machine cannot serve.
pub fn examine(choice: Choice, sample: Bytes) -> Result<Report> {
    let sample = sample.max(Bytes::mib(1));
    let alone = Selection::new(choice, 1, Bytes::ZERO)?;
    let driver = (alone.backend == Backend::Cuda).then(Driver::get).transpose()?;
    let (choice, cards) = driver.map_or((Choice::Host, 1), |driver| (Choice::Cuda, driver.cards));
    let capacity = CAPACITY_MIN + sample * 2;

    let open = |ordinal| match alone.backend {
        Backend::Cuda => CudaDevice::open(ordinal).map(|device| Card::new(device, capacity)),
        Backend::Host => Ok(Card::host(capacity)),
    };
    let cards_found = (0..cards).map(|ordinal| examine_card(ordinal, open(ordinal), sample));
    let cards_found = cards_found.collect();

    let together = Selection::new(choice, cards.max(2), Bytes::ZERO)?;
    let title = format!("{} ranks, {}", together.ranks, together.transport);
    let mut groups = vec![examine_group(title, together.open(capacity, TIMEOUT), sample)];
    let nccl = driver.map(|_| Nccl::version());
    if together.transport != Transport::Nccl && matches!(nccl, Some(Ok(_))) {
        let rank = NcclId::generate().and_then(|id| Rank::join(id, 0, 1, 0, capacity, TIMEOUT));
        groups.push(examine_group("1 rank, NCCL".to_owned(), rank.map(|it| vec![it]), sample));
    }
    Ok(Report {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        backend: alone.backend,
        reason: alone.reason,
        double: alone.double,
        cuda: driver.map(|driver| driver.version.clone()),
        nccl: nccl.map(|version| version.unwrap_or_else(|error| error.to_string())),
        sample_bytes: sample,
        cards: cards_found,
        groups,
    })
}

fn examine_card(ordinal: usize, card: Result<Card>, sample: Bytes) -> Section {
    let mut title = format!("card {ordinal}");
    let card = match card {
        Ok(card) => card,
        Err(error) => return section(title, Vec::new(), Err(error)),
    };
    title += &format!(": {}", card.description().name);
    title.extend(card.description().memory.map(|memory| format!(", {memory}")));
    section(title, check_card(&card), rates::of_card(&card, sample))
}

fn examine_group(title: String, ranks: Result<Vec<Rank>>, sample: Bytes) -> Section {
    let examine = |Rank { card, mut group }| {
        Ok((check_group(&card, &mut *group), rates::of_group(&card, &mut *group, sample)))
    };
    let first_failures = |(ours, our_rates): (Vec<Outcome>, Result<_>), (theirs, their_rates)| {
        let worse =
            |(ours, theirs): (Outcome, _)| if ours.failure.is_some() { ours } else { theirs };
        (ours.into_iter().zip(theirs).map(worse).collect(), our_rates.and(their_rates))
    };
    let (checks, rates) = match ranks.and_then(|ranks| on_threads(ranks, examine)) {
        Ok(found) => {
            found.into_iter().reduce(first_failures).unwrap_or((Vec::new(), Ok(Vec::new())))
        }
        Err(error) => (Vec::new(), Err(error)),
    };
    section(title, checks, rates)
}

fn section(title: String, mut checks: Vec<Outcome>, rates: Result<Vec<Rate>>) -> Section {
    let failure = rates.as_ref().err().map(ToString::to_string);
    checks.push(Outcome { name: "it opens, and runs the timed work".to_owned(), failure });
    Section { title, checks, rates: rates.unwrap_or_default() }
}

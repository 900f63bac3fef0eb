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
use crate::ranks::{Choice, Place, Rank, Selection, Transport};
use crate::threads::on_threads;

/// A sample large enough that no cache holds it and the cost of a call vanishes.
pub const SAMPLE: Bytes = Bytes::mib(256);

/// A group that hangs costs this much once, and then fails at once.
const TIMEOUT: Duration = Duration::from_secs(45);

/// Runs the conformance checks on every GPU and between them, and times each kind of work on a
/// `sample` of memory. It takes seconds for each GPU, and twice the sample of its memory.
///
/// What fails is in the report; the only error is a `choice` that this machine cannot serve.
pub fn examine(choice: Choice, sample: Bytes) -> Result<Report> {
    let (mut report, capacity) = blank_report(choice, sample)?;
    let sample = report.sample_bytes;
    let together = if report.backend == Backend::Cuda {
        let cards = Driver::get()?.cards;
        let open = |ordinal| CudaDevice::open(ordinal).map(|device| Card::new(device, capacity));
        report.cards.extend((0..cards).map(|ordinal| examine_card(ordinal, open(ordinal), sample)));
        Selection::new(Choice::Cuda, cards.max(2), Bytes::ZERO)
    } else {
        report.cards.push(examine_card(0, Ok(Card::host(capacity)), sample));
        Selection::new(Choice::Host, 2, Bytes::ZERO)
    };
    let title = together.as_ref().map(|it| format!("{} ranks, {}", it.ranks, it.transport));
    let is_on_nccl = together.as_ref().is_ok_and(|it| it.transport == Transport::Nccl);
    let title = title.unwrap_or_else(|_| "all ranks".to_owned());
    let ranks = together.and_then(|together| together.open(capacity, TIMEOUT));
    report.groups.push(examine_group(title, ranks, sample));
    if report.backend == Backend::Cuda && !is_on_nccl && Nccl::version().is_ok() {
        let rank = NcclId::generate().and_then(|id| Rank::join(id, 0, 1, 0, capacity, TIMEOUT));
        report.groups.push(examine_group("1 rank, NCCL".into(), rank.map(|it| vec![it]), sample));
    }
    Ok(report)
}

/// The same for one process of a launch: its own GPU, and NCCL between all the processes, each of
/// which calls this. Not being able to join them is an error.
pub fn examine_launch(place: &Place, sample: Bytes) -> Result<Report> {
    let (mut report, capacity) = blank_report(Choice::Cuda, sample)?;
    let rank = Rank::launched(place, capacity, TIMEOUT)?;
    let sample = report.sample_bytes;
    let card = rank.card.clone();
    let title = format!("rank {} of {} processes, NCCL", place.rank, place.size);
    report.groups.push(examine_group(title, Ok(vec![rank]), sample));
    report.cards.push(examine_card(card.description().ordinal, Ok(card), sample));
    Ok(report)
}

/// A report with no sections yet, and the capacity that its GPUs need.
fn blank_report(choice: Choice, sample: Bytes) -> Result<(Report, Bytes)> {
    // Under a launcher GPU 0 is another rank's, so CUDA by choice opens no GPU here.
    let (backend, reason) = match choice {
        Choice::Cuda => (Backend::Cuda, "it was asked for".to_owned()),
        _ => Selection::new(choice, 1, Bytes::ZERO).map(|it| (it.backend, it.reason))?,
    };
    let driver = (backend == Backend::Cuda).then(Driver::get).transpose()?;
    let sample_bytes = sample.max(Bytes::mib(1));
    let report = Report {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        backend,
        reason,
        double: driver.and_then(|driver| driver.double.clone()),
        cuda: driver.map(|driver| driver.version.clone()),
        nccl: driver.map(|_| Nccl::version().unwrap_or_else(|error| error.to_string())),
        sample_bytes,
        cards: Vec::new(),
        groups: Vec::new(),
    };
    Ok((report, CAPACITY_MIN + sample_bytes * 2))
}

fn examine_card(ordinal: usize, card: Result<Card>, sample: Bytes) -> Section {
    let mut title = format!("GPU {ordinal}");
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

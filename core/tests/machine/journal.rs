//! Journals and snapshots, whole and damaged.

use shardlock_core::journal::{self, RECORD_BYTES_MAX, Record, Replay};
use shardlock_core::*;
use shardlock_simulator::{ChoiceSource, swarm::TransitionGenerator};

use crate::support::*;

const HEADER_BYTES: usize = 6;

/// A journal, with the machine that each of its frames ends at and the offset of that end.
fn recorded() -> (Vec<u8>, Vec<(usize, Machine)>) {
    let mut job = Job::with(|spec| spec.models.truncate(1));
    job.names = Names::default();
    job.names.add_model("actor").unwrap();
    let opening =
        journal::open(&job.machine, &job.names, &mut [0; SNAPSHOT_BYTES_MAX]).map(<[u8]>::to_vec);
    let mut bytes = opening.unwrap();
    let mut ends = vec![(bytes.len(), job.machine.clone())];
    let mut append = |record: Record, machine: &Machine| {
        bytes.extend(record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap());
        ends.push((bytes.len(), machine.clone()));
    };
    for text in INIT.split(';').chain(TRAIN.split(';')) {
        let ticket = job.begin(text);
        append(Record::Begin(job.parse(text)), &job.machine);
        let record = Record::Commit { ticket: ticket.serial(), observed: Observed::Nothing };
        job.machine.commit(ticket, Observed::Nothing).unwrap();
        append(record, &job.machine);
    }
    (bytes, ends)
}

fn replayed(bytes: &[u8]) -> Result<(Machine, Option<DecodeError>), DecodeError> {
    let mut replay = Replay::new(bytes)?;
    let end = replay.by_ref().find_map(Result::err);
    assert_eq!(replay.next(), None, "nothing follows the error");
    Ok((replay.machine().clone(), end))
}

/// Makes the checksum of a file with one frame good again.
fn reseal(bytes: &mut [u8]) {
    let (covered, checksum) = bytes[HEADER_BYTES..].split_last_chunk_mut().unwrap();
    *checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(covered).to_le_bytes();
}

#[test]
fn a_journal_torn_anywhere_yields_its_whole_records_and_says_where_they_end() {
    let (bytes, ends) = recorded();
    for length in 0..=bytes.len() {
        match ends.iter().rfind(|(end, _)| *end <= length) {
            Some((at, machine)) => {
                let end = (*at < length).then_some(DecodeError::Truncated { at: *at });
                assert_eq!(replayed(&bytes[..length]), Ok((machine.clone(), end)), "{length}");
            }
            None => assert!(Replay::new(&bytes[..length]).is_err(), "{length}"),
        }
    }
}

#[test]
fn a_journal_with_any_bit_flipped_yields_the_records_before_it() {
    let (bytes, ends) = recorded();
    // The opening is a snapshot, which has its own test.
    for bit in ends[0].0 * 8..bytes.len() * 8 {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let &(at, ref machine) = ends.iter().rfind(|(end, _)| *end <= bit / 8).unwrap();
        let (found, end) = replayed(&damaged).unwrap();
        assert_eq!(&found, machine, "bit {bit}");
        // A length that has grown reads as a frame that was cut short.
        let allowed = [DecodeError::Corrupt { at }, DecodeError::Truncated { at }];
        assert!(allowed.contains(&end.unwrap()), "bit {bit}: {end:?}");
    }
}

#[test]
fn recovery_from_a_torn_commit_leaves_what_was_being_written_undefined() {
    let (bytes, _) = recorded();
    let contents =
        |bytes| Replay::new(bytes).unwrap().recover().part(ACTOR.part(Part::Weights)).contents;
    assert_eq!(contents(&bytes), Contents::Trained);
    assert_eq!(contents(&bytes[..bytes.len() - 1]), Contents::Undefined);
}

#[test]
fn a_record_that_could_not_have_happened_ends_the_journal() {
    let (bytes, _) = recorded();
    for (record, reason) in [
        (Record::Begin(Transition::Step(ModelId(1))), "no machine could have begun it"),
        (
            Record::Begin(Transition::Start { engine: ACTOR, dummy: true }),
            "no machine could have begun it",
        ),
        (Record::Fail { ticket: 0 }, "its ticket is not open"),
    ] {
        let forged = [&bytes, record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap()].concat();
        let invalid = DecodeError::Invalid { at: bytes.len(), reason };
        assert_eq!(replayed(&forged).unwrap().1, Some(invalid));
    }
}

/// As when a later release has a rule that the one which wrote the journal had not.
#[test]
fn a_recorded_transition_that_breaks_a_rule_is_reported_and_counts() {
    let (mut bytes, ends) = recorded();
    let ticket = ends.last().unwrap().1.clone().begin(Transition::Trim).unwrap().serial();
    for record in [
        Record::Begin(Transition::Discard(ACTOR.into())),
        Record::Commit { ticket, observed: Observed::Nothing },
        Record::Begin(Transition::load(ACTOR)),
    ] {
        bytes.extend(record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap());
    }
    let added = Replay::new(&bytes).unwrap().skip(ends.len() - 1);
    let broken: Vec<_> = added.map(|it| it.unwrap().violation.map(|it| it.rule)).collect();
    assert_eq!(broken, [Some(Rule::LostUpdate), Some(Rule::LostUpdate), None]);
}

#[test]
fn whatever_a_journal_says_was_done_leaves_a_machine_that_can_be_stored() {
    let job = Job::new();
    let mut breaches = 0;
    let opening =
        journal::open(&job.machine, &job.names, &mut [0; SNAPSHOT_BYTES_MAX]).unwrap().to_vec();
    for seed in 0..60 {
        let mut choices = ChoiceSource::seeded(seed);
        let mut orders = TransitionGenerator::new(&mut choices);
        let mut bytes = opening.clone();
        let mut machine = job.machine.clone();
        let mut open = Vec::new();
        let mut begun = 0;
        for _ in 0..120 {
            let record = match choices.among(open.iter().copied()).filter(|_| choices.one_in(2)) {
                Some(ticket) if choices.one_in(6) => Record::Fail { ticket },
                Some(ticket) => Record::Commit { ticket, observed: Observed::Nothing },
                None => Record::Begin(orders.next(&machine, &mut choices)),
            };
            let longer = [&bytes, record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap()].concat();
            let mut replay = Replay::new(&longer).unwrap();
            let Some(Ok(last)) = replay.by_ref().last() else { continue };
            match record {
                Record::Fail { ticket } | Record::Commit { ticket, .. } => {
                    open.retain(|&it| it != ticket)
                }
                _ => {
                    open.push(begun);
                    begun += 1;
                }
            }
            breaches += u32::from(last.violation.is_some());
            machine = replay.machine().clone();
            let snapshot = Job { machine: machine.clone(), ..job.clone() }.snapshot();
            let restored = Machine::restore(&snapshot).map(|(machine, _)| machine);
            assert_eq!(restored, Ok(replay.recover()), "seed {seed}, {record:?}");
            bytes = longer;
        }
    }
    assert!(breaches > 200, "{breaches}");
}

#[test]
fn a_stored_name_that_could_not_have_been_given_is_refused() {
    let mut forged = Job::new().snapshot();
    let at = forged.windows(5).position(|bytes| bytes == b"actor").unwrap();
    forged[at] = b'\x1b';
    reseal(&mut forged);
    let refusal = Machine::restore(&forged).unwrap_err().to_string();
    let expected = format!("the record at byte {HEADER_BYTES} is invalid: it does not decode");
    assert!(refusal.starts_with(&expected), "{refusal}");
}

#[test]
fn a_snapshot_restores_the_machine_and_any_damage_is_refused() {
    let mut job = Job::with(|spec| spec.models.truncate(1));
    let bytes = job.run(INIT).run(TRAIN).snapshot();
    assert_eq!(Machine::restore(&bytes), Ok((job.machine, job.names)));
    for at in 0..bytes.len() {
        assert!(Machine::restore(&bytes[..at]).is_err(), "cut at {at}");
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        assert!(Machine::restore(&damaged).is_err(), "flipped in {at}");
    }
    let followed = DecodeError::Invalid { at: bytes.len(), reason: "bytes follow the snapshot" };
    assert_eq!(Machine::restore(&[&bytes[..], &[0]].concat()).unwrap_err(), followed);
}

#[test]
fn another_kind_of_file_is_named() {
    let snapshot = Job::new().snapshot();
    assert_eq!(Replay::new(&snapshot).unwrap_err(), DecodeError::WrongKind { expected: "journal" });
}

/// The state of one job is spliced onto the spec of another, which is as long, and sealed again.
#[test]
fn a_state_that_breaks_an_invariant_is_refused_under_a_good_checksum() {
    type Case = (&'static str, fn(&mut Spec), &'static str);
    let cases: [Case; 2] = [
        (
            "load solo; onload solo",
            |spec| spec.models[6].shards = 2,
            "an unsharded model is on a GPU",
        ),
        (INIT, |spec| spec.models[0].streaming = Streaming::All, "a streamed part is on a GPU"),
    ];
    for (script, change, reason) in cases {
        let plain = Job::new().snapshot();
        let other = Job::with(change).snapshot();
        let at = plain.iter().zip(&other).position(|(a, b)| a != b).unwrap();
        let mut forged = Job::new().run(script).snapshot();
        forged[at] = other[at];
        reseal(&mut forged);
        assert_eq!(
            Machine::restore(&forged).unwrap_err(),
            DecodeError::Invalid { at: HEADER_BYTES, reason }
        );
    }
}

#[test]
fn the_longest_record_fits_its_buffer() {
    let observed = Observed::Card { pool: PoolId(255), before: Bytes::MAX, after: Bytes::MAX };
    let record = Record::Commit { ticket: u64::MAX, observed };
    let length = record.encode(&mut [0; RECORD_BYTES_MAX]).unwrap().len();
    assert_eq!(record.encode(&mut vec![0; length - 1]), Err(BufferFull));
}

#[test]
fn the_largest_job_fits_the_buffer_of_a_snapshot() {
    let most = Bytes(1 << 56);
    let size = Size { whole: most, shard: most };
    let cost = Cost { buffers: most, working: most };
    let name = |number: usize| format!("{number:0width$}", width = limits::NAME_BYTES_MAX);

    let mut model = ModelSpec::new(Role::Actor, 1, Sizes::trained(size, most, most));
    let Costs { reshape, forward, backward, clip, step, .. } = &mut model.costs;
    for slot in [reshape, forward, backward, clip, step] {
        *slot = cost;
    }
    let Costs { sync, sync_adapter, generate, checkpoint, .. } = &mut model.costs;
    for slot in [sync, sync_adapter, generate, checkpoint] {
        *slot = cost;
    }
    model.micro_batches = u32::MAX;
    model.forward_micro_batches = u32::MAX;
    model.adapters.extend([Adapter::new(Role::Reward, size); limits::ADAPTERS_MAX]);
    let division = Division { what: Divided::Heads, count: u32::MAX, among: u32::MAX };
    model.divisions.extend([division; limits::DIVISIONS_MAX]);

    let mut spec = Spec::default();
    let mut names = Names::default();
    spec.pools.extend([Pool::new(u32::MAX, most); limits::POOLS_MAX]);
    for number in 0..limits::MODELS_MAX {
        let id = spec.add(model.clone()).unwrap();
        names.add_model(&name(number)).unwrap();
        for number in 0..limits::ADAPTERS_MAX {
            names.add_adapter(id, &name(number)).unwrap();
        }
    }
    for number in 0..limits::CUSTOM_PHASES_MAX {
        // The last parts of a job are the last bits of a set.
        let parts = spec.parts().skip(spec.parts().count() - limits::CHANGES_MAX).collect();
        spec.phases.extend([CustomPhase::new(parts, parts)]);
        names.add_phase(&name(number)).unwrap();
    }

    let machine = Machine::new(spec).unwrap();
    let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
    let snapshot = machine.snapshot(&names, &mut buffer).unwrap();
    // Later each part has a state and two times of arrival, and each model a few counters.
    let growth = machine.spec().parts().count() * 24 + limits::MODELS_MAX * 96;
    assert!(snapshot.len() + growth <= SNAPSHOT_BYTES_MAX, "{} + {growth}", snapshot.len());
    assert_eq!(Machine::restore(snapshot), Ok((machine, names)));
}

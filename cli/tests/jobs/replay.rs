//! `replay`, on the journals of simulated runs.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use shardlock_core::journal::{self, Note, RECORD_BYTES_MAX, Record};
use shardlock_core::{Transition as T, *};
use shardlock_simulator::{Fault, Simulator};

use crate::{Job, PROGRAM, assert_says, bytes, report};

const ACTOR: ModelId = ModelId(0);

/// Three ranks at the start of step 2. The GPU has no room for a gather.
fn trained() -> Simulator {
    let mut spec = Spec::colocated(Pool::new(3, Bytes(50)));
    let mut names = Names::default();
    let sizes = Sizes::trained(Size::split(Bytes(30), 3), Bytes::ZERO, Bytes(20));
    spec.add(ModelSpec::new(Role::Actor, 3, sizes)).unwrap();
    spec.supplied_batches = true;
    names.add_model("<actor>").unwrap();
    let mut job = Simulator::new(spec, names, 0).unwrap();
    job.run_each(|_| [T::load(ACTOR), T::Shard(ACTOR), T::BuildOptimizer(ACTOR)]).unwrap();
    job.mark_step(1);
    job.run_each(|_| [T::backward(ACTOR), T::Step(ACTOR), T::offload(ACTOR), T::onload(ACTOR)])
        .unwrap();
    job.mark_step(2);
    job
}

struct Journals(Job);

impl Journals {
    fn of(job: &Simulator) -> Self {
        let folder = Job::new("");
        for rank in 0..job.ranks() {
            fs::write(folder.path(&format!("{rank}.journal")), job.journal(rank).unwrap()).unwrap();
        }
        Self(folder)
    }

    fn run(&self, arguments: &str) -> Output {
        Command::new(PROGRAM)
            .arg("replay")
            .args(arguments.split(' '))
            .current_dir(&self.0.0)
            .output()
            .unwrap()
    }

    fn json(&self) -> Value {
        report(&self.run("0.journal 1.journal 2.journal --json"))
    }

    fn edit(&self, rank: u32, change: impl FnOnce(&mut Vec<u8>)) {
        let path = self.0.path(&format!("{rank}.journal"));
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
}

fn text(output: Output) -> String {
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_sound_run_is_reported_with_its_memory() {
    let journals = Journals::of(&trained());
    let report = journals.json();
    assert_eq!((&report["verdict"], &report["divergence"]), (&json!("ok"), &Value::Null));
    assert_eq!(["gpu_peak_bytes", "moved_bytes_per_step"].map(|f| bytes(&report, f)), [30, 20]);
    assert_says(
        &text(journals.run(".")),
        &["actor update", "7 transitions, on which 3 ranks agree"],
    );
}

#[test]
fn a_refusal_is_found_again_with_who_held_the_memory() {
    let mut job = trained();
    job.run(T::Gather(ACTOR)).unwrap_err();
    let journals = Journals::of(&job);
    let report = journals.json();
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&finding["rule"], &finding["step"]), (&json!("gpu-over-budget"), &json!(2)));
    assert_eq!(finding["holders"][1]["since"], json!({ "transition": "step <actor>", "step": 1 }));

    journals.run(". --html page.html");
    let page = fs::read_to_string(journals.0.path("page.html")).unwrap();
    assert_says(&page, &["gpu-over-budget", "class=\"refused\"", "gather &lt;actor&gt;"]);
    assert!(!page.contains("<actor>"));
}

#[test]
fn the_first_place_where_ranks_differ_is_named() {
    let mut job = trained();
    job.run_each(|rank| [if rank == 1 { T::backward(ACTOR) } else { T::forward(ACTOR) }])
        .unwrap_err();
    job.run_each(|rank| [if rank == 2 { T::Trim } else { T::forward(ACTOR) }]).unwrap_err();
    let journals = Journals::of(&job);
    let sides = json!([
        { "journals": ["0.journal", "2.journal"], "transition": "forward <actor>", "step": 2, "done": false },
        { "journals": ["1.journal"], "transition": "backward <actor>", "step": 2, "done": false },
    ]);
    assert_eq!(journals.json()["divergence"], json!({ "call": 8, "sides": sides }));
    assert_says(
        &text(journals.run(".")),
        &["error[ranks-diverge]", "1.journal gave up on `backward <actor>`"],
    );
}

#[test]
fn a_rank_that_stops_diverges_and_one_that_dies_in_a_transition_is_named() {
    let mut job = trained();
    let early = job.journal(2).unwrap().to_vec();
    job.run(T::Trim).unwrap();
    job.inject(Fault::DeadRank, 1);
    job.run(T::forward(ACTOR)).unwrap_err();
    let journals = Journals::of(&job);
    assert_says(
        &text(journals.run(".")),
        &["1.journal: the journal ends during `forward <actor>` in step 2"],
    );
    journals.edit(2, |bytes| *bytes = early);
    assert_says(&text(journals.run(".")), &["first differ at call 8", "2.journal had stopped"]);
}

#[test]
fn a_leak_on_a_later_rank_is_found() {
    let mut job = trained();
    job.inject(Fault::Leak, 2);
    job.run(T::offload(ACTOR)).unwrap_err();
    assert_says(
        &text(Journals::of(&job).run(".")),
        &["error[ledger-mismatch]", "2.journal ran `offload <actor>`"],
    );
}

#[test]
fn a_damaged_journal_is_read_as_far_as_it_is_valid() {
    let mut job = trained();
    let valid = job.journal(1).unwrap().len();
    job.run_each(|_| [T::forward(ACTOR), T::Trim]).unwrap();
    let damages: [fn(&mut Vec<u8>, usize); 2] =
        [|bytes, at| bytes.truncate(at + 5), |bytes, at| bytes[at + 5] ^= 4];
    for damage in damages {
        let journals = Journals::of(&job);
        journals.edit(1, |bytes| damage(bytes, valid));
        let report = journals.json();
        assert_eq!((&report["verdict"], &report["divergence"]), (&json!("at-risk"), &Value::Null));
        assert_eq!(report["journals"][1]["damage"]["valid_bytes"], valid);
        assert_eq!(report["journals"][1]["transitions"], 7);
        assert_eq!(journals.run(". --strict").status.code(), Some(1));
    }
}

#[test]
fn a_record_that_the_machine_refuses_fails() {
    let journals = Journals::of(&trained());
    let forged = Record::Begin(T::Step(ACTOR));
    journals.edit(0, |bytes| bytes.extend(forged.encode(&mut [0; RECORD_BYTES_MAX]).unwrap()));
    assert_eq!(journals.json()["verdict"], "fails");
}

#[test]
fn what_is_no_journal_is_bad_input() {
    let journals = Journals::of(&trained());
    journals.edit(2, |bytes| bytes.truncate(20));
    for (arguments, words) in [
        ("job.toml", "job.toml: this is not a shardlock journal"),
        ("absent", "cannot read absent"),
        ("2.journal", "its opening is damaged"),
        ("0.journal --html 0.journal", "would be overwritten"),
    ] {
        let output = journals.run(arguments);
        assert_eq!(output.status.code(), Some(2), "{arguments}");
        assert_says(&text(output), &[words]);
    }
}

/// A guard's journal of one of two ranks, which starts with `start` and then enters `collective`.
fn watched(model: &str, start: &str, collective: &str) -> Vec<u8> {
    let mut spec = Spec::colocated(Pool::new(2, Bytes(100)));
    let sizes = Sizes::trained(Size::split(Bytes(30), 2), Bytes(15), Bytes(20));
    spec.add(ModelSpec::new(Role::Actor, 2, sizes)).unwrap();
    spec.supplied_batches = true;
    let mut names = Names::default();
    names.add_model(model).unwrap();
    let parse = |verb: &str| names.parse(&format!("{verb} {model}")).unwrap();

    let mut records = vec![Record::Note(Note::Observer)];
    records.extend(start.split(' ').chain(["forward"]).map(|verb| Record::Witness(parse(verb))));
    let [allocated, reserved, used] = [20, 30, 40].map(Bytes);
    let notes = [
        Note::Collective(parse(collective)),
        Note::Took { microseconds: 2_500_000 },
        Note::Peaks { allocated, reserved, used },
    ];
    records.extend(notes.map(Record::Note));

    let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
    let machine = Machine::new(spec).unwrap();
    let mut bytes = journal::open(&machine, &names, &mut buffer).unwrap().to_vec();
    for record in records {
        bytes.extend(record.encode(&mut buffer).unwrap());
    }
    bytes
}

#[test]
fn a_guards_ranks_are_held_only_to_the_collectives_of_their_own_kind() {
    let journals = Journals(Job::new(""));
    let write = |name: &str, bytes| fs::write(journals.0.path(name), bytes).unwrap();
    write("0.journal", watched("actor", "load shard", "forward"));
    write("1.journal", watched("actor", "shard fill", "forward"));
    write("2.journal", watched("other", "load shard", "step"));
    let report = journals.json();
    assert_eq!(report["verdict"], "ok");
    let measured = json!([{
        "phase": "old log-probs",
        "seconds": 2.5,
        "predicted_bytes": 15,
        "allocated_bytes": 20,
        "reserved_bytes": 30,
        "gpu_used_bytes": 40,
    }]);
    assert_eq!(report["measured"]["phases"], measured);
    assert_says(&text(journals.run(". --html page.html")), &["2.50 s", "2.journal watched other"]);
    assert_says(&fs::read_to_string(journals.0.path("page.html")).unwrap(), &["<td>2.50 s"]);

    write("1.journal", watched("actor", "shard fill", "step"));
    assert_says(&text(journals.run(".")), &["error[ranks-diverge]", "1.journal ran `step actor`"]);
}

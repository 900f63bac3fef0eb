//! Job files, their `KEY=VALUE` overrides, and the transitions in them.
//!
//! Lines that begin with `!` are the overrides.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use shardlock_core::{Cursor, Next, Op};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Library, Schedule, Section};

/// Every model is read from this file, so that no input reaches a hub or another folder.
const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/model/qwen2.json");
static LIBRARY: LazyLock<Library> = LazyLock::new(Library::default);

fn walk(job: &Job, schedule: &Schedule) {
    for op in schedule.init.iter().chain(&schedule.step) {
        if let Op::Do(transition) = op {
            assert_eq!(job.names.parse(&job.names.show(transition).to_string()), Ok(*transition));
        }
    }
    let mut machine = job.machine(End::High).clone();
    for step in 0..3 {
        let mut cursor = Cursor::default();
        for _ in 0..100 {
            match cursor.next(schedule.ops(Section::of_step(step)), step, &machine).unwrap() {
                Next::Do { transition, .. } => drop(machine.apply(transition)),
                Next::Choice { .. } => cursor.enter(),
                Next::Done => break,
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (overrides, lines): (Vec<_>, Vec<_>) =
        text.split('\n').partition(|line| line.starts_with('!'));
    let path = Path::new("job.toml");
    let mut document = Document::new(path, &lines.join("\n"));
    for line in overrides {
        document.set(&line[1..]);
    }
    let job = document.parse().and_then(|mut file| {
        for source in file.models.values_mut().filter_map(|model| model.source.as_mut()) {
            MODEL.clone_into(source);
        }
        Job::resolve(file, &LIBRARY).map_err(|error| document.place(error))
    });
    match job {
        Ok(job) => {
            let printed = job.file.to_string();
            assert_eq!(
                Document::new(path, &printed).parse().ok().as_ref(),
                Some(&job.file),
                "{printed}"
            );
            if let Some(schedule) = &job.schedule {
                walk(&job, schedule);
            }
        }
        // The report marks this span in the text.
        Err(error) => {
            assert!(error.location().is_none_or(|at| at.text.get(at.span.clone()).is_some()))
        }
    }
});

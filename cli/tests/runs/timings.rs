//! The estimate of a step's time against the timings of other people's runs.

use serde::Deserialize;

use super::{Lengths, LoggedRun, report};

/// The seconds of a run's phases.
#[derive(Deserialize)]
struct TimedRun {
    name: String,
    mean_tokens: u64,
    generation: f64,
    forward: f64,
    update: f64,
    /// Left out where `logs.jsonl` has them.
    args: Option<Vec<String>>,
}

/// Seconds, as measured and as estimated.
type Pair = (f64, f64);

/// Of all pairs that differ by a quarter or more in measurement, how many the estimate orders alike.
fn in_order(times: &[Pair]) -> (usize, usize) {
    let pairs = times.iter().flat_map(|one| times.iter().map(move |other| (one, other)));
    let apart: Vec<_> = pairs.filter(|(one, other)| one.0 >= other.0 * 1.25).collect();
    (apart.iter().filter(|(one, other)| one.1 > other.1).count(), apart.len())
}

#[test]
fn estimated_seconds_are_in_the_order_of_measured_ones() {
    let logged = include_str!("logs.jsonl").lines();
    let logged: Vec<LoggedRun> = logged.map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut phases: [Vec<Pair>; 3] = Default::default();
    let mut within_runs = (0, 0);
    for line in include_str!("timings.jsonl").lines() {
        let run: TimedRun = serde_json::from_str(line).unwrap();
        let same = logged.iter().find(|other| other.name == run.name);
        let args = run.args.as_ref().or(same.map(|it| &it.args)).unwrap();
        let max_tokens = same.and_then(|it| it.lengths.max_tokens);
        let plan = report("plan", args, Lengths { mean_tokens: Some(run.mean_tokens), max_tokens });
        let part = |name| plan["step_seconds_before"][name].as_f64().unwrap();
        let own = [
            (run.generation, part("generation")),
            (run.forward, part("forward")),
            (run.update, part("update") + part("recomputation")),
        ];
        println!("{}: {own:.1?}", run.name);
        let (right, all) = in_order(&own);
        within_runs = (within_runs.0 + right, within_runs.1 + all);
        for (phase, pair) in phases.iter_mut().zip(own) {
            phase.push(pair);
        }
    }
    let [generation, forward, update] = phases.map(|times| in_order(&times));
    println!(
        "in order: {within_runs:?} within runs; across them generation {generation:?}, forward {forward:?}, update {update:?}"
    );
    for (right, all) in [within_runs, generation, forward, update] {
        assert!(all >= 30 && right * 3 >= all * 2, "{right} of {all}");
    }
}

//! Checking, repairing and planning random jobs, against running every path step by step.

#![cfg(test)]

mod seeded;

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use shardlock_check::{Verdict, adjustments, check, eager, fix, plan};
use shardlock_core::{Block, Bytes, Cursor, Machine, Next, Op};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, Schedule, Section};

/// Past the period of any `every` below, and the longest lag.
const STEPS: u64 = 9;

const WORK: [&str; 5] = [
    "",
    r#"["sync actor rollout", "generate rollout", "forward ref",
        { repeat = 3, do = ["backward actor", "step actor"] }]"#,
    r#"["sync actor rollout", { maybe = ["validate rollout"] }, "generate rollout", "forward ref",
        "backward actor", "step actor", { every = 3, do = ["save actor"] }]"#,
    r#"["sync actor rollout", "generate rollout", "forward critic", "forward actor",
        { repeat = 2, do = ["backward critic", "step critic", "backward actor", "step actor"] }]"#,
    r#"["sync actor rollout", "generate rollout", { maybe = ["backward critic", "step critic"] },
        { repeat = 40, do = ["backward actor"] }, "step actor"]"#,
];

prop_compose! {
    fn jobs()(
        gpus in select(&[1, 2, 4, 8]),
        gib in 8..48,
        allocator in select(&["shardlock", "torch"]),
        tokens in select(&["512", "2048", "[512, 8192]"]),
        source in select(&["Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-3B"]),
        actor in select(&["", "lora_rank = 16", "dtype = 'bf16'", "streamed_optimizer = true"]),
        percent in 30..90,
        lag in 0..3,
        work in select(&WORK),
    ) -> String {
        let work = if work.is_empty() { String::new() } else { format!("work = {work}") };
        format!(
            "cluster = {{ gpus = {gpus}, gpu_memory = '{gib}GiB', allocator = '{allocator}' }}
            batch.tokens = {tokens}
            [models.actor]\nsource = '{source}'\n{actor}\n[models.ref]\n[models.critic]
            [models.rollout]\nmemory_fraction = 0.{percent}\nmax_lag = {lag}\n[schedule]\n{work}"
        )
    }
}

fn read(text: &str) -> Job {
    Job::read(&Document::new(Path::new("job.toml"), text)).unwrap()
}

/// A planned schedule in which some transitions are dropped, or run only in some steps.
fn damaged(job: &Job, slips: &[(Index, Option<Block>)]) -> Schedule {
    let mut schedule = plan(job).unwrap().schedule;
    for (index, block) in slips {
        let at = index.index(schedule.step.len());
        if let op @ Op::Do(_) = schedule.step[at] {
            let wrapped = block.iter().flat_map(|&block| [Op::Begin(block), op, Op::End]);
            schedule.step.splice(at..=at, wrapped);
        }
    }
    schedule
}

fn slips() -> impl Strategy<Value = Vec<(Index, Option<Block>)>> {
    let blocks = vec![
        None,
        Some(Block::Maybe),
        Some(Block::Every(2)),
        Some(Block::Repeat(2)),
        Some(Block::Repeat(7)),
    ];
    prop::collection::vec((any::<Index>(), select(blocks)), 0..3)
}

/// The first step in which any path is refused, with no fixed point and no skipping ahead.
fn first_refusal(job: &Job, end: End, schedule: &Schedule) -> Option<u64> {
    first_refusal_within(STEPS, job, end, schedule)
}

fn first_refusal_within(steps: u64, job: &Job, end: End, schedule: &Schedule) -> Option<u64> {
    let mut machines = vec![job.machine(end).clone()];
    (0..=steps).find(|&step| {
        let mut open: Vec<(Cursor, Machine)> =
            machines.drain(..).map(|machine| (Cursor::default(), machine)).collect();
        while let Some((mut cursor, mut machine)) = open.pop() {
            match cursor.next(schedule.ops(Section::of_step(step)), step, &machine).unwrap() {
                Next::Do { transition, .. } if machine.apply(transition).is_err() => return true,
                Next::Do { .. } => open.push((cursor, machine)),
                Next::Choice { .. } => {
                    open.push((cursor.clone(), machine.clone()));
                    cursor.enter();
                    open.push((cursor, machine));
                }
                Next::Done if machines.iter().any(|seen| seen.state() == machine.state()) => {}
                Next::Done => machines.push(machine),
            }
        }
        false
    })
}

/// A job whose step is a sound one, followed by `blocks`.
fn periodic(blocks: &str) -> Job {
    read(&format!(
        "cluster = {{ gpus = 1, gpu_memory = '80GiB' }}
        models.actor.source = 'Qwen/Qwen2.5-0.5B'
        schedule.init = ['load actor', 'shard actor', 'build-optimizer actor']
        schedule.step = ['onload actor', 'backward actor', 'step actor', {blocks}]"
    ))
}

fn first_finding(job: &Job) -> Option<u64> {
    let report = check(job, job.schedule.as_ref().unwrap()).unwrap();
    report.findings.first().map(|finding| finding.mark.step)
}

#[test]
fn skipping_to_a_rare_block_misses_no_step() {
    for (frequent, rare) in [(2, 1001), (7, 1009), (6, 1004), (400, 600), (1003, 2006)] {
        for [before, after] in
            [["offload", "onload"], ["onload", "offload"], ["offload", "offload"]]
        {
            // The pass is refused where both blocks are due, or where only one is, or never.
            let job = periodic(&format!(
                "'{before} actor', {{ every = {frequent}, do = ['{after} actor'] }},
                 {{ every = {rare}, do = ['gather actor', 'reshard actor'] }}"
            ));
            let schedule = job.schedule.as_ref().unwrap();
            let expected = first_refusal_within(8_000, &job, End::Low, schedule);
            assert_eq!(first_finding(&job), expected, "{frequent} {rare} {before} {after}");
        }
    }
}

/// People write a huge period to mean never.
#[test]
fn a_huge_period_gets_a_verdict() {
    let job = periodic(
        "{ every = 7, do = ['offload actor'] }, { every = 999999937, do = ['backward actor'] }",
    );
    assert_eq!(first_finding(&job), Some(7 * 999_999_937));
}

/// A real case fails after init, so that there is an earlier step to confuse it with.
#[test]
fn check_reports_the_earliest_step_that_any_path_fails_in() {
    seeded::run(25, (jobs(), slips()), |(text, slips)| {
        let job = read(&text);
        let schedule = damaged(&job, &slips);
        let report = check(&job, &schedule).unwrap();
        let expected = match [End::Low, End::High].map(|end| first_refusal(&job, end, &schedule)) {
            [Some(step), _] => (Verdict::Fails, Some(step)),
            [None, Some(step)] => (Verdict::AtRisk, Some(step)),
            [None, None] => (Verdict::Ok, None),
        };
        prop_assert_eq!((report.verdict, report.findings.first().map(|it| it.mark.step)), expected);
        Ok(expected.1 > Some(0))
    });
}

#[test]
fn a_plan_that_fits_is_never_refused_and_beats_offloading_everything() {
    seeded::run(50, jobs(), |text| {
        let job = read(&text);
        let plan = plan(&job).unwrap();
        let eager = eager(&job).unwrap();
        prop_assert!(plan.report.verdict <= eager.report.verdict);
        if plan.report.verdict == Verdict::Fails {
            // Only memory can be short: the scheduler breaks no other rule.
            prop_assert!(plan.report.findings.iter().all(|it| !it.shares.is_empty()), "{plan:?}");
            return Ok(false);
        }
        prop_assert_eq!(first_refusal(&job, End::Low, &plan.schedule), None);
        let [ours, theirs] = [plan, eager].map(|it| it.report.traffic_per_step().total());
        prop_assert!(ours <= theirs);
        Ok(true)
    });
}

#[test]
fn with_room_for_everything_a_plan_moves_nothing() {
    seeded::run(100, jobs(), |text| {
        let roomy = read(&text).with(|file| {
            file.cluster.gpu_memory = "4TiB".parse().unwrap();
            file.models["actor"].streamed_optimizer = None;
        });
        let report = plan(&roomy.unwrap()).unwrap().report;
        prop_assert_eq!(report.verdict, Verdict::Ok);
        prop_assert_eq!(report.traffic_per_step().total(), Bytes::ZERO);
        Ok(true)
    });
}

/// A real case passes with the move, and fails without it.
#[test]
fn one_forgotten_move_has_a_fix_that_passes() {
    seeded::run(20, (jobs(), any::<Index>()), |(text, index)| {
        let job = read(&text);
        let spec = job.spec(End::Low);
        let mut schedule = plan(&job).unwrap().schedule;
        let is_move = |op: &Op| matches!(op, Op::Do(it) if it.phase(spec).is_none());
        let moves: Vec<_> =
            (0..schedule.step.len()).filter(|&at| is_move(&schedule.step[at])).collect();
        if moves.is_empty() || first_refusal(&job, End::Low, &schedule).is_some() {
            return Ok(false);
        }
        let forgotten = schedule.step.remove(*index.get(&moves));
        let fix = fix(&job, End::Low, &schedule);
        let fixed = fix.as_ref().map_or(&schedule, |fix| &fix.schedule);
        let table = fixed.table(spec, &job.names);
        prop_assert_eq!(
            first_refusal(&job, End::Low, fixed),
            None,
            "{:?} of\n{}",
            forgotten,
            table
        );
        Ok(fix.is_some())
    });
}

#[test]
fn an_adjustment_gives_the_verdict_that_it_promises() {
    seeded::run(10, jobs(), |text| {
        let job = read(&text);
        let judge = |job: &Job| plan(job).ok().map(|plan| plan.report);
        let now = judge(&job).unwrap().verdict;
        let changes = adjustments(&job, now, judge);
        for change in &changes {
            let mut document = Document::new(Path::new("job.toml"), &text);
            for assignment in &change.overrides {
                document.set(assignment);
            }
            prop_assert!(change.verdict < now);
            prop_assert_eq!(judge(&Job::read(&document).unwrap()).unwrap().verdict, change.verdict);
        }
        Ok(!changes.is_empty())
    });
}

#[test]
fn a_breach_on_the_gpu_does_not_hide_one_on_the_host() {
    let job = read(
        r#"cluster = { gpus = 2, gpu_memory = "8GiB", host_memory = "40GiB" }
        models.actor.source = "Qwen/Qwen2.5-7B"
        schedule.init = ["shard actor", "fill actor", "build-optimizer actor"]
        schedule.step = ["onload actor.optimizer", "backward actor", "step actor", "offload actor.optimizer"]"#,
    );
    let report = check(&job, job.schedule.as_ref().unwrap()).unwrap();
    let rules = Vec::from_iter(report.findings.iter().map(|finding| finding.violation.rule.name()));
    assert_eq!(rules, ["gpu-over-budget", "host-over-budget"]);
}

//! Jobs whose ranks differ: one schedule must suit every class of rank, and every node.

#![cfg(test)]

use std::path::Path;

use shardlock_check::report::CheckedJob;
use shardlock_check::{Finding, Reach, Verdict, check, eager, explore, fix, plan, timeline};
use shardlock_core::{Bytes, ModelId, ModelSpec, Rule, Size, Sizes};
use shardlock_job::file::Document;
use shardlock_job::{End, Job, RankClass, Schedule};

const ACTOR: ModelId = ModelId(0);

/// Nothing ever leaves the GPU.
const RESIDENT: &str = r#"
    cluster = { gpus = 2, gpu_memory = "40GiB", floor = "0GiB" }
    models.actor.source = "Qwen/Qwen2.5-0.5B"
    models.ref = {}
    schedule.init = ["load actor by=shard", "onload actor", "build-optimizer actor", "load ref by=shard"]
    schedule.step = ["onload ref", "forward ref", "backward actor", "step actor"]"#;

fn read(text: &str) -> Job {
    Job::read(&Document::new(Path::new("job.toml"), text)).unwrap()
}

/// A class whose weights and gradients take 5 GiB each, and whose optimizer takes 10 GiB. The
/// reference's weights and the two passes take the given numbers of GiB.
fn class(name: &str, reference: u64, forward: u64, backward: u64) -> RankClass {
    let size = |gib| Size { whole: Bytes::gib(2 * gib), shard: Bytes::gib(gib) };
    RankClass::new(name, move |model, _, spec: &mut ModelSpec| {
        spec.costs = Default::default();
        if model == ACTOR {
            spec.sizes = Sizes::trained(size(5), Bytes::gib(5), Bytes::gib(10));
            spec.costs.backward.working = Bytes::gib(backward);
        } else {
            spec.sizes = Sizes::frozen(size(reference));
            spec.costs.forward.working = Bytes::gib(forward);
        }
    })
}

/// From step 2 on, `first` needs 45 GiB for the backward pass, and `last` 47 GiB for the reference's.
fn two_stages(text: &str) -> Job {
    read(text).with_classes(vec![class("first", 24, 0, 1), class("last", 2, 30, 1)]).unwrap()
}

fn own(job: &Job) -> &Schedule {
    job.schedule.as_ref().unwrap()
}

fn place(job: &Job, finding: &Finding) -> String {
    let transition = job.names.show(&finding.mark.transition);
    format!("{:?} at `{transition}` in {}", finding.group.as_deref(), finding.mark.step)
}

#[test]
fn classes_that_overflow_in_different_phases_are_each_named() {
    let job = two_stages(RESIDENT);
    let report = check(&job, own(&job)).unwrap();
    let places: Vec<_> = report.findings.iter().map(|finding| place(&job, finding)).collect();
    assert_eq!(
        places,
        [r#"Some("first") at `step actor` in 1"#, r#"Some("last") at `forward ref` in 2"#]
    );
    assert_eq!(report.gpu_peak(End::Low), Bytes::gib(47));
    let moments = timeline(&job, End::Low, own(&job), 2).unwrap();
    assert_eq!(moments.iter().map(|moment| moment.gpus[0].bytes).max(), Some(Bytes::gib(47)));

    let checked = CheckedJob::new(job, None).unwrap();
    assert_eq!(checked.summary(), "gpu-over-budget in step 1 on first");
    let report = checked.to_report();
    assert!(report.findings[1].message.starts_with("on last, "), "{report:?}");
    let peaks = report.phases.iter().map(|it| (it.group.as_deref(), it.gpu_peak_bytes));
    assert!(peaks.skip(1).eq([(Some("last"), Bytes::gib(47)), (Some("first"), Bytes::gib(45))]));
}

#[test]
fn a_mistake_that_all_classes_share_is_reported_once() {
    let job = two_stages(&RESIDENT.replace(r#""onload ref", "#, ""));
    let report = check(&job, own(&job)).unwrap();
    let places: Vec<_> = report.findings.iter().map(|finding| place(&job, finding)).collect();
    assert_eq!(places, ["None at `forward ref` in 1"]);
}

#[test]
fn a_risk_on_a_later_class_alone_is_found() {
    let uncertain = RankClass::new("last", |_, end, spec: &mut ModelSpec| {
        spec.costs.forward.working = Bytes::gib(if end == End::High { 50 } else { 1 });
    });
    let job = read(RESIDENT).with_classes(vec![class("first", 2, 1, 1), uncertain]).unwrap();
    let report = check(&job, own(&job)).unwrap();
    assert_eq!(report.verdict, Verdict::AtRisk);
    assert_eq!(report.findings[0].group.as_deref(), Some("last"));
}

/// Whether `schedule` passes where every rank is of that class.
fn passes_on(class: RankClass, schedule: &Schedule) -> bool {
    let alike = read(RESIDENT).with_classes(vec![class]).unwrap();
    check(&alike, schedule).unwrap().verdict == Verdict::Ok
}

#[test]
fn a_fix_a_plan_and_an_explored_order_fit_every_class() {
    let job = two_stages(RESIDENT);
    let planned = plan(&job).unwrap();
    let fixed = fix(&job, End::Low, own(&job)).unwrap();
    let reach = Reach { changes: 1, orders: 400, seed: 0 };
    let (cheapest, _) = explore(&job, &planned.schedule, reach).unwrap().cheapest.unwrap();
    for schedule in [&planned.schedule, &fixed.schedule, &cheapest.schedule] {
        assert!(passes_on(class("first", 24, 0, 1), schedule), "{schedule:?}");
        assert!(passes_on(class("last", 2, 30, 1), schedule), "{schedule:?}");
    }
    let moved = |plan: &shardlock_check::Plan| plan.report.traffic_per_step().total();
    assert!(moved(&planned) < moved(&eager(&job).unwrap()));
}

#[test]
fn a_plan_is_priced_on_the_busiest_class_and_is_exact_only_for_one() {
    let job = read(RESIDENT).with_classes(vec![class("small", 2, 0, 1), class("large", 24, 0, 1)]);
    let planned = plan(&job.unwrap()).unwrap();
    let alone =
        plan(&read(RESIDENT).with_classes(vec![class("large", 24, 0, 1)]).unwrap()).unwrap();
    assert_eq!(planned.report.traffic_per_step(), alone.report.traffic_per_step());
    assert!(alone.is_exact && !planned.is_exact);
}

#[test]
fn the_shortfall_is_that_of_the_class_that_is_furthest_from_fitting() {
    let classes = vec![class("first", 2, 40, 1), class("last", 2, 1, 37), class("fits", 2, 1, 1)];
    let job = read(&RESIDENT.replace("gpus = 2", "gpus = 6")).with_classes(classes).unwrap();
    let shortfall = plan(&job).unwrap().shortfall.unwrap();
    assert_eq!((shortfall.group.as_deref(), shortfall.bytes()), (Some("last"), Bytes::gib(7)));
}

#[test]
fn host_memory_is_summed_over_the_classes_on_a_node() {
    let with_host = |gib: u64| {
        let job =
            two_stages(&RESIDENT.replace("floor", &format!("host_memory = '{gib}GiB', floor")));
        check(&job, own(&job)).unwrap()
    };
    // Both ranks hold a shard of the actor, and one of the reference.
    let peak = 5 + 24 + 5 + 2;
    let is_of_host = |finding: &&Finding| finding.violation.rule == Rule::HostOverBudget;
    assert_eq!(with_host(peak).host_peak(End::Low), Bytes::gib(peak));
    assert_eq!(with_host(peak).findings.iter().filter(is_of_host).count(), 0);
    let short = with_host(peak - 1);
    let groups: Vec<_> =
        short.findings.iter().filter(is_of_host).map(|it| it.group.as_deref()).collect();
    assert_eq!(groups, [Some("node 0")]);
}

/// Twelve GPUs train and four generate, so the second node has four ranks of each.
#[test]
fn a_node_that_two_pools_share_is_judged_and_planned_for() {
    let job = read(
        r#"cluster = { gpus = 16, gpu_memory = "80GiB", host_memory = "70GiB" }
        pools.apart.gpus = 4
        models.actor.source = "Qwen/Qwen2.5-7B"
        models.rollout.pool = "apart"
        schedule.init = ["load actor", "shard actor", "build-optimizer actor", "start rollout"]
        schedule.step = [
          "sync actor rollout", "generate rollout", "sleep rollout", "backward actor",
          "onload actor.optimizer", "step actor", "offload actor.optimizer", "wake rollout",
        ]"#,
    );
    let report = check(&job, own(&job)).unwrap();
    let first = &report.findings[0];
    assert_eq!(
        (first.violation.rule, first.group.as_deref()),
        (Rule::HostOverBudget, Some("node 1"))
    );
    assert!(report.host_peak(End::Low) > Bytes::gib(75));
    assert_eq!(plan(&job).unwrap().report.verdict, Verdict::Ok);
}

use shardlock_core::Bytes;
use shardlock_gpu::doctor::{Report, examine, examine_launch};
use shardlock_gpu::ranks::{Choice, Place};
use shardlock_tests::double::Double;

const SAMPLE: Bytes = Bytes::mib(1);

fn titles(report: &Report) -> Vec<&str> {
    report.cards.iter().chain(&report.groups).map(|section| section.title.as_str()).collect()
}

#[test]
fn examines_every_card_and_owns_up_to_the_double() {
    Double::cards(2).run(|_| {
        let mut report = examine(Choice::Auto, SAMPLE).unwrap();
        assert!(report.passed(), "{report}");
        let cards = ["GPU 0: Double, 80.0 GiB", "GPU 1: Double, 80.0 GiB"];
        assert_eq!(titles(&report), [cards[0], cards[1], "2 ranks, NCCL"]);
        assert!(report.to_string().contains("no GPU was used") && report.link().is_none());
        report.double = None;
        assert!(report.link().is_some_and(|(up, down)| up > 0 && down > 0));
    });
}

#[test]
fn examines_a_launch_of_two_processes() {
    Double::cards(2).run_ranks(2, |_| {
        let place = Place::from_env().unwrap().unwrap();
        let report = examine_launch(&place, SAMPLE).unwrap();
        let rank = place.rank;
        assert!(report.passed(), "{report}");
        let card = format!("GPU {rank}: Double, 80.0 GiB");
        assert_eq!(titles(&report), [card, format!("rank {rank} of 2 processes, NCCL")]);
    });
}

#[test]
fn a_card_that_misbehaves_fails_the_report() {
    Double::cards(1).run(|driver| {
        driver.ignore("cuLaunchKernel", 0);
        let report = examine(Choice::Cuda, SAMPLE).unwrap();
        assert!(!report.passed() && report.to_string().contains("FAILED events order"), "{report}");
        assert_eq!(titles(&report)[1..], ["2 ranks, in-process", "1 rank, NCCL"]);
    });
}

#[test]
fn examines_the_host_when_asked() {
    let report = examine(Choice::Host, SAMPLE).unwrap();
    assert!(report.passed() && report.link().is_none(), "{report}");
}

/// The rate of the first GPU's `name`, against a plain copy's.
fn share(report: &Report, name: &str) -> f64 {
    report.cards[0].rates.iter().find(|rate| rate.name == name).unwrap().of_plain_copy.unwrap()
}

#[test]
fn times_by_the_gpus_own_clock_and_finds_that_mapping_does_not_wait() {
    Double::cards(1).run(|_| {
        let report = examine(Choice::Cuda, Bytes::mib(16)).unwrap();
        let plain = report.cards[0].rates[0].bytes_per_second;
        assert!((48_000_000_000..50_000_000_000).contains(&plain), "{report}");
        assert!(share(&report, "both ways, mapping between") > 1.5, "{report}");
    });
}

#[test]
fn finds_a_driver_whose_mapping_waits_for_copies() {
    Double::cards(1).env("SHARDLOCK_DOUBLE_MAPPING_WAITS", 1).run(|_| {
        let report = examine(Choice::Cuda, Bytes::mib(16)).unwrap();
        assert!(share(&report, "both ways at once") > 1.9, "{report}");
        assert!(share(&report, "both ways, mapping between") < 1.0, "{report}");
    });
}

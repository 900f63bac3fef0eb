use shardlock_core::Bytes;
use shardlock_gpu::device::Backend;
use shardlock_gpu::ranks::{Choice, Selection, Transport};
use shardlock_tests::double::Double;

use crate::assert_group_conforms;

#[track_caller]
fn assert_auto(ranks: usize, need: Bytes, expected: (Backend, Transport, &str)) -> Selection {
    let selection = Selection::new(Choice::Auto, ranks, need).unwrap();
    assert_eq!((selection.backend, selection.transport), (expected.0, expected.1));
    assert!(selection.reason.contains(expected.2), "{selection}");
    selection
}

#[test]
fn ranks_share_one_card_when_there_are_too_few() {
    Double::cards(2).run(|driver| {
        let shared = (Backend::Cuda, Transport::InProcess, "needs 3 GPUs and sees 2");
        let selection = assert_auto(3, Bytes::gib(1), shared);
        assert!(selection.to_string().ends_with("[driver double: no GPU was used]"));
        assert_group_conforms(&selection);
        assert_eq!(driver.calls("nccl"), 0);
    });
}

#[test]
fn a_job_that_does_not_fit_runs_on_the_host() {
    Double::cards(2).memory(Bytes::gib(8)).run(|_| {
        assert_auto(2, Bytes::gib(7), (Backend::Cuda, Transport::Nccl, "NCCL 2.27.7"));
        assert_auto(3, Bytes::gib(7), (Backend::Host, Transport::InProcess, "needs 21.0 GiB"));
    });
}

#[test]
fn ranks_share_one_card_without_nccl() {
    Double::cards(2).env("SHARDLOCK_NCCL", "libc.so.6").run(|_| {
        assert_auto(2, Bytes::ZERO, (Backend::Cuda, Transport::InProcess, "lacks ncclGetVersion"));
    });
}

#[test]
fn a_driver_with_no_cards_is_explained() {
    Double::cards(0).run(|_| {
        assert_auto(1, Bytes::ZERO, (Backend::Host, Transport::InProcess, "there is no GPU"));
        assert!(Selection::new(Choice::Cuda, 1, Bytes::ZERO).is_err());
    });
}

#[test]
fn an_old_driver_is_explained() {
    Double::cards(1).env("SHARDLOCK_DOUBLE_CUDA", 11_080).run(|_| {
        assert_auto(1, Bytes::ZERO, (Backend::Host, Transport::InProcess, "supports CUDA 11.8"));
    });
}

#[test]
fn asking_for_the_host_never_touches_the_driver() {
    Double::cards(1).run(|driver| {
        assert_group_conforms(&Selection::new(Choice::Host, 2, Bytes::ZERO).unwrap());
        assert_eq!(driver.calls(""), 0);
    });
}

#[test]
fn an_old_nccl_is_explained_and_not_used() {
    Double::cards(2).env("SHARDLOCK_DOUBLE_NCCL", 22_501).run(|_| {
        let why = "it is 2.25.1; 2.26 or newer is needed";
        assert_auto(2, Bytes::ZERO, (Backend::Cuda, Transport::InProcess, why));
    });
}

#[test]
fn the_advice_on_nccl_names_the_wheel_for_the_drivers_cuda() {
    let machine = Double::cards(2).env("SHARDLOCK_DOUBLE_NCCL", 22_501);
    machine.env("SHARDLOCK_DOUBLE_CUDA", 13_000).run(|_| {
        assert_auto(2, Bytes::ZERO, (Backend::Cuda, Transport::InProcess, "nvidia-nccl-cu13 "));
    });
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    Double::cards(1).with_stub(libc).run(|_| {
        assert_auto(1, Bytes::ZERO, (Backend::Cuda, Transport::InProcess, "one rank"));
    });
}

#[test]
fn each_context_is_made_once() {
    Double::cards(2).run(|driver| {
        assert_group_conforms(&Selection::new(Choice::Cuda, 2, Bytes::ZERO).unwrap());
        assert_eq!(driver.contexts_made(), 2);
    });
}

//! What overlaps on a GPU, by the driver double's virtual clock, and the waits that make it safe.

use std::time::Duration;

use shardlock_core::{Bytes, Part, Transition};
use shardlock_gpu::device::{Card, CardBuffer, CudaDevice, Device, ForeignStream, Span, Stream};
use shardlock_gpu::ranks::Choice;
use shardlock_gpu::{Executor, Pass, Result, Setup};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype, Tensor};
use shardlock_tests::double::{Double, Driver};

use crate::support::*;
use crate::team::{Team, perform};

/// Starts a model whose source is [`Zeros`], which spares the time to generate values.
const BLANK: &str = "shard actor; fill actor; build-optimizer actor";

/// A layer has 2.6 million parameters, so that bytes take longer than calls.
fn wide(layers: u32) -> Architecture {
    let config = format!(
        r#"{{ "model_type": "llama", "vocab_size": 64, "hidden_size": 512, "intermediate_size": 1024,
              "num_hidden_layers": {layers}, "num_attention_heads": 4 }}"#
    );
    Architecture::from_config(&config).unwrap()
}

struct Zeros;

impl shardlock_gpu::Source for Zeros {
    fn read(&self, _: &Tensor, _: std::ops::Range<u64>, _: Dtype, into: &mut [u8]) -> Result<()> {
        into.fill(0);
        Ok(())
    }
}

fn wide_setup(ranks: u32, layers: u32, bucket: Bytes) -> Setup {
    let settings = sharded(ranks).with(|it| (it.sync_bucket, it.overlaps) = (bucket, true));
    let mut setup = setup(ranks, &wide(layers), &settings);
    setup.models[0].source = std::sync::Arc::new(Zeros);
    setup
}

fn on_cuda(setup: Setup) -> Team {
    Team::on(open(Choice::Cuda, &setup), setup)
}

/// How long the [`lines`] of `text` hold this rank's thread.
fn time(driver: &Driver, executor: &mut Executor, text: &str) -> Duration {
    driver.time(|| {
        for line in lines(text) {
            perform(executor, line).unwrap();
        }
    })
}

fn assert_moves_overlap(driver: &Driver, votes_on_gpus: bool) {
    let mut setup = wide_setup(2, 16, Bytes::ZERO);
    let role = shardlock_core::Role::Reference;
    let source = setup.models[0].source.clone();
    setup.add_model("ref", role, &wide(16), &sharded(2), source).unwrap();
    let mut team = on_cuda(setup);
    // The arena then has room for both.
    team.run(&format!("{BLANK}; shard ref; fill ref; offload actor; offload ref"));
    team.run("onload actor host=drop");
    let gathers = driver.calls("ncclAllGather");
    team.each(|_, executor| {
        let offload = time(driver, executor, "offload actor");
        let onload = time(driver, executor, "onload actor host=drop");
        let both = time(driver, executor, "offload actor async; onload ref async; wait");
        let ratio = both.div_duration_f64(offload.min(onload));
        println!("offload {offload:?}, onload {onload:?}, both {both:?}: {ratio:.3}");
        assert!((1.0..1.1).contains(&ratio), "{ratio}");
    });
    assert_eq!(driver.calls("ncclAllGather") > gathers, votes_on_gpus);
}

#[test]
fn an_offload_and_an_onload_take_the_time_of_one_with_votes_between() {
    Double::cards(2).run(|driver| assert_moves_overlap(driver, false));
}

#[test]
fn on_a_full_gpu_an_onload_takes_over_the_chunks_of_an_offload() {
    Double::cards(1).run(|driver| {
        let mut setup = wide_setup(1, 16, Bytes::mib(1));
        setup.spec.pools[0].offload_chunk = Bytes::mib(16);
        let (role, source) = (shardlock_core::Role::Reference, setup.models[0].source.clone());
        setup.add_model("ref", role, &wide(16), &sharded(1), source).unwrap();
        let [offload, onload] =
            ["offload actor", "onload ref"].map(|it| setup.names.parse(it).unwrap());
        let mut team = on_cuda(setup);
        team.run(&format!("load ref by=shard; {BLANK}; offload actor; onload actor host=drop"));
        let executor = &mut team.executors[0];
        let in_turn = time(driver, executor, "offload actor; onload ref");
        time(driver, executor, "offload ref; onload actor host=drop");
        let full = driver.used(0);
        driver.take_peak(0);
        let both = driver.time(|| {
            executor.run_before(offload, onload).unwrap();
            executor.run(onload).unwrap();
        });
        assert!(both.div_duration_f64(in_turn) < 0.62, "{both:?} against {in_turn:?}");
        assert_eq!((driver.take_peak(0), driver.races()), (full, 0));
        assert_eq!(
            executor.last().traffic.up,
            executor.layout(ACTOR.part(Part::Weights)).unwrap().bytes()
        );
    });
}

#[test]
fn they_do_so_too_where_votes_have_to_go_through_the_gpus() {
    Double::cards(2)
        .env("SHARDLOCK_DOUBLE_ADDRESS_FAMILY", 0)
        .run(|driver| assert_moves_overlap(driver, true));
}

#[test]
fn a_small_copy_waits_for_one_piece_of_a_move_and_not_for_all_of_it() {
    Double::cards(1).run(|driver| {
        let mut team = on_cuda(wide_setup(1, 16, Bytes::ZERO));
        team.run(&format!("{BLANK}; offload actor"));
        team.each(|_, executor| {
            let stream = Stream::Upload;
            let card = executor.card().clone();
            let whole = time(driver, executor, "onload actor");
            let small = card.alloc(Bytes(8)).unwrap();
            let pinned = card.pin(Bytes(8)).unwrap();
            time(driver, executor, "offload actor; onload actor async");
            let waited = driver.time(|| {
                card.copy(stream, pinned.all(), small.all()).unwrap();
                card.synchronize(stream).unwrap();
            });
            // Alone it would take microseconds. It does queue, but behind one of five pieces.
            assert!(whole / 50 < waited && waited < whole / 4, "{waited:?} of {whole:?}");
        });
    });
}

/// A trainer with a stream of its own and two sets of buffers, as a tensor library has.
struct Trainer<'a> {
    driver: &'a Driver,
    handle: u64,
    stream: ForeignStream,
    card: Card,
    weights: [CardBuffer; 2],
    gradients: [CardBuffer; 2],
}

#[allow(unsafe_code, reason = "it lends a stream and device pointers")]
impl<'a> Trainer<'a> {
    fn beside(executor: &Executor, driver: &'a Driver) -> Self {
        let device = CudaDevice::open(executor.card().description().ordinal).unwrap();
        let handle = device.native_stream(Stream::Compute);
        // SAFETY: the stream lives as long as the trainer's `Card`, which outlives every pass.
        let stream = unsafe { ForeignStream::new(handle) };
        let card = Card::new(device, CAPACITY);
        let layout = executor.layout(ACTOR.part(Part::Weights)).unwrap();
        let size = layout.largest_unit() * u64::from(layout.partition().ranks());
        let [weights, gradients] = [(); 2].map(|()| [(); 2].map(|()| card.alloc(size).unwrap()));
        Self { driver, handle, stream, card, weights, gradients }
    }

    fn lend<'b>(buffer: &'b CardBuffer, pass: &Pass<'_>, unit: usize) -> Vec<Span<'b>> {
        let mut at = buffer.address();
        let lend = |tensor: &Tensor| {
            let len = pass.dtype().bytes(tensor.elements()).0;
            at += len;
            // SAFETY: the range lies in the buffer, which outlives the pass.
            unsafe { Span::foreign(at - len, len) }
        };
        pass.tensors(unit).into_iter().map(lend).collect()
    }

    /// Takes `compute` for each unit, while the next is gathered and the last reduced. Its
    /// gradients are the weights, which it copies on its own stream.
    fn run(&self, executor: &mut Executor, transition: Transition, compute: Duration) -> Duration {
        let work = |pass: &mut Pass<'_>| -> Result<()> {
            pass.order_with(self.stream);
            let gather = |pass: &mut Pass<'_>, unit: usize| {
                pass.start_gather(unit, &Self::lend(&self.weights[unit % 2], pass, unit))
            };
            let mut next = Some(gather(pass, 0)?);
            let mut reductions = [None, None];
            for unit in 0..pass.units() {
                next.take().map_or(Ok(()), |gather| pass.wait(gather))?;
                next = (unit + 1 < pass.units()).then(|| gather(pass, unit + 1)).transpose()?;
                self.driver.compute(self.handle, compute);
                if !pass.trained_tensors(unit).is_empty() {
                    let gradients = &self.gradients[unit % 2];
                    let reduction = &mut reductions[unit % 2];
                    reduction.take().map_or(Ok(()), |reduction| pass.wait(reduction))?;
                    self.card.copy(
                        Stream::Compute,
                        self.weights[unit % 2].all(),
                        gradients.all(),
                    )?;
                    let buffers = Self::lend(gradients, pass, unit);
                    *reduction = Some(pass.start_reduce(unit, pass.dtype(), &buffers)?);
                }
            }
            reductions.into_iter().flatten().try_for_each(|reduction| pass.wait(reduction))
        };
        self.driver.time(|| executor.work(transition, work).unwrap())
    }
}

/// The share of a pass's communication that compute of the same length hides.
fn assert_hidden(transition: Transition) {
    Double::cards(2).run(|driver| {
        let mut team = on_cuda(wide_setup(2, 16, Bytes::mib(4)));
        team.run(BLANK);
        team.each(|_, executor| {
            let trainer = Trainer::beside(executor, driver);
            let units = executor.layout(ACTOR.part(Part::Weights)).unwrap().units() as u32;
            trainer.run(executor, transition, Duration::ZERO);
            let alone = trainer.run(executor, transition, Duration::ZERO);
            let together = trainer.run(executor, transition, alone / units);
            let hidden = 2.0 - together.div_duration_f64(alone);
            println!("alone {alone:?}, with as much compute {together:?}: {hidden:.3} hidden");
            assert!((0.8..=1.0).contains(&hidden), "{hidden}");
        });
        assert_eq!((driver.races(), driver.nccl_threads()), (0, 0));
    });
}

#[test]
fn a_pass_hides_its_gathers_behind_compute() {
    assert_hidden(Transition::forward(ACTOR));
}

#[test]
fn a_backward_pass_hides_its_reductions_too() {
    assert_hidden(Transition::backward(ACTOR));
}

#[test]
fn a_trainer_that_overlaps_gets_the_same_gradients() {
    Double::cards(2).run(|driver| {
        for streamed in [false, true] {
            let setup = setup(2, &llama(3, true), &sharded(2).with(|it| it.streamed = streamed));
            let mut cuda = on_cuda(setup.clone());
            let mut host = Team::new(setup);
            host.run(&format!("{INIT}; backward actor"));
            cuda.run(INIT);
            cuda.each(|_, executor| {
                let backward = Transition::backward(ACTOR);
                Trainer::beside(executor, driver).run(executor, backward, Duration::ZERO)
            });
            assert!(cuda.whole::<u32>(Part::Grads) == host.whole::<u32>(Part::Grads));
        }
        assert_eq!(driver.races(), 0);
    });
}

/// Two ranks with an engine that has all the weights on each.
fn ready_to_sync() -> Team {
    let mut setup = wide_setup(2, 16, Bytes::mib(16));
    let settings =
        engine(1).with(|it| (it.card, it.sync_bucket) = (Bytes::mib(256), Bytes::mib(16)));
    setup.add_engine("rollout", ACTOR, &settings).unwrap();
    let mut team = on_cuda(setup);
    team.run(&format!("{BLANK}; start rollout weights=dummy"));
    team
}

#[test]
fn a_sync_packs_and_unpacks_while_its_buckets_are_exchanged() {
    Double::cards(2).run(|driver| {
        let mut team = ready_to_sync();
        let busy = || ["nvlink", "kernels", "mapping"].map(|what| driver.busy(what) / 2);
        let before = busy();
        let times = team.each(|_, executor| time(driver, executor, "sync actor rollout"));
        let [nvlink, kernels, cpu] = [0, 1, 2].map(|index| busy()[index] - before[index]);
        println!("{times:?}: {nvlink:?} of NVLink, {kernels:?} of kernels, {cpu:?} of mapping");
        // One after the other, they would take the sum.
        assert!(times.iter().all(|&time| time < cpu + nvlink + kernels / 2), "{times:?}");
    });
}

#[test]
fn a_sync_from_the_host_keeps_the_copy_engine_busy() {
    Double::cards(2).run(|driver| {
        let mut team = ready_to_sync();
        team.run("offload actor");
        let crossed = driver.crossed_in_kernels();
        team.each(|_, executor| {
            let onload = time(driver, executor, "onload actor");
            time(driver, executor, "offload actor");
            let sync = time(driver, executor, "sync actor rollout via=host");
            println!("onload {onload:?}, sync {sync:?}");
            assert!(sync < onload.mul_f64(1.15), "{sync:?} against {onload:?}");
        });
        assert_eq!(driver.crossed_in_kernels(), crossed);
    });
}

#[test]
fn a_sync_from_the_host_casts_as_the_host_backend_does() {
    Double::cards(2).run(|driver| {
        for (ranks, load) in [(1, "shard"), (2, "shard"), (2, "all"), (2, "one"), (3, "one")] {
            let setup = with_engine(ranks, &sharded(ranks), 1);
            let load = if load == "one" { String::new() } else { format!("by={load}") };
            let script = format!(
                "load actor {load}; start rollout weights=dummy; sync actor rollout via=host"
            );
            let [host, cuda] = [Choice::Host, Choice::Cuda].map(|choice| {
                let mut team = Team::on(open(choice, &setup), setup.clone());
                let crossed = driver.crossed_in_kernels();
                team.run(&script);
                assert_eq!(driver.crossed_in_kernels(), crossed);
                team.values()
            });
            assert!(host == cuda, "{ranks} ranks, {load}");
        }
        assert_eq!(driver.races(), 0);
    });
}

/// On a GPU a scratch buffer is at least a granule. This layer takes three buckets of that in bf16.
fn of_several_buckets(ranks: u32, mlp_size: u32, settings: Settings) -> Setup {
    let config = format!(
        r#"{{ "model_type": "llama", "vocab_size": 8, "hidden_size": 360,
              "intermediate_size": {mlp_size}, "num_hidden_layers": 1, "num_attention_heads": 4 }}"#
    );
    let mut setup = setup(ranks, &Architecture::from_config(&config).unwrap(), &settings);
    setup.add_engine("rollout", ACTOR, &engine(1).with(|it| it.card = Bytes::mib(16))).unwrap();
    setup
}

fn streamed(shards: u32) -> Settings {
    sharded(shards).with(|it| it.streamed = true)
}

#[test]
fn buckets_that_take_turns_give_what_the_host_backend_gives() {
    Double::cards(2).run(|driver| {
        for settings in [sharded(2), streamed(2)] {
            let setup =
                of_several_buckets(2, 601, settings.with(|it| it.sync_bucket = Bytes::mib(1)));
            let script =
                format!("{INIT}; start rollout weights=dummy; {TRAIN}; sync actor rollout");
            let [host, cuda] = [Choice::Host, Choice::Cuda].map(|choice| {
                let mut team = Team::on(open(choice, &setup), setup.clone());
                (team.run(&script), team.values())
            });
            assert!(host == cuda, "{settings:?}");
        }
        assert_eq!(driver.races(), 0);
    });
}

/// Runs `cycle` once for each of its stream waits, and expects a race when that one is overlooked.
fn assert_every_wait_is_needed(ranks: u32, settings: Settings, cycle: &str) {
    Double::cards(2).run(|driver| {
        // The last bucket is then long enough to reach every rank's chunk of the one it replaces.
        let mut setup = of_several_buckets(ranks, 680, settings);
        setup.models[0].source = std::sync::Arc::new(Zeros);
        let mut team = on_cuda(setup);
        team.run(&format!("{INIT}; start rollout weights=dummy"));
        let mut run = |overlooked: u64| {
            let races = driver.races();
            let waits = driver.calls("cuStreamWaitEvent");
            driver.overlook_wait(overlooked);
            team.each(|_, executor| lines(cycle).for_each(|line| on_the_gpu(executor, line)));
            (driver.calls("cuStreamWaitEvent") - waits, driver.races() - races)
        };
        run(u64::MAX);
        let (waits, races) = run(u64::MAX);
        assert!(waits >= 3 && races == 0, "{waits} waits, {races} races");
        let needless = Vec::from_iter((0..waits).filter(|&wait| run(wait).1 == 0));
        assert!(needless.is_empty(), "{needless:?} of {waits}");
    });
}

/// Runs a transition, and gives a pass buffers on the GPU. Host slices would make the CPU wait.
fn on_the_gpu(executor: &mut Executor, line: &str) {
    let transition = executor.names().parse(line).unwrap();
    if !Pass::is_for(transition) {
        return executor.run(transition).unwrap();
    }
    let work = |pass: &mut Pass<'_>| -> Result<()> {
        let buffer = pass.card().alloc(pass.working())?;
        let mut started = Vec::new();
        for unit in 0..pass.units() {
            let buffers = Trainer::lend(&buffer, pass, unit);
            started.push(pass.start_gather(unit, &buffers)?);
            if !pass.trained_tensors(unit).is_empty() {
                started.push(pass.start_reduce(unit, pass.dtype(), &buffers)?);
            }
        }
        started.into_iter().try_for_each(|work| pass.wait(work))
    };
    executor.work(transition, work).unwrap();
}

macro_rules! every_wait_is_needed {
    ($($name:ident: $ranks:expr, $settings:expr, $cycle:expr;)*) => {
        mod every_wait_is_needed {
            use super::*;
            $(#[test]
            fn $name() {
                assert_every_wait_is_needed($ranks, $settings, $cycle);
            })*
        }
    };
}

every_wait_is_needed! {
    to_shard: 2, sharded(2), "discard actor; load actor; shard actor";
    to_gather: 2, sharded(2), "gather actor; reshard actor";
    in_a_pass: 2, sharded(2), "backward actor";
    in_a_streamed_pass: 1, streamed(1), "forward actor";
    in_a_sync: 2, sharded(2), "sync actor rollout";
    in_a_sync_from_the_host: 2, streamed(2), "sync actor rollout";
    in_a_streamed_step: 1, sharded(1).with(|it| it.streamed_optimizer = true), TRAIN;
}

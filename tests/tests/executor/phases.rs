//! Phases that the embedder declares.

use shardlock_core::{CustomPhase, Part, PartId, PartSet, PhaseId, Pool, PoolId, Transition};
use shardlock_gpu::device::{Span, Stream};
use shardlock_gpu::ranks::Choice;
use shardlock_gpu::{Error, Executor, Setup};
use shardlock_tests::double::Double;

use crate::support::*;
use crate::team::Team;

const WEIGHTS: PartId = ACTOR.part(Part::Weights);

fn with_phase(mut setup: Setup, reads: &[PartId], writes: &[PartId]) -> Setup {
    let [reads, writes] = [reads, writes].map(|parts| parts.iter().copied().collect::<PartSet>());
    setup.spec.phases.push(CustomPhase::new(reads, writes)).unwrap();
    setup.names.add_phase("own").unwrap();
    setup
}

/// Doubles the actor's weights, and returns how many windows that took.
fn double(executor: &mut Executor) -> usize {
    let mut windows = 0;
    let holds_actor = executor.place().0 == executor.machine().spec().models[0].pool;
    let outcome = executor.work(Transition::Run(PhaseId(0)), |pass| {
        if !holds_actor {
            return Ok::<(), Error>(());
        }
        let card = pass.card();
        pass.for_each_window(WEIGHTS, |_, span| {
            windows += 1;
            let mut values = vec![0_f32; span.len() as usize / 4];
            card.copy(Stream::Compute, span, Span::of_mut(&mut values))?;
            let doubled: Vec<_> = values.iter().map(|value| 2.0 * value).collect();
            Ok(card.copy(Stream::Compute, Span::of(&doubled), span)?)
        })
    });
    outcome.map(|()| windows).unwrap()
}

fn assert_doubles(choice: Choice, setup: Setup) -> Vec<usize> {
    let mut team = Team::on(open(choice, &setup), setup);
    team.run(INIT);
    let doubled: Vec<_> = team.whole::<f32>(Part::Weights).iter().map(|it| 2.0 * it).collect();
    let windows = team.each(|_, executor| double(executor));
    assert!(team.whole::<f32>(Part::Weights) == doubled);
    windows
}

#[test]
fn a_phase_rewrites_a_streamed_part_a_window_at_a_time() {
    Double::cards(2).run(|driver| {
        for choice in [Choice::Host, Choice::Cuda] {
            let windows = [false, true].map(|streamed| {
                let actor =
                    setup(2, &llama(2, true), &sharded(2).with(|it| it.streamed = streamed));
                assert_doubles(choice, with_phase(actor, &[], &[WEIGHTS]))[0]
            });
            // One of CUDA's granules holds all of this model.
            assert!(windows[0] == 1 && (windows[1] > 2 || choice == Choice::Cuda), "{windows:?}");
        }
        assert_eq!(driver.races(), 0);
    });
}

#[test]
fn a_phase_runs_on_every_pool_that_holds_one_of_its_parts() {
    for streamed in [false, true] {
        let actor = setup(2, &llama(2, true), &sharded(2).with(|it| it.streamed = streamed));
        let mut setup = with_phase(actor, &[], &[WEIGHTS]);
        setup.spec.pools.push(Pool::new(1, CAPACITY)).unwrap();
        setup.spec.phases[0].pool = PoolId(1);
        assert_doubles(Choice::Host, setup);
    }
}

#[test]
fn streamed_parts_of_a_phase_cross_the_link_as_predicted() {
    let [grads, optimizer] = [Part::Grads, Part::Optimizer].map(|part| ACTOR.part(part));
    let actor = setup(3, &llama(2, true), &sharded(3).with(|it| it.streamed = true));
    let mut job = Job::new(with_phase(actor, &[WEIGHTS, grads], &[optimizer]));
    job.run(INIT).run(TRAIN).run("backward actor; run own");
    let sizes = job.setup.spec.models[0].sizes;
    let moved = job.attempt("run own").unwrap().moved;
    assert_eq!(moved.up, sizes.weights.shard + sizes.grads + sizes.optimizer);
    assert_eq!(moved.down, sizes.optimizer);
}

#[test]
fn a_phase_reads_a_host_copy_where_it_lies() {
    let mut setup = with_phase(setup(2, &llama(1, true), &sharded(2)), &[], &[]);
    setup.spec.phases[0].host_reads.insert(WEIGHTS);
    let mut team = Team::new(setup);
    team.run(&format!("{INIT}; {TRAIN}; offload actor async; wait"));
    let seen = team.each(|rank, executor| {
        let mut seen = Vec::new();
        let outcome = executor.work(Transition::Run(PhaseId(0)), |pass| {
            assert!(pass.resident(WEIGHTS).is_err());
            pass.read_host_copy(WEIGHTS, |window, bytes| {
                for run in window.runs() {
                    let bytes = &bytes[4 * run.at as usize..][..4 * run.length() as usize];
                    seen.push(((run.tensor, rank, run.elements.start), bytes.to_vec()));
                }
                Ok(())
            })
        });
        assert_eq!(executor.last().traffic.total().0, 0);
        outcome.map(|()| seen).unwrap()
    });
    let mut seen = seen.concat();
    seen.sort();
    let bytes: Vec<u8> = seen.into_iter().flat_map(|(_, bytes)| bytes).collect();
    assert!(bytes == team.whole::<u8>(Part::Weights));
}

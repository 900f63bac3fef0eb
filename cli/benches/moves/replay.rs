//! Runs one rank's moves through the executor, over the driver double with memory that is only counted.
//!
//! Each part that moves is a model of its size there, and work is a kernel that takes its seconds.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use shardlock_core::{Access, Bytes, CustomPhase, Machine, ModelId, Op, Part, PartId, PartSet};
use shardlock_core::{PhaseId, Pool, Role, Target, Transition};
use shardlock_gpu::collectives::InProcess;
use shardlock_gpu::device::{Card, CudaDevice, Device, Stream};
use shardlock_gpu::{Executor, Setup, Source};
use shardlock_job::{End, Job, Schedule};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype, Tensor};
use shardlock_tests::double::Driver;

use crate::Result;

/// The optimizer's state and every host copy exist by the last of these.
const STEPS: usize = 4;
const WIDTH: u64 = 64;

struct Untouched;

impl Source for Untouched {
    fn read(&self, _: &Tensor, _: Range<u64>, _: Dtype, _: &mut [u8]) -> shardlock_gpu::Result<()> {
        Ok(())
    }
}

/// A model for each of `parts`, and a phase of the same number that writes it.
fn stand_ins(machine: &Machine, parts: &[PartId]) -> Result<Setup> {
    let spec = machine.spec();
    let mut pool = Pool::new(1, Bytes::gib(1024));
    pool.offload_chunk = spec.pools[0].offload_chunk;
    let mut setup = Setup::colocated(pool);
    for (index, id) in parts.iter().enumerate() {
        let rows = spec.models[id.model.index()].size(id.part).shard.0 / 4 / WIDTH;
        let architecture = Architecture::from_config(&format!(
            r#"{{ "model_type": "llama", "vocab_size": {rows}, "hidden_size": {WIDTH},
                  "intermediate_size": 1, "num_hidden_layers": 1, "num_attention_heads": 1,
                  "tie_word_embeddings": true }}"#
        ))?;
        let name = format!("part{index}");
        let (settings, source) = (Settings::default(), Arc::new(Untouched));
        let model = setup.add_model(&name, Role::Teacher, &architecture, &settings, source)?;
        setup.spec.models[index].refreshed = true;
        let mut written = PartSet::EMPTY;
        written.insert(model.part(Part::Weights));
        setup.spec.phases.extend([CustomPhase::new(PartSet::EMPTY, written)]);
        setup.names.add_phase(&name)?;
    }
    Ok(setup)
}

/// The seconds of a step in which no kernel runs, on the double's clock.
pub(crate) fn waited(driver: &Driver, job: &Job, schedule: &Schedule) -> Result<f64> {
    let mut machine = job.machine(End::Low).unbounded();
    let spec = machine.spec().clone();
    let moves = |id: &PartId| {
        let model = &spec.models[id.model.index()];
        let has_bytes = model.size(id.part).shard > Bytes::ZERO && id.part != Part::Grads;
        has_bytes && !model.is_engine() && !model.streams(id.part)
    };
    let parts: Vec<_> = spec.parts().filter(moves).collect();
    let device = CudaDevice::open(0)?;
    let stream = device.native_stream(Stream::Compute);
    let group = InProcess::group(1, Duration::from_secs(60)).remove(0);
    let card = Card::new(device, Bytes::MAX);
    let mut executor = Executor::new(&stand_ins(&machine, &parts)?, card.clone(), Box::new(group))?;
    let stand_in = |id: PartId| parts.iter().position(|&it| it == id).map(|at| ModelId(at as u8));
    for model in parts.iter().filter_map(|&id| stand_in(id)) {
        for transition in
            [Transition::Shard(model), Transition::Fill(model), Transition::Tie(model)]
        {
            executor.run(transition)?;
        }
    }
    // The stand-in's form of a move.
    let moved = |op: &Op| {
        let Op::Do(transition) = *op else { return None };
        let of = |it: Target| stand_in(it.model.part(it.part.unwrap_or(Part::Weights)));
        Some(match transition {
            Transition::Offload { target, asynchronous } => {
                Transition::Offload { target: of(target)?.into(), asynchronous }
            }
            Transition::OffloadChunks { part, chunks, asynchronous } => {
                let part = stand_in(part)?.part(Part::Weights);
                Transition::OffloadChunks { part, chunks, asynchronous }
            }
            Transition::Onload { target, asynchronous, keep_host } => {
                // Under PyTorch's allocator, a host copy is kept only where the move says so.
                let keep_host = keep_host.or(Some(false));
                Transition::Onload { target: of(target)?.into(), asynchronous, keep_host }
            }
            Transition::Wait(Some(target)) => Transition::Wait(Some(of(target)?.into())),
            Transition::Wait(None) => transition,
            _ => return None,
        })
    };

    let mut waited = 0.0;
    for ops in [&schedule.init].into_iter().chain([&schedule.step; STEPS]) {
        waited = 0.0;
        for (at, op) in ops.iter().enumerate() {
            let Op::Do(transition) = *op else { return Err("a block is not replayed".into()) };
            let effects = machine.apply(transition)?;
            let seconds = job.seconds_of(transition);
            let mut run = || -> Result<()> {
                if let Some(own) = moved(op) {
                    let next = ops.get(at + 1).and_then(moved).unwrap_or(Transition::Trim);
                    return Ok(executor.run_before(own, next)?);
                }
                driver.compute(stream, Duration::from_secs_f64(seconds));
                card.synchronize(Stream::Compute)?;
                let written = effects.changes().iter().filter(|it| it.access == Access::Update);
                for model in written.filter_map(|change| stand_in(change.part)) {
                    // Before its first step, an optimizer's stand-in may be anywhere.
                    executor.run(Transition::onload(model))?;
                    let write = Transition::Run(PhaseId(model.0));
                    executor.work(write, |_| Ok::<_, shardlock_gpu::Error>(()))?;
                }
                Ok(())
            };
            let mut outcome = Ok(());
            waited += driver.time(|| outcome = run()).as_secs_f64() - seconds;
            outcome?;
        }
    }
    Ok(waited)
}

//! Ranks as threads, with a toy trainer and each rank's own outcome.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::thread;

use shardlock_core::{Contents, Part, PartId, Transition};
use shardlock_gpu::device::Span;
use shardlock_gpu::ranks::{Choice, Rank};
use shardlock_gpu::{Executor, Pass, Result, Setup};
use shardlock_model::Dtype;
use tempfile::TempDir;

use crate::support::{ACTOR, lines, open, provide_folder};

/// The bytes of all that is claimed to be valid, by rank, part, tensor and rows.
pub(crate) type Values = BTreeMap<(usize, PartId, usize, [u64; 2]), Vec<u8>>;

pub(crate) struct Team {
    pub(crate) executors: Vec<Executor>,
    _folder: Option<TempDir>,
}

impl Team {
    pub(crate) fn new(setup: Setup) -> Self {
        Self::on(open(Choice::Host, &setup), setup)
    }

    pub(crate) fn on(ranks: Vec<Rank>, mut setup: Setup) -> Self {
        let folder = provide_folder(&mut setup);
        let start = |_, rank: Rank| Executor::new(&setup, rank.card, rank.group).unwrap();
        Self { executors: on_threads(ranks, start), _folder: folder }
    }

    pub(crate) fn each<T: Send>(
        &mut self,
        body: impl Fn(usize, &mut Executor) -> T + Sync,
    ) -> Vec<T> {
        on_threads(&mut self.executors, body)
    }

    pub(crate) fn attempt(&mut self, line: &str) -> Vec<Result<u64>> {
        self.each(|_, executor| perform(executor, line))
    }

    /// Runs the [`lines`] of `text`, and returns a hash of all that passes were given.
    pub(crate) fn run(&mut self, text: &str) -> u64 {
        let mut seen = DefaultHasher::new();
        for line in lines(text) {
            for outcome in self.attempt(line) {
                outcome.unwrap_or_else(|error| panic!("{line}: {error}")).hash(&mut seen);
            }
        }
        seen.finish()
    }

    /// The message of each rank, for a transition that must fail on all.
    pub(crate) fn errors(&mut self, line: &str) -> Vec<String> {
        self.attempt(line).into_iter().map(|it| it.unwrap_err().to_string()).collect()
    }

    pub(crate) fn values(&self) -> Values {
        let mut values = Values::new();
        for (rank, executor) in self.executors.iter().enumerate() {
            let machine = executor.machine();
            let is_valid = |id: &PartId| machine.part(*id).contents != Contents::Undefined;
            for part in machine.spec().parts().filter(is_valid) {
                for view in executor.views(part) {
                    for index in 0..view.layout().tensors().len() {
                        let slice = view.slice(index);
                        let mut bytes =
                            vec![0; view.layout().dtype().bytes(slice.elements()).0 as usize];
                        view.read(index, &mut bytes).unwrap();
                        let Range { start, end } = slice.rows;
                        let other = values.insert((rank, part, index, [start, end]), bytes.clone());
                        assert!(other.is_none_or(|other| other == bytes), "two copies differ");
                    }
                }
            }
        }
        values
    }

    /// Every number of a part of the actor that is sharded over all ranks, in tensor order.
    pub(crate) fn whole<T: bytemuck::Pod>(&self, part: Part) -> Vec<T> {
        let values = self.values().into_iter().filter(|(key, _)| key.1 == ACTOR.part(part));
        let by_rows: BTreeMap<_, _> = values.map(|(key, bytes)| ((key.2, key.3), bytes)).collect();
        let bytes: Vec<u8> = by_rows.into_values().flatten().collect();
        bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }
}

pub(crate) fn on_threads<T: Send, R: Send>(
    inputs: impl IntoIterator<Item = T>,
    body: impl Fn(usize, T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let body = &body;
        let start = |(rank, input)| scope.spawn(move || body(rank, input));
        let threads: Vec<_> = inputs.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs one transition, and returns a hash of what its pass was given. The gradients are the
/// gathered parameters themselves, so a wrong gather spoils the training too.
pub(crate) fn perform(executor: &mut Executor, line: &str) -> Result<u64> {
    let transition = executor.names().parse(line).unwrap();
    let mut seen = DefaultHasher::new();
    if !Pass::is_for(transition) {
        return executor.run(transition).map(|()| 0);
    }
    executor.work(transition, |pass| {
        let order = pass.order().to_vec();
        for (index, &unit) in order.iter().enumerate() {
            let tensors = gather::<u16>(pass, unit)?;
            tensors.hash(&mut seen);
            if matches!(transition, Transition::Backward { .. }) && index >= order.len() / 2 {
                let trained = &tensors[tensors.len() - pass.trained_tensors(unit).len()..];
                pass.reduce_from(unit, pass.dtype(), &spans(trained))?;
            }
        }
        Result::<()>::Ok(())
    })?;
    Ok(seen.finish())
}

pub(crate) fn gather<T: bytemuck::Pod>(pass: &mut Pass<'_>, unit: usize) -> Result<Vec<Vec<T>>> {
    let sizes =
        pass.tensors(unit).into_iter().map(|it| pass.dtype().bytes(it.elements()).0 as usize);
    let mut tensors: Vec<_> = sizes.map(|size| vec![T::zeroed(); size / size_of::<T>()]).collect();
    pass.gather_into(unit, &Vec::from_iter(tensors.iter_mut().map(|it| Span::of_mut(it))))?;
    Ok(tensors)
}

/// A `backward` of the actor, in which the gradient of its nth number is `gradient(n)`.
pub(crate) fn backward(executor: &mut Executor, gradient: impl Fn(usize) -> f32) -> Result<()> {
    executor.work(Transition::backward(ACTOR), |pass| {
        let mut gradients = (0..).map(&gradient);
        (0..pass.units()).try_for_each(|unit| {
            let sizes = pass.trained_tensors(unit).into_iter().map(|it| it.elements() as usize);
            let tensors: Vec<Vec<_>> =
                sizes.map(|size| gradients.by_ref().take(size).collect()).collect();
            pass.reduce_from(unit, Dtype::F32, &spans(&tensors))
        })
    })
}

fn spans<T: bytemuck::Pod>(tensors: &[Vec<T>]) -> Vec<Span<'_>> {
    tensors.iter().map(|tensor| Span::of(tensor)).collect()
}

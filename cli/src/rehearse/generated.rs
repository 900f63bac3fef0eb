//! Generated weights, made on every core. One core takes a quarter of a minute for a 7B model.

use std::ops::Range;
use std::thread;

use shardlock_gpu::{Initial, Result, Source};
use shardlock_model::layout::buckets;
use shardlock_model::{Dtype, Tensor};

/// Fewer elements than this are not worth starting a thread for.
const SHARE_MIN: u64 = 1 << 19;

/// The same values as `Initial(0)`.
pub(super) struct Generated {
    threads: u64,
}

impl Generated {
    pub(super) fn new() -> Self {
        Self { threads: thread::available_parallelism().map_or(1, |cores| cores.get() as u64) }
    }
}

impl Source for Generated {
    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        dtype: Dtype,
        into: &mut [u8],
    ) -> Result<()> {
        let count = elements.end.saturating_sub(elements.start);
        let share = count.div_ceil(self.threads).max(SHARE_MIN);
        if count <= share {
            return Initial(0).read(tensor, elements, dtype, into);
        }
        let read = |(elements, into)| Initial(0).read(tensor, elements, dtype, into);
        let length = dtype.bytes(share).0 as usize;
        let shares = buckets(elements.clone(), share).zip(into.chunks_mut(length));
        let all_read = thread::scope(|scope| {
            let start = |share| thread::Builder::new().spawn_scoped(scope, move || read(share));
            let threads: Vec<_> = shares.map(start).collect();
            threads.into_iter().all(|thread| matches!(thread.map(|it| it.join()), Ok(Ok(Ok(())))))
        });
        // This gives the error, or the values if a thread could not be started.
        if all_read { Ok(()) } else { Initial(0).read(tensor, elements, dtype, into) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_do_not_depend_on_the_threads() {
        let tensor = Tensor::new("model.embed_tokens.weight", [4 * SHARE_MIN / 64, 64]);
        let elements = 7..3 * SHARE_MIN + 11;
        let read = |source: &dyn Source| {
            let mut bytes = vec![0; Dtype::Bf16.bytes(elements.end - elements.start).0 as usize];
            source.read(&tensor, elements.clone(), Dtype::Bf16, &mut bytes).unwrap();
            bytes
        };
        let expected = read(&Initial(0));
        for threads in [2, 3, 64] {
            assert!(read(&Generated { threads }) == expected, "{threads} threads");
        }
    }
}

//! The only source of chance.

/// Draws choices from a seed, or from a fuzzer's bytes.
///
/// The generator is SplitMix64, written out so that no other crate's release changes a seed's run.
#[derive(Clone, Debug)]
pub struct ChoiceSource<'a> {
    state: u64,
    tape: Option<&'a [u8]>,
}

impl<'a> ChoiceSource<'a> {
    /// Endless choices that depend only on `seed`.
    pub fn seeded(seed: u64) -> Self {
        Self { state: seed, tape: None }
    }

    /// One choice for each byte, so that a small change to `tape` is a small change to the run.
    pub fn from_tape(tape: &'a [u8]) -> Self {
        Self { state: 0, tape: Some(tape) }
    }

    /// Whether a tape has ended. Every choice is then 0.
    pub fn is_spent(&self) -> bool {
        self.tape.is_some_and(<[u8]>::is_empty)
    }

    /// A number below `bound`, or 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next_fraction()) * u128::from(bound)) >> 64) as u64
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: u64) -> bool {
        self.below(times) + 1 == times
    }

    /// One of `options`.
    pub fn pick<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        const { assert!(N > 0) };
        options[self.below(N as u64) as usize]
    }

    /// One of `options`, if there are any.
    pub fn among<T>(&mut self, options: impl IntoIterator<Item = T>) -> Option<T> {
        let mut options: Vec<T> = options.into_iter().collect();
        let index = self.below(options.len() as u64) as usize;
        (index < options.len()).then(|| options.swap_remove(index))
    }

    /// A fraction of 2^64.
    pub(crate) fn next_fraction(&mut self) -> u64 {
        if let Some(tape) = &mut self.tape {
            return u64::from_le_bytes([tape.split_off_first().copied().unwrap_or(0); 8]);
        }
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |bits: u64, shift: u32, by: u64| (bits ^ (bits >> shift)).wrapping_mul(by);
        let bits = mix(mix(self.state, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }
}

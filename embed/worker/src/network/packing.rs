//! How the sequences of a micro-batch become rows, and who attends to whom.

use std::ops::Range;

use crate::Sequence;

/// The most queries whose scores exist at once, which keeps attention's memory linear.
pub(crate) const QUERIES_MAX: usize = 128;

/// Which positions a pass reads its head at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reads {
    /// The one before each token of the response.
    Response,
    /// The last that is not this padding token, which is where transformers reads a classifier.
    Last(Option<u64>),
}

/// Queries that are attended together.
#[derive(Clone, Debug)]
pub(crate) struct QueryBlock {
    pub queries: Range<usize>,
    /// The rows of a shared prompt, and the sequence's own up to the last query. The first may be
    /// empty.
    pub keys: [Range<usize>; 2],
}

/// A row that the head is read at.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Readout {
    pub row: usize,
    /// The index of the sequence in the batch, and of the token in its response.
    pub place: (usize, usize),
    /// The token that comes next.
    pub next: u32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Packing {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// They cover every row, in order.
    pub blocks: Vec<QueryBlock>,
    pub readouts: Vec<Readout>,
}

impl Packing {
    /// Lays out the `chosen` sequences of `batch`, in a number of rows that `ranks` divides.
    ///
    /// When `packed`, there is no padding, and neighbours with the same prompt share its rows.
    /// Otherwise every sequence takes as many rows as the longest.
    pub(crate) fn new(
        batch: &[Sequence],
        chosen: Range<usize>,
        reads: Reads,
        packed: bool,
        ranks: usize,
    ) -> Self {
        let longest = batch[chosen.clone()].iter().map(Sequence::tokens).max().unwrap_or(0);
        let mut packing = Self::default();
        let mut prompt_rows = 0..0;
        for index in chosen.clone() {
            let Sequence { prompt, response } = &batch[index];
            if !packed || index == chosen.start || *prompt != batch[index - 1].prompt {
                prompt_rows = packing.push(0..0, prompt);
            }
            let mut own = response.clone();
            match (packed, reads) {
                (false, _) => own.resize(longest - prompt.len(), 0),
                // Nothing is read at the last token.
                (true, Reads::Response) => drop(own.pop()),
                (true, Reads::Last(_)) => {}
            }
            let own_rows = packing.push(prompt_rows.clone(), &own);
            let mut rows = (prompt_rows.end - 1..prompt_rows.end).chain(own_rows);
            match reads {
                Reads::Response => packing.readouts.extend(
                    rows.zip(response).enumerate().map(|(token, (row, &next))| Readout {
                        row,
                        place: (index, token),
                        next,
                    }),
                ),
                Reads::Last(pad) => {
                    let last = response.iter().rposition(|&token| Some(token.into()) != pad);
                    packing.readouts.extend(
                        rows.nth(last.map_or(0, |last| last + 1)).map(|row| Readout {
                            row,
                            place: (index, 0),
                            next: 0,
                        }),
                    )
                }
            }
        }
        let rows = packing.tokens.len();
        packing.push(0..0, &vec![0; rows.next_multiple_of(ranks) - rows]);
        packing
    }

    /// Adds `tokens` that follow those in the rows of `prefix`, and returns their rows.
    fn push(&mut self, prefix: Range<usize>, tokens: &[u32]) -> Range<usize> {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend((prefix.len() as u32..).take(tokens.len()));
        for start in rows.clone().step_by(QUERIES_MAX) {
            let end = rows.end.min(start + QUERIES_MAX);
            self.blocks
                .push(QueryBlock { queries: start..end, keys: [prefix.clone(), rows.start..end] });
        }
        rows
    }
}

//! Which layers each chunk of the pipeline has, and which counts must divide.

use std::ops::Range;
use std::str::FromStr;

use shardlock_core::{Divided, Division};

use super::config::{Config, LayerSplit};
use crate::Architecture;
use crate::architecture::Stage as Piece;

/// The most chunks in a pipeline, over all stages. The deepest real models have about 130 layers.
pub const CHUNKS_MAX: u32 = 1024;
/// The longest layout, once its repeats are written out.
const SYMBOLS_MAX: usize = 1 << 14;

/// A `pipeline_model_parallel_layout`, such as `Et*3|(tt|)*29,m|L`.
///
/// `E` is the embedding, `t` a layer, `m` a layer for multi-token prediction and `L` the loss.
/// `|` ends a chunk. Chunks go to the stages in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The layers of each chunk, and those for multi-token prediction.
    chunks: Vec<(u32, u32)>,
}

/// Why a text is no [`Layout`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum LayoutError {
    #[error("a layout has only E, t, m, L and |, with repeats, and not {0:?}")]
    Symbol(char),
    #[error("a repeat is written `t*3` or `(tt|)*3`")]
    Repeat,
    #[error("a layout begins with its only E, and ends with its only L")]
    Ends,
    #[error("every t of a layout comes before its first m")]
    Order,
    #[error("a layout has at most {SYMBOLS_MAX} symbols and {CHUNKS_MAX} chunks")]
    TooLong,
}

impl FromStr for Layout {
    type Err = LayoutError;

    fn from_str(text: &str) -> Result<Self, LayoutError> {
        let symbols = written_out(&text.replace(',', ""))?;
        if let Some(unknown) = symbols.chars().find(|&symbol| !"EtmL|".contains(symbol)) {
            return Err(LayoutError::Symbol(unknown));
        }
        let flat = symbols.replace('|', "");
        let inner = flat.strip_prefix('E').and_then(|rest| rest.strip_suffix('L'));
        let inner = inner.filter(|inner| !inner.contains(['E', 'L'])).ok_or(LayoutError::Ends)?;
        if !(symbols.starts_with('E') && symbols.ends_with('L')) {
            return Err(LayoutError::Ends);
        }
        if inner.contains("mt") {
            return Err(LayoutError::Order);
        }
        let count = |chunk: &str, symbol| chunk.matches(symbol).count() as u32;
        let chunks: Vec<_> =
            symbols.split('|').map(|it| (count(it, 't'), count(it, 'm'))).collect();
        if chunks.len() > CHUNKS_MAX as usize {
            return Err(LayoutError::TooLong);
        }
        Ok(Self { chunks })
    }
}

/// `text` with its repeats written out. As in Megatron, brackets do not nest.
fn written_out(text: &str) -> Result<String, LayoutError> {
    let mut symbols = String::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let (mut body, mut after) = rest.split_at(first.len_utf8());
        if first == '(' {
            (body, after) = after.split_once(')').ok_or(LayoutError::Repeat)?;
            if body.contains('(') || !after.starts_with('*') {
                return Err(LayoutError::Repeat);
            }
        }
        let mut times = 1;
        if let Some(count) = after.strip_prefix('*') {
            after = count.trim_start_matches(|symbol: char| symbol.is_ascii_digit());
            let digits = count.strip_suffix(after).unwrap_or_default();
            times = digits.parse::<usize>().map_err(|_| LayoutError::Repeat)?;
        }
        let body = if first == '(' { written_out(body)? } else { body.to_owned() };
        if body.len().max(1).saturating_mul(times) > SYMBOLS_MAX - symbols.len() {
            return Err(LayoutError::TooLong);
        }
        symbols += &body.repeat(times);
        rest = after;
    }
    Ok(symbols)
}

impl Layout {
    /// Its chunks, over all stages.
    pub fn chunks(&self) -> u32 {
        self.chunks.len() as u32
    }

    /// Its decoder layers.
    pub fn layers(&self) -> u32 {
        self.chunks.iter().map(|&(layers, _)| layers).sum()
    }

    /// Its layers for multi-token prediction.
    pub fn mtp_layers(&self) -> u32 {
        self.chunks.iter().map(|&(_, mtp)| mtp).sum()
    }
}

/// Consecutive layers that one rank runs in one go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    pub(super) layers: Range<usize>,
    pub(super) mtp_layers: u32,
    pub(super) has_embedding: bool,
    pub(super) has_head: bool,
}

impl Config {
    /// The stages, within the limit.
    pub(super) fn stage_count(&self) -> u32 {
        self.pp.clamp(1, CHUNKS_MAX)
    }

    /// Every chunk in the order of the layers. Chunk `i` is on stage `i % pp`. Layers that do not
    /// divide are dealt as evenly as they can be.
    pub(super) fn chunks(&self, layers: u32) -> Vec<Chunk> {
        let stages = self.stage_count();
        let each = self.virtual_stages.clamp(1, CHUNKS_MAX / stages);
        let count = stages * each;
        let part = |whole: u32, among: u32, index: u32| {
            whole / among.max(1) + u32::from(index < whole % among.max(1))
        };
        let sizes = |index: u32| {
            let is_last = index == count - 1;
            let layers = match &self.split {
                LayerSplit::Layout(layout) => {
                    return layout.chunks.get(index as usize).copied().unwrap_or_default();
                }
                &LayerSplit::Even { embedding, loss } => {
                    let slots = layers.saturating_add(u32::from(embedding) + u32::from(loss));
                    let taken = u32::from(embedding && index == 0) + u32::from(loss && is_last);
                    part(slots, count, index).saturating_sub(taken)
                }
                &LayerSplit::Ends { first, last } => {
                    let stage = index % stages;
                    let given =
                        last.filter(|_| stage == stages - 1).or(first.filter(|_| stage == 0));
                    let (rest, middle) = middle(layers, stages, first, last);
                    let place = stage.saturating_sub(first.is_some().into());
                    part(given.unwrap_or(part(rest, middle, place)), each, index / stages)
                }
            };
            (layers, if is_last { self.mtp_layers } else { 0 })
        };
        let mut start = 0_u32;
        let chunk = |index| {
            let (size, mtp_layers) = sizes(index);
            let has_head = index == count - 1;
            let end = if has_head { layers } else { start.saturating_add(size).min(layers) };
            let layers = std::mem::replace(&mut start, end) as usize..end as usize;
            Chunk { layers, mtp_layers, has_embedding: index == 0, has_head }
        };
        (0..count).map(chunk).collect()
    }

    /// How many of `layers` each stage has, first to last.
    pub fn stage_layers(&self, layers: u32) -> Vec<u32> {
        let mut counts = vec![0; self.stage_count() as usize];
        for (index, chunk) in self.chunks(layers).into_iter().enumerate() {
            counts[index % self.stage_count() as usize] += chunk.layers.len() as u32;
        }
        counts
    }

    /// Whether Megatron can deal `layers` to the chunks so.
    pub fn splits_evenly(&self, layers: u32) -> bool {
        self.layer_divisions(layers).into_iter().all(|(count, among)| count.is_multiple_of(among))
    }

    /// Counts of layers, each with the chunks that share it equally.
    fn layer_divisions(&self, layers: u32) -> Vec<(u32, u32)> {
        let each = self.virtual_stages;
        match self.split {
            LayerSplit::Even { embedding, loss } => {
                let slots = layers.saturating_add(u32::from(embedding) + u32::from(loss));
                vec![(slots, self.pp.saturating_mul(each))]
            }
            LayerSplit::Ends { first, last } => {
                let (rest, middle) = middle(layers, self.pp, first, last);
                let ends = [first, last].into_iter().flatten().map(|given| (given, each));
                [(rest, middle.saturating_mul(each))].into_iter().chain(ends).collect()
            }
            LayerSplit::Layout(_) => Vec::new(),
        }
    }

    /// What has to divide for Megatron to build `architecture` so.
    pub fn divisions(&self, architecture: &Architecture) -> Vec<Division> {
        let narrow = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        let mut all = Vec::new();
        let mut require = |what, count, among| {
            let division = Division { what, count, among };
            if count > 0 && among != 1 && !all.contains(&division) {
                all.push(division);
            }
        };
        require(Divided::Ranks, self.ranks, self.model_ranks());
        // Megatron makes the experts' groups for a dense model too.
        require(Divided::Ranks, self.ranks, self.expert_ranks());
        for division in architecture.head_divisions(self.tp) {
            require(division.what, division.count, division.among);
        }
        require(Divided::Experts, narrow(architecture.dimensions.experts), self.ep);

        for (count, among) in self.layer_divisions(narrow(architecture.dimensions.layers)) {
            require(Divided::Layers, count, among);
        }

        if self.vocabulary_multiple == 0 {
            require(Divided::Vocabulary, narrow(architecture.dimensions.vocabulary), self.tp);
        }
        for piece in architecture.layer_stages() {
            match piece {
                Piece::Mlp { width } => require(Divided::Width, narrow(width), self.tp),
                Piece::Experts { width, .. } => require(Divided::Width, narrow(width), self.etp),
                Piece::Norm | Piece::Attention { .. } => {}
            }
        }
        all
    }
}

/// The layers and the stages that are left when those of the two ends are given.
fn middle(layers: u32, stages: u32, first: Option<u32>, last: Option<u32>) -> (u32, u32) {
    let ends = [first, last].into_iter().flatten();
    ends.fold((layers, stages), |(layers, stages), given| {
        (layers.saturating_sub(given), stages.saturating_sub(1))
    })
}

//! One parameter, and the ways in which ranks divide it.

use std::ops::Range;

/// A named parameter. Wherever it is divided, it is a matrix of [`rows`](Self::rows) by
/// [`columns`](Self::columns), in row-major order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Its name in the publisher's checkpoint. Experts are stacked, as in transformers 5.
    pub name: String,
    /// Its dimensions, outermost first.
    pub shape: Vec<u64>,
    /// How an engine divides it.
    pub split: Split,
    pub(crate) lora: Option<LoraTarget>,
    /// Which of its unit's stages uses it.
    pub(crate) stage: Option<usize>,
}

/// How tensor parallelism divides a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Every rank has all of it.
    Replicated,
    /// Each rank has a run of rows.
    Rows,
    /// Each rank has a run of columns.
    Columns,
    /// Each rank has the rows of whole KV heads. Ranks that outnumber the heads share them.
    KvHeads {
        /// How many heads the rows make up.
        heads: u64,
    },
}

/// The block of a tensor that one tensor-parallel rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// Its rows.
    pub rows: Range<u64>,
    /// Its columns.
    pub columns: Range<u64>,
}

/// The linear map that an adapter is added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LoraTarget {
    pub(crate) inputs: u64,
    pub(crate) outputs: u64,
    /// How many adapters of the given rank are stacked: one per expert and joined projection.
    pub(crate) stacked: u64,
    /// The tensor is stored as `[inputs, outputs]`.
    pub(crate) transposed: bool,
}

/// How the product of an adapter's `B` and `A` adds to the tensor that it adapts, as in PEFT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoraForm {
    /// The tensor is `[outputs, inputs]`, and gets `B A`.
    Plain,
    /// The tensor is `[inputs, outputs]`, as in GPT-2, and gets the transpose of `B A`.
    Transposed,
    /// The tensor is `[experts, outputs, inputs]`. Expert `e` has the `e`th run of rows of `A`, and
    /// every `experts`th column of `B` from column `e` on.
    Stacked,
}

/// The rows that `rank` owns when FSDP2 shards `rows` rows among `shards` ranks.
///
/// Every rank allocates as many rows as rank 0 owns, so the last ranks may own fewer, or none.
pub(crate) fn shard_rows(rows: u64, shards: u32, rank: u32) -> Range<u64> {
    let each = rows.div_ceil(u64::from(shards.max(1)));
    let start = each.saturating_mul(u64::from(rank)).min(rows);
    start..start.saturating_add(each).min(rows)
}

/// The product of `dimensions`, saturating.
pub(crate) fn product(dimensions: &[u64]) -> u64 {
    dimensions.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// The elements that each rank allocates for its shard of a tensor of this shape.
pub(crate) fn shard_elements(shape: &[u64], shards: u32) -> u64 {
    let Some((&rows, rest)) = shape.split_first() else { return 1 };
    shard_rows(rows, shards, 0).end.saturating_mul(product(rest))
}

impl Tensor {
    /// A tensor that an engine replicates and that takes no adapter.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<u64>>) -> Self {
        let name = name.into();
        let shape = shape.into();
        Self { name, shape, split: Split::Replicated, lora: None, stage: None }
    }

    /// How many numbers it holds.
    pub fn elements(&self) -> u64 {
        product(&self.shape)
    }

    /// Dimension 0, along which FSDP2 shards.
    pub fn rows(&self) -> u64 {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The elements in one row.
    pub fn columns(&self) -> u64 {
        product(self.shape.get(1..).unwrap_or_default())
    }

    /// The elements that each of `shards` ranks allocates, padding included.
    pub fn shard_elements(&self, shards: u32) -> u64 {
        shard_elements(&self.shape, shards)
    }

    /// What `rank` holds in an engine of `ranks` tensor-parallel ranks. Rank 0 holds the most.
    pub fn slice(&self, ranks: u32, rank: u32) -> Slice {
        let rows = self.rows();
        let columns = self.columns();
        let whole = Slice { rows: 0..rows, columns: 0..columns };
        match self.split {
            Split::Replicated => whole,
            Split::Rows => Slice { rows: shard_rows(rows, ranks, rank), ..whole },
            Split::Columns => Slice { columns: shard_rows(columns, ranks, rank), ..whole },
            Split::KvHeads { heads } => {
                let owners = u32::try_from(heads).unwrap_or(u32::MAX).clamp(1, ranks.max(1));
                let sharing = ranks.div_ceil(owners).max(1);
                Slice { rows: shard_rows(rows, owners, rank / sharing), ..whole }
            }
        }
    }

    /// Whether it is a stack of routed experts' matrices.
    pub(crate) fn is_routed_experts(&self) -> bool {
        self.shape.len() == 3 && self.name.contains(".experts.")
    }

    /// How an adapter adds to it, if it takes one. [`Architecture::lora`](crate::Architecture::lora)
    /// has an `A` and then a `B` for each such tensor, in the same order.
    pub fn lora_form(&self) -> Option<LoraForm> {
        let target = self.lora?;
        Some(match self.shape.len() {
            3 => LoraForm::Stacked,
            _ if target.transposed => LoraForm::Transposed,
            _ => LoraForm::Plain,
        })
    }

    /// Whether it takes an adapter when `target_modules` has `name`.
    pub fn is_lora_target(&self, name: &str) -> bool {
        let module = self.name.strip_suffix(".weight").unwrap_or(&self.name);
        let is_named =
            module.strip_suffix(name).is_some_and(|it| it.is_empty() || it.ends_with('.'));
        let is_joined = module.ends_with("experts.gate_up_proj");
        self.lora.is_some() && (is_named || is_joined && ["gate_proj", "up_proj"].contains(&name))
    }

    /// The shapes of the `A` and `B` matrices that an adapter of `rank` adds, if any.
    pub(crate) fn lora_shapes(&self, rank: u32) -> Option<[[u64; 2]; 2]> {
        let target = self.lora.filter(|_| rank > 0)?;
        let rank = target.stacked.saturating_mul(u64::from(rank));
        Some([[rank, target.inputs], [target.outputs, rank]])
    }

    /// Those two matrices, named as PEFT saves them.
    pub(crate) fn lora_tensors(&self, rank: u32) -> Option<[Self; 2]> {
        let [a, b] = self.lora_shapes(rank)?;
        let (module, leaf) = self.name.rsplit_once('.')?;
        // PEFT wraps a module once for each stacked parameter, and the first ends up innermost.
        let inner = if leaf == "gate_up_proj" { ".base_layer" } else { "" };
        let matrix = |letter: char, shape: [u64; 2], split: Split| Self {
            split,
            stage: self.stage,
            ..Self::new(format!("base_model.model.{module}{inner}.lora_{letter}.weight"), shape)
        };
        let plain = self.shape == [b[0], a[1]];
        let (a_split, b_split) = match self.split {
            Split::Columns if plain => (Split::Columns, Split::Replicated),
            by_rows if plain => (Split::Replicated, by_rows),
            _ => (Split::Replicated, Split::Replicated),
        };
        Some([matrix('A', a, a_split), matrix('B', b, b_split)])
    }
}

impl Slice {
    /// How many numbers it holds.
    pub fn elements(&self) -> u64 {
        let length = |range: &Range<u64>| range.end.saturating_sub(range.start);
        length(&self.rows).saturating_mul(length(&self.columns))
    }
}

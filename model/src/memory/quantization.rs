//! Quantised weights: those of bitsandbytes, as under QLoRA, and the formats that only engines hold.

use std::collections::BTreeSet;

use serde_json::Value;
use shardlock_core::Bytes;

use crate::{Architecture, Dtype, Tensor, Unit, UnitKind};

/// The 4-bit elements that share one scale.
const BLOCK: u64 = 64;
/// The 8-bit scales that share one fp32 scale, under double quantisation.
const NESTED_BLOCK: u64 = 256;

/// The FP8 elements that share one fp32 scale.
const FP8_BLOCK: u64 = 128 * 128;
/// The fewest INT4 elements that published checkpoints give a 16-bit scale.
const INT4_GROUP: u64 = 32;

/// The most modules that a checkpoint may list as not quantised.
const SKIPPED_MAX: usize = 1024;

/// How a quantised matrix is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantizedFormat {
    /// Four bits, with an fp32 scale for every 64. FP4 takes the same.
    Nf4,
    /// The same, with the scales in eight bits.
    Nf4Double,
    /// LLM.int8: eight bits, with an fp32 scale for every row.
    Int8,
    /// In an engine: eight-bit floats, with an fp32 scale for every 128 by 128.
    Fp8,
    /// In an engine: eight-bit floats, with an fp32 scale for every row at most.
    Fp8Rows,
    /// In an engine: four-bit integers, with a 16-bit scale for every 32, as compressed-tensors has.
    Int4,
}

impl QuantizedFormat {
    /// Whether only an engine can hold it.
    pub fn is_for_engines(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Rows | Self::Int4)
    }
}

/// Which matrices of a model are quantised. Those of the decoder layers always are, and the
/// embedding, the head and the routers never.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quantization {
    /// How each is held.
    pub format: QuantizedFormat,
    /// Those in the blocks of a vision or audio encoder are.
    pub towers: bool,
    /// Routed experts are. Transformers 5 stacks them into tensors that bitsandbytes passes over.
    pub experts: bool,
    /// An 8-bit layer holds its input in spite of checkpointing, as it does unless that is reentrant.
    pub pins_inputs: bool,
}

/// The bytes of some quantised matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Packed {
    /// The elements themselves, which a strategy shards and gathers.
    pub(crate) codes: Bytes,
    /// Their scales, which every rank has whole.
    pub(crate) scales: Bytes,
    /// The elements of the largest matrix, which is dequantised whole.
    pub(crate) largest: u64,
}

impl Quantization {
    /// Every linear layer in the blocks of a model, in `format`.
    pub fn new(format: QuantizedFormat) -> Self {
        Self { format, towers: true, experts: true, pins_inputs: false }
    }

    /// Whether it applies to this tensor of `unit`.
    pub(crate) fn covers(self, architecture: &Architecture, unit: &Unit, tensor: &Tensor) -> bool {
        let in_block = unit.kind == UnitKind::Layer || unit.kind == UnitKind::Tower && self.towers;
        let name = tensor.name.as_str();
        let is_router = name.ends_with(".gate.weight") || name.ends_with(".router.weight");
        in_block
            && match tensor.shape.len() {
                2 => name.ends_with(".weight") && !is_router && !name.contains("embed"),
                3 => self.experts && name.contains(".experts."),
                _ => false,
            }
            && !architecture.unquantized.contains(name)
    }

    /// What `elements` of `tensor` take: all of them, or an engine's slice.
    pub(crate) fn pack(self, tensor: &Tensor, elements: u64) -> Packed {
        let blocks = elements.div_ceil(BLOCK);
        let nibbles = Bytes(elements.div_ceil(2));
        let (codes, scales) = match self.format {
            QuantizedFormat::Nf4 => (nibbles, Dtype::F32.bytes(blocks)),
            QuantizedFormat::Nf4Double => {
                (nibbles, Bytes(blocks) + Dtype::F32.bytes(blocks.div_ceil(NESTED_BLOCK)))
            }
            QuantizedFormat::Int8 | QuantizedFormat::Fp8Rows => {
                let row = tensor.shape.last().copied().unwrap_or(1).max(1);
                (Bytes(elements), Dtype::F32.bytes(elements / row))
            }
            QuantizedFormat::Fp8 => {
                (Bytes(elements), Dtype::F32.bytes(elements.div_ceil(FP8_BLOCK)))
            }
            QuantizedFormat::Int4 => (nibbles, Dtype::Bf16.bytes(elements.div_ceil(INT4_GROUP))),
        };
        // Each expert is a matrix of its own.
        let matrices = if tensor.shape.len() == 3 { tensor.rows().max(1) } else { 1 };
        Packed { codes, scales, largest: elements / matrices }
    }
}

impl Architecture {
    /// The format of its checkpoint, if bitsandbytes has quantised that already.
    pub fn quantized_format(&self) -> Option<QuantizedFormat> {
        let config = self.quantization_config.as_ref()?;
        let is_on = |key: &str| config.get(key).and_then(Value::as_bool) == Some(true);
        if self.skipped_modules().len() > SKIPPED_MAX || is_on("llm_int8_has_fp16_weight") {
            None
        } else if is_on("load_in_4bit") && is_on("bnb_4bit_use_double_quant") {
            Some(QuantizedFormat::Nf4Double)
        } else if is_on("load_in_4bit") {
            Some(QuantizedFormat::Nf4)
        } else {
            is_on("load_in_8bit").then_some(QuantizedFormat::Int8)
        }
    }

    /// The format in which an engine holds its checkpoint, if that is FP8 or INT4.
    pub fn engine_format(&self) -> Option<QuantizedFormat> {
        let config = self.quantization_config.as_ref()?;
        if self.skipped_modules().len() > SKIPPED_MAX {
            return None;
        }
        let fp8 = |blocks: Option<&Value>| match blocks {
            Some(Value::Array(_)) => QuantizedFormat::Fp8,
            _ => QuantizedFormat::Fp8Rows,
        };
        match self.quantization.as_deref()? {
            "fp8" => Some(fp8(config.get("weight_block_size"))),
            "compressed-tensors" => {
                let mut groups = config.get("config_groups")?.as_object()?.values();
                let weights = groups.next().filter(|_| groups.next().is_none())?.get("weights")?;
                match (weights.get("type")?.as_str()?, weights.get("num_bits")?.as_u64()?) {
                    ("float", 8) => Some(fp8(weights.get("block_structure"))),
                    ("int", 4) => Some(QuantizedFormat::Int4),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    fn skipped_modules(&self) -> &[Value] {
        let keys: &[&str] = match self.quantization.as_deref() {
            Some("fp8") => &["modules_to_not_convert", "ignored_layers"],
            Some("compressed-tensors") => &["ignore"],
            _ => &["llm_int8_skip_modules"],
        };
        let config = self.quantization_config.as_ref();
        let list = config.and_then(|it| keys.iter().find_map(|key| it.get(key)?.as_array()));
        list.map_or(&[], Vec::as_slice)
    }

    /// The names of the tensors that its checkpoint has left as they were.
    pub(crate) fn skipped_tensors(&self) -> BTreeSet<String> {
        let names = self.tensors().map(|tensor| &tensor.name);
        names.filter(|name| self.skips(name)).cloned().collect()
    }

    /// Whether its checkpoint has left the tensor called `name` as it was.
    fn skips(&self, name: &str) -> bool {
        let mut modules = self.skipped_modules().iter().take(SKIPPED_MAX).filter_map(Value::as_str);
        modules.any(|module| {
            if let Some(pattern) = module.strip_prefix("re:") {
                return matches_pattern(pattern, name.trim_end_matches(".weight"));
            }
            // Versions of Transformers nest the parts of a multimodal model differently.
            let module = module.trim_start_matches("model.").trim_start_matches("language_model.");
            let module = module.trim_start_matches("model.");
            name.match_indices(module).any(|(start, _)| {
                let (before, after) = (&name[..start], &name[start + module.len()..]);
                (before.is_empty() || before.ends_with('.')) && after.starts_with('.')
            })
        })
    }
}

/// Whether `pattern` matches the start of `module`. It knows what lists of ignored modules use:
/// `.*`, `\.`, a closing `$`, and groups of alternatives that do not nest.
fn matches_pattern(pattern: &str, module: &str) -> bool {
    let pattern = pattern.trim_start_matches('^').replace("\\.", ".");
    let (pattern, is_whole) = pattern.strip_suffix('$').map_or((&*pattern, false), |it| (it, true));
    // Whether what has been read of the pattern can end at each byte of the module's name.
    let module = module.as_bytes();
    let mut ends = vec![false; module.len() + 1];
    ends[0] = true;
    let mut rest = pattern;
    while !rest.is_empty() && ends.contains(&true) {
        if let Some(after) = rest.strip_prefix(".*") {
            let first = ends.iter().position(|is_end| *is_end).unwrap_or(0);
            ends[first..].fill(true);
            rest = after;
            continue;
        }
        let group = rest.strip_prefix('(').and_then(|inside| inside.split_once(')'));
        let (words, after) = group.unwrap_or_else(|| {
            let stops = [rest.find(".*"), rest.find('(').filter(|at| *at > 0)];
            rest.split_at(stops.into_iter().flatten().min().unwrap_or(rest.len()))
        });
        let is_end = |end: usize| {
            words
                .split('|')
                .any(|word| module[..end].ends_with(word.as_bytes()) && ends[end - word.len()])
        };
        ends = (0..ends.len()).map(is_end).collect();
        rest = after;
    }
    if is_whole { ends[module.len()] } else { ends.contains(&true) }
}

impl Packed {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            codes: self.codes + other.codes,
            scales: self.scales + other.scales,
            largest: self.largest.max(other.largest),
        }
    }

    pub(crate) fn total(self) -> Bytes {
        self.codes + self.scales
    }
}

/// What `elements` of this tensor of `unit` take, if what is not quantised is in `dtype`.
pub(crate) fn held_bytes(
    architecture: &Architecture,
    quantization: Option<Quantization>,
    dtype: Dtype,
    unit: &Unit,
    tensor: &Tensor,
    elements: u64,
) -> Bytes {
    match quantization.filter(|it| it.covers(architecture, unit, tensor)) {
        Some(quantization) => quantization.pack(tensor, elements).total(),
        None => dtype.bytes(elements),
    }
}

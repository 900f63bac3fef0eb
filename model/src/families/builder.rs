//! Runs a family's statements against a config.

use super::definitions::{Statement, definition};
use super::expression::{Number, Scope};
use super::keys::ConfigSection;
use crate::architecture::Stage;
use crate::config::Config;
use crate::tensor::LoraTarget;
use crate::{Architecture, ConfigError, Dimensions, Split, Tensor, Tie, Unit, UnitKind};

/// The longest list of layers or blocks. The deepest real models have about 130 layers.
const REPEATS_MAX: u64 = 2048;
/// The most tensors. Qwen2.5-Omni has 2,447.
const TENSORS_MAX: usize = 100_000;
/// The most parameters, 280 trillion: any dtype's bytes for them still fit in a `u64` many times.
const PARAMETERS_MAX: u64 = 1 << 48;

type Outcome = Result<(), ConfigError>;

/// Where a statement stands. Each nested body gets its own.
#[derive(Clone)]
struct ModulePosition<'a> {
    section: ConfigSection<'a>,
    /// The module's path, with a final dot.
    prefix: String,
    /// The unit that takes tensors, or `None` for the root.
    unit: Option<usize>,
    stage: Option<usize>,
    in_backbone: bool,
}

struct Builder {
    scope: Scope,
    model: Architecture,
    root: Unit,
    tensors: usize,
    parameters: u64,
}

pub(super) fn run(
    family: &'static Statement,
    config: &Config,
) -> Result<Architecture, ConfigError> {
    let mut builder = Builder {
        scope: Scope::default(),
        model: Architecture::default(),
        root: Unit::new("root", UnitKind::Root, Vec::new()),
        tensors: 0,
        parameters: 0,
    };
    let section = ConfigSection::top(&config.keys);
    let top = ModulePosition {
        section,
        prefix: String::new(),
        unit: None,
        stage: None,
        in_backbone: false,
    };
    let prelude = definition("block", "prelude").ok_or_else(|| family.faulty())?;
    builder.statements(&prelude.body, &top)?;
    builder.statements(&family.body, &top)?;
    let Builder { mut model, root, .. } = builder;
    model.units.push(root);
    Ok(model)
}

impl Statement {
    fn faulty(&self) -> ConfigError {
        ConfigError::Blueprint(format!("{} {}", self.verb, self.words.join(" ")))
    }

    fn word(&self, index: usize) -> Result<&'static str, ConfigError> {
        self.words.get(index).copied().ok_or_else(|| self.faulty())
    }

    fn option(&self, name: &str) -> Option<&'static str> {
        self.words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
}

impl ModulePosition<'_> {
    fn inside(&self, module: &str) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..self.clone() }
    }

    fn path(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }
}

impl Builder {
    fn statements(
        &mut self,
        statements: &'static [Statement],
        place: &ModulePosition<'_>,
    ) -> Outcome {
        let mut taken = false;
        for line in statements {
            match line.verb {
                "if" => {
                    taken = self.scope.value(line.word(0)?)? != 0;
                    if taken {
                        self.nested(line, place)?;
                    }
                }
                "else" if taken => {}
                "else" => self.nested(line, place)?,
                _ => self.statement(line, place)?,
            }
        }
        Ok(())
    }

    /// Runs a statement's body. The names that it binds end with it.
    fn nested(&mut self, line: &'static Statement, place: &ModulePosition<'_>) -> Outcome {
        let bound = self.scope.0.len();
        self.statements(&line.body, place)?;
        self.scope.0.truncate(bound);
        Ok(())
    }

    fn statement(&mut self, line: &'static Statement, place: &ModulePosition<'_>) -> Outcome {
        match line.verb {
            "size" | "optional" | "count" | "flag" | "list" | "marks" => (line.words.iter())
                .try_for_each(|word| place.section.bind(line.verb, word, &mut self.scope)),
            "let" => self.assign(line),
            "use" => {
                let block = definition("block", line.word(0)?).ok_or_else(|| line.faulty())?;
                self.assign(line)?;
                self.statements(&block.body, place)
            }
            "divides" => self.divides(line),
            "config" => {
                let section =
                    place.section.enter(line.word(0)?, line.words.contains(&"or-flat"))?;
                self.nested(line, &ModulePosition { section, ..place.clone() })
            }
            "in" => self.nested(line, &place.inside(line.word(0)?)),
            "each" => self.each(line, place),
            "backbone" => self.backbone(line, &place.inside(line.word(0)?)),
            "unit" => {
                let kind = if place.in_backbone { UnitKind::Layer } else { UnitKind::Tower };
                let inside = self.open_unit(kind, place);
                self.nested(line, &inside)
            }
            "stage" => self.stage(line, place),
            "approximate" => {
                self.model.approximate = true;
                Ok(())
            }
            "embedding" => self.embedding(line, place),
            "head" => self.head(line, place),
            "linear" | "weight" | "tensor" => self.tensor(line, place),
            _ => Err(line.faulty()),
        }
    }

    fn assign(&mut self, line: &'static Statement) -> Outcome {
        for (name, expression) in line.words.iter().filter_map(|word| word.split_once('=')) {
            self.scope.bind(name, self.scope.evaluate(expression)?);
        }
        Ok(())
    }

    fn divides(&self, line: &Statement) -> Outcome {
        let part = self.scope.evaluate(line.word(0)?)?;
        let whole = self.scope.evaluate(line.word(1)?)?;
        if whole.value.is_multiple_of(part.value) {
            return Ok(());
        }
        Err(part.refuse(format!("it must divide {}", whole.quote())))
    }

    fn each(&mut self, line: &'static Statement, place: &ModulePosition<'_>) -> Outcome {
        let (variable, count) = line.word(1)?.split_once('=').ok_or_else(|| line.faulty())?;
        let count = self.scope.evaluate(count)?;
        if count.value > REPEATS_MAX {
            return Err(count.refuse(format!("at most {REPEATS_MAX} layers or blocks are read")));
        }
        for index in 0..count.value {
            self.scope.bind(variable, Number::plain(index));
            self.nested(line, &place.inside(&format!("{}.{index}", line.word(0)?)))?;
            self.scope.0.pop();
            if self.tensors > TENSORS_MAX {
                return Err(count.refuse(format!("that makes more than {TENSORS_MAX} tensors")));
            }
        }
        Ok(())
    }

    fn backbone(&mut self, line: &'static Statement, place: &ModulePosition<'_>) -> Outcome {
        let value = |name| self.scope.value(name);
        self.model.dimensions = Dimensions {
            vocabulary: value("vocab_size")?,
            hidden: value("hidden_size")?,
            layers: value("num_hidden_layers")?,
            heads: value("num_attention_heads")?,
            kv_heads: value("kv_heads")?,
            head_size: value("head_dim")?,
            positions: value("max_position_embeddings")?,
            experts: value("num_experts")?,
        };
        for name in ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"] {
            self.model.defaulted.extend(self.scope.evaluate(name)?.absent_key());
        }
        self.model.divides_logits = value("divides_logits")? != 0;
        self.model.soft_capped = value("final_logit_softcapping")? != 0;
        self.model.fp32_norms = value("fp32_norms")? != 0;
        place.path().clone_into(&mut self.model.backbone);
        self.nested(line, &ModulePosition { in_backbone: true, ..place.clone() })
    }

    fn open_unit<'a>(&mut self, kind: UnitKind, place: &ModulePosition<'a>) -> ModulePosition<'a> {
        let unit = Some(self.model.units.len());
        self.model.units.push(Unit::new(place.path(), kind, Vec::new()));
        ModulePosition { unit, stage: None, ..place.clone() }
    }

    fn unit(&mut self, place: &ModulePosition<'_>) -> &mut Unit {
        place.unit.and_then(|index| self.model.units.get_mut(index)).unwrap_or(&mut self.root)
    }

    fn option(&self, line: &Statement, name: &str) -> Result<u64, ConfigError> {
        line.option(name).map_or(Ok(0), |expression| self.scope.value(expression))
    }

    fn stage(&mut self, line: &'static Statement, place: &ModulePosition<'_>) -> Outcome {
        let option = |name| self.option(line, name);
        let stage = match line.word(0)? {
            "norm" => Stage::Norm,
            "attention" => Stage::Attention {
                query: option("query")?,
                key: option("key")?,
                value: option("value")?,
                output: option("output")?,
                normed: option("normed")? != 0,
                cached: option("cached")?,
            },
            "mlp" => Stage::Mlp { width: option("width")? },
            "experts" => Stage::Experts { width: option("width")?, active: option("active")? },
            _ => return Err(line.faulty()),
        };
        let stages = &mut self.unit(place).stages;
        let inside = ModulePosition { stage: Some(stages.len()), ..place.clone() };
        stages.push(stage);
        self.nested(line, &inside)
    }

    fn embedding(&mut self, line: &Statement, place: &ModulePosition<'_>) -> Outcome {
        let mut place = place.inside(line.word(0)?);
        if self.scope.value("tie_word_embeddings")? == 0 {
            place = self.open_unit(UnitKind::Embedding, &place);
        }
        self.model.embedding = format!("{}weight", place.prefix);
        let shape = self.shape(["vocab_size", "hidden_size"])?;
        let tensor = Tensor { split: Split::Rows, ..Tensor::new(&self.model.embedding, shape) };
        self.add(tensor, &place);
        Ok(())
    }

    fn head(&mut self, line: &Statement, place: &ModulePosition<'_>) -> Outcome {
        let name = format!("{}{}.weight", place.prefix, line.word(0)?);
        self.model.head.clone_from(&name);
        if self.scope.value("tie_word_embeddings")? != 0 {
            self.model.ties.push(Tie { tensor: self.model.embedding.clone(), alias: name });
            return Ok(());
        }
        let shape = self.shape(["vocab_size", "hidden_size"])?;
        let lora = lora_target(&shape, self.option(line, "lora")?, false);
        self.add(Tensor { split: Split::Rows, lora, ..Tensor::new(name, shape) }, place);
        Ok(())
    }

    fn tensor(&mut self, line: &Statement, place: &ModulePosition<'_>) -> Outcome {
        let module = format!("{}{}", place.prefix, line.word(0)?);
        let sizes = line.words.iter().skip(1).take_while(|word| !word.contains('='));
        let mut shape = self.shape(sizes.copied())?;
        let mut split = match line.option("split") {
            None => Split::Replicated,
            Some("rows") => Split::Rows,
            Some("columns") => Split::Columns,
            Some("kv") => Split::KvHeads { heads: self.scope.value("kv_heads")? },
            Some(_) => return Err(line.faulty()),
        };
        let bias = (self.option(line, "bias")? != 0).then(|| Tensor {
            split: if split == Split::Columns { Split::Replicated } else { split },
            ..Tensor::new(format!("{module}.bias"), shape.get(..1).unwrap_or_default())
        });
        let adapters = if line.verb == "linear" { 1 } else { self.option(line, "lora")? };
        let transposed = self.option(line, "transposed")? != 0;
        let lora = lora_target(&shape, adapters, transposed);
        if transposed {
            shape.reverse();
            split = if split == Split::Rows { Split::Columns } else { Split::Rows };
        }
        let name = if line.verb == "tensor" { module } else { module + ".weight" };
        self.add(Tensor { split, lora, ..Tensor::new(name, shape) }, place);
        if let Some(bias) = bias {
            self.add(bias, place);
        }
        Ok(())
    }

    /// Evaluates a tensor's dimensions, and counts it towards the limit on parameters.
    fn shape(
        &mut self,
        sizes: impl IntoIterator<Item = &'static str>,
    ) -> Result<Vec<u64>, ConfigError> {
        let mut shape = Vec::new();
        let mut largest = Number::default();
        for size in sizes {
            let size = self.scope.evaluate(size)?;
            if size.value == 0 {
                return Err(size.refuse("that leaves a tensor with no elements"));
            }
            shape.push(size.value);
            largest = std::cmp::max_by_key(largest, size, |number| number.value);
        }
        self.parameters = self.parameters.saturating_add(crate::tensor::product(&shape));
        if self.parameters > PARAMETERS_MAX {
            return Err(largest.refuse("that makes more than 280 trillion parameters"));
        }
        Ok(shape)
    }

    fn add(&mut self, tensor: Tensor, place: &ModulePosition<'_>) {
        self.tensors += 1;
        self.unit(place).tensors.push(Tensor { stage: place.stage, ..tensor });
    }
}

fn lora_target(shape: &[u64], adapters: u64, transposed: bool) -> Option<LoraTarget> {
    let (experts, outputs, inputs) = match *shape {
        [outputs, inputs] => (1, outputs, inputs),
        [experts, outputs, inputs] => (experts, outputs, inputs),
        _ => return None,
    };
    (adapters > 0).then(|| LoraTarget {
        inputs,
        outputs,
        stacked: experts.saturating_mul(adapters),
        transposed,
    })
}

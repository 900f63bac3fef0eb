//! What TRL, Transformers, PEFT and PyTorch do with what a script gives them.

use super::calls::{Arguments, ends, is_among};
use super::paths::FILE;
use super::reader::{Reader, Result};
use super::values::{Entry, Id, Object, Shape, Value};
use crate::read::error::Unknown;

/// The class of every loaded model. Its entries are the arguments that it was loaded with.
pub(super) const MODEL: &str = "transformers.PreTrainedModel";
pub(super) const MODEL_NAME: &str = "name_or_path";

/// Fields with their defaults, as Python writes them.
pub(super) type Defaults = &'static [(&'static str, &'static str)];

#[rustfmt::skip]
const MODEL_CONFIG: Defaults = &[
    ("model_name_or_path", "None"), ("model_revision", "main"), ("dtype", "float32"),
    ("attn_implementation", "None"), ("use_peft", "False"), ("lora_r", "16"), ("lora_alpha", "32"),
    ("lora_dropout", "0.05"), ("lora_target_modules", "None"), ("lora_target_parameters", "None"),
    ("lora_modules_to_save", "None"), ("lora_task_type", "CAUSAL_LM"), ("use_rslora", "False"),
    ("use_dora", "False"), ("load_in_8bit", "False"), ("load_in_4bit", "False"),
    ("bnb_4bit_quant_type", "nf4"), ("use_bnb_nested_quant", "False"),
    ("bnb_4bit_quant_storage", "None"),
    // Earlier releases have these.
    ("torch_dtype", "None"), ("trust_remote_code", "False"),
];

#[rustfmt::skip]
const SCRIPT_ARGUMENTS: Defaults = &[
    ("dataset_name", "?"), ("dataset_config", "None"), ("dataset_train_split", "train"),
    ("dataset_test_split", "test"), ("dataset_streaming", "False"),
    ("ignore_bias_buffers", "False"), ("gradient_checkpointing_use_reentrant", "False"),
];

const DATASET_MIXTURE: Defaults =
    &[("datasets", "?"), ("streaming", "False"), ("test_split_size", "None")];

/// Those of a trainer's configuration that scripts read. Any other is unknown until it is set.
#[rustfmt::skip]
const TRAINING: Defaults = &[
    ("per_device_train_batch_size", "8"), ("per_device_eval_batch_size", "8"),
    ("gradient_accumulation_steps", "1"), ("gradient_checkpointing", "True"), ("use_vllm", "False"),
    ("use_liger_kernel", "False"), ("vllm_enable_sleep_mode", "False"), ("fp16", "False"),
    ("eval_strategy", "no"), ("do_eval", "False"), ("push_to_hub", "False"), ("deepspeed", "None"),
    ("model_init_kwargs", "None"), ("resume_from_checkpoint", "None"), ("num_generations", "8"),
    ("teacher_model_name_or_path", "None"), ("reward_model_path", "None"),
];

/// How `get_peft_config` fills a `LoraConfig` from a `ModelConfig`.
#[rustfmt::skip]
pub(super) const LORA_FIELDS: [(&str, &str); 8] = [
    ("r", "lora_r"), ("lora_alpha", "lora_alpha"), ("lora_dropout", "lora_dropout"),
    ("target_modules", "lora_target_modules"), ("target_parameters", "lora_target_parameters"),
    ("modules_to_save", "lora_modules_to_save"), ("use_rslora", "use_rslora"),
    ("use_dora", "use_dora"),
];

/// How `get_quantization_config` fills a `BitsAndBytesConfig`.
#[rustfmt::skip]
pub(super) const QUANTISATION_FIELDS: [(&str, &str); 5] = [
    ("load_in_4bit", "load_in_4bit"), ("load_in_8bit", "load_in_8bit"),
    ("bnb_4bit_quant_type", "bnb_4bit_quant_type"),
    ("bnb_4bit_quant_storage", "bnb_4bit_quant_storage"),
    ("bnb_4bit_use_double_quant", "use_bnb_nested_quant"),
];

const MODEL_METHODS: &str = "add_adapter bfloat16 cpu cuda eval float \
    gradient_checkpointing_disable gradient_checkpointing_enable half load_adapter \
    merge_and_unload to train";

/// The name of a class or a function of TRL, Transformers or PEFT.
pub(super) fn library_name(value: &Value) -> Option<&str> {
    let Value::Imported(path) = value.bare() else { return None };
    match ends(path) {
        ("trl" | "transformers" | "peft", name) => Some(name),
        // It comes from an `import *`, or from a cell that is not here.
        ("builtins", name) if name.ends_with("Trainer") || name.ends_with("Config") => Some(name),
        _ => None,
    }
}

/// The fields of a library's dataclass, unless it has too many to list.
pub(super) fn listed_fields(class: &str) -> Option<Defaults> {
    match class {
        "ModelConfig" => Some(MODEL_CONFIG),
        "ScriptArguments" => Some(SCRIPT_ARGUMENTS),
        "DatasetMixtureConfig" => Some(DATASET_MIXTURE),
        _ => None,
    }
}

/// Whether the key describes the model, so that a trainer's configuration cannot set it.
pub(super) fn is_model_field(name: &str) -> bool {
    name != "trust_remote_code" && MODEL_CONFIG.iter().any(|(field, _)| *field == name)
}

pub(super) fn is_flag(name: &str) -> bool {
    let mut all = MODEL_CONFIG.iter().chain(TRAINING);
    all.any(|(field, default)| *field == name && ["True", "False"].contains(default))
}

/// Whether a class is the configuration of one of TRL's trainers.
pub(super) fn is_training_config(class: &Value) -> bool {
    let is_trl =
        matches!(class, Value::Imported(path) if ["trl", "builtins"].contains(&ends(path).0));
    library_name(class).is_some_and(|name| {
        is_trl
            && name.ends_with("Config")
            && listed_fields(name).is_none()
            && !is_among("LoraConfig BitsAndBytesConfig", name)
    })
}

fn literal(text: &str) -> Option<Value> {
    Some(match (text, text.parse(), text.parse()) {
        ("?", ..) => return None,
        ("None", ..) => Value::None,
        ("True" | "False", ..) => Value::Bool(text == "True"),
        (_, Ok(whole), _) => Value::Int(whole),
        (_, _, Ok(number)) => Value::Float(number),
        _ => Value::text(text),
    })
}

/// An attribute that neither an instance nor the script's own classes have.
pub(super) enum Member {
    Value(Value),
    Method,
    Absent,
    /// A library's, which changes nothing that we follow if it is called.
    Unknown,
    /// That of a base which we have not seen.
    Foreign,
}

pub(super) fn attribute(base: &Value, object: &Object, name: &str) -> Member {
    let class = match (library_name(base), base) {
        (Some(class), _) => class,
        (_, Value::Imported(path)) if &**path == FILE => return Member::Method,
        (_, Value::Imported(path)) if &**path == "argparse.Namespace" => return Member::Absent,
        _ => return Member::Foreign,
    };
    let default = TRAINING.iter().find(|(field, _)| *field == name).and_then(|it| literal(it.1));
    match default.filter(|_| is_training_config(base) && object.open.is_none()) {
        Some(default) => Member::Value(default),
        None if ["to_dict", "train", "__setattr__"].contains(&name) => Member::Method,
        None if is_training_config(base) && name.starts_with("set_") => Member::Method,
        None if class == ends(MODEL).1 && is_among(MODEL_METHODS, name) => Member::Method,
        None if is_training_config(base) && is_model_field(name) => Member::Absent,
        None => Member::Unknown,
    }
}

impl Reader<'_> {
    /// `None` if the call is not followed.
    pub(super) fn call_library(
        &mut self,
        path: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let class = Value::Imported(path.into());
        let first = arguments.values().next().cloned().unwrap_or(Value::None);
        let (library, name) = ends(path);
        let owner = path.rsplit('.').nth(1).unwrap_or_default();
        let is_ours = is_among("trl transformers peft builtins", library)
            || name == "from_pretrained" && is_among("modelscope liger_kernel", library);
        Ok(Some(match name {
            "is_available" if path == "torch.cuda.is_available" => Value::Bool(true),
            "is_available" if library == "torch" && ["mps", "xpu"].contains(&owner) => {
                Value::Bool(false)
            }
            // PyTorch counts emulation, unless it is told not to.
            "is_bf16_supported" if library == "torch" && arguments.values().next().is_none() => {
                self.assume("`is_bf16_supported()` is true");
                Value::Bool(true)
            }
            "compile" if library == "torch" => first,
            "notebook_launcher" => {
                self.findings.refuse("processes that `notebook_launcher` starts", &self.span);
                return Ok(None);
            }
            "is_peft_model" => self.each(&first, &mut |reader, model| {
                let model = reader.object_of(model).filter(|_| reader.is_model(model));
                let adapter = model.map(|it| it.get("peft_config").unwrap_or(Value::None));
                Ok(reader.known(adapter.and_then(|it| reader.truth(&it)), [&first]))
            })?,
            _ if self.is_foreign_trainer(path, arguments) => {
                self.construct_foreign_trainer(name, arguments)?
            }
            _ if path.contains("optim.")
                && name.starts_with(char::is_uppercase)
                && !path.contains("scheduler") =>
            {
                self.new_object(Shape::Instance(class), Vec::new(), None)
            }
            _ if !is_ours => return Ok(None),
            // A subclass may name the base whose initialiser it calls.
            "__init__" if library != "builtins" || owner.ends_with("Trainer") => {
                let Some((instance, positional)) = arguments.positional.split_first() else {
                    return Ok(None);
                };
                let Some(id) = instance.as_object() else { return Ok(None) };
                let rest = Arguments { positional: positional.into(), ..arguments.clone() };
                self.initialise_library(id, owner, &rest)?;
                Value::None
            }
            "HfArgumentParser" | "TrlParser" => {
                let classes = self.items(&first).unwrap_or_else(|| vec![first]);
                self.new_parser(classes, arguments)
            }
            "from_pretrained" if owner.starts_with("PeftModel") => {
                let adapter = self.saved_adapter(arguments.get(1, "model_id"))?;
                self.adapt(&arguments.get(0, "model").unwrap_or(first), &adapter)?
            }
            "from_pretrained" if owner.contains("For") || owner.ends_with("Model") => {
                let model = self.load_model(arguments);
                self.findings.models.extend(model.as_object().map(|id| (id, self.span.origin())));
                if owner.starts_with("AutoPeft") {
                    let adapter = self.saved_adapter(Some(first))?;
                    self.adapt(&model, &adapter)?;
                } else if owner.ends_with("WithValueHead") {
                    self.findings
                        .refuse("the PPO of TRL before 0.12, with a value head", &self.span);
                } else if owner.contains("Liger") {
                    self.warn(
                        "a model is loaded with Liger's kernels, which are taken to save nothing",
                    );
                }
                model
            }
            "inject_adapter_in_model" => {
                let (config, model) = (arguments.get(0, "peft_config"), arguments.get(1, "model"));
                self.adapt(&model.unwrap_or(Value::None), &config.unwrap_or(Value::None))?
            }
            "get_peft_model" | "PeftModel" | "PeftModelForCausalLM" | "LoraModel" => {
                let (model, config) = (arguments.get(0, "model"), arguments.get(1, "peft_config"));
                self.adapt(&model.unwrap_or(Value::None), &config.unwrap_or(Value::None))?
            }
            "prepare_model_for_kbit_training" => self.each(&first, &mut |reader, model| {
                // It casts every parameter that is not quantised to fp32.
                if let Some(id) = model.as_object() {
                    reader.set(id, "dtype", Value::text("float32"));
                    // It also turns checkpointing on in a quantised model, whatever the trainer's says.
                    let asked = arguments.get(1, "use_gradient_checkpointing");
                    if asked.is_none_or(|it| reader.truth(&it) == Some(true))
                        && reader.is_quantised(id)
                    {
                        reader.set(id, "gradient_checkpointing", Value::Bool(true));
                    }
                }
                Ok(model.clone())
            })?,
            "setup_chat_format" | "clone_chat_template" => {
                let mut results = vec![first, self.unknown([])];
                results.extend((name == "clone_chat_template").then(|| self.unknown([])));
                self.new_tuple(results)
            }
            "get_peft_config" => {
                self.derive(&first, &["use_peft"], "peft.LoraConfig", &LORA_FIELDS)?
            }
            "get_quantization_config" => {
                let switches = ["load_in_4bit", "load_in_8bit"];
                self.derive(
                    &first,
                    &switches,
                    "transformers.BitsAndBytesConfig",
                    &QUANTISATION_FIELDS,
                )?
            }
            "get_kbit_device_map" => Value::text("cuda"),
            _ if ["Trainer", "Config", "Arguments"].iter().any(|end| name.ends_with(end)) => {
                let id = self.add(Object::new(Shape::Instance(class)));
                self.initialise_library(id, name, arguments)?;
                Value::Object(id)
            }
            _ => return Ok(None),
        }))
    }

    /// Whether the model is certainly loaded in 4 or 8 bits.
    fn is_quantised(&self, id: Id) -> bool {
        let model = self.object(id);
        let config = model.get("quantization_config").and_then(|it| self.object_of(&it));
        let mut switches = [Some(model), config].into_iter().flatten().flat_map(|holder| {
            ["load_in_4bit", "load_in_8bit"].map(|name| holder.get(name).unwrap_or(Value::None))
        });
        switches.any(|switch| self.truth(&switch) == Some(true))
    }

    /// What the `__init__` of a library's `class` does.
    pub(super) fn initialise_library(
        &mut self,
        id: Id,
        class: &str,
        arguments: &Arguments,
    ) -> Result<()> {
        if class.ends_with("Trainer") {
            return self.initialise_trainer(id, class, arguments);
        }
        let defaults = listed_fields(class).unwrap_or_default();
        for (name, default) in defaults.iter().filter(|_| arguments.open.is_none()) {
            self.set(id, name, literal(default).unwrap_or_else(|| self.unknown([])));
        }
        if class == "ModelConfig" && self.command_line.awaits_model {
            let cause =
                Unknown { source: "--model_name_or_path".into(), unset: true, variable: None };
            self.set(id, "model_name_or_path", Value::unknown_text(cause));
        }
        self.initialise_record(id, arguments);
        self.note_model_fields(id, class, arguments);
        let has_one_field =
            self.outside_base(&Value::Object(id)).is_some_and(|it| is_training_config(&it));
        match (defaults.first(), arguments.positional.as_slice()) {
            (_, []) => {}
            (Some((name, _)), [first]) => self.set(id, name, first.clone()),
            (None, [first]) if has_one_field => self.set(id, "output_dir", first.clone()),
            _ => {
                let cause = self.span.cause();
                self.change(id, |object| object.open = Some(cause));
            }
        }
        // The field was renamed, and a script may read either name.
        let given = |name| arguments.named.iter().find(|entry| entry.name() == name);
        if let Some(entry) =
            given("dtype").or(given("torch_dtype")).filter(|_| class == "ModelConfig")
        {
            for name in ["dtype", "torch_dtype"] {
                self.set(id, name, entry.value.given(entry.origin()));
            }
        }
        Ok(())
    }

    /// Warns of each argument of a trainer's configuration that only a `ModelConfig` has.
    fn note_model_fields(&mut self, id: Id, class: &str, arguments: &Arguments) {
        // The script's own subclass may have any field.
        if !is_among("GRPOConfig RLOOConfig", class) || self.lineage(&Value::Object(id)).len() > 1 {
            return;
        }
        for entry in arguments.named.iter().filter(|entry| is_model_field(entry.name())) {
            let text = format!("{class} has no `{}`, so it does not count", entry.name());
            self.warn_at(entry.origin(), &text);
        }
    }

    /// An instance of `class` with `fields` from a `ModelConfig`, if one of its `switches` is on.
    fn derive(
        &mut self,
        config: &Value,
        switches: &[&str],
        class: &str,
        fields: &[(&str, &str)],
    ) -> Result<Value> {
        let Some((switch, others)) = switches.split_first() else { return Ok(Value::None) };
        let is_on = self.attribute(config, switch)?;
        self.branch(&is_on, &mut |reader, holds| {
            if !holds {
                return reader.derive(config, others, class, fields);
            }
            let mut entries = vec![Entry::new("switch", is_on.clone(), &reader.at())];
            for (name, source) in fields {
                entries.push(Entry::new(name, reader.attribute(config, source)?, &reader.at()));
            }
            Ok(reader.new_object(Shape::Instance(Value::Imported(class.into())), entries, None))
        })
    }

    pub(super) fn load_model(&mut self, arguments: &Arguments) -> Value {
        self.risks += 1;
        let name = arguments.get(0, "pretrained_model_name_or_path").unwrap_or(Value::None);
        // With no name, `--model` stands in for it.
        let name = if name.is_none() { Value::text("") } else { name };
        let mut entries = vec![Entry::new(MODEL_NAME, name, &self.at())];
        let is_set =
            |name| arguments.named.iter().any(|it| it.name() == name && !it.value.is_none());
        for entry in &arguments.named {
            match entry.name() {
                "torch_dtype" if !is_set("dtype") => {
                    entries.push(Entry { key: Value::text("dtype"), ..entry.clone() })
                }
                "torch_dtype" | "pretrained_model_name_or_path" => {}
                _ if entry.value.is_none() => {}
                _ => entries.push(entry.clone()),
            }
        }
        let shape = Shape::Instance(Value::Imported(MODEL.into()));
        self.new_object(shape, entries, arguments.open.clone())
    }

    /// The configuration of the adapter that is saved in `folder`, which is unknown unless it is here.
    fn saved_adapter(&mut self, folder: Option<Value>) -> Result<Value> {
        let file = [folder.unwrap_or(Value::None), Value::text("adapter_config.json")];
        let file = self.join_paths(&file)?;
        let table = self.load_table(&file)?;
        let is_lora = |it: &Value| it.as_text() == Some("LORA");
        let saved =
            self.object_of(&table).filter(|it| it.get("peft_type").as_ref().is_some_and(is_lora));
        let fields =
            LORA_FIELDS.iter().filter_map(|(name, _)| saved.as_ref()?.entry(name).cloned());
        let open = saved.is_none().then(|| self.cause([&table]));
        let shape = Shape::Instance(Value::Imported("peft.LoraConfig".into()));
        Ok(self.new_object(shape, fields.collect(), open))
    }

    /// Gives `model` an adapter.
    fn adapt(&mut self, model: &Value, config: &Value) -> Result<Value> {
        self.each(model, &mut |reader, model| {
            let id = model.as_object().unwrap_or_else(|| {
                let unseen = Object::new(Shape::Instance(Value::Imported(MODEL.into())));
                reader.add(Object { open: Some(reader.cause([model])), ..unseen })
            });
            reader.set(id, "peft_config", config.clone());
            Ok(Value::Object(id))
        })
    }

    /// `None` if the method is not followed.
    pub(super) fn library_method(
        &mut self,
        id: Id,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>> {
        let object = Value::Object(id);
        let base = self.outside_base(&object).unwrap_or(Value::None);
        let class = library_name(&base).unwrap_or_default();
        Ok(Some(match (name, arguments.positional.as_slice()) {
            ("__init__", _) => {
                self.initialise(id, arguments)?;
                Value::None
            }
            ("__post_init__", _) if !class.is_empty() => Value::None,
            ("train", _) if class.ends_with("Trainer") => self.train(id),
            _ if class.ends_with("Trainer") => self.unknown([]),
            _ if base.is_same(&Value::Imported(FILE.into())) => {
                if name == "read" {
                    object
                } else {
                    self.unknown([])
                }
            }
            _ if class != ends(MODEL).1 => return Ok(None),
            ("add_adapter" | "load_adapter", [config]) => self.adapt(&object, config)?,
            ("load_adapter" | "add_adapter", _) => return Ok(None),
            _ => {
                self.change_model(id, name, arguments);
                object
            }
        }))
    }

    fn change_model(&mut self, id: Id, method: &str, arguments: &Arguments) {
        match method {
            "half" => self.set(id, "dtype", Value::text("float16")),
            "float" => self.set(id, "dtype", Value::text("float32")),
            "bfloat16" => self.set(id, "dtype", Value::text("bfloat16")),
            "gradient_checkpointing_enable" => {
                self.set(id, "gradient_checkpointing", Value::Bool(true))
            }
            "gradient_checkpointing_disable" => self.set(id, "gradient_checkpointing", Value::None),
            "merge_and_unload" => self.set(id, "peft_config", Value::None),
            "to" => {
                // An unknown argument is a device, unless the way it is written says otherwise.
                let call =
                    self.span.text().rsplit(".to(").next().unwrap_or_default().to_lowercase();
                let names_dtype = arguments.keyword("dtype").is_none()
                    && (call.contains("dtype") || call.contains("getattr(torch"));
                let is_dtype = |it: &&Value| {
                    it.alternatives().iter().any(|it| it.as_dtype().is_some())
                        || names_dtype && it.cause().is_some()
                };
                let dtype = arguments.positional.iter().rfind(is_dtype).cloned();
                if let Some(dtype) = dtype.or(arguments.keyword("dtype")) {
                    self.set(id, "dtype", dtype);
                }
            }
            _ => {}
        }
    }

    /// The value that a field of a trainer's configuration has in effect, if it is set after
    /// `__post_init__` has derived others from it.
    pub(super) fn set_after_construction(&mut self, id: Id, name: &str, value: &Value) -> Value {
        let base = self.outside_base(&Value::Object(id)).filter(is_training_config);
        let Some(base) = base.filter(|_| self.findings.unfinished != Some(id)) else {
            return value.clone();
        };
        let config = self.object(id);
        let is_unset = |name| config.entry(name).is_none_or(|entry| entry.value.is_none());
        let makes_groups =
            library_name(&base).is_some_and(|it| is_among("GRPOConfig RLOOConfig", it));
        match name {
            "gradient_accumulation_steps"
                if makes_groups
                    && is_unset("steps_per_generation")
                    && is_unset("generation_batch_size") =>
            {
                self.set(id, "steps_per_generation", config.get(name).unwrap_or(Value::Int(1)));
            }
            // From here on, the steps alone decide how much is generated at once.
            "steps_per_generation" if makes_groups => {
                self.change(id, |it| it.entries.retain(|it| it.name() != "generation_batch_size"));
            }
            "generation_batch_size" if makes_groups => {
                return config.get(name).unwrap_or(Value::None);
            }
            // The plug-in has been made, or left out, by then.
            "deepspeed" | "fsdp" if !(value.is_none() && is_unset(name)) => {
                return self.unknown([]);
            }
            _ => {}
        }
        value.clone()
    }
}

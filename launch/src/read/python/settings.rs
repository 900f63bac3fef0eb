//! Turns what a trainer is given into settings, under the names that `trl grpo` takes as flags.

use super::calls::{ends, is_among};
use super::libraries::{self, LORA_FIELDS, MODEL, MODEL_NAME, QUANTISATION_FIELDS, library_name};
use super::reader::{Reader, Result};
use super::trainers::OTHER_MODEL;
use super::values::{Entry, Id, Object, Shape, Value};
use crate::read::error::{Origin, Unknown};
use crate::read::settings::{self, Settings};

/// What must be supplied for any configuration that was not wholly seen.
const COMMON_KEYS: &str = "per_device_train_batch_size gradient_accumulation_steps gradient_checkpointing optim deepspeed";
const ENGINE_KEYS: &str = "use_vllm vllm_mode vllm_gpu_memory_utilization";

/// The same, for a trainer of this `class`.
pub(super) fn training_keys(class: &str) -> String {
    let own = match class {
        "PPOTrainer" => "response_length local_rollout_forward_batch_size".into(),
        "XPOTrainer" | "NashMDTrainer" => "max_new_tokens".into(),
        "GKDTrainer" => "max_new_tokens max_length".into(),
        "OnlineDPOTrainer" => format!("max_new_tokens max_length {ENGINE_KEYS}"),
        _ => format!("num_generations max_completion_length beta {ENGINE_KEYS}"),
    };
    format!("{COMMON_KEYS} {own}")
}

/// What must be supplied for a model whose loading was not wholly seen.
pub(super) const LOADING_KEYS: &str = "dtype attn_implementation load_in_4bit load_in_8bit";

/// Arguments of `from_pretrained` that do not bear on memory.
const HARMLESS_LOADING: &str = "cache_dir force_download ignore_mismatched_sizes local_files_only \
    low_cpu_mem_usage num_labels pad_token_id proxies revision token trust_remote_code \
    use_auth_token use_cache use_safetensors weights_only";
/// Fields of a `LoraConfig` that do not.
const HARMLESS_LORA: &str =
    "alpha_pattern fan_in_fan_out inference_mode init_lora_weights switch task_type";

/// Optimizers that a script may make itself, with the names that `optim` has for them.
const OPTIMIZERS: [(&str, &str); 6] = [
    ("AdamW", "adamw_torch"),
    ("Adam", "adamw_torch"),
    ("AdamW8bit", "adamw_bnb_8bit"),
    ("Adam8bit", "adamw_bnb_8bit"),
    ("PagedAdamW8bit", "paged_adamw_8bit"),
    ("PagedAdamW32bit", "paged_adamw_32bit"),
];

/// A trainer's other models: its parameter, and the key of that model.
const OTHER_MODELS: [(&str, &str); 3] = [
    ("ref_model", "ref_model_name_or_path"),
    ("value_model", "value_model_name_or_path"),
    ("teacher_model", "teacher_model_name_or_path"),
];

const REWARD_MODEL: &str = "reward_model_name_or_path";

/// How deep a setting's lists and dicts are followed.
const LEVELS_MAX: usize = 8;

pub(super) fn unknown(cause: &Unknown) -> settings::Value {
    settings::Value::Unknown { text: cause.source.clone(), unknown: cause.clone() }
}

fn set_unknown(out: &mut Settings, keys: &str, cause: &Unknown, at: &Origin) {
    for key in keys.split_whitespace() {
        if out.get(key).is_none() && out.under(key).next().is_none() {
            out.set(key, unknown(cause), at);
        }
    }
}

/// The settings on which `a` and `b` agree. Any other is unknown.
pub(super) fn agreed(a: &Settings, b: &Settings, cause: &Unknown) -> Settings {
    let mut both = a.clone();
    for (key, setting) in b.iter().chain(a.iter()) {
        let value =
            |side: &Settings| side.get(key).map_or(settings::Value::Null, |it| it.value.clone());
        match (value(a), value(b)) {
            (ours, theirs) if ours == theirs => {}
            (known @ settings::Value::Unknown { .. }, _)
            | (_, known @ settings::Value::Unknown { .. }) => {
                both.set(key, known, &setting.origin);
            }
            _ => both.set(key, unknown(cause), &setting.origin),
        }
    }
    both
}

type Writer<'w, 'a> = &'w mut dyn FnMut(&mut Reader<'a>, &mut Settings, &Value) -> Result<()>;

impl<'a> Reader<'a> {
    /// Writes the settings of whichever alternative `value` is.
    fn for_any(&mut self, out: &mut Settings, value: &Value, write: Writer<'_, 'a>) -> Result<()> {
        let Value::Either(either) = value.bare() else { return write(self, out, value) };
        let mut all: Option<Settings> = None;
        for alternative in &either.0 {
            self.spend(out.iter().count() * 40);
            let mut one = out.clone();
            self.step(|reader| write(reader, &mut one, alternative))?;
            all = Some(all.map_or(one.clone(), |all| agreed(&all, &one, &either.1)));
        }
        *out = all.unwrap_or_default();
        Ok(())
    }

    /// Sets `key` to `value`, or the keys under it to what `value` holds.
    pub(super) fn flatten(
        &mut self,
        out: &mut Settings,
        key: &str,
        value: &Value,
        at: &Origin,
    ) -> Result<()> {
        self.spend(200 + key.len());
        self.check_work()?;
        let at = value.origin().unwrap_or(at);
        let object = self.object_of(value).filter(|_| key.matches('.').count() < LEVELS_MAX);
        let object = object.filter(|it| it.is_sequence() || matches!(it.shape, Shape::Dict));
        let flat = match (value.bare(), object) {
            (_, Some(object)) if object.open.is_none() && object.size() > 0 => {
                out.remove(key);
                for (index, item) in object.items.iter().enumerate() {
                    self.flatten(out, &format!("{key}.{index}"), item, at)?;
                }
                for entry in &object.entries {
                    let name = entry.key.printed().unwrap_or_default();
                    self.flatten(out, &format!("{key}.{name}"), &entry.value, &entry.at)?;
                }
                return Ok(());
            }
            (_, Some(object)) => object.open.as_ref().map_or(settings::Value::Null, unknown),
            (Value::None, _) => settings::Value::Null,
            (Value::Bool(flag), _) => settings::Value::Text(flag.to_string()),
            (Value::Float(number), _) => settings::Value::Text(number.to_string()),
            _ => match value.as_dtype().map(String::from).or(value.printed()) {
                Some(text) => {
                    self.make_room(text.len())?;
                    settings::Value::Text(text)
                }
                None => {
                    let cause = self.cause([value]);
                    let text = self.written(value).unwrap_or(&cause.source).to_owned();
                    settings::Value::Unknown { text, unknown: cause }
                }
            },
        };
        out.set(key, flat, at);
        Ok(())
    }

    pub(super) fn trainer_settings(&mut self, id: Id) -> Result<Settings> {
        let trainer = self.object(id);
        let argument = |name: &str| {
            let value = trainer.get(name).unwrap_or(Value::None);
            trainer.entry(name).cloned().unwrap_or_else(|| Entry::new(name, value, &self.at()))
        };
        let [config, model, adapter, quantisation, optimizers] =
            ["args", "model", "peft_config", "quantization_config", "optimizers"].map(argument);
        let keys = training_keys(&self.class_name(&Value::Object(id)).unwrap_or_default());
        let mut out = Settings::default();
        self.for_any(&mut out, &config.value, &mut |reader, out, value| {
            let loading = reader.add_config(out, value, &config.at, &keys)?;
            reader.for_any(out, &model.value, &mut |reader, out, value| {
                reader.add_model(out, value, &model.at, &loading, &quantisation)
            })
        })?;
        self.add_adapter(&mut out, &adapter)?;
        for given in ["reward_funcs", "reward_model"].iter().filter_map(|name| trainer.entry(name))
        {
            self.add_rewards(&mut out, given)?;
        }
        // A copy of a trainer makes its own reference, as the original does.
        let is_copy = self.findings.copies.contains(&id);
        for (parameter, key) in OTHER_MODELS.into_iter().filter(|_| !is_copy) {
            if let Some(entry) = trainer.entry(parameter).filter(|entry| !entry.value.is_none()) {
                self.for_any(&mut out, &entry.value, &mut |reader, out, model| {
                    reader.flatten(out, key, &reader.model_name(model), &entry.at)
                })?;
            }
        }
        let own = trainer.entry("optimizer").or(trainer.entry("optimizer_cls_and_kwargs"));
        self.add_optimizer(&mut out, own.unwrap_or(&optimizers));
        Ok(out)
    }

    /// `keys` are unknown if it was not wholly seen. Returns its `model_init_kwargs`.
    fn add_config(
        &mut self,
        out: &mut Settings,
        config: &Value,
        at: &Origin,
        keys: &str,
    ) -> Result<Entry> {
        if config.is_none() {
            return Ok(Entry::new("", Value::None, at));
        }
        let is_config = self.outside_base(config).is_some_and(|base| library_name(&base).is_some());
        let unseen = Object { open: Some(self.cause([config])), ..Object::new(Shape::Dict) };
        let object = self
            .object_of(config)
            .filter(|it| is_config || it.open.is_some())
            .unwrap_or(unseen.into());
        let own = self.fields(config);
        for entry in &object.entries {
            let name = entry.name();
            let describes_model = libraries::is_model_field(name)
                || name.ends_with("_name_or_path") && !name.starts_with("teacher")
                || name.ends_with("_model_path")
                || name.starts_with("lora_")
                || is_among("model_init_kwargs device_map quantization_config", name);
            let is_own = own.iter().any(|field| *field.name == *name) || !is_config;
            self.spend(own.len());
            if !describes_model && (!is_own || (self.command_line.has_key)(name)) {
                // To Python, even "false" is true.
                let text = entry.value.as_text().filter(|_| libraries::is_flag(name));
                let value = text.map_or(entry.value.clone(), |it| Value::Bool(!it.is_empty()));
                let written = self.written_file(&value).filter(|_| name == "deepspeed");
                self.flatten(out, name, &written.unwrap_or(value), entry.origin())?;
            }
        }
        if let Some(cause) = &object.open {
            set_unknown(out, keys, cause, at);
            let warning = format!(
                "the trainer's settings depend on `{}`; any that you have not given is taken at \
                 its default",
                cause.source
            );
            self.warn_at(at, &warning);
        }
        let loading = object.get("model_init_kwargs").unwrap_or(Value::None);
        Ok(object
            .entry("model_init_kwargs")
            .cloned()
            .unwrap_or_else(|| Entry::new("", loading, at)))
    }

    pub(super) fn is_model(&self, value: &Value) -> bool {
        self.outside_base(value).is_some_and(|base| base.is_same(&Value::Imported(MODEL.into())))
    }

    /// What a loaded model was loaded from. Anything else stands for itself.
    fn model_name(&self, model: &Value) -> Value {
        let Some(object) = self.object_of(model).filter(|_| self.is_model(model)) else {
            return model.clone();
        };
        match object.entry(MODEL_NAME) {
            // A call that is not followed may change a model, but not make it another.
            Some(entry) => match entry.value.alternatives() {
                [name, Value::Unknown(_)] if object.open.is_some() => {
                    name.given(name.origin().unwrap_or(&entry.at))
                }
                _ => entry.value.given(entry.origin()),
            },
            None => object.get(MODEL_NAME).unwrap_or(Value::None),
        }
    }

    /// A model that is given by name is loaded with `loading` and `quantisation`.
    fn add_model(
        &mut self,
        out: &mut Settings,
        model: &Value,
        at: &Origin,
        loading: &Entry,
        quantisation: &Entry,
    ) -> Result<()> {
        self.flatten(out, "model_name_or_path", &self.model_name(model), at)?;
        if let Some(object) = self.object_of(model).filter(|_| self.is_model(model)) {
            let at = object.entry(MODEL_NAME).map_or(at, |entry| &entry.at);
            self.add_loading(out, &object, at)?;
            if out.get("dtype").is_none() {
                out.set("dtype", settings::Value::Null, at);
            }
            let adapter = Entry::new("", object.get("peft_config").unwrap_or(Value::None), at);
            return self.add_adapter(out, object.entry("peft_config").unwrap_or(&adapter));
        }
        // Any other unknown may be a model that is loaded.
        let is_name = model.printed().is_some() || model.is_unknown_text();
        if !is_name {
            set_unknown(out, &format!("{LOADING_KEYS} use_peft lora_r"), &self.cause([model]), at);
            return Ok(());
        }
        self.for_any(out, &loading.value, &mut |reader, out, value| {
            match reader.object_of(value) {
                Some(arguments) => reader.add_loading(out, &arguments, &loading.at)?,
                None if value.is_none() => {}
                None => set_unknown(out, LOADING_KEYS, &reader.cause([value]), &loading.at),
            }
            Ok(())
        })?;
        self.add_quantisation(out, quantisation)
    }

    /// Adds the arguments of `from_pretrained`.
    fn add_loading(&mut self, out: &mut Settings, arguments: &Object, at: &Origin) -> Result<()> {
        for entry in &arguments.entries {
            let (name, value) = (entry.name(), &entry.value);
            match name {
                "dtype" if value.is_none() => {
                    self.flatten(out, name, &Value::text("auto"), entry.origin())?
                }
                _ if value.is_none() || is_among(HARMLESS_LOADING, name) => {}
                MODEL_NAME | "peft_config" => {}
                "quantization_config" => self.add_quantisation(out, entry)?,
                "device_map" => self.for_any(out, value, &mut |reader, out, map| {
                    let is_one_device = match (map.as_text(), reader.object_of(map)) {
                        (Some(device), _) => device.starts_with("cuda") || device == "cpu",
                        (None, Some(table)) => {
                            table.entries.len() == 1 && table.entry("").is_some()
                        }
                        (None, None) => map.cause().is_none(),
                    };
                    if is_one_device {
                        Ok(())
                    } else {
                        reader.flatten(out, name, &Value::text("auto"), entry.origin())
                    }
                })?,
                "use_flash_attention_2" if self.truth(value) == Some(true) => {
                    let kernel = Value::text("flash_attention_2");
                    self.flatten(out, "attn_implementation", &kernel, &entry.at)?;
                }
                // The trainer turns it on, whatever the model has.
                "gradient_checkpointing"
                    if out.get(name).is_some_and(|it| it.value.written() == Some("true")) => {}
                _ if is_among(LOADING_KEYS, name) || name == "gradient_checkpointing" => {
                    self.flatten(out, name, value, &entry.at)?
                }
                _ => self.flatten(out, &format!("model_init_kwargs.{name}"), value, &entry.at)?,
            }
        }
        // It may spread the model in either case.
        if let Some(origin) = out.get("device_map").map(|it| it.origin.clone()) {
            out.set("device_map", settings::Value::Text("auto".into()), &origin);
        }
        if let Some(cause) = &arguments.open {
            set_unknown(out, LOADING_KEYS, cause, at);
        }
        Ok(())
    }

    /// The class of a library that `value` is an instance of.
    fn class_name(&self, value: &Value) -> Option<String> {
        let Value::Imported(path) =
            self.outside_base(value).filter(|_| value.as_object().is_some())?
        else {
            return None;
        };
        Some(ends(&path).1.to_owned())
    }

    fn add_quantisation(&mut self, out: &mut Settings, given: &Entry) -> Result<()> {
        self.for_any(out, &given.value, &mut |reader, out, value| {
            let config = match (reader.object_of(value), reader.class_name(value)) {
                _ if value.is_none() => return Ok(()),
                (Some(_), Some(class)) if class != "BitsAndBytesConfig" => {
                    reader.findings.refuse(&format!("weights quantised by {class}"), &reader.span);
                    return Ok(());
                }
                (Some(config), _) => config,
                (None, _) => {
                    Object { open: Some(reader.cause([value])), ..Object::new(Shape::Dict) }.into()
                }
            };
            for (field, key) in QUANTISATION_FIELDS
                .into_iter()
                .chain([("bnb_4bit_compute_dtype", "bnb_4bit_compute_dtype")])
            {
                if let Some(entry) = config.entry(field) {
                    reader.flatten(out, key, &entry.value, &entry.at)?;
                }
            }
            if let Some(cause) = &config.open {
                set_unknown(out, "load_in_4bit load_in_8bit", cause, &given.at);
            }
            Ok(())
        })
    }

    fn add_adapter(&mut self, out: &mut Settings, given: &Entry) -> Result<()> {
        self.for_any(out, &given.value, &mut |reader, out, value| {
            let config = match (reader.object_of(value), reader.class_name(value)) {
                _ if value.is_none() => return Ok(()),
                (Some(config), Some(class)) if class == "LoraConfig" => config,
                (_, Some(class)) => {
                    reader
                        .findings
                        .refuse(&format!("an adapter other than LoRA ({class})"), &reader.span);
                    return Ok(());
                }
                _ => {
                    set_unknown(
                        out,
                        "use_peft lora_r lora_target_modules",
                        &reader.cause([value]),
                        &given.at,
                    );
                    return Ok(());
                }
            };
            let switch = config.entry("switch").map_or(&given.at, Entry::origin);
            out.set("use_peft", settings::Value::Text("true".into()), switch);
            out.remove("lora_r");
            for entry in config.entries.iter().filter(|entry| !entry.value.is_none()) {
                let name = entry.name();
                let key =
                    LORA_FIELDS.iter().find(|(field, _)| *field == name).map(|it| it.1.to_owned());
                if !is_among(HARMLESS_LORA, name) {
                    let key = key.unwrap_or_else(|| format!("lora_{name}"));
                    reader.flatten(out, &key, &entry.value, &entry.at)?;
                }
            }
            match &config.open {
                Some(cause) => set_unknown(out, "lora_r lora_target_modules", cause, &given.at),
                // PEFT's default is not that of TRL's flag.
                None if out.get("lora_r").is_none() => {
                    reader.flatten(out, "lora_r", &Value::Int(8), &given.at)?
                }
                None => {}
            }
            Ok(())
        })
    }

    /// A name or a loaded model among the rewards is a reward model.
    fn add_rewards(&mut self, out: &mut Settings, given: &Entry) -> Result<()> {
        self.for_any(out, &given.value, &mut |reader, out, rewards| {
            let list = reader.object_of(rewards).filter(|object| object.is_sequence());
            let items = list.as_ref().map_or(std::slice::from_ref(rewards), |list| &list.items);
            if let Some(cause) = list.as_ref().and_then(|list| list.open.as_ref()) {
                reader.assume_functions(cause);
            }
            let are_models = given.name() == "reward_model";
            let names = items.iter().filter_map(|item| reader.reward_model(item, are_models));
            let value = match names.collect::<Vec<_>>().as_slice() {
                [] => return Ok(()),
                [name] => name.clone(),
                names => reader.new_list(names.to_vec(), None),
            };
            reader.flatten(out, REWARD_MODEL, &value, &given.at)
        })
    }

    /// The name of `reward`, if it may be a model.
    fn reward_model(&mut self, reward: &Value, must_be_model: bool) -> Option<Value> {
        let is_model =
            |it: &Value| it.as_text().is_some() || it.is_unknown_text() || self.is_model(it);
        if must_be_model && !reward.is_none() || reward.alternatives().iter().any(is_model) {
            return Some(self.model_name(reward));
        }
        match reward.bare() {
            Value::Function(closure)
                if closure.function.span.text().contains("from_pretrained(") =>
            {
                self.warn_at(&closure.function.span.origin(), OTHER_MODEL);
            }
            Value::Unknown(unknown) => self.assume_functions(&unknown.0),
            Value::Either(either) => self.assume_functions(&either.1),
            _ => {}
        }
        None
    }

    fn assume_functions(&mut self, Unknown { source, .. }: &Unknown) {
        self.assume(&format!(
            "the rewards from `{source}` are functions; if one is a model, add {REWARD_MODEL}=NAME"
        ));
    }

    /// An optimizer that the script makes itself takes the place of `optim`.
    fn add_optimizer(&mut self, out: &mut Settings, given: &Entry) {
        let pair = self.items(&given.value).and_then(|pair| pair.into_iter().next());
        let optimizer = pair.unwrap_or_else(|| given.value.clone());
        if optimizer.is_none() {
            return;
        }
        let value = match self.class_name(&optimizer) {
            Some(class) => {
                let known = OPTIMIZERS.iter().find(|(name, _)| *name == class);
                settings::Value::Text(known.map_or(class.to_lowercase(), |(_, key)| (*key).into()))
            }
            None => unknown(&self.cause([&optimizer])),
        };
        out.set("optim", value, &given.at);
    }
}

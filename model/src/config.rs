//! The JSON of a `config.json`, and what can be wrong with it.

use serde_json::{Map, Value};

use crate::Dtype;

/// The longest config that is read. Real ones take a few kilobytes.
const CONFIG_BYTES_MAX: usize = 16 << 20;

/// Why a `config.json` describes no model. The caller adds the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The text is not JSON.
    #[error("not valid JSON: {0}")]
    Syntax(String),
    /// The text is JSON, but something else than a model's config.
    #[error("not a model's config: {0}")]
    NotAModel(String),
    /// No family describes this `model_type`.
    #[error("`model_type` is {model_type:?}, which is not built in{}", did_you_mean(.similar))]
    UnknownType {
        /// What the config says.
        model_type: String,
        /// A known type with nearly that name.
        similar: Option<&'static str>,
    },
    /// A key has a value that no model can have.
    #[error("`{key}` is {found}, but {need}")]
    Key {
        /// The key's path, such as `text_config.hidden_size`.
        key: String,
        /// Its value.
        found: String,
        /// What it has to be.
        need: String,
    },
    /// A key is absent, and one with nearly its name is there.
    #[error("unknown key {key:?}; did you mean `{meant}`?")]
    Misspelt {
        /// The path of the key that is there.
        key: String,
        /// The one that is absent.
        meant: String,
    },
    /// A built-in family is wrong, which is a bug in shardlock.
    #[error("the built-in description of this architecture is faulty at `{0}`; please report it")]
    Blueprint(String),
}

fn did_you_mean(similar: &Option<&str>) -> String {
    similar.map(|name| format!(" (did you mean {name:?}?)")).unwrap_or_default()
}

/// A parsed `config.json`.
#[derive(Debug, Default)]
pub(crate) struct Config {
    pub(crate) keys: Map<String, Value>,
}

impl Config {
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        if text.len() > CONFIG_BYTES_MAX {
            return Err(ConfigError::NotAModel("it is larger than 16 MiB".to_owned()));
        }
        let text = text.trim_start_matches('\u{feff}');
        // Python writes these three, though JSON has none of them. No size is ever one.
        let finite = text
            .replace("-Infinity", "-1.0e300 ")
            .replace("Infinity", "1.0e300 ")
            .replace("NaN", "0.5");
        match serde_json::from_str(&finite) {
            Ok(Value::Object(keys)) => Ok(Self { keys }),
            Ok(_) => Err(ConfigError::NotAModel("it is not a JSON object".to_owned())),
            Err(error) => Err(ConfigError::Syntax(explain_syntax(text, &error))),
        }
    }

    pub(crate) fn model_type(&self) -> Result<&str, ConfigError> {
        let missing = |why: &str| Err(ConfigError::NotAModel(why.to_owned()));
        match self.keys.get("model_type") {
            Some(Value::String(name)) => Ok(name),
            Some(other) => Err(ConfigError::key("model_type", other, "it must be a name")),
            None if self.keys.contains_key("peft_type") => {
                missing("it describes an adapter; name the base model and give the LoRA rank")
            }
            None => missing("it has no `model_type`"),
        }
    }

    pub(crate) fn dtype(&self) -> Option<Dtype> {
        let sections = [Some(&self.keys), self.keys.get("text_config").and_then(Value::as_object)];
        let names = sections.into_iter().flatten().flat_map(|keys| {
            ["dtype", "torch_dtype"].into_iter().filter_map(|key| keys.get(key)?.as_str())
        });
        names.filter_map(|name| name.parse().ok()).next()
    }

    pub(crate) fn stretches_positions(&self) -> bool {
        let sections = [Some(&self.keys), self.keys.get("text_config").and_then(Value::as_object)];
        let mut factors = sections.into_iter().flatten().flat_map(|keys| {
            let rotary = ["rope_scaling", "rope_parameters"].into_iter();
            rotary.filter_map(|key| keys.get(key)?.get("factor")?.as_f64())
        });
        factors.any(|factor| factor > 1.0)
    }

    pub(crate) fn mtp_layers(&self) -> u64 {
        let sections = [Some(&self.keys), self.keys.get("text_config").and_then(Value::as_object)];
        let names = ["num_nextn_predict_layers", "mtp_num_hidden_layers"];
        let count =
            |keys: &serde_json::Map<_, Value>| names.iter().find_map(|it| keys.get(*it)?.as_u64());
        sections.into_iter().flatten().find_map(count).unwrap_or(0)
    }

    pub(crate) fn quantization(&self) -> Option<String> {
        let settings = self.keys.get("quantization_config")?.as_object()?;
        Some(settings.get("quant_method").and_then(Value::as_str).unwrap_or("unknown").to_owned())
    }

    /// The number of labels and whether there is a bias, if the class scores instead of generating.
    pub(crate) fn classifier(&self) -> Option<(u64, bool)> {
        let class = self.keys.get("architectures")?.get(0)?.as_str()?;
        let by_token = class.ends_with("ForTokenClassification");
        let named = self.keys.get("id2label").and_then(Value::as_object).map(|l| l.len() as u64);
        let labels = self.keys.get("num_labels").and_then(Value::as_u64).or(named).unwrap_or(2);
        (by_token || class.ends_with("ForSequenceClassification"))
            .then_some((labels.clamp(1, 1 << 24), by_token))
    }
}

impl ConfigError {
    pub(crate) fn key(key: &str, found: impl ToString, need: impl Into<String>) -> Self {
        let mut found = found.to_string();
        if let Some((cut, _)) = found.char_indices().nth(40) {
            found.replace_range(cut.., "…");
        }
        Self::Key { key: key.to_owned(), found, need: need.into() }
    }
}

/// Adds the usual cause to the parser's message, judging by the text at which it stopped.
fn explain_syntax(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.as_bytes().get(error.column().saturating_sub(1)..).unwrap_or_default();
    let rest = String::from_utf8_lossy(rest);
    let starts = |marks: &[&str]| marks.iter().any(|mark| rest.starts_with(mark));
    let cause = if text.trim().is_empty() {
        "the file is empty"
    } else if text.contains('\0') {
        "this is not text, or is UTF-16 with no byte-order mark; save it as UTF-8"
    } else if text.starts_with("version https://git-lfs") {
        "this is a Git LFS pointer; run `git lfs pull`"
    } else if text.trim_start().starts_with('<') {
        "this is a web page; download the raw file"
    } else if starts(&["```"]) {
        "remove the Markdown fence around it"
    } else if error.is_eof() {
        "the file is cut short"
    } else if starts(&["//", "/*", "#"]) {
        "JSON has no comments"
    } else if starts(&["'", "\u{201c}", "\u{201d}", "\u{2018}"]) {
        "JSON takes straight double quotes"
    } else if starts(&["True", "False", "None"]) {
        "JSON spells these true, false and null"
    } else if rest.starts_with(|c: char| !c.is_ascii()) {
        "a character there is not ASCII, and may be an invisible one"
    } else {
        return error.to_string();
    };
    format!("{error}: {cause}")
}

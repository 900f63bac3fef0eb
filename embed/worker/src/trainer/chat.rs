//! A model's tokenizer, chat template and stop tokens.

use std::collections::BTreeMap;

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use shardlock_job::source::{Source, show_progress};
use tokenizers::Tokenizer;

use crate::config::refusal;
use crate::error::{Error, Result, in_file};
use crate::files::{optional, read_json, read_text};

const TEMPLATE: &str = "chat";

pub(super) struct Chat {
    tokenizer: Tokenizer,
    /// Has [`TEMPLATE`], unless the model is a base model without one.
    templates: Environment<'static>,
    /// `bos_token` and the like, which templates refer to.
    special: BTreeMap<String, Value>,
    pub stop: Vec<u32>,
}

impl Chat {
    pub(super) fn read(source: &Source, template: Option<&str>) -> Result<Self> {
        let tokenizer = read_tokenizer(&source.file("tokenizer.json", &mut show_progress())?)?;
        let json = |name| optional(source, name)?.map_or(Ok(Value::Null), |path| read_json(&path));
        let settings = json("tokenizer_config.json")?;
        let tokens =
            settings.as_object().into_iter().flatten().filter(|it| it.0.ends_with("_token"));
        let text = |token: &Value| token.get("content").unwrap_or(token).clone();
        let special: BTreeMap<_, _> =
            tokens.map(|(key, token)| (key.clone(), text(token))).collect();

        let ending = special.get("eos_token").and_then(Value::as_str);
        let mut stop = Vec::from_iter(ending.and_then(|token| tokenizer.token_to_id(token)));
        for name in ["config.json", "generation_config.json"] {
            let ids = &json(name)?["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stop.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }

        let template = match template {
            Some(text) => Some(text.to_owned()),
            None => match optional(source, "chat_template.jinja")? {
                Some(path) => Some(read_text(&path)?),
                None if settings["chat_template"].is_null() => listed(&json("chat_template.json")?),
                None => listed(&settings),
            },
        };
        Ok(Self { tokenizer, templates: compile(template)?, special, stop })
    }

    /// Whether `source` numbers its tokens as this does. A model without a tokenizer is taken to.
    pub(super) fn agrees_with(&self, source: &Source) -> Result<bool> {
        let Some(path) = optional(source, "tokenizer.json")? else { return Ok(true) };
        let ours = self.tokenizer.get_vocab(true);
        let theirs = read_tokenizer(&path)?;
        Ok(ours.iter().all(|(token, &id)| theirs.token_to_id(token) == Some(id)))
    }

    /// The tokens of a text or of a list of messages, up to where the assistant starts.
    pub(super) fn encode(&self, prompt: &Value) -> Result<Vec<u32>, String> {
        let (text, adds_special) = match (self.templates.get_template(TEMPLATE), prompt) {
            (Err(_), Value::String(text)) => (text.clone(), true),
            (Err(_), _) => {
                return Err("messages need a chat template; set `data.chat_template`".into());
            }
            (Ok(template), _) => {
                let alone =
                    prompt.is_string().then(|| json!([{ "role": "user", "content": prompt }]));
                let mut context = self.special.clone();
                context.insert("messages".into(), alone.unwrap_or_else(|| prompt.clone()));
                context.insert("add_generation_prompt".into(), true.into());
                context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
                let text = template.render(&context);
                (text.map_err(|error| format!("the chat template refuses it: {error}"))?, false)
            }
        };
        let encoding = self.tokenizer.encode_fast(text, adds_special);
        Ok(encoding.map_err(|error| error.to_string())?.get_ids().to_vec())
    }

    pub(super) fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(|error| Error::Invalid(error.to_string()))
    }
}

/// The tokenizer, without the cutting and padding that it may have been saved with.
fn read_tokenizer(path: &std::path::Path) -> Result<Tokenizer> {
    let mut tokenizer: Tokenizer =
        read_text(path)?.parse().map_err(|error| in_file(path, error))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| in_file(path, error))?;
    Ok(tokenizer)
}

/// The `chat_template` of `settings`, or the default one of several.
fn listed(settings: &Value) -> Option<String> {
    let found = match &settings["chat_template"] {
        Value::Array(all) => &all.iter().find(|it| it["name"] == "default")?["template"],
        one => one,
    };
    found.as_str().map(str::to_owned)
}

/// Sets Jinja up as transformers does. An empty template is none.
fn compile(template: Option<String>) -> Result<Environment<'static>> {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    templates.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    if let Some(text) = template.filter(|text| !text.is_empty()) {
        // These tags only mark the assistant's words for supervised training.
        let text =
            text.replace(" endgeneration ", " endif ").replace("% generation ", "% if true ");
        let text = text.replace("%- generation ", "%- if true ");
        templates.add_template_owned(TEMPLATE, text).map_err(|error| {
            refusal("data.chat_template", format!("or the model's own is no Jinja: {error}"))
        })?;
    }
    Ok(templates)
}

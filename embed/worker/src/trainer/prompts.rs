//! Prompts from JSON Lines.

use std::path::Path;

use serde_json::Value;

use super::chat::Chat;
use crate::config::Rule;
use crate::error::{Error, Result, in_file};
use crate::files::read_text;
use crate::{Config, worker};

/// No token is this long, so a longer prompt is refused without tokenizing it.
const TOKEN_BYTES_MAX: usize = 256;

pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// Its whole line.
    pub record: Value,
}

pub(super) fn read(path: &Path, chat: &Chat, config: &Config) -> Result<Vec<Prompt>> {
    let text = read_text(path)?;
    let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()));
    let prompts = lines.filter(|(_, line)| !line.is_empty()).map(|(number, line)| {
        let at = |problem| Error::File { path: path.to_owned(), line: Some(number), problem };
        parse(line, chat, config).map_err(at)
    });
    match prompts.collect::<Result<Vec<_>>>()? {
        none if none.is_empty() => {
            Err(in_file(path, r#"it has no prompts; write one per line, as {"prompt": "..."}"#))
        }
        prompts => Ok(prompts),
    }
}

fn parse(line: &str, chat: &Chat, config: &Config) -> Result<Prompt, String> {
    const FORM: &str = r#"each line is one whole object, such as {"prompt": "...", "answer": 7}"#;
    let record: Value = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        format!("this is not JSON ({cause} at column {}); {FORM}", error.column())
    })?;
    let is_message = |it: &Value| it["role"].is_string() && it["content"].is_string();
    let prompt = match &record["prompt"] {
        Value::Null => return Err(format!("it has no `prompt`; {FORM}")),
        text @ Value::String(words) if !words.trim().is_empty() => text,
        list @ Value::Array(all) if !all.is_empty() && all.iter().all(is_message) => list,
        _ => {
            let form = "some text, or a list of messages that each have a `role` and a `content`";
            return Err(format!("its `prompt` must be {form}"));
        }
    };
    config.reward.rule.map_or(Ok(()), |rule: Rule| rule.check(&record))?;
    let most = config.data.max_prompt_tokens;
    let advice = format!("and `data.max_prompt_tokens` is {most}; shorten it, or raise that");
    if let bytes = prompt.to_string().len()
        && bytes / TOKEN_BYTES_MAX > most
    {
        return Err(format!("its prompt has {bytes} bytes, {advice}"));
    }
    match chat.encode(prompt)? {
        tokens if tokens.is_empty() => Err("its prompt has no tokens".to_owned()),
        tokens if tokens.len() > most => {
            Err(format!("its prompt has {} tokens, {advice}", tokens.len()))
        }
        tokens => Ok(Prompt { tokens, record }),
    }
}

/// Walks a data set in a new order on each pass. Its place follows from the step alone, so a
/// checkpoint need not hold it.
pub(super) struct Shuffle {
    seed: u64,
    epoch: Option<usize>,
    order: Vec<usize>,
}

impl Shuffle {
    pub(super) fn new(seed: u64, count: usize) -> Self {
        Self { seed, epoch: None, order: Vec::from_iter(0..count) }
    }

    /// The index of the prompt that is drawn after `drawn` others.
    pub(super) fn nth(&mut self, drawn: usize) -> usize {
        let epoch = drawn / self.order.len();
        let seed = self.seed;
        if self.epoch.replace(epoch) != Some(epoch) {
            self.order.sort_by_cached_key(|&it| (worker::uniform(seed, [epoch, it]).to_bits(), it));
        }
        self.order[drawn % self.order.len()]
    }
}

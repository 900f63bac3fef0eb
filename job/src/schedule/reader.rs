//! From a job file's entries to a schedule.

use indexmap::IndexMap;
use shardlock_core::Transition;
use shardlock_core::limits::NESTING_MAX;
use shardlock_core::{Block, Expected, GRAMMAR, Names, Op, ParseError, PartSet, Role, Spec};

use super::{Schedule, Section};
use crate::error::{JobError, Key};
use crate::file::{BlockEntry, Entry};
use crate::words::suggest;

/// The most transitions written in one list. The count of a `repeat` does not matter.
const TRANSITIONS_MAX: u64 = 100_000;
/// The longest that one piece of work may be said to take, which is over eleven days.
const SECONDS_MAX: f64 = 1e6;

/// Turns a job file's words into ids.
pub(crate) struct Reader<'a> {
    pub(crate) spec: &'a Spec,
    pub(crate) names: &'a Names,
}

impl Reader<'_> {
    pub(crate) fn list(&self, name: &str, entries: &[Entry]) -> Result<Vec<Op>, JobError> {
        let key = Key::of(["schedule", name]);
        let mut ops = Vec::new();
        if self.append(entries, &key, 0, &mut ops)? > TRANSITIONS_MAX {
            let message = format!("`{key}` has more than {TRANSITIONS_MAX} transitions");
            return Err(key.error(message).help("write what repeats as a `repeat` block"));
        }
        if name == "init"
            && let Some(at) = ops.iter().position(|op| matches!(op, Op::Begin(Block::Every(_))))
        {
            let key = Schedule { init: ops, step: Vec::new() }.key(Section::Init, at);
            return Err(key
                .error("`every` counts steps, and init runs once")
                .help("move it to `step`"));
        }
        Ok(ops)
    }

    /// The work that `[seconds]` names, with the time of each.
    pub(crate) fn seconds(
        &self,
        table: &IndexMap<String, f64>,
    ) -> Result<Vec<(Transition, f64)>, JobError> {
        let read = |(text, &seconds): (&String, &f64)| {
            let key = Key::of(["seconds", text]);
            let work = self.names.parse(text).map_err(|error| self.reword(error, text, &key))?;
            if work.phase(self.spec).is_none() {
                let error = key.error(format!("`{text}` is a move, not work"));
                return Err(error.help("remove it: a move's time follows from the link's rates"));
            }
            if !(0.0..=SECONDS_MAX).contains(&seconds) {
                let error = key.error(format!("`{text}` cannot take {seconds:?} seconds"));
                return Err(error.help(format!("write a number from 0 to {SECONDS_MAX}")));
            }
            Ok((work, seconds))
        };
        table.iter().map(read).collect()
    }

    /// The parts that a list of `MODEL[.PART]` names.
    pub(crate) fn parts(&self, words: &[String], key: &Key) -> Result<PartSet, JobError> {
        words.iter().enumerate().try_fold(PartSet::EMPTY, |all, (index, word)| {
            let key = key.index(index);
            let target = self.names.parse_target(word.trim());
            match self.spec.parts_of(target.map_err(|error| self.reword(error, word, &key))?) {
                PartSet::EMPTY => Err(key.error(format!("there is no part `{word}`"))),
                parts => Ok(all | parts),
            }
        })
    }

    /// Returns how many transitions the entries have.
    fn append(
        &self,
        entries: &[Entry],
        list: &Key,
        depth: usize,
        ops: &mut Vec<Op>,
    ) -> Result<u64, JobError> {
        let mut count = 0_u64;
        for (index, entry) in entries.iter().enumerate() {
            let runs = match entry {
                Entry::Do(text) => {
                    let parsed = self.names.parse(text);
                    ops.push(Op::Do(
                        parsed.map_err(|error| self.reword(error, text, &list.index(index)))?,
                    ));
                    1
                }
                Entry::Block(_) if depth >= NESTING_MAX => {
                    let error = list
                        .index(index)
                        .error(format!("blocks nest more than {NESTING_MAX} deep"));
                    return Err(error.help("write the inner ones out"));
                }
                Entry::Block(entry) => {
                    let key = list.index(index);
                    let (block, name, body) = self.block(entry, &key)?;
                    ops.push(Op::Begin(block));
                    let inner = self.append(body, &key.name(name), depth + 1, ops)?;
                    ops.push(Op::End);
                    inner.max(1)
                }
            };
            count = count.saturating_add(runs);
        }
        Ok(count)
    }

    fn block<'e>(
        &self,
        entry: &'e BlockEntry,
        key: &Key,
    ) -> Result<(Block, &'static str, &'e [Entry]), JobError> {
        let BlockEntry { maybe, repeat, every, offloaded, body } = entry;
        match (maybe, *repeat, *every, offloaded, body) {
            (Some(body), None, None, None, None) => Ok((Block::Maybe, "maybe", body)),
            (None, Some(times), None, None, Some(body)) => Ok((Block::Repeat(times), "do", body)),
            (None, None, Some(0), None, Some(_)) => {
                Err(key.name("every").error("`every` must be at least 1").help("remove a block that never runs"))
            }
            (None, None, Some(period), None, Some(body)) => Ok((Block::Every(period), "do", body)),
            (None, None, None, Some(words), Some(body)) => {
                let key = key.name("offloaded");
                let parts = self.parts(words, &key)?;
                if parts.iter().any(|id| self.spec.model(id.model).is_some_and(|m| m.is_engine())) {
                    return Err(key.error("an engine cannot be offloaded").help("use `sleep` and `wake`"));
                }
                Ok((Block::Offloaded(parts), "do", body))
            }
            _ => Err(key.error("this is not a block").help(
                "write { maybe = [...] }, or `do = [...]` with one of `repeat`, `every` and `offloaded`",
            )),
        }
    }

    fn reword(
        &self,
        ParseError { word, expected, .. }: ParseError<'_>,
        text: &str,
        key: &Key,
    ) -> JobError {
        let verb = |usage: &'static str| usage.split(' ').next().unwrap_or_default();
        let usage =
            GRAMMAR.iter().find(|usage| Some(verb(usage)) == text.split_whitespace().next());
        let usage = usage.map_or(String::new(), |usage| format!("the form is `{usage}`"));
        let (what, help) = match expected {
            Expected::Verb => ("verb", suggest(word, GRAMMAR.iter().map(|usage| verb(usage)))),
            _ if word.is_empty() && !usage.is_empty() => {
                return key.error(format!("`{text}` lacks {expected}")).help(usage);
            }
            Expected::Model if word.contains('.') => ("model", usage),
            Expected::Model => ("model", suggest(word, self.names.models())),
            Expected::Part(model) => {
                let fixed = ["weights", "grads", "optimizer", "kv"];
                ("part", suggest(word, fixed.into_iter().chain(self.names.adapters(model))))
            }
            Expected::Adapter(model) => {
                ("adapter", suggest(word, self.names.adapters(model).chain(["off"])))
            }
            Expected::Phase => ("phase", suggest(word, self.names.phases())),
            Expected::Role => ("role", suggest(word, Role::ALL.iter().map(|role| role.name()))),
            Expected::NoRepeat => {
                return key.error(format!("`{word}` repeats an option")).help(usage);
            }
            Expected::Chunks => {
                return key.error(format!("`{word}` is not {expected}")).help(usage);
            }
            _ => ("option", usage),
        };
        key.error(format!("unknown {what} `{word}`")).help(help)
    }
}

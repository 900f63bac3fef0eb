//! Where a framework keeps one model's Megatron settings, and reading them by Megatron's own names.

use std::sync::LazyLock;

use shardlock_job::{spellings, suggest};
use shardlock_model::Dtype;

use super::fields::{Class, FIELDS, flag_for};
use crate::recipe::keys::Keys;
use crate::recipe::table::{Table, Treatment, matches};
use crate::recipe::tunables::Override;
use crate::{Refusal, Version};

static KNOWN: LazyLock<Table> = LazyLock::new(|| Table::new(&[FIELDS]));

/// A framework's own spelling of one model's settings. Of two that give a setting, the later wins.
///
/// A `name` is that of a field of megatron-core's config classes. What nothing gives has the
/// default of those classes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spelling {
    sources: Vec<Source>,
    /// A prefix of keys that no appended argument can set.
    sealed: Option<String>,
    /// The framework counts what training in FP8 holds.
    takes_fp8: bool,
    pub(super) ranks: Option<u32>,
}

#[derive(Clone, Debug)]
enum Source {
    Key { name: &'static str, key: String },
    Fields { prefix: String },
    Arguments { prefix: String },
    Overrides { prefix: String, class: Class },
    Default { name: &'static str, value: String },
    Fixed { name: &'static str, value: String },
}

impl Spelling {
    fn and(mut self, source: Source) -> Self {
        self.sources.push(source);
        self
    }

    /// The framework's default for `name`, where no key has a value.
    pub(crate) fn or(self, name: &'static str, value: impl ToString) -> Self {
        self.and(Source::Default { name, value: value.to_string() })
    }

    /// The framework sets `name` itself, whatever any key says.
    pub(crate) fn fixed(self, name: &'static str, value: impl ToString) -> Self {
        self.and(Source::Fixed { name, value: value.to_string() })
    }

    /// The launch calls `name` by `key`.
    pub(crate) fn key(self, name: &'static str, key: &str) -> Self {
        self.and(Source::Key { name, key: key.into() })
    }

    /// The keys that the framework's table has under `prefix` are called as the fields are.
    pub(crate) fn fields(self, prefix: &str) -> Self {
        self.and(Source::Fields { prefix: prefix.into() })
    }

    /// The keys under `prefix` are Megatron-LM's flags, with its defaults.
    pub(crate) fn arguments(self, prefix: &str) -> Self {
        self.and(Source::Arguments { prefix: prefix.into() })
    }

    /// Whatever is under `prefix` is passed on to `class`.
    pub(crate) fn overrides(self, prefix: &str, class: Class) -> Self {
        self.and(Source::Overrides { prefix: prefix.into(), class })
    }

    /// The keys under `prefix` are parts of one value, so a plan cannot set one of them.
    pub(crate) fn sealed(self, prefix: &str) -> Self {
        Self { sealed: Some(prefix.into()), ..self }
    }

    /// The field `fp8` is not refused, since the framework counts what it holds.
    pub(crate) fn with_fp8(self) -> Self {
        Self { takes_fp8: true, ..self }
    }

    /// The model has this many GPUs.
    pub(crate) fn ranks(self, ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..self }
    }
}

/// What decides a setting.
enum Given<'a> {
    Key(String),
    Framework(&'a str),
    Nothing,
}

/// One model's settings in a launch.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub keys: &'a Keys<'a>,
    pub spelling: &'a Spelling,
}

impl<'a> Reader<'a> {
    pub(super) fn has_arguments(self) -> bool {
        self.spelling.sources.iter().any(|source| matches!(source, Source::Arguments { .. }))
    }

    /// The keys that could give `name`, the one that wins first, with no values yet.
    fn candidates(self, name: &str) -> Vec<Override> {
        let mut found = Vec::new();
        for source in self.spelling.sources.iter().rev() {
            let (keys, added) = match source {
                Source::Key { name: own, key } if *own == name => (vec![key.clone()], false),
                Source::Fields { prefix } => (vec![format!("{prefix}{name}")], false),
                Source::Arguments { prefix } => {
                    let names = flag_for(name).into_iter().chain([name]);
                    (names.map(|name| format!("{prefix}{name}")).collect(), false)
                }
                Source::Overrides { prefix, class } if class.has(name) => {
                    (vec![format!("{prefix}{name}")], true)
                }
                _ => continue,
            };
            let known = keys.into_iter().filter(|key| self.keys.has(key));
            found.extend(known.map(|key| Override { key, value: String::new(), added }));
        }
        found
    }

    fn has_value(self, key: &str) -> bool {
        let value = self.keys.setting(key).value;
        !(value.is_empty() || value == "None") || self.keys.settings.under(key).next().is_some()
    }

    /// Every key that has a value for `name`, the one that wins first.
    pub(super) fn keys_with_values(self, name: &str) -> Vec<Override> {
        let mut found = self.candidates(name);
        found.retain(|candidate| self.has_value(&candidate.key));
        found
    }

    fn given(self, name: &str) -> Given<'a> {
        let mut default = None;
        for source in self.spelling.sources.iter().rev() {
            match source {
                Source::Fixed { name: own, value } if *own == name => {
                    return Given::Framework(value);
                }
                Source::Default { name: own, value } if *own == name => {
                    default = default.or(Some(value));
                }
                _ => {}
            }
        }
        match (self.keys_with_values(name).into_iter().next(), default) {
            (Some(winner), _) => Given::Key(winner.key),
            (None, Some(value)) => Given::Framework(value),
            (None, None) => Given::Nothing,
        }
    }

    /// The keys to set in order to change `name`: those that have a value, or else the most natural.
    /// There are none if the launch cannot change it.
    pub(super) fn handles(self, name: &str) -> Vec<Override> {
        let is_fixed = |it: &Source| matches!(it, Source::Fixed { name: own, .. } if *own == name);
        if self.spelling.sources.iter().any(is_fixed) {
            return Vec::new();
        }
        let is_sealed =
            |it: &Override| self.spelling.sealed.as_ref().is_some_and(|at| it.key.starts_with(at));
        let given = self.keys_with_values(name);
        if given.iter().any(is_sealed) {
            return Vec::new();
        }
        if !given.is_empty() {
            return given;
        }
        let mut candidates = self.candidates(name);
        candidates.retain(|candidate| !is_sealed(candidate));
        if name.ends_with("_parallel_size") {
            // Process groups are made from the framework's own keys, before any config.
            candidates.retain(|candidate| !candidate.added);
        }
        candidates.truncate(1);
        candidates
    }

    /// The key to name in a message about `name`.
    pub(super) fn key_of(self, name: &str) -> String {
        let mut keys = self.keys_with_values(name).into_iter().chain(self.handles(name));
        keys.next().map_or_else(|| name.to_owned(), |it| it.key)
    }

    fn read<T>(
        self,
        name: &str,
        of_key: impl FnOnce(&str) -> Result<Option<T>, Refusal>,
        of_text: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        match self.given(name) {
            Given::Key(key) => of_key(&key),
            Given::Framework(text) => Ok(of_text(text)),
            Given::Nothing => Ok(None),
        }
    }

    pub(super) fn text(self, name: &str) -> Result<Option<String>, Refusal> {
        self.read(name, |key| self.keys.optional(key), |text| Some(text.to_owned()))
    }

    /// In lower case, and empty if there is none.
    pub(super) fn word(self, name: &str) -> Result<String, Refusal> {
        Ok(self.text(name)?.unwrap_or_default().to_lowercase())
    }

    pub(super) fn flag(self, name: &str) -> Result<bool, Refusal> {
        let flag = self.read(name, |key| self.keys.flag(key).map(Some), |text| text.parse().ok());
        Ok(flag?.unwrap_or(false))
    }

    /// A whole number of at least 1.
    pub(super) fn count(self, name: &str) -> Result<Option<u32>, Refusal> {
        self.read(name, |key| self.keys.count(key).map(Some), |text| text.parse().ok())
    }

    /// A whole number, where zero means none.
    pub(super) fn positive(self, name: &str) -> Result<Option<u32>, Refusal> {
        self.read(name, |key| self.keys.positive(key), |text| text.parse().ok().filter(|n| *n > 0))
    }

    pub(super) fn number(self, name: &str) -> Result<Option<f64>, Refusal> {
        self.read(name, |key| self.keys.number(key).map(Some), |text| text.parse().ok())
    }

    pub(super) fn dtype(self, name: &str) -> Result<Option<Dtype>, Refusal> {
        let word = self.word(name)?;
        match word.strip_prefix("torch.").unwrap_or(&word) {
            "" => Ok(None),
            "fp8" | "uint8" => Err(self.unmodelled(name, "optimizer state in FP8")),
            word => word.parse().map(Some).map_err(|error| self.bad(name, error)),
        }
    }

    /// A list, whether its items are keys of their own or the words of one value.
    pub(super) fn list(self, name: &str) -> Result<Option<Vec<String>>, Refusal> {
        let words = |text: &str| {
            let words = text.split(|symbol: char| !symbol.is_alphanumeric() && symbol != '_');
            words.filter(|word| !word.is_empty()).map(str::to_owned).collect::<Vec<_>>()
        };
        let of_key = |key: &str| {
            let items: Vec<&str> = self.keys.settings.under(key).map(|(item, _)| item).collect();
            let mut all = Vec::new();
            for item in if items.is_empty() { vec![key] } else { items } {
                all.extend(words(&self.keys.optional(item)?.unwrap_or_default()));
            }
            Ok(Some(all))
        };
        self.read(name, of_key, |text| Some(words(text)))
    }

    pub(super) fn bad(self, name: &str, reason: impl std::fmt::Display) -> Refusal {
        self.keys.bad(&self.key_of(name), reason)
    }

    pub(super) fn unmodelled(self, name: &str, what: &str) -> Refusal {
        self.keys.unmodelled(&self.key_of(name), what)
    }

    /// Refuses what is passed on to Megatron and is not modelled. The framework's own table cannot,
    /// since it does not list those keys.
    pub(super) fn audit(self) -> Result<(), Refusal> {
        for source in &self.spelling.sources {
            let Source::Overrides { prefix, class } = source else { continue };
            for (key, _) in self.keys.settings.under(prefix.trim_end_matches('.')) {
                let inside = key.strip_prefix(prefix).unwrap_or(key);
                let name = inside.split_once('.').map_or(inside, |(name, _)| name);
                if self.has_value(key) && !(self.spelling.takes_fp8 && name == "fp8") {
                    self.audit_field(key, name, *class)?;
                }
            }
        }
        Ok(())
    }

    fn audit_field(self, key: &str, name: &str, class: Class) -> Result<(), Refusal> {
        let keys = self.keys;
        if let Some((_, Treatment::Only { usual, what })) = KNOWN.limit(name, Version([0; 3])) {
            let word = keys.word(key).map_err(|_| keys.unmodelled(key, what))?;
            let word = word.strip_suffix(".0").unwrap_or(&word);
            let is_usual = spellings(usual).iter().any(|usual| matches(usual, word));
            return if is_usual { Ok(()) } else { Err(keys.unmodelled(key, what)) };
        }
        match KNOWN.rows(name).next().map(|row| row.treatment) {
            // Frameworks pass this one to every class, and `TransformerConfig` ignores it.
            Some(_) if name == "use_distributed_optimizer" => Ok(()),
            Some(Treatment::Read { .. }) if !class.has(name) => {
                Err(keys.unmodelled(key, "this setting in a config class that does not have it"))
            }
            Some(_) => Ok(()),
            None => {
                let read =
                    FIELDS.iter().filter(|it| matches!(it.treatment, Treatment::Read { .. }));
                let names: Vec<String> = read.flat_map(|row| spellings(row.pattern)).collect();
                let advice = suggest(name, names.iter().map(String::as_str));
                let mut what = "a setting for Megatron that shardlock does not know".to_owned();
                if advice.starts_with("did you mean") {
                    what = format!("{what}; {advice}");
                }
                Err(keys.unmodelled(key, &what))
            }
        }
    }
}

//! The keys that each trainer's newest release really has, from the lists in `launch/keys`.
//!
//! `.ci/run parsers` makes those lists again from the installed trainers, and compares them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::OnceLock;

use crate::read::Takes;

/// One list. After a line with the package and its version, each line has a key, what it takes,
/// and perhaps its default.
pub(crate) struct Published {
    text: &'static str,
    keys: OnceLock<BTreeMap<&'static str, Key>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub takes: Takes,
    /// Empty for none, and `?` for one that is no short plain value.
    pub default: &'static str,
}

pub(crate) static TRL_GRPO: Published = Published::new(include_str!("../../keys/trl-grpo.txt"));
pub(crate) static TRL_RLOO: Published = Published::new(include_str!("../../keys/trl-rloo.txt"));
pub(crate) static TRL_ONLINE_DPO: Published =
    Published::new(include_str!("../../keys/trl-online-dpo.txt"));
pub(crate) static SWIFT_RLHF: Published = Published::new(include_str!("../../keys/swift-rlhf.txt"));
pub(crate) static SWIFT_ROLLOUT: Published =
    Published::new(include_str!("../../keys/swift-rollout.txt"));
pub(crate) static SWIFT_MEGATRON: Published =
    Published::new(include_str!("../../keys/swift-megatron.txt"));
static VERL: Published = Published::new(include_str!("../../keys/verl.txt"));
static TRINITY: Published = Published::new(include_str!("../../keys/trinity.txt"));

/// Whether some trainer has this very key, which is then no slip for another.
pub(crate) fn is_real(key: &str) -> bool {
    let lists: &[&Published] = if key.contains('.') {
        &[&VERL, &TRINITY]
    } else {
        &[&TRL_GRPO, &SWIFT_RLHF, &TRL_RLOO, &TRL_ONLINE_DPO, &SWIFT_ROLLOUT, &SWIFT_MEGATRON]
    };
    lists.iter().any(|list| list.get(key).is_some())
}

impl Published {
    const fn new(text: &'static str) -> Self {
        Self { text, keys: OnceLock::new() }
    }

    fn keys(&self) -> &BTreeMap<&'static str, Key> {
        self.keys.get_or_init(|| self.text.lines().skip(1).filter_map(entry).collect())
    }

    pub(crate) fn get(&self, key: &str) -> Option<Key> {
        self.keys().get(key).copied()
    }

    pub(crate) fn starting_with<'a>(
        &'a self,
        start: &'a str,
    ) -> impl Iterator<Item = (&'static str, Key)> + 'a {
        let later = self.keys().range::<str, _>((Bound::Included(start), Bound::Unbounded));
        later.map(|(name, key)| (*name, *key)).take_while(move |(name, _)| name.starts_with(start))
    }
}

fn entry(line: &'static str) -> Option<(&'static str, Key)> {
    let mut words = line.split(' ');
    let name = words.next()?;
    let takes = match words.next()? {
        // `bool` needs its value. Most such flags could stand alone in earlier releases.
        "switch" | "bool" => Takes::Truth,
        "int" => Takes::Integer,
        "float" => Takes::Number,
        // It was a list before Transformers 5.
        "text" if name == "report_to" => Takes::List,
        "text" => Takes::Text,
        "list" => Takes::List,
        _ => Takes::Anything,
    };
    Some((name, Key { takes, default: words.next().unwrap_or_default() }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Selection;
    use crate::recipe::table::{Row, Treatment};

    /// For each key of `list`, the rows that the framework of its first line has for it.
    fn rows(list: &Published) -> Vec<(&'static str, Key, Vec<&'static Row>)> {
        let release = list.text.lines().next().unwrap().trim_start_matches("# ");
        let from: Selection = release.replace("-rft", "").replace(' ', "@").parse().unwrap();
        let version = from.release.unwrap().since;
        let table = &*from.framework.table;
        let table = table.other().filter(|_| std::ptr::eq(list, &SWIFT_MEGATRON)).unwrap_or(table);
        let rows = |key: &str| {
            let rows = table.rows(key);
            rows.filter(|row| row.versions.contains(&version)).collect::<Vec<_>>()
        };
        // A key that holds a table may be decided by a row for all that is inside it.
        let whole = |key: &str| {
            let mut inside = rows(&format!("{key}.any"));
            inside.retain(|row| row.pattern.contains(key.rsplit('.').next().unwrap()));
            inside
        };
        let with_rows = |(name, key)| match rows(name) {
            own if decides(&own) => (name, key, own),
            _ => (name, key, whole(name)),
        };
        list.starting_with("").map(with_rows).collect()
    }

    fn decides(rows: &[&Row]) -> bool {
        rows.first().is_some_and(|row| row.treatment != Treatment::Watched)
    }

    #[track_caller]
    fn assert_classified(list: &Published) {
        let all = rows(list);
        assert!(all.len() > 100);
        let open: Vec<_> = all.iter().filter(|it| !decides(&it.2)).map(|it| it.0).collect();
        assert!(open.is_empty(), "no row decides about: {}", open.join(" "));
    }

    /// A default of none or `auto` is left to the trainer's own code, which the recipe follows.
    #[track_caller]
    fn assert_same_defaults(list: &Published) {
        let plain = |word: &str| match word.parse::<f64>() {
            Ok(0.0) => String::new(),
            Ok(number) => number.to_string(),
            Err(_) if ["no", "false"].contains(&word) => String::new(),
            Err(_) => word.to_lowercase(),
        };
        let mut different = Vec::new();
        for (name, Key { default: theirs, .. }, rows) in rows(list) {
            if let Some(Treatment::Read { default: ours }) = rows.first().map(|row| row.treatment)
                && !["", "?", "auto"].contains(&theirs)
                && !ours.starts_with('$')
                && plain(ours) != plain(theirs)
            {
                different.push(format!("{name} is `{theirs}`, not `{ours}`"));
            }
        }
        assert!(different.is_empty(), "{different:#?}");
    }

    #[test]
    fn every_key_of_trl_is_classified() {
        for list in [&TRL_GRPO, &TRL_RLOO, &TRL_ONLINE_DPO] {
            assert_classified(list);
        }
    }

    #[test]
    fn every_key_of_ms_swift_is_classified() {
        assert_classified(&SWIFT_RLHF);
        assert_classified(&SWIFT_MEGATRON);
    }

    #[test]
    fn every_key_of_verl_is_classified() {
        assert_classified(&VERL);
    }

    #[test]
    fn every_key_of_trinity_is_classified() {
        assert_classified(&TRINITY);
    }

    #[test]
    fn our_defaults_are_the_releases_own() {
        for list in [&TRL_GRPO, &SWIFT_RLHF, &SWIFT_MEGATRON, &VERL, &TRINITY] {
            assert_same_defaults(list);
        }
    }
}

//! The built-in table of well-known hub ids, which work with no cache and no network.

use serde_json::{Value, json};

use crate::words::spellings;

const TABLE: &str = include_str!("known.txt");

/// The built-in id whose name is the last step of `path`, in any case.
///
/// A launch often names a copy such as `/data/models/Qwen2.5-7B` that exists only on the cluster.
/// This is a guess, and a caller that uses it should say so.
pub fn well_known(path: &str) -> Option<String> {
    let mut steps = path.trim_end_matches('/').rsplit('/');
    // The hub's cache has `models--ORG--NAME/snapshots/…`, and ModelScope's writes `___` for a dot.
    let cached = steps.clone().find_map(|step| step.strip_prefix("models--"));
    let name = cached.or(steps.next())?.replace("___", ".");
    ids().find(|id| {
        let alone = id.rsplit('/').next().unwrap_or(id).to_owned();
        let forms = [alone, id.replace('/', "--"), id.replace('/', "_")];
        forms.iter().any(|form| form.eq_ignore_ascii_case(&name))
    })
}

pub(super) fn ids() -> impl Iterator<Item = String> {
    known_models().flat_map(|model| model.ids())
}

/// The text of a config with the dimensions of `id`.
pub(super) fn config(id: &str) -> Option<String> {
    known_models()
        .find(|model| model.ids().iter().any(|known| known.eq_ignore_ascii_case(id)))?
        .config()
}

/// A line of ids, and the indented lines of keys beneath it.
struct KnownModel {
    patterns: &'static str,
    lines: Vec<&'static str>,
}

fn known_models() -> impl Iterator<Item = KnownModel> {
    let mut lines =
        TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
    std::iter::from_fn(move || {
        let patterns = lines.next()?;
        let indented = std::iter::from_fn(|| lines.next_if(|line| line.starts_with(' ')));
        Some(KnownModel { patterns, lines: indented.collect() })
    })
}

impl KnownModel {
    fn ids(&self) -> Vec<String> {
        self.patterns.split_whitespace().flat_map(spellings).collect()
    }

    fn config(&self) -> Option<String> {
        let mut config = json!({});
        for line in &self.lines {
            let (section, assignments) = line.trim().split_once(": ").unwrap_or(("", line));
            for assignment in assignments.split_whitespace() {
                let (key, value) = assignment.split_once('=')?;
                set(&mut config, &format!("{section}.{key}"), value)?;
            }
        }
        Some(config.to_string())
    }
}

fn set(mut section: &mut Value, path: &str, value: &str) -> Option<()> {
    for key in path.split('.').filter(|key| !key.is_empty()) {
        section = section.as_object_mut()?.entry(key).or_insert_with(|| json!({}));
    }
    *section = serde_json::from_str(value).ok()?;
    Some(())
}

#[cfg(test)]
mod tests {
    use shardlock_model::Architecture;

    use super::*;

    #[test]
    fn every_model_has_its_published_number_of_parameters() {
        for model in known_models() {
            let config = model.config().unwrap();
            let published = serde_json::from_str::<Value>(&config).unwrap()["parameters"].as_u64();
            let built = Architecture::from_config(&config).unwrap().parameters();
            assert_eq!(Some(built), published, "{}", model.patterns);
        }
    }

    #[test]
    fn no_id_is_listed_twice() {
        let mut ids: Vec<String> = ids().map(|id| id.to_lowercase()).collect();
        ids.sort();
        assert_eq!(ids.windows(2).find(|pair| pair[0] == pair[1]), None);
    }

    #[test]
    fn a_copy_is_recognised_by_its_folder_name() {
        for path in [
            "/data/models/qwen2.5-7b-instruct/",
            "/data/hub/models--Qwen--Qwen2.5-7B-Instruct/snapshots/0123abc",
            "/data/Qwen/Qwen2___5-7B-Instruct",
            "/data/Qwen_Qwen2.5-7B-Instruct",
        ] {
            assert_eq!(well_known(path).as_deref(), Some("Qwen/Qwen2.5-7B-Instruct"), "{path}");
        }
        assert_eq!(well_known("/data/models/Qwen2.5-7B-sft"), None);
    }
}

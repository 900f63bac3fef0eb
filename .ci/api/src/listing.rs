//! From rustdoc's JSON to one line for each public item.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use rustdoc_types::{Crate, Id, ItemEnum, Use};

use crate::Result;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are fixed")
}

pub static PATH: LazyLock<Regex> = LazyLock::new(|| regex(r"\w+(?:::\w+)*"));
/// The modules at the start of a path.
static MODULES: LazyLock<Regex> = LazyLock::new(|| regex(r"\b(?:[a-z_0-9]+::)+"));
static DECLARATION: LazyLock<Regex> =
    LazyLock::new(|| regex(r"pub (?:unsafe )?(?:struct|enum|union|trait|type) ([\w:]+)"));
static INCIDENTAL: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(Freeze|Unpin|UnwindSafe|StructuralPartialEq) for "));

pub struct Api {
    pub lines: Vec<Line>,
    /// For each path to a type, the one spelling that stands for all paths to that type.
    pub canonical: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Line {
    pub text: String,
    /// It is a trait's method, and has no default.
    pub is_required: bool,
    /// The path at which a type, module or function is defined, from the name of its crate on.
    definition: Vec<String>,
}

impl Api {
    pub fn read(json: &str, others: &[&str]) -> Result<Self> {
        let name = crate_name(json);
        let mut lines = qualified_lines(json, others)?;
        // Where another crate keeps a type is no part of this one's promise.
        let own_prefix = format!("{name}::");
        for line in &mut lines {
            let shorten = |modules: &Captures<'_>| {
                modules[0].strip_prefix(&own_prefix).unwrap_or_default().to_owned()
            };
            line.text = MODULES.replace_all(&line.text, shorten).into_owned();
        }
        let modules = public_modules(lines.iter().map(|line| line.text.as_str()));
        for line in &mut lines {
            line.text = without_private_modules(&line.text, &modules);
        }

        let mut first_paths = BTreeMap::new();
        let mut canonical = BTreeMap::new();
        for line in &lines {
            let Some(path) = declared_type(&line.text) else { continue };
            let is_own = line.definition.first() == Some(&name);
            let spelling = if is_own { path } else { path.rsplit("::").next().unwrap_or(path) };
            let first = first_paths.entry(&line.definition).or_insert(spelling);
            canonical.insert(path.to_owned(), (*first).to_owned());
        }
        Ok(Self { lines, canonical })
    }
}

/// The path of the type or trait that a line declares.
pub fn declared_type(line: &str) -> Option<&str> {
    Some(DECLARATION.captures(line)?.get(1)?.as_str().trim_end_matches(':'))
}

/// Each as `a::b::`.
pub fn public_modules<'a>(lines: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    lines.filter_map(|line| line.strip_prefix("pub mod ")).map(|path| format!("{path}::")).collect()
}

/// No user can write a path through a private module, so such a module may be renamed.
pub fn without_private_modules(line: &str, public: &BTreeSet<String>) -> String {
    let keep_public = |modules: &Captures<'_>| public.get(&modules[0]).cloned().unwrap_or_default();
    MODULES.replace_all(line, keep_public).into_owned()
}

/// `text` with `to` in place of `from`, in every path that begins with it.
pub fn with_prefix_replaced(text: &str, from: &str, to: &str) -> String {
    let replace = |path: &Captures<'_>| match below(&path[0], from) {
        Some(rest) => format!("{to}{rest}"),
        None => path[0].to_owned(),
    };
    PATH.replace_all(text, replace).into_owned()
}

/// The rest of `path`, if it is `parent` or lies within it.
fn below<'a>(path: &'a str, parent: &str) -> Option<&'a str> {
    path.strip_prefix(parent).filter(|rest| rest.is_empty() || rest.starts_with("::"))
}

fn crate_name(json: &str) -> String {
    Path::new(json).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// A crate's lines, in which every path begins with the name of a crate.
fn qualified_lines(json: &str, others: &[&str]) -> Result<Vec<Line>> {
    let docs: Crate = serde_json::from_slice(&std::fs::read(json)?)?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let kind_of = |id: Id| docs.index.get(&id).map(|item| &item.inner);

    let mut lines = Vec::new();
    for item in api.items() {
        let text = item.to_string();
        let kind = kind_of(item.id());
        let is_method = matches!(kind, Some(ItemEnum::Function(_)));
        let is_in_trait_impl = matches!(
            item.parent_id().and_then(kind_of),
            Some(ItemEnum::Impl(block)) if block.trait_.is_some()
        );
        // A trait implies its methods.
        if is_method && is_in_trait_impl || INCIDENTAL.is_match(&text) {
            continue;
        }
        let inlined = match kind {
            Some(ItemEnum::Use(export)) => reexported(&text, export, &docs, others)?,
            _ => Vec::new(),
        };
        // A glob's own line says nothing once its items are listed.
        if inlined.is_empty() || !text.ends_with("::*>>") {
            let is_required = matches!(kind, Some(ItemEnum::Function(it)) if !it.has_body);
            let definition = docs.paths.get(&item.id()).map(|summary| summary.path.clone());
            lines.push(Line { text, is_required, definition: definition.unwrap_or_default() });
        }
        lines.extend(inlined);
    }
    Ok(lines)
}

/// The lines of what `export` names in one of the `others`, under the path in its own line.
fn reexported(own_line: &str, export: &Use, docs: &Crate, others: &[&str]) -> Result<Vec<Line>> {
    // The export may go through other re-exports, so its target is found by where it is defined.
    let Some(target) = export.id.and_then(|id| docs.paths.get(&id)) else { return Ok(Vec::new()) };
    let source_crate = target.path.first().map_or("", String::as_str);
    let Some(json) = others.iter().find(|json| crate_name(json) == source_crate) else {
        return Ok(Vec::new());
    };
    let lines = qualified_lines(json, others)?;
    let declaration = lines.iter().find(|line| line.definition == target.path);
    let Some(source) = declaration.and_then(|line| subject(&line.text, source_crate)) else {
        return Ok(Vec::new());
    };

    let new_path = own_line.trim_start_matches("pub use ");
    let new_path = new_path.split("::<<").next().unwrap_or(new_path);
    let mut kept = Vec::new();
    for line in &lines {
        let Some(rest) = subject(&line.text, source_crate).and_then(|it| below(it, source)) else {
            continue;
        };
        if !(export.is_glob && rest.is_empty()) {
            let text = with_prefix_replaced(&line.text, source, new_path);
            kept.push(Line { text, ..line.clone() });
        }
    }
    Ok(kept)
}

/// The path of the item of `owner` that a line is about. For an `impl`, that is its type.
fn subject<'a>(line: &'a str, owner: &str) -> Option<&'a str> {
    let first_own = |text: &'a str| {
        PATH.find_iter(text).map(|path| path.as_str()).find(|path| below(path, owner).is_some())
    };
    let implementer = line.strip_prefix("impl").and_then(|rest| rest.split_once(" for "));
    implementer.and_then(|(_, rest)| first_own(rest)).or_else(|| first_own(line))
}

//! What in today's API would break a program that was written against a released one.

use std::collections::BTreeSet;

use regex_lite::Captures;

use crate::listing::{Api, PATH, declared_type, public_modules};
use crate::listing::{with_prefix_replaced, without_private_modules};

/// One sentence for each break.
pub fn breaks(released: &str, today: &Api) -> Vec<String> {
    let modules = public_modules(released.lines());
    let released: Vec<String> =
        released.lines().map(|line| without_private_modules(line, &modules)).collect();
    let old: BTreeSet<String> = released.iter().map(|line| canonical(line, today)).collect();
    let new: BTreeSet<String> =
        today.lines.iter().map(|line| canonical(&line.text, today)).collect();
    // A function may become `const`, and a type may stop being non-exhaustive.
    let is_kept = |line: String| {
        new.contains(&line)
            || new.contains(&line.replace("pub fn ", "pub const fn "))
            || new.contains(&line.replace("#[non_exhaustive] ", ""))
    };

    let mut breaks = Vec::new();
    for line in &released {
        let has_lost_its_path =
            declared_type(line).is_some_and(|path| !today.canonical.contains_key(path));
        if has_lost_its_path || !is_kept(canonical(line, today)) {
            breaks.push(format!("missing or changed: {line}"));
        }
    }
    for line in &today.lines {
        let text = canonical(&line.text, today);
        if !old.contains(&text) && is_breaking_addition(&text, line.is_required, &old) {
            breaks.push(format!("added to an exhaustive type or a trait: {}", line.text));
        }
    }
    breaks
}

/// `line` with one spelling for each type, however many paths lead to it.
fn canonical(line: &str, api: &Api) -> String {
    let respell = |found: &Captures<'_>| {
        let path = &found[0];
        let mut prefixes = path.match_indices("::").map(|(end, _)| &path[..end]).chain([path]);
        match prefixes.find_map(|prefix| api.canonical.get_key_value(prefix)) {
            Some((alias, spelling)) => with_prefix_replaced(path, alias, spelling),
            None => path.to_owned(),
        }
    };
    PATH.replace_all(line, respell).into_owned()
}

/// Whether a line that is not among the `old` ones is a method that every implementer must write, or
/// a variant or field that every `match` or literal must name.
fn is_breaking_addition(line: &str, is_required: bool, old: &BTreeSet<String>) -> bool {
    let Some(parent) = parent_of(line) else { return false };
    // A variant with fields is declared by a line of its own.
    let variant = format!("pub {parent}");
    let declaration =
        old.iter().find(|old| declared_type(old) == Some(&parent) || **old == variant);
    let Some(declaration) = declaration else { return false };
    if declaration.contains(" trait ") {
        return is_required;
    }
    // A struct that showed no field had private ones, so nobody could build it.
    let had_members =
        old.iter().any(|old| is_member(old) && parent_of(old).as_ref() == Some(&parent));
    is_member(line) && had_members && !declaration.contains("#[non_exhaustive]")
}

/// Whether the line is of a variant or a field.
fn is_member(line: &str) -> bool {
    let item = line.split_once("pub ").map(|(_, item)| item).unwrap_or_default();
    PATH.find(item).is_some_and(|first_word| first_word.as_str().contains("::"))
}

/// `a::B` for `pub a::B::C` or `pub fn a::B::c()`.
fn parent_of(line: &str) -> Option<String> {
    let (_, item) = line.split_once("pub ")?;
    let path = PATH.find_iter(item).find(|path| path.as_str().contains("::"))?;
    Some(path.as_str().rsplit_once("::")?.0.to_owned())
}

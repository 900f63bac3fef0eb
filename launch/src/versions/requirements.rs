//! Versions as people write them: in requirements, lock files, commands and the tags of images.

use std::ops::Range;

use super::{ANY, Clue, known_package};
use crate::Version;

/// The programs that install Python packages.
const INSTALLERS: [&str; 7] = ["pip", "pip3", "uv", "poetry", "conda", "mamba", "micromamba"];

/// The programs that start a container, and the option by which Slurm does.
const CONTAINERS: [&str; 7] =
    ["docker", "podman", "singularity", "apptainer", "enroot", "shifter", "--container-image"];

pub(super) const CLONE: &str = "the clone at";

/// Reads one requirement: `verl[vllm]>=0.6,<0.8`, conda's `vllm=0.11`, or a repository at a tag.
/// One that names no version gives an open clue.
pub(super) fn requirement(text: &str, source: &str) -> Option<Clue> {
    let text = text.split([';', '#']).next()?.trim();
    if let Some((_, address)) = text.split_once("git+") {
        // The host may follow a user's name and an `@`.
        let (_, path) = address.split_once("//").map_or(address, |(_, it)| it).split_once('/')?;
        let (repository, tag) = path.split_once('@').unwrap_or((path, ""));
        let name = repository.trim_end_matches('/').rsplit('/').next()?.trim_end_matches(".git");
        return tagged(name, tag, source).or_else(|| open(name, source));
    }
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let rest = text.trim_start_matches(is_name);
    let package = known_package(text.strip_suffix(rest)?)?;
    let rest = if rest.starts_with('[') { rest.split_once(']')?.1 } else { rest };
    let mut versions = ANY;
    for bound in rest.split(',').filter_map(|it| bound(package, it.trim_matches([' ', '(', ')']))) {
        versions = versions.start.max(bound.start)..versions.end.min(bound.end);
    }
    (!versions.is_empty()).then(|| Clue::new(package, versions, source.into()))
}

pub(super) fn open(name: &str, source: &str) -> Option<Clue> {
    Some(Clue::new(known_package(name)?, ANY, source.into()))
}

/// Whether the command puts a repository at another commit.
pub(crate) fn moves_checkout(words: &[String]) -> bool {
    let verbs = ["checkout", "switch", "pull", "reset", "merge", "rebase"];
    words.first().is_some_and(|it| it == "git") && words.iter().any(|it| verbs.contains(&&**it))
}

fn bound(package: &str, text: &str) -> Option<Range<Version>> {
    let written = text.trim_start_matches(['=', '<', '>', '~', '!', ' ']);
    let operator = text.strip_suffix(written)?.trim();
    let version = Version::leading(written)?;
    let parts = written.split('.').take_while(|part| *part != "*").count();
    Some(match operator {
        "==" | "===" if !written.ends_with('*') => {
            Clue::exact(package, written, String::new())?.versions
        }
        "==" | "=" => version..version.after(parts),
        "~=" => version..version.after(parts.saturating_sub(1)),
        ">=" => version..ANY.end,
        ">" => version.after(3)..ANY.end,
        "<=" => ANY.start..version.after(3),
        "<" => ANY.start..version,
        _ => return None,
    })
}

/// A tag or a branch such as `v0.6.1`, `v0.6.x` or `release/3.9`. A commit's hash is neither.
fn tagged(name: &str, tag: &str, source: &str) -> Option<Clue> {
    let tag = tag.rsplit('/').next().filter(|tag| tag.contains('.'))?;
    let version = Version::leading(tag)?;
    let parts =
        tag.trim_start_matches('v').split('.').take_while(|it| it.starts_with(char::is_numeric));
    Some(Clue::new(known_package(name)?, version..version.after(parts.count()), source.into()))
}

/// What a command at `place` installs or clones, or what its container's tag names.
pub(crate) fn in_command(words: &[String], place: &str) -> Vec<Clue> {
    let names = || words.iter().map(|word| word.rsplit('/').next().unwrap_or(word));
    let has = |wanted: &[&str]| names().any(|name| wanted.contains(&name));
    if has(&INSTALLERS) && has(&["install", "add", "--with"]) {
        let source = format!("the installation at {place}");
        let replaces = has(&["-U", "-qU", "-Uq", "--upgrade", "--force-reinstall", "--reinstall"]);
        let mut clues = Vec::new();
        for word in words {
            let Some(clue) = requirement(word, &source) else { continue };
            // Otherwise pip keeps a version that is there, if the requirement allows it.
            let replaced =
                open(clue.package, &source).filter(|_| replaces || word.contains("git+"));
            let is_pinned = clue.is_exact();
            clues.extend(Some(clue).filter(|clue| !clue.is_open()));
            clues.extend(replaced.filter(|_| !is_pinned));
        }
        return clues;
    }
    if has(&INSTALLERS) && has(&["uninstall"]) {
        let source = format!("the removal at {place}");
        return words.iter().filter_map(|word| open(word, &source)).collect();
    }
    if has(&["git"]) && has(&["clone"]) {
        let tag = words.iter().skip_while(|word| *word != "-b" && *word != "--branch").nth(1);
        let source = format!("{CLONE} {place}");
        let clone = |name: &str| tagged(name.trim_end_matches(".git"), tag?, &source);
        return names().find_map(clone).into_iter().collect();
    }
    Vec::new()
}

/// What the tag of the image that a command starts says, as `verl:app-verl0.5-vllm0.10.0` does.
pub(super) fn in_image(words: &[String], place: &str) -> Vec<Clue> {
    let is_container = |word: &String| {
        CONTAINERS.iter().any(|it| word.starts_with(it) || word.ends_with(&format!("/{it}")))
    };
    let is_image =
        |word: &&String| word.contains(':') || word.ends_with(".sif") || word.ends_with(".sqsh");
    let source = format!("the image's tag at {place}");
    let images = words.iter().skip_while(|word| !is_container(word)).filter(is_image);
    // A mount has a colon too, and begins with a path.
    let images = images.filter(|word| !word.contains(":/") || word.contains("://"));
    images.flat_map(|image| in_tag(image.rsplit('/').next().unwrap_or(image), &source)).collect()
}

fn in_tag(image: &str, source: &str) -> Vec<Clue> {
    let image = image.to_lowercase().replace("vllm-openai", "vllm");
    let mut clues = Vec::new();
    for (word, package) in [
        ("verl", "verl"),
        ("swift", "ms-swift"),
        ("trl", "trl"),
        ("vllm", "vllm"),
        ("sglang", "sglang"),
    ] {
        let found = image.split(word).skip(1).find_map(|rest| {
            let rest = rest.trim_start_matches([':', '-', '_', 'v']);
            let end = rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len());
            let version = rest[..end].trim_end_matches('.');
            // verl's images write vLLM 0.11 as `vllm011`.
            let short = version.strip_prefix('0').filter(|it| it.len() == 2 && !it.contains('.'));
            tagged(package, &short.map_or(version.into(), |minor| format!("0.{minor}")), source)
        });
        clues.extend(found);
    }
    clues
}

/// Reads a line of `pip list` or `pip freeze`, or pip's `Successfully installed verl-0.6.1 …`.
pub(crate) fn in_listing(line: &str, place: impl Fn() -> String) -> Vec<Clue> {
    let exact = |(name, version)| {
        known_package(name)?;
        Clue::exact(name, version, format!("the list of packages at {}", place()))
    };
    if let Some(packages) = line.strip_prefix("Successfully installed ") {
        return packages.split(' ').filter_map(|it| exact(it.rsplit_once('-')?)).take(8).collect();
    }
    let row = line.split_once("==").or(line.split_once("  "));
    row.and_then(exact).into_iter().collect()
}

/// The clues in a file of requirements, a `pyproject.toml` or `setup.py`, a lock file or a conda
/// environment.
///
/// Extras and platforms may each ask for another version, so a package's clue spans them all.
pub(super) fn in_file(text: &str, path: &str) -> Vec<Clue> {
    let is_lock = path.ends_with(".lock");
    let mut clues: Vec<Clue> = Vec::new();
    let mut name = "";
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        let source = || format!("{path}:{number}");
        let found: Vec<Clue> = if is_lock {
            let quoted = |key: &str| line.strip_prefix(key)?.split('"').next();
            let version = quoted("version = \"").map(|it| (std::mem::take(&mut name), it));
            name = quoted("name = \"").unwrap_or(name);
            version.and_then(|(name, it)| Clue::exact(name, it, source())).into_iter().collect()
        } else if line.starts_with('#') {
            continue;
        } else if path.ends_with(".py") {
            // A bare name there is more often a key of a table than a requirement.
            let quoted = line.split(" #").next().unwrap_or(line).split(['"', '\'']).skip(1);
            let clues = quoted.step_by(2).filter_map(|it| requirement(it, &source()));
            clues.filter(|clue| !clue.is_open()).collect()
        } else if path.ends_with(".toml") {
            let line = line.split(" #").next().unwrap_or(line);
            // Poetry writes `verl = "0.6.1"`.
            let poetry = line.replace(" = \"", "==").replace("==^", ">=").replace("==>", ">");
            let quoted = line.split(['"', '\'']).skip(1).step_by(2);
            // The name of an extra may be a package's too.
            let by_key = requirement(&poetry, &source()).filter(|clue| !clue.is_open());
            quoted.filter_map(|it| requirement(it, &source())).chain(by_key).collect()
        } else {
            let line = line.trim_start_matches("- ").trim_start_matches("-e ");
            requirement(line, &source()).into_iter().collect()
        };
        for clue in found {
            match clues.iter_mut().find(|known| known.package == clue.package) {
                Some(known) => known.widen(&clue.versions),
                None => clues.push(clue),
            }
        }
    }
    clues.retain(|clue| !clue.is_open());
    clues
}

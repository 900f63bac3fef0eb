//! Flags for a launch that are written down: in a `# shardlock:` comment, or in its repository's config.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Parser;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::Deserialize;
use shardlock_job::text::{plain, read_text};

use super::facts::{FactArgs, Facts};
use crate::input::{ClusterArgs, role_and_source};
use crate::output::BadInput;

const CONFIG: &str = ".shardlock.toml";
const CONFIG_BYTES_MAX: u64 = 256 << 10;
/// A longer file is no launch, which its reader will say.
const LAUNCH_BYTES_MAX: u64 = 16 << 20;
const COMMENTS_MAX: usize = 64;

/// The flags of one comment, or of one table of the config.
#[derive(Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct Written {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    facts: FactArgs,
    /// `check --all` passes the file over.
    #[arg(long)]
    skip: bool,
    /// The launch's own arguments.
    #[arg(last = true)]
    arguments: Vec<String>,
    /// Where and how they are written, for the report.
    #[arg(skip)]
    source: String,
}

/// All that is written down for one launch, the weakest first.
#[derive(Default)]
pub(crate) struct Presets {
    layers: Vec<Written>,
    pub skip: bool,
    /// The file has a comment for us, so it is meant as a launch.
    pub has_comment: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    #[serde(default)]
    flags: String,
    #[serde(default)]
    exclude: Vec<String>,
    #[serde(default)]
    launches: Vec<LaunchesTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LaunchesTable {
    paths: Vec<String>,
    flags: String,
}

struct Config {
    for_all: Written,
    excluded: Gitignore,
    for_some: Vec<(Gitignore, Written)>,
}

/// The config of each folder that has been asked about.
#[derive(Default)]
pub(crate) struct Repositories(HashMap<PathBuf, Option<Arc<Config>>>);

impl Written {
    /// `text` is written at `place`, in a file in `folder`.
    fn parse(text: &str, place: &str, folder: &Path) -> Result<Self, BadInput> {
        let bad = |reason: &str| {
            BadInput::new(format!("{place}: {reason}")).help(
                "write flags as on the command line, such as `--gpu h100 --from verl@0.6`, and any \
                 of the launch's own arguments after `--`",
            )
        };
        let words = shlex::split(&text.replace('\u{a0}', " "))
            .ok_or_else(|| bad("a quote is not closed"))?;
        // A repository's files must not be able to print the variables of whoever checks them.
        let ours: Vec<&str> =
            words.iter().map(String::as_str).take_while(|it| *it != "--").collect();
        let after_flag = ours.windows(2).filter(|pair| pair[0] == "--env").map(|pair| pair[1]);
        let mut variables =
            after_flag.chain(ours.iter().filter_map(|it| it.strip_prefix("--env=")));
        if let Some(name) = variables.find(|variable| !variable.contains('=')) {
            return Err(bad(&format!(
                "only the command line can pass on a variable; write `--env {name}=VALUE`"
            )));
        }
        let mut written = Self::try_parse_from(&words).map_err(|error| {
            let message = error.to_string();
            bad(message.lines().next().unwrap_or_default().trim_start_matches("error: "))
        })?;
        for choice in &mut written.cluster.models {
            let (role, source) = choice
                .split_once('=')
                .map_or((None, choice.as_str()), |(role, source)| (Some(role), source));
            if let Some(path) = folder.join(source).to_str().filter(|path| Path::new(path).exists())
            {
                let (_, path) = role_and_source(path);
                *choice = role.map_or(path.clone(), |role| format!("{role}={path}"));
            }
        }
        if !words.is_empty() {
            written.source = format!("{place} gives `{}`", text.trim());
        }
        Ok(written)
    }
}

impl Config {
    fn read(path: &Path, folder: &Path) -> Result<Self, BadInput> {
        let place = path.display().to_string();
        let bad = |reason: &dyn std::fmt::Display| BadInput::new(format!("{place}: {reason}"));
        let text = read_text(path, CONFIG_BYTES_MAX).map_err(|error| bad(&error))?;
        let text =
            text.ok_or_else(|| bad(&format!("past the limit of {} KiB", CONFIG_BYTES_MAX >> 10)))?;
        let file: ConfigFile = toml::from_str(&plain(&text)).map_err(|error| bad(&error))?;
        let patterns = |lines: &[String]| {
            let mut builder = GitignoreBuilder::new(folder);
            for line in lines {
                builder
                    .add_line(None, line.trim_start_matches("./"))
                    .map_err(|error| bad(&error))?;
            }
            builder.build().map_err(|error| bad(&error))
        };
        let mut for_some = Vec::new();
        for table in &file.launches {
            for_some.push((patterns(&table.paths)?, Written::parse(&table.flags, &place, folder)?));
        }
        Ok(Self {
            for_all: Written::parse(&file.flags, &place, folder)?,
            excluded: patterns(&file.exclude)?,
            for_some,
        })
    }
}

fn matches(patterns: &Gitignore, file: &Path) -> bool {
    file.starts_with(patterns.path())
        && patterns.matched_path_or_any_parents(file, false).is_ignore()
}

impl Repositories {
    /// The nearest config at or above `file` within its repository, and the file's path below it.
    fn config(&mut self, file: &Path) -> Result<Option<(Arc<Config>, PathBuf)>, BadInput> {
        let folder =
            file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let (Ok(folder), Some(name)) = (folder.canonicalize(), file.file_name()) else {
            return Ok(None);
        };
        for above in folder.ancestors() {
            if !self.0.contains_key(above) {
                let path = above.join(CONFIG);
                let config =
                    path.is_file().then(|| Config::read(&shortest(path), above)).transpose()?;
                self.0.insert(above.to_owned(), config.map(Arc::new));
            }
            if let Some(Some(config)) = self.0.get(above) {
                return Ok(Some((Arc::clone(config), folder.join(name))));
            }
            if above.join(".git").exists() {
                break;
            }
        }
        Ok(None)
    }

    /// Whether its config has `check --all` pass `file` over.
    pub(crate) fn excludes(&mut self, file: &Path) -> Result<bool, BadInput> {
        Ok(self.config(file)?.is_some_and(|(config, file)| matches(&config.excluded, &file)))
    }

    pub(crate) fn presets(&mut self, file: &Path) -> Result<Presets, BadInput> {
        let mut layers = Vec::new();
        if let Some((config, file)) = self.config(file)? {
            layers.push(config.for_all.clone());
            let matching = config.for_some.iter().filter(|(paths, _)| matches(paths, &file));
            layers.extend(matching.map(|(_, written)| written.clone()));
        }
        let comments = comments(file)?;
        let has_comment = !comments.is_empty();
        layers.extend(comments);
        Ok(Presets { skip: layers.iter().any(|layer| layer.skip), has_comment, layers })
    }
}

/// From the working folder, if it is below that.
fn shortest(path: PathBuf) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).map(Path::to_owned).unwrap_or(path)
}

fn comments(file: &Path) -> Result<Vec<Written>, BadInput> {
    // Only a plain file can be read twice. If this one cannot be read at all, its reader says so.
    let text = file.is_file().then(|| read_text(file, LAUNCH_BYTES_MAX).ok()?).flatten();
    let text = plain(&text.unwrap_or_default());
    let mut layers = Vec::new();
    let cells = code_cells(file, &text);
    let (mut searched, mut line) = (0, 1);
    for comment in cells.as_deref().unwrap_or(&text).lines() {
        let Some((name, flags)) = addressed_to_us(comment) else { continue };
        // A notebook's lines are JSON strings, so a comment's place is where its start is written.
        let start = comment.split_once(name).map_or("", |(start, _)| start).trim_start();
        let written = format!("{start}{name}");
        let rest = text.get(searched..).unwrap_or_default();
        let gap = rest.find(&written).unwrap_or(0);
        line += rest[..gap].matches('\n').count();
        searched += gap + written.len();
        let place = format!("{}:{line}", file.display());
        if layers.len() == COMMENTS_MAX {
            return Err(BadInput::new(format!(
                "{place}: past the limit of {COMMENTS_MAX} `# shardlock:` comments"
            )));
        }
        layers.push(Written::parse(flags, &place, file.parent().unwrap_or(Path::new("")))?);
    }
    Ok(layers)
}

/// Our name as a `# shardlock:` comment spells it, and the flags after that.
fn addressed_to_us(line: &str) -> Option<(&str, &str)> {
    let comment = line.trim().strip_prefix('#')?.trim_start_matches('#').trim_start();
    let (name, flags) = comment.split_once(':')?;
    name.trim_end().eq_ignore_ascii_case("shardlock").then_some((name, flags))
}

/// The code of a notebook, if `file` is one that may have a comment.
fn code_cells(file: &Path, text: &str) -> Option<String> {
    file.extension().filter(|ending| ending.eq_ignore_ascii_case("ipynb"))?;
    if !text.to_ascii_lowercase().contains("shardlock") {
        return Some(String::new());
    }
    let notebook: serde_json::Value = serde_json::from_str(text).ok()?;
    let mut code = String::new();
    for cell in notebook.get("cells")?.as_array()?.iter().filter(|it| it["cell_type"] == "code") {
        let source = &cell["source"];
        let pieces = source.as_array().map_or(std::slice::from_ref(source), Vec::as_slice);
        code.extend(pieces.iter().filter_map(serde_json::Value::as_str));
        code.push('\n');
    }
    Some(code)
}

impl Presets {
    /// These, under the flags of the command line.
    pub(crate) fn under(&self, cluster: &ClusterArgs, given: &FactArgs) -> Facts {
        let mut facts = Facts::default();
        let mut settings = Vec::new();
        for layer in &self.layers {
            facts.add(&layer.cluster, &layer.facts);
            // Settings add up, and the last of a key wins. The words before them count by position.
            let is_positional =
                |word: &&String| !word.starts_with(['-', '~']) && !word.contains('=');
            let count = layer.arguments.iter().take_while(is_positional).count();
            let (positional, named) = layer.arguments.split_at(count);
            if !positional.is_empty() {
                facts.arguments = positional.into();
            }
            settings.extend_from_slice(named);
            facts.notes.extend(Some(layer.source.clone()).filter(|source| !source.is_empty()));
        }
        facts.arguments.extend(settings);
        facts.add(cluster, given);
        facts
    }
}

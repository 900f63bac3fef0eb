//! What a script takes in: its options, the lines that it reads, and Slurm's header.

use super::control::Flow;
use super::state::{Field, Mark, Truth};
use super::{Result, Shell, unmarked, work};
use crate::read::error::Origin;
use crate::read::files::Text;
use crate::read::setup::Setup;

const SUBMITTED_FROM: &str = "SLURM_SUBMIT_DIR";

impl Shell {
    /// Takes the next option. Options that share one dash are not told apart.
    pub(super) fn getopts(&mut self, letters: &str, variable: &str) -> Result<Flow> {
        let position = self.state.scalar("OPTIND").and_then(|index| index.text.parse().ok());
        let position = position.unwrap_or(1_usize).max(1);
        self.count_arguments_copy()?;
        let arguments = self.state.arguments.clone();
        let mut rest = arguments.iter().skip(position - 1);
        let option = rest.next().and_then(|word| word.text.strip_prefix('-')?.split_at_checked(1));
        let Some((letter, joined)) = option.filter(|(letter, _)| *letter != "-") else {
            self.set("OPTIND", position.to_string());
            return self.finish(Truth::No);
        };
        let takes_next = joined.is_empty() && letters.contains(&format!("{letter}:"));
        let value = rest.next().filter(|_| takes_next).map_or(joined, |next| &next.text);
        self.trace.parses_arguments = true;
        self.set(variable, if letters.contains(letter) { letter } else { "?" }.into());
        self.set("OPTARG", value.into());
        let words_taken = if takes_next { 2 } else { 1 };
        self.set("OPTIND", (position + words_taken).to_string());
        self.finish(Truth::Yes)
    }

    /// `read` from a here-string or a here-document. What comes from elsewhere is unknown.
    pub(super) fn read(
        &mut self,
        builtin: &str,
        words: &[&str],
        input: Option<&str>,
    ) -> Result<Flow> {
        let known = input.filter(|text| builtin == "read" && Mark::first_in(text).is_none());
        let line = known.map(|text| text.lines().next().unwrap_or_default());
        let separators = self.separators();
        let characters = 1 + input.map_or(0, str::len);
        self.count_work(characters.saturating_mul(work::to_copy(&separators)))?;
        let is_separator = |c: char| separators.contains(c);
        match (words.strip_prefix(&["-r"]).unwrap_or(words), input, line) {
            // It finds no delimiter, so it takes everything and fails.
            (["-d" | "-rd", "", name], Some(input), _) if builtin == "read" => {
                self.set(name, input.trim().into());
                self.finish(Truth::No)
            }
            (["-a" | "-ra", name], _, Some(line)) if !has_empty_field(line, &separators) => {
                let items = line.split(is_separator).filter(|item| !item.is_empty());
                let fields: Vec<Field> = items.map(|item| self.field(item)).collect();
                let variable = self.state.variable(name);
                variable.array = true;
                variable.items.clear();
                for field in fields {
                    variable.push(field);
                }
                self.finish(Truth::Yes)
            }
            (names @ [first, ..], _, Some(mut line)) if !first.starts_with('-') => {
                for (name, number) in names.iter().zip(1..) {
                    line = line.trim_matches(|c: char| c.is_whitespace() && is_separator(c));
                    let split = line.split_once(is_separator).filter(|_| number < names.len());
                    let (value, rest) = split.unwrap_or((line, ""));
                    self.set_target(builtin, name, value.into())?;
                    line = rest;
                }
                self.finish(Truth::Yes)
            }
            _ => {
                let doubt = self.doubt(builtin);
                let usual = if builtin == "read" { "REPLY" } else { "MAPFILE" };
                let is_value = |option: &str| {
                    option.starts_with('-') && option.ends_with(['p', 'd', 'n', 'u'])
                };
                let before = [""].into_iter().chain(words.iter().copied());
                let names = words
                    .iter()
                    .zip(before)
                    .filter(|(it, before)| !it.starts_with('-') && !is_value(before));
                for name in names.map(|(name, _)| *name).chain([usual]) {
                    self.state.variable(name).items.clear();
                    self.set_target(builtin, name, doubt.text())?;
                }
                self.finish(Truth::Maybe(doubt))
            }
        }
    }

    /// Sets the variables that Slurm derives from `#SBATCH` lines.
    pub(super) fn read_slurm_header(&mut self, script: &Text) {
        for (line, number) in script.content.lines().zip(1..) {
            let Some(directive) = line.strip_prefix("#SBATCH") else { continue };
            // A job is submitted from the folder that it is checked in.
            if self.state.scalar(SUBMITTED_FROM).is_none() {
                let here = Field { text: ".".into(), at: Origin::at(&script.path, number) };
                let variable = self.state.variable(SUBMITTED_FROM);
                variable.set("0", here);
                variable.exported = true;
            }
            if directive.contains("--container-image") {
                let words = directive.split_whitespace().map(String::from).collect();
                self.companions.add_setup(Setup {
                    words,
                    origin: Origin::at(&script.path, number),
                    is_certain: true,
                });
            }
            let directive = directive.split('#').next().unwrap_or_default().replace(" -N", " -N ");
            let mut words = directive.split([' ', '\t', '=']).filter(|word| !word.is_empty());
            while let Some(option) = words.next() {
                let names: &[&str] = match option {
                    "--nodes" | "-N" => &["SLURM_NNODES", "SLURM_JOB_NUM_NODES"],
                    "--gpus-per-node" => &["SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"],
                    "--gres" => &["SLURM_GPUS_ON_NODE"],
                    _ => continue,
                };
                // The count comes after any kind of GPU, as in `gpu:h100:8`.
                let count = words.next().and_then(|value| value.rsplit(':').next());
                let at = Origin::at(&script.path, number);
                let field = Field { text: unmarked(count.unwrap_or_default()), at };
                for name in names.iter().filter(|name| !self.given.contains_key(**name)) {
                    let variable = self.state.variable(name);
                    variable.set("0", field.clone());
                    variable.exported = true;
                }
            }
        }
    }
}

/// Whether splitting gives an empty word, as `1,,3` does. Separators that are blank never do.
fn has_empty_field(text: &str, separators: &str) -> bool {
    let is_hard = |c: char| !c.is_whitespace() && separators.contains(c);
    text.rsplit(is_hard).skip(1).any(|field| field.trim().is_empty())
}

//! What the small tools that scripts compute with would print, and what a device probe would find.

use std::path::Path;

use super::simple::Streams;
use super::state::Mark;
use super::{Shell, filters};
use crate::read::error::Limit;

/// Names that only a machine with another maker's accelerator answers to.
const OTHER_DEVICES: [&str; 10] = [
    "torch_npu",
    "torch-npu",
    "npu-smi",
    "/dev/davinci",
    "/usr/local/Ascend",
    "rocm-smi",
    "rocminfo",
    "amd-smi",
    "/dev/kfd",
    "/opt/rocm",
];

/// What only a machine with NVIDIA's GPUs has, or passes.
const NVIDIA: [&str; 4] = [
    "nvidia-smi",
    "/dev/nvidia",
    "assert torch.cuda.is_available",
    "(0 if torch.cuda.is_available",
];

impl Shell {
    /// The output of a command that depends on nothing but its arguments.
    pub(super) fn output_of(&mut self, words: &[&str], streams: &Streams) -> Option<String> {
        let line = match words {
            ["echo", words @ ..] => return echo(words),
            ["printf", words @ ..] => return printf(words),
            ["cat"] | ["tee", ..] => return streams.input.clone(),
            // Companion files are looked for in every folder above the script.
            ["git", "rev-parse", "--show-toplevel"] => ".".into(),
            ["pwd", ..] => self.state.scalar("PWD")?.text.clone(),
            ["realpath" | "readlink", .., path] => (*path).to_owned(),
            ["dirname", .., path] if Mark::first_in(path).is_none() => {
                let folder = Path::new(path).parent()?.to_str()?;
                if folder.is_empty() { "." } else { folder }.to_owned()
            }
            ["basename", path, suffix @ ..] if !path.starts_with('-') => {
                let name = Path::new(path).file_name()?.to_str()?;
                suffix.first().and_then(|suffix| name.strip_suffix(suffix)).unwrap_or(name).into()
            }
            ["seq", "-s", separator, range @ ..] => self.seq(range, separator)?,
            ["seq", option, range @ ..] if option.starts_with("-s") => {
                self.seq(range, option.get(2..)?)?
            }
            ["seq", range @ ..] => self.seq(range, "\n")?,
            ["expr", terms @ ..] if terms.iter().all(|term| is_one_term(term)) => {
                self.integer(&terms.join(" "))?
            }
            ["bc"] => self.integer(streams.known_input()?.trim())?,
            _ if words.iter().copied().chain(streams.input.as_deref()).any(asks_device_name) => {
                self.assume_nvidia();
                "cuda".to_owned()
            }
            _ => return filters::filter(words, streams.known_input()?),
        };
        Some(line + "\n")
    }

    fn seq(&mut self, range: &[&str], separator: &str) -> Option<String> {
        let is_short = separator.len() <= Limit::FORMULA.0;
        Some(self.sequence(range).filter(|_| is_short)?.join(separator))
    }

    /// The numbers of `seq` or `{1..4}`. Those that no loop may reach are one unknown item.
    pub(super) fn sequence(&mut self, range: &[&str]) -> Option<Vec<String>> {
        let numbers: Option<Vec<i64>> = range.iter().map(|number| number.parse().ok()).collect();
        let (first, step, last) = match *numbers?.as_slice() {
            [last] => (1, 1, last),
            [first, last] => (first, 1, last),
            [first, step, last] => {
                (first, usize::try_from(step).ok().filter(|step| *step > 0)?, last)
            }
            _ => return None,
        };
        let mut numbers = (first..=last).step_by(step).map(|number| number.to_string());
        let mut items: Vec<String> = numbers.by_ref().take(Limit::ROUNDS.0 + 1).collect();
        items.extend(numbers.next().map(|_| self.doubt(&format!("seq {first} {last}")).text()));
        Some(items)
    }

    /// The formulas on which `expr` and `bc` agree with the shell, which alone reads `010` as octal.
    fn integer(&mut self, formula: &str) -> Option<String> {
        let plain = formula.chars().all(|c| c.is_ascii_digit() || " +-*/%()".contains(c))
            && !formula.contains("**")
            && !formula.split(|c: char| !c.is_ascii_digit()).any(has_leading_zero);
        Some(plain.then(|| self.calculate(formula))?.ok()?.ok()?.to_string())
    }

    /// Whether a command that asks after a kind of device would succeed, on an NVIDIA machine.
    pub(super) fn probe_device(&mut self, words: &[&str]) -> Option<bool> {
        let is_short = words.len() <= 4;
        let names = |device: &&str| words.iter().any(|word| word.contains(*device));
        // A program that catches the failed import prints an answer of its own.
        let catches = names(&"except");
        let present = match OTHER_DEVICES.iter().any(names) {
            true if is_short && !catches => false,
            false if is_short && NVIDIA.iter().any(names) => true,
            false if matches!(words, ["grep", .., "nvidia" | "NVIDIA"]) => true,
            _ => return None,
        };
        self.assume_nvidia();
        Some(present)
    }

    fn assume_nvidia(&mut self) {
        let note = "the script probes for the kind of device, which is taken to be NVIDIA";
        self.trace.assumptions.insert(note.into());
    }
}

/// `expr` computes only with terms that are words of their own, and prints `2+3` as it is.
fn is_one_term(word: &str) -> bool {
    word.len() == 1 || word.parse::<i64>().is_ok()
}

pub(super) fn has_leading_zero(number: &str) -> bool {
    let digits = number.trim_start_matches('-');
    digits.len() > 1 && digits.starts_with('0')
}

fn asks_device_name(code: &str) -> bool {
    code.contains("utils.device import get_device_name")
}

/// Bash's `echo`, whose options are any mix of `-n`, `-e` and `-E`.
fn echo(words: &[&str]) -> Option<String> {
    let is_option = |word: &&&str| {
        let letters = word.strip_prefix('-').unwrap_or_default();
        !letters.is_empty() && letters.chars().all(|letter| "neE".contains(letter))
    };
    let (options, words) = words.split_at(words.iter().take_while(is_option).count());
    let options = options.concat();
    let has_escapes = options.rfind('e') > options.rfind('E');
    let mut text = if has_escapes { unescaped(&words.join(" "))? } else { words.join(" ") };
    if !options.contains('n') {
        text.push('\n');
    }
    Some(text)
}

/// `text` with its `\n`, `\t` and `\\` replaced. With any other escape, it is unknown.
fn unescaped(text: &str) -> Option<String> {
    let mut letters = text.chars();
    let mut plain = String::new();
    while let Some(letter) = letters.next() {
        plain.push(match letter {
            '\\' => match letters.next()? {
                'n' => '\n',
                't' => '\t',
                '\\' => '\\',
                _ => return None,
            },
            _ => letter,
        });
    }
    Some(plain)
}

/// Formats that use only `%s` and `%d`, once each.
pub(super) fn printf(words: &[&str]) -> Option<String> {
    let (format, values) = words.split_first().filter(|(format, _)| !format.starts_with('-'))?;
    let format = unescaped(format)?;
    let mut parts = format.split('%');
    let mut text = parts.next()?.to_owned();
    let mut values = values.iter();
    for part in parts {
        let value = values.next()?;
        // `%d` rewrites what is not a plain decimal, such as `010` or `0x10`.
        let is_decimal = value.parse::<i64>().is_ok_and(|number| number.to_string() == *value);
        text += value;
        text += part.strip_prefix('s').or(part.strip_prefix('d').filter(|_| is_decimal))?;
    }
    values.next().is_none().then_some(text)
}

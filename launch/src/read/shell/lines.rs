//! The line on which a setting's key is written.

use std::collections::HashMap;

/// How far below the start of an array or a string its items are looked for.
const LINES_SEARCHED: usize = 400;

/// For each word of a file that could be a key, the lines that have it, comments aside.
pub(super) struct Lines(HashMap<String, Vec<usize>>);

impl Lines {
    pub(super) fn of(text: &str) -> Self {
        let mut lines = HashMap::<_, Vec<_>>::new();
        for (line, number) in text.lines().zip(1..) {
            if !line.trim_start().starts_with('#') {
                for word in words(line).filter(|word| !word.is_empty()) {
                    lines.entry(word.to_owned()).or_default().push(number);
                }
            }
        }
        Self(lines)
    }

    /// The line of the key that `argument` sets, nearest to `start`: below it, or else above.
    pub(super) fn of_key(&self, argument: &str, start: usize) -> Option<usize> {
        let key = words(argument.trim_start_matches(['+', '~'])).next()?;
        let lines = self.0.get(key).filter(|_| key.starts_with("--") || argument.contains('='))?;
        let (above, below) = lines.split_at(lines.partition_point(|&line| line < start));
        below.first().filter(|&&line| line < start + LINES_SEARCHED).or(above.last()).copied()
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c))
}

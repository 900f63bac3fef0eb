//! The filters that scripts count GPUs and take names apart with, on input that is known.
//!
//! Each knows only its common forms. For any other it gives `None`, and its output is unknown.

/// What the command `words` prints when it reads `input`.
pub(super) fn filter(words: &[&str], input: &str) -> Option<String> {
    let each_line = |pick: &dyn Fn(&str) -> Option<String>| {
        input.lines().map(|line| Some(pick(line)? + "\n")).collect()
    };
    match words {
        ["wc", "-l"] => Some(format!("{}\n", input.matches('\n').count())),
        ["wc", "-w"] => Some(format!("{}\n", input.split_whitespace().count())),
        ["tr", "-d", set] => Some(input.replace(&characters(set)?[..], "")),
        ["tr", from, to] => translate(&characters(from)?, &characters(to)?, input),
        ["cut", options @ ..] => {
            let (separator, rest) = option("-d", options)?;
            let (number, []) = option("-f", rest)? else { return None };
            let index = number.parse::<usize>().ok()?.checked_sub(1)?;
            each_line(&|line| {
                if !line.contains(separator) {
                    return Some(line.into());
                }
                Some(line.split(separator).nth(index).unwrap_or_default().into())
            })
        }
        ["awk", options @ ..] => {
            let (separator, [program]) = option("-F", options)? else { return None };
            let program = program.replace(' ', "");
            let printed = program.strip_prefix("{print")?.strip_suffix('}')?;
            let is_plain = separator.len() == 1 && separator != " ";
            each_line(&|line| awk(printed, line, separator).filter(|_| is_plain))
        }
        _ => None,
    }
}

/// Whether `grep -q` finds a plain word in `input`.
pub(super) fn grep(words: &[&str], input: &str) -> Option<bool> {
    let ["grep", options, word] = words else { return None };
    if !word.chars().all(|c| c.is_ascii_alphanumeric() || "_-/".contains(c)) {
        return None;
    }
    match *options {
        "-q" => Some(input.contains(word)),
        "-qi" | "-iq" => Some(input.to_lowercase().contains(&word.to_lowercase())),
        _ => None,
    }
}

/// The value of the option `name` that `words` begin with, joined to it or not, and what follows.
fn option<'w, 'a>(name: &str, words: &'w [&'a str]) -> Option<(&'a str, &'w [&'a str])> {
    let (first, rest) = words.split_first()?;
    match first.strip_prefix(name)? {
        "" => rest.split_first().map(|(value, rest)| (*value, rest)),
        value => Some((value, rest)),
    }
}

fn characters(set: &str) -> Option<Vec<char>> {
    match set {
        "[:upper:]" | "A-Z" => Some(('A'..='Z').collect()),
        "[:lower:]" | "a-z" => Some(('a'..='z').collect()),
        "\\n" => Some(vec!['\n']),
        _ if set.len() > 1 && set.contains(['-', '[', '\\']) || set.len() > 64 => None,
        _ => Some(set.chars().collect()),
    }
}

fn translate(from: &[char], to: &[char], input: &str) -> Option<String> {
    let last = to.last()?;
    let image =
        |c| from.iter().rposition(|&other| other == c).map(|at| *to.get(at).unwrap_or(last));
    Some(input.chars().map(|c| image(c).unwrap_or(c)).collect())
}

fn awk(printed: &str, line: &str, separator: &str) -> Option<String> {
    let fields: Vec<&str> = line.split(separator).filter(|_| !line.is_empty()).collect();
    let field = match printed {
        "NF" => return Some(fields.len().to_string()),
        "$NF" => fields.last(),
        _ => fields.get(printed.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?),
    };
    Some(field.copied().unwrap_or_default().into())
}

//! Notebooks, and the `!` and `%` lines that IPython adds to Python.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::syntax::Source;
use crate::read::error::{LaunchError, Limit, Origin};
use crate::read::files::Text;

/// Cell magics whose body is still Python.
const PYTHON_CELLS: [&str; 5] = ["capture", "time", "timeit", "prun", "wandb"];

/// Stands in the shell for a value of Python's that only a run could tell.
const FROM_PYTHON: &str = "$(python)";

#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow)]
    cells: Vec<Cell<'a>>,
}

#[derive(Deserialize)]
struct Cell<'a> {
    cell_type: String,
    /// A string or a list of them. It is kept raw so that its place in the file is known.
    #[serde(borrow)]
    source: Option<&'a RawValue>,
}

/// What a notebook runs.
#[derive(Default)]
pub(super) struct Notebook {
    pub cells: Vec<Source>,
    /// Its shell commands, as a script in which each is on the line that it has in the notebook.
    pub shell: String,
    /// What `%%writefile` writes.
    pub written: BTreeMap<String, Option<Arc<str>>>,
    /// The variables that its Python sets, which `shell` exports too.
    pub exported: BTreeSet<String>,
    /// The names after a `$` or a `{` in the notebook, which its commands may take from Python.
    shared: BTreeSet<String>,
    shell_lines: usize,
}

impl Notebook {
    pub(super) fn read(path: &Path) -> Result<Self, LaunchError> {
        let file = Text::read_up_to(path, Limit::NOTEBOOK)?;
        file.refuse_empty()?;
        let invalid = |error: serde_json::Error| {
            let reason = format!("not a notebook in format 4: {error}; save it again from Jupyter");
            LaunchError::malformed(&Origin::at(&file.path, error.line()), reason)
        };
        let document: Document<'_> = serde_json::from_str(&file.content).map_err(invalid)?;
        let mut cells = Vec::new();
        let (mut offset, mut line, mut code_bytes) = (0, 1, 0);
        for cell in document.cells.iter().filter(|cell| cell.cell_type == "code") {
            let Some(source) = cell.source else { continue };
            let pieces: Vec<&RawValue> = serde_json::from_str(source.get()).unwrap_or(vec![source]);
            let (mut text, mut lines) = (String::new(), Vec::new());
            for piece in pieces {
                let start =
                    (piece.get().as_ptr() as usize).saturating_sub(file.content.as_ptr() as usize);
                line += file.content.get(offset..start).unwrap_or_default().matches('\n').count();
                offset = start;
                let piece: String = serde_json::from_str(piece.get()).map_err(invalid)?;
                let piece = piece.replace("\r\n", "\n").replace('\r', "\n");
                code_bytes += piece.len() + 1;
                if code_bytes > Limit::FILE.0 * 1024 {
                    return Err(Limit::FILE.exceeded(&Origin::at(&file.path, line)));
                }
                let continues = !text.is_empty() && !text.ends_with('\n');
                lines.extend(piece.split_inclusive('\n').skip(continues.into()).map(|_| line));
                text += &piece;
            }
            cells.push((text, lines));
        }
        let magics = cells.iter().flat_map(|(text, _)| without_magics(text).1);
        let shared = magics.flat_map(|(_, magic)| substituted_names(&magic)).collect();
        let mut notebook = Self { shared, ..Self::default() };
        for (text, lines) in cells {
            notebook.add_cell(&file.path, &text, lines);
        }
        Ok(notebook)
    }

    fn add_cell(&mut self, path: &Arc<str>, text: &str, lines: Vec<usize>) {
        let line_of = |row: usize| lines.get(row).copied().unwrap_or_default();
        let mut rows = text.lines().enumerate().skip_while(|(_, line)| line.trim().is_empty());
        let magic = rows.next().and_then(|(_, first)| first.trim_start().strip_prefix("%%"));
        let words: Vec<&str> = magic.unwrap_or_default().split_whitespace().collect();
        match words.as_slice() {
            ["bash" | "sh" | "shell", ..] | ["script", "bash", ..] => {
                let mut body: Vec<(usize, String)> =
                    rows.map(|(row, line)| (line_of(row), line.into())).collect();
                // The cell has a shell of its own, so what it exports is gone after it.
                if let Some((line, _)) = body.first().filter(|_| keeps_state(text)) {
                    self.add_command(line.saturating_sub(1), "( true");
                    body.push((0, ")".into()));
                }
                for (line, command) in body {
                    self.add_command(line, &command);
                }
            }
            ["writefile" | "file", options @ .., name] => {
                let body: Vec<&str> = rows.map(|(_, line)| line).collect();
                let content = options.is_empty().then(|| body.join("\n").into());
                self.written.insert((*name).to_owned(), content);
            }
            [other, ..] if !PYTHON_CELLS.contains(other) => {}
            _ => {
                let (text, magics) = without_magics(text);
                let commands = magics.iter().filter_map(|(row, it)| Some((*row, as_command(it)?)));
                let mut commands: Vec<(usize, String)> = commands.collect();
                commands.extend(assignments(&text, &self.shared, &mut self.exported));
                commands.sort_by_key(|(row, _)| *row);
                for (row, command) in commands {
                    self.add_command(line_of(row), &command);
                }
                self.cells.push(Source { path: Arc::clone(path), text, lines: Some(lines) });
            }
        }
    }

    fn add_command(&mut self, line: usize, command: &str) {
        let blank = line.saturating_sub(self.shell_lines + 1);
        self.shell += &format!("{}{command}\n", "\n".repeat(blank));
        self.shell_lines += blank + 1 + command.matches('\n').count();
    }
}

/// A Python file. One that was exported from a notebook may still have its magics.
pub(super) fn script(file: &Text) -> Source {
    Source { path: Arc::clone(&file.path), text: without_magics(&file.content).0, lines: None }
}

fn keeps_state(commands: &str) -> bool {
    commands.split_whitespace().any(|word| ["cd", "export", "exit"].contains(&word))
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_in_name)
}

/// Whether text in braces is Python's, and not a list of the shell's, JSON or a program of `awk`.
fn is_expression(text: &str) -> bool {
    text.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && !text.contains(['$', ',', ':', ';'])
        && !text.contains("..")
}

fn substituted_names(magic: &str) -> Vec<String> {
    let starts = magic.split(['$', '{']).skip(1);
    let names = starts.filter_map(|rest| rest.split(|c| !is_in_name(c)).next());
    names.filter(|name| is_name(name)).map(String::from).collect()
}

/// The shell's form of each line that sets one of `names` or an environment variable, with its
/// row. Only a literal outside any block is known.
fn assignments(
    python: &str,
    names: &BTreeSet<String>,
    exported: &mut BTreeSet<String>,
) -> Vec<(usize, String)> {
    let mut found = Vec::new();
    let mut lexer = Lexer::default();
    for (row, line) in python.lines().enumerate() {
        let begins_statement = lexer.is_between_statements();
        lexer.take(line);
        let Some((target, value)) = line.split_once('=').filter(|_| begins_statement) else {
            continue;
        };
        let is_certain = !line.starts_with([' ', '\t']) && lexer.is_between_statements();
        let known = literal(value).filter(|_| is_certain);
        let variable =
            target.trim().strip_prefix("os.environ[").and_then(|it| it.strip_suffix(']'));
        if let Some(name) = variable.map(|it| it.trim_matches(['"', '\''])).filter(|it| is_name(it))
        {
            exported.insert(name.to_owned());
            found.push((row, format!("export {name}={}", known.as_deref().unwrap_or(FROM_PYTHON))));
            continue;
        }
        // `a, b = …`, `a += …` and `for a in f(b=…)` leave each of their names unknown.
        let plain = target.split(':').next().unwrap_or_default().trim();
        let value = known.as_deref().filter(|_| is_name(plain)).unwrap_or(FROM_PYTHON);
        let is_assignment = !plain.contains(['(', '.', '[']) && !plain.starts_with("if ");
        let set = plain.split(|c| !is_in_name(c)).filter(|it| is_assignment && names.contains(*it));
        let commands: Vec<String> = set.map(|name| format!("{name}={value}")).collect();
        found.extend((!commands.is_empty()).then(|| (row, commands.join("; "))));
    }
    found
}

/// A number, a truth value or a simple string of Python, as one word of the shell.
fn literal(text: &str) -> Option<String> {
    let text = text.trim();
    let (value, rest) = match text.chars().next()? {
        quote @ ('"' | '\'') => text.get(1..)?.split_once(quote)?,
        _ => {
            let (word, rest) = text.split_at(text.find([' ', '#']).unwrap_or(text.len()));
            let is_number =
                word.starts_with(|c: char| c.is_ascii_digit()) && word.parse::<f64>().is_ok();
            Some((word, rest)).filter(|_| is_number || ["True", "False"].contains(&word))?
        }
    };
    let is_whole = rest.trim().is_empty() || rest.trim().starts_with('#');
    (is_whole && !value.contains(['\\', '\''])).then(|| format!("'{value}'"))
}

/// The shell command that a magic line stands for.
fn as_command(line: &str) -> Option<String> {
    let magic = line.trim_start();
    let command =
        match magic.strip_prefix('%').map(|rest| rest.split_once(' ').unwrap_or((rest, ""))) {
            None => {
                let command = magic.strip_prefix('!')?.trim_start_matches('!');
                if keeps_state(command) { format!("( {command}\n)") } else { command.to_owned() }
            }
            Some(("env" | "set_env", setting)) => {
                let (name, value) = setting.trim().split_once(['=', ' '])?;
                format!("export {}='{}'", name.trim(), value.trim().replace('\'', ""))
            }
            Some(("run", rest)) => format!("python {rest}"),
            Some((name @ ("pip" | "uv" | "conda" | "cd"), rest)) => format!("{name} {rest}"),
            Some(_) => return None,
        };
    // IPython puts Python's value in for `{name}`, and for any other expression in braces.
    let mut pieces = command.split('{');
    let mut command = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        command += &match piece.split_once('}').filter(|_| !command.ends_with('$')) {
            Some((name, _)) if is_name(name) => format!("${{{piece}"),
            Some((inside, rest)) if is_expression(inside) => format!("{FROM_PYTHON}{rest}"),
            _ => format!("{{{piece}"),
        };
    }
    // Only a run could tell whether a line inside a block is reached.
    Some(if magic.len() < line.len() { format!("is_reached && {command}") } else { command })
}

/// Where a line of Python ends.
#[derive(Default)]
struct Lexer {
    /// The quotes of the open string.
    quotes: Option<&'static str>,
    brackets: usize,
    continues: bool,
}

impl Lexer {
    fn is_between_statements(&self) -> bool {
        self.quotes.is_none() && self.brackets == 0 && !self.continues
    }

    fn take(&mut self, line: &str) {
        let mut rest = line.as_bytes();
        self.continues = false;
        while let Some(&byte) = rest.first() {
            let opening =
                ["\"\"\"", "'''", "\"", "'"].into_iter().find(|it| rest.starts_with(it.as_bytes()));
            let mut length = 1;
            match (self.quotes, byte) {
                (_, b'\\') => (self.continues, length) = (rest.len() == 1, 2),
                (Some(quotes), _) if rest.starts_with(quotes.as_bytes()) => {
                    (self.quotes, length) = (None, quotes.len())
                }
                (Some(_), _) => {}
                (None, b'#') => break,
                (None, b'(' | b'[' | b'{') => self.brackets += 1,
                (None, b')' | b']' | b'}') => self.brackets = self.brackets.saturating_sub(1),
                (None, _) => (self.quotes, length) = (opening, opening.map_or(1, str::len)),
            }
            rest = rest.get(length..).unwrap_or_default();
        }
        self.quotes = self.quotes.filter(|quotes| quotes.len() == 3 || self.continues);
    }
}

/// `text` as plain Python with the same lines, and its magic lines with their rows. Lines of
/// comment go too, since the parser reads a run of them again for each.
fn without_magics(text: &str) -> (String, Vec<(usize, String)>) {
    let (mut python, mut magics) = (String::new(), Vec::new());
    let mut lexer = Lexer::default();
    let mut rows = text.lines().enumerate();
    while let Some((row, line)) = rows.next() {
        let code = line.trim_start();
        let indentation = line.get(..line.len() - code.len()).unwrap_or_default();
        let is_magic = |code: &str| code.starts_with(['!', '%']) && !code.starts_with("!=");
        let is_name = |name: &str| name.trim().chars().all(is_in_name);
        let captured = code
            .split_once('=')
            .filter(|(name, rest)| is_name(name) && is_magic(rest.trim_start()));
        let timed = code.strip_prefix("%time ").filter(|_| lexer.is_between_statements());
        let is_bare_magic =
            ["pip install ", "pip3 install ", "?"].iter().any(|it| code.starts_with(it))
                || code.ends_with('?') && code.trim_end_matches('?').split('.').all(is_name);
        if lexer.quotes.is_none() && code.starts_with('#') {
            lexer.continues = false;
        } else if let Some(statement) = timed {
            lexer.take(statement);
            python += &format!("{indentation}{}", statement.trim_start());
        } else if lexer.is_between_statements()
            && (is_magic(code) || captured.is_some() || is_bare_magic)
        {
            python += &match captured {
                Some((name, _)) => format!("{indentation}{name}= shell()"),
                None => format!("{indentation}pass"),
            };
            let mut magic =
                if code.starts_with("pip") { format!("!{code}") } else { line.to_owned() };
            while magic.ends_with('\\')
                && let Some((_, next)) = rows.next()
            {
                magic += &format!("\n{next}");
                python.push('\n');
            }
            magics.push((row, magic));
        } else {
            lexer.take(line);
            python += line;
        }
        python.push('\n');
    }
    (python, magics)
}

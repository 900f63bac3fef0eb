//! Notebooks, and the `!` and `%` lines that IPython adds to Python.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::syntax::Source;
use crate::read::error::{LaunchError, Limit, Origin};
use crate::read::files::Text;

/// Cell magics whose body is still Python.
const PYTHON_CELLS: [&str; 5] = ["capture", "time", "timeit", "prun", "wandb"];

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
        let mut notebook = Self::default();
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
                for (row, magic) in magics {
                    if let Some(command) = as_command(&magic) {
                        self.add_command(line_of(row), &command);
                    }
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
    // IPython puts a variable in for `{name}`, and the shell then asks for that.
    let mut pieces = command.split('{');
    let mut command = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let is_variable = piece.split_once('}').is_some_and(|(name, _)| is_name(name));
        command += if is_variable && !command.ends_with('$') { "${" } else { "{" };
        command += piece;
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
        let is_name = |name: &str| name.trim().chars().all(|c| c.is_alphanumeric() || c == '_');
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

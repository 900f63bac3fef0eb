//! Works out which commands a shell script would run, without running any.
//!
//! Nothing here starts a process or writes a file. What only a run could give is carried along as
//! a [`Mark`] with its cause, and a branch on it is taken both ways.

mod arithmetic;
mod backtracking;
mod builtins;
mod children;
mod condition;
mod control;
mod dotenv;
mod expand;
mod filters;
mod input;
mod lines;
mod parameter;
mod parse;
mod pattern;
mod simple;
mod state;
mod tools;
mod unfollowed;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use brush_parser::ast;

use self::control::Flow;
use self::lines::Lines;
use self::state::{Field, Mark, State, Variable};
use self::work::Work;
use super::command::{Command, Word};
use super::error::{LaunchError, Limit, Origin, Unknown};
use super::files::{Companions, Text};
use super::{Environment, secrets};

type Result<T> = std::result::Result<T, LaunchError>;

/// Enough for [`Limit::CONSTRUCTS`] levels of an unoptimised parser. Only touched pages count.
const STACK_BYTES: usize = 256 << 20;

/// How much of its source an unknown value keeps, since each use of it repeats that.
const SOURCE_CHARACTERS_MAX: usize = 80;

/// What a script would do.
#[derive(Debug, Default)]
pub(super) struct Trace {
    /// The commands that run a program.
    pub commands: Vec<Command>,
    pub assumptions: BTreeSet<String>,
    /// Variables that the script reads and that nothing sets.
    pub unset: BTreeSet<String>,
    /// Whether the script works through its arguments itself.
    pub parses_arguments: bool,
    /// Where the script stops early, and the last thing that it prints.
    pub exit: Option<(Origin, String)>,
    /// A loop that waits for ever, so that nothing after it runs.
    pub endless: Option<Origin>,
}

/// Evaluates on a thread of its own, for the sake of its stack. The thread has ended on return, and
/// what ends it is a count of its work.
pub(super) fn trace(
    script: &Text,
    arguments: &[String],
    given: &Environment,
    companions: &Companions,
    tools: &[&str],
) -> Result<Trace> {
    let at = Origin::at(&script.path, 0);
    let evaluate = || {
        let tools = tools.iter().map(|&tool| tool.to_owned()).collect();
        Shell::new(arguments, given.clone(), companions.clone(), tools).run(script)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, evaluate).map_err(|error| {
            let reason =
                format!("no thread with a stack of {} MiB to read it: {error}", STACK_BYTES >> 20);
            LaunchError::Unreadable { at: at.clone(), reason }
        })?;
        let panicked = |_| LaunchError::malformed(&at, "the shell parser cannot read this script");
        thread.join().map_err(panicked)?
    })
}

/// The file that the text being evaluated came from.
#[derive(Clone, Default)]
struct Source {
    path: Arc<str>,
    /// Lines before the text, which is not zero inside a substitution or an `eval`.
    offset: usize,
}

struct Shell {
    state: State,
    given: Environment,
    /// The arguments after the script's name.
    typed: Vec<String>,
    companions: Companions,
    tools: Vec<String>,
    functions: BTreeMap<String, Rc<(ast::CompoundCommand, Source)>>,
    /// For each running function, what its `local` variables hide.
    hidden: Vec<Vec<(String, Option<Rc<Variable>>)>>,
    /// States that may have left a loop or function early, to be joined where it ends.
    leavers: Vec<(Flow, State, Mark)>,
    causes: Vec<Unknown>,
    /// What the last stage of a pipeline printed, until the next takes it.
    piped: Option<String>,
    /// The file from which the running loop reads.
    input_file: Option<String>,
    /// `set -a`
    exports_all: bool,
    sleeps: usize,
    substitutions: usize,
    lines: BTreeMap<Arc<str>, Lines>,
    script: Arc<str>,
    source: Source,
    at: Origin,
    steps: usize,
    expanded_bytes: usize,
    work: Work,
    /// The operations to copy the longest text that has been parsed, which bounds a function's body.
    longest_text: usize,
    depth: usize,
    trace: Trace,
}

impl Shell {
    fn new(
        arguments: &[String],
        given: Environment,
        companions: Companions,
        tools: Vec<String>,
    ) -> Self {
        let field = |text: &str| Field { text: unmarked(text), at: Origin::CommandLine };
        let typed = arguments.to_vec();
        let arguments = arguments.iter().map(|argument| field(argument)).collect();
        let mut state = State { arguments, ..State::default() };
        let usual = [("HOME", "~"), ("PWD", ".")].into_iter();
        for (name, value) in usual.chain(given.iter().map(|(n, v)| (n.as_str(), v.as_str()))) {
            secrets::remember_setting(name, value);
            let variable = state.variable(name);
            variable.set("0", field(value));
            variable.exported = true;
        }
        Self {
            state,
            given,
            typed,
            companions,
            tools,
            functions: BTreeMap::new(),
            hidden: Vec::new(),
            leavers: Vec::new(),
            causes: Vec::new(),
            piped: None,
            input_file: None,
            exports_all: false,
            sleeps: 0,
            substitutions: 0,
            lines: BTreeMap::new(),
            script: Arc::default(),
            source: Source::default(),
            at: Origin::CommandLine,
            steps: 0,
            expanded_bytes: 0,
            work: Work::default(),
            longest_text: 0,
            depth: 0,
            trace: Trace::default(),
        }
    }

    fn run(mut self, script: &Text) -> Result<Trace> {
        self.script = Arc::clone(&script.path);
        self.read_slurm_header(script);
        if self.run_file(script)? != Flow::Exit {
            self.trace.exit = None;
        }
        Ok(self.trace)
    }

    fn run_file(&mut self, file: &Text) -> Result<Flow> {
        let content = unmarked(&file.content);
        secrets::remember(&content);
        self.lines.insert(Arc::clone(&file.path), Lines::of(&content));
        self.run_text(&content, Source { path: Arc::clone(&file.path), offset: 0 })
    }

    /// Evaluates text that the current line holds or has built.
    fn run_inline(&mut self, text: &str) -> Result<Flow> {
        let line = if let Origin::File { line, .. } = self.at { line } else { 1 };
        let path = Arc::clone(&self.source.path);
        self.run_text(text, Source { path, offset: line.saturating_sub(1) })
    }

    fn run_text(&mut self, text: &str, source: Source) -> Result<Flow> {
        // Parsing costs far more than copying.
        self.spend(text.len().saturating_mul(4))?;
        self.longest_text = self.longest_text.max(work::to_copy(text));
        let start = Origin::at(&source.path, source.offset + 1);
        let program = parse::program(text, &start, &mut self.work)?;
        let items = program.complete_commands.into_iter().flat_map(|list| list.0);
        let list = ast::CompoundList(items.collect());
        self.within(source, |shell| shell.list(&list))
    }

    fn within<T>(&mut self, source: Source, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer_source = std::mem::replace(&mut self.source, source);
        let outer_at = self.at.clone();
        let result = self.nested(run);
        self.source = outer_source;
        self.at = outer_at;
        result
    }

    fn nested<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.spend(0)?;
        Limit::DEPTH.check(self.depth + 1, &self.at)?;
        self.depth += 1;
        let result = run(self);
        self.depth -= 1;
        result
    }

    /// Counts one step that makes `bytes` of text.
    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.steps += 1;
        self.expanded_bytes = self.expanded_bytes.saturating_add(bytes);
        Limit::STEPS.check(self.steps, &self.at)?;
        Limit::EXPANSION.check(self.expanded_bytes, &self.at)
    }

    fn count_work(&mut self, operations: usize) -> Result<()> {
        self.work.add(operations, &self.at)
    }

    /// Counts the work of copying every variable. That can follow wherever the state is shared, as
    /// each is copied when it is next written to.
    fn count_state_copy(&mut self) -> Result<()> {
        self.count_work(self.state.operations_to_copy())
    }

    fn count_arguments_copy(&mut self) -> Result<()> {
        self.count_work(self.state.arguments.iter().map(|field| work::to_copy(&field.text)).sum())
    }

    /// Counts the work of searching or copying the variable `name`.
    fn count_access(&mut self, name: &str) -> Result<()> {
        let variable = self.state.variables.get(name);
        self.count_work(variable.map_or(0, |variable| variable.operations_to_copy()))
    }

    fn move_to(&mut self, location: Option<&brush_parser::TokenLocation>) {
        if let Some(location) = location {
            self.at = Origin::at(&self.source.path, self.source.offset + location.start.line);
        }
    }

    fn field(&self, text: impl Into<String>) -> Field {
        Field { text: text.into(), at: self.at.clone() }
    }

    fn mark(&mut self, mut cause: Unknown) -> Mark {
        cause.source = beginning(&cause.source).to_owned();
        cause.variable.take_if(|name| name.len() > SOURCE_CHARACTERS_MAX);
        self.causes.push(cause);
        Mark::new(self.causes.len() - 1)
    }

    /// A mark for what running `source` would give.
    fn doubt(&mut self, source: &str) -> Mark {
        let source = self.shown(beginning(source));
        self.mark(Unknown { source, unset: false, variable: None })
    }

    fn cause(&self, mark: Mark) -> Option<&Unknown> {
        self.causes.get(mark.index())
    }

    /// `text` as a test sees it, where a variable that nothing sets is empty.
    fn settled(&mut self, text: &str) -> String {
        let mut settled = String::new();
        for character in text.chars() {
            match Mark::of(character).and_then(|mark| self.causes.get(mark.index())) {
                Some(cause) if cause.unset => self.trace.unset.extend(cause.variable.clone()),
                _ => settled.push(character),
            }
        }
        settled
    }

    /// `text` with the source of each unknown part in its place.
    fn shown(&self, text: &str) -> String {
        let show = |c: char| match Mark::of(c).and_then(|mark| self.cause(mark)) {
            Some(cause) => cause.source.clone(),
            None => c.to_string(),
        };
        text.chars().map(show).collect()
    }

    fn word(&self, field: &Field) -> Word {
        let unknown = field.text.char_indices().find_map(|(offset, character)| {
            Some((offset, self.cause(Mark::of(character)?)?.clone()))
        });
        let text = if unknown.is_some() { self.shown(&field.text) } else { field.text.clone() };
        Word { text, unknown, origin: self.line_of(field) }
    }

    /// The items of an array or a long string share its first line, so look for the key's own.
    fn line_of(&self, field: &Field) -> Origin {
        let Origin::File { path, line } = &field.at else { return Origin::CommandLine };
        let found = self.lines.get(path).and_then(|lines| lines.of_key(&field.text, *line));
        Origin::at(path, found.unwrap_or(*line))
    }
}

fn beginning(source: &str) -> &str {
    source.char_indices().nth(SOURCE_CHARACTERS_MAX).map_or(source, |(end, _)| &source[..end])
}

/// Input must not be able to forge a mark.
fn unmarked(text: &str) -> String {
    text.replace(|c| Mark::of(c).is_some(), "\u{fffd}")
}

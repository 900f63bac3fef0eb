//! The part of Python's syntax that is followed.

use std::ops::Range;
use std::sync::Arc;

use crate::read::error::{Origin, Unknown};

/// How much of its source an unknown value keeps.
const SOURCE_CHARACTERS_MAX: usize = 60;

pub(super) type Name = Arc<str>;
pub(super) type Block = Vec<Statement>;

/// A file, or one cell of a notebook.
#[derive(Debug)]
pub(super) struct Source {
    pub path: Arc<str>,
    pub text: String,
    /// For a cell, the line of the notebook's file that holds each of its own.
    pub lines: Option<Vec<usize>>,
}

impl Source {
    /// Rows count from 0.
    pub(super) fn origin(&self, row: usize) -> Origin {
        let in_notebook = |lines: &Vec<usize>| lines.get(row).or(lines.last()).copied();
        Origin::at(&self.path, self.lines.as_ref().and_then(in_notebook).unwrap_or(row + 1))
    }
}

/// A stretch of a source.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub source: Arc<Source>,
    pub bytes: Range<usize>,
    pub row: usize,
}

impl Span {
    pub(super) fn origin(&self) -> Origin {
        self.source.origin(self.row)
    }

    pub(super) fn text(&self) -> &str {
        self.source.text.get(self.bytes.clone()).unwrap_or_default()
    }

    /// This text as the reason why a value is unknown. A call's arguments are left out, as they may
    /// hold a secret.
    pub(super) fn cause(&self) -> Unknown {
        let mut source = String::new();
        let mut depth = 0_usize;
        for character in self.text().chars().take(SOURCE_CHARACTERS_MAX * 8) {
            depth = depth.saturating_sub((character == ')').into());
            if depth == 0 {
                source.push(character);
            } else if source.ends_with('(') {
                source.push('…');
            }
            let opens_call = source.trim_end_matches('(').ends_with(char::is_alphanumeric);
            depth += usize::from(character == '(' && (depth > 0 || opens_call));
        }
        let source = source.split_whitespace().collect::<Vec<_>>().join(" ");
        let source = source.chars().take(SOURCE_CHARACTERS_MAX).collect();
        Unknown { source, unset: false, variable: None }
    }
}

#[derive(Debug)]
pub(super) struct Expression {
    pub form: Form,
    pub span: Span,
}

#[derive(Debug)]
pub(super) enum Form {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Name),
    /// An f-string, or strings side by side.
    Joined(Vec<Expression>),
    Name(Name),
    Attribute(Box<Expression>, Name),
    Index(Box<Expression>, Box<Expression>),
    /// `value[start:end]`
    Slice(Box<Expression>, Option<Box<Expression>>, Option<Box<Expression>>),
    Call(Box<Expression>, Vec<Expression>),
    /// `name=value` in a call.
    Keyword(Name, Box<Expression>),
    /// `key: value` in a dict.
    Pair(Box<Expression>, Box<Expression>),
    Star(Box<Expression>),
    DoubleStar(Box<Expression>),
    /// A list or a set.
    List(Vec<Expression>),
    Tuple(Vec<Expression>),
    Dict(Vec<Expression>),
    /// A dict's, if the element is a pair.
    Comprehension(Box<Expression>, Vec<Clause>),
    Not(Box<Expression>),
    Negative(Box<Expression>),
    Binary(Box<Expression>, &'static str, Box<Expression>),
    And(Box<Expression>, Box<Expression>),
    Or(Box<Expression>, Box<Expression>),
    Compare(Box<Expression>, Vec<(&'static str, Expression)>),
    /// The condition, then the two values.
    Choice(Box<[Expression; 3]>),
    /// `name := value`
    Binding(Name, Box<Expression>),
    Lambda(Arc<Function>),
    /// Anything else, with the expressions inside it.
    Other(Vec<Expression>),
}

#[derive(Debug)]
pub(super) enum Clause {
    For { target: Expression, items: Expression },
    If(Expression),
}

#[derive(Debug)]
pub(super) struct Function {
    pub name: Name,
    pub parameters: Vec<Parameter>,
    pub body: Block,
    pub span: Span,
}

#[derive(Debug)]
pub(super) struct Parameter {
    pub name: Name,
    /// 1 for `*args`, and 2 for `**kwargs`.
    pub stars: u8,
    pub is_keyword_only: bool,
    pub annotation: Option<Span>,
    pub default: Option<Expression>,
}

#[derive(Debug)]
pub(super) struct Statement {
    pub action: Action,
    pub span: Span,
}

#[derive(Debug)]
pub(super) enum Action {
    Evaluate(Expression),
    Assign {
        targets: Vec<Expression>,
        annotation: Option<Span>,
        value: Option<Expression>,
    },
    /// `target += value` and the like.
    Update {
        target: Expression,
        operator: &'static str,
        value: Expression,
    },
    Delete(Vec<Expression>),
    Import {
        module: Name,
        alias: Option<Name>,
    },
    /// Each name with the one that it is bound to. There are none for `*`.
    ImportFrom {
        module: Name,
        names: Vec<(Name, Name)>,
    },
    If {
        arms: Vec<(Expression, Block)>,
        otherwise: Block,
    },
    For {
        target: Expression,
        items: Expression,
        body: Block,
        otherwise: Block,
    },
    While {
        condition: Expression,
        body: Block,
        otherwise: Block,
    },
    Try {
        body: Block,
        handlers: Vec<Block>,
        otherwise: Block,
        finally: Block,
    },
    With {
        items: Vec<(Expression, Option<Expression>)>,
        body: Block,
    },
    Match {
        subject: Expression,
        cases: Vec<Case>,
    },
    Define {
        function: Arc<Function>,
        decorators: Vec<Expression>,
    },
    Class {
        name: Name,
        bases: Vec<Expression>,
        body: Block,
        decorators: Vec<Expression>,
    },
    Return(Option<Expression>),
    /// `global` if true, and otherwise `nonlocal`.
    Share(bool, Vec<Name>),
    Assert(Expression),
    Raise,
    Break,
    Continue,
    Pass,
}

#[derive(Debug)]
pub(super) struct Case {
    pub pattern: Pattern,
    pub body: Block,
}

#[derive(Debug)]
pub(super) enum Pattern {
    /// `case _`
    Any,
    Literals(Vec<Expression>),
    /// Any other pattern or a guard, with the names that it may bind.
    Other(Vec<Name>),
}

//! Turns tree-sitter's tree into [`syntax`](super::syntax).

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Point, Tree};

use super::syntax::{Action, Block, Case, Clause, Expression, Form, Function, Name, Parameter};
use super::syntax::{Pattern, Source, Span, Statement};
use crate::read::error::{LaunchError, Limit};

type Result<T> = std::result::Result<T, LaunchError>;

/// The parser is handed its text in pieces of this size, so that reading it again is counted.
const PIECE_BYTES: usize = 256;
/// What the hundred steps between two of the parser's reports count as.
const OPERATIONS_PER_REPORT: usize = 1_000;

/// Parses `source`, and adds what that costs to `work`.
pub(super) fn parse(source: Source, work: &Cell<usize>) -> Result<Block> {
    let source = Arc::new(source);
    Limit::INDENTATIONS.check(indentations(&source.text), &source.origin(0))?;
    let tree = tree(&source, work)?;
    if let Some(fault) = first_fault(tree.root_node()) {
        let at = source.origin(fault.start_position().row);
        return Err(LaunchError::malformed(&at, "not valid Python, on this line or soon after it"));
    }
    Lowering { source, depth: Cell::new(0) }.block(Some(tree.root_node()))
}

fn tree(source: &Source, work: &Cell<usize>) -> Result<Tree> {
    let at = source.origin(0);
    let mut parser = Parser::new();
    parser
        .set_language(&tree_sitter_python::LANGUAGE.into())
        .map_err(|error| LaunchError::malformed(&at, error))?;
    let spend = |operations: usize| {
        work.set(work.get().saturating_add(operations));
        work.get() <= Limit::WORK.0
    };
    let bytes = source.text.as_bytes();
    let mut piece = |offset: usize, _: Point| {
        let rest = bytes.get(offset..).filter(|_| spend(PIECE_BYTES)).unwrap_or_default();
        rest.get(..PIECE_BYTES).unwrap_or(rest)
    };
    let mut report = |_: &ParseState| {
        if spend(OPERATIONS_PER_REPORT) {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    let options = ParseOptions::new().progress_callback(&mut report);
    let tree = parser.parse_with_options(&mut piece, None, Some(options));
    tree.filter(|_| spend(0)).ok_or_else(|| Limit::WORK.exceeded(&at))
}

/// How many different widths of blank space `text` has, measured as the grammar's scanner measures
/// indentation. That keeps each open block's width in a buffer, which a few hundred would overrun.
fn indentations(text: &str) -> usize {
    let mut widths = BTreeSet::new();
    let (mut width, mut previous) = (0_u16, 0);
    for byte in text.bytes() {
        match byte {
            b' ' => width = width.wrapping_add(1),
            b'\t' => width = width.wrapping_add(8),
            b'\n' if previous == b'\\' => {}
            b'\\' => drop(widths.insert(width)),
            _ => drop(widths.insert(std::mem::take(&mut width))),
        }
        previous = byte;
    }
    widths.len()
}

fn first_fault(root: Node<'_>) -> Option<Node<'_>> {
    let mut node = Some(root).filter(Node::has_error)?;
    // A deep tree is past the limit on nesting anyway.
    for _ in 0..Limit::NESTING.0 {
        let mut cursor = node.walk();
        match node.children(&mut cursor).find(Node::has_error) {
            Some(inner) => node = inner,
            None => break,
        }
    }
    Some(node)
}

/// The named children, without comments.
fn parts(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).filter(|child| !child.is_extra()).collect()
}

fn fields<'t>(node: Node<'t>, name: &str) -> Vec<Node<'t>> {
    node.children_by_field_name(name, &mut node.walk()).collect()
}

fn part<'t>(node: Node<'t>, kind: &str) -> Option<Node<'t>> {
    parts(node).into_iter().find(|child| child.kind() == kind)
}

struct Lowering {
    source: Arc<Source>,
    depth: Cell<usize>,
}

impl Lowering {
    fn span(&self, node: Node<'_>) -> Span {
        let source = Arc::clone(&self.source);
        Span { source, bytes: node.byte_range(), row: node.start_position().row }
    }

    fn text(&self, node: Node<'_>) -> &str {
        self.source.text.get(node.byte_range()).unwrap_or_default()
    }

    fn name(&self, node: Option<Node<'_>>) -> Name {
        node.map_or("", |node| self.text(node)).replace([' ', '\\', '\n'], "").into()
    }

    fn nested<T>(&self, node: Node<'_>, lower: impl FnOnce() -> Result<T>) -> Result<T> {
        self.depth.set(self.depth.get() + 1);
        if self.depth.get() > Limit::NESTING.0 {
            return Err(Limit::NESTING.exceeded(&self.span(node).origin()));
        }
        let lowered = lower();
        self.depth.set(self.depth.get() - 1);
        lowered
    }

    fn invalid(&self, node: Node<'_>, reason: &str) -> LaunchError {
        LaunchError::malformed(&self.span(node).origin(), format!("not valid Python: {reason}"))
    }

    fn block(&self, node: Option<Node<'_>>) -> Result<Block> {
        let statements = node.map(parts).unwrap_or_default();
        if let Some(empty) = node.filter(|it| it.kind() == "block" && statements.is_empty()) {
            return Err(self.invalid(empty, "an indented block must follow"));
        }
        // The grammar takes any indentation, and would put such a line in a block of its choosing.
        for (earlier, later) in statements.iter().zip(statements.iter().skip(1)) {
            let before = self.source.text.get(..later.start_byte()).unwrap_or_default();
            let follows_semicolon = before.trim_end_matches([' ', '\t', '\\', '\n']).ends_with(';');
            let column = |node: &Node<'_>| node.start_position().column;
            let first = statements.first().unwrap_or(earlier);
            if column(later) != column(first) && !follows_semicolon && !before.ends_with('\u{c}') {
                return Err(self.invalid(*later, "this line is not indented as its block is"));
            }
        }
        let lower = |node| {
            let action = self.nested(node, || self.action(node, Vec::new()))?;
            Ok(Statement { action, span: self.span(node) })
        };
        statements.into_iter().map(lower).collect()
    }

    /// The block of an `else`, `except` or `finally`.
    fn clause(&self, node: Option<Node<'_>>) -> Result<Block> {
        self.block(node.and_then(|node| part(node, "block")))
    }

    fn action(&self, node: Node<'_>, decorators: Vec<Expression>) -> Result<Action> {
        let field = |name| node.child_by_field_name(name);
        let otherwise = || self.clause(part(node, "else_clause"));
        let body = || self.block(field("body"));
        Ok(match node.kind() {
            "expression_statement" => self.expression_statement(node)?,
            "import_statement" => {
                let mut imports = Vec::new();
                for (module, alias) in self.imported(node) {
                    let action = Action::Import { module, alias };
                    imports.push(Statement { action, span: self.span(node) });
                }
                Action::If { arms: Vec::new(), otherwise: imports }
            }
            "import_from_statement" => {
                let bound =
                    |(name, alias): (Name, Option<Name>)| (name.clone(), alias.unwrap_or(name));
                let names = self.imported(node).into_iter().map(bound).collect();
                Action::ImportFrom { module: self.name(field("module_name")), names }
            }
            "if_statement" => {
                let mut arms = Vec::new();
                let further = parts(node).into_iter().filter(|it| it.kind() == "elif_clause");
                for arm in [node].into_iter().chain(further) {
                    let block = self.block(arm.child_by_field_name("consequence"))?;
                    arms.push((self.field(arm, "condition")?, block));
                }
                Action::If { arms, otherwise: otherwise()? }
            }
            "for_statement" => Action::For {
                target: self.field(node, "left")?,
                items: self.field(node, "right")?,
                body: body()?,
                otherwise: otherwise()?,
            },
            "while_statement" => {
                let condition = self.field(node, "condition")?;
                Action::While { condition, body: body()?, otherwise: otherwise()? }
            }
            "try_statement" => {
                let handlers = parts(node).into_iter().filter(|it| it.kind() == "except_clause");
                Action::Try {
                    body: body()?,
                    handlers: handlers.map(|it| self.clause(Some(it))).collect::<Result<_>>()?,
                    otherwise: otherwise()?,
                    finally: self.clause(part(node, "finally_clause"))?,
                }
            }
            "with_statement" => {
                let items = part(node, "with_clause").map(parts).unwrap_or_default();
                let items = items.into_iter().map(|item| self.with_item(item));
                Action::With { items: items.collect::<Result<_>>()?, body: body()? }
            }
            "match_statement" => {
                let cases = field("body").map(parts).unwrap_or_default();
                let cases = cases.into_iter().map(|case| self.case(case)).collect::<Result<_>>()?;
                Action::Match { subject: self.one_or_tuple(node, fields(node, "subject"))?, cases }
            }
            "decorated_definition" => {
                let lines = parts(node).into_iter().filter(|it| it.kind() == "decorator");
                let decorators = lines.map(|it| self.first(it)).collect::<Result<_>>()?;
                return field("definition")
                    .map_or(Ok(Action::Pass), |it| self.action(it, decorators));
            }
            "function_definition" => {
                let function = self.function(node, self.name(field("name")), body()?)?;
                Action::Define { function, decorators }
            }
            "class_definition" => {
                let bases = self.all(field("superclasses").map(parts).unwrap_or_default())?;
                Action::Class { name: self.name(field("name")), bases, body: body()?, decorators }
            }
            "return_statement" => Action::Return(self.all(parts(node))?.pop()),
            "delete_statement" => Action::Delete(self.all(parts(node))?),
            kind @ ("global_statement" | "nonlocal_statement") => {
                let names = parts(node).into_iter().map(|name| self.name(Some(name)));
                Action::Share(kind == "global_statement", names.collect())
            }
            "assert_statement" => Action::Assert(self.first(node)?),
            "raise_statement" => Action::Raise,
            "break_statement" => Action::Break,
            "continue_statement" => Action::Continue,
            _ => Action::Pass,
        })
    }

    fn expression_statement(&self, node: Node<'_>) -> Result<Action> {
        let inner = parts(node);
        let (mut targets, mut annotation) = (Vec::new(), None);
        let mut rest = match inner.as_slice() {
            [only] if only.kind() == "assignment" => Some(*only),
            [only] if only.kind() == "augmented_assignment" => {
                let operator = only.child_by_field_name("operator").map_or("", |it| it.kind());
                return Ok(Action::Update {
                    target: self.field(*only, "left")?,
                    operator: operator.trim_end_matches('='),
                    value: self.field(*only, "right")?,
                });
            }
            _ => return Ok(Action::Evaluate(self.one_or_tuple(node, inner)?)),
        };
        while let Some(assignment) = rest.filter(|it| it.kind() == "assignment") {
            targets.push(self.field(assignment, "left")?);
            annotation = assignment.child_by_field_name("type").map(|it| self.span(it));
            rest = assignment.child_by_field_name("right");
        }
        let value = rest.map(|value| self.expression(value)).transpose()?;
        Ok(Action::Assign { targets, annotation, value })
    }

    fn imported(&self, node: Node<'_>) -> Vec<(Name, Option<Name>)> {
        let lower = |name: Node<'_>| match name.child_by_field_name("alias") {
            Some(alias) => {
                (self.name(name.child_by_field_name("name")), Some(self.name(Some(alias))))
            }
            None => (self.name(Some(name)), None),
        };
        fields(node, "name").into_iter().map(lower).collect()
    }

    fn with_item(&self, item: Node<'_>) -> Result<(Expression, Option<Expression>)> {
        let mut value = item.child_by_field_name("value").unwrap_or(item);
        if value.kind() == "parenthesized_expression" {
            value = part(value, "as_pattern").unwrap_or(value);
        }
        match value.child_by_field_name("alias") {
            Some(alias) => Ok((self.first(value)?, Some(self.first(alias)?))),
            None => Ok((self.expression(value)?, None)),
        }
    }

    fn case(&self, node: Node<'_>) -> Result<Case> {
        let body = self.block(node.child_by_field_name("consequence"))?;
        let heads: Vec<Node<'_>> =
            parts(node).into_iter().filter(|it| it.kind() != "block").collect();
        if let [only] = heads.as_slice() {
            let choices = parts(part(*only, "union_pattern").unwrap_or(*only));
            let is_literal =
                |it: &Node<'_>| ["string", "true", "false", "none"].contains(&it.kind());
            if self.text(*only) == "_" {
                return Ok(Case { pattern: Pattern::Any, body });
            } else if !choices.is_empty() && choices.iter().all(is_literal) {
                return Ok(Case { pattern: Pattern::Literals(self.all(choices)?), body });
            }
        }
        let words = heads.iter().filter(|it| it.kind() == "case_pattern").flat_map(|it| {
            self.text(*it).split(|c: char| !c.is_alphanumeric() && !"_.".contains(c))
        });
        Ok(Case { pattern: Pattern::Other(words.map(Name::from).collect()), body })
    }

    fn function(&self, node: Node<'_>, name: Name, body: Block) -> Result<Arc<Function>> {
        let mut parameters = Vec::new();
        let mut is_keyword_only = false;
        for written in node.child_by_field_name("parameters").map(parts).unwrap_or_default() {
            let head = written.child_by_field_name("name").or(part(written, "identifier"));
            let text = self.text(written);
            let stars = u8::from(text.starts_with('*')) + u8::from(text.starts_with("**"));
            let name: Name = match head {
                Some(head) => self.text(head).into(),
                None => text.split(':').next().unwrap_or(text).trim_matches(['*', '/', ' ']).into(),
            };
            let default = written.child_by_field_name("value");
            let default = default.map(|value| self.expression(value)).transpose()?;
            let annotation = written.child_by_field_name("type").map(|it| self.span(it));
            if !name.is_empty() {
                parameters.push(Parameter { name, stars, is_keyword_only, annotation, default });
            }
            is_keyword_only |= stars > 0;
        }
        Ok(Arc::new(Function { name, parameters, body, span: self.span(node) }))
    }

    fn all(&self, nodes: Vec<Node<'_>>) -> Result<Vec<Expression>> {
        nodes.into_iter().map(|node| self.expression(node)).collect()
    }

    fn present(&self, parent: Node<'_>, child: Option<Node<'_>>) -> Result<Expression> {
        let missing = || Ok(Expression { form: Form::Other(Vec::new()), span: self.span(parent) });
        child.map_or_else(missing, |child| self.expression(child))
    }

    fn field(&self, node: Node<'_>, name: &str) -> Result<Expression> {
        self.present(node, node.child_by_field_name(name))
    }

    fn first(&self, node: Node<'_>) -> Result<Expression> {
        self.present(node, parts(node).first().copied())
    }

    fn one_or_tuple(&self, parent: Node<'_>, nodes: Vec<Node<'_>>) -> Result<Expression> {
        match nodes.as_slice() {
            [only] => self.expression(*only),
            _ => Ok(Expression { form: Form::Tuple(self.all(nodes)?), span: self.span(parent) }),
        }
    }

    fn expression(&self, node: Node<'_>) -> Result<Expression> {
        let form = self.nested(node, || self.form(node))?;
        Ok(Expression { form, span: self.span(node) })
    }

    fn form(&self, node: Node<'_>) -> Result<Form> {
        let boxed = |name| self.field(node, name).map(Box::new);
        let name = |field| self.name(node.child_by_field_name(field));
        let operator = || node.child_by_field_name("operator").map_or("", |it| it.kind());
        let other = || self.all(parts(node)).map(Form::Other);
        Ok(match node.kind() {
            "none" => Form::None,
            "true" => Form::Bool(true),
            "false" => Form::Bool(false),
            "integer" | "float" => number(self.text(node)),
            "string" => self.string(node)?,
            "concatenated_string" => Form::Joined(self.all(parts(node))?),
            "identifier" => Form::Name(self.text(node).into()),
            "attribute" => Form::Attribute(boxed("object")?, name("attribute")),
            "subscript" => self.subscript(node)?,
            "call" => Form::Call(boxed("function")?, self.arguments(node)?),
            "keyword_argument" => Form::Keyword(name("name"), boxed("value")?),
            "pair" => Form::Pair(boxed("key")?, boxed("value")?),
            "list_splat" | "list_splat_pattern" => Form::Star(self.first(node)?.into()),
            "dictionary_splat" => Form::DoubleStar(self.first(node)?.into()),
            "list" | "set" | "list_pattern" => Form::List(self.all(parts(node))?),
            "tuple_pattern" if !self.text(node).contains(',') => self.first(node)?.form,
            "tuple" | "expression_list" | "pattern_list" | "tuple_pattern" => {
                Form::Tuple(self.all(parts(node))?)
            }
            "dictionary" => Form::Dict(self.all(parts(node))?),
            "list_comprehension"
            | "set_comprehension"
            | "dictionary_comprehension"
            | "generator_expression" => Form::Comprehension(boxed("body")?, self.clauses(node)?),
            "parenthesized_expression" | "await" => self.first(node)?.form,
            "not_operator" => Form::Not(boxed("argument")?),
            "unary_operator" if operator() == "-" => Form::Negative(boxed("argument")?),
            "binary_operator" => Form::Binary(boxed("left")?, operator(), boxed("right")?),
            "boolean_operator" if operator() == "and" => Form::And(boxed("left")?, boxed("right")?),
            "boolean_operator" => Form::Or(boxed("left")?, boxed("right")?),
            "comparison_operator" => {
                let operators = fields(node, "operators").into_iter().map(|it| it.kind());
                let rest = self.all(parts(node).into_iter().skip(1).collect())?;
                Form::Compare(self.first(node)?.into(), operators.zip(rest).collect())
            }
            "conditional_expression" => match <[_; 3]>::try_from(self.all(parts(node))?) {
                Ok([then, condition, otherwise]) => {
                    Form::Choice([condition, then, otherwise].into())
                }
                Err(inner) => Form::Other(inner),
            },
            "named_expression" => Form::Binding(name("name"), boxed("value")?),
            "lambda" => {
                let action = Action::Return(Some(self.field(node, "body")?));
                let body = vec![Statement { action, span: self.span(node) }];
                Form::Lambda(self.function(node, "lambda".into(), body)?)
            }
            _ => other()?,
        })
    }

    fn arguments(&self, call: Node<'_>) -> Result<Vec<Expression>> {
        let Some(list) = call.child_by_field_name("arguments") else { return Ok(Vec::new()) };
        let nodes = if list.kind() == "argument_list" { parts(list) } else { vec![list] };
        let mut named = BTreeSet::new();
        for name in nodes.iter().filter(|it| it.kind() == "keyword_argument") {
            let text = self.name(name.child_by_field_name("name"));
            if !named.insert(text.clone()) {
                return Err(self.invalid(*name, &format!("`{text}` is given twice; remove one")));
            }
        }
        self.all(nodes)
    }

    fn subscript(&self, node: Node<'_>) -> Result<Form> {
        let value = self.field(node, "value")?;
        let indices = fields(node, "subscript");
        let slice = match indices.as_slice() {
            [only] if only.kind() == "slice" => *only,
            _ => return Ok(Form::Index(value.into(), self.one_or_tuple(node, indices)?.into())),
        };
        let mut bounds = vec![None];
        for child in slice.children(&mut slice.walk()).filter(|child| !child.is_extra()) {
            if child.kind() == ":" {
                bounds.push(None);
            } else if let Some(bound) = bounds.last_mut() {
                *bound = Some(Box::new(self.expression(child)?));
            }
        }
        Ok(match <[_; 2]>::try_from(bounds) {
            Ok([start, end]) => Form::Slice(value.into(), start, end),
            Err(_) => Form::Other(vec![value]),
        })
    }

    fn clauses(&self, node: Node<'_>) -> Result<Vec<Clause>> {
        let mut clauses = Vec::new();
        for clause in parts(node).into_iter().skip(1) {
            clauses.push(if clause.kind() == "for_in_clause" {
                Clause::For {
                    target: self.field(clause, "left")?,
                    items: self.field(clause, "right")?,
                }
            } else {
                Clause::If(self.first(clause)?)
            });
        }
        Ok(clauses)
    }

    fn string(&self, node: Node<'_>) -> Result<Form> {
        let prefix = part(node, "string_start").map_or("", |it| self.text(it)).to_lowercase();
        let mut pieces = Vec::new();
        for piece in parts(node) {
            let form = match piece.kind() {
                "string_content" => literal(self.text(piece), &prefix),
                "interpolation" if parts(piece).len() == 1 && !self.text(piece).ends_with("=}") => {
                    Form::Joined(vec![self.first(piece)?])
                }
                "interpolation" => Form::Other(vec![self.first(piece)?]),
                _ => continue,
            };
            pieces.push(Expression { form, span: self.span(piece) });
        }
        Ok(match pieces.as_slice() {
            [Expression { form: Form::Text(text), .. }] => Form::Text(text.clone()),
            _ => Form::Joined(pieces),
        })
    }
}

fn number(text: &str) -> Form {
    let digits = text.replace('_', "").to_lowercase();
    let in_base = |(prefix, base)| i64::from_str_radix(digits.strip_prefix(prefix)?, base).ok();
    match [("0x", 16), ("0o", 8), ("0b", 2), ("", 10)].into_iter().find_map(in_base) {
        Some(whole) => Form::Int(whole),
        None => digits.parse().map_or(Form::Other(Vec::new()), Form::Float),
    }
}

/// The text between a string's quotes. One with a numbered or named character is not followed.
fn literal(written: &str, prefix: &str) -> Form {
    let mut text = String::new();
    let mut characters = written.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '{' | '}' if prefix.contains('f') => {
                characters.next_if_eq(&character);
                text.push(character);
            }
            '\\' if !prefix.contains('r') => match characters.next() {
                Some('\n') | None => {}
                Some('n') => text.push('\n'),
                Some('t') => text.push('\t'),
                Some('r') => text.push('\r'),
                Some(quoted @ ('\\' | '\'' | '"')) => text.push(quoted),
                Some('0'..='7' | 'a' | 'b' | 'f' | 'v' | 'x' | 'u' | 'U' | 'N') => {
                    return Form::Other(Vec::new());
                }
                Some(other) => text.extend(['\\', other]),
            },
            _ => text.push(character),
        }
    }
    Form::Text(text.into())
}

//! The files in `families/`, parsed into statements.

use std::sync::LazyLock;

const SOURCES: [&str; 6] = [
    include_str!("../../families/blocks.txt"),
    include_str!("../../families/dense.txt"),
    include_str!("../../families/sparse.txt"),
    include_str!("../../families/vision.txt"),
    include_str!("../../families/glm.txt"),
    include_str!("../../families/omni.txt"),
];

static DEFINITIONS: LazyLock<Vec<Statement>> = LazyLock::new(|| {
    let lines = SOURCES.iter().flat_map(|source| source.lines());
    let mut lines =
        lines.filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')).peekable();
    parse(&mut lines, 0)
});

/// A line, and the lines indented beneath it.
#[derive(Debug)]
pub(super) struct Statement {
    pub(super) verb: &'static str,
    pub(super) words: Vec<&'static str>,
    pub(super) body: Vec<Statement>,
}

fn parse(
    lines: &mut std::iter::Peekable<impl Iterator<Item = &'static str>>,
    depth: usize,
) -> Vec<Statement> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut statements = Vec::new();
    while let Some(line) = lines.next_if(|line| indent(line) >= depth) {
        let mut words = line.split_whitespace();
        let verb = words.next().unwrap_or_default();
        let body = parse(lines, indent(line) + 1);
        statements.push(Statement { verb, words: words.collect(), body });
    }
    statements
}

/// The top-level `family` or `block` that goes by `name`.
pub(super) fn definition(verb: &str, name: &str) -> Option<&'static Statement> {
    DEFINITIONS.iter().find(|found| found.verb == verb && found.words.contains(&name))
}

/// Every `model_type` that has a family.
pub(super) fn model_types() -> impl Iterator<Item = &'static str> {
    let families = DEFINITIONS.iter().filter(|definition| definition.verb == "family");
    families.flat_map(|family| family.words.iter().copied())
}

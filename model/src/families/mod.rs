//! Architectures as data.
//!
//! The files in `families/` describe each `model_type` in a small language, which their README
//! defines. This module parses them once and runs one against a config.

mod builder;
mod expression;
mod keys;

use std::sync::LazyLock;

use crate::config::Config;
use crate::spelling::{Tolerance, nearest};
use crate::{Architecture, ConfigError};

const SOURCES: [&str; 5] = [
    include_str!("../../families/blocks.txt"),
    include_str!("../../families/dense.txt"),
    include_str!("../../families/sparse.txt"),
    include_str!("../../families/vision.txt"),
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
struct Statement {
    verb: &'static str,
    words: Vec<&'static str>,
    body: Vec<Statement>,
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
fn definition(verb: &str, name: &str) -> Option<&'static Statement> {
    DEFINITIONS.iter().find(|found| found.verb == verb && found.words.contains(&name))
}

/// Every `model_type` that has a family.
fn model_types() -> impl Iterator<Item = &'static str> {
    let families = DEFINITIONS.iter().filter(|definition| definition.verb == "family");
    families.flat_map(|family| family.words.iter().copied())
}

pub(crate) fn build(config: &Config) -> Result<Architecture, ConfigError> {
    let model_type = config.model_type()?;
    let family = definition("family", model_type).ok_or_else(|| unknown_type(model_type))?;
    let mut architecture = builder::run(family, config)?;
    model_type.clone_into(&mut architecture.model_type);
    architecture.dtype = config.dtype();
    architecture.quantization = config.quantization();
    if let Some((labels, bias)) = config.classifier() {
        architecture.replace_head(labels, bias);
    }
    Ok(architecture)
}

fn unknown_type(model_type: &str) -> ConfigError {
    let model_type: String = model_type.chars().take(64).collect();
    let similar = nearest(&model_type, model_types(), Tolerance::Hint);
    ConfigError::UnknownType { model_type, similar }
}

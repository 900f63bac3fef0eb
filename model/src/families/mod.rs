//! Architectures as data.
//!
//! The files in `families/` describe each `model_type` in a small language, which their README
//! defines. This module parses them once and runs one against a config.

mod builder;
mod definitions;
mod expression;
mod keys;

use self::definitions::{definition, model_types};
use crate::config::Config;
use crate::spelling::{Tolerance, nearest};
use crate::{Architecture, ConfigError};

impl Architecture {
    /// Reads the text of a `config.json`. An absent key has the default that transformers gives it.
    pub fn from_config(text: &str) -> Result<Self, ConfigError> {
        build(&Config::parse(text)?)
    }
}

fn build(config: &Config) -> Result<Architecture, ConfigError> {
    let model_type = config.model_type()?;
    let family = definition("family", model_type).ok_or_else(|| unknown_type(model_type))?;
    let mut architecture = builder::run(family, config)?;
    model_type.clone_into(&mut architecture.model_type);
    architecture.dtype = config.dtype();
    architecture.stretches_positions = config.stretches_positions();
    architecture.mtp_layers = config.mtp_layers();
    architecture.quantization = config.quantization();
    architecture.quantization_config = config.keys.get("quantization_config").cloned();
    architecture.unquantized = architecture.skipped_tensors();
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

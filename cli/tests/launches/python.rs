//! Python scripts and notebooks.

mod damaged;
mod language;
mod libraries;
mod projects;
mod verdicts;

use shardlock_launch::read::{Environment, Invocation, Launch, Settings, Value};

const IMPORTS: &str = "import argparse, copy, os, sys, torch, yaml
from dataclasses import dataclass, field, replace
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, HfArgumentParser
from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config
";

/// The settings of the last trainer of the first of `files`, or why there are none. Each of
/// `arguments` that begins with a capital is a variable instead.
fn read(files: &[(&str, &str)], arguments: &str) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let (variables, arguments): (Vec<&str>, Vec<&str>) =
        arguments.split_whitespace().partition(|word| word.starts_with(char::is_uppercase));
    let pairs = variables.iter().filter_map(|pair| pair.split_once('='));
    let environment: Environment = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let arguments: Vec<String> = arguments.into_iter().map(String::from).collect();
    let launch = Launch::read(&folder.path().join(files[0].0), &arguments, &environment, &[]);
    let launch = launch.map_err(|error| error.to_string())?;
    let run = launch.invocations.last().ok_or("no trainer")?;
    run.trainer(&Invocation::flags, &|key| key == "beta").map_err(|error| error.to_string())
}

/// `key=value` for each setting, with `?` for what is unknown. A model called `m` is left out.
fn listed(settings: Result<Settings, String>) -> String {
    let shown = |value: &Value| match value {
        Value::Null => "null".to_owned(),
        Value::Text(text) => text.clone(),
        Value::Unknown { .. } => "?".into(),
    };
    let list = |settings: Settings| {
        let pairs =
            settings.iter().map(|(key, setting)| format!("{key}={}", shown(&setting.value)));
        pairs.filter(|pair| pair != "model_name_or_path=m").collect::<Vec<_>>().join(" ")
    };
    settings.map_or_else(|error| error, list)
}

/// The settings of a script that has the usual imports and then `body`.
fn seen(body: &str, arguments: &str) -> String {
    listed(read(&[("train.py", &format!("{IMPORTS}{body}\n"))], arguments))
}

/// A notebook of code cells, laid out as Jupyter saves it.
fn notebook(cells: &[&str]) -> String {
    let cell = |text: &&str| {
        let lines: Vec<&str> = text.split_inclusive('\n').collect();
        serde_json::json!({ "cell_type": "code", "source": lines })
    };
    let cells: Vec<_> = cells.iter().map(cell).collect();
    serde_json::to_string_pretty(&serde_json::json!({ "cells": cells, "nbformat": 4 })).unwrap()
}

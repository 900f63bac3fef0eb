//! Finds the models that a launch names.

use std::sync::Arc;

use shardlock_core::ModelId;
use shardlock_job::source::well_known;
use shardlock_model::{Architecture, UnitKind};

use super::builder::JobBuilder;
use super::keys::UsedSetting;
use crate::Refusal;
use crate::read::Value;

/// A model whose config has been read.
#[derive(Clone)]
pub(crate) struct FoundModel {
    /// A folder or a hub id.
    pub source: String,
    pub architecture: Arc<Architecture>,
}

impl FoundModel {
    /// The tokens of the longest sequence that it takes, or 0 if its config does not say.
    pub(crate) fn positions(&self) -> u64 {
        self.architecture.dimensions.positions
    }

    /// Whether it has a vision or audio tower.
    pub(crate) fn has_tower(&self) -> bool {
        self.architecture.units.iter().any(|unit| unit.kind == UnitKind::Tower)
    }

    pub(crate) fn has_tied_weights(&self) -> bool {
        !self.architecture.ties.is_empty()
    }
}

impl JobBuilder<'_> {
    /// Finds the model that `key` names, unless `--model` gives one for `role`, and records what
    /// had to be assumed about it.
    pub(crate) fn find_model(&mut self, role: &str, key: &str) -> Result<FoundModel, Refusal> {
        let value = self.keys.value(key)?;
        let written = value.written().unwrap_or_default().to_owned();
        let source = match (self.given_source(role, &value), self.found.get(&written)) {
            (Some(source), _) => source,
            (None, Some(found)) => return Ok(found.clone()),
            (None, None) => self.find_source(role, key, &written)?,
        };
        let (_, architecture) =
            self.library.find(&source).map_err(|error| not_found(role, key, error))?;
        match architecture.quantization.as_deref() {
            None => {}
            Some(_) if self.unpacks_checkpoints => {}
            // Transformers cannot train such experts, so every trainer has it unpack them.
            Some("mxfp4") => self.assume(format!(
                "the MXFP4 experts of {source} are dequantised as they load, in every model and \
                 engine"
            )),
            // The trainers built on Transformers hold such a checkpoint as it is.
            Some(_)
                if architecture.quantized_format().is_some() && self.keys.has("load_in_4bit") => {}
            Some(method) => {
                let what = format!("a model with quantised weights ({method})");
                return Err(self.keys.unmodelled(key, &what));
            }
        }
        if !architecture.defaulted.is_empty() {
            let missing = architecture.defaulted.join(", ");
            self.assume(format!(
                "{source} does not give {missing}, so Transformers' defaults count"
            ));
        }
        let found = FoundModel { source, architecture };
        self.found.entry(written).or_insert(found.clone());
        Ok(found)
    }

    /// Limits the adapter of `model` to the modules that are listed at `key`, if any are.
    pub(crate) fn set_lora_targets(
        &mut self,
        id: ModelId,
        model: &FoundModel,
        key: &str,
    ) -> Result<(), Refusal> {
        let keys = self.keys;
        let mut names = Vec::new();
        for (item, _) in keys.settings.under(key) {
            names.push((keys.optional(item)?.unwrap_or_default(), keys.setting(item)));
        }
        self.set_named_lora_targets(id, model, names);
        Ok(())
    }

    /// The same for `names`, each with the setting that has it.
    pub(crate) fn set_named_lora_targets(
        &mut self,
        id: ModelId,
        model: &FoundModel,
        names: impl IntoIterator<Item = (String, UsedSetting)>,
    ) {
        let mut targets = Vec::new();
        let mut takes_all = false;
        for (name, setting) in names {
            if name == "all-linear" {
                takes_all = true;
            } else if model.architecture.tensors().any(|tensor| tensor.is_lora_target(&name)) {
                targets.push(name);
            } else {
                let named =
                    if setting.value == name { String::new() } else { format!("`{name}` in ") };
                self.warn(format!(
                    "{named}{setting} is no linear layer of a block, so it is not counted"
                ));
            }
        }
        if !takes_all && !targets.is_empty() {
            self.table_mut(id).lora_targets = Some(targets);
        }
    }

    /// What `--model` gives for `role`, whose path in the launch is `path`.
    fn given_source(&self, role: &str, path: &Value) -> Option<String> {
        let given = |wanted: Option<&str>| {
            let mut models = self.options.models.iter().rev();
            models.find(|(role, _)| role.as_deref() == wanted).map(|(_, path)| path.clone())
        };
        // ms-swift's own `--model` is read as shardlock's, which leaves the actor's path empty. It
        // then stands for the actor alone, and not for models that have a path of their own.
        let has_path = matches!(path, Value::Text(text) if !text.is_empty());
        let is_for_every_role = !has_path || !self.found.contains_key("");
        given(Some(role)).or(given(None).filter(|_| is_for_every_role))
    }

    fn find_source(&mut self, role: &str, key: &str, written: &str) -> Result<String, Refusal> {
        if let Some(path) = self.invocation.locate(written).filter(|_| !written.is_empty()) {
            return Ok(std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned());
        }
        if let Some(id) = well_known(written) {
            if id != written {
                self.assume(format!("`{written}` is not on this machine, and is taken to be {id}"));
            }
            return Ok(id);
        }
        let stated = self.keys.optional(key).map_err(|unknown| not_found(role, key, unknown))?;
        stated.ok_or_else(|| not_found(role, key, "no model is named"))
    }
}

fn not_found(role: &str, key: &str, reason: impl ToString) -> Refusal {
    Refusal::Model { key: key.into(), role: role.into(), reason: reason.to_string() }
}

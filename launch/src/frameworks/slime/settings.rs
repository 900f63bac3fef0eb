//! A launch's flags, and the files of further settings that they name.

use super::SLIME;
use crate::Refusal;
use crate::frameworks::argparse::Parser;
use crate::read::{Invocation, LaunchError, Setting, Settings, Value};
use crate::recipe::table::Treatment;

pub(super) const CUSTOM_FILE: &str = "custom_config_path";
const ROLES_FILE: &str = "megatron_config_path";

/// Megatron's parser takes no flag that is cut short, and the one for SGLang's flags does.
pub(super) fn parser() -> Parser {
    Parser {
        table: &SLIME.table,
        separator: '-',
        abbreviated: || {
            vec![
                "sglang_{mem_fraction_static,max_running_requests,max_total_tokens,context_length}",
                "sglang_{chunked_prefill_size,enable_dp_attention,enable_dp_lm_head,kv_cache_dtype}",
            ]
        },
        negatable: &["offload_train", "offload_rollout"],
    }
}

/// The key of a file stays among the settings only if the file could not be taken into account.
pub(super) fn read(run: &Invocation) -> Result<Settings, Refusal> {
    let mut settings = parser().read(run)?;
    if let Some(file) = named_file(run, &settings, CUSTOM_FILE)? {
        settings.remove(CUSTOM_FILE);
        settings.merge("", &file);
    }
    if named_file(run, &settings, ROLES_FILE)?.is_some_and(|file| changes_no_size(&file)) {
        settings.remove(ROLES_FILE);
    }
    Ok(settings)
}

/// The file that `key` names, if it is on this machine.
fn named_file(
    run: &Invocation,
    settings: &Settings,
    key: &str,
) -> Result<Option<Settings>, LaunchError> {
    match settings.get(key) {
        Some(Setting { value: Value::Text(name), origin }) if run.locate(name).is_some() => {
            run.companion(name, origin).map(Some)
        }
        _ => Ok(None),
    }
}

/// Whether the roles differ only in such things as their learning rates and their folders.
fn changes_no_size(roles: &Settings) -> bool {
    let is_harmless = |key: &str| {
        SLIME.table.rows(key).next().is_some_and(|row| row.treatment == Treatment::Harmless)
    };
    let overrides = roles
        .iter()
        .filter_map(|(key, _)| key.split_once(".overrides.").or_else(|| key.split_once(".args.")));
    overrides.map(|(_, key)| key).all(|key| key == "save" || is_harmless(key))
}

//! The keys that say which process a model in the trainer runs in, and what it pins on the host.

use shardlock_model::memory::Term;
use shardlock_model::spec::SizedModel;

use super::declared::Declared;
use crate::error::JobError;
use crate::range::End;
use crate::words::suggest;

/// Applies `backups`, `swaps_into` and `own_process`. An engine's process is among its settings.
pub(super) fn apply(
    declared: &Declared<'_>,
    all: &[Declared<'_>],
    sized: &mut SizedModel,
    end: End,
) -> Result<(), JobError> {
    if declared.is_engine() {
        return Ok(());
    }
    let Declared { table, key, .. } = declared;
    let has_own_process = table.own_process == Some(true);
    if let Some(name) = &table.swaps_into {
        let key = key.name("swaps_into");
        let owner = all.iter().find(|model| model.name == name).ok_or_else(|| {
            let known = suggest(name, all.iter().map(|model| model.name));
            key.error(format!("no model is called `{name}`")).help(known)
        })?;
        if has_own_process {
            let message = format!("`{}` runs in the process of `{name}`", declared.name);
            return Err(key.error(message).help("remove either `swaps_into` or `own_process`"));
        }
        sized.spec.swaps_into = Some(owner.id);
    }
    sized.spec.backups = table.backups.unwrap_or(table.swaps_into.is_some().into());
    if has_own_process {
        sized.lasting.push((Term::OtherProcesses, declared.pool.at(end).floor));
    }
    Ok(())
}

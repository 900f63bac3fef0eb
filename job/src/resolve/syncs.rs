//! A sync copies tensors, so both ends must have the same ones. The machine sees only their bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardlock_core::{Spec, Transition};

use super::Model;
use crate::error::{JobError, Key};

pub(super) fn refuse_mismatches(
    spec: &Spec,
    models: &[Model],
    written: &[Transition],
    has_schedule: bool,
) -> Result<(), JobError> {
    let served = spec.each_model().filter_map(|(engine, model)| Some((model.serves?, engine)));
    // The scheduler syncs every engine. A written schedule may leave one its own weights, to score with.
    let served = served.filter(|_| !has_schedule);
    let synced = written.iter().filter_map(|transition| match *transition {
        Transition::Sync { from, to, .. } => Some((from, to)),
        _ => None,
    });
    for (from, to) in served.chain(synced).collect::<BTreeSet<_>>() {
        let (Some(from), Some(to)) = (models.get(from.index()), models.get(to.index())) else {
            continue;
        };
        let (ours, theirs) = (&to.architecture, &from.architecture);
        // A sync between a policy and a value model is for the rules to refuse.
        if Arc::ptr_eq(ours, theirs) || ours.value_head != theirs.value_head {
            continue;
        }
        let pairs = ours.tensors().zip(theirs.tensors());
        let other = pairs.into_iter().find(|(a, b)| (&a.name, &a.shape) != (&b.name, &b.shape));
        let counts = (ours.tensors().count(), theirs.tensors().count());
        let difference = match other {
            Some((a, b)) => format!("{} {:?} for its {} {:?}", a.name, a.shape, b.name, b.shape),
            None if counts.0 != counts.1 => format!("{} tensors for its {}", counts.0, counts.1),
            None => continue,
        };
        let (from, to) = (&from.name, &to.name);
        let message = format!("`{to}` takes its weights from `{from}`, but has {difference}");
        let error = Key::of(["models", to, "source"]).error(message);
        return Err(error.help(format!("give it the same `source` as `{from}`")));
    }
    Ok(())
}

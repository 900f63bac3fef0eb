//! A sync copies tensors, so both ends must have the same ones. The machine sees only their bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardlock_core::{Spec, Transition};
use shardlock_model::Architecture;

use super::lists::Lists;
use super::model::Model;
use crate::error::{JobError, Key};

pub(crate) fn refuse_mismatches(
    spec: &Spec,
    models: &[Model],
    lists: &Lists,
) -> Result<(), JobError> {
    let mut pairs = BTreeSet::new();
    for transition in lists.transitions() {
        if let Transition::Sync { from, to, .. } = transition {
            pairs.insert((from, to));
        }
    }
    // The scheduler syncs every engine. A written schedule may leave one its own weights.
    if lists.schedule.is_none() {
        pairs.extend(spec.each_model().filter_map(|(id, model)| Some((model.serves?, id))));
    }
    for (from, to) in pairs {
        let (Some(sender), Some(receiver)) = (models.get(from.index()), models.get(to.index()))
        else {
            continue;
        };
        let mixes_heads = sender.architecture.value_head != receiver.architecture.value_head;
        let takes_syncs = spec.model(to).is_some_and(|it| it.refreshed || it.serves == Some(from));
        // A rule refuses a sync to any other model, and explains it better.
        if mixes_heads && !takes_syncs || Arc::ptr_eq(&sender.architecture, &receiver.architecture)
        {
            continue;
        }
        if let Some(difference) = difference(&receiver.architecture, &sender.architecture) {
            return Err(mismatch(&sender.name, &receiver.name, &difference, mixes_heads));
        }
    }
    Ok(())
}

/// The first way in which the tensors of `ours` are not those of `theirs`.
fn difference(ours: &Architecture, theirs: &Architecture) -> Option<String> {
    let mut pairs = ours.tensors().zip(theirs.tensors());
    if let Some((our, their)) = pairs.find(|(a, b)| a.name != b.name || a.shape != b.shape) {
        return Some(format!(
            "{} {:?} for its {} {:?}",
            our.name, our.shape, their.name, their.shape
        ));
    }
    let our_count = ours.tensors().count();
    let their_count = theirs.tensors().count();
    (our_count != their_count).then(|| format!("{our_count} tensors for its {their_count}"))
}

fn mismatch(sender: &str, receiver: &str, difference: &str, mixes_heads: bool) -> JobError {
    let message = format!("`{receiver}` takes its weights from `{sender}`, but has {difference}");
    let help = if mixes_heads {
        "one of the two has a value head; sync between two policies, or two value models".to_owned()
    } else {
        format!("give it the same `source` as `{sender}`")
    };
    Key::of(["models", receiver, "source"]).error(message).help(help)
}

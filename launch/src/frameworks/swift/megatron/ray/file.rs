//! The Ray pipeline's one file. Its top level is shared, and each role has a table over that.

use super::{MARK, ROLLOUT_GPUS, TEACHER_GPUS, TRAINER_GPUS};
use crate::Refusal;
use crate::read::{Invocation, Origin, Setting, Settings, Value};
use crate::recipe::parser::FlagParser;

/// The flags that choose the pipeline and its file. It reads no others.
const OWN_FLAGS: [&str; 2] = ["use_ray", "config"];
/// The keys that stay in a role's table, and those of the pipeline itself.
const OWN_KEYS: [&str; 5] = ["train", "rollout", "teacher", "colocate_groups", "nnodes"];
const TEACHER_KEYS: [&str; 6] = [
    "model",
    "vllm_tensor_parallel_size",
    "vllm_gpu_memory_utilization",
    "vllm_max_model_len",
    "vllm_max_num_seqs",
    "vllm_enforce_eager",
];

/// Whether `run` starts the pipeline, or is a file for it.
pub(in crate::frameworks::swift) fn recognises(run: &Invocation) -> bool {
    let is_asked_for = || {
        let flags = run.flags().unwrap_or_default();
        let value = flags.get("use_ray").and_then(|it| it.value.written());
        value.is_none_or(|value| !value.eq_ignore_ascii_case("false"))
    };
    run.program.replace('/', ".").contains("swift.ray.megatron")
        || run.program.is_empty() && run.mentions(TRAINER_GPUS)
        || run.program.contains("megatron") && run.mentions("use_ray") && is_asked_for()
}

/// The settings that reach the trainer and its engine, under the names that `megatron rlhf` has.
pub(in crate::frameworks::swift) fn settings(
    run: &Invocation,
    parser: &FlagParser<'_>,
) -> Result<Settings, Refusal> {
    let mut written = run.flags()?;
    for flag in OWN_FLAGS {
        written.remove(flag);
    }
    if [TRAINER_GPUS, ROLLOUT_GPUS].iter().all(|key| written.get(key).is_none()) {
        return Err(Refusal::Incomplete(format!(
            "{}: the Ray pipeline needs a `--config` with `{TRAINER_GPUS}` and `{ROLLOUT_GPUS}`",
            run.origin
        )));
    }
    if let Some(flag) = run.written_flags().find(|flag| !OWN_FLAGS.contains(flag)) {
        return Err(Refusal::Incomplete(format!(
            "{}: the Ray pipeline reads only its file, so `--{flag}` does nothing; move it there",
            run.origin
        )));
    }

    let [mut shared, mut of_roles, mut edits, mut own] = <[Settings; 4]>::default();
    for (key, Setting { value, origin }) in written.iter() {
        let is_own = OWN_KEYS.contains(&key.split('.').next().unwrap_or(key));
        let (table, name) = match shared_name(key) {
            None if is_own => (&mut own, key),
            // What is given to shardlock stands for an edit of the file, wherever the key is there.
            name if *origin == Origin::CommandLine => (&mut edits, name.unwrap_or(key)),
            Some(name) => (&mut of_roles, name),
            None => (&mut shared, key),
        };
        table.set(name, value.clone(), origin);
    }
    if own.get(TEACHER_GPUS).is_some() {
        inherit_for_teacher(&shared, &mut own);
    }
    shared.merge("", &of_roles);
    shared.merge("", &edits);
    let mut settings = parser.read(&run.with_only(shared))?;
    settings.merge("", &own);
    settings.set(MARK, Value::Text("true".into()), &run.origin);
    Ok(settings)
}

/// A teacher's engine takes from the top level what its own table leaves out.
fn inherit_for_teacher(shared: &Settings, own: &mut Settings) {
    for name in TEACHER_KEYS {
        let key = format!("teacher.{name}");
        if let Some(setting) = shared.get(name).filter(|_| own.get(&key).is_none()) {
            own.set(&key, setting.value.clone(), &setting.origin);
        }
    }
}

/// The key of the top level that a role's `key` replaces. The trainer and its engine read
/// different keys, so one table can hold those of both.
fn shared_name(key: &str) -> Option<&str> {
    let (role, name) = key.split_once('.')?;
    let is_engines = name.starts_with("vllm_");
    let is_shared = match (role, name) {
        (_, "gpus" | "vllm_data_parallel_size" | "sleep_level") => false,
        ("train", "vllm_enable_lora") => true,
        ("train", _) => !is_engines,
        ("rollout", _) => is_engines,
        _ => false,
    };
    is_shared.then_some(name)
}

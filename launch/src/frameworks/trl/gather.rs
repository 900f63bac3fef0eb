//! Gathers the settings of a launch of TRL, from its flags and the files that they name.

use std::sync::OnceLock;

use super::TRL;
use super::trainers::{self, CLASS, Trainer};
use crate::Refusal;
use crate::backends::accelerate;
use crate::backends::sharding::add_deepspeed_file;
use crate::read::{Invocation, Origin, Python, Settings, Value};
use crate::recipe::parser::FlagParser;
use crate::recipe::published;
use crate::recipe::table::Treatment;

/// What `model_init_kwargs` may hold, and the key of `ModelConfig` that it wins over.
const LOADING_KEYS: [(&str, &str); 5] = [
    ("dtype", "dtype"),
    ("attn_implementation", "attn_implementation"),
    ("quantization_config.load_in_4bit", "load_in_4bit"),
    ("quantization_config.load_in_8bit", "load_in_8bit"),
    ("quantization_config.bnb_4bit_use_double_quant", "use_bnb_nested_quant"),
];

pub(super) fn recognises(run: &Invocation) -> bool {
    if let Some(command) = trainers::own_command(&run.program) {
        return !["vllm-serve", "vllm_serve", "env", "chat", "skills"].contains(&command);
    }
    match run.python() {
        Python::Trainer(_) => return true,
        Python::NoTrainer => return run.mentions(CLASS),
        Python::Unread => {}
    }
    let is_named = trainers::named_by(&run.program).is_some_and(|it| Trainer::find(it).is_ok());
    let is_online = is_named || run.program.contains("grpo") || trainers::has_online_keys(run);
    run.mentions(CLASS) || is_online && (run.mentions(super::MODEL) || run.mentions("config"))
}

pub(super) fn settings(run: &Invocation) -> Result<Settings, Refusal> {
    let mut settings = match script_class(run) {
        Some(class) => script_settings(run, class)?,
        None => parser(run, trainers::named_by(&run.program).unwrap_or_default()).read(run)?,
    };
    let trainer = find_trainer(run, &settings)?;
    if settings.get(CLASS).is_none() {
        settings.set(CLASS, Value::Text(trainer.class().into()), &run.origin);
    }
    for (key, default) in trainer.defaults() {
        settings.set(key, Value::Text((*default).into()), &run.origin);
    }
    for (inner, key) in LOADING_KEYS {
        let inner = format!("model_init_kwargs.{inner}");
        if let Some(setting) = settings.get(&inner).cloned() {
            settings.remove(&inner);
            settings.set(key, setting.value, &setting.origin);
        }
    }
    // TRL's commands take the launcher's options among their own. So does a file with no launcher.
    let is_launcher = run.program.starts_with("trl ") || run.program.is_empty();
    let mut options = if is_launcher { settings.clone() } else { Settings::default() };
    let named = settings.get("accelerate_config");
    if let Some(file) = named.filter(|file| file.origin == Origin::CommandLine) {
        options.set("accelerate_config", file.value.clone(), &file.origin);
    }
    options.merge("", &run.launcher);
    accelerate::add(run, &mut settings, &options)?;
    add_deepspeed_file(run, &mut settings, "deepspeed", &[])?;
    Ok(settings)
}

/// The class of the trainer that a user's script builds.
fn script_class(run: &Invocation) -> Option<&str> {
    match run.python() {
        Python::Trainer(class) if trainers::own_command(&run.program).is_none() => Some(class),
        _ => None,
    }
}

fn script_settings(run: &Invocation, class: &str) -> Result<Settings, Refusal> {
    // Nothing is asked of a trainer that would get no verdict anyway.
    if !class.is_empty() && !run.mentions(CLASS) {
        let setting = run.origin.to_string();
        Trainer::find(class).map_err(|what| Refusal::NotModelled { what, setting })?;
    }
    let older_dtype = OnceLock::new();
    let parse = |run: &Invocation| {
        let flags = parser(run, class).read(run)?;
        if let Some(setting) = flags.get("torch_dtype") {
            older_dtype.get_or_init(|| setting.clone());
        }
        Ok(flags)
    };
    let is_known = |key: &str| TRL.table.rows(key).any(|row| row.treatment != Treatment::Watched);
    let mut settings = run.trainer(&parse, &is_known)?;
    // The reader calls it `dtype` once a model is loaded with it, but its own name dates the launch.
    if let Some(older) = older_dtype.into_inner() {
        if settings.get("dtype").is_some_and(|dtype| dtype.value == older.value) {
            settings.remove("dtype");
        }
        settings.set("torch_dtype", older.value, &older.origin);
    }
    Ok(settings)
}

/// The parser of a run whose trainer has this `name`.
fn parser(run: &Invocation, name: &str) -> FlagParser<'static> {
    let published = match Trainer::find(name) {
        Ok(Trainer::Rloo) => &published::TRL_RLOO,
        Ok(Trainer::OnlineDpo | Trainer::NashMd | Trainer::Xpo) => &published::TRL_ONLINE_DPO,
        _ => &published::TRL_GRPO,
    };
    let has_own_flags = !run.program.is_empty() && trainers::own_command(&run.program).is_none();
    FlagParser { published, table: &TRL.table, has_own_flags, reads_file_as_flags: false }
}

fn find_trainer(run: &Invocation, settings: &Settings) -> Result<Trainer, Refusal> {
    let (origin, program) = (&run.origin, run.program.as_str());
    let (name, place) = if let Some(given) = settings.get(CLASS) {
        let name = given.value.written().unwrap_or_default();
        (name, format!("{}: {name}", given.origin))
    } else if let Some(class) = script_class(run) {
        (class, format!("{origin}: {program}"))
    } else if program.is_empty() {
        (trainers::by_keys(settings), format!("{origin}: by its keys; `{CLASS}=` names another"))
    } else if let Some(command) = trainers::own_command(program) {
        (command, format!("{origin}: {program}"))
    } else if matches!(run.python(), Python::NoTrainer) {
        return Err(Refusal::NoLaunch(format!("{origin}: `{program}` builds no trainer of TRL")));
    } else {
        // A program may set anything, so defaults cannot stand in for what it does.
        return Err(Refusal::NoLaunch(format!(
            "{origin}: `{program}` could not be read, and may set anything; check from the folder \
             that the launch runs in, or append `{CLASS}=GRPOTrainer` (or another class) if it \
             only passes its flags to that trainer"
        )));
    };
    Trainer::find(name).map_err(|what| Refusal::NotModelled { what, setting: place })
}

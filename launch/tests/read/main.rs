//! Reading launches.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod arguments;
#[cfg(target_os = "linux")]
mod bash;
mod fuzz;
mod shell;

use shardlock_launch::read::{Launch, LaunchError, Settings, Value};

/// Reads the first of `files`, which are written to one folder.
/// Each of `arguments` that begins with a capital is a variable instead.
fn read_files<T>(
    files: &[(&str, &[u8])],
    arguments: &[&str],
    then: impl FnOnce(Launch) -> Result<T, LaunchError>,
) -> Result<T, LaunchError> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let (variables, arguments): (Vec<&str>, Vec<&str>) =
        arguments.iter().partition(|word| word.starts_with(char::is_uppercase));
    let pairs = variables.iter().filter_map(|pair| pair.split_once('='));
    let environment = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let arguments: Vec<String> = arguments.into_iter().map(String::from).collect();
    let result = Launch::read(&folder.path().join(files[0].0), &arguments, &environment, &["tool"])
        .and_then(then);
    assert_eq!(folder.path().read_dir().unwrap().count(), files.len(), "reading left a file");
    result
}

fn read(script: &str, arguments: &[&str]) -> Result<Launch, LaunchError> {
    read_files(&[("run.sh", script.as_bytes())], arguments, Ok)
}

fn hydra(launch: Launch) -> Result<Settings, LaunchError> {
    Ok(launch.invocations.last().unwrap().hydra(&|name| name == "base")?.settings)
}

/// `key=value` for each setting, with `?` and the variable that supplies it for what is unknown.
fn listed(settings: &Settings) -> String {
    let pairs = settings.iter().map(|(key, setting)| match &setting.value {
        Value::Null => format!("{key}=null"),
        Value::Text(text) => format!("{key}={text}"),
        Value::Unknown { unknown, .. } => {
            format!("{key}=?{}", unknown.variable.as_deref().unwrap_or(""))
        }
    });
    pairs.collect::<Vec<_>>().join(" ")
}

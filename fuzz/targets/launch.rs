//! Launches: the shell evaluator, YAML, Hydra's overrides, flags and interpolation.
//!
//! An input that begins with `#!` is a script, and any other is YAML. Its last line is appended
//! as arguments.

#![no_main]

use std::path::Path;

use shardlock_launch::read::{Environment, Interpolation, Launch};

/// Keeps a `/` only after a letter, so that paths stay relative and inside the working folder.
fn confined(text: &str) -> String {
    text.chars().fold(String::new(), |mut kept, character| {
        let follows_a_name = kept.trim_end_matches('/').ends_with(char::is_alphanumeric);
        kept.extend((character != '/' || follows_a_name).then_some(character));
        kept
    })
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let text = confined(text);
    let (content, arguments) = text.trim_end().rsplit_once('\n').unwrap_or((&text, ""));
    let arguments: Vec<String> = arguments.split_whitespace().map(String::from).collect();
    let path = Path::new(if content.starts_with("#!") { "run.sh" } else { "job.yaml" });

    let (home, folder) = (std::env::current_dir().unwrap(), tempfile::tempdir().unwrap());
    std::env::set_current_dir(&folder).unwrap();
    std::fs::write(path, content).unwrap();
    let environment = Environment::new();
    let launch = Launch::read(path, &arguments, &environment, &["swift"])
        .unwrap_or_else(|_| Launch::from_arguments(&arguments, &environment, &["swift"]));
    for invocation in &launch.invocations {
        let composed = invocation.hydra(&|name| name == "base").map(|composed| composed.settings);
        for settings in [composed, invocation.flags()].into_iter().flatten() {
            let look_up = |key: &str| settings.get(key).map(|setting| setting.value.clone());
            let interpolation = Interpolation { look_up: &look_up, environment: &settings };
            for (key, setting) in settings.iter() {
                let _ = interpolation.resolve(key, &setting.value, &setting.origin);
            }
        }
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "reading a launch wrote a file");
    std::env::set_current_dir(home).unwrap();
});

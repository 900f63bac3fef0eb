//! Python scripts and notebooks.
//!
//! An input that begins with `{` is a notebook, and any other is a script. Its last line is
//! appended as arguments.

#![no_main]

use std::path::Path;

use shardlock_launch::read::{Environment, Invocation, Launch};

/// Keeps a `/` only after a letter, so that the paths which are written out stay relative.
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
    let path = Path::new(if content.starts_with('{') { "run.ipynb" } else { "run.py" });

    let (home, folder) = (std::env::current_dir().unwrap(), tempfile::tempdir().unwrap());
    std::env::set_current_dir(&folder).unwrap();
    std::fs::write(path, content).unwrap();
    let launch = Launch::read(path, &arguments, &Environment::new(), &["trl"]).unwrap_or_default();
    for run in &launch.invocations {
        // The reader's own panics end its thread, and libFuzzer's hook stops at them.
        let _ = run.trainer(&Invocation::flags, &|_| true);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "reading a script wrote a file");
    std::env::set_current_dir(home).unwrap();
});

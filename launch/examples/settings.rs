//! Prints the settings that are read from each script, for `.ci/parsers` to compare.
//!
//! Usage: `settings FRAMEWORK SCRIPT...`, where the framework may be `hydra` for plain Hydra.
//! A script gets one line: `error` and the message, or its settings, separated by U+001F.

use std::error::Error;
use std::path::Path;

use shardlock_launch::read::{Environment, Launch};

fn settings(framework: &str, script: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let tools = shardlock_launch::tools();
    let launch = Launch::read(Path::new(script), &[], &Environment::new(), &tools)?;
    let run = launch.invocations.last().ok_or("the script runs no program")?;
    let settings = match framework {
        "hydra" => run.hydra(&|_| false)?.settings,
        name => run.settings_under(&name.parse()?)?,
    };
    let given = settings.iter().filter_map(|(key, it)| Some((key, it.value.written()?)));
    Ok(given.map(|(key, value)| format!("{key}={value}")).collect())
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((framework, scripts)) = arguments.split_first() else { return };
    for script in scripts {
        match settings(framework, script) {
            Ok(settings) => println!("{}", settings.join("\u{1f}")),
            Err(error) => println!("error {}", error.to_string().escape_debug()),
        }
    }
}

//! A crate's public API, under the paths that a user writes.
//!
//! ```text
//! list-api list CRATE.json [OTHER.json...]
//! list-api keeps RELEASED.txt CRATE.json [OTHER.json...]
//! ```
//!
//! `list` prints one item to a line. `keeps` fails if the crate breaks a program that was written
//! against an earlier such list. What the crate re-exports from the others counts as its own.

mod compare;
mod listing;

use std::process::ExitCode;

use listing::Api;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        ["list", json, ref others @ ..] => {
            for line in Api::read(json, others)?.lines {
                println!("{}", line.text);
            }
            Ok(ExitCode::SUCCESS)
        }
        ["keeps", released, json, ref others @ ..] => {
            let released = std::fs::read_to_string(released)?;
            let breaks = compare::breaks(&released, &Api::read(json, others)?);
            for line in &breaks {
                println!("{line}");
            }
            Ok(if breaks.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
        _ => Err("usage: list-api (list | keeps RELEASED.txt) CRATE.json [OTHER.json...]".into()),
    }
}

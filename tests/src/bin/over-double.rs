//! Runs a program on a machine whose CUDA driver and NCCL are the double.

use std::env;
use std::process::ExitCode;

use shardlock_tests::double::Double;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let cards = arguments.next().and_then(|cards| cards.to_str()?.parse().ok());
    let (Some(cards), Some(program)) = (cards, arguments.next()) else {
        eprintln!("usage: over-double CARDS PROGRAM [ARGUMENT...]");
        return ExitCode::from(2);
    };
    let double = Double::cards(cards);
    match double.command(&program).args(arguments).status() {
        Ok(status) => status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)),
        Err(error) => {
            eprintln!("cannot run {}: {error}", program.display());
            ExitCode::from(127)
        }
    }
}

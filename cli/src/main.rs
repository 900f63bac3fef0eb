//! The `shardlock` command.

fn main() -> std::process::ExitCode {
    shardlock::run(std::env::args_os().collect()).into()
}

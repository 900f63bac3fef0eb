//! The `shardlock` command.

fn main() {}

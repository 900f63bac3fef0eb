//! Console logs: any bytes are read or refused, and read the same however the stream hands them over.

#![no_main]

use std::io::Read;

use shardlock_launch::logs::LoggedRun;
use shardlock_launch::observed::Observed;

fn account(source: impl Read) -> String {
    match LoggedRun::from_reader(source, "train.log", None) {
        Ok(run) => format!("{:?} {:?}", Observed::of(&run), run.explanation()),
        Err(error) => error.to_string(),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (first, second) = bytes.split_at(bytes.len() / 3);
    assert_eq!(account(bytes), account(first.chain(second)));
});

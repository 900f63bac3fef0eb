//! The comparison, on small crates that rustdoc really documents.

use std::fs;
use std::path::Path;
use std::process::Command;

const RELEASED: &str = "
    pub mod a {
        pub struct Size { pub bytes: u64 }
        impl Size { pub fn double(&self) -> Size { Size { bytes: 2 * self.bytes } } }
        impl Clone for Size { fn clone(&self) -> Size { Size { bytes: self.bytes } } }
    }
    pub enum End { Low }
    #[non_exhaustive] pub enum Rule { First }
    pub trait Device { fn open(&self); }
    pub fn total(_: a::Size) -> u64 { 0 }";

fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// What is said of a crate that was `RELEASED` and is now `today`, and depends on `other`.
fn complaints(test: &str, today: &str, other: &str) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    fs::create_dir_all(&folder).unwrap();
    let command = |program: &str, arguments: &str| {
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).current_dir(&folder);
        command
    };
    let document = |name: &str, text: &str, flags: &str| {
        fs::write(folder.join(format!("{name}.rs")), text).unwrap();
        // Read at run time, since checkouts share one build of this test.
        let rustdoc = std::env::var("CARGO_MANIFEST_DIR").unwrap() + "/rustdoc";
        succeed(&mut command(&rustdoc, &format!("{name}.rs --edition 2024 -o .{flags}")));
    };
    let tool = env!("CARGO_BIN_EXE_list-api");

    document("ours", RELEASED, "");
    fs::write(folder.join("released.txt"), succeed(&mut command(tool, "list ours.json"))).unwrap();
    let output = if other.is_empty() {
        document("ours", today, "");
        command(tool, "keeps released.txt ours.json").output().unwrap()
    } else {
        document("other", other, "");
        succeed(&mut command("rustc", "other.rs --edition 2024 --crate-type lib --emit metadata"));
        document("ours", today, " --extern other=libother.rmeta");
        command(tool, "keeps released.txt ours.json other.json").output().unwrap()
    };
    assert_eq!(output.status.success(), output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn edited(from: &str, to: &str) -> String {
    assert!(RELEASED.contains(from), "{from}");
    RELEASED.replace(from, to)
}

#[test]
fn items_may_be_added_and_moved_behind_re_exports() {
    let outside_a = RELEASED.split_once("\n    }").unwrap().1;
    for (today, other) in [
        (edited("First }", "First, Second } pub fn more() {}"), ""),
        (edited("fn open(&self);", "fn open(&self); fn close(&self) {}"), ""),
        (edited("pub fn total", "pub const fn total"), ""),
        (edited("pub mod a {", "pub mod a { pub use crate::b::*; } mod b {"), ""),
        (format!("{RELEASED} pub use a::Size;"), ""),
        ("pub use other::*;".to_owned(), RELEASED),
        (format!("pub use other::a; {outside_a}"), RELEASED),
        (
            format!(
                "pub mod a {{ pub use crate::b::Size; }} mod b {{ pub use other::a::Size; }} {outside_a}"
            ),
            RELEASED,
        ),
    ] {
        assert_eq!(complaints("kept", &today, other), "", "{today}");
    }
}

#[test]
fn every_kind_of_break_is_named() {
    for (from, to, named) in [
        ("pub fn total", "fn total", "pub fn total"),
        ("pub fn total", "#[doc(hidden)] pub fn total", "pub fn total"),
        ("-> u64", "-> u32", "pub fn total"),
        ("pub bytes", "bytes", "a::Size::bytes"),
        ("pub mod a {", "pub use a::Size; mod a {", "pub struct a::Size"),
        ("impl Clone", "#[cfg(false)] impl Clone", "impl Clone for a::Size"),
        ("pub enum End", "#[non_exhaustive] pub enum End", "pub enum End"),
        ("{ Low }", "{ Low, High }", "End::High"),
        ("pub bytes: u64", "pub bytes: u64, pub rows: u64", "a::Size::rows"),
        ("fn open(&self);", "fn open(&self); fn close(&self);", "Device::close"),
    ] {
        let changed = edited(from, to);
        let said = complaints("broken", &changed, "");
        assert!(said.contains(named), "`{to}` gives: {said}");
    }
    let said = complaints("broken", "pub use other::*;", &edited("-> u64", "-> u32"));
    assert!(said.contains("pub fn total"), "a change behind a re-export gives: {said}");
}

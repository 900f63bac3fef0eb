//! A save is killed, or finds the disk full, at every call that changes the file system.
//!
//! This program defines those calls itself, in place of the C library's. They only interfere in a
//! child process that has set a trap.
#![allow(unsafe_code, reason = "it stands between the standard library and the kernel")]

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_void};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;
use std::{env, fs, thread};

use libc::{AT_FDCWD, syscall};
use shardlock_core::Part;
use tempfile::TempDir;

use crate::support::*;
use crate::team::Team;

const ORDERS: &str = "SHARDLOCK_CRASH_TEST";

static TRAP: Mutex<Option<Trap>> = Mutex::new(None);

struct Trap {
    /// How many calls go through.
    skip: usize,
    /// The next kills the process. Otherwise it and all later ones that need room fail.
    kills: bool,
    calls: Vec<(&'static str, PathBuf)>,
}

fn set_trap(skip: usize, kills: bool) {
    *TRAP.lock().unwrap() = Some(Trap { skip, kills, calls: Vec::new() });
}

fn clear_trap() -> Vec<(&'static str, PathBuf)> {
    TRAP.lock().unwrap().take().unwrap().calls
}

/// Makes a call, unless the trap springs. `call` is told whether to do only half of its work.
fn pass(name: &'static str, path: impl Fn() -> PathBuf, call: impl Fn(bool) -> c_long) -> c_long {
    let mut guard = TRAP.lock().unwrap();
    let Some(trap) = guard.as_mut() else {
        drop(guard);
        return call(false);
    };
    trap.calls.push((name, path()));
    if trap.calls.len() <= trap.skip || !trap.kills && name == "unlink" {
        // A killed process loses nothing that the kernel has, so the wait is spared.
        return if name == "fsync" { 0 } else { call(false) };
    }
    if name == "write" {
        call(true);
    }
    // SAFETY: the signal goes to this process, and `errno` is this thread's own.
    unsafe {
        if trap.kills {
            libc::raise(libc::SIGKILL);
        }
        *libc::__errno_location() = libc::ENOSPC;
    }
    -1
}

fn of_descriptor(descriptor: c_int) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap()
}

/// Defines C functions that go through [`pass`] to a system call, if `$counts`.
macro_rules! interpose {
    ($(fn $function:ident($($parameter:ident: $type:ty),*) -> $result:ty
        [$name:literal on $path:expr, if $counts:expr] |$half:pat_param| $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function($($parameter: $type),*) -> $result {
            // SAFETY: the caller's arguments go to the system call that libc would make.
            let call = |$half: bool| unsafe { $call };
            (if $counts { pass($name, || $path, call) } else { call(false) }) as $result
        }
    )*};
}

fn named(path: *const c_char) -> PathBuf {
    // SAFETY: it comes from a call that takes a C string.
    unsafe { CStr::from_ptr(path) }.to_str().unwrap().into()
}

interpose! {
    fn write(file: c_int, bytes: *const c_void, len: usize) -> isize
        ["write" on of_descriptor(file), if file > 2]
        |half| syscall(libc::SYS_write, file, bytes, len >> u8::from(half));
    fn fsync(file: c_int) -> c_int
        ["fsync" on of_descriptor(file), if true] |_| syscall(libc::SYS_fsync, file);
    fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int
        ["create" on named(path), if flags & libc::O_CREAT != 0]
        |_| syscall(libc::SYS_openat, AT_FDCWD, path, flags, mode);
    fn mkdir(path: *const c_char, mode: c_uint) -> c_int
        ["mkdir" on named(path), if true] |_| syscall(libc::SYS_mkdirat, AT_FDCWD, path, mode);
    fn rename(from: *const c_char, to: *const c_char) -> c_int
        ["rename" on named(to), if true]
        |_| syscall(libc::SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
    fn unlinkat(folder: c_int, path: *const c_char, flags: c_int) -> c_int
        ["unlink" on named(path), if true] |_| syscall(libc::SYS_unlinkat, folder, path, flags);
}

/// Runs the calling test in a child, which finds `orders` in its environment.
fn child(orders: &str) -> Output {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args([thread::current().name().unwrap(), "--exact"])
        .env(ORDERS, orders)
        .output()
        .unwrap()
}

fn in_a_child(body: impl FnOnce()) {
    if env::var_os(ORDERS).is_some() {
        return body();
    }
    let report = String::from_utf8(child("").stdout).unwrap();
    assert!(report.contains(" 1 passed"), "{report}");
}

/// Only one checkpoint is kept, so the previous one goes as soon as it may.
fn team(folder: &Path, ranks: u32) -> Team {
    Team::new(saving_to(folder, 1, setup(ranks, &llama(1, true), &sharded(ranks))))
}

type State = [Vec<u32>; 2];

fn state(team: &Team) -> State {
    [Part::Weights, Part::Optimizer].map(|part| team.whole(part))
}

/// A job that has saved and trained on, with its state at both times.
fn ahead_of_its_checkpoint(folder: &Path) -> (Team, [State; 2]) {
    let mut team = team(folder, 2);
    team.run(&format!("{INIT}; {TRAIN}; save actor"));
    let saved = state(&team);
    team.run(TRAIN);
    let states = [saved, state(&team)];
    (team, states)
}

/// Which of `states` a new job finds, and that job.
fn resume(folder: &Path, states: &[State; 2]) -> (usize, Team) {
    let mut team = team(folder, 1);
    team.run("shard actor; tie actor; build-optimizer actor; resume actor");
    (states.iter().position(|it| *it == state(&team)).expect("one state or the other"), team)
}

#[test]
fn a_kill_at_any_write_leaves_a_checkpoint_that_loads() {
    if let Ok(orders) = env::var(ORDERS) {
        let (skip, mode, folder): (usize, String, PathBuf) = serde_json::from_str(&orders).unwrap();
        set_trap(usize::MAX, true);
        let (mut team, _) = ahead_of_its_checkpoint(&folder);
        set_trap(skip, true);
        team.run(&format!("save actor {mode}; wait"));
        return drop(clear_trap());
    }
    let (_, states) = ahead_of_its_checkpoint(TempDir::new().unwrap().path());
    for mode in ["", "staged"] {
        let mut found = [0; 2];
        for skip in 0.. {
            let folder = TempDir::new().unwrap();
            let output = child(&serde_json::to_string(&(skip, mode, folder.path())).unwrap());
            let (which, mut team) = resume(folder.path(), &states);
            if output.status.success() {
                assert_eq!(which, 1);
                break;
            }
            assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
            found[which] += 1;
            team.run("save actor");
            assert_eq!(listing(&folder.path().join("actor")).len(), 1, "the next save tidies up");
        }
        assert!(found[0] > 40 && found[1] > 10, "kills before and after publishing: {found:?}");
    }
}

#[test]
fn a_full_disk_at_any_write_is_an_error_on_all_ranks_and_loses_nothing() {
    in_a_child(|| {
        for mode in ["", "async", "staged"] {
            let fails = |&skip: &usize| {
                let folder = TempDir::new().unwrap();
                set_trap(usize::MAX, false);
                let (mut team, states) = ahead_of_its_checkpoint(folder.path());
                set_trap(skip, false);
                let mut outcomes = team.attempt(&format!("save actor {mode}"));
                if outcomes.iter().all(Result::is_ok) {
                    outcomes = team.attempt("wait");
                }
                set_trap(usize::MAX, false);
                let which = resume(folder.path(), &states).0;
                if outcomes.iter().all(Result::is_ok) {
                    assert_eq!(which, 1);
                    return false;
                }
                for outcome in outcomes {
                    let message = outcome.unwrap_err().to_string();
                    assert!(
                        message.contains("No space left") && message.contains("/actor"),
                        "{message}"
                    );
                }
                let left = listing(&folder.path().join("actor"));
                assert!(left.iter().all(|name| !name.ends_with(".partial")), "{left:?}");
                assert!(team.errors("discard actor")[0].starts_with("lost-update"));
                team.run("save actor");
                assert_eq!(resume(folder.path(), &states).0, 1);
                true
            };
            assert!((0..).take_while(fails).count() > 40);
        }
        clear_trap();
    });
}

#[test]
fn a_staged_save_that_failed_unnoticed_stops_the_next_until_it_is_waited_for() {
    in_a_child(|| {
        let folder = TempDir::new().unwrap();
        let (mut team, states) = ahead_of_its_checkpoint(folder.path());
        set_trap(4, false);
        team.run("save actor staged");
        assert!(team.errors("save actor staged").iter().all(|it| it.contains("run `wait actor`")));
        clear_trap();
        assert!(team.errors("wait actor").iter().all(|it| it.contains("No space left")));
        team.run("save actor staged; wait");
        assert_eq!(resume(folder.path(), &states).0, 1);
    });
}

/// What a kill cannot show, and a loss of power would.
#[test]
fn everything_is_on_the_disk_before_it_is_published_and_before_the_old_one_goes() {
    in_a_child(|| {
        let folder = TempDir::new().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let (mut team, _) = ahead_of_its_checkpoint(&root);
        set_trap(usize::MAX, false);
        team.run("save actor");
        let calls = clear_trap();
        let shelf = root.join("actor");
        let places = |name: &'static str, path: &str| {
            let wanted = (name, shelf.join(path));
            Vec::from_iter((0..calls.len()).filter(|&index| calls[index] == wanted))
        };
        let published = places("rename", "000002")[0];
        for name in listing(&shelf.join("000002")) {
            let draft = format!("000002.partial/{}", name.replace(".xxh3", ".xxh3.partial"));
            let written = places("write", &draft);
            let synced = places("fsync", &draft)[0];
            assert!(*written.last().unwrap() < synced && synced < published, "{name}");
        }
        assert!(places("fsync", "000002.partial")[0] < published);
        let named_for_good = places("fsync", "")[0];
        assert!(
            published < named_for_good && named_for_good < places("rename", "000001.partial")[0]
        );
    });
}

#[test]
fn leftovers_are_removed_before_a_save_needs_any_room() {
    in_a_child(|| {
        let folder = TempDir::new().unwrap();
        let (mut team, _) = ahead_of_its_checkpoint(folder.path());
        let leftover = folder.path().join("actor/000002.partial");
        fs::create_dir(&leftover).unwrap();
        fs::write(leftover.join("large"), "").unwrap();
        // The first call only finds that the model's folder exists.
        set_trap(1, false);
        assert!(team.errors("save actor")[0].contains("No space left"));
        clear_trap();
        assert!(!leftover.exists());
    });
}

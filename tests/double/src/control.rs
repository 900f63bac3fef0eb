//! What tests see of the double: its marker, its counters, and failures on demand.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use crate::{Status, UNKNOWN, cards, clock, lock, nccl};

/// Calls that undo something or change only this thread. Nothing could recover from their failure.
const NEVER_FAIL: [&str; 8] =
    ["Ctx", "Destroy", "Free", "Release", "Unmap", "Unload", "Abort", "ErrorString"];

struct Control {
    calls: BTreeMap<&'static str, u64>,
    gauges: BTreeMap<String, Gauge>,
    plan: Option<Plan>,
}

#[derive(Clone, Copy, Default)]
struct Gauge {
    now: u64,
    peak: u64,
}

/// Spoils the calls at `chosen`, among those whose names begin with `prefix`.
struct Plan {
    prefix: String,
    seen: u64,
    chosen: Range<u64>,
    /// Whether they claim to have worked.
    silent: bool,
}

static CONTROL: Mutex<Control> =
    Mutex::new(Control { calls: BTreeMap::new(), gauges: BTreeMap::new(), plan: None });

pub(crate) fn enter(name: &'static str, body: impl FnOnce() -> Status) -> c_int {
    let Some(silent) = count_and_choose(name) else { return body().err().unwrap_or(0) };
    adjust("injected", 1);
    if silent {
        return 0;
    }
    // A real wait fails only once the work has stopped.
    if name.ends_with("Synchronize") {
        let _ = body();
    }
    if name.starts_with("nccl") { nccl::SYSTEM_ERROR } else { UNKNOWN }
}

fn count_and_choose(name: &'static str) -> Option<bool> {
    let mut control = lock(&CONTROL);
    *control.calls.entry(name).or_default() += 1;
    let plan = control.plan.as_mut().filter(|plan| name.starts_with(&plan.prefix))?;
    if NEVER_FAIL.iter().any(|part| name.contains(part)) {
        return None;
    }
    plan.seen += 1;
    plan.chosen.contains(&(plan.seen - 1)).then_some(plan.silent)
}

pub(crate) fn adjust(gauge: &str, by: i64) {
    let mut control = lock(&CONTROL);
    let gauge = control.gauges.entry(gauge.to_owned()).or_default();
    gauge.now = gauge.now.saturating_add_signed(by);
    gauge.peak = gauge.peak.max(gauge.now);
}

unsafe fn text(pointer: *const c_char) -> String {
    CStr::from_ptr(pointer).to_string_lossy().into_owned()
}

#[unsafe(no_mangle)]
extern "C" fn shardlock_double_marker() -> *const c_char {
    c"driver double: no GPU was used".as_ptr()
}

/// The calling thread's time on the virtual clock, in nanoseconds.
#[unsafe(no_mangle)]
extern "C" fn shardlock_double_now() -> u64 {
    clock::now()
}

/// Stops a GPU for good, as a hardware fault does. Any `code` will do, known to us or not.
#[unsafe(no_mangle)]
extern "C" fn shardlock_double_poison(ordinal: c_int, code: c_int) {
    if let Ok(card) = cards::card(ordinal) {
        card.fault.store(code, SeqCst);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shardlock_double_calls(prefix: *const c_char) -> u64 {
    let prefix = text(prefix);
    let control = lock(&CONTROL);
    control.calls.iter().filter(|(name, _)| name.starts_with(&prefix)).map(|(_, n)| n).sum()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shardlock_double_gauge(name: *const c_char) -> u64 {
    lock(&CONTROL).gauges.get(&text(name)).map_or(0, |gauge| gauge.now)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shardlock_double_take_peak(name: *const c_char) -> u64 {
    let mut control = lock(&CONTROL);
    control.gauges.get_mut(&text(name)).map_or(0, |it| std::mem::replace(&mut it.peak, it.now))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shardlock_double_spoil(
    prefix: *const c_char,
    skip: u64,
    count: u64,
    silent: bool,
) {
    let chosen = skip..skip.saturating_add(count);
    lock(&CONTROL).plan = Some(Plan { prefix: text(prefix), seen: 0, chosen, silent });
}

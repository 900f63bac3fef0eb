//! The virtual clock, which says how long queued work would take on a GPU.
//!
//! Each thread has a time of its own. A call adds its cost to that time, and a call that waits
//! moves it on to the end of what it waited for. Real time plays no part, so a test gets the same
//! figure on any machine.
//!
//! Queued work is timed only when a thread needs the time of a point in a stream. The streams then
//! take turns: whichever can start its next task soonest does so, until that point is reached. A
//! task starts once it has been queued, its stream is free and its [`Engine`] is free.
//!
//! For example, stream A queues two uploads at 0 ms, of 10 ms each, and stream B one at 1 ms. At
//! 10 ms both want the upload engine. A had it last and keeps it, so B's upload starts at 20 ms.
//! With a kernel between A's uploads, A is not ready at 10 ms, and B's starts then.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use crate::{control, lock};

pub(crate) type Nanoseconds = u64;

/// Round figures for an H100, in bytes per nanosecond, which is gigabytes per second.
pub(crate) mod rate {
    pub(crate) const PINNED_COPY: u64 = 50;
    pub(crate) const PAGEABLE_COPY: u64 = 10;
    pub(crate) const KERNEL_OVER_LINK: u64 = 35;
    pub(crate) const GPU_MEMORY: u64 = 3000;
    pub(crate) const NVLINK: u64 = 300;
    pub(crate) const PINNING: u64 = 3;
    pub(crate) const MAPPING: u64 = 2000;
}

/// What queueing a task costs the CPU, and what starting it costs the GPU.
const OVERHEAD: Nanoseconds = 2_000;

/// A part of a GPU that does one task at a time, whichever stream it comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Engine {
    Upload,
    Download,
    /// Shared by kernels whose speed is that of the GPU's memory.
    Memory,
    NvLink,
}

/// The time of a point in a stream, once it is known.
pub(crate) type Stamp = Arc<OnceLock<Nanoseconds>>;

pub(crate) enum Timing {
    /// Takes this long, on that engine if it needs one.
    Run(Option<Engine>, Nanoseconds),
    Record(Stamp),
    Wait(Stamp),
}

impl Timing {
    pub(crate) fn transfer(engine: Engine, bytes: usize, rate: u64) -> Self {
        Self::Run(Some(engine), bytes as u64 / rate)
    }
}

#[derive(Default)]
struct Line {
    gpu: usize,
    /// Each task that has not been timed, after the time at which it was queued.
    tasks: VecDeque<(Nanoseconds, Timing)>,
    free_at: Nanoseconds,
}

struct Timeline {
    streams: BTreeMap<usize, Line>,
    /// For each engine of each GPU, when it is free and which stream had it last.
    engines: BTreeMap<(usize, Engine), (Nanoseconds, usize)>,
}

static TIMELINE: Mutex<Timeline> =
    Mutex::new(Timeline { streams: BTreeMap::new(), engines: BTreeMap::new() });
/// The furthest that any thread has come, which is where a new thread starts.
static LATEST: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static NOW: Cell<Nanoseconds> = Cell::new(LATEST.load(SeqCst));
}

pub(crate) fn now() -> Nanoseconds {
    NOW.get()
}

/// Keeps the calling thread busy.
pub(crate) fn spend(duration: Nanoseconds) {
    NOW.set(now().saturating_add(duration));
    LATEST.fetch_max(now(), SeqCst);
}

pub(crate) fn queue(gpu: usize, stream: usize, timing: Timing) {
    if let Timing::Run(..) = timing {
        spend(OVERHEAD);
    }
    if let Timing::Run(Some(engine), duration) = timing {
        let gauge = match engine {
            Engine::Upload => "busy with upload",
            Engine::Download => "busy with download",
            Engine::Memory => "busy with kernels",
            Engine::NvLink => "busy with nvlink",
        };
        control::adjust(gauge, (OVERHEAD + duration) as i64);
    }
    let mut timeline = lock(&TIMELINE);
    let line = timeline.streams.entry(stream).or_insert_with(|| Line { gpu, ..Line::default() });
    line.tasks.push_back((now(), timing));
}

pub(crate) fn time_of(stamp: &Stamp) -> Nanoseconds {
    let mut timeline = lock(&TIMELINE);
    while stamp.get().is_none() && timeline.start_next().is_some() {}
    stamp.get().copied().unwrap_or_default()
}

/// Holds the calling thread until `stamp`.
pub(crate) fn wait_for(stamp: &Stamp) {
    spend(time_of(stamp).saturating_sub(now()));
}

pub(crate) fn forget(stream: usize) {
    lock(&TIMELINE).streams.remove(&stream);
}

impl Timeline {
    /// Times the task that can start soonest, if there is one.
    fn start_next(&mut self) -> Option<()> {
        let turns = self.streams.iter().filter_map(|(&id, line)| Some((self.turn(id, line)?, id)));
        let ((start, ..), id) = turns.min()?;
        let line = self.streams.get_mut(&id)?;
        line.free_at = start;
        match line.tasks.pop_front()?.1 {
            Timing::Run(engine, duration) => {
                line.free_at = start.saturating_add(OVERHEAD).saturating_add(duration);
                if let Some(engine) = engine {
                    self.engines.insert((line.gpu, engine), (line.free_at, id));
                }
            }
            Timing::Record(stamp) => drop(stamp.set(start)),
            Timing::Wait(_) => {}
        }
        Some(())
    }

    /// When a stream's next task could start, and what breaks a tie: a stream keeps an engine that
    /// it had last, and otherwise the longest wait wins.
    fn turn(&self, id: usize, line: &Line) -> Option<(Nanoseconds, bool, Nanoseconds)> {
        let (queued_at, timing) = line.tasks.front()?;
        let ready = line.free_at.max(*queued_at);
        Some(match timing {
            Timing::Run(Some(engine), _) => {
                let (free_at, holder) = *self.engines.get(&(line.gpu, *engine)).unwrap_or(&(0, id));
                (ready.max(free_at), holder != id, ready)
            }
            Timing::Wait(stamp) => (ready.max(*stamp.get()?), false, 0),
            Timing::Run(None, _) | Timing::Record(_) => (ready, false, 0),
        })
    }
}

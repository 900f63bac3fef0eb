//! Streams that run nothing until they must, and events as points in them.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use crate::cards::{Card, current};
use crate::clock::{self, Nanoseconds, Stamp, Timing};
use crate::races::{self, Access, Past};
use crate::{
    CONTEXT_IS_DESTROYED, Handles, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, NOT_READY,
    Status, ensure, lock, put,
};

/// Does what it can without blocking, and says whether it has finished.
type Work = Box<dyn FnMut(&'static Card) -> Status<bool> + Send>;

const DISABLE_TIMING: c_uint = 2;

pub(crate) struct Stream {
    id: usize,
    card: &'static Card,
    /// Which of the GPU's contexts it was made in.
    context: u64,
    queue: Mutex<Queue>,
    running: Mutex<Option<Work>>,
    finished: AtomicU64,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Work>,
    /// How many tasks have ever been queued.
    count: u64,
    past: Past,
}

/// The end of the work that a stream had at some moment.
#[derive(Clone)]
pub(crate) struct Point {
    stream: Arc<Stream>,
    position: u64,
    past: Past,
    stamp: Stamp,
    was_queried: Arc<AtomicBool>,
}

struct Event {
    point: Mutex<Option<Point>>,
    is_timed: bool,
}

static STREAMS: Handles<Arc<Stream>> = Handles::new();
static DEFAULT_STREAMS: Mutex<BTreeMap<(usize, u64), Arc<Stream>>> = Mutex::new(BTreeMap::new());
static EVENTS: Handles<Arc<Event>> = Handles::new();
static WAITS_UNTIL_OVERLOOKED: AtomicU64 = AtomicU64::new(u64::MAX);

/// The stream behind a handle, which must be in the current context.
pub(crate) fn find(handle: usize) -> Status<Arc<Stream>> {
    let card = current()?;
    // The null, legacy and per-thread default streams are all one here.
    if handle <= 2 {
        let mut defaults = lock(&DEFAULT_STREAMS);
        let entry = defaults.entry((card.ordinal, card.context()));
        return Ok(Arc::clone(entry.or_insert_with(|| Stream::new(card))));
    }
    let stream = STREAMS.get(handle)?;
    ensure(ptr::eq(stream.card, card), INVALID_CONTEXT)?;
    ensure(stream.context == card.context(), CONTEXT_IS_DESTROYED).map(|()| stream)
}

/// Blocks until every stream of `card` has run what it has now.
pub(crate) fn drain(card: &Card) -> Status {
    let defaults = Vec::from_iter(lock(&DEFAULT_STREAMS).values().cloned());
    let streams = STREAMS.all().into_iter().chain(defaults);
    let ends = Vec::from_iter(streams.filter(|it| ptr::eq(it.card, card)).map(|it| it.end()));
    ends.iter().try_for_each(Point::block)
}

impl Stream {
    fn new(card: &'static Card) -> Arc<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Arc::new(Self {
            id: NEXT.fetch_add(1, SeqCst),
            card,
            context: card.context(),
            queue: Mutex::default(),
            running: Mutex::default(),
            finished: 0.into(),
        })
    }

    pub(crate) fn push(
        &self,
        timing: Timing,
        accesses: &[Access],
        work: impl FnMut(&'static Card) -> Status<bool> + Send + 'static,
    ) {
        let queue = &mut *lock(&self.queue);
        queue.waiting.push_back(Box::new(work));
        queue.count += 1;
        queue.past.insert(self.id, queue.count);
        races::queue(self.id, queue.count, &queue.past, accesses);
        clock::queue(self.card.ordinal, self.id, timing);
    }

    /// Notes that later work cannot race with `past`.
    fn learn(&self, past: &Past) {
        let mut queue = lock(&self.queue);
        for (&stream, &position) in past {
            let known = queue.past.entry(stream).or_default();
            *known = position.max(*known);
        }
    }

    /// Holds back later work until `point`.
    pub(crate) fn wait(&self, point: Point) {
        self.push(Timing::Wait(Arc::clone(&point.stamp)), &[], move |_| point.advance());
    }

    pub(crate) fn end(self: &Arc<Self>) -> Point {
        let queue = lock(&self.queue);
        let stamp = Stamp::default();
        clock::queue(self.card.ordinal, self.id, Timing::Record(Arc::clone(&stamp)));
        let position = queue.count;
        let past = queue.past.clone();
        Point { stream: Arc::clone(self), position, past, stamp, was_queried: Arc::default() }
    }
}

impl Point {
    /// Runs the stream up to here and no further, unless a peer or another thread is in the way.
    fn advance(&self) -> Status<bool> {
        let stream = &self.stream;
        loop {
            stream.card.health()?;
            let running = stream.running.try_lock();
            if self.has_run() {
                return Ok(true);
            }
            let Ok(mut running) = running else { return Ok(false) };
            let next = running.take().or_else(|| lock(&stream.queue).waiting.pop_front());
            let Some(mut work) = next else { return Ok(true) };
            if !work(stream.card).inspect_err(|&code| stream.card.fault.store(code, SeqCst))? {
                *running = Some(work);
                return Ok(false);
            }
            stream.finished.fetch_add(1, SeqCst);
        }
    }

    fn has_run(&self) -> bool {
        self.stream.finished.load(SeqCst) >= self.position
    }

    pub(crate) fn block(&self) -> Status {
        while !self.advance()? {
            thread::sleep(Duration::from_micros(50));
        }
        self.note_seen();
        Ok(())
    }

    /// The first query runs nothing; later ones do, or polling would never end.
    fn query(&self) -> Status {
        let is_due = self.was_queried.swap(true, SeqCst) || self.has_run();
        ensure(is_due && self.advance()?, NOT_READY).map(|()| self.note_seen())
    }

    fn note_seen(&self) {
        races::finish(&self.past);
        clock::wait_for(&self.stamp);
    }
}

fn point(event: usize) -> Status<Option<Point>> {
    Ok(lock(&EVENTS.get(event)?.point).clone())
}

fn time(event: usize) -> Status<Nanoseconds> {
    let point = point(event)?.ok_or(INVALID_HANDLE)?;
    ensure(EVENTS.get(event)?.is_timed, INVALID_HANDLE)?;
    ensure(point.has_run(), NOT_READY).map(|()| clock::time_of(&point.stamp))
}

#[unsafe(no_mangle)]
extern "C" fn shardlock_double_overlook_wait(skip: u64) {
    WAITS_UNTIL_OVERLOOKED.store(skip, SeqCst);
}

exports! {
    fn cuStreamCreate(stream: *mut usize, flags: c_uint) {
        ensure(flags <= 1, INVALID_VALUE)?;
        put(stream, STREAMS.add(Stream::new(current()?)))
    }

    // A priority does not let a copy jump the queue of its engine.
    fn cuStreamCreateWithPriority(stream: *mut usize, flags: c_uint, _priority: c_int) {
        ensure(flags <= 1, INVALID_VALUE)?;
        put(stream, STREAMS.add(Stream::new(current()?)))
    }

    fn cuStreamDestroy_v2(stream: usize) {
        let stream = STREAMS.remove(stream)?;
        stream.end().block().map(|()| clock::forget(stream.id))
    }

    fn cuStreamSynchronize(stream: usize) {
        find(stream)?.end().block()
    }

    fn cuStreamQuery(stream: usize) {
        let end = find(stream)?.end();
        end.query().or_else(|_| end.query())
    }

    fn cuCtxSynchronize() {
        drain(current()?)
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint) {
        ensure(flags == 0, INVALID_VALUE)?;
        let stream = find(stream)?;
        if let Some(point) = point(event)? {
            if WAITS_UNTIL_OVERLOOKED.fetch_sub(1, SeqCst) != 0 {
                stream.learn(&point.past);
            }
            stream.wait(point);
        }
        Ok(())
    }

    fn cuEventCreate(event: *mut usize, flags: c_uint) {
        current().and(ensure(flags < 8, INVALID_VALUE))?;
        let is_timed = flags & DISABLE_TIMING == 0;
        put(event, EVENTS.add(Arc::new(Event { point: Mutex::default(), is_timed })))
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event).map(drop)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        *lock(&EVENTS.get(event)?.point) = Some(find(stream)?.end());
        Ok(())
    }

    fn cuEventSynchronize(event: usize) {
        point(event)?.as_ref().map_or(Ok(()), Point::block)
    }

    fn cuEventQuery(event: usize) {
        point(event)?.as_ref().map_or(Ok(()), Point::query)
    }

    fn cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        put(milliseconds, ((time(end)? as f64 - time(start)? as f64) / 1e6) as f32)
    }

    // A trainer's own kernel, which only takes time. It overlaps with all other work.
    fn shardlock_double_compute(stream: usize, duration: Nanoseconds) {
        // A test knows the stream's handle, and need not know its context.
        let stream = STREAMS.get(stream).or_else(|_| find(stream))?;
        stream.push(Timing::Run(None, duration), &[], |_| Ok(true));
        Ok(())
    }
}

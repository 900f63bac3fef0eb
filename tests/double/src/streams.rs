//! Streams that run nothing until they must, and events as positions in them.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_uint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use crate::cards::{Card, current};
use crate::{Handles, INVALID_CONTEXT, INVALID_VALUE, NOT_READY, Status, ensure, lock, put};

/// Does what it can without blocking, and says whether it has finished.
type Work = Box<dyn FnMut(&'static Card) -> Status<bool> + Send>;

pub(crate) struct Stream {
    card: &'static Card,
    /// What has not started, and how much has ever been queued.
    queue: Mutex<(VecDeque<Work>, u64)>,
    running: Mutex<Option<Work>>,
    finished: AtomicU64,
}

/// A stream, and an amount of its work.
#[derive(Clone)]
struct Point(Arc<Stream>, u64);

#[derive(Default)]
struct Event {
    point: Option<Point>,
    was_queried: bool,
}

static STREAMS: Handles<Arc<Stream>> = Handles::new();
static DEFAULT_STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
static EVENTS: Handles<Arc<Mutex<Event>>> = Handles::new();

/// The stream behind a handle, which must be in the current context.
pub(crate) fn find(handle: usize) -> Status<Arc<Stream>> {
    let card = current()?;
    // The null, legacy and per-thread default streams are all one here.
    if handle <= 2 {
        let mut defaults = lock(&DEFAULT_STREAMS);
        return Ok(Arc::clone(defaults.entry(card.ordinal).or_insert_with(|| Stream::new(card))));
    }
    let stream = STREAMS.get(handle)?;
    ensure(ptr::eq(stream.card, card), INVALID_CONTEXT).map(|()| stream)
}

impl Stream {
    fn new(card: &'static Card) -> Arc<Self> {
        Arc::new(Self {
            card,
            queue: Mutex::default(),
            running: Mutex::default(),
            finished: 0.into(),
        })
    }

    pub(crate) fn push(&self, work: impl FnMut(&'static Card) -> Status<bool> + Send + 'static) {
        let (waiting, queued) = &mut *lock(&self.queue);
        waiting.push_back(Box::new(work));
        *queued += 1;
    }

    fn end(self: Arc<Self>) -> Point {
        let queued = lock(&self.queue).1;
        Point(self, queued)
    }
}

impl Point {
    /// Runs the stream up to here and no further, unless a peer or another thread is in the way.
    fn advance(&self) -> Status<bool> {
        let Self(stream, position) = self;
        loop {
            stream.card.health()?;
            let running = stream.running.try_lock();
            if stream.finished.load(SeqCst) >= *position {
                return Ok(true);
            }
            let Ok(mut running) = running else { return Ok(false) };
            let next = running.take().or_else(|| lock(&stream.queue).0.pop_front());
            let Some(mut work) = next else { return Ok(true) };
            if !work(stream.card).inspect_err(|&code| stream.card.fault.store(code, SeqCst))? {
                *running = Some(work);
                return Ok(false);
            }
            stream.finished.fetch_add(1, SeqCst);
        }
    }

    fn block(&self) -> Status {
        while !self.advance()? {
            thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}

fn point(event: usize) -> Status<Option<Point>> {
    Ok(lock(&*EVENTS.get(event)?).point.clone())
}

exports! {
    fn cuStreamCreate(stream: *mut usize, flags: c_uint) {
        ensure(flags <= 1, INVALID_VALUE)?;
        put(stream, STREAMS.add(Stream::new(current()?)))
    }

    fn cuStreamDestroy_v2(stream: usize) {
        STREAMS.remove(stream)?.end().block()
    }

    fn cuStreamSynchronize(stream: usize) {
        find(stream)?.end().block()
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint) {
        ensure(flags == 0, INVALID_VALUE)?;
        let point = point(event)?;
        find(stream)?.push(move |_| point.as_ref().map_or(Ok(true), Point::advance));
        Ok(())
    }

    fn cuEventCreate(event: *mut usize, flags: c_uint) {
        current().and(ensure(flags < 8, INVALID_VALUE))?;
        put(event, EVENTS.add(Arc::default()))
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event).map(drop)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let point = Some(find(stream)?.end());
        *lock(&*EVENTS.get(event)?) = Event { point, was_queried: false };
        Ok(())
    }

    fn cuEventSynchronize(event: usize) {
        point(event)?.as_ref().map_or(Ok(()), Point::block)
    }

    // The first query runs nothing; later ones do, or polling would never end.
    fn cuEventQuery(event: usize) {
        let Some(point) = point(event)? else { return Ok(()) };
        let was_queried = std::mem::replace(&mut lock(&*EVENTS.get(event)?).was_queried, true);
        let is_due = was_queried || point.0.finished.load(SeqCst) >= point.1;
        ensure(is_due && point.advance()?, NOT_READY)
    }
}

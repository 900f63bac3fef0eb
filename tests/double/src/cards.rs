//! The fake GPUs and their primary contexts.

use std::cell::RefCell;
use std::env;
use std::ffi::{c_char, c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};

use crate::{
    ILLEGAL_ADDRESS, INVALID_CONTEXT, INVALID_DEVICE, INVALID_HANDLE, INVALID_VALUE, NO_DEVICE,
    NOT_INITIALIZED, OUT_OF_MEMORY, Status, UNKNOWN, clock, control, ensure, put,
};

pub(crate) struct Card {
    pub ordinal: usize,
    /// Which of the machine's GPUs it is, whatever this process can see.
    pub physical: u64,
    pub total: u64,
    pub used: AtomicU64,
    /// The first fault of any work. It stops the GPU for good.
    pub fault: AtomicI32,
    retained: AtomicU64,
    /// How often the last release has destroyed its primary context.
    resets: AtomicU64,
}

const CONTEXT_CREATION: clock::Nanoseconds = 300_000_000;

static CARDS: OnceLock<Vec<Card>> = OnceLock::new();

thread_local! {
    static CONTEXTS: RefCell<Vec<&'static Card>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn setting(name: &str, default: u64) -> u64 {
    env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(default)
}

fn discover() -> Vec<Card> {
    let count = setting("SHARDLOCK_DOUBLE_CARDS", 1);
    let total = setting("SHARDLOCK_DOUBLE_BYTES", 80 << 30);
    let visible: Vec<u64> = match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => {
            list.split(',').map_while(|it| it.parse().ok().filter(|&it| it < count)).collect()
        }
        Err(_) => (0..count).collect(),
    };
    let card = |(ordinal, physical)| Card {
        ordinal,
        physical,
        total,
        used: 0.into(),
        fault: 0.into(),
        retained: 0.into(),
        resets: 0.into(),
    };
    visible.into_iter().enumerate().map(card).collect()
}

pub(crate) fn card(ordinal: c_int) -> Status<&'static Card> {
    CARDS.get().ok_or(NOT_INITIALIZED)?.get(ordinal as usize).ok_or(INVALID_DEVICE)
}

/// The GPU of this thread's context, if it still works.
pub(crate) fn current() -> Status<&'static Card> {
    let card = CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
    card.health().map(|()| card)
}

/// The GPU of a context that is still retained.
fn owner(context: usize) -> Status<&'static Card> {
    let card = card(context as c_int - 1).map_err(|_| INVALID_CONTEXT)?;
    ensure(card.retained.load(SeqCst) > 0, INVALID_CONTEXT).map(|()| card)
}

impl Card {
    /// Tells one primary context of this GPU from the next.
    pub(crate) fn context(&self) -> u64 {
        self.resets.load(SeqCst)
    }

    pub(crate) fn health(&self) -> Status {
        let fault = self.fault.load(SeqCst);
        ensure(fault == 0, fault)
    }
}

exports! {
    fn cuInit(flags: c_uint) {
        ensure(flags == 0, INVALID_VALUE)?;
        ensure(!CARDS.get_or_init(discover).is_empty(), NO_DEVICE)
    }

    fn cuDriverGetVersion(version: *mut c_int) {
        put(version, setting("SHARDLOCK_DOUBLE_CUDA", 12_000) as c_int)
    }

    fn cuGetErrorString(code: c_int, text: *mut *const c_char) {
        let known = match code {
            INVALID_VALUE => c"invalid argument",
            OUT_OF_MEMORY => c"out of memory",
            NO_DEVICE => c"there is no GPU",
            INVALID_CONTEXT => c"wrong context, or none",
            INVALID_HANDLE => c"invalid handle",
            ILLEGAL_ADDRESS => c"illegal memory access",
            UNKNOWN => c"injected failure",
            _ => return put(text, std::ptr::null()).and(Err(INVALID_VALUE)),
        };
        put(text, known.as_ptr())
    }

    fn cuDeviceGetCount(count: *mut c_int) {
        put(count, CARDS.get().ok_or(NOT_INITIALIZED)?.len() as c_int)
    }

    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        card(ordinal).and_then(|_| put(device, ordinal))
    }

    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) {
        let text = c"Double".to_bytes_with_nul();
        card(device).and(ensure(len as usize >= text.len(), INVALID_VALUE))?;
        name.copy_from(text.as_ptr().cast(), text.len());
        Ok(())
    }

    // No machine has this PCI domain, so the GPU is on no NUMA node.
    fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) {
        let text = format!("FFFE:{:02X}:00.0\0", card(device)?.physical);
        ensure(len as usize >= text.len(), INVALID_VALUE)?;
        id.copy_from(text.as_ptr().cast(), text.len());
        Ok(())
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) {
        const UNIFIED_ADDRESSING: c_uint = 41;
        const COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
        const VIRTUAL_MEMORY_MANAGEMENT: c_uint = 102;
        card(device)?;
        match attribute {
            UNIFIED_ADDRESSING | VIRTUAL_MEMORY_MANAGEMENT => put(value, 1),
            COMPUTE_CAPABILITY_MAJOR => put(value, 9),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) {
        if card(device)?.retained.fetch_add(1, SeqCst) == 0 {
            control::adjust("contexts made", 1);
            clock::spend(CONTEXT_CREATION);
        }
        put(context, device as usize + 1)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let card = card(device)?;
        let before = card.retained.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1));
        if before.map_err(|_| INVALID_CONTEXT)? == 1 {
            card.resets.fetch_add(1, SeqCst);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, is_active: *mut c_int) {
        put(flags, 0)?;
        put(is_active, c_int::from(card(device)?.retained.load(SeqCst) > 0))
    }

    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) {
        current().and(put(least, 0)).and(put(greatest, -5))
    }

    fn cuCtxGetCurrent(context: *mut usize) {
        put(context, CONTEXTS.with_borrow(|stack| stack.last().map_or(0, |card| card.ordinal + 1)))
    }

    fn cuCtxSetCurrent(context: usize) {
        let card = (context != 0).then(|| owner(context)).transpose()?;
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(card);
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        let card = owner(context)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(card));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: *mut usize) {
        put(context, CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?.ordinal + 1)
    }
}

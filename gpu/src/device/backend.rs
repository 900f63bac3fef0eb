//! What a backend implements. Only a [`Card`](super::Card) calls it, with arguments it has checked.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shardlock_core::Bytes;

use super::{Result, Rows, Stream};

/// Memory, a few ordered queues of work, and events between them.
///
/// # Safety
///
/// The safety of a `Card` rests on these promises:
/// - Addresses that are handed out are distinct and stay valid until they are handed back. Devices
///   with the same [`Description::backend`] and [`Description::ordinal`] share an address space.
/// - Work on a stream runs in order, touches only the bytes that it names, and honours waits.
/// - Once a call that blocks has returned, **even with an error**, the work that it waited for
///   touches memory no more.
pub unsafe trait Device: Send + Sync {
    /// What this device is.
    fn describe(&self) -> Description;

    /// The memory that the driver has free for all processes, where there is a driver.
    fn driver_free(&self) -> Result<Option<Bytes>>;

    /// Sets aside `len` bytes of addresses, a positive multiple of the granule, with no memory.
    fn reserve(&self, len: u64) -> Result<u64>;

    /// Puts memory with undefined contents behind a reservation, or behind a piece of one.
    ///
    /// # Safety
    /// The range is whole granules of one reservation, and none of it is mapped. Each call for a
    /// reservation cuts it in the same places.
    unsafe fn map(&self, address: u64, len: u64) -> Result<()>;

    /// Returns the memory of a mapping to the system. On an error it stays mapped.
    ///
    /// # Safety
    /// The range is that of one call of [`map`](Self::map), and no work uses it.
    unsafe fn unmap(&self, address: u64, len: u64) -> Result<()>;

    /// Allocates `len` bytes of page-locked host memory, at least one, aligned for any element.
    fn pin(&self, len: u64) -> Result<u64>;

    /// Gives back pinned memory, or a reservation that may still be `mapped` as one piece.
    ///
    /// # Safety
    /// The range is one whole allocation of that kind, which nothing uses now or later.
    unsafe fn free(&self, allocation: Address, len: u64, mapped: bool);

    /// Queues `op`. After an error, any part of it may have been queued.
    ///
    /// # Safety
    /// Until it has run, the memory that it names stays valid and is aligned to its elements, and
    /// what it writes overlaps nothing that it or any unordered work uses. No length is zero.
    unsafe fn submit(&self, stream: OwnStream, op: &Op<'_>) -> Result<()>;

    /// Blocks, and adds the square of element `i` of each input in turn to `lanes[i % LANES]`.
    /// `lanes` starts as zeros, and is as long as the longest input or `LANES`.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit); the inputs are on the GPU; one call runs at a time.
    unsafe fn sum_squares(&self, stream: Stream, of: &[Array], lanes: &mut [f64]) -> Result<()>;

    /// Marks the work queued on `queue` so far.
    ///
    /// # Safety
    /// A foreign queue is a live stream of this device.
    unsafe fn record(&self, queue: Queue) -> Result<Marker>;

    /// Holds back later work on `queue` until `marker` is reached.
    ///
    /// # Safety
    /// As for [`record`](Self::record) and [`reached`](Self::reached).
    unsafe fn wait(&self, queue: Queue, marker: Marker) -> Result<()>;

    /// Whether `marker` has been reached; with `block`, returns only once it has.
    ///
    /// # Safety
    /// The marker came from this device and is not forgotten.
    unsafe fn reached(&self, marker: Marker, block: bool) -> Result<bool>;

    /// Frees `marker`. Waits that are already queued still hold.
    ///
    /// # Safety
    /// As for [`reached`](Self::reached).
    unsafe fn forget(&self, marker: Marker);

    /// Blocks until `stream` has run all its work.
    fn synchronize(&self, stream: OwnStream) -> Result<()>;

    /// How long an idle device takes from the start of `work` to the end of all that it queues.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work()?;
        for stream in OwnStream::ALL {
            self.synchronize(stream)?;
        }
        Ok(start.elapsed())
    }

    /// The driver's handle of `stream`, for libraries that queue work themselves.
    fn native_stream(&self, stream: Stream) -> u64;
}

/// The number of running sums in a sum of squares. It fixes the order of additions everywhere.
pub(crate) const LANES: usize = 1 << 16;

/// Which implementation runs the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// An NVIDIA GPU.
    Cuda,
    /// RAM and the CPU.
    Host,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// Its implementation.
    pub backend: Backend,
    /// Its index among the GPUs that this process sees.
    pub ordinal: usize,
    /// Its name, for reports.
    pub name: String,
    /// GPU memory is taken in multiples of this.
    pub granule: Bytes,
    /// All the memory of a real GPU.
    pub memory: Option<Bytes>,
}

/// Where bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// On the GPU.
    Card,
    /// On the host, where the GPU can reach them.
    Pinned,
    /// On the host, where it cannot.
    Pageable,
}

/// An unchecked pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// What it points into.
    pub memory: Memory,
    /// Its value.
    pub at: u64,
}

/// A dtype that kernels understand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Float {
    /// The bytes in one element.
    pub const fn size(self) -> u64 {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}

/// Unchecked contiguous elements.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    /// The address of the first.
    pub at: u64,
    /// Their type.
    pub float: Float,
    /// How many there are.
    pub count: u64,
}

/// An unchecked [`Piece`](super::Piece).
#[derive(Clone, Copy, Debug)]
pub struct RawPiece {
    /// The first element read, and its type.
    pub from: (Address, Float),
    /// The first element written, and its type.
    pub to: (Address, Float),
    /// The shape of both.
    pub rows: Rows,
}

impl RawPiece {
    /// The same work as pieces of at most `elements_max`.
    pub(super) fn tiles(self, elements_max: u64) -> impl Iterator<Item = Self> {
        let Self { from, to, rows } = self;
        cuts(rows.count, (elements_max / rows.len).max(1)).flat_map(move |band| {
            cuts(rows.len, elements_max).map(move |columns| {
                let corner = |(address, float): (Address, Float), pitch: u64| {
                    let at = address.at + (band.start * pitch + columns.start) * float.size();
                    (Address { at, ..address }, float)
                };
                let count = band.end - band.start;
                let len = columns.end - columns.start;
                let from = corner(from, rows.from_pitch);
                let to = corner(to, rows.to_pitch);
                Self { from, to, rows: Rows { count, len, ..rows } }
            })
        })
    }
}

/// `0..len` in consecutive ranges of at most `step`.
pub(super) fn cuts(len: u64, step: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len).step_by(step as usize).map(move |start| start..len.min(start + step))
}

/// One piece of work on a stream.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Op<'a> {
    /// Copies `len` bytes.
    Copy { from: Address, to: Address, len: u64 },
    /// Clears `len` bytes of GPU memory.
    Zero { at: u64, len: u64 },
    /// `to = from`, or `to += scale * from` where there is a scale, for every piece.
    Convert { pieces: &'a [RawPiece], scale: Option<f32> },
    /// Updates `params` and the moments `mean` and `variance` from `grads`, all on the GPU.
    AdamW { params: Array, grads: u64, mean: u64, variance: u64, factors: AdamWFactors },
    /// Adds a product of two matrices to a third, all on the GPU.
    AddProduct(RawProduct),
}

/// `to += scale * left * right`, where `left` is `rows` by `depth` and `right` is `depth` by
/// `columns`. Every backend sums over the depth in order, in `f32` and unfused, and rounds once.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the formula defines them")]
pub struct RawProduct {
    /// The address of `rows` by `columns` contiguous elements.
    pub to: u64,
    pub left: RawMatrix,
    pub right: RawMatrix,
    pub rows: u64,
    pub columns: u64,
    pub depth: u64,
    /// The type of all three matrices.
    pub float: Float,
    pub scale: f32,
}

/// An unchecked matrix.
#[derive(Clone, Copy, Debug)]
pub struct RawMatrix {
    /// The address of its first element.
    pub at: u64,
    /// The elements from one row to the next, and from one column to the next.
    pub steps: [u64; 2],
}

/// One AdamW step as the `f32` factors that every backend applies in this order, unfused:
///
/// ```text
/// g = grad * grad_scale
/// m = m + (g - m) * mean_rate
/// v = v * beta2 + g * variance_rate * g
/// p = p * decay - step_size * m / (sqrt(v) * variance_correction + eps)
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the formula defines them")]
pub struct AdamWFactors {
    pub grad_scale: f32,
    pub mean_rate: f32,
    pub beta2: f32,
    pub variance_rate: f32,
    pub decay: f32,
    pub step_size: f32,
    pub variance_correction: f32,
    pub eps: f32,
}

/// One of a device's streams: the three that anyone may use, and two for moves in the background.
///
/// A move takes up to seconds, and would hold up whatever came after it on a shared stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnStream {
    /// [`Stream::Compute`].
    Compute,
    /// [`Stream::Upload`].
    Upload,
    /// [`Stream::Download`].
    Download,
    /// Uploads in the background.
    Onload,
    /// Downloads in the background.
    Offload,
}

impl OwnStream {
    /// Every stream.
    pub const ALL: [Self; 5] =
        [Self::Compute, Self::Upload, Self::Download, Self::Onload, Self::Offload];

    /// The stream that messages name it by.
    pub(super) fn shown(self) -> Stream {
        match self {
            Self::Compute => Stream::Compute,
            Self::Upload | Self::Onload => Stream::Upload,
            Self::Download | Self::Offload => Stream::Download,
        }
    }
}

impl From<Stream> for OwnStream {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Compute => Self::Compute,
            Stream::Upload => Self::Upload,
            Stream::Download => Self::Download,
        }
    }
}

/// A stream of the device's, or of the embedder's.
#[derive(Clone, Copy, Debug)]
pub enum Queue {
    /// One of the device's.
    Own(OwnStream),
    /// A driver handle.
    Foreign(u64),
}

/// A device's handle on a point in a queue.
#[derive(Clone, Copy, Debug)]
pub struct Marker(pub u64);

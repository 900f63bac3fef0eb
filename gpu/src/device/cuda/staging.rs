//! Pieces with a host slice on one side. Kernels cannot reach pageable memory, so the source
//! is packed into a pinned buffer a tile at a time, and converted from there.
#![allow(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Device::submit`")]

use super::CudaDevice;
use crate::device::backend::{Address, Memory, Op, OwnStream, RawPiece};
use crate::device::{Device, Result, Rows, lock};

pub(super) const STAGING_BYTES: u64 = 4 << 20;

pub(super) fn is_reachable(piece: &RawPiece) -> bool {
    piece.from.0.memory != Memory::Pageable && piece.to.0.memory != Memory::Pageable
}

impl CudaDevice {
    /// Runs a piece that is not reachable, and blocks until it is done.
    pub(super) unsafe fn convert_staged(
        &self,
        stream: OwnStream,
        piece: RawPiece,
        scale: Option<f32>,
    ) -> Result<()> {
        let on_cpu =
            |piece, scale| self.host.submit(stream, &Op::Convert { pieces: &[piece], scale });
        let on_card = |piece, scale| {
            let queued = self.kernels.convert(self.stream(stream), &[piece], scale);
            queued.and(self.synchronize(stream))
        };
        let [reads_slice, writes_slice] =
            [piece.from, piece.to].map(|(address, _)| address.memory == Memory::Pageable);
        if reads_slice && writes_slice {
            return on_cpu(piece, scale);
        }
        let held = lock(&self.staging);
        let staging = Address { memory: Memory::Pinned, at: *held };
        piece.tiles(STAGING_BYTES / 4).try_for_each(|RawPiece { from, to, rows }| {
            let packed = (staging, from.1);
            let pack = RawPiece { from, to: packed, rows: Rows { to_pitch: rows.len, ..rows } };
            let unpack = RawPiece { from: packed, to, rows: Rows { from_pitch: rows.len, ..rows } };
            if reads_slice {
                on_cpu(pack, None).and_then(|()| on_card(unpack, scale))
            } else {
                on_card(pack, None).and_then(|()| on_cpu(unpack, scale))
            }
        })
    }
}

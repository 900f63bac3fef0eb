//! Copies and fills.

use std::slice;

use crate::cards::current;
use crate::clock::{Engine, Timing, rate};
use crate::memory::{Place, is_left_out, reach, touch};
use crate::races::Access;
use crate::{INVALID_VALUE, control, ensure, streams};

fn timing(from: Place, to: Place, len: usize) -> Timing {
    let is_pageable = from == Place::Pageable || to == Place::Pageable;
    let link = if is_pageable { rate::PAGEABLE_COPY } else { rate::PINNED_COPY };
    match (from, to) {
        (Place::Gpu, Place::Gpu) => Timing::transfer(Engine::Memory, 2 * len, rate::GPU_MEMORY),
        (_, Place::Gpu) => Timing::transfer(Engine::Upload, len, link),
        _ => Timing::transfer(Engine::Download, len, link),
    }
}

exports! {
    // With pageable memory it is not asynchronous. An upload waits for the stream and reads its
    // source, and may return before the bytes have arrived. A download returns when it is done.
    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) {
let card = current()?;
let stream = streams::find(stream)?;
        let source = touch(card, from, len).map_err(|_| INVALID_VALUE)?;
        let target = touch(card, to, len).map_err(|_| INVALID_VALUE)?;
        ensure(to.abs_diff(from) >= len, INVALID_VALUE)?;
        ensure(to != 0 && from != 0, INVALID_VALUE)?;
        let mut accesses = vec![Access::new(to, len, true)];
        let mut staged = None;
        if source == Place::Pageable {
            stream.end().block()?;
            staged = Some(slice::from_raw_parts(from as *const u8, len).to_vec());
        } else {
            accesses.push(Access::new(from, len, false));
        }
        stream.push(timing(source, target, len), &accesses, move |card| {
            let from = match &staged {
                Some(bytes) => bytes.as_ptr(),
                None => reach(card, from, len).map(|()| from as *const u8)?,
            };
            touch(card, to, len)?;
            if !is_left_out(len) {
                (to as *mut u8).copy_from_nonoverlapping(from, len);
            }
            control::adjust("copied", len as i64);
            Ok(true)
        });
        if target == Place::Pageable { stream.end().block() } else { Ok(()) }
    }

    fn cuMemsetD8Async(at: usize, byte: u8, len: usize, stream: usize) {
        reach(current()?, at, len).map_err(|_| INVALID_VALUE)?;
        let timing = Timing::transfer(Engine::Memory, len, rate::GPU_MEMORY);
        streams::find(stream)?.push(timing, &[Access::new(at, len, true)], move |card| {
            reach(card, at, len)?;
            (at as *mut u8).write_bytes(byte, len);
            Ok(true)
        });
        Ok(())
    }
}

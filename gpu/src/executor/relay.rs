//! Brings every rank's rows to where they are wanted, through two bounded buckets.
//!
//! Sharding, gathering and syncing all work this way. A bucket is the same range of offsets on
//! every rank, one chunk each.

use std::ops::Range;

use shardlock_model::layout::{Layout, buckets};
use shardlock_model::{Dtype, Slice};

use super::delta::Delta;
use super::link::{CopyBatch, Link, Region, Typed, halves};
use super::peers::{Group, Peers};
use super::pipeline::{self, Stages};
use super::store::PartCopy;
use crate::collectives::Call;
use crate::device::{Rows, Span, Stream};
use crate::error::{Result, invalid};

/// Where a slice of one tensor lies.
pub(super) struct TensorBlock<'a> {
    pub place: Typed<'a>,
    pub slice: Slice,
}

/// The block of each tensor, by its index in the layout that is sent.
pub(super) type TensorBlocks<'b, 'a> = &'b dyn Fn(usize) -> Result<TensorBlock<'a>>;

impl<'a> PartCopy<'a> {
    pub(super) fn block(self, tensor: usize) -> Result<TensorBlock<'a>> {
        let dtype = self.layout.dtype();
        let region = self.region.elements(self.layout.span(tensor..tensor + 1), dtype)?;
        Ok(TensorBlock { place: (region, dtype), slice: self.layout.slice(tensor, self.rank) })
    }
}

/// A range of offsets of some consecutive ranks, one chunk after another.
pub(super) struct Bucket<'b, 'a> {
    pub layout: &'b Layout,
    pub ranks: Range<u32>,
    pub offsets: Range<u64>,
    pub place: Typed<'a>,
}

impl<'b, 'a> Bucket<'b, 'a> {
    /// `offsets` of a layout with one shard, where they lie: in `rows`.
    pub(super) fn in_place(layout: &'b Layout, offsets: Range<u64>, rows: Region<'a>) -> Self {
        Self { layout, ranks: 0..1, offsets, place: (rows, layout.dtype()) }
    }

    /// The conversions that fill it from `blocks`. They leave its padding as it is.
    pub(super) fn pack(&self, blocks: TensorBlocks<'_, 'a>) -> Result<CopyBatch<'a>> {
        self.pair(blocks, |batch, ours, theirs, rows| {
            let rows = Rows { from_pitch: rows.to_pitch, to_pitch: rows.from_pitch, ..rows };
            batch.add_rows(theirs, ours, rows)
        })
    }

    /// The conversions that give `blocks` whatever it has of them.
    pub(super) fn unpack(&self, blocks: TensorBlocks<'_, 'a>) -> Result<CopyBatch<'a>> {
        self.pair(blocks, CopyBatch::add_rows)
    }

    pub(super) fn chunk(&self, rank: u32) -> Result<Region<'a>> {
        let index = u64::from(rank - self.ranks.start);
        let length = self.length();
        self.place.0.elements(index * length..(index + 1) * length, self.place.1)
    }

    pub(super) fn has_padding(&self) -> bool {
        // Only later ranks lack rows.
        let runs = self.layout.runs(self.ranks.end - 1, self.offsets.clone());
        runs.map(|run| run.length()).sum::<u64>() < self.length()
    }

    fn length(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    fn pair(
        &self,
        blocks: TensorBlocks<'_, 'a>,
        add: impl Fn(&mut CopyBatch<'a>, Typed<'a>, Typed<'a>, Rows) -> Result<()>,
    ) -> Result<CopyBatch<'a>> {
        let skip = |(region, dtype): Typed<'a>, elements: u64| -> Result<Typed<'a>> {
            Ok((region.bytes(dtype.bytes(elements).0..region.len())?, dtype))
        };
        let mut batch = CopyBatch::default();
        for rank in self.ranks.clone() {
            let chunk = (self.chunk(rank)?, self.place.1);
            for run in self.layout.runs(rank, self.offsets.clone()) {
                let TensorBlock { place, slice } = blocks(run.tensor)?;
                let columns = self.layout.tensors()[run.tensor].columns();
                for common in run.within(&slice, columns) {
                    let ours = skip(chunk, run.at - self.offsets.start + common.in_run)?;
                    let count = common.rows;
                    let len = common.length;
                    let rows = Rows { count, len, from_pitch: columns, to_pitch: len };
                    add(&mut batch, ours, skip(place, common.in_slice)?, rows)?;
                }
            }
        }
        Ok(batch)
    }
}

/// What a rank puts into the buckets.
#[derive(Clone, Copy)]
pub(super) enum Supply<'a> {
    /// Its own rows, from a region that starts at offset `start` of the layout.
    Rows { region: Region<'a>, start: u64 },
    /// Its own rows, out of a whole copy.
    Whole(PartCopy<'a>),
    /// Everyone's rows, if it is the one rank that has a whole copy.
    First(Option<PartCopy<'a>>),
    /// Nothing: it is in another pool.
    Nothing,
}

/// One rank's view of a transfer.
pub(super) struct Relay<'b, 'a> {
    /// The shards that are sent, and this rank's index among them.
    pub layout: &'a Layout,
    pub rank: u32,
    pub supply: Supply<'a>,
    /// The ranks that hold those shards.
    pub holders: Group,
    /// Each rank wants only its own rows.
    pub keeps_rows: bool,
    /// A group that the full buckets then go to, and the rank in it that has them.
    pub bridge: Option<(Group, usize)>,
    /// The type in the buckets.
    pub dtype: Dtype,
    pub scratch: Span<'a>,
    /// The bytes for each offset that are set aside beside a bucket, for rows from the host that
    /// have to be cast. A copy engine brings them there, and a kernel then casts them.
    pub landing: u64,
    /// What an adapter adds to the rows in the buckets, which then have the layout's dtype.
    pub merged_in: Option<&'b Delta<'a>>,
    /// Where this rank wants what arrives.
    pub targets: Option<TensorBlocks<'b, 'a>>,
}

impl<'a> Relay<'_, 'a> {
    /// Sends `offsets` of every shard.
    pub(super) fn run(&self, link: &Link, peers: &mut Peers, offsets: Range<u64>) -> Result<()> {
        if let (Some(whole), Some(targets)) = (self.ready_bucket(&offsets)?, self.targets) {
            return link.convert(Stream::Compute, &whole.unpack(targets)?);
        }
        let slots = cut(self.layout, offsets, self.scratch, self.dtype, self.landing)?;
        pipeline::run(self, &slots, link, peers)
    }

    /// The only shard as one bucket, if it is on the GPU and no other pool wants it.
    fn ready_bucket(&self, offsets: &Range<u64>) -> Result<Option<Bucket<'a, 'a>>> {
        let is_alone = self.layout.partition().ranks() == 1 && self.bridge.is_none();
        let is_unchanged = self.merged_in.is_none();
        match self.supply {
            Supply::Rows { region, start } if is_alone && is_unchanged && !region.is_host() => {
                let within = offsets.start - start..offsets.end - start;
                let rows = region.elements(within, self.layout.dtype())?;
                Ok(Some(Bucket::in_place(self.layout, offsets.clone(), rows)))
            }
            _ => Ok(None),
        }
    }

    /// The conversions that put this rank's supply into `share`, which is its part of a bucket.
    fn filling(&self, share: &Bucket<'_, 'a>) -> Result<CopyBatch<'a>> {
        let mut batch = CopyBatch::default();
        match self.supply {
            Supply::Rows { region, start } => {
                let stored = self.layout.dtype();
                let Range { start: first, end } = &share.offsets;
                let rows = region.elements(first - start..end - start, stored)?;
                batch.add((rows, stored), share.place)?;
            }
            Supply::Whole(whole) | Supply::First(Some(whole)) => {
                batch = share.pack(&|tensor| whole.block(tensor))?;
            }
            Supply::First(None) | Supply::Nothing => {}
        }
        Ok(batch)
    }

    fn merge_into(&self, link: &Link, share: &Bucket<'_, 'a>) -> Result<()> {
        let Some(delta) = self.merged_in else { return Ok(()) };
        for rank in share.ranks.clone() {
            let chunk = share.chunk(rank)?.on_card()?;
            let offsets = share.offsets.clone();
            delta.add_to(&link.card, self.filler(), (self.layout, rank), offsets, chunk)?;
        }
        Ok(())
    }
}

impl<'a> Stages<'a> for Relay<'_, 'a> {
    type Bucket = Slot<'a>;

    fn filler(&self) -> Stream {
        let is_from_host = match self.supply {
            Supply::Rows { region, .. } => region.is_host(),
            Supply::Whole(_) | Supply::First(Some(_)) => true,
            Supply::First(None) | Supply::Nothing => false,
        };
        if is_from_host { Stream::Upload } else { Stream::Compute }
    }

    fn fill(&self, link: &Link, Slot { bucket, landing }: &Slot<'a>) -> Result<()> {
        let (ranks, place) = match self.supply {
            Supply::First(None) | Supply::Nothing => return Ok(()),
            Supply::First(Some(_)) => (bucket.ranks.clone(), bucket.place),
            _ => (self.rank..self.rank + 1, (bucket.chunk(self.rank)?, self.dtype)),
        };
        let share = Bucket { layout: self.layout, ranks, offsets: bucket.offsets.clone(), place };
        if landing.is_empty() {
            link.convert(self.filler(), &self.filling(&share)?)?;
            return self.merge_into(link, &share);
        }
        let landed = Bucket { place: ((*landing).into(), self.layout.dtype()), ..share };
        link.convert(self.filler(), &self.filling(&landed)?)?;
        let mut cast = CopyBatch::default();
        cast.add(landed.place, place)?;
        link.convert(self.filler(), &cast)
    }

    fn exchanges(&self, Slot { bucket, .. }: &Slot<'a>) -> Result<Vec<(Group, Call, Span<'a>)>> {
        let span = bucket.place.0.on_card()?;
        let mut exchanges = Vec::new();
        match self.supply {
            Supply::First(_) => exchanges.push((self.holders, Call::Broadcast { root: 0 }, span)),
            _ if self.keeps_rows => {}
            _ => exchanges.push((self.holders, Call::AllGather, span)),
        }
        exchanges
            .extend(self.bridge.map(|(bridge, root)| (bridge, Call::Broadcast { root }, span)));
        Ok(exchanges)
    }

    fn drain(&self, link: &Link, Slot { bucket, .. }: &Slot<'a>) -> Result<()> {
        let Some(targets) = self.targets else { return Ok(()) };
        link.convert(Stream::Compute, &bucket.unpack(targets)?)
    }
}

/// A bucket in one half of a scratch buffer, and the room beside it.
pub(super) struct Slot<'a> {
    pub bucket: Bucket<'a, 'a>,
    pub landing: Span<'a>,
}

/// `offsets` of all shards as buckets, which take turns in the halves of `scratch`. Each has
/// `landing` bytes beside it for every offset.
pub(super) fn cut<'a>(
    layout: &'a Layout,
    offsets: Range<u64>,
    scratch: Span<'a>,
    dtype: Dtype,
    landing: u64,
) -> Result<Vec<Slot<'a>>> {
    let halves = halves(scratch)?;
    let shards = layout.partition().ranks();
    let offset_bytes = dtype.width() * u64::from(shards);
    let mut room = halves[0].len() / (offset_bytes + landing);
    // Eight offsets keep chunks aligned for the kernels' widest loads, and two a landing's elements.
    if room >= 8 {
        room -= room % 8;
    } else if landing > 0 {
        room -= room % 2;
    }
    if room == 0 && !offsets.is_empty() {
        return invalid(format!(
            "the bucket has no room for one element from each of {shards} ranks"
        ));
    }
    let place = |(offsets, half): (Range<u64>, &Span<'a>)| {
        let length = offsets.end - offsets.start;
        let middle = room * offset_bytes;
        let place = (half.span(0..length * offset_bytes)?.into(), dtype);
        let landing = half.span(middle..middle + length * landing)?;
        Ok(Slot { bucket: Bucket { layout, ranks: 0..shards, offsets, place }, landing })
    };
    buckets(offsets, room).zip(halves.iter().cycle()).map(place).collect()
}

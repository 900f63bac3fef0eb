//! Sums one unit's gradients over the ranks, and adds each rank's rows to those that it has.

use std::ops::Range;

use shardlock_model::Dtype;

use super::link::{Link, Region};
use super::peers::{Group, Peers};
use super::pipeline::{self, Stages};
use super::relay::{Bucket, Slot, TensorBlocks, cut};
use super::store::PartCopy;
use super::topology::Mesh;
use crate::collectives::Call;
use crate::device::{Piece, Span, Stream};
use crate::error::Result;

pub(super) struct Reduction<'b, 'a> {
    /// This rank's gradients so far, in fp32.
    pub sums: PartCopy<'a>,
    /// Whether the unit's hold nothing yet.
    pub is_new: bool,
    /// The trainer's gradients.
    pub terms: TensorBlocks<'b, 'a>,
    /// Takes a sum over ranks to what is added.
    pub scale: f32,
    pub mesh: Mesh,
}

impl<'a> Reduction<'_, 'a> {
    pub(super) fn run(
        &self,
        link: &Link,
        peers: &mut Peers,
        offsets: Range<u64>,
        scratch: Span<'a>,
    ) -> Result<()> {
        let PartCopy { layout, region, .. } = self.sums;
        if [self.mesh.shards, self.mesh.replicas] == [Group::ALONE; 2] && !region.is_host() {
            // With no other rank to add, the trainer's buffers need no bucket.
            let sums = region.elements(offsets.clone(), Dtype::F32)?;
            if self.is_new {
                link.zero(sums)?;
            }
            let sums = Bucket::in_place(layout, offsets, sums);
            return link.accumulate(&sums.pack(self.terms)?, self.scale);
        }
        let landing = if region.is_host() { Dtype::F32.width() } else { 0 };
        pipeline::run(self, &cut(layout, offsets, scratch, Dtype::F32, landing)?, link, peers)
    }
}

impl<'a> Stages<'a> for Reduction<'_, 'a> {
    type Bucket = Slot<'a>;

    fn filler(&self) -> Stream {
        Stream::Compute
    }

    fn fill(&self, link: &Link, Slot { bucket, .. }: &Slot<'a>) -> Result<()> {
        if bucket.has_padding() {
            link.zero(bucket.place.0)?;
        }
        link.convert(Stream::Compute, &bucket.pack(self.terms)?)
    }

    fn exchanges(&self, Slot { bucket, .. }: &Slot<'a>) -> Result<Vec<(Group, Call, Span<'a>)>> {
        Ok(vec![
            (self.mesh.shards, Call::ReduceScatter, bucket.place.0.on_card()?),
            (self.mesh.replicas, Call::AllReduce, bucket.chunk(self.sums.rank)?.on_card()?),
        ])
    }

    /// Sums that are streamed come to the landing, and go back from there.
    fn drain(&self, link: &Link, Slot { bucket, landing }: &Slot<'a>) -> Result<()> {
        let term = bucket.chunk(self.sums.rank)?.on_card()?;
        let sums = self.sums.region.elements(bucket.offsets.clone(), Dtype::F32)?;
        let on_card = if sums.is_host() { *landing } else { sums.on_card()? };
        if self.is_new {
            link.zero(on_card.into())?;
        } else if sums.is_host() {
            link.copy(Stream::Compute, sums, on_card.into())?;
        }
        let piece = Piece::new(term.floats(Dtype::F32), on_card.floats(Dtype::F32));
        link.card.accumulate(Stream::Compute, &[piece], self.scale)?;
        if sums.is_host() {
            link.copy(Stream::Compute, Region::Card(on_card), sums)?;
        }
        Ok(())
    }
}

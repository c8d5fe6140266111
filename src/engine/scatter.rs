//! Puts the bytes of a chunk into the buffers that want them.

use std::collections::HashMap;
use std::ops::Range;

use crate::array::cast;
use crate::array::dtype::DType;
use crate::array::raw::{self, RawBytesMut};
use crate::array::region::Region;
use crate::array::strided::{self, Placement};
use crate::array::target::Target;
use crate::store::PAGE_BYTES;

/// The buffers that one array is restored into.
///
/// Each element of a buffer comes from one position of one chunk, or lies outside the saved array.
/// So threads that handle different positions never write the same bytes.
pub struct Destination<'a> {
    saved: Region,
    from: DType,
    to: DType,
    /// Each distinct region, with the buffers of its replicas.
    shards: Vec<(Region, Vec<RawBytesMut<'a>>)>,
    is_plain_copy: bool,
}

impl<'a> Destination<'a> {
    pub fn new(target: &'a mut Target<'_>, saved_shape: &[usize], from: DType) -> Self {
        let holds_bools = target.parts.iter().any(|(_, buffer)| buffer.holds_bools);
        let (mut shards, mut positions) = (Vec::new(), HashMap::new());
        for (region, buffer) in &mut target.parts {
            let position = *positions.entry(&*region).or_insert_with(|| {
                shards.push((region.clone(), Vec::new()));
                shards.len() - 1
            });
            shards[position].1.push(RawBytesMut::new(buffer.bytes));
        }
        Self {
            saved: Region::whole(saved_shape),
            from,
            to: target.dtype,
            shards,
            is_plain_copy: from == target.dtype && !holds_bools,
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.shards.iter().map(|(region, _)| region)
    }

    /// Fills with zeros what lies outside the saved array.
    pub fn zero_growth(&mut self) {
        let size = self.to.size();
        for (region, buffers) in &self.shards {
            for part in region.outside(&self.saved) {
                let place = Placement::inside(&part, region);
                strided::for_each_run(&part.shape(), &place, &place, |run| {
                    for buffer in buffers {
                        // SAFETY: `self` is borrowed exclusively, and has the only use of the
                        // buffer.
                        unsafe { buffer.get(run.to * size, run.len * size) }.fill(0);
                    }
                });
            }
        }
    }

    /// Copies or casts `bytes`, which lie at `offset` of `chunk`, into the `shards` that want them.
    ///
    /// # Safety
    ///
    /// No other call, here or to [`direct`](Self::direct), is for the same bytes of the same chunk.
    pub unsafe fn scatter(
        &self,
        chunk: &Region,
        shards: &[usize],
        offset: usize,
        mut bytes: &[u8],
    ) {
        let (from_size, to_size) = (self.from.size(), self.to.size());
        for part in chunk.cut(offset / from_size..(offset + bytes.len()) / from_size) {
            let source;
            (source, bytes) = bytes.split_at(part.len() * from_size);
            let Some(saved) = part.intersect(&self.saved) else {
                continue;
            };
            for (region, buffers) in shards.iter().map(|&shard| &self.shards[shard]) {
                let Some(common) = saved.intersect(region) else {
                    continue;
                };
                let (from, to) = (
                    Placement::inside(&common, &part),
                    Placement::inside(&common, region),
                );
                strided::for_each_run(&common.shape(), &from, &to, |run| {
                    let input = &source[run.from * from_size..][..run.len * from_size];
                    for buffer in buffers {
                        // SAFETY: these elements come from these bytes alone, which the caller has.
                        let output = unsafe { buffer.get(run.to * to_size, run.len * to_size) };
                        if self.is_plain_copy {
                            raw::copy_streaming(input, output);
                        } else {
                            cast::convert(self.from, input, self.to, output);
                        }
                    }
                });
            }
        }
        raw::finish_streaming();
    }

    /// Page-aligned memory that the first whole pages of these bytes of a raw chunk can be read
    /// straight into. It is empty unless they go to one place, in a row and unchanged.
    ///
    /// # Safety
    ///
    /// As for [`scatter`](Self::scatter), for the bytes that the result covers.
    pub unsafe fn direct(
        &self,
        chunk: &Region,
        shards: &[usize],
        bytes: &Range<usize>,
    ) -> &'a mut [u8] {
        let size = self.from.size();
        if let &[shard] = shards
            && let (region, buffers) = &self.shards[shard]
            && let [buffer] = buffers.as_slice()
            && self.is_plain_copy
            && let Some(common) = (chunk.intersect(region)).and_then(|c| c.intersect(&self.saved))
            && let (from, to) = (chunk.span_of(&common), region.span_of(&common))
            && (from.len(), to.len()) == (common.len(), common.len())
            && (from.start * size..from.end * size).contains(&bytes.start)
        {
            let len = (bytes.end.min(from.end * size) - bytes.start) / PAGE_BYTES * PAGE_BYTES;
            // SAFETY: these elements come from these bytes alone, which the caller has.
            let place =
                unsafe { buffer.get(to.start * size + bytes.start - from.start * size, len) };
            if place.as_ptr().addr().is_multiple_of(PAGE_BYTES) {
                return place;
            }
        }
        &mut []
    }
}

//! Lets replicas that restore from a bucket read each byte only once between them.
//!
//! Processes are replicas if their targets want the same boxes of the same arrays. Those boxes are
//! laid end to end, and cut into one *share* for each replica. Each restores its share as usual, with
//! its checks and casts, and then copies the other shares out of the other replicas' targets.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Checkpoint;
use super::together::{JobRestore, Replicas};
use crate::array::device::DeviceInfo;
use crate::array::dtype::DType;
use crate::array::raw::RawBytesMut;
use crate::array::region::Region;
use crate::array::sink::Sink;
use crate::array::strided::{self, Placement};
use crate::array::target::{BufferMut, Target, TargetStorage};
use crate::cluster::exchange::Peers;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::format::{checksum, per_process};
use crate::read::RestoreStats;
use crate::runtime::failure::catch_panic;
use crate::runtime::memory::Footprint;
use crate::store::parallel;

/// Below this, connecting to the others takes longer than reading does. It is also the least size of
/// a share, whose ends cost up to a block more.
const MIN_SHARE_BYTES: usize = 32 << 20;
/// How many pieces a process copies from the others at once.
const COPYING_THREADS: usize = 8;

/// A target, and the position of its array in the checkpoint.
pub type Matched<'t, 'a> = (&'t mut Target<'a>, usize);

/// Restores some targets from the store.
pub type Fill<'f> = &'f dyn for<'t, 'a> Fn(Vec<Matched<'t, 'a>>) -> Result<RestoreStats>;

/// One distinct box of a target, with all this process's buffers for it.
struct WantedBox<'t> {
    /// The position of the array in the checkpoint.
    array: usize,
    dtype: DType,
    region: Region,
    buffers: Vec<RawBytesMut<'t>>,
    sinks: Vec<&'t dyn Sink>,
    holds_bools: bool,
    device: Option<DeviceInfo<'t>>,
}

/// A part of a [`WantedBox`], as the sink of a target of its own.
struct Window<'w, 't> {
    wanted: &'w WantedBox<'t>,
    /// The part, in the indices of the array.
    region: Region,
}

impl WantedBox<'_> {
    fn len_bytes(&self) -> usize {
        self.region.len() * self.dtype.size_bytes()
    }

    /// Fills a `part` in every buffer. Its indices are those of the array.
    ///
    /// # Safety
    ///
    /// Nothing else may read or write that part meanwhile.
    unsafe fn write(&self, part: &Region, bytes: &[u8]) -> Result<(), BoxError> {
        let size = self.dtype.size_bytes();
        let shape = part.extents();
        let to = Placement::inside(part, &self.region);
        for buffer in &self.buffers {
            strided::for_each_run(&shape, &Placement::row_major(&shape), &to, |run| {
                // SAFETY: the caller has these elements to itself.
                let out = unsafe { buffer.get(run.to * size, run.len * size) };
                out.copy_from_slice(&bytes[run.from * size..][..out.len()]);
            });
        }
        let inside = part.relative_to(&self.region);
        self.sinks
            .iter()
            .try_for_each(|sink| sink.write_region(&inside, bytes))
    }

    /// Visits the boxes that a range of its bytes fills, each with its range among those bytes.
    fn for_each_part(
        &self,
        bytes: Range<usize>,
        mut visit: impl FnMut(&Region, Range<usize>) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let size = self.dtype.size_bytes();
        let mut start = 0;
        for part in self.region.cut(bytes.start / size..bytes.end / size) {
            visit(&part, start..start + part.len() * size)?;
            start += part.len() * size;
        }
        Ok(())
    }

    /// Reads a range of its bytes that has been restored, and that nothing writes any more.
    fn read(&self, bytes: Range<usize>, out: &mut [u8]) -> Result<(), BoxError> {
        if let Some(buffer) = self.buffers.first() {
            // SAFETY: nothing writes these bytes.
            out.copy_from_slice(unsafe { buffer.get_shared(bytes.start, bytes.len()) });
            return Ok(());
        }
        let source = self.sinks[0]
            .as_source()
            .expect("only such sinks are shared");
        self.for_each_part(bytes, |part, range| {
            source.copy_region(&part.relative_to(&self.region), &mut out[range])
        })
    }
}

impl Sink for Window<'_, '_> {
    fn write_region(&self, region: &Region, bytes: &[u8]) -> Result<(), BoxError> {
        let axes = region.ranges().iter().zip(self.region.ranges());
        let part = Region::new(axes.map(|(own, at)| at.start + own.start..at.start + own.end));
        // SAFETY: a restore hands each element over once, and no two windows overlap.
        unsafe { self.wanted.write(&part, bytes) }
    }
}

/// The wanted boxes laid end to end.
struct Line<'t> {
    boxes: Vec<WantedBox<'t>>,
    /// Where each box ends, in bytes.
    ends: Vec<usize>,
}

impl<'t> Line<'t> {
    fn new(targets: Vec<Matched<'t, '_>>) -> Self {
        let mut boxes = Vec::<WantedBox<'t>>::new();
        for (target, array) in targets {
            let first = boxes.len();
            for (region, buffer) in target.parts.iter_mut().filter(|own| !own.0.is_empty()) {
                let known = boxes[first..].iter().position(|own| own.region == *region);
                let position = known.map_or(boxes.len(), |known| first + known);
                if known.is_none() {
                    boxes.push(WantedBox {
                        array,
                        dtype: target.dtype,
                        region: region.clone(),
                        buffers: Vec::new(),
                        sinks: Vec::new(),
                        holds_bools: false,
                        device: None,
                    });
                }
                let wanted = &mut boxes[position];
                wanted.holds_bools |= buffer.holds_bools;
                wanted.device = wanted.device.or(buffer.device);
                match &mut buffer.storage {
                    TargetStorage::Memory(bytes) => wanted.buffers.push(RawBytesMut::new(bytes)),
                    TargetStorage::Sink(sink) => wanted.sinks.push(*sink),
                }
            }
        }
        let mut end = 0;
        let end_of = |own: &WantedBox<'_>| {
            end += own.len_bytes();
            end
        };
        let ends = boxes.iter().map(end_of).collect();
        Self { boxes, ends }
    }

    /// The last place at or before `offset` where an element begins.
    fn align(&self, offset: usize) -> usize {
        let position = self.ends.partition_point(|&end| end <= offset);
        self.boxes.get(position).map_or(offset, |own| {
            offset - (offset - (self.ends[position] - own.len_bytes())) % own.dtype.size_bytes()
        })
    }

    /// The range of the line that each of the first replicas reads from the store.
    fn shares(&self, replicas: usize) -> Vec<Range<usize>> {
        let len_bytes = self.ends.last().copied().unwrap_or(0);
        let count = (len_bytes / MIN_SHARE_BYTES).clamp(1, replicas);
        let cut = |at: usize| self.align((len_bytes as u128 * at as u128 / count as u128) as usize);
        (0..count).map(|at| cut(at)..cut(at + 1)).collect()
    }

    /// The boxes in a range of the line, each with that range in its own bytes and in the range's.
    fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (&WantedBox<'t>, Range<usize>, Range<usize>)> {
        let first = self.ends.partition_point(|&end| end <= range.start);
        let placed = self.boxes[first..].iter().zip(&self.ends[first..]);
        placed.map_while(move |(own, &end)| {
            let start = end - own.len_bytes();
            let common = start.max(range.start)..end.min(range.end);
            let from = |origin: usize| common.start - origin..common.end - origin;
            (start < range.end).then(|| (own, from(start), from(range.start)))
        })
    }
}

/// Whether replicas can copy this target's elements from each other.
fn can_be_shared(target: &Target<'_>, saved_shape: &[usize]) -> bool {
    let is_readable = |(_, buffer): &(Region, BufferMut<'_>)| match buffer.storage {
        TargetStorage::Memory(_) => true,
        TargetStorage::Sink(sink) => sink.as_source().is_some(),
    };
    target.shape == saved_shape && target.parts.iter().all(is_readable)
}

impl Checkpoint {
    /// Restores `targets` together with this process's replicas if it has any, and else by `fill`
    /// alone.
    pub(super) fn fill_once(
        &self,
        targets: Vec<Matched<'_, '_>>,
        fill: Fill<'_>,
    ) -> Result<RestoreStats> {
        let Some(job) = self
            .job
            .as_ref()
            .filter(|job| job.has_link() && self.is_slow_to_read())
        else {
            return fill(targets);
        };
        let stored = self.manifest.arrays.iter();
        let own_names = stored.filter_map(|info| per_process::split_stored_name(&info.name));
        let differing = BTreeSet::from_iter(own_names.map(|(_, name)| name));
        let (mut shared, mut own): (Vec<_>, _) =
            targets.into_iter().partition(|(target, array)| {
                let info = &self.arrays()[*array];
                can_be_shared(target, &info.shape)
                    && per_process::split_stored_name(&info.name).is_none()
                    && !differing.contains(&*info.name)
            });
        let replicas = match self.fingerprint(&shared) {
            Some(fingerprint) => job.find_replicas(fingerprint)?,
            None => None,
        };
        let Some(replicas) = replicas else {
            shared.append(&mut own);
            shared.sort_by_key(|(_, array)| *array);
            return fill(shared);
        };
        self.fill_with_replicas(job, &replicas, &Line::new(shared), own, fill)
    }

    /// A number that is equal in replicas, or `None` if the targets are too small to be worth it.
    fn fingerprint(&self, targets: &[Matched<'_, '_>]) -> Option<u64> {
        let mut description = self.manifest.attempt.clone();
        let mut len_bytes = 0;
        for (target, array) in targets {
            description += &format!("{:?} {}", self.arrays()[*array].name, target.dtype);
            let mut seen = Vec::new();
            for (region, _) in &target.parts {
                if !seen.contains(&region) {
                    description += &format!("{:?}", region.ranges());
                    len_bytes += region.len() * target.dtype.size_bytes();
                    seen.push(region);
                }
            }
        }
        (len_bytes >= MIN_SHARE_BYTES).then(|| checksum::fingerprint(description.as_bytes()))
    }

    fn fill_with_replicas(
        &self,
        job: &JobRestore,
        replicas: &Replicas,
        line: &Line<'_>,
        own: Vec<Matched<'_, '_>>,
        fill: Fill<'_>,
    ) -> Result<RestoreStats> {
        let shares = line.shares(replicas.processes.len());
        let own_share = shares.get(replicas.own).cloned().unwrap_or_default();
        let filled = catch_panic(|| {
            let stats = self.fill_share(line, own_share, fill)?;
            fill(own).map(|more| stats.followed_by(&more))
        });
        let answer = |_: &str, range: Range<usize>, buffer: &mut [u8]| {
            let read = |(wanted, own, place): (&WantedBox<'_>, _, Range<usize>)| {
                wanted.read(own, &mut buffer[place])
            };
            let read = line.within(range).try_for_each(read);
            read.map_err(|cause| {
                Error::caused(ErrorKind::Sink, "cannot read its target back", cause)
            })
        };
        job.exchange(filled, &answer, |peers| {
            // Each begins with the replica after it, so that none is asked by all at once.
            let others = (1..=shares.len()).map(|turn| (replicas.own + turn) % shares.len());
            let others = others.filter(|&other| other != replicas.own);
            let shares = others.map(|other| (replicas.processes[other], shares[other].clone()));
            self.copy_shares(peers, line, shares)
        })
    }

    /// Restores a range of the line from the store.
    fn fill_share(
        &self,
        line: &Line<'_>,
        share: Range<usize>,
        fill: Fill<'_>,
    ) -> Result<RestoreStats> {
        let mut windows = Vec::new();
        for (wanted, bytes, _) in line.within(share) {
            let size = wanted.dtype.size_bytes();
            let parts = wanted.region.cut(bytes.start / size..bytes.end / size);
            windows.extend(parts.into_iter().map(|region| Window { wanted, region }));
        }
        let is_same = |a: &Window<'_, '_>, b: &Window<'_, '_>| {
            (a.wanted.array, a.wanted.dtype) == (b.wanted.array, b.wanted.dtype)
        };
        let mut targets = Vec::new();
        for of_array in windows.chunk_by(is_same) {
            let WantedBox { array, dtype, .. } = *of_array[0].wanted;
            let parts = of_array.iter().map(|window| {
                let buffer = BufferMut {
                    holds_bools: window.wanted.holds_bools,
                    device: window.wanted.device,
                    ..BufferMut::from_sink(dtype, window)
                };
                (window.region.clone(), buffer)
            });
            let shape = &self.arrays()[array].shape;
            targets.push((Target::from_parts(dtype, shape, parts.collect()), array));
        }
        fill(
            targets
                .iter_mut()
                .map(|(target, array)| (target, *array))
                .collect(),
        )
    }

    /// Copies ranges of the line from the processes that have restored them.
    fn copy_shares(
        &self,
        peers: &Peers,
        line: &Line<'_>,
        shares: impl Iterator<Item = (usize, Range<usize>)>,
    ) -> Result<()> {
        let mut pieces = Vec::new();
        for (process, Range { mut start, end }) in shares {
            while start < end {
                let next = line.align(end.min(start + peers.piece_bytes()));
                pieces.push((process, start..next));
                start = next;
            }
        }
        let budget = self.runtime.memory.operation_budget(usize::MAX);
        let copy = |(process, piece): (usize, Range<usize>)| {
            let mut lease = budget.lease(Footprint::staging(piece.len()), &|| ())?;
            let bytes = lease.staging();
            peers.read(process, "", piece.start, bytes)?;
            let written = line.within(piece).try_for_each(|(wanted, own, place)| {
                // SAFETY: the pieces do not overlap, and the others read only this process's share.
                wanted.for_each_part(own, |part, range| unsafe {
                    wanted.write(part, &bytes[place.clone()][range])
                })
            });
            written.map_err(|cause| Error::caused(ErrorKind::Sink, "its sink failed", cause))
        };
        parallel::map_on(COPYING_THREADS, pieces, copy).map(drop)
    }
}

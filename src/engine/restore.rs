//! The restore pipeline: metadata, then blocks, on the I/O pool and under the budget.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use crossbeam::channel;
use parking_lot::Mutex;

use super::Engine;
use super::failure::{Failure, catch_panic};
use super::memory::{Allowance, Lease, STREAMING_BYTES};
use super::scatter::Destination;
use super::threads::Task;
use crate::array::region::steps;
use crate::error::{Error, ErrorKind, Result};
use crate::format::array_meta::ArrayMeta;
use crate::format::chunk_reader::ChunkReader;
use crate::format::encoding::Encoding;
use crate::format::manifest::ArrayInfo;
use crate::plan::read::{ChunkRead, plan_reads};
use crate::store::Location;

/// Metadata is read this many arrays ahead of their blocks.
const METADATA_AHEAD: usize = 128;

/// The figures of a restore. They are also logged, at level `debug`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoreStats {
    /// The bytes of the blocks that were read, after decompression.
    pub bytes_read: u64,
    /// How long pieces waited for the budget.
    pub budget_wait: Duration,
    /// The most of the budget that the restore held at once.
    pub peak_in_flight_bytes: u64,
    /// From the first read until the last block was in place.
    pub total: Duration,
}

impl fmt::Display for RestoreStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} in {:.1?} (budget wait {:.1?}, peak in flight {})",
            ByteSize(self.bytes_read),
            self.total,
            self.budget_wait,
            ByteSize(self.peak_in_flight_bytes)
        )
    }
}

/// One array of a restore.
pub struct ArrayRead<'a> {
    pub info: &'a ArrayInfo,
    /// Keeps the metadata from one restore to the next.
    pub meta: &'a OnceLock<Box<ArrayMeta>>,
    /// With none, every block is read and only checked.
    pub destination: Option<Destination<'a>>,
}

/// Makes a restore go on past damage.
pub struct Survey<'a> {
    pub damage: &'a Mutex<Vec<Error>>,
    /// Told of each piece, by the bytes of the array in it.
    pub on_progress: &'a (dyn Fn(u64) + Sync),
}

struct Restore<'a> {
    location: &'a Location,
    allowance: Allowance,
    failure: Failure,
    survey: Option<Survey<'a>>,
    bytes_read: AtomicU64,
}

/// What the pieces of one chunk share. The first of them opens the file, and the last closes it.
struct OpenChunk<'a> {
    array: &'a ArrayRead<'a>,
    meta: &'a ArrayMeta,
    plan: ChunkRead,
    reader: OnceLock<Result<ChunkReader>>,
}

pub fn run(
    engine: &Engine,
    location: &Location,
    arrays: &[ArrayRead<'_>],
    survey: Option<Survey<'_>>,
) -> Result<RestoreStats> {
    engine.owner.check_may_restore()?;
    let started = Instant::now();
    let restore = Restore {
        location,
        allowance: engine.memory.allowance(STREAMING_BYTES),
        failure: Failure::default(),
        survey,
        bytes_read: AtomicU64::new(0),
    };
    engine.io_pool.scope(|spawn| {
        restore.failure.run(|| restore.dispatch(arrays, spawn));
        Ok(())
    })?;
    restore.failure.check()?;
    let stats = RestoreStats {
        bytes_read: restore.bytes_read.into_inner(),
        budget_wait: restore.allowance.waited(),
        peak_in_flight_bytes: restore.allowance.peak_bytes(),
        total: started.elapsed(),
    };
    log::debug!("read {:?}: {stats}", location.path);
    Ok(stats)
}

impl<'a> Restore<'a> {
    fn dispatch(&'a self, arrays: &'a [ArrayRead<'a>], spawn: &dyn Fn(Task<'a>)) -> Result<()> {
        let mut upcoming = arrays.iter().map(|array| {
            // Nothing is sent: the end of the task is the signal.
            let (loading, loaded) = channel::bounded::<()>(0);
            if array.meta.get().is_none() {
                spawn(Box::new(move || {
                    self.step(|| {
                        let meta = ArrayMeta::read(self.location, array.info)?;
                        array.meta.get_or_init(|| Box::new(meta));
                        Ok(())
                    });
                    drop(loading);
                }));
            }
            (array, loaded)
        });
        let mut ahead: VecDeque<_> = upcoming.by_ref().take(METADATA_AHEAD).collect();
        while let Some((array, loaded)) = ahead.pop_front() {
            ahead.extend(upcoming.next());
            loaded.iter().for_each(drop);
            self.failure.check()?;
            if let Some(meta) = array.meta.get() {
                (self.dispatch_array(array, meta, spawn))
                    .map_err(|e| e.with_array(&array.info.name))?;
            }
        }
        Ok(())
    }

    fn dispatch_array(
        &'a self,
        array: &'a ArrayRead<'a>,
        meta: &'a ArrayMeta,
        spawn: &dyn Fn(Task<'a>),
    ) -> Result<()> {
        let layout = &meta.layout;
        let footprint = |span_bytes| layout.encoding.read_footprint(span_bytes);
        let span_bytes = self
            .allowance
            .piece_bytes(layout.encoding.unit_bytes(), footprint)?;
        // A block is checked by one task. If it is larger than the span, it is read in turns.
        let piece_blocks = (span_bytes / layout.block_bytes).max(1);

        let plans: Box<dyn Iterator<Item = ChunkRead>> = match &array.destination {
            Some(destination) => {
                let block_elements = layout.block_bytes / layout.dtype.size();
                Box::new(plan_reads(
                    &layout.grid,
                    block_elements,
                    destination.regions(),
                ))
            }
            None => Box::new((0..layout.grid.len()).map(|chunk| ChunkRead {
                chunk,
                targets: Vec::new(),
                blocks: vec![0..layout.blocks(chunk).count()],
            })),
        };
        for plan in plans {
            let blocks = layout.blocks(plan.chunk);
            let chunk = Arc::new(OpenChunk {
                array,
                meta,
                plan,
                reader: OnceLock::new(),
            });
            for piece in chunk
                .plan
                .blocks
                .iter()
                .flat_map(|run| steps(run.clone(), piece_blocks))
            {
                self.failure.check()?;
                let (chunk, bytes) = (chunk.clone(), blocks.bytes_of(piece));
                let lease = self
                    .allowance
                    .lease(footprint(span_bytes.min(bytes.len())), &|| ())?;
                spawn(Box::new(move || self.read_piece(&chunk, bytes, lease)));
            }
        }
        Ok(())
    }

    fn read_piece(&self, chunk: &OpenChunk<'_>, bytes: Range<usize>, mut lease: Lease) {
        let (layout, index) = (&chunk.meta.layout, chunk.plan.chunk);
        self.step(|| {
            (chunk.read(self.location, bytes.clone(), lease.staging())).map_err(|e| {
                e.with_key(&layout.chunk_key(index))
                    .with_array(&chunk.array.info.name)
            })
        });
        self.bytes_read
            .fetch_add(bytes.len() as u64, Ordering::Relaxed);
        if let Some(survey) = &self.survey {
            let done = layout.unpadded_bytes(index, bytes) as u64;
            self.failure.run(|| {
                (survey.on_progress)(done);
                Ok(())
            });
        }
    }

    fn step(&self, step: impl FnOnce() -> Result<()>) {
        self.failure
            .run(|| match (catch_panic(step), &self.survey) {
                (Err(error), Some(survey)) if is_fault_of_file(&error) => {
                    survey.damage.lock().push(error);
                    Ok(())
                }
                (result, _) => result,
            });
    }
}

impl OpenChunk<'_> {
    fn read(&self, location: &Location, bytes: Range<usize>, staging: &mut [u8]) -> Result<()> {
        let open = || ChunkReader::open(location, self.meta, self.plan.chunk);
        let reader = self
            .reader
            .get_or_init(open)
            .as_ref()
            .map_err(Error::clone)?;
        let Some(destination) = &self.array.destination else {
            return reader.read(bytes, &mut [], staging, &mut |_, _| ());
        };
        let (region, size) = (
            self.meta.layout.grid.region(self.plan.chunk),
            self.meta.layout.dtype.size(),
        );
        let shards = &self.plan.targets_of(bytes.start / size..bytes.end / size);
        let direct = match self.meta.layout.encoding {
            // SAFETY: the plan lists each block once, and each goes to one piece.
            Encoding::Raw => unsafe { destination.direct(&region, shards, &bytes) },
            Encoding::Compressed { .. } => &mut [],
        };
        reader.read(bytes, direct, staging, &mut |offset, decoded| {
            // SAFETY: as above, and the reader delivers each byte once, and none that are direct.
            unsafe { destination.scatter(&region, shards, offset, decoded) }
        })
    }
}

fn is_fault_of_file(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Damaged | ErrorKind::Limit | ErrorKind::Io
    ) && !error.is_shortage()
}

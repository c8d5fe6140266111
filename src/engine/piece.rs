//! One task's worth of a chunk, on its way from a source to the store.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam::sync::WaitGroup;

use super::failure::catch_panic;
use super::job::Job;
use super::memory::Lease;
use crate::array::source::{Holding, Reuse};
use crate::format::chunk_writer::ChunkWriter;

/// Its steps do nothing once the save has failed, and record their own failure.
pub struct Piece {
    pub job: Arc<Job>,
    pub array: usize,
    pub chunk: usize,
    pub writer: Arc<ChunkWriter>,
    /// Its place in the chunk.
    pub bytes: Range<usize>,
    pub lease: Lease,
    /// Dropped last: once the writes are joined, nothing else of theirs is alive.
    pub _pending: WaitGroup,
}

impl Piece {
    pub fn copy(&mut self, holding: &Holding<'_>, reuse: Reuse) {
        let plan = &self.job.arrays[self.array];
        let chunk = plan.layout.grid.region(self.chunk);
        let positions =
            self.bytes.start / holding.element_bytes..self.bytes.end / holding.element_bytes;
        let staging = self.lease.staging();
        let lead = staging.len() - self.bytes.len();
        self.job.status.failure.run(|| {
            catch_panic(|| holding.gather(&chunk, positions, &mut staging[lead..], reuse))
                .map_err(|error| error.with_array(&plan.info.name))
        });
    }

    /// Writes what was copied, or else the same bytes `in_place` in the source.
    pub fn write(self, in_place: Option<&[u8]>) {
        let Self {
            _pending,
            job,
            array,
            chunk,
            writer,
            bytes,
            mut lease,
        } = self;
        let plan = &job.arrays[array];
        let write = || {
            job.create_dir_of(array)?;
            match in_place {
                Some(piece) => writer.write_raw(&job.attempt, bytes.start, piece)?,
                None => {
                    let (staging, compressors) = (lease.staging(), &job.compressors);
                    writer.write(&job.attempt, bytes.clone(), staging, compressors)?;
                }
            }
            drop(lease);
            let done = plan.layout.unpadded_bytes(chunk, bytes);
            job.status
                .bytes_done
                .fetch_add(done as u64, Ordering::Relaxed);
            Arc::into_inner(writer).map_or(Ok(()), |last| job.finish_chunk(array, chunk, last))
        };
        (job.status.failure).run(|| write().map_err(|error| error.with_array(&plan.info.name)));
    }
}

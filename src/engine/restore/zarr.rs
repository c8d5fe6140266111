//! Reads the cells of a plain Zarr array.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::{ArrayRead, Restore};
use crate::array::region::steps;
use crate::engine::memory::Lease;
use crate::engine::threads::Task;
use crate::error::{Error, Result};
use crate::format::checksum::Blocks;
use crate::format::zarr::array::ZarrArray;
use crate::format::zarr::reader::{self, ChunkFile};
use crate::plan::read::ChunkRead;
use crate::store::{Access, PAGE_BYTES};

/// Small cells are read in tasks of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// What the pieces of one chunk share. The first of them opens the file, and the last closes it.
struct OpenChunk<'a> {
    array: &'a ArrayRead<'a>,
    stored: &'a ZarrArray,
    chunk: usize,
    /// The plan of each cell that is read.
    cells: Vec<ChunkRead>,
    file: OnceLock<Result<ChunkFile>>,
    is_counted_absent: AtomicBool,
}

/// A cell's position in its chunk's plan, and a range of its bytes.
type Part = (usize, Range<usize>);

impl<'a> Restore<'a> {
    pub(super) fn dispatch_zarr(
        &'a self,
        array: &'a ArrayRead<'a>,
        stored: &'a ZarrArray,
        spawn: &dyn Fn(Task<'a>),
    ) -> Result<()> {
        let footprint =
            |span| array.with_scratch(span, stored.read_footprint(span, self.window_bytes));
        let blocks = Blocks {
            chunk_bytes: stored.cell_bytes(),
            block_bytes: stored.block_bytes(),
        };
        let mut chunks: BTreeMap<usize, Vec<ChunkRead>> = BTreeMap::new();
        for cell in array.plan(&stored.cells, blocks.block_bytes / stored.dtype.size()) {
            let chunk = stored
                .chunks
                .overlapping(&stored.cells.region(cell.chunk))
                .next();
            chunks
                .entry(chunk.expect("a cell lies in a chunk"))
                .or_default()
                .push(cell);
        }
        if chunks.is_empty() {
            return Ok(());
        }
        let span_bytes = self.allowance.piece_bytes(PAGE_BYTES, footprint)?;
        let piece_blocks = (span_bytes / blocks.block_bytes).max(1);
        let span = span_bytes.min(blocks.chunk_bytes);
        let batch = (BATCH_BYTES / blocks.chunk_bytes).max(1);

        for (chunk, cells) in chunks {
            let parts = cells.iter().enumerate().flat_map(|(position, cell)| {
                let pieces = cell
                    .blocks
                    .iter()
                    .flat_map(|run| steps(run.clone(), piece_blocks));
                pieces.map(move |piece| (position, blocks.bytes_of(piece)))
            });
            let parts: Vec<Part> = parts.collect();
            let chunk = Arc::new(OpenChunk {
                array,
                stored,
                chunk,
                cells,
                file: OnceLock::new(),
                is_counted_absent: AtomicBool::new(false),
            });
            for parts in parts.chunks(batch).map(<[Part]>::to_vec) {
                self.failure.check()?;
                let (chunk, lease) = (
                    chunk.clone(),
                    self.allowance.lease(footprint(span), &|| ())?,
                );
                spawn(Box::new(move || {
                    self.read_parts(&chunk, parts, span, lease)
                }));
            }
        }
        Ok(())
    }

    fn read_parts(&self, chunk: &OpenChunk<'_>, parts: Vec<Part>, span: usize, mut lease: Lease) {
        let (scratch, staging) = chunk.array.split_scratch(span, &mut lease);
        let stored = chunk.stored;
        for (position, bytes) in parts {
            let plan = &chunk.cells[position];
            self.step(chunk.array, || {
                (self.read_part(chunk, plan, bytes.clone(), staging, scratch))
                    .map_err(|error| error.with_key(&stored.chunk_key(chunk.chunk)))
            });
            self.count(&stored.cells, plan.chunk, bytes, stored.dtype.size());
        }
    }

    fn read_part(
        &self,
        chunk: &OpenChunk<'_>,
        plan: &ChunkRead,
        bytes: Range<usize>,
        staging: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<()> {
        let (stored, destination) = (chunk.stored, &chunk.array.destination);
        let (region, size) = (stored.cells.region(plan.chunk), stored.dtype.size());
        let len_bytes = stored.cell_bytes();
        let access = if stored.is_bare() {
            Access::Pages { len_bytes }
        } else {
            Access::Any
        };
        let file = chunk
            .file
            .get_or_init(|| ChunkFile::open(stored, chunk.chunk, access));
        let cell = file.as_ref().map_err(Error::clone)?.cell(stored, &region)?;

        let shards = &plan.targets_of(bytes.start / size..bytes.end / size);
        let deliver = &mut |offset: usize, decoded: &[u8]| match destination {
            // SAFETY: the plan lists each block once, each goes to one piece, and the reader
            // delivers each byte once, and none that are direct.
            Some(to) => unsafe { to.scatter(&region, shards, offset, decoded, scratch) },
            None => Ok(()),
        };
        match (cell, destination, stored.stores_all) {
            (Some(cell), ..) if !stored.is_seekable() => {
                cell.read_whole(stored, self.window_bytes, staging, deliver)
            }
            (Some(cell), Some(to), _) if stored.is_bare() && stored.swap_bytes == 1 => {
                // SAFETY: as above.
                let direct = unsafe { to.direct(&region, shards, &bytes) };
                cell.read_range(stored, bytes, direct, staging, deliver)
            }
            (Some(cell), ..) => cell.read_range(stored, bytes, &mut [], staging, deliver),
            (None, _, Some(why)) => Err(Error::damaged(format!(
                "the chunk is missing, in whole or in part, and {why}"
            ))),
            (None, Some(_), None) => reader::read_absent(stored, bytes, staging, deliver),
            (None, None, None) => {
                let is_new = !chunk.is_counted_absent.swap(true, Ordering::Relaxed);
                let surveys = self.survey.iter().filter(|_| is_new);
                surveys.for_each(|survey| survey.report.lock().absent_chunks += 1);
                Ok(())
            }
        }
    }
}

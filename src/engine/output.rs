//! The seam between the save pipeline and what it writes: a checkpoint, or the arrays of specs.

use std::ops::Range;
use std::sync::Arc;

use super::commit::Steps;
use super::files::Unsynced;
use crate::array::grid::Cells;
use crate::error::{Error, Result};
use crate::format::encoding::Footprint;
use crate::plan::write::ChunkWrite;
use crate::store::attempt::Attempt;

/// How a chunk takes its pieces.
#[derive(Clone, Copy, PartialEq)]
pub enum Intake {
    /// In any order, from any page-aligned memory.
    Anywhere,
    /// In any order, from staging memory that it may change.
    Staged,
    /// One after another, from staging memory.
    InOrder,
}

pub enum Data<'a> {
    InPlace(&'a [u8]),
    /// The piece lies at the end.
    Staged(&'a mut [u8]),
}

/// Arrays are named by their position in the job.
pub trait Output: Send + Sync + 'static {
    /// One chunk that is being written.
    type Writer: Send + Sync;
    /// What [`prepare`](Self::prepare) leaves for [`complete`](Self::complete).
    type Prepared;

    /// Pieces are multiples of this.
    fn unit_bytes(&self, array: usize) -> usize;

    fn footprint(&self, array: usize, piece_bytes: usize) -> Footprint;

    fn cells(&self, array: usize, chunk: usize) -> Cells;

    fn begin(&self, array: usize, chunk: &ChunkWrite) -> (Self::Writer, Intake);

    fn write(
        &self,
        array: usize,
        writer: &Self::Writer,
        bytes: Range<usize>,
        data: Data<'_>,
    ) -> Result<()>;

    /// Ends a chunk. There is no file to sync if a piece is missing because the save has failed.
    fn finish(&self, array: usize, chunk: usize, writer: Self::Writer) -> Result<Option<Unsynced>>;

    /// The attempt that additional work may write in.
    fn attempt(&self) -> Option<Arc<Attempt>>;

    /// Runs once every chunk is synced, while additional work may still be running.
    fn prepare(&self, steps: &Steps<'_>) -> Result<Self::Prepared>;

    /// Runs after additional work, and makes durable whatever publishing relies on.
    fn complete(&self, steps: &Steps<'_>, prepared: Self::Prepared) -> Result<()>;

    /// Makes what was written visible and durable. It cleans up after its own failure.
    fn publish(&self, steps: &Steps<'_>) -> Result<()>;

    /// Removes what was written, and returns the reason to report.
    fn abandon(&self, reason: Error) -> Error;
}

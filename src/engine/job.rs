//! The plan of one save, and what its pieces share.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::files::Files;
use super::handle::Status;
use super::lanes::Lanes;
use super::memory::{Allowance, scratch_bytes};
use super::output::Output;
use crate::array::gather::Conversion;
use crate::error::Result;
use crate::format::encoding::Footprint;
use crate::plan::write::{ChunkWrite, Slice};

#[derive(Clone)]
pub struct ArrayPlan {
    pub name: String,
    /// In the source.
    pub element_bytes: usize,
    pub slices: Vec<Slice>,
    pub chunks: Vec<ChunkWrite>,
    pub conversion: Conversion,
}

impl ArrayPlan {
    /// Whether a chunk is a plain copy of part of one buffer.
    pub fn is_plain(&self, chunk: &ChunkWrite) -> bool {
        chunk.slices.len() == 1 && self.conversion.is_none()
    }
}

/// The bytes of their arrays that these plans write.
pub fn planned_bytes(plans: &[ArrayPlan]) -> u64 {
    let chunks = plans
        .iter()
        .flat_map(|plan| plan.chunks.iter().map(|c| c.len * plan.element_bytes));
    chunks.fold(0, |sum, bytes| sum.saturating_add(bytes as u64))
}

/// What a save has before it is planned.
pub struct Begun {
    pub status: Arc<Status>,
    pub allowance: Allowance,
}

pub struct Job<O> {
    pub status: Arc<Status>,
    pub allowance: Allowance,
    pub arrays: Arc<[ArrayPlan]>,
    pub is_plan_reused: bool,
    pub output: O,
    pub files: Files,
    pub lanes: Lanes,
}

impl<O: Output> Job<O> {
    pub fn new(begun: Begun, arrays: Arc<[ArrayPlan]>, output: O, lanes: usize) -> Self {
        (begun.status.bytes_total).store(planned_bytes(&arrays), Ordering::Relaxed);
        Self {
            files: Files::new(begun.status.failure.clone()),
            status: begun.status,
            allowance: begun.allowance,
            arrays,
            is_plan_reused: false,
            output,
            lanes: Lanes::new(lanes),
        }
    }

    pub fn footprint(&self, array: usize, is_plain: bool, piece_bytes: usize) -> Footprint {
        let mut footprint = self.output.footprint(array, piece_bytes);
        if !is_plain {
            footprint.staging_bytes += scratch_bytes(piece_bytes);
        }
        footprint
    }

    /// Fails unless the budget has room for a piece of every array.
    pub fn check_budget(&self) -> Result<()> {
        (0..self.arrays.len()).try_for_each(|array| self.piece_bytes(array).map(drop))
    }

    /// The size of an array's pieces. It fails if the budget has no room for one.
    pub fn piece_bytes(&self, array: usize) -> Result<usize> {
        let plan = &self.arrays[array];
        let is_plain = plan.chunks.iter().all(|chunk| plan.is_plain(chunk));
        let footprint = |bytes| self.footprint(array, is_plain, bytes);
        self.allowance
            .piece_bytes(self.output.unit_bytes(array), footprint)
    }
}

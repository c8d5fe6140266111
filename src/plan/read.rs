//! Which blocks of which chunks a restore needs.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::array::grid::ChunkGrid;
use crate::array::region::Region;

pub struct ChunkRead {
    pub chunk: usize,
    /// The positions in `wanted` of the regions that take elements from the chunk.
    pub targets: Vec<usize>,
    /// Runs of the chunk's blocks that hold those elements, in order.
    pub blocks: Vec<Range<usize>>,
}

/// Lists each needed block once, however many of the `wanted` regions need it. They may reach
/// past the end of the array.
pub fn plan_reads<'r>(
    grid: &ChunkGrid,
    block_elements: usize,
    wanted: impl Iterator<Item = &'r Region>,
) -> impl Iterator<Item = ChunkRead> {
    let saved = Region::whole(grid.shape());
    let mut chunks: BTreeMap<usize, Vec<(usize, Region)>> = BTreeMap::new();
    for (target, region) in wanted.enumerate() {
        let Some(region) = region.intersect(&saved) else {
            continue;
        };
        for chunk in grid.overlapping(&region) {
            let part = region.intersect(&grid.region(chunk));
            let parts = chunks.entry(chunk).or_default();
            parts.extend(part.map(|part| (target, part)));
        }
    }
    chunks.into_iter().map(move |(chunk, parts)| {
        let region = grid.region(chunk);
        let mut needed = vec![false; region.len().div_ceil(block_elements)];
        for (_, part) in &parts {
            let span = region.span_of(part);
            let touches = |block: usize| {
                let boxes = region.cut(block * block_elements..(block + 1) * block_elements);
                boxes.iter().any(|held| held.intersect(part).is_some())
            };
            let blocks = span.start / block_elements..span.end.div_ceil(block_elements);
            for (block, needed) in blocks.clone().zip(&mut needed[blocks]) {
                *needed = *needed || span.len() == part.len() || touches(block);
            }
        }
        ChunkRead {
            chunk,
            targets: parts.into_iter().map(|(target, _)| target).collect(),
            blocks: runs(&needed),
        }
    })
}

fn runs(needed: &[bool]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for block in (0..needed.len()).filter(|&block| needed[block]) {
        match runs.last_mut() {
            Some(run) if run.end == block => run.end += 1,
            _ => runs.push(block..block + 1),
        }
    }
    runs
}

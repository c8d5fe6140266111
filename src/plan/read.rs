//! Which blocks of which chunks a restore needs.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::array::grid::ChunkGrid;
use crate::array::region::Region;

pub struct ChunkRead {
    pub chunk: usize,
    /// The regions that take elements from the chunk: the number of each, and the
    /// positions in the chunk from its first element to its last.
    pub targets: Vec<(usize, Range<usize>)>,
    /// Runs of the chunk's blocks that hold those elements, in order.
    pub blocks: Vec<Range<usize>>,
}

impl ChunkRead {
    /// The targets that may take elements from these positions of the chunk.
    pub fn targets_of(&self, positions: Range<usize>) -> Vec<usize> {
        let overlaps =
            |span: &Range<usize>| span.start < positions.end && positions.start < span.end;
        let reached = self.targets.iter().filter(|(_, span)| overlaps(span));
        reached.map(|&(target, _)| target).collect()
    }
}

/// Lists each needed block once, however many of the `wanted` regions need it. Each has a number,
/// and lies inside the array.
pub fn plan_reads(
    grid: &ChunkGrid,
    block_elements: usize,
    wanted: Vec<(usize, Region)>,
) -> impl Iterator<Item = ChunkRead> {
    let mut chunks: BTreeMap<usize, Vec<(usize, Region)>> = BTreeMap::new();
    for (target, region) in wanted {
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
            targets: parts
                .iter()
                .map(|(target, part)| (*target, region.span_of(part)))
                .collect(),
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

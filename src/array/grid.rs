//! How an array is cut into chunks.

use std::ops::Range;

use super::region::{PerAxis, Region};
use crate::error::{Error, Result};
use crate::limits;

/// A regular grid may have this many chunks for each slice, however small they are.
const CHUNKS_PER_SLICE: usize = 16;
/// Chunks of this size are worth a file each, however many there are.
const WORTHWHILE_CHUNK_BYTES: usize = 1 << 20;

/// Where one axis is cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cuts {
    /// Chunks of one extent. The last is padded where it passes the end of the array.
    Every(usize),
    /// The start of each chunk, then the end of the last.
    At(Vec<usize>),
}

/// The chunks of an array, numbered in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChunkGrid {
    shape: Vec<usize>,
    cuts: Vec<Cuts>,
    /// One element for each chunk.
    counts: Region,
}

impl Cuts {
    fn count(&self, extent: usize) -> usize {
        match self {
            Self::Every(step) => extent.div_ceil(*step),
            Self::At(bounds) => bounds.partition_point(|&bound| bound < extent),
        }
    }

    fn range(&self, index: usize) -> Range<usize> {
        match self {
            Self::Every(step) => index * step..(index + 1) * step,
            Self::At(bounds) => bounds[index]..bounds[index + 1],
        }
    }

    fn index_of(&self, position: usize) -> usize {
        match self {
            Self::Every(step) => position / step,
            Self::At(bounds) => bounds.partition_point(|&bound| bound <= position) - 1,
        }
    }

    /// The extents that chunks have on this axis.
    pub fn extents(&self) -> Vec<usize> {
        match self {
            Self::Every(step) => vec![*step],
            Self::At(bounds) => bounds.windows(2).map(|pair| pair[1] - pair[0]).collect(),
        }
    }

    /// The largest extent that divides every chunk's.
    pub fn unit(&self) -> usize {
        self.extents().into_iter().fold(0, gcd)
    }
}

impl ChunkGrid {
    /// `Cuts::At` must rise from 0.
    pub fn new(shape: &[usize], cuts: Vec<Cuts>) -> Result<Self> {
        let covers = |(cuts, &extent): (&Cuts, &usize)| match cuts {
            Cuts::Every(step) => *step > 0,
            Cuts::At(bounds) => bounds.len() > 1 && bounds[bounds.len() - 1] >= extent,
        };
        if cuts.len() != shape.len() || !cuts.iter().zip(shape).all(covers) {
            return Err(Error::invalid(format!(
                "the chunk grid does not cover the shape {shape:?}"
            )));
        }
        let counts = Region::new(cuts.iter().zip(shape).map(|(c, &n)| 0..c.count(n)));
        limits::check("chunks in one array", counts.len(), limits::MAX_CHUNKS)?;
        let shape = shape.to_vec();
        Ok(Self {
            shape,
            cuts,
            counts,
        })
    }

    /// A grid with any number of chunks. `steps` has at least 1 for each axis.
    pub fn regular(shape: &[usize], steps: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            cuts: steps.iter().copied().map(Cuts::Every).collect(),
            counts: Region::new(
                shape
                    .iter()
                    .zip(steps)
                    .map(|(n, &step)| 0..n.div_ceil(step)),
            ),
        }
    }

    /// The grid that cuts each axis at every boundary of `regions`, and nowhere else.
    pub fn along_boundaries(shape: &[usize], regions: &[Region]) -> Result<Self> {
        let cuts = shape.iter().enumerate().map(|(axis, &extent)| {
            let regions = regions.iter().filter(|region| !region.is_empty());
            let ranges = regions.map(|region| &region.ranges()[axis]);
            let mut bounds: Vec<_> = ranges.flat_map(|r| [r.start, r.end]).collect();
            bounds.extend([0, extent.max(1)]);
            bounds.sort_unstable();
            bounds.dedup();
            Cuts::At(bounds)
        });
        Self::new(shape, cuts.collect())
    }

    /// A grid in which every chunk lies inside one of `slices`, which tile the array. It is
    /// regular unless that would shred the slices.
    pub fn for_slices(shape: &[usize], slices: &[Region], element_bytes: usize) -> Result<Self> {
        let exact = Self::along_boundaries(shape, slices)?;
        let step = |cuts: &Cuts| match cuts.extents().as_slice() {
            [inner @ .., _] if !inner.is_empty() => inner.iter().copied().fold(0, gcd),
            _ => cuts.unit(),
        };
        let steps: Vec<_> = exact.cuts.iter().map(step).collect();
        let worthwhile = steps.iter().product::<usize>() * element_bytes >= WORTHWHILE_CHUNK_BYTES;
        match Self::new(shape, steps.into_iter().map(Cuts::Every).collect()) {
            Ok(grid) if worthwhile || grid.len() <= exact.len() * CHUNKS_PER_SLICE => Ok(grid),
            _ => Ok(exact),
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn cuts(&self) -> &[Cuts] {
        &self.cuts
    }

    pub fn is_regular(&self) -> bool {
        self.cuts.iter().all(|cuts| matches!(cuts, Cuts::Every(_)))
    }

    pub fn len(&self) -> usize {
        self.counts.len()
    }

    /// The place of a chunk in the grid.
    pub fn index(&self, chunk: usize) -> PerAxis<usize> {
        self.counts.index_at(chunk)
    }

    /// The number of elements in a chunk, padding included.
    pub fn chunk_len(&self, chunk: usize) -> usize {
        let extents = self
            .cuts
            .iter()
            .zip(self.index(chunk))
            .map(|(cuts, i)| cuts.range(i).len());
        extents.fold(1, usize::saturating_mul)
    }

    /// The elements of a chunk, padding included.
    pub fn region(&self, chunk: usize) -> Region {
        let index = self.index(chunk);
        Region::new(self.cuts.iter().zip(index).map(|(cuts, i)| cuts.range(i)))
    }

    /// The places in the grid of the chunks that hold part of `region`, which lies inside the array.
    pub fn touched(&self, region: &Region) -> Region {
        if region.is_empty() {
            return Region::new([0..0]);
        }
        let axes = self.cuts.iter().zip(region.ranges());
        Region::new(axes.map(|(cuts, r)| cuts.index_of(r.start)..cuts.index_of(r.end - 1) + 1))
    }

    /// The numbers of those chunks, in order.
    pub fn overlapping(&self, region: &Region) -> impl Iterator<Item = usize> + use<> {
        let (touched, counts) = (self.touched(region), self.counts.extents());
        (touched.indices()).map(move |index| {
            let axes = index.iter().zip(&counts);
            axes.fold(0, |chunk, (i, count)| chunk * count + i)
        })
    }
}

/// The elements of a chunk in the order that they are stored: equal boxes, one after another.
pub struct Cells {
    region: Region,
    shape: Vec<usize>,
    /// One element for each cell.
    counts: Region,
}

impl Cells {
    /// `shape` divides the region's.
    pub fn new(region: Region, shape: Vec<usize>) -> Self {
        let counts = Region::new(
            region
                .ranges()
                .iter()
                .zip(&shape)
                .map(|(r, n)| 0..r.len() / n),
        );
        Self {
            region,
            shape,
            counts,
        }
    }

    pub fn one(region: Region) -> Self {
        Self::new(region.clone(), region.shape())
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn count(&self) -> usize {
        self.counts.len()
    }

    pub fn cell(&self, cell: usize) -> Region {
        let axes = self
            .region
            .ranges()
            .iter()
            .zip(&self.shape)
            .zip(self.counts.index_at(cell));
        Region::new(axes.map(|((range, n), i)| range.start + i * n..range.start + (i + 1) * n))
    }

    /// Each cell that a range of the chunk touches, and the part of it, if a cell has `len`.
    pub fn split(
        &self,
        range: Range<usize>,
        len: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        (range.start / len..range.end.div_ceil(len)).map(move |cell| {
            (
                cell,
                range.start.saturating_sub(cell * len)..len.min(range.end - cell * len),
            )
        })
    }

    /// Cuts the elements at `positions` into boxes that follow one another.
    pub fn cut(&self, positions: Range<usize>) -> impl Iterator<Item = Region> {
        let parts = self.split(positions, self.shape.iter().product());
        parts.flat_map(|(cell, positions)| self.cell(cell).cut(positions))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

//! Where the elements of an array lie in the stored array that it is a view of.

use smallvec::SmallVec;

use super::region::{PerAxis, Region};
use super::strided::Placement;

/// One axis of the stored array: its index is `start + step * i`, for the index `i` on `axis` of
/// the view, or just `start`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    pub start: usize,
    /// Not 0.
    pub step: isize,
    pub axis: Option<usize>,
}

/// The view counts from 0, and every element of it lies in the stored array.
#[derive(Clone, Debug)]
pub struct Mapping {
    lines: SmallVec<[Line; 2]>,
    is_identity: bool,
}

fn copy(axis: usize) -> Line {
    Line {
        start: 0,
        step: 1,
        axis: Some(axis),
    }
}

impl Mapping {
    pub fn new(view_rank: usize, lines: Vec<Line>) -> Self {
        let is_identity = lines.iter().copied().eq((0..view_rank).map(copy));
        Self {
            lines: lines.into(),
            is_identity,
        }
    }

    pub fn identity(rank: usize) -> Self {
        Self {
            lines: (0..rank).map(copy).collect(),
            is_identity: true,
        }
    }

    pub fn is_identity(&self) -> bool {
        self.is_identity
    }

    pub fn lines(&self) -> &[Line] {
        &self.lines
    }

    /// The same view, of the stored array with its axes in this order.
    pub fn permuted(&self, view_rank: usize, order: &[usize]) -> Self {
        Self::new(
            view_rank,
            order.iter().map(|&axis| self.lines[axis]).collect(),
        )
    }

    /// The smallest stored box that holds a non-empty region of the view.
    pub fn image(&self, region: &Region) -> Region {
        Region::new(self.lines.iter().map(|line| {
            let range = line.axis.map_or(0..1, |axis| region.ranges()[axis].clone());
            let at = |i: usize| line.start.wrapping_add_signed(line.step * i as isize);
            let (a, b) = (at(range.start), at(range.end - 1));
            a.min(b)..a.max(b) + 1
        }))
    }

    /// The elements of `within`, a region of the view, that lie in a `stored` box, and their places
    /// in a row-major buffer of that box.
    pub fn pull(&self, stored: &Region, within: &Region) -> Option<(Region, Placement)> {
        if self.is_identity {
            let common = stored.intersect(within)?;
            let placement = Placement::inside(&common, stored);
            return Some((common, placement));
        }
        let mut ranges = within.ranges().to_vec();
        for (line, bounds) in self.lines.iter().zip(stored.ranges()) {
            let Some(axis) = line.axis else {
                bounds.contains(&line.start).then_some(())?;
                continue;
            };
            // How far the box's ends are from the start, in the direction of the step.
            let distance = |i: usize| (i as isize - line.start as isize) * line.step.signum();
            let (a, b) = (distance(bounds.start), distance(bounds.end - 1));
            let (near, far) = (a.min(b).max(0) as usize, usize::try_from(a.max(b)).ok()?);
            let (range, step) = (&mut ranges[axis], line.step.unsigned_abs());
            *range = range.start.max(near.div_ceil(step))..range.end.min(far / step + 1);
        }
        let common = Some(Region::new(ranges)).filter(|common| !common.is_empty())?;

        let packed = Placement::row_major(&stored.shape());
        let mut placement = Placement {
            offset: 0,
            strides: PerAxis::from_elem(0, common.ranges().len()),
        };
        for ((line, bounds), stride) in self.lines.iter().zip(stored.ranges()).zip(packed.strides) {
            let range = line.axis.map_or(0..1, |axis| common.ranges()[axis].clone());
            let first = line.start as isize + line.step * range.start as isize;
            placement.offset += (first - bounds.start as isize) * stride;
            if let (Some(axis), 2..) = (line.axis, range.len()) {
                placement.strides[axis] += line.step * stride;
            }
        }
        Some((common, placement))
    }
}

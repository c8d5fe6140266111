//! Walks a box of elements that lies differently in two buffers.

use std::ops::Range;

use super::region::{PerAxis, Region};

/// Where the elements of a box lie in a buffer, counted in elements.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The place of the box's first element.
    pub offset: isize,
    /// The distance between neighbours on each axis.
    pub strides: PerAxis<isize>,
}

/// `len` elements that follow one another in both buffers.
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Placement {
    pub fn row_major(shape: &[usize]) -> Self {
        let mut strides = PerAxis::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { offset: 0, strides }
    }

    /// Where `inner` lies in a row-major buffer that holds `outer`.
    pub fn inside(inner: &Region, outer: &Region) -> Self {
        Self::row_major(&outer.extents()).of(&inner.relative_to(outer))
    }

    /// Where a part of the box lies.
    pub fn of(&self, part: &Region) -> Self {
        let axes = part.ranges().iter().zip(&self.strides);
        let moved: isize = axes.map(|(r, stride)| r.start as isize * stride).sum();
        Self {
            offset: self.offset + moved,
            strides: self.strides.clone(),
        }
    }

    /// The places from the lowest that a non-empty box of this shape uses to the highest.
    pub fn reach(&self, shape: &[usize]) -> Option<Range<isize>> {
        let (mut lowest, mut highest) = (self.offset, self.offset);
        for (&extent, &stride) in shape.iter().zip(&self.strides) {
            let end = if stride < 0 {
                &mut lowest
            } else {
                &mut highest
            };
            *end = end.checked_add(stride.checked_mul(extent as isize - 1)?)?;
        }
        Some(lowest..highest.checked_add(1)?)
    }

    /// Whether a box of this shape is one run, in row-major order.
    pub fn is_packed(&self, shape: &[usize]) -> bool {
        let packed = Self::row_major(shape);
        (0..shape.len()).all(|a| shape[a] == 1 || self.strides[a] == packed.strides[a])
    }
}

/// Visits the longest runs of a box of this shape, in row-major order.
#[inline]
pub fn for_each_run(shape: &[usize], from: &Placement, to: &Placement, mut visit: impl FnMut(Run)) {
    if shape.contains(&0) {
        return;
    }
    let axes = (0..shape.len()).filter(|&axis| shape[axis] > 1);
    let mut axes: PerAxis<_> = axes
        .map(|axis| (shape[axis], from.strides[axis], to.strides[axis]))
        .collect();
    let mut len = 1;
    while let Some(&(extent, ..)) = axes
        .last()
        .filter(|axis| axis.1 == len as isize && axis.2 == axis.1)
    {
        len *= extent;
        axes.pop();
    }
    let (count, from_step, to_step) = axes.pop().unwrap_or((1, 0, 0));

    let mut index = vec![0; axes.len()];
    let (mut from, mut to) = (from.offset, to.offset);
    'rows: loop {
        for i in 0..count as isize {
            let (from, to) = ((from + i * from_step) as usize, (to + i * to_step) as usize);
            visit(Run { from, to, len });
        }
        for (i, &(extent, from_step, to_step)) in index.iter_mut().zip(&axes).rev() {
            if *i + 1 < extent {
                (*i, from, to) = (*i + 1, from + from_step, to + to_step);
                continue 'rows;
            }
            (from, to) = (from - *i as isize * from_step, to - *i as isize * to_step);
            *i = 0;
        }
        return;
    }
}

/// `copy_from_slice`, without a call for the single elements that a transposed array is made of.
#[inline]
pub fn copy_run(from: &[u8], to: &mut [u8]) {
    match from.len() {
        1 => to[0] = from[0],
        2 => to[..2].copy_from_slice(from),
        4 => to[..4].copy_from_slice(from),
        8 => to[..8].copy_from_slice(from),
        _ => to.copy_from_slice(from),
    }
}

/// `bytes` has room for all of `outer`, and ends with the elements of `inner`, packed. Moves those
/// to their places, and fills the rest with zeros.
pub fn spread(bytes: &mut [u8], inner: &Region, outer: &Region, element_bytes: usize) {
    let shape = inner.shape();
    let mut packed = Placement::row_major(&shape);
    packed.offset = (outer.len() - inner.len()) as isize;
    let mut filled = 0;
    for_each_run(&shape, &packed, &Placement::inside(inner, outer), |run| {
        let [from, to, len] = [run.from, run.to, run.len].map(|n| n * element_bytes);
        bytes[filled..to].fill(0);
        bytes.copy_within(from..from + len, to);
        filled = to + len;
    });
    bytes[filled..].fill(0);
}

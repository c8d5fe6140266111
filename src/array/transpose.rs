//! Copies a box whose neighbours in memory lie along another axis than its last, a tile at a time.

use bytemuck::Pod;

use super::raw::RawBytes;
use super::region::PerAxis;
use super::strided::{self, Placement};
use super::vector;

/// A tile's columns are read, and its rows written, as vectors.
const TILE: usize = 8;
/// So many tiles lie side by side in a band, whose columns stay in the cache from row to row.
const BAND: usize = 8 * TILE;

/// Two axes of the box. A column is contiguous in the source, and a row in the output.
#[derive(Clone, Copy)]
struct Plane {
    rows: usize,
    columns: usize,
    from_column_step: isize,
    to_row_step: usize,
}

/// Fills `out` with the box in row-major order, or returns `false` if it is not of this kind.
pub fn copy(
    bytes: RawBytes<'_>,
    from: &Placement,
    shape: &[usize],
    element_bytes: usize,
    out: &mut [u8],
) -> bool {
    let mut long = (0..shape.len()).filter(|&axis| shape[axis] > 1);
    let (Some(last), Some(near)) = (long.next_back(), long.find(|&a| from.strides[a] == 1)) else {
        return false;
    };
    let copy_plane = match element_bytes {
        _ if from.strides[last] == 1 || shape[near].min(shape[last]) < TILE => return false,
        1 => copy_plane::<u8>,
        2 => copy_plane::<u16>,
        4 => copy_plane::<u32>,
        8 => copy_plane::<u64>,
        _ => return false,
    };
    let (to, mut others) = (Placement::row_major(shape), PerAxis::from_slice(shape));
    (others[near], others[last]) = (1, 1);
    let plane = Plane {
        rows: shape[near],
        columns: shape[last],
        from_column_step: from.strides[last],
        to_row_step: to.strides[near] as usize,
    };
    // Without the last axis, each run is the one element at which a plane begins.
    strided::for_each_run(&others, from, &to, |run| {
        copy_plane(bytes, run.from, plane, &mut out[run.to * element_bytes..]);
    });
    true
}

fn copy_plane<T: Pod>(bytes: RawBytes<'_>, first: usize, plane: Plane, out: &mut [u8]) {
    let size = size_of::<T>();
    // The last tile overlaps the one before, so that all are whole.
    let starts = |from: usize, to: usize, extent: usize| {
        (from..to.min(extent))
            .step_by(TILE)
            .map(move |start| start.min(extent - TILE))
    };
    vector::widest(
        #[inline(always)]
        || {
            for band in (0..plane.columns).step_by(BAND) {
                for row in starts(0, plane.rows, plane.rows) {
                    for column in starts(band, band + BAND, plane.columns) {
                        let mut tile = [[T::zeroed(); TILE]; TILE];
                        for (c, own) in tile.iter_mut().enumerate() {
                            let step = (column + c) as isize * plane.from_column_step;
                            let start = (first + row).wrapping_add_signed(step);
                            *own =
                                bytemuck::pod_read_unaligned(bytes.get(start * size, TILE * size));
                        }
                        for r in 0..TILE {
                            let start = (row + r) * plane.to_row_step + column;
                            out[start * size..][..TILE * size]
                                .copy_from_slice(bytemuck::bytes_of(&tile.map(|own| own[r])));
                        }
                    }
                }
            }
        },
    );
}

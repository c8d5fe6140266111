//! One process's share of a `save`.
//!
//! A job may have thousands of arrays on thousands of devices, and every process plans them all.
//! So an array costs a few integer steps for each device, and memory only for the process's own.

use std::collections::HashMap;
use std::ops::Range;

use super::write::{Slice, Split};
use crate::array::dtype::DType;
use crate::array::grid::{ChunkGrid, Cuts};
use crate::array::region::Region;
use crate::array::sharding::{self, Form, Sharding, replica_groups};
use crate::error::Result;

/// `save` splits shards of this size or more among their replicas.
const THRESHOLD_BYTES: usize = 1 << 20;

/// Plans the arrays of one `save`, one after another. Who writes what depends only on the arrays
/// and their order, so every process derives the same.
#[derive(Default)]
pub struct SavePlanner {
    shards: HashMap<Sharding, Shards>,
    /// The bytes given to each device so far.
    load: Vec<usize>,
}

/// The distinct shards of a sharding, whatever the array.
struct Shards {
    /// Into how many parts a partition cuts each of its axes. `None` for explicit regions.
    counts: Option<Vec<usize>>,
    /// Each shard's region, or its place among those parts, and its devices.
    groups: Vec<(Region, Vec<usize>)>,
}

impl Shards {
    fn new(sharding: &Sharding) -> Self {
        let counts = sharding.partition().map(|partition| {
            let count = |cut: Vec<(usize, usize)>| cut.iter().map(|&(size, _)| size).product();
            Vec::from_iter(sharding.cuts(partition.len()).into_iter().map(count))
        });
        let regions = match sharding.form() {
            Form::Explicit(regions, _) => regions.clone(),
            Form::Partitioned(..) => {
                let shape = counts.as_deref().unwrap_or_default();
                sharding.regions_of(shape, 0..sharding.device_count())
            }
        };
        let groups = replica_groups(&regions).into_iter();
        let groups = groups.map(|(region, devices)| (region.clone(), devices));
        Self {
            counts,
            groups: groups.collect(),
        }
    }

    /// Visits each shard that has elements, with its devices.
    fn for_each(&self, shape: &[usize], mut visit: impl FnMut(&[Range<usize>], &[usize])) {
        let mut shard = Region::whole(shape).ranges().to_vec();
        let counts = self.counts.iter().flatten();
        let steps = Vec::from_iter(counts.zip(shape).map(|(&count, n)| n.div_ceil(count)));
        for (place, devices) in &self.groups {
            for (axis, at) in place.ranges().iter().enumerate() {
                shard[axis] = match self.counts {
                    Some(_) => sharding::part(shape[axis], steps[axis], at.start),
                    None => at.clone(),
                };
            }
            if !shard.iter().any(Range::is_empty) {
                visit(&shard, devices);
            }
        }
    }

    /// The shape of a regular grid's chunks, if every slice is exactly one of them.
    fn chunk_shape(&self, shape: &[usize], dtype: DType, split: Split) -> Option<Vec<usize>> {
        let extent = |range: &Range<usize>, axis, cut| match cut {
            Some((at, degree)) if at == axis => range.len() / degree,
            _ => range.len(),
        };
        let mut steps = None;
        self.for_each(shape, |shard, devices| {
            if shard.iter().all(|range| range.start == 0) {
                let cut = split.cut(shard, devices.len(), dtype);
                let extents = shard.iter().enumerate().map(|(a, r)| extent(r, a, cut));
                steps = Some(Vec::from_iter(extents));
            }
        });
        let (steps, mut is_regular) = (steps?, true);
        self.for_each(shape, |shard, devices| {
            let cut = split.cut(shard, devices.len(), dtype);
            is_regular &= shard.iter().enumerate().all(|(axis, range)| {
                let (own, step) = (extent(range, axis, cut), steps[axis]);
                let is_last = own == range.len() && own < step && range.end == shape[axis];
                range.start.is_multiple_of(step) && (own == step || is_last)
            });
        });
        is_regular.then_some(steps)
    }
}

impl SavePlanner {
    /// The slices that this process's devices write, and a grid whose chunks each lie in one slice
    /// of some process. The sharding fits the shape.
    pub fn plan(
        &mut self,
        sharding: &Sharding,
        shape: &[usize],
        dtype: DType,
        is_own: impl Fn(usize) -> bool,
    ) -> Result<(Vec<Slice>, ChunkGrid)> {
        let shards = &*(self.shards.entry(sharding.clone())).or_insert_with_key(Shards::new);
        let splits = [Split::all().threshold_bytes(THRESHOLD_BYTES), Split::none()];
        let regular = (splits.into_iter())
            .find_map(|split| Some((split, shards.chunk_shape(shape, dtype, split)?)));
        let (split, grid) = match regular {
            Some((split, steps)) => {
                let cuts = steps.into_iter().map(Cuts::Every).collect();
                (split, ChunkGrid::new(shape, cuts)?)
            }
            None => {
                let mut slices = Vec::new();
                shards.for_each(shape, |shard, _| slices.push(Region::new(shard.to_vec())));
                let grid = ChunkGrid::for_slices(shape, &slices, dtype.size_bytes())?;
                (Split::none(), grid)
            }
        };

        let load = &mut self.load;
        load.resize(load.len().max(sharding.device_count()), 0);
        let mut own = Vec::new();
        shards.for_each(shape, |shard, devices| {
            let cut = split.cut(shard, devices.len(), dtype);
            let least_loaded = devices.iter().min_by_key(|&&device| load[device]);
            let writers = match cut {
                Some((_, degree)) => &devices[..degree],
                None => std::slice::from_ref(least_loaded.expect("a shard has a device")),
            };
            let bytes = shard.iter().map(Range::len).product::<usize>() * dtype.size_bytes();
            let each_bytes = bytes / writers.len();
            for (replica, &device) in writers.iter().enumerate() {
                load[device] = load[device].saturating_add(each_bytes);
                if is_own(device) {
                    let region = Split::slice(shard, cut, replica);
                    own.push(Slice { device, region });
                }
            }
        });
        Ok((own, grid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::array::mesh::Mesh;

    #[test]
    fn unsplit_shards_go_to_the_least_loaded_replica() {
        let mut planner = SavePlanner::default();
        let replicated = Sharding::replicated(&Mesh::new([("data", 3)]).unwrap());
        let writers = [900, 100, 100, 100, 100].map(|len| {
            let plan = planner.plan(&replicated, &[len], DType::F32, |_| true);
            plan.unwrap().0[0].device
        });
        assert_eq!(writers, [0, 1, 2, 1, 2]);
    }
}

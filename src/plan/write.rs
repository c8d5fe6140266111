//! Which device writes which slice of an array.

use std::collections::BTreeMap;

use crate::array::dtype::DType;
use crate::array::grid::ChunkGrid;
use crate::array::mapping::Mapping;
use crate::array::region::Region;
use crate::array::sharding::{Sharding, replica_groups};
use crate::error::Result;
use crate::limits;

/// `save` splits shards of this size or more among their replicas.
const SAVE_THRESHOLD_BYTES: usize = 1 << 20;

/// How the replicas of a shard share the work of writing it. The rule is AXLearn's.
///
/// The degree is the number of replicas, up to a maximum. If it is above 1, the shard has at least
/// the threshold's bytes and some axis is divisible by the degree, then the first such axis is cut
/// into that many slices, and replica `r` writes slice `r`. Otherwise replica 0 writes the shard.
///
/// ```
/// use shardpoint::{DType, Mesh, Region, Sharding, Split};
///
/// let sharding = Sharding::replicated(&Mesh::new([("data", 4)])?);
/// let plan = Split::all().max_degree(2).plan(&sharding, [8], DType::F32)?;
/// assert_eq!(plan[1].writes, Some(Region::new([4..8])));
/// assert_eq!(plan[2].writes, None);
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    max_degree: usize,
    threshold_bytes: usize,
}

/// One device's part in saving an array.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DevicePlan {
    /// The device's shard.
    pub holds: Region,
    /// The number of earlier devices that hold the same shard.
    pub replica: usize,
    /// The slice of its shard that the device writes.
    pub writes: Option<Region>,
}

/// No split, as in JAX and AXLearn.
impl Default for Split {
    fn default() -> Self {
        Self::none()
    }
}

impl Split {
    /// Replica 0 writes every shard.
    pub fn none() -> Self {
        Self::all().max_degree(1)
    }

    /// Shards of any size are split among all their replicas.
    pub fn all() -> Self {
        Self {
            max_degree: usize::MAX,
            threshold_bytes: 0,
        }
    }

    /// Splits a shard among at most this many replicas.
    pub fn max_degree(mut self, max_degree: usize) -> Self {
        self.max_degree = max_degree;
        self
    }

    /// Splits only shards of at least this size.
    pub fn threshold_bytes(mut self, threshold_bytes: usize) -> Self {
        self.threshold_bytes = threshold_bytes;
        self
    }

    /// What each device holds and writes, in device order.
    pub fn plan(
        self,
        sharding: &Sharding,
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> Result<Vec<DevicePlan>> {
        limits::array_bytes(shape.as_ref(), dtype.size())?;
        Ok(self.plan_regions(&sharding.regions(shape)?, dtype))
    }

    pub(crate) fn plan_regions(self, regions: &[Region], dtype: DType) -> Vec<DevicePlan> {
        let idle = |holds: &Region| DevicePlan {
            holds: holds.clone(),
            replica: 0,
            writes: None,
        };
        let mut plans: Vec<_> = regions.iter().map(idle).collect();
        for (shard, devices) in replica_groups(regions) {
            let mut slices = self.slices(shard, devices.len(), dtype).into_iter();
            for (replica, device) in devices.into_iter().enumerate() {
                plans[device].replica = replica;
                plans[device].writes = slices.next();
            }
        }
        plans
    }

    fn slices(self, shard: &Region, replicas: usize, dtype: DType) -> Vec<Region> {
        let degree = replicas.min(self.max_degree);
        if degree > 1
            && shard.len() * dtype.size() >= self.threshold_bytes
            && let Some(axis) = (shard.ranges().iter()).position(|r| r.len().is_multiple_of(degree))
        {
            let range = &shard.ranges()[axis];
            let bound = |slice: usize| range.start + slice * (range.len() / degree);
            let slice = |slice| shard.with_range(axis, bound(slice)..bound(slice + 1));
            return (0..degree).map(slice).collect();
        }
        vec![shard.clone()]
    }
}

/// A non-empty part of an array, and the device that writes it.
pub struct Slice {
    pub device: usize,
    pub region: Region,
}

/// A chunk that is written, and the slices that have elements in it.
pub struct ChunkWrite {
    pub chunk: usize,
    pub slices: Vec<usize>,
    /// Whether it also has elements that no slice gives.
    pub is_partial: bool,
}

/// The chunks that these slices of a view are stored in, in order.
pub fn plan_chunks(grid: &ChunkGrid, mapping: &Mapping, slices: &[Slice]) -> Vec<ChunkWrite> {
    let mut chunks: BTreeMap<usize, (Vec<usize>, usize)> = BTreeMap::new();
    for (position, slice) in slices.iter().enumerate() {
        for chunk in grid.overlapping(&mapping.image(&slice.region)) {
            if let Some((part, _)) = mapping.pull(&grid.region(chunk), &slice.region) {
                let (slices, count) = chunks.entry(chunk).or_default();
                slices.push(position);
                *count += part.len();
            }
        }
    }
    let stored = Region::whole(grid.shape());
    let describe = |(chunk, (slices, count))| ChunkWrite {
        chunk,
        slices,
        is_partial: stored
            .intersect(&grid.region(chunk))
            .is_some_and(|all| count < all.len()),
    };
    chunks.into_iter().map(describe).collect()
}

/// Plans the arrays of one `save`, one after another. The plan depends only on the arrays and
/// their order, so every process derives the same.
#[derive(Default)]
pub struct SavePlanner {
    /// The bytes given to each device so far.
    load: Vec<usize>,
}

impl SavePlanner {
    /// Slices that tile the array, and a grid whose chunks each lie in one slice.
    pub fn plan(
        &mut self,
        regions: &[Region],
        shape: &[usize],
        dtype: DType,
    ) -> Result<(Vec<Slice>, ChunkGrid)> {
        let mut shards = replica_groups(regions);
        shards.retain(|(shard, _)| !shard.is_empty());
        let cut = |split: Split| -> Result<_> {
            let slices = (shards.iter()).map(|(shard, on)| split.slices(shard, on.len(), dtype));
            let slices: Vec<_> = slices.collect();
            let grid = ChunkGrid::for_slices(shape, &slices.concat(), dtype.size())?;
            Ok((slices, grid))
        };
        let (slices, grid) = match cut(Split::all().threshold_bytes(SAVE_THRESHOLD_BYTES)) {
            Ok((slices, grid))
                if grid.is_regular()
                    && grid.len() == slices.iter().map(Vec::len).sum::<usize>() =>
            {
                (slices, grid)
            }
            _ => cut(Split::none())?,
        };

        self.load.resize(self.load.len().max(regions.len()), 0);
        let mut plan = Vec::new();
        for ((_, mut devices), slices) in shards.into_iter().zip(slices) {
            if slices.len() == 1 {
                devices.sort_by_key(|&device| self.load[device]);
            }
            for (device, region) in devices.into_iter().zip(slices) {
                self.load[device] = self.load[device].saturating_add(region.len() * dtype.size());
                plan.push(Slice { device, region });
            }
        }
        Ok((plan, grid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsplit_shards_go_to_the_least_loaded_replica() {
        let mut planner = SavePlanner::default();
        let writers = [900, 100, 100, 100, 100].map(|len| {
            let regions = vec![Region::whole([len]); 3];
            planner.plan(&regions, &[len], DType::F32).unwrap().0[0].device
        });
        assert_eq!(writers, [0, 1, 2, 1, 2]);
    }
}

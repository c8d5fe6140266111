//! Arrays restored into new memory.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::sync::Arc;

use memmap2::MmapMut;

use super::buffer::Buffer;
use super::dtype::{DType, Element};
use super::region::Region;
use super::sharding::{Sharding, replica_groups};
use super::strided::{self, Placement};
use super::target::{BufferMut, Target};
use super::value::Array;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

/// From this size, memory is mapped: aligned for direct reads, and on huge pages.
const MAPPED_BYTES: usize = 256 << 10;

/// Zeroed memory, aligned for every element type.
enum HostMemory {
    Heap(Vec<u64>, usize),
    Mapped(MmapMut),
}

impl HostMemory {
    fn zeroed(len_bytes: usize) -> Result<Self> {
        if len_bytes < MAPPED_BYTES {
            return Ok(Self::Heap(vec![0; len_bytes.div_ceil(8)], len_bytes));
        }
        map_huge_pages(len_bytes).map(Self::Mapped)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(words, len) => &mut bytemuck::cast_slice_mut(words)[..*len],
            Self::Mapped(map) => map,
        }
    }
}

/// Maps zeroed memory, on huge pages where the system has them.
pub fn map_huge_pages(len_bytes: usize) -> Result<MmapMut> {
    let failed = |cause: io::Error| Error::io(&format!("allocate {len_bytes} bytes"), cause);
    let map = MmapMut::map_anon(len_bytes).map_err(failed)?;
    #[cfg(target_os = "linux")]
    if let Err(cause) = map.advise(memmap2::Advice::HugePage) {
        log::debug!("no huge pages: {cause}");
    }
    Ok(map)
}

/// The memory for a [`HostArray`], before it is filled.
pub struct NewArray {
    dtype: DType,
    shape: Vec<usize>,
    sharding: Option<Sharding>,
    /// Each distinct region, with the devices that hold it.
    shards: Vec<(Region, Vec<usize>, HostMemory)>,
}

impl NewArray {
    pub fn new(dtype: DType, shape: Vec<usize>, sharding: Option<Sharding>) -> Result<Self> {
        limits::array_bytes(&shape, dtype.size())?;
        let regions = match &sharding {
            Some(sharding) => sharding.regions(&shape)?,
            None => vec![Region::whole(&shape)],
        };
        let shards = replica_groups(&regions)
            .into_iter()
            .map(|(region, devices)| {
                Ok((
                    region.clone(),
                    devices,
                    HostMemory::zeroed(region.len() * dtype.size())?,
                ))
            });
        Ok(Self {
            dtype,
            shape,
            sharding,
            shards: shards.collect::<Result<_>>()?,
        })
    }

    pub fn target(&mut self) -> Result<Target<'_>> {
        let parts = self.shards.iter_mut().map(|(region, _, memory)| {
            (
                region.clone(),
                BufferMut::from_bytes(self.dtype, memory.bytes_mut()),
            )
        });
        Target::from_parts(&self.shape, parts.collect())
    }

    pub fn finish(self) -> HostArray {
        let mut shards = BTreeMap::new();
        for (region, devices, memory) in self.shards {
            let shard = HostShard {
                dtype: self.dtype,
                region,
                memory: Arc::new(memory),
            };
            shards.extend(devices.into_iter().map(|device| (device, shard.clone())));
        }
        HostArray {
            shape: self.shape,
            sharding: self.sharding,
            shards: shards.into_values().collect(),
        }
    }
}

/// What one device holds of a [`HostArray`]. Replicas share their memory.
#[derive(Clone)]
pub struct HostShard {
    dtype: DType,
    region: Region,
    memory: Arc<HostMemory>,
}

impl HostShard {
    /// The part of the array that this is.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The elements as little-endian bytes, in row-major order.
    pub fn as_bytes(&self) -> &[u8] {
        match &*self.memory {
            HostMemory::Heap(words, len) => &bytemuck::cast_slice(words)[..*len],
            HostMemory::Mapped(map) => map,
        }
    }

    /// The elements in row-major order. `T` must be their dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype {
            let (has, asked) = (self.dtype, T::DTYPE);
            let message =
                format!("the array is {has}, not {asked}; read it with that dtype to cast");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        bytemuck::checked::try_cast_slice(self.as_bytes())
            .map_err(|_| Error::invalid("the bool array has bytes other than 0 and 1; read those"))
    }
}

impl AsRef<[u8]> for HostShard {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl fmt::Debug for HostShard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostShard({} {})", self.dtype, self.region)
    }
}

/// An array restored into new memory. Clones share that memory.
#[derive(Clone, Debug)]
pub struct HostArray {
    shape: Vec<usize>,
    sharding: Option<Sharding>,
    /// Never empty.
    shards: Vec<HostShard>,
}

impl HostArray {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.shards[0].dtype
    }

    /// The shape of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The sharding that it was restored on, if any.
    pub fn sharding(&self) -> Option<&Sharding> {
        self.sharding.as_ref()
    }

    /// The shard of each device, in device order. Without a sharding there is one.
    pub fn shards(&self) -> &[HostShard] {
        &self.shards
    }

    /// The whole array as little-endian bytes, in row-major order. It must lie in one piece.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        Ok(self.whole()?.as_bytes())
    }

    /// The whole array in row-major order. It must lie in one piece, and `T` must be its dtype.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.whole()?.as_slice()
    }

    /// Copies the whole array, on any sharding, into a row-major vector.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let whole = Region::whole(&self.shape);
        let mut elements = vec![T::default(); whole.len()];
        let regions: Vec<_> = self.shards.iter().map(|s| s.region.clone()).collect();
        for (region, devices) in replica_groups(&regions) {
            let shard = self.shards[devices[0]].as_slice::<T>()?;
            let shape = region.shape();
            let (from, to) = (
                Placement::row_major(&shape),
                Placement::inside(region, &whole),
            );
            strided::for_each_run(&shape, &from, &to, |run| {
                elements[run.to..][..run.len].copy_from_slice(&shard[run.from..][..run.len]);
            });
        }
        Ok(elements)
    }

    /// The same memory as a shared array, to be saved again.
    pub fn to_array(&self) -> Result<Array<'static>> {
        let buffer = |shard: &HostShard| Buffer::from_shared_bytes(shard.dtype, shard.clone());
        match &self.sharding {
            Some(sharding) => Array::sharded(sharding, &self.shape, self.shards.iter().map(buffer)),
            None => Array::new(buffer(&self.shards[0]), &self.shape),
        }
    }

    fn whole(&self) -> Result<&HostShard> {
        let whole = Region::whole(&self.shape);
        let found = self.shards.iter().find(|s| s.region.len() == whole.len());
        found.ok_or_else(|| {
            Error::invalid("the array is in several shards; use `shards` or `to_vec`")
        })
    }
}

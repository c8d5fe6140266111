//! An array of any framework, as `shardpoint._core.arrays.Leaf` describes it.
//!
//! A [`Leaf`] becomes the library's `Array` in a save and its `Target` in a restore, with no copy.
//! Each of its shards lies in `host` memory, on a CUDA GPU, or behind a `callback` into Python.
//! `kept` has the shards that a background save goes on reading after its call.
//! `sharding` is the class with which Python says where the shards belong. `numpy` and `torch` make
//! the leaves of ordinary arrays by themselves.

mod callback;
mod host;
mod kept;
pub mod numpy;
mod sharding;
pub mod torch;

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardpoint::{
    Array, BoxError, Buffer, BufferMut, CudaMemory, DType, Region, Result, Sink, Target,
};

use crate::error::{OrRaise, invalid};
use callback::Callback;
use host::HostMemory;
pub use sharding::Sharding;

/// An array whose memory is Python's, and stays valid while this lives.
///
/// As with NumPy's own functions that release the GIL, no other thread may change an array while a
/// call uses it.
pub struct Leaf {
    pub dtype: DType,
    pub shape: Vec<usize>,
    sharding: Option<shardpoint::Sharding>,
    /// Whether `shards` may lack some of the sharding's devices, which other processes then have.
    is_local: bool,
    has_undeclared_replicas: bool,
    /// The box of the array that each shard holds, if it has no sharding and is not whole.
    regions: Option<Vec<Region>>,
    shards: Vec<Shard>,
}

struct Shard {
    device: usize,
    data: ShardData,
    /// Where the elements lie, or `None` if they are reached through a callback.
    view: Option<MemoryView>,
    _owner: Py<PyAny>,
}

/// The fields of Python's `Leaf`, in its order.
#[derive(FromPyObject)]
struct PyLeaf<'py>(
    Bound<'py, PyAny>,
    Vec<usize>,
    Vec<(usize, Bound<'py, PyAny>)>,
    Option<Bound<'py, Sharding>>,
    bool,
    bool,
    Option<Vec<Vec<(usize, usize)>>>,
);

/// The fields of Python's `Memory`: the owner, the address, the shape, the strides, the GPU, and
/// whether the elements are immutable.
#[derive(FromPyObject)]
struct PyMemory(
    Py<PyAny>,
    usize,
    Vec<usize>,
    Option<Vec<isize>>,
    Option<usize>,
    bool,
);

enum ShardData {
    Host(HostMemory),
    Cuda(CudaMemory),
    Callback(Callback),
    /// Only a save has this.
    Kept(Buffer<'static>),
}

/// Where a shard's elements lie. Two arrays of one dtype and sharding with equal views are one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MemoryView {
    address: usize,
    shape: Vec<usize>,
    /// The strides in elements, or `None` if the shard is row-major.
    strides: Option<Vec<isize>>,
    /// The addresses from the lowest element to past the highest.
    pub span: Range<usize>,
}

fn parse_dtype(name: &str) -> PyResult<DType> {
    let known = DType::ALL.iter().find(|dtype| dtype.name() == name);
    known
        .copied()
        .ok_or_else(|| invalid(format!("the dtype {name} is not supported")))
}

/// Describes row-major elements on a GPU, which its queued work may still be using.
///
/// # Safety
///
/// The GPU must keep that many elements at `address` for as long as the result is used.
unsafe fn busy_memory(
    gpu: usize,
    address: usize,
    dtype: DType,
    shape: &[usize],
) -> PyResult<CudaMemory> {
    // SAFETY: the caller vouches for the elements, and no copy begins before that work has ended.
    let memory = unsafe { CudaMemory::new(gpu, address as u64, dtype, shape) };
    memory.map(CudaMemory::after_queued_work).or_raise()
}

impl<'py> FromPyObject<'_, 'py> for Leaf {
    type Error = PyErr;

    fn extract(leaf: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let PyLeaf(dtype, shape, shards, sharding, is_local, has_undeclared_replicas, regions) =
            leaf.extract()?;
        let dtype = parse_dtype(dtype.extract()?)?;
        let shards = shards
            .into_iter()
            .map(|(device, data)| Shard::new(device, data, dtype));
        let region = |axes: Vec<_>| Region::new(axes.into_iter().map(|(start, end)| start..end));
        Ok(Self {
            regions: regions.map(|all| all.into_iter().map(region).collect()),
            shards: shards.collect::<PyResult<_>>()?,
            sharding: sharding.map(|sharding| sharding.get().0.clone()),
            dtype,
            shape,
            is_local,
            has_undeclared_replicas,
        })
    }
}

impl Shard {
    /// `data` is a `PyMemory`, a read callback, or a pair of a read callback and a digest callback.
    fn new(device: usize, data: Bound<'_, PyAny>, dtype: DType) -> PyResult<Self> {
        let callback = match data.cast::<PyTuple>() {
            Err(_) => Some((data.clone().unbind(), None)),
            Ok(pair) if pair.len() == 2 => Some(pair.extract()?),
            Ok(_) => None,
        };
        if let Some((piece, digest)) = callback {
            let _owner = data.py().None();
            let data = ShardData::Callback(Callback { piece, digest });
            return Ok(Self {
                device,
                data,
                view: None,
                _owner,
            });
        }
        let PyMemory(_owner, address, shape, strides, gpu, is_immutable) = data.extract()?;
        let view = MemoryView {
            span: host::span(address, &shape, strides.as_deref(), dtype),
            address,
            shape,
            strides,
        };
        // SAFETY: the owner keeps the elements that the view describes. Whoever describes a GPU's
        // memory gives no strides, and calls it immutable only once it has been computed.
        let data = unsafe {
            match gpu {
                None if is_immutable && view.strides.is_none() && !view.span.is_empty() => {
                    ShardData::Kept(kept::immutable(_owner.clone_ref(data.py()), &view, dtype))
                }
                None => ShardData::Host(HostMemory::new(view.clone(), dtype)),
                Some(gpu) if is_immutable => ShardData::Cuda(
                    CudaMemory::new(gpu, address as u64, dtype, &view.shape).or_raise()?,
                ),
                Some(gpu) => ShardData::Cuda(busy_memory(gpu, address, dtype, &view.shape)?),
            }
        };
        Ok(Self {
            device,
            data,
            view: Some(view),
            _owner,
        })
    }

    fn buffer(&self, dtype: DType) -> Buffer<'_> {
        match &self.data {
            ShardData::Host(host) => host.buffer(),
            ShardData::Cuda(memory) => memory.into(),
            ShardData::Callback(callback) => Buffer::from_source(dtype, callback),
            ShardData::Kept(buffer) => buffer.clone(),
        }
    }

    fn buffer_mut(&mut self, dtype: DType) -> BufferMut<'_> {
        match &mut self.data {
            ShardData::Host(host) => host.buffer_mut(),
            ShardData::Cuda(memory) => memory.into(),
            ShardData::Callback(callback) => BufferMut::from_sink(dtype, callback),
            ShardData::Kept(_) => unreachable!("no restore fills immutable or lent memory"),
        }
    }

    fn sink(&self) -> &dyn Sink {
        match &self.data {
            ShardData::Host(host) => host,
            ShardData::Cuda(memory) => memory,
            ShardData::Callback(callback) => callback,
            ShardData::Kept(_) => unreachable!("no restore fills immutable or lent memory"),
        }
    }
}

/// Two leaves with equal identities are one array under two names.
#[derive(PartialEq, Eq, Hash)]
pub struct ArrayIdentity {
    dtype: DType,
    sharding: Option<shardpoint::Sharding>,
    /// The shape and the boxes of an array that is made of regions.
    regions: Option<(Vec<usize>, Vec<Region>)>,
    views: Vec<MemoryView>,
}

impl Leaf {
    /// Describes an array that lies whole and row-major in the memory of `gpu`, or of the host.
    ///
    /// # Safety
    ///
    /// `owner` keeps that many elements at `address`.
    pub unsafe fn row_major(
        owner: &Bound<'_, PyAny>,
        address: usize,
        gpu: Option<usize>,
        dtype: DType,
        shape: Vec<usize>,
    ) -> PyResult<Self> {
        let view = MemoryView {
            span: host::span(address, &shape, None, dtype),
            address,
            shape: shape.clone(),
            strides: None,
        };
        let shard = Shard {
            device: 0,
            // SAFETY: the caller vouches for the elements.
            data: unsafe {
                match gpu {
                    Some(gpu) => ShardData::Cuda(busy_memory(gpu, address, dtype, &shape)?),
                    None => ShardData::Host(HostMemory::new(view.clone(), dtype)),
                }
            },
            view: Some(view),
            _owner: owner.clone().unbind(),
        };
        Ok(Self {
            dtype,
            shape,
            sharding: None,
            is_local: false,
            has_undeclared_replicas: false,
            regions: None,
            shards: vec![shard],
        })
    }

    /// Returns the array to save.
    pub fn array(&self) -> Result<Array<'_>> {
        let mut shards = self
            .shards
            .iter()
            .map(|shard| (shard.device, shard.buffer(self.dtype)));
        if let Some(regions) = self.regions.clone().filter(|_| !self.shards.is_empty()) {
            let parts = regions.into_iter().zip(shards.map(|shard| shard.1));
            return Array::from_regions(&self.shape, parts);
        }
        match &self.sharding {
            None => match shards.next() {
                Some((_, buffer)) => Array::new(buffer, &self.shape),
                // Another process holds the array. A save without that process refuses it.
                None => Array::remote(
                    &shardpoint::Sharding::single_device(),
                    &self.shape,
                    self.dtype,
                ),
            },
            Some(sharding) if self.shards.is_empty() => {
                Array::remote(sharding, &self.shape, self.dtype)
            }
            Some(sharding) if self.has_undeclared_replicas => {
                Array::local(sharding, &self.shape, shards).map(Array::with_undeclared_replicas)
            }
            Some(sharding) if self.is_local => Array::local(sharding, &self.shape, shards),
            Some(sharding) => Array::sharded(sharding, &self.shape, shards.map(|shard| shard.1)),
        }
    }

    pub fn is_sharded_over_processes(&self) -> bool {
        (self.is_local && self.sharding.is_some())
            || self.regions.is_some()
            || self.is_held_elsewhere()
    }

    /// Whether the array lies whole on the devices of another process.
    pub fn is_held_elsewhere(&self) -> bool {
        self.regions.is_none() && self.sharding.is_none() && self.shards.is_empty()
    }

    /// Returns the target to fill, or `None` if this process holds nothing of the array. No other
    /// target may have any of its memory.
    pub fn target(&mut self) -> Result<Option<Target<'_>>> {
        let dtype = self.dtype;
        let mut shards = self
            .shards
            .iter_mut()
            .map(|s| (s.device, s.buffer_mut(dtype)))
            .peekable();
        match &self.sharding {
            _ if shards.peek().is_none() => None,
            Some(sharding) => Some(Target::local(sharding, &self.shape, shards)),
            None => match self.regions.clone() {
                Some(regions) => {
                    let parts = regions.into_iter().zip(shards.map(|shard| shard.1));
                    Some(Target::from_regions(&self.shape, parts))
                }
                None => (shards.next()).map(|(_, buffer)| Target::new(buffer, &self.shape)),
            },
        }
        .transpose()
    }

    /// Returns the views of the shards that lie in memory and have elements.
    pub fn views(&self) -> impl Iterator<Item = &MemoryView> {
        self.shards
            .iter()
            .filter_map(|shard| shard.view.as_ref())
            .filter(|view| !view.span.is_empty())
    }

    /// Returns `None` if no element lies in memory that Rust can see.
    pub fn identity(&self) -> Option<ArrayIdentity> {
        let views = Vec::from_iter(self.views().cloned());
        (!views.is_empty()).then(|| ArrayIdentity {
            dtype: self.dtype,
            sharding: self.sharding.clone(),
            regions: (self.regions.clone()).map(|regions| (self.shape.clone(), regions)),
            views,
        })
    }

    /// Whether each shard is the whole array.
    pub fn is_whole(&self) -> bool {
        let is_replicated = |sharding: &shardpoint::Sharding| sharding.partition() == Some(&[]);
        self.regions.is_none() && self.sharding.as_ref().is_none_or(is_replicated)
    }

    pub fn size_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_bytes()
    }

    /// Sets all the elements of an array that is [whole](Self::is_whole).
    pub fn fill(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        let whole = Region::whole(&self.shape);
        let mut shards = self.shards.iter().filter(|_| !bytes.is_empty());
        shards.try_for_each(|shard| shard.sink().write_region(&whole, bytes))
    }
}

//! An array to be saved.

use super::buffer::{Buffer, Storage};
use super::dtype::{DType, Element};
use super::raw::RawBytes;
use super::region::Region;
use super::sharding::Sharding;
use super::source::{Elements, Holding};
use crate::error::{Error, Result};
use crate::limits;

/// An array to be saved: a shape, and one [`Buffer`] for all of it or one for each device.
///
/// ```
/// use shardpoint::{Array, Mesh, Sharding};
///
/// let whole = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
///
/// let rows = Sharding::partitioned(&Mesh::new([("model", 2)])?, &[&["model"]])?;
/// let sharded = Array::sharded(&rows, [2, 2], [vec![1.0f32, 2.0], vec![3.0, 4.0]])?;
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Array<'a> {
    dtype: DType,
    shape: Vec<usize>,
    sharding: Option<Sharding>,
    /// The region of each device.
    regions: Vec<Region>,
    buffers: Buffers<'a>,
}

#[derive(Clone, Debug)]
enum Buffers<'a> {
    Whole(Buffer<'a>),
    PerDevice(Vec<Buffer<'a>>),
}

impl<'a> Array<'a> {
    /// An array in one buffer.
    pub fn new(buffer: impl Into<Buffer<'a>>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (buffer, shape) = (buffer.into(), shape.as_ref());
        limits::array_bytes(shape, buffer.dtype.size())?;
        buffer.check(shape)?;
        Ok(Self {
            dtype: buffer.dtype,
            shape: shape.to_vec(),
            sharding: None,
            regions: vec![Region::whole(shape)],
            buffers: Buffers::Whole(buffer),
        })
    }

    /// An array that borrows a row-major slice.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::new(elements, shape)
    }

    /// An array in one buffer for each device, in device order. Replicas must hold equal values:
    /// any of them may be the one that is read.
    pub fn sharded(
        sharding: &Sharding,
        shape: impl AsRef<[usize]>,
        shards: impl IntoIterator<Item = impl Into<Buffer<'a>>>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        let shards: Vec<Buffer<'a>> = shards.into_iter().map(Into::into).collect();
        let regions = sharding.regions_for(shape, shards.len())?;
        let dtype = common_dtype(shards.iter().map(|shard| shard.dtype))?;
        limits::array_bytes(shape, dtype.size())?;
        for (device, (shard, region)) in shards.iter().zip(&regions).enumerate() {
            (shard.check(&region.shape())).map_err(|e| e.context(format!("device {device}")))?;
        }
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            sharding: Some(sharding.clone()),
            regions,
            buffers: Buffers::PerDevice(shards),
        })
    }

    /// Stores an array that is in one buffer as though the devices of `sharding` held it.
    pub fn with_sharding(mut self, sharding: &Sharding) -> Result<Self> {
        if let Buffers::PerDevice(_) = self.buffers {
            return Err(Error::invalid(
                "an array that is made of shards cannot take another sharding",
            ));
        }
        self.regions = sharding.regions(&self.shape)?;
        self.sharding = Some(sharding.clone());
        Ok(self)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The sharding, if it has one.
    pub fn sharding(&self) -> Option<&Sharding> {
        self.sharding.as_ref()
    }

    /// The bytes of the whole array, replicas counted once.
    pub fn size_bytes(&self) -> usize {
        Region::whole(&self.shape).len() * self.dtype.size()
    }

    pub(crate) fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// The same array without a lifetime, if all its buffers are shared.
    pub(crate) fn to_shared(&self) -> Option<Array<'static>> {
        let buffers = match &self.buffers {
            Buffers::Whole(buffer) => Buffers::Whole(buffer.to_shared()?),
            Buffers::PerDevice(shards) => Buffers::PerDevice(
                shards
                    .iter()
                    .map(Buffer::to_shared)
                    .collect::<Option<_>>()?,
            ),
        };
        Some(Array {
            dtype: self.dtype,
            shape: self.shape.clone(),
            sharding: self.sharding.clone(),
            regions: self.regions.clone(),
            buffers,
        })
    }

    /// A device's buffer as the pools see it. `lazy` has its bytes, if it makes them on demand.
    pub(crate) fn holding<'s>(&'s self, device: usize, lazy: &'s [u8]) -> Result<Holding<'s>> {
        let (buffer, region) = self.buffer_of(device);
        let memory = |bytes| Elements::Memory(bytes, buffer.placement(&region.shape()));
        let elements = match &buffer.storage {
            Storage::Shared(bytes) => memory(RawBytes::new((**bytes).as_ref())),
            Storage::Borrowed(bytes) => memory(*bytes),
            Storage::Lazy(_) => {
                buffer.check_len(lazy.len(), &self.shape)?;
                memory(RawBytes::new(lazy))
            }
            Storage::Source(source) => Elements::Custom(*source),
            Storage::OwnedSource(source) => Elements::Custom(&**source),
        };
        Ok(Holding {
            elements,
            region,
            element_bytes: self.dtype.size(),
        })
    }

    /// The buffer in which a device's shard lies, and the region that the buffer holds.
    pub(crate) fn buffer_of(&self, device: usize) -> (&Buffer<'a>, Region) {
        match &self.buffers {
            Buffers::Whole(buffer) => (buffer, Region::whole(&self.shape)),
            Buffers::PerDevice(shards) => (&shards[device], self.regions[device].clone()),
        }
    }
}

/// The dtype that all the devices of an array share.
pub fn common_dtype(dtypes: impl Iterator<Item = DType>) -> Result<DType> {
    let mut dtypes = dtypes.enumerate();
    let (_, first) = (dtypes.next()).ok_or_else(|| Error::invalid("an array needs a buffer"))?;
    match dtypes.find(|&(_, dtype)| dtype != first) {
        Some((device, other)) => Err(Error::invalid(format!(
            "the buffer of device 0 is {first}, but that of device {device} is {other}"
        ))),
        None => Ok(first),
    }
}

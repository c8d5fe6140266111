//! Arrays in the memory of an NVIDIA GPU.
//!
//! [`CudaMemory`] is a [`Source`] and a [`Sink`], which cuts each region into evenly spaced rows.
//! `driver` copies those on streams, `queue` orders such copies by events, and `digest` runs the
//! digest's kernel. All call the functions that `library` loads.

mod digest;
mod driver;
mod library;
mod queue;

use std::fmt;
use std::sync::Arc;

use super::buffer::{Buffer, check_packed_len};
use super::device::{DeviceInfo, QueuedCopy};
use super::dtype::DType;
use super::region::Region;
use super::sink::Sink;
use super::source::Source;
use super::strided::{self, Placement};
use super::target::BufferMut;
use crate::error::{BoxError, Error, Result};
use crate::limits;
use driver::{CudaStream, Gpu, Rows, WorkMark};
pub use queue::CudaQueue;

/// A row-major array or shard in the memory of an NVIDIA GPU, to save from or restore into.
///
/// Pieces are copied on separate streams, to and from the checkpointer's staging memory, which is
/// page-locked for that purpose. So the copies stay inside the budget, and overlap with the writes
/// and reads. The driver is loaded at the first use. **This has run only against a stand-in for the
/// driver, and not on a GPU.**
///
/// ```no_run
/// # let address = 0;
/// use shardpoint::{Array, Checkpoint, CudaMemory, DType, State, Target, Targets};
///
/// // SAFETY: GPU 0 has that much memory at the address, and no kernel is using it.
/// let mut weights = unsafe { CudaMemory::new(0, address, DType::BF16, [4096, 4096])? };
/// let mut state = State::new();
/// state.insert("w", Array::new(&weights, [4096, 4096])?)?;
/// shardpoint::save("ckpt/100", &state)?;
///
/// let mut targets = Targets::new();
/// targets.insert("w", Target::new(&mut weights, [4096, 4096])?)?;
/// Checkpoint::open("ckpt/100")?.restore_into(&mut targets)?;
/// # Ok::<(), shardpoint::Error>(())
/// ```
pub struct CudaMemory {
    gpu: &'static Gpu,
    address: u64,
    dtype: DType,
    shape: Vec<usize>,
    earlier_work: EarlierWork,
}

/// What a copy to or from the memory must come after.
enum EarlierWork {
    Ended,
    /// Work on any stream, which the first copy waits for.
    Marked(WorkMark),
    /// The work that this queue waits for. A snapshot only queues its copies there.
    Before(Arc<CudaQueue>),
}

impl CudaMemory {
    /// Describes the elements at `address`, in the primary context of the GPU with this number.
    /// That is the context which the CUDA runtime, PyTorch and JAX use.
    ///
    /// # Safety
    ///
    /// The memory must have the size of the shape, and must outlive the result. Whenever a save or
    /// restore is called with it, all earlier work on the memory must have ended, and none may
    /// begin until that call returns.
    pub unsafe fn new(
        gpu: usize,
        address: u64,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref().to_vec();
        let bytes = limits::array_bytes(&shape, dtype.size_bytes())? as u64;
        if bytes > 0 && (address == 0 || address.checked_add(bytes).is_none()) {
            let message = format!("no device has {bytes} bytes at the address {address:#x}");
            return Err(Error::invalid(message));
        }
        Ok(Self {
            gpu: Gpu::get(gpu)?,
            address,
            dtype,
            shape,
            earlier_work: EarlierWork::Ended,
        })
    }

    /// Has a save or restore wait for the work that the GPU has now, which then need not have ended
    /// at the call. The GPU goes on with that work while the save or restore is planned.
    #[doc(hidden)]
    pub fn after_queued_work(self) -> Self {
        Self {
            earlier_work: EarlierWork::Marked(self.gpu.mark_work()),
            ..self
        }
    }

    /// Has a save read the memory after the work that `queue` waits for, which then need not have
    /// ended at the call. A snapshot only queues its copies there, so later work must wait for the
    /// queue too.
    #[doc(hidden)]
    pub fn queued_on(&self, queue: Arc<CudaQueue>) -> Self {
        Self {
            earlier_work: EarlierWork::Before(queue),
            shape: self.shape.clone(),
            ..*self
        }
    }

    /// The number of its GPU.
    #[doc(hidden)]
    pub fn gpu(&self) -> usize {
        self.gpu.number
    }

    fn wait_for_earlier_work(&self) -> Result<(), BoxError> {
        match &self.earlier_work {
            EarlierWork::Ended => Ok(()),
            EarlierWork::Marked(mark) => self.gpu.wait_for(*mark),
            EarlierWork::Before(queue) => queue.wait_for_start(),
        }
    }

    fn on_device(&self) -> Option<DeviceInfo<'_>> {
        Some(DeviceInfo {
            shape: &self.shape,
            pinner: self.gpu,
        })
    }

    /// Cuts `region` into groups of evenly spaced rows, and calls `copy` to queue each group. The
    /// rows are packed on the host.
    fn for_each_group(
        &self,
        region: &Region,
        host_bytes: usize,
        copy: impl Fn(&Rows) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let shape = region.extents();
        let size = self.dtype.size_bytes();
        region.check_inside(&self.shape)?;
        check_packed_len(host_bytes, self.dtype, &shape)?;
        let on_device = Placement::inside(region, &Region::whole(&self.shape));
        let mut pending = None::<Rows>;
        let mut queued = Ok(());
        strided::for_each_run(&shape, &on_device, &Placement::row_major(&shape), |run| {
            let address = self.address + (run.from * size) as u64;
            if queued.is_ok() && !pending.as_mut().is_some_and(|rows| rows.extend(address)) {
                let full = pending.replace(Rows::one(address, run.to * size, run.len * size));
                queued = full.map_or(Ok(()), |rows| copy(&rows));
            }
        });
        queued.and_then(|()| pending.map_or(Ok(()), |rows| copy(&rows)))
    }

    /// Has `copy` queue each group of rows of `region`, and returns once the stream has finished
    /// with them.
    fn transfer(
        &self,
        region: &Region,
        host_bytes: usize,
        copy: impl Fn(&CudaStream, &Rows) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        self.wait_for_earlier_work()?;
        (self.gpu)
            .on_stream(|stream| self.for_each_group(region, host_bytes, |rows| copy(stream, rows)))
    }
}

impl Source for CudaMemory {
    fn copy_region(&self, region: &Region, out: &mut [u8]) -> Result<(), BoxError> {
        let host = out.as_mut_ptr();
        // SAFETY: the rows lie in `out` and in the shape, and `transfer` waits for the copies.
        self.transfer(region, out.len(), |stream, rows| unsafe {
            stream.download(rows, host)
        })
    }

    unsafe fn queue_region(
        &self,
        region: &Region,
        out: &mut [u8],
    ) -> Result<Option<Box<dyn QueuedCopy>>, BoxError> {
        let EarlierWork::Before(queue) = &self.earlier_work else {
            return self.copy_region(region, out).map(|()| None);
        };
        let host = out.as_mut_ptr();
        let queued = queue.enqueue(|stream| {
            // SAFETY: the rows lie in the shape and in `out`, which the caller keeps meanwhile.
            let download = |rows: &Rows| unsafe { stream.download(rows, host) };
            self.for_each_group(region, out.len(), download)
        });
        queued.map(Some)
    }

    fn digest(&self) -> Result<Option<u64>, BoxError> {
        self.wait_for_earlier_work()?;
        let len_bytes = Region::whole(&self.shape).len() * self.dtype.size_bytes();
        // SAFETY: the caller of `new` promised that the memory exists and is idle during a save.
        unsafe { digest::digest(self.gpu, self.address, len_bytes) }
    }
}

impl Sink for CudaMemory {
    fn write_region(&self, region: &Region, bytes: &[u8]) -> Result<(), BoxError> {
        let host = bytes.as_ptr();
        // SAFETY: the rows lie in `bytes` and in the shape, and `transfer` waits for the copies.
        self.transfer(region, bytes.len(), |stream, rows| unsafe {
            stream.upload(rows, host)
        })
    }

    fn as_source(&self) -> Option<&dyn Source> {
        Some(self)
    }
}

impl<'a> From<&'a CudaMemory> for Buffer<'a> {
    fn from(elements: &'a CudaMemory) -> Self {
        let mut buffer = Self::from_source(elements.dtype, elements);
        buffer.device = elements.on_device();
        buffer
    }
}

impl<'a> From<&'a mut CudaMemory> for BufferMut<'a> {
    fn from(elements: &'a mut CudaMemory) -> Self {
        Self {
            device: elements.on_device(),
            ..Self::from_sink(elements.dtype, elements)
        }
    }
}

impl fmt::Debug for CudaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "CudaMemory({} {:?} at {:#x} of GPU {})",
            self.dtype, self.shape, self.address, self.gpu.number
        )
    }
}

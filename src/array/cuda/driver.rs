//! Contexts, streams, copies and pinned memory, on top of the driver's functions.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{
    self, CUmemorytype::CU_MEMORYTYPE_DEVICE, CUmemorytype::CU_MEMORYTYPE_HOST,
};
use parking_lot::Mutex;

use super::library::CudaDriver;
use crate::array::device::{PinGuard, Pinner};
use crate::error::{BoxError, Error, ErrorKind, Result};

/// The largest distance between rows that every GPU takes in one copy.
const MAX_PITCH_BYTES: u64 = i32::MAX as u64;

/// A GPU's primary context, which is kept for as long as the process runs.
pub struct Gpu {
    pub number: usize,
    pub driver: &'static CudaDriver,
    context: sys::CUcontext,
    /// The streams that no thread is using.
    idle_streams: Mutex<Vec<CudaStream>>,
    /// How many [`WorkMark`]s have been made, and how many of them the GPU is known to have passed.
    marks_made: AtomicU64,
    marks_passed: Mutex<u64>,
}

/// Stands for all the work that a GPU had, on any stream, at some moment.
#[derive(Clone, Copy)]
pub struct WorkMark(u64);

/// A stream of our own. It does not wait for the default stream, on which the job computes.
pub struct CudaStream {
    pub driver: &'static CudaDriver,
    pub handle: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Gpu {}
// SAFETY: a stream's handle, too, may be used from any thread.
unsafe impl Send for CudaStream {}
// SAFETY: the driver orders the calls that several threads make on one stream.
unsafe impl Sync for CudaStream {}

/// Rows that are evenly spaced on the device, and packed on the host.
pub struct Rows {
    address: u64,
    host_offset: usize,
    row_bytes: usize,
    pitch_bytes: u64,
    count: usize,
}

impl Rows {
    pub fn one(address: u64, host_offset: usize, row_bytes: usize) -> Self {
        Self {
            address,
            host_offset,
            row_bytes,
            pitch_bytes: 0,
            count: 1,
        }
    }

    /// Adds the row at `address` if it keeps the spacing, and returns whether it did.
    pub fn extend(&mut self, address: u64) -> bool {
        if self.count == 1 {
            self.pitch_bytes = address - self.address;
        }
        let fits = self.pitch_bytes <= MAX_PITCH_BYTES
            && address == self.address + self.count as u64 * self.pitch_bytes;
        self.count += usize::from(fits);
        fits
    }

    /// The fields of a two-dimensional copy that are the same in both directions.
    fn description(&self) -> sys::CUDA_MEMCPY2D {
        sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CU_MEMORYTYPE_HOST,
            srcHost: null_mut(),
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: self.row_bytes,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CU_MEMORYTYPE_HOST,
            dstHost: null_mut(),
            dstDevice: 0,
            dstArray: null_mut(),
            dstPitch: self.row_bytes,
            WidthInBytes: self.row_bytes,
            Height: self.count,
        }
    }
}

impl Gpu {
    /// Returns the GPU with this number, and opens it at the first call.
    pub fn get(number: usize) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        static PROCESS: OnceLock<u32> = OnceLock::new();
        if *PROCESS.get_or_init(std::process::id) != std::process::id() {
            return Err(Error::new(
                ErrorKind::Misuse,
                "CUDA cannot be used after a fork",
            ));
        }
        let mut gpus = GPUS.lock();
        if let Some(gpu) = gpus.get(&number) {
            return Ok(gpu);
        }
        let unusable = |cause| {
            Error::caused(
                ErrorKind::Unsupported,
                &format!("cannot use GPU {number}"),
                cause,
            )
        };
        let gpu = Box::leak(Box::new(Self::open(number).map_err(unusable)?));
        Ok(gpus.entry(number).or_insert(gpu))
    }

    fn open(number: usize) -> Result<Self, BoxError> {
        let driver = CudaDriver::get()?;
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: each call gets a valid pointer for its result.
        unsafe {
            driver.check("start", (driver.cuInit)(0))?;
            driver.check(
                "find it",
                (driver.cuDeviceGet)(&mut device, number.try_into()?),
            )?;
            driver.check(
                "open it",
                (driver.cuDevicePrimaryCtxRetain)(&mut context, device),
            )?;
        }
        Ok(Self {
            number,
            driver,
            context,
            idle_streams: Mutex::default(),
            marks_made: AtomicU64::new(0),
            marks_passed: Mutex::new(0),
        })
    }

    /// Runs `calls` in this GPU's context. The thread may be the caller's, so it gets its earlier
    /// context and capture mode back afterwards.
    pub fn in_context<T>(
        &self,
        calls: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        let driver = self.driver;
        // SAFETY: the context is never released.
        driver.check("enter its context", unsafe {
            (driver.cuCtxPushCurrent_v2)(self.context)
        })?;
        // In the default mode, a wait in this thread would fail while another thread captures a
        // CUDA graph, and would fail that capture too. Our streams are never part of one.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        let mut swap_mode = || {
            // SAFETY: the call gets a valid pointer to a mode.
            let code = unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
            driver.check("set a thread's capture mode", code)
        };
        let result = swap_mode().and_then(|()| {
            let result = calls();
            let swapped = swap_mode();
            result.and_then(|value| swapped.map(|()| value))
        });
        // SAFETY: this pops the context that was pushed above.
        let left = driver.check("leave its context", unsafe {
            (driver.cuCtxPopCurrent_v2)(&mut null_mut())
        });
        result.and_then(|value| left.map(|()| value))
    }

    /// Marks the work that is queued now. It does not call the driver, so it costs nothing.
    pub fn mark_work(&self) -> WorkMark {
        WorkMark(self.marks_made.fetch_add(1, Ordering::SeqCst) + 1)
    }

    /// Blocks until the work before `mark` has ended. One wait serves all the marks made so far.
    pub fn wait_for(&self, mark: WorkMark) -> Result<(), BoxError> {
        let mut passed = self.marks_passed.lock();
        if *passed < mark.0 {
            let made = self.marks_made.load(Ordering::SeqCst);
            // SAFETY: the call needs only a current context.
            let wait = || unsafe { (self.driver.cuCtxSynchronize)() };
            self.in_context(|| self.driver.check("finish the job's earlier work", wait()))?;
            *passed = made;
        }
        Ok(())
    }

    /// Lets `queue` put work on a stream that no other thread is using. Then waits for that work,
    /// even after an error.
    pub fn on_stream(
        &self,
        queue: impl FnOnce(&CudaStream) -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let driver = self.driver;
        self.in_context(|| {
            let stream = self.take_stream()?;
            let queued = queue(&stream);
            // SAFETY: the stream is never destroyed.
            let ended = driver.check("finish a copy", unsafe {
                (driver.cuStreamSynchronize)(stream.handle)
            });
            self.give_back(stream);
            queued.and(ended)
        })
    }

    /// Returns a stream that no other thread is using. Call it in the GPU's context.
    pub fn take_stream(&self) -> Result<CudaStream, BoxError> {
        let idle = self.idle_streams.lock().pop();
        idle.map_or_else(|| CudaStream::new(self.driver), Ok)
    }

    pub fn give_back(&self, stream: CudaStream) {
        self.idle_streams.lock().push(stream);
    }
}

impl CudaStream {
    fn new(driver: &'static CudaDriver) -> Result<Self, BoxError> {
        let mut handle = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call gets a valid pointer for its result.
        driver.check("make a stream", unsafe {
            (driver.cuStreamCreate)(&mut handle, flags)
        })?;
        Ok(Self { driver, handle })
    }

    /// Queues a copy of `rows` from the GPU to the host.
    ///
    /// # Safety
    ///
    /// The GPU and `host` must both have the rows, and nothing else may use those until the stream
    /// has been waited for.
    pub unsafe fn download(&self, rows: &Rows, host: *mut u8) -> Result<(), BoxError> {
        let Self { driver, handle } = *self;
        let host = host.wrapping_add(rows.host_offset).cast();
        let description = sys::CUDA_MEMCPY2D {
            srcMemoryType: CU_MEMORYTYPE_DEVICE,
            srcDevice: rows.address,
            srcPitch: rows.pitch_bytes as usize,
            dstHost: host,
            ..rows.description()
        };
        // SAFETY: the caller vouches for the rows on both sides.
        driver.check("copy from the GPU", unsafe {
            match rows.count {
                1 => (driver.cuMemcpyDtoHAsync_v2)(host, rows.address, rows.row_bytes, handle),
                _ => (driver.cuMemcpy2DAsync_v2)(&description, handle),
            }
        })
    }

    /// Queues a copy of `rows` from the host to the GPU.
    ///
    /// # Safety
    ///
    /// The requirements are those of [`download`](Self::download).
    pub unsafe fn upload(&self, rows: &Rows, host: *const u8) -> Result<(), BoxError> {
        let Self { driver, handle } = *self;
        let host = host.wrapping_add(rows.host_offset).cast();
        let description = sys::CUDA_MEMCPY2D {
            dstMemoryType: CU_MEMORYTYPE_DEVICE,
            dstDevice: rows.address,
            dstPitch: rows.pitch_bytes as usize,
            srcHost: host,
            ..rows.description()
        };
        // SAFETY: the caller vouches for the rows on both sides.
        driver.check("copy to the GPU", unsafe {
            match rows.count {
                1 => (driver.cuMemcpyHtoDAsync_v2)(rows.address, host, rows.row_bytes, handle),
                _ => (driver.cuMemcpy2DAsync_v2)(&description, handle),
            }
        })
    }
}

/// Locked host pages, which are unlocked when this is dropped.
struct PinnedPages {
    gpu: &'static Gpu,
    address: usize,
}

impl Pinner for Gpu {
    unsafe fn pin(&'static self, start: *mut u8, len_bytes: usize) -> Result<PinGuard, BoxError> {
        let driver = self.driver;
        // Portable memory is locked for every GPU.
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller keeps the pages until they are unlocked.
        let lock = || unsafe { (driver.cuMemHostRegister_v2)(start.cast(), len_bytes, flags) };
        self.in_context(|| driver.check("lock host memory", lock()))?;
        Ok(Box::new(PinnedPages {
            gpu: self,
            address: start.expose_provenance(),
        }))
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        let unlock = || {
            // SAFETY: this range was locked, and is still mapped.
            driver.check("unlock host memory", unsafe {
                (driver.cuMemHostUnregister)(start)
            })
        };
        if let Err(cause) = self.gpu.in_context(unlock) {
            log::warn!("{cause}");
        }
    }
}

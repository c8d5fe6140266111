//! Loads NVIDIA's driver, and finds its functions.
//!
//! Only the types come from `cudarc`. Its loader prefers `libcuda.so`, which is often the toolkit's
//! stub. And its functions return an enum, so an error code from a newer driver would be undefined
//! behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};
use libloading::Library;

use crate::error::BoxError;

/// The name under which the driver is installed, and under which PyTorch and JAX load it.
const FILE_NAME: &str = "libcuda.so.1";

/// What each function returns. It is zero for success.
pub type StatusCode = c_uint;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The driver's functions, under their names in `cuda.h`.
        #[allow(non_snake_case)]
        pub struct CudaDriver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> StatusCode,)*
            _library: Library,
        }

        impl CudaDriver {
            fn find_in(library: Library) -> Result<Self, String> {
                let too_old = |name| format!("NVIDIA's driver is too old: it has no {name}");
                Ok(Self {
                    // SAFETY: the function has this signature, and the library is kept beside it.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| too_old(stringify!($name)))?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    cuGetErrorName(StatusCode, *mut *const c_char);
    cuInit(c_uint);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
}

impl CudaDriver {
    /// Loads the driver at the first call. It is never unloaded.
    pub fn get() -> Result<&'static Self, BoxError> {
        static DRIVER: LazyLock<Result<CudaDriver, String>> = LazyLock::new(|| {
            // SAFETY: the driver may be loaded at any time, from any thread.
            let library = unsafe { Library::new(FILE_NAME) }.map_err(|cause| {
                let why = std::error::Error::source(&cause).unwrap_or(&cause);
                format!("NVIDIA's driver, {FILE_NAME}, is not installed: {why}")
            })?;
            CudaDriver::find_in(library)
        });
        DRIVER.as_ref().map_err(|message| message.as_str().into())
    }

    /// Turns a code other than zero into an error that says what could not be done.
    pub fn check(&self, action: &str, code: StatusCode) -> Result<(), BoxError> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: the call gets a valid pointer for its result, which is null or a string that is
        // never freed.
        let name = unsafe {
            let is_known = (self.cuGetErrorName)(code, &mut name) == 0 && !name.is_null();
            is_known.then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.as_deref().unwrap_or("an unknown error");
        Err(format!("CUDA cannot {action}: {name} (code {code})").into())
    }
}

use std::ffi::{CString, c_int, c_void};
use std::process::Command;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use cudarc::driver::sys;
use shardpoint::{CudaMemory, DType};

/// The fake's `Gpu`.
#[repr(C)]
#[derive(Debug)]
pub struct Fake {
    pub pinned_bytes: Count,
    pub peak_pinned_bytes: Count,
    pub copies: Count,
    pub unpinned_copies: Count,
    pub copied_bytes: Count,
    misuses: Count,
    pub refuses_pins: Count,
    pub fails_after_copies: Count,
}

#[repr(transparent)]
#[derive(Debug)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst) as usize
    }

    pub fn set(&self, value: usize) {
        self.0.store(value as u64, Ordering::SeqCst);
    }
}

type FakeGpu = extern "C" fn(c_int) -> &'static Fake;

/// Once it is loaded under the driver's name, the library finds it before any real one.
static FAKE: LazyLock<Option<FakeGpu>> = LazyLock::new(|| {
    if std::env::var_os("SHARDPOINT_TEST_GPU").is_some() {
        return None;
    }
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = dir.path().join("libcuda.so");
    let built = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so", "-o"])
        .arg(&library)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/fake.c"))
        .status();
    assert!(built.unwrap().success());
    let library = CString::new(library.to_str().unwrap()).unwrap();
    // SAFETY: it has this function, and is never unloaded.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null());
        let function = libc::dlsym(handle, c"fake_gpu".as_ptr());
        Some(std::mem::transmute::<*mut c_void, FakeGpu>(function))
    }
});

pub struct Gpu(pub usize);

/// It is never freed.
pub struct OnGpu {
    pub memory: CudaMemory,
    address: u64,
    len: usize,
}

impl Gpu {
    /// A fake one that no other test has, or the first real one.
    pub fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Self(FAKE.map_or(0, |_| NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn fake(&self) -> &'static Fake {
        FAKE.expect("only `round_trips` runs on a real GPU")(self.0 as c_int)
    }

    fn with_context(&self, calls: impl FnOnce() -> sys::CUresult) {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: each call gets a place for its result.
        unsafe {
            sys::cuInit(0).result().unwrap();
            sys::cuDeviceGet(&mut device, self.0 as c_int)
                .result()
                .unwrap();
            sys::cuDevicePrimaryCtxRetain(&mut context, device)
                .result()
                .unwrap();
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            calls().result().unwrap();
            sys::cuCtxSynchronize().result().unwrap();
            sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
        }
    }

    pub fn put(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> OnGpu {
        let (mut address, len) = (0, bytes.len());
        assert_eq!(len, shape.iter().product::<usize>() * dtype.size_bytes());
        // SAFETY: it gets a place for its result.
        self.with_context(|| unsafe { sys::cuMemAlloc_v2(&mut address, len.max(1)) });
        // SAFETY: it has the shape's size, and only the test uses it.
        let memory = unsafe { CudaMemory::new(self.0, address, dtype, shape).unwrap() };
        let array = OnGpu {
            memory,
            address,
            len,
        };
        self.write(&array, bytes);
        array
    }

    pub fn write(&self, array: &OnGpu, bytes: &[u8]) {
        let from = bytes[..array.len].as_ptr().cast();
        // SAFETY: both have that length.
        self.with_context(|| unsafe { sys::cuMemcpyHtoD_v2(array.address, from, array.len) });
    }

    pub fn read(&self, array: &OnGpu) -> Vec<u8> {
        let mut bytes = vec![0u8; array.len];
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: both have that length.
        self.with_context(|| unsafe { sys::cuMemcpyDtoH_v2(to, array.address, array.len) });
        bytes
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if FAKE.is_some() && !std::thread::panicking() {
            let fake = self.fake();
            assert_eq!(
                (fake.misuses.get(), fake.pinned_bytes.get()),
                (0, 0),
                "{fake:?}"
            );
        }
    }
}

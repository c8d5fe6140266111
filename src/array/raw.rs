//! Memory that is borrowed a range at a time, because one Rust slice over all of it would break the
//! rules of aliasing.

use std::marker::PhantomData;

/// Readable bytes, possibly with gaps that belong to someone else, as an `ndarray` view has.
#[derive(Clone, Copy)]
pub struct RawBytes<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: this stands for a shared borrow of plain bytes.
unsafe impl Send for RawBytes<'_> {}
// SAFETY: a shared borrow of plain bytes may also be shared between threads.
unsafe impl Sync for RawBytes<'_> {}

impl<'a> RawBytes<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        // SAFETY: all of a slice is readable while it is borrowed.
        unsafe { Self::with_gaps(bytes.as_ptr(), bytes.len()) }
    }

    /// Borrows memory of which only some ranges may be read.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must lie in one allocation. Every range that is passed to
    /// [`get`](Self::get) must be initialised, and nothing may write to it during `'a`.
    pub unsafe fn with_gaps(start: *const u8, len: usize) -> Self {
        Self {
            start,
            len,
            borrow: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn get(&self, offset: usize, len: usize) -> &'a [u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is in bounds, and the constructor's caller vouched for its bytes.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }
    }
}

/// A mutable slice whose disjoint ranges are filled by many threads.
#[derive(Clone, Copy)]
pub struct RawBytesMut<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the bytes are reached only through `get`, whose callers keep to disjoint ranges.
unsafe impl Send for RawBytesMut<'_> {}
// SAFETY: the callers of `get` keep to disjoint ranges on any thread.
unsafe impl Sync for RawBytesMut<'_> {}

impl<'a> RawBytesMut<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    ///
    /// No other reference to the range may be used while the result lives.
    #[inline]
    pub unsafe fn get(&self, offset: usize, len: usize) -> &'a mut [u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies inside an exclusive borrow, and only the caller uses it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }

    /// # Safety
    ///
    /// Nothing may write to the range while the result lives.
    pub unsafe fn get_shared(&self, offset: usize, len: usize) -> &'a [u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range lies inside an exclusive borrow, and is only read meanwhile.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }
    }
}

//! Page-aligned memory for pieces in flight, kept from one save to the next.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::MmapRaw;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::array::host::map_huge_pages;
use crate::error::{Error, Result};
use crate::store::PAGE_BYTES;

/// Memory is mapped in segments as it is needed, so a large budget costs nothing until it is used.
pub const SEGMENT_BYTES: usize = 64 << 20;

/// Never maps more than its limit. Buffers come from the lowest free address, which keeps the
/// memory that has been touched small.
pub struct Staging {
    limit_bytes: usize,
    arena: Mutex<Arena>,
    freed: Condvar,
}

#[derive(Default)]
struct Arena {
    segments: BTreeMap<u64, Segment>,
    next_id: u64,
}

struct Segment {
    map: Arc<MmapRaw>,
    /// The length of each free range, by its offset. No two touch.
    free: BTreeMap<usize, usize>,
}

/// Memory with arbitrary contents, given back on drop.
pub struct StagingBuffer {
    staging: Arc<Staging>,
    map: Arc<MmapRaw>,
    segment: u64,
    offset: usize,
    len: usize,
}

impl Staging {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes: limit_bytes / PAGE_BYTES * PAGE_BYTES,
            arena: Mutex::default(),
            freed: Condvar::new(),
        })
    }

    /// The caller has a permit for `len` bytes. It still has to wait if the free memory is in
    /// scraps, and then `before_wait` is called first.
    pub fn take(self: &Arc<Self>, len: usize, before_wait: &dyn Fn()) -> Result<StagingBuffer> {
        let size = len.next_multiple_of(PAGE_BYTES);
        assert!((1..=self.limit_bytes).contains(&size));
        let mut arena = self.arena.lock();
        let mut has_warned = false;
        loop {
            for (&id, segment) in &mut arena.segments {
                if let Some(offset) = segment.take(size) {
                    return Ok(StagingBuffer {
                        staging: self.clone(),
                        map: segment.map.clone(),
                        segment: id,
                        offset,
                        len,
                    });
                }
            }
            // An idle segment is too small for this buffer, or it would have served.
            arena.unmap_idle();
            let room = self.limit_bytes - arena.mapped_bytes();
            if room >= size {
                arena.map(size.max(SEGMENT_BYTES).min(room))?;
            } else if has_warned {
                self.freed.wait(&mut arena);
            } else {
                MutexGuard::unlocked(&mut arena, before_wait);
                has_warned = true;
            }
        }
    }

    pub fn release(&self) {
        self.arena.lock().unmap_idle();
        self.freed.notify_all();
    }
}

impl Arena {
    fn mapped_bytes(&self) -> usize {
        self.segments.values().map(|s| s.map.len()).sum()
    }

    fn map(&mut self, len: usize) -> Result<()> {
        let map = map_huge_pages(len)?;
        // Data loaders fork. A child that shared these pages would make the next save copy each
        // one, and could corrupt a direct read in flight.
        #[cfg(target_os = "linux")]
        (map.advise(memmap2::Advice::DontFork))
            .map_err(|cause| Error::io("keep staging memory from forks", cause))?;
        let segment = Segment {
            map: Arc::new(map.into()),
            free: BTreeMap::from([(0, len)]),
        };
        self.segments.insert(self.next_id, segment);
        self.next_id += 1;
        Ok(())
    }

    fn unmap_idle(&mut self) {
        (self.segments).retain(|_, segment| segment.free.get(&0) != Some(&segment.map.len()));
    }
}

impl Segment {
    fn take(&mut self, size: usize) -> Option<usize> {
        let (&offset, &len) = self.free.iter().find(|&(_, &len)| len >= size)?;
        self.free.remove(&offset);
        if len > size {
            self.free.insert(offset + size, len - size);
        }
        Some(offset)
    }

    fn give_back(&mut self, offset: usize, size: usize) {
        let size = size + self.free.remove(&(offset + size)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back() {
            Some((start, len)) if start + *len == offset => *len += size,
            _ => drop(self.free.insert(offset, size)),
        }
    }
}

impl Deref for StagingBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a mapping that `map` keeps alive, and is this buffer's alone
        // until it is dropped.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.offset), self.len) }
    }
}

impl DerefMut for StagingBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.offset), self.len) }
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let mut arena = self.staging.arena.lock();
        let segment = arena.segments.get_mut(&self.segment);
        let segment = segment.expect("a segment in use stays mapped");
        segment.give_back(self.offset, self.len.next_multiple_of(PAGE_BYTES));
        self.staging.freed.notify_all();
    }
}

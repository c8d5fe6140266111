//! Memory that a background save keeps after its call has returned: memory that cannot change, which
//! needs no snapshot, and memory that is lent until its snapshot has been taken.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::prelude::*;
use shardpoint::{Buffer, CudaQueue, DType};

use super::{Leaf, MemoryView, ShardData, busy_memory};
use crate::release::Held;

/// Host memory that nothing writes to while its owner lives.
struct ImmutableBytes {
    span: Range<usize>,
    _owner: Held<Py<PyAny>>,
}

impl AsRef<[u8]> for ImmutableBytes {
    fn as_ref(&self) -> &[u8] {
        let start = ptr::with_exposed_provenance(self.span.start);
        // SAFETY: the caller of `immutable` has vouched for the bytes.
        unsafe { slice::from_raw_parts(start, self.span.len()) }
    }
}

/// Returns a buffer that a save shares with `owner`.
///
/// # Safety
///
/// The view must be row-major and have elements, which `owner` keeps alive and unchanged.
pub unsafe fn immutable(owner: Py<PyAny>, view: &MemoryView, dtype: DType) -> Buffer<'static> {
    let bytes = ImmutableBytes {
        span: view.span.clone(),
        _owner: Held::new(owner),
    };
    Buffer::from_shared_bytes(dtype, bytes)
}

impl Leaf {
    /// Whether it has elements, and Rust reaches all of them where they lie.
    pub fn can_be_lent(&self) -> bool {
        let mut data = self.shards.iter().map(|shard| &shard.data);
        data.all(|data| matches!(data, ShardData::Host(_) | ShardData::Cuda(_)))
            && self.views().next().is_some()
    }

    /// The GPU of each shard that is copied directly from one.
    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        self.shards.iter().filter_map(|shard| match &shard.data {
            ShardData::Cuda(memory) => Some(memory.gpu()),
            _ => None,
        })
    }

    pub fn owners(&self, py: Python<'_>) -> impl Iterator<Item = Py<PyAny>> {
        (self.shards.iter()).map(move |shard| shard._owner.clone_ref(py))
    }

    /// Has Python's `watch` copy each shard within its GPU, where nothing else will change it.
    /// Returns whether it has done that for all.
    pub fn replace_by_gpu_copy(&mut self, watch: &Bound<'_, PyAny>) -> PyResult<bool> {
        for shard in &mut self.shards {
            let (ShardData::Cuda(memory), Some(view)) = (&mut shard.data, &shard.view) else {
                return Ok(false);
            };
            let arguments = (&shard._owner, view.address, view.span.len());
            let copy = watch.call_method1("copy_within_gpu", arguments)?;
            let Some((owner, address)) = copy.extract::<Option<(_, usize)>>()? else {
                return Ok(false);
            };
            // SAFETY: the new owner has as many bytes.
            *memory = unsafe { busy_memory(memory.gpu(), address, self.dtype, &view.shape) }?;
            shard._owner = owner;
        }
        Ok(!self.shards.is_empty())
    }

    /// Lends the shards to a save under `loan`. Those on a GPU are copied on its entry in `queues`.
    ///
    /// # Safety
    ///
    /// `loan` must hold the leaf's [owners](Self::owners).
    pub unsafe fn lend(
        &mut self,
        loan: Arc<dyn Send + Sync>,
        queues: &BTreeMap<usize, Arc<CudaQueue>>,
    ) {
        for shard in &mut self.shards {
            let buffer = match &shard.data {
                // SAFETY: the buffer borrows only the elements, which the loan keeps.
                ShardData::Host(host) => unsafe { host.buffer().lent(loan.clone()) },
                ShardData::Cuda(memory) => {
                    let memory = memory.queued_on(queues[&memory.gpu()].clone());
                    let both = Arc::new((memory, loan.clone()));
                    // SAFETY: the buffer borrows the description, which `both` keeps with the loan.
                    unsafe { Buffer::from(&both.0).lent(both.clone()) }
                }
                ShardData::Callback(_) | ShardData::Kept(_) => continue,
            };
            shard.data = ShardData::Kept(buffer);
        }
    }
}

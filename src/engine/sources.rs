//! When each array of a save is no longer read.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

use super::handle::Status;
use crate::error::Result;
use crate::interrupt;

pub struct Sources {
    /// For each array that is free, whether all of it was copied.
    states: Mutex<Vec<Option<bool>>>,
    changed: Condvar,
}

impl Sources {
    pub fn new(count: usize) -> Self {
        Self {
            states: Mutex::new(vec![None; count]),
            changed: Condvar::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.states.lock().len()
    }

    pub fn read(&self, array: usize) -> Arc<Reading<'_>> {
        Arc::new(Reading {
            sources: self,
            array,
            is_whole: AtomicBool::new(true),
        })
    }
}

/// Shared by all that read one array, which is free when the last of them lets go.
pub struct Reading<'a> {
    sources: &'a Sources,
    array: usize,
    is_whole: AtomicBool,
}

impl Reading<'_> {
    /// A step that did not run must have left the reason in the save's failure.
    pub fn record(&self, has_run: bool) {
        self.is_whole.fetch_and(has_run, Ordering::Relaxed);
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.sources.states.lock()[self.array] = Some(*self.is_whole.get_mut());
        self.sources.changed.notify_all();
    }
}

/// One array of a save, from [`SaveHandle::arrays`](crate::SaveHandle::arrays).
///
/// ```
/// use shardpoint::{Array, Checkpointer, SerializeOptions, Spec};
///
/// let arrays = vec![Array::new(vec![0.5f32; 8], [8])?];
/// let specs = [Spec::zarr3("memory://array-handle/w")?];
/// let checkpointer = Checkpointer::new()?;
/// let save = checkpointer.serialize_early(arrays, &specs, SerializeOptions::new())?;
/// for array in save.arrays() {
///     array.wait()?; // Its source may change now.
/// }
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone)]
pub struct ArrayHandle {
    pub(super) status: Arc<Status>,
    pub(super) array: usize,
}

impl ArrayHandle {
    /// Blocks until nothing reads the array's source any more. If not all of it was copied, it
    /// returns the save's failure, which the save's handle reports as well.
    ///
    /// A [shared](crate::Buffer) array is never copied: it counts as free at once, and the save
    /// keeps its reference until it is written.
    pub fn wait(&self) -> Result<()> {
        if !self.poll()? {
            self.status.owner.check_may_wait()?;
            let Sources { states, changed } = &self.status.sources;
            interrupt::wait_while(changed, &mut states.lock(), |states| {
                states[self.array].is_none()
            })?;
        }
        self.poll().map(drop)
    }

    /// Like [`wait`](Self::wait), but gives `false` instead of blocking.
    pub fn poll(&self) -> Result<bool> {
        if self.status.owner.is_forked() {
            self.status.owner.check_may_wait()?;
        }
        let state = self.status.sources.states.lock()[self.array];
        if state == Some(false) {
            self.status.failure.check()?;
        }
        Ok(state.is_some())
    }
}

impl fmt::Debug for ArrayHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ArrayHandle").field(&self.array).finish()
    }
}

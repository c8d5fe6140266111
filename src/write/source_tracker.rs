//! Tracks when each array of a save is no longer read, so that its owner may change it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::array::array::Array;

pub struct SourceTracker {
    /// For each array: `None` while it is read, and then whether all of it was copied.
    pub(super) states: Mutex<Vec<Option<bool>>>,
    pub(super) changed: Condvar,
}

impl SourceTracker {
    pub fn new(count: usize) -> Self {
        Self {
            states: Mutex::new(vec![None; count]),
            changed: Condvar::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.states.lock().len()
    }

    /// Whether no array is read any more.
    pub fn are_all_free(&self) -> bool {
        self.states.lock().iter().all(Option::is_some)
    }

    pub fn read(&self, array: usize) -> Arc<SourceGuard<'_>> {
        Arc::new(SourceGuard::Tracked {
            sources: self,
            array,
            is_whole: AtomicBool::new(true),
        })
    }
}

/// Is shared by all the tasks that read one array. The array is free when the last drops it.
pub enum SourceGuard<'a> {
    /// The array is the caller's, whose handle is told when it is free.
    Tracked {
        sources: &'a SourceTracker,
        array: usize,
        is_whole: AtomicBool,
    },
    /// The array is shared or lent. The save has kept it, and lets go of it with this guard.
    Kept { _array: Arc<Array<'static>> },
}

impl SourceGuard<'_> {
    /// Records whether one copy was made. If it was not, the reason must be in the save's failure
    /// slot.
    pub fn record(&self, has_run: bool) {
        if let Self::Tracked { is_whole, .. } = self {
            is_whole.fetch_and(has_run, Ordering::Relaxed);
        }
    }
}

impl Drop for SourceGuard<'_> {
    fn drop(&mut self) {
        if let Self::Tracked {
            sources,
            array,
            is_whole,
        } = self
        {
            sources.states.lock()[*array] = Some(*is_whole.get_mut());
            sources.changed.notify_all();
        }
    }
}

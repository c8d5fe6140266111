//! Files that are written, and still to be synced.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result};
use crate::store::Writer;

/// Syncs are cheaper late and together, but each waiting file holds a descriptor.
const MAX_UNSYNCED_FILES: u64 = 1024;

/// A finished file, to be synced on the descriptor that wrote it: only that one is sure to hear
/// of a write that failed late.
pub struct Unsynced {
    /// The array's name, where the key alone does not tell.
    pub array: Option<String>,
    pub key: String,
    pub file: Arc<dyn Writer>,
}

impl Unsynced {
    pub fn sync(self) -> Result<()> {
        self.file.sync().map_err(|cause| {
            let error = Error::io("sync it", cause).with_key(&self.key);
            self.array
                .iter()
                .fold(error, |error, name| error.with_array(name))
        })
    }
}

pub struct Files {
    unsynced: Mutex<VecDeque<Unsynced>>,
    max_unsynced: usize,
}

impl Files {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            unsynced: Mutex::default(),
            max_unsynced: (descriptors / 8).min(MAX_UNSYNCED_FILES) as usize,
        }
    }

    pub fn sync_later(&self, file: Unsynced) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        unsynced.push_back(file);
        let is_over = unsynced.len() > self.max_unsynced;
        let oldest = unsynced.pop_front_if(|_| is_over);
        drop(unsynced);
        oldest.map_or(Ok(()), Unsynced::sync)
    }

    pub fn take(&self) -> Vec<Unsynced> {
        std::mem::take(&mut *self.unsynced.lock()).into()
    }
}

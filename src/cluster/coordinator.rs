//! The seam through which processes talk.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::BoxError;

/// A small key-value store that all the processes of a job share.
///
/// A save hands its receipts to the process that commits through this. Only jobs of one process
/// are supported so far, and those need none of their own.
pub trait Coordinator: Send + Sync {
    /// The number of this process, from 0.
    fn process_index(&self) -> usize;

    /// The number of processes in the job.
    fn process_count(&self) -> usize;

    /// Stores `value` under `key`, for every process to see.
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BoxError>;

    /// Waits for `key` to be put and returns its value, or `None` after `timeout`.
    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>, BoxError>;

    /// Forgets `key`, if it is there.
    fn delete(&self, key: &str) -> Result<(), BoxError>;
}

#[derive(Default)]
pub struct SingleProcess {
    values: Mutex<HashMap<String, Vec<u8>>>,
    changed: Condvar,
}

impl Coordinator for SingleProcess {
    fn process_index(&self) -> usize {
        0
    }

    fn process_count(&self) -> usize {
        1
    }

    fn put(&self, key: &str, value: &[u8]) -> Result<(), BoxError> {
        self.values.lock().insert(key.to_owned(), value.to_vec());
        self.changed.notify_all();
        Ok(())
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>, BoxError> {
        let mut values = self.values.lock();
        (self.changed).wait_while_for(&mut values, |values| !values.contains_key(key), timeout);
        Ok(values.get(key).cloned())
    }

    fn delete(&self, key: &str) -> Result<(), BoxError> {
        self.values.lock().remove(key);
        Ok(())
    }
}

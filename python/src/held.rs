//! Owns a checkpointer or a run for a Python object.
//!
//! Dropping one waits for its threads, which may need the GIL, and the garbage collector may even
//! run on one of them. So it is dropped on a thread of its own.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::thread;

use crossbeam::channel::{self, Receiver, Sender};
use parking_lot::Mutex;
use pyo3::prelude::*;
use shardpoint::ErrorKind;

use crate::blocking::{self, LOOK_FOR_SIGNALS};
use crate::error;

/// Nothing is sent on it. It is disconnected once the value has been dropped.
type Dropped = Receiver<()>;

/// The drops that have begun, and the process that each began in.
static DROPS: Mutex<Vec<(u32, Dropped)>> = Mutex::new(Vec::new());

/// With the process that made it.
pub struct Held<T: Send + 'static>(Mutex<Option<Arc<Kept<T>>>>, u32);

pub struct Kept<T: Send + 'static> {
    /// `None` only while it is dropped.
    value: Option<(T, Sender<()>)>,
    dropped: Dropped,
}

impl<T: Send + Sync + 'static> Held<T> {
    pub fn new(value: T) -> Self {
        let (alive, dropped) = channel::bounded(0);
        let value = Some((value, alive));
        Self(
            Mutex::new(Some(Arc::new(Kept { value, dropped }))),
            std::process::id(),
        )
    }

    pub fn get(&self) -> PyResult<Arc<Kept<T>>> {
        let kept = self.0.lock().clone();
        let message =
            "this checkpointer or run has been closed, by `close`, its `with` or the exit";
        kept.ok_or_else(|| error::new(ErrorKind::Misuse, message))
    }

    /// A blocking call on the value.
    pub fn call<R: Send>(
        &self,
        py: Python<'_>,
        body: impl FnOnce(&T) -> shardpoint::Result<R> + Send,
    ) -> PyResult<R> {
        let kept = self.get()?;
        blocking::call(py, || body(&kept))
    }

    /// Lets go of the value once `finish` has ended, well or not. It stays open if that was
    /// interrupted, or would have hung.
    pub fn close(&self, py: Python<'_>, finish: fn(&T) -> shardpoint::Result<()>) -> PyResult<()> {
        // A forked child may leave its parent's `with`.
        let Some(kept) = self.get().ok().filter(|_| self.1 == std::process::id()) else {
            return Ok(());
        };
        let finished = blocking::call(py, || match finish(&kept) {
            Err(error) if error.kind() == ErrorKind::Misuse => Err(error),
            Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
            finished => Ok(finished),
        })?;
        let (own, dropped) = (self.0.lock().take(), kept.dropped.clone());
        drop((own, kept));
        let is_dropped = wait_for(py, &dropped);
        finished.map_err(error::convert).and(is_dropped)
    }
}

impl<T: Send + 'static> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value.as_ref().expect("it is not being dropped").0
    }
}

impl<T: Send + 'static> Drop for Kept<T> {
    fn drop(&mut self) {
        let mut drops = DROPS.lock();
        drops.retain(|(_, dropped)| dropped.try_recv().is_err_and(|error| error.is_empty()));
        drops.push((std::process::id(), self.dropped.clone()));
        drop(drops);
        // Without a thread it is leaked, which is better than a deadlock.
        let (value, alive) = self.value.take().expect("it is dropped once");
        let (value, thread) = (ManuallyDrop::new(value), thread::Builder::new());
        let body = move || drop((ManuallyDrop::into_inner(value), alive));
        let spawned = thread.name("shardpoint-drop".to_owned()).spawn(body);
        if let Err(cause) = spawned {
            log::error!(target: "shardpoint", "cannot start a thread to close a checkpointer: {cause}");
        }
    }
}

fn wait_for(py: Python<'_>, dropped: &Dropped) -> PyResult<()> {
    while py
        .detach(|| dropped.recv_timeout(LOOK_FOR_SIGNALS))
        .is_err_and(|e| e.is_timeout())
    {
        py.check_signals()?;
    }
    Ok(())
}

/// Waits for the saves of objects that were collected without being closed.
#[pyfunction]
pub fn wait_for_drops(py: Python<'_>) -> PyResult<()> {
    let drops = DROPS.lock().clone();
    let mut own = drops
        .iter()
        .filter(|(process, _)| *process == std::process::id());
    own.try_for_each(|(_, dropped)| wait_for(py, dropped))
}

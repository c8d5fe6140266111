//! A save in flight, as its caller sees it.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytesize::ByteSize;
use parking_lot::{Condvar, Mutex};

use super::sources::{ArrayHandle, Sources};
use super::threads::Owner;
use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::interrupt;

/// This process's figures of a save that has committed. They are also logged, at level `info`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SaveStats {
    /// The bytes of the arrays that this process wrote, before compression.
    pub bytes_written: u64,
    /// How long the caller was held up, including any wait for the previous save.
    pub stall: Duration,
    /// How long pieces waited for the budget.
    pub budget_wait: Duration,
    /// The most of the budget that the save held at once.
    pub peak_in_flight_bytes: u64,
    /// From the call until the checkpoint was durable.
    pub total: Duration,
    /// Whether the arrays were those of the last save, so that they needed no planning.
    #[doc(hidden)]
    pub is_plan_reused: bool,
    /// How often this process read, wrote or deleted a key to talk to the others.
    #[doc(hidden)]
    pub coordinator_operations: u64,
}

impl fmt::Display for SaveStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} in {:.1?} (stall {:.1?}, budget wait {:.1?}, peak in flight {})",
            ByteSize(self.bytes_written),
            self.total,
            self.stall,
            self.budget_wait,
            ByteSize(self.peak_in_flight_bytes)
        )
    }
}

/// How far a save has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes of the arrays that are written, though perhaps not yet durable.
    pub bytes_done: u64,
    /// The bytes of the arrays that this process writes.
    pub bytes_total: u64,
}

/// What the threads of a save and its handles share.
pub struct Status {
    pub owner: Owner,
    /// What is saved, for messages.
    pub subject: String,
    pub sources: Sources,
    pub failure: Arc<Failure>,
    /// Set once the processes have agreed, or the save has failed. Every write waits for it.
    pub gate: OnceLock<()>,
    pub bytes_done: AtomicU64,
    pub bytes_total: AtomicU64,
    outcome: Mutex<Option<Result<SaveStats>>>,
    ended: Condvar,
    is_reported: AtomicBool,
}

impl Status {
    pub fn new(owner: Owner, subject: String, arrays: usize) -> Arc<Self> {
        Arc::new(Self {
            owner,
            subject,
            sources: Sources::new(arrays),
            failure: interrupt::new_failure(),
            gate: OnceLock::new(),
            bytes_done: AtomicU64::new(0),
            bytes_total: AtomicU64::new(0),
            outcome: Mutex::new(None),
            ended: Condvar::new(),
            is_reported: AtomicBool::new(false),
        })
    }

    pub fn open_gate(&self) {
        self.gate.get_or_init(|| ());
    }

    /// Says what was being saved, unless the error does.
    pub fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Callback | ErrorKind::EarlierSave => error,
            _ => error.context(format_args!("cannot save {}", self.subject)),
        }
    }

    pub fn end(&self, outcome: Result<SaveStats>) {
        *self.outcome.lock() = Some(outcome);
        self.ended.notify_all();
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.lock().is_some()
    }

    /// Fails only if the wait is interrupted.
    pub fn wait_for_end(&self) -> Result<()> {
        interrupt::wait_while(&self.ended, &mut self.outcome.lock(), |o| o.is_none())
    }

    /// The failure of a save that has ended, if nobody has been told of it.
    pub fn take_unreported(&self) -> Result<()> {
        match &*self.outcome.lock() {
            Some(Err(error)) if !self.is_reported.swap(true, Ordering::Relaxed) => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }
}

/// A background save. Dropping the handle does not stop it, and clones see the same outcome.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let (path, state) = (dir.path().join("100"), shardpoint::State::new());
/// use std::time::Duration;
///
/// let checkpointer = shardpoint::Checkpointer::new()?;
/// let save = checkpointer.save_in_background(path, &state)?;
/// while save.wait_timeout(Duration::from_secs(1))?.is_none() {
///     println!("{} bytes written", save.progress().bytes_done);
/// }
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
#[derive(Clone)]
pub struct SaveHandle(pub(crate) Arc<Status>);

impl SaveHandle {
    /// Blocks until the checkpoint is durable and the callback has run, or the save has failed.
    pub fn wait(&self) -> Result<SaveStats> {
        loop {
            if let Some(stats) = self.poll()? {
                return Ok(stats);
            }
            self.0.owner.check_may_wait()?;
            self.0.wait_for_end()?;
        }
    }

    /// Like [`wait`](Self::wait), but gives `None` if the save is still going after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<SaveStats>> {
        let status = &self.0;
        if status.owner.is_forked() {
            status.owner.check_may_wait()?;
        }
        let mut outcome = status.outcome.lock();
        if outcome.is_none() && !timeout.is_zero() {
            status.owner.check_may_wait()?;
            (status.ended).wait_while_for(&mut outcome, |outcome| outcome.is_none(), timeout);
        }
        status
            .is_reported
            .fetch_or(outcome.is_some(), Ordering::Relaxed);
        outcome.clone().transpose()
    }

    /// The outcome, or `None` if the save is still going. It does not block.
    pub fn poll(&self) -> Result<Option<SaveStats>> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Asks the save to stop and remove what it wrote, without waiting for that.
    ///
    /// Returns `true` if this call stopped it: then it ends with [`ErrorKind::Cancelled`]. Returns
    /// `false` if it had already failed, or begun to publish. In a job of several processes it
    /// stops the save in all, until this process has reported that its own part is durable.
    pub fn cancel(&self) -> bool {
        let error = Error::new(ErrorKind::Cancelled, "the save was cancelled");
        let stopped = !self.0.owner.is_forked() && self.0.failure.set(error);
        self.0.is_reported.fetch_or(stopped, Ordering::Relaxed);
        stopped
    }

    /// A handle for each array, in the order that they were given, or for a [`State`](crate::State)
    /// in the order of their names. A run's [frozen](crate::Array::frozen) arrays have none.
    pub fn arrays(&self) -> Vec<ArrayHandle> {
        let handle = |array| ArrayHandle {
            status: self.0.clone(),
            array,
        };
        (0..self.0.sources.count()).map(handle).collect()
    }

    /// How many bytes are written.
    pub fn progress(&self) -> Progress {
        Progress {
            bytes_done: self.0.bytes_done.load(Ordering::Relaxed),
            bytes_total: self.0.bytes_total.load(Ordering::Relaxed),
        }
    }
}

impl fmt::Debug for SaveHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaveHandle")
            .field("of", &format_args!("{}", self.0.subject))
            .field("progress", &self.progress())
            .finish()
    }
}

//! The options of one save, and the caller's code that runs as part of it.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use super::active_save::ActiveSave;
use super::committer::Committer;
use super::replication::Replicator;
use super::status::{SaveStats, SaveStatus};
use super::storage_writer::StorageWriter;
use crate::error::{BoxError, Error, ErrorKind, Result};

type WorkFn = Box<dyn FnOnce(&Work) -> Result<()> + Send>;
pub type Callback = Box<dyn FnOnce(&SaveStats) -> Result<(), BoxError> + Send>;

/// Additional work and callbacks for one save.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("100");
/// # let state = shardpoint::State::new();
/// use shardpoint::{Checkpoint, Checkpointer, SaveOptions};
///
/// let options = SaveOptions::new()
///     .additional_work(|work| Ok(std::fs::write(work.dir()?.join("notes.txt"), "warm-up done")?))
///     .on_commit(|stats| Ok(println!("durable: {stats}")));
/// Checkpointer::new()?.save_with(&path, &state, options)?;
/// assert_eq!(Checkpoint::open(&path)?.blob("notes.txt")?, b"warm-up done");
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct SaveOptions {
    pub(crate) work: Vec<WorkFn>,
    pub(crate) callbacks: Vec<Callback>,
    pub(crate) checks_replicas: bool,
    pub(crate) overwrites: bool,
    /// Set if each host has a directory of its own.
    pub(crate) replicator: Option<Arc<dyn Replicator>>,
    /// What every process does once it knows that the save is committed, before its handles do.
    pub(crate) after_commit: Option<Box<dyn FnOnce() + Send>>,
    pub(crate) frozen_phase: Option<FrozenPhase>,
}

/// The part of a call that wrote a run's frozen arrays, which counts in the save's figures.
#[derive(Clone, Copy)]
pub struct FrozenPhase {
    pub started: Instant,
    pub bytes_written: u64,
}

impl SaveOptions {
    /// Creates options with no additional work and no callback.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks that all replicas hold the same bytes, on every device and in every process. Without
    /// it, those that a sharding declares are only sampled. It also requires the processes' small
    /// arrays, metadata and blobs to agree, which are otherwise stored for each process. If
    /// anything differs, the save fails with [`ErrorKind::Mismatch`] and names it. The caller waits
    /// while each buffer is read once more.
    pub fn check_replicas(mut self) -> Self {
        self.checks_replicas = true;
        self
    }

    /// Replaces the checkpoint that the path may hold. After a crash at any moment, the old one or
    /// the new one is whole, so both take space until the commit. Only process 0's option counts.
    ///
    /// The layout must be `packed`. It replaces a packed checkpoint, PyTorch's distributed
    /// checkpoint or a single file. Any other files in the directory stay. A run's steps are never
    /// overwritten.
    pub fn overwrite(mut self) -> Self {
        self.overwrites = true;
        self
    }

    /// Adds work that runs on a thread of its own, beside the writes. The commit waits for it, and
    /// if it fails nothing is committed.
    pub fn additional_work(
        mut self,
        work: impl FnOnce(&Work) -> Result<(), BoxError> + Send + 'static,
    ) -> Self {
        let failed = |cause| Error::caused(ErrorKind::Work, "additional work failed", cause);
        (self.work).push(Box::new(move |own| work(own).map_err(failed)));
        self
    }

    /// Adds a check of the [lent](crate::Buffer::lent) arrays, which runs as additional work does.
    /// It returns the name of one that may have changed before it was copied, and the reason. The
    /// save then fails with [`ErrorKind::Source`].
    #[doc(hidden)]
    pub fn check_lent(
        mut self,
        check: impl FnOnce(&Work) -> Result<Option<(String, String)>, BoxError> + Send + 'static,
    ) -> Self {
        let failed = |cause| Error::caused(ErrorKind::Source, "cannot watch its arrays", cause);
        self.work
            .push(Box::new(move |own| match check(own).map_err(failed)? {
                Some((name, reason)) => {
                    Err(Error::new(ErrorKind::Source, reason).with_array(&name))
                }
                None => Ok(()),
            }));
        self
    }

    /// Adds a callback that runs once, on the commit thread, after the checkpoint is durable. It
    /// does not run if the save fails. In a job of several processes only process 0 runs it, and
    /// the others wait for its result.
    ///
    /// If it fails, later callbacks do not run, and the save ends with [`ErrorKind::Callback`] but
    /// stays committed. It may read checkpoints; to save or wait with the same checkpointer is an
    /// error.
    pub fn on_commit(
        mut self,
        callback: impl FnOnce(&SaveStats) -> Result<(), BoxError> + Send + 'static,
    ) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }
}

impl fmt::Debug for SaveOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaveOptions")
            .field("work", &self.work.len())
            .field("callbacks", &self.callbacks.len())
            .field("checks_replicas", &self.checks_replicas)
            .field("overwrites", &self.overwrites)
            .finish()
    }
}

/// What [additional work](SaveOptions::additional_work) knows of its save.
///
/// ```
/// let options = shardpoint::SaveOptions::new().additional_work(|work| {
///     Ok(std::fs::write(work.dir()?.join("position.txt"), "1200")?)
/// });
/// ```
pub struct Work {
    status: Arc<SaveStatus>,
    dir: Box<dyn Fn() -> Result<PathBuf> + Send + Sync>,
}

impl Work {
    pub(crate) fn of<W: StorageWriter + Committer>(save: &Arc<ActiveSave<W>>) -> Self {
        let status = save.status.clone();
        let save = save.clone();
        let dir = Box::new(move || {
            save.status.write_gate.wait();
            save.status.failure.check()?;
            save.writer.work_dir()
        });
        Self { status, dir }
    }

    /// Returns a directory to write in. Its files are synced, checksummed and committed with the
    /// arrays, and become [blobs](crate::Checkpoint::blob) named by their paths in it.
    ///
    /// Each process has its own directory, and gets it once all processes have arrived. No two
    /// processes may write a file of the same name.
    pub fn dir(&self) -> Result<PathBuf> {
        (self.dir)()
    }

    /// Whether the save has failed or was cancelled. The save ends only when its work has, so long
    /// work should check this now and then.
    pub fn should_stop(&self) -> bool {
        self.status.failure.check().is_err()
    }

    pub(crate) fn start(self, work: WorkFn) -> Result<JoinHandle<()>> {
        self.status.runtime_id.spawn_hook_thread("work", move || {
            self.status.failure.run(|| work(&self));
        })
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Work({})", self.status.subject)
    }
}

//! How a save commits: the seam between the commit thread and a format.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::compare::differences::Differences;
use super::shared_plan::SharedPlan;
use super::sync_queue::{SyncQueue, UnsyncedFile};
use crate::cluster::round::Round;
use crate::cluster::signature::LocalPlan;
use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::runtime::failure::FailureSlot;
use crate::runtime::memory::{Footprint, OperationBudget};

/// Turns the chunks that all processes wrote into something that is whole or absent.
///
/// | when | the leader calls | each follower calls |
/// |---|---|---|
/// | Before any write | [`claim`](Self::claim), [`admit_followers`](Self::admit_followers) | |
/// | The processes meet | [`local_plan`](Self::local_plan), [`shared_plan`](Self::shared_plan) | the same two, and [`join`](Self::join) |
/// | All have agreed | [`clear`](Self::clear) | |
/// | The chunks are synced | | [`write_result`](Self::write_result) |
/// | All results have come | [`prepare`](Self::prepare) | |
/// | Additional work has ended | [`complete`](Self::complete), [`publish`](Self::publish) | |
/// | All know the outcome | [`tidy`](Self::tidy) | |
///
/// After a failure, every process calls [`abandon`](Self::abandon) in place of the remaining calls.
/// A follower that cannot know whether the leader has published calls [`withdraw`](Self::withdraw).
pub trait Committer: Send + Sync + 'static {
    /// What a follower tells the leader of the files that it has made durable.
    type WriteResult: Serialize + DeserializeOwned;
    /// What [`prepare`](Self::prepare) leaves for [`complete`](Self::complete).
    type Prepared;

    /// Takes the path. On a store with high latency, this runs outside the caller's stall.
    fn claim(&self) -> Result<()> {
        Ok(())
    }

    /// Gets ready for followers, and returns the id of the attempt that they are to join.
    fn admit_followers(&self) -> String;

    /// What the processes must agree on.
    fn local_plan(&self) -> &LocalPlan;

    /// The plan that lets processes hold different arrays. Without one, all must have the same
    /// [`local_plan`](Self::local_plan).
    fn shared_plan(&self) -> Option<&dyn SharedPlan> {
        None
    }

    /// The further steps of a format in which several processes write one file.
    fn shared_files(&self) -> Option<&dyn SharedFiles> {
        None
    }

    /// Whether each host has a directory of its own. Every process then calls
    /// [`replicate`](Self::replicate) in place of the leader's [`publish`](Self::publish).
    fn is_replicated(&self) -> bool {
        false
    }

    /// Has the other hosts start on their copies, while this process is still writing. If the
    /// caller's arrays are free, the writes may go at the pace of the copies.
    fn start_replicating(&self, _round: &Arc<Round>, _is_caller_free: bool) -> Result<()> {
        Ok(())
    }

    /// Commits on every host. The leader has [completed](Self::complete) its attempt by then,
    /// but files may still be waiting in the sync queue.
    fn replicate(&self, _round: &Arc<Round>, _context: &CommitContext<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes part in the leader's attempt.
    fn join(&self, attempt_id: &str) -> Result<()>;

    /// Removes what is in the way of a write in place. No process has written anything yet.
    fn clear(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the directory that additional work may write in. The work's own thread calls this, at
    /// any time after the processes have agreed.
    fn work_dir(&self) -> Result<PathBuf>;

    /// Makes the rest of a follower's files durable, once its additional work has ended.
    fn write_result(&self, context: &CommitContext<'_>) -> Result<Self::WriteResult>;

    /// Writes what depends on the chunks of all processes. The leader's additional work may still
    /// be running.
    fn prepare(
        &self,
        context: &CommitContext<'_>,
        results: Vec<Self::WriteResult>,
    ) -> Result<Self::Prepared>;

    /// Makes durable everything that publishing relies on. A replicated save leaves its syncs to
    /// [`replicate`](Self::replicate), here and in [`write_result`](Self::write_result).
    fn complete(&self, context: &CommitContext<'_>, prepared: Self::Prepared) -> Result<()>;

    /// Makes what was written visible and durable. It cleans up after its own failure.
    fn publish(&self, context: &CommitContext<'_>) -> Result<()>;

    /// Removes what other attempts have left. No follower waits for this.
    fn tidy(&self) {}

    /// Removes what was written, and returns the error to report.
    fn abandon(&self, reason: Error) -> Error;

    /// Settles the outcome for a follower that lost the leader after it sent its result. Returns
    /// the error to report.
    fn withdraw(&self, reason: Error) -> Error;
}

/// The two more exchanges of a save whose processes write the same files. All take part in both.
pub trait SharedFiles: Sync {
    /// Decides where each array lies. The rendezvous ends with this, before any write.
    fn lay_out(&self, round: &Round) -> Result<()>;

    /// Writes the ranges that have bytes of several pieces. The commit begins with this, once this
    /// process has written its pieces.
    fn assemble(&self, round: &Round, context: &CommitContext<'_>) -> Result<()>;
}

/// What the commit thread lends to a [`Committer`].
pub struct CommitContext<'a> {
    pub(super) runtime: &'a Runtime,
    pub(super) failure: &'a FailureSlot,
    pub budget: &'a OperationBudget,
    pub sync_queue: &'a SyncQueue,
    pub(super) differences: &'a OnceLock<Differences>,
}

impl CommitContext<'_> {
    /// The values that differ by process.
    pub fn differences(&self) -> &Differences {
        let settled = self.differences.get();
        settled.expect("a save commits only after its processes have met")
    }

    /// Runs `step` for each item on the I/O pool, until one fails or the save is cancelled.
    pub fn in_parallel<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        step: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        (self.runtime.io_pool).map(items, |item| self.failure.check().and_then(|()| step(item)))
    }

    /// Like [`in_parallel`](Self::in_parallel), for steps that each need a buffer within the budget.
    /// Each item comes with the size of its buffer.
    pub fn with_buffers<T: Send>(
        &self,
        items: impl IntoIterator<Item = (T, usize)>,
        step: impl Fn(T, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let step = &step;
        self.runtime.io_pool.scope(|spawn| {
            for (item, len_bytes) in items {
                self.failure.check()?;
                let mut lease = self.budget.lease(Footprint::staging(len_bytes), &|| ())?;
                spawn(Box::new(move || {
                    self.failure.run(|| step(item, lease.staging()));
                }));
            }
            Ok(())
        })?;
        self.failure.check()
    }

    /// Runs `work` on this thread, while the I/O pool syncs the files that are in the sync queue now.
    pub fn while_syncing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let done = self.runtime.io_pool.scope(|spawn| {
            for file in self.sync_queue.take() {
                spawn(Box::new(|| _ = self.failure.run(|| file.sync())));
            }
            work()
        })?;
        self.failure.check().map(|()| done)
    }

    /// Syncs every file that waits in the sync queue.
    pub fn sync_files(&self) -> Result<()> {
        self.in_parallel(self.sync_queue.take(), UnsyncedFile::sync)
            .map(drop)
    }
}

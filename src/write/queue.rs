//! Runs one save at a time. [`SaveQueue::start`] is the part of a save that runs on the caller's
//! thread.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam::channel::{self, Sender};
use parking_lot::{Mutex, MutexGuard};

use super::active_save::{ActiveSave, PendingSave};
use super::commit::{Commit, Remaining};
use super::committer::Committer;
use super::compare::differences::Ownership;
use super::dispatch::{CopyMode, Dispatcher, KeptArrays};
use super::handle::SaveHandle;
use super::options::{SaveOptions, Work};
use super::rendezvous::Rendezvous;
use super::status::SaveStatus;
use super::storage_writer::StorageWriter;
use crate::array::array::Array;
use crate::cluster::group::Group;
use crate::cluster::round::Round;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::memory::OperationBudget;
use crate::runtime::{PAGE_BYTES, Runtime, interrupt, threads};
use crate::store::Location;

/// The arrays of a save, and when they are read.
pub enum SaveInput<'a> {
    /// The caller reads the arrays before it returns.
    Now(Vec<&'a Array<'a>>, CopyMode),
    /// The commit thread reads the arrays.
    Later(Vec<Array<'static>>),
}

impl<'a> SaveInput<'a> {
    pub fn arrays(&self) -> Vec<&Array<'a>> {
        match self {
            Self::Now(arrays, _) => arrays.clone(),
            Self::Later(arrays) => arrays.iter().collect(),
        }
    }
}

/// What a format asks the pipeline to save.
pub struct SaveRequest<'a> {
    pub started: Instant,
    /// What is saved, for messages.
    pub subject: String,
    pub input: SaveInput<'a>,
    pub options: SaveOptions,
    /// What the store needs in flight at the least, if the save takes no snapshot.
    pub streaming_bytes: usize,
}

/// The end of a save, which runs on the commit thread.
type CommitTask = Box<dyn FnOnce(&Runtime) + Send>;

/// Runs one save at a time, and owns the commit thread. Dropping it waits for the save in flight.
pub struct SaveQueue {
    runtime: Arc<Runtime>,
    group: Arc<Group>,
    /// The commit thread and its queue. This is `None` only while the `SaveQueue` is dropped.
    commit_thread: Option<(Sender<CommitTask>, JoinHandle<()>)>,
    /// The status of the latest save. Its lock is held while a save starts.
    last_save: Mutex<Option<Arc<SaveStatus>>>,
}

impl SaveQueue {
    /// Starts the commit thread.
    pub fn new(runtime: Arc<Runtime>, group: Arc<Group>) -> Result<Self> {
        let (sender, commits) = channel::bounded::<CommitTask>(1);
        let shared = runtime.clone();
        let thread = runtime.id.spawn_hook_thread("commit", move || {
            commits.iter().for_each(|commit| commit(&shared));
        })?;
        Ok(Self {
            runtime,
            group,
            commit_thread: Some((sender, thread)),
            last_save: Mutex::new(None),
        })
    }

    /// Returns the failure of a save that has ended, if nobody has been told of it. It does not
    /// wait.
    pub fn check_for_errors(&self) -> Result<()> {
        if self.runtime.id.is_forked() {
            self.runtime.id.check_may_wait()?;
        }
        // If another thread holds the lock, that thread will report the error.
        let ended = self
            .last_save
            .try_lock()
            .and_then(|mut last| last.take_if(|s| s.has_ended()));
        ended.map_or(Ok(()), |status| report(&status))
    }

    /// Waits until no save is in flight, and keeps others from starting.
    pub fn wait_for_turn(&self) -> Result<MutexGuard<'_, Option<Arc<SaveStatus>>>> {
        self.runtime.id.check_may_wait()?;
        let last_save = interrupt::lock(&self.last_save)?;
        last_save
            .iter()
            .try_for_each(|status| status.wait_for_end())?;
        Ok(last_save)
    }

    /// Like [`wait_for_turn`](Self::wait_for_turn), but fails with the last save's error if nobody
    /// has been told of it.
    pub fn idle(&self) -> Result<MutexGuard<'_, Option<Arc<SaveStatus>>>> {
        let mut last_save = self.wait_for_turn()?;
        last_save.take().map_or(Ok(()), |status| report(&status))?;
        Ok(last_save)
    }

    /// Waits for the save in flight. The outer error is the wait's own, and the inner one is the
    /// save's, if nobody has been told of it.
    pub fn earlier_outcome(&self) -> Result<Result<()>> {
        Ok(self
            .wait_for_turn()?
            .take()
            .map_or(Ok(()), |status| report(&status)))
    }

    /// Waits for the previous save and starts one. The processes meet at `rendezvous_location`.
    /// `prepare` plans the save, and does every check that can refuse it before a byte is written.
    pub fn start<W: StorageWriter + Committer>(
        &self,
        request: SaveRequest<'_>,
        rendezvous_location: impl FnOnce() -> Result<Location>,
        prepare: impl FnOnce(PendingSave) -> Result<ActiveSave<W>>,
    ) -> Result<SaveHandle> {
        let mut last_save = self.wait_for_turn()?;
        let earlier = last_save.take().map_or(Ok(()), |status| report(&status));
        let (arrays, copy_mode) = match &request.input {
            SaveInput::Now(_, copy_mode) => (request.input.arrays(), *copy_mode),
            SaveInput::Later(_) => (request.input.arrays(), CopyMode::Snapshot),
        };
        let status = SaveStatus::new(self.runtime.id, request.subject, arrays.len());
        let earlier = refuse_after(earlier, &format!("{} was not saved", status.subject));
        let round = match self.group.process.count() {
            1 => Ok(Round::alone(status.failure.clone())),
            _ => rendezvous_location().and_then(|rendezvous_location| {
                self.group
                    .start_round(&rendezvous_location, status.failure.clone())
            }),
        };
        let round =
            round.map_err(|error| status.explain(earlier.clone().err().unwrap_or(error)))?;
        let round = Arc::new(round);
        let pending = PendingSave {
            status: status.clone(),
            budget: match copy_mode {
                CopyMode::Snapshot => self.background_budget(&arrays, request.streaming_bytes),
                CopyMode::Streaming => {
                    (self.runtime).streaming_budget(request.streaming_bytes, usize::MAX)
                }
            },
            round: round.clone(),
        };
        // The other processes hear of a refusal too.
        let save = (earlier.and_then(|()| prepare(pending)))
            .map_err(|refusal| status.explain(round.fail(refusal)))?;
        let save = Arc::new(save);
        let rendezvous = Rendezvous {
            round: round.clone(),
            is_leader: self.group.process.is_leader(),
            checks_replicas: request.options.checks_replicas,
        };

        round.wait_for_greeting();
        self.runtime
            .memory
            .staging
            .pin_with(arrays.iter().find_map(|array| array.pinner()));

        // From here on every failure goes through the commit thread, which cleans up.
        let start_work = |work| status.failure.run(|| Work::of(&save).start(work));
        let work = Vec::from_iter(request.options.work.into_iter().filter_map(start_work));
        let dispatcher = Dispatcher::new(&save);
        let (remaining, waits_here) = match request.input {
            SaveInput::Now(arrays, _) => {
                let rendezvous_thread = rendezvous.start(&self.runtime, &save, &arrays);
                let undigested = self.digest_borrowed(&save, &arrays);
                dispatcher.dispatch(&self.runtime, &arrays, copy_mode);
                (
                    Remaining::KeptBuffers {
                        rendezvous_thread,
                        undigested,
                    },
                    copy_mode == CopyMode::Streaming || status.failure.check().is_err(),
                )
            }
            SaveInput::Later(arrays) => (Remaining::All(arrays), false),
        };
        let commit = Commit {
            save,
            rendezvous,
            dispatcher,
            remaining,
            work,
            callbacks: request.options.callbacks,
            after_commit: request.options.after_commit,
            started: request.started,
            bytes_before: request
                .options
                .frozen_phase
                .map_or(0, |phase| phase.bytes_written),
            stall: (copy_mode == CopyMode::Snapshot).then(|| request.started.elapsed()),
        };
        let task: CommitTask = Box::new(|runtime| commit.run(runtime));
        let sent = self
            .commit_thread
            .as_ref()
            .and_then(|(sender, _)| sender.send(task).ok());
        sent.expect("the commit thread outlives its sender");
        let handle = SaveHandle(status.clone());
        if waits_here {
            // The lock is still held, so that the error reaches this caller and no other.
            interrupt::shielded(|| handle.wait())?;
        }
        *last_save = Some(status);
        Ok(handle)
    }

    /// The budget of a background save. Shared arrays only stream, and would gain
    /// nothing from filling the budget.
    fn background_budget(&self, arrays: &[&Array<'_>], streaming_bytes: usize) -> OperationBudget {
        let mut has_shared = false;
        let mut limit_bytes = streaming_bytes;
        for array in arrays.iter().filter(|array| array.size_bytes() > 0) {
            if array.is_shared() {
                has_shared = true;
            } else {
                // Padding and the ends of pages make a snapshot larger than its array.
                let bytes = array.size_bytes().saturating_add(PAGE_BYTES);
                limit_bytes = limit_bytes.saturating_add(bytes.saturating_mul(2));
            }
        }
        match has_shared && limit_bytes < self.runtime.memory.budget_bytes() {
            true => self.runtime.streaming_budget(limit_bytes, usize::MAX),
            false => self.runtime.snapshot_budget(),
        }
    }

    /// Computes the late digests of the arrays that must be free when the call returns. Returns the
    /// shared and lent arrays, which the commit thread can digest without stalling the caller.
    fn digest_borrowed<W: StorageWriter + Committer>(
        &self,
        save: &ActiveSave<W>,
        arrays: &[&Array<'_>],
    ) -> KeptArrays {
        let mut borrowed = Vec::new();
        let mut kept = Vec::new();
        let late = save.positions_of(Ownership::Joint);
        for index in late.filter(|&index| save.late_digests.has(index)) {
            let array = arrays[index];
            match array.to_shared().or_else(|| array.to_lent()) {
                Some(array) => kept.push((index, array)),
                None => borrowed.push((index, array)),
            }
        }
        let digester = save.digester(&self.runtime);
        let digest = || (save.late_digests).compute(&digester, &save.arrays, borrowed.into_iter());
        save.status.failure.run(digest);
        kept
    }
}

/// Turns an earlier failure that nobody has seen into the refusal of the next call, which `what`
/// describes.
///
/// Such a refusal does not itself refuse another call. Processes may learn of a failure in
/// different calls, and each refusal would then cause the next for ever.
pub fn refuse_after(earlier: Result<()>, what: &str) -> Result<()> {
    earlier.or_else(|error| match error.kind() {
        ErrorKind::EarlierSave => {
            log::error!("{error}");
            Ok(())
        }
        _ => Err(Error::caused(ErrorKind::EarlierSave, what, error)),
    })
}

/// The failure of a save that has ended, if nobody has been told of it.
fn report(status: &SaveStatus) -> Result<()> {
    (status.take_unreported()).map_err(|error| error.context("an earlier background save failed"))
}

impl Drop for SaveQueue {
    fn drop(&mut self) {
        if self.runtime.id.is_forked() {
            return std::mem::forget((self.commit_thread.take(), self.last_save.get_mut().take()));
        }
        // If a callback drops the queue, the commit thread ends by itself after the save.
        if self.runtime.id.check_may_wait().is_err() {
            return;
        }
        if let Err(error) = interrupt::shielded(|| self.idle().map(drop)) {
            log::error!("{error}");
        }
        if let Some((sender, thread)) = self.commit_thread.take() {
            drop(sender);
            threads::join(thread);
        }
        self.group.wait_for_rounds();
    }
}

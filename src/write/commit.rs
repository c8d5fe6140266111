//! The end of a save, on the commit thread. `docs/design.md` says why this order is safe.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::active_save::ActiveSave;
use super::committer::{CommitContext, Committer};
use super::compare::digests::Digester;
use super::compare::replicas::ReplicaSums;
use super::dispatch::{CopyMode, Dispatcher, KeptArrays};
use super::options::Callback;
use super::rendezvous::{Rendezvous, compare_replicas};
use super::status::{SaveStats, SaveStatus};
use super::storage_writer::StorageWriter;
use crate::array::array::Array;
use crate::cluster::round::Round;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::failure::catch_panic;
use crate::runtime::{Runtime, threads};

/// What the caller has left for the commit thread to read.
pub enum Remaining {
    /// All the arrays. The caller has neither copied them nor met the other processes.
    All(Vec<Array<'static>>),
    /// Only the arrays in shared or lent buffers.
    KeptBuffers {
        rendezvous_thread: Option<JoinHandle<()>>,
        /// The arrays that still need their late digests, each with its position in the save.
        undigested: KeptArrays,
    },
}

/// The rest of a save, which the caller hands to the commit thread.
pub struct Commit<W: StorageWriter + Committer> {
    pub save: Arc<ActiveSave<W>>,
    pub rendezvous: Rendezvous,
    pub dispatcher: Dispatcher<W>,
    pub remaining: Remaining,
    pub work: Vec<JoinHandle<()>>,
    pub callbacks: Vec<Callback>,
    pub after_commit: Option<Box<dyn FnOnce() + Send>>,
    pub started: Instant,
    /// The bytes that the same call has already written for a run's frozen arrays.
    pub bytes_before: u64,
    /// How long the caller was held up, or `None` if it waits until the end.
    pub stall: Option<Duration>,
}

impl<W: StorageWriter + Committer> Commit<W> {
    /// Commits the save or cleans up after its failure, and only then tells its handles.
    pub fn run(self, runtime: &Runtime) {
        let status = self.save.status.clone();
        let outcome = catch_panic(|| self.finish(runtime));
        status.end(outcome.map_err(|error| status.explain(error)));
    }

    fn finish(self, runtime: &Runtime) -> Result<SaveStats> {
        let save = &*self.save;
        save.is_handed_over.store(true, Ordering::Relaxed);
        let status = &self.save.status;
        let round = &self.rendezvous.round;
        let context = &CommitContext {
            runtime,
            failure: &status.failure,
            budget: &save.budget,
            sync_queue: &save.sync_queue,
            differences: &save.differences,
        };
        let (rendezvous_thread, undigested) = match self.remaining {
            Remaining::All(arrays) => {
                let arrays = Vec::from_iter(&arrays);
                let rendezvous_thread = self.rendezvous.start(runtime, &self.save, &arrays);
                self.dispatcher
                    .dispatch(runtime, &arrays, CopyMode::Snapshot);
                (rendezvous_thread, Vec::new())
            }
            Remaining::KeptBuffers {
                rendezvous_thread,
                undigested,
            } => (rendezvous_thread, undigested),
        };
        self.dispatcher.snapshot_lent(runtime, move |before_wait| {
            let arrays = undigested.iter().map(|(index, array)| (*index, array));
            let digester = Digester {
                before_wait,
                ..save.digester(runtime)
            };
            (status.failure).run(|| save.late_digests.compute(&digester, &save.arrays, arrays));
        });
        self.dispatcher.join(runtime);
        rendezvous_thread.into_iter().for_each(threads::join);
        if let Some(files) = save.writer.shared_files() {
            status.failure.run(|| files.assemble(round, context));
        }
        status.failure.run(|| context.sync_files());
        let stats = || {
            let total = self.started.elapsed();
            let stats = SaveStats {
                bytes_written: self.bytes_before + status.bytes_total.load(Ordering::Relaxed),
                stall: self.stall.unwrap_or(total),
                budget_wait: save.budget.waited(),
                peak_in_flight_bytes: save.budget.peak_bytes(),
                total,
                is_plan_reused: save.is_plan_reused,
                coordinator_operations: round.operations(),
            };
            log::info!("saved {}: {stats}", status.subject);
            stats
        };
        let note_outcome = |outcome: &Result<()>| {
            let is_committed =
                (outcome.as_ref().err()).is_none_or(|e| e.kind() == ErrorKind::Callback);
            if let Some(after_commit) = self.after_commit.filter(|_| is_committed) {
                after_commit();
            }
        };
        if !self.rendezvous.is_leader {
            let outcome = follow(save, round, context, self.work);
            note_outcome(&outcome);
            return outcome.map(|()| stats());
        }

        lead(save, round, context, self.work)?;
        let mut stats = stats();
        let called =
            (self.callbacks.into_iter()).try_for_each(|call| call_back(call, &stats, status));
        let outcome = round.end(called).outcome;
        save.writer.tidy();
        note_outcome(&outcome);
        stats.coordinator_operations = round.operations();
        outcome.map(|()| stats)
    }
}

/// Publishes what all processes wrote. After a failure it tells the followers and cleans up.
fn lead<W: StorageWriter + Committer>(
    save: &ActiveSave<W>,
    round: &Arc<Round>,
    context: &CommitContext<'_>,
    work: Vec<JoinHandle<()>>,
) -> Result<()> {
    let failure = context.failure;
    let prepared = failure.run(|| {
        let handed_in: Vec<(ReplicaSums, W::WriteResult)> = round.collect()?;
        let (sums, write_results): (Vec<_>, _) = handed_in.into_iter().unzip();
        compare_replicas(save, save.late_digests.sums(), sums)?;
        save.writer.prepare(context, write_results)
    });
    // Even a failed save waits: the work may be writing in the directory that is to be removed.
    work.into_iter().for_each(threads::join);
    if let Some(prepared) = prepared {
        failure.run(|| save.writer.complete(context, prepared));
    }
    failure.run(|| save.writer.replicate(round, context));
    if let Err(error) = failure.seal() {
        drop(save.sync_queue.take());
        return Err(save.writer.abandon(round.fail(error)));
    }
    if save.writer.is_replicated() {
        return Ok(());
    }
    catch_panic(|| save.writer.publish(context)).map_err(|error| round.fail(error))
}

/// Sends this process's write result to the leader, and waits for the outcome.
fn follow<W: StorageWriter + Committer>(
    save: &ActiveSave<W>,
    round: &Arc<Round>,
    context: &CommitContext<'_>,
    work: Vec<JoinHandle<()>>,
) -> Result<()> {
    work.into_iter().for_each(threads::join);
    let write_result = context.failure.run(|| save.writer.write_result(context));
    let hand_in = |()| round.post(&(save.late_digests.sums(), write_result));
    let handed_in = match save.writer.is_replicated() {
        true => (context.failure.check().and_then(hand_in))
            .and_then(|()| catch_panic(|| save.writer.replicate(round, context))),
        false => context.failure.seal().and_then(hand_in),
    };
    let may_be_published = handed_in.is_ok() && !save.writer.is_replicated();
    let ending = round.end(handed_in);
    drop(save.sync_queue.take());
    ending
        .outcome
        .map_err(|error| match may_be_published && !ending.is_shared {
            true => save.writer.withdraw(error),
            false => save.writer.abandon(error),
        })
}

fn call_back(callback: Callback, stats: &SaveStats, status: &SaveStatus) -> Result<()> {
    let outcome = catch_panic(|| Ok(callback(stats))).unwrap_or_else(|panic| Err(panic.into()));
    outcome.map_err(|cause| {
        let what = format!("{} is committed, but its callback failed", status.subject);
        Error::caused(ErrorKind::Callback, &what, cause)
    })
}

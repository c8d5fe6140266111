//! The background work of a run in which every process takes part: the uploads to the mirror, and
//! the upkeep of a directory on each host.
//!
//! The processes do not talk to decide whether there is such work. Each queues the same rounds after
//! the same events, which are commits, restores and removals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Tiers;
use crate::cluster::collective::Collective;
use crate::cluster::group::Group;
use crate::error::{Error, ErrorKind, Result};
use crate::run::background::BackgroundWorker;
use crate::run::hosts::Hosts;
use crate::run::mirror::Mirror;
use crate::run::mirror::probe::Need;
use crate::run::rounds::RoundQueue;

const REPAIR_FAILURE: &str = "cannot replace the copies that are lost";

/// One process's queues of that work.
pub struct Together {
    pub hosts: Option<Arc<Hosts>>,
    /// This is `None` without a mirror, and if one process uploads a shared directory by itself.
    uploads: Option<Arc<RoundQueue>>,
    is_leader: bool,
    /// Whether the last round of uploads has failed, and another may do better.
    needs_retry: AtomicBool,
    /// What process 0 has to report of that round, if each host has a directory of its own.
    upload_failure: Mutex<Option<Error>>,
    /// Whether some host may lack a copy, as any may when the run has just been opened.
    needs_repair: AtomicBool,
    /// Writes the ledger to the mirror, so that no commit waits for that.
    recorder: Arc<BackgroundWorker>,
}

impl Together {
    pub fn new(group: &Arc<Group>, mirror: Option<&Mirror>, hosts: Option<Arc<Hosts>>) -> Self {
        let uploads = mirror
            .filter(|_| hosts.is_some() || group.process.count() > 1)
            .map(|mirror| {
                let place = mirror.primary().child("upload");
                let place = if hosts.is_some() {
                    place.alike_on_all_hosts()
                } else {
                    place
                };
                RoundQueue::new(group.clone(), place, mirror.background.clone())
            });
        Self {
            hosts,
            uploads,
            is_leader: group.process.is_leader(),
            needs_retry: AtomicBool::new(false),
            upload_failure: Mutex::default(),
            needs_repair: AtomicBool::new(true),
            recorder: Arc::default(),
        }
    }

    /// Whether uploads take a round. Otherwise process 0 makes them by itself.
    pub fn has_uploads(&self) -> bool {
        self.uploads.is_some()
    }

    pub fn note_damage(&self) {
        self.needs_repair.store(true, Ordering::Relaxed);
    }

    /// Starts to replace the copies that the hosts may have lost, unless that has been done.
    pub fn start_repair(&self) {
        if let Some(hosts) = self.hosts.clone()
            && self.needs_repair.swap(false, Ordering::Relaxed)
        {
            hosts.upkeep.clone().push(move |queue| {
                let repaired = queue.round("repair", |collective| hosts.repair(collective));
                repaired.map_err(|error| error.context(REPAIR_FAILURE))
            });
        }
    }

    /// Waits for the hosts' upkeep, unless a `collective` fails meanwhile.
    pub fn wait_for_upkeep(&self, collective: &Collective) -> Result<()> {
        (self.hosts.iter())
            .try_for_each(|hosts| hosts.upkeep.worker.wait_unless(collective.failure()))
    }

    /// Waits for the hosts' upkeep. This fails only if the wait is interrupted.
    pub fn wait(&self) -> Result<()> {
        (self.hosts.iter()).try_for_each(|hosts| hosts.upkeep.worker.wait())?;
        self.recorder.wait()
    }

    pub fn take_failure(&self) -> Result<()> {
        (self.hosts.iter()).try_for_each(|hosts| hosts.upkeep.worker.take_failure())?;
        self.recorder.take_failure()
    }
}

impl Tiers {
    /// Starts what every process does after a commit.
    pub fn after_commit_in_all(self: &Arc<Self>) {
        self.start_recording();
        self.start_announcement();
        self.start_uploads();
    }

    /// Starts what every process does once a restore has returned. A dead job may have left steps
    /// that lack copies, or that only the hosts have.
    pub fn after_restore(self: &Arc<Self>) {
        if self.together.hosts.is_some() {
            self.together.start_repair();
            self.start_uploads();
        }
    }

    fn start_recording(&self) {
        let is_due = self.together.is_leader && self.together.hosts.is_some();
        if let Some(mirror) = self.mirror.clone().filter(|_| is_due) {
            (self.together.recorder).start(0, move || mirror.record_ledger(Need::Optional));
        }
    }

    /// Has the other hosts remove what process 0 is about to prune, and retry a failed repair.
    pub fn start_announcement(self: &Arc<Self>) {
        let Some(hosts) = self.together.hosts.clone() else {
            return;
        };
        let tiers = self.clone();
        hosts.upkeep.clone().push(move |queue| {
            let announced = queue.round("prune", |collective| {
                tiers.announce_prune(&hosts, collective)?;
                (hosts.retry_repair(collective)).map_err(|error| error.context(REPAIR_FAILURE))
            });
            match announced {
                // The pruning is left to the job that has taken the run over.
                Err(error) if error.kind() == ErrorKind::Occupied => Ok(()),
                announced => announced.and_then(|()| hosts.sweep()),
            }
        });
    }

    fn announce_prune(&self, hosts: &Hosts, collective: &Collective) -> Result<()> {
        self.pruner.background.wait()?;
        hosts.announce(collective)
    }

    /// Has all processes upload the steps that the mirror lacks.
    pub fn start_uploads(self: &Arc<Self>) {
        let Some((uploads, mirror)) = self.together.uploads.as_ref().zip(self.mirror.clone())
        else {
            return;
        };
        let tiers = self.clone();
        uploads.push(move |queue| {
            let uploaded = tiers.upload(&mirror, queue);
            if tiers.together.hosts.is_none() {
                return uploaded;
            }
            // A later round that succeeds makes up for this one.
            let failure = uploaded.inspect_err(|error| log::error!("{error}")).err();
            *tiers.together.upload_failure.lock() = failure;
            Ok(())
        });
    }

    /// Only process 0 hears of a failure, as it would if it uploaded by itself.
    fn upload(&self, mirror: &Mirror, queue: &RoundQueue) -> Result<()> {
        let Together {
            hosts,
            is_leader,
            needs_retry,
            ..
        } = &self.together;
        let mut copied = Ok(());
        let has_failed = queue.round("upload", |collective| {
            let uploaders = mirror.uploaders(collective, hosts.as_deref());
            uploaders.run(|| copied = mirror.catch_up(&self.pruner, &uploaders))?;
            if let Some(hosts) = hosts {
                self.announce_prune(hosts, collective)?;
            }
            collective.decide((), |_| Ok(copied.is_err()))
        });
        // A process that has died would only make another try wait for it.
        let is_worth_a_retry = has_failed
            .as_ref()
            .map_or_else(|error| !error.is_of_lost_process(), |&own| own);
        needs_retry.store(is_worth_a_retry, Ordering::Relaxed);
        self.start_recording();
        match (has_failed, hosts) {
            (Ok(_), _) => copied.and(hosts.iter().try_for_each(|hosts| hosts.sweep())),
            (Err(_), _) if !is_leader => Ok(()),
            // Another process may have ended, or lack the mirror's mount or its credentials.
            (Err(error), None) if error.process().is_some_and(|process| process > 0) => {
                log::warn!("process 0 copies to the mirror by itself: {error}");
                mirror.catch_up_alone(&self.pruner)
            }
            (Err(error), _) => copied.and(Err(mirror.probe.explain(error))),
        }
    }

    /// Has all processes try the uploads again if the last have failed, and returns the outcome.
    pub(super) fn finish_uploads(self: &Arc<Self>) -> Result<()> {
        if self.together.needs_retry.load(Ordering::Relaxed) {
            self.start_uploads();
            self.wait()?;
        }
        self.together
            .upload_failure
            .lock()
            .take()
            .map_or(Ok(()), Err)
    }
}

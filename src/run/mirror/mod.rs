//! The second tier of a run, which holds copies of the primary's steps.
//!
//! After each save, a background thread of the [`Mirror`] works through the backlog, newest step
//! first, and prunes both tiers. `transfer` sends one step with its frozen arrays, and has `copy`
//! move the files. `history` tells which steps of an old primary the run has gone on without, and
//! those are never copied. A caller that waits for an answer asks through `probe`, which gives up
//! soon if the mirror is down. `acknowledged` tells a job on new hosts of the steps that never came.

pub mod acknowledged;
pub mod copy;
pub mod history;
pub mod probe;
mod transfer;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use self::copy::Uploaders;
use self::history::{MirrorHistory, Superseded};
use self::probe::MirrorProbe;
use super::background::BackgroundWorker;
use super::directory::Directory;
use super::directory::marker::{Fence, MARKER_FILE, taken_over};
use super::directory::removal_log::RemovalRequest;
use super::hosts::Hosts;
use super::keep::Keep;
use super::prune::backlog::Backlog;
use super::prune::classifier::{Classified, StepClassifier, StepVersion};
use super::prune::{PruneTask, Pruner};
use crate::cluster::collective::Collective;
use crate::error::{ErrorKind, Result};
use crate::format::manifest::FrozenTag;
use crate::runtime::Runtime;
use crate::store::{Lock, dirs, ids};

/// This job's role as the run's writer, which begins with its first save.
struct ActiveWriter {
    /// The job's fencing token.
    id: String,
    first_step: u64,
    /// A lock on the primary's marker. It tells jobs that only read to leave the copying to this
    /// one.
    _lock: Lock,
}

/// Keeps the mirror's directory up to date with the primary.
pub struct Mirror {
    runtime: Arc<Runtime>,
    pub backlog: Arc<Backlog>,
    /// The pruner of the mirror's own directory.
    pub pruner: Arc<Pruner>,
    pub probe: MirrorProbe,
    pub background: Arc<BackgroundWorker>,
    writer: Mutex<Option<Arc<ActiveWriter>>>,
    /// A lock that is held while a step is copied.
    copying: Mutex<()>,
    /// A lock that is held while the ledger is written to the mirror.
    recording: Mutex<()>,
    /// The frozen checkpoints that this job has sent to the mirror, or has verified there.
    verified_frozen: Mutex<BTreeSet<FrozenTag>>,
}

impl Mirror {
    pub fn new(
        runtime: Arc<Runtime>,
        primary: Directory,
        mirror: Directory,
        keep: Keep,
        fence: Arc<Fence>,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            probe: MirrorProbe::new(primary.clone(), mirror.clone()),
            backlog: Backlog::new(primary, keep.clone()),
            pruner: Pruner::new(StepClassifier::new(mirror, keep), None, fence),
            background: Arc::default(),
            writer: Mutex::default(),
            copying: Mutex::default(),
            recording: Mutex::default(),
            verified_frozen: Mutex::default(),
        })
    }

    fn writer(&self) -> Option<Arc<ActiveWriter>> {
        self.writer.lock().clone()
    }

    pub fn primary(&self) -> &Directory {
        &self.backlog.classifier.directory
    }

    pub fn directory(&self) -> &Directory {
        self.pruner.directory()
    }

    /// Notes that this job has taken the run over with the token `id`, in order to save
    /// `first_step`.
    pub fn note_writer(&self, id: String, first_step: u64) -> Result<()> {
        let marker = self.primary().child(MARKER_FILE);
        let _lock = dirs::lock(&*marker.store, &marker.path)?;
        *self.writer.lock() = Some(Arc::new(ActiveWriter {
            id,
            first_step,
            _lock,
        }));
        Ok(())
    }

    /// Has the next pass check again that the mirror has the newest step, which someone may have
    /// removed.
    pub fn recheck_newest(&self) {
        let mut settled = self.backlog.settled.lock();
        let newest = settled.iter().max().copied();
        settled.retain(|step| Some(*step) != newest);
    }

    /// Copies the step that `request` makes the newest, which the mirror may have pruned. So a job
    /// that loses its host never resumes from an earlier step than the removal left.
    pub fn prepare_removal(
        &self,
        request: RemovalRequest,
        uploaders: &Uploaders<'_>,
    ) -> Result<()> {
        let is_covered = |step| request.covers(step);
        // Fence off a job that has another primary, or it would go on from the step that is
        // removed.
        if !self.acquire()? && self.directory().newest()?.is_some_and(is_covered) {
            self.directory()
                .take_over_mirror(None, &ids::random()?, None)?;
        }
        let Classified { kept, surplus } = self.backlog.classifier.classify()?;
        let all = kept.into_iter().chain(surplus);
        let new_newest = all.filter(|version| !is_covered(version.step)).max();
        let mirrored = self.directory().steps()?;
        let newest_left = mirrored.into_iter().rfind(|&step| !is_covered(step));
        if let Some(new_newest) = new_newest.filter(|version| Some(version.step) > newest_left) {
            match self.copy_step(new_newest, uploaders, || Ok(())) {
                Err(error) if error.kind() == ErrorKind::Damaged => log::error!("{error}"),
                copied => copied?,
            }
        }
        Ok(())
    }

    /// Removes the steps that `request` covers from the mirror, and returns them.
    pub fn remove(&self, request: RemovalRequest) -> Result<Vec<u64>> {
        // Steps that the rules had dropped may be wanted again.
        self.backlog.settled.lock().clear();
        let removed = self.pruner.remove(None, request)?;
        self.probe.note_removed(&removed);
        Ok(removed)
    }

    /// Waits for the copy in flight, and keeps others from starting while the guard lives.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.copying.lock()
    }

    /// The processes of a `collective` as the uploaders of this mirror.
    pub fn uploaders<'a>(
        &'a self,
        collective: &'a Collective,
        hosts: Option<&'a Hosts>,
    ) -> Uploaders<'a> {
        Uploaders {
            runtime: &self.runtime,
            primary: self.primary().location(),
            mirror: self.directory().location(),
            collective,
            hosts,
        }
    }

    /// Has the background thread of this process alone copy the steps that the mirror lacks.
    pub fn start(self: &Arc<Self>, primary_pruner: &Arc<Pruner>) {
        let mirror = self.clone();
        let primary_pruner = primary_pruner.clone();
        (self.background).start(0, move || mirror.catch_up_alone(&primary_pruner));
    }

    pub fn catch_up_alone(&self, primary_pruner: &Arc<Pruner>) -> Result<()> {
        self.catch_up(primary_pruner, &self.uploaders(&Collective::alone(), None))
    }

    /// Tries once to copy each step of the backlog, and returns the first failure. The newest step
    /// goes first, because a job that loses its host resumes from that. After each step, both tiers
    /// are pruned.
    pub fn catch_up(&self, primary_pruner: &Arc<Pruner>, uploaders: &Uploaders<'_>) -> Result<()> {
        let copied = self.copy_backlog(primary_pruner, uploaders);
        copied.map_err(|error| self.probe.explain(error))
    }

    fn copy_backlog(&self, primary_pruner: &Arc<Pruner>, uploaders: &Uploaders<'_>) -> Result<()> {
        let mut tried = HashSet::new();
        let mut outcome = Ok(());
        loop {
            let _copying = self.pause();
            let tried_before = tried.len();
            let missing = self.next_missing(&mut tried)?;
            if let Some(version) = missing {
                if !self.acquire()? {
                    return outcome;
                }
                if self.is_superseded(version.step)? {
                    self.backlog.settled.lock().insert(version);
                    continue;
                }
                let admit = || self.acquire()?.then_some(()).ok_or_else(taken_over);
                match self.copy_step(version, uploaders, admit) {
                    Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                    copied => outcome = outcome.and(copied),
                }
            }
            // A job that only reads has no say in what stays.
            if tried.len() > tried_before && self.writer().is_some() {
                primary_pruner.start(PruneTask::Prune);
                let pruned = self.pruner.prune_after_save();
                outcome = outcome.and(pruned.map(|steps| self.probe.note_removed(&steps)));
            }
            if missing.is_none() {
                return outcome;
            }
        }
    }

    /// The newest step of the backlog that the mirror lacks and that was not `tried` yet. A job
    /// that has not saved sends only the steps that a dead job left after the mirror's newest.
    fn next_missing(&self, tried: &mut HashSet<StepVersion>) -> Result<Option<StepVersion>> {
        let mut steps = self.backlog.steps()?;
        let marker = self.primary().child(MARKER_FILE);
        if self.writer().is_none() && !steps.is_empty() {
            if matches!(marker.store.try_lock(&marker.path), Ok(Lock::Busy)) {
                return Ok(None);
            }
            let newest = self.directory().newest()?;
            steps.retain(|version| Some(version.step) > newest);
        }
        for version in steps {
            if tried.insert(version) && !self.has(version)? {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    fn has(&self, version: StepVersion) -> Result<bool> {
        self.backlog.is_in(self.directory(), version)
    }

    /// The primary's steps that the mirror's history supersedes at this moment.
    fn superseded(&self) -> Result<Vec<Superseded>> {
        MirrorHistory::read(self.primary(), self.directory())?.superseded(self.primary())
    }

    /// Whether this is an earlier job's step that was rewound or deleted elsewhere.
    fn is_superseded(&self, step: u64) -> Result<bool> {
        if self.writer().is_some_and(|own| step >= own.first_step) {
            return Ok(false);
        }
        Ok(self.superseded()?.iter().any(|other| other.step == step))
    }

    /// Makes sure that the mirror has the primary's fencing token, and returns whether it does.
    ///
    /// This takes the mirror over if it has no marker, or if it was out of reach when the primary
    /// was taken over and the run has not gone on elsewhere. A job that has not saved may finish
    /// the copying of the job that saved last. A job that has saved gets an error in place of
    /// `false`.
    pub fn acquire(&self) -> Result<bool> {
        let own = self.writer();
        let (primary, mirror) = history::markers(self.primary(), self.directory())?;
        let primary =
            primary.filter(|primary| own.as_ref().is_none_or(|own| own.id == primary.writer));
        let primary = match (primary, mirror) {
            (Some(primary), Some(mirror)) if primary.writer == mirror.writer => return Ok(true),
            (Some(primary), None) => primary,
            (Some(primary), Some(mirror))
                if primary.earlier_writers.contains(&mirror.writer)
                    && self.is_primary_current()? =>
            {
                primary
            }
            _ => return own.map_or(Ok(false), |_| Err(taken_over())),
        };
        let keep = primary.mirror.map(|recorded| recorded.keep);
        self.directory()
            .take_over_mirror(Some(primary.id), &primary.writer, keep)?;
        Ok(true)
    }

    /// Whether the primary's newest step goes on from where the mirror has left the run.
    fn is_primary_current(&self) -> Result<bool> {
        let superseded = self.superseded()?;
        let newest = self.primary().newest()?;
        Ok(superseded.iter().all(|other| Some(other.step) != newest))
    }
}

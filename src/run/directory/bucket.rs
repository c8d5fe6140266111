//! A run's directory in a store that cannot rename, such as a bucket.
//!
//! An unfinished or uncommitted step lies at its own path there, and the store's [`CommitRecords`]
//! tell it from a committed one. [`Directory`] calls these methods where it would rename on a disk.

use std::io;
use std::path::Path;

use super::Directory;
use crate::error::{Error, Result};
use crate::store::commit_records::{CommitRecords, CommitState};
use crate::store::copy::Copier;
use crate::store::siblings::SiblingKind;
use crate::store::{Location, copy, parallel};

/// The steps of a directory, in a store that writes each in place.
pub struct InPlaceSteps<'a> {
    pub directory: &'a Directory,
    pub store: &'a dyn CommitRecords,
}

impl InPlaceSteps<'_> {
    /// Whether `step` is committed. The answer is `None` if it has neither a manifest nor a record,
    /// so that only its other files can tell.
    pub fn is_step(&self, step: u64) -> Result<Option<bool>> {
        Ok(match self.state(step)? {
            CommitState::Unrecorded => None,
            CommitState::Saving | CommitState::Abandoned => Some(false),
            CommitState::Committed => Some(true),
        })
    }

    pub fn uncommit(&self, step: u64) -> Result<()> {
        let uncommitted = self.at_step("uncommit", step, |path| self.store.uncommit(path));
        self.directory.cache.committed.lock().remove(&step);
        uncommitted
    }

    /// Copies the files of `step` to `aside`, and then uncommits the step.
    pub fn set_aside(&self, step: u64, aside: &Location) -> Result<()> {
        let from = self.directory.child(step);
        let create = |key: &str, access| aside.create(key, access);
        let (files, _) = copy::walk(&from)?;
        Copier::serial(&from, &create).copy(&files)?;
        self.uncommit(step)
    }

    /// Fences the attempts and removes the rendezvous directories that `should_remove` chooses.
    /// Without locks no attempt is known to be running, so its last argument is always `false`.
    pub fn retire(
        &self,
        should_remove: &(dyn Fn(u64, SiblingKind, bool) -> bool + Sync),
    ) -> Result<()> {
        let mut steps = self.possibly_uncommitted()?;
        steps.retain(|&step| should_remove(step, SiblingKind::Attempt, false));
        parallel::map(steps, |step| {
            self.at_step("give up", step, |path| self.store.fence(path))
        })?;
        for (step, path, purpose) in self.directory.leftovers()? {
            if should_remove(step, purpose, false) {
                let removed = self.directory.location.store.remove_tree(&path);
                removed.map_err(|cause| Error::io_at("remove", &path, cause))?;
            }
        }
        Ok(())
    }

    /// Removes the files of every abandoned step. It goes on after a failure, and returns the first
    /// error.
    pub fn sweep(&self) -> Result<()> {
        let if_abandoned = |step| {
            let is_abandoned = self.state(step)? == CommitState::Abandoned;
            Ok::<_, Error>(is_abandoned.then_some(step))
        };
        let found = parallel::map(self.possibly_uncommitted()?, if_abandoned)?;
        let abandoned = Vec::from_iter(found.into_iter().flatten());
        if abandoned.is_empty() {
            return Ok(());
        }
        let newest = self.directory.newest()?;
        // Each removal that a dead job has begun must first run out, so those waits go side by side.
        let swept = parallel::map(abandoned, |step| {
            let is_past = Some(step) < newest;
            Ok::<_, Error>(self.at_step("remove", step, |path| self.store.sweep(path, is_past)))
        })?;
        swept.into_iter().fold(Ok(()), Result::and)
    }

    /// The numbered directories, without those that were committed when they were last read.
    ///
    /// Leaving those out spares a prune one request for each step. If another process has since
    /// uncommitted one, that process or the next job frees its space.
    fn possibly_uncommitted(&self) -> Result<Vec<u64>> {
        let numbered = self.directory.numbered()?;
        let committed = self.directory.cache.committed.lock();
        let steps = numbered.into_iter().map(|(step, _)| step);
        Ok(steps.filter(|step| !committed.contains(step)).collect())
    }

    /// Reads the state of `step`, and remembers whether it is committed.
    fn state(&self, step: u64) -> Result<CommitState> {
        let state = self.at_step("look at", step, |path| self.store.state(path))?;
        let mut committed = self.directory.cache.committed.lock();
        match state {
            CommitState::Committed => committed.insert(step),
            _ => committed.remove(&step),
        };
        Ok(state)
    }

    /// Runs `operation` on the path of `step`, and names `action` and the step in its error.
    fn at_step<T>(
        &self,
        action: &str,
        step: u64,
        operation: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        operation(&self.directory.child(step).path)
            .map_err(|cause| Error::io(&format!("{action} step {step}"), cause))
    }
}

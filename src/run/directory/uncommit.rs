//! Removes steps and unfinished attempts in two phases, so that a crash never leaves half a step.
//!
//! First a step is *uncommitted*, or an attempt is *retired*, by one atomic operation: a rename on
//! a disk, or a swap of the manifest's key in an object store. Later a *sweep* deletes the files.

use std::io::ErrorKind as IoKind;
use std::path::{Path, PathBuf};

use super::{Directory, parse_step};
use crate::error::{Error, Result};
use crate::store::siblings::SiblingKind;
use crate::store::{EntryKind, Lock, ids, if_exists, siblings};

/// The reason in the name of a step that was set aside because its manifest is damaged.
pub const DAMAGED: &str = "damaged";
/// The reason in the name of a step that was set aside because the run went on without it.
pub const SUPERSEDED: &str = "superseded";

impl Directory {
    /// Durably takes a step out of the run, and leaves its files for [`sweep`](Self::sweep).
    pub fn uncommit(&self, step: u64) -> Result<()> {
        self.unlist(step, false)?;
        self.move_to_trash(step)
    }

    pub(super) fn move_to_trash(&self, step: u64) -> Result<()> {
        match self.in_bucket() {
            Some(bucket) => bucket.uncommit(step),
            None => self.rename(step, &siblings::trash_path(&self.child(step))?),
        }
    }

    /// Takes a step out of the run, but keeps its files as `STEP.REASON-ID`. Returns that path.
    pub fn set_aside(&self, step: u64, reason: &str) -> Result<PathBuf> {
        self.unlist(step, true)?;
        self.move_aside(step, reason)
    }

    pub(super) fn move_aside(&self, step: u64, reason: &str) -> Result<PathBuf> {
        let aside = self.child(format!("{step}.{reason}-{}", ids::random()?));
        match self.in_bucket() {
            Some(bucket) => bucket.set_aside(step, &aside)?,
            None => self.rename(step, &aside.path)?,
        }
        Ok(aside.path)
    }

    fn rename(&self, step: u64, to: &Path) -> Result<()> {
        match self.store().rename(&self.child(step).path, to) {
            // A host need not have the directory of every step that its ledger has listed.
            Err(cause) if cause.kind() == IoKind::NotFound && self.host_record()?.is_some() => {
                Ok(())
            }
            Err(cause) => Err(Error::io(&format!("uncommit step {step}"), cause)),
            Ok(()) => self.sync(),
        }
    }

    /// Marks what unfinished saves have left for removal, after which they can no longer commit.
    /// `should_retire` gets each leftover's step, its purpose, and whether its save is known to be
    /// running.
    pub fn retire(
        &self,
        should_retire: impl Fn(u64, SiblingKind, bool) -> bool + Sync,
    ) -> Result<()> {
        if let Some(bucket) = self.in_bucket() {
            return bucket.retire(&should_retire);
        }
        let store = self.store();
        for (step, path, purpose) in self.leftovers()? {
            if purpose == SiblingKind::Trash {
                continue;
            }
            let lock = store.try_lock(&path);
            if should_retire(step, purpose, matches!(lock, Ok(Lock::Busy))) {
                self.retire_one(step, &path)?;
            }
        }
        Ok(())
    }

    /// Marks one leftover of a step for removal.
    pub(super) fn retire_one(&self, step: u64, path: &Path) -> Result<()> {
        let retired = siblings::trash_path(&self.child(step))?;
        ignoring_absence(self.store().rename(path, &retired), path)
    }

    /// Frees the space of uncommitted steps and retired attempts.
    pub fn sweep(&self) -> Result<()> {
        if let Some(bucket) = self.in_bucket() {
            return bucket.sweep();
        }
        let mut graves = Vec::from_iter(self.leftovers()?);
        graves.retain(|(_, _, purpose)| *purpose == SiblingKind::Trash);
        if !graves.is_empty() {
            // Whoever renamed them may have been killed before it synced.
            self.sync()?;
        }
        let removed = graves
            .iter()
            .map(|(_, path, _)| ignoring_absence(self.store().remove_tree(path), path));
        removed.fold(Ok(()), Result::and)
    }

    /// The hidden directories that saves and removals have left beside the steps, each with its
    /// step, its path and its purpose.
    pub fn leftovers(&self) -> Result<impl Iterator<Item = (u64, PathBuf, SiblingKind)>> {
        let entries = self
            .entries()?
            .into_iter()
            .filter(|e| e.kind == EntryKind::Dir);
        Ok(entries.filter_map(|entry| {
            let (step, purpose) = siblings::parse_name(entry.name.to_str()?)?;
            Some((parse_step(step)?, self.path().join(&entry.name), purpose))
        }))
    }
}

/// Counts a missing path as removed, because another process may be removing it too.
fn ignoring_absence(removed: std::io::Result<()>, path: &Path) -> Result<()> {
    if_exists(removed)
        .map(drop)
        .map_err(|cause| Error::io_at("remove", path, cause))
}

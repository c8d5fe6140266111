//! The steps in a run's directory, and which of them are the run's own.

use std::collections::HashSet;
use std::io::ErrorKind as IoKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::bucket::InBucket;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{Manifest, StepTag};
use crate::format::names::METADATA_FILE;
use crate::format::orbax;
use crate::store::beside::{self, Purpose};
use crate::store::{
    Access, Entry, EntryKind, Location, Lock, Stamp, dirs, ids, if_there, parallel,
};

/// In a bucket, it remembers which steps were committed when they were last looked at.
#[derive(Clone)]
pub struct Directory(pub Location, pub Arc<Mutex<HashSet<u64>>>);

/// Who wrote a step.
pub enum Author {
    Run(Box<Manifest>),
    /// It was saved without the run, copied from elsewhere, or linked.
    Other,
    /// Its manifest is damaged.
    Unknown,
}

/// Only the plain spelling counts, so that no two names are one step.
pub fn parse_step(name: &str) -> Option<u64> {
    name.parse()
        .ok()
        .filter(|step: &u64| step.to_string() == name)
}

impl Directory {
    pub fn child(&self, name: impl ToString) -> Location {
        self.0.child(name.to_string())
    }

    fn in_bucket(&self) -> Option<InBucket<'_>> {
        Some(InBucket {
            directory: self,
            store: self.0.store.objects()?,
        })
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        let entries = match self.0.store.list(&self.0.path) {
            Err(cause) if cause.kind() == IoKind::NotFound => Vec::new(),
            entries => entries.map_err(|cause| Error::io("list it", cause))?,
        };
        // Or a job that is given a step's path would start from nothing.
        if entries.iter().any(|entry| entry.name == METADATA_FILE) {
            return Err(Error::invalid(
                "it is one checkpoint or Zarr node, and a run is the directory that holds its steps",
            ));
        }
        Ok(entries)
    }

    /// What is named like a step, newest first, and whether each is a link.
    pub fn numbered(&self) -> Result<Vec<(u64, bool)>> {
        let entries = self
            .entries()?
            .into_iter()
            .filter(|e| e.kind != EntryKind::File);
        let mut steps = Vec::from_iter(entries.filter_map(|entry| {
            Some((
                parse_step(entry.name.to_str()?)?,
                entry.kind != EntryKind::Dir,
            ))
        }));
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// The steps, newest first, and whether each is a link. One that is damaged is listed too, so
    /// that no job silently resumes from an earlier one.
    pub fn newest_first(&self) -> Result<impl Iterator<Item = Result<(u64, bool)>>> {
        // Most callers want only the newest.
        let numbered = self.numbered()?;
        let (first, rest) = numbered.split_at(numbered.len().min(2));
        let batches = Vec::from_iter(
            first
                .chunks(1)
                .chain(rest.chunks(self.0.threads()))
                .map(<[_]>::to_vec),
        );
        Ok(batches.into_iter().flat_map(|batch| {
            match parallel::map(batch, |entry| Ok(self.is_step(entry)?.then_some(entry))) {
                Ok(steps) => Vec::from_iter(steps.into_iter().flatten().map(Ok)),
                Err(error) => vec![Err(error)],
            }
        }))
    }

    pub fn newest(&self) -> Result<Option<u64>> {
        Ok(self
            .newest_first()?
            .next()
            .transpose()?
            .map(|(step, _)| step))
    }

    fn is_step(&self, (step, is_link): (u64, bool)) -> Result<bool> {
        if let Some(bucket) = self.in_bucket()
            && let Some(is_step) = bucket.is_step(step)?
        {
            return Ok(is_step);
        }
        let path = self.child(step).path;
        match self.0.store.list(&path) {
            Ok(entries) => {
                Ok(!entries.is_empty() && !orbax::is_unfinished(&self.child(step), &entries))
            }
            Err(cause) if cause.kind() == IoKind::NotFound => Ok(is_link),
            Err(cause) => Err(Error::io_at("list", &path, cause)),
        }
    }

    pub fn steps(&self) -> Result<Vec<u64>> {
        let steps = self.newest_first()?.map(|step| Ok(step?.0));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        steps.reverse();
        Ok(steps)
    }

    /// Whether a run has saved here, or a step's place holds a checkpoint.
    pub fn is_run(&self) -> Result<bool> {
        let is_checkpoint = |&step: &u64| Manifest::read(&self.child(step)).is_ok();
        Ok(self.has_marker()?
            || self.newest_of_orbax()?.is_some()
            || self.steps()?.iter().any(is_checkpoint))
    }

    /// The newest step and its name, if this is the directory of an Orbax manager.
    pub fn newest_of_orbax(&self) -> Result<Option<(u64, String)>> {
        orbax::newest_step(&self.0, &self.entries()?)
    }

    /// The steps and their names, oldest first.
    pub fn named_steps(&self) -> Result<Vec<(u64, String)>> {
        match orbax::steps(&self.0, &self.entries()?)? {
            none if none.is_empty() => Ok(self
                .steps()?
                .into_iter()
                .map(|step| (step, step.to_string()))
                .collect()),
            steps => Ok(steps),
        }
    }

    /// Held while steps are chosen and uncommitted, so that a prune and a rewind cannot each count
    /// on a step that the other removes.
    pub fn lock(&self) -> Result<Lock> {
        let lock = dirs::lock(&*self.0.store, &self.0.path)?;
        if matches!(lock, Lock::Unavailable) && !self.0.is_remote() {
            static LOGGED: Once = Once::new();
            LOGGED.call_once(|| {
                log::warn!("the file system has no locks: do not prune a run from outside while it is rewound");
            });
        }
        Ok(lock)
    }

    pub fn sync(&self) -> Result<()> {
        let synced = self.0.store.sync(&self.0.path);
        synced.map_err(|cause| Error::io_at("sync", &self.0.path, cause))
    }

    /// Changes whenever the step's manifest does.
    pub fn stamp(&self, step: u64) -> Option<Stamp> {
        let manifest = self.child(step).open_if_there(METADATA_FILE, Access::Any);
        Some(manifest.ok()??.stamp())
    }

    pub fn author(&self, (step, is_link): (u64, bool), run: Option<&str>) -> Result<Author> {
        let is_own = |tag: &StepTag| Some(&*tag.run) == run && tag.number == step;
        let is_orbax = || {
            let entries = self
                .0
                .store
                .list(&self.child(step).path)
                .unwrap_or_default();
            orbax::is_checkpoint(&self.child(step), &entries)
        };
        match Manifest::read(&self.child(step)) {
            _ if is_link => Ok(Author::Other),
            Ok(manifest) if manifest.step.as_ref().is_some_and(is_own) => {
                Ok(Author::Run(manifest.into()))
            }
            Ok(_) => Ok(Author::Other),
            Err(error) => match error.kind() {
                ErrorKind::Damaged if is_orbax()? => Ok(Author::Other),
                ErrorKind::Damaged => Ok(Author::Unknown),
                ErrorKind::Io | ErrorKind::Unavailable => {
                    Err(error.context(format_args!("step {step}")))
                }
                _ => Ok(Author::Other),
            },
        }
    }

    /// Makes a step no step, for good, and leaves its files for [`sweep`](Self::sweep).
    pub fn uncommit(&self, step: u64) -> Result<()> {
        match self.in_bucket() {
            Some(bucket) => bucket.uncommit(step),
            None => self.rename(step, &beside::grave(&self.child(step))?),
        }
    }

    /// Makes a step no step, and keeps its files.
    pub fn set_aside(&self, step: u64) -> Result<PathBuf> {
        let aside = self.child(format!("{step}.damaged-{}", ids::random()?));
        match self.in_bucket() {
            Some(bucket) => bucket.set_aside(step, &aside)?,
            None => self.rename(step, &aside.path)?,
        }
        Ok(aside.path)
    }

    fn rename(&self, step: u64, to: &Path) -> Result<()> {
        (self.0.store.rename(&self.child(step).path, to))
            .map_err(|cause| Error::io(&format!("uncommit step {step}"), cause))?;
        self.sync()
    }

    /// Marks for removal what saves left unfinished, if `is_doomed` says so of its step, its purpose
    /// and whether it is known to be running. Then it can no longer commit.
    pub fn retire(&self, is_doomed: impl Fn(u64, Purpose, bool) -> bool + Sync) -> Result<()> {
        if let Some(bucket) = self.in_bucket() {
            return bucket.retire(&is_doomed);
        }
        let store = &*self.0.store;
        for (step, path, purpose) in self.leftovers()?.filter(|left| left.2 != Purpose::Grave) {
            let lock = store.try_lock(&path);
            if is_doomed(step, purpose, matches!(lock, Ok(Lock::Busy))) {
                let retired = beside::grave(&self.child(step))?;
                ignoring_absence(store.rename(&path, &retired), &path)?;
            }
        }
        Ok(())
    }

    /// Frees the space of uncommitted steps and retired attempts.
    pub fn sweep(&self) -> Result<()> {
        if let Some(bucket) = self.in_bucket() {
            return bucket.sweep();
        }
        let graves = Vec::from_iter(self.leftovers()?.filter(|left| left.2 == Purpose::Grave));
        if !graves.is_empty() {
            // Whoever renamed them may have been killed before it synced.
            self.sync()?;
        }
        let removed = graves
            .iter()
            .map(|(_, path, _)| ignoring_absence(self.0.store.remove_tree(path), path));
        removed.fold(Ok(()), Result::and)
    }

    pub fn leftovers(&self) -> Result<impl Iterator<Item = (u64, PathBuf, Purpose)>> {
        let entries = self
            .entries()?
            .into_iter()
            .filter(|e| e.kind == EntryKind::Dir);
        Ok(entries.filter_map(|entry| {
            let (step, purpose) = beside::parse_name(entry.name.to_str()?)?;
            Some((parse_step(step)?, self.0.path.join(&entry.name), purpose))
        }))
    }
}

/// Another process may be removing the same.
fn ignoring_absence(removed: std::io::Result<()>, path: &Path) -> Result<()> {
    if_there(removed)
        .map(drop)
        .map_err(|cause| Error::io_at("remove", path, cause))
}

/// `None` for a manifest that is missing or damaged.
pub fn whole(read: Result<Manifest>) -> Result<Option<Manifest>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged) => Ok(None),
        read => read.map(Some),
    }
}

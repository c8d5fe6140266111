//! Removing steps: first uncommitted, then freed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::background::Background;
use super::census::Census;
use super::directory::{Author, Directory};
use super::frozen_dir::Due;
use super::mirror::Backlog;
use crate::error::{Error, ErrorKind, Result};
use crate::store::Lock;

pub struct Pruner {
    census: Census,
    backlog: Option<Arc<Backlog>>,
    /// Held with the directory's lock, which some file systems lack.
    choosing: Mutex<()>,
    has_looked_at_frozen: AtomicBool,
    pub background: Arc<Background>,
}

#[derive(Clone, Copy)]
pub enum Chore {
    /// Frees what is uncommitted.
    Sweep,
    Prune,
}

impl Pruner {
    pub fn new(census: Census, backlog: Option<Arc<Backlog>>) -> Arc<Self> {
        Arc::new(Self {
            census,
            backlog,
            choosing: Mutex::default(),
            has_looked_at_frozen: AtomicBool::new(false),
            background: Arc::default(),
        })
    }

    pub fn directory(&self) -> &Directory {
        &self.census.directory
    }

    /// The run's own steps that no rule keeps and no mirror waits for, oldest first.
    pub fn surplus(&self) -> Result<Vec<u64>> {
        if self.census.keep.is_all() {
            return Ok(Vec::new());
        }
        let (_, mut surplus) = self.census.take()?;
        let waiting = self
            .backlog
            .as_ref()
            .map_or(Ok(Vec::new()), |backlog| backlog.steps())?;
        surplus.retain(|step| waiting.iter().all(|other| other.0 != step.0));
        Ok(surplus.into_iter().rev().map(|(step, _)| step).collect())
    }

    /// Removes the surplus, and what killed saves left at steps that are past.
    pub fn prune(&self) -> Result<Vec<u64>> {
        let directory = self.directory();
        let Some(newest) = directory.newest()? else {
            return directory.sweep().map(|()| Vec::new());
        };
        let lock = (self.choosing.lock(), directory.lock()?);
        let surplus = self.surplus()?;
        if !surplus.is_empty() {
            // The newest step may be another process's, which has not synced its name yet.
            directory.sync()?;
        }
        let mut pruned = Vec::new();
        for step in surplus {
            // Whoever has a step's lock is copying it to a mirror.
            let copying = directory.0.store.try_lock(&directory.child(step).path);
            if !matches!(copying, Ok(Lock::Busy)) {
                directory.uncommit(step)?;
                log::info!("pruned step {step} of {:?}", directory.0.path);
                pruned.push(step);
            }
        }
        directory.retire(|step, _, is_running| step < newest && !is_running)?;
        drop(lock);
        let swept = directory.sweep();
        // Only a step that goes can free any, and each costs two manifests to look at.
        let has_looked = self.has_looked_at_frozen.swap(false, Ordering::Relaxed);
        if !has_looked || !pruned.is_empty() {
            self.collect_frozen(Due::Past, &|| Ok(()))?;
        }
        self.has_looked_at_frozen.store(true, Ordering::Relaxed);
        swept.map(|()| pruned)
    }

    /// Removes what the directory [uncommits](Directory::uncommit_frozen) of its frozen arrays.
    pub fn collect_frozen(&self, due: Due, confirm: &dyn Fn() -> Result<()>) -> Result<()> {
        let directory = self.directory();
        if directory.frozen().entries()?.is_empty() {
            return Ok(());
        }
        let lock = (self.choosing.lock(), directory.lock()?);
        directory.uncommit_frozen(due, confirm)?;
        drop(lock);
        directory.frozen().sweep()
    }

    /// The steps that `is_doomed`, newest first, and whether each is the run's own. It fails unless
    /// `needed` is a step, and for a step of another author.
    pub fn choose(
        &self,
        needed: Option<u64>,
        is_doomed: &dyn Fn(u64) -> bool,
    ) -> Result<Vec<(u64, bool)>> {
        let directory = self.directory();
        let (steps, run) = (
            directory.newest_first()?.collect::<Result<Vec<_>>>()?,
            directory.id()?,
        );
        if let Some(needed) = needed.filter(|&needed| steps.iter().all(|step| step.0 != needed)) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no step {needed}"),
            ));
        }
        let mut doomed = Vec::new();
        for entry @ (step, _) in steps.into_iter().filter(|&(step, _)| is_doomed(step)) {
            let author = directory.author(entry, run.as_deref())?;
            if matches!(author, Author::Other) {
                let message = format!(
                    "the run did not write step {step}, so it does not remove it; move it away"
                );
                return Err(Error::new(ErrorKind::Occupied, message));
            }
            doomed.push((step, matches!(author, Author::Run(_))));
        }
        Ok(doomed)
    }

    /// Uncommits the steps that it [chooses](Self::choose), and frees them in the background.
    pub fn remove(
        self: &Arc<Self>,
        needed: Option<u64>,
        is_doomed: &(dyn Fn(u64) -> bool + Sync),
    ) -> Result<Vec<u64>> {
        let directory = self.directory();
        // The directory may not be there to lock.
        if directory.newest()?.is_none() {
            return self.choose(needed, is_doomed).map(|_| Vec::new());
        }
        let _lock = (self.choosing.lock(), directory.lock()?);
        let doomed = self.choose(needed, is_doomed)?;
        // Or a straggler could still commit one of them.
        directory.retire(|step, _, _| is_doomed(step))?;
        for &(step, is_own) in &doomed {
            if is_own {
                directory.uncommit(step)?;
            } else {
                let aside = directory.set_aside(step)?;
                log::warn!(
                    "step {step} has no manifest to tell who wrote it, so it is kept as {aside:?}"
                );
            }
        }
        self.has_looked_at_frozen.store(false, Ordering::Relaxed);
        self.start(Chore::Sweep);
        Ok(doomed.into_iter().rev().map(|(step, _)| step).collect())
    }

    /// Has a thread do `chore` soon.
    pub fn start(self: &Arc<Self>, chore: Chore) {
        let pruner = self.clone();
        self.background.start(chore as u8, move || {
            let done = match chore {
                Chore::Sweep => pruner.directory().sweep(),
                Chore::Prune => pruner.prune().map(drop),
            };
            done.map_err(|e| {
                e.context(format_args!("cannot prune {:?}", pruner.directory().0.path))
            })
        });
    }
}

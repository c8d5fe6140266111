//! The calls that restore a step of a run. They make sure that all processes restore the same step.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Run;
use super::hosts::Hosts;
use super::tiers::StepLocation;
use crate::cluster::collective::Collective;
use crate::cluster::exchange::Link;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::open::Checkpoint;
use crate::open::together::JobRestore;

/// How often a restore of the newest step starts again because that step was pruned meanwhile.
const MAX_RESTARTS: usize = 10;

/// The step that a [`Run`] was restored from. [`Run::restore_latest_intact`] has an example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resumed<T> {
    /// The step's number, which is the same in all processes.
    pub step: u64,
    /// What the caller read from the step.
    pub value: T,
    /// The later steps that were damaged, newest first, each with what was wrong.
    pub damaged: Vec<(u64, Error)>,
}

impl Run {
    /// Opens a step for this process alone, from the mirror if only that has it. Unlike a
    /// [restore](Self::restore), it waits for nothing and resumes nothing.
    pub fn open_step(&self, step: u64) -> Result<Checkpoint> {
        let location = self.with_context("look at", self.tiers.locate(step))?;
        let opened = self.checkpointer.open(self.path_of(&location));
        match (opened, self.fallback_path(&location)) {
            // The primary's copy may have been pruned since it was found.
            (Err(error), Some(fallback)) if error.kind() == ErrorKind::NotFound => {
                self.checkpointer.open(fallback)
            }
            (opened, _) => opened,
        }
    }

    fn path_of(&self, location: &StepLocation) -> PathBuf {
        let mirror = self.mirror_path.as_ref().filter(|_| !location.is_primary);
        mirror.unwrap_or(&self.path).join(&location.name)
    }

    /// The path of the mirror's copy of a step that is read from the primary.
    fn fallback_path(&self, location: &StepLocation) -> Option<PathBuf> {
        let mirror = self.mirror_path.as_ref().filter(|_| location.is_primary)?;
        Some(mirror.join(&location.name))
    }

    /// Opens a step, and has `read` restore from it. If that fails in any process, it fails in all.
    ///
    /// The call first waits for the save in flight. An error of `read` has the kind
    /// [`ErrorKind::Reader`], unless it is an error of this crate or follows damage that a read of
    /// the checkpoint met. If the local copy of a step is damaged or unreadable, `read` is called
    /// again with the mirror's copy.
    pub fn restore<T>(
        &self,
        step: u64,
        mut read: impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<T> {
        let restored = self.collective_when_idle(format!("restore({step})"), |collective| {
            let location = collective.decide((), |_| {
                (self.tiers.locate(step)).inspect(|_| self.tiers.note_writers())
            })?;
            self.read_step(collective, &location, &mut read)?
        });
        self.with_context("restore", restored)
            .inspect(|_| self.note_resume(step))
    }

    fn note_resume(&self, step: u64) {
        self.schedule.lock().note_resume(step);
        self.tiers.after_restore();
    }

    /// [Restores](Self::restore) the newest step, or returns `None` if the run has no step. If a
    /// running job prunes that step meanwhile, `read` is called again with the step that is then
    /// the newest.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("100");
    /// # let mut state = shardpoint::State::new();
    /// # state.insert("w", shardpoint::Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?)?;
    /// let run = shardpoint::Run::open(&path)?;
    /// run.save(100, &state)?;
    /// let resumed = run.restore_latest(|saved| Ok(saved.array("w")?.read()?))?;
    /// assert_eq!(resumed.map(|resumed| resumed.step), Some(100));
    /// # Ok::<(), shardpoint::BoxError>(())
    /// ```
    pub fn restore_latest<T>(
        &self,
        mut read: impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Option<Resumed<T>>> {
        self.resume("restore_latest", |collective, steps| {
            let Some(newest) = steps.last() else {
                return Ok(None);
            };
            Ok(Some(Resumed {
                step: newest.step,
                value: self.read_step(collective, newest, &mut read)??,
                damaged: Vec::new(),
            }))
        })
    }

    /// Like [`restore_latest`](Self::restore_latest), but falls back to earlier steps. If any
    /// process finds a step [damaged](ErrorKind::Damaged), all log that as an error and `read` the
    /// step before. If every step is damaged, the call fails.
    ///
    /// The call changes nothing in the run. To train on, [rewind](Self::rewind) to the step that it
    /// returns.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let run = shardpoint::Run::open(dir.path())?;
    /// if let Some(resumed) = run.restore_latest_intact(|saved| Ok(saved.read_all()?))? {
    ///     for (step, damage) in &resumed.damaged {
    ///         eprintln!("lost step {step}: {damage}");
    ///     }
    ///     run.rewind(resumed.step)?;
    /// }
    /// # Ok::<(), shardpoint::BoxError>(())
    /// ```
    pub fn restore_latest_intact<T>(
        &self,
        mut read: impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Option<Resumed<T>>> {
        self.resume("restore_latest_intact", |collective, steps| {
            let mut damaged = Vec::new();
            for location in steps.iter().rev() {
                let step = location.step;
                match self.read_step(collective, location, &mut read)? {
                    Ok(value) => {
                        return Ok(Some(Resumed {
                            step,
                            value,
                            damaged,
                        }));
                    }
                    Err(error) if error.kind() == ErrorKind::Damaged => {
                        log::error!("step {step} is damaged, so the one before is tried: {error}");
                        damaged.push((step, error));
                    }
                    Err(error) => return Err(error),
                }
            }
            let newest = damaged.into_iter().next();
            newest.map_or(Ok(None), |(_, error)| {
                Err(error.context("every step is damaged"))
            })
        })
    }

    /// Shares the result of the last part of a restore, for a caller that must do that part outside
    /// `read`. The call fails in all processes or in none.
    #[doc(hidden)]
    pub fn conclude_restore(&self, own: Result<(), BoxError>) -> Result<()> {
        let concluded = self.collective_when_idle("restore".to_owned(), |collective| {
            own.map_err(|cause| {
                Error::caused(ErrorKind::Reader, "it cannot load the step", cause)
            })?;
            collective.barrier()
        });
        self.with_context("restore", concluded)
    }

    /// Has `choose` restore one of the run's steps, which it gets as the leader sees them, oldest
    /// first. If the newest step is pruned meanwhile, `choose` is called again with a new list.
    fn resume<T>(
        &self,
        call: &str,
        mut choose: impl FnMut(&Collective, &[StepLocation]) -> Result<Option<Resumed<T>>>,
    ) -> Result<Option<Resumed<T>>> {
        let resumed = self.collective_when_idle(call.to_owned(), |collective| {
            let list = || {
                collective.decide((), |_| {
                    self.tiers.steps().inspect(|_| self.tiers.note_writers())
                })
            };
            let mut steps = list()?;
            for _ in 0..MAX_RESTARTS {
                let error = match choose(collective, &steps) {
                    Err(error) if error.kind() == ErrorKind::NotFound => error,
                    chosen => return chosen,
                };
                let before = std::mem::replace(&mut steps, list()?);
                if before.last().is_none_or(|newest| steps.contains(newest)) {
                    return Err(error);
                }
            }
            choose(collective, &steps)
        });
        let resumed = self.with_context("restore", resumed)?;
        Ok(resumed.inspect(|resumed| self.note_resume(resumed.step)))
    }

    /// Has all processes read a step, and notes that the job resumes from it. The inner error is
    /// that of some process's read, and the outer error is that of the collective.
    fn read_step<T>(
        &self,
        collective: &Collective,
        location: &StepLocation,
        read: &mut impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Result<T>> {
        let outcome = self.read_with_fallback(collective, location, read)?;
        Ok(outcome.inspect(|_| self.tiers.note_restored(location)))
    }

    /// Reads the step at `location`. If that is the primary's copy and it is damaged or unreadable,
    /// this reads the mirror's copy.
    fn read_with_fallback<T>(
        &self,
        collective: &Collective,
        location: &StepLocation,
        read: &mut impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Result<T>> {
        let step = location.step;
        let first = match self
            .tiers
            .together
            .hosts
            .as_ref()
            .filter(|_| location.is_primary)
        {
            Some(hosts) => self.read_from_hosts(collective, hosts, step, read)?,
            None => self.read_path(collective, step, &self.path_of(location), read)?,
        };
        let Some(fallback) = self.fallback_path(location) else {
            return Ok(first);
        };
        let fault = match first {
            Err(fault) if matches!(fault.kind(), ErrorKind::Damaged | ErrorKind::Io) => fault,
            first => return Ok(first),
        };
        log::error!(
            "the local copy of step {step} is not whole, so the mirror's is tried: {fault}"
        );
        let second = self.read_path(collective, step, &fallback, read)?;
        Ok(second.map_err(|error| match error.kind() {
            ErrorKind::NotFound => fault,
            _ => error,
        }))
    }

    /// Reads a step at a path that all processes share.
    fn read_path<T>(
        &self,
        collective: &Collective,
        step: u64,
        path: &Path,
        read: &mut impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Result<T>> {
        // Replicas may exchange what they read, and only one exchange can run at a time.
        self.tiers.together.wait_for_upkeep(collective)?;
        let open = || self.checkpointer.open(path);
        self.read_together(collective, step, self.checkpointer.link.clone(), open, read)
    }

    /// Reads a step whose files lie on the job's hosts.
    fn read_from_hosts<T>(
        &self,
        collective: &Collective,
        hosts: &Hosts,
        step: u64,
        read: &mut impl FnMut(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Result<T>> {
        let key = step.to_string();
        let mirror = self
            .tiers
            .mirror
            .as_ref()
            .map(|own| own.directory().location());
        let found = hosts.read(collective, std::slice::from_ref(&key), mirror, |run| {
            let runtime = self.checkpointer.runtime.clone();
            let open = || {
                Checkpoint::open_at(runtime, &run.child(&key))?.seen_by(self.checkpointer.process())
            };
            self.read_together(collective, step, None, open, &mut *read)
        })?;
        if found.has_found_damage {
            self.tiers.together.note_damage();
        }
        Ok(found.outcome)
    }

    /// Has every process call `read` on the checkpoint that `open` gives. If any fails, all return
    /// the same failure as the inner error.
    fn read_together<T>(
        &self,
        collective: &Collective,
        step: u64,
        link: Option<Arc<Link>>,
        open: impl FnOnce() -> Result<Checkpoint>,
        read: impl FnOnce(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<Result<T>> {
        let process = self.checkpointer.process();
        let location = self.tiers.primary().location();
        location.store.refresh(&location.path);
        let read = |saved: Checkpoint| {
            let lineage = saved.manifest.step.as_ref().map(|tag| tag.lineage.clone());
            self.tiers.note_lineage(lineage.unwrap_or_default());
            read(&saved).map_err(|cause| match cause.downcast::<Error>() {
                Ok(error) => *error,
                Err(cause) => {
                    let kind = match saved.is_damaged.load(Ordering::Relaxed) {
                        true => ErrorKind::Damaged,
                        false => ErrorKind::Reader,
                    };
                    Error::caused(kind, &format!("step {step}"), cause)
                }
            })
        };
        if process.count() == 1 {
            return Ok(open().and_then(read));
        }
        JobRestore::run(collective, link, |job| read(open()?.in_job(job)))
    }
}

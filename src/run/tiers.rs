//! The one or two directories of a run, and what this job does to both.

use std::sync::Arc;

use parking_lot::Mutex;

use super::directory::Directory;
use super::marker::{Marker, taken_over};
use super::mirror::Mirror;
use super::prune::{Chore, Pruner};
use crate::error::{ErrorKind, Result};
use crate::format::manifest::StepTag;
use crate::store::ids;

pub struct Tiers {
    /// Of the directory that steps are committed to.
    pub pruner: Arc<Pruner>,
    pub mirror: Option<Arc<Mirror>>,
    /// The id under which this job has taken over the run, once it has.
    writer: Mutex<Option<String>>,
}

impl Tiers {
    pub fn new(pruner: Arc<Pruner>, mirror: Option<Arc<Mirror>>) -> Arc<Self> {
        Arc::new(Self {
            pruner,
            mirror,
            writer: Mutex::default(),
        })
    }

    pub fn near(&self) -> &Directory {
        self.pruner.directory()
    }

    /// Asks the mirror. If that is out of reach, a job goes on with what it has here. With nothing
    /// here it cannot tell a new run from one that it should resume.
    fn ask_mirror<T>(
        &self,
        ask: impl FnOnce(&Mirror) -> Result<T>,
        has_own: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<T>> {
        let Some(mirror) = &self.mirror else {
            return Ok(None);
        };
        match ask(mirror).map_err(|error| mirror.explain(error)) {
            Err(error) if error.kind() == ErrorKind::Unavailable && has_own()? => {
                log::error!("going on without the mirror, which may have later steps: {error}");
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// Oldest first, and whether each is in the near tier.
    pub fn steps(&self) -> Result<Vec<(u64, bool)>> {
        let near = self.near().steps()?;
        let far = self.ask_mirror(|mirror| mirror.steps(), || Ok(!near.is_empty()))?;
        let far = far
            .into_iter()
            .flatten()
            .filter(|step| near.binary_search(step).is_err());
        let mut steps = Vec::from_iter(
            far.map(|step| (step, false))
                .chain(near.iter().map(|&step| (step, true))),
        );
        steps.sort_unstable();
        Ok(steps)
    }

    pub fn is_run(&self) -> Result<bool> {
        Ok(self.near().is_run()?
            || self.ask_mirror(|mirror| mirror.far().is_run(), || Ok(false))? == Some(true))
    }

    /// Checks that `step` would be the newest and that no later job has taken over, and returns
    /// what makes the step the run's own. Only the first call asks the mirror.
    pub fn admit(&self, step: u64) -> Result<StepTag> {
        let (mut writer, marker) = (self.writer.lock(), self.near().marker()?);
        if writer
            .as_ref()
            .zip(marker.as_ref())
            .is_some_and(|(own, marker)| *own != marker.writer)
        {
            return Err(taken_over());
        }
        self.near().check_newest(step)?;
        let marker = match marker {
            Some(marker) if writer.is_some() => marker,
            marker => self.take_over(step, marker)?,
        };
        *writer = Some(marker.writer);
        Ok(StepTag {
            run: marker.id,
            number: step,
        })
    }

    /// Checks that the run is still this job's.
    pub fn check_writer(&self) -> Result<()> {
        let stored = self.near().marker()?.map(|marker| marker.writer);
        (stored == *self.writer.lock())
            .then_some(())
            .ok_or_else(taken_over)
    }

    /// The mirror goes first. If it is out of reach, the first copy takes it over.
    fn take_over(&self, step: u64, before: Option<Marker>) -> Result<Marker> {
        let writer = ids::random()?;
        let far = self.ask_mirror(
            |mirror| mirror.take_over(step, &writer),
            || Ok(before.is_some()),
        )?;
        let earlier = before
            .filter(|_| self.mirror.is_some() && far.is_none())
            .map(|before| [before.earlier, vec![before.writer]].concat());
        let marker =
            self.near()
                .take_over(far.map(|far| far.id), &writer, earlier.unwrap_or_default())?;
        (self.mirror.iter()).try_for_each(|mirror| mirror.note_writer(writer.clone(), step))?;
        Ok(marker)
    }

    /// Starts what follows a commit.
    pub fn tend(&self) {
        self.pruner.start(Chore::Prune);
        self.mirror
            .iter()
            .for_each(|mirror| mirror.start(&self.pruner));
    }

    /// Removes the steps that `is_doomed`, if `needed` is a step. The mirror's go first: after a kill
    /// in between they are copied again, whereas the other way round they would seem the newest.
    pub fn remove(&self, needed: u64, is_doomed: impl Fn(u64) -> bool + Sync) -> Result<Vec<u64>> {
        let Some(mirror) = &self.mirror else {
            return self.pruner.remove(Some(needed), &is_doomed);
        };
        let idle = mirror.pause();
        let is_far = mirror
            .steps()
            .map_err(|error| mirror.explain(error))?
            .contains(&needed);
        self.pruner
            .choose(Some(needed).filter(|_| !is_far), &is_doomed)?;
        let mut removed = mirror
            .remove(&is_doomed)
            .map_err(|error| mirror.explain(error))?;
        removed.extend(self.pruner.remove(None, &is_doomed)?);
        drop(idle);
        mirror.start(&self.pruner);
        removed.sort_unstable();
        removed.dedup();
        Ok(removed)
    }

    /// The steps that a prune removes from either tier, or would.
    pub fn prune(&self, prune: impl Fn(&Pruner) -> Result<Vec<u64>>) -> Result<Vec<u64>> {
        let mut steps = Vec::new();
        if let Some(mirror) = &self.mirror {
            let _idle = mirror.pause();
            steps = mirror
                .survey()
                .and_then(|()| prune(&mirror.pruner))
                .map_err(|error| mirror.explain(error))?;
        }
        steps.extend(prune(&self.pruner)?);
        steps.sort_unstable();
        steps.dedup();
        Ok(steps)
    }

    /// Fails only if the wait is interrupted.
    pub fn wait(&self) -> Result<()> {
        if let Some(mirror) = &self.mirror {
            mirror.background.wait()?;
            mirror.pruner.background.wait()?;
        }
        self.pruner.background.wait()
    }

    /// Waits, after one more try at whatever the mirror lacks if this process `is_leader`. Returns
    /// a failure once.
    pub fn finish(&self, is_leader: bool) -> Result<()> {
        self.wait()?;
        if let Some(mirror) = self.mirror.as_ref().filter(|_| is_leader) {
            // It was logged, and if it still holds it is met again.
            drop(mirror.background.report());
            mirror.doubt_newest();
            mirror.start(&self.pruner);
            self.wait()?;
            mirror
                .background
                .report()
                .and_then(|()| mirror.pruner.background.report())?;
        }
        self.pruner.background.report()
    }
}

//! Rewinds, deletes and prunes across both tiers, so that neither can bring a removed step back.

use std::path::Path;
use std::sync::Arc;

use super::Tiers;
use crate::checkpointer::Checkpointer;
use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::Manifest;
use crate::run::directory::completeness::is_complete;
use crate::run::directory::marker::{Marker, RecordedMirror, taken_over};
use crate::run::directory::removal_log::{Removal, RemovalRequest};
use crate::run::directory::{Directory, if_intact};
use crate::run::mirror::Mirror;
use crate::run::mirror::copy::Uploaders;
use crate::run::mirror::probe::Need;
use crate::run::prune::backlog::Backlog;
use crate::run::prune::{Pruner, StepToRemove};
use crate::store::RetryPolicy;

impl Tiers {
    /// Removes the steps that `request` covers, and returns them. Every process calls it.
    pub fn remove(
        &self,
        checkpointer: &Checkpointer,
        collective: &Collective,
        request: RemovalRequest,
    ) -> Result<Vec<u64>> {
        let Some(hosts) = &self.together.hosts else {
            let alone = Collective::alone();
            return collective.decide((), |_| self.remove_as_leader(checkpointer, &alone, request));
        };
        hosts.upkeep.worker.wait_unless(collective.failure())?;
        let mut removed = Ok(Vec::new());
        let mut remove = || removed = self.remove_as_leader(checkpointer, collective, request);
        match &self.mirror {
            // The step that becomes the newest may have to be uploaded first.
            Some(mirror) => _ = mirror.uploaders(collective, Some(hosts)).run(remove)?,
            None if collective.is_leader() => remove(),
            None => {}
        }
        let removed = collective.decide((), |_| {
            let removed = removed?;
            if !removed.is_empty() {
                // The list of removals may have changed even if the ledger has not.
                self.primary().change_ledger(|_| ())?;
                (self.mirror.iter()).try_for_each(|mirror| mirror.record_ledger(Need::Required))?;
            }
            Ok(removed)
        })?;
        hosts.announce(collective).map(|()| removed)
    }

    /// `uploaders` is the call whose processes help with an upload.
    fn remove_as_leader(
        &self,
        checkpointer: &Checkpointer,
        uploaders: &Collective,
        request: RemovalRequest,
    ) -> Result<Vec<u64>> {
        self.check_writer()?;
        self.primary().check_may_change()?;
        let removed = match &self.mirror {
            Some(mirror) => {
                let uploaders = mirror.uploaders(uploaders, self.together.hosts.as_deref());
                self.remove_from_both(mirror, &uploaders, request)
            }
            None => self.remove_from_one(checkpointer, request),
        };
        // The newest step may have changed, even after a failure.
        *self.lineage.lock() = None;
        removed
    }

    /// Removes steps from a run that was opened without a mirror. Its directory may still be one
    /// tier of a run that has two, as its marker tells.
    fn remove_from_one(
        &self,
        checkpointer: &Checkpointer,
        request: RemovalRequest,
    ) -> Result<Vec<u64>> {
        let to_remove = self.pruner.choose(Some(request.step()), request)?;
        self.check_may_remove(request, &to_remove)?;
        let marker = self.primary().marker()?;
        if let Some(marker) = marker.filter(|marker| marker.is_mirror || marker.mirror.is_some())
            && !self.is_repair(request)?
        {
            self.check_mirror_cannot_undo(checkpointer, &marker, request)?;
            if marker.is_mirror && !to_remove.is_empty() {
                // A delete names no branch, so that a primary sets its copy aside and does not
                // remove it. The deleted copy may have a changed byte, and the primary may have the
                // only good one.
                let is_rewind = matches!(request, RemovalRequest::Rewind(_));
                let tags = to_remove.iter().filter_map(|step| step.tag.as_ref());
                let removal = Removal::new(request, tags.filter(|_| is_rewind))?;
                self.primary().record_removal(&removal)?;
            }
        }
        self.pruner.remove(Some(request.step()), request)
    }

    /// Whether `request` deletes a copy that has lost its manifest or a file. That makes room for
    /// the other tier's copy, and the step stays a step of the run.
    fn is_repair(&self, request: RemovalRequest) -> Result<bool> {
        let RemovalRequest::Delete(step) = request else {
            return Ok(false);
        };
        match if_intact(Manifest::read(&self.primary().child(step)))? {
            Some(manifest) => Ok(!is_complete(
                self.primary().check_complete(step, &manifest),
            )?),
            None => Ok(true),
        }
    }

    /// Refuses to remove from the primary alone the step that the next job would resume from its
    /// mirror. The mirror is left as it is, because this directory may be only a copy of the
    /// mirror's primary.
    fn check_mirror_cannot_undo(
        &self,
        checkpointer: &Checkpointer,
        marker: &Marker,
        request: RemovalRequest,
    ) -> Result<()> {
        let Some(recorded) = &marker.mirror else {
            return Ok(());
        };
        let newest = locate(checkpointer, recorded).and_then(|mirror| {
            match mirror.id()?.as_ref() == Some(&marker.id) {
                true => mirror.newest(),
                false => Ok(None),
            }
        });
        let is_covered = |step: &u64| request.covers(*step);
        let path = &recorded.path;
        let advice = "open the run with that mirror and try again, or remove the steps from the \
                      mirror first";
        match newest.map(|newest| newest.filter(is_covered)) {
            Ok(Some(step)) => {
                let message = format!(
                    "the next job would still resume from step {step} in the mirror {path:?}; \
                     {advice}"
                );
                Err(Error::new(ErrorKind::Occupied, message))
            }
            Err(error) if self.primary().newest()?.as_ref().is_some_and(is_covered) => Err(error
                .context(format_args!(
                    "cannot tell whether the mirror {path:?} would bring the steps back"
                ))),
            _ => Ok(()),
        }
    }

    /// Removes steps from the mirror, and then from the primary. In the other order, a kill in
    /// between would leave the mirror's copies as the run's newest steps.
    fn remove_from_both(
        &self,
        mirror: &Arc<Mirror>,
        uploaders: &Uploaders<'_>,
        request: RemovalRequest,
    ) -> Result<Vec<u64>> {
        let explain = |error| mirror.probe.explain(error);
        let idle = mirror.pause();
        if self.fence.is_writer() {
            mirror.acquire().map_err(explain)?;
        }
        mirror.probe.refresh(Need::Required)?;
        if let Some(history) = mirror.probe.history() {
            history.apply(self.primary(), &self.superseded_checked(&history)?)?;
        }
        let is_in_mirror = mirror.probe.steps().contains(&request.step());
        let needed = Some(request.step()).filter(|_| !is_in_mirror);
        let mut to_remove = self.pruner.choose(needed, request)?;
        to_remove.extend(mirror.pruner.choose(None, request).map_err(explain)?);
        self.check_may_remove(request, &to_remove)?;
        // A job that has only restored notices a successor by a change of the markers' tokens.
        let is_watching = self.last_restore.lock().writers.is_some() && !self.has_successor()?;

        let mut removed = Vec::new();
        if !to_remove.is_empty() {
            let tags = to_remove.iter().filter_map(|step| step.tag.as_ref());
            let removal = Removal::new(request, tags)?;
            // The removal itself may change the mirror's token, so the tokens are noted again
            // afterwards.
            if is_watching {
                self.last_restore.lock().writers = None;
            }
            mirror
                .prepare_removal(request, uploaders)
                .map_err(explain)?;
            mirror
                .directory()
                .record_removal(&removal)
                .map_err(explain)?;
            removed = mirror.remove(request).map_err(explain)?;
            self.primary().record_removal(&removal)?;
        }
        removed.extend(self.pruner.remove(None, request)?);
        // The next save goes on from the step that is now the newest.
        mirror.probe.refresh_history(Need::Required)?;
        if is_watching {
            self.note_writers();
        }
        drop(idle);
        if self.together.hosts.is_none() {
            mirror.start(&self.pruner);
        }
        removed.sort_unstable();
        removed.dedup();
        Ok(removed)
    }

    /// Fails if this job has only restored, and another has begun to save since. Such a job has
    /// been taken over too, and may only delete steps of the history that it restored from.
    fn check_may_remove(&self, request: RemovalRequest, to_remove: &[StepToRemove]) -> Result<()> {
        let restored = self.last_restore.lock().lineage.clone();
        let is_guarded = |candidate: &StepToRemove| match request {
            RemovalRequest::Rewind(_) => true,
            RemovalRequest::Delete(step) => {
                (candidate.tag.as_ref()).is_some_and(|tag| !tag.lineage.agrees_at(&restored, step))
            }
        };
        match to_remove.iter().any(is_guarded) && self.has_successor()? {
            true => Err(taken_over()),
            false => Ok(()),
        }
    }

    /// Whether this job has only restored, and another has begun to save since.
    fn has_successor(&self) -> Result<bool> {
        let writers = self.last_restore.lock().writers.clone();
        let Some([primary, mirror]) = writers.filter(|_| !self.fence.is_writer()) else {
            return Ok(false);
        };
        let [primary_now, mirror_now] = self.writers()?;
        // The mirror may have been out of reach at the restore, or have caught up with the primary.
        Ok(primary != primary_now
            || (mirror.is_some() && mirror != mirror_now && primary != mirror_now))
    }

    /// Calls `prune` for each tier, and returns the steps that it gives for either. `prune` either
    /// removes the surplus or only lists it.
    pub fn prune(
        &self,
        checkpointer: &Checkpointer,
        prune: impl Fn(&Pruner, Option<&Backlog>) -> Result<Vec<u64>>,
    ) -> Result<Vec<u64>> {
        self.check_writer()?;
        let mut steps = Vec::new();
        if let Some(mirror) = &self.mirror {
            let _idle = mirror.pause();
            let prune_mirror = || {
                if self.fence.is_writer() {
                    mirror.acquire()?;
                }
                mirror.backlog.refresh(mirror.directory())?;
                prune(&mirror.pruner, None)
            };
            steps = prune_mirror().map_err(|error| mirror.probe.explain(error))?;
        }
        let backlog = self.recorded_backlog(checkpointer)?;
        steps.extend(prune(&self.pruner, backlog.as_deref())?);
        steps.sort_unstable();
        steps.dedup();
        Ok(steps)
    }

    /// The backlog of the mirror that the marker names, which a prune from outside the job must
    /// spare. If that mirror cannot be asked, it counts as lacking every step.
    fn recorded_backlog(&self, checkpointer: &Checkpointer) -> Result<Option<Arc<Backlog>>> {
        let recorded = self.primary().marker()?.and_then(|marker| marker.mirror);
        let Some(recorded) = recorded.filter(|_| !self.fence.is_writer()) else {
            return Ok(None);
        };
        let backlog = Backlog::new(self.primary().clone(), recorded.keep.to_keep());
        let mirror = match &self.mirror {
            Some(mirror) => Ok(mirror.directory().clone()),
            None => locate(checkpointer, &recorded),
        };
        if let Err(error) = mirror.and_then(|mirror| backlog.refresh(&mirror)) {
            let path = &recorded.path;
            log::warn!("sparing the steps that the mirror {path:?} may lack: {error}");
        }
        Ok(Some(backlog))
    }
}

/// The directory of the mirror that a marker names. Requests to it give up soon.
fn locate(checkpointer: &Checkpointer, recorded: &RecordedMirror) -> Result<Directory> {
    let location = checkpointer.locate(Path::new(&recorded.path))?;
    Ok(Directory::new(
        location.with_retry_limit(RetryPolicy::BRIEF),
    ))
}

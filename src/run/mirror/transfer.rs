//! Sends one step to the mirror, with the frozen arrays that it needs, and replaces copies that are
//! damaged.
//!
//! The argument `admit` fails if this job may no longer write to the mirror. It is called before
//! each change there.

use super::Mirror;
use super::copy::Uploaders;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{FrozenTag, Manifest};
use crate::open::Checkpoint;
use crate::run::directory::completeness::is_complete;
use crate::run::directory::frozen::FrozenScope;
use crate::run::directory::{Directory, if_intact};
use crate::run::prune::backlog::same_in_both;
use crate::run::prune::classifier::StepVersion;
use crate::store::dirs;

impl Mirror {
    /// Copies a step, and takes it out of the backlog unless another try could do better.
    pub(super) fn copy_step(
        &self,
        version: StepVersion,
        uploaders: &Uploaders<'_>,
        admit: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let step = version.step;
        let from = self.primary().child(step);
        let to = self.directory().child(step);
        // The lock keeps every pruner away from the step, even that of another process.
        let copied = dirs::lock(&*from.store, &from.path)
            .and_then(|_lock| self.copy_with_frozen(step, uploaders, &admit));
        match copied.map_err(|error| error.context(format_args!("cannot copy step {step}"))) {
            Err(_) if !self.primary().steps()?.contains(&step) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Occupied && self.has(version)? => {
                return Ok(());
            }
            Err(error)
                if error.kind() == ErrorKind::Occupied
                    && self.directory().steps()?.contains(&step) =>
            {
                self.check_conflict(step)?
            }
            // Neither tier has what is lost, so trying again cannot help.
            Err(error)
                if error.kind() == ErrorKind::Damaged
                    && same_in_both(self.primary(), self.directory(), step)?.is_some() =>
            {
                log::error!("{}", self.probe.explain(error))
            }
            Err(error) => return Err(error),
            Ok(()) => log::info!("mirrored step {step} to {:?}", to.path),
        }
        self.backlog.settled.lock().insert(version);
        self.probe.note_copied(step);
        Ok(())
    }

    /// Copies a step's frozen arrays and then the step, so that the mirror never has a step without
    /// them. Until the step is there, nothing keeps another process from pruning those arrays, so
    /// they are looked for again afterwards.
    fn copy_with_frozen(
        &self,
        number: u64,
        uploaders: &Uploaders<'_>,
        admit: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let from = self.primary().child(number);
        let step = Manifest::read(&from)?;
        let send_frozen = || {
            let sent = self
                .missing_frozen(&step)?
                .into_iter()
                .try_for_each(|number| self.copy_frozen(number, uploaders, admit));
            sent.map_err(|error| error.context("its frozen arrays"))
        };
        let primary_frozen = self.primary().frozen();
        let mirror_frozen = self.directory().frozen();
        for tag in &step.frozen {
            self.remove_if_incomplete(
                &primary_frozen,
                &mirror_frozen,
                tag.number,
                uploaders,
                admit,
            )?;
            self.verify_frozen(tag, admit)?;
        }
        send_frozen()?;
        self.remove_if_incomplete(self.primary(), self.directory(), number, uploaders, admit)?;
        uploaders.copy(&self.primary().key_of(number), admit)?;
        send_frozen()?;
        self.verified_frozen.lock().extend(step.frozen);
        Ok(())
    }

    /// Verifies, once, a frozen checkpoint that an earlier job sent, and sets it aside if it is
    /// damaged. Every later step that refers to it would be damaged too.
    fn verify_frozen(&self, tag: &FrozenTag, admit: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.verified_frozen.lock().contains(tag)
            || if_intact(tag.read(self.directory().location()))?.is_none()
        {
            return Ok(());
        }
        let location = self.directory().child(tag.key());
        let copy = Checkpoint::open_at(self.runtime.clone(), &location)?;
        match copy.verify()?.damage.into_iter().next() {
            Some(error) if error.kind() == ErrorKind::Damaged => {
                log::error!("{}", self.probe.explain(error.in_dir(&tag.key())));
                admit().and_then(|()| self.directory().set_frozen_aside(tag.number))
            }
            other => other.map_or(Ok(()), Err),
        }
    }

    /// Copies a frozen checkpoint. The mirror may have another under the same number, which must go
    /// first.
    fn copy_frozen(
        &self,
        number: u64,
        uploaders: &Uploaders<'_>,
        admit: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let to = self.directory().frozen().child(number);
        match Manifest::read(&to) {
            Ok(_) => self.pruner.prune_frozen(FrozenScope::Only(number), admit)?,
            // A damaged copy goes even if steps refer to it, because they then get a whole one.
            Err(error) if error.kind() == ErrorKind::Damaged => {
                admit().and_then(|()| self.directory().set_frozen_aside(number))?
            }
            Err(_) => {}
        }
        uploaders.copy(&self.primary().frozen().key_of(number), admit)
    }

    /// Removes the mirror's copy of a step or of frozen arrays if it has lost a file, so that it
    /// is copied again. It first makes sure that the original is whole.
    fn remove_if_incomplete(
        &self,
        primary: &Directory,
        mirror: &Directory,
        number: u64,
        uploaders: &Uploaders<'_>,
        admit: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let Some(manifest) = same_in_both(primary, mirror, number)? else {
            return Ok(());
        };
        if is_complete(mirror.check_own_files(number, &manifest))? {
            return Ok(());
        }
        log::error!(
            "{:?} has lost a file, and is copied again",
            mirror.child(number).path
        );
        uploaders.check(&primary.key_of(number))?;
        admit()?;
        mirror.uncommit(number)?;
        mirror.sweep()
    }

    /// The numbers of the frozen checkpoints that a step needs and the mirror lacks.
    fn missing_frozen(&self, step: &Manifest) -> Result<Vec<u64>> {
        let lacks = |tag: &FrozenTag| {
            if_intact(tag.read(self.directory().location()))
                .map(|found| found.is_none().then_some(tag.number))
                .transpose()
        };
        step.frozen.iter().filter_map(lacks).collect()
    }

    /// Judges a step that the mirror has from another save. That is in order only if the mirror's
    /// step is whole and the run went on from it on another primary.
    fn check_conflict(&self, step: u64) -> Result<()> {
        let is_earlier = self.writer().is_none_or(|own| step < own.first_step);
        let what = match Manifest::read(&self.directory().child(step)) {
            Ok(_) if !self.acquire()? || is_earlier => {
                log::warn!(
                    "step {step} of {:?} is an earlier job's, and the mirror has another",
                    self.primary().path()
                );
                return Ok(());
            }
            Ok(_) => "another checkpoint",
            Err(error) if error.kind() == ErrorKind::Damaged => "a damaged checkpoint",
            Err(error) => return Err(error),
        };
        let message = format!(
            "it has {what} as step {step}; open it as a run and delete that step, and the disk's \
             is copied"
        );
        Err(Error::new(ErrorKind::Occupied, message))
    }
}

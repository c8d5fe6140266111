//! The checkpoints of a run's frozen arrays. Each is numbered by the step that it was written for.
//! `docs/design.md` says why none is removed too early.

use std::sync::Arc;

use super::directory::{Author, Directory, parse_step, whole};
use crate::engine::state::{Frozen, State};
use crate::error::{ErrorKind, Result};
use crate::format::manifest::{FROZEN_DIR, Manifest};
use crate::store::EntryKind;

/// Which of them may be removed.
#[derive(Clone, Copy)]
pub enum Due {
    /// Those up to the newest step. A later one is for a step that may still commit.
    Past,
    /// For the job that saves, between its saves.
    All,
    Only(u64),
}

impl Directory {
    /// The checkpoints of frozen arrays, which come and go as steps do.
    pub fn frozen(&self) -> Self {
        Self(self.child(FROZEN_DIR), Arc::default())
    }

    /// The newest step's frozen arrays that have the name, shape and dtype of one of `state`.
    pub fn frozen_like(&self, state: &State<'_>) -> Result<Frozen> {
        let mut found = Frozen::default();
        let newest = self
            .newest()?
            .map(|step| whole(Manifest::read(&self.child(step))));
        let Some(newest) = newest.transpose()?.flatten() else {
            return Ok(found);
        };
        for tag in &newest.frozen {
            let is_alike = |name: &str| {
                let info = newest
                    .arrays
                    .binary_search_by_key(&name, |info| &info.name)
                    .ok()
                    .map(|position| &newest.arrays[position]);
                info.zip(state.arrays.get(name))
                    .is_some_and(|(info, array)| {
                        (info.frozen, info.shape(), info.dtype)
                            == (Some(tag.number), array.shape(), array.dtype())
                    })
            };
            let read = tag.read(&self.0).inspect_err(|error| {
                log::error!(
                    "the frozen arrays in {:?}: {error}",
                    self.child(tag.key()).path
                )
            });
            (whole(read)?.into_iter())
                .for_each(|manifest| found.add(tag.number, manifest, is_alike));
        }
        Ok(found)
    }

    /// Uncommits the frozen checkpoints that are `due` and that nothing needs, each once `confirm`
    /// allows it.
    pub fn uncommit_frozen(&self, due: Due, confirm: &dyn Fn() -> Result<()>) -> Result<()> {
        let frozen = self.frozen();
        let (numbers, steps, run) = (
            frozen.newest_first()?.collect::<Result<Vec<_>>>()?,
            self.steps()?,
            self.id()?,
        );
        let is_due = |number: u64| match due {
            Due::Past => steps.last().is_some_and(|&newest| number <= newest),
            Due::All => true,
            Due::Only(only) => number == only,
        };
        for entry @ (number, _) in numbers.into_iter().filter(|entry| is_due(entry.0)) {
            let author = frozen.author(entry, run.as_deref())?;
            if matches!(author, Author::Other) || self.needs_frozen(&steps, number)? {
                continue;
            }
            // The last step that needed it must be gone for good.
            self.sync().and_then(|()| confirm())?;
            match author {
                Author::Run(_) => frozen.uncommit(number)?,
                _ => self.set_frozen_aside(number)?,
            }
        }
        frozen.retire(|number, _, is_running| is_due(number) && !is_running)
    }

    pub fn set_frozen_aside(&self, number: u64) -> Result<()> {
        let aside = self.frozen().set_aside(number)?;
        log::warn!("damaged frozen arrays are kept as {aside:?}");
        Ok(())
    }

    /// A step whose manifest cannot be read may need any that was written by its time. A step that
    /// was renamed still needs its own.
    fn needs_frozen(&self, steps: &[u64], number: u64) -> Result<bool> {
        // If any step does, it is nearly always the first from that number on.
        let (before, after) = steps.split_at(steps.partition_point(|&step| step < number));
        let entries = self
            .entries()?
            .into_iter()
            .filter(|entry| entry.kind != EntryKind::File);
        let mut others = Vec::from_iter(entries.filter_map(|entry| entry.name.into_string().ok()));
        others.retain(|name| {
            !name.starts_with('.') && name != FROZEN_DIR && parse_step(name).is_none()
        });
        for name in after.iter().chain(before).map(u64::to_string).chain(others) {
            let step = parse_step(name.split(".damaged-").next().unwrap_or_default());
            let needs = match Manifest::read(&self.child(name)) {
                Ok(manifest) => manifest.frozen.iter().any(|tag| tag.number == number),
                Err(error)
                    if error.is_shortage() || (error.kind() == ErrorKind::Io && step.is_some()) =>
                {
                    return Err(error);
                }
                Err(error) => error.kind() != ErrorKind::NotFound && step >= Some(number),
            };
            if needs {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

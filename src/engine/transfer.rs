//! Copies stored files as they are, within the budget.

use std::sync::Arc;

use super::Engine;
use super::checkpoint::Checkpoint;
use super::memory::streaming_bytes;
use crate::error::{Error, Result};
use crate::failure::Failure;
use crate::format::encoding::Footprint;
use crate::format::names::METADATA_FILE;
use crate::format::orbax::COMMIT_FILE;
use crate::store::attempt::{self, Attempt, Party};
use crate::store::copy::{self, Copier, Create, Listed};
use crate::store::{Location, PAGE_BYTES, parallel};

impl Engine {
    /// It runs on threads of its own and in half of the budget, so that a slow store does not hold
    /// up a save.
    pub(super) fn copy_files(
        &self,
        from: &Location,
        files: &[Listed],
        create: &Create<'_>,
        failure: Arc<Failure>,
    ) -> Result<()> {
        let (budget_bytes, each_bytes) = (
            self.memory.budget_bytes(),
            copy::buffer_bytes(files).next_multiple_of(PAGE_BYTES),
        );
        super::memory::check_minimum("budget", budget_bytes, each_bytes)?;
        let allowance = self
            .memory
            .allowance(streaming_bytes(true).min(budget_bytes / 2).max(each_bytes));
        let lend = |len_bytes, use_it: &mut dyn FnMut(&mut [u8]) -> Result<()>| {
            use_it(
                allowance
                    .lease(Footprint::staging(len_bytes), &|| ())?
                    .staging(),
            )
        };
        Copier {
            from,
            create,
            threads: parallel::THREADS,
            lend: &lend,
            failure,
        }
        .copy(files)
    }

    /// Checks the checkpoint at `from`, but for its frozen arrays, and commits the same at `to`. `admit` may refuse that once
    /// the path is claimed.
    pub fn copy_checkpoint(
        self: &Arc<Self>,
        from: &Location,
        to: &Location,
        admit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let damage = Checkpoint::open_at(self.clone(), from)?
            .verify_where(|info| !info.is_frozen(), |_| ())?
            .damage;
        damage.into_iter().next().map_or(Ok(()), Err::<(), Error>)?;
        let failure = Arc::<Failure>::default();
        let attempt = attempt::claim(
            to,
            &Party {
                is_alone: true,
                failure: failure.clone(),
            },
        )?;
        (admit().and_then(|()| self.fill(from, &*attempt, failure)))
            .map_err(|error| attempt.abandon(error))?;
        attempt.publish().inspect(|()| attempt.tidy())
    }

    fn fill(&self, from: &Location, attempt: &dyn Attempt, failure: Arc<Failure>) -> Result<()> {
        let (files, dirs) = copy::walk(from)?;
        if files.iter().all(|file| file.key != METADATA_FILE) {
            return Err(Error::damaged("it was removed while it was copied"));
        }
        attempt.make_room();
        dirs[1..]
            .iter()
            .try_for_each(|dir| attempt.create_dirs(dir))?;
        let (last, first): (Vec<_>, _) = files
            .into_iter()
            .partition(|file| file.key.ends_with(COMMIT_FILE));
        for files in [first, last] {
            self.copy_files(
                from,
                &files,
                &|key, access| attempt.create(key, access),
                failure.clone(),
            )?;
        }
        dirs.iter().try_for_each(|dir| attempt.sync(dir))?;
        attempt.sync_ancestors()
    }
}

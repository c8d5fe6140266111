//! The start of a save, on the caller's thread.

use std::sync::Arc;
use std::time::Instant;

use super::checkpointer::{Checkpointer, Ending};
use super::commit::Commit;
use super::dispatch::{Route, Writes};
use super::handle::{SaveHandle, Status};
use super::job::{Begun, Job};
use super::memory::STREAMING_BYTES;
use super::options::{SaveOptions, Work};
use super::output::Output;
use crate::array::value::Array;
use crate::error::{Error, ErrorKind, Result};

/// The arrays of a save, and when they are read.
pub enum Feed<'a> {
    /// Before the call returns.
    Now(Vec<&'a Array<'a>>, Route),
    /// By the commit thread.
    Later(Vec<Array<'static>>),
}

impl Checkpointer {
    /// Waits for the previous save and starts one. `claim` does everything that can be refused
    /// before a byte is written.
    pub(super) fn begin<O: Output>(
        &self,
        started: Instant,
        subject: String,
        feed: Feed<'_>,
        options: SaveOptions,
        claim: impl FnOnce(Begun) -> Result<Job<O>>,
    ) -> Result<SaveHandle> {
        self.engine.owner.check_may_wait()?;
        let mut last_save = self.idle().map_err(|earlier| {
            Error::caused(
                ErrorKind::EarlierSave,
                &format!("{subject} was not saved"),
                earlier,
            )
        })?;
        let (arrays, route) = match &feed {
            Feed::Now(arrays, route) => (arrays.clone(), *route),
            Feed::Later(arrays) => (arrays.iter().collect(), Route::Snapshot),
        };
        let status = Status::new(self.engine.owner, subject, &arrays);
        let begun = Begun {
            status: status.clone(),
            allowance: self.engine.memory.allowance(match route {
                Route::Snapshot => usize::MAX,
                Route::Through => STREAMING_BYTES,
            }),
        };
        let job =
            claim(begun).map_err(|e| e.context(format_args!("cannot save {}", status.subject)));
        let job = Arc::new(job?);

        // From here on every failure goes through the commit thread, which cleans up.
        let start_work = |work| {
            let (status, attempt) = (status.clone(), job.output.attempt());
            job.status
                .failure
                .run(|| Work { status, attempt }.start(work))
        };
        let work = options.work.into_iter().filter_map(start_work).collect();
        let writes = Writes::new(&job);
        let (uncopied, is_settled_here) = match feed {
            Feed::Now(arrays, _) => {
                writes.dispatch(&self.engine, &arrays, route);
                (
                    None,
                    route == Route::Through || status.failure.check().is_err(),
                )
            }
            Feed::Later(arrays) => (Some(arrays), false),
        };
        let commit = Commit {
            job,
            writes,
            uncopied,
            work,
            callbacks: options.callbacks,
            started,
            stall: (route == Route::Snapshot).then(|| started.elapsed()),
        };
        let ending: Ending = Box::new(|engine| commit.run(engine));
        let sent = self
            .commit_thread
            .as_ref()
            .and_then(|(sender, _)| sender.send(ending).ok());
        sent.expect("the commit thread outlives its sender");
        let handle = SaveHandle(status.clone());
        if is_settled_here {
            // Under the lock, so that the error reaches this caller and no other.
            handle.wait()?;
        }
        *last_save = Some(status);
        Ok(handle)
    }
}

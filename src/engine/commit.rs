//! The end of a save, on the commit thread. `docs/design.md` says why this order is safe.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::dispatch::{Route, Writes};
use super::failure::{Failure, catch_panic};
use super::files::{Files, Unsynced};
use super::handle::SaveStats;
use super::job::Job;
use super::options::Callback;
use super::output::Output;
use super::{Engine, threads};
use crate::array::value::Array;
use crate::error::{Error, ErrorKind, Result};

/// A save whose caller has let go of it.
pub struct Commit<O: Output> {
    pub job: Arc<Job<O>>,
    pub writes: Writes<O>,
    /// The arrays, if the caller did not wait for them to be copied.
    pub uncopied: Option<Vec<Array<'static>>>,
    pub work: Vec<JoinHandle<()>>,
    pub callbacks: Vec<Callback>,
    pub started: Instant,
    /// `None` if the caller waits until the end.
    pub stall: Option<Duration>,
}

impl<O: Output> Commit<O> {
    /// Ends the save one way or the other, and only then tells its handles.
    pub fn run(self, engine: &Engine) {
        let status = self.job.status.clone();
        let outcome = catch_panic(|| self.finish(engine));
        status.end(outcome.map_err(|error| match error.kind() {
            ErrorKind::Callback => error,
            _ => error.context(format_args!("cannot save {}", status.subject)),
        }));
    }

    fn finish(self, engine: &Engine) -> Result<SaveStats> {
        let (job, status) = (&*self.job, &self.job.status);
        let steps = &Steps {
            engine,
            failure: &status.failure,
            files: &job.files,
        };
        if let Some(arrays) = self.uncopied {
            (self.writes).dispatch(engine, &Vec::from_iter(&arrays), Route::Snapshot);
        }
        self.writes.join(engine);
        let prepared = status.failure.run(|| {
            steps.sync_files()?;
            job.output.prepare(steps)
        });
        // Even a failed save waits: the work may be writing in the directory that is to be removed.
        self.work.into_iter().for_each(threads::join);
        if let Some(prepared) = prepared {
            status.failure.run(|| job.output.complete(steps, prepared));
        }
        if let Err(error) = status.failure.seal() {
            drop(job.files.take());
            return Err(job.output.abandon(error));
        }
        job.output.publish(steps)?;

        let total = self.started.elapsed();
        let stats = SaveStats {
            bytes: status.bytes_total,
            stall: self.stall.unwrap_or(total),
            budget_wait: job.allowance.waited(),
            peak_in_flight_bytes: job.allowance.peak_bytes(),
            total,
        };
        log::info!("saved {}: {stats}", status.subject);
        for callback in self.callbacks {
            let outcome = catch_panic(|| Ok(callback(&stats)));
            outcome
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|cause| {
                    let what = format!("{} is committed, but its callback failed", status.subject);
                    Error::caused(ErrorKind::Callback, &what, cause)
                })?;
        }
        Ok(stats)
    }
}

/// What an output commits with.
pub struct Steps<'a> {
    engine: &'a Engine,
    failure: &'a Failure,
    pub files: &'a Files,
}

impl Steps<'_> {
    /// Runs `step` for each item on the I/O pool, until one fails or the save is cancelled.
    pub fn in_parallel<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        step: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        (self.engine.io_pool).map(items, |item| self.failure.check().and_then(|()| step(item)))
    }

    pub fn sync_files(&self) -> Result<()> {
        self.in_parallel(self.files.take(), Unsynced::sync)
            .map(drop)
    }
}

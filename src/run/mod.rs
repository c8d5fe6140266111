//! A run: a directory of checkpoints, one for each saved step.
//!
//! This file has [`Run`] and its calls that save and remove steps. `builder` opens a run, `resume`
//! restores from it, and `frozen` stores the arrays that steps share. A call that involves all
//! processes is a [`Collective`], in which process 0 changes the run's directory for all.
//!
//! A run has one or two *tiers*. Steps are committed to the *primary*, and copied to the *mirror*
//! if there is one. The calls use the following modules, each of which uses only those after it:
//!
//! - `tiers` joins the two tiers. It lists their steps, admits each save, and removes steps.
//! - `mirror` copies steps in the background, and tells which steps of an old primary are outdated.
//! - `hosts` spreads the primary over a directory on each host, with copies on peers.
//! - `prune` removes the steps of one tier that are no longer kept. Its thread and the mirror's
//!   come from `background`, on which `rounds` queues the work of all processes.
//! - `directory` reads and changes one tier: its steps, its frozen arrays, and the marker whose
//!   fencing token says which job may write.
//! - `keep` has the rules for which steps stay.
//!
//! `schedule` stands apart, and decides at which steps to save.

mod background;
pub mod builder;
mod directory;
mod frozen;
mod hosts;
pub mod keep;
mod mirror;
mod prune;
pub mod resume;
mod rounds;
pub mod schedule;
mod tiers;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;

use self::builder::RunBuilder;
use self::directory::removal_log::RemovalRequest;
use self::frozen::VerifiedArrays;
use self::keep::metrics;
use self::prune::Pruner;
use self::schedule::Schedule;
use self::tiers::Tiers;
use crate::checkpoint::state::State;
use crate::checkpointer::Checkpointer;
use crate::cluster::collective::Collective;
use crate::error::{Error, Result};
use crate::format::layout::Layout;
use crate::format::manifest::Manifest;
use crate::runtime::interrupt;
use crate::write::dispatch::CopyMode;
use crate::write::handle::SaveHandle;
use crate::write::options::{FrozenPhase, SaveOptions};
use crate::write::queue::refuse_after;
use crate::write::status::SaveStats;

/// A directory of checkpoints, one for each saved step, named by its number.
///
/// In a job of several processes, all make the same calls in the same order, and get the same
/// outcome. Only [`steps`](Self::steps), [`path`](Self::path), [`open_step`](Self::open_step),
/// [`prunable`](Self::prunable) and [`prune`](Self::prune) can be called by one process alone.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// use shardpoint::{Array, Keep, Run, State};
///
/// let run = Run::builder(dir.path()).save_every_steps(100).keep(Keep::last(2)).open()?;
/// let resumed = run.restore_latest(|saved| Ok(saved.array("w")?.read()?.to_vec::<f32>()?))?;
/// let (done, mut weights) = resumed.map_or((0, vec![0.0; 8]), |r| (r.step, r.value));
///
/// for step in done + 1..=300 {
///     weights[0] += 1.0;
///     if run.should_save(step)? {
///         let mut state = State::new();
///         state.insert("w", Array::from_slice(&weights, [8])?)?;
///         run.save_in_background(step, &state)?;
///     }
/// }
/// run.wait_until_finished()?;
/// assert_eq!(run.steps()?, [200, 300]);
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
pub struct Run {
    /// The primary directory as the caller wrote it, but absolute.
    path: PathBuf,
    tiers: Arc<Tiers>,
    checkpointer: Checkpointer,
    schedule: Mutex<Schedule>,
    /// The mirror's directory as the caller wrote it, but absolute.
    mirror_path: Option<PathBuf>,
    /// The failure of an earlier save, whose report was put off so that the save after a preemption
    /// could go ahead.
    postponed: Mutex<Option<Error>>,
    verified_frozen: Mutex<VerifiedArrays>,
}

impl Run {
    /// Opens a run with the default settings, which keep every step.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::builder(directory).open()
    }

    /// Returns a builder that starts from the default settings.
    pub fn builder(directory: impl AsRef<Path>) -> RunBuilder {
        RunBuilder::new(directory.as_ref().to_owned())
    }

    /// The checkpointer that saves and restores the steps.
    pub fn checkpointer(&self) -> &Checkpointer {
        &self.checkpointer
    }

    /// Whether the directory holds a run: a job has begun to save in it, or it has checkpoints that
    /// are named by numbers, or the steps of an Orbax manager or of PyTorch.
    #[doc(hidden)]
    pub fn exists(&self) -> Result<bool> {
        self.with_context("look at", self.tiers.is_run())
    }

    /// The committed steps of both tiers, oldest first. A step that was damaged afterwards is still
    /// listed. In the directory of an Orbax manager the list includes Orbax's steps, however those
    /// are named.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let locations = self.with_context("list", self.tiers.steps())?;
        Ok(locations
            .into_iter()
            .map(|location| location.step)
            .collect())
    }

    /// Each committed step in the run's own directory and its path, oldest first.
    #[doc(hidden)]
    pub fn checkpoints(&self) -> Result<Vec<(u64, PathBuf)>> {
        let steps = self.with_context("list", self.tiers.primary().steps())?;
        Ok(Vec::from_iter(
            steps.into_iter().map(|step| (step, self.path(step))),
        ))
    }

    /// Fails if a step that Shardpoint wrote in the run's own directory has a missing or short
    /// file. It reads no array.
    #[doc(hidden)]
    pub fn check_complete(&self, step: u64) -> Result<()> {
        let primary = self.tiers.primary();
        let manifest = Manifest::read(&primary.child(step))?;
        primary.check_complete(step, &manifest)
    }

    /// The path that a step has, or would have, in the run's own directory. A step that only the
    /// mirror has lies in the mirror, under the same name.
    ///
    /// This call reads nothing, so it knows a name such as Orbax's `checkpoint_100` only once that
    /// step has been listed or restored.
    pub fn path(&self, step: u64) -> PathBuf {
        self.path.join(self.tiers.primary().name_of(step))
    }

    /// Whether `step` is due by the [run's rules](RunBuilder). Call it once for every step.
    ///
    /// All processes get the same answer. If there is a rule of time or a signal, they wait for
    /// each other in one call about every half second, and that is when they see a signal. The step
    /// that the run resumed from is never due.
    pub fn should_save(&self, step: u64) -> Result<bool> {
        self.checkpointer.check_may_wait()?;
        let is_alone = self.checkpointer.process().count() == 1;
        let is_due = self
            .schedule
            .lock()
            .is_due(step, is_alone, |report, decide| {
                self.collective(format!("should_save({step})"), |collective| {
                    collective.decide(report, |reports| Ok(decide(reports)))
                })
            });
        self.with_context("agree when to save in", is_due)
    }

    /// Whether [`should_save`](Self::should_save) has seen a signal or flag in any process. All
    /// learn of it at the same step: they save it, wait, and stop.
    pub fn is_preempted(&self) -> bool {
        self.schedule.lock().is_preempted
    }

    /// Saves a step as [`Checkpointer::save`] does. It must be later than every step of the run.
    ///
    /// The first save takes the run over: an earlier job that is still running can commit no more.
    pub fn save(&self, step: u64, state: &State<'_>) -> Result<SaveStats> {
        self.save_with(step, state, SaveOptions::new())
    }

    /// [`save`](Self::save), with options.
    pub fn save_with(
        &self,
        step: u64,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveStats> {
        self.begin(step, state, options, CopyMode::Streaming)?
            .wait()
    }

    /// Saves a step as [`Checkpointer::save_in_background`] does. It must be later than every step
    /// of the run.
    pub fn save_in_background(&self, step: u64, state: &State<'_>) -> Result<SaveHandle> {
        self.save_in_background_with(step, state, SaveOptions::new())
    }

    /// [`save_in_background`](Self::save_in_background), with options.
    pub fn save_in_background_with(
        &self,
        step: u64,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveHandle> {
        self.begin(step, state, options, CopyMode::Snapshot)
    }

    /// Starts a save of either kind. It stores the frozen arrays first, and hands the rest to the
    /// checkpointer.
    fn begin(
        &self,
        step: u64,
        state: &State<'_>,
        mut options: SaveOptions,
        copy_mode: CopyMode,
    ) -> Result<SaveHandle> {
        if self.is_preempted() {
            // There is no time for a second try, so an earlier failure is reported afterwards.
            let earlier = self.checkpointer.saves.earlier_outcome()?.err();
            earlier.iter().for_each(|error| log::error!("{error}"));
            let mut postponed = self.postponed.lock();
            *postponed = postponed.take().or(earlier);
        }
        self.tiers.together.start_repair();
        let refused = self.refuse_wrong_metrics(state);
        let state = refused.as_ref().unwrap_or(state);
        let mut rest = None;
        if options.overwrites {
            return Err(Error::invalid(
                "a run never overwrites a step; rewind the run, or delete the step",
            ));
        }
        if self.checkpointer.layout != Layout::Orbax
            && (state.is_marked_frozen || state.arrays.values().any(|array| array.is_frozen))
        {
            let started = Instant::now();
            let (state, bytes) = self.store_frozen(step, state, &options)?;
            rest = Some(state);
            options.frozen_phase = Some(FrozenPhase {
                started,
                bytes_written: bytes,
            });
        }
        let state = rest.as_ref().unwrap_or(state);
        // This callback goes first, because a callback that fails stops those after it.
        let tiers = self.tiers.clone();
        let after_commit = move |_: &SaveStats| {
            tiers.after_commit();
            Ok(())
        };
        options.callbacks.insert(0, Box::new(after_commit));
        let tiers = self.tiers.clone();
        options.after_commit = Some(Box::new(move || tiers.after_commit_in_all()));
        let path = self.path.join(step.to_string());
        let save = self.begin_checkpoint(step, &path, state, options, copy_mode)?;
        self.schedule.lock().note_save();
        if !self.checkpointer.process().is_leader() {
            self.tiers.has_joined_a_save.store(true, Ordering::Relaxed);
        }
        Ok(save)
    }

    /// Starts the save of a step or of its frozen arrays at `path`, which the run must admit.
    fn begin_checkpoint(
        &self,
        step: u64,
        path: &Path,
        state: &State<'_>,
        mut options: SaveOptions,
        copy_mode: CopyMode,
    ) -> Result<SaveHandle> {
        if let Some(hosts) = &self.tiers.together.hosts {
            options.replicator = Some(Arc::new(hosts::SaveOnHosts::new(hosts.clone())));
        }
        let tiers = self.tiers.clone();
        let admit = Box::new(move || tiers.admit(step).map(Some));
        (self.checkpointer).begin_save(path, state, options, copy_mode, admit)
    }

    /// If `state` misnames a metric, returns a copy of it that makes the save fail in every
    /// process.
    fn refuse_wrong_metrics<'a>(&self, state: &State<'a>) -> Option<State<'a>> {
        let mirror_pruner = self.tiers.mirror.iter().map(|mirror| &mirror.pruner);
        let pruners = mirror_pruner.chain([&self.tiers.pruner]);
        let ranked = Vec::from_iter(pruners.flat_map(|pruner| pruner.keep().metrics()));
        let error = metrics::check(&state.metadata, &ranked).err()?;
        let mut refused = state.clone();
        refused.refusal.get_or_insert(error);
        Some(refused)
    }

    /// Removes one step, even the newest. The step is gone from the run once this returns, and its
    /// files are deleted in the background.
    ///
    /// A checkpoint that the run did not write is refused. A step whose manifest is damaged is
    /// renamed to `STEP.damaged-…` instead, as nothing tells who wrote it. A job that
    /// was taken over removes nothing, and gets [`Occupied`](crate::ErrorKind::Occupied).
    ///
    /// If the run has a mirror and was opened without it, this removes only the disk's copy, and
    /// refuses the mirror's newest step, which the next job would still resume from.
    pub fn delete(&self, step: u64) -> Result<()> {
        let removed = self.remove(format!("delete({step})"), RemovalRequest::Delete(step));
        self.with_context("delete a step of", removed).map(drop)
    }

    /// Makes `step` the newest. This [deletes](Self::delete) all later steps, so that they can be
    /// saved again, and returns their numbers.
    pub fn rewind(&self, step: u64) -> Result<Vec<u64>> {
        let removed = self.remove(format!("rewind({step})"), RemovalRequest::Rewind(step));
        self.with_context("rewind", removed)
            .inspect(|_| self.schedule.lock().note_resume(step))
    }

    fn remove(&self, call: String, request: RemovalRequest) -> Result<Vec<u64>> {
        let removed = self.collective_when_idle(call, |collective| {
            self.tiers.remove(&self.checkpointer, collective, request)
        })?;
        if self.tiers.together.hosts.is_some() {
            self.tiers.start_announcement();
            self.tiers.start_uploads();
        }
        Ok(removed)
    }

    /// The steps that [`prune`](Self::prune) would remove, oldest first.
    pub fn prunable(&self) -> Result<Vec<u64>> {
        self.checkpointer.check_may_wait()?;
        let surplus = self.tiers.prune(&self.checkpointer, Pruner::surplus);
        self.with_context("look at", surplus)
    }

    /// Removes the run's own steps that are not to be [kept](crate::Keep), and returns their
    /// numbers. Each save does the same in the background.
    ///
    /// Until this `Run` has saved, a prune also spares what the job that saved last would keep:
    /// that job's best steps, its multiples, and the steps that its mirror lacks. If this `Run` has
    /// a rule for the same metric, or an [`every`](crate::Keep::every), that takes the place of the
    /// job's.
    pub fn prune(&self) -> Result<Vec<u64>> {
        self.checkpointer.check_may_wait()?;
        self.with_context("prune", self.tiers.prune(&self.checkpointer, Pruner::prune))
    }

    /// Waits for the save in flight, for the mirror to have every step that it is to get, and for
    /// the removal of old steps. If any of those has failed, this returns the error, unless a
    /// handle has returned it. Process 0 directs the copying and the removal of steps, so only that
    /// process hears of a failure there.
    pub fn wait_until_finished(&self) -> Result<()> {
        self.checkpointer.wait_until_finished()?;
        let finished = self.tiers.finish(self.checkpointer.process().is_leader());
        self.postponed.lock().take().map_or(finished, Err)
    }

    /// [Waits](Self::wait_until_finished), then stops the threads and frees the memory.
    pub fn close(self) -> Result<()> {
        self.wait_until_finished().inspect_err(|error| {
            // The signal may end the process before the caller sees the error.
            if self.schedule.lock().has_unreported_signal() {
                log::error!("{error}");
            }
        })
    }

    /// Runs `body` in all processes. `call` describes the call, which must be the same in all.
    fn collective<T>(
        &self,
        call: String,
        body: impl FnOnce(&Collective) -> Result<T>,
    ) -> Result<T> {
        let mut location = self.tiers.primary().child("run");
        if self.tiers.together.hosts.is_some() {
            location = location.alike_on_all_hosts();
        }
        Collective::run(&self.checkpointer.group, &location, call, body)
    }

    /// Runs `body` in all processes, once the save in flight and its prune have ended.
    fn collective_when_idle<T>(
        &self,
        call: String,
        body: impl FnOnce(&Collective) -> Result<T>,
    ) -> Result<T> {
        // The waits come first, so that an interrupt during them leaves the save's failure for a
        // later call.
        self.checkpointer.saves.wait_for_turn().map(drop)?;
        self.tiers.pruner.background.wait()?;
        let earlier = self.checkpointer.saves.earlier_outcome()?;
        self.collective(call, |collective| {
            refuse_after(earlier, "nothing was done")?;
            body(collective)
        })
    }

    /// Says in an error that the run could not do `action`.
    fn with_context<T>(&self, action: &str, result: Result<T>) -> Result<T> {
        result
            .map_err(|error| error.context(format_args!("cannot {action} the run {:?}", self.path)))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.checkpointer.check_may_wait().is_ok() {
            // The tiers have logged their own failures.
            let wait = || [self.checkpointer.wait_until_finished(), self.tiers.wait()];
            let results = interrupt::shielded(wait);
            for error in results.into_iter().filter_map(Result::err) {
                log::error!("{error}");
            }
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("path", &self.path)
            .field("mirror", &self.mirror_path)
            .field("checkpointer", &self.checkpointer)
            .finish_non_exhaustive()
    }
}

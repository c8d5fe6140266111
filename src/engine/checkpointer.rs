//! The entry points for saving.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam::channel::{self, Sender};
use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use super::builder::CheckpointerBuilder;
use super::checkpoint::Checkpoint;
use super::commit::Commit;
use super::dispatch::{Route, Writes};
use super::handle::{SaveHandle, SaveStats, Status};
use super::job::{self, Job};
use super::memory::STREAMING_BYTES;
use super::options::{SaveOptions, Work};
use super::state::State;
use super::threads::{self, Role};
use crate::cluster::coordinator::Coordinator;
use crate::error::{Error, ErrorKind, Result};
use crate::format::codec::Compression;
use crate::store::attempt::Attempt;
use crate::store::{Location, PAGE_BYTES};

/// Saves `state` at `path`, and blocks until it is durable.
///
/// The path must be absent or an empty directory; its parents are made. Threads and memory last
/// only for this call, so a job that saves again and again should keep a [`Checkpointer`].
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("100");
/// use shardpoint::{Array, Checkpoint, State};
///
/// let mut state = State::new();
/// state.insert("bias", Array::from_slice(&[0.5f32, -0.5], [2])?)?;
/// shardpoint::save(&path, &state)?;
///
/// let bias = Checkpoint::open(&path)?.array("bias")?.read()?;
/// assert_eq!(bias.as_slice::<f32>()?, [0.5, -0.5]);
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
pub fn save(path: impl AsRef<Path>, state: &State<'_>) -> Result<SaveStats> {
    CheckpointerBuilder::streaming().build()?.save(path, state)
}

/// Owns the threads, the memory budget and the staging memory of saves and restores.
///
/// One save is in flight at a time, and the next waits for it. If a background save fails and no
/// handle has reported that, [`wait`](Self::wait) and [`close`](Self::close) return its error, and
/// the next save returns it as [`ErrorKind::EarlierSave`] instead of starting. Dropping a
/// checkpointer waits for its save and logs such an error.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// use shardpoint::{Array, Checkpointer, State};
///
/// let checkpointer = Checkpointer::builder().budget_bytes(256 << 20).build()?;
/// let mut weights = vec![0.0f32; 1000];
/// for step in 0..3 {
///     let mut state = State::new();
///     state.insert("weights", Array::from_slice(&weights, [1000])?)?;
///     checkpointer.save_in_background(dir.path().join(step.to_string()), &state)?;
///     weights[0] += 1.0; // The checkpoint keeps the old value.
/// }
/// checkpointer.close()?;
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
pub struct Checkpointer {
    engine: Arc<Engine>,
    compression: Compression,
    /// `None` only while it is dropped.
    commit_thread: Option<(Sender<Commit>, JoinHandle<()>)>,
    /// Locked while a save starts.
    last_save: Mutex<Option<Arc<Status>>>,
}

impl Checkpointer {
    /// A checkpointer with the default settings.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// The default settings, to be changed.
    pub fn builder() -> CheckpointerBuilder {
        CheckpointerBuilder::default()
    }

    pub(super) fn start(
        engine: Arc<Engine>,
        compression: Compression,
        coordinator: Arc<dyn Coordinator>,
    ) -> Result<Self> {
        let (sender, commits) = channel::bounded::<Commit>(1);
        let shared = engine.clone();
        let thread = engine.owner.spawn_hook_thread("commit", move || {
            commits
                .iter()
                .for_each(|commit| commit.run(&shared, &*coordinator));
        })?;
        Ok(Self {
            engine,
            compression,
            commit_thread: Some((sender, thread)),
            last_save: Mutex::new(None),
        })
    }

    /// Like [`save`](crate::save). It takes no snapshot, and uses at most 64 MiB of the budget.
    pub fn save(&self, path: impl AsRef<Path>, state: &State<'_>) -> Result<SaveStats> {
        self.save_with(path, state, SaveOptions::new())
    }

    /// [`save`](Self::save), with additional work or a callback.
    pub fn save_with(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveStats> {
        self.begin(path.as_ref(), state, options, Route::Through)?
            .wait()
    }

    /// Returns as soon as the borrowed and custom sources of `state` are free, and saves the rest
    /// in the background.
    ///
    /// If they fit the budget, that takes one memory copy. If not, it also takes the time to write
    /// what does not fit. A failure until then is returned from here, and a later one by the
    /// handle.
    pub fn save_in_background(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
    ) -> Result<SaveHandle> {
        self.save_in_background_with(path, state, SaveOptions::new())
    }

    /// [`save_in_background`](Self::save_in_background), with additional work or a callback.
    pub fn save_in_background_with(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveHandle> {
        self.begin(path.as_ref(), state, options, Route::Snapshot)
    }

    /// Like [`Checkpoint::open`], but its restores share this checkpointer's threads and budget.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        Checkpoint::open_on(self.engine.clone(), path.as_ref())
    }

    /// Waits for the save in flight, and returns its error unless a handle has.
    pub fn wait(&self) -> Result<()> {
        self.idle().map(drop)
    }

    /// [Waits](Self::wait), then stops the threads and frees the memory.
    pub fn close(self) -> Result<()> {
        self.wait()
    }

    /// Touches the staging memory for a snapshot of this size, such as [`State::size_bytes`], and
    /// starts the threads. Fresh memory costs several times the copy, so this makes the first
    /// background save as quick as the later ones. It [waits](Self::wait) first.
    pub fn warm(&self, snapshot_bytes: usize) -> Result<()> {
        let _idle = self.idle()?;
        self.engine.io_pool.get()?;
        self.engine.memory.warm(snapshot_bytes, |buffers| {
            self.engine.copy_pool.scope(|spawn| {
                for buffer in buffers {
                    spawn(Box::new(|| {
                        buffer.iter_mut().step_by(PAGE_BYTES).for_each(|b| *b = 0)
                    }));
                }
                Ok(())
            })
        })
    }

    /// Gives the staging memory back to the system. It [waits](Self::wait) first.
    pub fn release(&self) -> Result<()> {
        let _idle = self.idle()?;
        self.engine.memory.staging.release();
        Ok(())
    }

    /// The most bytes that can be in flight.
    pub fn budget_bytes(&self) -> usize {
        self.engine.memory.budget_bytes()
    }

    /// Waits until no save is in flight, and keeps others from starting.
    fn idle(&self) -> Result<MutexGuard<'_, Option<Arc<Status>>>> {
        self.engine.owner.check_may_wait()?;
        let mut last_save = self.last_save.lock();
        if let Some(status) = last_save.take() {
            (status.take_unreported())
                .map_err(|e| e.context("an earlier background save failed"))?;
        }
        Ok(last_save)
    }

    fn begin(
        &self,
        path: &Path,
        state: &State<'_>,
        options: SaveOptions,
        route: Route,
    ) -> Result<SaveHandle> {
        let started = Instant::now();
        self.engine.owner.check_may_wait()?;
        let mut last_save = self.idle().map_err(|earlier| {
            Error::caused(
                ErrorKind::EarlierSave,
                &format!("{path:?} was not saved"),
                earlier,
            )
        })?;
        let job = (self.claim(path, state, route))
            .map_err(|error| error.context(format_args!("cannot save {path:?}")))?;
        let (handle, failure) = (SaveHandle(job.status.clone()), &job.status.failure);

        // From here on every failure goes through the commit thread, which cleans up.
        let start_work = |work| failure.run(|| Work::start(&job, work));
        let work = options.work.into_iter().filter_map(start_work).collect();
        let writes = Writes::new(&job);
        failure.run(|| {
            let _serving = self.engine.owner.serve(Role::Pieces);
            writes.dispatch(&self.engine, state, route)
        });
        let is_settled_here = route == Route::Through || failure.check().is_err();

        let commit = Commit {
            job,
            writes,
            work,
            callbacks: options.callbacks,
            metadata: state.metadata.clone(),
            blobs: state.blobs.clone(),
            started,
            stall: (route == Route::Snapshot).then(|| started.elapsed()),
        };
        let sent = self
            .commit_thread
            .as_ref()
            .and_then(|(sender, _)| sender.send(commit).ok());
        sent.expect("the commit thread outlives its sender");
        if is_settled_here {
            // Under the lock, so that the error reaches this caller and no other.
            handle.wait()?;
        }
        *last_save = Some(handle.0.clone());
        Ok(handle)
    }

    /// Everything that can be refused before a byte is written.
    fn claim(&self, path: &Path, state: &State<'_>, route: Route) -> Result<Arc<Job>> {
        let location = Location::parse(path, &self.engine.disk)?;
        let mut allowance = self.engine.memory.allowance(match route {
            Route::Snapshot => usize::MAX,
            Route::Through => STREAMING_BYTES,
        });
        let arrays = job::plan_arrays(state, self.compression)?;
        let compressors = job::reserve_compressors(&arrays, &mut allowance)?;
        let attempt = Attempt::claim(location)?;
        let status = Status::new(
            self.engine.owner,
            path.to_owned(),
            state.size_bytes() as u64,
        );
        Ok(Job::new(status, attempt, allowance, arrays, compressors))
    }
}

impl Drop for Checkpointer {
    fn drop(&mut self) {
        if self.engine.owner.is_forked() {
            return std::mem::forget((self.commit_thread.take(), self.last_save.get_mut().take()));
        }
        // If the last owner is a callback, its thread ends by itself after the save.
        if self.engine.owner.check_may_wait().is_err() {
            return;
        }
        if let Err(error) = self.wait() {
            log::error!("{error}");
        }
        if let Some((sender, thread)) = self.commit_thread.take() {
            drop(sender);
            threads::join(thread);
        }
    }
}

impl fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpointer")
            .field("budget_bytes", &self.budget_bytes())
            .field("compression", &self.compression)
            .finish_non_exhaustive()
    }
}

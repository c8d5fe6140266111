//! The public entry points. They check their arguments and call the layers below.
//!
//! A [`Checkpointer`] owns a runtime, the stores, a queue of saves and the group of the job's
//! processes, all set up by its [builder]. This file has the calls that save and open checkpoints.
//! [`serialize`] and [`deserialize`] have the calls that take specs, and [`open`] has those that
//! need no checkpointer. [`scratch`] and [`upload`] serve the command.

pub mod builder;
mod deserialize;
#[cfg(feature = "mpi")]
pub mod mpi_job;
mod open;
pub mod scratch;
mod serialize;
pub mod upload;

use std::fmt;
use std::path::Path;
use std::slice;
use std::sync::Arc;

use self::builder::CheckpointerBuilder;
use crate::checkpoint::plan::PlanCache;
use crate::checkpoint::plan::state_plan::SavePlan;
use crate::checkpoint::save::CheckpointSave;
use crate::checkpoint::state::State;
use crate::checkpoint::writer::Admit;
use crate::cluster::collective::Collective;
use crate::cluster::exchange::Link;
use crate::cluster::group::Group;
use crate::cluster::process::Process;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::format::codec::Compression;
use crate::format::layout::Layout;
use crate::open::Checkpoint;
use crate::open::together::JobRestore;
use crate::runtime::{PAGE_BYTES, Runtime};
use crate::store::Location;
use crate::store::capabilities::Capabilities;
use crate::store::stores::StoreRegistry;
use crate::write::array_plan::planned_bytes;
use crate::write::dispatch::CopyMode;
use crate::write::handle::SaveHandle;
use crate::write::options::SaveOptions;
use crate::write::queue::SaveQueue;
use crate::write::status::SaveStats;

/// Saves `state` at `path`, and blocks until it is durable.
///
/// The path must be absent or an empty directory; its parents are made. Threads and memory last
/// only for this call, so a job that saves again and again should keep a [`Checkpointer`].
///
/// Under a launcher, [every process](Process::from_launcher) of the job must call it.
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
    CheckpointerBuilder::one_off().build()?.save(path, state)
}

/// Owns the threads, the memory budget and the staging memory of saves and restores.
///
/// One save is in flight at a time, and the next waits for it. If a background save fails and no
/// handle has reported that, [`wait_until_finished`](Self::wait_until_finished) and
/// [`close`](Self::close) return its error, and the next save returns it as
/// [`EarlierSave`](crate::ErrorKind::EarlierSave) instead of starting. Dropping a checkpointer
/// waits for its save and logs such an error.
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
    /// The queue is the first field so that it is dropped first, as it waits for the save in
    /// flight.
    pub(crate) saves: SaveQueue,
    pub(crate) stores: StoreRegistry,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) compression: Option<Compression>,
    pub(crate) layout: Layout,
    max_file_bytes: usize,
    pub(crate) group: Arc<Group>,
    /// The job's transport, if it has one and more than one process.
    pub(crate) link: Option<Arc<Link>>,
    plans: Arc<PlanCache>,
}

impl Checkpointer {
    /// Creates a checkpointer with the default settings.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder that starts from the default settings.
    pub fn builder() -> CheckpointerBuilder {
        CheckpointerBuilder::default()
    }

    pub(crate) fn start(
        runtime: Arc<Runtime>,
        stores: StoreRegistry,
        compression: Option<Compression>,
        layout: Layout,
        max_file_bytes: usize,
        group: Arc<Group>,
        link: Option<Arc<Link>>,
    ) -> Result<Self> {
        Ok(Self {
            saves: SaveQueue::new(runtime.clone(), group.clone())?,
            plans: PlanCache::new(
                compression.unwrap_or_default(),
                layout,
                group.process.clone(),
            ),
            stores,
            runtime,
            compression,
            layout,
            max_file_bytes,
            group,
            link,
        })
    }

    /// Like [`save`]. It takes no snapshot, and uses only as much of the budget as keeps the store
    /// busy: from 64 MiB for a small machine's disk, to 4 GiB for a fast link.
    pub fn save(&self, path: impl AsRef<Path>, state: &State<'_>) -> Result<SaveStats> {
        self.save_with(path, state, SaveOptions::new())
    }

    /// Like [`save`](Self::save), with additional work or a callback.
    pub fn save_with(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveStats> {
        self.begin_save(
            path.as_ref(),
            state,
            options,
            CopyMode::Streaming,
            Box::new(|| Ok(None)),
        )?
        .wait()
    }

    /// Returns as soon as the borrowed and custom sources of `state` are free, and saves the rest
    /// in the background.
    ///
    /// If they fit the budget, that takes one memory copy. If not, it also takes the time to write
    /// what does not fit. In a job of several processes, the first save of these arrays also waits
    /// for the others, to agree on who writes what. A failure until then is returned from here, and
    /// a later one by the handle.
    pub fn save_in_background(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
    ) -> Result<SaveHandle> {
        self.save_in_background_with(path, state, SaveOptions::new())
    }

    /// Like [`save_in_background`](Self::save_in_background), with additional work or a callback.
    pub fn save_in_background_with(
        &self,
        path: impl AsRef<Path>,
        state: &State<'_>,
        options: SaveOptions,
    ) -> Result<SaveHandle> {
        self.begin_save(
            path.as_ref(),
            state,
            options,
            CopyMode::Snapshot,
            Box::new(|| Ok(None)),
        )
    }

    /// Like [`Checkpoint::open`], but its restores share this checkpointer's threads and budget.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        Checkpoint::open_on(self.runtime.clone(), &self.stores, path.as_ref())?
            .seen_by(self.process())
    }

    /// The same as [`open`](Self::open).
    pub fn open_zarr(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        self.open(path)
    }

    /// Has every process of the job `read` a checkpoint that it has opened, as the restore of a
    /// [`Run`](crate::Run) does. If that fails in any process, it fails in all.
    #[doc(hidden)]
    pub fn restore_together<T>(
        &self,
        checkpoint: Checkpoint,
        read: impl FnOnce(&Checkpoint) -> Result<T, BoxError>,
    ) -> Result<T> {
        self.check_may_wait()?;
        // The calls at the checkpoint's own path are counted for its saves.
        let mut place = self.locate(checkpoint.path())?;
        place.path.as_mut_os_string().push(".restore");
        let read = |job| {
            read(&checkpoint.in_job(job)).map_err(|cause| match cause.downcast::<Error>() {
                Ok(error) => *error,
                Err(cause) => Error::caused(ErrorKind::Reader, "it cannot restore", cause),
            })
        };
        Collective::run(&self.group, &place, "restore".to_owned(), |collective| {
            JobRestore::run(collective, self.link.clone(), read)
        })?
    }

    /// Waits for the save in flight, and returns its error unless a handle has.
    pub fn wait_until_finished(&self) -> Result<()> {
        self.saves.idle().map(drop)
    }

    /// Like [`wait_until_finished`](Self::wait_until_finished), but it does not wait: a save that
    /// is still going is no error.
    pub fn check_for_errors(&self) -> Result<()> {
        self.saves.check_for_errors()
    }

    /// [Waits](Self::wait_until_finished), then stops the threads and frees the memory.
    pub fn close(self) -> Result<()> {
        self.wait_until_finished()
    }

    /// Touches the staging memory for a snapshot of this size, such as [`State::size_bytes`], and
    /// starts the threads. Fresh memory costs several times the copy, so this makes the first
    /// background save as quick as the later ones. It [waits](Self::wait_until_finished) first.
    pub fn warm_bytes(&self, snapshot_bytes: usize) -> Result<()> {
        let _idle = self.saves.idle()?;
        self.runtime.io_pool.start_all()?;
        self.runtime.copy_pool.start_all()?;
        self.runtime.memory.warm(snapshot_bytes, |buffers| {
            self.runtime.copy_pool.scope(|spawn| {
                for buffer in buffers {
                    spawn(Box::new(|| {
                        buffer.iter_mut().step_by(PAGE_BYTES).for_each(|b| *b = 0)
                    }));
                }
                Ok(())
            })
        })
    }

    /// [Warms](Self::warm_bytes) the memory that this process's share of `state` needs, page-locks
    /// it if an array is on a GPU, and [plans](Self::plan_save) the save.
    pub fn warm(&self, state: &State<'_>) -> Result<()> {
        self.runtime.id.check_may_restore()?;
        let writes = self.plans.plan_for(state)?.0.writes.clone();
        let arrays = state.in_save_order(self.process());
        let shared = (arrays.iter().zip(writes.iter())).filter(|((_, array), _)| array.is_shared());
        let shared_bytes: u64 = (shared.map(|(_, own)| planned_bytes(slice::from_ref(own)))).sum();
        // Shared arrays get no snapshot, and only stream through the staging memory.
        let streaming_bytes = shared_bytes.min(Capabilities::FILE_SYSTEM.in_flight_bytes as u64);
        let bytes = planned_bytes(&writes) - shared_bytes + streaming_bytes;
        self.runtime
            .memory
            .staging
            .pin_with(state.arrays.values().find_map(|array| array.pinner()));
        self.warm_bytes(bytes as usize)
    }

    /// Gives the staging memory back to the system. It [waits](Self::wait_until_finished) first.
    pub fn release(&self) -> Result<()> {
        let _idle = self.saves.idle()?;
        self.runtime.memory.staging.release();
        Ok(())
    }

    /// Returns what this process would write of `state`, if its small arrays are those of process
    /// 0. It reads and writes nothing, and talks to no other process. So until these arrays have
    /// been saved, it supposes that every process has them. The next save uses the plan.
    pub fn plan_save(&self, state: &State<'_>) -> Result<SavePlan> {
        self.runtime.id.check_may_restore()?;
        Ok(self.plans.plan_for(state)?.0.share(self.process()))
    }

    /// This process's place in its job.
    pub fn process(&self) -> &Process {
        &self.group.process
    }

    /// The most bytes that can be in flight.
    pub fn budget_bytes(&self) -> usize {
        self.runtime.memory.budget_bytes()
    }

    pub(crate) fn locate(&self, path: &Path) -> Result<Location> {
        self.stores.locate(path)
    }

    /// Fails unless this thread can wait for a save, or for another process.
    pub(crate) fn check_may_wait(&self) -> Result<()> {
        self.runtime.id.check_may_wait()
    }

    pub(crate) fn begin_save(
        &self,
        path: &Path,
        state: &State<'_>,
        options: SaveOptions,
        copy_mode: CopyMode,
        admit: Admit,
    ) -> Result<SaveHandle> {
        let save = CheckpointSave {
            path,
            state,
            options,
            copy_mode,
            admit,
            max_file_bytes: self.max_file_bytes,
        };
        save.start(&self.saves, &self.stores, &self.plans)
    }
}

impl fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpointer")
            .field("process", self.process())
            .field("budget_bytes", &self.budget_bytes())
            .field("compression", &self.compression)
            .field("layout", &self.layout)
            .finish_non_exhaustive()
    }
}

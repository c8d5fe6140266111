//! The settings of a checkpointer.

use std::fmt;
use std::sync::Arc;

use super::Engine;
use super::checkpointer::Checkpointer;
use super::memory::{self, MIN_BUDGET_BYTES, STREAMING_BYTES};
use super::threads;
use crate::array::dtype::DType;
use crate::cluster::coordinator::{Coordinator, SingleProcess};
use crate::error::{Error, ErrorKind, Result};
use crate::format::codec::{Codec, Compression};
use crate::limits;
use crate::store::Store;
use crate::store::local::LocalStore;

/// Enough to keep a device's queue full.
const IO_THREADS: usize = 32;
const MAX_THREADS: usize = 4096;

/// The settings of a [`Checkpointer`].
///
/// ```
/// use shardpoint::{Checkpointer, Compression};
///
/// let checkpointer = Checkpointer::builder()
///     .budget_bytes(4 << 30)
///     .compression(Compression::Zstd)
///     .build()?;
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct CheckpointerBuilder {
    budget_bytes: Option<usize>,
    sink_limit_bytes: Option<usize>,
    copy_threads: Option<usize>,
    io_threads: Option<usize>,
    compression: Option<Compression>,
    coordinator: Option<Arc<dyn Coordinator>>,
    /// Tests put a disk here that fails and forgets.
    pub(super) disk: Option<Arc<dyn Store>>,
}

impl CheckpointerBuilder {
    /// The most bytes that saves and restores may hold at once, however large an array is: at
    /// least 8 KiB. The default is half of the available memory, cgroup limits included.
    pub fn budget_bytes(mut self, budget_bytes: usize) -> Self {
        self.budget_bytes = Some(budget_bytes);
        self
    }

    /// The most bytes that may be in calls to [sinks](crate::Sink) at once, such as the size of an
    /// accelerator's transfer buffer: at least 16. By default only the budget limits them.
    pub fn sink_limit_bytes(mut self, limit_bytes: usize) -> Self {
        self.sink_limit_bytes = Some(limit_bytes);
        self
    }

    /// The threads that take snapshots. The default is one for each core.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.copy_threads = Some(threads);
        self
    }

    /// The threads that checksum, compress, write and read. The default is 32.
    pub fn io_threads(mut self, threads: usize) -> Self {
        self.io_threads = Some(threads);
        self
    }

    /// How saves compress, and specs without metadata. The default is not to, but for Zarr v2,
    /// which JAX compresses with zstd. Restores find out for themselves.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = Some(compression);
        self
    }

    /// How this process talks to the others of its job.
    pub fn coordinator(mut self, coordinator: Arc<dyn Coordinator>) -> Self {
        self.coordinator = Some(coordinator);
        self
    }

    /// Checks the settings and starts the commit thread. The pools start at their first use.
    pub fn build(self) -> Result<Checkpointer> {
        let engine = self.engine()?;
        Codec::new(self.compression.unwrap_or_default(), 1)?;
        let coordinator = (self.coordinator).unwrap_or_else(|| Arc::new(SingleProcess::default()));
        let (index, count) = (coordinator.process_index(), coordinator.process_count());
        if (index, count) != (0, 1) {
            let message = format!(
                "this is process {index} of {count}, but only jobs of one process are supported"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Checkpointer::start(engine, self.compression, coordinator)
    }

    /// The settings for one blocking save or one checkpoint, where nothing takes a snapshot.
    pub(super) fn streaming() -> Self {
        Self::default().budget_bytes(memory::default_budget_bytes().min(STREAMING_BYTES))
    }

    pub(super) fn engine(&self) -> Result<Arc<Engine>> {
        let budget_bytes = self
            .budget_bytes
            .unwrap_or_else(memory::default_budget_bytes);
        memory::check_minimum("budget", budget_bytes, MIN_BUDGET_BYTES)?;
        let sink_limit_bytes = self.sink_limit_bytes.unwrap_or(usize::MAX);
        memory::check_minimum("sink limit", sink_limit_bytes, DType::C128.size())?;
        let copy_threads = self.copy_threads.unwrap_or_else(threads::cores);
        let io_threads = self.io_threads.unwrap_or(IO_THREADS);
        if copy_threads == 0 || io_threads == 0 {
            return Err(Error::invalid(
                "copy_threads and io_threads must each be at least 1",
            ));
        }
        limits::check(
            "threads in a pool",
            copy_threads.max(io_threads),
            MAX_THREADS,
        )?;
        Ok(Engine::new(
            self.disk.clone().unwrap_or_else(|| Arc::new(LocalStore)),
            budget_bytes,
            sink_limit_bytes,
            copy_threads,
            io_threads,
        ))
    }
}

impl fmt::Debug for CheckpointerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckpointerBuilder")
            .field("budget_bytes", &self.budget_bytes)
            .field("sink_limit_bytes", &self.sink_limit_bytes)
            .field("copy_threads", &self.copy_threads)
            .field("io_threads", &self.io_threads)
            .field("compression", &self.compression)
            .finish_non_exhaustive()
    }
}

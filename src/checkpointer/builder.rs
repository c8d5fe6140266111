//! The settings of a checkpointer.

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::Checkpointer;
use crate::array::dtype::DType;
use crate::cluster::coordinator::Coordinator;
use crate::cluster::exchange::Link;
use crate::cluster::group::{CallHistory, Group, OnCounted, Timeouts};
use crate::cluster::process::Process;
use crate::cluster::transport::Transport;
use crate::error::{Error, Result};
use crate::format::codec::{Codec, Compression};
use crate::format::layout::Layout;
use crate::format::safetensors::folder::DEFAULT_MAX_FILE_BYTES;
use crate::limits;
use crate::runtime::default_budget::DefaultBudget;
use crate::runtime::machine::Machine;
use crate::runtime::memory::MIN_BUDGET_BYTES;
use crate::runtime::{Runtime, memory};
use crate::store::address::Environment;
use crate::store::local::LocalStore;
use crate::store::stores::StoreRegistry;
use crate::store::{RetryPolicy, Store};

const MAX_THREADS: usize = 4096;
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);

/// Longer timeouts are cut to this, as a clock cannot add `Duration::MAX`.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 30);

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
#[must_use]
pub struct CheckpointerBuilder {
    budget_bytes: Option<usize>,
    budget_share: Option<f64>,
    sink_limit_bytes: Option<usize>,
    copy_threads: Option<usize>,
    io_threads: Option<usize>,
    compression: Option<Compression>,
    layout: Layout,
    max_file_bytes: Option<usize>,
    process: Option<Process>,
    coordinator: Option<Arc<dyn Coordinator>>,
    transport: Option<Arc<dyn Transport>>,
    timeouts: Timeouts,
    environment: Option<Environment>,
    retry_policy: RetryPolicy,
    /// Whether the checkpointer lasts for only one save.
    is_one_off: bool,
    /// Tests put a disk here that fails and forgets.
    pub(crate) disk: Option<Arc<dyn Store>>,
}

impl CheckpointerBuilder {
    /// The most bytes that saves and restores may hold at once, however large an array is: at
    /// least 8 KiB. The default is half of the available memory, cgroup limits included, divided
    /// among the job's processes on this host. Where the launcher does not say how many those are,
    /// the budget starts as if all were here, and rises when they first meet and count themselves.
    pub fn budget_bytes(mut self, budget_bytes: usize) -> Self {
        self.budget_bytes = Some(budget_bytes);
        self
    }

    /// Takes only this share of the budget, which is above 0 and at most 1. Checkpointers that save
    /// side by side stay within one budget if their shares add up to 1.
    pub fn budget_share(mut self, share: f64) -> Self {
        self.budget_share = Some(share);
        self
    }

    /// The most bytes that may be in calls to [sinks](crate::Sink) at once, such as the size of an
    /// accelerator's transfer buffer: at least 16. By default only the budget limits them.
    pub fn sink_limit_bytes(mut self, limit_bytes: usize) -> Self {
        self.sink_limit_bytes = Some(limit_bytes);
        self
    }

    /// The threads that take snapshots. The default is one for each core, where the job's
    /// processes on this host share its cores.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.copy_threads = Some(threads);
        self
    }

    /// The most threads that checksum, compress, write and read, and so the most requests at once.
    /// By default a transfer begins with two for each core and at least 32. It takes up to 512 if
    /// that makes it faster.
    pub fn io_threads(mut self, threads: usize) -> Self {
        self.io_threads = Some(threads);
        self
    }

    /// How saves are compressed, and specs that have no metadata. The default is no compression,
    /// except that Zarr v2 gets zstd, as in JAX. A restore needs no setting.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = Some(compression);
        self
    }

    /// How saves put their arrays into files. The default is [`Layout::Packed`]. It does not apply
    /// to specs, which name their own layout.
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    /// The most bytes of tensors in one file of [`Layout::Safetensors`]. A larger tensor has a file
    /// to itself. The default is 5 GB, and no other layout takes this setting.
    pub fn max_file_bytes(mut self, max_file_bytes: usize) -> Self {
        self.max_file_bytes = Some(max_file_bytes);
        self
    }

    /// This process's place in its job. The default is [`Process::from_launcher`].
    pub fn process(mut self, process: Process) -> Self {
        self.process = Some(process);
        self
    }

    /// How this process talks to the others of its job. The default is through small files beside
    /// the checkpoint.
    pub fn coordinator(mut self, coordinator: Arc<dyn Coordinator>) -> Self {
        self.coordinator = Some(coordinator);
        self
    }

    /// Lets the processes send each other the bytes of arrays. All must have a transport, or none.
    pub fn transport(mut self, transport: Arc<dyn Transport>) -> Self {
        self.transport = Some(transport);
        self
    }

    /// How long processes wait for one that has not made the same call. The default is 300 s. Once
    /// all have come, they may take as long as they need.
    pub fn arrival_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.arrival = timeout;
        self
    }

    /// How long a process may give no sign of life before the others take it for dead. The default
    /// is 10 s. A thread of its own gives those signs, so only a process that is stopped, or cut
    /// off from the store, falls silent.
    pub fn liveness_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.liveness = timeout;
        self
    }

    /// How long a request to an object store may wait for the next byte, in either direction,
    /// before it is tried again. The default is 30 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.retry_policy.timeout = timeout;
        self
    }

    /// For how long a request to an object store is tried again after a failure that may pass. The
    /// default is 120 s. Then the error is of the kind
    /// [`Unavailable`](crate::ErrorKind::Unavailable).
    pub fn retry_timeout(mut self, timeout: Duration) -> Self {
        self.retry_policy.retry_for = timeout;
        self
    }

    /// The variables that object stores take their endpoints, credentials and proxies from, in
    /// place of all of the process's environment.
    ///
    /// ```
    /// let own = [("AWS_PROFILE".to_owned(), "training".to_owned())];
    /// let checkpointer = shardpoint::Checkpointer::builder()
    ///     .environment(std::env::vars().chain(own))
    ///     .build()?;
    /// # Ok::<(), shardpoint::Error>(())
    /// ```
    pub fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()));
        self.environment = Some(Environment::new(variables));
        self
    }

    /// Checks the settings and starts the commit thread. The pools start at their first use.
    pub fn build(mut self) -> Result<Checkpointer> {
        let process = self
            .process
            .take()
            .map_or_else(Process::from_launcher, Ok)?;
        let (runtime, on_counted) = self.runtime_for(&process)?;
        Codec::new(self.compression.unwrap_or_default(), 1)?;
        self.check_layout()?;
        if self
            .timeouts
            .arrival
            .min(self.timeouts.liveness)
            .min(self.retry_policy.timeout)
            < SHORTEST_TIMEOUT
        {
            return Err(Error::invalid(format!(
                "arrival_timeout, liveness_timeout and request_timeout must each be at least {SHORTEST_TIMEOUT:?}"
            )));
        }
        // Each call of `shardpoint::save` makes a checkpointer, and its calls must be counted too.
        static OF_ONE_OFF_SAVES: LazyLock<Arc<CallHistory>> = LazyLock::new(CallHistory::new);
        let history = match (process.count(), self.is_one_off) {
            (1, _) => Arc::default(),
            (_, true) => OF_ONE_OFF_SAVES.clone(),
            (_, false) => CallHistory::new(),
        };
        let stores = self.stores();
        let transport = self.transport.filter(|_| process.count() > 1);
        let link = transport.map(|transport| Arc::new(Link::new(transport, runtime.clone())));
        let group = Group::new(
            process,
            self.timeouts,
            self.coordinator,
            history,
            on_counted,
        );
        let max_file_bytes = self.max_file_bytes.unwrap_or(DEFAULT_MAX_FILE_BYTES);
        Checkpointer::start(
            runtime,
            stores,
            self.compression,
            self.layout,
            max_file_bytes,
            group,
            link,
        )
    }

    /// Refuses the settings that the layout would have to ignore.
    fn check_layout(&self) -> Result<()> {
        let is_compressed = self.compression.unwrap_or_default() != Compression::None;
        let message = match (self.layout == Layout::Safetensors, self.max_file_bytes) {
            (true, _) if is_compressed => "the layout safetensors has no compression",
            (true, Some(0)) => "the largest size of a file must be at least 1 byte",
            (false, Some(_)) => "only the layout safetensors takes a largest size of a file",
            _ => return Ok(()),
        };
        Err(Error::invalid(message))
    }

    /// The settings for one blocking save.
    pub(crate) fn one_off() -> Self {
        Self {
            is_one_off: true,
            ..Self::default()
        }
    }

    /// The stores that paths and URLs lead to.
    pub(super) fn stores(&self) -> StoreRegistry {
        let disk = self.disk.clone().unwrap_or_else(|| Arc::new(LocalStore));
        let retry_policy = RetryPolicy {
            timeout: self.retry_policy.timeout.min(LONGEST_TIMEOUT),
            ..self.retry_policy
        };
        StoreRegistry::new(disk, self.environment.clone(), retry_policy)
    }

    /// Builds a runtime that only reads, and so needs no other process.
    pub(crate) fn runtime(&self) -> Result<Arc<Runtime>> {
        let process = Process::from_launcher().unwrap_or_else(|_| Process::alone());
        Ok(self.runtime_for(&process)?.0)
    }

    /// Builds the runtime, and the callback that raises its budget once the processes on each host
    /// have been counted.
    fn runtime_for(&self, process: &Process) -> Result<(Arc<Runtime>, Option<OnCounted>)> {
        let (budget_bytes, uncounted) = match (self.budget_bytes, process.known_count_on_host()) {
            (Some(budget_bytes), _) => (budget_bytes, None),
            (None, Some(count)) => (DefaultBudget::measure().share_bytes(count), None),
            (None, None) => {
                let default = DefaultBudget::measure();
                (default.first_share_bytes(process.count()), Some(default))
            }
        };
        memory::check_minimum("budget", budget_bytes, MIN_BUDGET_BYTES)?;
        let share = self.budget_share.unwrap_or(1.0);
        if !(share > 0.0 && share <= 1.0) {
            let message =
                format!("the share of the budget is {share}, and not above 0 and up to 1");
            return Err(Error::invalid(message));
        }
        let share_of =
            move |bytes| ((bytes as f64 * share) as usize).clamp(MIN_BUDGET_BYTES, bytes);
        let sink_limit_bytes = self.sink_limit_bytes.unwrap_or(usize::MAX);
        memory::check_minimum("sink limit", sink_limit_bytes, DType::C128.size_bytes())?;
        for threads in self.copy_threads.into_iter().chain(self.io_threads) {
            if threads == 0 {
                return Err(Error::invalid(
                    "copy_threads and io_threads must each be at least 1",
                ));
            }
            limits::check("threads in a pool", threads, MAX_THREADS)?;
        }
        let runtime = Runtime::new(
            Machine::measure(process.count_on_host()),
            share_of(budget_bytes),
            sink_limit_bytes,
            self.copy_threads,
            self.io_threads,
        );
        let memory = Arc::downgrade(&runtime.memory);
        let on_counted = uncounted.map(|default| -> OnCounted {
            Box::new(move |count| {
                if let Some(memory) = memory.upgrade() {
                    memory.raise_budget(share_of(default.share_bytes(count)));
                }
            })
        });
        Ok((runtime, on_counted))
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
            .field("layout", &self.layout)
            .field("max_file_bytes", &self.max_file_bytes)
            .field("process", &self.process)
            .finish_non_exhaustive()
    }
}

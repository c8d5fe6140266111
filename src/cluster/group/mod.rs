//! One process's membership in its job, and the protocol of the rounds that it starts.
//!
//! [`Group::start_round`] starts a `worker` thread for each round, which runs `leader` in process 0
//! and `follower` in the others. A follower writes a `greeting` with a fresh id, the leader
//! welcomes it with the round's id, and the follower joins by writing a heartbeat in that round.
//! From then on the leader writes numbered broadcasts and each follower numbered reports. The last
//! broadcast is the outcome. `timing` says how often each side polls and writes a heartbeat, and
//! when it gives up on the other.

mod follower;
mod greeting;
mod leader;
mod timing;
mod worker;

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver};
use parking_lot::Mutex;

pub use self::timing::Timeouts;
use self::worker::RoundWorker;
use super::coordinator::Coordinator;
use super::kv_store::{Backend, FileCoordinator, MessageStore};
use super::process::Process;
use super::round::{Round, WorkerHandle};
use crate::error::{Error, Result};
use crate::format::checksum;
use crate::runtime::failure::FailureSlot;
use crate::store::{Location, RetryPolicy, ids, siblings};

/// The state that one process keeps from round to round.
pub struct Group {
    pub process: Process,
    timeouts: Timeouts,
    coordinator: Option<Arc<dyn Coordinator>>,
    /// The id of the first round that every process joined. Later rounds meet under this id, so a
    /// straggler of an earlier start of the job is shut out even if both starts have the same name.
    epoch: OnceLock<String>,
    /// The rounds in which this process lost the leader, which may have made one of them the epoch.
    possible_epochs: Mutex<Vec<String>>,
    history: Arc<CallHistory>,
    earlier_rounds: Mutex<EarlierRounds>,
    on_counted: Option<OnCounted>,
}

/// A listener that is told the largest number of the job's processes on one host, whenever all have
/// met.
pub type OnCounted = Box<dyn Fn(usize) + Send + Sync>;

/// What tells a group's current call from its earlier and later calls.
#[derive(Default)]
pub struct CallHistory {
    /// Greetings from before this time, counted from the Unix epoch, are taken for leftovers.
    start_time: Duration,
    /// The number of calls so far, by a hash of their path.
    calls: Mutex<HashMap<u64, u64>>,
}

impl CallHistory {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            start_time: greeting::group_start_time(),
            calls: Mutex::default(),
        })
    }

    /// Counts a call at `path`, and returns the number of earlier calls there.
    fn count_call(&self, path: &Path) -> u64 {
        let mut calls = self.calls.lock();
        let count = calls
            .entry(checksum::fingerprint(path.as_os_str().as_bytes()))
            .or_default();
        std::mem::replace(count, *count + 1)
    }
}

/// What a new round must wait for. Nothing is sent on these channels: each signals its event by
/// disconnecting.
#[derive(Default)]
struct EarlierRounds {
    /// The event that the last round has become the epoch, or never will.
    epoch_known: Option<Receiver<()>>,
    /// For each path, the event that the worker thread of the last round there has ended.
    ended: HashMap<PathBuf, Receiver<()>>,
}

impl Group {
    pub fn new(
        process: Process,
        timeouts: Timeouts,
        coordinator: Option<Arc<dyn Coordinator>>,
        history: Arc<CallHistory>,
        on_counted: Option<OnCounted>,
    ) -> Arc<Self> {
        Arc::new(Self {
            process,
            timeouts,
            coordinator,
            epoch: OnceLock::new(),
            possible_epochs: Mutex::default(),
            history,
            earlier_rounds: Mutex::default(),
            on_counted,
        })
    }

    pub fn has_coordinator(&self) -> bool {
        self.coordinator.is_some()
    }

    /// Starts a round for a call at `place`, without waiting for the other processes. An error that
    /// fails the round is put in `failure`, and an error that is put there fails the round.
    pub fn start_round(
        self: &Arc<Self>,
        place: &Location,
        failure: Arc<FailureSlot>,
    ) -> Result<Round> {
        if self.process.count() == 1 {
            return Ok(Round::alone(failure));
        }
        let id = ids::random()?;
        let kv = self.kv_store(place, &id)?;
        let (command_sender, commands) = channel::unbounded();
        let (inbox_sender, inbox) = channel::unbounded();
        let (outcome_sender, outcome) = channel::bounded(1);
        let (greeting_pending, greeted) = channel::bounded(0);
        let (epoch_pending, epoch_known) = channel::bounded(0);
        let (running, ended) = channel::bounded::<()>(0);
        let handle = WorkerHandle {
            commands: command_sender,
            inbox,
            greeted,
            outcome,
            operations: kv.operations.clone(),
        };
        let round = Round::new(failure.clone(), handle);

        let mut earlier = self.earlier_rounds.lock();
        let is_running = |ended: &Receiver<()>| ended.try_recv().is_err_and(|e| e.is_empty());
        earlier.ended.retain(|_, ended| is_running(ended));
        // The topics depend on the epoch, and two rounds at one path would share a greeting's key.
        let previous_epoch_known = earlier.epoch_known.replace(epoch_known);
        let prerequisites = [
            previous_epoch_known.filter(|_| self.epoch.get().is_none()),
            earlier.ended.insert(place.path.clone(), ended),
        ];

        let group = self.clone();
        let path = place.path.clone();
        let call = self.history.count_call(&path);
        let work = move || {
            let _running = running;
            prerequisites.iter().flatten().for_each(wait_for);
            let worker = RoundWorker {
                kv,
                topics: group.topics(&path),
                group,
                call,
                id,
                started: Instant::now(),
                failure,
                commands,
                inbox: Some(inbox_sender),
                outcome: Some(outcome_sender),
                greeting_pending: Some(greeting_pending),
                epoch_pending: Some(epoch_pending),
            };
            match worker.group.process.is_leader() {
                true => leader::run(worker),
                false => follower::run(worker),
            }
        };
        thread::Builder::new()
            .name("shardpoint-round".to_owned())
            .spawn(work)
            .map_err(|cause| Error::io("start a thread", cause))?;
        Ok(round)
    }

    /// Counts a call at `place` that this process leaves out, so that its next call there still
    /// meets the others' next.
    pub fn skip_round(&self, place: &Location) {
        self.history.count_call(&place.path);
    }

    /// The key-value store for a round at `place`, in which this process has `id`.
    fn kv_store(&self, place: &Location, id: &str) -> Result<MessageStore> {
        // A request that stalls is retried before the others take this process for dead.
        let liveness = self.timeouts.liveness;
        let retry_policy = RetryPolicy {
            timeout: liveness / 4,
            retry_for: Duration::ZERO,
        };
        let is_slow = place.capabilities().has_high_latency && !self.has_coordinator();
        let backend = match &self.coordinator {
            Some(coordinator) => Backend::Custom(coordinator.clone()),
            None => Backend::Files(FileCoordinator {
                dir: siblings::rendezvous_dir(place)?.with_retry_limit(retry_policy),
                writer: id.to_owned(),
            }),
        };
        Ok(MessageStore {
            backend,
            retry_for: if is_slow { liveness } else { liveness / 2 },
            operations: Arc::default(),
        })
    }

    /// Waits until every round has ended. A round that has failed goes on until the processes that
    /// had not arrived have been told, or until the timeout.
    pub fn wait_for_rounds(&self) {
        let ended = Vec::from_iter(self.earlier_rounds.lock().ended.values().cloned());
        ended.iter().for_each(wait_for);
    }

    /// The topics under which this process greets for a call at `path`. A topic is a hash of the
    /// job's name, its size, its epoch and the path. The first is for the epoch as this process
    /// knows it, and the rest are for the possible epochs.
    fn topics(&self, path: &Path) -> Vec<String> {
        // Without a coordinator the keys already lie beside the path, which hosts may have mounted
        // under different names.
        let path = if self.has_coordinator() {
            path.as_os_str().as_bytes()
        } else {
            b""
        };
        let topic = |epoch: Option<&String>| {
            let process = &self.process;
            let job = format!("{:?} {} {epoch:?} ", process.job(), process.count());
            let hash = checksum::fingerprint(&[job.as_bytes(), path].concat());
            format!("{hash:016x}")
        };
        let epoch = self.epoch.get();
        let possible = self.possible_epochs.lock();
        let others = possible.iter().filter(|_| epoch.is_none()).map(Some);
        [epoch].into_iter().chain(others).map(topic).collect()
    }
}

/// Waits until the channel disconnects.
fn wait_for(event: &Receiver<()>) {
    event.iter().for_each(drop);
}

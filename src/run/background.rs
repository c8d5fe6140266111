//! Runs a run's pruning or mirroring in the background, and keeps a failure until it is reported.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};
use crate::runtime::failure::{FailureSlot, catch_panic};
use crate::runtime::interrupt;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

type Task = Box<dyn FnOnce() -> Result<()> + Send>;

/// Runs tasks one at a time, on a thread that exists only while there is work.
#[derive(Default)]
pub struct BackgroundWorker {
    state: Mutex<WorkerState>,
    idle: Condvar,
}

#[derive(Default)]
struct WorkerState {
    /// The task that is to run next, with its priority.
    pending: Option<(u8, Task)>,
    is_running: bool,
    /// The first failure that nobody has taken yet.
    unreported: Option<Error>,
}

impl BackgroundWorker {
    /// Has the thread run `task` soon. At most one task waits, so a new task is dropped unless its
    /// `priority` is higher than that of the waiting one, which it then replaces.
    pub fn start(
        self: &Arc<Self>,
        priority: u8,
        task: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if state
            .pending
            .as_ref()
            .is_none_or(|waiting| waiting.0 < priority)
        {
            state.pending = Some((priority, Box::new(task)));
        }
        if !state.is_running {
            let shared = self.clone();
            let thread = thread::Builder::new().name("shardpoint-run".to_owned());
            match thread.spawn(move || shared.work()) {
                Ok(_) => state.is_running = true,
                Err(cause) => {
                    state.pending = None;
                    state.unreported = Some(Error::io("start a thread", cause));
                }
            }
        }
    }

    fn work(&self) {
        let mut state = self.state.lock();
        while let Some((_, task)) = state.pending.take() {
            drop(state);
            let failure = catch_panic(task)
                .inspect_err(|error| log::error!("{error}"))
                .err();
            state = self.state.lock();
            state.unreported = state.unreported.take().or(failure);
        }
        state.is_running = false;
        self.idle.notify_all();
    }

    /// Waits until there is no more work. This fails only if the wait is interrupted.
    pub fn wait(&self) -> Result<()> {
        interrupt::wait_while(&self.idle, &mut self.state.lock(), |state| state.is_running)
    }

    /// Waits until there is no more work, or until another operation's `failure` is set.
    pub fn wait_unless(&self, failure: &FailureSlot) -> Result<()> {
        let mut state = self.state.lock();
        while state.is_running {
            failure.check()?;
            self.idle.wait_for(&mut state, POLL_INTERVAL);
        }
        Ok(())
    }

    /// Returns the first failure since the last call.
    pub fn take_failure(&self) -> Result<()> {
        self.state.lock().unreported.take().map_or(Ok(()), Err)
    }
}

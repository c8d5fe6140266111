//! The timing of a round: how often to poll, when to write a heartbeat, and when to give up.

use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, list_names};

/// A process writes this many heartbeats in the time that the others wait for one.
const HEARTBEATS_PER_TIMEOUT: u32 = 10;
const HEARTBEATS_TO_CONFIRM: u32 = 3;
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A delay between two polls that a job of any size may reach quickly.
const BRIEF_DELAY: Duration = Duration::from_millis(50);

/// How long a process waits for the others.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long to wait for every process to make the same call.
    pub arrival: Duration,
    /// How long to wait for a heartbeat from a process that has made the call.
    pub liveness: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            arrival: Duration::from_secs(300),
            liveness: Duration::from_secs(10),
        }
    }
}

impl Timeouts {
    fn heartbeat_interval(self) -> Duration {
        (self.liveness / HEARTBEATS_PER_TIMEOUT).min(MAX_HEARTBEAT_INTERVAL)
    }

    /// How long to wait for absent processes. A round that has met with `failure` still waits in
    /// order to tell them, but only briefly if it was cancelled.
    pub fn arrival_after(self, failure: Option<&Error>) -> Duration {
        match failure.map(Error::kind) {
            Some(ErrorKind::Cancelled) => self.arrival.min(self.liveness),
            _ => self.arrival,
        }
    }

    /// How long to wait for a heartbeat from `process`. If the round's `failure` already says that it
    /// is lost, as a broken transfer does, a few missed heartbeats confirm that.
    pub fn liveness_of(self, process: usize, failure: Option<&Error>) -> Duration {
        match failure.map(|error| (error.kind(), error.process())) {
            Some((ErrorKind::ProcessLost, Some(lost))) if lost == process => {
                self.heartbeat_interval() * HEARTBEATS_TO_CONFIRM
            }
            _ => self.liveness,
        }
    }

    /// The error for `processes` that did not arrive. There must be at least one.
    pub fn absent_error(self, processes: &[usize]) -> Error {
        let message = format!(
            "it did not arrive within {:?}{}. Every process must make the same calls with the same \
             path, job and count; one that works by itself uses `Process::alone`, and hosts that \
             share no directory use a run with `per_host`",
            self.arrival,
            other_processes(processes)
        );
        Error::new(ErrorKind::ProcessAbsent, message).with_process(processes[0])
    }

    /// The error for `processes` whose heartbeats have stopped. There must be at least one.
    pub fn lost_error(self, processes: &[usize]) -> Error {
        let message = format!(
            "it has died or is cut off: it gave no sign of life for {:?}{}",
            self.liveness,
            other_processes(processes)
        );
        Error::new(ErrorKind::ProcessLost, message).with_process(processes[0])
    }
}

/// The end of an error message, which names all of `processes` but the first.
fn other_processes(processes: &[usize]) -> String {
    match &processes[1..] {
        [] => String::new(),
        [other] => format!(", nor did process {other}"),
        others => format!(", nor did processes {}", list_names(others)),
    }
}

/// The delay between two polls of the key-value store, which grows with the wait. The delays are
/// longer where more keys are polled, so that a large job does not flood the store.
pub struct Backoff {
    since: Instant,
    longest: Duration,
}

impl Backoff {
    pub fn new(processes: usize, timeouts: Timeouts) -> Self {
        let longest = (Duration::from_micros(500) * processes as u32)
            .max(BRIEF_DELAY)
            .min(timeouts.heartbeat_interval());
        Self {
            since: Instant::now(),
            longest,
        }
    }

    /// Returns to the shortest delay. Something has happened, so more is likely to follow.
    pub fn reset(&mut self) {
        self.since = Instant::now();
    }

    /// The delay while the whole job polls this many `keys`. Each step of a round ends with one such
    /// delay. So beyond some hundred keys the shortest grows only with their square root, and a long
    /// one is only an eighth of the wait so far.
    pub fn delay(&self, keys: usize) -> Duration {
        let keys = keys as f64;
        let shortest = Duration::from_secs_f64((150e-6 * keys).min(2e-3 * keys.sqrt()));
        let waited = self.since.elapsed();
        let grown = (waited / 2).min(BRIEF_DELAY).max(waited / 8);
        grown.max(shortest).min(self.longest)
    }
}

/// A timer that is due at once, and then once in every heartbeat interval.
pub struct HeartbeatTimer {
    interval: Duration,
    last: Option<Instant>,
}

impl HeartbeatTimer {
    pub fn new(timeouts: Timeouts) -> Self {
        Self {
            interval: timeouts.heartbeat_interval(),
            last: None,
        }
    }

    /// If the timer is due, restarts it and returns the time to count against a silent process.
    /// That is at most two intervals: if this process was stopped or the store stalled, the other
    /// process may not have had a chance to be heard.
    pub fn tick(&mut self) -> Option<Duration> {
        let passed = self.last.map(|last| last.elapsed());
        if passed.is_some_and(|passed| passed < self.interval) {
            return None;
        }
        self.last = Some(Instant::now());
        Some(passed.unwrap_or_default().min(2 * self.interval))
    }
}

/// Measures how long the timestamp in another process's heartbeat or greeting has stayed the same.
#[derive(Default)]
pub struct FailureDetector {
    last_timestamp: Option<Duration>,
    pub silent_for: Duration,
}

impl FailureDetector {
    /// Notes the `timestamp` that was just read, if any, and the time that has `passed` since the
    /// last reading.
    pub fn observe(&mut self, timestamp: Option<Duration>, passed: Duration) {
        if timestamp.is_some() && timestamp != self.last_timestamp {
            self.last_timestamp = timestamp;
            self.silent_for = Duration::ZERO;
        } else {
            self.silent_for += passed;
        }
    }
}

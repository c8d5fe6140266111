//! The follower's side of a round, which the worker thread of every process but process 0 runs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::timing::{Backoff, FailureDetector, HeartbeatTimer};
use super::worker::{RoundWorker, duplicate_process, missed_call};
use crate::cluster::round::Command;
use crate::cluster::wire::{Broadcast, Key, Payload, RoundKey};
use crate::error::{Error, Result};
use crate::runtime::failure::catch_panic;

struct Follower {
    worker: RoundWorker,
    backoff: Backoff,
    /// The reports that are still to be sent.
    outbox: VecDeque<Vec<u8>>,
    /// The failure with which the caller ended its part.
    own_failure: Option<Error>,
    /// Whether the leader has given this process's number to another process.
    is_evicted: bool,
}

/// Joins the round, follows it to its end, and gives the caller the outcome.
pub fn run(worker: RoundWorker) {
    let mut follower = Follower {
        backoff: Backoff::new(worker.group.process.count(), worker.group.timeouts),
        worker,
        outbox: VecDeque::new(),
        own_failure: None,
        is_evicted: false,
    };
    let heard = catch_panic(|| {
        let round = follower.join()?;
        follower
            .follow(&round)
            .inspect_err(|error| follower.abandon(&round, error))
    });
    let own = follower.failure();
    let mut worker = follower.worker;
    match (heard, own) {
        // The outcome is this process's own error. The original still has its cause attached.
        (Ok(Err(outcome)), Some(own)) if outcome.to_string() == own.to_string() => {
            worker.release(Err(own), true);
        }
        (Ok(outcome), _) => worker.release(outcome, true),
        (Err(error), own) => {
            let error = own.unwrap_or_else(|| worker.attribute(error));
            worker.release(Err(error), false);
        }
    }
}

impl Follower {
    /// This process's own failure, if it has one.
    fn failure(&self) -> Option<Error> {
        let failure = self
            .worker
            .failure
            .check()
            .err()
            .or(self.own_failure.clone());
        failure.map(|error| self.worker.attribute(error))
    }

    /// Reads a key with `get`. If the key is missing, this waits for the backoff's delay or until
    /// the caller sends a command.
    fn poll<T>(
        &mut self,
        get: impl FnOnce(&RoundWorker, Duration) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let started = Instant::now();
        let delay = self.backoff.delay(self.worker.group.process.count());
        let found = get(&self.worker, delay)?;
        let deadline = match found {
            Some(_) => started,
            None => started + delay,
        };
        let command = self.worker.next_command(deadline);
        if found.is_some() || command.is_some() {
            self.backoff.reset();
        }
        match command {
            Some(Command::Post(report)) => self.outbox.push_back(report),
            Some(Command::Scatter(_)) => unreachable!("only the leader scatters"),
            Some(Command::End(own)) => self.own_failure = own.err(),
            None => {}
        }
        Ok(found)
    }

    /// Greets the leader until it is welcomed, and returns the round's id.
    fn join(&mut self) -> Result<String> {
        let round = self.wait_for_welcome();
        self.worker.remove_greeting();
        round.inspect_err(|_| {
            self.worker.kv.delete(Key::Welcome(&self.worker.id));
            self.worker.kv.remove_dir_if_empty();
        })
    }

    /// The welcome is for an id that is new, so it can only come from a leader that is alive.
    fn wait_for_welcome(&mut self) -> Result<String> {
        let timeouts = self.worker.group.timeouts;
        let mut timer = HeartbeatTimer::new(timeouts);
        let mut detector = FailureDetector::default();
        loop {
            if let Some(passed) = timer.tick() {
                self.worker.write_greeting()?;
                let of_leader = self.worker.greeting_of(0)?;
                match of_leader.filter(|greeting| self.worker.is_current(greeting)) {
                    Some(greeting) => detector.observe(Some(greeting.written), passed),
                    None => detector = FailureDetector::default(),
                }
            }
            let is_late =
                self.worker.started.elapsed() > timeouts.arrival_after(self.failure().as_ref());
            match self.poll(|worker, delay| worker.kv.get(Key::Welcome(&worker.id), delay))? {
                Some(Some(round)) => return Ok(round),
                Some(None) => return Err(missed_call()),
                None if detector.silent_for > timeouts.liveness => {
                    return Err(timeouts.lost_error(&[0]));
                }
                None if is_late => return Err(timeouts.absent_error(&[0])),
                None => {}
            }
        }
    }

    /// Leaves a round without its outcome, and tries to tell the leader why.
    fn abandon(&self, round: &str, error: &Error) {
        if self.is_evicted {
            return;
        }
        let worker = &self.worker;
        worker.group.possible_epochs.lock().push(round.to_owned());
        let failure = (&worker.id, worker.attribute(error.clone()).to_details());
        let told = worker
            .kv
            .put(Key::InRound(round, RoundKey::Failure), &failure);
        if let Err(error) = told.and_then(|()| worker.write_farewell(round)) {
            log::debug!("{error}");
        }
    }

    /// Exchanges messages with the leader until the round ends. The inner result is the outcome
    /// that the leader broadcast, and the outer error says why none was heard.
    fn follow(&mut self, round: &str) -> Result<Result<()>> {
        let timeouts = self.worker.group.timeouts;
        let mut timer = HeartbeatTimer::new(timeouts);
        let mut detector = FailureDetector::default();
        let mut reports = 0;
        let mut broadcasts = 0;
        let mut has_reported_failure = false;
        loop {
            let RoundWorker { kv, id, .. } = &self.worker;
            if let Some(passed) = timer.tick() {
                self.worker.write_heartbeat(round)?;
                let heartbeat = self.worker.read_heartbeat(round, round)?;
                detector.observe(heartbeat.map(|heartbeat| heartbeat.age), passed);
                // All followers share the key for a failure, so another may have overwritten it.
                has_reported_failure = false;
            }
            for report in self.outbox.drain(..) {
                kv.put_bytes(Key::InRound(round, RoundKey::Report(id, reports)), &report)?;
                reports += 1;
            }
            if !has_reported_failure && let Some(error) = self.failure() {
                kv.put(
                    Key::InRound(round, RoundKey::Failure),
                    &(id, error.to_details()),
                )?;
                has_reported_failure = true;
                self.backoff.reset();
            }
            let next =
                |worker: &RoundWorker, delay| read_broadcast(worker, round, broadcasts, delay);
            let Some(broadcast) = self.poll(next)? else {
                if detector.silent_for > timeouts.liveness_of(0, self.failure().as_ref()) {
                    return Err(timeouts.lost_error(&[0]));
                }
                continue;
            };
            broadcasts += 1;
            if broadcast.evicted.contains(&self.worker.id) {
                self.is_evicted = true;
                return Err(duplicate_process());
            }
            if let Some(epoch) = &broadcast.epoch {
                self.worker.set_epoch(epoch);
            }
            if let Some(count) = broadcast.most_on_a_host {
                self.worker.report_count(count);
            }
            match broadcast.payload {
                Payload::Message(message) => self.worker.deliver(vec![message]),
                Payload::Letters => unreachable!("the letter has taken its place"),
                Payload::Outcome(outcome) => {
                    if let Err(error) = self.worker.write_farewell(round) {
                        log::debug!("{error}");
                    }
                    return Ok(outcome.map_err(Error::from_details));
                }
            }
        }
    }
}

/// Reads the broadcast with this `number`, with this follower's letter as its message if it has
/// one. Until that letter can be seen, the broadcast counts as not there.
fn read_broadcast(
    worker: &RoundWorker,
    round: &str,
    number: usize,
    timeout: Duration,
) -> Result<Option<Broadcast>> {
    let RoundWorker { kv, id, .. } = worker;
    match kv.get::<Broadcast>(Key::InRound(round, RoundKey::Broadcast(number)), timeout)? {
        Some(broadcast)
            if matches!(broadcast.payload, Payload::Letters) && !broadcast.evicted.contains(id) =>
        {
            let letter =
                kv.get_bytes(Key::InRound(round, RoundKey::Letter(id, number)), timeout)?;
            Ok(letter.map(|letter| Broadcast {
                payload: Payload::Message(letter),
                ..broadcast
            }))
        }
        other => Ok(other),
    }
}

//! The leader's side of a round, which the worker thread of process 0 runs.
//!
//! The leader admits the followers, watches their heartbeats, gathers their reports and broadcasts
//! its caller's messages. It alone decides the outcome. Once all have read that, it removes the
//! round's keys.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use super::timing::{Backoff, FailureDetector, HeartbeatTimer, Timeouts};
use super::worker::{RoundWorker, duplicate_process, missed_call};
use crate::cluster::round::Command;
use crate::cluster::wire::{Broadcast, Greeting, Heartbeat, Key, Payload, RoundKey};
use crate::error::{Error, ErrorDetails, Result};
use crate::runtime::failure::catch_panic;

const NO_WAIT: Duration = Duration::ZERO;

struct Leader {
    worker: RoundWorker,
    timeouts: Timeouts,
    backoff: Backoff,
    heartbeat_timer: HeartbeatTimer,
    /// Whether the leader still renews its own greeting, which it does until no process is absent.
    is_greeting: bool,
    /// The followers, starting with process 1.
    peers: Vec<Peer>,
    /// The ids that were welcomed, and then replaced by another id for the same process number.
    evicted: Vec<String>,
    /// The host of each process that has joined.
    hosts: Vec<u64>,
    most_on_a_host: Option<usize>,
    /// How much longer than the leader the first process to arrive has waited.
    head_start: Duration,
    /// The number of broadcasts so far.
    broadcasts: usize,
    /// The numbers of the broadcasts that came with letters.
    scatters: Vec<usize>,
    /// How many times a report has been gathered from every follower.
    gathers: usize,
    /// The reports of the gather in progress, in the order of the processes.
    reports: Vec<Vec<u8>>,
    outcome: Option<Result<()>>,
}

/// What the leader knows of one follower.
#[derive(Default)]
struct Peer {
    /// The id that was welcomed last. While the peer is absent, this may be the id of a dead
    /// process.
    id: Option<String>,
    state: PeerState,
    /// The id and the time in the last greeting that was read.
    last_greeting: Option<(String, Duration)>,
    /// When the peer last greeted, if that greeting was for this call.
    greeted_at: Option<Duration>,
    detector: FailureDetector,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PeerState {
    /// The peer has not joined the round yet.
    #[default]
    Absent,
    Present,
    /// The peer has left the round, is lost, or is already at a later call.
    Gone,
}

/// Leads the round to its end, removes its keys, and gives the caller the outcome.
pub fn run(worker: RoundWorker) {
    let count = worker.group.process.count();
    let timeouts = worker.group.timeouts;
    let mut leader = Leader {
        hosts: vec![worker.group.process.host],
        most_on_a_host: None,
        worker,
        timeouts,
        backoff: Backoff::new(count, timeouts),
        heartbeat_timer: HeartbeatTimer::new(timeouts),
        is_greeting: true,
        peers: Vec::from_iter((1..count).map(|_| Peer::default())),
        evicted: Vec::new(),
        head_start: Duration::ZERO,
        broadcasts: 0,
        scatters: Vec::new(),
        gathers: 0,
        reports: Vec::new(),
        outcome: None,
    };
    let result = catch_panic(|| {
        let RoundWorker { kv, topics, id, .. } = &leader.worker;
        let _lock = kv.open_round(&topics[0], id)?;
        leader.lead().or_else(|error| leader.recover(error))
    });
    let outcome = leader
        .outcome
        .take()
        .unwrap_or_else(|| leader.outcome_alone(result));
    let clean_up = || {
        leader.clean_up();
        Ok(())
    };
    if let Err(error) = catch_panic(clean_up) {
        log::warn!("the coordinator {error}");
    }
    leader.worker.release(outcome, true);
}

impl Leader {
    /// Polls until the outcome is decided, and every process has either read it or timed out.
    fn lead(&mut self) -> Result<()> {
        let mut detection_timer = HeartbeatTimer::new(self.timeouts);
        loop {
            self.heartbeat_if_due()?;
            let is_late = self.is_late();
            self.admit()?;
            if let Some(passed) = detection_timer.tick() {
                self.detect_failures(passed)?;
                if self.outcome.is_none() {
                    self.worker.kv.check_round(&self.worker.id)?;
                }
            }
            let absent = self.processes(PeerState::Absent);
            if absent.is_empty() {
                self.stop_greeting();
            }
            if self.outcome.is_none() {
                self.gather_reports()?;
                self.check_follower_failure()?;
                if is_late && !absent.is_empty() {
                    self.worker.failure.set(self.timeouts.absent_error(&absent));
                }
                if let Err(error) = self.worker.failure.check() {
                    self.decide(Err(error))?;
                }
            } else if self.have_all_left()? {
                if absent.is_empty() || is_late {
                    return Ok(());
                }
                // The caller need not wait until the absent processes have been told.
                self.worker
                    .release(self.outcome.clone().unwrap_or(Ok(())), true);
            }
            match self.next_command() {
                _ if self.outcome.is_some() => {}
                Some(Command::Post(message)) => self.broadcast(Payload::Message(message))?,
                Some(Command::Scatter(letters)) => self.scatter(letters)?,
                Some(Command::End(own)) => self.decide(self.worker.failure.check().and(own))?,
                None => {}
            }
        }
    }

    /// Sleeps until the next poll is due, unless the caller sends a command before that.
    fn next_command(&mut self) -> Option<Command> {
        // A poll reads one report, the key for failures, and the keys of each absent process.
        let delay = self
            .backoff
            .delay(2 + self.processes(PeerState::Absent).len());
        self.worker.next_command(Instant::now() + delay)
    }

    /// Handles an error of the key-value store, which may still accept the outcome.
    fn recover(&mut self, error: Error) -> Result<()> {
        if self.outcome.is_some() {
            log::warn!("some processes may not hear the outcome: {error}");
            return Ok(());
        }
        // A sealed slot refuses the error: the caller is publishing, and can no longer be stopped.
        if !self.worker.failure.set(error.clone()) && self.worker.failure.check().is_ok() {
            return Err(error);
        }
        self.decide(self.worker.failure.check())?;
        self.lead()
    }

    /// The outcome when no follower can be told. If the caller can no longer be stopped, the
    /// outcome is the caller's own result.
    fn outcome_alone(&mut self, result: Result<()>) -> Result<()> {
        self.worker.stop(&result);
        loop {
            self.worker
                .failure
                .check()
                .map_err(|e| self.worker.attribute(e))?;
            if let Some(Command::End(own)) = self.next_command() {
                return own.map_err(|error| self.worker.attribute(error));
            }
        }
    }

    /// Whether the time for the absent processes to arrive is up.
    fn is_late(&self) -> bool {
        let failure = self.outcome.as_ref().and_then(|o| o.as_ref().err());
        let waited = self.worker.started.elapsed();
        let timeout = self.timeouts.arrival_after(failure);
        // However late the leader was, it needs a moment to admit the processes that are waiting.
        waited + self.head_start > timeout && waited > timeout.min(self.timeouts.liveness)
    }

    /// The numbers of the followers that are in `state`.
    fn processes(&self, state: PeerState) -> Vec<usize> {
        let matching = (1..)
            .zip(&self.peers)
            .filter(|(_, peer)| peer.state == state);
        matching.map(|(process, _)| process).collect()
    }

    fn peer(&mut self, process: usize) -> &mut Peer {
        &mut self.peers[process - 1]
    }

    /// Writes the leader's heartbeat if one is due. The loops over the peers call this too, because
    /// they take long in a large job.
    fn heartbeat_if_due(&mut self) -> Result<()> {
        if self.heartbeat_timer.tick().is_none() {
            return Ok(());
        }
        if self.is_greeting {
            self.worker.write_greeting()?;
        }
        self.worker.write_heartbeat(&self.worker.id)
    }

    fn stop_greeting(&mut self) {
        if std::mem::take(&mut self.is_greeting) {
            self.worker.remove_greeting();
        }
    }

    fn heartbeat_of(&mut self, process: usize) -> Result<Option<Heartbeat>> {
        self.heartbeat_if_due()?;
        let Some(id) = &self.peers[process - 1].id else {
            return Ok(None);
        };
        self.worker.read_heartbeat(&self.worker.id, id)
    }

    fn greeting_of(&mut self, process: usize) -> Result<Option<Greeting>> {
        self.heartbeat_if_due()?;
        let greeting = self.worker.greeting_of(process)?;
        Ok(greeting.filter(|greeting| !self.evicted.contains(&greeting.id)))
    }

    /// Answers the greetings of absent processes. A process is present once it has written a
    /// heartbeat in this round.
    fn admit(&mut self) -> Result<()> {
        for process in self.processes(PeerState::Absent) {
            if let Some(heartbeat) = self.heartbeat_of(process)? {
                let head_start = heartbeat.age.saturating_sub(self.worker.started.elapsed());
                self.head_start = self.head_start.max(head_start);
                let peer = self.peer(process);
                peer.state = PeerState::Present;
                peer.detector = FailureDetector::default();
                self.note_host(heartbeat.host);
                self.backoff.reset();
            } else if let Some(greeting) = self.greeting_of(process)? {
                self.answer(process, greeting)?;
            }
        }
        Ok(())
    }

    /// Notes the host of a process that has joined. Once all have, this counts the processes by
    /// host.
    fn note_host(&mut self, host: u64) {
        self.hosts.push(host);
        if self.hosts.len() == self.worker.group.process.count() {
            self.hosts.sort_unstable();
            let counts = self.hosts.chunk_by(u64::eq).map(<[u64]>::len);
            let most = counts.fold(1, usize::max);
            self.worker.report_count(most);
            self.most_on_a_host = Some(most);
        }
    }

    /// Welcomes a greeting that is for this call, and turns away one for an earlier call. Each
    /// renewal of a greeting is answered again, because a clean-up may have removed the answer.
    fn answer(&mut self, process: usize, greeting: Greeting) -> Result<()> {
        let is_current = self.worker.is_current(&greeting);
        let peer = &mut self.peers[process - 1];
        let last = peer
            .last_greeting
            .replace((greeting.id.clone(), greeting.written));
        let is_known = last.as_ref().is_some_and(|(id, _)| *id == greeting.id);
        if is_known && last.is_some_and(|(_, written)| written == greeting.written) {
            return Ok(());
        }
        peer.greeted_at = is_current.then_some(greeting.written);
        let welcome = Key::Welcome(&greeting.id);
        match greeting.call.cmp(&self.worker.call) {
            Ordering::Equal => {
                self.worker.kv.put(welcome, &Some(&self.worker.id))?;
                let replaced = peer.id.replace(greeting.id.clone());
                self.evicted
                    .extend(replaced.filter(|id| *id != greeting.id));
                self.backoff.reset();
            }
            // A greeting for another call may be a leftover, until it is renewed.
            _ if !is_known => {}
            Ordering::Less => self.worker.kv.put(welcome, &None::<&str>)?,
            Ordering::Greater => {
                peer.state = PeerState::Gone;
                self.worker.failure.set(missed_call());
            }
        }
        Ok(())
    }

    /// Fails the round if a process has been silent for too long.
    fn detect_failures(&mut self, passed: Duration) -> Result<()> {
        let timeout = self.timeouts.liveness;
        let failure = self.worker.failure.check().err();
        let mut lost = Vec::new();
        for process in 1..=self.peers.len() {
            let timestamp = match (self.peer(process).state, self.peer(process).greeted_at) {
                (PeerState::Present, _) => {
                    self.heartbeat_of(process)?.map(|heartbeat| heartbeat.age)
                }
                (PeerState::Absent, greeted_at @ Some(_)) => greeted_at,
                _ => continue,
            };
            let own_timeout = self.timeouts.liveness_of(process, failure.as_ref());
            let peer = self.peer(process);
            peer.detector.observe(timestamp, passed);
            if peer.detector.silent_for > own_timeout {
                peer.state = PeerState::Gone;
                lost.push(process);
            }
        }
        if !lost.is_empty() {
            // Processes that died together may be noticed a heartbeat apart, so the error also
            // names those that are halfway to the timeout.
            let is_suspected = |&p: &usize| self.peers[p - 1].detector.silent_for > timeout / 2;
            let present = self.processes(PeerState::Present);
            lost.extend(present.into_iter().filter(is_suspected));
            self.worker.failure.set(self.timeouts.lost_error(&lost));
        }
        Ok(())
    }

    /// Reads the reports that have come, and delivers them once every follower has sent one. It
    /// reads them in the order of the processes, so that waiting costs one read for each poll and
    /// not one for each follower.
    fn gather_reports(&mut self) -> Result<()> {
        while let Some(peer) = self.peers.get(self.reports.len()) {
            let (PeerState::Present, Some(id)) = (peer.state, &peer.id) else {
                return Ok(());
            };
            let key = Key::InRound(&self.worker.id, RoundKey::Report(id, self.gathers));
            let Some(report) = self.worker.kv.get_bytes(key, NO_WAIT)? else {
                return Ok(());
            };
            self.reports.push(report);
            self.backoff.reset();
            self.heartbeat_if_due()?;
        }
        // A follower removes its greeting before it reports, so a greeting that is there now comes
        // from a second process with the same number.
        for process in 1..=self.peers.len() {
            if let Some(greeting) = self.greeting_of(process)?
                && greeting.call == self.worker.call
                && Some(greeting.id) != self.peer(process).id
            {
                let error = duplicate_process().with_process(process);
                self.worker.failure.set(error);
                return Ok(());
            }
        }
        self.gathers += 1;
        self.worker.set_epoch(&self.worker.id.clone());
        self.worker.deliver(std::mem::take(&mut self.reports));
        Ok(())
    }

    /// Fails the round if a follower has reported a failure.
    fn check_follower_failure(&mut self) -> Result<()> {
        let key = Key::InRound(&self.worker.id, RoundKey::Failure);
        if let Some((id, error)) = self.worker.kv.get::<(String, ErrorDetails)>(key, NO_WAIT)?
            && !self.evicted.contains(&id)
        {
            self.worker.failure.set(Error::from_details(error));
        }
        Ok(())
    }

    fn broadcast(&mut self, payload: Payload) -> Result<()> {
        let broadcast = Broadcast {
            epoch: self.worker.group.epoch.get().cloned(),
            evicted: self.evicted.clone(),
            most_on_a_host: self.most_on_a_host,
            payload,
        };
        let key = Key::InRound(&self.worker.id, RoundKey::Broadcast(self.broadcasts));
        self.worker.kv.put(key, &broadcast)?;
        self.broadcasts += 1;
        self.backoff.reset();
        Ok(())
    }

    /// Writes each follower's letter, and then tells all that it is there. Every follower must have
    /// reported before, so that its id is known.
    fn scatter(&mut self, letters: Vec<Vec<u8>>) -> Result<()> {
        self.scatters.push(self.broadcasts);
        for (position, letter) in letters.iter().enumerate() {
            let id = self.peers[position].id.as_ref().expect("it has reported");
            let key = Key::InRound(&self.worker.id, RoundKey::Letter(id, self.broadcasts));
            self.worker.kv.put_bytes(key, letter)?;
            self.heartbeat_if_due()?;
        }
        self.broadcast(Payload::Letters)
    }

    /// Fixes the round's outcome, and broadcasts it.
    fn decide(&mut self, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.map_err(|error| self.worker.attribute(error));
        self.worker.stop(&outcome);
        self.outcome = Some(outcome.clone());
        self.broadcast(Payload::Outcome(outcome.map_err(|e| e.to_details())))
    }

    /// Whether every process that joined has read the outcome, or is lost.
    fn have_all_left(&mut self) -> Result<bool> {
        for process in self.processes(PeerState::Present) {
            self.heartbeat_if_due()?;
            let id = self.peers[process - 1].id.as_ref().expect("it has joined");
            let key = Key::InRound(&self.worker.id, RoundKey::Farewell(id));
            if self.worker.kv.get_bytes(key, NO_WAIT)?.is_none() {
                return Ok(false);
            }
            self.peer(process).state = PeerState::Gone;
        }
        Ok(true)
    }

    /// Removes every key of the round.
    fn clean_up(&mut self) {
        self.stop_greeting();
        let RoundWorker { kv, id: round, .. } = &self.worker;
        let ids = || (self.peers.iter().flat_map(|peer| &peer.id)).chain(&self.evicted);
        ids().for_each(|id| kv.delete(Key::Welcome(id)));
        // Only a failure leaves reports that were not gathered.
        let reports = self.gathers + usize::from(self.worker.failure.check().is_err());
        let keys = (ids().chain([round]).map(|id| RoundKey::Heartbeat(id)))
            .chain(ids().map(|id| RoundKey::Farewell(id)))
            .chain(ids().flat_map(|id| (0..reports).map(|number| RoundKey::Report(id, number))))
            .chain(ids().flat_map(|id| self.scatters.iter().map(|&n| RoundKey::Letter(id, n))))
            .chain((0..self.broadcasts).map(RoundKey::Broadcast))
            .chain([RoundKey::Failure]);
        kv.close_round(round, keys.map(|key| Key::InRound(round, key)));
        kv.remove_dir_if_empty();
    }
}

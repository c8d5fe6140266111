//! When a run saves.
//!
//! Processes have different clocks and get a signal at different times, so now and then they poll
//! each other. Each poll sets how many calls later the next one is, which all can count alike.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::{SigId, flag, low_level};

use crate::error::{Error, Result};

/// Polls are this many times their own cost apart, within the two bounds.
const COSTS_APART: u32 = 50;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// Calls that come faster than this are no training steps, and must not put the next poll far off.
const SHORTEST_STEP: Duration = Duration::from_millis(10);

/// A signal with which a scheduler may announce that it is about to end the job.
///
/// ```
/// let settings = shardpoint::Run::builder("runs/gpt").save_on_signal(shardpoint::Signal::Term);
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGTERM`, as Kubernetes, Slurm and torchrun send it.
    Term,
    /// `SIGINT`, or Ctrl-C.
    Int,
    /// `SIGHUP`.
    Hup,
    /// `SIGUSR1`, as Slurm's `--signal` often sends it.
    Usr1,
    /// `SIGUSR2`.
    Usr2,
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub steps: Option<u64>,
    pub interval: Option<Duration>,
    pub signals: Vec<Signal>,
    pub flags: Vec<Arc<AtomicBool>>,
}

pub struct Schedule {
    rules: Rules,
    handlers: Vec<SigId>,
    last_save: Instant,
    /// The step that the run resumed from, which needs no saving.
    resumed: Option<u64>,
    pub is_preempted: bool,
    last_poll: Instant,
    poll_cost: Duration,
    /// The calls from the last poll to the next, and how many of them are left.
    stride: u64,
    calls_left: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Vote {
    is_preempted: bool,
    poll_cost: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Tally {
    is_preempted: bool,
    is_time: bool,
    stride: u64,
}

impl Schedule {
    pub fn new(mut rules: Rules) -> Result<Self> {
        if rules.steps == Some(0) {
            return Err(Error::invalid("cannot save every 0 steps: give at least 1"));
        }
        let raised = Arc::new(AtomicBool::new(false));
        let signals = std::mem::take(&mut rules.signals);
        rules.flags.extend(signals.first().map(|_| raised.clone()));
        let mut schedule = Self {
            rules,
            handlers: Vec::new(),
            last_save: Instant::now(),
            resumed: None,
            is_preempted: false,
            last_poll: Instant::now(),
            poll_cost: Duration::ZERO,
            stride: 1,
            calls_left: 1,
        };
        for signal in signals {
            let number = match signal {
                Signal::Term => SIGTERM,
                Signal::Int => SIGINT,
                Signal::Hup => SIGHUP,
                Signal::Usr1 => SIGUSR1,
                Signal::Usr2 => SIGUSR2,
            };
            let handler = flag::register(number, raised.clone());
            (schedule.handlers)
                .push(handler.map_err(|cause| Error::io("catch the signal", cause))?);
        }
        Ok(schedule)
    }

    pub fn note_save(&mut self) {
        self.last_save = Instant::now();
    }

    pub fn note_resume(&mut self, step: u64) {
        (self.resumed, self.last_save) = (Some(step), Instant::now());
        (self.stride, self.calls_left) = (1, 1);
    }

    /// `poll` gathers the votes of all processes, and tallies them in the leader.
    pub fn is_due(
        &mut self,
        step: u64,
        is_alone: bool,
        poll: impl FnOnce(Vote, &dyn Fn(Vec<Vote>) -> Tally) -> Result<Tally>,
    ) -> Result<bool> {
        let needs_polls = self.rules.interval.is_some() || !self.rules.flags.is_empty();
        let mut is_due =
            (self.rules.steps).map_or(!needs_polls, |steps| step.is_multiple_of(steps));
        self.calls_left = self.calls_left.saturating_sub(1);
        if needs_polls && (self.calls_left == 0 || is_alone) {
            let raised = self
                .rules
                .flags
                .iter()
                .filter(|flag| flag.load(Ordering::Relaxed));
            let (raised, began) = (Vec::from_iter(raised), Instant::now());
            let vote = Vote {
                is_preempted: !raised.is_empty(),
                poll_cost: self.poll_cost,
            };
            let tally = poll(vote, &|votes| self.tally(&votes))?;
            raised
                .iter()
                .for_each(|flag| flag.store(false, Ordering::Relaxed));
            (self.poll_cost, self.last_poll) = (began.elapsed(), Instant::now());
            (self.stride, self.calls_left) = (tally.stride, tally.stride);
            self.is_preempted |= tally.is_preempted;
            is_due |= tally.is_preempted || tally.is_time;
        }
        Ok(is_due && self.resumed != Some(step))
    }

    fn tally(&self, votes: &[Vote]) -> Tally {
        // The last process to arrive has waited for no other, so it knows what a poll costs.
        let cost = votes
            .iter()
            .map(|vote| vote.poll_cost)
            .min()
            .unwrap_or_default();
        let mut interval = (cost * COSTS_APART).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        let mut is_time = false;
        if let Some(every) = self.rules.interval {
            let left = every.checked_sub(self.last_save.elapsed());
            (is_time, interval) = (left.is_none(), interval.min(left.unwrap_or(every)));
        }
        let step = self
            .last_poll
            .elapsed()
            .div_f64(self.stride as f64)
            .max(SHORTEST_STEP);
        let calls = interval.div_duration_f64(step);
        Tally {
            is_preempted: votes.iter().any(|vote| vote.is_preempted),
            is_time,
            stride: (calls as u64).clamp(1, self.stride.saturating_mul(2)),
        }
    }
}

impl Drop for Schedule {
    fn drop(&mut self) {
        for &handler in &self.handlers {
            low_level::unregister(handler);
        }
    }
}

//! Collective calls: every process of a job makes the same call, and all get the same result.

use std::sync::Arc;

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::Group;
use super::process::Process;
use super::round::Round;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::failure::FailureSlot;
use crate::runtime::interrupt;
use crate::store::Location;

/// One collective call. It lasts for one round, in which the leader may take several decisions.
#[derive(Clone)]
pub struct Collective {
    round: Arc<Round>,
    process: Process,
    /// The call that this process makes, such as `delete(100)`. It must be the same in all
    /// processes.
    call: String,
}

impl Collective {
    /// Runs `body` in every process, in a round at `location`. The call fails in all processes or
    /// in none.
    pub fn run<T>(
        group: &Arc<Group>,
        location: &Location,
        call: String,
        body: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let round = Arc::new(group.start_round(location, interrupt::new_failure())?);
        let collective = Self::within(round, &group.process, call);
        match body(&collective) {
            Ok(value) => collective.round.end(Ok(())).outcome.map(|()| value),
            Err(error) => Err(collective.round.fail(error)),
        }
    }

    /// Takes decisions in a round that the caller ends itself, such as that of a save.
    pub fn within(round: Arc<Round>, process: &Process, call: String) -> Self {
        Self {
            round,
            process: process.clone(),
            call,
        }
    }

    /// A call of this process by itself.
    pub fn alone() -> Self {
        let round = Arc::new(Round::alone(Arc::default()));
        Self::within(round, &Process::alone(), String::new())
    }

    /// The number of this process.
    pub fn process(&self) -> usize {
        self.process.index()
    }

    pub fn process_count(&self) -> usize {
        self.process.count()
    }

    pub fn is_leader(&self) -> bool {
        self.process.is_leader()
    }

    /// The round's failure slot. An error that is put there fails the call in all processes.
    pub fn failure(&self) -> &Arc<FailureSlot> {
        &self.round.failure
    }

    /// Gathers a `report` from every process, has the leader `decide` from them, and broadcasts the
    /// decision. The reports are in the order of the processes.
    pub fn decide<R, D>(&self, report: R, decide: impl FnOnce(Vec<R>) -> Result<D>) -> Result<D>
    where
        R: Serialize + DeserializeOwned,
        D: Serialize + DeserializeOwned,
    {
        let Some(reports) = self.gather(report)? else {
            return self.round.receive();
        };
        let decision = decide(reports)?;
        self.round.post(&decision).map(|()| decision)
    }

    /// Like [`decide`](Self::decide), but the leader makes a decision for each process, and tells
    /// each only its own.
    pub fn decide_each<R, D>(
        &self,
        report: R,
        decide: impl FnOnce(Vec<R>) -> Result<Vec<D>>,
    ) -> Result<D>
    where
        R: Serialize + DeserializeOwned,
        D: Serialize + DeserializeOwned,
    {
        let Some(reports) = self.gather(report)? else {
            return self.round.receive();
        };
        let mut decisions = decide(reports)?.into_iter();
        let own = decisions.next().expect("there is one for each process");
        self.round.scatter(decisions).map(|()| own)
    }

    /// Waits until every process has come here.
    pub fn barrier(&self) -> Result<()> {
        self.decide((), |_| Ok(()))
    }

    /// Gives every process the first of their `own` errors, as the inner error. The call goes on
    /// after that, and only the outer error ends it.
    pub fn first_fault(&self, own: Result<()>) -> Result<Result<()>> {
        let own = own.err().map(|error| error.to_details());
        let first = self.decide(own, |all| Ok(all.into_iter().flatten().next()))?;
        Ok(first.map(Error::from_details).map_or(Ok(()), Err))
    }

    /// Sends `report` to the leader, which gets those of all processes. A follower gets `None`.
    fn gather<R: Serialize + DeserializeOwned>(&self, report: R) -> Result<Option<Vec<R>>> {
        if !self.is_leader() {
            return self.round.post(&(&self.call, report)).map(|()| None);
        }
        let mut reports = vec![report];
        for (process, (call, report)) in (1..).zip(self.round.collect::<(String, Value)>()?) {
            let report = report.deserialized().ok().filter(|_| call == self.call);
            reports.push(report.ok_or_else(|| {
                let message = format!("it called `{call}`, but process 0 called `{}`", self.call);
                Error::new(ErrorKind::Mismatch, message).with_process(process)
            })?);
        }
        Ok(Some(reports))
    }
}

//! A restore that all processes of a job make, and that is whole if they take everything together.
//!
//! A process that takes all of the checkpoint never waits for the others before it reads. One that
//! leaves something *pools* what it has taken with what the others have, and so learns whether
//! anything is left by all. The others give theirs when they have finished, or pool too.
//!
//! A process with much to read from a bucket also waits for the others, to find its [`Replicas`]. All
//! processes then take part in the exchange between those, even the ones that have finished.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use crate::cluster::collective::Collective;
use crate::cluster::exchange::{Answer, Link, Peers};
use crate::error::{Error, ErrorDetails, ErrorKind, Result};
use crate::format::checksum;

/// One process's part in such a restore.
pub struct JobRestore {
    collective: Collective,
    /// The job's transport, if replicas may share their reads.
    link: Option<Arc<Link>>,
    /// Whether the transport could not connect, which all processes learn together.
    is_link_down: AtomicBool,
    /// The fingerprints of the names that this process has taken so far.
    taken: Mutex<HashSet<u64>>,
    /// Whether this process has failed only because another one had.
    has_given_up: AtomicBool,
}

/// Processes that want the same bytes, of which this is one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Replicas {
    pub processes: Vec<usize>,
    /// The position of this process among them.
    pub own: usize,
}

#[derive(Clone, Serialize, Deserialize)]
enum Report {
    /// The process would share its reads with those that give the same fingerprint.
    Share(u64),
    /// The process needs to know what the others have taken.
    Pool,
    /// The process has finished, or failed.
    Done(Option<ErrorDetails>),
}

#[derive(Serialize, Deserialize)]
enum Decision {
    /// Some processes are replicas, so all are to connect and exchange.
    Exchange,
    /// No two processes are replicas.
    ReadAlone,
    /// All processes are to send what they have taken.
    Pool,
    /// Some process has failed, so those that would pool are to give up.
    GiveUp,
    /// All have finished, with this failure if any.
    End(Option<ErrorDetails>),
}

fn fingerprint(name: &str) -> u64 {
    checksum::fingerprint(name.as_bytes())
}

impl JobRestore {
    /// Has every process of the `collective` call `read`. If any fails, all return the same failure
    /// as the inner error. The outer error is that of the collective. With `link`, replicas may share
    /// their reads.
    pub fn run<T>(
        collective: &Collective,
        link: Option<Arc<Link>>,
        read: impl FnOnce(Arc<Self>) -> Result<T>,
    ) -> Result<Result<T>> {
        let process = collective.process();
        let restore = Arc::new(Self {
            collective: collective.clone(),
            link,
            is_link_down: AtomicBool::new(false),
            taken: Mutex::default(),
            has_given_up: AtomicBool::new(false),
        });
        let own = read(restore.clone()).map_err(|error| error.with_process(process));
        let failure =
            (own.as_ref().err()).filter(|_| !restore.has_given_up.load(Ordering::Relaxed));
        let worst = loop {
            match restore.report(Report::Done(failure.map(Error::to_details)))? {
                Decision::Pool => drop(restore.pool()?),
                Decision::Exchange => drop(restore.meet_replicas(None)?),
                Decision::GiveUp | Decision::ReadAlone => {}
                Decision::End(worst) => break worst.map(Error::from_details),
            }
        };
        // The caller's own exception says more than the text of another process's.
        let is_of_reader = |error: &Error| error.kind() == ErrorKind::Reader;
        Ok(match worst {
            Some(error) if is_of_reader(&error) && failure.is_some_and(is_of_reader) => own,
            Some(error) if error.process() != Some(process) => Err(error),
            _ => own,
        })
    }

    fn report(&self, own: Report) -> Result<Decision> {
        self.collective.decide(own, |reports| {
            let is_pooling = reports.iter().any(|own| matches!(own, Report::Pool));
            let mut shares = Vec::from_iter(reports.iter().filter_map(|own| match own {
                Report::Share(fingerprint) => Some(*fingerprint),
                _ => None,
            }));
            shares.sort_unstable();
            let has_replicas = shares.windows(2).any(|pair| pair[0] == pair[1]);
            let errors = reports.into_iter().filter_map(|own| match own {
                Report::Done(error) => error.map(Error::from_details),
                Report::Pool | Report::Share(_) => None,
            });
            // Any other failure outranks damage, because falling back to an earlier step would not
            // cure it.
            let worst = errors.min_by_key(|error| error.kind() == ErrorKind::Damaged);
            Ok(match worst {
                worst if !is_pooling && shares.is_empty() => {
                    Decision::End(worst.as_ref().map(Error::to_details))
                }
                Some(_) => Decision::GiveUp,
                None if is_pooling => Decision::Pool,
                None if has_replicas => Decision::Exchange,
                None => Decision::ReadAlone,
            })
        })
    }

    /// The error for a process that stops only because another has failed.
    fn give_up(&self) -> Error {
        self.has_given_up.store(true, Ordering::Relaxed);
        Error::new(ErrorKind::Cancelled, "another process has failed")
    }

    fn link(&self) -> Option<&Link> {
        (self.link.as_deref()).filter(|_| !self.is_link_down.load(Ordering::Relaxed))
    }

    pub fn has_link(&self) -> bool {
        self.link().is_some()
    }

    /// Finds the processes that give the same `fingerprint`. If there are any, the caller must
    /// restore its share and then call [`exchange`](Self::exchange).
    pub fn find_replicas(&self, fingerprint: u64) -> Result<Option<Replicas>> {
        loop {
            match self.report(Report::Share(fingerprint))? {
                Decision::Pool => drop(self.pool()?),
                Decision::Exchange => return self.meet_replicas(Some(fingerprint)),
                Decision::ReadAlone => return Ok(None),
                Decision::GiveUp | Decision::End(_) => return Err(self.give_up()),
            }
        }
    }

    /// Connects, and tells this process its replicas, which may be only itself. Without a
    /// `fingerprint` it has finished, and takes its idle part in the exchange here.
    fn meet_replicas(&self, fingerprint: Option<u64>) -> Result<Option<Replicas>> {
        let lacking = || Error::new(ErrorKind::Mismatch, "only some processes have a transport");
        let link = self.link().ok_or_else(lacking)?;
        if let Err(error) = link.connect(&self.collective)? {
            log::warn!("each replica reads all that it needs by itself: {error}");
            self.is_link_down.store(true, Ordering::Relaxed);
            return Ok(None);
        }
        let replicas: Option<Replicas> = self.collective.decide_each(fingerprint, |all| {
            let mut groups = HashMap::<_, Vec<usize>>::new();
            let mut positions = Vec::new();
            for (process, fingerprint) in all.iter().enumerate() {
                let group = groups.entry(fingerprint).or_default();
                positions.push(group.len());
                group.push(process);
            }
            let replicas_of = |(fingerprint, own): (&Option<u64>, usize)| {
                let processes = fingerprint.map(|_| groups[fingerprint].clone())?;
                Some(Replicas { processes, own })
            };
            Ok(all.iter().zip(positions).map(replicas_of).collect())
        })?;
        if replicas.is_none() {
            let nothing = |_: &str, _, _: &mut [u8]| Err(Error::invalid("it has nothing to share"));
            self.exchange_if_all_have_read(true, &nothing, |_| Ok(()))?;
        }
        Ok(replicas)
    }

    /// Returns whether all processes have read their shares. If not, there is no exchange.
    fn exchange_if_all_have_read(
        &self,
        has_read: bool,
        answer: &Answer<'_>,
        copy: impl FnOnce(&Peers) -> Result<()>,
    ) -> Result<bool> {
        let have_all = self
            .collective
            .decide(has_read, |all| Ok(!all.contains(&false)))?;
        if let Some(link) = self.link().filter(|_| have_all) {
            link.exchange(&self.collective, answer, |peers| copy(peers))?;
        }
        Ok(have_all)
    }

    /// Has this process `copy` from its replicas while `answer` serves them, unless some process has
    /// failed to read its `share`.
    pub fn exchange<T>(
        &self,
        share: Result<T>,
        answer: &Answer<'_>,
        copy: impl FnOnce(&Peers) -> Result<()>,
    ) -> Result<T> {
        match (
            self.exchange_if_all_have_read(share.is_ok(), answer, copy)?,
            share,
        ) {
            (false, Ok(_)) => Err(self.give_up()),
            (_, share) => share,
        }
    }

    /// Returns what all processes have taken.
    fn pool(&self) -> Result<HashSet<u64>> {
        let own = self.taken.lock().clone();
        (self.collective).decide(own, |reports| Ok(reports.into_iter().flatten().collect()))
    }
}

impl Checkpoint {
    /// Makes this checkpoint's reads part of a restore by the whole job.
    pub(crate) fn in_job(mut self, restore: Arc<JobRestore>) -> Self {
        self.job = Some(restore);
        self
    }

    /// The error for a restore that does not fit this checkpoint. Unlike an error of the caller's
    /// own, it reaches the other processes of a job as a [`Mismatch`](ErrorKind::Mismatch).
    #[doc(hidden)]
    pub fn mismatch(&self, fault: &str) -> Error {
        let message = format!("cannot read {:?}: {fault}", self.path());
        Error::new(ErrorKind::Mismatch, message)
    }

    /// Notes that this process takes the names `taken`, and returns those of `left_over` that no
    /// process takes. It involves the others only in a restore by the whole job, and only if
    /// something is left over.
    #[doc(hidden)]
    pub fn left_by_all<'n, N: AsRef<str>>(
        &self,
        taken: impl Iterator<Item = &'n str>,
        mut left_over: Vec<N>,
    ) -> Result<Vec<N>> {
        let Some(job) = &self.job else {
            return Ok(left_over);
        };
        job.taken.lock().extend(taken.map(fingerprint));
        if !left_over.is_empty() {
            let Decision::Pool = job.report(Report::Pool)? else {
                return Err(job.give_up());
            };
            let all = job.pool()?;
            left_over.retain(|name| !all.contains(&fingerprint(name.as_ref())));
        }
        Ok(left_over)
    }
}

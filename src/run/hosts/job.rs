//! The hosts of a job, as one of its processes sees them.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::placement::Host;
use crate::cluster::collective::Collective;
use crate::cluster::exchange::{Answer, Link, Peers};
use crate::cluster::group::Group;
use crate::error::Result;
use crate::run::directory::Directory;
use crate::run::rounds::RoundQueue;
use crate::runtime::{PAGE_BYTES, Runtime};
use crate::store::{Access, ChangeToken, Location};

/// One process's part in a run that has a directory on each host.
pub struct Hosts {
    pub(super) directory: Directory,
    pub(super) runtime: Arc<Runtime>,
    pub(super) group: Arc<Group>,
    /// The transport, if there is more than one host.
    pub(super) link: Option<Arc<Link>>,
    /// The job's hosts, in the order of their first processes.
    pub all: Vec<Host>,
    /// The position of this process's host.
    pub(super) own: usize,
    pub(super) peer_copies: usize,
    /// For each host, the hosts that copy the files that it writes.
    pub(super) peers_of_each: Vec<Vec<usize>>,
    /// The attempt, the path and the token of each of this host's files that has failed its
    /// checksum. It is kept until a good copy replaces it, as most of it may still be of use.
    pub(super) damaged: Mutex<HashSet<(String, String, ChangeToken)>>,
    /// Whether the last repair has begun, and has not succeeded.
    pub(super) is_repair_unfinished: AtomicBool,
    /// The repairs and the announcements of prunes, which run in the background.
    pub upkeep: Arc<RoundQueue>,
}

impl Hosts {
    /// Whether this process looks after its host's directory.
    pub(super) fn is_keeper(&self) -> bool {
        self.all[self.own].processes[0] == self.group.process.index()
    }

    /// What messages call each host: its machine, and its first process if that is not enough.
    pub(super) fn names(&self) -> Vec<String> {
        let machines = HashSet::<_>::from_iter(self.all.iter().map(|host| &host.name));
        let name_of = |host: &Host| match machines.len() == self.all.len() {
            true => host.name.clone(),
            false => format!("{} (process {})", host.name, host.processes[0]),
        };
        self.all.iter().map(name_of).collect()
    }

    /// Runs `work` if this process is its host's keeper. [`of_keepers`] sorts out such reports.
    pub(super) fn as_keeper<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.is_keeper().then(work).transpose()
    }

    /// Runs `body` in every process, while each lets the others read its host's files. `body` gets
    /// `None` if the job has only one host.
    pub(super) fn exchange<T>(
        &self,
        collective: &Collective,
        body: impl FnOnce(Option<&Arc<Peers>>) -> Result<T>,
    ) -> Result<T> {
        let answer = |key: &str, range: Range<usize>, buffer: &mut [u8]| {
            read_range(self.directory.location(), key, range, buffer)
        };
        self.exchange_with(collective, &answer, body)
    }

    /// Like [`exchange`](Self::exchange), but `answer` says what the others can read.
    pub(super) fn exchange_with<T>(
        &self,
        collective: &Collective,
        answer: &Answer<'_>,
        body: impl FnOnce(Option<&Arc<Peers>>) -> Result<T>,
    ) -> Result<T> {
        let Some(link) = &self.link else {
            return body(None);
        };
        link.connect(collective)??;
        link.exchange(collective, answer, |peers| body(Some(peers)))
    }

    /// Has every host adopt the ledger of process 0, if this job has changed that.
    pub fn announce(&self, collective: &Collective) -> Result<()> {
        let directory = &self.directory;
        let announcement = collective.decide((), |_| {
            (directory.has_own_ledger()?)
                .then(|| directory.announcement())
                .transpose()
        })?;
        let Some(announcement) = announcement else {
            return Ok(());
        };
        self.as_keeper(|| directory.adopt(&announcement))?;
        collective.barrier()
    }

    /// Deletes the files of what has left this host's ledger.
    pub fn sweep(&self) -> Result<()> {
        let sweep = || (self.directory.sweep()).and(self.directory.frozen().sweep());
        self.as_keeper(sweep).map(drop)
    }
}

/// The reports of the keepers, which are in the order of their hosts.
pub(super) fn of_keepers<T>(reports: Vec<Option<T>>) -> Vec<T> {
    reports.into_iter().flatten().collect()
}

/// Answers a request for a range of a file below `top`.
pub(super) fn read_range(
    top: &Location,
    key: &str,
    range: Range<usize>,
    buffer: &mut [u8],
) -> Result<()> {
    let len_bytes = range.len().next_multiple_of(PAGE_BYTES);
    let access = match range.start.is_multiple_of(PAGE_BYTES) {
        true => Access::Pages { len_bytes },
        false => Access::Any,
    };
    let file = top.open(key, access)?;
    file.read_needed(range.start, &mut buffer[..len_bytes], range.len())
}

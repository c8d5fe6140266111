//! The ledger, which says what a run holds if each host has a directory of its own.
//!
//! No rename can commit a step on many hosts at once. So in such a run a step counts only while the
//! ledger lists it. Process 0 alone changes the ledger, on its own host, and then *announces* it. Each
//! other host *adopts* it, and removes what it no longer lists. A new job goes on from the latest
//! version that any of its hosts has. `docs/design.md` says why that loses no step.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::marker::{MARKER_FILE, Marker, taken_over};
use super::removal_log::Removal;
use super::uncommit::SUPERSEDED;
use super::{Directory, parse_step};
use crate::error::{Error, ErrorKind, Result};
use crate::format::inventory::{INVENTORY_FILE, Inventory};
use crate::format::json;
use crate::format::manifest::{FROZEN_DIR, Lineage};
use crate::store::siblings::SiblingKind;
use crate::store::{Access, Location, Lock, dirs, ids};

/// The subdirectory that has the ledger. Its lock is held while the ledger changes.
pub const HOST_DIR: &str = "shardpoint-host";
const LEDGER_FILE: &str = "ledger.json";
/// How many checkpoints that were set aside the ledger remembers.
const MAX_SET_ASIDE: usize = 100;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    /// The number of the job that made the last change. A later job has a higher one.
    pub generation: u64,
    /// How many changes all jobs have made.
    pub sequence: u64,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub version: Version,
    /// Which job made which changes, by their sequence numbers.
    lineage: Lineage,
    /// The attempt of each step and each frozen checkpoint, by its path in the run.
    pub checkpoints: BTreeMap<String, String>,
    /// The attempts that have left the run, but whose files are kept.
    set_aside: Vec<String>,
    /// The first names of the hosts that saved last, for messages.
    pub hosts: String,
}

/// What one host has in its ledger's file.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostRecord {
    /// A random id of the directory, which tells it from a new one on a host of the same name.
    pub id: String,
    /// The highest generation of any job that has opened the directory.
    pub highest_generation: u64,
    pub ledger: Ledger,
}

/// All that a host needs in order to hold process 0 of the next job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Announcement {
    pub ledger: Ledger,
    pub marker: Option<Marker>,
    removals: Vec<Removal>,
}

impl Ledger {
    /// Whether this ledger was made from `earlier` by some changes.
    fn follows(&self, earlier: &Self) -> bool {
        earlier.lineage.is_empty()
            || (self.lineage).agrees_at(&earlier.lineage, earlier.version.sequence)
    }

    /// Takes a checkpoint out, and notes whether its files are to be kept.
    pub fn remove(&mut self, key: &str, keeps_files: bool) {
        let attempt = self.checkpoints.remove(key);
        self.set_aside.extend(attempt.filter(|_| keeps_files));
        let excess = self.set_aside.len().saturating_sub(MAX_SET_ASIDE);
        self.set_aside.drain(..excess);
    }
}

/// The error for a change that only process 0 of a job with a directory on each host may make.
fn not_the_leader() -> Error {
    let message = "the directory is one host's part of a run that lies on several; only a job that \
                   opens it with `per_host` can change it, and only through its process 0";
    Error::new(ErrorKind::Misuse, message)
}

impl Directory {
    /// The run's own directory, even if this is that of its frozen arrays.
    fn run_location(&self) -> Location {
        match self.is_frozen {
            true => self.location.parent(),
            false => self.location.clone(),
        }
    }

    pub fn host_dir(&self) -> Location {
        self.run_location().child(HOST_DIR)
    }

    /// The path in the run of this directory's checkpoint with this number.
    pub fn key_of(&self, number: u64) -> String {
        match self.is_frozen {
            true => format!("{FROZEN_DIR}/{number}"),
            false => number.to_string(),
        }
    }

    /// The directory and the number of the checkpoint with this path in the run.
    fn locate(&self, key: &str) -> Result<(Self, u64)> {
        let frozen = key
            .strip_prefix(FROZEN_DIR)
            .and_then(|rest| rest.strip_prefix('/'));
        let number = parse_step(frozen.unwrap_or(key));
        let number = number.ok_or_else(|| Error::damaged(format!("the ledger lists {key:?}")))?;
        Ok((
            frozen.map_or_else(|| self.clone(), |_| self.frozen()),
            number,
        ))
    }

    /// Returns `None` unless the directory is one host's part of a run.
    pub fn host_record(&self) -> Result<Option<HostRecord>> {
        if !self.location.capabilities().has_rename {
            return Ok(None);
        }
        json::read_sealed(&self.host_dir(), LEDGER_FILE).map_err(|error| error.in_dir(HOST_DIR))
    }

    fn required_record(&self) -> Result<HostRecord> {
        let removed = || Error::damaged("the file was removed while the run was open");
        (self.host_record()?).ok_or_else(|| removed().with_key(LEDGER_FILE).in_dir(HOST_DIR))
    }

    pub fn ledger(&self) -> Result<Ledger> {
        Ok(self.required_record()?.ledger)
    }

    /// The numbers of this directory's checkpoints that the ledger lists, if there is a ledger.
    pub(super) fn listed(&self) -> Result<Option<Vec<u64>>> {
        let prefix = self.key_of(0);
        let number = |key: &String| parse_step(key.strip_prefix(prefix.strip_suffix('0')?)?);
        let numbers = |own: HostRecord| own.ledger.checkpoints.keys().filter_map(number).collect();
        Ok(self.host_record()?.map(numbers))
    }

    fn lock_ledger(&self) -> Result<Lock> {
        dirs::lock(self.store(), &self.host_dir().path)
    }

    fn write_record(&self, record: &HostRecord) -> Result<()> {
        json::write_sealed(&self.host_dir(), LEDGER_FILE, record)
    }

    /// Notes that a job of this `generation` has opened the directory, so that any later job which
    /// shares a host with it gets a higher one. A damaged ledger is replaced by an empty one.
    pub fn note_generation(&self, generation: u64, id: &str) -> Result<()> {
        let _lock = self.lock_ledger()?;
        let record = match self.host_record() {
            Err(error) if error.kind() == ErrorKind::Damaged => None,
            read => read?,
        };
        let mut record = record.unwrap_or_else(|| HostRecord {
            id: id.to_owned(),
            highest_generation: 0,
            ledger: Ledger::default(),
        });
        record.highest_generation = record.highest_generation.max(generation);
        self.write_record(&record)?;
        self.sync()?;
        dirs::sync_ancestors(self.store(), self.path(), |_| true)
    }

    /// Lets this process change the ledger. Only process 0 calls it.
    pub fn lead(&self, generation: u64) {
        self.generation.get_or_init(|| generation);
    }

    /// Fails if the directory has a ledger, and this process may not change it.
    pub fn check_may_change(&self) -> Result<()> {
        match self.generation.get().is_none() && self.host_record()?.is_some() {
            true => Err(not_the_leader()),
            false => Ok(()),
        }
    }

    /// Whether this job has changed the ledger, and no later one has.
    pub fn has_own_ledger(&self) -> Result<bool> {
        Ok(self.generation.get() == Some(&self.ledger()?.version.generation))
    }

    /// Durably makes the next version of the ledger, unless a later job has changed it.
    pub fn change_ledger(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let &generation = self.generation.get().ok_or_else(not_the_leader)?;
        let _lock = self.lock_ledger()?;
        let mut record = self.required_record()?;
        let ledger = &mut record.ledger;
        if ledger.version.generation > generation {
            return Err(taken_over());
        }
        let sequence = ledger.version.sequence + 1;
        if ledger.version.generation < generation {
            ledger.lineage = ledger.lineage.clone().with_branch(sequence, ids::random()?);
        }
        ledger.version = Version {
            generation,
            sequence,
        };
        change(ledger);
        self.write_record(&record)
    }

    /// Takes a checkpoint out of the ledger, if there is one, before its directory is moved.
    pub(super) fn unlist(&self, number: u64, keeps_files: bool) -> Result<()> {
        match self.host_record()? {
            Some(_) => self.change_ledger(|own| own.remove(&self.key_of(number), keeps_files)),
            None => Ok(()),
        }
    }

    pub fn announcement(&self) -> Result<Announcement> {
        Ok(Announcement {
            ledger: self.ledger()?,
            marker: self.marker()?,
            removals: self.removals()?,
        })
    }

    /// Durably takes over the announced state of the run, unless this host has a later version. It
    /// fails if a later job has changed this host's ledger. What the ledger no longer lists is left
    /// for a [sweep](Self::sweep).
    pub fn adopt(&self, announcement: &Announcement) -> Result<()> {
        let _lock = self.lock_ledger()?;
        self.adopt_locked(announcement)
    }

    fn adopt_locked(&self, announcement: &Announcement) -> Result<()> {
        let mut record = self.required_record()?;
        let new = &announcement.ledger;
        if record.ledger.version.generation > new.version.generation {
            return Err(taken_over());
        }
        if record.ledger.version > new.version || record.ledger == *new {
            return Ok(());
        }
        let differs = |own: Result<serde_json::Value>, new| own.ok() != Some(new);
        if let Some(marker) = &announcement.marker
            && differs(
                self.marker().and_then(json::to_value),
                json::to_value(marker)?,
            )
        {
            self.write_json(MARKER_FILE, marker)?;
            self.sync()?;
        }
        let removals = &announcement.removals;
        if differs(
            self.removals().and_then(json::to_value),
            json::to_value(removals)?,
        ) {
            self.write_removals(removals)?;
        }
        let old = std::mem::replace(&mut record.ledger, new.clone());
        // What is to be kept must be out of the way first, or a later job would clear it.
        let is_dropped =
            |(key, attempt): &(&String, &String)| new.checkpoints.get(*key) != Some(attempt);
        let (kept, unwanted): (Vec<_>, _) = (old.checkpoints.iter().filter(is_dropped))
            .partition(|(_, attempt)| !new.follows(&old) || new.set_aside.contains(attempt));
        for (key, _) in kept {
            let (directory, number) = self.locate(key)?;
            let aside = directory.move_aside(number, SUPERSEDED)?;
            log::warn!(
                "the run has gone on without {key:?}, whose files here are kept as {aside:?}"
            );
        }
        self.write_record(&record)?;
        unwanted.into_iter().try_for_each(|(key, _)| {
            let (directory, number) = self.locate(key)?;
            directory.move_to_trash(number)
        })
    }

    /// Adopts the `announcement` of a save, and clears what earlier saves have left without
    /// committing it. `attempt` is the directory of the save itself, if it has one yet.
    pub fn clear_for_save(
        &self,
        announcement: &Announcement,
        attempt: Option<&std::path::Path>,
    ) -> Result<()> {
        let _lock = self.lock_ledger()?;
        self.adopt_locked(announcement)?;
        for directory in [self, &self.frozen()] {
            let listed = directory.listed()?.unwrap_or_default();
            for (number, _) in directory.numbered()? {
                let inventory = directory
                    .child(number)
                    .open_if_exists(INVENTORY_FILE, Access::Any);
                if !listed.contains(&number) && inventory?.is_some() {
                    directory.move_to_trash(number)?;
                }
            }
            for (number, path, kind) in directory.leftovers()? {
                if kind == SiblingKind::Attempt && Some(&*path) != attempt {
                    directory.retire_one(number, &path)?;
                }
            }
        }
        Ok(())
    }

    /// Makes sure that a listed checkpoint has a directory here, into which its files can come.
    pub fn make_room_for(&self, key: &str, attempt: &str) -> Result<()> {
        let (directory, number) = self.locate(key)?;
        let location = directory.child(number);
        match Inventory::read(&location) {
            Ok(Some(own)) if own.attempt == attempt => return Ok(()),
            // A save that never committed has left it, and the run has saved this number since.
            Ok(Some(_)) => directory.move_to_trash(number)?,
            Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
            _ => {}
        }
        dirs::create_below(self.store(), self.path(), &location.path)
            .map_err(|cause| Error::io_at("write in", &location.path, cause))?;
        Inventory::placeholder(attempt).write(&location)?;
        directory.sync().and_then(|()| self.sync())
    }

    /// Removes the directory of an `attempt` that the ledger does not list.
    pub fn discard(&self, key: &str, attempt: &str) -> Result<()> {
        let (directory, number) = self.locate(key)?;
        let lock = self.lock_ledger()?;
        let inventory = Inventory::read(&directory.child(number))?;
        if inventory.is_some_and(|own| own.attempt == attempt) {
            directory.move_to_trash(number)?;
        }
        drop(lock);
        directory.sweep()
    }
}

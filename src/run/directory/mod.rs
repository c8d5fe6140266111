//! One tier of a run: a directory that holds steps, on a disk or in an object store.
//!
//! This file lists the steps and has the directory's lock. The other files add methods to
//! [`Directory`]:
//!
//! - `bucket` does without renames, in an object store.
//! - `completeness` checks that a step has all its files.
//! - `author` tells which steps the run itself wrote. The run removes no others.
//! - `foreign_names` finds the steps that another tool has named in its own way.
//! - `pytorch` passes over the steps of PyTorch's that are not whole.
//! - `uncommit` removes steps and unfinished attempts, in two phases.
//! - `frozen` finds and removes the checkpoints of frozen arrays, which lie in a subdirectory.
//! - `marker` reads and writes the file that names the run and the job that may write in it.
//! - `removal_log` reads and writes the list of rewinds and deletes.
//! - `ledger` lists the checkpoints of a run that has a directory on each host.

pub mod author;
mod bucket;
pub mod completeness;
mod foreign_names;
pub mod frozen;
pub mod ledger;
pub mod marker;
mod pytorch;
pub mod removal_log;
pub mod uncommit;

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind as IoKind;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::bucket::InPlaceSteps;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{FROZEN_DIR, Manifest};
use crate::format::names::METADATA_FILE;
use crate::format::{json, orbax};
use crate::import::pytorch_steps;
use crate::store::{
    Access, ChangeToken, DirEntry, EntryKind, Location, Lock, RetryPolicy, Store, dirs, has_entry,
    if_exists, parallel,
};

/// How often a listing is tried if it finds only steps that are gone or unfinished.
const MAX_LISTINGS: usize = 4;

/// The directory of a run's tier, or that of its frozen arrays. Clones share one cache.
#[derive(Clone)]
pub struct Directory {
    location: Location,
    cache: Arc<DirectoryCache>,
    /// Whether this is the directory of the frozen arrays.
    is_frozen: bool,
    /// The generation of this job, if this process may change the run's [`ledger`].
    generation: Arc<OnceLock<u64>>,
}

/// What earlier reads of a directory have found.
#[derive(Default)]
pub struct DirectoryCache {
    /// In a bucket, the steps that were committed when they were last looked at.
    pub committed: Mutex<HashSet<u64>>,
    /// The fingerprints of the file listings that were found to be a complete checkpoint.
    pub complete: Arc<Mutex<HashSet<u64>>>,
    /// The attempts of which no host of the job has some file.
    incomplete_attempts: Arc<Mutex<HashSet<String>>>,
    /// Whether a ledger has said which steps there are.
    has_ledger: AtomicBool,
    /// The names of the steps that another tool has not named by their plain number.
    names: Mutex<BTreeMap<u64, String>>,
    /// The steps of PyTorch's that were found not to be whole.
    passed_over: Mutex<BTreeMap<u64, pytorch::PassedOver>>,
    /// Whether the log has said that the directory holds a checkpoint that is no step.
    has_warned: AtomicBool,
}

/// An entry of a directory that is named like a step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepEntry {
    pub step: u64,
    /// Whether the entry is a symbolic link, or has another tool's name. The run may read such a
    /// step, but never removes it.
    pub is_link: bool,
}

/// Parses the name of a step. Only the plain spelling of a number counts, so that no two names are
/// one step.
pub fn parse_step(name: &str) -> Option<u64> {
    name.parse()
        .ok()
        .filter(|step: &u64| step.to_string() == name)
}

impl Directory {
    pub fn new(location: Location) -> Self {
        Self {
            location,
            cache: Arc::default(),
            is_frozen: false,
            generation: Arc::default(),
        }
    }

    /// The same directory and cache, with requests that are tried no longer than `limit` allows.
    pub fn with_retry_limit(&self, limit: RetryPolicy) -> Self {
        Self {
            location: self.location.with_retry_limit(limit),
            ..self.clone()
        }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn path(&self) -> &Path {
        &self.location.path
    }

    pub fn store(&self) -> &dyn Store {
        &*self.location.store
    }

    /// The directory of the frozen checkpoints, which are listed and removed in the same way as
    /// steps.
    pub fn frozen(&self) -> Self {
        let cache = DirectoryCache {
            complete: self.cache.complete.clone(),
            incomplete_attempts: self.cache.incomplete_attempts.clone(),
            ..DirectoryCache::default()
        };
        Self {
            location: self.child(FROZEN_DIR),
            cache: Arc::new(cache),
            is_frozen: true,
            generation: self.generation.clone(),
        }
    }

    /// Makes the directory, unless it is there.
    pub fn create(&self) -> Result<()> {
        dirs::create_below(self.store(), Path::new("/"), self.path())
            .map_err(|cause| Error::io_at("write in", self.path(), cause))
    }

    pub fn child(&self, name: impl ToString) -> Location {
        self.location.child(name.to_string())
    }

    fn in_bucket(&self) -> Option<InPlaceSteps<'_>> {
        Some(InPlaceSteps {
            directory: self,
            store: self.location.store.commit_records()?,
        })
    }

    /// Lists the directory. One that does not exist is empty.
    pub fn entries(&self) -> Result<Vec<DirEntry>> {
        let entries = match self.store().list(self.path()) {
            Err(cause) if cause.kind() == IoKind::NotFound => Vec::new(),
            entries => entries.map_err(|cause| Error::io("list it", cause))?,
        };
        // Without this check, a job that is given the path of a step would start from nothing.
        if has_entry(&entries, METADATA_FILE) {
            return Err(Error::invalid(
                "it is one checkpoint or Zarr node, and a run is the directory that holds its \
                 steps",
            ));
        }
        Ok(entries)
    }

    /// The entries that are named by a plain number, newest first, and whether each is a link.
    pub fn numbered(&self) -> Result<Vec<(u64, bool)>> {
        let entries = numbered_among(&self.entries()?).into_iter();
        Ok(entries.map(|entry| (entry.step, entry.is_link)).collect())
    }

    /// The entries that are named like a step, by a plain number or otherwise, newest first.
    fn candidates(&self) -> Result<Vec<StepEntry>> {
        let entries = self.entries()?;
        if (self.is_frozen || has_entry(&entries, ledger::HOST_DIR))
            && let Some(mut listed) = self.listed()?
        {
            self.cache.has_ledger.store(true, Ordering::Relaxed);
            listed.sort_unstable_by(|a, b| b.cmp(a));
            let is_link = false;
            return Ok(listed
                .into_iter()
                .map(|step| StepEntry { step, is_link })
                .collect());
        }
        let mut steps = numbered_among(&entries);
        let is_listed = |step: u64| {
            steps
                .binary_search_by(|other| step.cmp(&other.step))
                .is_ok()
        };
        let names = self.foreign_names(&entries, is_listed)?;
        steps.extend(names.keys().map(|&step| StepEntry {
            step,
            is_link: true,
        }));
        steps.sort_unstable_by(|a, b| b.cmp(a));
        *self.cache.names.lock() = names;
        Ok(steps)
    }

    /// The name of a step's directory, as of the last listing.
    pub fn name_of(&self, step: u64) -> String {
        let name = self.cache.names.lock().get(&step).cloned();
        name.unwrap_or_else(|| step.to_string())
    }

    /// Notes the name under which a step was found, perhaps by another process.
    pub fn note_name(&self, step: u64, name: &str) {
        let mut names = self.cache.names.lock();
        match parse_step(name) {
            Some(_) => names.remove(&step),
            None => names.insert(step, name.to_owned()),
        };
    }

    /// Whether the directory has this step. Afterwards [`name_of`](Self::name_of) knows its name.
    pub fn find(&self, step: u64) -> Result<bool> {
        if let Some(listed) = self.listed()? {
            return Ok(listed.contains(&step));
        }
        // A reader may lack the right to list a bucket.
        if self.change_token(step).is_some() {
            self.note_name(step, &step.to_string());
            return self.is_step(StepEntry {
                step,
                is_link: false,
            });
        }
        let found = self
            .candidates()?
            .into_iter()
            .find(|entry| entry.step == step);
        found.map_or(Ok(false), |entry| self.is_step(entry))
    }

    /// The committed steps, newest first. They are checked lazily, as the iterator advances. A
    /// damaged step is listed too, so that no job silently resumes from an earlier one.
    pub fn newest_first(&self) -> Result<impl Iterator<Item = Result<StepEntry>>> {
        Ok(self.steps_among(self.candidates()?))
    }

    /// Filters `candidates` down to the committed steps.
    fn steps_among(&self, candidates: Vec<StepEntry>) -> impl Iterator<Item = Result<StepEntry>> {
        // Most callers want only the newest step, so the first two are checked one at a time.
        let (first, rest) = candidates.split_at(candidates.len().min(2));
        let concurrency = self.location.capabilities().concurrency;
        let batches = first.chunks(1).chain(rest.chunks(concurrency));
        let batches = Vec::from_iter(batches.map(<[_]>::to_vec));
        batches.into_iter().flat_map(|batch| {
            match parallel::map(batch, |entry| Ok(self.is_step(entry)?.then_some(entry))) {
                Ok(steps) => Vec::from_iter(steps.into_iter().flatten().map(Ok)),
                Err(error) => vec![Err(error)],
            }
        })
    }

    pub fn newest(&self) -> Result<Option<u64>> {
        let newest = self.newest_first()?.next().transpose()?;
        Ok(newest.map(|entry| entry.step))
    }

    /// Whether an entry is a committed step. A dangling link counts as one, which is damaged.
    fn is_step(&self, StepEntry { step, is_link }: StepEntry) -> Result<bool> {
        if self.cache.has_ledger.load(Ordering::Relaxed) {
            return Ok(true);
        }
        if let Some(bucket) = self.in_bucket()
            && let Some(is_step) = bucket.is_step(step)?
        {
            return Ok(is_step);
        }
        let name = self.name_of(step);
        let location = self.child(&name);
        match self.store().list(&location.path) {
            Ok(entries) if pytorch_steps::has_own_files(&entries) => {
                self.is_whole_pytorch_step(step, &location, &entries)
            }
            Ok(entries) => Ok(!entries.is_empty() && !orbax::is_unfinished(&location, &entries)),
            Err(cause) if cause.kind() == IoKind::NotFound => {
                Ok(is_link && parse_step(&name).is_some())
            }
            Err(cause) => Err(Error::io_at("list", &location.path, cause)),
        }
    }

    /// The steps, oldest first. It fails if there are none, and a job must not start from nothing.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let steps = self.list_steps()?;
        if steps.is_empty() {
            self.check_may_start_afresh()?;
        }
        Ok(steps)
    }

    fn list_steps(&self) -> Result<Vec<u64>> {
        let mut steps = Vec::new();
        // A running job may prune every step of a listing before the steps are checked. Its run
        // must not seem empty because of that.
        for _ in 0..MAX_LISTINGS {
            let candidates = self.candidates()?;
            let is_empty = candidates.is_empty();
            let found = self.steps_among(candidates).map(|entry| Ok(entry?.step));
            steps = found.collect::<Result<_>>()?;
            if is_empty || !steps.is_empty() {
                break;
            }
        }
        steps.reverse();
        Ok(steps)
    }

    /// Whether a job has begun to save here, or the directory holds a step that is a checkpoint.
    pub fn is_run(&self) -> Result<bool> {
        let is_checkpoint = |&step: &u64| {
            parse_step(&self.name_of(step)).is_none()
                || self.is_pytorch_step(step)
                || Manifest::read(&self.child(step)).is_ok()
        };
        Ok(self.has_marker()?
            || orbax::newest_step(&self.location, &self.entries()?)?.is_some()
            || self.list_steps()?.iter().any(is_checkpoint))
    }

    /// Locks the directory. The lock is held while steps are chosen and uncommitted, so that a
    /// prune and a rewind cannot each count on a step that the other removes.
    pub fn lock(&self) -> Result<Lock> {
        let lock = dirs::lock(self.store(), self.path())?;
        if matches!(lock, Lock::Unavailable) && self.location.capabilities().has_rename {
            static LOGGED: Once = Once::new();
            LOGGED.call_once(|| {
                log::warn!(
                    "the file system has no locks: do not prune a run from outside while it is \
                     rewound"
                );
            });
        }
        Ok(lock)
    }

    pub fn sync(&self) -> Result<()> {
        let synced = self.store().sync(self.path());
        synced.map_err(|cause| Error::io_at("sync", self.path(), cause))
    }

    /// A value that changes whenever the step's manifest does.
    pub fn change_token(&self, step: u64) -> Option<ChangeToken> {
        let manifest = self.child(step).open_if_exists(METADATA_FILE, Access::Any);
        Some(manifest.ok()??.change_token())
    }

    /// Reads one of the run's own files. `advice` says what to do if it is damaged.
    fn read_json<T: DeserializeOwned>(&self, name: &str, advice: &str) -> Result<Option<T>> {
        let read = json::read_foreign(&self.location, name)
            .and_then(|value| value.map(json::from_value).transpose());
        read.map_err(|error| match error.kind() {
            ErrorKind::Damaged => error.with_key(name).advise(advice),
            _ => error,
        })
    }

    /// Replaces one of the run's own files atomically. The caller holds the directory's lock.
    fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let Location { store, path, .. } = &self.location;
        let bytes = json::print(&json::to_value(value)?)?;
        let draft = path.join(format!(".{name}"));
        let cannot_write = |cause| Error::io_at("write in", path, cause);
        if self.location.capabilities().has_rename {
            // A job that was killed may have left its draft.
            if_exists(store.remove_file(&draft)).map_err(cannot_write)?;
        }
        store
            .replace(&path.join(name), &draft, &bytes, true)
            .map_err(cannot_write)
    }
}

/// The directories and links among `entries` that are named by a plain number, newest first.
fn numbered_among(entries: &[DirEntry]) -> Vec<StepEntry> {
    let directories = entries.iter().filter(|entry| entry.kind != EntryKind::File);
    let mut steps = Vec::from_iter(directories.filter_map(|entry| {
        let step = parse_step(entry.name.to_str()?)?;
        let is_link = entry.kind != EntryKind::Dir;
        Some(StepEntry { step, is_link })
    }));
    steps.sort_unstable_by(|a, b| b.cmp(a));
    steps
}

/// Turns the error for a missing or damaged manifest into `None`.
pub fn if_intact(read: Result<Manifest>) -> Result<Option<Manifest>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged) => Ok(None),
        read => read.map(Some),
    }
}

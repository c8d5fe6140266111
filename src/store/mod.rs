//! The only code that touches storage.
//!
//! [`Store`] is the seam: a tree of directories and create-only files, which are written through a
//! [`Writer`] and read through a [`Reader`]. Every step that durability depends on is an operation
//! of its own, so that a test can fail it or forget it. Callers hold a [`Location`], which is a
//! store and a path in it, and they get one from [`stores::StoreRegistry`]. They never ask which
//! kind of store they have: they read its [`Capabilities`], or call an operation that every store
//! answers.
//!
//! | module | implements `Store` on |
//! |---|---|
//! | [`local`] | A disk or a network file system. |
//! | [`memory`] | This process's memory. |
//! | [`object`] | A bucket. `services` sends its requests to S3 or GCS. |
//! | [`ocdbt`] | The keys of an OCDBT database, which lies in another store. It is read-only. |
//! | [`throttle`] | Another store, with a limit on concurrent operations. |
//!
//! A save writes through an [`Attempt`], which it gets from [`Store::claim`] or [`Store::join`].
//! A store that can rename writes the attempt in a directory [`siblings`] the path. A bucket writes
//! it in place, and keeps [`CommitRecords`] to tell which paths hold a checkpoint. In the packed
//! layouts, [`pack`] gathers an attempt's chunks in a few data files, and a [`PackIndex`] later
//! tells a reader where each chunk lies. Several processes can also write one [`shared_file`]. An
//! attempt that overwrites a checkpoint removes the files that it has [`superseded`]. Other hosts
//! copy the data files while those are still [`growing`].
//!
//! [`copy`], [`dirs`] and [`parallel`] are helpers that work with any store.

pub mod address;
pub mod attempt;
pub mod capabilities;
pub mod commit_records;
pub mod copy;
pub mod dirs;
mod file;
pub mod growing;
pub mod ids;
pub mod local;
mod location;
pub mod memory;
mod object;
pub mod ocdbt;
pub mod pack;
pub mod pack_index;
pub mod parallel;
mod retry;
#[cfg(feature = "object-stores")]
mod services;
pub mod shared_file;
pub mod siblings;
pub mod stores;
pub mod superseded;
pub mod throttle;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Result;
use crate::runtime::failure::FailureSlot;
use attempt::{Attempt, Participant};
use capabilities::Capabilities;
use commit_records::CommitRecords;
use pack_index::{NoIndex, PackIndex};
use siblings::rename::RenameAttempt;

pub use file::{
    Access, BytesReader, ChangeToken, Condition, ObjectVersion, Reader, Writer, check_read_length,
    if_exists, read_error,
};
pub use location::Location;
pub use retry::RetryPolicy;

/// The file that makes a directory a checkpoint.
pub const MANIFEST_FILE: &str = "zarr.json";
/// The file that makes a directory a run.
pub const RUN_FILE: &str = "shardpoint-run.json";
/// The [identity](Store::identity) of a store whose paths other code can open.
pub const DISK: &str = "disk";

/// A tree of directories and create-only files.
///
/// Nothing is durable until it is synced: a file's bytes by a sync of the file, and its name by a
/// sync of its directory. The methods' defaults suit a file system.
pub trait Store: Send + Sync {
    /// The canonical form of `path`, which stays right if the working directory changes.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>>;

    /// Makes a directory. This fails if the directory exists or its parent does not.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;

    /// Makes a file. This fails if the file exists or its directory does not.
    fn create(&self, file: &Path, access: Access) -> io::Result<Box<dyn Writer>>;

    /// Like [`create`](Self::create), but it replaces whatever meets the condition. A file system
    /// cannot do this.
    fn create_if(&self, _file: &Path, _: Access, _: Condition) -> io::Result<Box<dyn Writer>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Opens a file that some process has just made, to write ranges of it. Only a file system can.
    fn reopen(&self, _file: &Path, _: Access) -> io::Result<Box<dyn Writer>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn open(&self, file: &Path, access: Access) -> io::Result<Box<dyn Reader>>;

    /// Opens a file that should have `len_bytes`, which may spare a request. If the file is missing
    /// or has another length, the error may come only with a read.
    fn open_with_len(&self, file: &Path, len_bytes: usize) -> io::Result<Box<dyn Reader>> {
        self.open(file, Access::Pages { len_bytes })
    }

    /// Opens a file to read ranges of it, which may spare a request. Its length may then be given as
    /// `usize::MAX`, and only a read tells whether the file is missing or short.
    fn open_unmeasured(&self, file: &Path) -> io::Result<Box<dyn Reader>> {
        self.open(file, Access::Any)
    }

    /// Syncs a directory, or a file that other code wrote.
    fn sync(&self, path: &Path) -> io::Result<()>;

    /// Moves a file or a directory in one step. A file can replace a file, and a directory can
    /// replace only an empty directory.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Writes a small file in one step, and replaces any file that is there. The bytes may first go
    /// to the path `draft`, which no other writer may use.
    fn replace(&self, file: &Path, draft: &Path, bytes: &[u8], is_synced: bool) -> io::Result<()> {
        let writer = self.create(draft, Access::Any)?;
        let written = writer
            .finish(0, bytes)
            .and_then(|()| if is_synced { writer.sync() } else { Ok(()) });
        // Close the file before the rename. NFS sends the bytes only then, and other hosts must not
        // find the file empty.
        drop(writer);
        let renamed = written.and_then(|()| self.rename(draft, file));
        renamed.inspect_err(|_| drop(self.remove_file(draft)))
    }

    fn remove_file(&self, file: &Path) -> io::Result<()>;

    fn remove_tree(&self, dir: &Path) -> io::Result<()>;

    /// Removes a directory. This fails unless the directory is empty.
    fn remove_dir(&self, dir: &Path) -> io::Result<()>;

    /// Drops what is cached about `dir`, so that the next lookup sees other hosts' changes.
    fn refresh(&self, _dir: &Path) {}

    /// Tries to lock a directory. The lock lasts until its guard is dropped or the process ends.
    fn try_lock(&self, dir: &Path) -> io::Result<Lock>;

    /// Gives the directory `to` the mode and group of `from`, where the store has such things.
    fn copy_permissions(&self, _from: &Path, _to: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Whether `dir` is on another file system than its parent, so that no rename can replace it.
    fn is_mount_point(&self, dir: &Path) -> io::Result<bool>;

    /// A name for the storage behind this store. In two stores with the same identity, equal paths
    /// are the same file.
    fn identity(&self) -> &str;

    /// What this store can do, and how it is used best.
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities::FILE_SYSTEM
    }

    /// Whether every write fails.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Whether `path` names a whole bucket, so that no other path can lie beside it.
    fn is_whole_bucket(&self, _path: &Path) -> bool {
        false
    }

    /// Starts an attempt at `target`. Callers use [`attempt::claim`].
    fn claim(&self, target: &Location, participant: &Participant) -> Result<Box<dyn Attempt>> {
        Ok(Box::new(RenameAttempt::claim(target, participant)?))
    }

    /// Takes part in the attempt `id` at `target`. Callers use [`attempt::join`].
    fn join(
        &self,
        target: &Location,
        id: &str,
        participant: &Participant,
    ) -> Result<Box<dyn Attempt>> {
        Ok(Box::new(RenameAttempt::join(target, id, participant)?))
    }

    /// The records that tell checkpoints from unfinished saves, if the store writes both in place.
    fn commit_records(&self) -> Option<&dyn CommitRecords> {
        None
    }

    /// The index of the files that are packed into larger data files. Most stores have none of
    /// those, and an empty index.
    fn pack_index(&self) -> &dyn PackIndex {
        &NoIndex
    }

    /// Lists every file below `dir` with its version, or returns `None` if the store keeps no
    /// versions.
    fn list_versions(&self, _dir: &Path) -> io::Result<Option<Vec<(String, ObjectVersion)>>> {
        Ok(None)
    }

    /// Aborts unfinished uploads whose paths begin with `prefix`. `is_dead` gets the rest of each
    /// path, and chooses which to abort.
    fn abort_uploads(&self, _prefix: &Path, _is_dead: &dyn Fn(&str) -> bool) -> io::Result<()> {
        Ok(())
    }

    /// The same store, which tries no request for longer than `limit` allows and is cancelled by
    /// nothing. A store that never retries returns `None`.
    fn with_retry_limit(&self, _limit: RetryPolicy) -> Option<Arc<dyn Store>> {
        None
    }

    /// The same store, which starts no further try of a request once `failure` is set. A store that
    /// never retries returns `None`.
    fn cancelled_by(&self, _failure: &Arc<FailureSlot>) -> Option<Arc<dyn Store>> {
        None
    }
}

/// One name in the listing of a directory.
#[derive(Clone)]
pub struct DirEntry {
    pub name: OsString,
    pub kind: EntryKind,
}

/// Whether a listing has an entry of this name.
pub fn has_entry(entries: &[DirEntry], name: &str) -> bool {
    entries.iter().any(|entry| entry.name == name)
}

#[derive(Clone, Copy, PartialEq)]
pub enum EntryKind {
    File,
    Dir,
    /// A link, a FIFO or the like.
    Other,
}

/// The outcome of [`Store::try_lock`].
pub enum Lock {
    /// The caller has the lock, until it drops this guard.
    Held(Box<dyn Send + Sync>),
    /// Another holder has the lock.
    Busy,
    /// The store has no locks.
    Unavailable,
}

#[cfg(test)]
mod contract;

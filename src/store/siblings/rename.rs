//! An attempt in a store that can rename. It writes in a directory beside the checkpoint's path,
//! and one rename publishes that directory. `docs/design.md` says why this is safe.

use std::io::{self, ErrorKind as IoKind};
use std::path::{Path, PathBuf};

use super::mounts::FuseMount;
use super::overwrite::Overwrite;
use super::{RENDEZVOUS_SUFFIX, SiblingPaths, TRASH_SUFFIX};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::PAGE_BYTES;
use crate::store::attempt::{Attempt, MAX_CLAIM_TRIES, Participant, attempt_error};
use crate::store::shared_file::{FileRanges, RangeWriter, SharedFile};
use crate::store::{
    Access, EntryKind, Location, Lock, Store, Writer, attempt, dirs, ids, if_exists,
};

pub struct RenameAttempt {
    target: Location,
    siblings: SiblingPaths,
    id: String,
    /// The directory that the attempt writes in.
    dir: PathBuf,
    /// The leader's lock on `dir`, which tells other attempts that this one is alive.
    lock: Option<Lock>,
    overwrites: bool,
}

impl RenameAttempt {
    /// The caller must still [give it an id](Self::set_id).
    fn new(target: &Location, participant: &Participant) -> Result<Self> {
        Ok(Self {
            siblings: SiblingPaths::of(target)?,
            target: target.clone(),
            id: String::new(),
            dir: PathBuf::new(),
            lock: None,
            overwrites: participant.overwrites,
        })
    }

    fn set_id(&mut self, id: String) {
        self.dir = self.siblings.with_suffix(&id);
        self.id = id;
    }

    /// Takes part in an attempt that another process has claimed.
    pub fn join(target: &Location, id: &str, participant: &Participant) -> Result<Self> {
        let mut attempt = Self::new(target, participant)?;
        attempt.set_id(id.to_owned());
        dirs::refresh_above(&*target.store, &attempt.dir);
        target.store.list(&attempt.dir).map_err(|cause| {
            Error::io_at("reach", &attempt.dir, cause)
                .advise("process 0 made it, and all must see the same file system unless a run has `per_host`")
        })?;
        Ok(attempt)
    }

    /// Checks that the path is free, and makes a directory to write in.
    pub fn claim(target: &Location, participant: &Participant) -> Result<Self> {
        let mut attempt = Self::new(target, participant)?;
        let parent = &attempt.siblings.parent.clone();
        let cannot_write = |cause| Error::io_at("write in", parent, cause);
        dirs::create_below(&*target.store, Path::new("/"), parent).map_err(cannot_write)?;
        attempt.check_free()?;
        let fuse = FuseMount::of(&target.parent());
        fuse.iter().try_for_each(FuseMount::check_driver)?;
        for _ in 0..MAX_CLAIM_TRIES {
            attempt.set_id(ids::random()?);
            let store = &attempt.target.store;
            let dir = &attempt.dir;
            store.create_dir(dir).map_err(cannot_write)?;
            // Until the directory is locked, another save may take it for a dead attempt's and
            // remove it. The listing shows whether that has happened.
            let locked = store
                .try_lock(dir)
                .and_then(|lock| store.list(dir).map(|_| lock));
            match locked {
                Ok(Lock::Busy) => {}
                Ok(lock) => {
                    attempt.lock = Some(lock);
                    if fuse.is_some()
                        && let Err(refusal) = FuseMount::try_rename(&attempt.location())
                    {
                        return Err(attempt.abandon(refusal));
                    }
                    // A file's permissions would not suit a directory.
                    let list_target = || store.list(&target.path);
                    let is_file = attempt.overwrites
                        && list_target().is_err_and(|cause| cause.kind() == IoKind::NotADirectory);
                    if is_file {
                        return Ok(attempt);
                    }
                    // The user may have made the empty directory at the target private, and the
                    // checkpoint that replaces it should be so too.
                    return match store.copy_permissions(&target.path, dir) {
                        Err(cause) if cause.kind() != IoKind::NotFound => {
                            Err(attempt
                                .abandon(Error::io("keep the directory's permissions", cause)))
                        }
                        _ => Ok(attempt),
                    };
                }
                Err(cause) if cause.kind() == IoKind::NotFound => {}
                Err(cause) => return Err(attempt.abandon(Error::io_at("lock", dir, cause))),
            }
        }
        Err(attempt::contested())
    }

    /// Removes the sibling directories of other attempts and rounds for which `should_remove` is
    /// true. That gets a directory's suffix, and the outcome of trying to lock it.
    fn remove_others(&self, should_remove: impl Fn(&str, &Lock) -> bool) {
        let store = &self.target.store;
        // A callback may have moved the parent.
        let entries = if_exists(store.list(&self.siblings.parent));
        let entries = entries
            .map(Option::unwrap_or_default)
            .unwrap_or_else(|cause| {
                log::warn!(
                    "cannot look for dead attempts in {:?}: {cause}",
                    self.siblings.parent
                );
                Vec::new()
            });
        for entry in entries {
            let id = entry
                .name
                .to_str()
                .and_then(|name| name.strip_prefix(&self.siblings.prefix));
            let id = id.map(|id| id.trim_end_matches(TRASH_SUFFIX));
            if let Some(id) = id
                && (ids::is_id(id) || id == RENDEZVOUS_SUFFIX)
                && id != self.id
                && entry.kind == EntryKind::Dir
            {
                let dir = self.siblings.parent.join(&entry.name);
                let lock = store.try_lock(&dir).unwrap_or(Lock::Unavailable);
                if should_remove(id, &lock) {
                    log::info!("removing the remains of another attempt, {dir:?}");
                    self.remove(&dir);
                }
            }
        }
    }

    /// Removes `dir`. It renames the directory first, so that a half-removed attempt can never be
    /// published. A failure costs only space, which the next save to the path frees.
    fn remove(&self, dir: &Path) {
        let store = &self.target.store;
        let result = match move_to_trash(&**store, dir) {
            Ok(trash) => store.remove_tree(&trash),
            // A full disk may have no room for the new name. The leader can do without the rename,
            // because no other process publishes its attempt.
            Err(_) if dir == self.dir && self.lock.is_some() => store.remove_tree(dir),
            Err(cause) => Err(cause),
        };
        if let Err(cause) = result
            && cause.kind() != IoKind::NotFound
        {
            log::warn!("cannot remove {dir:?}: {cause}");
        }
    }

    /// Publishes the attempt at a path that holds a file or other files. `refusal` is the error of
    /// the rename that would have published it at a free path.
    fn overwrite(&self, refusal: io::Error) -> Result<()> {
        let overwrite = Overwrite {
            target: &self.target,
            dir: &self.dir,
            id: &self.id,
        };
        let published = match refusal.kind() {
            IoKind::NotADirectory => overwrite.replace_file(),
            IoKind::DirectoryNotEmpty | IoKind::AlreadyExists => {
                overwrite.replace_checkpoint(|| self.stop_rivals())
            }
            _ => Err(attempt_error("publish the checkpoint", refusal)),
        };
        self.remove(&self.dir);
        published
    }

    /// Makes sure that no other attempt that has begun at the path is ever published.
    fn stop_rivals(&self) -> Result<()> {
        let store = &self.target.store;
        let parent = &self.siblings.parent;
        store.refresh(parent);
        let entries = (store.list(parent)).map_err(|cause| Error::io_at("list", parent, cause))?;
        for entry in entries {
            let id =
                (entry.name.to_str()).and_then(|name| name.strip_prefix(&self.siblings.prefix));
            if id.is_some_and(|id| ids::is_id(id) && id != self.id) {
                let dir = parent.join(&entry.name);
                if_exists(move_to_trash(&**store, &dir))
                    .map_err(|cause| Error::io_at("stop the other save in", &dir, cause))?;
            }
        }
        Ok(())
    }

    /// Fails unless the target is absent, or is an empty directory that a rename can replace, or may
    /// be overwritten.
    fn check_free(&self) -> Result<()> {
        let Location { store, path } = &self.target;
        let cannot_look = |cause| Error::io_at("look at", path, cause);
        store.refresh(&self.siblings.parent);
        let holds = match store.list(path) {
            Ok(entries) if !entries.is_empty() && !self.overwrites => "a checkpoint or other files",
            Ok(_)
                if store
                    .resolve(Path::new("."))
                    .is_ok_and(|here| here == *path) =>
            {
                return Err(Error::invalid(
                    "the path is the working directory, which publishing would replace; save to a \
                     directory inside it",
                ));
            }
            Ok(_) if store.is_mount_point(path).map_err(cannot_look)? => {
                let message = "the path is a mount point; save to a directory inside it";
                return Err(Error::invalid(message));
            }
            Ok(_) => return Ok(()),
            Err(cause) if cause.kind() == IoKind::NotFound => return Ok(()),
            Err(cause) if cause.kind() == IoKind::NotADirectory => {
                let parent = &self.siblings.parent;
                store
                    .list(parent)
                    .map_err(|cause| Error::io_at("write in", parent, cause))?;
                if self.overwrites {
                    return Ok(());
                }
                "a file"
            }
            Err(cause) => return Err(cannot_look(cause)),
        };
        Err(attempt::occupied(holds))
    }
}

impl Attempt for RenameAttempt {
    fn id(&self) -> &str {
        &self.id
    }

    fn location(&self) -> Location {
        Location {
            store: self.target.store.clone(),
            path: self.dir.clone(),
        }
    }

    /// Makes the directory `key` and its ancestors, but never the attempt's own: an attempt that
    /// was removed must fail, not go on with half its files.
    fn create_dirs(&self, key: &str) -> Result<()> {
        dirs::create_below(&*self.target.store, &self.dir, &self.dir.join(key))
            .map_err(|cause| attempt_error("create the directory", cause).with_key(key))
    }

    fn create(&self, key: &str, access: Access) -> Result<Box<dyn Writer>> {
        let created = self.target.store.create(&self.dir.join(key), access);
        created.map_err(|cause| attempt_error("create it", cause).with_key(key))
    }

    fn create_shared(&self, key: &str, len_bytes: usize) -> Result<SharedFile> {
        drop(self.create(key, Access::Pages { len_bytes })?);
        Ok(SharedFile {
            key: key.to_owned(),
            len_bytes,
            unit_bytes: PAGE_BYTES,
            upload: None,
        })
    }

    fn open_shared(&self, file: &SharedFile) -> Result<Box<dyn RangeWriter>> {
        let len_bytes = file.len_bytes;
        let store = &self.target.store;
        store.refresh(&self.dir);
        let opened = store.reopen(&self.dir.join(&file.key), Access::Pages { len_bytes });
        let opened = opened.map_err(|cause| attempt_error("open it", cause).with_key(&file.key))?;
        Ok(Box::new(FileRanges::new(opened, len_bytes)))
    }

    fn sync(&self, key: &str) -> Result<()> {
        let synced = self.target.store.sync(&self.dir.join(key));
        synced.map_err(|cause| attempt_error("sync it", cause).with_key(key))
    }

    fn publish(&self) -> Result<()> {
        let store = &self.target.store;
        match store.rename(&self.dir, &self.target.path) {
            Ok(()) => self.sync_name(),
            Err(refusal) if self.overwrites => self.overwrite(refusal),
            Err(cause) => Err(self.abandon(attempt_error("publish the checkpoint", cause))),
        }
    }

    fn sync_name(&self) -> Result<()> {
        let overwritten = self.overwrites.then_some(&self.target.path);
        let mut dirs = overwritten.into_iter().chain([&self.siblings.parent]);
        dirs.try_for_each(|dir| {
            let synced = self.target.store.sync(dir);
            synced.map_err(|cause| attempt::not_durable(Error::io_at("sync", dir, cause)))
        })
    }

    /// Removes all other attempts, alive or not, because none of them can succeed any more. A later
    /// save can follow an overwrite, so that keeps the running attempts and the rendezvous directory.
    fn remove_other_attempts(&self) {
        self.remove_others(|id, lock| {
            !self.overwrites || (id != RENDEZVOUS_SUFFIX && !matches!(lock, Lock::Busy))
        });
    }

    fn abandon(&self, reason: Error) -> Error {
        self.remove(&self.dir);
        // A rival that wins removes this attempt, which then fails at whatever it was doing. The
        // error to report in that case is that the path is occupied.
        let may_be_rival = attempt::may_be_rival(&reason);
        match self.check_free() {
            Err(occupied) if may_be_rival && occupied.kind() == ErrorKind::Occupied => occupied,
            _ => reason,
        }
    }

    fn withdraw(&self, reason: Error) -> (Error, bool) {
        let reason = self.abandon(reason);
        let left = self.target.store.list(&self.dir);
        (
            reason,
            left.is_err_and(|cause| cause.kind() == IoKind::NotFound),
        )
    }

    /// Frees the space of earlier attempts at this path whose process has died. Only this host's
    /// attempts are removed, because a shared file system may keep each host's locks apart.
    fn remove_dead_attempts(&self) {
        self.remove_others(|id, lock| {
            ids::is_same_host(id, &self.id) && matches!(lock, Lock::Held(_))
        });
    }

    fn sync_ancestors(&self) -> Result<()> {
        dirs::sync_ancestors(&*self.target.store, &self.siblings.parent, |_| true)
    }
}

/// Gives `dir` a name that marks it as trash, unless it has one, and returns the new path.
fn move_to_trash(store: &dyn Store, dir: &Path) -> io::Result<PathBuf> {
    let mut trash = dir.as_os_str().to_owned();
    if !trash.as_encoded_bytes().ends_with(TRASH_SUFFIX.as_bytes()) {
        trash.push(TRASH_SUFFIX);
        store.rename(dir, trash.as_ref())?;
    }
    Ok(trash.into())
}

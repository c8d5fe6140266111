//! Making directories, and making their names durable.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::Store;
use crate::error::{Error, Result};

/// Makes `dir`, and its missing ancestors below `top`.
pub fn create_below(store: &dyn Store, top: &Path, dir: &Path) -> io::Result<()> {
    let create = || match store.create_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    };
    match (create(), dir.parent()) {
        (Err(cause), Some(parent)) if cause.kind() == ErrorKind::NotFound && parent != top => {
            create_below(store, top, parent)?;
            create()
        }
        (result, _) => result,
    }
}

/// Syncs the directories above `dir`, up to the top of their file system or the first that
/// `is_new` refuses. Any of them may have just been made: by this save, by one that failed, or by
/// the job's script.
pub fn sync_ancestors(store: &dyn Store, dir: &Path, is_new: impl Fn(&Path) -> bool) -> Result<()> {
    for (child, dir) in dir.ancestors().zip(dir.ancestors().skip(1)) {
        let synced = match store.is_mount_point(child) {
            Ok(false) if is_new(dir) => store.sync(dir),
            Ok(_) => break,
            Err(cause) => Err(cause),
        };
        match synced {
            // A directory that cannot be read is not one that this job made.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => break,
            result => result.map_err(|cause| Error::io_at("sync", dir, cause))?,
        }
    }
    Ok(())
}

//! The hidden directories beside a checkpoint's path, and their names.
//!
//! Each is named `.NAME.shardpoint-HASH-SUFFIX`. `NAME` is the start of the checkpoint's name, and
//! `HASH` is a hash of all of it. The suffix gives the directory's [`SiblingKind`]:
//!
//! | suffix | contents |
//! |---|---|
//! | An attempt's id | The files of an unfinished save, which [`rename`] writes and publishes. |
//! | `meeting` | The messages that the processes of a job exchange about the path. |
//! | Either, then `.removing` | Trash: files that are being removed. |
//!
//! [`mounts`] refuses the file systems on which a rename cannot publish a checkpoint.
//! [`overwrite`] publishes an attempt at a path that is not free.

pub mod mounts;
mod overwrite;
pub(super) mod rename;

use std::path::PathBuf;

use super::{Location, ids};
use crate::error::{Error, Result};
use mounts::FuseMount;

const MARK: &str = ".shardpoint-";
const RENDEZVOUS_SUFFIX: &str = "meeting";
const TRASH_SUFFIX: &str = ".removing";
/// How many characters of the checkpoint's name a sibling's name repeats.
const MAX_NAME_CHARS: usize = 40;

/// Builds the paths of the directories beside one checkpoint.
struct SiblingPaths {
    parent: PathBuf,
    /// All of each sibling's name but for the suffix.
    prefix: String,
}

impl SiblingPaths {
    fn of(target: &Location) -> Result<Self> {
        let (Some(parent), Some(name)) = (target.path.parent(), target.path.file_name()) else {
            return Err(Error::invalid("the path does not end in a name"));
        };
        let readable = String::from_iter(name.to_string_lossy().chars().take(MAX_NAME_CHARS));
        let hash = crc_fast::crc32_iscsi(name.as_encoded_bytes());
        Ok(Self {
            parent: parent.to_owned(),
            prefix: format!(".{readable}{MARK}{hash:08x}-"),
        })
    }

    fn with_suffix(&self, suffix: &str) -> PathBuf {
        self.parent.join(format!("{}{suffix}", self.prefix))
    }
}

/// An unused path beside `target`. Renaming a directory to it marks that directory for removal, and
/// nothing takes it for a checkpoint afterwards.
pub fn trash_path(target: &Location) -> Result<PathBuf> {
    if let Some(fuse) = FuseMount::of(&target.parent()) {
        fuse.check_driver()?;
    }
    Ok(SiblingPaths::of(target)?.with_suffix(&(ids::random()? + TRASH_SUFFIX)))
}

/// The directory in which the attempt `id` at `target` writes.
pub fn attempt_path(target: &Location, id: &str) -> Result<PathBuf> {
    Ok(SiblingPaths::of(target)?.with_suffix(id))
}

/// The directory in which the processes of a job exchange messages about `target`.
pub fn rendezvous_dir(target: &Location) -> Result<Location> {
    if target.store.is_whole_bucket(&target.path) {
        return Err(Error::invalid(
            "the processes of a job meet beside the path, so it cannot be a whole bucket",
        ));
    }
    Ok(Location {
        store: target.store.clone(),
        path: SiblingPaths::of(target)?.with_suffix(RENDEZVOUS_SUFFIX),
    })
}

/// What a directory beside a checkpoint is for.
#[derive(Clone, Copy, PartialEq)]
pub enum SiblingKind {
    Attempt,
    Rendezvous,
    Trash,
}

/// Parses the name of a sibling directory. Returns the start of its checkpoint's name and its
/// purpose, or `None` for any other name.
pub fn parse_name(name: &str) -> Option<(&str, SiblingKind)> {
    let (target, rest) = name.strip_prefix('.')?.rsplit_once(MARK)?;
    let purpose = match rest.split_once('-')?.1.trim_end_matches(TRASH_SUFFIX) {
        id if id != RENDEZVOUS_SUFFIX && !ids::is_id(id) => return None,
        _ if name.ends_with(TRASH_SUFFIX) => SiblingKind::Trash,
        RENDEZVOUS_SUFFIX => SiblingKind::Rendezvous,
        _ => SiblingKind::Attempt,
    };
    Some((target, purpose))
}

//! How a save commits when each host has a directory of its own.

use std::sync::Arc;

use super::committer::CommitContext;
use crate::cluster::collective::Collective;
use crate::error::{Error, Result};
use crate::store::Location;
use crate::store::attempt::Attempt;
use crate::store::growing::GrowingFiles;

/// Takes the place of the one rename that publishes a save in a shared directory. Each save has one.
///
/// Each host has an attempt of the same id, with the files of its own processes. `target` is the
/// path of the save on this host.
///
/// | when | the leader calls | each follower calls |
/// |---|---|---|
/// | Before it claims the path | [`begin`](Self::begin) | |
/// | The processes meet | | [`join`](Self::join) |
/// | Before the first write | [`free_space`](Self::free_space) | |
/// | The writes are under way | [`start_copies`](Self::start_copies) | `start_copies` |
/// | Every file and the manifest are written | [`commit`](Self::commit) | `commit` |
/// | After a failure | [`abandon`](Self::abandon) | `abandon` |
pub trait Replicator: Send + Sync {
    /// Clears what failed saves have left on this host, and returns a text for the followers.
    fn begin(&self) -> Result<String>;

    /// Does the same on a follower's host, and makes the directory of the attempt `id` there.
    fn join(&self, target: &Location, id: &str, announcement: &str) -> Result<()>;

    /// Deletes the files of what `begin` has cleared.
    fn free_space(&self);

    /// Starts to copy the data files to the peers, if those of every process can be followed while
    /// they grow. The copies go on in the background until `commit` or `abandon`. If the caller's
    /// arrays are free, the writes may go at the pace of the copies.
    fn start_copies(
        &self,
        collective: Collective,
        target: &Location,
        attempt: &dyn Attempt,
        growing: Option<Arc<GrowingFiles>>,
        is_caller_free: bool,
    ) -> Result<()>;

    /// Syncs each host's files and copies them to its peers, and then records the checkpoint on every host.
    fn commit(
        &self,
        collective: &Collective,
        target: &Location,
        attempt: &dyn Attempt,
        context: &CommitContext<'_>,
    ) -> Result<()>;

    /// Removes what the attempt has on this host unless it may be committed, and returns the error
    /// to report.
    fn abandon(&self, target: &Location, attempt: &dyn Attempt, reason: Error) -> Error;
}

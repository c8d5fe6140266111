//! The write pipeline: it takes snapshots of arrays, encodes and writes them within the budget, and
//! commits. It knows no format. A format plans the save, and implements
//! [`StorageWriter`](storage_writer::StorageWriter) for where the bytes go and
//! [`Committer`](committer::Committer) for how they become visible.
//!
//! A save passes through these parts in order:
//!
//! 1. The [queue] waits for the previous save, and has the format build an
//!    [`ActiveSave`](active_save::ActiveSave), which holds an [`ArrayPlan`](array_plan::ArrayPlan)
//!    for each array.
//! 2. The [rendezvous] meets the job's other processes on a thread of its own, and
//!    [compares](compare) their values. No byte is written until they agree, and have the same
//!    [plan](shared_plan).
//! 3. Meanwhile the [dispatcher](dispatch) cuts each chunk into [pieces](piece), or gathers small
//!    chunks into [bundles](bundle). It takes a lease for each and spawns its task.
//! 4. The copy pool fills each piece from its array, after which the caller returns. The I/O pool
//!    passes the pieces to the `StorageWriter`, in [lanes] where their order matters, and leaves
//!    finished files in the [sync queue](sync_queue).
//! 5. The [commit] thread joins the writes, syncs the files, drives the `Committer` and runs the
//!    callbacks. Then it records the outcome in the save's [status], where the caller's [handle]
//!    finds it. Where each host has a directory of its own, [replication] ends the commit.

pub mod active_save;
pub mod array_plan;
mod bundle;
mod commit;
pub mod committer;
pub mod compare;
pub mod dispatch;
pub mod handle;
mod lanes;
pub mod options;
mod piece;
pub mod queue;
pub mod rendezvous;
pub mod replication;
pub mod shared_plan;
mod source_tracker;
pub mod status;
pub mod storage_writer;
pub mod sync_queue;

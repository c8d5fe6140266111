//! The state of one save, which its dispatcher, its pieces and its commit share.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::array_plan::{ArrayPlan, planned_bytes};
use super::compare::differences::{Differences, Ownership};
use super::compare::digests::Digester;
use super::compare::late_digests::LateDigests;
use super::compare::replicas::{ReplicaCheck, ReplicaTable};
use super::lanes::Lanes;
use super::status::SaveStatus;
use super::storage_writer::StorageWriter;
use super::sync_queue::SyncQueue;
use crate::cluster::round::Round;
use crate::error::Result;
use crate::runtime::Runtime;
use crate::runtime::memory::{Footprint, OperationBudget, scratch_bytes};

const STALL_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// What a save has before its format has planned it.
pub struct PendingSave {
    pub status: Arc<SaveStatus>,
    pub budget: OperationBudget,
    /// The save's round, in which the format may agree on a plan with the other processes.
    pub round: Arc<Round>,
}

/// A save that is planned. An array is named by its position in `arrays`.
pub struct ActiveSave<W> {
    pub status: Arc<SaveStatus>,
    pub budget: OperationBudget,
    pub arrays: Arc<[ArrayPlan]>,
    pub is_plan_reused: bool,
    pub writer: W,
    /// The files that are written and still need a sync.
    pub sync_queue: SyncQueue,
    pub lanes: Lanes,
    /// The ownership of each array. It is empty if the processes write all of them jointly.
    pub ownership: Arc<[Ownership]>,
    /// Whether this process skips each compared array that an earlier process has too.
    pub is_follower: bool,
    /// The values that differ by process. They are set at the rendezvous, before any write.
    pub differences: OnceLock<Differences>,
    /// How each joint array's replicas are compared. If it is empty, each array's form decides.
    pub replica_checks: Arc<[ReplicaCheck]>,
    /// The sums that the leader has compared so far.
    pub replica_table: Mutex<ReplicaTable>,
    pub late_digests: LateDigests,
    /// What an error tells the user to do about a joint array that differs by process.
    pub advice_on_replicas: &'static str,
    /// Whether the caller has handed the save to the commit thread.
    pub is_handed_over: AtomicBool,
}

impl<W: StorageWriter> ActiveSave<W> {
    /// Creates a save whose arrays are all written jointly. At most `lanes` chunks take their
    /// pieces in order at once.
    pub fn new(pending: PendingSave, arrays: Arc<[ArrayPlan]>, writer: W, lanes: usize) -> Self {
        (pending.status.bytes_total).store(planned_bytes(&arrays), Ordering::Relaxed);
        Self {
            sync_queue: SyncQueue::new(pending.status.failure.clone()),
            status: pending.status,
            budget: pending.budget,
            arrays,
            is_plan_reused: false,
            writer,
            lanes: Lanes::new(lanes),
            ownership: Arc::default(),
            is_follower: false,
            differences: OnceLock::new(),
            replica_checks: Arc::default(),
            replica_table: Mutex::default(),
            late_digests: LateDigests::default(),
            is_handed_over: AtomicBool::new(false),
            advice_on_replicas: "a spec names one array for all processes, so shard it over them, \
                                 or give all the same values",
        }
    }

    /// The positions of the arrays with this ownership.
    pub fn positions_of(&self, ownership: Ownership) -> Range<usize> {
        if self.ownership.is_empty() && ownership == Ownership::Joint {
            return 0..self.arrays.len();
        }
        let start = self.ownership.partition_point(|&own| own < ownership);
        start..self.ownership.partition_point(|&own| own <= ownership)
    }

    pub fn names_of(&self, ownership: Ownership) -> impl Iterator<Item = String> {
        let plans = self.arrays[self.positions_of(ownership)].iter();
        plans.map(|plan| plan.name.clone())
    }

    /// Records what differs by process, and so which arrays this process writes.
    pub fn record_differences(&self, mut differences: Differences) {
        (differences.own.arrays).extend(self.names_of(Ownership::PerProcess));
        self.differences.get_or_init(|| differences);
        let skipped = self.positions_of(Ownership::Compared);
        let skipped = skipped.filter(|&array| self.is_skipped(array));
        let bytes = skipped.map(|array| planned_bytes(&self.arrays[array..=array]));
        (self.status.bytes_total).fetch_sub(bytes.sum(), Ordering::Relaxed);
    }

    /// Whether this process leaves an array unwritten because an earlier one has the same. The
    /// answer is known once the write gate is open.
    pub fn is_skipped(&self, array: usize) -> bool {
        let is_same = |found: &Differences| !found.has_array(&self.arrays[array].name);
        self.is_follower
            && self.ownership.get(array) == Some(&Ownership::Compared)
            && self.differences.get().is_some_and(is_same)
    }

    /// Waits until other work no longer slows the caller down: its snapshot has ended, or is held
    /// up by the store anyway.
    pub fn wait_for_spare_time(&self) -> Result<()> {
        while !self.is_handed_over.load(Ordering::Relaxed) && self.budget.waited().is_zero() {
            self.status.failure.check()?;
            std::thread::sleep(STALL_POLL_INTERVAL);
        }
        Ok(())
    }

    pub fn digester<'j>(&'j self, runtime: &'j Runtime) -> Digester<'j> {
        Digester {
            runtime,
            budget: &self.budget,
            failure: &self.status.failure,
            before_wait: &|| (),
        }
    }

    /// The memory that a piece needs. A piece that is no plain copy also needs scratch memory.
    pub fn footprint(&self, array: usize, is_plain: bool, piece_bytes: usize) -> Footprint {
        let mut footprint = self.writer.footprint(array, piece_bytes);
        if !is_plain {
            footprint.staging_bytes += scratch_bytes(piece_bytes);
        }
        footprint
    }

    /// Fails unless the budget has room for a piece of every array.
    pub fn check_budget(&self) -> Result<()> {
        (0..self.arrays.len()).try_for_each(|array| self.piece_bytes(array).map(drop))
    }

    /// The size of an array's pieces. It fails if the budget has no room for one.
    pub fn piece_bytes(&self, array: usize) -> Result<usize> {
        let plan = &self.arrays[array];
        let is_plain = plan.chunks.iter().all(|chunk| plan.is_plain(chunk));
        let footprint = |bytes| self.footprint(array, is_plain, bytes);
        self.budget
            .piece_bytes(self.writer.unit_bytes(array), footprint)
    }
}

//! Starts the save of a checkpoint: plans it, claims its path, and hands it to the write pipeline.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::plan::PlanCache;
use super::state::State;
use super::writer::{Admit, CheckpointWriter, FolderWriter, PathClaim};
use crate::error::Result;
use crate::format::layout::Layout;
use crate::store::stores;
use crate::store::stores::StoreRegistry;
use crate::write::active_save::{ActiveSave, PendingSave};
use crate::write::array_plan::ArrayPlan;
use crate::write::committer::Committer;
use crate::write::compare::differences::{Ownership, REPLICA_ADVICE};
use crate::write::compare::late_digests::LateDigests;
use crate::write::dispatch::CopyMode;
use crate::write::handle::SaveHandle;
use crate::write::options::SaveOptions;
use crate::write::queue::{SaveInput, SaveQueue, SaveRequest};
use crate::write::storage_writer::StorageWriter;

/// The arguments of one call that saves a checkpoint.
pub struct CheckpointSave<'a> {
    pub path: &'a Path,
    pub state: &'a State<'a>,
    pub options: SaveOptions,
    pub copy_mode: CopyMode,
    pub admit: Admit,
    /// The size at which the layout `safetensors` begins another file.
    pub max_file_bytes: usize,
}

/// A layout's writer, with what it writes and the number of its lanes.
type Planned<W> = (W, Arc<[ArrayPlan]>, usize);

impl CheckpointSave<'_> {
    /// Waits for the previous save in `queue`, and returns once the state's sources are free.
    pub fn start(
        self,
        queue: &SaveQueue,
        stores: &StoreRegistry,
        plans: &Arc<PlanCache>,
    ) -> Result<SaveHandle> {
        if plans.layout() != Layout::Safetensors {
            return self.start_with(queue, stores, plans, |writer, _| {
                let writes = writer.plan.writes.clone();
                let lanes = writer.lanes();
                Ok((writer, writes, lanes))
            });
        }
        let max_file_bytes = self.max_file_bytes;
        self.start_with(queue, stores, plans, |base, pending| {
            let (writer, writes) = FolderWriter::new(base, max_file_bytes, pending)?;
            Ok((writer, writes, 0))
        })
    }

    /// `for_layout` makes the writer that the pipeline gets.
    fn start_with<W: StorageWriter + Committer>(
        self,
        queue: &SaveQueue,
        stores: &StoreRegistry,
        plans: &Arc<PlanCache>,
        for_layout: impl FnOnce(CheckpointWriter, &mut PendingSave) -> Result<Planned<W>>,
    ) -> Result<SaveHandle> {
        let Self {
            path,
            state,
            options,
            copy_mode,
            admit,
            ..
        } = self;
        let process = &plans.process;
        let arrays = state.in_save_order(process);
        let arrays = Vec::from_iter(arrays.into_iter().map(|(_, array)| array));
        let has_late_digests =
            copy_mode == CopyMode::Snapshot && process.count() > 1 && !options.checks_replicas;
        let overwrites = options.overwrites;
        let replicator = options.replicator.clone();
        let is_replicated = replicator.is_some();
        let request = SaveRequest {
            started: options
                .frozen_phase
                .map_or_else(Instant::now, |phase| phase.started),
            subject: format!("{path:?}"),
            input: SaveInput::Now(arrays.clone(), copy_mode),
            options,
            streaming_bytes: stores::capabilities_of(path).in_flight_bytes,
        };
        let prepare = |mut pending: PendingSave| {
            state.refusal.clone().map_or(Ok(()), Err)?;
            let location = stores.locate(path)?;
            let (plan, is_plan_reused) = plans.plan_for(state)?;
            let claim = Arc::new(PathClaim::new(
                location,
                plan.layout,
                process,
                admit,
                overwrites,
                replicator,
                &pending,
            ));
            // A slow store is claimed by the rendezvous thread, outside the caller's stall.
            let is_slow = claim.location.capabilities().has_high_latency;
            let prepare = || {
                if !is_slow && process.is_leader() {
                    claim.claim()?;
                }
                let plan = plans.agree(state, plan.clone(), &pending.round)?;
                let writer =
                    CheckpointWriter::new(claim.clone(), plans, state, plan.clone(), &mut pending)?;
                Ok((plan, for_layout(writer, &mut pending)?))
            };
            let (plan, (writer, writes, lanes)) =
                prepare().map_err(|refusal| claim.abandon(refusal))?;
            let mut save = ActiveSave {
                is_plan_reused,
                ownership: plan.ownership.clone(),
                replica_checks: plan.replica_checks.clone(),
                is_follower: !process.is_leader(),
                advice_on_replicas: REPLICA_ADVICE,
                ..ActiveSave::new(pending, writes, writer, lanes)
            };
            if has_late_digests {
                let joint = &arrays[save.positions_of(Ownership::Joint)];
                let checks = &plan.replica_checks;
                save.late_digests = LateDigests::new(&save.writer, &save.arrays, joint, checks);
            }
            if is_slow {
                save.check_budget()?;
            }
            Ok(save)
        };
        let meeting_place = || match is_replicated {
            true => stores
                .locate(path)
                .map(|location| location.alike_on_all_hosts()),
            false => stores.locate(path),
        };
        queue.start(request, meeting_place, prepare)
    }
}

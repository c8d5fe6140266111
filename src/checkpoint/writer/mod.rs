//! Writes one checkpoint into a hidden attempt, and publishes it in one step.
//!
//! [`CheckpointWriter`] implements both traits of the write pipeline. [`chunks`] is the side that
//! writes chunks, with [`packing`] for the layouts that put them into shared data files. [`commit`]
//! is the side that commits. It has [`array_metadata`] describe each array, and [`manifest`] write
//! the blobs, adopt the files in the [`work_dir`] and list everything. [`claim`] holds the path, and
//! [`shared_plan`] serves the rendezvous. [`written`] has the records that the two sides share.
//!
//! The layout `safetensors` has neither chunks nor a manifest, so [`folder`] writes it.

mod array_metadata;
mod chunks;
mod claim;
mod commit;
mod folder;
mod manifest;
mod packing;
mod shared_plan;
mod work_dir;
mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub use self::claim::{Admit, PathClaim};
pub use self::folder::FolderWriter;
use self::work_dir::WorkDir;
use self::written::ChunkRecord;
use super::plan::PlanCache;
use super::plan::merge::Union;
use super::plan::state_plan::StatePlan;
use super::state::{Frozen, State};
use crate::cluster::process::Process;
use crate::error::{Error, Result};
use crate::format::array_meta::ArrayLayout;
use crate::format::manifest::BlobInfo;
use crate::format::metadata::Metadata;
use crate::format::{checksum, names};
use crate::runtime::budget::ByteBudget;
use crate::store::Access;
use crate::store::attempt::Attempt;
use crate::store::capabilities::{PART_BYTES, WHOLE_OBJECT_PARTS};
use crate::store::pack::Pack;
use crate::write::active_save::PendingSave;
use crate::write::committer::CommitContext;
use crate::write::compare::differences::Differences;
use crate::write::sync_queue::UnsyncedFile;

/// A checkpoint that is being written.
pub struct CheckpointWriter {
    claim: Arc<PathClaim>,
    process: Process,
    plans: Arc<PlanCache>,
    pub(crate) plan: Arc<StatePlan>,
    /// The union of the job's arrays, once the leader has asked `plans` for it.
    union: OnceLock<Option<Arc<Union>>>,
    /// Which small values this process writes. It is set before any write, if there are others.
    differences: OnceLock<Differences>,
    /// This process's data files, or `None` if each chunk has a file of its own.
    pack: Option<Pack>,
    /// The outcome of making each array's directory. It is empty if there is a pack.
    dirs: Vec<OnceLock<Result<()>>>,
    frozen: Frozen,
    metadata: Metadata,
    offered_metrics: Metadata,
    /// This process's own metadata. When a checkpoint is copied, this holds that of every original
    /// process.
    process_metadata: Vec<Metadata>,
    blobs: BTreeMap<String, Arc<Vec<u8>>>,
    held_elsewhere: BTreeSet<String>,
    work: WorkDir,
    /// Has one unit for each compressor that the save's budget has memory for.
    compressors: Arc<ByteBudget>,
    has_removed_dead_attempts: OnceLock<()>,
    written: Mutex<Vec<ChunkRecord>>,
}

impl CheckpointWriter {
    /// Creates the writer, and sets memory aside for its compressors. It does not touch the store.
    pub fn new(
        claim: Arc<PathClaim>,
        plans: &Arc<PlanCache>,
        state: &State<'_>,
        plan: Arc<StatePlan>,
        pending: &mut PendingSave,
    ) -> Result<Self> {
        let process = &plans.process;
        let store = claim.location.capabilities();
        let process_metadata = match &state.inherited {
            None => vec![state.process_metadata.clone()],
            Some(all) if process.count() == 1 && state.process_metadata.0.is_empty() => all.clone(),
            Some(_) => {
                return Err(Error::invalid(
                    "process metadata can be copied only by a job of one process that sets none",
                ));
            }
        };
        let encodings = plan.arrays.iter().map(|array| &array.layout.encoding);
        let mut compressors = 0;
        if let Some(largest) = encodings.max_by_key(|encoding| encoding.compressor_bytes()) {
            let budget = &mut pending.budget;
            let each_bytes = match largest.compressor_bytes() {
                // A compressor's output is gathered into parts.
                bytes @ 1.. if store.writes_in_parts => bytes + PART_BYTES,
                bytes => bytes,
            };
            compressors = budget.reserve_encoders(each_bytes, store.encoder_limit());
            budget.piece_bytes(largest.unit_bytes(), |bytes| largest.write_footprint(bytes))?;
        }
        let chunk_count = plan.writes.iter().map(|array| array.chunks.len()).sum();
        let pack = packing::new_pack(&plan, process.index(), store);
        if pack.is_some() && store.writes_in_parts {
            pending.budget.allow_larger_pieces(WHOLE_OBJECT_PARTS);
        }
        Ok(Self {
            frozen: state.frozen.clone(),
            work: WorkDir::new(names::work_dir(plan.layout, process.index())),
            claim,
            plans: plans.clone(),
            union: OnceLock::new(),
            differences: OnceLock::new(),
            process: process.clone(),
            dirs: plan
                .arrays
                .iter()
                .filter(|_| pack.is_none())
                .map(|_| OnceLock::new())
                .collect(),
            pack,
            plan,
            metadata: state.metadata.clone(),
            offered_metrics: state.offered_metrics.clone(),
            process_metadata,
            blobs: state.blobs.clone(),
            held_elsewhere: state.held_elsewhere.clone(),
            compressors: ByteBudget::new(compressors),
            has_removed_dead_attempts: OnceLock::new(),
            written: Mutex::new(Vec::with_capacity(chunk_count)),
        })
    }

    /// How many chunks can take their pieces in order at once.
    pub fn lanes(&self) -> usize {
        self.compressors.limit_bytes()
    }

    pub fn attempt(&self) -> &dyn Attempt {
        self.claim.attempt()
    }

    fn layout(&self, array: usize) -> &ArrayLayout {
        &self.plan.arrays[array].layout
    }

    /// Has the leader free the space of dead attempts, once. That runs before the first write,
    /// which may need the space, but outside the caller's stall.
    fn remove_dead_attempts(&self) {
        if self.process.is_leader() {
            self.has_removed_dead_attempts.get_or_init(|| {
                self.attempt().remove_dead_attempts();
                (self.claim.replicator.iter()).for_each(|replicator| replicator.free_space());
            });
        }
    }

    fn create_dir_of(&self, array: usize) -> Result<()> {
        self.remove_dead_attempts();
        let create = || self.attempt().create_dirs(self.name_and_path(array).1);
        self.dirs[array].get_or_init(create).clone()
    }

    /// Writes a file that the manifest lists.
    fn write_listed(
        &self,
        context: &CommitContext<'_>,
        name: &str,
        path: String,
        bytes: &[u8],
    ) -> Result<BlobInfo> {
        let path = self.claim.file_prefix() + &path;
        if let Some(dir) = names::parents(&path).last() {
            self.attempt().create_dirs(dir)?;
        }
        self.write_file(context, path.clone(), bytes)?;
        Ok(BlobInfo {
            name: name.to_owned(),
            path,
            size: bytes.len(),
            checksum: checksum::crc(bytes),
        })
    }

    /// Writes a small file of the attempt, and queues it for a sync.
    fn write_file(&self, context: &CommitContext<'_>, key: String, bytes: &[u8]) -> Result<()> {
        let file = self.attempt().create(&key, Access::Any)?;
        (file.finish(0, bytes)).map_err(|cause| Error::io("write it", cause).with_key(&key))?;
        context.sync_queue.sync_later(UnsyncedFile {
            array: None,
            key,
            file: file.into(),
        })
    }
}

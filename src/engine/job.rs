//! The plan of one save, and the files that it has written so far.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::handle::Status;
use super::memory::Allowance;
use super::state::State;
use super::threads;
use crate::array::value::Array;
use crate::budget::ByteBudget;
use crate::cluster::receipt::ChunkSums;
use crate::error::{Error, Result};
use crate::format::array_meta::ArrayLayout;
use crate::format::checksum;
use crate::format::chunk_writer::ChunkWriter;
use crate::format::codec::{Codec, Compression};
use crate::format::encoding::Encoding;
use crate::format::manifest::ArrayInfo;
use crate::format::names;
use crate::plan::write::{SavePlanner, Slice};
use crate::store::attempt::Attempt;
use crate::store::{Access, Writer};

/// Syncs are cheaper late and together, but each waiting file holds a descriptor.
const MAX_UNSYNCED_FILES: u64 = 1024;

pub struct ArrayPlan {
    /// Its checksum is not known yet.
    pub info: ArrayInfo,
    pub layout: ArrayLayout,
    pub slices: Vec<Slice>,
    dir: OnceLock<Result<()>>,
}

pub struct Job {
    pub status: Arc<Status>,
    pub attempt: Attempt,
    pub allowance: Allowance,
    /// In the order of the state's arrays.
    pub arrays: Vec<ArrayPlan>,
    /// Has one unit for each compressor that the allowance has memory for.
    pub compressors: Arc<ByteBudget>,
    has_made_room: OnceLock<()>,
    pub written: Mutex<Vec<ChunkSums>>,
    unsynced: Mutex<VecDeque<Unsynced>>,
    max_unsynced: usize,
}

/// A finished file, to be synced on the descriptor that wrote it: only that one is sure to hear
/// of a write that failed late.
pub struct Unsynced {
    key: String,
    file: Box<dyn Writer>,
}

pub fn plan_arrays(state: &State<'_>, compression: Compression) -> Result<Vec<ArrayPlan>> {
    let paths = names::assign_paths(&Vec::from_iter(state.arrays.keys().map(String::as_str)));
    let mut planner = SavePlanner::default();
    let mut plan = |name: &str, array: &Array<'_>, path: String| {
        let (shape, dtype) = (array.shape(), array.dtype());
        let (slices, grid) = planner.plan(array.regions(), shape, dtype)?;
        let codec = Codec::new(compression, dtype.size())?;
        let (grid, encoding) = Encoding::choose(grid, dtype.size(), codec)?;
        if !grid.is_regular() {
            log::warn!(
                "array {name:?} has shards so uneven that it needs Zarr's rectilinear grid, which \
                 TensorStore and zarr-python do not read"
            );
        }
        if codec.is_some() && matches!(encoding, Encoding::Raw) && !shape.is_empty() {
            log::warn!("array {name:?} is not compressed: no useful size divides its shards");
        }
        Ok(ArrayPlan {
            info: ArrayInfo {
                name: name.to_owned(),
                path: path.clone(),
                shape: shape.to_vec(),
                dtype,
                sharding: array.sharding().cloned(),
                checksum: 0,
            },
            layout: ArrayLayout {
                path,
                dtype,
                grid,
                block_bytes: encoding.block_bytes(),
                encoding,
            },
            slices,
            dir: OnceLock::new(),
        })
    };
    (state.arrays.iter().zip(paths))
        .map(|((name, array), path)| plan(name, array, path).map_err(|e: Error| e.with_array(name)))
        .collect()
}

/// Sets memory aside for as many compressors as can usefully run at once, and returns that number.
/// If each piece were charged for one, a snapshot of small arrays would not fit any budget.
pub fn reserve_compressors(arrays: &[ArrayPlan], allowance: &mut Allowance) -> Result<usize> {
    let encodings = arrays.iter().map(|plan| &plan.layout.encoding);
    let Some(largest) = encodings.max_by_key(|encoding| encoding.compressor_bytes()) else {
        return Ok(0);
    };
    let each_bytes = largest.compressor_bytes();
    let affordable = (allowance.limit_bytes() / 4).checked_div(each_bytes);
    let count = affordable.map_or(0, |count| count.clamp(1, threads::cores()));
    allowance.share(count * each_bytes);
    allowance.piece_bytes(largest.unit_bytes(), |bytes| largest.write_footprint(bytes))?;
    Ok(count)
}

impl Job {
    pub fn new(
        status: Arc<Status>,
        attempt: Attempt,
        allowance: Allowance,
        arrays: Vec<ArrayPlan>,
        compressors: usize,
    ) -> Arc<Self> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Arc::new(Self {
            status,
            attempt,
            allowance,
            arrays,
            compressors: ByteBudget::new(compressors),
            has_made_room: OnceLock::new(),
            written: Mutex::default(),
            unsynced: Mutex::default(),
            max_unsynced: (descriptors / 8).min(MAX_UNSYNCED_FILES) as usize,
        })
    }

    /// A checksum of what is to be written, which all processes must agree on.
    pub fn plan_digest(&self) -> u32 {
        let mut digest = checksum::digest();
        for ArrayPlan { info, layout, .. } in &self.arrays {
            let plan = (&info.name, info.dtype, &layout.grid, &layout.encoding);
            digest.update(format!("{plan:?}").as_bytes());
        }
        digest.finalize() as u32
    }

    pub fn create_dir_of(&self, array: usize) -> Result<()> {
        // Before the first write, which may need the space, but outside the caller's stall.
        self.has_made_room
            .get_or_init(|| self.attempt.remove_dead());
        let plan = &self.arrays[array];
        let create = || self.attempt.create_dirs(&plan.layout.path);
        plan.dir.get_or_init(create).clone()
    }

    pub fn finish_chunk(&self, array: usize, chunk: usize, writer: ChunkWriter) -> Result<()> {
        let Some(written) = writer.finish()? else {
            return Ok(());
        };
        let sums = written.sums;
        self.written.lock().push(ChunkSums { array, chunk, sums });
        self.sync_later(written.key, written.file)
    }

    pub fn write_file(&self, key: String, bytes: &[u8]) -> Result<()> {
        let file = self.attempt.create(&key, Access::Any)?;
        (file.finish(0, bytes)).map_err(|cause| Error::io("write it", cause).with_key(&key))?;
        self.sync_later(key, file)
    }

    fn sync_later(&self, key: String, file: Box<dyn Writer>) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        unsynced.push_back(Unsynced { key, file });
        let is_over = unsynced.len() > self.max_unsynced;
        let oldest = unsynced.pop_front_if(|_| is_over);
        drop(unsynced);
        oldest.map_or(Ok(()), Unsynced::sync)
    }

    pub fn take_unsynced(&self) -> Vec<Unsynced> {
        std::mem::take(&mut *self.unsynced.lock()).into()
    }
}

impl Unsynced {
    pub fn sync(self) -> Result<()> {
        (self.file.sync()).map_err(|cause| Error::io("sync it", cause).with_key(&self.key))
    }
}

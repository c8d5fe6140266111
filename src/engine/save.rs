//! What `save` writes: a checkpoint, in a directory that one rename publishes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::blobs;
use super::commit::Steps;
use super::files::Unsynced;
use super::job::ArrayPlan;
use super::memory::Allowance;
use super::output::{Data, Intake, Output};
use super::state::State;
use crate::array::gather::Conversion;
use crate::array::grid::Cells;
use crate::array::value::Array;
use crate::budget::ByteBudget;
use crate::cluster::coordinator::Coordinator;
use crate::cluster::receipt::{ChunkSums, Receipt};
use crate::error::{Error, Result};
use crate::format::array_meta::ArrayLayout;
use crate::format::chunk_writer::ChunkWriter;
use crate::format::codec::{Codec, Compression};
use crate::format::encoding::{Encoding, Footprint};
use crate::format::manifest::{self, ArrayInfo, Manifest};
use crate::format::metadata::Metadata;
use crate::format::names::{self, METADATA_FILE};
use crate::format::{checksum, json};
use crate::plan::write::{ChunkWrite, SavePlanner, plan_chunks};
use crate::store::attempt::Attempt;
use crate::store::{Access, Location};

pub struct NewCheckpoint {
    pub attempt: Arc<Attempt>,
    coordinator: Arc<dyn Coordinator>,
    arrays: Vec<NewArray>,
    metadata: Metadata,
    blobs: BTreeMap<String, Arc<Vec<u8>>>,
    /// Has one unit for each compressor that the allowance has memory for.
    compressors: Arc<ByteBudget>,
    has_made_room: OnceLock<()>,
    written: Mutex<Vec<ChunkSums>>,
}

struct NewArray {
    /// Its checksum is not known yet.
    info: ArrayInfo,
    layout: ArrayLayout,
    dir: OnceLock<Result<()>>,
}

fn plan_array(
    planner: &mut SavePlanner,
    mut info: ArrayInfo,
    array: &Array<'_>,
    compression: Compression,
) -> Result<(ArrayPlan, NewArray)> {
    let (name, shape, dtype) = (info.name.clone(), array.shape(), array.dtype());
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
    let conversion = Conversion::none(shape.len(), dtype);
    let plan = ArrayPlan {
        name,
        chunks: plan_chunks(&grid, &conversion.mapping, &slices),
        slices,
        conversion,
    };
    let layout = ArrayLayout {
        path: info.path.clone(),
        dtype,
        grid,
        block_bytes: encoding.block_bytes(),
        encoding,
    };
    info.sharding = array.sharding().cloned();
    let dir = OnceLock::new();
    Ok((plan, NewArray { info, layout, dir }))
}

impl NewCheckpoint {
    /// Does everything that can be refused before a byte is written, and claims the path last.
    pub fn claim(
        location: Location,
        state: &State<'_>,
        compression: Compression,
        coordinator: Arc<dyn Coordinator>,
        allowance: &mut Allowance,
    ) -> Result<(Self, Vec<ArrayPlan>)> {
        let paths = names::assign_paths(&Vec::from_iter(state.arrays.keys().map(String::as_str)));
        let mut planner = SavePlanner::default();
        let planned = state.arrays.iter().zip(paths).map(|((name, array), path)| {
            let info = ArrayInfo::new(name, path, array.shape(), array.dtype());
            plan_array(&mut planner, info, array, compression).map_err(|e| e.with_array(name))
        });
        let (plans, arrays): (Vec<_>, Vec<NewArray>) = planned.collect::<Result<_>>()?;

        let encodings = arrays.iter().map(|array| &array.layout.encoding);
        let mut compressors = 0;
        if let Some(largest) = encodings.max_by_key(|encoding| encoding.compressor_bytes()) {
            compressors = allowance.reserve_encoders(largest.compressor_bytes());
            allowance.piece_bytes(largest.unit_bytes(), |bytes| largest.write_footprint(bytes))?;
        }
        let checkpoint = Self {
            attempt: Arc::new(Attempt::claim(location)?),
            coordinator,
            arrays,
            metadata: state.metadata.clone(),
            blobs: state.blobs.clone(),
            compressors: ByteBudget::new(compressors),
            has_made_room: OnceLock::new(),
            written: Mutex::default(),
        };
        Ok((checkpoint, plans))
    }

    /// A checksum of what is to be written, which all processes must agree on.
    fn plan_digest(&self) -> u32 {
        let mut digest = checksum::digest();
        for NewArray { info, layout, .. } in &self.arrays {
            let plan = (&info.name, info.dtype, &layout.grid, &layout.encoding);
            digest.update(format!("{plan:?}").as_bytes());
        }
        digest.finalize() as u32
    }

    fn create_dir_of(&self, array: &NewArray) -> Result<()> {
        // Before the first write, which may need the space, but outside the caller's stall.
        self.has_made_room
            .get_or_init(|| self.attempt.remove_dead());
        let create = || self.attempt.create_dirs(&array.layout.path);
        array.dir.get_or_init(create).clone()
    }

    pub fn write_file(&self, steps: &Steps<'_>, key: String, bytes: &[u8]) -> Result<()> {
        let file = self.attempt.create(&key, Access::Any)?;
        (file.finish(0, bytes)).map_err(|cause| Error::io("write it", cause).with_key(&key))?;
        steps.files.sync_later(Unsynced {
            array: None,
            key,
            file,
        })
    }

    /// Writes the `zarr.json` of every array, and of every group but the root.
    fn write_array_metadata(
        &self,
        steps: &Steps<'_>,
        mut chunks: &[ChunkSums],
    ) -> Result<Vec<ArrayInfo>> {
        let mut arrays = Vec::new();
        for (index, array) in self.arrays.iter().enumerate() {
            let own;
            (own, chunks) = chunks.split_at(chunks.partition_point(|sums| sums.array == index));
            if !own
                .iter()
                .map(|sums| sums.chunk)
                .eq(0..array.layout.grid.len())
            {
                let message = "the receipts do not list each of its chunks once";
                return Err(Error::damaged(message).with_array(&array.info.name));
            }
            arrays.push((array, own));
        }
        let infos = steps.in_parallel(arrays, |(array, chunks)| {
            let sums = Vec::from_iter(chunks.iter().flat_map(|chunk| &chunk.sums).copied());
            let (metadata, mut info) = (array.layout.to_json(&sums)?, array.info.clone());
            self.create_dir_of(array)?;
            self.write_file(
                steps,
                names::join(&info.path, METADATA_FILE),
                &json::print(&metadata)?,
            )?;
            info.checksum = json::canonical_crc(&metadata);
            Ok(info)
        })?;
        let group = manifest::plain_group()?;
        steps.in_parallel(manifest::group_paths(infos.iter()), |path| {
            self.write_file(steps, names::join(path, METADATA_FILE), &group)
        })?;
        Ok(infos)
    }
}

impl Output for NewCheckpoint {
    type Writer = ChunkWriter;
    type Prepared = Vec<ArrayInfo>;

    fn unit_bytes(&self, array: usize) -> usize {
        self.arrays[array].layout.encoding.unit_bytes()
    }

    fn footprint(&self, array: usize, piece_bytes: usize) -> Footprint {
        self.arrays[array]
            .layout
            .encoding
            .write_footprint(piece_bytes)
    }

    fn cells(&self, array: usize, chunk: usize) -> Cells {
        Cells::one(self.arrays[array].layout.grid.region(chunk))
    }

    fn begin(&self, array: usize, chunk: &ChunkWrite) -> (ChunkWriter, Intake) {
        let layout = &self.arrays[array].layout;
        let intake = match layout.encoding {
            Encoding::Raw => Intake::Anywhere,
            Encoding::Compressed { .. } => Intake::Staged,
        };
        (ChunkWriter::new(layout, chunk.chunk), intake)
    }

    fn write(
        &self,
        array: usize,
        writer: &ChunkWriter,
        bytes: Range<usize>,
        data: Data<'_>,
    ) -> Result<()> {
        self.create_dir_of(&self.arrays[array])?;
        match data {
            Data::InPlace(piece) => writer.write_raw(&self.attempt, bytes.start, piece),
            Data::Staged(staging) => writer.write(&self.attempt, bytes, staging, &self.compressors),
        }
    }

    fn finish(&self, array: usize, chunk: usize, writer: ChunkWriter) -> Result<Option<Unsynced>> {
        Ok(writer.finish()?.map(|written| {
            let (key, file, sums) = (written.key, written.file, written.sums);
            self.written.lock().push(ChunkSums { array, chunk, sums });
            Unsynced {
                array: None,
                key,
                file,
            }
        }))
    }

    fn attempt(&self) -> Option<Arc<Attempt>> {
        Some(self.attempt.clone())
    }

    fn prepare(&self, steps: &Steps<'_>) -> Result<Vec<ArrayInfo>> {
        let receipt = Receipt {
            attempt: self.attempt.id().to_owned(),
            plan_digest: self.plan_digest(),
            chunks: std::mem::take(&mut self.written.lock()),
        };
        self.write_array_metadata(steps, &receipt.gather(&*self.coordinator)?)
    }

    /// Writes the manifest last, and makes every file and every name durable.
    fn complete(&self, steps: &Steps<'_>, arrays: Vec<ArrayInfo>) -> Result<()> {
        let manifest = Manifest {
            attempt: self.attempt.id().to_owned(),
            metadata: self.metadata.clone(),
            arrays,
            blobs: blobs::write(self, steps, &self.blobs)?,
        };
        let mut dirs = BTreeSet::from([""]);
        dirs.extend(manifest::group_paths(manifest.arrays.iter()));
        dirs.extend(manifest.arrays.iter().map(ArrayInfo::path));
        dirs.extend(
            manifest
                .blobs
                .iter()
                .flat_map(|blob| names::parents(&blob.path)),
        );
        let dirs: Vec<_> = dirs.into_iter().map(str::to_owned).collect();

        self.write_file(steps, METADATA_FILE.to_owned(), &manifest.into_bytes()?)?;
        steps.sync_files()?;
        steps.in_parallel(dirs, |dir| self.attempt.sync(&dir))?;
        self.attempt.sync_ancestors()
    }

    fn publish(&self, _: &Steps<'_>) -> Result<()> {
        self.attempt.publish()
    }

    fn abandon(&self, reason: Error) -> Error {
        self.attempt.abandon(reason)
    }
}

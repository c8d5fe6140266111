//! What `serialize` writes: drafts in each array's directory, which the commit renames.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::open::{Fate, Opened};
use crate::array::grid::Cells;
use crate::array::region::Region;
use crate::engine::commit::Steps;
use crate::engine::files::Unsynced;
use crate::engine::job::ArrayPlan;
use crate::engine::output::{Data, Intake, Output};
use crate::error::{Error, Result};
use crate::format::encoding::Footprint;
use crate::format::zarr::array::ZarrArray;
use crate::format::zarr::writer::{Patch, ZarrWriter};
use crate::format::zarr::{keys, reader};
use crate::format::{json, names};
use crate::plan::write::ChunkWrite;
use crate::spec::metadata::Version;
use crate::store::attempt::{self, Attempt};
use crate::store::{Access, EntryKind, PAGE_BYTES, dirs};

const METADATA_DRAFT: &str = "metadata";

pub struct SpecArrays {
    id: String,
    arrays: Vec<SpecArray>,
}

struct SpecArray {
    name: String,
    stored: ZarrArray,
    /// `Keep` for all but the first spec of an array.
    fate: Fate,
    chunks: Vec<usize>,
    /// Whether every element of the stored array is written.
    is_whole: bool,
    /// For chunks that are written in part, if they can have earlier contents.
    patch: Option<Patch>,
    dir: OnceLock<Result<()>>,
}

impl SpecArrays {
    pub fn new(opened: Vec<Opened>, limit_bytes: usize) -> Result<(Self, Vec<ArrayPlan>)> {
        let mut places = HashSet::new();
        let split = |Opened {
                         plan,
                         array,
                         view_shape,
                         fate,
                     }| {
            let is_first =
                places.insert((array.location.store.is_local(), array.location.path.clone()));
            let view = Region::whole(view_shape);
            let array = SpecArray {
                name: plan.name.clone(),
                fate: if is_first { fate } else { Fate::Keep },
                chunks: plan.chunks.iter().map(|chunk| chunk.chunk).collect(),
                is_whole: view.len() == Region::whole(&array.shape).len(),
                patch: (fate == Fate::Keep).then(|| Patch {
                    mapping: plan.conversion.mapping.clone(),
                    view,
                    window_bytes: reader::window_bytes(limit_bytes),
                }),
                stored: array,
                dir: OnceLock::new(),
            };
            (array, plan)
        };
        let (arrays, plans) = opened.into_iter().map(split).unzip();
        let id = attempt::random_id()?;
        Ok((Self { id, arrays }, plans))
    }

    /// The most memory that a chunk which takes its pieces in order holds.
    pub fn writer_bytes(&self, plans: &[ArrayPlan]) -> usize {
        let each = self.arrays.iter().zip(plans).map(|(array, plan)| {
            let patch = plan.chunks.iter().find_map(|chunk| array.patch_for(chunk));
            match patch.is_none() && array.stored.takes_any_order() || plan.chunks.is_empty() {
                true => 0,
                false => array
                    .stored
                    .writer_bytes(patch.map(|patch| patch.window_bytes)),
            }
        });
        each.max().unwrap_or(0)
    }

    fn draft(&self, chunk: usize) -> String {
        keys::draft(&self.id, &chunk.to_string())
    }

    fn create_dir_of(&self, array: &SpecArray) -> Result<()> {
        let (store, dir) = (&array.stored.location.store, &array.stored.location.path);
        let create = || {
            (dirs::create_below(&**store, Path::new("/"), dir))
                .map_err(|cause| Error::io_at("create", dir, cause))?;
            // Their writer is dead, or is about to be overwritten. One that wrote another part of
            // the array could be alive and right.
            if array.is_whole {
                array.remove_drafts(|attempt| attempt != self.id);
            }
            Ok(())
        };
        array.dir.get_or_init(create).clone()
    }

    /// Runs `step` in parallel for each array that has this fate, or one of these.
    fn for_each(
        &self,
        steps: &Steps<'_>,
        fates: &[Fate],
        step: impl Fn(&SpecArray) -> Result<()> + Sync,
    ) -> Result<()> {
        let arrays = self
            .arrays
            .iter()
            .filter(|array| fates.contains(&array.fate));
        steps
            .in_parallel(arrays, |array| {
                step(array).map_err(|e| e.with_array(&array.name))
            })
            .map(drop)
    }

    /// Metadata comes last, so a new array is whole or absent.
    fn rename_drafts(&self, steps: &Steps<'_>) -> Result<()> {
        self.for_each(steps, &[Fate::Replace], SpecArray::remove_old)?;
        let dirs = steps.in_parallel(&self.arrays, |array| {
            let mut dirs = BTreeSet::new();
            for &chunk in &array.chunks {
                let key = array.stored.chunk_key(chunk);
                for dir in [""].into_iter().chain(names::parents(&key)) {
                    if dirs.insert(dir.to_owned()) && !dir.is_empty() {
                        array.act("create", dir, |at| {
                            dirs::create_below(array.store(), array.dir(), at)
                        })?;
                    }
                }
                array.rename(&self.draft(chunk), &key)?;
            }
            Ok(dirs.into_iter().map(move |dir| (array, dir)))
        })?;
        steps.in_parallel(dirs.into_iter().flatten(), |(array, dir)| array.sync(&dir))?;

        let synced = Mutex::new(HashSet::new());
        self.for_each(steps, &[Fate::Keep, Fate::Create, Fate::Replace], |array| {
            if array.fate != Fate::Keep {
                let metadata = array.stored.metadata.version.file();
                array.rename(&keys::draft(&self.id, METADATA_DRAFT), metadata)?;
                array.sync("")?;
            }
            if array.dir.get().is_none() {
                return Ok(());
            }
            let is_new = |dir: &Path| {
                synced
                    .lock()
                    .insert((array.store().is_local(), dir.to_owned()))
            };
            dirs::sync_ancestors(array.store(), array.dir(), is_new)
        })
    }
}

impl SpecArray {
    fn store(&self) -> &dyn crate::store::Store {
        &*self.stored.location.store
    }

    fn dir(&self) -> &Path {
        &self.stored.location.path
    }

    fn patch_for(&self, chunk: &ChunkWrite) -> Option<&Patch> {
        self.patch.as_ref().filter(|_| chunk.is_partial)
    }

    fn act<T>(
        &self,
        action: &str,
        key: &str,
        operation: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        let path = self.dir().join(key);
        operation(&path).map_err(|cause| Error::io_at(action, &path, cause).with_array(&self.name))
    }

    fn rename(&self, draft: &str, key: &str) -> Result<()> {
        self.act("publish", key, |path| {
            self.store().rename(&self.dir().join(draft), path)
        })
    }

    fn sync(&self, dir: &str) -> Result<()> {
        self.act("sync", dir, |path| self.store().sync(path))
    }

    /// Removes the metadata first, so that a kill leaves no array with chunks missing. Files that
    /// are no part of an array stay.
    fn remove_old(&self) -> Result<()> {
        let entries = self.act("list", "", |dir| self.store().list(dir))?;
        let remove = |is_doomed: &dyn Fn(&str) -> bool| {
            for entry in &entries {
                if let Some(name) = entry.name.to_str().filter(|name| is_doomed(name)) {
                    self.act("remove", name, |path| match entry.kind {
                        EntryKind::Dir => self.store().remove_tree(path),
                        _ => self.store().remove_file(path),
                    })?;
                }
            }
            self.sync("")
        };
        remove(&|name| [Version::V2.file(), Version::V3.file(), ".zattrs"].contains(&name))?;
        remove(&keys::is_chunk)
    }

    /// A failure costs only space, which the next write of the whole array frees.
    fn remove_drafts(&self, is_doomed: impl Fn(&str) -> bool) {
        let removed = self.store().list(self.dir()).and_then(|entries| {
            let names = entries.iter().filter_map(|entry| entry.name.to_str());
            let mut drafts = names.filter(|name| keys::attempt_of(name).is_some_and(&is_doomed));
            drafts.try_for_each(|name| self.store().remove_file(&self.dir().join(name)))
        });
        if let Err(cause) = removed {
            log::warn!(
                "cannot remove the unfinished chunks in {:?}: {cause}",
                self.dir()
            );
        }
    }
}

impl Output for SpecArrays {
    type Writer = ZarrWriter;
    type Prepared = ();

    fn unit_bytes(&self, _: usize) -> usize {
        PAGE_BYTES
    }

    fn footprint(&self, _: usize, piece_bytes: usize) -> Footprint {
        Footprint {
            staging_bytes: piece_bytes,
            other_bytes: 0,
        }
    }

    fn cells(&self, array: usize, chunk: usize) -> Cells {
        self.arrays[array].stored.cells_of(chunk)
    }

    fn begin(&self, array: usize, chunk: &ChunkWrite) -> (ZarrWriter, Intake) {
        let array = &self.arrays[array];
        let patch = array.patch_for(chunk).cloned();
        let writer = ZarrWriter::new(&array.stored, chunk.chunk, self.draft(chunk.chunk), patch);
        let intake = if writer.takes_any_order() {
            Intake::Anywhere
        } else {
            Intake::InOrder
        };
        (writer, intake)
    }

    fn write(
        &self,
        array: usize,
        writer: &ZarrWriter,
        bytes: Range<usize>,
        data: Data<'_>,
    ) -> Result<()> {
        let array = &self.arrays[array];
        self.create_dir_of(array)?;
        let piece = match data {
            Data::InPlace(piece) => piece,
            Data::Staged(piece) => piece,
        };
        (writer.write(&array.stored, bytes.start, piece))
            .map_err(|error| error.with_key(&array.stored.chunk_key(writer.chunk())))
    }

    fn finish(&self, array: usize, chunk: usize, writer: ZarrWriter) -> Result<Option<Unsynced>> {
        let array = &self.arrays[array];
        let key = array.stored.chunk_key(chunk);
        let file = writer
            .finish(&array.stored)
            .map_err(|error| error.with_key(&key))?;
        let array = Some(array.name.clone());
        Ok(file.map(|file| Unsynced { array, key, file }))
    }

    fn attempt(&self) -> Option<Arc<Attempt>> {
        None
    }

    fn prepare(&self, steps: &Steps<'_>) -> Result<()> {
        self.for_each(steps, &[Fate::Create, Fate::Replace], |array| {
            self.create_dir_of(array)?;
            let (metadata, draft) = (
                &array.stored.metadata,
                keys::draft(&self.id, METADATA_DRAFT),
            );
            let (key, bytes) = (
                metadata.version.file().to_owned(),
                json::print(&metadata.json)?,
            );
            let file = array
                .stored
                .location
                .create(&draft, Access::Any)
                .map_err(|e| e.with_key(&key))?;
            (file.finish(0, &bytes))
                .map_err(|cause| Error::io("write it", cause).with_key(&key))?;
            let array = Some(array.name.clone());
            steps.files.sync_later(Unsynced { array, key, file })
        })
    }

    fn complete(&self, steps: &Steps<'_>, (): ()) -> Result<()> {
        steps.sync_files()
    }

    fn publish(&self, steps: &Steps<'_>) -> Result<()> {
        (self.rename_drafts(steps))
            .map_err(|error| self.abandon(error.context("it is stored only in part")))
    }

    fn abandon(&self, reason: Error) -> Error {
        let written = self
            .arrays
            .iter()
            .filter(|array| matches!(array.dir.get(), Some(Ok(()))));
        written.for_each(|array| array.remove_drafts(|attempt| attempt == self.id));
        reason
    }
}

//! Writes the layouts whose chunks lie in shared data files, under an OCDBT tree.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::CheckpointWriter;
use super::written::{ChunkRecord, WrittenArray};
use crate::checkpoint::plan::state_plan::StatePlan;
use crate::error::Result;
use crate::format::encoding::Encoding;
use crate::format::layout::Layout;
use crate::format::manifest::BlobInfo;
use crate::format::names::METADATA_FILE;
use crate::format::{array_store, manifest, names};
use crate::runtime::PAGE_BYTES;
use crate::store::capabilities::Capabilities;
use crate::store::local::DIRECT_BYTES;
use crate::store::ocdbt::build::{MAX_LEAF_ENTRIES, NewTree, NewValue};
use crate::store::pack::{Allocation, DATA_DIR, Pack, PackedRange};
use crate::store::{ocdbt, pack};
use crate::write::committer::CommitContext;
use crate::write::storage_writer::{BundleSlot, BundleWriter, BundledChunk};
use crate::write::sync_queue::UnsyncedFile;

/// Chooses how this process's data files are filled, or returns `None` for a layout without any.
pub fn new_pack(plan: &StatePlan, process: usize, store: &Capabilities) -> Option<Pack> {
    let is_raw = plan
        .arrays
        .iter()
        .all(|array| matches!(array.layout.encoding, Encoding::Raw));
    let allocation = match plan.layout {
        Layout::Zarr | Layout::Safetensors => return None,
        _ if store.writes_in_parts => Allocation::Separate,
        _ if is_raw => Allocation::Reserved {
            total_bytes: padded_bytes(plan),
        },
        _ => Allocation::Appended,
    };
    Some(Pack::new(allocation, plan.layout.path_prefix(), process))
}

/// An upper bound on the size of this process's chunks, with their padding to whole pages.
fn padded_bytes(plan: &StatePlan) -> usize {
    let chunks = plan
        .arrays
        .iter()
        .zip(plan.writes.iter())
        .flat_map(|(array, writes)| {
            writes
                .chunks
                .iter()
                .map(|chunk| array.layout.encoding_buffer_for(chunk.chunk).0)
        });
    let padded = chunks.map(|bytes| match bytes {
        DIRECT_BYTES.. => bytes + 2 * PAGE_BYTES,
        _ => bytes + bytes / 32 + 2 * pack::ALIGNMENT,
    });
    padded.fold(2 * PAGE_BYTES, usize::saturating_add)
}

impl BundleWriter for CheckpointWriter {
    fn slot(&self, array: usize, chunk: usize) -> BundleSlot {
        let (len_bytes, elements) = self.layout(array).encoding_buffer_for(chunk);
        let is_direct = len_bytes >= DIRECT_BYTES && self.pack().is_in_pages();
        let alignment = if is_direct {
            PAGE_BYTES
        } else {
            pack::ALIGNMENT
        };
        BundleSlot {
            len_bytes,
            alignment,
            elements,
        }
    }

    fn encode(&self, array: usize, chunk: usize, slot: &mut [u8]) -> Result<(usize, Vec<u32>)> {
        let layout = self.layout(array);
        let is_compressed = !matches!(layout.encoding, Encoding::Raw);
        let _compressor = is_compressed.then(|| self.compressors.acquire(1, &|| ()));
        layout.encode(chunk, slot)
    }

    fn write(&self, staging: &mut [u8], chunks: Vec<BundledChunk>) -> Result<()> {
        let end = chunks.last().map_or(0, |last| last.range.end);
        let padded = if self.pack().is_in_pages() {
            end.next_multiple_of(PAGE_BYTES)
        } else {
            end
        };
        staging[end..padded].fill(0);
        self.remove_dead_attempts();
        let whole = self.pack().append(self.attempt(), &staging[..padded])?;
        self.written.lock().extend(chunks.into_iter().map(
            |BundledChunk {
                 array,
                 chunk,
                 range,
                 sums,
             }| {
                let range = whole.range.start + range.start..whole.range.start + range.end;
                ChunkRecord {
                    array,
                    chunk,
                    sums: SmallVec::from_slice(&sums),
                    place: Some(PackedRange { range, ..whole }),
                }
            },
        ));
        Ok(())
    }
}

impl CheckpointWriter {
    fn pack(&self) -> &Pack {
        self.pack
            .as_ref()
            .expect("only these layouts have bundles and a tree")
    }

    /// Ends this process's data files, and has them synced.
    pub(crate) fn close_pack(&self, context: &CommitContext<'_>) -> Result<()> {
        let files = self
            .pack
            .as_ref()
            .map_or(Ok(Vec::new()), |pack| pack.close(self.attempt()))?;
        files.into_iter().try_for_each(|(key, file)| {
            context.sync_queue.sync_later(UnsyncedFile {
                array: None,
                key,
                file,
            })
        })
    }

    /// Writes the tree that lists every chunk and holds each array's `zarr.json`, and gives each
    /// array its checksum. Returns the second manifest that Orbax or an overwrite needs, if any.
    pub(crate) fn write_tree(
        &self,
        context: &CommitContext<'_>,
        arrays: &mut [WrittenArray<'_>],
    ) -> Result<Vec<BlobInfo>> {
        let id = self.attempt().id();
        let base = self.plan.layout.path_prefix();
        let path = pack::tree_path(id);
        let mut tree = build_tree(&path, id, self.plan.layout, arrays)?;
        let uuid = u128::from_str_radix(id, 16).unwrap_or_default();
        self.attempt().create_dirs(&format!("{base}{DATA_DIR}"))?;
        self.write_file(context, format!("{base}{path}"), &tree.bytes)?;
        self.write_file(
            context,
            ocdbt::MANIFEST_FILE.to_owned(),
            &tree.manifest(base, uuid)?,
        )?;
        let inner = (!base.is_empty() || self.claim.overwrites()).then(|| {
            self.write_listed(
                context,
                "",
                format!("{base}{}", ocdbt::MANIFEST_FILE),
                &tree.manifest("", uuid)?,
            )
        });
        inner.into_iter().collect()
    }
}

/// What a key of the tree stands for.
enum Listed<'w> {
    Chunk(&'w PackedRange),
    /// The `zarr.json` of the array at this position.
    Array(usize),
    /// The `zarr.json` of a group.
    Group,
}

/// Returns the text of all the keys of a tree, and each key's range of that in the keys' order.
fn list_keys<'w>(
    layout: Layout,
    arrays: &[WrittenArray<'w>],
) -> (String, Vec<(Range<usize>, Listed<'w>)>) {
    let usual_bytes = |array: &WrittenArray<'_>| 2 * (array.info.path.len() + METADATA_FILE.len());
    let mut keys = String::with_capacity(arrays.iter().map(usual_bytes).sum());
    let groups = (layout == Layout::Packed).then(|| {
        let mut groups = manifest::group_paths(arrays.iter().map(|array| &array.info));
        groups.insert("");
        groups
    });
    let groups = groups.unwrap_or_default();
    let mut entries = Vec::with_capacity(2 * arrays.len() + groups.len());
    let mut start = 0;
    let mut end_key = |keys: &String, listed| {
        entries.push((start..keys.len(), listed));
        start = keys.len();
    };
    for (position, array) in arrays.iter().enumerate() {
        array.list_packed(&mut keys, |keys, place| end_key(keys, Listed::Chunk(place)));
        names::append_joined(&array.info.path, METADATA_FILE, &mut keys);
        end_key(&keys, Listed::Array(position));
    }
    for group in groups {
        names::append_joined(group, METADATA_FILE, &mut keys);
        end_key(&keys, Listed::Group);
    }
    // The keys are almost in order, which the stable sort makes use of.
    entries.sort_by_key(|(key, _)| &keys.as_bytes()[key.clone()]);
    (keys, entries)
}

/// Builds the tree of the attempt `id`. Only one leaf's `zarr.json` files are in memory at a time.
fn build_tree<'p>(
    path: &'p str,
    id: &str,
    layout: Layout,
    arrays: &mut [WrittenArray<'_>],
) -> Result<NewTree<'p>> {
    let (keys, entries) = list_keys(layout, arrays);
    let group = manifest::plain_group()?;
    let mut tree = NewTree::new(path, entries.len())?;
    let mut files = BTreeMap::new();
    let mut texts = String::new();
    let mut text_ranges = Vec::new();
    for leaf in entries.chunks(MAX_LEAF_ENTRIES) {
        texts.clear();
        text_ranges.clear();
        for (_, listed) in leaf {
            let start = texts.len();
            match *listed {
                Listed::Chunk(place) => {
                    let file = files.entry((place.process, place.file));
                    file.or_insert_with(|| pack::file_path(id, place.process, place.file));
                }
                Listed::Array(position) => {
                    let array = &mut arrays[position];
                    array.append_text(&mut texts)?;
                    array.info.checksum = array_store::checksum_of(layout, &texts[start..])?;
                }
                Listed::Group => {}
            }
            text_ranges.push(start..texts.len());
        }
        let values = leaf.iter().zip(&text_ranges).map(|((key, listed), text)| {
            let value = match listed {
                Listed::Chunk(place) => {
                    NewValue::InFile(&files[&(place.process, place.file)], place.range.clone())
                }
                Listed::Array(_) => NewValue::Bytes(&texts.as_bytes()[text.clone()]),
                Listed::Group => NewValue::Bytes(&group),
            };
            (&keys[key.clone()], value)
        });
        tree.add_leaf(&Vec::from_iter(values))?;
    }
    tree.finish().map(|()| tree)
}

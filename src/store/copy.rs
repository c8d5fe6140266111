//! Lists the files below a directory, and copies them to another store in parallel parts.

use std::collections::BTreeMap;
use std::io;
use std::iter::StepBy;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crc_fast::CrcAlgorithm::{self, Crc32Iscsi, Crc32IsoHdlc};
use serde::{Deserialize, Serialize};

use super::capabilities::{Capabilities, PART_BYTES, part_bytes};
use super::{Access, EntryKind, Location, Reader, Writer, parallel};
use crate::error::{Error, Result};
use crate::runtime::failure::FailureSlot;
use crate::runtime::memory::{self, Footprint};
use crate::runtime::{PAGE_BYTES, Runtime};

/// The checksum of a checkpoint's file, or of a range of one. It is zlib's CRC-32. CRC-32C would not
/// do: where each block is followed by its own CRC-32C, that of the whole is the same for any data.
pub fn file_checksum(bytes: &[u8]) -> u32 {
    crc_fast::checksum(Crc32IsoHdlc, bytes) as u32
}

/// The [`file_checksum`] of some ranges laid end to end, from the checksum and the length of each.
pub fn join_file_checksums(parts: impl Iterator<Item = (u32, usize)>) -> u32 {
    join_checksums(Crc32IsoHdlc, parts)
}

fn join_checksums(algorithm: CrcAlgorithm, parts: impl Iterator<Item = (u32, usize)>) -> u32 {
    let join = |whole: u64, (sum, len): (u32, usize)| {
        crc_fast::checksum_combine(algorithm, whole, sum.into(), len as u64)
    };
    parts.fold(0, join) as u32
}

/// A file that [`walk`] has found. Its key is relative to the top of the walk.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFile {
    pub key: String,
    pub len_bytes: usize,
}

/// Lists every file below `top`, and the key of every directory, beginning with `top`'s empty one.
pub fn walk(top: &Location) -> Result<(Vec<ListedFile>, Vec<String>)> {
    let mut keys = Vec::new();
    let mut dirs = vec![String::new()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next).cloned() {
        let entries = top.store.list(&top.path.join(&dir));
        for entry in entries.map_err(|cause| Error::io("list it", cause).with_key(&dir))? {
            let key = std::path::Path::new(&dir)
                .join(&entry.name)
                .to_string_lossy()
                .into_owned();
            match entry.kind {
                EntryKind::Dir => dirs.push(key),
                _ => keys.push(key),
            }
        }
        next += 1;
    }
    let measure = |key: String| {
        Ok(ListedFile {
            len_bytes: top.open(&key, Access::Any)?.len_bytes(),
            key,
        })
    };
    Ok((parallel::map(keys, measure)?, dirs))
}

/// Every file below `top`, each with a text that changes when the file does: its version, or else
/// its size. The result is `None` if the files cannot be listed.
pub fn file_versions(top: &Location) -> Option<BTreeMap<String, String>> {
    if let Some(versions) = top.store.list_versions(&top.path).ok()? {
        return Some(versions.into_iter().collect());
    }
    let (files, _) = walk(top).ok()?;
    let with_size = |file: ListedFile| (file.key, file.len_bytes.to_string());
    Some(files.into_iter().map(with_size).collect())
}

/// The memory that one thread of a copy needs.
fn buffer_bytes(files: &[ListedFile]) -> usize {
    let each = files
        .iter()
        .map(|file| file.len_bytes.min(part_bytes(file.len_bytes)));
    each.max().unwrap_or(0).max(1)
}

/// Copies `files` on separate threads and within half of the budget, so that a slow store does not
/// hold up a save. Returns the [`file_checksum`] of each. Without `create`, they are only read.
pub fn copy_within_budget(
    runtime: &Runtime,
    from: &Location,
    files: &[ListedFile],
    create: Option<&CreateFile<'_>>,
    failure: Arc<FailureSlot>,
) -> Result<Vec<u32>> {
    let budget_bytes = runtime.memory.budget_bytes();
    let each_bytes = buffer_bytes(files).next_multiple_of(PAGE_BYTES);
    memory::check_minimum("budget", budget_bytes, each_bytes)?;
    let wanted_bytes = (runtime.machine).first_bytes(Capabilities::OBJECT_STORE.in_flight_bytes);
    let limit_bytes = wanted_bytes.min(budget_bytes / 2).max(each_bytes);
    let budget = runtime.memory.operation_budget(limit_bytes);
    let with_buffer = |len_bytes, use_buffer: &mut dyn FnMut(&mut [u8]) -> Result<()>| {
        let mut lease = budget.lease(Footprint::staging(len_bytes), &|| ())?;
        use_buffer(lease.staging())
    };
    Copier {
        from,
        create,
        threads: (limit_bytes / PART_BYTES).max(parallel::THREADS),
        with_buffer: &with_buffer,
        algorithm: Crc32IsoHdlc,
        failure,
    }
    .copy(files)
}

/// Reads a file within the budget, and fails unless it has this [`file_checksum`].
pub fn check(runtime: &Runtime, from: &Location, file: &ListedFile, checksum: u32) -> Result<()> {
    let files = std::slice::from_ref(file);
    let found = copy_within_budget(runtime, from, files, None, Arc::default())?;
    (found == [checksum])
        .then_some(())
        .ok_or_else(|| changed(&file.key))
}

/// The error for a file that has another checksum than was recorded for it.
pub fn changed(key: &str) -> Error {
    Error::damaged("checksum mismatch: the file was changed").with_key(key)
}

/// A function that finds a buffer of the given size, and calls its second argument with that.
type WithBuffer<'a> =
    dyn Fn(usize, &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> + Sync + 'a;
/// A function that creates the file with the given key.
pub type CreateFile<'a> = dyn Fn(&str, Access) -> Result<Box<dyn Writer>> + Sync + 'a;

/// Copies files part by part, from a location to the writers that `create` returns.
pub struct Copier<'a> {
    from: &'a Location,
    create: Option<&'a CreateFile<'a>>,
    /// The most parts in flight.
    threads: usize,
    with_buffer: &'a WithBuffer<'a>,
    algorithm: CrcAlgorithm,
    /// The slot for the first error, which also stops the writers that watch it.
    failure: Arc<FailureSlot>,
}

impl<'a> Copier<'a> {
    /// A copier that takes one part at a time, in memory that no budget counts. Its checksums are
    /// CRC-32C, as a manifest has them.
    pub fn serial(from: &'a Location, create: &'a CreateFile<'a>) -> Self {
        Self {
            from,
            create: Some(create),
            threads: 1,
            algorithm: Crc32Iscsi,
            failure: Arc::default(),
            with_buffer: &|len_bytes, use_buffer| use_buffer(&mut vec![0; len_bytes]),
        }
    }

    /// Copies and syncs `files`, and returns the checksum of each.
    pub fn copy(&self, files: &[ListedFile]) -> Result<Vec<u32>> {
        let parts = files.iter().flat_map(|file| {
            let starts = part_starts(file);
            let shared = std::iter::repeat_n(Arc::new(FileCopy::default()), starts.len());
            starts
                .zip(shared)
                .map(move |(start, file_copy)| (file, start, file_copy))
        });
        let copy_part = |(file, start, file_copy): (&ListedFile, _, Arc<_>)| {
            copy_part(self, file, start, &file_copy).map_err(|error| {
                self.failure.set(error.with_key(&file.key));
            })
        };
        let copied = parallel::map_on(self.threads, parts.collect(), copy_part);
        let mut sums =
            (copied.or_else(|()| self.failure.check().map(|()| Vec::new()))?).into_iter();
        let of_file =
            |file| join_checksums(self.algorithm, sums.by_ref().take(part_starts(file).len()));
        Ok(files.iter().map(of_file).collect())
    }
}

/// Where each part of a file begins. An empty file has one part.
fn part_starts(file: &ListedFile) -> StepBy<Range<usize>> {
    (0..file.len_bytes.max(1)).step_by(part_bytes(file.len_bytes))
}

/// The state that the parts of one file share. The first part to start opens the file, and the last
/// to end finishes it.
#[derive(Default)]
struct FileCopy {
    handles: OnceLock<Result<ReaderAndWriter>>,
    done_bytes: AtomicUsize,
}

type ReaderAndWriter = (Box<dyn Reader>, Option<Box<dyn Writer>>);

/// Copies one part, and returns its checksum and its length.
fn copy_part(
    copier: &Copier<'_>,
    file: &ListedFile,
    start: usize,
    file_copy: &FileCopy,
) -> Result<(u32, usize)> {
    let len_bytes = file.len_bytes;
    let write_error = |cause: io::Error| Error::io("write it", cause);
    let is_whole = len_bytes <= PART_BYTES;
    let access = if is_whole {
        Access::Any
    } else {
        Access::Pages { len_bytes }
    };
    let open = || {
        let reader = copier.from.open(&file.key, Access::Any)?;
        let writer = copier.create.map(|create| create(&file.key, access));
        Ok((reader, writer.transpose()?))
    };
    let (reader, writer) = file_copy
        .handles
        .get_or_init(open)
        .as_ref()
        .map_err(Error::clone)?;
    let len = part_bytes(len_bytes).min(len_bytes - start);
    let mut sum = 0;
    (copier.with_buffer)(len, &mut |buffer| {
        reader.read_needed(start, buffer, len)?;
        sum = crc_fast::checksum(copier.algorithm, buffer) as u32;
        let written = match writer {
            Some(writer) if is_whole => writer.finish(0, buffer),
            Some(writer) => writer.write_at(start, buffer),
            None => Ok(()),
        };
        written.map_err(write_error)
    })?;
    let is_last = file_copy.done_bytes.fetch_add(len, Ordering::AcqRel) + len == len_bytes;
    if let Some(writer) = writer.as_ref().filter(|_| is_last) {
        if !is_whole {
            writer.finish(len_bytes, &[]).map_err(write_error)?;
        }
        writer.sync().map_err(|cause| Error::io("sync it", cause))?;
    }
    Ok((sum, len))
}

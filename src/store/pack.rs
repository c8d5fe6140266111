//! Packs the values that one process writes into a few data files.
//!
//! A value is a chunk or a bundle of chunks. [`Pack::create`] and [`Pack::append`] write one, and
//! report its [`PackedRange`], from which the leader later builds the OCDBT tree. [`Pack::close`]
//! finishes the files.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::growing::GrowingFiles;
use super::{Access, Writer, ids};
use crate::error::{Error, Result};
use crate::runtime::PAGE_BYTES;

/// The directory of the data files.
pub const DATA_DIR: &str = "d";
/// The alignment of every value, so that sources and sinks can treat its bytes as elements.
pub const ALIGNMENT: usize = 16;
/// Uncompressed values fill about this many files, unless the files would be smaller than
/// [`MIN_FILE_BYTES`].
const TARGET_FILE_COUNT: usize = 4;
const MIN_FILE_BYTES: usize = 1 << 30;

/// The path of a data file. It contains the attempt's id, so that no straggler from another attempt
/// can touch the file.
pub fn file_path(attempt: &str, process: usize, number: usize) -> String {
    format!("{DATA_DIR}/{attempt}-{process}-{number}")
}

/// The path of the file that has the nodes of an attempt's tree.
pub fn tree_path(attempt: &str) -> String {
    format!("{DATA_DIR}/{attempt}-tree")
}

/// What follows the attempt's id in the name of a data file or a tree.
fn name_after_id(path: &str) -> Option<&str> {
    let (dir, name) = path.rsplit_once('/')?;
    let (attempt, rest) = name.split_once('-')?;
    (dir.rsplit('/').next() == Some(DATA_DIR) && ids::is_id(attempt)).then_some(rest)
}

pub fn is_tree(path: &str) -> bool {
    name_after_id(path) == Some("tree")
}

/// The process that has written a file, if that is a data file.
pub fn writer_of(path: &str) -> Option<usize> {
    name_after_id(path)?.split_once('-')?.0.parse().ok()
}

/// Where a value lies: a range of the data file that `process` has numbered `file`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedRange {
    pub process: usize,
    pub file: usize,
    pub range: Range<usize>,
}

/// How values are given their space in the data files.
#[derive(Clone, Copy)]
pub enum Allocation {
    /// The sizes of all values are known, and add up to about `total_bytes`. Each value gets its
    /// pages at once, in a file whose space is reserved.
    Reserved { total_bytes: usize },
    /// A value has a file to itself until it is finished. The next value is then appended there.
    Appended,
    /// Each value is a file of its own, because an object cannot be appended to.
    Separate,
}

/// The data files of one process in one attempt.
pub struct Pack {
    allocation: Allocation,
    /// The directory of the database in the attempt, with a trailing `/`.
    base: &'static str,
    process: usize,
    next_number: AtomicUsize,
    /// The files that are open to the next value.
    files: Arc<Mutex<Vec<OpenDataFile>>>,
    /// How much of each file is written. It is known only for reserved space.
    pub growing: Option<Arc<GrowingFiles>>,
}

#[derive(Clone)]
struct OpenDataFile {
    number: usize,
    writer: Arc<dyn Writer>,
    /// The offset after the last value.
    end: usize,
    reserved_bytes: usize,
}

impl Pack {
    pub fn new(allocation: Allocation, base: &'static str, process: usize) -> Self {
        Self {
            allocation,
            base,
            process,
            next_number: AtomicUsize::new(0),
            files: Arc::default(),
            growing: matches!(allocation, Allocation::Reserved { .. }).then(Arc::default),
        }
    }

    /// Whether values begin at a page, so that they can be read with direct I/O.
    pub fn is_in_pages(&self) -> bool {
        matches!(self.allocation, Allocation::Reserved { .. })
    }

    fn key(&self, attempt: &dyn Attempt, number: usize) -> String {
        format!(
            "{}{}",
            self.base,
            file_path(attempt.id(), self.process, number)
        )
    }

    fn new_file(&self, attempt: &dyn Attempt, access: Access) -> Result<OpenDataFile> {
        attempt.create_dirs(&format!("{}{DATA_DIR}", self.base))?;
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let key = self.key(attempt, number);
        let mut writer = attempt.create(&key, access)?;
        if let (Some(growing), Access::Pages { len_bytes }) = (&self.growing, access) {
            writer = growing.track(key, len_bytes, writer);
        }
        Ok(OpenDataFile {
            number,
            writer: writer.into(),
            end: 0,
            reserved_bytes: 0,
        })
    }

    /// Begins a value. Once the returned writer is finished, `result` says where the value lies.
    pub fn create(
        &self,
        attempt: &dyn Attempt,
        access: Access,
        result: Arc<OnceLock<PackedRange>>,
    ) -> Result<Box<dyn Writer>> {
        let file = match (self.allocation, access) {
            (Allocation::Reserved { total_bytes }, Access::Pages { len_bytes }) => {
                self.reserve(attempt, total_bytes, len_bytes)?
            }
            (Allocation::Reserved { .. }, Access::Any) => {
                unreachable!("space is reserved only if every size is known")
            }
            (Allocation::Appended, _) => {
                let idle = self.files.lock().pop();
                let file = idle.map_or_else(|| self.new_file(attempt, Access::Any), Ok)?;
                OpenDataFile {
                    end: file.end.next_multiple_of(ALIGNMENT),
                    ..file
                }
            }
            (Allocation::Separate, _) => self.new_file(attempt, access)?,
        };
        Ok(Box::new(ValueWriter {
            allocation: self.allocation,
            process: self.process,
            file,
            files: self.files.clone(),
            partial_page: Mutex::default(),
            result,
        }))
    }

    /// Takes whole pages for `len_bytes` from a file that has room, or from a new one. The `end` of
    /// the returned file is where those pages begin.
    fn reserve(
        &self,
        attempt: &dyn Attempt,
        total_bytes: usize,
        len_bytes: usize,
    ) -> Result<OpenDataFile> {
        let mut files = self.files.lock();
        let len_bytes = len_bytes.next_multiple_of(PAGE_BYTES);
        let has_room = |file: &OpenDataFile| file.end + len_bytes <= file.reserved_bytes;
        let position = match files.iter().position(has_room) {
            Some(position) => position,
            None => {
                let left_bytes =
                    total_bytes.saturating_sub(files.iter().map(|file| file.end).sum());
                let reserved_bytes = match left_bytes < len_bytes {
                    // The estimate was too low, because small pieces waste part of their pages.
                    true => total_bytes / TARGET_FILE_COUNT,
                    false => (total_bytes / TARGET_FILE_COUNT)
                        .max(MIN_FILE_BYTES)
                        .min(left_bytes),
                };
                let reserved_bytes = reserved_bytes.max(len_bytes);
                let file = self.new_file(
                    attempt,
                    Access::Pages {
                        len_bytes: reserved_bytes,
                    },
                )?;
                files.push(OpenDataFile {
                    reserved_bytes,
                    ..file
                });
                files.len() - 1
            }
        };
        let before = files[position].clone();
        files[position].end += len_bytes;
        Ok(before)
    }

    /// Writes whole values in one go. If the pack [is in pages](Self::is_in_pages), `bytes` must be
    /// whole pages.
    pub fn append(&self, attempt: &dyn Attempt, bytes: &[u8]) -> Result<PackedRange> {
        let result = Arc::new(OnceLock::new());
        let len_bytes = bytes.len();
        let writer = self.create(attempt, Access::Pages { len_bytes }, result.clone())?;
        writer
            .finish_with(0, bytes, &[])
            .map_err(|cause| Error::io("write a data file", cause))?;
        Ok(result.get().expect("it is finished").clone())
    }

    /// Finishes the files, and returns them with their keys, to be synced. Every value must be
    /// finished first.
    pub fn close(&self, attempt: &dyn Attempt) -> Result<Vec<(String, Arc<dyn Writer>)>> {
        let close = |file: OpenDataFile| {
            let key = self.key(attempt, file.number);
            file.writer
                .finish(file.end, &[])
                .map_err(|cause| Error::io("write it", cause).with_key(&key))?;
            Ok((key, file.writer))
        };
        self.growing.iter().for_each(|growing| growing.close());
        std::mem::take(&mut *self.files.lock())
            .into_iter()
            .map(close)
            .collect()
    }

    /// Closes the files of a save that has failed.
    pub fn discard(&self) {
        self.files.lock().clear();
    }
}

/// Writes one value into its range of a data file.
struct ValueWriter {
    allocation: Allocation,
    process: usize,
    /// The data file. The value begins at its `end`.
    file: OpenDataFile,
    files: Arc<Mutex<Vec<OpenDataFile>>>,
    /// In reserved space, the last, partial page of the data, which waits for the trailer.
    partial_page: Mutex<Vec<u8>>,
    result: Arc<OnceLock<PackedRange>>,
}

impl ValueWriter {
    /// Writes the partial page and the trailer from page-aligned memory, padded to whole pages.
    fn write_last_pages(&self, offset: usize, trailer: &[u8]) -> io::Result<()> {
        let partial = std::mem::take(&mut *self.partial_page.lock());
        let last = [&partial, trailer].concat();
        let mut memory = vec![0; last.len().next_multiple_of(PAGE_BYTES) + PAGE_BYTES];
        let start = memory.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        let pages = &mut memory[start..][..last.len().next_multiple_of(PAGE_BYTES)];
        pages[..last.len()].copy_from_slice(&last);
        self.write_at(offset - partial.len(), pages)
    }
}

impl Writer for ValueWriter {
    fn write_at(&self, offset: usize, mut bytes: &[u8]) -> io::Result<()> {
        if let Allocation::Reserved { .. } = self.allocation {
            let partial;
            (bytes, partial) = bytes.split_at(bytes.len() - bytes.len() % PAGE_BYTES);
            self.partial_page.lock().extend_from_slice(partial);
        }
        if bytes.is_empty() {
            return Ok(());
        }
        self.file.writer.write_at(self.file.end + offset, bytes)
    }

    fn finish(&self, offset: usize, trailer: &[u8]) -> io::Result<()> {
        self.finish_with(offset, &[], trailer)
    }

    fn finish_with(&self, offset: usize, tail: &[u8], trailer: &[u8]) -> io::Result<()> {
        let start = self.file.end;
        let data_bytes = offset + tail.len();
        let end = start + data_bytes + trailer.len();
        match self.allocation {
            Allocation::Reserved { .. } => {
                self.write_at(offset, tail)?;
                self.write_last_pages(data_bytes, trailer)?;
            }
            Allocation::Appended => {
                self.write_at(offset, tail)?;
                self.write_at(data_bytes, trailer)?;
                self.files.lock().push(OpenDataFile {
                    end,
                    ..self.file.clone()
                });
            }
            Allocation::Separate => self.file.writer.finish_with(offset, tail, trailer)?,
        }
        self.result.get_or_init(|| PackedRange {
            process: self.process,
            file: self.file.number,
            range: start..end,
        });
        Ok(())
    }

    /// Does nothing, as the whole data file is synced after [`Pack::close`].
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

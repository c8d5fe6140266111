//! A file to read, on a disk or in an object store.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use shardpoint::{Checkpointer, ErrorKind, StoredFile, is_url};

pub fn is_object(url: &Path, reader: &Checkpointer) -> Result<bool> {
    match reader.open_file(url) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        // The right to a directory's objects does not cover its own name, which is rarely a file's.
        Err(error) if error.kind() == ErrorKind::Io && url.extension().is_none() => Ok(false),
        opened => Ok(opened.map(|_| true)?),
    }
}

pub trait ReadAt: Sync {
    /// Fills all of `buffer`.
    fn fill(&self, offset: usize, buffer: &mut [u8]) -> Result<()>;

    /// Reading this much more costs about as much as another call.
    fn near_bytes(&self) -> usize;
}

/// A file, and its length.
pub fn open(path: &Path, reader: &Checkpointer) -> Result<(Box<dyn ReadAt>, usize)> {
    if is_url(path) {
        let file = reader.open_file(path)?;
        let len_bytes = file.len_bytes();
        return Ok((Box::new(file), len_bytes));
    }
    // Opening a FIFO would wait for a writer.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let file = File::open(path)?;
    let len_bytes = file.metadata()?.len() as usize;
    Ok((Box::new(file), len_bytes))
}

impl ReadAt for File {
    fn fill(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        Ok(self.read_exact_at(buffer, offset as u64)?)
    }

    fn near_bytes(&self) -> usize {
        4096
    }
}

impl ReadAt for StoredFile {
    fn fill(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        Ok(self.read_at(offset, buffer)?)
    }

    fn near_bytes(&self) -> usize {
        256 << 10
    }
}

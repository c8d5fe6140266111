//! Blobs: the state's own, and the files that additional work leaves.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::commit::Steps;
use super::save::NewCheckpoint;
use crate::array::region::steps;
use crate::error::{Error, ErrorKind, Result};
use crate::format::checksum;
use crate::format::chunk_reader::wrong_size;
use crate::format::manifest::BlobInfo;
use crate::format::names::{self, BLOB_DIR};
use crate::store::attempt::Attempt;
use crate::store::{Access, EntryKind, Location};

const READ_BYTES: usize = 1 << 20;

/// Syncs and checksums what additional work wrote, writes `blobs` beside it, and lists them all.
pub fn write(
    checkpoint: &NewCheckpoint,
    steps: &Steps<'_>,
    blobs: &BTreeMap<String, Arc<Vec<u8>>>,
) -> Result<Vec<BlobInfo>> {
    let mut infos = adopt_files(&checkpoint.attempt)?;
    if let Some(twice) = infos.iter().find(|info| blobs.contains_key(&info.name)) {
        return Err(Error::invalid(format!(
            "duplicate name: {:?} is both a blob and a file of additional work",
            twice.name
        )));
    }
    let paths = names::assign_paths(&Vec::from_iter(blobs.keys().map(String::as_str)));
    for ((name, bytes), path) in blobs.iter().zip(paths) {
        let path = names::join(BLOB_DIR, &path);
        (checkpoint.attempt).create_dirs(names::parents(&path).last().unwrap_or(BLOB_DIR))?;
        checkpoint.write_file(steps, path.clone(), bytes)?;
        infos.push(BlobInfo {
            name: name.clone(),
            path,
            size: bytes.len(),
            checksum: checksum::crc(bytes),
        });
    }
    infos.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(infos)
}

fn adopt_files(attempt: &Attempt) -> Result<Vec<BlobInfo>> {
    let location = attempt.location();
    let (mut infos, mut dirs) = (Vec::new(), vec![BLOB_DIR.to_owned()]);
    while let Some(dir) = dirs.pop() {
        let entries = match location.store.list(&location.path.join(&dir)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && dir == BLOB_DIR => break,
            entries => entries.map_err(|cause| Error::io("list it", cause).with_key(&dir))?,
        };
        for entry in entries {
            let name = entry.name.into_string().map_err(|name| {
                Error::invalid(format!(
                    "additional work wrote {name:?}, whose name is not UTF-8"
                ))
            })?;
            let path = names::join(&dir, &name);
            match entry.kind {
                EntryKind::File => {}
                EntryKind::Dir => {
                    dirs.push(path);
                    continue;
                }
                EntryKind::Other => {
                    let message = "additional work left a link or special file, whose data would not be in \
                                   the checkpoint; copy it instead";
                    return Err(Error::new(ErrorKind::Work, message).with_key(&path));
                }
            }
            let (size, checksum) = measure(&location, &path)?;
            attempt.sync(&path)?;
            infos.push(BlobInfo {
                name: path[BLOB_DIR.len() + 1..].to_owned(),
                path,
                size,
                checksum,
            });
        }
    }
    Ok(infos)
}

/// The size and checksum of a file.
fn measure(location: &Location, key: &str) -> Result<(usize, u32)> {
    let file = location.open(key, Access::Any)?;
    let mut digest = checksum::digest();
    for span in steps(0..file.len_bytes(), READ_BYTES) {
        let bytes = file.read_to_vec(span.start, span.len());
        digest.update(&bytes.map_err(|error| error.with_key(key))?);
    }
    Ok((file.len_bytes(), digest.finalize() as u32))
}

pub fn read(location: &Location, info: &BlobInfo) -> Result<Vec<u8>> {
    let file = location.open(&info.path, Access::Any)?;
    compare(info, file.len_bytes(), info.checksum)?;
    let bytes = (file.read_to_vec(0, info.size)).map_err(|error| error.with_key(&info.path))?;
    compare(info, bytes.len(), checksum::crc(&bytes))?;
    Ok(bytes)
}

/// Checks a blob without holding it in memory.
pub fn check(location: &Location, info: &BlobInfo) -> Result<()> {
    let (size, checksum) = measure(location, &info.path)?;
    compare(info, size, checksum)
}

fn compare(info: &BlobInfo, size: usize, checksum: u32) -> Result<()> {
    let error = if size != info.size {
        wrong_size(size, info.size)
    } else if checksum != info.checksum {
        Error::damaged("checksum mismatch: the blob was changed, or comes from another save")
    } else {
        return Ok(());
    };
    Err(error.with_key(&info.path))
}

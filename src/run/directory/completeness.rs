//! Checks that every file of a checkpoint is there at its full size.
//!
//! The check reads only metadata, so it finds a file that was deleted or half copied, but not a
//! changed byte.

use super::Directory;
use crate::error::{Error, ErrorKind, Result};
use crate::format::array_store::{ArrayStore, ArrayStores};
use crate::format::checksum;
use crate::format::checksum::CRC_BYTES;
use crate::format::chunk_reader::ChunkReader;
use crate::format::encoding::Encoding;
use crate::format::inventory::{INVENTORY_FILE, Inventory, InventoryFile};
use crate::format::layout::Layout;
use crate::format::manifest::{FrozenTag, Manifest};
use crate::store::{Access, Location, copy, parallel};

/// Turns the result of a check into whether the checkpoint is complete. An error that says nothing
/// about the files, such as a failed request, stays an error.
pub fn is_complete(checked: Result<()>) -> Result<bool> {
    match checked {
        Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::NotFound) => Ok(false),
        checked => checked.map(|()| true),
    }
}

impl Directory {
    /// Checks the files of a step, and those of its frozen arrays.
    pub fn check_complete(&self, step: u64, manifest: &Manifest) -> Result<()> {
        self.check_own_files(step, manifest)?;
        manifest
            .frozen
            .iter()
            .try_for_each(|tag| self.complete_frozen(tag).map(drop))
    }

    /// Checks the files of a checkpoint of frozen arrays, and returns its manifest.
    pub fn complete_frozen(&self, tag: &FrozenTag) -> Result<Manifest> {
        let checked = tag.read(&self.location).and_then(|manifest| {
            self.frozen().check_own_files(tag.number, &manifest)?;
            Ok(manifest)
        });
        checked.map_err(|error| error.in_dir(&format!("../{}", tag.key())))
    }

    /// Checks the files in the directory of a step. Once they have passed, later calls only list
    /// them, and check again if the listing has changed.
    pub fn check_own_files(&self, step: u64, manifest: &Manifest) -> Result<()> {
        let location = self.child(step);
        if let Some(host) = self.host_record()? {
            return self.check_share(&location, manifest, &host.id);
        }
        // If the listing fails, the check itself meets the cause and names it.
        let listing = copy::file_versions(&location).map(|files| {
            checksum::fingerprint(format!("{} {files:?}", manifest.attempt).as_bytes())
        });
        if listing.is_some_and(|listing| self.cache.complete.lock().contains(&listing)) {
            return Ok(());
        }
        check_files(&location, manifest)?;
        self.cache.complete.lock().extend(listing);
        Ok(())
    }

    /// Notes whether the job's hosts together have every file of an attempt.
    pub fn note_completeness(&self, attempt: &str, is_complete: bool) {
        let mut incomplete = self.cache.incomplete_attempts.lock();
        match is_complete {
            true => incomplete.remove(attempt),
            false => incomplete.insert(attempt.to_owned()),
        };
    }

    /// Checks the files that a save gave to this host, if each host has a directory of its own.
    fn check_share(&self, location: &Location, manifest: &Manifest, host: &str) -> Result<()> {
        if (self.cache.incomplete_attempts.lock()).contains(&manifest.attempt) {
            return Err(Error::damaged("some of its files are on no host"));
        }
        let missing = || Error::damaged("the file is missing").with_key(INVENTORY_FILE);
        let inventory = Inventory::read(location)?.filter(|own| !own.files.is_empty());
        let inventory = inventory.ok_or_else(missing)?;
        let given = |file: &&InventoryFile| inventory.was_given_to(file, host);
        let mut own = inventory.files.iter().filter(given);
        own.try_for_each(|file| check_size(location, &file.path, file.size))
    }
}

/// Checks the sizes of a checkpoint's chunks or data files, and of the other files that its
/// manifest lists.
fn check_files(location: &Location, manifest: &Manifest) -> Result<()> {
    let array_store = ArrayStores::new(location, manifest).own;
    let mut sizes = array_store
        .location()?
        .store
        .pack_index()
        .data_file_sizes()?;
    if manifest.layout == Layout::Zarr {
        check_chunk_files(&array_store, manifest)?;
    }
    sizes.extend(manifest.files().map(|file| (file.path.clone(), file.size)));
    let check = |(key, needed_bytes): (String, usize)| check_size(location, &key, needed_bytes);
    let threads = location.capabilities().concurrency;
    parallel::map_on(threads, sizes.into_iter().collect(), check).map(drop)
}

/// Checks a checkpoint that has a file for each chunk.
fn check_chunk_files(array_store: &ArrayStore, manifest: &Manifest) -> Result<()> {
    let location = array_store.location()?;
    let arrays = Vec::from_iter(manifest.arrays.iter().filter(|info| !info.is_frozen()));
    let threads = location.capabilities().concurrency;
    let metas = parallel::map_on(threads, arrays, |info| array_store.meta(info))?;
    let chunks = metas
        .iter()
        .flat_map(|meta| (0..meta.layout.grid.len()).map(move |chunk| (meta, chunk)));
    parallel::map_on(threads, chunks.collect(), |(meta, chunk)| {
        let key = meta.chunk_key(chunk);
        match meta.layout.encoding {
            Encoding::Raw => {
                let needed_bytes = meta.layout.blocks(chunk).chunk_bytes + CRC_BYTES;
                check_size(location, &key, needed_bytes)
            }
            // Nothing records the size of a compressed chunk, but opening it checks the index
            // at its end.
            Encoding::Compressed { .. } => ChunkReader::open(location, meta, chunk)
                .map(drop)
                .map_err(|error| error.with_key(&key)),
        }
    })?;
    array_store
        .check(manifest)
        .into_iter()
        .next()
        .map_or(Ok(()), Err)
}

fn check_size(location: &Location, key: &str, needed_bytes: usize) -> Result<()> {
    let len_bytes = location.open(key, Access::Any)?.len_bytes();
    if len_bytes < needed_bytes {
        let message =
            format!("the file is cut short: it has {len_bytes} bytes, and needs {needed_bytes}");
        return Err(Error::damaged(message).with_key(key));
    }
    Ok(())
}

//! Opens a checkpoint of ours, finds its arrays and blobs, and checks the files that no array
//! needs.
//!
//! Opening reads only the manifest. The read pipeline loads the metadata of an array when it
//! first reads that array.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::blobs;
use super::process_view::{self, ProcessView, Viewpoint};
use crate::error::{Error, ErrorKind, Result};
use crate::format::array_info::ArrayInfo;
use crate::format::array_meta::ArrayMeta;
use crate::format::array_store::ArrayStores;
use crate::format::manifest::{BlobInfo, Manifest};
use crate::format::metadata::Metadata;
use crate::read::StoredArray;
use crate::store::Location;

/// A checkpoint of ours, open for reading.
pub struct CheckpointReader {
    pub location: Location,
    pub manifest: Arc<Manifest>,
    /// One process's arrays, metadata and blobs, which the reader sees in place of the manifest's.
    view: Option<ProcessView>,
    array_stores: Arc<ArrayStores>,
    /// A place for the metadata of each array that the reader sees.
    metas: Vec<OnceLock<Box<ArrayMeta>>>,
}

impl CheckpointReader {
    pub fn open(location: &Location) -> Result<Self> {
        Ok(Self::new(location, Arc::new(Manifest::read(location)?)))
    }

    fn new(location: &Location, manifest: Arc<Manifest>) -> Self {
        Self {
            location: location.clone(),
            view: None,
            array_stores: Arc::new(ArrayStores::new(location, &manifest)),
            metas: manifest.arrays.iter().map(|_| OnceLock::new()).collect(),
            manifest,
        }
    }

    /// A reader of all that is stored, which remembers nothing of earlier reads but the manifest.
    pub fn without_caches(&self) -> Self {
        Self::new(&self.location, self.manifest.clone())
    }

    /// A reader that sees the values of `viewpoint` wherever they differed by process.
    pub fn seen_from(&self, viewpoint: Viewpoint) -> Result<Self> {
        Ok(Self {
            view: ProcessView::read(&self.location, &self.manifest, viewpoint)?,
            array_stores: self.array_stores.clone(),
            ..self.without_caches()
        })
    }

    pub fn arrays(&self) -> &[ArrayInfo] {
        (self.view.as_ref()).map_or(&self.manifest.arrays, |view| &view.arrays)
    }

    /// The array at this position of [`arrays`](Self::arrays), for the read pipeline to read.
    pub fn stored_array(&self, position: usize) -> StoredArray<'_> {
        let info = &self.arrays()[position];
        StoredArray::Saved {
            array_store: self.array_stores.of(info),
            info,
            meta: &self.metas[position],
        }
    }

    /// Fails if the array `name`, or with `None` any array, has no right value for this reader.
    /// That is so if it differed by process, and the reader's job has another size.
    pub fn check_unambiguous(&self, name: Option<&str>) -> Result<()> {
        let ambiguous = self.view.as_ref().and_then(|view| match name {
            Some(name) => view.ambiguous.arrays.get(name),
            None => view.ambiguous.arrays.first(),
        });
        match ambiguous {
            Some(name) => Err(process_view::no_right_value(&self.manifest).with_array(name)),
            None => Ok(()),
        }
    }

    pub fn metadata(&self) -> &Metadata {
        (self.view.as_ref()).map_or(&self.manifest.metadata, |view| &view.metadata)
    }

    /// Reads what one process saved for itself. A reader that sees one process's view gets only the
    /// user's keys.
    pub fn process_metadata(&self, process: usize) -> Result<Metadata> {
        let mut metadata = self.stored_process_metadata(process)?;
        if self.view.is_some() {
            process_view::keep_users_keys(&mut metadata);
        }
        Ok(metadata)
    }

    /// Reads what one process saved for itself, with the keys that the library added.
    pub fn stored_process_metadata(&self, process: usize) -> Result<Metadata> {
        blobs::read_metadata(&self.location, &self.manifest.processes, process)
    }

    pub fn blobs(&self) -> &[BlobInfo] {
        (self.view.as_ref()).map_or(&self.manifest.blobs, |view| &view.blobs)
    }

    /// Reads and checks a blob.
    pub fn blob(&self, name: &str) -> Result<Vec<u8>> {
        blobs::read(&self.location, self.find_blob(name)?)
    }

    /// Checks a blob, and returns the path of its file.
    pub fn blob_path(&self, name: &str) -> Result<PathBuf> {
        let info = self.find_blob(name)?;
        blobs::check(&self.location, info)?;
        self.location.local_path(&info.path)
    }

    fn find_blob(&self, name: &str) -> Result<&BlobInfo> {
        if (self.view.iter()).any(|view| view.ambiguous.blobs.contains(name)) {
            let error = process_view::no_right_value(&self.manifest);
            return Err(error.within(format_args!("blob {name:?}")));
        }
        let blobs = self.blobs();
        let position = blobs.binary_search_by_key(&name, |blob| &blob.name);
        Ok(&blobs[position.map_err(|_| no_such_blob(name))?])
    }

    /// What is wrong with the files that no read of an array touches: the manifest, the groups, the
    /// rest of the tree, the blobs and the files for other tools.
    pub fn check_other_files(&self) -> Vec<Error> {
        let mut damage = Vec::from_iter(Manifest::read(&self.location).err());
        damage.extend(self.array_stores.own.check(&self.manifest));
        let files = self.manifest.files();
        damage.extend(files.filter_map(|file| blobs::check(&self.location, file).err()));
        damage
    }

    /// Whether the path has stopped holding this checkpoint, as it does after a prune.
    pub fn is_gone(&self) -> bool {
        match Manifest::read(&self.location) {
            Ok(current) => current.attempt != self.manifest.attempt,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

pub fn no_such_blob(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no blob {name:?}"))
}

//! A path in a store, with shorthands for the files below it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::capabilities::{self, Capabilities};
use super::pack_index::Extent;
use super::{Access, Condition, DISK, Reader, RetryPolicy, Store, Writer, read_error};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::failure::FailureSlot;

/// A path in a store. A `key` in its methods is a path relative to this one.
#[derive(Clone)]
pub struct Location {
    pub store: Arc<dyn Store>,
    pub path: PathBuf,
}

impl Location {
    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        Self {
            store: self.store.clone(),
            path: self.path.join(name),
        }
    }

    pub fn parent(&self) -> Self {
        Self {
            store: self.store.clone(),
            path: self.path.parent().unwrap_or(&self.path).to_owned(),
        }
    }

    /// A stand-in for a path whose directory differs by host, under which the processes of a job
    /// meet through their coordinator. Nothing is stored there.
    pub fn alike_on_all_hosts(&self) -> Self {
        Self {
            store: self.store.clone(),
            path: Path::new("per host").join(self.path.file_name().unwrap_or_default()),
        }
    }

    pub fn capabilities(&self) -> &'static Capabilities {
        self.store.capabilities()
    }

    /// The byte range that holds the file `key`, if that file is packed into a data file.
    pub fn extent(&self, key: &str) -> Result<Option<&Extent>> {
        self.store.pack_index().extent(&self.path_of(key))
    }

    /// The contents of the file `key`, if the store's index holds them itself.
    pub fn inline_bytes(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.pack_index().inline_bytes(&self.path_of(key))
    }

    /// Joins the path and `key` with one allocation, where `Path::join` takes two.
    fn path_of(&self, key: &str) -> PathBuf {
        let mut path = PathBuf::with_capacity(self.path.as_os_str().len() + 1 + key.len());
        path.push(&self.path);
        path.push(key);
        path
    }

    /// Adds to `error` which file it is about: `key`, and the data file that holds `key` if there
    /// is one.
    pub fn add_file_to_error(&self, key: &str, error: Error) -> Error {
        match self.extent(key) {
            Ok(Some(Extent { file, range })) => error
                .within(format_args!("{key:?} at byte {}", range.start))
                .with_key(&file.path),
            _ => error.with_key(key),
        }
    }

    /// The same path, where no request is tried for longer than `limit` allows.
    pub fn with_retry_limit(&self, limit: RetryPolicy) -> Self {
        self.with_store(self.store.with_retry_limit(limit))
    }

    /// The same path, where no request is tried again once `failure` is set.
    pub fn cancelled_by(&self, failure: &Arc<FailureSlot>) -> Self {
        self.with_store(self.store.cancelled_by(failure))
    }

    fn with_store(&self, store: Option<Arc<dyn Store>>) -> Self {
        Self {
            store: store.unwrap_or_else(|| self.store.clone()),
            path: self.path.clone(),
        }
    }

    /// Aborts the uploads that killed writers left at this path, as [`Store::abort_uploads`] does.
    /// A failure is only logged, because it costs nothing but space.
    pub fn abort_uploads(&self, is_dead: impl Fn(&str) -> bool) {
        if let Err(cause) = self.store.abort_uploads(&self.path, &is_dead) {
            log::warn!(
                "cannot abort the unfinished uploads at {:?}: {cause}",
                self.path
            );
        }
    }

    /// The size of the parts in which a file of `len_bytes` is uploaded, or `None` if the store
    /// does not write in parts.
    pub fn part_bytes(&self, len_bytes: usize) -> Option<usize> {
        self.capabilities()
            .writes_in_parts
            .then(|| capabilities::part_bytes(len_bytes))
    }

    /// The path of `key`, for other code to open.
    pub fn local_path(&self, key: &str) -> Result<PathBuf> {
        if self.store.identity() != DISK {
            let message = "only a checkpoint on a local disk has files that other code can open";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(self.path.join(key))
    }

    /// Opens a file that the checkpoint at this location lists, so its absence is damage.
    pub fn open(&self, key: &str, access: Access) -> Result<Box<dyn Reader>> {
        let path = self.path.join(key);
        let file = match access {
            Access::Pages { len_bytes } => self.store.open_with_len(&path, len_bytes),
            Access::Any => self.store.open(&path, access),
        };
        required(file, key)
    }

    /// Like [`open`](Self::open). See [`Store::open_unmeasured`].
    pub fn open_unmeasured(&self, key: &str) -> Result<Box<dyn Reader>> {
        required(self.store.open_unmeasured(&self.path.join(key)), key)
    }

    pub fn open_if_exists(&self, key: &str, access: Access) -> Result<Option<Box<dyn Reader>>> {
        none_if_absent(self.store.open(&self.path.join(key), access), key)
    }

    /// Creates the file `key` in place of whatever meets `condition`. See [`Store::create_if`].
    pub fn create_if(
        &self,
        key: &str,
        access: Access,
        condition: Condition,
    ) -> Result<Box<dyn Writer>> {
        self.store
            .create_if(&self.path.join(key), access, condition)
            .map_err(|cause| Error::io("create it", cause))
    }

    pub fn create(&self, key: &str, access: Access) -> Result<Box<dyn Writer>> {
        self.store
            .create(&self.path.join(key), access)
            .map_err(|cause| Error::io("create it", cause))
    }
}

fn none_if_absent(file: io::Result<Box<dyn Reader>>, key: &str) -> Result<Option<Box<dyn Reader>>> {
    file.map(Some).or_else(|cause| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(None),
        _ => Err(read_error("open it", cause).with_key(key)),
    })
}

fn required(file: io::Result<Box<dyn Reader>>, key: &str) -> Result<Box<dyn Reader>> {
    none_if_absent(file, key)?.ok_or_else(|| Error::damaged("the file is missing").with_key(key))
}

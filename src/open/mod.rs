//! [`Checkpoint`], the one way to open anything that is stored. Rust, Python, runs and the command
//! all use it.
//!
//! Opening looks for a manifest of ours first, and otherwise asks [`crate::import`] for another
//! tool's format. `reader` holds whichever was found. The other files add the public calls:
//!
//! - `restore` matches the targets in `request` with the arrays, and runs [`crate::read`].
//! - `verify` runs the same pipeline without targets, and collects the damage.
//! - `viewpoint` chooses whose values are seen, where they differed by process.
//! - `together` lets the processes of a job restore a checkpoint that none of them takes whole.
//! - `read_once` lets the replicas among those processes share the reading.
//! - `host_part` says what one host has of a checkpoint that lies on several.
//! - `unchanged` compares arrays in memory with the saved ones, for a run's frozen arrays.

pub mod host_part;
mod read_once;
mod reader;
pub mod request;
mod restore;
pub mod together;
pub mod unchanged;
mod verify;
mod viewpoint;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::reader::FormatReader;
use self::together::JobRestore;
use crate::checkpoint::reader::CheckpointReader;
use crate::error::{Error, ErrorKind, Result};
use crate::format::array_info::ArrayInfo;
use crate::format::layout::Layout;
use crate::format::manifest::Manifest;
use crate::format::metadata::Metadata;
use crate::import::{self, Opened};
use crate::runtime::Runtime;
use crate::store::stores::StoreRegistry;
use crate::store::superseded::PYTORCH_METADATA;
use crate::store::{Access, Location};

/// A committed checkpoint, open for reading.
///
/// A restore reads only the blocks that it needs, and checks each against its checksum.
///
/// Where values differed by process at the save, a process of a job of the same size sees its own.
/// In any other job, reading such a value is an error until [`of_process`](Self::of_process)
/// chooses.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("100");
/// # let mut state = shardpoint::State::new();
/// # state.insert("bias", shardpoint::Array::from_slice(&[0.5f32, -0.5], [2])?)?;
/// # state.set_metadata("step", 100)?;
/// # shardpoint::save(&path, &state)?;
/// let saved = shardpoint::Checkpoint::open(&path)?;
/// assert_eq!(saved.metadata().get::<u64>("step")?, 100);
/// let arrays = saved.read_all()?;
/// assert_eq!(arrays.get("bias")?.as_slice::<f32>()?, [0.5, -0.5]);
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
pub struct Checkpoint {
    runtime: Arc<Runtime>,
    /// The path as the caller wrote it.
    path: PathBuf,
    /// The manifest, or for another tool's format a stand-in with only the arrays and metadata.
    pub(crate) manifest: Arc<Manifest>,
    reader: FormatReader,
    /// Whether a read has met damage, whatever its caller made of the error.
    pub(crate) is_damaged: Arc<AtomicBool>,
    /// The restore by the whole job that its reads are part of, if there is one.
    job: Option<Arc<JobRestore>>,
}

impl Checkpoint {
    /// Opens a path or a URL, whose restores will use `runtime`.
    pub(crate) fn open_on(
        runtime: Arc<Runtime>,
        stores: &StoreRegistry,
        path: &Path,
    ) -> Result<Self> {
        let location = stores.locate(path).map_err(cannot_open(path))?;
        Self::open_located(runtime, path, &location)
    }

    /// Opens a checkpoint whose store is known already.
    pub(crate) fn open_at(runtime: Arc<Runtime>, location: &Location) -> Result<Self> {
        Self::open_located(runtime, &location.path, location)
    }

    fn open_located(runtime: Arc<Runtime>, path: &Path, location: &Location) -> Result<Self> {
        let reader = match CheckpointReader::open(location) {
            Ok(reader)
                if is_saved_over(location, &reader.manifest).map_err(cannot_open(path))? =>
            {
                let newer = location.child(PYTORCH_METADATA);
                return Self::open_located(runtime, &path.join(PYTORCH_METADATA), &newer);
            }
            Ok(reader) => FormatReader::Own(reader.into()),
            // A shortage of descriptors, memory or retries says nothing about what the path holds.
            Err(error) if error.is_out_of_resources() => return Err(cannot_open(path)(error)),
            Err(no_manifest) => {
                let opened = import::open(path, location, no_manifest);
                match opened.map_err(cannot_open(path))? {
                    Opened::Arrays(reader) => FormatReader::Imported(reader.into()),
                    Opened::Steps(newest) => {
                        let path = path.join(&newest);
                        let location = location.child(newest);
                        return Self::open_located(runtime, &path, &location);
                    }
                }
            }
        };
        Ok(Self {
            runtime,
            path: path.to_owned(),
            manifest: reader.manifest().clone(),
            reader,
            is_damaged: Arc::default(),
            job: None,
        })
    }

    /// The path that was opened, or that of the newest step if it was an Orbax manager's directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The layout that it was saved in, unless another tool wrote it.
    pub fn layout(&self) -> Option<Layout> {
        matches!(self.reader, FormatReader::Own(_)).then_some(self.manifest.layout)
    }

    /// The name of the format, such as `safetensors`, if another tool wrote it.
    #[doc(hidden)]
    pub fn imported_format(&self) -> Option<&'static str> {
        match &self.reader {
            FormatReader::Own(_) => None,
            FormatReader::Imported(reader) => Some(reader.format),
        }
    }

    /// The place of each object in a pickle that cannot be represented, and what it is.
    #[doc(hidden)]
    pub fn unreadable(&self) -> Vec<(&str, &str)> {
        let FormatReader::Imported(reader) = &self.reader else {
            return Vec::new();
        };
        let all = reader.unreadable.iter();
        all.map(|(place, what)| (&**place, &**what)).collect()
    }

    /// The saved arrays, in the order of their names.
    pub fn arrays(&self) -> &[ArrayInfo] {
        self.reader.arrays()
    }

    /// The user's metadata.
    pub fn metadata(&self) -> &Metadata {
        self.reader.metadata()
    }

    /// How many processes saved it.
    pub fn process_count(&self) -> usize {
        self.manifest.processes.count
    }

    /// Reads and checks the [values of one process](crate::State::set_process_metadata) that saved
    /// it. Any process may read those of any other.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("100");
    /// # let mut state = shardpoint::State::new();
    /// # state.insert("w", shardpoint::Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?)?;
    /// state.set_process_metadata("seed", 7)?;
    /// shardpoint::save(&path, &state)?;
    /// let first = shardpoint::Checkpoint::open(&path)?.process_metadata(0)?;
    /// assert_eq!(first.get::<u64>("seed")?, 7);
    /// # Ok::<(), shardpoint::BoxError>(())
    /// ```
    pub fn process_metadata(&self, process: usize) -> Result<Metadata> {
        self.reading(|| self.reader.process_metadata(process))
    }

    /// The names of the blobs, in order.
    pub fn blob_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.reader.blob_names().into_iter()
    }

    /// Reads and checks a blob.
    pub fn blob(&self, name: &str) -> Result<Vec<u8>> {
        self.reading(|| self.reader.blob(name))
    }

    /// Checks a blob, and returns the path of its file for other code to read. Only a checkpoint
    /// on a local disk has one.
    pub fn blob_path(&self, name: &str) -> Result<PathBuf> {
        self.reading(|| self.reader.blob_path(name))
    }

    /// Whether it is a checkpoint of ours in a store that is slower than a job's own network.
    fn is_slow_to_read(&self) -> bool {
        matches!(&self.reader, FormatReader::Own(own) if own.location.capabilities().has_high_latency)
    }

    /// Runs `read`, and names the checkpoint in its error. Files that are missing because the whole
    /// checkpoint was removed are not reported as damage.
    fn reading<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().map_err(|mut error| {
            if error.kind() == ErrorKind::Damaged && self.reader.is_gone() {
                error = removed();
            } else if error.kind() == ErrorKind::Damaged && self.is_one_hosts_part() {
                error = error.advise(
                    "this directory has only one host's part of the checkpoint, so restore it through \
                     its run with `per_host`, or from the run's mirror",
                );
            }
            (self.is_damaged).fetch_or(error.kind() == ErrorKind::Damaged, Ordering::Relaxed);
            error.context(format_args!("cannot read {:?}", self.path))
        })
    }
}

/// Whether PyTorch has saved its distributed checkpoint over ours. In a bucket that takes a request,
/// so only a path that a program saves to again and again is looked at.
fn is_saved_over(location: &Location, manifest: &Manifest) -> Result<bool> {
    let capabilities = location.capabilities();
    let is_overwritten = manifest.layout == Layout::Packed && !manifest.side_files.is_empty();
    if manifest.step.is_some() || (capabilities.has_high_latency && !is_overwritten) {
        return Ok(false);
    }
    match location.open_if_exists(PYTORCH_METADATA, Access::Any) {
        Err(error) if capabilities.may_hide_absence && error.kind() == ErrorKind::Io => Ok(false),
        found => found.map(|file| file.is_some()),
    }
}

fn cannot_open(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("cannot open {path:?}"))
}

fn removed() -> Error {
    Error::new(ErrorKind::NotFound, "it was removed after it was opened")
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.path)
            .field("attempt", &self.manifest.attempt)
            .field("arrays", &self.arrays().len())
            .finish()
    }
}

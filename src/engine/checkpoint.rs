//! The entry points for restoring.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::builder::CheckpointerBuilder;
use super::request::{ArrayRequest, Restored, Targets};
use super::restore::{self, ArrayRead, RestoreStats, Survey};
use super::scatter::Destination;
use super::state::insert_unique;
use super::{Engine, blobs};
use crate::array::host::NewArray;
use crate::array::target::Target;
use crate::error::{Error, ErrorKind, Result, list_names};
use crate::format::array_meta::ArrayMeta;
use crate::format::manifest::{self, ArrayInfo, BlobInfo, Manifest};
use crate::format::metadata::Metadata;
use crate::store::Location;

/// A committed checkpoint, open for reading.
///
/// A restore reads only the blocks that it needs, and checks each against its checksum.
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
    engine: Arc<Engine>,
    /// As the caller wrote it.
    path: PathBuf,
    location: Location,
    manifest: Manifest,
    /// One for each array of the manifest.
    metas: Vec<OnceLock<Box<ArrayMeta>>>,
}

impl Checkpoint {
    /// Reads the manifest, and nothing else. The first restore starts threads and takes up to 64
    /// MiB, which the checkpoint keeps until it is dropped.
    /// [`Checkpointer::open`](crate::Checkpointer::open) uses a checkpointer's instead.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_on(CheckpointerBuilder::streaming().engine()?, path.as_ref())
    }

    pub(super) fn open_on(engine: Arc<Engine>, path: &Path) -> Result<Self> {
        let opened =
            Location::parse(path, &engine.disk).and_then(|at| Ok((Manifest::read(&at)?, at)));
        let (manifest, location) =
            opened.map_err(|e| e.context(format_args!("cannot open {path:?}")))?;
        Ok(Self {
            engine,
            path: path.to_owned(),
            location,
            metas: manifest.arrays.iter().map(|_| OnceLock::new()).collect(),
            manifest,
        })
    }

    /// The saved arrays, in the order of their names.
    pub fn arrays(&self) -> &[ArrayInfo] {
        &self.manifest.arrays
    }

    /// The user's metadata.
    pub fn metadata(&self) -> &Metadata {
        &self.manifest.metadata
    }

    /// The names of the blobs, in order.
    pub fn blob_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.manifest.blobs.iter().map(|blob| blob.name.as_str())
    }

    /// Reads and checks a blob.
    pub fn blob(&self, name: &str) -> Result<Vec<u8>> {
        self.reading(|| blobs::read(&self.location, self.find_blob(name)?))
    }

    /// Checks a blob, and returns the path of its file for other code to read.
    pub fn blob_path(&self, name: &str) -> Result<PathBuf> {
        self.reading(|| {
            let info = self.find_blob(name)?;
            blobs::check(&self.location, info)?;
            self.location.local_path(&info.path)
        })
    }

    /// Begins a request to read the array `name` into new memory.
    pub fn array(&self, name: &str) -> Result<ArrayRequest<'_>> {
        let missing =
            || Error::new(ErrorKind::NotFound, "the checkpoint lacks it").with_array(name);
        let position = self.reading(|| self.position(name).ok_or_else(missing))?;
        Ok(ArrayRequest::new(self, &self.arrays()[position]))
    }

    /// Reads every array into new memory, each in one piece.
    pub fn read_all(&self) -> Result<Restored> {
        self.read(
            self.arrays()
                .iter()
                .map(|info| ArrayRequest::new(self, info)),
        )
    }

    /// Reads these arrays into new memory, all at once.
    pub fn read<'c>(
        &self,
        requests: impl IntoIterator<Item = ArrayRequest<'c>>,
    ) -> Result<Restored> {
        self.reading(|| {
            let mut new = BTreeMap::new();
            for request in requests {
                let ArrayRequest {
                    info,
                    shape,
                    dtype,
                    sharding,
                    ..
                } = request;
                let array = if std::ptr::eq(request.checkpoint, self) {
                    check_growth(info, &shape).and_then(|()| NewArray::new(dtype, shape, sharding))
                } else {
                    Err(Error::invalid("the request was made on another checkpoint"))
                };
                let array = array.map_err(|error| error.with_array(&info.name))?;
                insert_unique(&mut new, request.name, (info, array))?;
            }
            let mut targets = Targets::partial();
            for (name, (info, array)) in &mut new {
                let target = array.target()?.saved_as(&info.name);
                targets.insert(name, target.allow_growth().allow_cast())?;
            }
            let stats = self.fill(&mut targets, Contents::Zeros)?;
            let arrays = new
                .into_iter()
                .map(|(name, (_, array))| (name, array.finish()));
            let arrays = arrays.collect();
            Ok(Restored { arrays, stats })
        })
    }

    /// Restores into the caller's buffers, all at once.
    ///
    /// Names, shapes and dtypes are checked before any buffer is touched. After any other error,
    /// what the buffers hold is not to be trusted.
    pub fn restore_into(&self, targets: &mut Targets<'_>) -> Result<RestoreStats> {
        self.reading(|| self.fill(targets, Contents::Any))
    }

    /// Reads everything, and returns one error for each file that is damaged or cannot be read.
    pub fn verify(&self) -> Result<Vec<Error>> {
        self.verify_with_progress(|_| ())
    }

    /// [`verify`](Self::verify), which tells `on_progress` how many more bytes of the arrays it has
    /// read.
    pub fn verify_with_progress(&self, on_progress: impl Fn(u64) + Sync) -> Result<Vec<Error>> {
        // What an earlier restore read may have been damaged since.
        let metas: Vec<_> = self.metas.iter().map(|_| OnceLock::new()).collect();
        let reads = self
            .arrays()
            .iter()
            .zip(&metas)
            .map(|(info, meta)| ArrayRead {
                info,
                meta,
                destination: None,
            });
        let (location, damage) = (&self.location, Mutex::default());
        let survey = Survey {
            damage: &damage,
            on_progress: &on_progress,
        };
        self.reading(|| {
            restore::run(&self.engine, location, &Vec::from_iter(reads), Some(survey))
        })?;

        let mut damage = damage.into_inner();
        damage.extend(Manifest::read(location).err());
        let groups = manifest::group_paths(self.arrays().iter()).into_iter();
        damage.extend(groups.filter_map(|path| manifest::check_group(location, path).err()));
        damage.extend(
            self.manifest
                .blobs
                .iter()
                .filter_map(|b| blobs::check(location, b).err()),
        );
        if let Some(shortage) = damage.iter().find(|error| error.is_shortage()) {
            return self.reading(|| Err(shortage.clone()));
        }
        damage.sort_by_cached_key(|error| (error.key().map(str::to_owned), error.to_string()));
        damage.dedup_by(|a, b| a.key() == b.key());
        Ok(damage)
    }

    fn reading<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().map_err(|error| error.context(format_args!("cannot read {:?}", self.path)))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.arrays()
            .binary_search_by_key(&name, ArrayInfo::name)
            .ok()
    }

    fn find_blob(&self, name: &str) -> Result<&BlobInfo> {
        let blobs = &self.manifest.blobs;
        let found = blobs.binary_search_by_key(&name, |blob| &blob.name);
        let missing = |_| Error::new(ErrorKind::NotFound, format!("there is no blob {name:?}"));
        Ok(&blobs[found.map_err(missing)?])
    }

    fn fill(&self, targets: &mut Targets<'_>, contents: Contents) -> Result<RestoreStats> {
        self.engine.owner.check_may_restore()?;
        let positions = self.match_targets(targets)?;
        let reads = (targets.targets.values_mut().zip(positions)).map(|(target, position)| {
            let info = &self.arrays()[position];
            let mut destination = Destination::new(target, &info.shape, info.dtype);
            if contents == Contents::Any {
                destination.zero_growth();
            }
            ArrayRead {
                info,
                meta: &self.metas[position],
                destination: Some(destination),
            }
        });
        restore::run(&self.engine, &self.location, &Vec::from_iter(reads), None)
    }

    /// The position in the manifest of each target's array, if they all fit.
    fn match_targets(&self, targets: &Targets<'_>) -> Result<Vec<usize>> {
        let (mut positions, mut missing) = (Vec::new(), Vec::new());
        for (name, target) in &targets.targets {
            let name = target.saved_name.as_ref().unwrap_or(name);
            match self.position(name) {
                Some(position) => positions.push(position),
                None => missing.push(name.as_str()),
            }
        }
        let mut faults = Vec::new();
        if !missing.is_empty() {
            faults.push(format!("the checkpoint lacks {}", list_names(&missing)));
        }
        if !targets.is_partial {
            let mut names: Vec<_> = self.arrays().iter().map(|info| Some(info.name())).collect();
            positions
                .iter()
                .for_each(|&position| names[position] = None);
            let left_over: Vec<_> = names.into_iter().flatten().collect();
            if !left_over.is_empty() {
                let names = list_names(&left_over);
                faults.push(format!(
                    "there is no target for {names} (a partial restore allows that)"
                ));
            }
        }
        if !faults.is_empty() {
            return Err(Error::new(ErrorKind::Mismatch, faults.join("; ")));
        }
        for (target, &position) in targets.targets.values().zip(&positions) {
            let info = &self.arrays()[position];
            check_fit(info, target).map_err(|error| error.with_array(&info.name))?;
        }
        Ok(positions)
    }
}

/// What the buffers of a restore hold beforehand.
#[derive(PartialEq)]
enum Contents {
    Zeros,
    Any,
}

fn check_fit(saved: &ArrayInfo, target: &Target<'_>) -> Result<()> {
    check_growth(saved, &target.shape)?;
    let message = if saved.shape != target.shape && !target.may_grow {
        let (saved, asked) = (&saved.shape, &target.shape);
        format!("it was saved with shape {saved:?}, not {asked:?}; allow growth to fill with zeros")
    } else if saved.dtype != target.dtype && !target.may_cast {
        let (saved, asked) = (saved.dtype, target.dtype);
        format!("it was saved as {saved}, not {asked}; allow a cast to convert it")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Mismatch, message))
}

fn check_growth(saved: &ArrayInfo, shape: &[usize]) -> Result<()> {
    let saved = &saved.shape;
    if saved.len() == shape.len() && saved.iter().zip(shape).all(|(saved, new)| saved <= new) {
        return Ok(());
    }
    let message = format!("it was saved with shape {saved:?}, which does not fit in {shape:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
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

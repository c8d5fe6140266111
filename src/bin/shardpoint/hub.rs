//! A model in one or more safetensors files, as a model hub lays it out.

use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use shardpoint::{Checkpointer, DType, Metadata, Region};

use crate::input;
use crate::model::Entry;
use crate::safetensors_file::SafetensorsFile;

pub const INDEX_FILE: &str = "model.safetensors.index.json";
pub const SINGLE_FILE: &str = "model.safetensors";
const MAX_INDEX_BYTES: usize = 1 << 30;

pub struct Hub {
    files: Vec<SafetensorsFile>,
    /// The file and dtype of each tensor.
    tensors: BTreeMap<String, (usize, DType)>,
    /// The `__metadata__` of all the files.
    pub metadata: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Hub {
    /// Opens a safetensors file, an index, or a folder with either. `None` if `path` is none of
    /// them.
    pub fn detect(path: &Path, reader: &Checkpointer) -> Result<Option<Self>> {
        let is_there = |path: &Path| match shardpoint::is_url(path) {
            true => input::is_object(path, reader),
            false => Ok(path.is_symlink() || path.exists()),
        };
        let is_file = match shardpoint::is_url(path) {
            true => is_there(path)?,
            false => path.exists() && !path.is_dir(),
        };
        if !is_file {
            let (index, single) = (path.join(INDEX_FILE), path.join(SINGLE_FILE));
            if is_there(&path.join("zarr.json"))? {
                Ok(None)
            } else if is_there(&index)? {
                Self::from_index(&index, reader)
                    .context(INDEX_FILE)
                    .map(Some)
            } else if is_there(&single)? {
                Self::new(vec![
                    SafetensorsFile::open(&single, reader).context(SINGLE_FILE)?,
                ])
                .map(Some)
            } else {
                Ok(None)
            }
        } else if path.file_name().is_some_and(|name| {
            ["zarr.json", ".zarray", "index"]
                .iter()
                .any(|own| name == *own)
        }) {
            bail!("it is a file of a checkpoint or array; give the checkpoint's directory");
        } else if path
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            Self::from_index(path, reader).map(Some)
        } else {
            Self::new(vec![SafetensorsFile::open(path, reader)?]).map(Some)
        }
    }

    fn from_index(path: &Path, reader: &Checkpointer) -> Result<Self> {
        let (file, len_bytes) = input::open(path, reader)?;
        ensure!(
            len_bytes <= MAX_INDEX_BYTES,
            "it is larger than the limit of 1 GiB"
        );
        let mut bytes = vec![0; len_bytes];
        file.fill(0, &mut bytes)?;
        let index: Index = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
            .context("it is not a valid index")?;

        let names: BTreeSet<&Path> = index.weight_map.values().map(Path::new).collect();
        let mut files = BTreeMap::new();
        for name in names {
            let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            ensure!(
                name.components().all(stays),
                "the file {name:?} is outside the folder"
            );
            if let Slot::Vacant(slot) = files.entry(path.with_file_name(name)) {
                let file = SafetensorsFile::open(slot.key(), reader)
                    .with_context(|| format!("{name:?}"))?;
                slot.insert(file);
            }
        }
        for (tensor, name) in &index.weight_map {
            let tensors = &files[&path.with_file_name(name)].header.tensors;
            ensure!(
                tensors.contains_key(tensor),
                "it puts {tensor:?} in {name:?}, which lacks it"
            );
        }
        Self::new(files.into_values().collect())
    }

    /// Takes every tensor of every file, so that none is lost to an index that leaves it out.
    fn new(files: Vec<SafetensorsFile>) -> Result<Self> {
        let (mut tensors, mut metadata) = (BTreeMap::new(), Metadata::default());
        for (position, file) in files.iter().enumerate() {
            for (name, info) in &file.header.tensors {
                let dtype = info
                    .dtype
                    .try_into()
                    .with_context(|| format!("array {name:?}"))?;
                if let Some((other, _)) = tensors.insert(name.clone(), (position, dtype)) {
                    let (first, second) = (&files[other].path, &file.path);
                    bail!("duplicate name: {name:?} is in both {first:?} and {second:?}");
                }
            }
            for (key, value) in &file.header.metadata {
                if metadata
                    .get::<String>(key)
                    .is_ok_and(|first| first != *value)
                {
                    let renamed = format!("{}:{key}", file_name(file));
                    log::warn!(
                        "the files disagree on the metadata {key:?}; keeping {renamed:?} too"
                    );
                    metadata.set(renamed, value)?;
                } else {
                    metadata.set(key, value)?;
                }
            }
        }
        Ok(Self {
            files,
            tensors,
            metadata,
        })
    }

    pub fn entries(&self) -> Vec<Entry> {
        let describe = |(name, &(file, dtype)): (&String, &(usize, DType))| Entry {
            name: name.clone(),
            shape: self.files[file].header.tensors[name].shape.clone(),
            dtype,
            sharding: None,
            is_frozen: false,
            path: file_name(&self.files[file]),
        };
        self.tensors.iter().map(describe).collect()
    }

    pub fn only_header(&self) -> Option<&[u8]> {
        match self.files.as_slice() {
            [file] => Some(&file.json),
            _ => None,
        }
    }

    pub fn read(&self, wanted: &Entry, region: &Region, out: &mut [u8]) -> Result<()> {
        let file = &self.files[self.tensors[&wanted.name].0];
        file.read(&wanted.name, region, wanted.dtype, out)
    }
}

fn file_name(file: &SafetensorsFile) -> String {
    file.path
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string()
}

//! Reads one safetensors file with `pread`. A mapping would kill the process if the file shrank.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use shardpoint::{DType, Region};

pub const METADATA_KEY: &str = "__metadata__";
/// The length of the header comes first.
pub const PREFIX_BYTES: usize = 8;
/// The format's own limit.
pub const MAX_HEADER_BYTES: usize = 100_000_000;
/// Casts and short rows go through scratch memory of this size.
const WINDOW_BYTES: usize = 128 << 10;
/// Rows that begin this close together cost more as a call each than as copies out of the window.
const NEAR_BYTES: usize = 4096;

/// The JSON at the start of a file, with every tensor's size checked against its shape.
#[derive(Default)]
pub struct Header {
    pub metadata: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, TensorInfo>,
}

impl Header {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let header: Self = serde_json::from_slice(json).context("its header is not valid")?;
        let mut tensors = Vec::from_iter(header.tensors.clone());
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        safetensors::tensor::Metadata::new(None, tensors).context("its header is not valid")?;
        Ok(header)
    }

    pub fn data_bytes(&self) -> usize {
        let ends = self.tensors.values().map(|info| info.data_offsets.1);
        ends.max().unwrap_or(0)
    }
}

// By hand, because a map would keep only the last of two tensors with one name.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else if self
                .tensors
                .insert(name.clone(), map.next_value()?)
                .is_some()
            {
                return Err(de::Error::custom(format!("duplicate name {name:?}")));
            }
        }
        Ok(self)
    }
}

pub struct SafetensorsFile {
    pub path: PathBuf,
    pub json: Vec<u8>,
    pub header: Header,
    file: File,
}

impl SafetensorsFile {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        let len = file.metadata()?.len() as usize;
        let mut prefix = [0; PREFIX_BYTES];
        ensure!(
            len >= PREFIX_BYTES,
            "it is not a safetensors file: it has only {len} bytes"
        );
        file.read_exact_at(&mut prefix, 0)?;
        if &prefix == b"version " {
            bail!("it is a Git LFS pointer, not the model itself; run `git lfs pull`");
        }
        let json_bytes = usize::from_le_bytes(prefix);
        ensure!(
            json_bytes <= MAX_HEADER_BYTES.min(len - PREFIX_BYTES),
            "it is not a safetensors file, or is cut short: it claims a header of {json_bytes} \
             bytes, and has {len} in all"
        );
        let mut json = vec![0; json_bytes];
        file.read_exact_at(&mut json, PREFIX_BYTES as u64)?;
        let header = Header::parse(&json)?;
        let expected = header
            .data_bytes()
            .saturating_add(PREFIX_BYTES + json_bytes);
        let how = if len < expected {
            "cut short"
        } else {
            "too long"
        };
        ensure!(
            len == expected,
            "it is {how}: it has {len} bytes, and its header says {expected}"
        );
        Ok(Self {
            path: path.to_owned(),
            json,
            header,
            file,
        })
    }

    /// Fills `out` with a region of the tensor `name`, cast to `to`.
    pub fn read(&self, name: &str, region: &Region, to: DType, mut out: &mut [u8]) -> Result<()> {
        let info = &self.header.tensors[name];
        let from = DType::try_from(info.dtype)?;
        let (row_len, rows) = rows(&info.shape, region);
        let start = PREFIX_BYTES + self.json.len() + info.data_offsets.0;
        let last = region.ranges().iter().map(|range| range.end - 1);
        let end = start + (position(&info.shape, last) + 1) * from.size();

        let (mut window, mut window_start, mut rows) = (Vec::new(), 0, rows.peekable());
        while let Some(row) = rows.next() {
            let is_near = |next: &usize| (next - row) * from.size() <= NEAR_BYTES;
            let is_next_near = rows.peek().is_some_and(is_near);
            let (mut offset, row_out);
            offset = start + row * from.size();
            (row_out, out) = out.split_at_mut(row_len * to.size());
            if from == to && !is_next_near {
                self.read_at(offset, row_out)?;
                continue;
            }
            for part in row_out.chunks_mut(WINDOW_BYTES / from.size() * to.size()) {
                let len = part.len() / to.size() * from.size();
                if offset + len > window_start + window.len() {
                    let ahead = WINDOW_BYTES.min(end - offset);
                    window.resize(if is_next_near { ahead } else { len }, 0);
                    window_start = offset;
                    self.read_at(offset, &mut window)?;
                }
                shardpoint::cast(from, &window[offset - window_start..][..len], to, part)?;
                offset += len;
            }
        }
        Ok(())
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        (self.file.read_exact_at(out, offset as u64))
            .with_context(|| format!("cannot read {:?}", self.path))
    }
}

fn position(shape: &[usize], index: impl Iterator<Item = usize>) -> usize {
    (shape.iter().zip(index)).fold(0, |position, (extent, i)| position * extent + i)
}

/// The length of the runs that a non-empty region has in a row-major array, and where each begins.
fn rows<'a>(shape: &[usize], region: &'a Region) -> (usize, impl Iterator<Item = usize> + use<'a>) {
    let ranges = region.ranges();
    let cut_axis = (0..shape.len()).rfind(|&axis| ranges[axis].len() < shape[axis]);
    let (outer, inner) = ranges.split_at(cut_axis.unwrap_or(0));
    let row_len: usize = inner.iter().map(ExactSizeIterator::len).product();
    let first = position(shape, ranges.iter().map(|range| range.start));
    let strides: Vec<usize> = (1..=outer.len())
        .map(|a| shape[a..].iter().product())
        .collect();
    let starts = (0..region.len() / row_len).map(move |mut row| {
        (outer.iter().zip(&strides).rev()).fold(first, |start, (range, stride)| {
            let i = row % range.len();
            row /= range.len();
            start + i * stride
        })
    });
    (row_len, starts)
}

//! The names of the files in an array's directory.

use crate::spec::metadata::ZarrMetadata;
use crate::spec::version::Version;

/// A directory with one of these is an array or a group.
pub const NODE_FILES: [&str; 3] = ["zarr.json", ".zarray", ".zgroup"];
const DRAFT_PREFIX: &str = ".shardpoint-";
/// TensorStore leaves files with this ending out of its listings.
const DRAFT_SUFFIX: &str = ".__lock";

pub struct ChunkKeys {
    has_prefix: bool,
    separator: &'static str,
}

impl ChunkKeys {
    pub fn of(metadata: &ZarrMetadata) -> Self {
        let encoding = &metadata.json["chunk_key_encoding"];
        let separator = match metadata.version {
            Version::V2 => &metadata.json["dimension_separator"],
            Version::V3 => &encoding["configuration"]["separator"],
        };
        Self {
            has_prefix: encoding["name"] == "default",
            separator: if separator == "/" { "/" } else { "." },
        }
    }

    pub fn key(&self, index: &[usize]) -> String {
        let mut parts = Vec::from_iter(index.iter().map(usize::to_string));
        if self.has_prefix || parts.is_empty() {
            parts.insert(0, if self.has_prefix { "c" } else { "0" }.to_owned());
        }
        parts.join(self.separator)
    }
}

/// Whether a chunk key can begin with a file or directory of this name.
pub fn is_chunk(name: &str) -> bool {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
    name == "c"
        || name
            .strip_prefix("c.")
            .unwrap_or(name)
            .split('.')
            .all(is_number)
}

/// The name under which an attempt writes the file `what`, until it publishes.
pub fn draft(attempt: &str, what: &str) -> String {
    format!("{DRAFT_PREFIX}{attempt}-{what}{DRAFT_SUFFIX}")
}

/// The attempt that a file is a draft of.
pub fn attempt_of(name: &str) -> Option<&str> {
    let inner = name
        .strip_prefix(DRAFT_PREFIX)?
        .strip_suffix(DRAFT_SUFFIX)?;
    Some(inner.split_once('-')?.0)
}

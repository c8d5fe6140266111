//! What a checkpoint looks like in a store. `docs/format.md` is the specification.
//!
//! This module turns values into stored bytes and back. The layers above it decide when that
//! happens, and on which thread.
//!
//! A save chooses an `Encoding` for each array, and gives each chunk to a `ChunkWriter`. It prints
//! the checksums that come back into the array's `zarr.json`, and ends with the `Manifest`. A
//! restore takes those steps in reverse: it reads the `Manifest`, asks an `ArrayStore` for each
//! array's `ArrayMeta`, and reads blocks with a `ChunkReader`.
//!
//! # The checkpoint
//!
//! | file | job |
//! |---|---|
//! | `manifest` | The root `zarr.json`, which lists everything else. |
//! | `inventory` | The files of a checkpoint that lies on several hosts. |
//! | `layout` | The choice among the Zarr, packed, Orbax and safetensors layouts. |
//! | `names` | The path of each array, blob and per-process file. |
//! | `metadata`, `value_check` | The user's small values, and which of them are refused. |
//! | `per_process` | The names of values that differ by process. |
//! | `python_tree` | The description of a tree that Python saved. |
//!
//! # One array
//!
//! | file | job |
//! |---|---|
//! | `array_info` | What the manifest says about an array. |
//! | `sharding_fields` | The stored form of its sharding. |
//! | `array_meta` | The array's own `zarr.json`: its grid, codecs and block checksums. |
//! | `array_store` | Finds that file and the chunks, in any layout. |
//!
//! # One chunk
//!
//! | file | job |
//! |---|---|
//! | `encoding`, `codec` | Whether a chunk is compressed, and the compressors. |
//! | `blosc` | The codec for floats. |
//! | `chunk_writer`, `chunk_reader` | Write a chunk, and read and check one. |
//! | `chunk_index` | The table that says where a chunk's inner chunks lie. |
//! | `checksum` | The CRC-32C of blocks. |
//!
//! # JSON
//!
//! | file | job |
//! |---|---|
//! | `json` | Reads and prints files, within the size limit. |
//! | `canonical` | A checksum that survives reprinting. |
//!
//! # Other tools' conventions
//!
//! | folder | job |
//! |---|---|
//! | `zarr` | Plain Zarr arrays, with no manifest and with any of the usual codecs. |
//! | `orbax` | The files that describe an Orbax tree. |
//! | `safetensors` | The files of a Hugging Face model, and the checksums that we add to them. |

pub mod array_info;
pub mod array_meta;
pub mod array_store;
#[cfg(feature = "blosc")]
mod blosc;
pub mod canonical;
pub mod checksum;
mod chunk_index;
pub mod chunk_reader;
pub mod chunk_writer;
pub mod codec;
pub mod encoding;
pub mod inventory;
pub mod json;
pub mod layout;
pub mod manifest;
pub mod metadata;
pub mod names;
pub mod orbax;
pub mod per_process;
pub mod python_tree;
pub mod safetensors;
pub mod sharding_fields;
mod value_check;
pub mod zarr;

//! OCDBT, TensorStore's B+tree of keys and values in a few files. Its specification is
//! `tensorstore/kvstore/ocdbt/index.rst`.

pub mod build;
mod manifest;
mod node;
pub mod store;
pub mod tree;
mod wire;

pub const MANIFEST_FILE: &str = "manifest.ocdbt";

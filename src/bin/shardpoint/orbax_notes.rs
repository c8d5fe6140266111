//! What the commands make of the notes on an Orbax tree.

use anyhow::Result;
use serde_json::{Map, Value};
use shardpoint::Metadata;

/// The keys of the metadata, but for these notes and Python's.
pub fn users_keys(metadata: &Metadata) -> impl Iterator<Item = &str> {
    metadata
        .keys()
        .filter(|key| ![Metadata::ORBAX_NOTES, Metadata::PYTHON_NOTES].contains(key))
}

/// By the name of each leaf. Malformed ones matter only to a save for Orbax, which refuses them.
pub fn read(metadata: &Metadata) -> Map<String, Value> {
    (metadata.notes(Metadata::ORBAX_NOTES).ok().flatten()).unwrap_or_default()
}

/// Takes out the tree's strings and empty nodes that are not `kept`, and the notes on all such leaves.
pub fn select(metadata: &mut Metadata, is_kept: impl Fn(&str) -> bool) -> Result<()> {
    let (kept, dropped): (Map<_, _>, _) = read(metadata)
        .into_iter()
        .partition(|(name, _)| is_kept(name));
    for (name, note) in &dropped {
        if note["type"].as_str().is_some_and(|kind| kind != "scalar") {
            metadata.remove(name);
        }
    }
    if !dropped.is_empty() && metadata.remove(Metadata::ORBAX_NOTES) && !kept.is_empty() {
        metadata.set(Metadata::ORBAX_NOTES, kept)?;
    }
    Ok(())
}

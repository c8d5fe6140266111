//! Finds the root of a database's newest version.

use super::MANIFEST_FILE;
use super::node::Reference;
use super::wire::{self, Extent, Input};
use crate::error::{Error, Result};
use crate::limits::{self, MAX_NODE_BYTES};
use crate::store::{Access, Location};

pub const MAGIC: u32 = 0x0cdb_3a2a;

enum Manifest {
    /// `None` if the tree is empty.
    Single(Option<Reference>),
    /// The versions are in files named by their generation.
    Numbered,
}

/// The root, and the file that names it.
pub fn read_root(location: &Location) -> Result<(Option<Reference>, String)> {
    if let Manifest::Single(root) = read(location, MANIFEST_FILE)? {
        return Ok((root, MANIFEST_FILE.to_owned()));
    }
    let entries = location
        .store
        .list(&location.path)
        .map_err(|cause| Error::io("list it", cause))?;
    let is_numbered = |name: &String| {
        let digits = name.strip_prefix("manifest.").unwrap_or_default();
        digits.len() == 16 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    };
    let names = entries
        .into_iter()
        .filter_map(|entry| entry.name.into_string().ok());
    let newest = names.filter(is_numbered).max();
    match newest
        .map(|name| Ok::<_, Error>((read(location, &name)?, name)))
        .transpose()?
    {
        Some((Manifest::Single(root), name)) => Ok((root, name)),
        _ => Err(
            Error::damaged("the numbered manifest that goes with it is missing")
                .with_key(MANIFEST_FILE),
        ),
    }
}

fn read(location: &Location, key: &str) -> Result<Manifest> {
    let read = || {
        let file = location.open(key, Access::Any)?;
        limits::check(
            "bytes in an OCDBT manifest",
            file.len_bytes(),
            MAX_NODE_BYTES,
        )?;
        parse(&wire::open(MAGIC, &file.read_to_vec(0, file.len_bytes())?)?)
    };
    read().map_err(|error| error.with_key(key))
}

fn parse(body: &[u8]) -> Result<Manifest> {
    let mut input = Input::new(body);
    let (_uuid, kind) = (input.array::<16>()?, input.number()?);
    let (_size_limits, _arity) = (input.column(2)?, input.array::<1>()?);
    match input.number()? {
        0 => {}
        1 => input.skip(size_of::<i32>()).map(|_level| ())?,
        method => return Err(wire::unknown("compression", method)),
    }
    match kind {
        0 => {}
        1 => return input.end().map(|()| Manifest::Numbered),
        kind => return Err(wire::unknown("manifest kind", kind)),
    }

    let (files, count) = (input.files("")?, input.count()?);
    let newest = count
        .checked_sub(1)
        .ok_or_else(|| Error::damaged("it lists no version"))?;
    let (_generations, height) = (input.column(count)?, input.take(count)?[newest]);
    let mut next = || Ok::<_, Error>(input.column(count)?[newest]);
    let (file, offset, len_bytes, keys) = (next()?, next()?, next()?, next()?);
    // The sizes, the times, and then the nodes of older versions.
    input.column(2 * count)?;
    input.skip(size_of::<u64>() * count)?;
    let older = input.count()?;
    input.column(5 * older)?;
    input.skip((size_of::<u64>() + 1) * older)?;
    input.end()?;

    if (offset, len_bytes, keys) == (usize::MAX, usize::MAX, 0) {
        return Ok(Manifest::Single(None));
    }
    let extent = Extent::new(&files, file, offset, len_bytes)?;
    Ok(Manifest::Single(Some(Reference {
        extent,
        height,
        keys,
        prefix_bytes: 0,
    })))
}

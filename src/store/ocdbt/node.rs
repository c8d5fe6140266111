//! One node of the B+tree.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::wire::{self, DataFile, Extent, Input, Strings};
use crate::error::{Error, Result};

pub const MAGIC: u32 = 0x0cdb_20de;

/// What a parent says of a node.
pub struct Reference {
    pub extent: Extent,
    pub height: u8,
    /// In all of its leaves.
    pub keys: usize,
    /// How much of its lowest key all its keys begin with, and do not store.
    pub prefix_bytes: usize,
}

/// A node that is read when it is first needed.
pub struct Child {
    pub reference: Reference,
    pub node: OnceLock<Box<Node>>,
    pub loading: Mutex<()>,
}

impl From<Reference> for Child {
    fn from(reference: Reference) -> Self {
        Self {
            reference,
            node: OnceLock::new(),
            loading: Mutex::new(()),
        }
    }
}

/// The keys that a node may have: from the first, and below the second.
pub type Bounds<'a> = (&'a [u8], Option<&'a [u8]>);

pub struct Node {
    /// Whole, and in order. Those of an inner node are the lowest that each child may have.
    pub keys: Strings,
    pub entries: Entries,
    /// The memory that it takes.
    pub size_bytes: usize,
}

pub enum Entries {
    Values { body: Vec<u8>, values: Vec<Stored> },
    Children(Vec<Child>),
}

pub enum Stored {
    /// In the node's body.
    Inline(Range<usize>),
    Indirect(Extent),
}

impl Node {
    /// Heights fall on the way down, so no path through nodes that parse is a circle.
    pub fn parse(bytes: &[u8], reference: &Reference, (lowest, above): Bounds<'_>) -> Result<Self> {
        let body = wire::open(MAGIC, bytes)?;
        let mut input = Input::new(&body);
        let ([height], expected) = (input.array()?, reference.height);
        if height != expected {
            return Err(Error::damaged(format!(
                "its height is {height}, not {expected}: the tree leads in a circle, or to a wrong node"
            )));
        }
        let (files, count) = (input.files(reference.extent.file.base())?, input.count()?);
        let lengths = input.lengths(count)?;
        let shared = input.column(if height > 0 { count } else { 0 })?;
        let keys = input.strings(&lowest[..reference.prefix_bytes], lengths)?;
        let is_inside = |key: &[u8]| lowest <= key && above.is_none_or(|above| key < above);
        if !keys.iter().is_sorted_by(|a, b| a < b)
            || !keys.get(0).is_some_and(is_inside)
            || !keys.iter().next_back().is_some_and(is_inside)
        {
            return Err(Error::damaged(
                "its keys are out of order, or not those that belong there",
            ));
        }

        let paths = files.iter().map(|file| file.path.len());
        let size_bytes =
            body.len() + keys.size_bytes() + paths.sum::<usize>() + count * size_of::<Child>();
        let (entries, total) = if height == 0 {
            let values = read_values(&mut input, &files, count)?;
            input.end()?;
            (Entries::Values { body, values }, count)
        } else {
            let children = read_children(&mut input, &files, reference, &keys, shared)?;
            input.end()?;
            let counts = children.iter().map(|child| child.reference.keys);
            let total = counts.fold(0, usize::saturating_add);
            (Entries::Children(children), total)
        };
        if total != reference.keys {
            let expected = reference.keys;
            return Err(Error::damaged(format!(
                "it has {total} keys, but what refers to it says {expected}"
            )));
        }
        Ok(Self {
            keys,
            entries,
            size_bytes,
        })
    }
}

fn read_values(
    input: &mut Input<'_>,
    files: &[Arc<DataFile>],
    count: usize,
) -> Result<Vec<Stored>> {
    let (lengths, kinds) = (input.column(count)?, input.column(count)?);
    let indirect = kinds.iter().filter(|&&kind| kind == 1).count();
    let mut places = input
        .column(indirect)?
        .into_iter()
        .zip(input.column(indirect)?);
    let read = |(len_bytes, kind)| match kind {
        0 => input.skip(len_bytes).map(Stored::Inline),
        1 => {
            let (file, offset) = places.next().expect("each has a place");
            Extent::new(files, file, offset, len_bytes).map(Stored::Indirect)
        }
        _ => Err(Error::damaged("a value is neither inline nor in a file")),
    };
    lengths.into_iter().zip(kinds).map(read).collect()
}

fn read_children(
    input: &mut Input<'_>,
    files: &[Arc<DataFile>],
    parent: &Reference,
    keys: &Strings,
    shared: Vec<usize>,
) -> Result<Vec<Child>> {
    let mut next = || input.column(keys.len());
    let (file, offset, len_bytes, counts) = (next()?, next()?, next()?, next()?);
    let _sizes = (next()?, next()?);
    let read = |(i, key): (usize, &[u8])| {
        let prefix_bytes = parent.prefix_bytes.saturating_add(shared[i]);
        if prefix_bytes > key.len() {
            return Err(Error::damaged("a child's prefix is longer than its key"));
        }
        let extent = Extent::new(files, file[i], offset[i], len_bytes[i])?;
        Ok(Reference {
            extent,
            height: parent.height - 1,
            keys: counts[i],
            prefix_bytes,
        }
        .into())
    };
    keys.iter().enumerate().map(read).collect()
}

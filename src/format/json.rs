//! Reads and prints JSON files, within the size limit and with the crate's own errors.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, ErrorKind, Result};
use crate::store::{Access, Location, Reader};
use crate::{limits, spec};

/// Reads a file that must exist.
pub fn read(location: &Location, key: &str) -> Result<Value> {
    let bytes = read_bytes(&*location.open(key, Access::Any)?);
    bytes
        .and_then(|bytes| parse(&bytes))
        .map_err(|error| error.with_key(key))
}

/// Reads a file that another tool may have written, with the parser for specs. Returns `None` if it
/// is absent.
pub fn read_foreign(location: &Location, key: &str) -> Result<Option<Value>> {
    read_with(location, key, spec::text::parse)
}

/// Reads a file with a parser of the caller's choice. Returns `None` if it is absent.
pub fn read_with(
    location: &Location,
    key: &str,
    parse: fn(&[u8]) -> Result<Value>,
) -> Result<Option<Value>> {
    let read = |file: Box<dyn Reader>| parse(&read_bytes(&*file)?);
    let json = location
        .open_if_exists(key, Access::Any)?
        .map(read)
        .transpose();
    json.map_err(|error| error.invalid_to_damaged().with_key(key))
}

/// Reads a whole metadata file, unless it is past the size limit.
pub fn read_bytes(file: &dyn Reader) -> Result<Vec<u8>> {
    check_size(file.len_bytes())?;
    file.read_to_vec(0, file.len_bytes())
}

pub fn parse(bytes: &[u8]) -> Result<Value> {
    // Decoding drops a byte order mark, which an editor may have added.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    serde_json::from_str(&text).map_err(|cause| {
        if cause.to_string().starts_with("recursion limit") {
            return Error::limit("its JSON is nested deeper than the limit of 128 levels");
        }
        Error::caused(ErrorKind::Damaged, "it is not valid JSON", cause)
    })
}

pub fn print(value: &impl Serialize) -> Result<Vec<u8>> {
    print_large(value, 0)
}

/// Like [`print()`], for a text that is expected to have about `len_bytes`. A buffer that had to grow
/// would take up to three times that.
pub fn print_large(value: &impl Serialize, len_bytes: usize) -> Result<Vec<u8>> {
    let mut text = Vec::with_capacity(len_bytes);
    serde_json::to_writer(&mut text, value).map_err(unprintable)?;
    check_size(text.len()).map(|()| text)
}

pub fn check_size(len_bytes: usize) -> Result<()> {
    limits::check(
        "bytes in a metadata file",
        len_bytes,
        limits::MAX_METADATA_BYTES,
    )
}

pub fn to_value(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(unprintable)
}

fn unprintable(cause: serde_json::Error) -> Error {
    Error::caused(ErrorKind::InvalidInput, "cannot write it as JSON", cause)
}

/// Converts stored JSON to a type. A value that does not fit the type counts as damage.
pub fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(malformed)
}

pub fn malformed(cause: serde_json::Error) -> Error {
    Error::caused(ErrorKind::Damaged, "the metadata is malformed", cause)
}

/// A value with the checksum of its compact text, for a file that nothing else vouches for.
#[derive(Serialize, Deserialize)]
struct Sealed<T> {
    checksum: u32,
    contents: T,
}

/// Durably replaces the file `key` with `value` and its checksum. Only one writer may do so at a time.
pub fn write_sealed(location: &Location, key: &str, value: &impl Serialize) -> Result<()> {
    let contents = to_value(value)?;
    let checksum = crc_fast::crc32_iscsi(contents.to_string().as_bytes());
    let bytes = print(&Sealed { checksum, contents })?;
    let Location { store, path } = location;
    let draft = path.join(format!(".{key}"));
    let write = || {
        if location.capabilities().has_rename {
            // A job that was killed may have left its draft.
            crate::store::if_exists(store.remove_file(&draft))?;
        }
        store.replace(&path.join(key), &draft, &bytes, true)?;
        store.sync(path)
    };
    write().map_err(|cause| Error::io_at("write in", path, cause))
}

/// Reads and checks a file that [`write_sealed`] has written, if it is there.
pub fn read_sealed<T: DeserializeOwned>(location: &Location, key: &str) -> Result<Option<T>> {
    let unseal = |value| {
        let Sealed::<Value> { checksum, contents } = from_value(value)?;
        if crc_fast::crc32_iscsi(contents.to_string().as_bytes()) != checksum {
            return Err(Error::damaged("checksum mismatch: the file was changed"));
        }
        from_value(contents)
    };
    let read = read_foreign(location, key).and_then(|value| value.map(unseal).transpose());
    read.map_err(|error| error.with_key(key))
}

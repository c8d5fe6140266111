//! Uploads a single file to a bucket, which the command needs to write safetensors there.

use std::path::Path;
use std::sync::Arc;

use super::Checkpointer;
use crate::error::{Error, ErrorKind, Result};
use crate::store;
use crate::store::capabilities::PART_BYTES;
use crate::store::copy::ListedFile;
use crate::store::{Access, copy};

impl Checkpointer {
    /// The length of a file or an object, or `None` if it is absent.
    #[doc(hidden)]
    pub fn file_len_bytes(&self, path: impl AsRef<Path>) -> Result<Option<usize>> {
        let path = path.as_ref();
        let opened = self.locate(path).and_then(|file| {
            store::if_exists(file.store.open(&file.path, Access::Any))
                .map_err(|cause| Error::io("read it", cause))
        });
        let file = opened.map_err(|error| error.context(format_args!("cannot open {path:?}")))?;
        Ok(file.map(|file| file.len_bytes()))
    }

    /// Copies a file to a new object at an `s3://` or `gs://` URL, in parallel parts and within the
    /// budget. The object appears whole or not at all, and an existing one is refused. On GCS, one
    /// of over 8 MiB can still replace another that appears in the same moment.
    #[doc(hidden)]
    pub fn upload_file(&self, file: impl AsRef<Path>, url: impl AsRef<Path>) -> Result<()> {
        let url = url.as_ref();
        self.upload(file.as_ref(), url).map_err(|error| {
            let error = error.occupied_if_refused();
            error.context(format_args!("cannot upload to {url:?}"))
        })
    }

    fn upload(&self, file: &Path, url: &Path) -> Result<()> {
        self.runtime.id.check_may_restore()?;
        let from = self.locate(file)?;
        let to = self.locate(url)?;
        let len_bytes = self.file_len_bytes(file)?.ok_or_else(|| {
            let absent = Error::new(ErrorKind::NotFound, "there is no such file");
            absent.context(format_args!("cannot open {file:?}"))
        })?;
        let name = from.path.file_name();
        let Some(name) = name.filter(|_| to.capabilities().writes_in_parts) else {
            let message = "only a file can be uploaded, and only to s3:// or gs://";
            return Err(Error::invalid(message));
        };
        let listed = ListedFile {
            key: name.to_string_lossy().into_owned(),
            len_bytes,
        };
        let failure = Arc::default();
        let to = to.cancelled_by(&failure);
        copy::copy_within_budget(
            &self.runtime,
            &from.parent(),
            &[listed],
            Some(&|_, access| to.create("", access)),
            failure,
        )?;
        // An earlier upload to this URL that was killed may have left parts behind.
        if len_bytes > PART_BYTES {
            to.abort_uploads(|rest| rest.is_empty());
        }
        Ok(())
    }
}

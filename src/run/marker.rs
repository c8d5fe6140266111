//! The file that names a run, and says which job may save in it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::directory::Directory;
use crate::error::{Error, ErrorKind, Result};
use crate::format::json;

use crate::store::beside::Purpose;

use crate::store::{Access, dirs, ids, if_there};

pub const MARKER_FILE: &str = crate::store::RUN_FILE;

#[derive(Serialize, Deserialize)]
pub struct Marker {
    /// The manifests of the run's own steps repeat it.
    pub id: String,
    /// The job that began to save last.
    pub writer: String,
    /// The writers that the mirror may still name, as it was out of reach when this job began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<String>,
}

pub fn taken_over() -> Error {
    Error::new(
        ErrorKind::Occupied,
        "another job has begun to save in this run; to take it back, open it again",
    )
}

impl Directory {
    pub fn has_marker(&self) -> Result<bool> {
        Ok(self.0.open_if_there(MARKER_FILE, Access::Any)?.is_some())
    }

    /// `None` until the first save.
    pub fn id(&self) -> Result<Option<String>> {
        Ok(self.marker()?.map(|marker| marker.id))
    }

    pub fn check_newest(&self, step: u64) -> Result<()> {
        let Some(newest) = self.newest()?.filter(|&newest| newest >= step) else {
            return Ok(());
        };
        let message = format!(
            "the run has step {newest} already, and a new step must come after it; to train on \
                 from an earlier step, rewind to that first"
        );
        Err(Error::new(ErrorKind::Occupied, message))
    }

    pub fn marker(&self) -> Result<Option<Marker>> {
        let marker = json::read_foreign(&self.0, MARKER_FILE)
            .and_then(|marker| marker.map(json::from_value).transpose());
        marker.map_err(|error| match error.kind() {
            ErrorKind::Damaged => (error.with_key(MARKER_FILE))
                .advise("remove the file to go on, after which the steps so far are never pruned"),
            _ => error,
        })
    }

    /// Shuts out an earlier job that is still running. A later step of its own would otherwise
    /// become the newest, and prune this job's. `id` is for a run that has none yet.
    pub fn take_over(
        &self,
        id: Option<String>,
        writer: &str,
        earlier: Vec<String>,
    ) -> Result<Marker> {
        let (store, dir) = (&*self.0.store, &self.0.path);
        let cannot_write = |cause| Error::io_at("write in", dir, cause);
        dirs::create_below(store, Path::new("/"), dir).map_err(cannot_write)?;
        let _lock = self.lock()?;
        let id = self.id()?.or(id).map_or_else(ids::random, Ok)?;
        let marker = Marker {
            id,
            writer: writer.to_owned(),
            earlier,
        };
        let (bytes, draft) = (
            json::print(&json::to_value(&marker)?)?,
            dir.join(format!(".{MARKER_FILE}")),
        );
        // The step's commit syncs this name with its own.
        let cleared = (!self.0.is_remote()).then(|| if_there(store.remove_file(&draft)));
        let written = cleared
            .transpose()
            .and_then(|_| store.replace(&dir.join(MARKER_FILE), &draft, &bytes, true));
        written.map_err(cannot_write)?;
        for directory in [self, &self.frozen()] {
            directory.retire(|_, purpose, _| purpose == Purpose::Attempt)?;
        }
        Ok(marker)
    }
}

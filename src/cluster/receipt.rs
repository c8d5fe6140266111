//! A process's word that its chunks are durable, with their checksums.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::coordinator::Coordinator;
use crate::error::{BoxError, Error, ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub attempt: String,
    /// Processes that planned different saves must not be put together.
    pub plan_digest: u32,
    pub chunks: Vec<ChunkSums>,
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChunkSums {
    pub array: usize,
    pub chunk: usize,
    pub sums: Vec<u32>,
}

impl Receipt {
    /// Hands in this receipt and collects everyone's. Returns their chunks, in order.
    pub fn gather(self, coordinator: &dyn Coordinator) -> Result<Vec<ChunkSums>> {
        let failed = |cause| Error::caused(ErrorKind::Io, "cannot gather the receipts", cause);
        self.exchange(coordinator).map_err(failed)
    }

    fn exchange(self, coordinator: &dyn Coordinator) -> Result<Vec<ChunkSums>, BoxError> {
        let key = |process: usize| format!("shardpoint/{}/receipt/{process}", self.attempt);
        coordinator.put(
            &key(coordinator.process_index()),
            &serde_json::to_vec(&self)?,
        )?;
        let mut chunks = Vec::new();
        for process in 0..coordinator.process_count() {
            let bytes = (coordinator.get(&key(process), TIMEOUT)?)
                .ok_or_else(|| format!("none came from process {process} in {TIMEOUT:?}"))?;
            coordinator.delete(&key(process))?;
            let receipt: Self = serde_json::from_slice(&bytes)?;
            if (&receipt.attempt, receipt.plan_digest) != (&self.attempt, self.plan_digest) {
                return Err(format!("process {process} planned another save").into());
            }
            chunks.extend(receipt.chunks);
        }
        chunks.sort_unstable();
        Ok(chunks)
    }
}

//! The end of a save, on the commit thread. `docs/design.md` says why this order is safe.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::dispatch::Writes;
use super::failure::catch_panic;
use super::handle::SaveStats;
use super::job::{Job, Unsynced};
use super::options::Callback;
use super::{Engine, blobs, threads};
use crate::cluster::coordinator::Coordinator;
use crate::cluster::receipt::{ChunkSums, Receipt};
use crate::error::{Error, ErrorKind, Result};
use crate::format::json;
use crate::format::manifest::{self, ArrayInfo, Manifest};
use crate::format::metadata::Metadata;
use crate::format::names::{self, METADATA_FILE};

/// A save whose caller has let go of it.
pub struct Commit {
    pub job: Arc<Job>,
    pub writes: Writes,
    pub work: Vec<JoinHandle<()>>,
    pub callbacks: Vec<Callback>,
    pub metadata: Metadata,
    pub blobs: BTreeMap<String, Arc<Vec<u8>>>,
    pub started: Instant,
    /// `None` if the caller waits until the end.
    pub stall: Option<Duration>,
}

impl Commit {
    /// Ends the save one way or the other, and only then tells its handles.
    pub fn run(self, engine: &Engine, coordinator: &dyn Coordinator) {
        let status = self.job.status.clone();
        let outcome = catch_panic(|| self.finish(engine, coordinator));
        status.end(outcome.map_err(|error| match error.kind() {
            ErrorKind::Callback => error,
            _ => error.context(format_args!("cannot save {:?}", status.path)),
        }));
    }

    fn finish(self, engine: &Engine, coordinator: &dyn Coordinator) -> Result<SaveStats> {
        let (job, status) = (&*self.job, &self.job.status);
        let steps = Steps { engine, job };

        self.writes.join(engine);
        let arrays = status.failure.run(|| {
            steps.sync_files()?;
            let receipt = Receipt {
                attempt: job.attempt.id().to_owned(),
                plan_digest: job.plan_digest(),
                chunks: std::mem::take(&mut job.written.lock()),
            };
            steps.write_array_metadata(&receipt.gather(coordinator)?)
        });
        // Even a failed save waits: the work may be writing in the directory that is to be removed.
        self.work.into_iter().for_each(threads::join);
        if let Some(arrays) = arrays {
            status.failure.run(|| {
                steps.write_manifest(Manifest {
                    attempt: job.attempt.id().to_owned(),
                    metadata: self.metadata,
                    arrays,
                    blobs: blobs::write(job, &self.blobs)?,
                })
            });
        }
        if let Err(error) = status.failure.seal() {
            drop(job.take_unsynced());
            return Err(job.attempt.abandon(error));
        }
        job.attempt.publish()?;

        let total = self.started.elapsed();
        let stats = SaveStats {
            bytes: status.bytes_total,
            stall: self.stall.unwrap_or(total),
            budget_wait: job.allowance.waited(),
            peak_in_flight_bytes: job.allowance.peak_bytes(),
            total,
        };
        log::info!("saved {:?}: {stats}", status.path);
        for callback in self.callbacks {
            let outcome = catch_panic(|| Ok(callback(&stats)));
            outcome
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|cause| {
                    let what = format!("{:?} is committed, but its callback failed", status.path);
                    Error::caused(ErrorKind::Callback, &what, cause)
                })?;
        }
        Ok(stats)
    }
}

struct Steps<'a> {
    engine: &'a Engine,
    job: &'a Job,
}

impl Steps<'_> {
    /// Runs `step` for each item on the I/O pool, until one fails or the save is cancelled.
    fn in_parallel<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        step: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let checked = |item| self.job.status.failure.check().and_then(|()| step(item));
        let items = items.into_par_iter().with_max_len(1);
        self.engine
            .io_pool
            .get()?
            .install(|| items.map(checked).collect())
    }

    fn sync_files(&self) -> Result<()> {
        self.in_parallel(self.job.take_unsynced(), Unsynced::sync)
            .map(drop)
    }

    /// Writes the `zarr.json` of every array, and of every group but the root.
    fn write_array_metadata(&self, mut chunks: &[ChunkSums]) -> Result<Vec<ArrayInfo>> {
        let job = self.job;
        let mut arrays = Vec::new();
        for (index, plan) in job.arrays.iter().enumerate() {
            let own;
            (own, chunks) = chunks.split_at(chunks.partition_point(|sums| sums.array == index));
            if !own
                .iter()
                .map(|sums| sums.chunk)
                .eq(0..plan.layout.grid.len())
            {
                let message = "the receipts do not list each of its chunks once";
                return Err(Error::damaged(message).with_array(&plan.info.name));
            }
            arrays.push((index, plan, own));
        }
        let infos = self.in_parallel(arrays, |(index, plan, chunks)| {
            let sums: Vec<u32> = chunks
                .iter()
                .flat_map(|chunk| &chunk.sums)
                .copied()
                .collect();
            let metadata = plan.layout.to_json(&sums)?;
            job.create_dir_of(index)?;
            job.write_file(
                names::join(&plan.info.path, METADATA_FILE),
                &json::print(&metadata)?,
            )?;
            Ok(ArrayInfo {
                checksum: json::canonical_crc(&metadata),
                ..plan.info.clone()
            })
        })?;
        let group = manifest::plain_group()?;
        let groups = Vec::from_iter(manifest::group_paths(infos.iter()));
        self.in_parallel(groups, |path| {
            job.write_file(names::join(path, METADATA_FILE), &group)
        })?;
        Ok(infos)
    }

    /// Writes the last file, and makes every file and every name durable.
    fn write_manifest(&self, manifest: Manifest) -> Result<()> {
        let mut dirs = BTreeSet::from([""]);
        dirs.extend(manifest::group_paths(manifest.arrays.iter()));
        dirs.extend(manifest.arrays.iter().map(ArrayInfo::path));
        dirs.extend(
            manifest
                .blobs
                .iter()
                .flat_map(|blob| names::parents(&blob.path)),
        );
        let dirs: Vec<_> = dirs.into_iter().map(str::to_owned).collect();

        (self.job).write_file(METADATA_FILE.to_owned(), &manifest.into_bytes()?)?;
        self.sync_files()?;
        self.in_parallel(dirs, |dir| self.job.attempt.sync(&dir))?;
        self.job.attempt.sync_ancestors()
    }
}

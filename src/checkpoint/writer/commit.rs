//! The steps that commit a checkpoint. "Committing" in `docs/design.md` says why they are safe.

use std::path::PathBuf;
use std::sync::Arc;

use super::CheckpointWriter;
use super::manifest::{Prepared, WriteResult};
use super::written::WrittenArray;
use crate::cluster::collective::Collective;
use crate::cluster::round::Round;
use crate::cluster::signature::LocalPlan;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::Manifest;
use crate::format::names::METADATA_FILE;
use crate::store::pack::Pack;
use crate::write::committer::{CommitContext, Committer};
use crate::write::shared_plan::SharedPlan;

impl CheckpointWriter {
    /// Has the leader write the metadata of the arrays that it and its followers have written.
    fn write_metadata(
        &self,
        context: &CommitContext<'_>,
        mut write_results: Vec<WriteResult>,
    ) -> Result<Prepared> {
        let (mut chunks, own_chunks) = self.take_records();
        let mut own_arrays = self.own_arrays(context, &own_chunks)?;
        if let Some(union) = self.union() {
            let of_followers = write_results.iter_mut().map(|result| &mut result.chunks);
            for (process, chunks) in [&mut chunks].into_iter().chain(of_followers).enumerate() {
                for chunk in chunks {
                    chunk.array = union.number(process, chunk.array);
                }
            }
        }
        let mut of_followers = Vec::new();
        for write_result in &mut write_results {
            chunks.extend(std::mem::take(&mut write_result.chunks));
            of_followers.append(&mut write_result.own_arrays);
        }
        own_arrays.extend(of_followers.iter().map(WrittenArray::from));
        let metadata = self.merge_metadata(&mut write_results)?;
        let (arrays, side_files) =
            self.write_array_metadata(context, chunks, own_arrays, &metadata)?;
        Ok(Prepared {
            metadata,
            arrays,
            side_files,
            write_results,
        })
    }

    fn collective(&self, round: &Arc<Round>) -> Collective {
        Collective::within(round.clone(), &self.process, "save".to_owned())
    }

    /// The error for a follower that has lost its leader, and finds the save published.
    pub(super) fn committed_unheard(&self, reason: Error) -> Error {
        let path = &self.claim.location.path;
        let note = format!("{path:?} is committed, but its callback may not have run");
        let synced = self.attempt().sync_name();
        synced
            .err()
            .unwrap_or(reason.with_kind(ErrorKind::Callback).context(note))
    }
}

impl Committer for CheckpointWriter {
    type Prepared = Prepared;

    type WriteResult = WriteResult;

    fn local_plan(&self) -> &LocalPlan {
        &self.plan.local_plan
    }

    fn shared_plan(&self) -> Option<&dyn SharedPlan> {
        Some(self)
    }

    fn is_replicated(&self) -> bool {
        self.claim.replicator.is_some()
    }

    fn start_replicating(&self, round: &Arc<Round>, is_caller_free: bool) -> Result<()> {
        let Some(replicator) = &self.claim.replicator else {
            return Ok(());
        };
        let growing = self.pack.as_ref().and_then(|pack| pack.growing.clone());
        let collective = self.collective(round);
        replicator.start_copies(
            collective,
            &self.claim.location,
            self.attempt(),
            growing,
            is_caller_free,
        )
    }

    fn replicate(&self, round: &Arc<Round>, context: &CommitContext<'_>) -> Result<()> {
        let Some(replicator) = &self.claim.replicator else {
            return Ok(());
        };
        let collective = self.collective(round);
        replicator.commit(&collective, &self.claim.location, self.attempt(), context)
    }

    fn claim(&self) -> Result<()> {
        self.claim.claim()
    }

    fn admit_followers(&self) -> String {
        self.remove_dead_attempts();
        self.claim.invitation()
    }

    fn join(&self, attempt: &str) -> Result<()> {
        self.claim.join(attempt)
    }

    fn work_dir(&self) -> Result<PathBuf> {
        self.work.create(&self.claim)
    }

    /// A follower syncs only files. The leader syncs the directories, which also makes durable the
    /// names that followers created in them.
    fn write_result(&self, context: &CommitContext<'_>) -> Result<WriteResult> {
        self.close_pack(context)?;
        let write_result = self.follower_result(context)?;
        if !self.is_replicated() {
            context.sync_files()?;
        }
        Ok(write_result)
    }

    fn prepare(
        &self,
        context: &CommitContext<'_>,
        write_results: Vec<WriteResult>,
    ) -> Result<Self::Prepared> {
        self.close_pack(context)?;
        if self.is_replicated() {
            return self.write_metadata(context, write_results);
        }
        context.while_syncing(|| self.write_metadata(context, write_results))
    }

    /// Writes the manifest last, and makes every file and every name durable.
    fn complete(&self, context: &CommitContext<'_>, prepared: Prepared) -> Result<()> {
        let manifest = self.complete_manifest(context, prepared)?;
        let dirs = self.dirs(&manifest);
        self.write_file(context, METADATA_FILE.to_owned(), &manifest.into_bytes()?)?;
        if self.is_replicated() {
            // Each host syncs its own directories, and its files while its peers copy them.
            return Ok(());
        }
        context.sync_files()?;
        context.in_parallel(dirs, |dir| self.attempt().sync(&dir))?;
        self.attempt().sync_ancestors()
    }

    fn publish(&self, _: &CommitContext<'_>) -> Result<()> {
        self.attempt().publish()
    }

    fn tidy(&self) {
        self.attempt().remove_other_attempts();
    }

    /// An attempt is either given up or published, never both, so all followers find the same
    /// outcome.
    fn withdraw(&self, reason: Error) -> Error {
        self.pack.iter().for_each(Pack::discard);
        let (refined, is_over) = self.attempt().withdraw(reason.clone());
        match (is_over, Manifest::read(&self.claim.location)) {
            (_, Ok(saved)) if saved.attempt == self.attempt().id() => {}
            // Beside an overwrite, another manifest may be the one that is about to be replaced.
            (_, Ok(_)) if is_over || !self.claim.overwrites() => return refined,
            (true, Err(error)) if error.kind() == ErrorKind::NotFound => return refined,
            _ => return reason.context("it is not known whether process 0 has committed it"),
        }
        self.committed_unheard(reason)
    }

    fn abandon(&self, reason: Error) -> Error {
        self.pack.iter().for_each(Pack::discard);
        self.claim.abandon(reason)
    }
}

//! Commits a save on every host, once each process has written its files to its own.
//!
//! 1. Each keeper renames its host's attempt to the checkpoint's path. The ledger does not list that
//!    yet, so it does not count.
//! 2. The leader plans the copies. Each process reads its share of them from its peers, and
//!    meanwhile syncs the files that it has written.
//! 3. The leader writes the inventory, and every host copies that.
//! 4. The leader adds the checkpoint to its ledger, and every host adopts that.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::copies::{Pulled, RunFile, Waves};
use super::job::{Hosts, of_keepers};
use super::placement::{self, Held, PlannedCopy};
use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorKind, Result, list_names};
use crate::format::inventory::{INVENTORY_FILE, Inventory, InventoryFile, SavingHost};
use crate::format::json;
use crate::format::names::METADATA_FILE;
use crate::store::attempt::Attempt;
use crate::store::copy::{self, ListedFile};
use crate::store::{Access, Location, dirs, ocdbt, pack, siblings};
use crate::write::committer::CommitContext;
use crate::write::replication::Replicator;

/// Whether every process of a restore reads the file, so that each host should have it.
fn is_for_every_host(path: &str) -> bool {
    [METADATA_FILE, ocdbt::MANIFEST_FILE].contains(&path) || pack::is_tree(path)
}

/// The files of a new checkpoint, as the leader has them.
#[derive(Default)]
struct NewFiles {
    files: Vec<RunFile>,
    /// The host that wrote each file, and then those that get its copies.
    held: Vec<Held>,
}

impl NewFiles {
    fn add(&mut self, file: RunFile, host: usize, is_for_every_host: bool) {
        self.files.push(file);
        self.held.push(Held {
            holders: vec![host],
            is_for_every_host,
        });
    }
}

impl Hosts {
    /// The path in the run of the checkpoint at `target`.
    fn key_of(&self, target: &Location) -> Result<String> {
        let key = target.path.strip_prefix(self.directory.path()).ok();
        let linked = || Error::invalid("the path is a link that leads out of the run's directory");
        Ok(key.and_then(Path::to_str).ok_or_else(linked)?.to_owned())
    }

    /// Moves this host's part of the attempt to its path, makes the names durable, and lists its files.
    fn publish_here(&self, attempt: &dyn Attempt) -> Result<Vec<ListedFile>> {
        let (files, dirs) = copy::walk(&attempt.location())?;
        Inventory::placeholder(attempt.id()).write(&attempt.location())?;
        dirs[1..].iter().try_for_each(|dir| attempt.sync(dir))?;
        attempt.sync_ancestors()?;
        // The checkpoint is not committed yet, whatever the error of a shared directory would say.
        let published = attempt.publish().map_err(|error| match error.kind() {
            ErrorKind::NotDurable => Error::new(ErrorKind::Io, format!("cannot sync: {error}")),
            _ => error,
        });
        published.map(|()| files)
    }

    /// Plans the copies of the files that each host has `written`.
    fn plan_copies(
        &self,
        key: &str,
        written: Vec<Vec<ListedFile>>,
    ) -> Result<(NewFiles, Vec<Waves>)> {
        let mut new = NewFiles::default();
        let mut paths = HashSet::new();
        for (host, files) in written.into_iter().enumerate() {
            for file in files {
                if !paths.insert(file.key.clone()) {
                    return Err(Error::invalid("two hosts have written it").with_key(&file.key));
                }
                let is_for_every_host = is_for_every_host(&file.key);
                let checkpoint = key.to_owned();
                new.add(
                    RunFile {
                        checkpoint,
                        file,
                        checksum: None,
                    },
                    host,
                    is_for_every_host,
                );
            }
        }
        let planned = placement::plan(&self.all, self.peer_copies, &new.held);
        for &PlannedCopy { file, to, .. } in planned.iter().flatten() {
            new.held[file].holders.push(to);
        }
        let each = self.deal(&new.files, &planned);
        Ok((new, each))
    }

    /// The checksums of this host's files if no peer computes them, by their paths.
    fn checksums_without_copies(
        &self,
        collective: &Collective,
        target: &Location,
        files: &[ListedFile],
    ) -> Result<Vec<(String, u32)>> {
        if self.peer_copies > 0 && self.all.len() > 1 {
            return Ok(Vec::new());
        }
        let failure = collective.failure().clone();
        let checksums = copy::copy_within_budget(&self.runtime, target, files, None, failure)?;
        Ok(files
            .iter()
            .map(|file| file.key.clone())
            .zip(checksums)
            .collect())
    }

    /// Writes the leader's inventory, and returns it as a file for the other hosts to copy.
    fn write_inventory(
        &self,
        target: &Location,
        attempt: &str,
        new: NewFiles,
        reports: Vec<(Pulled, Vec<(String, u32)>)>,
    ) -> Result<RunFile> {
        let mut checksums = HashMap::new();
        for (pulled, own) in reports {
            let path_of =
                |(position, sum): (usize, u32)| (new.files[position].file.key.clone(), sum);
            for (path, sum) in pulled.checksums.into_iter().map(path_of).chain(own) {
                if checksums
                    .insert(path.clone(), sum)
                    .is_some_and(|other| other != sum)
                {
                    return Err(copy::changed(&path));
                }
            }
        }
        let describe = |(RunFile { file, .. }, held): (RunFile, Held)| InventoryFile {
            checksum: checksums[&file.key],
            path: file.key,
            size: file.len_bytes,
            hosts: if held.is_for_every_host {
                Vec::new()
            } else {
                held.holders
            },
        };
        let hosts = self
            .all
            .iter()
            .zip(self.names())
            .map(|(host, name)| SavingHost {
                id: host.id.clone(),
                name,
            });
        let inventory = Inventory {
            attempt: attempt.to_owned(),
            hosts: hosts.collect(),
            files: new.files.into_iter().zip(new.held).map(describe).collect(),
        };
        inventory.write(target)?;
        let bytes = json::read_bytes(&*target.open(INVENTORY_FILE, Access::Any)?)?;
        Ok(RunFile {
            checkpoint: self.key_of(target)?,
            file: ListedFile {
                key: INVENTORY_FILE.to_owned(),
                len_bytes: bytes.len(),
            },
            checksum: Some(copy::file_checksum(&bytes)),
        })
    }

    /// Takes the first three steps, after which every copy is durable.
    fn copy_to_peers(
        &self,
        collective: &Collective,
        target: &Location,
        attempt: &dyn Attempt,
        context: &CommitContext<'_>,
    ) -> Result<()> {
        let key = self.key_of(target)?;
        let written = self.as_keeper(|| self.publish_here(attempt))?;
        let mut new = NewFiles::default();
        let waves = collective.decide_each(written.clone(), |reports| {
            let each;
            (new, each) = self.plan_copies(&key, of_keepers(reports))?;
            Ok(each)
        })?;
        self.exchange(collective, |peers| {
            let pulled = context.while_syncing(|| self.pull(collective, peers, &waves))?;
            let own =
                self.checksums_without_copies(collective, target, &written.unwrap_or_default())?;
            let waves = collective.decide_each((pulled, own), |reports| {
                let mut last = NewFiles::default();
                last.add(
                    self.write_inventory(target, attempt.id(), new, reports)?,
                    0,
                    true,
                );
                Ok(self.deal(&last.files, &placement::plan(&self.all, 0, &last.held)))
            })?;
            match self.pull(collective, peers, &waves)?.damaged.is_empty() {
                true => Ok(()),
                false => Err(copy::changed(INVENTORY_FILE)),
            }
        })
    }
}

impl Replicator for Hosts {
    fn begin(&self) -> Result<String> {
        if !self.directory.has_own_ledger()? {
            // Once a host has a version of this job's, no earlier job can change anything there.
            self.directory.change_ledger(|_| ())?;
        }
        let announcement = self.directory.announcement()?;
        self.directory.clear_for_save(&announcement, None)?;
        Ok(json::to_value(announcement)?.to_string())
    }

    fn join(&self, target: &Location, id: &str, announcement: &str) -> Result<()> {
        let attempt = siblings::attempt_path(target, id)?;
        self.as_keeper(|| {
            let announcement = json::from_value(json::parse(announcement.as_bytes())?)?;
            self.directory
                .clear_for_save(&announcement, Some(&attempt))?;
            self.sweep()
        })?;
        dirs::create_below(&*target.store, self.directory.path(), &attempt)
            .map_err(|cause| Error::io_at("write in", self.directory.path(), cause))
    }

    fn free_space(&self) {
        if let Err(error) = self.sweep() {
            log::warn!("{error}");
        }
    }

    fn commit(
        &self,
        collective: &Collective,
        target: &Location,
        attempt: &dyn Attempt,
        context: &CommitContext<'_>,
    ) -> Result<()> {
        // Only one exchange can run at a time, and no process may still be writing after this.
        self.upkeep.worker.wait_unless(collective.failure())?;
        collective.barrier()?;
        self.copy_to_peers(collective, target, attempt, context)?;
        self.may_be_committed
            .lock()
            .replace(attempt.id().to_owned());
        if collective.is_leader() {
            let key = self.key_of(target)?;
            self.directory.change_ledger(|ledger| {
                ledger.checkpoints.insert(key, attempt.id().to_owned());
                ledger.hosts = list_names(&self.names());
            })?;
        }
        self.announce(collective)
    }

    fn abandon(&self, target: &Location, attempt: &dyn Attempt, reason: Error) -> Error {
        if self.may_be_committed.lock().as_deref() == Some(attempt.id()) {
            return reason.context("every copy was made, so the next job may find the step");
        }
        let discard = || self.directory.discard(&self.key_of(target)?, attempt.id());
        if let Err(error) = self.as_keeper(discard) {
            log::warn!("{error}");
        }
        // Another process of this host may have renamed the attempt, which is no rival's doing.
        drop(attempt.abandon(reason.clone()));
        reason
    }
}

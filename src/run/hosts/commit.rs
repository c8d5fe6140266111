//! Commits a save on every host, once each process has written its files to its own. The copies of
//! its data files are usually [under way](super::streams) by then.
//!
//! 1. Each keeper renames its host's attempt to the checkpoint's path. The ledger does not list that
//!    yet, so it does not count.
//! 2. The leader plans the other copies. Each process reads its share of them from its peers, and
//!    meanwhile syncs the files that it has written. Then it waits for its copies of data files.
//! 3. The leader writes the inventory, and every host copies that.
//! 4. The leader adds the checkpoint to its ledger, and every host adopts that.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::copies::{Checked, PARTIAL_SUFFIX, Pulled, RunFile, Waves};
use super::job::{Hosts, of_keepers};
use super::placement::{self, Held, PlannedCopy};
use super::streams::{SavePlaces, Streams};
use crate::cluster::collective::Collective;
use crate::cluster::exchange::Peers;
use crate::error::{Error, ErrorKind, Result, list_names};
use crate::format::inventory::{INVENTORY_FILE, Inventory, InventoryFile, SavingHost};
use crate::format::json;
use crate::format::names::METADATA_FILE;
use crate::store::attempt::Attempt;
use crate::store::copy::{self, ListedFile};
use crate::store::growing::{GrowingFiles, Readers};
use crate::store::{Access, Location, dirs, ocdbt, pack, siblings};
use crate::write::committer::CommitContext;
use crate::write::replication::Replicator;

/// One process's part in one save.
pub struct SaveOnHosts {
    hosts: Arc<Hosts>,
    /// The copies of the data files, if they began while those were written.
    streams: Mutex<Option<Streams>>,
    /// Whether this process has made all its copies. The leader may then commit the save at any
    /// time, even if this process never hears of that, so its files must stay.
    may_be_committed: AtomicBool,
}

impl SaveOnHosts {
    pub fn new(hosts: Arc<Hosts>) -> Self {
        Self {
            hosts,
            streams: Mutex::default(),
            may_be_committed: AtomicBool::new(false),
        }
    }
}

/// Whether the file is one of the attempt's data files, or a copy of one that is still arriving.
fn is_data_file(path: &str, attempt: &str) -> bool {
    pack::writer_of(path).is_some() && path.contains(attempt)
}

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
        let (mut files, dirs) = copy::walk(&attempt.location())?;
        files.retain(|file| {
            !(is_data_file(&file.key, attempt.id()) && file.key.ends_with(PARTIAL_SUFFIX))
        });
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

    /// Plans the copies of the files that each host has `written`, but for those that are streamed.
    fn plan_copies(
        &self,
        key: &str,
        written: Vec<Vec<ListedFile>>,
        is_streamed: impl Fn(&str) -> bool,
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
        let mut planned = placement::plan(&self.all, 0, &new.held);
        for (file, held) in new.held.iter_mut().enumerate() {
            let from = held.holders[0];
            let peers = (self.peers_of_each[from].iter()).filter(|_| !held.is_for_every_host);
            held.holders.extend(peers.clone());
            if !is_streamed(&new.files[file].file.key) {
                planned[0].extend(peers.map(|&to| PlannedCopy { file, from, to }));
            }
        }
        let each = self.deal(&new.files, &planned);
        Ok((new, each))
    }

    /// The checksums of this host's files if no peer computes them.
    fn checksums_without_copies(
        &self,
        collective: &Collective,
        target: &Location,
        files: &[ListedFile],
    ) -> Result<Checked> {
        if self.peer_copies > 0 && self.all.len() > 1 {
            return Ok(Vec::new());
        }
        let failure = collective.failure().clone();
        let checksums = copy::copy_within_budget(&self.runtime, target, files, None, failure)?;
        Ok(files.iter().cloned().zip(checksums).collect())
    }

    /// Writes the leader's inventory, and returns it as a file for the other hosts to copy.
    fn write_inventory(
        &self,
        target: &Location,
        attempt: &str,
        new: NewFiles,
        reports: Vec<(Pulled, Checked)>,
    ) -> Result<RunFile> {
        let mut found = HashMap::<String, Vec<(usize, u32)>>::new();
        for (pulled, checked) in reports {
            let file_of = |(position, sum): (usize, u32)| (new.files[position].file.clone(), sum);
            for (file, sum) in pulled.checksums.into_iter().map(file_of).chain(checked) {
                found
                    .entry(file.key)
                    .or_default()
                    .push((file.len_bytes, sum));
            }
        }
        let describe = |(RunFile { file, .. }, held): (RunFile, Held)| {
            let copies = found.get(&file.key).map_or(&[][..], Vec::as_slice);
            let (_, checksum) = copies.first().copied().unwrap_or_default();
            let has_all = copies.len() >= (held.holders.len() - 1).max(1);
            if !has_all || copies.iter().any(|&own| own != (file.len_bytes, checksum)) {
                return Err(copy::changed(&file.key));
            }
            Ok(InventoryFile {
                checksum,
                path: file.key,
                size: file.len_bytes,
                hosts: if held.is_for_every_host {
                    Vec::new()
                } else {
                    held.holders
                },
            })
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
            files: (new.files.into_iter().zip(new.held).map(describe)).collect::<Result<_>>()?,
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
        save: &SaveOnHosts,
        context: &CommitContext<'_>,
    ) -> Result<()> {
        let key = self.key_of(target)?;
        let mut streams = save.streams.lock();
        let written = self.as_keeper(|| self.publish_here(attempt))?;
        let mut new = NewFiles::default();
        let waves = collective.decide_each(written.clone(), |reports| {
            let is_streamed = |path: &str| streams.is_some() && is_data_file(path, attempt.id());
            let each;
            (new, each) = self.plan_copies(&key, of_keepers(reports), is_streamed)?;
            Ok(each)
        })?;
        let copy = |peers: Option<&Arc<Peers>>| {
            let pulled = context.while_syncing(|| self.pull(collective, peers, &waves))?;
            let checked = match &*streams {
                Some(streams) => streams.put_in_place(target)?,
                None => {
                    self.checksums_without_copies(collective, target, &written.unwrap_or_default())?
                }
            };
            let waves = collective.decide_each((pulled, checked), |reports| {
                let inventory = self.write_inventory(target, attempt.id(), new, reports)?;
                let mut last = NewFiles::default();
                last.add(inventory, 0, true);
                Ok(self.deal(&last.files, &placement::plan(&self.all, 0, &last.held)))
            })?;
            if !self.pull(collective, peers, &waves)?.damaged.is_empty() {
                return Err(copy::changed(INVENTORY_FILE));
            }
            save.may_be_committed.store(true, Ordering::Relaxed);
            Ok(())
        };
        let Some(peers) = streams.as_ref().map(|streams| streams.peers.clone()) else {
            return self.exchange(collective, copy);
        };
        copy(Some(&peers))?;
        streams.take().map_or(Ok(()), Streams::finish)
    }
}

impl Replicator for SaveOnHosts {
    fn begin(&self) -> Result<String> {
        let directory = &self.hosts.directory;
        if !directory.has_own_ledger()? {
            // Once a host has a version of this job's, no earlier job can change anything there.
            directory.change_ledger(|_| ())?;
        }
        let announcement = directory.announcement()?;
        directory.clear_for_save(&announcement, None)?;
        Ok(json::to_value(announcement)?.to_string())
    }

    fn join(&self, target: &Location, id: &str, announcement: &str) -> Result<()> {
        let directory = &self.hosts.directory;
        let attempt = siblings::attempt_path(target, id)?;
        self.hosts.as_keeper(|| {
            let announcement = json::from_value(json::parse(announcement.as_bytes())?)?;
            directory.clear_for_save(&announcement, Some(&attempt))?;
            self.hosts.sweep()
        })?;
        dirs::create_below(&*target.store, directory.path(), &attempt)
            .map_err(|cause| Error::io_at("write in", directory.path(), cause))
    }

    fn free_space(&self) {
        if let Err(error) = self.hosts.sweep() {
            log::warn!("{error}");
        }
    }

    fn start_copies(
        &self,
        collective: Collective,
        target: &Location,
        attempt: &dyn Attempt,
        growing: Option<Arc<GrowingFiles>>,
        is_caller_free: bool,
    ) -> Result<()> {
        let hosts = &self.hosts;
        if hosts.link.is_none() || hosts.peer_copies == 0 {
            return Ok(());
        }
        // Only one exchange can run at a time.
        hosts.upkeep.worker.wait_unless(collective.failure())?;
        let can_all = collective.decide(growing.is_some(), |all| Ok(!all.contains(&false)))?;
        if let Some(growing) = growing.filter(|_| can_all) {
            let places = SavePlaces {
                attempt: attempt.location(),
                target: target.clone(),
            };
            let failure = collective.failure().clone();
            let streams = Streams::start(hosts.clone(), collective, places, growing.clone())?;
            if is_caller_free {
                let memory = hosts.runtime.memory.clone();
                growing.hold_writes_for(Readers {
                    count: hosts.peers_of_each[hosts.own].len(),
                    piece_bytes: streams.peers.piece_bytes(),
                    may_wait: Box::new(move || !memory.is_wanted() && failure.check().is_ok()),
                });
            }
            *self.streams.lock() = Some(streams);
        }
        Ok(())
    }

    fn commit(
        &self,
        collective: &Collective,
        target: &Location,
        attempt: &dyn Attempt,
        context: &CommitContext<'_>,
    ) -> Result<()> {
        let hosts = &self.hosts;
        hosts.upkeep.worker.wait_unless(collective.failure())?;
        // No process may still be writing after this.
        collective.barrier()?;
        hosts.copy_to_peers(collective, target, attempt, self, context)?;
        if collective.is_leader() {
            let key = hosts.key_of(target)?;
            hosts.directory.change_ledger(|ledger| {
                ledger.checkpoints.insert(key, attempt.id().to_owned());
                ledger.hosts = list_names(&hosts.names());
            })?;
        }
        hosts.announce(collective)
    }

    fn abandon(&self, target: &Location, attempt: &dyn Attempt, reason: Error) -> Error {
        let hosts = &self.hosts;
        drop(self.streams.lock().take());
        if self.may_be_committed.load(Ordering::Relaxed) {
            return reason
                .context("this host has made its copies, so the next job may find the step");
        }
        let discard = || {
            hosts
                .directory
                .discard(&hosts.key_of(target)?, attempt.id())
        };
        if let Err(error) = hosts.as_keeper(discard) {
            log::warn!("{error}");
        }
        // Another process of this host may have renamed the attempt, which is no rival's doing.
        drop(attempt.abandon(reason.clone()));
        reason
    }
}

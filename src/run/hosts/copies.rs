//! Copies files from one host to another. The host that lacks a file reads it from one that has it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::job::Hosts;
use super::placement::PlannedCopy;
use super::view::{Route, Routes, view};
use crate::cluster::collective::Collective;
use crate::cluster::exchange::Peers;
use crate::error::{Error, Result};
use crate::store::copy::{self, ListedFile};
use crate::store::{Access, Store, Writer, dirs, if_exists};

/// What is added to the name of a copy until it is whole and checked.
pub const PARTIAL_SUFFIX: &str = ".partial";

/// A file of one of the run's checkpoints.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunFile {
    /// The checkpoint's path in the run.
    pub checkpoint: String,
    /// The file's path in the checkpoint, and its size.
    pub file: ListedFile,
    /// Its checksum, unless it has only just been written.
    pub checksum: Option<u32>,
}

impl RunFile {
    /// The file with its path in the run.
    pub fn in_run(&self) -> ListedFile {
        ListedFile {
            key: format!("{}/{}", self.checkpoint, self.file.key),
            len_bytes: self.file.len_bytes,
        }
    }
}

/// A copy for one process to make.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pull {
    /// The position of the file in the leader's list.
    position: usize,
    file: RunFile,
    /// The process that reads the original.
    from: usize,
}

/// One process's copies in each wave.
pub type Waves = Vec<Vec<Pull>>;

/// Some files that a process has copied or read, each with the checksum that it has found.
pub type Checked = Vec<(ListedFile, u32)>;

/// What became of one process's copies.
#[derive(Default, Serialize, Deserialize)]
pub struct Pulled {
    /// The position and the checksum of each file that has arrived.
    pub checksums: Vec<(usize, u32)>,
    /// The checkpoints of which an original has failed its checksum, so that its copy was dropped.
    pub damaged: BTreeSet<String>,
}

/// A copy that is synced while it arrives, by one thread at a time. The disk has time to spare
/// while the link is the limit, and the last sync then has little left to do.
pub struct SyncsEarly {
    file: Box<dyn Writer>,
    syncing: Mutex<()>,
}

impl SyncsEarly {
    pub fn new(file: Box<dyn Writer>) -> Self {
        let syncing = Mutex::default();
        Self { file, syncing }
    }
}

impl Writer for SyncsEarly {
    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.file.write_at(offset, bytes)?;
        self.syncing.try_lock().map_or(Ok(()), |_held| self.sync())
    }

    fn finish(&self, offset: usize, trailer: &[u8]) -> io::Result<()> {
        self.file.finish(offset, trailer)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }
}

impl Hosts {
    /// Deals the planned copies of `files` out among the processes. There is no wave if there is
    /// nothing to copy.
    pub(super) fn deal(&self, files: &[RunFile], planned: &[Vec<PlannedCopy>]) -> Vec<Waves> {
        let planned = Vec::from_iter(planned.iter().filter(|wave| !wave.is_empty()));
        let mut each = vec![vec![Vec::new(); planned.len()]; self.group.process.count()];
        for (wave, copies) in planned.into_iter().enumerate() {
            for &PlannedCopy { file, from, to } in copies {
                each[self.all[to].process(file)][wave].push(Pull {
                    position: file,
                    file: files[file].clone(),
                    from: self.all[from].process(file + to),
                });
            }
        }
        each
    }

    /// Makes this process's copies durable, a wave at a time. All processes end the last wave at
    /// their own pace.
    pub(super) fn pull(
        &self,
        collective: &Collective,
        peers: Option<&Arc<Peers>>,
        waves: &Waves,
    ) -> Result<Pulled> {
        let mut pulled = Pulled::default();
        for (number, wave) in waves.iter().enumerate() {
            if number > 0 {
                collective.barrier()?;
            }
            if let Some(peers) = peers.filter(|_| !wave.is_empty()) {
                self.pull_wave(collective, peers, wave, &mut pulled)?;
            }
        }
        Ok(pulled)
    }

    fn pull_wave(
        &self,
        collective: &Collective,
        peers: &Arc<Peers>,
        pulls: &[Pull],
        pulled: &mut Pulled,
    ) -> Result<()> {
        let local = self.directory.location();
        let store = &*local.store;
        let files = Vec::from_iter(pulls.iter().map(|pull| pull.file.in_run()));
        let partial = |key: &str| local.path.join(format!("{key}{PARTIAL_SUFFIX}"));
        let mut routes = Routes::new();
        let mut changed_dirs = BTreeSet::new();
        for (pull, file) in pulls.iter().zip(&files) {
            let route = Route::Peer {
                peers: peers.clone(),
                process: pull.from,
                len_bytes: file.len_bytes,
            };
            routes.insert(file.key.clone(), route);
            // The checkpoint's own directory is not made, so that a pruned one stays away.
            let top = local.path.join(&pull.file.checkpoint);
            let path = partial(&file.key);
            changed_dirs.extend(dirs_up_to(&top, &path));
            let dir = path.parent().filter(|dir| *dir != top);
            (dir.map_or(Ok(()), |dir| dirs::create_below(store, &top, dir)))
                .and_then(|()| if_exists(store.remove_file(&path)))
                .map_err(|cause| Error::io_at("write in", &top, cause))?;
        }
        let create = |key: &str, access: Access| -> Result<Box<dyn Writer>> {
            let file = local.create(&format!("{key}{PARTIAL_SUFFIX}"), access)?;
            Ok(Box::new(SyncsEarly::new(file)))
        };
        let from = view(local, routes);
        let failure = collective.failure().clone();
        let copied = copy::copy_within_budget(&self.runtime, &from, &files, Some(&create), failure);
        let checksums = copied.inspect_err(|_| {
            // A full disk must not stay full. Whatever remains goes with its checkpoint.
            (files.iter()).for_each(|file| _ = store.remove_file(&partial(&file.key)));
        })?;
        for ((pull, file), checksum) in pulls.iter().zip(&files).zip(checksums) {
            let ended = if pull.file.checksum.is_none_or(|wanted| wanted == checksum) {
                pulled.checksums.push((pull.position, checksum));
                store.rename(&partial(&file.key), &local.path.join(&file.key))
            } else {
                pulled.damaged.insert(pull.file.checkpoint.clone());
                store.remove_file(&partial(&file.key))
            };
            ended.map_err(|cause| Error::io("put it in its place", cause).with_key(&file.key))?;
        }
        sync_dirs(store, changed_dirs)
    }
}

/// The directories above `file`, up to and including `top`.
pub fn dirs_up_to<'a>(top: &'a Path, file: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
    let above = file.ancestors().skip(1);
    above
        .take_while(move |dir| dir.starts_with(top))
        .map(Path::to_owned)
}

pub fn sync_dirs(store: &dyn Store, dirs: BTreeSet<PathBuf>) -> Result<()> {
    (dirs.iter()).try_for_each(|dir| {
        store
            .sync(dir)
            .map_err(|cause| Error::io_at("sync", dir, cause))
    })
}

//! A read-only store that shows a run's directory with the files that lie on other hosts.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cluster::exchange::Peers;
use crate::store::capabilities::Capabilities;
use crate::store::{Access, ChangeToken, DirEntry, Location, Lock, Reader, Store, Writer};

/// Where a file is read, if not on this host.
pub enum Route {
    Peer {
        peers: Arc<Peers>,
        process: usize,
        len_bytes: usize,
    },
    /// The directory of the mirror.
    Mirror(Location),
}

/// The routes of some files, by their paths in the run.
pub type Routes = HashMap<String, Route>;

struct HostsView {
    local: Location,
    routes: Routes,
    capabilities: &'static Capabilities,
}

/// The run's `local` directory, in which the files of `routes` are read from elsewhere.
pub fn view(local: &Location, routes: Routes) -> Location {
    if routes.is_empty() {
        return local.clone();
    }
    let of_mirror = |route: &Route| match route {
        Route::Mirror(mirror) => Some(mirror.capabilities()),
        Route::Peer { .. } => None,
    };
    let store = HostsView {
        capabilities: Capabilities::slowest(routes.values().filter_map(of_mirror)),
        local: local.clone(),
        routes,
    };
    Location {
        store: Arc::new(store),
        path: local.path.clone(),
    }
}

impl HostsView {
    /// Opens a file where it lies. `open` opens one in a store.
    fn open_by(
        &self,
        file: &Path,
        open: impl Fn(&dyn Store, &Path) -> io::Result<Box<dyn Reader>>,
    ) -> io::Result<Box<dyn Reader>> {
        let key = file
            .strip_prefix(&self.local.path)
            .ok()
            .and_then(Path::to_str);
        match key.and_then(|key| self.routes.get_key_value(key)) {
            Some((
                key,
                Route::Peer {
                    peers,
                    process,
                    len_bytes,
                },
            )) => Ok(Box::new(PeerFile {
                peers: peers.clone(),
                process: *process,
                key: key.clone(),
                len_bytes: *len_bytes,
            })),
            Some((key, Route::Mirror(mirror))) => open(&*mirror.store, &mirror.path.join(key)),
            // The reads are then shaped for a bucket, and do not suit direct I/O.
            None if self.capabilities.has_high_latency => self.local.store.open(file, Access::Any),
            None => open(&*self.local.store, file),
        }
    }
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl Store for HostsView {
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.local.store.resolve(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        self.local.store.list(dir)
    }

    fn open(&self, file: &Path, access: Access) -> io::Result<Box<dyn Reader>> {
        self.open_by(file, |store, path| store.open(path, access))
    }

    fn open_with_len(&self, file: &Path, len_bytes: usize) -> io::Result<Box<dyn Reader>> {
        self.open_by(file, |store, path| store.open_with_len(path, len_bytes))
    }

    fn open_unmeasured(&self, file: &Path) -> io::Result<Box<dyn Reader>> {
        self.open_by(file, |store, path| store.open_unmeasured(path))
    }

    fn identity(&self) -> &str {
        "hosts"
    }

    fn capabilities(&self) -> &'static Capabilities {
        self.capabilities
    }

    fn try_lock(&self, _: &Path) -> io::Result<Lock> {
        Ok(Lock::Unavailable)
    }

    fn is_mount_point(&self, dir: &Path) -> io::Result<bool> {
        self.local.store.is_mount_point(dir)
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        read_only()
    }

    fn create(&self, _: &Path, _: Access) -> io::Result<Box<dyn Writer>> {
        read_only()
    }

    fn sync(&self, _: &Path) -> io::Result<()> {
        read_only()
    }

    fn rename(&self, _: &Path, _: &Path) -> io::Result<()> {
        read_only()
    }

    fn remove_file(&self, _: &Path) -> io::Result<()> {
        read_only()
    }

    fn remove_tree(&self, _: &Path) -> io::Result<()> {
        read_only()
    }

    fn remove_dir(&self, _: &Path) -> io::Result<()> {
        read_only()
    }
}

/// A file that a process on another host reads for this one.
struct PeerFile {
    peers: Arc<Peers>,
    process: usize,
    key: String,
    len_bytes: usize,
}

impl Reader for PeerFile {
    fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    fn change_token(&self) -> ChangeToken {
        ChangeToken::default()
    }

    fn read_at(&self, offset: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.len_bytes.saturating_sub(offset));
        let read = (self.peers).read(self.process, &self.key, offset, &mut buffer[..len]);
        read.map(|()| len).map_err(io::Error::other)
    }
}

//! The inventory of a checkpoint that lies on several hosts: every file with its checksum, and the
//! hosts that got it when it was saved.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use super::json;
use crate::error::{Error, Result, list_names};
use crate::store::Location;
use crate::store::copy::ListedFile;

/// Each host has this file in the checkpoint's directory.
pub const INVENTORY_FILE: &str = "shardpoint-hosts.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The id of the attempt that wrote the checkpoint.
    pub attempt: String,
    /// The hosts of the job that saved it.
    pub hosts: Vec<SavingHost>,
    /// The files of each host in turn. It is empty in a directory whose files are still to come.
    pub files: Vec<InventoryFile>,
}

#[derive(Serialize, Deserialize)]
pub struct SavingHost {
    /// The id of the host's directory.
    pub id: String,
    pub name: String,
}

#[derive(Serialize, Deserialize)]
pub struct InventoryFile {
    pub path: String,
    pub size: usize,
    /// The CRC-32 of the whole file.
    pub checksum: u32,
    /// The positions in `hosts` of the host that wrote it, and then of those that got its copies.
    /// It is empty for a file that every host keeps.
    pub hosts: Vec<usize>,
}

impl InventoryFile {
    pub fn is_on_every_host(&self) -> bool {
        self.hosts.is_empty()
    }

    pub fn listed(&self) -> ListedFile {
        ListedFile {
            key: self.path.clone(),
            len_bytes: self.size,
        }
    }
}

impl Inventory {
    /// An inventory that only says which attempt a directory is for.
    pub fn placeholder(attempt: &str) -> Self {
        Self {
            attempt: attempt.to_owned(),
            ..Self::default()
        }
    }

    /// Returns `None` if the checkpoint has none, as one in a shared directory does not.
    pub fn read(checkpoint: &Location) -> Result<Option<Self>> {
        let inventory = json::read_sealed::<Self>(checkpoint, INVENTORY_FILE)?;
        if inventory.as_ref().is_some_and(|own| !own.is_consistent()) {
            let message = "it names a path outside the checkpoint, or a host that it does not list";
            return Err(Error::damaged(message).with_key(INVENTORY_FILE));
        }
        Ok(inventory)
    }

    fn is_consistent(&self) -> bool {
        self.files.iter().all(|file| {
            let mut parts = Path::new(&file.path).components();
            parts.all(|part| matches!(part, Component::Normal(_)))
                && file.hosts.iter().all(|&host| host < self.hosts.len())
        })
    }

    pub fn write(&self, checkpoint: &Location) -> Result<()> {
        json::write_sealed(checkpoint, INVENTORY_FILE, self)
    }

    /// Whether the save gave `file` to the directory with this id.
    pub fn was_given_to(&self, file: &InventoryFile, id: &str) -> bool {
        match file.is_on_every_host() {
            true => self.hosts.iter().any(|host| host.id == id),
            false => file.hosts.iter().any(|&host| self.hosts[host].id == id),
        }
    }

    /// Says which hosts wrote these files, and which got their copies.
    pub fn describe_hosts<'f>(&self, files: impl IntoIterator<Item = &'f InventoryFile>) -> String {
        let mut writers = BTreeSet::new();
        let mut peers = BTreeSet::new();
        for file in files {
            // Process 0 writes what every host keeps.
            writers.insert(file.hosts.first().copied().unwrap_or(0));
            peers.extend(file.hosts.iter().skip(1));
        }
        let names = |hosts: BTreeSet<usize>| {
            let hosts = hosts.into_iter().filter_map(|host| self.hosts.get(host));
            list_names(&Vec::from_iter(hosts.map(|host| &host.name)))
        };
        match peers.is_empty() {
            true => format!("written by {}", names(writers)),
            false => format!(
                "written by {} and copied to {}",
                names(writers),
                names(peers)
            ),
        }
    }
}

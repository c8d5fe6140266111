//! What one host's directory has of a checkpoint that lies on several.

use super::Checkpoint;
use super::reader::FormatReader;
use crate::error::{Error, Result};
use crate::format::inventory::{Inventory, InventoryFile};
use crate::store::copy;
use crate::store::{Access, Location};

/// The files of a checkpoint and of its frozen arrays, by where they are.
#[derive(Debug, Default)]
pub struct HostPart {
    /// How many of them this directory has.
    pub files_here: usize,
    /// Their size.
    pub bytes_here: u64,
    /// How many it does not have.
    pub files_elsewhere: usize,
    /// Their size.
    pub bytes_elsewhere: u64,
    /// Which hosts were given the files that are elsewhere.
    pub other_hosts: Vec<String>,
    /// An error for each file here that is short, or that was read and is damaged.
    pub damage: Vec<Error>,
}

impl Checkpoint {
    /// The checkpoint's directory and inventory, if a job with a directory on each host saved it.
    fn inventory(&self) -> Result<Option<(&Location, Inventory)>> {
        match &self.reader {
            FormatReader::Own(own) if own.location.capabilities().has_rename => {
                Ok(Some(&own.location).zip(Inventory::read(&own.location)?))
            }
            _ => Ok(None),
        }
    }

    /// Whether it was opened by its path on one of several hosts.
    pub(super) fn is_one_hosts_part(&self) -> bool {
        let is_spread = |(_, inventory): (_, Inventory)| inventory.hosts.len() > 1;
        self.job.is_none() && self.inventory().is_ok_and(|own| own.is_some_and(is_spread))
    }

    /// Says which files are in this directory, or returns `None` for a checkpoint that lies in one
    /// place. If it `verifies`, it reads them all.
    #[doc(hidden)]
    pub fn host_part(&self, verifies: bool) -> Result<Option<HostPart>> {
        let Some((location, inventory)) = self.inventory()? else {
            return Ok(None);
        };
        let mut part = HostPart::default();
        self.add_files(&mut part, location, &inventory, verifies)?;
        for tag in &self.manifest.frozen {
            let frozen = location.parent().child(tag.key());
            if let Some(inventory) = Inventory::read(&frozen)? {
                self.add_files(&mut part, &frozen, &inventory, verifies)?;
            }
        }
        Ok(Some(part))
    }

    fn add_files(
        &self,
        part: &mut HostPart,
        location: &Location,
        inventory: &Inventory,
        verifies: bool,
    ) -> Result<()> {
        let mut elsewhere = Vec::<&InventoryFile>::new();
        for file in &inventory.files {
            let Some(opened) = location.open_if_exists(&file.path, Access::Any)? else {
                part.files_elsewhere += 1;
                part.bytes_elsewhere += file.size as u64;
                elsewhere.push(file);
                continue;
            };
            part.files_here += 1;
            part.bytes_here += file.size as u64;
            if opened.len_bytes() != file.size {
                let message = format!("it has {} bytes, and not {}", opened.len_bytes(), file.size);
                part.damage
                    .push(Error::damaged(message).with_key(&file.path));
            } else if verifies {
                (part.damage).extend(
                    copy::check(&self.runtime, location, &file.listed(), file.checksum).err(),
                );
            }
        }
        let hosts = inventory.describe_hosts(elsewhere.iter().copied());
        if !elsewhere.is_empty() && !part.other_hosts.contains(&hosts) {
            part.other_hosts.push(hosts);
        }
        Ok(())
    }
}

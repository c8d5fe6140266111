//! Finds out which hosts have the files of a checkpoint now, and which of those files are damaged.

use std::collections::HashSet;
use std::ops::Range;

use super::copies::{RunFile, Waves};
use super::job::{Hosts, of_keepers};
use super::placement::{self, Held};
use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorKind, Result};
use crate::format::inventory::{INVENTORY_FILE, Inventory, InventoryFile};
use crate::format::names::METADATA_FILE;
use crate::store::copy::{self, ListedFile};
use crate::store::{Access, Location, Reader};

/// A checkpoint's path in the run, and its attempt.
pub type LedgerEntry = (String, String);

/// Where the files of one checkpoint are.
pub struct Survey {
    /// The checkpoint's path in the run.
    pub key: String,
    pub inventory: Inventory,
    /// For each file of the inventory, the positions of the job's hosts that have it.
    pub holders: Vec<Vec<usize>>,
}

impl Survey {
    pub fn files(&self) -> impl Iterator<Item = (&InventoryFile, &[usize])> {
        (self.inventory.files.iter()).zip(self.holders.iter().map(Vec::as_slice))
    }

    /// The files that no host has.
    pub fn missing(&self) -> impl Iterator<Item = &InventoryFile> {
        (self.files().filter(|(_, holders)| holders.is_empty())).map(|(file, _)| file)
    }

    /// The error that says whose files are `missing`, if any are.
    pub fn check(&self, missing: &[&InventoryFile]) -> Result<()> {
        let Some(first) = missing.first() else {
            return Ok(());
        };
        let hosts = self.inventory.describe_hosts(missing.iter().copied());
        let others = match missing.len() - 1 {
            0 => String::new(),
            count => format!(", nor of {count} more"),
        };
        let message = format!("no host of this job has a whole copy of it{others}, {hosts}");
        Err(Error::damaged(message)
            .with_key(&first.path)
            .in_dir(&self.key))
    }
}

/// The inventory and the manifest of a checkpoint, if this host has both intact. They are its
/// *skeleton*, which every host keeps.
fn skeleton(run: &Location, (key, attempt): &LedgerEntry) -> Option<[RunFile; 2]> {
    let location = run.child(key);
    let describe = |name: &str| {
        let file = location.open(name, Access::Any).ok()?;
        let bytes = file.read_to_vec(0, file.len_bytes()).ok()?;
        Some(RunFile {
            checkpoint: key.clone(),
            file: ListedFile {
                key: name.to_owned(),
                len_bytes: bytes.len(),
            },
            checksum: Some(copy::file_checksum(&bytes)),
        })
    };
    let inventory = Inventory::read(&location).ok()??;
    let listed = inventory
        .files
        .iter()
        .find(|file| file.path == METADATA_FILE)?;
    let manifest = describe(METADATA_FILE).filter(|own| own.checksum == Some(listed.checksum))?;
    (inventory.attempt == *attempt).then_some([describe(INVENTORY_FILE)?, manifest])
}

/// Turns ascending positions into ranges, of which a host has only a few.
fn to_ranges(positions: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut ranges = Vec::<Range<usize>>::new();
    for position in positions {
        match ranges.last_mut() {
            Some(last) if last.end == position => last.end += 1,
            _ => ranges.push(position..position + 1),
        }
    }
    ranges
}

impl Hosts {
    /// Gives every host the skeleton of each checkpoint of which any host has it. Returns whether
    /// one has, for each.
    pub(super) fn share_skeletons(
        &self,
        collective: &Collective,
        entries: &[LedgerEntry],
    ) -> Result<Vec<bool>> {
        let run = self.directory.location();
        let own = self.as_keeper(|| {
            let look = |entry: &LedgerEntry| match skeleton(run, entry) {
                None => self
                    .directory
                    .make_room_for(&entry.0, &entry.1)
                    .map(|()| None),
                found => Ok(found),
            };
            entries.iter().map(look).collect::<Result<Vec<_>>>()
        })?;
        let (found, waves): (Vec<bool>, Waves) = collective.decide_each(own, |reports| {
            let reports = of_keepers(reports);
            let mut found = Vec::new();
            let mut files = Vec::new();
            let mut held = Vec::new();
            for entry in 0..entries.len() {
                let has_it = |&host: &usize| reports[host][entry].is_some();
                let holders = Vec::from_iter((0..reports.len()).filter(has_it));
                found.push(!holders.is_empty());
                let first = holders
                    .first()
                    .and_then(|&host| reports[host][entry].clone());
                for file in first.into_iter().flatten() {
                    files.push(file);
                    held.push(Held {
                        holders: holders.clone(),
                        is_for_every_host: true,
                    });
                }
            }
            let each = self.deal(&files, &placement::plan(&self.all, 0, &held));
            Ok(each
                .into_iter()
                .map(|waves| (found.clone(), waves))
                .collect())
        })?;
        if !waves.is_empty() {
            self.exchange(collective, |peers| self.pull(collective, peers, &waves))?;
        }
        Ok(found)
    }

    /// The ledger's checkpoints that are wanted, as process 0 has them.
    pub(super) fn entries(
        &self,
        collective: &Collective,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<LedgerEntry>> {
        collective.decide((), |_| {
            let all = self.directory.ledger()?.checkpoints.into_iter();
            Ok(all.filter(|(key, _)| is_wanted(key)).collect())
        })
    }

    /// Surveys the wanted checkpoints, leaving out those of which no host has the skeleton. It looks
    /// only at the sizes of the files, and at what a [scrub](Self::scrub) has found.
    pub(super) fn survey(
        &self,
        collective: &Collective,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Survey>> {
        let entries = self.entries(collective, is_wanted)?;
        let found = self.share_skeletons(collective, &entries)?;
        let keys = entries.into_iter().zip(found).filter(|(_, found)| *found);
        self.survey_files(collective, keys.map(|((key, _), _)| key).collect())
    }

    /// Surveys checkpoints whose skeletons every host has. It needs no transport.
    pub fn survey_files(&self, collective: &Collective, keys: Vec<String>) -> Result<Vec<Survey>> {
        let mut surveys = Vec::new();
        for key in keys {
            let missing = || Error::damaged("the file is missing").with_key(INVENTORY_FILE);
            let read = Inventory::read(&self.directory.child(&key));
            let inventory = read.and_then(|found| found.ok_or_else(missing));
            let inventory = inventory.map_err(|error| error.in_dir(&key))?;
            surveys.push(Survey {
                holders: vec![Vec::new(); inventory.files.len()],
                key,
                inventory,
            });
        }
        let own = self.as_keeper(|| surveys.iter().map(|own| self.holdings(own)).collect())?;
        let all: Vec<Vec<Vec<Range<usize>>>> =
            collective.decide(own, |reports| Ok(of_keepers(reports)))?;
        for (host, holdings) in all.into_iter().enumerate() {
            for (survey, ranges) in surveys.iter_mut().zip(holdings) {
                for range in ranges {
                    let holders = survey.holders.get_mut(range).unwrap_or_default();
                    holders.iter_mut().for_each(|own| own.push(host));
                }
            }
        }
        for survey in &surveys {
            (self.directory)
                .note_completeness(&survey.inventory.attempt, survey.missing().next().is_none());
        }
        Ok(surveys)
    }

    /// The positions of the files that this host has at their full size, and not known as damaged.
    fn holdings(&self, survey: &Survey) -> Result<Vec<Range<usize>>> {
        let location = self.directory.child(&survey.key);
        let Inventory { attempt, files, .. } = &survey.inventory;
        let damaged = self.damaged.lock();
        let mut held = Vec::new();
        for (position, file) in files.iter().enumerate() {
            let opened = match location.open_if_exists(&file.path, Access::Any) {
                Err(error) if error.is_out_of_resources() => return Err(error),
                // A file that cannot be opened is as good as lost.
                opened => opened.unwrap_or_default(),
            };
            let is_damaged = |own: &dyn Reader| {
                damaged.contains(&(attempt.clone(), file.path.clone(), own.change_token()))
            };
            if opened.is_some_and(|own| own.len_bytes() == file.size && !is_damaged(&*own)) {
                held.push(position);
            }
        }
        Ok(to_ranges(held.into_iter()))
    }

    /// Has every host read its files of these checkpoints, and note those that are damaged or cannot
    /// be read. Later surveys pass over them. Returns whether any host has found one.
    pub fn scrub<'s>(
        &self,
        collective: &Collective,
        surveys: impl IntoIterator<Item = &'s Survey>,
    ) -> Result<bool> {
        let found = self.as_keeper(|| {
            let mut found = HashSet::new();
            for survey in surveys {
                let location = self.directory.child(&survey.key);
                for (file, _) in survey.files().filter(|own| own.1.contains(&self.own)) {
                    collective.failure().check()?;
                    let Err(error) =
                        copy::check(&self.runtime, &location, &file.listed(), file.checksum)
                    else {
                        continue;
                    };
                    if error.is_out_of_resources() || error.kind() == ErrorKind::InvalidInput {
                        return Err(error);
                    }
                    log::error!(
                        "this host's copy in {:?} is passed over: {error}",
                        location.path
                    );
                    let token = location
                        .open(&file.path, Access::Any)
                        .map(|own| own.change_token());
                    let attempt = survey.inventory.attempt.clone();
                    found.insert((attempt, file.path.clone(), token.unwrap_or_default()));
                }
            }
            let has_found = !found.is_empty();
            self.damaged.lock().extend(found);
            Ok(has_found)
        })?;
        collective.decide(found, |reports| Ok(reports.contains(&Some(true))))
    }
}

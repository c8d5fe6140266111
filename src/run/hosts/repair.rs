//! Gives the files of every checkpoint their full number of copies again, after a host was lost or
//! a copy was damaged.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::copies::{RunFile, Waves};
use super::job::Hosts;
use super::placement::{self, Held};
use super::survey::Survey;
use crate::cluster::collective::Collective;
use crate::error::{Error, Result};
use crate::store::{Access, if_exists};

impl Hosts {
    /// Makes the copies that are lacking. If an original turns out to be damaged, a second pass
    /// takes another.
    pub fn repair(&self, collective: &Collective) -> Result<()> {
        self.is_repair_unfinished.store(true, Ordering::Relaxed);
        let mut surveys = self.survey(collective, |_| true)?;
        let damaged = self.copy_lacking(collective, &surveys)?;
        let suspects = surveys.iter().filter(|own| damaged.contains(&own.key));
        if !damaged.is_empty() && self.scrub(collective, suspects)? {
            surveys = self.survey(collective, |_| true)?;
            self.copy_lacking(collective, &surveys)?;
        }
        self.as_keeper(|| surveys.iter().try_for_each(|own| self.remove_damaged(own)))?;
        self.is_repair_unfinished.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Repairs again if the last repair has failed. A prune may since have made room.
    pub fn retry_repair(&self, collective: &Collective) -> Result<()> {
        let own = self.is_repair_unfinished.load(Ordering::Relaxed);
        if collective.decide(own, |all| Ok(all.contains(&true)))? {
            self.sweep()?;
            self.repair(collective)?;
        }
        Ok(())
    }

    /// Removes this host's damaged copies of files that another host has. The new copy may have gone
    /// elsewhere, and a later job would take one that stays for a good one.
    fn remove_damaged(&self, survey: &Survey) -> Result<()> {
        let location = self.directory.child(&survey.key);
        let is_replaced = |holders: &[usize]| !holders.is_empty() && !holders.contains(&self.own);
        let damaged = self.damaged.lock();
        for (file, _) in survey
            .files()
            .filter(|own| !damaged.is_empty() && is_replaced(own.1))
        {
            let Ok(opened) = location.open(&file.path, Access::Any) else {
                continue;
            };
            let attempt = survey.inventory.attempt.clone();
            if damaged.contains(&(attempt, file.path.clone(), opened.change_token())) {
                let path = location.path.join(&file.path);
                if_exists(location.store.remove_file(&path))
                    .map_err(|cause| Error::io_at("remove", &path, cause))?;
            }
        }
        Ok(())
    }

    /// Returns the checkpoints of which an original has failed its checksum.
    fn copy_lacking(
        &self,
        collective: &Collective,
        surveys: &[Survey],
    ) -> Result<BTreeSet<String>> {
        let waves: Waves = collective.decide_each((), |_| {
            let mut files = Vec::new();
            let mut held = Vec::new();
            for survey in surveys {
                if let Err(error) = survey.check(&Vec::from_iter(survey.missing())) {
                    log::warn!("the hosts alone no longer hold all of a checkpoint: {error}");
                }
                for (file, holders) in survey.files() {
                    files.push(RunFile {
                        checkpoint: survey.key.clone(),
                        file: file.listed(),
                        checksum: Some(file.checksum),
                    });
                    held.push(Held {
                        holders: holders.to_vec(),
                        is_for_every_host: file.is_on_every_host(),
                    });
                }
            }
            Ok(self.deal(&files, &placement::plan(&self.all, self.peer_copies, &held)))
        })?;
        if waves.is_empty() {
            return Ok(BTreeSet::new());
        }
        let pulled = self.exchange(collective, |peers| self.pull(collective, peers, &waves))?;
        collective.decide(pulled.damaged, |all| {
            Ok(all.into_iter().flatten().collect())
        })
    }
}

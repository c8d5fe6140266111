//! Gives the files of every checkpoint their full number of copies again, after a host was lost or
//! a copy was damaged.

use std::collections::BTreeSet;

use super::copies::{RunFile, Waves};
use super::job::Hosts;
use super::placement::{self, Held};
use super::survey::Survey;
use crate::cluster::collective::Collective;
use crate::error::Result;

impl Hosts {
    /// Makes the copies that are lacking. If an original turns out to be damaged, a second pass
    /// takes another.
    pub fn repair(&self, collective: &Collective) -> Result<()> {
        let surveys = self.survey(collective, |_| true)?;
        let damaged = self.copy_lacking(collective, &surveys)?;
        let suspects = surveys.iter().filter(|own| damaged.contains(&own.key));
        if !damaged.is_empty() && self.scrub(collective, suspects)? {
            let surveys = self.survey(collective, |key| damaged.contains(key))?;
            self.copy_lacking(collective, &surveys)?;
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

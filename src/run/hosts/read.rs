//! Lets every process read checkpoints whose files lie on several hosts: from its own disk first,
//! then from peers, and then from the mirror.

use std::sync::Arc;

use super::job::Hosts;
use super::survey::Survey;
use super::view::{Route, Routes, view};
use crate::cluster::collective::Collective;
use crate::cluster::exchange::Peers;
use crate::error::{Error, ErrorKind, Result};
use crate::format::inventory::InventoryFile;
use crate::format::manifest::{FrozenTag, Manifest};
use crate::run::directory::parse_step;
use crate::store::{Access, Location, RetryPolicy, parallel};

/// What a read of some checkpoints came to, as far as the hosts are concerned.
pub struct HostsRead<T> {
    /// The error is the same in all processes.
    pub outcome: Result<T>,
    /// Whether some host's copy was damaged, and is to be replaced.
    pub has_found_damage: bool,
}

impl Hosts {
    /// Has every process call `read` with a view of the run's directory, in which the checkpoints
    /// `keys` and their frozen arrays are whole.
    ///
    /// The inner error of `read` must be of one kind in all processes. If that is damage, the hosts
    /// check their files, and `read` is called once more without the bad ones.
    pub fn read<T>(
        &self,
        collective: &Collective,
        keys: &[String],
        mirror: Option<&Location>,
        mut read: impl FnMut(&Location) -> Result<Result<T>>,
    ) -> Result<HostsRead<T>> {
        // Only one exchange can run at a time.
        self.upkeep.worker.wait_unless(collective.failure())?;
        let mut has_found_damage = false;
        loop {
            let (surveys, keys) = self.survey_with_frozen(collective, keys)?;
            let fault = collective.decide((), |_| {
                let checked = self.check_whole(&keys, &surveys, mirror);
                Ok(checked.err().map(|error| error.to_details()))
            })?;
            if let Some(fault) = fault {
                let outcome = Err(Error::from_details(fault));
                return Ok(HostsRead {
                    outcome,
                    has_found_damage,
                });
            }
            let outcome = self.exchange(collective, |peers| {
                read(&view(
                    self.directory.location(),
                    self.routes(&surveys, peers, mirror),
                ))
            })?;
            let kind = outcome.as_ref().err().map(Error::kind);
            let may_be_damage = matches!(kind, Some(ErrorKind::Damaged | ErrorKind::Io));
            if has_found_damage || !may_be_damage || !self.scrub(collective, &surveys)? {
                return Ok(HostsRead {
                    outcome,
                    has_found_damage,
                });
            }
            has_found_damage = true;
        }
    }

    /// Also returns `keys` with those of the frozen checkpoints that they need.
    fn survey_with_frozen(
        &self,
        collective: &Collective,
        keys: &[String],
    ) -> Result<(Vec<Survey>, Vec<String>)> {
        let mut surveys = self.survey(collective, |key| keys.iter().any(|own| own == key))?;
        let mut frozen = Vec::new();
        for survey in &surveys {
            let manifest = Manifest::read(&self.directory.child(&survey.key))?;
            frozen.extend(manifest.frozen.iter().map(FrozenTag::key));
        }
        if !frozen.is_empty() {
            surveys.extend(self.survey(collective, |key| frozen.iter().any(|own| own == key))?);
        }
        Ok((surveys, [keys, &frozen].concat()))
    }

    /// Fails unless the hosts and the mirror together have every file.
    fn check_whole(
        &self,
        keys: &[String],
        surveys: &[Survey],
        mirror: Option<&Location>,
    ) -> Result<()> {
        let is_unknown = |key: &&String| surveys.iter().all(|own| own.key != **key);
        if let Some(key) = keys.iter().find(is_unknown) {
            let ledger = self.directory.ledger()?;
            let what = match parse_step(key) {
                Some(_) if !ledger.checkpoints.contains_key(key) => {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        format!("there is no step {key}"),
                    ));
                }
                Some(step) => format!("step {step}, which was acknowledged"),
                None => format!("the frozen arrays {key:?}"),
            };
            return Err(Error::damaged(format!(
                "no host of this job has the files of {what}; the run was last saved on {}",
                ledger.hosts
            )));
        }
        surveys.iter().try_for_each(|survey| {
            let missing = Vec::from_iter(survey.missing());
            let Some(mirror) = mirror else {
                return survey.check(&missing);
            };
            let copy = mirror
                .child(&survey.key)
                .with_retry_limit(RetryPolicy::BRIEF);
            let lacks = |file: &&InventoryFile| {
                let found = copy.open_if_exists(&file.path, Access::Any)?;
                Ok::<_, Error>(found.is_none_or(|own| own.len_bytes() != file.size))
            };
            match parallel::map(missing.iter().collect(), lacks) {
                Ok(lacking) => {
                    let both = missing.iter().zip(lacking).filter(|(_, lacks)| *lacks);
                    let checked = survey.check(&Vec::from_iter(both.map(|(file, _)| *file)));
                    checked.map_err(|error| error.advise("the mirror has none either"))
                }
                // The step is not known to be lost, so this is no reason to fall back.
                Err(cause) => survey.check(&missing).map_err(|error| {
                    let advice = format!("the mirror may have one, but: {cause}");
                    error.with_kind(ErrorKind::Unavailable).advise(&advice)
                }),
            }
        })
    }

    /// Where this process reads each file that its host lacks.
    fn routes(
        &self,
        surveys: &[Survey],
        peers: Option<&Arc<Peers>>,
        mirror: Option<&Location>,
    ) -> Routes {
        let process = self.group.process.index();
        let mut routes = Routes::new();
        for survey in surveys {
            for (position, (file, holders)) in survey.files().enumerate() {
                // The readers of a file take turns among its holders, and among their processes.
                let turn = process + position;
                let route = match (holders, peers, mirror) {
                    _ if holders.contains(&self.own) => continue,
                    ([_, ..], Some(peers), _) => Route::Peer {
                        peers: peers.clone(),
                        process: self.all[holders[turn % holders.len()]]
                            .process(turn / holders.len()),
                        len_bytes: file.size,
                    },
                    (_, _, Some(mirror)) => Route::Mirror(mirror.clone()),
                    _ => continue,
                };
                routes.insert(format!("{}/{}", survey.key, file.path), route);
            }
        }
        routes
    }
}

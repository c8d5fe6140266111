//! Copies the files of a checkpoint byte for byte, within the budget, and commits the copy
//! atomically.
//!
//! The leader decides what is copied, claims the path and commits. In a job of several processes it
//! gives the others [`Order`]s meanwhile, so that each checks and uploads its own share.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorKind, Result};
use crate::format::names::{self, METADATA_FILE};
use crate::format::orbax::COMMIT_FILE;
use crate::open::Checkpoint;
use crate::run::hosts::Hosts;
use crate::run::hosts::survey::Survey;
use crate::runtime::Runtime;
use crate::store::attempt::{Attempt, Participant};
use crate::store::copy::ListedFile;
use crate::store::{Location, attempt, copy, pack};

/// The processes that upload a run's checkpoints.
pub struct Uploaders<'a> {
    pub runtime: &'a Arc<Runtime>,
    /// The run's directory as this process sees it, and its mirror.
    pub primary: &'a Location,
    pub mirror: &'a Location,
    /// The call that they make, which may be that of one process alone.
    pub collective: &'a Collective,
    pub hosts: Option<&'a Hosts>,
}

/// What the leader asks of all processes. A text is the path of a checkpoint in the run.
#[derive(Serialize, Deserialize)]
enum Order {
    Check(String),
    /// It also has the id of the attempt in the mirror.
    Upload(String, String),
    End,
}

/// A file for one process to upload, with its checksum if an inventory has that.
type Upload = (ListedFile, Option<u32>);

impl Uploaders<'_> {
    /// Has the leader do `work`, in which it may call the methods below, while the others help. The
    /// leader gets the result, and the others `None`.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Result<Option<T>> {
        if self.collective.is_leader() {
            let result = work();
            return self.order(Order::End).map(|()| Some(result));
        }
        loop {
            // The leader reports the inner errors.
            match self.collective.decide((), |_| Ok(Order::End))? {
                Order::Check(key) => drop(self.check_together(&key)?),
                Order::Upload(key, id) => {
                    let participant = self.participant();
                    let attempt = attempt::join(&self.mirror.child(&key), &id, &participant)?;
                    drop(self.upload_together(&key, &*attempt, &participant)?);
                }
                Order::End => return Ok(None),
            }
        }
    }

    fn order(&self, order: Order) -> Result<()> {
        self.collective.failure().check()?;
        self.collective.decide((), |_| Ok(order)).map(drop)
    }

    /// Runs the leader's part in an order. After an outer error the processes are out of step, so
    /// that ends their call.
    fn lead(&self, order: Order, own: impl FnOnce() -> Result<Result<()>>) -> Result<()> {
        let outcome = self.order(order).and_then(|()| own());
        if let Err(error) = &outcome
            && self.collective.process_count() > 1
        {
            self.collective.failure().set(error.clone());
        }
        outcome?
    }

    fn participant(&self) -> Participant {
        let is_alone = self.collective.process_count() == 1;
        Participant {
            overwrites: false,
            has_no_manifest: false,
            is_alone,
            // A process by itself can go on with the next step after a failure.
            failure: if is_alone {
                Arc::default()
            } else {
                self.collective.failure().clone()
            },
        }
    }

    /// Fails if the checkpoint `key` of the primary is not whole, apart from its frozen arrays.
    pub fn check(&self, key: &str) -> Result<()> {
        self.lead(Order::Check(key.to_owned()), || self.check_together(key))
    }

    /// Checks the checkpoint `key` of the primary, and commits a copy of it in the mirror. `admit`
    /// is called once that path is claimed, and may refuse the copy.
    pub fn copy(&self, key: &str, admit: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.hosts.is_none() {
            return self.check(key).and_then(|()| self.try_copy(key, admit));
        }
        // The files on a host are checked as they are uploaded. If one has failed, the hosts know
        // their damaged copies afterwards, and a second try passes over those.
        match self.try_copy(key, admit) {
            Err(error) if error.kind() == ErrorKind::Damaged => self.try_copy(key, admit),
            copied => copied,
        }
    }

    fn try_copy(&self, key: &str, admit: &dyn Fn() -> Result<()>) -> Result<()> {
        let participant = self.participant();
        let attempt = attempt::claim(&self.mirror.child(key), &participant)?;
        let copy = || {
            admit()?;
            attempt.remove_dead_attempts();
            let order = Order::Upload(key.to_owned(), attempt.id().to_owned());
            self.lead(order, || self.upload_together(key, &*attempt, &participant))?;
            attempt.sync_ancestors()
        };
        copy().map_err(|error| attempt.abandon(error))?;
        (attempt.publish()).inspect(|()| attempt.remove_other_attempts())
    }

    fn check_together(&self, key: &str) -> Result<Result<()>> {
        if let Some(hosts) = self.hosts {
            hosts.scrub(self.collective, [&self.survey(hosts, key)?])?;
            let survey = self.survey(hosts, key)?;
            return Ok(survey.check(&Vec::from_iter(survey.missing())));
        }
        let verify = || {
            let saved = Checkpoint::open_at(self.runtime.clone(), &self.primary.child(key))?;
            let share =
                saved.verify_share(self.collective.process(), self.collective.process_count())?;
            share.damage.into_iter().next().map_or(Ok(()), Err)
        };
        self.collective.first_fault(verify())
    }

    fn survey(&self, hosts: &Hosts, key: &str) -> Result<Survey> {
        Ok(hosts
            .survey_files(self.collective, vec![key.to_owned()])?
            .remove(0))
    }

    /// Has each process upload its share, and makes the files durable.
    fn upload_together(
        &self,
        key: &str,
        attempt: &dyn Attempt,
        participant: &Participant,
    ) -> Result<Result<()>> {
        let survey = self
            .hosts
            .map(|hosts| self.survey(hosts, key))
            .transpose()?;
        if let Some(survey) = &survey
            && let Err(fault) = survey.check(&Vec::from_iter(survey.missing()))
        {
            return Ok(Err(fault));
        }
        let mut dirs = Vec::new();
        let share: Vec<Upload> = self.collective.decide_each((), |_| {
            let each;
            (each, dirs) = match self.hosts.zip(survey.as_ref()) {
                Some((hosts, survey)) => self.deal_by_host(hosts, survey),
                None => self.deal_by_writer(key)?,
            };
            dirs[1..]
                .iter()
                .try_for_each(|dir| attempt.create_dirs(dir))?;
            Ok(each)
        })?;
        // Orbax takes its commit file to mean that a checkpoint is whole, so that goes last.
        let (last, first): (Vec<_>, _) =
            (share.into_iter()).partition(|own| own.0.key.ends_with(COMMIT_FILE));
        for uploads in [first, last] {
            let checked = self.upload(key, attempt, participant, uploads)?;
            if let Err(fault) = self.collective.first_fault(checked)? {
                if let Some((hosts, survey)) = self.hosts.zip(survey.as_ref()) {
                    hosts.scrub(self.collective, [survey])?;
                }
                return Ok(Err(fault));
            }
        }
        Ok(dirs.iter().try_for_each(|dir| attempt.sync(dir)))
    }

    /// The inner error is that of a file which has failed its checksum.
    fn upload(
        &self,
        key: &str,
        attempt: &dyn Attempt,
        participant: &Participant,
        uploads: Vec<Upload>,
    ) -> Result<Result<()>> {
        let (files, wanted): (Vec<_>, Vec<_>) = uploads.into_iter().unzip();
        let create = |key: &str, access| attempt.create(key, access);
        let from = self.primary.child(key);
        let failure = participant.failure.clone();
        let found = copy::copy_within_budget(self.runtime, &from, &files, Some(&create), failure)?;
        let is_changed = |&at: &usize| wanted[at].is_some_and(|wanted| wanted != found[at]);
        let changed = (0..files.len()).find(is_changed);
        Ok(changed.map_or(Ok(()), |at| Err(copy::changed(&files[at].key))))
    }

    /// Gives each file of a shared directory to the process that wrote it, as far as its name
    /// tells. Returns each process's files, and the checkpoint's directories.
    fn deal_by_writer(&self, key: &str) -> Result<(Vec<Vec<Upload>>, Vec<String>)> {
        let (files, dirs) = copy::walk(&self.primary.child(key))?;
        if files.iter().all(|file| file.key != METADATA_FILE) {
            return Err(Error::damaged("it was removed while it was copied"));
        }
        let count = self.collective.process_count();
        let mut each = vec![Vec::new(); count];
        for (turn, file) in files.into_iter().enumerate() {
            // An attempt in a bucket holds the manifest back until the leader commits.
            let process = match file.key == METADATA_FILE {
                true => 0,
                false => pack::writer_of(&file.key).unwrap_or(turn) % count,
            };
            each[process].push((file, None));
        }
        Ok((each, dirs))
    }

    /// The same for a directory on each host. A file goes to the host that wrote it if that still
    /// has it, and else to the holder with the least to upload.
    fn deal_by_host(&self, hosts: &Hosts, survey: &Survey) -> (Vec<Vec<Upload>>, Vec<String>) {
        let mut each = vec![Vec::new(); self.collective.process_count()];
        let mut host_bytes = vec![0; hosts.all.len()];
        let mut dirs = BTreeSet::from([""]);
        for (turn, (file, holders)) in survey.files().enumerate() {
            dirs.extend(names::parents(&file.path));
            let writer = file
                .hosts
                .first()
                .map(|&host| &survey.inventory.hosts[host].id);
            let cost = |&&host: &&usize| (Some(&hosts.all[host].id) != writer, host_bytes[host]);
            let &host = holders.iter().min_by_key(cost).expect("no file is missing");
            host_bytes[host] += file.size;
            let own =
                pack::writer_of(&file.path).filter(|own| hosts.all[host].processes.contains(own));
            let process = match file.path == METADATA_FILE {
                true => 0,
                false => own.unwrap_or_else(|| hosts.all[host].process(turn)),
            };
            each[process].push((file.listed(), Some(file.checksum)));
        }
        (each, dirs.into_iter().map(str::to_owned).collect())
    }
}

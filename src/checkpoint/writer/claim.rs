//! One process's hold on the path of a save.

use std::sync::{Arc, OnceLock};

use crate::cluster::process::Process;
use crate::error::{Error, ErrorKind, Result};
use crate::format::layout::Layout;
use crate::format::manifest::{Manifest, StepTag};
use crate::store::attempt::{self, Attempt, Participant};
use crate::store::{Access, Location, MANIFEST_FILE, RUN_FILE, superseded};
use crate::write::active_save::PendingSave;
use crate::write::replication::Replicator;

/// Lets a run tag a step or refuse it. The leader calls it once the previous save has ended, and
/// again once the path is claimed. From then on, a job that takes the run over removes the attempt.
pub type Admit = Box<dyn Fn() -> Result<Option<StepTag>> + Send + Sync>;

/// What the leader adds to the attempt's id for its followers, if the attempt overwrites.
const OVERWRITE_MARK: &str = " overwrite";

/// The attempt at a path, which the leader claims and the followers join.
pub struct PathClaim {
    pub location: Location,
    layout: Layout,
    participant: Participant,
    /// Whether the attempt overwrites, which only the leader's option decides.
    overwrites: OnceLock<bool>,
    admit: Admit,
    /// Set if each host has a directory of its own.
    pub replicator: Option<Arc<dyn Replicator>>,
    /// What the leader's replicator has to say to those of the followers.
    announcement: OnceLock<String>,
    attempt: OnceLock<Box<dyn Attempt>>,
    step: OnceLock<Option<StepTag>>,
}

impl PathClaim {
    /// It does not touch the store yet.
    pub fn new(
        location: Location,
        layout: Layout,
        process: &Process,
        admit: Admit,
        overwrites: bool,
        replicator: Option<Arc<dyn Replicator>>,
        pending: &PendingSave,
    ) -> Self {
        Self {
            location,
            layout,
            overwrites: OnceLock::new(),
            participant: Participant {
                overwrites,
                is_alone: process.count() == 1,
                has_no_manifest: layout == Layout::Safetensors,
                failure: pending.status.failure.clone(),
            },
            admit,
            replicator,
            announcement: OnceLock::new(),
            attempt: OnceLock::new(),
            step: OnceLock::new(),
        }
    }

    pub fn claim(&self) -> Result<()> {
        let step = (self.admit)()?;
        if *self.overwrites.get_or_init(|| self.participant.overwrites) {
            self.check_replaceable()?;
        }
        if let Some(replicator) = &self.replicator {
            let announcement = replicator.begin()?;
            self.announcement.get_or_init(|| announcement);
        }
        let attempt = attempt::claim(&self.location, &self.participant)?;
        self.step.get_or_init(|| step);
        self.attempt.get_or_init(|| attempt);
        (self.admit)().map(drop)
    }

    /// Fails if the path holds a run, a step, or a `zarr.json` that is not a packed checkpoint's.
    /// An overwrite would leave their files behind, or take a step away from its run.
    fn check_replaceable(&self) -> Result<()> {
        if self.layout != Layout::Packed {
            let message = "only a checkpoint in the layout packed can overwrite another";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let has = |key| Ok::<_, Error>(self.location.open_if_exists(key, Access::Any)?.is_some());
        let holds = if has(MANIFEST_FILE)? {
            match Manifest::read(&self.location) {
                Ok(old) if old.step.is_some() => "a step of a run".to_owned(),
                Ok(old) if old.layout == Layout::Packed => return Ok(()),
                Ok(old) => format!("a checkpoint in the layout {}", old.layout.name()),
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                Err(error) if error.is_out_of_resources() => return Err(error),
                Err(error) => format!("a {MANIFEST_FILE} that is no manifest ({error})"),
            }
        } else if has(RUN_FILE)? {
            "a run".to_owned()
        } else {
            return Ok(());
        };
        let message = format!(
            "the path holds {holds}, which cannot be overwritten; choose another path or remove it"
        );
        Err(Error::new(ErrorKind::Occupied, message))
    }

    /// What a follower needs in order to [`join`](Self::join).
    pub fn invitation(&self) -> String {
        if let Some(announcement) = self.announcement.get() {
            return format!("{}\n{announcement}", self.attempt().id());
        }
        let mark = if self.overwrites() {
            OVERWRITE_MARK
        } else {
            ""
        };
        format!("{}{mark}", self.attempt().id())
    }

    pub fn join(&self, invitation: &str) -> Result<()> {
        let (invitation, announcement) = invitation.split_once('\n').unwrap_or((invitation, ""));
        if let Some(replicator) = &self.replicator {
            replicator.join(&self.location, invitation, announcement)?;
        }
        let participant = Participant {
            overwrites: *(self.overwrites).get_or_init(|| invitation.ends_with(OVERWRITE_MARK)),
            ..self.participant.clone()
        };
        let id = invitation.trim_end_matches(OVERWRITE_MARK);
        let attempt = attempt::join(&self.location, id, &participant)?;
        self.attempt.get_or_init(|| attempt);
        Ok(())
    }

    pub fn overwrites(&self) -> bool {
        self.overwrites.get() == Some(&true)
    }

    /// The prefix of the paths of the attempt's blobs and per-process files.
    ///
    /// In a bucket all attempts write in one place, and a late request from an earlier attempt may
    /// arrive at any time. An overwrite's files lie beside the old checkpoint's. So each of these
    /// has a directory of its own.
    pub fn file_prefix(&self) -> String {
        let shares_place = self.overwrites() || !self.location.capabilities().has_rename;
        match self.layout == Layout::Packed && shares_place {
            true => superseded::own_dir(self.attempt().id()) + "/",
            false => String::new(),
        }
    }

    pub fn attempt(&self) -> &dyn Attempt {
        let attempt = self.attempt.get();
        &**attempt.expect("nothing is written before the processes have met")
    }

    /// The tag that the run has given the step, if this is the leader of a run's save.
    pub fn step(&self) -> Option<StepTag> {
        self.step.get().cloned().flatten()
    }

    /// Removes what was written, if anything was, and returns the error to report.
    pub fn abandon(&self, reason: Error) -> Error {
        match (self.attempt.get(), &self.replicator) {
            (Some(attempt), Some(hosts)) => hosts.abandon(&self.location, &**attempt, reason),
            (Some(attempt), None) => attempt.abandon(reason),
            (None, _) => reason,
        }
    }
}

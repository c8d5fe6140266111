//! Joins a run's primary directory with its mirror, if it has one.
//!
//! This file says which steps the tiers hold together and where each is read from, and starts the
//! background work that follows a commit. `takeover` admits each save, and `removal` rewinds,
//! deletes and prunes in both tiers. `together` has the background work of all processes.

mod removal;
mod takeover;
pub mod together;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::together::Together;
use super::directory::Directory;
use super::directory::marker::{Fence, RecordedMirror};
use super::mirror::Mirror;
use super::mirror::history::{MirrorHistory, Superseded};
use super::mirror::probe::Need;
use super::prune::{PruneTask, Pruner};
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::Lineage;

/// The one or two tiers of a run, and what this job knows about its own place in the run.
pub struct Tiers {
    /// The pruner of the primary.
    pub pruner: Arc<Pruner>,
    pub mirror: Option<Arc<Mirror>>,
    pub together: Together,
    /// What the primary's marker is to say of the mirror.
    recorded_mirror: Option<RecordedMirror>,
    fence: Arc<Fence>,
    /// The lineage of the steps that this job saves. It is `None` until the first save, and after a
    /// removal.
    lineage: Mutex<Option<Lineage>>,
    last_restore: Mutex<LastRestore>,
    /// Whether this process has taken part in a save as a follower. Followers have no fencing token
    /// to tell them that, because process 0 alone takes the run over.
    pub has_joined_a_save: AtomicBool,
}

/// What a job found when it restored. It matters until the job has taken the run over.
#[derive(Default)]
struct LastRestore {
    /// The restored step, if it came from the primary.
    primary_step: Option<u64>,
    /// The lineage of the restored step.
    lineage: Lineage,
    /// Whether the mirror was out of reach, so that the step may be superseded.
    is_unconfirmed: bool,
    /// The fencing tokens that the markers of the primary and the mirror had.
    writers: Option<[Option<String>; 2]>,
}

/// Where a step is read from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StepLocation {
    pub step: u64,
    #[serde(rename = "is_near")]
    pub is_primary: bool,
    /// The name of the step's directory.
    pub name: String,
}

impl StepLocation {
    fn of(directory: &Directory, step: u64, is_primary: bool) -> Self {
        Self {
            step,
            is_primary,
            name: directory.name_of(step),
        }
    }
}

impl Tiers {
    pub fn new(
        pruner: Arc<Pruner>,
        mirror: Option<(Arc<Mirror>, RecordedMirror)>,
        together: Together,
        fence: Arc<Fence>,
    ) -> Arc<Self> {
        let (mirror, recorded_mirror) = mirror.unzip();
        Arc::new(Self {
            pruner,
            mirror,
            together,
            recorded_mirror,
            fence,
            lineage: Mutex::default(),
            last_restore: Mutex::default(),
            has_joined_a_save: AtomicBool::new(false),
        })
    }

    pub fn primary(&self) -> &Directory {
        self.pruner.directory()
    }

    /// The mirror's history as it was last read.
    fn mirror_history(&self) -> Option<Arc<MirrorHistory>> {
        self.mirror.as_ref()?.probe.history()
    }

    /// Whether this job has begun to save, so that the primary has the run's newest step.
    fn has_saved(&self) -> bool {
        self.fence.is_writer() || self.has_joined_a_save.load(Ordering::Relaxed)
    }

    /// The steps of both tiers, oldest first.
    pub fn steps(&self) -> Result<Vec<StepLocation>> {
        let mut primary = self.primary().steps()?;
        let mut locations = Vec::new();
        if let Some(mirror) = &self.mirror {
            let has_saved = self.has_saved();
            if primary.is_empty() && !has_saved {
                // With an empty primary, only the mirror can tell a new run from one that the job
                // should resume.
                mirror.probe.refresh(Need::Required)?;
            } else if !(has_saved && mirror.probe.is_down()) {
                mirror.probe.refresh(Need::Optional)?;
            }
            let superseded = self.superseded()?;
            primary.retain(|step| !superseded.contains(step));
            for step in mirror.probe.steps() {
                if primary.binary_search(&step).is_err() {
                    locations.push(StepLocation::of(mirror.directory(), step, false));
                }
            }
        }
        for step in primary {
            locations.push(StepLocation::of(self.primary(), step, true));
        }
        locations.sort_unstable_by_key(|location| location.step);
        Ok(locations)
    }

    /// Where one step is read from, or would be if the run had it.
    pub fn locate(&self, step: u64) -> Result<StepLocation> {
        let is_primary = self.primary().find(step)?;
        let Some(mirror) = &self.mirror else {
            return Ok(StepLocation::of(self.primary(), step, true));
        };
        if is_primary && !self.has_saved() && !mirror.probe.is_down() {
            mirror.probe.refresh_history(Need::Optional)?;
        }
        if is_primary && !self.superseded()?.contains(&step) {
            return Ok(StepLocation::of(self.primary(), step, true));
        }
        mirror
            .probe
            .ask(Need::Required, |directory| directory.find(step))?;
        Ok(StepLocation::of(mirror.directory(), step, false))
    }

    /// The primary's steps that the mirror's last known history supersedes. A job that has saved
    /// has already cleared them away.
    fn superseded(&self) -> Result<Vec<u64>> {
        let Some(history) = self.mirror_history().filter(|_| !self.has_saved()) else {
            return Ok(Vec::new());
        };
        let superseded = history.superseded(self.primary())?;
        Ok(superseded.iter().map(|other| other.step).collect())
    }

    /// The primary's steps that `history` supersedes. This fails if the job has resumed from one of
    /// them, as it may have while the mirror was out of reach. Its next step would undo what was
    /// done elsewhere.
    fn superseded_checked(&self, history: &MirrorHistory) -> Result<Vec<Superseded>> {
        let superseded = history.superseded(self.primary())?;
        let resumed = self.last_restore.lock().primary_step;
        let is_superseded = |step: &u64| superseded.iter().any(|other| other.step == *step);
        match resumed.filter(is_superseded) {
            Some(step) if !self.fence.is_writer() => {
                let message = format!(
                    "this job resumed from step {step} on its disk, but the mirror shows that the \
                     run has gone on without that step; restore again"
                );
                Err(Error::new(ErrorKind::Occupied, message))
            }
            _ => Ok(superseded),
        }
    }

    /// The fencing token that the primary's marker has now, and the one that the mirror's had when
    /// it was last read.
    fn writers(&self) -> Result<[Option<String>; 2]> {
        let history = self.mirror_history();
        Ok([
            self.primary().marker()?.map(|marker| marker.writer),
            history.and_then(|history| history.writer()),
        ])
    }

    /// Notes at the start of a restore which job has the run. A damaged marker does not stop a
    /// restore.
    pub fn note_writers(&self) {
        let writers = self.writers().ok();
        let is_down = self.mirror.iter().any(|mirror| mirror.probe.is_down());
        let mut last = self.last_restore.lock();
        last.writers = writers;
        last.is_unconfirmed = is_down;
    }

    /// Fails if this job resumed from a superseded step while the mirror was out of reach. A job
    /// that has saved hears of that from its first copy.
    fn confirm_restore(&self, mirror: &Mirror) -> Result<()> {
        if self.has_saved() || !self.last_restore.lock().is_unconfirmed {
            return Ok(());
        }
        mirror.probe.refresh_history(Need::Required)?;
        if let Some(history) = mirror.probe.history() {
            self.superseded_checked(&history)?;
        }
        self.last_restore.lock().is_unconfirmed = false;
        Ok(())
    }

    /// Notes the lineage of the step that is being restored.
    pub fn note_lineage(&self, lineage: Lineage) {
        self.last_restore.lock().lineage = lineage;
    }

    /// Notes the step that all processes have restored.
    pub fn note_restored(&self, location: &StepLocation) {
        self.last_restore.lock().primary_step = location.is_primary.then_some(location.step);
        if location.is_primary {
            self.primary().note_name(location.step, &location.name);
        }
    }

    /// Whether either tier holds a run.
    pub fn is_run(&self) -> Result<bool> {
        match &self.mirror {
            _ if self.primary().is_run()? => Ok(true),
            Some(mirror) => Ok(mirror.probe.ask(Need::Required, Directory::is_run)? == Some(true)),
            None => Ok(false),
        }
    }

    /// Starts what process 0 does by itself after a commit.
    pub fn after_commit(&self) {
        self.pruner.start(PruneTask::Prune);
        if let Some(mirror) = self
            .mirror
            .as_ref()
            .filter(|_| !self.together.has_uploads())
        {
            mirror.start(&self.pruner);
        }
    }

    /// Waits for the background work of both tiers. This fails only if the wait is interrupted.
    pub fn wait(&self) -> Result<()> {
        if let Some(mirror) = &self.mirror {
            mirror.background.wait()?;
            mirror.pruner.background.wait()?;
        }
        self.together.wait()?;
        self.pruner.background.wait()
    }

    /// Waits for the background work, and returns a failure that was not reported yet. It also
    /// tries once more to copy whatever the mirror lacks.
    pub fn finish(self: &Arc<Self>, is_leader: bool) -> Result<()> {
        self.wait()?;
        match &self.mirror {
            Some(_) if self.together.hosts.is_some() => self.finish_uploads()?,
            Some(mirror) if is_leader => {
                // An earlier failure was logged. If its cause persists, the next try meets it again.
                drop(mirror.background.take_failure());
                mirror.recheck_newest();
                mirror.start(&self.pruner);
                self.wait()?;
            }
            _ => {}
        }
        if let Some(mirror) = self.mirror.as_ref().filter(|_| is_leader) {
            mirror.background.take_failure()?;
            mirror.pruner.background.take_failure()?;
            self.confirm_restore(mirror)?;
        }
        self.together.take_failure()?;
        self.pruner.background.take_failure()
    }
}

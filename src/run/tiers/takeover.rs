//! Admits a step to a run. A job's first save takes the run over from whichever job had it.

use super::Tiers;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{Lineage, StepTag};
use crate::run::directory::StepEntry;
use crate::run::directory::marker::Marker;
use crate::run::mirror::history::{MirrorHistory, Superseded};
use crate::run::mirror::probe::Need;
use crate::store::ids;

/// The length of a branch's id. It can be short, because it must differ only from the few others of
/// its run.
const BRANCH_ID_DIGITS: usize = 12;

impl Tiers {
    /// Checks that `step` would be the newest and that no later job has taken over, and returns the
    /// tag that marks the step as the run's own. Only the first call asks the mirror.
    pub fn admit(&self, step: u64) -> Result<StepTag> {
        let mut lineage = self.lineage.lock();
        let marker = self.primary().marker()?;
        self.fence.check_marker(marker.as_ref())?;
        let marker = match marker {
            Some(marker) if self.fence.is_writer() => {
                check_is_later(step, self.primary().newest()?)?;
                marker
            }
            before => self.take_over(step, before)?,
        };
        self.primary().clear_path(step)?;
        let lineage = match &*lineage {
            Some(lineage) => lineage,
            None => lineage.insert(self.new_branch(&marker.id)?),
        };
        Ok(StepTag {
            run: marker.id,
            number: step,
            lineage: lineage.clone(),
        })
    }

    /// Checks that the run is still this job's.
    pub fn check_writer(&self) -> Result<()> {
        self.fence.check(self.primary())
    }

    /// The lineage of a branch that goes on from the newest step of both tiers.
    fn new_branch(&self, run: &str) -> Result<Lineage> {
        let mirror = self
            .mirror_history()
            .and_then(|history| history.head.clone());
        let (_, primary) = self.primary().head(Some(run))?;
        let parent = mirror
            .into_iter()
            .chain(primary)
            .max_by_key(|tag| tag.number);
        let from = parent
            .as_ref()
            .map_or(0, |tag| tag.number.saturating_add(1));
        let id = ids::random()?;
        let id = id[id.len() - BRANCH_ID_DIGITS..].to_owned();
        let lineage = parent.map(|tag| tag.lineage).unwrap_or_default();
        Ok(lineage.with_branch(from, id))
    }

    /// Takes both tiers over with a new fencing token, and returns the primary's new marker, whose
    /// earlier state is `before`. The mirror goes first. If it is out of reach, the first copy
    /// takes it over.
    fn take_over(&self, step: u64, before: Option<Marker>) -> Result<Marker> {
        self.primary().check_may_change()?;
        let writer = ids::random()?;
        let mut mirror_marker = None;
        if let Some(mirror) = &self.mirror
            && mirror.probe.refresh_history(Need::Optional)?
        {
            // A job that is refused takes nothing over.
            self.check_first_step(step, mirror.probe.history().as_deref())?;
            let id = before.as_ref().map(|marker| marker.id.clone());
            let keep = Some(mirror.pruner.keep().to_record());
            mirror_marker = mirror.probe.ask(Need::Optional, |directory| {
                directory.take_over_mirror(id, &writer, keep)
            })?;
            if mirror_marker.is_some() {
                // The earlier job may have finished one more copy.
                mirror.probe.refresh_history(Need::Optional)?;
            }
        }
        let history = self.mirror_history();
        let superseded = self.check_first_step(step, history.as_deref())?;
        if let Some(history) = &history {
            history.apply(self.primary(), &superseded)?;
        }

        let last_seen = history.and_then(|history| history.marker.clone());
        let mut earlier_writers = Vec::new();
        if self.mirror.is_some() && mirror_marker.is_none() {
            for marker in before.iter().chain(&last_seen) {
                earlier_writers.extend_from_slice(&marker.earlier_writers);
                earlier_writers.push(marker.writer.clone());
            }
        }
        let id = mirror_marker.or(last_seen).map(|marker| marker.id);
        let marker = self.primary().take_over(id, &writer, |marker| {
            marker.earlier_writers = earlier_writers;
            marker.keep = Some(self.pruner.keep().to_record());
            marker.mirror.clone_from(&self.recorded_mirror);
        })?;
        if let Some(mirror) = &self.mirror {
            mirror.note_writer(writer.clone(), step)?;
        }
        self.fence.set_writer(writer);
        Ok(marker)
    }

    /// Checks that `step` comes after the steps of both tiers. The primary's superseded steps do
    /// not count, and are returned.
    fn check_first_step(
        &self,
        step: u64,
        history: Option<&MirrorHistory>,
    ) -> Result<Vec<Superseded>> {
        let superseded =
            history.map_or(Ok(Vec::new()), |history| self.superseded_checked(history))?;
        let counts = |entry: &Result<StepEntry>| match entry {
            Ok(entry) => superseded.iter().all(|other| other.step != entry.step),
            Err(_) => true,
        };
        let in_primary = self.primary().newest_first()?.find(counts).transpose()?;
        let in_mirror = history.and_then(|history| history.newest);
        check_is_later(step, in_primary.map(|entry| entry.step).max(in_mirror))?;
        Ok(superseded)
    }
}

/// Fails unless `step` comes after the `newest` of a run.
fn check_is_later(step: u64, newest: Option<u64>) -> Result<()> {
    let Some(newest) = newest.filter(|&newest| newest >= step) else {
        return Ok(());
    };
    let message = format!(
        "the run has step {newest} already, and a new step must come after it; to train on \
         from an earlier step, rewind to that first"
    );
    Err(Error::new(ErrorKind::Occupied, message))
}

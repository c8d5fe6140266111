//! The mirror's copy of the ledger, if each host has a directory of its own.
//!
//! A job may come up on hosts that have never been in the run. This small file, which is written
//! right after each commit, is then all that tells it of steps whose upload never ended.

use super::Mirror;
use super::probe::Need;
use crate::error::{ErrorKind, Result};
use crate::format::json;
use crate::run::directory::Directory;
use crate::run::directory::ledger::Announcement;
use crate::run::directory::marker::Marker;
use crate::run::hosts::meeting::MirrorState;

const ACKNOWLEDGED_FILE: &str = "shardpoint-acknowledged.json";

fn read_state(mirror: &Directory) -> Result<MirrorState> {
    let recorded = match json::read_sealed::<Announcement>(mirror.location(), ACKNOWLEDGED_FILE) {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            log::error!("going on without the mirror's list of acknowledged steps: {error}");
            None
        }
        read => read?,
    };
    // Another job may have gone on from the mirror since, with a shared directory or with none.
    let writer = mirror.marker()?.map(|marker| marker.writer);
    let is_current = |own: &Announcement| {
        writer.is_none() || writer.as_ref() == own.marker.as_ref().map(|marker| &marker.writer)
    };
    Ok(MirrorState {
        generation: recorded
            .as_ref()
            .map_or(0, |own| own.ledger.version.generation),
        announcement: recorded.filter(is_current),
        steps: mirror.steps()?,
    })
}

impl Mirror {
    /// What the mirror knows of the run. It is empty if the mirror is out of reach and not required.
    pub fn state(&self, is_required: bool) -> Result<MirrorState> {
        let need = if is_required {
            Need::Required
        } else {
            Need::Optional
        };
        Ok(self.probe.ask(need, read_state)?.unwrap_or_default())
    }

    /// Writes the ledger of process 0 to the mirror, if this job has changed it.
    pub fn record_ledger(&self, need: Need) -> Result<()> {
        let _recording = self.recording.lock();
        if !self.primary().has_own_ledger()? {
            return Ok(());
        }
        let announcement = self.primary().announcement()?;
        let write = |mirror: &Directory| {
            let writer = |marker: &Marker| marker.writer.clone();
            let of_mirror = mirror.marker()?.as_ref().map(writer);
            if of_mirror.is_some() && of_mirror != announcement.marker.as_ref().map(writer) {
                return Ok(());
            }
            mirror.create()?;
            json::write_sealed(mirror.location(), ACKNOWLEDGED_FILE, &announcement)
        };
        self.probe.ask(need, write).map(drop)
    }
}

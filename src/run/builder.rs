//! The settings of a run, and how they are checked and turned into a [`Run`].

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use super::Run;
use super::directory::Directory;
use super::directory::marker::{Fence, RecordedMirror};
use super::hosts::Hosts;
use super::hosts::meeting::{HostSettings, MirrorState};
use super::keep::Keep;
use super::mirror::Mirror;
use super::prune::Pruner;
use super::prune::classifier::StepClassifier;
use super::schedule::{SaveRules, Schedule, Signal};
use super::tiers::Tiers;
use super::tiers::together::Together;
use crate::checkpointer::Checkpointer;
use crate::error::{Error, Result};
use crate::format::layout::Layout;
use crate::runtime::memory;
use crate::store::capabilities::PART_BYTES;

/// The settings of a [`Run`]. All the processes of a job must give the same settings.
///
/// Without a rule for when to save, every step is due.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// use std::time::Duration;
///
/// use shardpoint::{Checkpointer, Keep, Run, Signal};
///
/// let run = Run::builder(dir.path())
///     .checkpointer(Checkpointer::builder().budget_bytes(4 << 30).build()?)
///     .save_every_steps(1000)
///     .save_every_interval(Duration::from_secs(600))
///     .save_on_signal(Signal::Term)
///     .keep(Keep::last(3).every(10_000))
///     .open()?;
/// # Ok::<(), shardpoint::BoxError>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct RunBuilder {
    path: PathBuf,
    checkpointer: Option<Checkpointer>,
    keep: Keep,
    mirror: Option<PathBuf>,
    keep_local: Option<Keep>,
    is_per_host: bool,
    peer_copies: Option<usize>,
    zone: Option<String>,
    rules: SaveRules,
}

impl RunBuilder {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            checkpointer: None,
            keep: Keep::all(),
            mirror: None,
            keep_local: None,
            is_per_host: false,
            peer_copies: None,
            zone: None,
            rules: SaveRules::default(),
        }
    }

    /// Sets the checkpointer that saves and restores the steps, and that knows the job's processes.
    /// The default is [`Checkpointer::new`].
    pub fn checkpointer(mut self, checkpointer: Checkpointer) -> Self {
        self.checkpointer = Some(checkpointer);
        self
    }

    /// Sets which steps stay. The others are removed in the background after each save. By default
    /// all stay. The first save records these rules in the run, for whoever [prunes](Run::prune)
    /// it.
    pub fn keep(mut self, keep: Keep) -> Self {
        self.keep = keep;
        self
    }

    /// Gives the run a second tier. Steps are committed to the run's own directory, such as a fast
    /// local disk, and copied to `path` in the background, newest first. A restore takes a step
    /// from the local directory if it is whole there, and else from the mirror.
    ///
    /// The mirror is a run like any other, and gets the steps that are to be [kept](Self::keep).
    ///
    /// ```no_run
    /// use shardpoint::{Keep, Run};
    ///
    /// let run = Run::builder("/nvme/run")
    ///     .mirror("s3://models/run")
    ///     .keep(Keep::last(3).every(10_000))
    ///     .keep_local(Keep::last(1))
    ///     .open()?;
    /// # Ok::<(), shardpoint::Error>(())
    /// ```
    pub fn mirror(mut self, path: impl AsRef<Path>) -> Self {
        self.mirror = Some(path.as_ref().to_owned());
        self
    }

    /// Sets which steps stay in the local directory of a run with a [mirror](Self::mirror), besides
    /// those that are still to be copied. By default the same steps stay as in the mirror.
    pub fn keep_local(mut self, keep: Keep) -> Self {
        self.keep_local = Some(keep);
        self
    }

    /// Gives each host a directory of its own, on its disk or in its memory. The path may differ by
    /// host. Each process writes there, and its files are [copied](Self::peer_copies) to other
    /// hosts before a save ends. A restore reads this host's files first, then those of its peers,
    /// and then the [mirror](Self::mirror).
    ///
    /// The checkpointer needs a [`Coordinator`](crate::Coordinator) and a
    /// [`Transport`](crate::Transport). [`open`](Self::open) then waits for all processes, and
    /// writes in the directory.
    pub fn per_host(mut self) -> Self {
        self.is_per_host = true;
        self
    }

    /// Sets how many other hosts get a copy of each file, and so how many hosts may be lost at once.
    /// The default is 1.
    pub fn peer_copies(mut self, copies: usize) -> Self {
        self.peer_copies = Some(copies);
        self
    }

    /// Names the rack or zone of this host, so that its copies go to hosts outside that.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    /// Makes each step [due](Run::should_save) whose number is a multiple of `steps`.
    pub fn save_every_steps(mut self, steps: u64) -> Self {
        self.rules.steps = Some(steps);
        self
    }

    /// Makes a step due once this long has passed since the last save or restore.
    pub fn save_every_interval(mut self, interval: Duration) -> Self {
        self.rules.interval = Some(interval);
        self
    }

    /// Makes a step due, and the run [preempted](Run::is_preempted), when any process gets
    /// `signal`. A signal that [`should_save`](Run::should_save) has not reported takes its usual
    /// effect when the run is closed or dropped, after the save in flight has ended.
    pub fn save_on_signal(mut self, signal: Signal) -> Self {
        self.rules.signals.push(signal);
        self
    }

    /// Like [`save_on_signal`](Self::save_on_signal), for a notice that the caller watches for
    /// itself. The caller sets `flag`, and the run clears it.
    pub fn save_on_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.rules.flags.push(flag);
        self
    }

    /// Checks the settings and opens the run. The directory need not exist yet. This writes
    /// nothing, unless the run is [per host](Self::per_host).
    pub fn open(self) -> Result<Run> {
        let path = self.path.clone();
        self.build()
            .map_err(|error| error.context(format_args!("cannot open the run {path:?}")))
    }

    fn build(self) -> Result<Run> {
        self.keep.check()?;
        self.keep_local.iter().try_for_each(Keep::check)?;
        let checkpointer = self.checkpointer.map_or_else(Checkpointer::new, Ok)?;
        if checkpointer.layout == Layout::Safetensors {
            return Err(Error::invalid(
                "a run cannot use the layout safetensors, which has no manifest to resume from; \
                 save the model's folder by itself, or `shardpoint convert` a step",
            ));
        }
        let (path, primary) = locate(&checkpointer, self.path)?;
        let fence = Arc::<Fence>::default();
        let mut mirror = None;
        let mut mirror_path = None;
        if let Some(typed) = self.mirror {
            let (path, directory) = locate(&checkpointer, typed)?;
            check_mirror(&checkpointer, &primary, &directory)?;
            let recorded = RecordedMirror {
                path: path.to_string_lossy().into_owned(),
                keep: self.keep.to_record(),
            };
            let runtime = checkpointer.runtime.clone();
            let keep = self.keep.clone();
            let tier = Mirror::new(runtime, primary.clone(), directory, keep, fence.clone());
            mirror = Some((tier, recorded));
            mirror_path = Some(path);
        } else if self.keep_local.is_some() {
            return Err(Error::invalid(
                "`keep_local` is for a run with a mirror; use `keep`",
            ));
        }
        let schedule = Schedule::new(self.rules)?;
        let tier = mirror.as_ref().map(|(mirror, _)| &**mirror);
        let hosts = if self.is_per_host {
            check_per_host(&checkpointer, &primary)?;
            let settings = HostSettings {
                peer_copies: self.peer_copies.unwrap_or(1),
                zone: self.zone,
            };
            let ask_mirror = |is_required| {
                tier.map_or_else(|| Ok(MirrorState::default()), |own| own.state(is_required))
            };
            Some(Hosts::open(
                &checkpointer,
                primary.clone(),
                &settings,
                &ask_mirror,
            )?)
        } else if self.peer_copies.is_some() || self.zone.is_some() {
            return Err(Error::invalid(
                "`peer_copies` and `zone` are for a run with `per_host`",
            ));
        } else if checkpointer.process().count() > 1 && matches!(primary.host_record(), Ok(Some(_)))
        {
            return Err(Error::invalid(
                "the directory is one host's part of a run, so a job must open it with `per_host`",
            ));
        } else {
            None
        };
        let together = Together::new(&checkpointer.group, tier, hosts);
        let classifier = StepClassifier::new(primary, self.keep_local.unwrap_or(self.keep));
        let backlog = mirror.as_ref().map(|(mirror, _)| mirror.backlog.clone());
        let pruner = Pruner::new(classifier, backlog, fence.clone());
        Ok(Run {
            path,
            mirror_path,
            tiers: Tiers::new(pruner, mirror, together, fence),
            postponed: Mutex::default(),
            verified_frozen: Mutex::default(),
            checkpointer,
            schedule: Mutex::new(schedule),
        })
    }
}

/// Returns a tier's path and its directory. A path on a disk is made absolute, because the working
/// directory may change while the job runs.
fn locate(checkpointer: &Checkpointer, typed: PathBuf) -> Result<(PathBuf, Directory)> {
    let location = checkpointer.locate(&typed)?;
    let is_on_disk = location.local_path("").is_ok();
    let path = if is_on_disk {
        location.path.clone()
    } else {
        typed
    };
    Ok((path, Directory::new(location)))
}

/// Checks that the two tiers do not overlap, and that the budget is enough for copying.
fn check_mirror(
    checkpointer: &Checkpointer,
    primary: &Directory,
    mirror: &Directory,
) -> Result<()> {
    let [primary, mirror] = [primary, mirror].map(Directory::location);
    if mirror.store.identity() == primary.store.identity()
        && (mirror.path.starts_with(&primary.path) || primary.path.starts_with(&mirror.path))
    {
        return Err(Error::invalid(
            "its mirror must be neither in it nor around it",
        ));
    }
    if checkpointer.budget_bytes() < 2 * PART_BYTES {
        return Err(Error::invalid(format!(
            "the budget is too small: a mirror gets half of it, and needs a minimum of \
             {PART_BYTES} bytes"
        )));
    }
    Ok(())
}

/// Checks that the job has the means to keep a directory on each host.
fn check_per_host(checkpointer: &Checkpointer, directory: &Directory) -> Result<()> {
    let group = &checkpointer.group;
    if !directory.location().capabilities().has_rename {
        return Err(Error::invalid(
            "with `per_host` the directory must be on each host's own disk or in its memory; give \
             the bucket as the `mirror`",
        ));
    }
    if group.process.count() > 1 && (!group.has_coordinator() || checkpointer.link.is_none()) {
        return Err(Error::invalid(
            "with `per_host` the processes share no directory, so they need a coordinator and a \
             transport; in Python, initialize `torch.distributed` or `jax.distributed` first",
        ));
    }
    memory::check_minimum("budget", checkpointer.budget_bytes(), 2 * PART_BYTES)
}

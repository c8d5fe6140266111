//! The second tier of a run: copies of its steps, made in the background.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::background::Background;
use super::census::{Census, Stamped};
use super::directory::{Directory, whole};
use super::frozen_dir::Due;
use super::keep::Keep;
use super::marker::{MARKER_FILE, Marker, taken_over};
use super::prune::{Chore, Pruner};
use crate::engine::Engine;
use crate::engine::checkpoint::Checkpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{FrozenTag, Manifest};
use crate::store::{Location, Lock, dirs, ids};

/// The near steps that the mirror is to get and may lack. They are not pruned.
pub struct Backlog {
    /// Of the near tier, by the mirror's rules.
    census: Census,
    /// Those that were seen in the mirror, or can never get there.
    settled: Mutex<HashSet<Stamped>>,
}

impl Backlog {
    /// Newest first.
    pub fn steps(&self) -> Result<Vec<Stamped>> {
        let (mut wanted, _) = self.census.take()?;
        let settled = self.settled.lock();
        wanted.retain(|step| !settled.contains(step));
        Ok(wanted)
    }
}

/// This job, once it has saved.
struct Writer {
    id: String,
    first_step: u64,
    /// On the disk's marker. It tells jobs that only read to leave the copying to this one.
    _lock: Lock,
}

pub struct Mirror {
    engine: Arc<Engine>,
    pub backlog: Arc<Backlog>,
    pub pruner: Arc<Pruner>,
    pub background: Arc<Background>,
    writer: Mutex<Option<Arc<Writer>>>,
    copying: Mutex<()>,
    /// The frozen checkpoints that this job has sent, or has read there.
    vouched: Mutex<BTreeSet<FrozenTag>>,
}

impl Mirror {
    pub fn new(engine: Arc<Engine>, near: Directory, far: Directory, keep: Keep) -> Arc<Self> {
        Arc::new(Self {
            engine,
            backlog: Arc::new(Backlog {
                census: Census::new(near, keep.clone()),
                settled: Mutex::default(),
            }),
            pruner: Pruner::new(Census::new(far, keep), None),
            background: Arc::default(),
            writer: Mutex::default(),
            copying: Mutex::default(),
            vouched: Mutex::default(),
        })
    }

    fn writer(&self) -> Option<Arc<Writer>> {
        self.writer.lock().clone()
    }

    fn near(&self) -> &Directory {
        &self.backlog.census.directory
    }

    pub fn far(&self) -> &Directory {
        self.pruner.directory()
    }

    pub fn explain(&self, error: Error) -> Error {
        error.context(format_args!("the mirror {:?}", self.far().0.path))
    }

    /// The markers here and there, which must be of one run.
    fn markers(&self) -> Result<(Option<Marker>, Option<Marker>)> {
        match (self.near().marker()?, self.far().marker()?) {
            (Some(near), Some(far)) if near.id != far.id => Err(Error::new(
                ErrorKind::Occupied,
                "it holds another run than the local directory; give an empty path for one of them",
            )),
            markers => Ok(markers),
        }
    }

    pub fn steps(&self) -> Result<Vec<u64>> {
        self.markers().and_then(|_| self.far().steps())
    }

    /// Shuts out the job that wrote here before, unless it has got as far as `step`.
    pub fn take_over(&self, step: u64, writer: &str) -> Result<Marker> {
        let (near, _) = self.markers()?;
        self.far().check_newest(step)?;
        let marker = self
            .far()
            .take_over(near.map(|near| near.id), writer, Vec::new())?;
        self.far().check_newest(step).map(|()| marker)
    }

    pub fn note_writer(&self, id: String, first_step: u64) -> Result<()> {
        let marker = self.near().child(MARKER_FILE);
        let _lock = dirs::lock(&*marker.store, &marker.path)?;
        *self.writer.lock() = Some(Arc::new(Writer {
            id,
            first_step,
            _lock,
        }));
        Ok(())
    }

    /// Has the next pass look again for the newest step, which someone may have removed.
    pub fn doubt_newest(&self) {
        let mut settled = self.backlog.settled.lock();
        let newest = settled.iter().max().copied();
        settled.retain(|step| Some(*step) != newest);
    }

    /// Removes the steps that `is_doomed`. It first copies the one that becomes the newest, which may
    /// have been pruned here, so that a job that loses its host never finds less than was left.
    pub fn remove(&self, is_doomed: &(dyn Fn(u64) -> bool + Sync)) -> Result<Vec<u64>> {
        self.pruner.choose(None, is_doomed)?;
        // Or the disk that the newest came from would send it again.
        let near_writer = self.near().marker()?.map(|near| near.writer);
        if self.far().newest()?.is_some_and(is_doomed)
            && self
                .far()
                .marker()?
                .is_some_and(|far| Some(far.writer) != near_writer)
        {
            self.far()
                .take_over(None, &near_writer.map_or_else(ids::random, Ok)?, Vec::new())?;
        }
        let (kept, surplus) = self.backlog.census.take()?;
        let heir = kept
            .into_iter()
            .chain(surplus)
            .filter(|step| !is_doomed(step.0))
            .max();
        let newest_left = self
            .far()
            .steps()?
            .into_iter()
            .rfind(|&step| !is_doomed(step));
        if let Some(heir) = heir.filter(|heir| Some(heir.0) > newest_left) {
            match self.copy(heir, || Ok(())) {
                Err(error) if error.kind() == ErrorKind::Damaged => log::error!("{error}"),
                copied => copied?,
            }
        }
        // Steps that the rules had dropped may be wanted again.
        self.backlog.settled.lock().clear();
        self.pruner.remove(None, is_doomed)
    }

    /// Waits for the copy in flight, and keeps others from starting.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.copying.lock()
    }

    /// Has a thread copy what is missing. After each step, both tiers are pruned.
    pub fn start(self: &Arc<Self>, near_pruner: &Arc<Pruner>) {
        let (mirror, near_pruner) = (self.clone(), near_pruner.clone());
        self.background.start(0, move || {
            mirror
                .catch_up(&near_pruner)
                .map_err(|error| mirror.explain(error))
        });
    }

    /// The newest goes first, as a job that loses its host resumes from that.
    fn catch_up(&self, near_pruner: &Arc<Pruner>) -> Result<()> {
        let (mut tried, mut outcome) = (HashSet::new(), Ok(()));
        loop {
            let _copying = self.pause();
            let known = tried.len();
            let missing = self.next_missing(&mut tried)?;
            if let Some(step) = missing {
                if !self.take_turn()? {
                    return outcome;
                }
                match self.copy(step, || {
                    self.take_turn()?.then_some(()).ok_or_else(taken_over)
                }) {
                    Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                    copied => outcome = outcome.and(copied),
                }
            }
            // A job that only reads has no say in what stays.
            if tried.len() > known && self.writer().is_some() {
                near_pruner.start(Chore::Prune);
                outcome = outcome.and(self.pruner.prune().map(drop));
            }
            if missing.is_none() {
                return outcome;
            }
        }
    }

    /// A job that has not saved only sends what a dead one left after the mirror's newest step.
    fn next_missing(&self, tried: &mut HashSet<Stamped>) -> Result<Option<Stamped>> {
        let (mut steps, marker) = (self.backlog.steps()?, self.near().child(MARKER_FILE));
        if self.writer().is_none() && !steps.is_empty() {
            if matches!(marker.store.try_lock(&marker.path), Ok(Lock::Busy)) {
                return Ok(None);
            }
            let newest = self.far().newest()?;
            steps.retain(|step| Some(step.0) > newest);
        }
        for step in steps {
            if tried.insert(step) && !self.has(step)? {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    /// Finds out which steps the mirror has.
    pub fn survey(&self) -> Result<()> {
        self.backlog
            .steps()?
            .into_iter()
            .try_for_each(|step| self.has(step).map(drop))
    }

    fn has(&self, step: Stamped) -> Result<bool> {
        let mut is_there = false;
        if let Some(far) = whole(Manifest::read(&self.far().child(step.0)))? {
            is_there = whole(Manifest::read(&self.near().child(step.0)))?
                .is_some_and(|near| near.attempt == far.attempt)
                && self.lacked(&far)?.is_empty();
        }
        self.backlog.settled.lock().extend(is_there.then_some(step));
        Ok(is_there)
    }

    /// The numbers of the frozen checkpoints that a step needs and the mirror lacks.
    fn lacked(&self, step: &Manifest) -> Result<Vec<u64>> {
        let lacks = |tag: &FrozenTag| {
            whole(tag.read(&self.far().0))
                .map(|found| found.is_none().then_some(tag.number))
                .transpose()
        };
        step.frozen.iter().filter_map(lacks).collect()
    }

    /// Its frozen arrays go first, so that the mirror never has a step without them. Until the step is
    /// there nothing keeps another process from pruning them, so they are looked for again.
    fn copy_whole(
        &self,
        from: &Location,
        to: &Location,
        admit: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let step = Manifest::read(from)?;
        let send_frozen = || {
            let sent = self
                .lacked(&step)?
                .into_iter()
                .try_for_each(|number| self.copy_frozen(number, admit));
            sent.map_err(|error| error.context("its frozen arrays"))
        };
        step.frozen
            .iter()
            .try_for_each(|tag| self.doubt_frozen(tag, admit))?;
        send_frozen()?;
        self.engine.copy_checkpoint(from, to, admit)?;
        send_frozen().inspect(|()| self.vouched.lock().extend(step.frozen.iter().cloned()))
    }

    /// Reads once what an earlier job sent, and sets it aside if it is damaged. Every later step would
    /// be damaged with it.
    fn doubt_frozen(&self, tag: &FrozenTag, admit: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.vouched.lock().contains(tag) || whole(tag.read(&self.far().0))?.is_none() {
            return Ok(());
        }
        let damage = Checkpoint::open_at(self.engine.clone(), &self.far().0.child(tag.key()))?
            .verify()?
            .damage;
        match damage.into_iter().next() {
            Some(error) if error.kind() == ErrorKind::Damaged => {
                log::error!("{}", self.explain(error.in_dir(&tag.key())));
                admit().and_then(|()| self.far().set_frozen_aside(tag.number))
            }
            other => other.map_or(Ok(()), Err),
        }
    }

    fn copy_frozen(&self, number: u64, admit: &dyn Fn() -> Result<()>) -> Result<()> {
        let (from, to) = (
            self.near().frozen().child(number),
            self.far().frozen().child(number),
        );
        match Manifest::read(&to) {
            Ok(_) => self.pruner.collect_frozen(Due::Only(number), admit)?,
            // Even if steps need it: they get a whole one.
            Err(error) if error.kind() == ErrorKind::Damaged => {
                admit().and_then(|()| self.far().set_frozen_aside(number))?
            }
            Err(_) => {}
        }
        self.engine.copy_checkpoint(&from, &to, admit)
    }

    /// Whether the mirror is that of the job that saved on this disk last, or can be made so. A job
    /// that has not saved may finish that one's work.
    fn take_turn(&self) -> Result<bool> {
        let (own, (near, far)) = (self.writer(), self.markers()?);
        let near = near.filter(|near| own.as_ref().is_none_or(|own| own.id == near.writer));
        match (near, far) {
            (Some(near), Some(far)) if near.writer == far.writer => Ok(true),
            (Some(near), far)
                if far
                    .as_ref()
                    .is_none_or(|far| near.earlier.contains(&far.writer)) =>
            {
                self.far()
                    .take_over(Some(near.id), &near.writer, Vec::new())
                    .map(|_| true)
            }
            _ => own.map_or(Ok(false), |_| Err(taken_over())),
        }
    }

    fn copy(&self, step: Stamped, admit: impl Fn() -> Result<()>) -> Result<()> {
        let (from, to) = (self.near().child(step.0), self.far().child(step.0));
        // The lock keeps every pruner off, that of another process too.
        let copied = dirs::lock(&*from.store, &from.path)
            .and_then(|_lock| self.copy_whole(&from, &to, &admit));
        match copied.map_err(|error| error.context(format_args!("cannot copy step {}", step.0))) {
            Err(_) if !self.near().steps()?.contains(&step.0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Occupied && self.has(step)? => return Ok(()),
            Err(error)
                if error.kind() == ErrorKind::Occupied && self.far().steps()?.contains(&step.0) =>
            {
                self.check_outrun(step.0)?
            }
            copied => {
                copied.inspect(|()| log::info!("mirrored step {} to {:?}", step.0, to.path))?
            }
        }
        self.backlog.settled.lock().insert(step);
        Ok(())
    }

    /// The mirror has something else as this step. That is right only if it is whole, and the run
    /// went on from it on another disk.
    fn check_outrun(&self, step: u64) -> Result<()> {
        let is_earlier = self.writer().is_none_or(|own| step < own.first_step);
        let what = match Manifest::read(&self.far().child(step)) {
            Ok(_) if !self.take_turn()? || is_earlier => {
                log::warn!(
                    "step {step} of {:?} is an earlier job's, and the mirror has another",
                    self.near().0.path
                );
                return Ok(());
            }
            Ok(_) => "another checkpoint",
            Err(error) if error.kind() == ErrorKind::Damaged => "a damaged checkpoint",
            Err(error) => return Err(error),
        };
        let message = format!(
            "it has {what} as step {step}; open it as a run and delete that step, and the disk's is copied"
        );
        Err(Error::new(ErrorKind::Occupied, message))
    }
}

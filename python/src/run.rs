//! The native class behind `shardpoint.Run`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use shardpoint::{BoxError, Checkpoint, ErrorKind, Keep, Layout};

use crate::blocking;
use crate::closable::Closable;
use crate::error::{self, OrRaise};
use crate::handle::SaveHandle;
use crate::save::{SaveArgs, SaveRequest};
use crate::settings::{self, CheckpointerSettings};
use crate::tree::{self, FlatTree, RestoreArgs, RestorePlan, SavedTree};

/// The arguments of `shardpoint.Run` that are not those of a checkpointer.
#[derive(FromPyObject)]
pub struct RunSettings {
    keep_last: Option<usize>,
    keep_every: Option<u64>,
    keep_lowest: Vec<(String, usize)>,
    keep_highest: Vec<(String, usize)>,
    save_every_steps: Option<u64>,
    save_every_seconds: Option<f64>,
    is_preemptible: bool,
    mirror: Option<PathBuf>,
    keep_local: Option<usize>,
    per_host: bool,
    peer_copies: Option<usize>,
    zone: Option<String>,
}

impl RunSettings {
    fn keep(&self) -> Keep {
        let has_other_rules = self.keep_every.is_some()
            || !self.keep_lowest.is_empty()
            || !self.keep_highest.is_empty();
        let mut keep = match self.keep_last {
            Some(count) => Keep::last(count),
            None if has_other_rules => Keep::last(1),
            None => Keep::all(),
        };
        if let Some(period) = self.keep_every {
            keep = keep.every(period);
        }
        for (metric, count) in &self.keep_lowest {
            keep = keep.lowest(*count, metric);
        }
        for (metric, count) in &self.keep_highest {
            keep = keep.highest(*count, metric);
        }
        keep
    }
}

#[pyclass(frozen, weakref)]
pub struct Run {
    inner: Closable<shardpoint::Run>,
    layout: Layout,
    /// The flag that `preempt` sets, and that the run clears when `should_save` reports it.
    notice: Arc<AtomicBool>,
}

#[pymethods]
impl Run {
    #[new]
    fn new(
        py: Python<'_>,
        directory: PathBuf,
        run_settings: RunSettings,
        settings: CheckpointerSettings,
    ) -> PyResult<Self> {
        let layout = settings.layout()?;
        let notice = Arc::<AtomicBool>::default();
        let mut builder = shardpoint::Run::builder(directory).keep(run_settings.keep());
        if let Some(steps) = run_settings.save_every_steps {
            builder = builder.save_every_steps(steps);
        }
        if let Some(seconds) = run_settings.save_every_seconds {
            builder =
                builder.save_every_interval(settings::seconds("save_every_seconds", seconds)?);
        }
        if run_settings.is_preemptible {
            builder = builder.save_on_flag(notice.clone());
        }
        if let Some(mirror) = run_settings.mirror {
            builder = builder.mirror(mirror);
        }
        if let Some(count) = run_settings.keep_local {
            builder = builder.keep_local(Keep::last(count));
        }
        if run_settings.per_host {
            builder = builder.per_host();
        }
        if let Some(copies) = run_settings.peer_copies {
            builder = builder.peer_copies(copies);
        }
        if let Some(zone) = run_settings.zone {
            builder = builder.zone(zone);
        }
        let builder = builder.checkpointer(settings.build(py)?);
        let run = match run_settings.per_host {
            // This waits for the other processes, which Ctrl-C must be able to end.
            true => blocking::call(py, || builder.open())?,
            false => py.detach(|| builder.open()).or_raise()?,
        };
        let inner = Closable::new(run, |run| run.wait_until_finished());
        Ok(Self {
            inner,
            layout,
            notice,
        })
    }

    fn save(
        &self,
        step: u64,
        tree: &Bound<'_, PyAny>,
        metrics: &Bound<'_, PyAny>,
        frozen: Vec<String>,
        options: SaveArgs,
    ) -> PyResult<SaveHandle> {
        let py = tree.py();
        let process = self.inner.get()?.checkpointer().process().clone();
        let flatten = || {
            let metrics = metrics.try_iter()?.map(|metric| metric?.extract());
            let metrics = metrics.collect::<PyResult<_>>()?;
            let mut flat = FlatTree::new(tree, self.layout, &process)?;
            flat.set_metrics(metrics)?;
            flat.freeze(&frozen, &process).map(|()| flat)
        };
        let request = SaveRequest::new(py, flatten(), &options, &process, !frozen.is_empty())?;
        let save = |run: &shardpoint::Run| {
            let (state, options) = request.arguments(options, &process)?;
            run.save_in_background_with(step, &state, options)
        };
        let started = self.inner.start_save(py, save);
        request.finish(py, started)
    }

    /// Returns the step and its tree.
    fn restore(
        &self,
        py: Python<'_>,
        step: Option<u64>,
        falls_back: bool,
        args: RestoreArgs,
    ) -> PyResult<(u64, Py<PyAny>)> {
        let run = self.inner.get()?;
        let args = &args;
        let resumed = blocking::call_with_caller(py, |caller| {
            let read = |checkpoint: &Checkpoint| -> Result<RestorePlan, BoxError> {
                let saved = SavedTree::read(checkpoint, run.checkpointer().process())?;
                let is_alone = run.checkpointer().process().count() == 1;
                let mut plan =
                    caller.run(move |py| RestorePlan::new(py, &saved, args, is_alone))?;
                plan.read(checkpoint)?;
                Ok(plan)
            };
            let newest = match step {
                Some(step) => return Ok(Some((step, run.restore(step, read)?))),
                None if falls_back => run.restore_latest_intact(read)?,
                None => run.restore_latest(read)?,
            };
            Ok(newest.map(|resumed| (resumed.step, resumed.value)))
        })?;
        let (step, plan) = resumed.ok_or_else(|| {
            let directory = run.path(0).with_file_name("");
            error::new(
                ErrorKind::NotFound,
                format!("the run {directory:?} has no step to restore"),
            )
        })?;
        // Objects are loaded only once every process has read, as that may take a collective.
        let tree = plan.finish(py);
        if run.checkpointer().process().count() > 1 {
            let outcome = tree
                .as_ref()
                .map(drop)
                .map_err(|error| error::describe(py, error).into());
            let concluded = blocking::call(py, || run.conclude_restore(outcome));
            return tree.and_then(|tree| concluded.map(|()| (step, tree)));
        }
        Ok((step, tree?))
    }

    fn metrics(&self, py: Python<'_>, step: u64) -> PyResult<Vec<(String, Option<f64>)>> {
        self.inner.call(py, |run| {
            tree::metrics(run.open_step(step)?.as_stored()?.metadata())
        })
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.inner.call(py, |run| run.steps())
    }

    /// Returns the path as text, as a `pathlib.Path` would lose one of the two slashes of a URL.
    fn path(&self, step: u64) -> PyResult<std::ffi::OsString> {
        Ok(self.inner.get()?.path(step).into())
    }

    fn should_save(&self, py: Python<'_>, step: u64) -> PyResult<bool> {
        self.inner.call(py, |run| run.should_save(step))
    }

    /// Tells the run that a signal has come.
    fn preempt(&self) {
        self.notice.store(true, Ordering::SeqCst);
    }

    /// Whether `should_save` has yet to report a call of `preempt`.
    fn has_notice(&self) -> bool {
        self.notice.load(Ordering::SeqCst)
    }

    /// Drops the run as the garbage collector would, and waits for that.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.abandon(py)
    }

    fn is_preempted(&self, py: Python<'_>) -> PyResult<bool> {
        let run = self.inner.get()?;
        Ok(py.detach(|| run.is_preempted()))
    }

    fn delete(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        self.inner.call(py, |run| run.delete(step))
    }

    fn rewind(&self, py: Python<'_>, step: u64) -> PyResult<Vec<u64>> {
        self.inner.call(py, |run| run.rewind(step))
    }

    fn warm(&self, tree: &Bound<'_, PyAny>) -> PyResult<()> {
        let process = self.inner.get()?.checkpointer().process().clone();
        let flat = FlatTree::new(tree, self.layout, &process)?;
        self.inner.call(tree.py(), |run| {
            run.checkpointer().warm(&flat.state(&process)?)
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.call(py, |run| run.wait_until_finished())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.close(py)
    }
}

//! The native half of a save with `overlap=True`. `shardpoint._core.overlap` is the other.
//!
//! 1. [`lend`] asks Python which memory changes only in an optimizer's step, and lends the arrays
//!    that lie there to the save. The library copies them after the call has returned.
//! 2. The optimizer's hook waits on the [`Loan`], and then *settles* it: it says which of that memory
//!    has been written to since the call.
//! 3. The save's [`LoanCheck`] keeps it from committing before that. If no step comes, the check has
//!    the loan settled itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use shardpoint::{BoxError, CudaQueue, SaveOptions, Work};

use crate::blocking::SIGNAL_POLL_INTERVAL;
use crate::error::OrRaise;
use crate::presence::Presence;
use crate::release::Held;
use crate::tree::FlatTree;

/// PyTorch counts a write only when its operation ends. If the thread that saved neither steps nor
/// calls this package, an operation that it began during the copy gets this long to end.
const LONGEST_OPERATION: Duration = Duration::from_secs(2);
/// How often the check looks whether that thread has called, or the save has failed.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

const CHANGED: &str = "it was changed in place between a save with `overlap=True` and the \
                       optimizer's next step; make that change before the save or after the step, \
                       or save without `overlap`";

/// The first address of some memory, and its length in bytes.
type Span = (usize, usize);

/// How far the copy of one save's lent arrays has come.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Loan {
    /// Whether each array is copied, or has its copies queued on its GPU, or is no longer needed.
    is_returned: Mutex<bool>,
    returned: Condvar,
    queues: BTreeMap<usize, Arc<CudaQueue>>,
    /// The memory that had been written to when the loan was first settled.
    changed: OnceLock<Vec<Span>>,
}

impl Loan {
    fn is_returned_within(&self, timeout: Duration) -> bool {
        let mut is_returned = self.is_returned.lock();
        (self.returned).wait_while_for(&mut is_returned, |is_returned| !*is_returned, timeout);
        *is_returned
    }

    fn wait_for_queues(&self) -> shardpoint::Result<()> {
        self.queues.values().try_for_each(|queue| queue.wait())
    }
}

#[pymethods]
impl Loan {
    /// Blocks until the host's arrays are copied, and the copies of the GPUs' are queued.
    fn wait_until_queued(&self, py: Python<'_>) -> PyResult<()> {
        while !py.detach(|| self.is_returned_within(SIGNAL_POLL_INTERVAL)) {
            py.check_signals()?;
        }
        Ok(())
    }

    /// Blocks until the GPUs have made the copies that are queued.
    fn wait_for_gpus(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.wait_for_queues()).or_raise()
    }

    /// Makes the stream that `stream_of` gives for each GPU wait for the copies that are queued.
    fn hold_streams(&self, stream_of: &Bound<'_, PyAny>) -> PyResult<()> {
        self.queues.iter().try_for_each(|(gpu, queue)| {
            let stream = stream_of.call1((gpu,))?.extract()?;
            // SAFETY: the framework has given one of its streams on that GPU.
            unsafe { queue.hold(stream) }.or_raise()
        })
    }

    fn is_settled(&self) -> bool {
        self.changed.get().is_some()
    }

    /// Only the first call counts, as any later one may have seen the optimizer's own writes.
    fn settle(&self, changed: Vec<Span>) {
        self.changed.get_or_init(|| changed);
    }
}

/// Python's `Overlap`, and the objects that keep the lent memory alive.
type Owners = Arc<Held<(Py<PyAny>, Vec<Py<PyAny>>)>>;

/// Every lent buffer has a reference to this, so it is dropped when the last has been read.
struct Lender {
    loan: Arc<Held<Py<Loan>>>,
    _owners: Owners,
}

impl Drop for Lender {
    fn drop(&mut self) {
        let loan = self.loan.objects.get();
        *loan.is_returned.lock() = true;
        loan.returned.notify_all();
    }
}

/// Fails a save whose lent memory was written to too early.
pub struct LoanCheck {
    loan: Arc<Held<Py<Loan>>>,
    owners: Owners,
    /// The addresses of each lent shard, and the name of its array.
    shards: Vec<(Range<usize>, String)>,
    caller: Arc<Presence>,
}

impl LoanCheck {
    pub fn add_to(self, options: SaveOptions) -> SaveOptions {
        options.check_lent(move |work| {
            let name = self.find_changed(work)?;
            Ok(name.map(|name| (name, CHANGED.to_owned())))
        })
    }

    fn find_changed(&self, work: &Work) -> Result<Option<String>, BoxError> {
        let loan = self.loan.objects.get();
        while !loan.is_returned_within(POLL_INTERVAL) {
            if work.should_stop() {
                return Ok(None);
            }
        }
        loan.wait_for_queues()?;
        let has_called = self.caller.watch();
        let copied = Instant::now();
        while !loan.is_settled() && !work.should_stop() {
            if has_called() || copied.elapsed() > LONGEST_OPERATION {
                let overlap = &self.owners.objects.0;
                Python::attach(|py| overlap.call_method0(py, "settle").map(drop))?;
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        let mut changed = loan.changed.get().into_iter().flatten();
        Ok(changed.find_map(|&(start, len)| {
            let mut shards = self.shards.iter();
            let found = shards.find(|(own, _)| own.start < start + len && start < own.end);
            found.map(|(_, name)| name.clone())
        }))
    }
}

/// Lends what it can of `flat` to its save. `overlap` is Python's `Overlap`, which has seen the
/// tree. The result is `None` if everything must be copied in the call.
pub fn lend(overlap: &Bound<'_, PyAny>, flat: &mut FlatTree) -> PyResult<Option<LoanCheck>> {
    let py = overlap.py();
    let watch = overlap.call_method0("begin_watch")?;
    if watch.is_none() {
        return Ok(None);
    }
    let spans: Vec<Span> = watch.getattr("spans")?.extract()?;
    let ends = BTreeMap::from_iter(spans.into_iter().map(|(start, len)| (start, start + len)));
    let is_watched = |span: &Range<usize>| {
        let before = ends.range(..=span.start).next_back();
        before.is_some_and(|(_, &end)| span.end <= end)
    };
    let mut lent = Vec::new();
    let mut shards = Vec::new();
    for (name, leaf, is_frozen) in flat.leaves_mut() {
        let spans = || leaf.views().map(|view| &view.span);
        if !is_frozen && leaf.can_be_lent() && spans().all(is_watched) {
            shards.extend(spans().map(|span| (span.clone(), name.to_owned())));
            lent.push(leaf);
        } else if !is_frozen && leaf.replace_by_gpu_copy(&watch)? {
            lent.push(leaf);
        }
    }
    if lent.is_empty() {
        return Ok(None);
    }

    let mut loan = Loan::default();
    for gpu in BTreeSet::from_iter(lent.iter().flat_map(|leaf| leaf.gpus())) {
        let stream = watch.call_method1("stream_of", (gpu,))?.extract()?;
        // SAFETY: the framework has given one of its streams on that GPU.
        let queue = unsafe { CudaQueue::after(gpu, stream) }.or_raise()?;
        loan.queues.insert(gpu, Arc::new(queue));
    }
    let loan = Arc::new(Held::new(Py::new(py, loan)?));
    let owners = lent.iter().flat_map(|leaf| leaf.owners(py)).collect();
    let owners = Arc::new(Held::new((overlap.clone().unbind(), owners)));
    let lender = Arc::new(Lender {
        loan: loan.clone(),
        _owners: owners.clone(),
    });
    for leaf in lent {
        // SAFETY: the lender has the leaf's owners.
        unsafe { leaf.lend(lender.clone(), &loan.objects.get().queues) };
    }
    overlap.call_method1("begin_loan", (&loan.objects,))?;
    Ok(Some(LoanCheck {
        loan,
        owners,
        shards,
        caller: Presence::of_this_thread(),
    }))
}

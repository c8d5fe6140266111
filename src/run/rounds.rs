//! Background work in which every process of a job takes part.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::background::BackgroundWorker;
use crate::cluster::collective::Collective;
use crate::cluster::group::Group;
use crate::error::Result;
use crate::store::Location;

type Task = Box<dyn FnOnce(&RoundQueue) -> Result<()> + Send>;

/// The priority of the queue on its worker, above that of a task which does the same work alone.
const PRIORITY: u8 = 1;

/// Runs collective calls one after another on a background thread. Every process pushes the same
/// tasks in the same order, and each task makes one call of [`round`](Self::round).
pub struct RoundQueue {
    group: Arc<Group>,
    place: Location,
    waiting: Mutex<VecDeque<Task>>,
    pub worker: Arc<BackgroundWorker>,
}

impl RoundQueue {
    pub fn new(group: Arc<Group>, place: Location, worker: Arc<BackgroundWorker>) -> Arc<Self> {
        Arc::new(Self {
            group,
            place,
            waiting: Mutex::default(),
            worker,
        })
    }

    pub fn push(self: &Arc<Self>, task: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        self.waiting.lock().push_back(Box::new(task));
        let queue = self.clone();
        self.worker.start(PRIORITY, move || {
            let next = || queue.waiting.lock().pop_front();
            let outcomes = std::iter::from_fn(next).map(|task| task(&queue));
            outcomes.fold(Ok(()), Result::and)
        });
    }

    /// Runs `body` in every process. If one has died, the waiting tasks are dropped, because each
    /// would wait for it until the arrival timeout.
    pub fn round<T>(&self, call: &str, body: impl FnOnce(&Collective) -> Result<T>) -> Result<T> {
        Collective::run(&self.group, &self.place, call.to_owned(), body).inspect_err(|error| {
            if error.is_of_lost_process() {
                let dropped = std::mem::take(&mut *self.waiting.lock());
                dropped
                    .iter()
                    .for_each(|_| self.group.skip_round(&self.place));
            }
        })
    }
}

//! Which steps of a run stay.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::format::metadata::Metadata;

/// Which steps of a [`Run`](crate::Run) stay. A step stays if any rule keeps it, and the newest
/// always does.
///
/// ```
/// use shardpoint::Keep;
///
/// let keep = Keep::last(3).every(10_000).lowest(2, "eval_loss");
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Keep {
    last: usize,
    every: Vec<u64>,
    best: Vec<Best>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Best {
    count: usize,
    metric: String,
    is_lowest: bool,
}

/// What a step says of each metric: a number, NaN if it was not measured, or `None` if it says
/// nothing.
pub type Scores = Vec<Option<f64>>;

/// Every step.
impl Default for Keep {
    fn default() -> Self {
        Self::all()
    }
}

impl Keep {
    /// Every step.
    pub fn all() -> Self {
        Self::last(usize::MAX)
    }

    /// The newest `count` steps.
    pub fn last(count: usize) -> Self {
        Self {
            last: count.max(1),
            every: Vec::new(),
            best: Vec::new(),
        }
    }

    /// Also the steps whose number is a multiple of `steps`, which is at least 1.
    pub fn every(mut self, steps: u64) -> Self {
        self.every.push(steps);
        self
    }

    /// Also the `count` steps with the lowest number under `metric` in their
    /// [metadata](crate::State::set_metadata). Of equal ones, the newer wins.
    ///
    /// A step whose metric is `None` or NaN is never the best. A step without the key, or with
    /// anything else there, stays, with a warning: a slip in the name must not cost the best step.
    pub fn lowest(self, count: usize, metric: impl Into<String>) -> Self {
        self.best(count, metric.into(), true)
    }

    /// Like [`lowest`](Self::lowest), for a metric where more is better.
    pub fn highest(self, count: usize, metric: impl Into<String>) -> Self {
        self.best(count, metric.into(), false)
    }

    fn best(mut self, count: usize, metric: String, is_lowest: bool) -> Self {
        self.best.push(Best {
            count,
            metric,
            is_lowest,
        });
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.every.contains(&0) {
            true => Err(Error::invalid(
                "cannot keep every 0th step: give at least 1",
            )),
            false => Ok(()),
        }
    }

    pub(super) fn is_all(&self) -> bool {
        self.last == usize::MAX
    }

    pub(super) fn scores(&self, step: u64, metadata: &Metadata) -> Scores {
        let score = |best: &Best| {
            let (metric, score) = (&best.metric, metadata.get::<Option<f64>>(&best.metric));
            if score.is_err() {
                log::warn!("step {step} has no number under {metric:?}, so it is never pruned");
            }
            Some(score.ok()?.unwrap_or(f64::NAN))
        };
        self.best.iter().map(score).collect()
    }

    /// Those of `steps` that no rule keeps. Both are newest first.
    pub(super) fn surplus(&self, steps: &[(u64, Scores)]) -> Vec<u64> {
        let mut kept = BTreeSet::new();
        for (position, best) in self.best.iter().enumerate() {
            let mut ranked = Vec::new();
            for (step, scores) in steps {
                match scores[position] {
                    None => drop(kept.insert(*step)),
                    Some(score) if score.is_nan() => {}
                    Some(score) => {
                        ranked.push((if best.is_lowest { score } else { -score }, *step))
                    }
                }
            }
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            kept.extend(ranked.iter().take(best.count).map(|&(_, step)| step));
        }
        let is_kept =
            |step: &u64| kept.contains(step) || self.every.iter().any(|&n| step.is_multiple_of(n));
        let older = steps.iter().skip(self.last).map(|&(step, _)| step);
        older.filter(|step| !is_kept(step)).collect()
    }
}

//! Reads all of a checkpoint, and reports what is wrong with it.

use parking_lot::Mutex;

use super::{Checkpoint, removed};
use crate::error::{Error, Result};
use crate::format::array_info::ArrayInfo;
use crate::read::verification::{DamageCollector, Verification};
use crate::read::{self, ArrayRead, StoredArray};

impl Checkpoint {
    /// Reads everything, and goes on past damage. A checkpoint that is removed meanwhile, as by a
    /// prune, is not damaged: that is an error of the kind
    /// [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("100");
    /// # let mut state = shardpoint::State::new();
    /// # state.insert("w", shardpoint::Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?)?;
    /// use shardpoint::{Checkpointer, Layout};
    ///
    /// Checkpointer::builder().layout(Layout::Zarr).build()?.save(&path, &state)?;
    /// std::fs::write(path.join("w/c.0.0"), "oops")?;
    /// let damage = shardpoint::Checkpoint::open(&path)?.verify()?.damage;
    /// assert_eq!(damage[0].array(), Some("w"));
    /// # Ok::<(), shardpoint::BoxError>(())
    /// ```
    pub fn verify(&self) -> Result<Verification> {
        self.verify_with_progress(|_| ())
    }

    /// Like [`verify`](Self::verify), but it tells `on_progress` how many more bytes of the arrays
    /// it has read.
    pub fn verify_with_progress(&self, on_progress: impl Fn(u64) + Sync) -> Result<Verification> {
        self.verify_where(|_, _| true, true, on_progress)
    }

    /// Verifies the share of one of `count` processes, so that together they verify everything but
    /// the frozen arrays.
    pub(crate) fn verify_share(&self, process: usize, count: usize) -> Result<Verification> {
        let is_own = |position, info: &ArrayInfo| position % count == process && !info.is_frozen();
        self.verify_where(is_own, process == 0, |_| ())
    }

    /// Verifies the arrays that `is_chosen` picks by their position and description, and perhaps
    /// the files that belong to no array.
    fn verify_where(
        &self,
        is_chosen: impl Fn(usize, &ArrayInfo) -> bool,
        checks_other_files: bool,
        on_progress: impl Fn(u64) + Sync,
    ) -> Result<Verification> {
        // What an earlier restore read may have been damaged since.
        let reader = self.reader.without_caches();
        let mut report = Verification::default();
        let mut reads = Vec::new();
        let arrays = reader.arrays().iter().enumerate();
        for (position, info) in arrays.filter(|(position, info)| is_chosen(*position, info)) {
            match reader.stored_array(position) {
                Ok(stored) => reads.push(ArrayRead::check(&info.name, stored)),
                Err(error) => report.damage.push(error),
            }
        }
        let array_count = reads.len();
        let unlisted = reader.unlisted().iter().map(StoredArray::Ranges);
        reads.extend(unlisted.map(|stored| ArrayRead::check("", stored)));
        let report = Mutex::new(report);
        let damage_collector = DamageCollector {
            report: &report,
            on_progress: &on_progress,
        };
        self.reading(|| read::run(&self.runtime, &reads, usize::MAX, Some(damage_collector)))?;

        let mut report = report.into_inner();
        let arrays = reads[..array_count].iter();
        report.unchecked_arrays = arrays.filter(|read| read.is_unchecked()).count();
        if checks_other_files {
            report.damage.extend(reader.check_other_files());
        }
        if let Some(shortage) = report
            .damage
            .iter()
            .find(|error| error.is_out_of_resources())
        {
            return self.reading(|| Err(shortage.clone()));
        }
        if !report.damage.is_empty() && reader.is_gone() {
            return self.reading(|| Err(removed()));
        }
        sort_and_merge(&mut report.damage);
        Ok(report)
    }
}

/// Sorts errors by their file and array, and keeps one for each pair of those.
fn sort_and_merge(damage: &mut Vec<Error>) {
    damage.sort_by_cached_key(|error| {
        let file = error.key().map(str::to_owned);
        let array = error.array().map(str::to_owned);
        (file, array, error.to_string())
    });
    // A tree that cannot be read fails every array. Its own error, which names no array, sorts
    // first and stands for them all.
    damage.dedup_by(|later, first| {
        later.key() == first.key() && (first.array().is_none() || later.array() == first.array())
    });
}

//! The figures of a restore.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;

/// The figures of a restore. They are also logged, at level `debug`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RestoreStats {
    /// The bytes of the blocks that were read, after decompression. What came from a replica does
    /// not count.
    pub bytes_read: u64,
    /// How long pieces waited for the budget.
    pub budget_wait: Duration,
    /// The most of the budget that the restore held at once.
    pub peak_in_flight_bytes: u64,
    /// The time from the first read until the last block was in place.
    pub total: Duration,
}

impl RestoreStats {
    /// The figures of this restore and a `later` one together.
    pub(crate) fn followed_by(self, later: &Self) -> Self {
        Self {
            bytes_read: self.bytes_read + later.bytes_read,
            budget_wait: self.budget_wait + later.budget_wait,
            peak_in_flight_bytes: self.peak_in_flight_bytes.max(later.peak_in_flight_bytes),
            total: self.total + later.total,
        }
    }
}

impl fmt::Display for RestoreStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} in {:.1?} (budget wait {:.1?}, peak in flight {})",
            ByteSize(self.bytes_read),
            self.total,
            self.budget_wait,
            ByteSize(self.peak_in_flight_bytes)
        )
    }
}

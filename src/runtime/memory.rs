//! Hands out permits of the budget together with staging memory.
//!
//! [`Memory`] belongs to a runtime. Each save or restore gets an [`OperationBudget`] from it, which
//! sizes the operation's pieces and gives each of them a [`Lease`].

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::PAGE_BYTES;
use super::budget::{ByteBudget, Permit};
use super::pace::{Pace, PacedPiece};
use super::staging::{SEGMENT_BYTES, Staging, StagingBuffer};
use crate::error::{Error, Result};

/// The smallest budget has one page to read into, and one for a chunk's checksum.
pub const MIN_BUDGET_BYTES: usize = 2 * PAGE_BYTES;
/// The size of a piece, unless the budget is small.
const PIECE_BYTES: usize = 8 << 20;
/// Pieces shrink until this many fit the budget, so that copying and I/O overlap.
const MIN_PIECES_IN_FLIGHT: usize = 8;

/// Elements are converted or packed this many bytes at a time, so that they stay in a core's cache.
pub const SCRATCH_BYTES: usize = 256 << 10;

/// How much of the start of a piece's staging buffer is used to convert or pack elements.
pub fn scratch_bytes(piece_bytes: usize) -> usize {
    piece_bytes.min(SCRATCH_BYTES).next_multiple_of(PAGE_BYTES)
}

/// The memory that it takes to write or read one piece.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub staging_bytes: usize,
    /// What a codec allocates, or the caller's memory while it is in flight.
    pub other_bytes: usize,
}

impl Footprint {
    pub fn staging(staging_bytes: usize) -> Self {
        Self {
            staging_bytes,
            other_bytes: 0,
        }
    }

    /// A footprint that is enough for either of the two.
    pub fn max(self, other: Self) -> Self {
        Self {
            staging_bytes: self.staging_bytes.max(other.staging_bytes),
            other_bytes: self.other_bytes.max(other.other_bytes),
        }
    }

    pub fn total_bytes(self) -> usize {
        self.staging_bytes.next_multiple_of(PAGE_BYTES) + self.other_bytes
    }
}

/// The byte budget and the staging memory of a runtime.
pub struct Memory {
    budget: Arc<ByteBudget>,
    /// Each lease that is waiting for memory holds a clone of this.
    waiters: Arc<()>,
    pub staging: Arc<Staging>,
}

/// One operation's use of the budget.
pub struct OperationBudget {
    memory: Arc<Memory>,
    /// Caps this operation, and measures its peak apart from others that run beside it. It has no
    /// limit if the operation may take the runtime's whole budget, because that can rise.
    own_budget: Arc<ByteBudget>,
    /// The limit that pieces are sized by. It stays the same even if the budget is raised
    /// meanwhile.
    limit_bytes: usize,
    waited: Mutex<Duration>,
    max_piece_bytes: usize,
    /// The memory of the encoders. It is charged once, for as long as any piece is in flight.
    encoder_bytes: usize,
    encoder_permits: Mutex<Weak<[Permit; 2]>>,
    /// Keeps a transfer below its limit for as long as more in flight would not help.
    pace: Option<Arc<Pace>>,
}

/// How many encoders are worth running at once.
#[derive(Clone, Copy)]
pub struct EncoderLimit {
    pub count: usize,
    /// The encoders together get at most the budget divided by this.
    pub budget_divisor: usize,
}

/// The most that a bundle of whole chunks may hold.
#[derive(Clone, Copy, Default)]
pub struct BundleLimit {
    pub bytes: usize,
    pub chunks: usize,
}

/// All the memory of one piece, for its whole life.
pub struct Lease {
    /// The buffer is dropped before the permits, so that whoever gets those finds it free.
    buffer: Option<StagingBuffer>,
    _permits: [Permit; 2],
    _encoder_permits: Option<Arc<[Permit; 2]>>,
    pub sink_permit: Option<Permit>,
    _paced: Option<PacedPiece>,
}

impl Lease {
    pub fn staging(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl Memory {
    pub fn new(budget_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            budget: ByteBudget::new(budget_bytes),
            waiters: Arc::default(),
            staging: Staging::new(budget_bytes),
        })
    }

    pub fn budget_bytes(&self) -> usize {
        self.budget.limit_bytes()
    }

    /// Whether any operation is waiting for memory now.
    pub fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    /// Raises the budget. A snapshot that is waiting for it goes on at once.
    pub fn raise_budget(&self, budget_bytes: usize) {
        self.staging.raise_limit(budget_bytes);
        self.budget.raise_limit(budget_bytes);
    }

    /// Begins an operation that keeps at most `max_bytes` in flight. With `usize::MAX` it may take
    /// the whole budget.
    pub fn operation_budget(self: &Arc<Self>, max_bytes: usize) -> OperationBudget {
        OperationBudget {
            memory: self.clone(),
            own_budget: ByteBudget::new(match max_bytes {
                usize::MAX => usize::MAX,
                _ => max_bytes.min(self.budget_bytes()),
            }),
            limit_bytes: max_bytes.min(self.budget_bytes()),
            waited: Mutex::default(),
            max_piece_bytes: PIECE_BYTES,
            encoder_bytes: 0,
            encoder_permits: Mutex::default(),
            pace: None,
        }
    }

    /// Takes the staging memory that a snapshot of this size would use, with some to spare for the
    /// ends of pages and segments, and passes it to `touch`.
    pub fn warm(
        &self,
        snapshot_bytes: usize,
        touch: impl FnOnce(&mut [StagingBuffer]) -> Result<()>,
    ) -> Result<()> {
        let wanted = snapshot_bytes.saturating_add(snapshot_bytes / 8);
        let mut left = wanted.min(self.budget_bytes()) / PAGE_BYTES * PAGE_BYTES;
        let _permit = self.budget.acquire(left, &|| ());
        let mut buffers = Vec::new();
        while left > 0 {
            let len = left.min(SEGMENT_BYTES);
            buffers.push(self.staging.take(len, &|| ())?);
            left -= len;
        }
        touch(&mut buffers)
    }
}

impl OperationBudget {
    pub(super) fn with_pace(self, pace: Arc<Pace>) -> Self {
        Self {
            pace: Some(pace),
            ..self
        }
    }

    /// Lets pieces be `factor` times their usual size, if the budget has room for enough of them.
    pub fn allow_larger_pieces(&mut self, factor: usize) {
        self.max_piece_bytes = factor * PIECE_BYTES;
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Sets memory aside for as many encoders as can usefully run at once, and returns that number.
    /// If each piece were charged for one, a snapshot of small arrays would not fit any budget.
    pub fn reserve_encoders(&mut self, each_bytes: usize, limit: EncoderLimit) -> usize {
        let affordable = (self.limit_bytes() / limit.budget_divisor).checked_div(each_bytes);
        let count = affordable.map_or(0, |count| count.clamp(1, limit.count));
        self.encoder_bytes = count * each_bytes;
        self.memory.staging.make_room(self.encoder_bytes);
        count
    }

    /// How many bytes one piece could take beyond `footprint`.
    pub fn spare_bytes(&self, footprint: Footprint) -> usize {
        self.limit_bytes()
            .saturating_sub(self.encoder_bytes + footprint.total_bytes())
    }

    pub fn peak_bytes(&self) -> u64 {
        self.own_budget.peak_bytes() as u64
    }

    pub fn waited(&self) -> Duration {
        *self.waited.lock()
    }

    /// Chooses the size of a piece: a multiple of `unit_bytes` whose footprint fits. It fails if
    /// not even one unit fits.
    pub fn piece_bytes(
        &self,
        unit_bytes: usize,
        footprint: impl Fn(usize) -> Footprint,
    ) -> Result<usize> {
        let least = footprint(unit_bytes)
            .total_bytes()
            .saturating_add(self.encoder_bytes);
        if least > self.limit_bytes() {
            return Err(Error::small_budget(self.limit_bytes(), least));
        }
        let limit = self.limit_bytes() - self.encoder_bytes;
        let mut units = (self.max_piece_bytes / unit_bytes).max(1);
        // What a codec allocates does not shrink with the piece.
        let fixed_bytes = footprint(unit_bytes).other_bytes + PAGE_BYTES;
        let most = (limit / MIN_PIECES_IN_FLIGHT)
            .saturating_add(fixed_bytes)
            .min(limit);
        while units > 1 && footprint(units * unit_bytes).total_bytes() > most {
            units /= 2;
        }
        Ok(units * unit_bytes)
    }

    /// Lowers a store's limit on bundles to what one piece of this operation may take.
    pub fn bundle_limit(&self, of_store: BundleLimit) -> Result<BundleLimit> {
        let piece_bytes = self.piece_bytes(PAGE_BYTES, Footprint::staging)?;
        Ok(BundleLimit {
            bytes: of_store.bytes.min(piece_bytes),
            ..of_store
        })
    }

    /// Blocks until the footprint fits, so no pool thread may call it. Calls `before_wait` if it
    /// has to wait.
    pub fn lease(&self, footprint: Footprint, before_wait: &dyn Fn()) -> Result<Lease> {
        let waiting_since = std::cell::OnceCell::new();
        let before_wait = || {
            waiting_since.get_or_init(|| (Instant::now(), self.memory.waiters.clone()));
            before_wait();
        };
        let acquire = |bytes| {
            let from = |budget: &Arc<ByteBudget>| budget.acquire(bytes, &before_wait);
            if self.own_budget.limit_bytes() == self.limit_bytes {
                return [from(&self.own_budget), from(&self.memory.budget)];
            }
            // Here the operation's own budget only measures, and must not count a waiting piece.
            let of_budget = from(&self.memory.budget);
            [from(&self.own_budget), of_budget]
        };
        let admit = |pace: &Arc<Pace>| pace.admit(footprint.total_bytes(), &before_wait);
        let paced = self.pace.as_ref().map(admit);
        let mut permits = acquire(footprint.total_bytes());
        let mut encoder_permits = self.encoder_permits.lock().upgrade();
        if encoder_permits.is_none() && self.encoder_bytes > 0 {
            // Waiting for one permit while holding another could deadlock with a restore.
            drop(permits);
            permits = acquire(footprint.total_bytes() + self.encoder_bytes);
            let part = Arc::new(
                permits
                    .each_mut()
                    .map(|permit| permit.split(self.encoder_bytes)),
            );
            *self.encoder_permits.lock() = Arc::downgrade(&part);
            encoder_permits = Some(part);
        }
        let buffer = match footprint.staging_bytes {
            0 => None,
            len => Some(self.memory.staging.take(len, &before_wait)?),
        };
        if let Some((since, _)) = waiting_since.get() {
            *self.waited.lock() += since.elapsed();
        }
        Ok(Lease {
            buffer,
            _permits: permits,
            _encoder_permits: encoder_permits,
            sink_permit: None,
            _paced: paced,
        })
    }
}

/// Refuses a setting that is below its minimum. `what` names the setting.
pub fn check_minimum(what: &str, bytes: usize, least_bytes: usize) -> Result<()> {
    match bytes < least_bytes {
        true => Err(Error::invalid(format!(
            "the {what} of {bytes} bytes is too small: the minimum is {least_bytes} bytes"
        ))),
        false => Ok(()),
    }
}

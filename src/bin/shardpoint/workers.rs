//! Goes through the pieces of a model on a few threads, each with one buffer.

use std::thread;

use anyhow::{Result, anyhow};
use memmap2::MmapMut;
use parking_lot::Mutex;

const WORKERS: usize = 8;
const PIECE_BYTES: usize = 8 << 20;

/// The size of a worker's buffer, so that all of them fit the budget.
pub fn piece_bytes(budget_bytes: usize) -> usize {
    PIECE_BYTES.min(1 << (budget_bytes / WORKERS).ilog2())
}

/// Stops at the first error. Buffers are page-aligned, so that direct reads go straight into them.
pub fn for_each<T>(
    pieces: impl Iterator<Item = T> + Send,
    buffer_bytes: usize,
    handle: impl Fn(T, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let pieces = Mutex::new(Some(pieces));
    let work = || {
        let mut buffer = MmapMut::map_anon(buffer_bytes)?;
        let mut pieces_left = std::iter::from_fn(|| pieces.lock().as_mut()?.next());
        let handled = pieces_left.try_for_each(|piece| handle(piece, &mut buffer));
        handled.inspect_err(|_| *pieces.lock() = None)
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work);
        let workers: Vec<_> = (0..WORKERS).map(spawn).collect::<Result<_, _>>()?;
        (workers.into_iter())
            .try_for_each(|w| w.join().map_err(|_| anyhow!("a worker panicked"))?)
    })
}

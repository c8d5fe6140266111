//! Where a restore puts bytes that are not for host memory.

use super::region::Region;
use crate::error::BoxError;

/// Room for elements that is not in host memory: on an accelerator, or in a file.
///
/// A restore hands over one piece at a time, in any order and from several threads at once, and
/// each element exactly once. [`sink_limit_bytes`](crate::CheckpointerBuilder::sink_limit_bytes)
/// limits the bytes in all the calls that are running.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering};
/// use shardpoint::{BoxError, BufferMut, DType, Region, Sink, Target};
///
/// struct Count(AtomicUsize);
///
/// impl Sink for Count {
///     fn write_region(&self, region: &Region, _bytes: &[u8]) -> Result<(), BoxError> {
///         self.0.fetch_add(region.len(), Ordering::Relaxed);
///         Ok(())
///     }
/// }
///
/// let count = Count(AtomicUsize::new(0));
/// let target = Target::new(BufferMut::from_sink(DType::F32, &count), [1 << 20, 1 << 20])?;
/// # Ok::<(), shardpoint::Error>(())
/// ```
pub trait Sink: Send + Sync {
    /// Takes the elements of `region`: little-endian, in row-major order.
    ///
    /// The region is never empty, and counts from the first element of this sink, not of the array
    /// that it is a shard of. If the restore then fails, they are not to be trusted.
    fn write_region(&self, region: &Region, bytes: &[u8]) -> Result<(), BoxError>;
}

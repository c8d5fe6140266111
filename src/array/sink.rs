//! Where a restore puts bytes that are not for host memory.

use super::region::Region;
use super::source::Source;
use crate::error::BoxError;

/// A destination for a restore that is not in host memory: on an accelerator, or in a file.
///
/// A restore hands over one piece at a time, in any order and from several threads at once. Each
/// element arrives exactly once. [`sink_limit_bytes`](crate::CheckpointerBuilder::sink_limit_bytes)
/// limits the total bytes of the calls that run at the same time.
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
    /// The region is never empty. Its indices count from the first element of this sink, even if
    /// the sink is one shard of a larger array. Bytes can arrive before their checksum is checked,
    /// so do not trust them if the restore fails.
    fn write_region(&self, region: &Region, bytes: &[u8]) -> Result<(), BoxError>;

    /// A way to read back what was written, so that a replica can be restored from this sink.
    #[doc(hidden)]
    fn as_source(&self) -> Option<&dyn Source> {
        None
    }
}

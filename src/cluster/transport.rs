//! The trait through which a job lends Shardpoint its own way to send bytes between processes.

use crate::error::BoxError;

/// Sends the bytes of arrays from one process of a job to another, as Gloo and MPI do.
///
/// A run with [a directory on each host](crate::RunBuilder::per_host) needs one. Any other restore
/// by a whole job uses it so that replicas read each byte of a bucket only once.
///
/// The library uses it in *exchanges*, which all processes begin and end together. During one,
/// up to 16 of the library's threads call [`send`](Self::send) and [`receive`](Self::receive) while
/// the job trains. So it needs a channel that the job's collectives do not use, such as a process
/// group or a communicator of its own, and each checkpointer needs a transport of its own.
///
/// The receiver always knows the length of a message, and no message is empty or above 4 MiB. The
/// library checks each message's bytes on arrival.
pub trait Transport: Send + Sync {
    /// Sets the channel up. All processes call it together, before the first exchange and again
    /// after any has [aborted](Self::abort). `id` is the same in all of them, and new each time.
    fn connect(&self, id: &str) -> Result<(), BoxError>;

    /// Sends a message, and may block until it is received. Messages from one process to another
    /// with the same `tag` must arrive in order.
    fn send(&self, to: usize, tag: u8, bytes: &[u8]) -> Result<(), BoxError>;

    /// Blocks until a message with this `tag` has filled `bytes`. With `None` it may come from any
    /// process. Only small messages of one length and with the tag 0 are received in that way, by one
    /// thread at a time.
    fn receive(&self, from: Option<usize>, tag: u8, bytes: &mut [u8]) -> Result<(), BoxError>;

    /// Makes the calls that are in progress fail soon, and every later one until the next
    /// [`connect`](Self::connect). The library calls it when an exchange has failed, as it does if a
    /// process has died.
    fn abort(&self);
}

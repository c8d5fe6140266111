//! How the processes of a job find each other and agree on one outcome.
//!
//! Every call that involves all processes is one *round*. Process 0 is the *leader*, and the others
//! are *followers*. Followers talk only to the leader, so the traffic grows linearly with their
//! number. All messages pass through a key-value store; no process opens a port.
//!
//! - `process` says which process this is, as the caller or the launcher tells it.
//! - `group` is this process's membership in its job. It starts each round, with a worker thread
//!   that runs the leader's or the follower's side of the protocol and sends the heartbeats.
//! - `round` is the caller's handle on that thread. It posts and receives messages, and waits for
//!   the outcome.
//! - `collective` builds on a round: the leader gathers a value from each process and broadcasts
//!   its decision. The calls of a run use it, while a save drives its round itself.
//! - `kv_store` stores the worker's keys, through the user's `coordinator` or in files. `wire`
//!   defines those keys and their values.
//! - `exchange` moves the bytes of arrays between processes during a collective call, over the
//!   user's `transport`.
//! - `over_mpi` is a coordinator and a transport for jobs that use MPI.
//! - `signature` describes a save, so that the processes can check that all make the same one.

pub mod collective;
pub mod coordinator;
pub mod exchange;
pub mod group;
mod kv_store;
#[cfg(feature = "mpi")]
pub mod over_mpi;
pub mod process;
pub mod round;
pub mod signature;
pub mod transport;
pub mod wire;

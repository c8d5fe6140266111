//! How the processes of a job agree on a save.

pub mod coordinator;
pub mod receipt;

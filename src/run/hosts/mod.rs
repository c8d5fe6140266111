//! A run in which each host has a directory of its own, and keeps copies of its peers' files.
//!
//! Every host keeps the run's ledger and each checkpoint's manifest. So to the rest of `run`, the
//! directory of process 0 looks like that of any run, and its rules for fencing, pruning and
//! mirroring apply unchanged. This module carries their outcome to the other hosts, and moves the
//! files. Every call here is made by all processes, in a collective.
//!
//! | file | job |
//! |---|---|
//! | `meeting` | Opens the run: finds the hosts, and the latest ledger. |
//! | `commit` | Ends a save: copies its files, and adds it to every ledger. |
//! | `read` | Serves a restore from this host, its peers and the mirror. |
//! | `repair` | Replaces the copies that were lost. |
//! | `survey` | Finds out which host has which file, and which files are damaged. |
//! | `streams` | Copies the data files of a save while they are written. |
//! | `copies` | Copies files between hosts. |
//! | `job` | Has what the others share. |
//! | `view` | Shows other hosts' files as if they were here. |
//! | `placement` | Chooses which hosts get the copies. |

mod commit;
mod copies;
mod job;
pub mod meeting;
mod placement;
mod read;
mod repair;
mod streams;
pub mod survey;
mod view;

pub use self::commit::SaveOnHosts;
pub use self::job::Hosts;

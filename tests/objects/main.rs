//! Checkpoints in object stores, through the public API and against the mocks in `tests/cloud`.
//!
//! | module | what it tests |
//! |---|---|
//! | `round_trip`, `packed`, `specs` | What is saved or serialized comes back. |
//! | `claims`, `faults` | Races between saves, and requests that fail. |
//! | `overwrite` | A save in place of another checkpoint. |
//! | `folders` | The layout `safetensors`, whose uploads several processes share. |
//! | `pytorch` | What PyTorch has saved. |
//! | `runs`, `frozen` | A run in a bucket, and its frozen arrays. |
//! | `tiers`, `outages` | A run on a disk, with a mirror in a bucket. |
//! | `hosts` | Uploads by every process, and replicas that read once. |
//! | `endpoints`, `aws_credentials`, `google_credentials` | Where requests go, and their keys. |

#[path = "../cloud/mod.rs"]
mod cloud;
#[path = "../support/mod.rs"]
mod common;

mod aws_credentials;
mod claims;
mod endpoints;
mod faults;
mod folders;
mod frozen;
mod google_credentials;
mod hosts;
mod outages;
mod overwrite;
mod packed;
mod pytorch;
mod round_trip;
mod runs;
mod specs;
mod support;
mod tiers;

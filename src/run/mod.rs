//! A directory of checkpoints, one for each saved step: when to save, what to keep, how to resume.

mod background;
mod bucket;
pub mod builder;
mod census;
mod council;
mod directory;
mod frozen;
mod frozen_dir;
pub mod keep;
mod marker;
mod mirror;
mod prune;
pub mod resume;
pub mod schedule;
mod tiers;
pub mod value;

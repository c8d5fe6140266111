//! The library, through its public API and on real files.

mod background;
mod bad_input;
mod casts;
mod compression;
mod damage;
mod format;
mod metadata;
mod names;
mod paths;
mod plans;
mod properties;
mod restore;
mod round_trip;
mod sources;
mod support;

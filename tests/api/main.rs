//! The library, through its public API and on real files.

mod background;
mod bad_input;
mod casts;
mod compression;
mod damage;
mod deserialize;
mod foreign;
mod format;
mod indexing;
mod metadata;
mod names;
mod paths;
mod plans;
mod properties;
mod restore;
mod round_trip;
mod serialize;
mod serialize_commit;
mod serialize_over;
mod serialize_properties;
mod sinks;
mod sources;
mod specs;
mod support;

//! What the test binaries share: `api`, `objects`, `processes`, `cuda` and `resources`.
//!
//! `arrays` makes what a test saves, `disk` gives it a place, and `checks` and `logs` show what
//! happened. `network` joins the threads of a job, and `hosts` gives them disks of their own.
//! This file has the checkpointers and the options of a save.
#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod arrays;
mod checks;
mod disk;
mod hosts;
mod logs;
mod network;

use crossbeam::channel::{self, Sender};
use shardpoint::{
    Array, Checkpointer, CheckpointerBuilder, Compression, HostArray, Layout, SaveOptions,
    SaveStats, Sharding, Spec,
};

pub use self::{arrays::*, checks::*, disk::*, hosts::*, logs::*, network::*};

pub type Result<T = (), E = shardpoint::BoxError> = std::result::Result<T, E>;

/// Every compression that this build has. The first is `None`.
pub const COMPRESSIONS: &[Compression] = &[
    Compression::None,
    Compression::Zstd,
    #[cfg(feature = "blosc")]
    Compression::Blosc,
];

/// A checkpointer with few threads and little memory, as many tests run at once.
pub fn small_checkpointer() -> Checkpointer {
    let builder = Checkpointer::builder().budget_bytes(32 << 20);
    builder.io_threads(4).build().unwrap()
}

/// The settings of a [`small_checkpointer`] with this layout.
pub fn in_layout(layout: Layout) -> CheckpointerBuilder {
    Checkpointer::builder()
        .layout(layout)
        .budget_bytes(32 << 20)
        .io_threads(4)
}

pub fn with_budget(bytes: usize) -> shardpoint::Result<Checkpointer> {
    Checkpointer::builder().budget_bytes(bytes).build()
}

/// Serializes one array, and waits for the commit.
pub fn serialize(array: Array<'_>, spec: &Spec) -> shardpoint::Result<SaveStats> {
    let specs = std::slice::from_ref(spec);
    small_checkpointer().serialize(&[array], specs)?.wait()
}

/// Deserializes one whole array.
pub fn deserialize(spec: &Spec) -> shardpoint::Result<HostArray> {
    let shardings = [Sharding::single_device()];
    let specs = std::slice::from_ref(spec);
    Ok(small_checkpointer()
        .deserialize(&shardings, specs)?
        .remove(0))
}

/// Options that keep a save from committing until the sender is dropped.
pub fn held() -> (SaveOptions, Sender<()>) {
    let (gate, at_gate) = channel::bounded(0);
    let wait = move |_: &_| {
        at_gate.recv().ok();
        Ok(())
    };
    (SaveOptions::new().additional_work(wait), gate)
}

/// Options whose additional work fails with this message.
pub fn failing_work(message: &'static str) -> SaveOptions {
    SaveOptions::new().additional_work(move |_| Err(message.into()))
}

/// Options whose commit callback fails with this message.
pub fn failing_callback(message: &'static str) -> SaveOptions {
    SaveOptions::new().on_commit(move |_| Err(message.into()))
}

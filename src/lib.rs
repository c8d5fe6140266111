//! Fast, crash-safe checkpoints of a training job's sharded arrays.
//!
//! Put named [`Array`]s in a [`State`], then [`save`] it, or have a [`Checkpointer`] save it in the
//! background. A [`Checkpoint`] restores it, on any [`Sharding`].
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("100");
//! use shardpoint::{Array, Checkpoint, Checkpointer, State, Target, Targets};
//!
//! let mut weights = vec![0.5f32; 64 * 32];
//! let checkpointer = Checkpointer::new()?;
//!
//! let mut state = State::new();
//! state.insert("mlp/w", Array::from_slice(&weights, [64, 32])?)?;
//! state.set_metadata("step", 100)?;
//! let save = checkpointer.save_in_background(&path, &state)?;
//! weights.fill(9.0); // Training goes on.
//! save.wait()?;
//!
//! let mut targets = Targets::new();
//! targets.insert("mlp/w", Target::new(&mut weights, [64, 32])?)?;
//! Checkpoint::open(&path)?.restore_into(&mut targets)?;
//! assert_eq!(weights[0], 0.5);
//! # Ok::<(), shardpoint::BoxError>(())
//! ```
//!
//! In a job of several [processes](Process), each saves its [own shards](Array::local). A [`Run`]
//! holds a checkpoint for each saved step, and decides when to save and what to keep.
//!
//! [`Checkpointer::serialize`] and [`deserialize`](Checkpointer::deserialize) are the level below,
//! as in JAX: a list of arrays, a list of TensorStore [`Spec`]s, and no manifest.
//!
//! # Promises
//!
//! 1. **Whole or absent.** After a kill or a power loss, a checkpoint is complete and durable, or
//!    it is not there.
//! 2. **Never silently wrong.** A missing, short, changed or swapped chunk is an error that names
//!    it.
//! 3. **A hard memory cap.** Bytes in flight never pass the budget, however large one array is.
//! 4. **The hardware's speed.** If the snapshot fits the budget and the previous save has ended,
//!    the caller waits for one memory copy at most.
//!
//! A path is a directory on a local disk, `s3://BUCKET/PATH`, `gs://BUCKET/PATH`, or
//! `memory://NAME` for a store that lasts as long as the process. Endpoints and credentials come
//! from the usual [environment](CheckpointerBuilder::environment).
//!
//! What this reference shows keeps working in later releases, and so does what they stored. Hidden
//! items serve the command line and the Python package, and may change.
//!
//! # Features
//!
//! | feature | default | gives |
//! |---|---|---|
//! | `cli` | yes | the `shardpoint` binary |
//! | `blosc` | yes | [`Compression::Blosc`] |
//! | `object-stores` | yes | `s3://` and `gs://` |
//! | `cuda` | no | `CudaMemory`, with the driver loaded at run time |
//! | `ndarray` | no | `Array::from_ndarray` and `HostArray::to_ndarray` |

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("Shardpoint needs a 64-bit, little-endian Unix");

mod array;
mod checkpoint;
mod checkpointer;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod cluster;
mod error;
#[cfg(test)]
mod fault_tests;
mod format;
mod import;
mod limits;
mod open;
mod plan;
mod read;
mod run;
mod runtime;
pub mod spec;
mod store;
mod tensorstore;
mod write;

pub use array::array::Array;
pub use array::buffer::Buffer;
pub use array::cast::{cast, check_cast};
#[cfg(feature = "cuda")]
pub use array::cuda::CudaMemory;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use array::cuda::CudaQueue;
pub use array::dtype::{DType, Element};
pub use array::host::{HostArray, HostShard};
pub use array::mesh::Mesh;
pub use array::region::Region;
pub use array::sharding::Sharding;
pub use array::sink::Sink;
pub use array::source::Source;
pub use array::target::{BufferMut, Target};
#[doc(hidden)]
pub use checkpoint::plan::Announcements;
pub use checkpoint::plan::state_plan::SavePlan;
pub use checkpoint::state::State;
pub use checkpointer::builder::CheckpointerBuilder;
#[cfg(feature = "mpi")]
pub use checkpointer::mpi_job::Mpi;
#[doc(hidden)]
pub use checkpointer::scratch::ScratchDir;
pub use checkpointer::{Checkpointer, save};
pub use cluster::coordinator::Coordinator;
pub use cluster::process::Process;
pub use cluster::transport::Transport;
pub use error::{BoxError, Error, ErrorKind, Result};
pub use format::array_info::ArrayInfo;
pub use format::codec::Compression;
pub use format::layout::Layout;
pub use format::metadata::Metadata;
#[doc(hidden)]
pub use format::per_process::{split_stored_name, stored_name};
#[doc(hidden)]
pub use format::{python_tree, safetensors::hub_names};
#[cfg(feature = "mpi")]
pub use mpi;
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use open::Checkpoint;
#[doc(hidden)]
pub use open::host_part::HostPart;
pub use open::request::{ArrayRequest, Restored, Targets};
pub use plan::write::{DevicePlan, Split};
pub use read::RestoreStats;
pub use read::verification::Verification;
pub use run::Run;
pub use run::builder::RunBuilder;
pub use run::keep::Keep;
pub use run::resume::Resumed;
pub use run::schedule::Signal;
#[doc(hidden)]
pub use run::schedule::signals::SignalGuard;
pub use runtime::interrupt::Interrupt;
pub use spec::value::Spec;
#[doc(hidden)]
pub use store::stores::is_url;
pub use tensorstore::deserialize::DeserializeOptions;
pub use tensorstore::serialize::options::{SerializeOptions, SpecPlan};
pub use write::handle::ArrayHandle;
pub use write::handle::{Progress, SaveHandle};
pub use write::options::{SaveOptions, Work};
pub use write::status::SaveStats;
/// The crates whose types this API takes, at the versions that it takes.
pub use {half, num_complex, safetensors, serde_json};

/// Keeps the manual's examples compiling.
#[cfg(doctest)]
#[doc = include_str!("../docs/errors.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/object-stores.md")]
#[doc = include_str!("../docs/orbax.md")]
#[doc = include_str!("../docs/processes.md")]
#[doc = include_str!("../docs/runs.md")]
#[doc = include_str!("../docs/specs.md")]
#[doc = include_str!("../docs/tutorial-rust.md")]
struct Manual;

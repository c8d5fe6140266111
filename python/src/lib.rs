//! The native module of the Python package, `shardpoint._native`.
//!
//! `python/shardpoint` has the public classes, and tells this crate where each framework's arrays
//! lie. Those classes call the ones in `checkpointer` and `run`, which do the following:
//!
//! - For a save, `tree` takes the Python tree apart, `leaf` turns each array into one of the
//!   library's, and `save` makes the library's arguments. A background save returns a `handle`.
//!   `overlap` lets its snapshot go on after the call, with the help of `presence`, and `release`
//!   lets go of the objects that such a save has kept.
//! - For a restore, `tree` matches `like` with what was saved, reads into the arrays that `leaf`
//!   describes, and builds the result.
//! - For `shardpoint.open`, `reader` lists the arrays and reads boxes of them.
//! - For `shardpoint.jax`, `specs` saves and restores plain lists of arrays.
//!
//! `settings` builds the library's checkpointer, and `closable` owns it or the run. Every call that
//! may wait goes through `blocking`, and every failure through `error`. `signals` and `exit` do for
//! `shardpoint._process` what Python cannot, and `logging` passes on the library's messages.

mod blocking;
mod checkpointer;
mod closable;
mod error;
mod exit;
mod handle;
mod import;
mod leaf;
mod logging;
mod overlap;
mod presence;
mod reader;
mod release;
mod run;
mod save;
mod settings;
mod signals;
mod specs;
mod transport;
mod tree;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Returns the size of the job according to the launcher's variables. If those are wrong it returns
/// 1, and a save reports the error.
#[pyfunction]
fn launched_processes() -> usize {
    shardpoint::Process::from_launcher().map_or(1, |process| process.count())
}

/// Runs the `shardpoint` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    logging::switch_to_command();
    py.detach(|| shardpoint::cli::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    logging::install(module.py())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<checkpointer::Checkpointer>()?;
    module.add_class::<handle::Progress>()?;
    module.add_class::<handle::SaveHandle>()?;
    module.add_class::<handle::SaveStats>()?;
    module.add_class::<leaf::Sharding>()?;
    module.add_class::<overlap::Loan>()?;
    module.add_class::<reader::Reader>()?;
    module.add_class::<run::Run>()?;
    module.add_class::<signals::SignalAction>()?;
    module.add_function(wrap_pyfunction!(exit::set_exit_status, module)?)?;
    module.add_function(wrap_pyfunction!(signals::leave_signal_to, module)?)?;
    module.add_function(wrap_pyfunction!(signals::share_signal, module)?)?;
    module.add_function(wrap_pyfunction!(closable::has_unseen_failure, module)?)?;
    module.add_function(wrap_pyfunction!(closable::wait_for_drops, module)?)?;
    module.add_function(wrap_pyfunction!(launched_processes, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(specs::zarr_spec, module)?)
}

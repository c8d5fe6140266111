//! Checkpointers whose processes talk through MPI.

use mpi::Threading;
use mpi::environment::Universe;
use mpi::traits::Communicator;

use super::Checkpointer;
use super::builder::CheckpointerBuilder;
use crate::cluster::over_mpi::OpenChannel;
use crate::cluster::process::Process;
use crate::error::{Error, Result};

/// Lends a job's MPI to its checkpointers, as their [`Coordinator`](crate::Coordinator) and their
/// [`Transport`](crate::Transport). It needs the feature `mpi`.
///
/// Each checkpointer gets communicators of its own, so the job's messages never meet the library's.
/// Dropping this value waits for all processes and frees them, so close the runs first.
///
/// ```no_run
/// use shardpoint::{Mpi, Run, mpi};
///
/// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
/// let mut mpi = Mpi::new(&universe)?;
/// let run = Run::builder("/scratch/run")
///     .checkpointer(mpi.checkpointer()?.build()?)
///     .per_host()
///     .open()?;
/// run.close()?;
/// # Ok::<(), shardpoint::Error>(())
/// ```
pub struct Mpi<'a> {
    channels: Vec<OpenChannel>,
    universe: &'a Universe,
}

impl<'a> Mpi<'a> {
    /// Fails unless MPI was initialized with [`Threading::Multiple`].
    pub fn new(universe: &'a Universe) -> Result<Self> {
        match mpi::environment::threading_support() {
            Threading::Multiple => Ok(Self {
                channels: Vec::new(),
                universe,
            }),
            level => Err(Error::invalid(format!(
                "the library calls MPI from its own threads, which needs `Threading::Multiple`, \
                 but MPI was initialized with `Threading::{level:?}`"
            ))),
        }
    }

    /// Starts to build one checkpointer for all the processes of `MPI_COMM_WORLD`, which call this
    /// together.
    pub fn checkpointer(&mut self) -> Result<CheckpointerBuilder> {
        let world = self.universe.world();
        let opened = OpenChannel::new(&world)?;
        let channel = opened.channel.clone();
        self.channels.push(opened);
        let process = Process::in_framework(world.rank() as usize, world.size() as usize)?;
        let builder = Checkpointer::builder().process(process);
        Ok(builder.coordinator(channel.clone()).transport(channel))
    }
}

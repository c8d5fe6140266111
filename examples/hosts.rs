//! An MPI job with a directory on each host. It resumes after the loss of any one host.
//!
//! ```sh
//! cargo build --release --features mpi --example hosts
//! mpirun -n 1 target/release/examples/hosts ckpt/a : -n 1 target/release/examples/hosts ckpt/b
//! rm -r ckpt/a
//! mpirun -n 1 target/release/examples/hosts ckpt/c : -n 1 target/release/examples/hosts ckpt/b
//! ```
//!
//! These commands let two directories of one machine stand for two hosts. On a cluster, every
//! process gets the same path.

use shardpoint::mpi::traits::CommunicatorCollectives;
use shardpoint::{Array, BoxError, Keep, Mesh, Mpi, Run, Sharding, State, Target, Targets, mpi};

const SHAPE: [usize; 2] = [2400, 2048];

fn main() -> Result<(), BoxError> {
    env_logger::init();
    let directory = std::env::args().nth(1).ok_or("usage: hosts DIRECTORY")?;
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple)
        .ok_or("MPI is initialized already")?;
    let mut mpi = Mpi::new(&universe)?;
    let run = Run::builder(directory)
        .checkpointer(mpi.checkpointer()?.build()?)
        .per_host()
        .keep(Keep::last(2))
        .open()?;

    let process = run.checkpointer().process();
    let (index, count) = (process.index(), process.count());
    let rows = Sharding::partitioned(&Mesh::new([("model", count)])?, &[&["model"]])?;
    let own = rows.regions(SHAPE)?.swap_remove(index);
    let first = own.ranges()[0].start * SHAPE[1];
    let mut weights = Vec::from_iter((first..first + own.len()).map(|position| position as u64));
    let resumed = run.restore_latest(|saved| {
        let mut targets = Targets::new();
        targets.insert("w", Target::local(&rows, SHAPE, [(index, &mut weights)])?)?;
        Ok(saved.restore_into(&mut targets)?)
    })?;
    let done = resumed.map_or(0, |resumed| resumed.step);

    for step in done + 1..=done + 3 {
        weights.iter_mut().for_each(|weight| *weight += 1);
        // The job's own collectives run while the last step is still being copied.
        let (sum, mut total) = (weights.iter().sum::<u64>(), 0_u64);
        let operation = mpi::collective::SystemOperation::sum();
        (universe.world()).all_reduce_into(&sum, &mut total, operation);
        if index == 0 {
            println!("step {step}: the weights add up to {total}");
        }
        let mut state = State::new();
        state.insert("w", Array::local(&rows, SHAPE, [(index, &weights)])?)?;
        run.save_in_background(step, &state)?;
    }
    Ok(run.close()?)
}

//! Runs, which are directories of steps: `saving`, `pruning` and `resuming`, `frozen` arrays, jobs
//! that take a run over (`lineage`), a directory on each of several `hosts`, and runs that Orbax began (`orbax`).

mod frozen;
mod hosts;
mod lineage;
mod orbax;
mod pruning;
mod resuming;
mod saving;

use shardpoint::{Checkpoint, Run, RunBuilder, State};

use crate::support::*;

pub fn run_at(scratch: &Scratch) -> RunBuilder {
    Run::builder(&scratch.path).checkpointer(small_checkpointer())
}

/// A state whose every element is `step`.
pub fn state_at(step: u64) -> State<'static> {
    state_of(owned(vec![step; 4]))
}

/// Saves [`state_at`] each step, and waits for the prunes and the mirror too.
fn save_steps(run: &Run, steps: impl IntoIterator<Item = u64>) -> Result {
    for step in steps {
        run.save_in_background(step, &state_at(step))?;
    }
    Ok(run.wait_until_finished()?)
}

/// The number from which [`state_at`] made a checkpoint.
fn first_value(saved: &Checkpoint) -> Result<u64> {
    Ok(saved.values_of("w")?[0])
}

/// The names in the run's directory, without its marker.
fn entries(scratch: &Scratch) -> Vec<String> {
    let mut names = names_in(&scratch.path);
    names.retain(|name| name != "shardpoint-run.json");
    names
}

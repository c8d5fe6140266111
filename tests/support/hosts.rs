//! Jobs whose processes are threads, on hosts that are directories.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardpoint::{Array, Checkpoint, CheckpointerBuilder, Process, Region, Run, RunBuilder, State};
use tempfile::TempDir;

use super::{CheckpointExt, Network, Result, files};

/// The number of elements of the array that [`part_of`] shards.
pub const SHARDED_LEN: usize = 120_000;

pub struct Cluster(TempDir);

impl Cluster {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn disk(&self, host: char) -> PathBuf {
        self.0.path().join(host.to_string())
    }

    pub fn wipe(&self, host: char) {
        std::fs::remove_dir_all(self.disk(host)).unwrap();
    }

    /// The processes whose data files of a checkpoint a host has.
    pub fn writers_on(&self, host: char, checkpoint: &str) -> Vec<usize> {
        let writer = |name: &String| name.strip_prefix("d/")?.split('-').nth(1)?.parse().ok();
        let mut writers = Vec::from_iter(
            files(&self.disk(host).join(checkpoint))
                .iter()
                .filter_map(writer),
        );
        writers.dedup();
        writers
    }

    /// The first data file that `process` has written, on a host.
    pub fn data_file(&self, host: char, checkpoint: &str, process: usize) -> PathBuf {
        let directory = self.disk(host).join(checkpoint);
        let is_wanted = |name: &&String| name.ends_with(&format!("-{process}-0"));
        directory.join(files(&directory).iter().find(is_wanted).unwrap())
    }

    /// Runs a job that has a process for each letter of `hosts`, on the host of that name.
    pub fn try_job<T: Send>(
        &self,
        network: &Arc<Network>,
        hosts: &str,
        configure: impl Fn(&Path, CheckpointerBuilder, &Process) -> Result<RunBuilder> + Sync,
        work: impl Fn(&Run, &Process) -> Result<T> + Sync,
    ) -> Vec<Result<T>> {
        let disks = Vec::from_iter(hosts.chars().map(|host| self.disk(host)));
        network.run(disks.len(), |process, settings| {
            let run = configure(&disks[process.index()], settings, process)?
                .per_host()
                .open()?;
            let value = work(&run, process)?;
            Ok(run.close().map(|()| value)?)
        })
    }

    /// Runs a job that must succeed in every process.
    #[track_caller]
    pub fn job_with(
        &self,
        hosts: &str,
        configure: impl Fn(RunBuilder) -> RunBuilder + Sync,
        work: impl Fn(&Run, &Process) -> Result + Sync,
    ) {
        let configure = |disk: &Path, settings, process: &Process| {
            Ok(configure(plain_run(disk, settings, process)?))
        };
        assert_all_ok(self.try_job(&Arc::default(), hosts, configure, work));
    }

    #[track_caller]
    pub fn job(&self, hosts: &str, work: impl Fn(&Run, &Process) -> Result + Sync) {
        self.job_with(hosts, |run| run, work);
    }
}

#[track_caller]
pub fn assert_all_ok(results: Vec<Result>) {
    assert!(results.iter().all(Result::is_ok), "{results:#?}");
}

pub fn plain_run(disk: &Path, settings: CheckpointerBuilder, _: &Process) -> Result<RunBuilder> {
    Ok(Run::builder(disk).checkpointer(settings.build()?))
}

/// This process's part of an array whose elements count up from `first`.
pub fn sharded(first: u64, process: &Process) -> Array<'static> {
    let at = |index: usize| index * SHARDED_LEN / process.count();
    let own = at(process.index())..at(process.index() + 1);
    let values = Vec::from_iter(own.clone().map(|at| first + at as u64));
    let part = (
        Region::new([own]),
        shardpoint::Buffer::from(Arc::<[u64]>::from(values)),
    );
    Array::from_regions([SHARDED_LEN], [part]).unwrap()
}

/// This process's part of a state that [`seed_in`] recognizes.
pub fn part_of(seed: u64, process: &Process) -> State<'static> {
    super::state_of(sharded(seed, process))
}

/// Checks every element of the arrays that [`sharded`] made, and returns the first of `w`.
pub fn seed_in(saved: &Checkpoint) -> Result<u64> {
    for name in saved.array_names() {
        let values = saved.values_of::<u64>(name)?;
        assert!(
            values
                .iter()
                .copied()
                .eq(values[0]..values[0] + SHARDED_LEN as u64)
        );
    }
    Ok(saved.values_of("w")?[0])
}

/// Saves each step with its number as the seed.
pub fn save_parts(run: &Run, process: &Process, steps: impl IntoIterator<Item = u64>) -> Result {
    for step in steps {
        run.save_in_background(step, &part_of(step, process))?;
    }
    Ok(run.wait_until_finished()?)
}

/// Restores the newest step, and returns its number and its seed.
pub fn resume(run: &Run) -> shardpoint::Result<(u64, u64)> {
    let resumed = run.restore_latest(seed_in)?.expect("the run has a step");
    Ok((resumed.step, resumed.value))
}

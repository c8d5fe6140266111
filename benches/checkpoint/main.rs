//! Times saves and restores beside the machine's own limits, and prints the ratios. Linux only.
//!
//! `SHARDPOINT_BENCH_DIR` chooses the disk, and `SHARDPOINT_BENCH_ROUNDS` the number of rounds.
//! The argument `small` or `large` runs only that state.

mod machine;
mod small;
mod workload;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use machine::Limits;
use shardpoint::{
    Array, BoxError, Checkpoint, Checkpointer, Layout, Mesh, RestoreStats, SerializeOptions, Spec,
    Target,
};
use workload::Tensor;

type Result<T> = std::result::Result<T, BoxError>;

const COPY: &str = "parallel memcpy";
const WRITE: &str = "raw direct writes";
const READ: &str = "raw direct reads";
const READ_NEW: &str = "raw direct reads into new memory";

const STALL: &str = "stall of a background save, borrowed, staging warm";
const SAVE: &str = "blocking save, until durable";
const RESTORE: &str = "cold restore into the caller's buffers";
const BACKGROUND: &str = "background save, until durable";
const RESTORE_NEW: &str = "cold restore into new memory";
const SAVE_MESH: &str = "blocking save, 4x2 mesh";
const RESTORE_MESH: &str = "cold restore into the caller's buffers, 4x2 mesh";

const SAVE_PACKED: &str = "blocking save, packed, 4x2 mesh";
const RESTORE_PACKED: &str = "cold restore into the caller's buffers, packed, 4x2 mesh";

const SERIALIZE: &str = "serialize to Zarr v3, uncompressed, until durable";
const SERIALIZE_STALL: &str = "stall of that serialize, borrowed, staging warm";
const DESERIALIZE: &str = "cold deserialize of that into the caller's buffers";
const SERIALIZE_ZSTD: &str = "serialize to Zarr v2, zstd, until durable";
const DESERIALIZE_ZSTD: &str = "cold deserialize of Zarr v2, zstd";

/// Each figure, the limit that it is a multiple of, and its target.
const ROWS: [(&str, &str, Option<f64>); 15] = [
    (STALL, COPY, Some(1.1)),
    (SAVE, WRITE, Some(1.5)),
    (RESTORE, READ, Some(1.5)),
    (BACKGROUND, WRITE, None),
    (RESTORE_NEW, READ_NEW, None),
    (SAVE_MESH, WRITE, None),
    (RESTORE_MESH, READ, None),
    (SAVE_PACKED, WRITE, Some(1.25)),
    (RESTORE_PACKED, READ, Some(1.25)),
    (SERIALIZE, SAVE, Some(1.1)),
    (SERIALIZE, BACKGROUND, Some(1.1)),
    (SERIALIZE_STALL, COPY, None),
    (DESERIALIZE, READ, None),
    (SERIALIZE_ZSTD, WRITE, None),
    (DESERIALIZE_ZSTD, READ, None),
];
const MEMORY_BUDGET_BYTES: usize = 64 << 20;
const MEMORY_TARGET_MIB: f64 = 96.0;

struct Bench {
    dir: PathBuf,
    tensors: Vec<Tensor>,
    restored: Vec<Tensor>,
    seconds: BTreeMap<&'static str, Vec<f64>>,
}

fn main() -> Result<()> {
    env_logger::init();
    let root = env::var_os("SHARDPOINT_BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    let rounds: usize = env::var("SHARDPOINT_BENCH_ROUNDS").map_or(Ok(7), |text| text.parse())?;
    fs::create_dir_all(&root)?;
    let scratch = tempfile::tempdir_in(root)?;
    let (dir, is_asked) = (scratch.path().join("step"), |state| {
        env::args().any(|argument| argument == state)
    });
    if !is_asked("large") {
        small::run(&dir, 3 * rounds.max(1))?;
    }
    if !is_asked("small") {
        large(dir, rounds)?;
    }
    Ok(())
}

fn large(dir: PathBuf, rounds: usize) -> Result<()> {
    clear(&dir)?;
    let tensors = workload::generate();
    let bytes = workload::state(&tensors, None)?.size_bytes();
    let (count, gigabytes) = (tensors.len(), bytes as f64 / 1e9);
    println!(
        "{count} arrays, {gigabytes:.2} GB, checksums and syncs on; medians of {rounds} rounds\n"
    );
    let mut bench = Bench {
        dir,
        restored: tensors.clone(),
        tensors,
        seconds: BTreeMap::new(),
    };
    let memory_mib = bench.memory()?;

    let mut limits = Limits::new(bytes)?;
    let checkpointer = Checkpointer::builder().budget_bytes(2 << 30).build()?;
    checkpointer.warm(bytes)?;
    for _ in 0..rounds.max(1) {
        bench.round(&mut limits, &checkpointer)?;
    }
    bench.print(gigabytes, memory_mib);
    Ok(())
}

impl Bench {
    /// The peak of a background save, a blocking save and a restore on one new checkpointer.
    fn memory(&mut self) -> Result<f64> {
        machine::memory_growth_mib(|| {
            let checkpointer = Checkpointer::builder()
                .budget_bytes(MEMORY_BUDGET_BYTES)
                .build()?;
            let state = workload::state(&self.tensors, None)?;
            checkpointer.save_in_background(&self.dir, &state)?.wait()?;
            clear(&self.dir)?;
            checkpointer.save(&self.dir, &state)?;
            let mut targets = workload::targets(&mut self.restored)?;
            checkpointer.open(&self.dir)?.restore_into(&mut targets)?;
            Ok(())
        })
    }

    fn round(&mut self, limits: &mut Limits, checkpointer: &Checkpointer) -> Result<()> {
        clear(&self.dir)?;
        self.record(WRITE, limits.write(&self.dir)?);
        self.record(READ, limits.read(&self.dir)?);
        // In a virtual machine, pages that were just freed are much cheaper than new ones. So these
        // stay until the restore into new memory has run, and both go long before the next round.
        let (seconds, touched) = limits.read_into_new_memory(&self.dir)?;
        self.record(READ_NEW, seconds);

        let mesh = "data=4,model=2".parse()?;
        self.save_and_restore(Some(&mesh), Layout::Packed, [SAVE_PACKED, RESTORE_PACKED])?;
        self.save_and_restore(None, Layout::Zarr, [SAVE, RESTORE])?;
        machine::evict(&self.dir)?;
        let (arrays, seconds) = timed(|| Ok(Checkpoint::open(&self.dir)?.read_all()?))?;
        self.record(RESTORE_NEW, seconds);
        for tensor in &self.tensors {
            assert!(arrays.get(&tensor.name)?.as_slice::<f32>()? == tensor.values);
        }

        drop((arrays, touched));

        clear(&self.dir)?;
        self.record(COPY, limits.copy()?);
        let (save, stall) = timed(|| {
            let state = workload::state(&self.tensors, None)?;
            Ok(checkpointer.save_in_background(&self.dir, &state)?)
        })?;
        self.record(STALL, stall);
        self.record(BACKGROUND, save.wait()?.total.as_secs_f64());

        let stall = self.serialize(checkpointer, Spec::zarr3, [SERIALIZE, DESERIALIZE])?;
        self.record(SERIALIZE_STALL, stall);
        self.save_and_restore(Some(&mesh), Layout::Zarr, [SAVE_MESH, RESTORE_MESH])?;
        let names = [SERIALIZE_ZSTD, DESERIALIZE_ZSTD];
        self.serialize(checkpointer, Spec::zarr, names).map(drop)
    }

    /// Making the specs counts too. Returns the stall.
    fn serialize(
        &mut self,
        checkpointer: &Checkpointer,
        spec: fn(PathBuf) -> shardpoint::Result<Spec>,
        names: [&'static str; 2],
    ) -> Result<f64> {
        clear(&self.dir)?;
        let ((specs, save), stall) = timed(|| {
            let (mut arrays, mut specs) = (Vec::new(), Vec::new());
            for tensor in &self.tensors {
                arrays.push(Array::from_slice(&tensor.values, &tensor.shape)?);
                specs.push(spec(self.dir.join(&tensor.name))?);
            }
            let save = checkpointer.serialize(&arrays, &specs, SerializeOptions::new())?;
            Ok((specs, save))
        })?;
        self.record(names[0], stall + timed(|| Ok(save.wait()?))?.1);

        self.restore(names[1], |tensors, _| {
            let targets = tensors
                .iter_mut()
                .map(|t| Target::new(&mut t.values, &t.shape));
            let mut targets = targets.collect::<shardpoint::Result<Vec<_>>>()?;
            Ok(checkpointer.deserialize_into(&mut targets, &specs, Default::default())?)
        })?;
        Ok(stall)
    }

    /// With a new checkpointer, so that starting threads and touching staging memory count.
    fn save_and_restore(
        &mut self,
        mesh: Option<&Mesh>,
        layout: Layout,
        names: [&'static str; 2],
    ) -> Result<()> {
        clear(&self.dir)?;
        self.record(
            names[0],
            timed(|| save(&self.dir, &self.tensors, mesh, layout))?.1,
        );
        self.restore(names[1], |tensors, dir| {
            Ok(Checkpoint::open(dir)?.restore_into(&mut workload::targets(tensors)?)?)
        })
    }

    /// Times a cold restore, and checks what it gave.
    fn restore(
        &mut self,
        name: &'static str,
        restore: impl FnOnce(&mut [Tensor], &Path) -> Result<RestoreStats>,
    ) -> Result<()> {
        (self.restored.iter_mut()).for_each(|tensor| tensor.values.fill(1.0));
        machine::evict(&self.dir)?;
        let (_, seconds) = timed(|| restore(&mut self.restored, &self.dir))?;
        self.record(name, seconds);
        assert!(
            self.restored == self.tensors,
            "the restore gave other values"
        );
        Ok(())
    }

    fn record(&mut self, name: &'static str, seconds: f64) {
        log::info!("{name}: {seconds:.3} s");
        self.seconds.entry(name).or_default().push(seconds);
    }

    fn print(&self, gigabytes: f64, memory_mib: f64) {
        println!("| limit | seconds | fastest to slowest | GB/s |\n|---|---|---|---|");
        for limit in [COPY, WRITE, READ, READ_NEW] {
            let [least, median, most] = spread(&self.seconds[limit]);
            println!(
                "| {limit} | {median:.3} | {least:.3} to {most:.3} | {:.2} |",
                gigabytes / median
            );
        }

        println!("\n| figure | seconds | ratio | to | target |\n|---|---|---|---|---|");
        for (name, limit, target) in ROWS {
            let seconds = spread(&self.seconds[name])[1];
            let ratio = seconds / spread(&self.seconds[limit])[1];
            let target = target.map_or(String::new(), |t| format!("{t}x, {}", verdict(ratio, t)));
            println!("| {name} | {seconds:.3} | {ratio:.2}x | {limit} | {target} |");
        }
        println!(
            "| memory above the state, 64 MiB budget | | {memory_mib:.0} MiB | | {MEMORY_TARGET_MIB} MiB, {} |",
            verdict(memory_mib, MEMORY_TARGET_MIB)
        );
    }
}

fn save(dir: &Path, tensors: &[Tensor], mesh: Option<&Mesh>, layout: Layout) -> Result<()> {
    let checkpointer = Checkpointer::builder().layout(layout).build()?;
    checkpointer.save(dir, &workload::state(tensors, mesh)?)?;
    Ok(())
}

fn verdict(value: f64, target: f64) -> &'static str {
    if value <= target { "met" } else { "MISSED" }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let started = Instant::now();
    Ok((work()?, started.elapsed().as_secs_f64()))
}

/// The least, the median and the most.
fn spread(values: &[f64]) -> [f64; 3] {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    [0, sorted.len() / 2, sorted.len() - 1].map(|position| sorted[position])
}

/// Leaves `dir` empty, and the disk with nothing left to do.
fn clear(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    fs::create_dir(dir)?;
    rustix::fs::sync();
    Ok(())
}

//! The 1.64 GB state in both layouts, beside the machine's limits.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardpoint::half::bf16;
use shardpoint::{
    Array, Buffer, Checkpoint, Checkpointer, DType, Layout, Mesh, Sharding, State, Target, Targets,
};

use crate::Result;
use crate::machine::{self, Limits};
use crate::samples::{Samples, verdict};
use crate::workload::{self, Tensor};

const COPY: &str = "parallel memcpy";
const WRITE: &str = "raw direct writes";
const READ: &str = "raw direct reads";
const READ_NEW: &str = "raw direct reads into new memory";

const STALL: &str = "stall, borrowed, staging warm";
const SHARED: &str = "stall, shared";
const BACKGROUND: &str = "background save, until durable";
const SAVE: &str = "blocking save, until durable";
const RESTORE: &str = "cold restore into the caller's buffers";
const RESTORE_NEW: &str = "cold restore into new memory";
const COLUMNS: &str = "cold restore into 8 columns";
const CAST: &str = "cold restore from bfloat16 to float32";

/// Each figure, what it is a multiple of, and its target.
const ROWS: [(&str, &str, Option<f64>); 8] = [
    (STALL, COPY, Some(0.8)),
    (SHARED, COPY, Some(0.05)),
    (SAVE, WRITE, Some(1.15)),
    (BACKGROUND, WRITE, None),
    (RESTORE, READ, Some(1.15)),
    (RESTORE_NEW, READ_NEW, Some(1.15)),
    (COLUMNS, RESTORE, Some(1.5)),
    (CAST, RESTORE, Some(1.5)),
];
const COLUMN_SHARDS: usize = 8;

/// One way to store the state.
struct Form {
    name: &'static str,
    layout: Layout,
    mesh: Option<Mesh>,
    checkpointer: Checkpointer,
    /// A checkpoint of the state as bfloat16.
    halved: PathBuf,
    samples: Samples,
}

struct Bench<'a> {
    dir: &'a Path,
    tensors: Arc<[Tensor]>,
    restored: Vec<Tensor>,
}

pub fn run(dir: &Path, rounds: usize) -> Result<()> {
    let tensors = workload::generate();
    let (count, bytes) = (tensors.len(), workload::state(&tensors, None)?.size_bytes());
    let mut bench = Bench {
        dir,
        restored: tensors.clone(),
        tensors: tensors.into(),
    };
    let mut forms = [
        bench.form("zarr, unsharded", Layout::Zarr, None)?,
        bench.form(
            "packed, 4x2 mesh",
            Layout::Packed,
            Some("data=4,model=2".parse()?),
        )?,
    ];
    let (mut limits, mut machine) = (Limits::new(bytes)?, Samples::default());
    for _ in 0..rounds {
        for form in &mut forms {
            bench.round(form, &mut limits, &mut machine)?;
        }
    }

    let gigabytes = bytes as f64 / 1e9;
    println!("{count} arrays, {gigabytes:.2} GB; medians of {rounds} rounds\n");
    machine.print(&[COPY, WRITE, READ, READ_NEW].map(|limit| (limit, None)));
    let names = forms.each_ref().map(|form| form.name).join(" | ");
    println!("\n| figure | to | target | {names} |\n|---|---|---|---|---|");
    for (name, base, target) in ROWS {
        let cells = forms.each_ref().map(|Form { samples, .. }| {
            let of_base = if base == RESTORE { samples } else { &machine };
            let (seconds, base) = (samples.median(name), of_base.median(base));
            let verdict = target.map(|most| format!(", {}", verdict(seconds / base, most)));
            let (ratio, verdict) = (seconds / base, verdict.unwrap_or_default());
            format!("{ratio:.2}x, {:.0} ms{verdict}", seconds * 1e3)
        });
        let target = target.map(|most| format!("{most}x")).unwrap_or_default();
        println!("| {name} | {base} | {target} | {} |", cells.join(" | "));
    }
    Ok(())
}

impl Bench<'_> {
    fn form(&self, name: &'static str, layout: Layout, mesh: Option<Mesh>) -> Result<Form> {
        let builder = Checkpointer::builder().layout(layout);
        let checkpointer = builder.budget_bytes(2 << 30).build()?;
        let (halved, mut state) = (self.dir.with_file_name(name), State::new());
        for tensor in self.tensors.iter() {
            let values = Vec::from_iter(tensor.values.iter().copied().map(bf16::from_f32));
            let array = workload::placed(Array::new(values, &tensor.shape)?, mesh.as_ref())?;
            state.insert(&tensor.name, array)?;
        }
        checkpointer.save(&halved, &state)?;
        checkpointer.warm(&workload::state(&self.tensors, mesh.as_ref())?)?;
        Ok(Form {
            name,
            layout,
            mesh,
            checkpointer,
            halved,
            samples: Samples::default(),
        })
    }

    fn round(&mut self, form: &mut Form, limits: &mut Limits, machine: &mut Samples) -> Result<()> {
        let (dir, mesh, samples) = (self.dir, form.mesh.as_ref(), &mut form.samples);
        machine::clear(dir)?;
        machine.record(COPY, limits.copy()?);
        let save = samples.time(STALL, || {
            let state = workload::state(&self.tensors, mesh)?;
            Ok(form.checkpointer.save_in_background(dir, &state)?)
        })?;
        samples.record(BACKGROUND, save.wait()?.total.as_secs_f64());
        machine::clear(dir)?;
        let shared = || {
            Ok(form
                .checkpointer
                .save_in_background(dir, &self.shared(mesh)?)?)
        };
        samples.time(SHARED, shared)?.wait()?;

        machine::clear(dir)?;
        machine.record(WRITE, limits.write(dir)?);
        machine.record(READ, limits.read(dir)?);
        machine.record(READ_NEW, limits.read_into_new_memory(dir)?);

        machine::clear(dir)?;
        samples.time(SAVE, || {
            workload::save(dir, &self.tensors, mesh, form.layout)
        })?;
        machine::make_cold(dir, &mut self.restored)?;
        samples.time(RESTORE, || workload::restore(dir, &mut self.restored))?;
        assert!(
            *self.restored == *self.tensors,
            "the restore gave other values"
        );

        machine::evict(dir)?;
        limits.reclaim_pages()?;
        let arrays = samples.time(RESTORE_NEW, || Ok(Checkpoint::open(dir)?.read_all()?))?;
        workload::check(&arrays, &self.tensors)?;
        drop(arrays);

        self.restore_columns(samples)?;
        self.restore_cast(&form.halved, samples)
    }

    fn shared(&self, mesh: Option<&Mesh>) -> Result<State<'static>> {
        let mut state = State::new();
        for (position, tensor) in self.tensors.iter().enumerate() {
            let owner = Member(self.tensors.clone(), position);
            let array = Array::new(Buffer::from_shared_bytes(DType::F32, owner), &tensor.shape)?;
            state.insert(&tensor.name, workload::placed(array, mesh)?)?;
        }
        Ok(state)
    }

    /// Each buffer holds its array's shards one after the other.
    fn restore_columns(&mut self, samples: &mut Samples) -> Result<()> {
        machine::make_cold(self.dir, &mut self.restored)?;
        samples.time(COLUMNS, || {
            let (mesh, mut targets) = (Mesh::new([("columns", COLUMN_SHARDS)])?, Targets::new());
            for Tensor {
                name,
                shape,
                values,
            } in &mut self.restored
            {
                let mut partition = vec![&[][..]; shape.len() - 1];
                partition.push(&["columns"]);
                let sharding = Sharding::partitioned(&mesh, &partition)?;
                let shard_len = values.len() / COLUMN_SHARDS;
                let target = Target::sharded(&sharding, shape, values.chunks_mut(shard_len))?;
                targets.insert(&*name, target)?;
            }
            Ok(Checkpoint::open(self.dir)?.restore_into(&mut targets)?)
        })?;
        for (saved, restored) in self.tensors.iter().zip(&self.restored) {
            let width = saved.shape[saved.shape.len() - 1] / COLUMN_SHARDS;
            let rows_of = |shard| {
                saved
                    .values
                    .chunks(width)
                    .skip(shard)
                    .step_by(COLUMN_SHARDS)
            };
            let expected = (0..COLUMN_SHARDS).flat_map(rows_of);
            assert!(expected.eq(restored.values.chunks(width)), "other columns");
        }
        Ok(())
    }

    fn restore_cast(&mut self, halved: &Path, samples: &mut Samples) -> Result<()> {
        machine::make_cold(halved, &mut self.restored)?;
        samples.time(CAST, || {
            let mut targets = Targets::new();
            for Tensor {
                name,
                shape,
                values,
            } in &mut self.restored
            {
                targets.insert(&*name, Target::new(values, shape)?.allow_cast())?;
            }
            Ok(Checkpoint::open(halved)?.restore_into(&mut targets)?)
        })?;
        for (saved, restored) in self.tensors.iter().zip(&self.restored) {
            let expected = saved.values.iter().map(|&x| bf16::from_f32(x).to_f32());
            assert!(expected.eq(restored.values.iter().copied()), "another cast");
        }
        Ok(())
    }
}

/// One of the tensors, as an owner of bytes.
struct Member(Arc<[Tensor]>, usize);

impl AsRef<[u8]> for Member {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[self.1].values)
    }
}

//! Many small arrays in the packed layout, beside one safetensors file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use shardpoint::safetensors::tensor::TensorView;
use shardpoint::safetensors::{self, Dtype, SafeTensors};
use shardpoint::{Checkpoint, Layout};

use crate::workload::{self, Tensor};
use crate::{Result, clear, machine, save, spread, timed, verdict};

const FILE: &str = "state.safetensors";

const WRITE: &str = "one safetensors file, synced";
const READ: &str = "cold read of that into the caller's buffers";
const MAPPED: &str = "the same through a mapping";
const SAVES: [&str; 2] = ["packed save, 5,000 arrays", "packed save, 50,000 arrays"];
const RESTORES: [&str; 2] = [
    "cold packed restore, 5,000 arrays",
    "cold packed restore, 50,000 arrays",
];

pub fn run(dir: &Path, rounds: usize) -> Result<()> {
    println!("arrays of 4 KiB, checksums and syncs on; medians of {rounds} rounds\n");
    let states = [5_000, 50_000].map(|count| {
        workload::filled((0..count).map(|i| (format!("expert_{i}.bias"), vec![1024])))
    });
    let (mut restored, mut seconds) = (states.clone(), BTreeMap::<_, Vec<_>>::new());
    let mut record = |name, value| seconds.entry(name).or_default().push(value);
    for _ in 0..rounds {
        clear(dir)?;
        record(WRITE, timed(|| write_file(dir, &states[0]))?.1);
        let read = |tensors: &mut [Tensor]| copy_out(&fs::read(dir.join(FILE))?, tensors);
        record(READ, cold(dir, &states[0], &mut restored[0], read)?);
        let map = |tensors: &mut [Tensor]| {
            // SAFETY: nothing changes the file.
            copy_out(
                &unsafe { memmap2::Mmap::map(&File::open(dir.join(FILE))?) }?,
                tensors,
            )
        };
        record(MAPPED, cold(dir, &states[0], &mut restored[0], map)?);

        for (size, (tensors, restored)) in states.iter().zip(&mut restored).enumerate() {
            clear(dir)?;
            record(
                SAVES[size],
                timed(|| save(dir, tensors, None, Layout::Packed))?.1,
            );
            let restore = |tensors: &mut [Tensor]| {
                Ok(Checkpoint::open(dir)?
                    .restore_into(&mut workload::targets(tensors)?)
                    .map(drop)?)
            };
            record(RESTORES[size], cold(dir, tensors, restored, restore)?);
        }
    }

    let median = |name: &str| spread(&seconds[name])[1];
    let faster = if median(READ) < median(MAPPED) {
        READ
    } else {
        MAPPED
    };
    println!("| figure | milliseconds | ratio | to | target |\n|---|---|---|---|---|");
    for name in [WRITE, READ, MAPPED] {
        println!("| {name} | {:.1} | | | |", median(name) * 1e3);
    }
    let rows = [
        (SAVES[0], WRITE, 2.0),
        (RESTORES[0], faster, 2.0),
        (SAVES[1], SAVES[0], 12.0),
        (RESTORES[1], RESTORES[0], 12.0),
    ];
    for (name, limit, target) in rows {
        let ratio = median(name) / median(limit);
        println!(
            "| {name} | {:.1} | {ratio:.2}x | {limit} | {target}x, {} |",
            median(name) * 1e3,
            verdict(ratio, target)
        );
    }
    println!();
    Ok(())
}

fn write_file(dir: &Path, tensors: &[Tensor]) -> Result<()> {
    let views = tensors.iter().map(|tensor| {
        let bytes = bytemuck::cast_slice(&tensor.values);
        Ok((
            &tensor.name,
            TensorView::new(Dtype::F32, tensor.shape.clone(), bytes)?,
        ))
    });
    safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &dir.join(FILE))?;
    File::open(dir.join(FILE))?.sync_all()?;
    Ok(File::open(dir)?.sync_all()?)
}

fn copy_out(bytes: &[u8], tensors: &mut [Tensor]) -> Result<()> {
    let file = SafeTensors::deserialize(bytes)?;
    for tensor in tensors {
        bytemuck::cast_slice_mut(&mut tensor.values)
            .copy_from_slice(file.tensor(&tensor.name)?.data());
    }
    Ok(())
}

/// Times a cold restore, and checks what it gave.
fn cold(
    dir: &Path,
    saved: &[Tensor],
    restored: &mut [Tensor],
    restore: impl FnOnce(&mut [Tensor]) -> Result<()>,
) -> Result<f64> {
    restored
        .iter_mut()
        .for_each(|tensor| tensor.values.fill(1.0));
    machine::evict(dir)?;
    let ((), seconds) = timed(|| restore(restored))?;
    assert!(restored == saved, "the restore gave other values");
    Ok(seconds)
}

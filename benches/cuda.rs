//! Times the stall of a save from GPU 0 beside one raw copy to page-locked memory. It needs a GPU
//! with 4 GB: `cargo bench --features cuda --bench cuda`.
//!
//! `SHARDPOINT_BENCH_DIR` chooses the disk, and `SHARDPOINT_BENCH_ROUNDS` the number of rounds.

#[allow(dead_code)]
#[path = "checkpoint/workload.rs"]
mod workload;

use std::ptr::null_mut;
use std::time::Instant;
use std::{env, fs};

use cudarc::driver::sys::{self, CUresult};
use shardpoint::{Array, BoxError, Checkpointer, CudaMemory, DType, State};

const TARGET: f64 = 1.2;

fn checked(result: CUresult) -> Result<(), BoxError> {
    (result == CUresult::CUDA_SUCCESS)
        .then_some(())
        .ok_or_else(|| format!("{result:?}").into())
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn main() -> Result<(), BoxError> {
    env_logger::init();
    let root = env::var_os("SHARDPOINT_BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    let rounds: usize = env::var("SHARDPOINT_BENCH_ROUNDS").map_or(Ok(7), |text| text.parse())?;
    fs::create_dir_all(&root)?;
    // SAFETY: it has no elements. It says why if there is no GPU.
    unsafe { CudaMemory::new(0, 0, DType::U8, [0])? };

    let tensors = workload::generate();
    let bytes = tensors
        .iter()
        .map(|tensor| size_of_val(&*tensor.values))
        .sum();
    let (mut device, mut context, mut base, mut pinned) = (0, null_mut(), 0, null_mut());
    let (mut arrays, mut offset) = (Vec::new(), 0);
    // SAFETY: each array has its own part of the allocation, which is never freed.
    unsafe {
        checked(sys::cuDeviceGet(&mut device, 0))?;
        checked(sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        checked(sys::cuCtxPushCurrent_v2(context))?;
        checked(sys::cuMemAlloc_v2(&mut base, bytes))?;
        checked(sys::cuMemHostAlloc(&mut pinned, bytes, 0))?;
        for tensor in &tensors {
            let (address, len) = (base + offset, size_of_val(&*tensor.values));
            checked(sys::cuMemcpyHtoD_v2(
                address,
                tensor.values.as_ptr().cast(),
                len,
            ))?;
            arrays.push(CudaMemory::new(0, address, DType::F32, &tensor.shape)?);
            offset += len as u64;
        }
        checked(sys::cuCtxSynchronize())?;
    }
    let state = || -> shardpoint::Result<State<'_>> {
        let mut state = State::new();
        for (tensor, array) in tensors.iter().zip(&arrays) {
            state.insert(&tensor.name, Array::new(array, &tensor.shape)?)?;
        }
        Ok(state)
    };

    let checkpointer = Checkpointer::builder().budget_bytes(2 << 30).build()?;
    checkpointer.warm(&state()?)?;
    let (mut copies, mut stalls) = (Vec::new(), Vec::new());
    for _ in 0..rounds.max(1) {
        let (dir, started) = (tempfile::tempdir_in(&root)?, Instant::now());
        // SAFETY: both have that many bytes, and the call returns once they are copied.
        checked(unsafe { sys::cuMemcpyDtoH_v2(pinned, base, bytes) })?;
        copies.push(started.elapsed().as_secs_f64());

        let (path, started) = (dir.path().join("step"), Instant::now());
        let save = checkpointer.save_in_background(&path, &state()?)?;
        stalls.push(started.elapsed().as_secs_f64());
        save.wait()?;
        let saved = checkpointer.open(path)?.read_all()?;
        for tensor in &tensors {
            assert!(saved.get(&tensor.name)?.as_slice::<f32>()? == tensor.values);
        }
    }
    let (copy, stall) = (median(copies), median(stalls));
    let (ratio, verdict) = (
        stall / copy,
        if stall <= TARGET * copy {
            "met"
        } else {
            "MISSED"
        },
    );
    println!("| figure | seconds | ratio | target |\n|---|---|---|---|");
    println!("| raw copy to page-locked memory | {copy:.4} | | |");
    println!(
        "| stall of a background save, staging warm | {stall:.4} | {ratio:.2}x | {TARGET}x, {verdict} |"
    );
    Ok(())
}

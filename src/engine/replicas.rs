//! The optional check that replicas hold the same bytes.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::job::Job;
use super::output::Output;
use super::threads::Role;
use crate::array::region::steps;
use crate::array::source::Reuse;
use crate::array::value::Array;
use crate::error::{Error, ErrorKind, Result};
use crate::format::checksum::{BlockSums, Blocks};
use crate::format::encoding::Footprint;
use crate::store::PAGE_BYTES;

pub const ADVICE: &str =
    "only one is saved, so a value that differs by process belongs in `set_process_metadata`";

/// The checksum of what one buffer holds.
#[derive(Serialize, Deserialize)]
pub struct ReplicaSum {
    array: usize,
    region: Vec<Range<usize>>,
    device: usize,
    sum: u32,
}

/// Reads every buffer of this process once, within the budget.
pub fn sum<O: Output>(
    engine: &Engine,
    job: &Job<O>,
    arrays: &[&Array<'_>],
) -> Result<Vec<ReplicaSum>> {
    let _serving = engine.owner.serve(Role::Pieces);
    engine.copy_pool.start_all()?;
    let mut sums = Vec::new();
    for (index, array) in arrays.iter().enumerate() {
        let own = sum_array(engine, job, index, array);
        sums.extend(own.map_err(|error| error.with_array(&job.arrays[index].name))?);
    }
    Ok(sums)
}

fn sum_array<O: Output>(
    engine: &Engine,
    job: &Job<O>,
    index: usize,
    array: &Array<'_>,
) -> Result<Vec<ReplicaSum>> {
    let (lazy, size, failure) = (
        array.lazy_bytes()?,
        array.dtype().size_bytes(),
        &job.status.failure,
    );
    let footprint = Footprint::staging;
    let piece_bytes = job.allowance.piece_bytes(PAGE_BYTES, footprint)?;
    let mut shards = Vec::new();
    for (device, region) in array.held().into_iter().filter(|(_, r)| !r.is_empty()) {
        let len_bytes = region.len() * size;
        let sums = BlockSums::new(Blocks {
            chunk_bytes: len_bytes,
            block_bytes: len_bytes,
        });
        shards.push((device, region, array.holding(device, &lazy)?, sums));
    }
    engine.copy_pool.scope(|spawn| {
        for (_, region, holding, sums) in &shards {
            for bytes in steps(0..region.len() * size, piece_bytes) {
                failure.check()?;
                let mut lease = job.allowance.lease(footprint(bytes.len()), &|| ())?;
                let mut add = move || {
                    let mut offset = bytes.start;
                    for part in region.cut(bytes.start / size..bytes.end / size) {
                        let out = &mut lease.staging()[..part.len() * size];
                        holding.copy(&part, out, Reuse::Soon)?;
                        sums.add(offset, out);
                        offset += out.len();
                    }
                    Ok(())
                };
                let name = &job.arrays[index].name;
                spawn(Box::new(move || {
                    failure.run(|| add().map_err(|error: Error| error.with_array(name)));
                }));
            }
        }
        Ok(())
    })?;
    failure.check()?;
    let sums = shards
        .into_iter()
        .map(|(device, region, _, sums)| ReplicaSum {
            array: index,
            region: region.ranges().to_vec(),
            device,
            sum: sums.to_vec()[0],
        });
    Ok(sums.collect())
}

/// Names the first replica that is not like the first of its region. `sums` has a list for each
/// process.
pub fn compare<'n>(sums: &[Vec<ReplicaSum>], name: impl Fn(usize) -> &'n str) -> Result<()> {
    let mut firsts = HashMap::new();
    for (process, replica) in (0..)
        .zip(sums)
        .flat_map(|(p, own)| own.iter().map(move |r| (p, r)))
    {
        let key = (replica.array, &replica.region);
        let (first_process, first) = *firsts.entry(key).or_insert((process, replica));
        if first.sum == replica.sum {
            continue;
        }
        let (region, [device, first_device]) = (&replica.region, [replica.device, first.device]);
        let which = match (first_process == process, first_device == device) {
            (true, _) => {
                format!("{region:?} on device {device} is not as on device {first_device}")
            }
            (false, true) => format!("its {region:?} is not as in process {first_process}"),
            (false, false) => format!(
                "{region:?} on its device {device} is not as on device {first_device} of process \
                 {first_process}"
            ),
        };
        let error = Error::new(ErrorKind::Mismatch, format!("replicas differ: {which}"));
        let error = error.with_array(name(replica.array));
        return Err(match sums.len() {
            1 => error,
            _ => error.advise(ADVICE).with_process(process),
        });
    }
    Ok(())
}

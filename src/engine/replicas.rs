//! The optional check that replicas hold the same bytes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::job::Job;
use super::output::Output;
use super::threads::Role;
use crate::array::bulk::Reuse;
use crate::array::region::{Region, steps};
use crate::array::sharding::Sharding;
use crate::array::value::Array;
use crate::error::{Error, ErrorKind, Result};
use crate::format::checksum::{BlockSums, Blocks};
use crate::format::encoding::Footprint;
use crate::store::PAGE_BYTES;

pub const ADVICE: &str =
    "only one is saved, so a value that differs by process belongs in `set_process_metadata`";

/// Few, as the leader gets a sum for every shard of each.
const SAMPLED_ARRAYS: usize = 16;

/// How much is compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scrutiny {
    Whole,
    Samples,
}

/// Those of one process.
#[derive(Serialize, Deserialize)]
pub struct Sums {
    pub scrutiny: Scrutiny,
    shards: Vec<ReplicaSum>,
}

/// The checksum of what one buffer holds.
#[derive(Serialize, Deserialize)]
struct ReplicaSum {
    array: usize,
    region: Vec<Range<usize>>,
    device: usize,
    sum: u32,
}

/// Reads the buffers of this process once, within the budget.
pub fn sum<O: Output>(
    engine: &Engine,
    job: &Job<O>,
    arrays: &[&Array<'_>],
    scrutiny: Scrutiny,
) -> Result<Sums> {
    let _serving = engine.owner.serve(Role::Pieces);
    let (mut chosen, mut shards) = (Vec::from_iter(arrays.iter().enumerate()), Vec::new());
    match scrutiny {
        Scrutiny::Whole => engine.copy_pool.start_all()?,
        Scrutiny::Samples => {
            chosen.retain(|(_, array)| array.sharding().is_none_or(may_replicate));
            chosen.sort_by_key(|(_, array)| Reverse(array.size_bytes()));
            chosen.truncate(SAMPLED_ARRAYS);
        }
    }
    for (index, array) in chosen {
        let mut held = array.held();
        held.retain(|(_, region)| !region.is_empty());
        let sums = match scrutiny {
            Scrutiny::Whole => sum_array(engine, job, index, array, &held),
            Scrutiny::Samples => (held
                .chunks(1)
                .map(|shard| engine.sample_shards(array, shard)))
            .collect(),
        };
        let sums = sums.map_err(|error| error.with_array(&job.arrays[index].name))?;
        shards.extend(
            held.into_iter()
                .zip(sums)
                .map(|((device, region), sum)| ReplicaSum {
                    array: index,
                    region: region.ranges().to_vec(),
                    device,
                    sum,
                }),
        );
    }
    Ok(Sums { scrutiny, shards })
}

fn may_replicate(sharding: &Sharding) -> bool {
    let Some((mesh, partition)) = sharding.mesh().zip(sharding.partition()) else {
        return true;
    };
    let cuts = partition
        .iter()
        .flatten()
        .filter_map(|name| mesh.size_and_stride(name));
    cuts.map(|(size, _)| size).product::<usize>() < mesh.device_count()
}

fn sum_array<O: Output>(
    engine: &Engine,
    job: &Job<O>,
    index: usize,
    array: &Array<'_>,
    held: &[(usize, Region)],
) -> Result<Vec<u32>> {
    let (lazy, size, failure) = (
        array.lazy_bytes()?,
        array.dtype().size_bytes(),
        &job.status.failure,
    );
    let footprint = Footprint::staging;
    let piece_bytes = job.allowance.piece_bytes(PAGE_BYTES, footprint)?;
    let mut shards = Vec::new();
    for (device, region) in held {
        let len_bytes = region.len() * size;
        let sums = BlockSums::new(Blocks {
            chunk_bytes: len_bytes,
            block_bytes: len_bytes,
        });
        shards.push((region, array.holding(*device, &lazy)?, sums));
    }
    engine.copy_pool.scope(|spawn| {
        for (region, holding, sums) in &shards {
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
    Ok(shards.iter().map(|(.., sums)| sums.to_vec()[0]).collect())
}

/// Names the first replica that is not like the first of its region. `sums` has those of each
/// process.
pub fn compare<'n>(sums: &[Sums], name: impl Fn(usize) -> &'n str) -> Result<()> {
    let mut firsts = HashMap::new();
    for (process, replica) in (0..)
        .zip(sums)
        .flat_map(|(p, own)| own.shards.iter().map(move |r| (p, r)))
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

//! Jobs of several processes and a bucket: each uploads its own files, and replicas read once.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use shardpoint::{
    Array, Checkpoint, CheckpointerBuilder, Keep, Process, Region, Run, State, Target, Targets,
};

use crate::support::*;

/// Settings whose requests can be told apart, by an access key for each process.
fn signed_as(
    cloud: &Cloud,
    settings: CheckpointerBuilder,
    process: &Process,
) -> CheckpointerBuilder {
    let mut environment = cloud.environment();
    environment.insert(
        "AWS_ACCESS_KEY_ID".to_owned(),
        format!("test-process{}", process.index()),
    );
    settings
        .environment(environment)
        .retry_timeout(std::time::Duration::ZERO)
}

fn mirrored(
    cloud: &Cloud,
) -> impl Fn(&Path, CheckpointerBuilder, &Process) -> Result<shardpoint::RunBuilder> + Sync {
    move |disk, settings, process| {
        let run = plain_run(disk, signed_as(cloud, settings, process), process)?;
        Ok(run
            .mirror(cloud.url("run"))
            .keep(Keep::last(2))
            .keep_local(Keep::last(1)))
    }
}

/// The writer of each data file that was uploaded, and the process that has uploaded it.
fn uploaders(requests: &[Message]) -> BTreeSet<(usize, usize)> {
    let pair = |request: &Message| {
        let writer = request
            .key()
            .split_once("/d/")?
            .1
            .split('-')
            .nth(1)?
            .parse()
            .ok()?;
        let uploader = request.authorization().split_once("process")?.1[..1]
            .parse()
            .ok()?;
        Some((writer, uploader))
    };
    requests
        .iter()
        .filter(|own| own.is_write())
        .filter_map(pair)
        .collect()
}

fn assert_mirror_has(cloud: &Cloud, steps: &[u64]) {
    let mirror = cloud.run("run").open().unwrap();
    assert_eq!(mirror.steps().unwrap(), steps);
    for &step in steps {
        assert_eq!(mirror.restore(step, seed_in).unwrap(), step);
    }
}

#[test]
fn each_process_uploads_its_own_files() {
    for is_per_host in [true, false] {
        let cloud = Cloud::s3();
        let requests = cloud.record();
        let cluster = Cluster::new();
        assert_all_ok(Arc::<Network>::default().run(3, |process, settings| {
            let disk = cluster.disk(if is_per_host && process.index() == 2 {
                'b'
            } else {
                'a'
            });
            let run = mirrored(&cloud)(&disk, settings, process)?;
            let run = if is_per_host { run.per_host() } else { run }.open()?;
            save_parts(&run, process, 1..=3)
        }));
        assert_eq!(uploaders(&requests.lock()), [(0, 0), (1, 1), (2, 2)].into());
        assert_mirror_has(&cloud, &[2, 3]);
        assert!(!cluster.disk('a').join("2").exists() && !cluster.disk('b').join("2").exists());
    }
}

#[test]
fn process_0_uploads_a_shared_directory_by_itself_if_the_others_may_not() {
    let cloud = Cloud::s3();
    cloud.refuse(403, |request| !request.authorization().contains("process0"));
    let cluster = Cluster::new();
    assert_all_ok(Arc::<Network>::default().run(2, |process, settings| {
        save_parts(
            &mirrored(&cloud)(&cluster.disk('a'), settings, process)?.open()?,
            process,
            [1, 2],
        )
    }));
    cloud.heal();
    assert_mirror_has(&cloud, &[1, 2]);
}

#[test]
fn steps_wait_on_the_hosts_for_the_mirror_and_a_restore_reads_none_of_its_data() {
    let cloud = Cloud::s3();
    let cluster = Cluster::new();
    cloud.refuse(503, Message::is_write);
    let results = cluster.try_job(&Arc::default(), "abc", mirrored(&cloud), |run, process| {
        (1..=3).try_for_each(|step| run.save(step, &part_of(step, process)).map(drop))?;
        assert_eq!(run.wait_until_finished().is_err(), process.index() == 0);
        assert_eq!(run.steps()?, [2, 3]);
        Ok(())
    });
    assert!(
        results[0]
            .as_ref()
            .is_err_and(|error| error.to_string().contains("the mirror"))
    );
    cloud.heal();
    cluster.wipe('a');
    let requests = cloud.record();
    assert_all_ok(
        cluster.try_job(&Arc::default(), "dbc", mirrored(&cloud), |run, _| {
            assert_eq!(resume(run)?, (3, 3));
            Ok(())
        }),
    );
    let reads_data = |own: &Message| {
        own.method() == "GET" && own.key().contains("/d/") && !own.key().ends_with("-tree")
    };
    assert!(!requests.lock().iter().any(reads_data));
    assert_mirror_has(&cloud, &[3]);
}

const ROWS: usize = 4099;
const COLUMNS: usize = 4100;

/// Restores each process's `region` of a large array, and returns the bytes that each has read.
fn restore_regions(
    cloud: &Cloud,
    network: &Arc<Network>,
    regions: &[Option<Region>],
) -> Vec<shardpoint::Result<u64>> {
    network.run(regions.len(), |process, settings| {
        let checkpointer = settings.environment(cloud.environment()).build()?;
        let run = Run::builder(cloud.url("run"))
            .checkpointer(checkpointer)
            .open()?;
        run.restore(1, |saved: &Checkpoint| {
            let Some(region) = &regions[process.index()] else {
                return Ok(0);
            };
            let mut values = vec![0_u32; region.len()];
            let mut small = [0_i64; 3];
            let mut targets = Targets::new();
            targets.insert(
                "w",
                Target::region(&mut values, [ROWS, COLUMNS], region.clone())?,
            )?;
            targets.insert("small", Target::new(&mut small, [3])?.allow_cast())?;
            let stats = saved.restore_into(&mut targets)?;
            let [rows, columns] = region.ranges() else {
                unreachable!()
            };
            for (row, own) in rows.clone().zip(values.chunks(columns.len())) {
                let first = (row * COLUMNS + columns.start) as u32;
                assert!(own.iter().copied().eq(first..first + columns.len() as u32));
            }
            assert_eq!(small, [1, 2, 3]);
            Ok(stats.bytes_read)
        })
    })
}

#[test]
fn replicas_read_each_byte_once() -> Result {
    let cloud = Cloud::s3();
    let values = count_up(ROWS * COLUMNS);
    let mut state = State::new();
    state.insert("w", Array::from_slice(&values, [ROWS, COLUMNS])?)?;
    state.insert("small", owned(vec![1_u8, 2, 3]))?;
    cloud.run("run").open()?.save(1, &state)?;
    let times_read = |network: &Arc<Network>, regions: &[Option<Region>]| {
        let all = restore_regions(&cloud, network, regions).into_iter();
        all.map(Result::unwrap).sum::<u64>() as f64 / size_of_val(&*values) as f64
    };
    let whole = Some(Region::whole([ROWS, COLUMNS]));
    let left = Some(Region::new([0..ROWS, 0..3000]));
    // One process wants nothing, and one has no replica.
    let mixed = [None, whole.clone(), left, whole.clone(), whole.clone()];
    assert!((2.0..2.05).contains(&times_read(&Arc::default(), &mixed)));

    let pair = [whole.clone(), whole];
    let network = Arc::<Network>::default();
    network.state().refuses_to_connect = true;
    assert!((2.0..2.01).contains(&times_read(&network, &pair)));

    let largest = cloud
        .keys_with("/d/")
        .into_iter()
        .max_by_key(|key| cloud.get(key).map(|own| own.len()));
    cloud.damage(&largest.unwrap());
    for result in restore_regions(&cloud, &Arc::default(), &pair) {
        assert_fails(result, ErrorKind::Damaged, "checksum mismatch");
    }
    Ok(())
}

//! Copies that are damaged or lost, and their repair.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, OnceLock};
use std::time::{Duration, Instant};

use super::*;

#[test]
fn a_damaged_copy_is_passed_over_and_replaced() {
    let cluster = Cluster::new();
    cluster.job("abc", |run, process| save_parts(run, process, [1]));
    let step = cluster.disk('a').join("1");
    let tree = files(&step)
        .into_iter()
        .find(|name| name.ends_with("-tree"))
        .unwrap();
    let others = ["zarr.json", "shardpoint-hosts.json", &tree].map(|name| step.join(name));
    for file in others.into_iter().chain([
        cluster.data_file('a', "1", 0),
        cluster.data_file('a', "1", 2),
    ]) {
        let intact = fs::read(&file).unwrap();
        flip_bit(&file, intact.len() / 2);
        cluster.job("abc", resumes_at(1));
        assert!(fs::read(&file).unwrap() == intact, "{file:?}");
    }
    for file in ["shardpoint-host/ledger.json", "shardpoint-run.json"] {
        fs::write(cluster.disk('a').join(file), "{").unwrap();
        cluster.job("abc", resumes_at(1));
    }
    for host in ['a', 'b'] {
        flip_bit(cluster.data_file(host, "1", 0), 1000);
    }
    cluster.job("abc", |run, _| {
        assert_fails(
            resume(run),
            ErrorKind::Damaged,
            "no host of this job has a whole copy",
        );
        Ok(())
    });
}

#[test]
fn a_copy_with_another_steps_bytes_is_passed_over_and_replaced() {
    let cluster = Cluster::new();
    cluster.job("abc", |run, process| save_parts(run, process, [1, 2]));
    let swapped = cluster.data_file('a', "2", 0);
    let original = fs::read(&swapped).unwrap();
    fs::copy(cluster.data_file('a', "1", 0), &swapped).unwrap();
    cluster.job("abc", resumes_at(2));
    let name = swapped.strip_prefix(cluster.disk('a')).unwrap();
    let copies = ['a', 'b', 'c'].map(|host| fs::read(cluster.disk(host).join(name)));
    assert!(Vec::from_iter(copies.iter().flatten()) == [&original; 2]);
}

#[test]
fn the_mirror_gets_the_good_copy_of_a_damaged_file() {
    let cluster = Cluster::new();
    let mirror = cluster.disk('m');
    cluster.job("ab", |run, process| save_parts(run, process, [1]));
    flip_bit(cluster.data_file('b', "1", 1), 1000);
    cluster.job_with(
        "ab",
        |run| run.mirror(&mirror),
        |run, process| save_parts(run, process, [2]),
    );
    Checkpoint::open(mirror.join("1")).unwrap().assert_whole();
}

#[test]
fn hosts_that_return_keep_the_last_copies_of_a_step_that_was_given_up() {
    let cluster = Cluster::new();
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(cluster.disk('m'));
    cluster.job_with("ab", mirrored, |run, process| {
        save_parts(run, process, 1..=3)
    });
    fs::remove_dir_all(cluster.disk('m').join("2")).unwrap();
    cluster.job_with("cd", mirrored, |run, process| save_parts(run, process, [4]));
    cluster.job_with("ab", mirrored, resumes_at(4));
    let kept = steps_on(&cluster, 'a');
    assert!(
        kept.len() == 1 && kept[0].starts_with("2.superseded-"),
        "{kept:?}"
    );
    assert_eq!(
        seed_in(&Checkpoint::open(cluster.disk('a').join(&kept[0])).unwrap()).unwrap(),
        2
    );
}

#[test]
fn a_repair_that_has_failed_is_tried_again_after_the_next_save() {
    let cluster = Cluster::new();
    cluster.job("ab", |run, process| save_parts(run, process, [1]));
    let original = cluster.data_file('b', "1", 0).with_extension("partial");
    let obstacle = (cluster.disk('c')).join(original.strip_prefix(cluster.disk('b')).unwrap());
    let meet = Barrier::new(2);
    cluster.job("bc", |run, process| {
        if meet.wait().is_leader() {
            fs::create_dir_all(&obstacle)?;
        }
        meet.wait();
        resume(run)?;
        assert_fails(
            run.wait_until_finished(),
            ErrorKind::Io,
            "cannot replace the copies",
        );
        if meet.wait().is_leader() {
            fs::remove_dir(&obstacle)?;
        }
        meet.wait();
        save_parts(run, process, [2])
    });
    assert_eq!(cluster.writers_on('c', "1"), [0, 1]);
}

#[test]
fn a_repair_is_not_upset_by_the_removal_of_frozen_arrays_that_no_step_got() {
    let cluster = Cluster::new();
    let state = |seed, process: &Process| {
        let mut state = part_of(1, process);
        state
            .insert("base", sharded(seed, process).frozen())
            .unwrap();
        state
    };
    cluster.job("abc", |run, process| {
        let options = SaveOptions::new().additional_work(|_| Err("it was cut short".into()));
        let saved = run.save_with(1, &state(1, process), options);
        assert_fails(saved, ErrorKind::Work, "cut short");
        Ok(())
    });
    cluster.wipe('a');
    // The repair's transfers are held back until the save has removed those arrays, if it does.
    let network = Arc::<Network>::default();
    let frozen = cluster.disk('b').join("shardpoint-frozen/1");
    let deadline = OnceLock::new();
    let holds_back = move |_| {
        if ARE_OPEN.load(Ordering::SeqCst) == 3 {
            let deadline = *deadline.get_or_init(|| Instant::now() + Duration::from_millis(500));
            while frozen.exists() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        false
    };
    static ARE_OPEN: AtomicUsize = AtomicUsize::new(0);
    network.send_fails.get_or_init(|| Box::new(holds_back));
    assert_all_ok(cluster.try_job(&network, "bcd", plain_run, |run, process| {
        ARE_OPEN.fetch_add(1, Ordering::SeqCst);
        Ok(run.save(1, &state(2, process)).map(drop)?)
    }));
    cluster.job("cd", resumes_at(1));
}

//! The copies that a save makes on other hosts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use shardpoint::{Array, Region, State};

use super::*;

#[test]
fn copies_go_to_other_zones_and_outlive_as_many_hosts() {
    let cluster = Cluster::new();
    let by_zone = |disk: &Path, settings, process: &Process| {
        Ok(plain_run(disk, settings, process)?.zone(format!("rack {}", process.index() / 2)))
    };
    assert_all_ok(
        cluster.try_job(&Arc::default(), "abcd", by_zone, |run, process| {
            save_parts(run, process, [1])
        }),
    );
    cluster.job_with("cdef", |run| run.peer_copies(2), resumes_at(1));
    let holders = |process| {
        "cdef"
            .chars()
            .filter(|&host| cluster.writers_on(host, "1").contains(&process))
            .count()
    };
    assert_eq!([0, 1, 2, 3].map(holders), [3; 4]);
    cluster.job("ef", resumes_at(1));
}

#[test]
fn a_failed_transfer_fails_the_save_and_leaves_nothing() {
    let cluster = Cluster::new();
    let network = Arc::<Network>::default();
    assert_all_ok(cluster.try_job(&network, "abc", plain_run, |run, process| {
        save_parts(run, process, [1])?;
        network.state().flips_a_bit |= process.index() == 0;
        assert_fails(
            run.save(2, &part_of(2, process)),
            ErrorKind::Io,
            "the transport has changed",
        );
        assert_eq!(run.steps()?, [1]);
        save_parts(run, process, [2])
    }));
    assert_eq!(
        ['a', 'b', 'c'].map(|host| steps_on(&cluster, host)),
        [["1", "2"]; 3]
    );

    let network = Arc::<Network>::default();
    network.state().dies_in_a_transfer = Some(1);
    let errors = cluster.try_job(&network, "abc", plain_run, |run, process| {
        Ok(run.save(3, &part_of(3, process)).unwrap_err())
    });
    for error in [&errors[0], &errors[2]].map(|own| own.as_ref().unwrap()) {
        assert_eq!(
            (error.kind(), error.process()),
            (ErrorKind::ProcessLost, Some(1)),
            "{error}"
        );
        assert!(
            error.to_string().contains("a transfer with it failed"),
            "{error}"
        );
    }
    cluster.job("ac", resumes_at(2));
}

/// An array of `len` elements for each process, which count up from its number.
fn own_array(process: &Process, len: usize) -> State<'static> {
    let start = process.index() * len;
    let values = Vec::from_iter(start as u64..(start + len) as u64);
    let part = (
        Region::new([start..start + len]),
        shardpoint::Buffer::from(values),
    );
    state_of(Array::from_regions([process.count() * len], [part]).unwrap())
}

fn counts_up(len: usize) -> impl Fn(&Checkpoint) -> Result {
    move |saved| {
        assert!(saved.values_of::<u64>("w")?.into_iter().eq(0..len as u64));
        Ok(())
    }
}

#[test]
fn data_files_are_copied_before_the_save_can_commit() {
    const LEN: usize = 1 << 20;
    let cluster = Cluster::new();
    let network = Arc::<Network>::default();
    assert_all_ok(cluster.try_job(&network, "ab", plain_run, |run, process| {
        let network = network.clone();
        let index = process.index();
        // The commit waits for this work, which waits for most of the other process's bytes.
        let options = SaveOptions::new().additional_work(move |_| {
            let deadline = Instant::now() + Duration::from_secs(60);
            while network
                .state()
                .received
                .get(&index)
                .is_none_or(|&own| own < 6 * LEN)
            {
                assert!(Instant::now() < deadline, "no copy has begun");
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        });
        Ok(run
            .save_in_background_with(1, &own_array(process, LEN), options)?
            .wait()
            .map(drop)?)
    }));
    cluster.wipe('a');
    cluster.job("b", |run, _| Ok(run.restore(1, counts_up(2 * LEN))?));
}

#[test]
fn a_state_below_at_or_above_the_budget_has_all_its_copies() {
    const BUDGET_BYTES: usize = 16 << 20;
    for len in [1000, BUDGET_BYTES / 8 - 20_000, BUDGET_BYTES / 5] {
        let cluster = Cluster::new();
        let configure = |disk: &Path, settings: CheckpointerBuilder, process: &Process| {
            Ok(plain_run(disk, settings.budget_bytes(BUDGET_BYTES), process)?.peer_copies(2))
        };
        assert_all_ok(
            cluster.try_job(&Arc::default(), "abbc", configure, |run, process| {
                Ok(run
                    .save_in_background(1, &own_array(process, len))?
                    .wait()
                    .map(drop)?)
            }),
        );
        for host in "abc".chars() {
            let saved = Checkpoint::open(cluster.disk(host).join("1")).unwrap();
            saved.assert_whole();
            counts_up(4 * len)(&saved).unwrap();
        }
    }
}

#[test]
fn a_failure_beside_the_copies_leaves_nothing_and_spares_the_next_save() {
    let cluster = Cluster::new();
    cluster.job("abb", |run, process| {
        let fails = process.index() == 2;
        let options = SaveOptions::new().additional_work(move |_| match fails {
            true => Err("the tokenizer is missing".into()),
            false => Ok(()),
        });
        let saved = run.save_with(1, &own_array(process, 1 << 20), options);
        assert_fails(saved, ErrorKind::Work, "the tokenizer is missing");
        save_parts(run, process, [2])
    });
    assert_eq!(['a', 'b'].map(|host| steps_on(&cluster, host)), [["2"]; 2]);
}

#[test]
fn a_host_that_fails_after_its_last_copy_keeps_what_the_leader_commits() {
    let cluster = Cluster::new();
    let network = Arc::<Network>::default();
    let has =
        |file: &Path, text: &str| fs::read_to_string(file).is_ok_and(|own| own.contains(text));
    let inventory = cluster.disk('b').join("1/shardpoint-hosts.json");
    let ledger = cluster.disk('a').join("shardpoint-host/ledger.json");
    // Once a host has the inventory, it sends only the message that ends the exchange.
    let fails = move |sender| {
        let is_last = sender == 1 && has(&inventory, "zarr.json");
        let deadline = Instant::now() + Duration::from_secs(60);
        while is_last && !has(&ledger, r#""1":"#) {
            assert!(Instant::now() < deadline, "the leader has not committed");
            std::thread::sleep(Duration::from_millis(1));
        }
        is_last
    };
    network.send_fails.get_or_init(|| Box::new(fails));
    assert_all_ok(cluster.try_job(&network, "abc", plain_run, |run, process| {
        let saved = run.save(1, &part_of(1, process));
        assert_fails(saved, ErrorKind::ProcessLost, "a transfer with it failed");
        Ok(())
    }));
    cluster.wipe('c');
    cluster.job("ab", resumes_at(1));
}

/// Cuts `victim` off once the job has sent this many `messages` in a save, and wipes its disk.
fn lose_a_host_in_a_save(victim: usize, messages: usize) {
    let cluster = Cluster::new();
    cluster.job("abc", |run, process| save_parts(run, process, [1]));
    let network = Arc::<Network>::default();
    let configure = |disk: &Path, settings: CheckpointerBuilder, process: &Process| {
        let settings = settings
            .liveness_timeout(Duration::from_secs(1))
            .arrival_timeout(Duration::from_secs(3));
        Ok(plain_run(disk, settings, process)?.keep(Keep::last(1)))
    };
    let is_acknowledged = AtomicBool::new(false);
    cluster.try_job(&network, "abc", configure, |run, process| {
        network.state().doomed.get_or_insert((victim, messages));
        run.save(2, &part_of(2, process))?;
        is_acknowledged.store(true, Ordering::SeqCst);
        Ok(())
    });
    let lost = char::from(b"abc"[victim]);
    cluster.wipe(lost);
    let least = 1 + u64::from(is_acknowledged.into_inner());
    cluster.job(&"abc".replace(lost, "d"), |run, _| {
        let (step, seed) = resume(run)?;
        assert!(
            step >= least && seed == step,
            "{victim} after {messages} messages: {step}"
        );
        Ok(())
    });
}

#[test]
fn a_host_may_be_lost_at_any_moment_of_a_save() {
    // The save and its prune take about 200 messages.
    std::thread::scope(|scope| {
        for moment in 0..12 {
            scope.spawn(move || lose_a_host_in_a_save(moment % 3, 18 * moment));
        }
    });
}

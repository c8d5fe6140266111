//! Runs with a directory on each host. `copies` has the transfers of a save, and `damage` the bad and
//! the lost copies.

mod copies;
mod damage;

use std::fs;
use std::path::Path;
use std::sync::{Arc, Barrier};

use shardpoint::{
    Checkpoint, CheckpointerBuilder, ErrorKind, Keep, Layout, Process, Run, SaveOptions,
};

use crate::support::*;

fn resumes_at(step: u64) -> impl Fn(&Run, &Process) -> Result + Sync {
    move |run, _| {
        assert_eq!(run.steps()?.last(), Some(&step));
        assert_eq!(resume(run)?, (step, step));
        Ok(())
    }
}

fn steps_on(cluster: &Cluster, host: char) -> Vec<String> {
    let mut names = names_in(cluster.disk(host));
    names.retain(|name| !name.starts_with("shardpoint-"));
    names
}

#[test]
fn each_host_has_its_own_files_and_its_neighbours() {
    let cluster = Cluster::new();
    let keep = |run: shardpoint::RunBuilder| run.keep(Keep::last(2));
    cluster.job_with("aabbc", keep, |run, process| {
        save_parts(run, process, 1..=4)
    });
    let writers = ['a', 'b', 'c'].map(|host| cluster.writers_on(host, "4"));
    assert_eq!(writers, [vec![0, 1, 4], vec![0, 1, 2, 3], vec![2, 3, 4]]);
    assert_eq!(
        ['a', 'b', 'c'].map(|host| steps_on(&cluster, host)),
        [["3", "4"]; 3]
    );

    let alone = Checkpoint::open(cluster.disk('a').join("4")).unwrap();
    assert_fails(alone.read_all(), ErrorKind::Damaged, "only one host's part");
    let without_hosts = Run::builder(cluster.disk('a'))
        .keep(Keep::last(1))
        .open()
        .unwrap();
    assert_fails(without_hosts.prune(), ErrorKind::Misuse, "per_host");
    let saved = without_hosts.save(5, &part_of(5, &Process::alone()));
    assert_fails(saved, ErrorKind::Misuse, "per_host");
    assert_eq!(without_hosts.steps().unwrap(), [3, 4]);
}

#[test]
fn hosts_may_be_new_fewer_more_or_in_another_order() {
    let cluster = Cluster::new();
    cluster.job("abc", |run, process| save_parts(run, process, [1, 2]));
    // Each job replaces the lost copies, so no save is needed before the next loss.
    for (lost, hosts) in [
        ('a', "dbc"),
        ('b', "ccd"),
        ('c', "efdg"),
        ('d', "gfe"),
        ('e', "fg"),
        ('f', "g"),
    ] {
        cluster.wipe(lost);
        cluster.job(hosts, resumes_at(2));
    }
    cluster.job("hg", |run, process| {
        assert_eq!(run.restore(1, seed_in)?, 1);
        save_parts(run, process, [3])
    });
    cluster.job("h", resumes_at(3));
}

#[test]
fn every_layout_and_compression_is_spread_with_its_other_files() {
    let layouts = [Layout::Zarr, Layout::Orbax].map(|own| (own, COMPRESSIONS[0]));
    for (layout, compression) in layouts
        .into_iter()
        .chain([(Layout::Packed, COMPRESSIONS[1])])
    {
        let cluster = Cluster::new();
        let mirror = cluster.disk('m');
        let configure = |disk: &Path, settings: CheckpointerBuilder, process: &Process| {
            let settings = settings.layout(layout).compression(compression);
            Ok(plain_run(disk, settings, process)?.mirror(&mirror))
        };
        assert_all_ok(
            cluster.try_job(&Arc::default(), "abc", configure, |run, process| {
                let mut state = part_of(1, process);
                state.set_process_metadata("seed", process.index())?;
                let name = format!("notes/{}", process.index());
                let options = SaveOptions::new().additional_work(move |work| {
                    fs::create_dir_all(work.dir()?.join("notes"))?;
                    Ok(fs::write(work.dir()?.join(&name), &name)?)
                });
                Ok(run.save_with(1, &state, options).map(drop)?)
            }),
        );
        cluster.wipe('a');
        let check = |saved: &Checkpoint| {
            for process in 0..3 {
                assert_eq!(
                    saved.process_metadata(process)?.get::<usize>("seed")?,
                    process
                );
                assert_eq!(saved.blob(&format!("notes/{process}"))?.len(), 7);
            }
            saved.assert_whole();
            seed_in(saved)
        };
        cluster.job("dcb", |run, _| Ok(run.restore(1, check).map(drop)?));
        check(&Checkpoint::open(mirror.join("1")).unwrap()).unwrap();
    }
}

#[test]
fn a_step_that_cannot_be_put_together_names_its_hosts() {
    let cluster = Cluster::new();
    let mirror = cluster.disk('m');
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(&mirror);
    cluster.job_with("abcd", mirrored, |run, process| {
        save_parts(run, process, [1, 2])
    });
    cluster.wipe('b');
    cluster.wipe('c');
    // The mirror supplies only what no host has.
    fs::remove_file(cluster.data_file('m', "2", 0)).unwrap();
    cluster.job_with("ad", mirrored, |run, process| {
        assert_eq!(resume(run)?, (2, 2));
        run.wait_until_finished().or_else(|error| {
            assert!(
                process.index() == 0 && error.kind() == ErrorKind::Damaged,
                "{error}"
            );
            Ok(())
        })
    });
    fs::remove_dir_all(mirror.join("2")).unwrap();
    cluster.job_with("ad", mirrored, |run, process| {
        let error = assert_fails(
            resume(run),
            ErrorKind::Damaged,
            "the mirror has none either",
        );
        let message = error.to_string();
        let (_, hosts) = message.split_once("written by").unwrap();
        assert!(
            hosts.contains("(process 1)\" and copied to") && hosts.contains("(process 2)"),
            "{message}"
        );
        let resumed = run.restore_latest_intact(seed_in)?.unwrap();
        assert_eq!((resumed.step, resumed.damaged.len()), (1, 1));
        assert_eq!(run.rewind(1)?, [2]);
        save_parts(run, process, [2])
    });
    cluster.job("d", resumes_at(2));
}

#[test]
fn new_hosts_hear_from_the_mirror_of_a_step_that_it_never_got() {
    let cluster = Cluster::new();
    let mirror = cluster.disk('m');
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(&mirror);
    cluster.job_with("ab", mirrored, |run, process| {
        save_parts(run, process, [1, 2])
    });
    cluster.job_with("cd", mirrored, resumes_at(2));
    fs::remove_dir_all(mirror.join("2")).unwrap();
    cluster.job_with("ef", mirrored, |run, process| {
        assert_fails(
            resume(run),
            ErrorKind::Damaged,
            "step 2, which was acknowledged",
        );
        assert_eq!(run.restore_latest_intact(seed_in)?.unwrap().step, 1);
        run.rewind(1)?;
        Ok(run.save(2, &part_of(20, process)).map(drop)?)
    });
    // The first hosts come back with their own step 2, which the run has gone on without.
    cluster.job_with("ab", mirrored, |run, _| {
        assert_eq!(resume(run)?, (2, 20));
        Ok(())
    });
}

#[test]
fn hosts_that_are_all_new_keep_nothing_of_the_mirrors_steps() {
    let cluster = Cluster::new();
    let mirror = cluster.disk('m');
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(&mirror);
    cluster.job_with("ab", mirrored, |run, process| save_parts(run, process, [1]));
    cluster.job_with("cd", mirrored, |run, process| {
        resumes_at(1)(run, process)?;
        save_parts(run, process, [2])
    });
    assert_eq!(['c', 'd'].map(|host| steps_on(&cluster, host)), [["2"]; 2]);
}

#[test]
fn a_job_that_finds_its_mirror_empty_says_so() {
    capture_log(log::LevelFilter::Warn);
    let cluster = Cluster::new();
    let mirror = cluster.disk('m');
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(&mirror);
    cluster.job_with("ab", mirrored, |run, process| save_parts(run, process, [1]));
    cluster.wipe('m');
    cluster.job_with("ab", mirrored, resumes_at(1));
    assert!(is_logged(&format!(
        "had the mirror {mirror:?}, but this job finds nothing"
    )));
    assert_eq!(
        seed_in(&Checkpoint::open(mirror.join("1")).unwrap()).unwrap(),
        1
    );
}

#[test]
fn an_old_disk_brings_back_neither_rewound_nor_pruned_steps() {
    let cluster = Cluster::new();
    cluster.job("abc", |run, process| save_parts(run, process, [1, 2, 3]));
    cluster.job_with(
        "bc",
        |run| run.keep(Keep::last(1)),
        |run, process| {
            assert_eq!(run.rewind(1)?, [2, 3]);
            Ok(run.save(2, &part_of(20, process)).map(drop)?)
        },
    );
    cluster.job("ab", |run, _| {
        assert_eq!((run.steps()?, resume(run)?), (vec![2], (2, 20)));
        Ok(())
    });

    // Two jobs go on from the same step, on hosts apart. The later one's steps count.
    cluster.job("a", |run, process| save_parts(run, process, [3]));
    cluster.job("c", |run, process| save_parts(run, process, [4]));
    cluster.job("c", |run, process| save_parts(run, process, [5]));
    cluster.job("ac", resumes_at(5));
    assert!(
        steps_on(&cluster, 'a')
            .iter()
            .any(|name| name.starts_with("3.superseded-"))
    );
}

#[test]
fn frozen_arrays_are_stored_once_and_get_their_copies_again() {
    let cluster = Cluster::new();
    let save = |step| {
        move |run: &Run, process: &Process| {
            let mut state = part_of(step, process);
            state.insert("base", sharded(7, process).frozen())?;
            Ok(run.save(step, &state).map(drop)?)
        }
    };
    let keep = |run: shardpoint::RunBuilder| run.keep(Keep::last(1)).mirror(cluster.disk('m'));
    for (step, hosts) in [(1, "abc"), (2, "dbc"), (3, "dbe"), (4, "de"), (5, "e")] {
        cluster.job_with(hosts, keep, save(step));
    }
    for host in ['e', 'm'] {
        assert_eq!(
            names_in(cluster.disk(host).join("shardpoint-frozen")),
            ["1"]
        );
    }
    cluster.job("fe", resumes_at(5));
    Checkpoint::open(cluster.disk('m').join("5"))
        .unwrap()
        .assert_whole();
    cluster.job_with("fe", keep, |run, process| save_parts(run, process, [6]));
    for host in ['e', 'f', 'm'] {
        assert_eq!(
            names_in(cluster.disk(host).join("shardpoint-frozen")),
            [""; 0]
        );
    }
}

#[test]
fn a_later_job_on_any_of_its_hosts_stops_an_earlier_one() {
    let cluster = Cluster::new();
    let meet = Barrier::new(2);
    cluster.job("ab", |run, process| {
        save_parts(run, process, [1])?;
        for (step, saves) in [(2, false), (3, true)] {
            if meet.wait().is_leader() {
                cluster.job("cb", |run, process| {
                    resume(run)?;
                    save_parts(run, process, Some(10).filter(|_| saves))
                });
            }
            meet.wait();
            match (run.save(step, &part_of(step, process)), saves) {
                (saved, true) => drop(assert_fails(saved, ErrorKind::Occupied, "another job")),
                (saved, false) => _ = saved?,
            }
            run.wait_until_finished()?;
        }
        Ok(())
    });
    cluster.job("abc", resumes_at(10));
}

#[test]
fn wrong_settings_and_directories_are_refused() {
    let cluster = Cluster::new();
    let open = |hosts| {
        let mut results = cluster.try_job(&Arc::default(), hosts, plain_run, |_, _| Ok(()));
        results
            .remove(0)
            .map_err(|error| *error.downcast().unwrap())
    };
    cluster.job("a", |run, process| save_parts(run, process, [1]));
    cluster.job("b", |run, process| save_parts(run, process, [1]));
    assert_fails(open("ab"), ErrorKind::Occupied, "holds another run");
    fs::remove_file(cluster.disk('b').join("shardpoint-host/ledger.json")).unwrap();
    assert_fails(open("bc"), ErrorKind::Damaged, "no other host has a ledger");
    let shared = Run::open(cluster.disk('s')).unwrap();
    shared.save(1, &part_of(1, &Process::alone())).unwrap();
    assert_fails(
        open("cs"),
        ErrorKind::InvalidInput,
        "give it as the `mirror`",
    );
    cluster.job_with("cd", |run| run.mirror(cluster.disk('s')), resumes_at(1));

    let run = || Run::builder(cluster.disk('e'));
    assert_fails(
        run().peer_copies(2).open(),
        ErrorKind::InvalidInput,
        "`per_host`",
    );
    let of_two = || in_layout(Layout::Packed).process(Process::new(0, 2, "").unwrap());
    let forgetful = Run::builder(cluster.disk('a')).checkpointer(of_two().build().unwrap());
    assert_fails(forgetful.open(), ErrorKind::InvalidInput, "with `per_host`");
    let without_transport = run()
        .checkpointer(of_two().build().unwrap())
        .per_host()
        .open();
    assert_fails(without_transport, ErrorKind::InvalidInput, "a transport");
    let network = Arc::<Network>::default();
    network.state().refuses_to_connect = true;
    for result in cluster.try_job(&network, "fg", plain_run, |_, _| Ok(())) {
        assert!(
            result
                .unwrap_err()
                .to_string()
                .contains("there is no route")
        );
    }
}

/// The sample has what is left of the hosts `a`, `b` and `c` without the first. Its mirror `m` has
/// heard of step 2, but holds only step 1.
#[test]
fn the_hosts_of_format_1_resume() {
    let cluster = Cluster::new();
    for host in ['b', 'c', 'm'] {
        let sample = fixture(&format!("format-1/hosts/{host}"));
        copy_tree(Path::new(&sample), &cluster.disk(host));
    }
    let mirrored = |run: shardpoint::RunBuilder| run.mirror(cluster.disk('m'));
    let read = |saved: &Checkpoint| Ok(saved.values_of::<u32>("w")?);
    cluster.job_with("de", mirrored, |run, _| {
        assert_eq!(run.restore(1, read)?, [1, 2, 3, 4, 5, 6]);
        assert_fails(run.restore(2, read), ErrorKind::Damaged, "acknowledged");
        Ok(())
    });
    cluster.job("cfb", |run, _| {
        assert_eq!(run.restore(2, read)?, [2, 3, 4, 5, 6, 7]);
        Ok(())
    });
}

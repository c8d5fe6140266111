//! Chooses the hosts that get the copies of each file. It reads and writes nothing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How many hosts get a file that every host keeps from each of its holders, in one wave.
const FAN_OUT: usize = 8;

/// The processes of a job that see the same directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    /// The id of its directory.
    pub id: String,
    /// The name of its machine.
    pub name: String,
    pub zone: Option<String>,
    /// The numbers of its processes. The first is its *keeper*, which looks after the directory.
    pub processes: Vec<usize>,
}

impl Host {
    /// One of its processes. Consecutive turns go to different ones.
    pub fn process(&self, turn: usize) -> usize {
        self.processes[turn % self.processes.len()]
    }
}

/// A file, and the positions of the hosts that have it.
pub struct Held {
    pub holders: Vec<usize>,
    pub is_for_every_host: bool,
}

/// One copy to make, by the positions of the file and the two hosts.
#[derive(Clone, Copy)]
pub struct PlannedCopy {
    pub file: usize,
    pub from: usize,
    pub to: usize,
}

/// Plans the copies that give each file `peer_copies` more holders than one, or all hosts. Each
/// wave of copies needs only what the earlier waves have made. A file with no holder gets none.
pub fn plan(hosts: &[Host], peer_copies: usize, files: &[Held]) -> Vec<Vec<PlannedCopy>> {
    let mut waves = vec![Vec::new()];
    let mut shares = BTreeMap::<&[usize], Vec<usize>>::new();
    for (file, held) in files.iter().enumerate() {
        match (held.holders.is_empty(), held.is_for_every_host) {
            (true, _) => {}
            (false, true) => spread(file, &held.holders, hosts.len(), &mut waves),
            (false, false) => shares.entry(&held.holders).or_default().push(file),
        }
    }
    let holders = Vec::from_iter(shares.keys().copied());
    let chosen = choose_peers(hosts, peer_copies, &holders);
    for ((holders, files), peers) in shares.into_iter().zip(chosen) {
        for (turn, to) in peers.into_iter().enumerate() {
            let from = holders[turn % holders.len()];
            waves[0].extend(files.iter().map(|&file| PlannedCopy { file, from, to }));
        }
    }
    waves
}

/// For each host, the hosts that get the copies of the files that it writes.
pub fn peers_of_each(hosts: &[Host], peer_copies: usize) -> Vec<Vec<usize>> {
    let positions = Vec::from_iter(0..hosts.len());
    choose_peers(hosts, peer_copies, &Vec::from_iter(positions.chunks(1)))
}

/// Plans the copies of a file that every host keeps. Each wave multiplies its holders, so that no
/// host sends it to all the others.
fn spread(file: usize, holders: &[usize], host_count: usize, waves: &mut Vec<Vec<PlannedCopy>>) {
    let mut holders = holders.to_vec();
    let mut has_it = vec![false; host_count];
    holders.iter().for_each(|&host| has_it[host] = true);
    let mut lacking = (0..host_count).filter(|&host| !has_it[host]).peekable();
    for wave in 0.. {
        if lacking.peek().is_none() {
            return;
        }
        waves.resize_with(waves.len().max(wave + 1), Vec::new);
        let senders = holders.len();
        for (turn, to) in lacking.by_ref().take(FAN_OUT * senders).enumerate() {
            let from = holders[turn % senders];
            waves[wave].push(PlannedCopy { file, from, to });
            holders.push(to);
        }
    }
}

/// Chooses further hosts for each *share*, which is the files that have the same holders.
///
/// A host in another zone comes first, then one on another machine, and then one with few shares.
/// Among equals it is the next in the job's order, so that alike hosts form a ring.
fn choose_peers(hosts: &[Host], peer_copies: usize, shares: &[&[usize]]) -> Vec<Vec<usize>> {
    let wanted = peer_copies.saturating_add(1).min(hosts.len());
    let mut share_counts = vec![0_usize; hosts.len()];
    (shares.iter().copied().flatten()).for_each(|&host| share_counts[host] += 1);
    let mut all_holders = Vec::from_iter(shares.iter().map(|holders| holders.to_vec()));
    for count in 1..wanted {
        for holders in all_holders.iter_mut().filter(|own| own.len() == count) {
            let cost = |&host: &usize| {
                let Host { zone, name, .. } = &hosts[host];
                let others = || holders.iter().map(|&other| &hosts[other]);
                let in_zone = others().filter(|other| zone.is_some() && other.zone == *zone);
                let on_machine = others().filter(|other| other.name == *name);
                let distance = (host + hosts.len() - holders[0]) % hosts.len();
                (
                    in_zone.count(),
                    on_machine.count(),
                    share_counts[host],
                    distance,
                )
            };
            let candidates = (0..hosts.len()).filter(|host| !holders.contains(host));
            let peer = candidates.min_by_key(cost).expect("there are enough hosts");
            share_counts[peer] += 1;
            holders.push(peer);
        }
    }
    let new = |(mut all, old): (Vec<usize>, &&[usize])| all.split_off(old.len());
    all_holders.into_iter().zip(shares).map(new).collect()
}

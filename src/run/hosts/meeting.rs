//! Opens a run that has a directory on each host.
//!
//! The processes find out which of them see the same directory. The job then takes the latest ledger
//! that any host or the mirror has, and every host adopts it and gets the skeleton of each step. So
//! any process can list the steps by itself, and process 0 can be on any host.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::job::Hosts;
use super::placement::{self, Host};
use crate::checkpointer::Checkpointer;
use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorDetails, ErrorKind, Result};
use crate::run::directory::ledger::{Announcement, Version};
use crate::run::directory::{Directory, parse_step};
use crate::run::rounds::RoundQueue;
use crate::store::{Access, dirs, ids};

/// The start of the name of the file by which a process shows the others that it is here.
const PRESENCE_PREFIX: &str = "here-";

/// The settings of a run that concern its hosts.
#[derive(Clone, Debug)]
pub struct HostSettings {
    pub peer_copies: usize,
    pub zone: Option<String>,
}

/// What a run's mirror knows that its hosts may not.
#[derive(Default)]
pub struct MirrorState {
    /// The highest generation that it has heard of.
    pub generation: u64,
    /// The last announcement of the job that holds the mirror, if that has a directory on each host.
    pub announcement: Option<Announcement>,
    pub steps: Vec<u64>,
}

/// Asks the mirror. The argument says whether the job cannot go on without an answer.
pub type AskMirror<'a> = &'a dyn Fn(bool) -> Result<MirrorState>;

/// What each process reports when the job opens the run.
#[derive(Serialize, Deserialize)]
struct Arrival {
    /// A random id of the process.
    id: String,
    /// The ids of the processes whose files it sees in its directory.
    neighbours: Vec<String>,
    machine: String,
    zone: Option<String>,
    peer_copies: usize,
    /// What its directory has, unless that is new.
    directory: Option<DirectoryState>,
    /// Why its ledger cannot be read.
    damage: Option<ErrorDetails>,
}

#[derive(Serialize, Deserialize)]
struct DirectoryState {
    id: String,
    highest_generation: u64,
    version: Version,
    /// The id of the run, if its ledger has ever been changed.
    run: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    hosts: Vec<Host>,
    generation: u64,
    /// The process that is to send its ledger, which is the latest among the hosts.
    sender: usize,
}

/// Makes a file in the directory, and looks which other processes have.
fn arrive(
    directory: &Directory,
    settings: &HostSettings,
    collective: &Collective,
) -> Result<Arrival> {
    let is_new = matches!(directory.host_record(), Ok(None));
    let place = directory.host_dir();
    let was_per_host = place.store.list(&place.path).is_ok();
    if is_new && !was_per_host && !directory.steps()?.is_empty() {
        return Err(Error::invalid(
            "the directory has the steps of a run that all hosts share; give it as the `mirror`, \
             and give each host a new directory",
        ));
    }
    let id = ids::random()?;
    let name = format!("{PRESENCE_PREFIX}{id}");
    let cannot_write = |cause| Error::io_at("write in", directory.path(), cause);
    dirs::create_below(&*place.store, Path::new("/"), &place.path).map_err(cannot_write)?;
    place.create(&name, Access::Any)?;
    let look = || {
        collective.barrier()?;
        place.store.refresh(&place.path);
        let entries = place.store.list(&place.path).map_err(cannot_write)?;
        collective.barrier().map(|()| entries)
    };
    let entries = look();
    place
        .store
        .remove_file(&place.path.join(name))
        .map_err(cannot_write)?;
    let names = entries?
        .into_iter()
        .filter_map(|entry| entry.name.into_string().ok());
    let (state, damage) = match state_of(directory) {
        Err(error) if error.kind() == ErrorKind::Damaged => (None, Some(error.to_details())),
        state => (state?, None),
    };
    Ok(Arrival {
        id,
        neighbours: names
            .filter_map(|name| Some(name.strip_prefix(PRESENCE_PREFIX)?.to_owned()))
            .collect(),
        machine: rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned(),
        zone: settings.zone.clone(),
        peer_copies: settings.peer_copies,
        directory: state,
        damage,
    })
}

fn state_of(directory: &Directory) -> Result<Option<DirectoryState>> {
    let Some(record) = directory.host_record()? else {
        return match directory.numbered()?.is_empty() {
            true => Ok(None),
            false => Err(Error::damaged(
                "the directory has steps, but its ledger is missing",
            )),
        };
    };
    let version = record.ledger.version;
    Ok(Some(DirectoryState {
        id: record.id,
        highest_generation: record.highest_generation,
        version,
        run: directory.id()?.filter(|_| version.generation > 0),
    }))
}

/// Groups the processes by the directory that they see.
fn find_hosts(arrivals: &[Arrival]) -> Result<Vec<Host>> {
    let numbers = HashMap::<_, _>::from_iter((0..).zip(arrivals).map(|(n, own)| (&own.id, n)));
    let mut groups = BTreeMap::<usize, Vec<usize>>::new();
    for (process, arrival) in arrivals.iter().enumerate() {
        let neighbours = arrival.neighbours.iter().filter_map(|id| numbers.get(id));
        let keeper = neighbours.copied().min().unwrap_or(process);
        if arrival.peer_copies != arrivals[0].peer_copies {
            let message = "it has another `peer_copies` than process 0";
            return Err(Error::new(ErrorKind::Mismatch, message).with_process(process));
        }
        if keeper != process && !groups.contains_key(&keeper) {
            let message = format!("it sees the directory of process {keeper}, which sees another");
            return Err(Error::new(ErrorKind::Mismatch, message).with_process(process));
        }
        groups.entry(keeper).or_default().push(process);
    }
    let describe = |(keeper, processes): (usize, _)| {
        let own = &arrivals[keeper];
        Host {
            id: own
                .directory
                .as_ref()
                .map_or(&own.id, |state| &state.id)
                .clone(),
            name: own.machine.clone(),
            zone: own.zone.clone(),
            processes,
        }
    };
    Ok(groups.into_iter().map(describe).collect())
}

/// Says so if the job's hosts cannot keep as many copies apart as it asks for.
fn warn_of_few_hosts(hosts: &[Host], peer_copies: usize) {
    let machines = BTreeSet::from_iter(hosts.iter().map(|host| &host.name)).len();
    if machines <= peer_copies {
        log::warn!(
            "`peer_copies` is {peer_copies}, but the job's directories are on only {machines} of the \
             {} machines that this takes, so only a mirror can keep a step from being lost with them",
            peer_copies.saturating_add(1)
        );
    }
}

/// Finds the hosts, the job's generation and the latest ledger. It also asks the mirror.
fn welcome(arrivals: Vec<Arrival>, ask_mirror: AskMirror<'_>) -> Result<(Welcome, MirrorState)> {
    let hosts = find_hosts(&arrivals)?;
    warn_of_few_hosts(&hosts, arrivals[0].peer_copies);
    let states = || {
        (0..)
            .zip(&arrivals)
            .filter_map(|(n, own)| Some((n, own.directory.as_ref()?)))
    };
    let latest = states()
        .filter(|own| own.1.run.is_some())
        .max_by_key(|own| own.1.version);
    if let Some((sender, latest)) = latest
        && let Some((other, _)) =
            states().find(|own| own.1.run.is_some() && own.1.run != latest.run)
    {
        let message = format!(
            "its directory holds another run than that of process {sender}; remove one of the two"
        );
        return Err(Error::new(ErrorKind::Occupied, message).with_process(other));
    }
    for (process, arrival) in arrivals.iter().enumerate() {
        if let Some(damage) = arrival.damage.clone() {
            let error = Error::from_details(damage).with_process(process);
            match latest {
                Some(_) => log::error!("another host's ledger takes the place of this: {error}"),
                None => return Err(error.advise("no other host has a ledger")),
            }
        }
    }
    let mirror = ask_mirror(latest.is_none())?;
    let highest = states().map(|own| own.1.highest_generation).max();
    let welcome = Welcome {
        hosts,
        generation: highest.unwrap_or(0).max(mirror.generation) + 1,
        sender: latest.map_or(0, |own| own.0),
    };
    Ok((welcome, mirror))
}

/// Chooses between the hosts' latest announcement and the mirror's.
fn latest(of_hosts: Announcement, mirror: &mut MirrorState) -> Announcement {
    let id = |own: &Announcement| own.marker.as_ref().map(|marker| marker.id.clone());
    let is_new = of_hosts.ledger.version.generation == 0;
    match (mirror.announcement.take(), mirror.steps.last()) {
        (Some(own), _)
            if (is_new || id(&own) == id(&of_hosts))
                && own.ledger.version > of_hosts.ledger.version =>
        {
            own
        }
        (None, Some(newest)) if is_new => {
            log::warn!(
                "no host of this job has been in the run, so it goes on from the mirror's step \
                 {newest}; other hosts may hold later steps"
            );
            of_hosts
        }
        (None, None) => {
            let recorded = of_hosts.marker.as_ref().and_then(|own| own.mirror.as_ref());
            if let Some(recorded) = recorded.filter(|_| !of_hosts.ledger.checkpoints.is_empty()) {
                log::warn!(
                    "the run had the mirror {:?}, but this job finds nothing in a mirror; other \
                     hosts may have gone on to later steps there",
                    recorded.path
                );
            }
            of_hosts
        }
        _ => of_hosts,
    }
}

impl Hosts {
    /// Meets the job's other processes, and brings every host's directory up to date.
    pub fn open(
        checkpointer: &Checkpointer,
        directory: Directory,
        settings: &HostSettings,
        ask_mirror: AskMirror<'_>,
    ) -> Result<Arc<Self>> {
        let group = &checkpointer.group;
        let place = directory.child("run").alike_on_all_hosts();
        let call = "Run(per_host)".to_owned();
        Collective::run(group, &place, call, |collective| {
            let mut mirror = MirrorState::default();
            let arrival = arrive(&directory, settings, collective)?;
            let Welcome {
                hosts,
                generation,
                sender,
            } = collective.decide(arrival, |arrivals| {
                let decision;
                (decision, mirror) = welcome(arrivals, ask_mirror)?;
                Ok(decision)
            })?;
            let is_own = |host: &Host| host.processes.contains(&collective.process());
            let upkeep = directory.child("upkeep").alike_on_all_hosts();
            let hosts = Self {
                own: hosts
                    .iter()
                    .position(is_own)
                    .expect("every process has a host"),
                link: checkpointer.link.clone().filter(|_| hosts.len() > 1),
                peers_of_each: placement::peers_of_each(&hosts, settings.peer_copies),
                all: hosts,
                directory,
                runtime: checkpointer.runtime.clone(),
                group: group.clone(),
                peer_copies: settings.peer_copies,
                damaged: Mutex::default(),
                is_repair_unfinished: Default::default(),
                upkeep: RoundQueue::new(group.clone(), upkeep, Arc::default()),
            };
            if let Some(link) = &hosts.link {
                link.connect(collective)??;
            }
            let directory = &hosts.directory;
            hosts.as_keeper(|| directory.note_generation(generation, &hosts.all[hosts.own].id))?;
            if collective.is_leader() {
                directory.lead(generation);
            }
            let is_sender = sender == collective.process();
            let own = is_sender.then(|| directory.announcement());
            let announcement = collective.decide(own.transpose()?, |mut all| {
                Ok(latest(
                    all.swap_remove(sender).unwrap_or_default(),
                    &mut mirror,
                ))
            })?;
            hosts.catch_up(collective, announcement, &mirror.steps)?;
            Ok(Arc::new(hosts))
        })
    }

    /// Has every host adopt the `announcement`, with the skeletons of its checkpoints.
    ///
    /// A step of which no host has anything stays listed, so that a restore fails and says why. It
    /// is dropped only if the mirror has that step or a later one.
    fn catch_up(
        &self,
        collective: &Collective,
        mut announcement: Announcement,
        mirrored: &[u64],
    ) -> Result<()> {
        self.as_keeper(|| self.directory.adopt(&announcement))?;
        let entries = Vec::from_iter(announcement.ledger.checkpoints.clone());
        let found = self.share_skeletons(collective, &entries)?;
        // Only the leader knows the mirror's steps. It says what is dropped, and whose files stay.
        let dropped: Vec<(String, bool)> = collective.decide((), |_| {
            let lost = entries.into_iter().zip(found).filter(|(_, found)| !found);
            let is_dropped = |key: &String| match parse_step(key) {
                Some(step) if mirrored.contains(&step) => true,
                Some(step) if Some(&step) < mirrored.last() => {
                    log::warn!("step {step} is lost: neither a host nor the mirror has it");
                    true
                }
                step => step.is_none(),
            };
            let dropped = Vec::from_iter(lost.map(|((key, _), _)| key).filter(is_dropped));
            // A host that returns may have the last copy of what is lost, and must not delete that.
            let is_lost =
                |key: &String| parse_step(key).is_some_and(|own| !mirrored.contains(&own));
            let has_lost_steps = dropped.iter().any(is_lost);
            let keeps_files =
                |key: &String| parse_step(key).map_or(has_lost_steps, |_| is_lost(key));
            Ok(Vec::from_iter(
                dropped.iter().map(|key| (key.clone(), keeps_files(key))),
            ))
        })?;
        if !dropped.is_empty() {
            for (key, keeps_files) in &dropped {
                announcement.ledger.remove(key, *keeps_files);
            }
            self.as_keeper(|| self.directory.adopt(&announcement))?;
        }
        collective.barrier()
    }
}

//! Copies the data files of a save to the peers while they are still being written.
//!
//! Each process follows a few processes on other hosts. It asks them how far their files have come,
//! and reads each piece as soon as they begin to write it. All this happens in one exchange, which a
//! thread keeps open until the save commits or fails, and which the commit's other copies use too.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::copies::{Checked, PARTIAL_SUFFIX, SyncsEarly, dirs_up_to, sync_dirs};
use super::job::{Hosts, read_range};
use crate::cluster::collective::Collective;
use crate::cluster::exchange::{self, Peers};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::PAGE_BYTES;
use crate::runtime::failure::{FailureSlot, catch_panic};
use crate::runtime::memory::Footprint;
use crate::store::copy::{self, ListedFile};
use crate::store::growing::{FileState, GrowingFiles, Progress};
use crate::store::{Access, Location, Writer, dirs, if_exists};

/// The name under which a process tells the state of a file, whose number is the offset. Neither
/// this nor the prefix of its growing files can begin a path in the run.
const STATE_NAME: &str = "/state";
const GROWING_PREFIX: &str = "/growing/";
const STATE_BYTES: usize = 256;
/// How many threads copy pieces. Half of them can keep the link busy while the others wait for the disk.
const COPYING_THREADS: usize = 16;
/// The pause between two questions doubles for as long as nothing new is written.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

/// The two places of a save on this host. Its keeper moves it from one to the other at some time.
#[derive(Clone)]
pub struct SavePlaces {
    pub attempt: Location,
    pub target: Location,
}

impl SavePlaces {
    fn in_either<T>(&self, mut work: impl FnMut(&Location) -> Result<T>) -> Result<T> {
        let has_moved = || {
            matches!(
                if_exists(self.attempt.store.list(&self.attempt.path)),
                Ok(None)
            )
        };
        match work(&self.attempt) {
            Err(_) if has_moved() => work(&self.target),
            outcome => outcome,
        }
    }
}

/// One process's open exchange. To drop it before it is finished fails the save.
pub struct Streams {
    pub peers: Arc<Peers>,
    streamed: Receiver<Result<Checked>>,
    finish: Option<Sender<()>>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Streams {
    /// Opens the exchange together with the other processes. Its copies go on in the background.
    pub fn start(
        hosts: Arc<Hosts>,
        collective: Collective,
        places: SavePlaces,
        growing: Arc<GrowingFiles>,
    ) -> Result<Self> {
        let (send_peers, peers) = channel::bounded(1);
        let (send_streamed, streamed) = channel::bounded(1);
        let (finish, finished) = channel::bounded(1);
        let run = move || {
            let answer = |name: &str, range: Range<usize>, buffer: &mut [u8]| {
                if name == STATE_NAME {
                    let state = exchange::padded(&growing.state_of(range.start), STATE_BYTES)?;
                    buffer[..STATE_BYTES].copy_from_slice(&state);
                    return Ok(());
                }
                match name.strip_prefix(GROWING_PREFIX) {
                    Some(key) => growing.read(key, range, buffer, |part, buffer| {
                        places.in_either(|place| read_range(place, key, part.clone(), buffer))
                    }),
                    None => read_range(hosts.directory.location(), name, range, buffer),
                }
            };
            hosts.exchange_with(&collective, &answer, |peers| {
                let peers = peers.expect("there are several hosts");
                _ = send_peers.send(peers.clone());
                let failure = collective.failure();
                let copied = catch_panic(|| hosts.follow(peers, &places, failure));
                _ = send_streamed.send(copied.clone());
                copied.and_then(|_| wait_for_finish(&finished, failure))
            })
        };
        let builder = thread::Builder::new().name("shardpoint-streams".to_owned());
        let thread = (builder.spawn(move || catch_panic(run)))
            .map_err(|cause| Error::io("start a thread", cause))?;
        let Ok(peers) = peers.recv() else {
            return join(thread).and(Err(given_up()));
        };
        Ok(Self {
            peers,
            streamed,
            finish: Some(finish),
            thread: Some(thread),
        })
    }

    /// Waits until this process's copies are whole, and durably gives them their names in `target`.
    pub fn put_in_place(&self, target: &Location) -> Result<Checked> {
        let streamed = self.streamed.recv().map_err(|_| given_up())??;
        let mut changed_dirs = BTreeSet::new();
        for (file, _) in &streamed {
            let partial = target.path.join(format!("{}{PARTIAL_SUFFIX}", file.key));
            (target.store.rename(&partial, &target.path.join(&file.key)))
                .map_err(|cause| Error::io("put it in its place", cause).with_key(&file.key))?;
            changed_dirs.extend(dirs_up_to(&target.path, &partial));
        }
        sync_dirs(&*target.store, changed_dirs)?;
        Ok(streamed)
    }

    /// Ends the exchange together with the other processes.
    pub fn finish(mut self) -> Result<()> {
        self.finish.take().map(|finish| finish.send(()));
        self.thread.take().map_or(Ok(()), join)
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.finish = None;
        // The round's failure slot has whatever error the thread ends with.
        drop(self.thread.take().map(join));
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().expect("the thread catches its panics")
}

fn given_up() -> Error {
    Error::new(ErrorKind::Cancelled, "the copies were given up")
}

fn wait_for_finish(finished: &Receiver<()>, failure: &FailureSlot) -> Result<()> {
    loop {
        match finished.recv_timeout(LONGEST_PAUSE) {
            Ok(()) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => failure.check()?,
            Err(RecvTimeoutError::Disconnected) => return Err(given_up()),
        }
    }
}

/// The copy of one growing file.
struct Stream {
    from: usize,
    key: String,
    reserved_bytes: usize,
    /// It is made when the first piece arrives, so that a busy disk holds up no request.
    file: OnceLock<Result<SyncsEarly>>,
    /// The range and the checksum of each piece that has arrived.
    pieces: Mutex<Vec<(Range<usize>, u32)>>,
}

/// A process that this one follows.
struct Source {
    process: usize,
    /// The copy of each of its files.
    files: Vec<(Arc<Stream>, Asked)>,
    has_no_more_files: bool,
}

/// How much of a file has been asked for.
#[derive(Default)]
struct Asked {
    len_bytes: usize,
    is_whole: bool,
}

type Piece = (Arc<Stream>, Range<usize>);

impl Source {
    fn is_done(&self) -> bool {
        self.has_no_more_files && self.files.iter().all(|(_, asked)| asked.is_whole)
    }

    fn ask(&self, peers: &Peers, number: usize) -> Result<FileState> {
        let mut state = [0; STATE_BYTES];
        peers.read(self.process, STATE_NAME, number, &mut state)?;
        exchange::unpadded(&state)
    }

    /// Returns the pieces that have been written since the last call.
    fn new_pieces(&mut self, peers: &Peers) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for number in 0.. {
            match self.files.get(number) {
                Some((_, asked)) if asked.is_whole => continue,
                None if self.has_no_more_files => break,
                _ => {}
            }
            let state = self.ask(peers, number)?;
            let FileState::Begun(progress) = state else {
                self.has_no_more_files = matches!(state, FileState::Never);
                break;
            };
            if number == self.files.len() {
                let stream = Stream::new(self.process, &progress);
                self.files.push((Arc::new(stream), Asked::default()));
            }
            let (stream, asked) = &mut self.files[number];
            let step = peers.piece_bytes();
            let end = match progress.is_whole {
                true => progress.ready_bytes,
                false => progress.ready_bytes / step * step,
            };
            let starts = (asked.len_bytes..end).step_by(step);
            pieces.extend(starts.map(|start| (stream.clone(), start..end.min(start + step))));
            asked.len_bytes = end;
            asked.is_whole = progress.is_whole;
        }
        Ok(pieces)
    }
}

impl Stream {
    fn new(from: usize, original: &Progress) -> Self {
        Self {
            from,
            key: original.key.clone(),
            reserved_bytes: original.reserved_bytes,
            file: OnceLock::new(),
            pieces: Mutex::default(),
        }
    }

    fn file(&self, places: &SavePlaces) -> Result<&SyncsEarly> {
        let create = |place: &Location| {
            let key = format!("{}{PARTIAL_SUFFIX}", self.key);
            dirs::create_below(&*place.store, &place.path, &place.child(&key).parent().path)
                .map_err(|cause| Error::io_at("write in", &place.path, cause))?;
            let len_bytes = self.reserved_bytes;
            place.create(&key, Access::Pages { len_bytes })
        };
        let file = self
            .file
            .get_or_init(|| places.in_either(create).map(SyncsEarly::new));
        file.as_ref().map_err(Error::clone)
    }

    fn copy(
        &self,
        peers: &Peers,
        places: &SavePlaces,
        start: usize,
        buffer: &mut [u8],
    ) -> Result<()> {
        let name = format!("{GROWING_PREFIX}{}", self.key);
        peers.read(self.from, &name, start, buffer)?;
        let checksum = copy::file_checksum(buffer);
        (self.file(places)?.write_at(start, buffer))
            .map_err(|cause| Error::io("write it", cause).with_key(&self.key))?;
        self.pieces
            .lock()
            .push((start..start + buffer.len(), checksum));
        Ok(())
    }

    fn finish(&self, places: &SavePlaces, len_bytes: usize) -> Result<(ListedFile, u32)> {
        let file = self.file(places)?;
        (file.finish(len_bytes, &[]).and_then(|()| file.sync()))
            .map_err(|cause| Error::io("write it", cause).with_key(&self.key))?;
        let mut pieces = self.pieces.lock();
        pieces.sort_by_key(|(range, _)| range.start);
        let sums = pieces.iter().map(|(range, sum)| (*sum, range.len()));
        let file = ListedFile {
            key: self.key.clone(),
            len_bytes,
        };
        Ok((file, copy::join_file_checksums(sums)))
    }
}

/// Hands out the pieces of all `sources` as they are written, until the last.
fn find_pieces(sources: &mut [Source], peers: &Peers, queue: Sender<Piece>) -> Result<()> {
    let mut pause = SHORTEST_PAUSE;
    while !sources.iter().all(Source::is_done) {
        thread::sleep(pause);
        pause = (2 * pause).min(LONGEST_PAUSE);
        for source in sources.iter_mut() {
            for piece in source.new_pieces(peers)? {
                pause = SHORTEST_PAUSE;
                queue.send(piece).map_err(|_| given_up())?;
            }
        }
    }
    Ok(())
}

impl Hosts {
    /// The processes whose data files this one copies. Each host deals its processes out among
    /// those of each of its peers.
    fn sources(&self) -> Vec<Source> {
        let hosts = self.all.iter().zip(&self.peers_of_each);
        let followed = hosts.filter(|(_, peers)| peers.contains(&self.own));
        let processes = followed.flat_map(|(host, _)| &host.processes).enumerate();
        let own = self.group.process.index();
        processes
            .filter(|&(turn, _)| self.all[self.own].process(turn) == own)
            .map(|(_, &process)| Source {
                process,
                files: Vec::new(),
                has_no_more_files: false,
            })
            .collect()
    }

    fn follow(&self, peers: &Peers, places: &SavePlaces, failure: &FailureSlot) -> Result<Checked> {
        let mut sources = self.sources();
        let budget = self.runtime.memory.operation_budget(usize::MAX);
        let copy = |(stream, range): Piece| {
            let pages = Footprint::staging(range.len().next_multiple_of(PAGE_BYTES));
            let mut lease = budget.lease(pages, &|| ())?;
            stream.copy(
                peers,
                places,
                range.start,
                &mut lease.staging()[..range.len()],
            )
        };
        let (queue, pieces) = channel::bounded(1);
        thread::scope(|scope| {
            failure.run(|| {
                for _ in 0..COPYING_THREADS {
                    let work = || pieces.iter().for_each(|own| _ = failure.run(|| copy(own)));
                    let builder = thread::Builder::new().name("shardpoint-streams".to_owned());
                    (builder.spawn_scoped(scope, work))
                        .map_err(|cause| Error::io("start a thread", cause))?;
                }
                find_pieces(&mut sources, peers, queue)
            })
        });
        failure.check()?;
        let files = sources.iter().flat_map(|source| &source.files);
        files
            .map(|(stream, asked)| stream.finish(places, asked.len_bytes))
            .collect()
    }
}

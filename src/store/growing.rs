//! Lets data files be read while they grow, so that other hosts can copy them meanwhile.
//!
//! A range can be read from the moment that its write begins. Until that ends, it is read from the
//! memory that it is written from, so a copy waits neither for a slow disk nor behind its queue.
//! A write may also hold that memory until its readers have come, which spares the disk their reads.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::Writer;
use crate::array::raw::RawBytes;
use crate::error::Result;

/// No write is held once the readers have read nothing for this long.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How far one file has come.
#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub key: String,
    /// The most that the file will hold.
    pub reserved_bytes: usize,
    /// The file's bytes up to here can be read, and will not change.
    pub ready_bytes: usize,
    /// Whether `ready_bytes` is the file's length.
    pub is_whole: bool,
}

/// What there is to say of the file with some number.
#[derive(Serialize, Deserialize)]
pub enum FileState {
    NotYet,
    Never,
    Begun(Progress),
}

/// The data files of one process in one attempt, numbered in the order in which they were begun.
#[derive(Default)]
pub struct GrowingFiles {
    state: Mutex<State>,
    /// It is notified after each read.
    has_read: Condvar,
    readers: OnceLock<Readers>,
}

/// Those who read all of every file, each piece as soon as it is ready.
pub struct Readers {
    pub count: usize,
    pub piece_bytes: usize,
    /// Whether it costs nothing now to hold a write's thread and memory for them.
    pub may_wait: Box<dyn Fn() -> bool + Send + Sync>,
}

#[derive(Default)]
struct State {
    files: Vec<TrackedFile>,
    is_closed: bool,
    last_read: Option<Instant>,
}

struct TrackedFile {
    progress: Progress,
    /// The start and the end of each write that lies beyond a gap.
    ahead: BTreeMap<usize, usize>,
    /// The writes that have not ended, by their offsets.
    in_flight: BTreeMap<usize, Arc<WriteMemory>>,
    /// How often the piece at each offset has been read.
    reads: HashMap<usize, usize>,
}

/// The memory of a write, for as long as that lasts.
type WriteMemory = RwLock<Option<RawBytes<'static>>>;

/// Takes the memory of a write away from the readers when it is dropped.
struct WriteInFlight<'a> {
    writer: &'a TrackingWriter,
    offset: usize,
    memory: Arc<WriteMemory>,
}

impl Drop for WriteInFlight<'_> {
    fn drop(&mut self) {
        *self.memory.write() = None;
        let TrackingWriter { all, number, .. } = self.writer;
        all.state.lock().files[*number]
            .in_flight
            .remove(&self.offset);
    }
}

impl GrowingFiles {
    /// Returns a writer that notes here what it has written.
    pub fn track(
        self: &Arc<Self>,
        key: String,
        reserved_bytes: usize,
        file: Box<dyn Writer>,
    ) -> Box<dyn Writer> {
        let files = &mut self.state.lock().files;
        files.push(TrackedFile {
            progress: Progress {
                key,
                reserved_bytes,
                ready_bytes: 0,
                is_whole: false,
            },
            ahead: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            reads: HashMap::new(),
        });
        Box::new(TrackingWriter {
            file,
            all: self.clone(),
            number: files.len() - 1,
        })
    }

    /// From now on, each write returns only once `readers` have read what they can of it.
    pub fn hold_writes_for(&self, readers: Readers) {
        self.state.lock().last_read = Some(Instant::now());
        self.readers.get_or_init(|| readers);
    }

    /// Notes that no further file will be begun.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }

    pub fn state_of(&self, number: usize) -> FileState {
        let state = self.state.lock();
        match state.files.get(number) {
            Some(file) => FileState::Begun(file.progress.clone()),
            None if state.is_closed => FileState::Never,
            None => FileState::NotYet,
        }
    }

    fn note_read(&self, key: &str, offset: usize) {
        let mut state = self.state.lock();
        state.last_read = Some(Instant::now());
        for file in state.files.iter_mut().filter(|own| own.progress.key == key) {
            *file.reads.entry(offset).or_default() += 1;
        }
        self.has_read.notify_all();
    }

    /// Waits for the reads of the pieces in a written `range`. It never waits for a piece that is
    /// not ready, as the write that completes that one may need this thread.
    fn wait_for_readers(&self, number: usize, range: Range<usize>) {
        let Some(readers) = self.readers.get() else {
            return;
        };
        let step = readers.piece_bytes;
        let is_awaited = |state: &State| {
            let file = &state.files[number];
            let starts = (range.start / step * step..range.end).step_by(step);
            let mut ready = starts.filter(|start| start + step <= file.progress.ready_bytes);
            ready.any(|start| {
                file.reads
                    .get(&start)
                    .is_none_or(|&own| own < readers.count)
            }) && state
                .last_read
                .is_some_and(|at| at.elapsed() < MAX_IDLE_TIME)
        };
        let mut state = self.state.lock();
        while is_awaited(&state) && (readers.may_wait)() {
            self.has_read.wait_for(&mut state, POLL_INTERVAL);
        }
    }

    /// Reads a `range` that is ready into the start of `buffer`. `from_store` does the same for each
    /// part of it that is no longer in memory, with the rest of the buffer from there on.
    pub fn read(
        &self,
        key: &str,
        range: Range<usize>,
        buffer: &mut [u8],
        from_store: impl Fn(Range<usize>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let state = self.state.lock();
        let file = state.files.iter().filter(|own| own.progress.key == key);
        let writes = file.flat_map(|own| own.in_flight.range(..range.end));
        let writes = Vec::from_iter(writes.map(|(&offset, memory)| (offset, memory.clone())));
        drop(state);
        let mut gaps = Vec::new();
        let mut done = range.start;
        for (offset, memory) in writes {
            let memory = memory.read();
            let Some(bytes) = memory.filter(|own| offset + own.len() > range.start) else {
                continue;
            };
            let start = offset.max(range.start);
            let len = (offset + bytes.len()).min(range.end) - start;
            buffer[start - range.start..][..len].copy_from_slice(bytes.get(start - offset, len));
            gaps.push(done..start);
            done = start + len;
        }
        gaps.push(done..range.end);
        self.note_read(key, range.start);
        gaps.into_iter()
            .filter(|gap| !gap.is_empty())
            .try_for_each(|gap| {
                let rest = &mut buffer[gap.start - range.start..];
                from_store(gap, rest)
            })
    }
}

/// It takes only whole pages, as a writer may hold a partial page back.
struct TrackingWriter {
    file: Box<dyn Writer>,
    all: Arc<GrowingFiles>,
    number: usize,
}

impl TrackingWriter {
    fn begin<'a>(&'a self, offset: usize, bytes: &'a [u8]) -> WriteInFlight<'a> {
        // SAFETY: readers use the bytes only while they hold the lock, and the guard that is
        // returned takes them out of that before their borrow ends.
        let lent = unsafe { RawBytes::with_gaps(bytes.as_ptr(), bytes.len()) };
        let memory = Arc::new(RwLock::new(Some(lent)));
        let file = &mut self.all.state.lock().files[self.number];
        file.in_flight.insert(offset, memory.clone());
        file.ahead.insert(offset, offset + bytes.len());
        while let Some(end) = file.ahead.remove(&file.progress.ready_bytes) {
            file.progress.ready_bytes = end;
        }
        WriteInFlight {
            writer: self,
            offset,
            memory,
        }
    }
}

impl Writer for TrackingWriter {
    fn write_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let _in_flight = self.begin(offset, bytes);
        self.file.write_at(offset, bytes)?;
        self.all
            .wait_for_readers(self.number, offset..offset + bytes.len());
        Ok(())
    }

    fn finish(&self, offset: usize, trailer: &[u8]) -> io::Result<()> {
        self.file.finish(offset, trailer)?;
        let progress = &mut self.all.state.lock().files[self.number].progress;
        progress.ready_bytes = offset + trailer.len();
        progress.is_whole = true;
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }
}

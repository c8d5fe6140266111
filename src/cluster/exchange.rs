//! Exchanges, in which the processes of a job read bytes from each other over its [`Transport`].
//!
//! An exchange lies inside a collective call. For as long as it lasts, a few threads in each process
//! answer the others' requests for a range of a named thing, such as a file. A request is answered
//! by a header with a checksum, and then by the bytes. When all processes have finished, each tells
//! the next to stop answering, so no call of the transport is left waiting. If the round fails
//! instead, each aborts its transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::collective::Collective;
use super::transport::Transport;
use super::wire;
use crate::error::{BoxError, Error, ErrorDetails, ErrorKind, Result};
use crate::format::checksum;
use crate::runtime::failure::{FailureSlot, catch_panic};
use crate::runtime::memory::Footprint;
use crate::runtime::{PAGE_BYTES, Runtime};
use crate::store::{copy, ids};

const REQUEST_TAG: u8 = 0;
/// How many requests a process has in flight. Each has a tag of its own for the answer.
const REQUESTS_IN_FLIGHT: u8 = 8;
/// Each holds an answer ready, which keeps the link busy while a sync holds up the disk.
const ANSWERING_THREADS: usize = 8;
// This is the most calls at once that the documentation of `Transport` allows.
const _: () = assert!(ANSWERING_THREADS + REQUESTS_IN_FLIGHT as usize <= 16);
const MAX_PIECE_BYTES: usize = 4 << 20;
/// The answering threads' buffers take at most the budget divided by this.
const BUDGET_DIVISOR: usize = 4;
/// Requests and headers are padded to these lengths. A request has room for the longest path.
const REQUEST_BYTES: usize = 4096 + 128;
const HEADER_BYTES: usize = 16;
/// How long a failed exchange goes on before the transport is aborted. An abort makes this process
/// look dead to the others, so the true reason must reach the leader first.
const ABORT_DELAY: Duration = Duration::from_secs(1);
const NAMING_DELAY: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Answers a request: reads the range of the named thing into the start of the buffer, which is
/// aligned to a page and is whole pages.
pub type Answer<'a> = dyn Fn(&str, std::ops::Range<usize>, &mut [u8]) -> Result<()> + Sync + 'a;

/// A checkpointer's transport, which carries one exchange at a time.
pub struct Link {
    transport: Arc<dyn Transport>,
    runtime: Arc<Runtime>,
    /// The size of a piece that all processes have agreed on, for as long as the link is connected.
    piece_bytes: Mutex<Option<usize>>,
}

#[derive(Serialize, Deserialize)]
struct Request {
    from: usize,
    tag: u8,
    name: String,
    offset: usize,
    len_bytes: usize,
}

/// What comes before the bytes of an answer.
#[derive(Serialize, Deserialize)]
enum Header {
    Bytes {
        checksum: u32,
    },
    /// The error follows in place of the bytes.
    Failure {
        len_bytes: usize,
    },
}

/// One process's means to read from the others, for as long as an exchange lasts.
pub struct Peers {
    transport: Arc<dyn Transport>,
    process: usize,
    piece_bytes: usize,
    /// The tags that no request is using.
    tags: (Sender<u8>, Receiver<u8>),
    /// The round's failure slot.
    failure: Arc<FailureSlot>,
    is_over: AtomicBool,
}

impl Link {
    pub fn new(transport: Arc<dyn Transport>, runtime: Arc<Runtime>) -> Self {
        Self {
            transport,
            runtime,
            piece_bytes: Mutex::default(),
        }
    }

    /// Connects the transport, unless every process has. The inner error says why some process
    /// could not, and the outer error is that of the collective.
    pub fn connect(&self, collective: &Collective) -> Result<Result<()>> {
        let mut piece_bytes = self.piece_bytes.lock();
        let affordable = self.runtime.memory.budget_bytes() / (BUDGET_DIVISOR * ANSWERING_THREADS);
        let own_bytes = (affordable / PAGE_BYTES * PAGE_BYTES).clamp(PAGE_BYTES, MAX_PIECE_BYTES);
        let report = (piece_bytes.take().is_some(), own_bytes);
        let (new_id, agreed_bytes) = collective.decide(report, |all| {
            let needs_id = all.iter().any(|&(is_connected, _)| !is_connected);
            let least_bytes = all.iter().map(|&(_, bytes)| bytes).min();
            Ok((needs_id.then(ids::random).transpose()?, least_bytes))
        })?;
        let Some(id) = new_id else {
            *piece_bytes = agreed_bytes;
            return Ok(Ok(()));
        };
        let own = self.transport.connect(&id).map_err(|cause| {
            let error = Error::caused(ErrorKind::Io, "cannot connect to the others", cause);
            error.with_process(collective.process())
        });
        let connected = collective.first_fault(own)?;
        *piece_bytes = agreed_bytes.filter(|_| connected.is_ok());
        Ok(connected)
    }

    /// Runs `body` in every process of a [connected](Self::connect) link, while `answer` serves the
    /// others. An error of `body` ends the collective's round.
    pub fn exchange<T>(
        &self,
        collective: &Collective,
        answer: &Answer<'_>,
        body: impl FnOnce(&Arc<Peers>) -> Result<T>,
    ) -> Result<T> {
        let runtime = &*self.runtime;
        let mut piece_bytes = self.piece_bytes.lock();
        let peers = Arc::new(Peers {
            transport: self.transport.clone(),
            process: collective.process(),
            piece_bytes: piece_bytes.expect("the caller has connected the link"),
            tags: channel::unbounded(),
            failure: collective.failure().clone(),
            is_over: AtomicBool::new(false),
        });
        (1..=REQUESTS_IN_FLIGHT).for_each(|tag| _ = peers.tags.0.send(tag));
        let outcome = peers.run(collective, runtime, answer, body);
        peers.is_over.store(true, Ordering::SeqCst);
        *piece_bytes = piece_bytes.filter(|_| outcome.is_ok());
        outcome
    }
}

impl Peers {
    fn run<T>(
        self: &Arc<Self>,
        collective: &Collective,
        runtime: &Runtime,
        answer: &Answer<'_>,
        body: impl FnOnce(&Arc<Self>) -> Result<T>,
    ) -> Result<T> {
        // The buffers are taken first. An answer that waited for the budget could wait for a
        // request of this process, which waits for such an answer in another.
        let budget = runtime.memory.operation_budget(usize::MAX);
        let needed_bytes = ANSWERING_THREADS * self.piece_bytes;
        if budget.limit_bytes() < BUDGET_DIVISOR * needed_bytes {
            let least_bytes = BUDGET_DIVISOR * needed_bytes;
            return Err(Error::small_budget(budget.limit_bytes(), least_bytes));
        }
        let mut lease = budget.lease(Footprint::staging(needed_bytes), &|| ())?;
        let is_stopped = &Mutex::new(false);
        let (answering, all_ended) = channel::bounded::<()>(0);
        let buffers = lease.staging().chunks_mut(self.piece_bytes);
        let outcome = thread::scope(|scope| {
            let outcome = catch_panic(|| {
                let thread = || thread::Builder::new().name("shardpoint-peers".to_owned());
                let cannot_start = |cause| Error::io("start a thread", cause);
                let watch = move || self.abort_after_failure(&all_ended);
                thread().spawn_scoped(scope, watch).map_err(cannot_start)?;
                for buffer in buffers {
                    let answering = answering.clone();
                    let serve = move || {
                        let _answering = answering;
                        if let Err(error) = catch_panic(|| self.serve(is_stopped, answer, buffer)) {
                            self.failure.set(error);
                        }
                    };
                    thread().spawn_scoped(scope, serve).map_err(cannot_start)?;
                }
                let value = body(self)?;
                collective.barrier()?;
                let next = (self.process + 1) % collective.process_count();
                self.send(next, REQUEST_TAG, &padded(&None::<Request>, REQUEST_BYTES)?)?;
                Ok(value)
            });
            if let Err(error) = &outcome {
                self.failure.set(error.clone());
            }
            drop(answering);
            outcome
        });
        // The first failure says more than those that followed from it.
        self.failure.check().and(outcome)
    }

    /// Aborts the transport if the round fails before every thread of the exchange has ended.
    fn abort_after_failure(&self, all_ended: &Receiver<()>) {
        let is_running = |time| all_ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        while is_running(POLL_INTERVAL) {
            if self.failure.check().is_err() {
                if is_running(ABORT_DELAY) {
                    self.transport.abort();
                }
                return;
            }
        }
    }

    /// Answers requests until the previous process says that the exchange is over.
    fn serve(
        &self,
        is_stopped: &Mutex<bool>,
        answer: &Answer<'_>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let mut message = vec![0; REQUEST_BYTES];
        loop {
            let mut is_stopped = is_stopped.lock();
            if std::mem::replace(&mut *is_stopped, true) {
                return Ok(());
            }
            (self.transport.receive(None, REQUEST_TAG, &mut message))
                .map_err(|cause| self.lost_somebody(cause))?;
            let Some(request) = unpadded::<Option<Request>>(&message)? else {
                return Ok(());
            };
            *is_stopped = false;
            drop(is_stopped);

            let Request { from, tag, .. } = request;
            let range = request.offset..request.offset + request.len_bytes;
            let encoded_error;
            let (header, bytes) = match answer(&request.name, range, buffer) {
                Ok(()) => {
                    let bytes = &buffer[..request.len_bytes];
                    let checksum = copy::file_checksum(bytes);
                    (Header::Bytes { checksum }, bytes)
                }
                Err(error) => {
                    encoded_error = wire::encode(&error.with_process(self.process).to_details())?;
                    let len_bytes = encoded_error.len();
                    (Header::Failure { len_bytes }, &*encoded_error)
                }
            };
            self.send(from, tag, &padded(&header, HEADER_BYTES)?)?;
            self.send(from, tag, bytes)?;
        }
    }

    /// Fills `buffer` from `offset` of the thing that another process knows by this `name`.
    pub fn read(&self, from: usize, name: &str, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let offsets = (offset..).step_by(self.piece_bytes);
        for (offset, piece) in offsets.zip(buffer.chunks_mut(self.piece_bytes)) {
            let tag = self.tags.1.recv().expect("this has the sender too");
            let read = self.read_piece(from, tag, name, offset, piece);
            _ = self.tags.0.send(tag);
            read?;
        }
        Ok(())
    }

    /// The most bytes that one request asks for.
    pub fn piece_bytes(&self) -> usize {
        self.piece_bytes
    }

    fn read_piece(
        &self,
        from: usize,
        tag: u8,
        name: &str,
        offset: usize,
        piece: &mut [u8],
    ) -> Result<()> {
        self.failure.check()?;
        if self.is_over.load(Ordering::SeqCst) {
            let message = "what other hosts hold can be read only until the restore returns";
            return Err(Error::new(ErrorKind::Misuse, message));
        }
        let request = Some(Request {
            from: self.process,
            tag,
            name: name.to_owned(),
            offset,
            len_bytes: piece.len(),
        });
        self.send(from, REQUEST_TAG, &padded(&request, REQUEST_BYTES)?)?;
        let receive = |bytes: &mut [u8]| {
            let received = self.transport.receive(Some(from), tag, bytes);
            received.map_err(|cause| self.lost(from, cause))
        };
        let mut header = [0; HEADER_BYTES];
        receive(&mut header)?;
        // After a header that cannot be read, nothing says how long the next message is.
        match unpadded(&header).inspect_err(|error| _ = self.failure.set(error.clone()))? {
            Header::Bytes { checksum } => {
                receive(piece)?;
                (copy::file_checksum(piece) == checksum)
                    .then_some(())
                    .ok_or_else(|| changed_on_the_way().context(format_args!("process {from}")))
            }
            Header::Failure { len_bytes } => {
                let mut encoded = vec![0; len_bytes];
                receive(&mut encoded)?;
                Err(Error::from_details(wire::decode::<ErrorDetails>(&encoded)?))
            }
        }
    }

    fn send(&self, to: usize, tag: u8, bytes: &[u8]) -> Result<()> {
        (self.transport.send(to, tag, bytes)).map_err(|cause| self.lost(to, cause))
    }

    /// Fails the round at once for a process that the transport has lost, so that nobody waits for
    /// its heartbeats to run out.
    fn lost(&self, process: usize, cause: BoxError) -> Error {
        let what = "it has died or is cut off: a transfer with it failed";
        let error = Error::caused(ErrorKind::ProcessLost, what, cause).with_process(process);
        if self.failure.set(error.clone()) {
            log::error!("{error}");
        }
        self.failure.check().err().unwrap_or(error)
    }

    /// The error for a failed wait for any process's request. That does not say which process is
    /// lost, so a transfer that does gets some time to fail the round first.
    fn lost_somebody(&self, cause: BoxError) -> Error {
        let started = Instant::now();
        while self.failure.check().is_ok() && started.elapsed() < NAMING_DELAY {
            thread::sleep(POLL_INTERVAL);
        }
        Error::caused(ErrorKind::Io, "its transport failed", cause)
    }
}

fn changed_on_the_way() -> Error {
    let message = "checksum mismatch: the transport has changed the bytes of a message";
    Error::new(ErrorKind::Io, message)
}

/// Encodes a message of a fixed length. It begins with its checksum, and ends with zeros.
pub fn padded(message: &impl Serialize, len_bytes: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len_bytes];
    let (sum, rest) = bytes.split_at_mut(checksum::CRC_BYTES);
    postcard::to_slice(message, rest)
        .map_err(|_| Error::limit("its path is too long to ask another process for it"))?;
    sum.copy_from_slice(&checksum::crc(rest).to_le_bytes());
    Ok(bytes)
}

pub fn unpadded<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (sum, rest) = bytes.split_at(checksum::CRC_BYTES);
    let is_intact = sum == checksum::crc(rest).to_le_bytes();
    let message = postcard::from_bytes(rest).ok().filter(|_| is_intact);
    message.ok_or_else(changed_on_the_way)
}

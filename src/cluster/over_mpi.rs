//! A coordinator and a transport over MPI.
//!
//! Process 0 holds the key-value store, and a thread in each process answers notices. No call blocks
//! inside MPI while it waits for another process, because MPI would keep a core busy meanwhile.
//!
//! MPI cannot take a send back. So a process that aborts tells each process that it is still sending
//! to, which aborts too and drops whatever arrives. The tags change with each connection, so that no
//! late message is taken for a new one. When a process dies, MPI itself ends the job.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mpi::point_to_point::MatchedReceiveVec;
use mpi::request::{self, Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use mpi::{Rank, Tag};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};

use super::coordinator::Coordinator;
use super::transport::Transport;
use super::wire;
use crate::error::{BoxError, Error, Result};

const NOTICE_TAG: Tag = 0;
const REPLY_TAG: Tag = 1;
/// Each connection has 256 tags, and MPI promises only those below 32,768.
const CONNECTIONS: Tag = 128;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// What one process tells the thread of another. Only the requests to the store get a reply.
#[derive(Serialize, Deserialize)]
enum Notice {
    Put(String, #[serde(with = "serde_bytes")] Vec<u8>),
    Get(String),
    Delete(String),
    Abort(Tag),
}

struct Communicators {
    notices: SimpleCommunicator,
    data: SimpleCommunicator,
}

// SAFETY: A communicator is a handle, which any thread may use at the thread level "multiple".
// `Mpi::new` checks that level.
unsafe impl Send for Communicators {}
// SAFETY: As above.
unsafe impl Sync for Communicators {}

#[derive(Clone, Copy, Default, PartialEq)]
struct Connection {
    number: Tag,
    is_aborted: bool,
}

/// One checkpointer's way to the other processes.
pub struct Channel {
    /// They are gone once the channel is closed, which may be before the checkpointer is.
    communicators: RwLock<Option<Arc<Communicators>>>,
    connection: Mutex<Connection>,
    /// Held from a request to the store until its reply.
    asking: Mutex<()>,
    is_closing: AtomicBool,
}

/// A channel with its thread. All processes create it together, and drop it together.
pub struct OpenChannel {
    pub channel: Arc<Channel>,
    thread: Option<JoinHandle<()>>,
}

impl OpenChannel {
    pub fn new(world: &SimpleCommunicator) -> Result<Self> {
        let communicators = Arc::new(Communicators {
            notices: world.duplicate(),
            data: world.duplicate(),
        });
        let channel = Arc::new(Channel {
            communicators: RwLock::new(Some(communicators.clone())),
            connection: Mutex::default(),
            asking: Mutex::default(),
            is_closing: AtomicBool::new(false),
        });
        let served = channel.clone();
        let serve = move || {
            served
                .serve(&communicators)
                .unwrap_or_else(|error| log::error!("{error}"))
        };
        let builder = thread::Builder::new().name("shardpoint-mpi".to_owned());
        let thread = (builder.spawn(serve)).map_err(|cause| Error::io("start a thread", cause))?;
        Ok(Self {
            channel,
            thread: Some(thread),
        })
    }
}

impl Drop for OpenChannel {
    fn drop(&mut self) {
        let taken = poll_until(|| {
            self.channel.abort();
            (self.channel.communicators).try_write_for(LONGEST_PAUSE)
        })
        .take();
        // Until all have come here, some may still need this process's thread.
        if let Some(communicators) = taken {
            complete(communicators.notices.immediate_barrier(), || ());
        }
        self.channel.is_closing.store(true, Ordering::SeqCst);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// Calls `poll` until it has a result, with pauses that grow with the wait.
fn poll_until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(result) = poll() {
            return result;
        }
        thread::sleep((started.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// Waits for a request, and calls `meanwhile` each time that it has not ended.
fn complete<'a, D: ?Sized>(request: Request<'a, D, impl Scope<'a>>, mut meanwhile: impl FnMut()) {
    let mut pending = Some(request);
    poll_until(|| {
        pending = pending.take()?.test().err();
        if pending.is_some() {
            meanwhile();
        }
        pending.is_none().then_some(())
    });
}

fn send(over: &SimpleCommunicator, to: Rank, tag: Tag, bytes: &[u8], meanwhile: impl FnMut()) {
    let process = over.process_at_rank(to);
    request::scope(|scope| {
        complete(
            process.immediate_send_with_tag(scope, bytes, tag),
            meanwhile,
        )
    });
}

impl Channel {
    fn communicators(&self) -> Result<MappedRwLockReadGuard<'_, Communicators>, BoxError> {
        let open = RwLockReadGuard::try_map(self.communicators.read(), Option::as_deref);
        Ok(open.map_err(|_| "the `Mpi` that made this checkpointer has been dropped")?)
    }

    /// Answers notices until the channel closes.
    fn serve(&self, Communicators { notices, data }: &Communicators) -> Result<()> {
        let mut store = HashMap::new();
        let next_notice = || {
            // The lock keeps a new connection from beginning, whose messages must stay.
            let connection = self.connection.lock();
            while connection.is_aborted
                && let Some(late) = data.any_process().immediate_matched_probe()
            {
                late.matched_receive_vec::<u8>();
            }
            match (notices.any_process()).immediate_matched_probe_with_tag(NOTICE_TAG) {
                None if !self.is_closing.load(Ordering::SeqCst) => None,
                notice => Some(notice),
            }
        };
        while let Some(notice) = poll_until(next_notice) {
            let (bytes, status) = notice.matched_receive_vec::<u8>();
            let value = match wire::decode(&bytes)? {
                Notice::Put(key, value) => store.insert(key, value).and(None),
                Notice::Get(key) => store.get(&key).map(Vec::as_slice),
                Notice::Delete(key) => store.remove(&key).and(None),
                Notice::Abort(number) => {
                    let mut connection = self.connection.lock();
                    connection.is_aborted |= connection.number == number;
                    continue;
                }
            };
            let reply = wire::encode(&value.map(serde_bytes::Bytes::new))?;
            send(notices, status.source_rank(), REPLY_TAG, &reply, || ());
        }
        Ok(())
    }

    fn ask(&self, request: &Notice) -> Result<Option<Vec<u8>>, BoxError> {
        let _asking = self.asking.lock();
        let notices = &self.communicators()?.notices;
        send(notices, 0, NOTICE_TAG, &wire::encode(request)?, || ());
        let store = notices.process_at_rank(0);
        let reply = poll_until(|| store.immediate_matched_probe_with_tag(REPLY_TAG));
        let value: Option<serde_bytes::ByteBuf> = wire::decode(&reply.matched_receive_vec().0)?;
        Ok(value.map(serde_bytes::ByteBuf::into_vec))
    }

    /// MPI's tag for the library's `tag`, unless the connection is aborted.
    fn current_tag(&self, tag: u8) -> Result<Tag, BoxError> {
        let connection = *self.connection.lock();
        match connection.is_aborted {
            true => Err("the exchange was aborted".into()),
            false => Ok(connection.number << 8 | Tag::from(tag)),
        }
    }
}

impl Coordinator for Channel {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BoxError> {
        self.ask(&Notice::Put(key.to_owned(), value.to_vec()))
            .map(drop)
    }

    fn get(&self, key: &str, _timeout: Duration) -> Result<Option<Vec<u8>>, BoxError> {
        self.ask(&Notice::Get(key.to_owned()))
    }

    fn delete(&self, key: &str) -> Result<(), BoxError> {
        self.ask(&Notice::Delete(key.to_owned())).map(drop)
    }
}

impl Transport for Channel {
    fn connect(&self, _id: &str) -> Result<(), BoxError> {
        let mut connection = self.connection.lock();
        connection.number = (connection.number + 1) % CONNECTIONS;
        connection.is_aborted = false;
        Ok(())
    }

    fn send(&self, to: usize, tag: u8, bytes: &[u8]) -> Result<(), BoxError> {
        let Communicators { notices, data } = &*self.communicators()?;
        let (to, own_tag) = (Rank::try_from(to)?, self.current_tag(tag)?);
        let mut abort = Some(wire::encode(&Notice::Abort(own_tag >> 8))?);
        send(data, to, own_tag, bytes, || {
            if let Some(notice) = abort.take_if(|_| self.current_tag(tag).is_err()) {
                send(notices, to, NOTICE_TAG, &notice, || ());
            }
        });
        self.current_tag(tag).map(drop)
    }

    fn receive(&self, from: Option<usize>, tag: u8, bytes: &mut [u8]) -> Result<(), BoxError> {
        let data = &self.communicators()?.data;
        let from = from.map(Rank::try_from).transpose()?;
        let probe = |tag| match from {
            Some(from) => (data.process_at_rank(from)).immediate_matched_probe_with_tag(tag),
            None => data.any_process().immediate_matched_probe_with_tag(tag),
        };
        let (message, _) = poll_until(|| self.current_tag(tag).map(probe).transpose())?;
        request::scope(|scope| {
            complete(message.immediate_matched_receive_into(scope, bytes), || ());
        });
        Ok(())
    }

    fn abort(&self) {
        self.connection.lock().is_aborted = true;
    }
}

//! A coordinator and a transport for a job whose processes are threads. A test can cut a process
//! off, as its death would, and can change a byte on its way.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use shardpoint::{BoxError, Checkpointer, CheckpointerBuilder, Coordinator, Process, Transport};

#[derive(Default)]
pub struct Network {
    state: Mutex<NetworkState>,
    changed: Condvar,
    /// It gets the sender of each message, and says whether that send fails.
    pub send_fails: OnceLock<Box<dyn Fn(usize) -> bool + Send + Sync>>,
}

#[derive(Default)]
pub struct NetworkState {
    keys: HashMap<String, Vec<u8>>,
    /// The messages to a process with a tag, each with its sender, by the id of their connection.
    mail: HashMap<(String, usize, u8), VecDeque<Letter>>,
    pub dead: HashSet<usize>,
    /// The process that dies once the job has put or sent this many more messages.
    pub doomed: Option<(usize, usize)>,
    /// The process that dies when it sends its first large message.
    pub dies_in_a_transfer: Option<usize>,
    pub flips_a_bit: bool,
    pub refuses_to_connect: bool,
    /// The bytes that each process has received.
    pub received: HashMap<usize, usize>,
}

const LARGE_BYTES: usize = 64 << 10;

struct Endpoint {
    network: Arc<Network>,
    process: usize,
    /// The id of its connection, unless that was aborted.
    connection: Mutex<Option<String>>,
}

impl Network {
    pub fn state(&self) -> MutexGuard<'_, NetworkState> {
        self.state.lock()
    }

    /// Runs `work` in each of `count` processes, with the settings of its checkpointer.
    pub fn run<T: Send>(
        self: &Arc<Self>,
        count: usize,
        work: impl Fn(&Process, CheckpointerBuilder) -> T + Sync,
    ) -> Vec<T> {
        let work = |index| {
            let process = Process::new(index, count, "job").unwrap();
            let endpoint = Arc::new(Endpoint {
                network: self.clone(),
                process: index,
                connection: Mutex::default(),
            });
            let settings = Checkpointer::builder()
                .process(process.clone())
                .coordinator(endpoint.clone())
                .transport(endpoint)
                .budget_bytes(32 << 20)
                .io_threads(4)
                .arrival_timeout(Duration::from_secs(60));
            work(&process, settings)
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || work(index))));
            threads.into_iter().map(|own| own.join().unwrap()).collect()
        })
    }
}

impl Endpoint {
    fn enter(&self) -> Result<MutexGuard<'_, NetworkState>, BoxError> {
        let state = self.network.state();
        match state.dead.contains(&self.process) {
            // No retry waits for this kind of error.
            true => Err(std::io::Error::from(std::io::ErrorKind::NotFound).into()),
            false => Ok(state),
        }
    }

    fn enter_to_write(&self) -> Result<MutexGuard<'_, NetworkState>, BoxError> {
        let mut state = self.network.state();
        match &mut state.doomed {
            &mut Some((process, 0)) => _ = state.dead.insert(process),
            Some((_, messages)) => *messages -= 1,
            None => {}
        }
        drop(state);
        self.enter()
    }

    fn connection(&self) -> Result<String, BoxError> {
        Ok(self.connection.lock().clone().ok_or("it was aborted")?)
    }
}

impl Coordinator for Endpoint {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BoxError> {
        self.enter_to_write()?
            .keys
            .insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str, _: Duration) -> Result<Option<Vec<u8>>, BoxError> {
        Ok(self.enter()?.keys.get(key).cloned())
    }

    fn delete(&self, key: &str) -> Result<(), BoxError> {
        self.enter()?.keys.remove(key);
        Ok(())
    }
}

impl Transport for Endpoint {
    fn connect(&self, id: &str) -> Result<(), BoxError> {
        if self.enter()?.refuses_to_connect {
            return Err("there is no route".into());
        }
        *self.connection.lock() = Some(id.to_owned());
        Ok(())
    }

    fn send(&self, to: usize, tag: u8, bytes: &[u8]) -> Result<(), BoxError> {
        assert!((1..=4 << 20).contains(&bytes.len()));
        if (self.network.send_fails.get()).is_some_and(|fails| fails(self.process)) {
            return Err("the connection was reset".into());
        }
        let mut bytes = bytes.to_vec();
        let mut state = self.enter_to_write()?;
        if bytes.len() >= LARGE_BYTES {
            bytes[7] ^= u8::from(std::mem::take(&mut state.flips_a_bit));
            if state.dies_in_a_transfer == Some(self.process) {
                state.dead.insert(self.process);
            }
        }
        if state.dead.contains(&to) || state.dead.contains(&self.process) {
            return Err("the connection was reset".into());
        }
        let mailbox = state.mail.entry((self.connection()?, to, tag)).or_default();
        mailbox.push_back((self.process, bytes));
        self.network.changed.notify_all();
        Ok(())
    }

    fn receive(&self, from: Option<usize>, tag: u8, bytes: &mut [u8]) -> Result<(), BoxError> {
        let mut state = self.enter()?;
        loop {
            let mailbox = state
                .mail
                .entry((self.connection()?, self.process, tag))
                .or_default();
            let is_wanted = |(sender, _): &(usize, _)| from.is_none_or(|from| from == *sender);
            if let Some(position) = mailbox.iter().position(is_wanted) {
                bytes.copy_from_slice(&mailbox.remove(position).unwrap().1);
                *state.received.entry(self.process).or_default() += bytes.len();
                return Ok(());
            }
            if from
                .iter()
                .chain([&self.process])
                .any(|own| state.dead.contains(own))
            {
                return Err("the connection was reset".into());
            }
            self.network
                .changed
                .wait_for(&mut state, Duration::from_millis(20));
        }
    }

    fn abort(&self) {
        *self.connection.lock() = None;
    }
}

/// A message with its sender.
type Letter = (usize, Vec<u8>);

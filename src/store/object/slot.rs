//! The key of a checkpoint's manifest. Whenever the objects beside it are no checkpoint, it holds a
//! record that says so, and it changes only by compare-and-swap.

use std::io::{self, ErrorKind as IoKind};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bucket::Bucket;
use super::service::{Condition, Depth, Put, Upload, Version};
use super::store::ObjectStore;
use crate::store::{MANIFEST_FILE, ids, if_there, parallel};

/// A record is shorter.
const RECORD_BYTES: usize = 1 << 10;
/// A remover renews its record before a delete if that is older than this.
const RENEWAL: Duration = Duration::from_secs(2);
/// It is taken for dead once its record has not changed for this long.
const LEASE: Duration = Duration::from_secs(15);
const LOOK: Duration = Duration::from_millis(200);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub state: State,
    pub attempt: String,
    /// How the tags of the objects begin that attempts have written here.
    pub family: String,
    /// Whether objects without such a tag are to go too, as with a step that a run removes.
    pub takes_all: bool,
    /// New in each write, so that no two have the same contents or ETag.
    nonce: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Only from here can it become a manifest.
    Saving,
    Abandoned,
    /// Someone is deleting the objects, so nobody may write new ones.
    Removing,
}

impl Record {
    pub fn new(state: State, attempt: &str) -> Self {
        let (attempt, family) = (attempt.to_owned(), attempt.to_owned());
        Self {
            state,
            attempt,
            family,
            takes_all: false,
            nonce: String::new(),
        }
    }

    pub fn in_state(&self, state: State) -> Self {
        Self {
            state,
            ..self.clone()
        }
    }

    /// Whether a `zarr.json` is a record. It lacks `zarr_format`, so no reader takes it for a group.
    pub fn is_in(json: &Value) -> bool {
        json["attributes"]["shardpoint"]["claim"].is_object()
    }
}

pub enum Occupant {
    Nothing,
    Record(Record, Version),
    /// A manifest, or another tool's file.
    Other(Version),
}

#[derive(Clone)]
pub struct Slot {
    pub bucket: Bucket,
    pub prefix: String,
}

impl Slot {
    pub fn of(store: &ObjectStore, checkpoint: &Path) -> io::Result<Self> {
        let (bucket, prefix) = (store.bucket.clone(), store.prefix(checkpoint)?);
        Ok(Self { bucket, prefix })
    }

    pub fn briefly(&self) -> Self {
        Self {
            bucket: self.bucket.briefly(),
            prefix: self.prefix.clone(),
        }
    }

    fn key(&self) -> String {
        format!("{}{MANIFEST_FILE}", self.prefix)
    }

    pub fn look(&self) -> io::Result<Occupant> {
        let mut head = [0; RECORD_BYTES];
        let Some(got) = if_there(self.bucket.get(&self.key(), 0, &mut [&mut head]))? else {
            return Ok(Occupant::Nothing);
        };
        let json: Value = serde_json::from_slice(&head[..got.read_bytes]).unwrap_or_default();
        Ok(
            match Record::deserialize(&json["attributes"]["shardpoint"]["claim"]) {
                Ok(record) if ids::is_id(&record.family) => Occupant::Record(record, got.version),
                _ => Occupant::Other(got.version),
            },
        )
    }

    /// Looks, but waits for a remover to end or to fall silent.
    pub fn look_when_quiet(&self) -> io::Result<Occupant> {
        let (mut last, mut since) = (String::new(), Instant::now());
        loop {
            let occupant = self.look()?;
            match &occupant {
                Occupant::Record(record, _) if record.state != State::Removing => {
                    return Ok(occupant);
                }
                Occupant::Record(record, _) if record.nonce != last => {
                    (last, since) = (record.nonce.clone(), Instant::now())
                }
                Occupant::Record(..) if since.elapsed() < LEASE => {}
                _ => return Ok(occupant),
            }
            std::thread::sleep(LOOK);
        }
    }

    /// The version of `bytes`, which no other write has, if they are what the key holds now.
    pub fn version_of(&self, bytes: &[u8]) -> io::Result<Option<Version>> {
        let mut stored = vec![0; bytes.len()];
        let got = if_there(self.bucket.get(&self.key(), 0, &mut [&mut stored]))?;
        Ok(got
            .filter(|got| got.len_bytes == bytes.len() && stored == bytes)
            .map(|got| got.version))
    }

    /// `None` if another write came first. A refusal may be of a second try, after the reply to the
    /// first was lost.
    pub fn swap_bytes(&self, condition: &Condition, bytes: &[u8]) -> io::Result<Option<Version>> {
        let put = Put {
            key: &self.key(),
            tag: "manifest",
            condition,
        };
        match self.bucket.put(&put, &[bytes]) {
            Err(cause) if matches!(cause.kind(), IoKind::AlreadyExists | IoKind::NotFound) => {
                self.version_of(bytes)
            }
            version => version.map(Some),
        }
    }

    pub fn swap(&self, condition: &Condition, record: &Record) -> io::Result<Option<Version>> {
        let record = Record {
            nonce: ids::random().map_err(io::Error::other)?,
            ..record.clone()
        };
        let json = json!({"attributes": {"shardpoint": {"claim": record}}});
        self.swap_bytes(condition, json.to_string().as_bytes())
    }

    /// Stops a save from being published, if `is_doomed`. Returns what the key holds afterwards.
    pub fn retire(&self, is_doomed: impl Fn(&Record) -> bool) -> io::Result<Occupant> {
        match self.look()? {
            Occupant::Record(record, version)
                if record.state == State::Saving && is_doomed(&record) =>
            {
                let record = record.in_state(State::Abandoned);
                match self.swap(&Condition::Is(version), &record)? {
                    Some(version) => Ok(Occupant::Record(record, version)),
                    None => self.look(),
                }
            }
            occupant => Ok(occupant),
        }
    }

    /// Makes a checkpoint no checkpoint, and leaves its objects for [`sweep`](Self::sweep).
    pub fn uncommit(&self) -> io::Result<()> {
        let condition = match self.look()? {
            Occupant::Nothing => Condition::Absent,
            Occupant::Other(version) => Condition::Is(version),
            Occupant::Record(..) => return Ok(()),
        };
        let id = ids::random().map_err(io::Error::other)?;
        let record = Record {
            takes_all: true,
            ..Record::new(State::Abandoned, &id)
        };
        if self.swap(&condition, &record)?.is_none() && matches!(self.look()?, Occupant::Other(_)) {
            return Err(io::Error::other("it was saved again meanwhile"));
        }
        Ok(())
    }

    /// Removes everything that is abandoned here, the record last. That of an unfinished save stays
    /// unless the path `is_past`: a write that still arrives would look like a damaged checkpoint.
    pub fn sweep(&self, is_past: bool) -> io::Result<()> {
        let Occupant::Record(record, version) = self.look_when_quiet()? else {
            return Ok(());
        };
        match (record.state != State::Saving)
            .then(|| self.clear(&record, version))
            .transpose()?
            .flatten()
        {
            Some(version) if is_past || record.takes_all => self.release(version),
            Some(version) => self
                .swap(&Condition::Is(version), &record.in_state(State::Abandoned))
                .map(drop),
            None => Ok(()),
        }
    }

    pub fn release(&self, version: Version) -> io::Result<()> {
        self.bucket.delete(&self.key(), &Condition::Is(version))
    }

    /// Removes the objects and uploads of `record`'s family. Returns the version of its own record,
    /// which is still in the state `Removing`, or `None` if someone else has taken over.
    pub fn clear(&self, record: &Record, version: Version) -> io::Result<Option<Version>> {
        let lease = Arc::new(Lease {
            slot: self.clone(),
            record: record.in_state(State::Removing),
            held: Mutex::new(Some((version, None))),
            failure: OnceLock::new(),
        });
        let cleared = lease.hold().and_then(|()| self.delete_all(&lease));
        let version = lease.held.lock().take().map(|held| held.0);
        if let (Err(cause), Some(version)) = (cleared, &version) {
            // So that the next need not wait for the lease to run out.
            let given_up = self.briefly().swap(
                &Condition::Is(version.clone()),
                &record.in_state(State::Abandoned),
            );
            given_up.err().inspect(|cause| log::debug!("{cause}"));
            return Err(cause);
        }
        Ok(version)
    }

    fn delete_all(&self, lease: &Arc<Lease>) -> io::Result<()> {
        let (record, held) = (&lease.record, lease.clone());
        let leased = self.bucket.guarded(Arc::new(move || held.hold()));
        let abort_all = |mut uploads: Vec<Upload>| {
            uploads
                .retain(|upload| record.takes_all || may_be_own(&upload.key[self.prefix.len()..]));
            parallel::map(uploads, |upload| leased.abort(&upload))
        };
        // A job may lack the right to this, which costs only space.
        if let Err(cause) = self.bucket.uploads(&self.prefix).and_then(abort_all) {
            log::warn!(
                "cannot abort the unfinished uploads under {:?}: {cause}",
                self.prefix
            );
        }
        let mut objects = self.bucket.list(&self.prefix, Depth::All)?.objects;
        objects.retain(|(key, _)| *key != self.key());
        parallel::map(objects, |(key, version)| {
            let tag = || Ok::<_, io::Error>(self.bucket.stat(&key)?.and_then(|stat| stat.tag));
            match record.takes_all || tag()?.is_some_and(|tag| tag.starts_with(&record.family)) {
                true => leased.delete(&key, &Condition::Is(version)),
                false => Ok(()),
            }
        })?;
        lease.hold()
    }
}

/// A listing of uploads has no tags. A save has only chunks, metadata, data files, and files in
/// directories whose names begin with `__`.
fn may_be_own(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or_default();
    key.trim_start_matches("default/").starts_with("__")
        || name
            .split_once('-')
            .is_some_and(|(attempt, _)| ids::is_id(attempt))
        || name == MANIFEST_FILE
        || name
            .strip_prefix("c.")
            .is_some_and(|index| index.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

/// The right to delete. A condition on each delete is not enough: the next save may write the same
/// bytes, which have the same ETag.
struct Lease {
    slot: Slot,
    record: Record,
    /// The record's version and when its write began, until it is lost.
    held: Mutex<Option<(Version, Option<Instant>)>>,
    /// Of a renewal, for the threads that waited for it.
    failure: OnceLock<(IoKind, String)>,
}

impl Lease {
    fn hold(&self) -> io::Result<()> {
        let mut held = self.held.lock();
        if let Some((kind, message)) = self.failure.get() {
            return Err(io::Error::new(*kind, &**message));
        }
        loop {
            let lost = || io::Error::other("another save has taken the path");
            let (version, since) = held.clone().ok_or_else(lost)?;
            if since.is_some_and(|since| since.elapsed() < RENEWAL) {
                return Ok(());
            }
            let began = Instant::now();
            let renewed = self.slot.swap(&Condition::Is(version), &self.record);
            *held = renewed
                .inspect_err(|cause| {
                    self.failure
                        .get_or_init(|| (cause.kind(), cause.to_string()));
                })?
                .map(|version| (version, Some(began)));
            if held.is_some() && began.elapsed() < LEASE / 2 {
                return Ok(());
            }
        }
    }
}

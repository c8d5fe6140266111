//! The crate's one error type.
//!
//! The code that meets a failure makes an [`Error`] with a kind and a message. Its callers add what
//! they know as the error passes through them: the file, the array, the process and the operation.
//! The text always has this order:
//!
//! `CONTEXT: process N: array "NAME", file "KEY": MESSAGE`

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error from the caller's own code: a source, additional work or a callback.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, for programs to match on.
///
/// ```
/// use shardpoint::{Checkpoint, ErrorKind};
///
/// let saved = match Checkpoint::open("memory://kinds/1") {
///     Err(error) if error.kind() == ErrorKind::NotFound => None, // Start afresh.
///     other => Some(other?),
/// };
/// assert!(saved.is_none());
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is not valid, such as a buffer of the wrong length.
    InvalidInput,
    /// An argument or a stored value is past one of the documented limits.
    Limit,
    /// The path is absent or empty, or the checkpoint lacks what was asked for.
    NotFound,
    /// The names, shapes or dtypes of a restore do not fit the checkpoint, or the processes or
    /// replicas of a save disagree.
    Mismatch,
    /// The path of a save already holds something, or a run already has a later step.
    Occupied,
    /// Stored data is missing, short or changed, or the path holds files but no manifest.
    Damaged,
    /// This build lacks something that is needed: a newer format, a URL scheme or a cargo feature.
    Unsupported,
    /// The disk is full, or a quota is used up.
    StorageFull,
    /// The operating system or an object store refused an operation.
    Io,
    /// An object store could not be reached, or kept failing until the retries ran out.
    Unavailable,
    /// The connection to the store was lost during the commit. The checkpoint is either whole or
    /// absent, but it is not known which. Open it once the store is back to find out.
    Uncertain,
    /// The save was cancelled, or the call was [interrupted](crate::Interrupt).
    Cancelled,
    /// A [`Source`](crate::Source) failed.
    Source,
    /// A [`Sink`](crate::Sink) failed.
    Sink,
    /// Additional work or a spec hook failed, so nothing was committed.
    Work,
    /// The caller's code that reads a step of a run failed.
    Reader,
    /// The callback failed. The checkpoint is committed.
    Callback,
    /// The checkpoint is in place and whole, but the last sync failed, so a power loss may undo it.
    NotDurable,
    /// This save did not start, because an earlier one failed and nobody has seen its error.
    /// [`Error::inner`] is that error. It is reported only once, so this save can be tried again.
    EarlierSave,
    /// Code that ran as part of the operation panicked.
    Panic,
    /// The call would have hung: it was made after a fork, or from inside the save it waits for.
    Misuse,
    /// A process of the job did not make the same call within the timeout.
    ProcessAbsent,
    /// A process of the job stopped sending heartbeats.
    ProcessLost,
}

/// An error, with its [kind](ErrorKind) and the process, array and file it concerns.
///
/// The message is complete: it includes the text of the [underlying error](Self::inner).
///
/// ```
/// use shardpoint::{Checkpoint, ErrorKind};
///
/// let error = Checkpoint::open("no/such/checkpoint").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotFound);
/// ```
#[derive(Clone)]
pub struct Error(Box<ErrorDetails>);

/// The contents of an [`Error`], in a form that one process can send to another.
#[derive(Clone, Serialize, Deserialize)]
pub struct ErrorDetails {
    kind: ErrorKind,
    /// The operations that were under way, outermost first.
    context: Option<String>,
    message: String,
    process: Option<usize>,
    array: Option<String>,
    key: Option<String>,
    needed_budget_bytes: Option<usize>,
    /// The underlying error. It stays behind when the details are sent.
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The process that failed, disagreed, died or never arrived, in a job of several processes. If
    /// more than one did, the message names them all.
    pub fn process(&self) -> Option<usize> {
        self.0.process
    }

    /// The name of the array concerned.
    pub fn array(&self) -> Option<&str> {
        self.0.array.as_deref()
    }

    /// The chunk or other file concerned, as a path inside the checkpoint.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// The underlying error, such as an [`io::Error`] or what a source returned, for the caller to
    /// downcast. It is present only in the process in which the failure happened.
    pub fn inner(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.source.as_deref()
    }

    /// The smallest budget that would work, if this error says that the budget is too small for an
    /// encoding or a store.
    #[doc(hidden)]
    pub fn needed_budget_bytes(&self) -> Option<usize> {
        self.0.needed_budget_bytes
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails {
            kind,
            context: None,
            message: message.into(),
            process: None,
            array: None,
            key: None,
            needed_budget_bytes: None,
            source: None,
        }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn small_budget(budget_bytes: usize, needed_bytes: usize) -> Self {
        let mut error = Self::invalid(format!(
            "the budget of {budget_bytes} bytes is too small: this encoding or store needs a \
             minimum of {needed_bytes} bytes"
        ));
        error.0.needed_budget_bytes = Some(needed_bytes);
        error
    }

    pub(crate) fn limit(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Limit, message)
    }

    pub(crate) fn damaged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    /// Wraps `cause`, whose text follows `what` in the message.
    pub(crate) fn caused(kind: ErrorKind, what: &str, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        let mut error = Self::new(kind, format!("{what}: {cause}"));
        error.0.source = Some(cause.into());
        error
    }

    /// Wraps an I/O error. `action` completes the words "cannot ...".
    pub(crate) fn io(action: &str, cause: io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::StorageFull,
            io::ErrorKind::HostUnreachable => ErrorKind::Unavailable,
            _ => ErrorKind::Io,
        };
        Self::caused(kind, &format!("cannot {action}"), cause)
    }

    pub(crate) fn io_at(action: &str, path: &Path, cause: io::Error) -> Self {
        Self::io(&format!("{action} {path:?}"), cause)
    }

    /// Turns the payload of a caught panic into an error.
    pub(crate) fn panic(payload: &(dyn Any + Send)) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("no message");
        Self::new(ErrorKind::Panic, format!("panicked: {text}"))
    }

    /// Whether descriptors, memory or retries ran out. Such an error says nothing about the state
    /// of the file concerned, so it must not be taken for damage.
    pub(crate) fn is_out_of_resources(&self) -> bool {
        let cause = self.inner().and_then(|cause| cause.downcast_ref());
        self.kind() == ErrorKind::Unavailable
            || matches!(
                cause.and_then(Errno::from_io_error),
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)
            )
    }

    /// Changes the kind to `Occupied` if the cause is a conditional write that the store refused.
    pub(crate) fn occupied_if_refused(self) -> Self {
        let cause = self.inner().and_then(|cause| cause.downcast_ref());
        match cause.map(io::Error::kind) {
            Some(io::ErrorKind::AlreadyExists) => self
                .with_kind(ErrorKind::Occupied)
                .within("another writer came first"),
            _ => self,
        }
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Changes the kind `InvalidInput` to `Damaged`. Arguments and stored values go through the
    /// same checks, and a stored value that fails one is not the caller's mistake.
    pub(crate) fn invalid_to_damaged(self) -> Self {
        match self.kind() {
            ErrorKind::InvalidInput => self.with_kind(ErrorKind::Damaged),
            _ => self,
        }
    }

    /// Names the process concerned, unless the error already names one.
    pub(crate) fn with_process(mut self, process: usize) -> Self {
        self.0.process.get_or_insert(process);
        self
    }

    /// Whether a process has died, or has never come.
    pub(crate) fn is_of_lost_process(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::ProcessLost | ErrorKind::ProcessAbsent
        )
    }

    pub(crate) fn to_details(&self) -> ErrorDetails {
        (*self.0).clone()
    }

    pub(crate) fn from_details(details: ErrorDetails) -> Self {
        Self(Box::new(details))
    }

    /// Names the array concerned, unless the error already names one.
    pub(crate) fn with_array(mut self, name: &str) -> Self {
        self.0.array.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Names the file concerned, unless the error already names one.
    pub(crate) fn with_key(mut self, key: &str) -> Self {
        self.0.key.get_or_insert_with(|| key.to_owned());
        self
    }

    /// Puts the directory `dir` in front of the error's key. An error without a key gets `dir`.
    pub(crate) fn in_dir(mut self, dir: &str) -> Self {
        self.0.key = Some(
            self.0
                .key
                .map_or(dir.to_owned(), |key| format!("{dir}/{key}")),
        );
        self
    }

    /// Names the `part` of the array or file that is concerned, such as one node of a tree. It is
    /// printed after the array and the file, and before the message.
    pub(crate) fn within(mut self, part: impl fmt::Display) -> Self {
        self.0.message = format!("{part}: {}", self.0.message);
        self
    }

    /// Appends advice on what to do.
    pub(crate) fn advise(mut self, advice: &str) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// Names the operation that failed. It is printed first, before any earlier context.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.context = Some(match self.0.context.take() {
            Some(inner) => format!("{context}: {inner}"),
            None => context.to_string(),
        });
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(context) = &self.0.context {
            write!(f, "{}: ", without_password(context))?;
        }
        if let Some(process) = self.0.process {
            write!(f, "process {process}: ")?;
        }
        match (&self.0.array, &self.0.key) {
            (Some(array), Some(key)) => write!(f, "array {array:?}, file {key:?}: ")?,
            (Some(array), None) => write!(f, "array {array:?}: ")?,
            (None, Some(key)) => write!(f, "file {key:?}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

// `source` is left out. The message includes the underlying error, so error reporters would print
// that a second time.
impl std::error::Error for Error {}

/// Hides the credentials in a URL such as `s3://KEY:SECRET@bucket`. Other tools take that form.
/// Shardpoint refuses it, and its message must not repeat the secret.
fn without_password(text: &str) -> Cow<'_, str> {
    let hide = || {
        let (before, url) = text.split_once("://")?;
        let (user, after) = url.split_once('@')?;
        user.split('/')
            .next()?
            .contains(':')
            .then(|| format!("{before}://[secret]@{after}"))
    };
    hide().map_or(text.into(), Cow::Owned)
}

/// Quotes the first names or numbers of a list, for a message.
pub(crate) fn list_names(names: &[impl fmt::Debug]) -> String {
    const SHOWN: usize = 20;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|n| format!("{n:?}")).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}

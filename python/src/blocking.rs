//! Blocking calls that release the GIL, and that Ctrl-C interrupts.
//!
//! Python runs signal handlers only on its main thread, and a handler may itself save. So a call from
//! that thread runs on another, while the main one looks for signals and holds none of the library's
//! locks.

use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, RecvTimeoutError, Sender};
use pyo3::prelude::*;
use shardpoint::{ErrorKind, Interrupt};

use crate::error::OrRaise;
use crate::import::Import;

pub const LOOK_FOR_SIGNALS: Duration = Duration::from_millis(50);

type Errand<'e> = Box<dyn FnOnce(Python<'_>) + Send + 'e>;

/// The thread that made a call. The frameworks keep their current device and mesh in it.
pub struct Caller<'e>(Option<Sender<Errand<'e>>>);

impl<'e> Caller<'e> {
    pub fn run<T: Send + 'e>(&self, errand: impl FnOnce(Python<'_>) -> T + Send + 'e) -> T {
        let Some(errands) = &self.0 else {
            return Python::attach(errand);
        };
        let (answer, answered) = channel::bounded(1);
        drop(errands.send(Box::new(move |py| drop(answer.send(errand(py))))));
        answered
            .recv()
            .expect("the caller serves until the call ends")
    }
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    static MAIN: Import = Import::new("threading", "main_thread");
    static OWN: Import = Import::new("threading", "get_ident");
    MAIN.get(py)?
        .call0()?
        .getattr("ident")?
        .eq(OWN.get(py)?.call0()?)
}

pub fn call<T: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> shardpoint::Result<T> + Send,
) -> PyResult<T> {
    call_with_caller(py, |_| body())
}

/// It returns only once `body` has, even after a signal, as that may be using the caller's arrays.
pub fn call_with_caller<'e, T: Send>(
    py: Python<'_>,
    body: impl FnOnce(&Caller<'e>) -> shardpoint::Result<T> + Send,
) -> PyResult<T> {
    if !is_main_thread(py)? {
        return py.detach(|| body(&Caller(None))).or_raise();
    }
    let (interrupt, (errands, wanted)) = (&Interrupt::new(), channel::bounded::<Errand<'e>>(1));
    let (outcome, raised) = py.detach(|| {
        thread::scope(|scope| {
            let worker = thread::Builder::new()
                .name("shardpoint-call".to_owned())
                .spawn_scoped(scope, move || {
                    interrupt.watch(|| body(&Caller(Some(errands))))
                })?;
            let mut raised = None;
            loop {
                match wanted.recv_timeout(LOOK_FOR_SIGNALS) {
                    Ok(errand) => Python::attach(errand),
                    Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) if raised.is_none() => {
                        raised = Python::attach(|py| py.check_signals()).err();
                        raised.iter().for_each(|_| interrupt.trigger());
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
            let outcome = worker
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok::<_, std::io::Error>((outcome, raised))
        })
    })?;
    let Some(raised) = raised else {
        return outcome.or_raise();
    };
    if let Some(error) = outcome
        .err()
        .filter(|error| error.kind() != ErrorKind::Cancelled)
    {
        log::error!(target: "shardpoint", "{error}");
    }
    Err(raised)
}

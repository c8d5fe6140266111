//! A framework's way to send bytes between processes, as the library's `Transport`.

use pyo3::prelude::*;
use shardpoint::{BoxError, Transport};

/// The object is a `Transport` in Python.
pub struct FrameworkTransport(pub Py<PyAny>);

impl FrameworkTransport {
    /// Calls a method whose last two arguments are the address and the length of a message.
    fn transfer(
        &self,
        name: &str,
        process: Option<usize>,
        tag: u8,
        message: (usize, usize),
    ) -> Result<(), BoxError> {
        let (address, len_bytes) = message;
        Python::attach(|py| {
            let called = self
                .0
                .call_method1(py, name, (process, tag, address, len_bytes));
            // The exception's traceback would keep views of the message alive.
            called.map(drop).map_err(|error| error.to_string().into())
        })
    }
}

impl Transport for FrameworkTransport {
    fn connect(&self, id: &str) -> Result<(), BoxError> {
        Ok(Python::attach(|py| {
            self.0.call_method1(py, "connect", (id,)).map(drop)
        })?)
    }

    fn send(&self, to: usize, tag: u8, bytes: &[u8]) -> Result<(), BoxError> {
        self.transfer(
            "send",
            Some(to),
            tag,
            (bytes.as_ptr().expose_provenance(), bytes.len()),
        )
    }

    fn receive(&self, from: Option<usize>, tag: u8, bytes: &mut [u8]) -> Result<(), BoxError> {
        self.transfer(
            "receive",
            from,
            tag,
            (bytes.as_mut_ptr().expose_provenance(), bytes.len()),
        )
    }

    fn abort(&self) {
        if let Err(error) = Python::attach(|py| self.0.call_method0(py, "abort").map(drop)) {
            log::error!(target: "shardpoint", "cannot abort the transfers: {error}");
        }
    }
}

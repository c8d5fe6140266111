//! Builds the library's checkpointer from the options of `shardpoint.Checkpointer`.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardpoint::{BoxError, Checkpointer, Coordinator, Layout, Process};

use crate::error::{OrRaise, invalid};
use crate::transport::FrameworkTransport;

/// The default liveness timeout with a framework's store. Heartbeats through Python need the GIL,
/// which the job's other threads may hold for long.
const LIVENESS_WITH_GIL: Duration = Duration::from_secs(60);

#[derive(FromPyObject)]
pub struct CheckpointerSettings {
    budget: Option<String>,
    budget_share: f64,
    layout: String,
    max_file_size: Option<String>,
    compression: Option<String>,
    io_threads: Option<usize>,
    arrival_timeout: Option<f64>,
    liveness_timeout: Option<f64>,
    request_timeout: Option<f64>,
    retry_timeout: Option<f64>,
    /// The job that a framework knows of. Without one, the launcher's variables decide.
    job: Option<Job>,
    /// Tells this checkpointer from the job's others at the same path.
    serial: u64,
}

#[derive(FromPyObject)]
struct Job {
    index: usize,
    count: usize,
    store: Option<Py<PyAny>>,
    transport: Option<Py<PyAny>>,
}

/// A framework's key-value store, which is a `KeyValueStore` in Python.
struct FrameworkStore(Py<PyAny>);

impl Coordinator for FrameworkStore {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), BoxError> {
        let put = |py: Python<'_>| {
            self.0
                .call_method1(py, "put", (key, PyBytes::new(py, value)))
                .map(drop)
        };
        Ok(Python::attach(put)?)
    }

    fn get(&self, key: &str, _timeout: Duration) -> Result<Option<Vec<u8>>, BoxError> {
        let get = |py: Python<'_>| self.0.call_method1(py, "get", (key,))?.extract(py);
        Ok(Python::attach(get)?)
    }

    fn delete(&self, key: &str) -> Result<(), BoxError> {
        Ok(Python::attach(|py| {
            self.0.call_method1(py, "delete", (key,)).map(drop)
        })?)
    }
}

/// Converts the option `name`. Infinity means no limit.
pub fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds == f64::INFINITY {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        invalid(format!(
            "`{name}` is {seconds}, which is no number of seconds"
        ))
    })
}

/// Parses a size. `what` names the option.
fn size_bytes(what: &str, text: &str) -> PyResult<usize> {
    let size = text.trim().parse::<ByteSize>().map_err(|_| {
        invalid(format!(
            "{what} {text:?} is no size; give bytes, or text such as \"256MiB\""
        ))
    })?;
    Ok(size.as_u64() as usize)
}

impl CheckpointerSettings {
    pub fn layout(&self) -> PyResult<Layout> {
        self.layout.parse().or_raise()
    }

    fn process(&self) -> shardpoint::Result<Process> {
        let process = match &self.job {
            Some(job) if job.count == 1 => return Ok(Process::alone()),
            Some(job) => Process::in_framework(job.index, job.count)?,
            None => Process::from_launcher()?,
        };
        let name = match self.serial {
            0 => process.job().to_owned(),
            serial => format!("{} {serial}", process.job()),
        };
        Ok(process.with_job(name))
    }

    pub fn build(self, py: Python<'_>) -> PyResult<Checkpointer> {
        let mut builder = Checkpointer::builder()
            .process(self.process().or_raise()?)
            .budget_share(self.budget_share)
            .layout(self.layout()?);
        let (store, transport) = (self.job).map_or((None, None), |job| (job.store, job.transport));
        if let Some(transport) = transport {
            builder = builder.transport(Arc::new(FrameworkTransport(transport)));
        }
        if let Some(store) = store {
            builder = builder
                .coordinator(Arc::new(FrameworkStore(store)))
                .liveness_timeout(LIVENESS_WITH_GIL);
        }
        if let Some(text) = self.budget {
            builder = builder.budget_bytes(size_bytes("the budget", &text)?);
        }
        if let Some(text) = self.max_file_size {
            builder = builder.max_file_bytes(size_bytes("`max_file_size`", &text)?);
        }
        if let Some(name) = self.compression {
            builder = builder.compression(name.parse().or_raise()?);
        }
        if let Some(threads) = self.io_threads {
            builder = builder.io_threads(threads);
        }
        if let Some(timeout) = self.arrival_timeout {
            builder = builder.arrival_timeout(seconds("arrival_timeout", timeout)?);
        }
        if let Some(timeout) = self.liveness_timeout {
            builder = builder.liveness_timeout(seconds("liveness_timeout", timeout)?);
        }
        if let Some(timeout) = self.request_timeout {
            builder = builder.request_timeout(seconds("request_timeout", timeout)?);
        }
        if let Some(timeout) = self.retry_timeout {
            builder = builder.retry_timeout(seconds("retry_timeout", timeout)?);
        }
        py.detach(|| builder.build()).or_raise()
    }
}

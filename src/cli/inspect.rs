//! `shardpoint ls`, which lists a model or a run, and `shardpoint verify`, which reads all of one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::ExitCode;

use crate::{Checkpointer, Error, ErrorKind, HostPart, Metadata, Run, Sharding, Verification};
use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::{Map, Value, json};

use super::entry::{self, Entry};
use super::model::{self, Model};
use super::output::{self, count, print};
use super::{orbax_notes, steps};

/// How often `verify` lists a run whose job prunes each step before it is read to the end.
const MOST_LISTINGS: usize = 100;

pub fn list(path: &Path, as_json: bool) -> Result<ExitCode> {
    if let Some(run) = steps::find(path)? {
        return steps::list(&run, as_json);
    }
    let model = Model::open(path, &model::reader()?)?;
    if as_json {
        print(&to_json(&model)?.to_string())?;
        return Ok(ExitCode::SUCCESS);
    }
    let describe = |entry: &Entry| {
        let mut remarks = Vec::from_iter(entry.sharding.iter().map(describe_sharding));
        remarks.extend(entry.is_frozen.then(|| "frozen".to_owned()));
        [
            output::plain(&entry.name),
            entry.dtype.to_string(),
            format!("{:?}", entry.shape),
            ByteSize(entry.size_bytes() as u64).to_string(),
            remarks.join(", "),
        ]
    };
    let rows: Vec<_> = model.entries.iter().map(describe).collect();
    let [w0, w1, w2, w3] = [0, 1, 2, 3].map(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0).min(100)
    });
    for [name, dtype, shape, size, remarks] in &rows {
        print(format!("{name:w0$}  {dtype:w1$}  {shape:w2$}  {size:>w3$}  {remarks}").trim_end())?;
    }
    for key in orbax_notes::users_keys(&model.metadata).filter(|&key| key != Metadata::PYTHON_TREE)
    {
        print(&format!(
            "metadata {key} = {}",
            model.metadata.to_text(key)?
        ))?;
    }
    let processes = model.process_metadata()?;
    for key in BTreeSet::from_iter(processes.iter().flat_map(Metadata::keys)) {
        print(&format!("process metadata {key}"))?;
    }
    for (place, what) in model.checkpoint.unreadable() {
        print(&format!("unreadable {place}: {what}"))?;
    }
    for name in model.blob_names() {
        print(&format!("blob {name}"))?;
    }
    print(&summary(&model))?;
    Ok(ExitCode::SUCCESS)
}

fn summary(model: &Model) -> String {
    let size = ByteSize(entry::total_bytes(&model.entries) as u64);
    format!("{}, {size}", count(model.entries.len(), "array"))
}

fn describe_sharding(sharding: &Sharding) -> String {
    let Some((mesh, partition)) = sharding.mesh().zip(sharding.partition()) else {
        return count(sharding.device_count(), "explicit region");
    };
    if partition.is_empty() {
        return format!("replicated on {mesh}");
    }
    let axis = |names: &Vec<String>| {
        if names.is_empty() {
            "-".to_owned()
        } else {
            names.join("*")
        }
    };
    format!(
        "[{}] on {mesh}",
        Vec::from_iter(partition.iter().map(axis)).join(", ")
    )
}

fn to_json(model: &Model) -> Result<Value> {
    let arrays = model.entries.iter().map(|entry| {
        let sharding = entry
            .sharding
            .as_ref()
            .map(|sharding| sharding_to_json(sharding, entry));
        Ok(json!({
            "name": entry.name,
            "shape": entry.shape,
            "dtype": entry.dtype,
            "bytes": entry.size_bytes(),
            "path": entry.path,
            "frozen": entry.is_frozen,
            "sharding": sharding.transpose()?,
        }))
    });
    Ok(json!({
        "layout": model.checkpoint.layout().map(|layout| layout.to_string()),
        "arrays": arrays.collect::<Result<Vec<_>>>()?,
        "metadata": metadata_to_json(&model.metadata)?,
        "blobs": model.blob_names(),
        "unreadable": BTreeMap::from_iter(model.checkpoint.unreadable()),
    }))
}

fn sharding_to_json(sharding: &Sharding, entry: &Entry) -> Result<Value> {
    if let Some(mesh) = sharding.mesh() {
        let axes: Vec<_> = mesh.axes().collect();
        return Ok(json!({"mesh": axes, "partition": sharding.partition()}));
    }
    let regions = sharding.regions(&entry.shape)?;
    let bounds = regions
        .iter()
        .map(|region| Vec::from_iter(region.ranges().iter().map(|range| [range.start, range.end])));
    Ok(json!({"regions": Vec::from_iter(bounds)}))
}

/// The metadata as JSON. A value that JSON cannot hold, such as infinity, becomes the string of its
/// text.
fn metadata_to_json(metadata: &Metadata) -> Result<Map<String, Value>> {
    let entry = |key: &str| {
        let text = metadata.to_text(key)?;
        let exact = serde_json::from_str(&text)
            .ok()
            .filter(|v: &Value| format!("{v}") == text);
        Ok((key.to_owned(), exact.unwrap_or(Value::String(text))))
    };
    metadata.keys().map(entry).collect()
}

/// What `verify` has found in one checkpoint or model.
struct VerifyReport {
    lines: Vec<String>,
    is_whole: bool,
}

impl VerifyReport {
    /// Prints the lines, each with `label` in front.
    fn print(&self, label: &str) -> Result<()> {
        (self.lines.iter()).try_for_each(|line| print(&format!("{label}{line}")))
    }
}

pub fn verify(path: &Path) -> Result<ExitCode> {
    let reader = model::reader()?;
    let is_whole = match steps::find(path)? {
        Some(run) => verify_run(&run, path, &reader)?,
        None => {
            let report = match reader.open(path).and_then(|saved| saved.host_part(true)) {
                Ok(Some(part)) => report_on_part(part, None),
                _ => verify_model(&Model::open(path, &reader)?)?,
            };
            report.print("")?;
            report.is_whole
        }
    };
    Ok(if is_whole {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Verifies each step of a run, and returns whether all are whole. It passes over those that a
/// running job removes meanwhile, and lists the run again if that leaves none.
fn verify_run(run: &Run, path: &Path, reader: &Checkpointer) -> Result<bool> {
    for _ in 0..MOST_LISTINGS {
        let steps = run.checkpoints()?;
        ensure!(!steps.is_empty(), "the run {path:?} has no step");
        let mut are_whole = Vec::new();
        for (step, path) in steps {
            let verify = || match reader.open(&path).and_then(|saved| saved.host_part(true)) {
                Ok(Some(part)) => Ok(report_on_part(part, run.check_complete(step).err())),
                _ => Model::open(&path, reader).and_then(|model| verify_model(&model)),
            };
            let verified = match verify() {
                // The step was removed while it was read. After a rewind, another step may have its
                // number already.
                Err(error) if is_not_found(&error) => verify(),
                verified => verified,
            };
            let report = verified.unwrap_or_else(|error| VerifyReport {
                lines: vec![format!("{error:#}")],
                is_whole: false,
            });
            if report.is_whole || !steps::is_gone(run, step) {
                report.print(&format!("step {step}: "))?;
                are_whole.push(report.is_whole);
            } else {
                print(&format!(
                    "step {step}: passed over, as it was removed meanwhile"
                ))?;
            }
        }
        if !are_whole.is_empty() {
            return Ok(!are_whole.contains(&false));
        }
    }
    bail!("the job of the run {path:?} removes each step before it can be read to the end")
}

fn is_not_found(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<crate::Error>()).is_some_and(|error| error.kind() == ErrorKind::NotFound)
}

/// Reports on one host's part of a step. `lacking` names a file that this host should have.
fn report_on_part(part: HostPart, lacking: Option<Error>) -> VerifyReport {
    let mut lines = Vec::from_iter(part.damage.iter().map(ToString::to_string));
    lines.extend(
        lacking
            .filter(|_| part.damage.is_empty())
            .map(|error| error.to_string()),
    );
    let is_whole = lines.is_empty();
    let verdict = if is_whole { "ok" } else { "damaged" };
    lines.push(format!("{verdict}: {}", steps::describe_part(&part)));
    VerifyReport { lines, is_whole }
}

fn verify_model(model: &Model) -> Result<VerifyReport> {
    let bar = output::progress_bar("verifying", entry::total_bytes(&model.entries))?;
    let found = model
        .checkpoint
        .verify_with_progress(|bytes| bar.inc(bytes))?;
    drop(bar);
    let caveat = match model.is_safetensors() && found.unchecked_arrays > 0 {
        true => " (safetensors has no checksums, so changed values cannot be seen)".to_owned(),
        false => caveats(&found),
    };
    let damage = found.damage;
    let mut lines = Vec::from_iter(damage.iter().map(ToString::to_string));
    let files = BTreeSet::from_iter(damage.iter().map(|error| error.key()));
    let is_whole = damage.is_empty();
    lines.push(match is_whole {
        true => format!("ok: {}{caveat}", summary(model)),
        false => format!("damaged: {}{caveat}", count(files.len(), "file")),
    });
    Ok(VerifyReport { lines, is_whole })
}

/// Says what a verification could not vouch for in another tool's arrays.
fn caveats(found: &Verification) -> String {
    let mut caveats = String::new();
    if found.absent_chunks > 0 {
        let chunks = count(found.absent_chunks as usize, "absent chunk");
        caveats += &format!(" (cannot vouch for {chunks}, read as the fill value)");
    }
    if found.unchecked_arrays > 0 {
        let arrays = count(found.unchecked_arrays, "array");
        caveats += &format!(" (no checksums in {arrays}, so changed values may go unseen)");
    }
    caveats
}

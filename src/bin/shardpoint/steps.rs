//! `shardpoint prune`, and what the other commands make of a run.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use serde_json::json;
use shardpoint::{ErrorKind, Keep, Run};

use crate::model;
use crate::output::{count, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// The directory of a run
    run: PathBuf,
    /// Keep the newest N steps
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    keep_last: u64,
    /// Also keep the steps whose number is a multiple of N
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    keep_every: Option<u64>,
    /// Only print what would be removed
    #[arg(long)]
    dry_run: bool,
}

/// The run at `path`, if there is one.
pub fn find(path: &Path) -> Result<Option<Run>> {
    let run = Run::builder(path).checkpointer(model::reader()?);
    // Whatever else the path is, opening it as that says what is wrong with it.
    match run.open().and_then(|run| Ok(run.exists()?.then_some(run))) {
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.into()),
        found => Ok(found.unwrap_or_default()),
    }
}

/// The newest step if `path` is a run, and else `path`.
pub fn newest(path: &Path) -> Result<PathBuf> {
    let Some(run) = find(path)? else {
        return Ok(path.to_owned());
    };
    let (step, newest) = run
        .checkpoints()?
        .pop()
        .with_context(|| format!("the run {path:?} has no step"))?;
    log::warn!("{path:?} is a run: taking its newest step, {step}");
    Ok(newest)
}

pub fn list(run: &Run, as_json: bool) -> Result<ExitCode> {
    let steps = run.checkpoints()?;
    if as_json {
        print(&json!({"steps": Vec::from_iter(steps.iter().map(|step| step.0))}).to_string())?;
        return Ok(ExitCode::SUCCESS);
    }
    let width = steps.last().map_or(0, |step| step.0.to_string().len());
    for (step, path) in &steps {
        let description = match run.checkpointer().open(path) {
            Ok(saved) => {
                let bytes = saved.arrays().iter().map(|array| array.size_bytes() as u64);
                let size = bytesize::ByteSize(bytes.fold(0, u64::saturating_add));
                format!("{}, {size}", count(saved.arrays().len(), "array"))
            }
            Err(error) => error.to_string(),
        };
        print(&format!("step {step:width$}  {description}"))?;
    }
    print(&count(steps.len(), "step"))?;
    Ok(ExitCode::SUCCESS)
}

pub fn prune(arguments: &Arguments) -> Result<ExitCode> {
    let (path, last) = (&arguments.run, Keep::last(arguments.keep_last as usize));
    let keep = arguments.keep_every.into_iter().fold(last, Keep::every);
    let run = Run::builder(path)
        .checkpointer(model::reader()?)
        .keep(keep)
        .open()?;
    let steps = run.steps()?;
    ensure!(
        run.exists()?,
        "cannot prune {path:?}: there is no run: no step was saved there"
    );
    let (removed, verb) = match arguments.dry_run {
        true => (run.prunable()?, "would remove"),
        false => (run.prune()?, "removed"),
    };
    for step in &removed {
        print(&format!("{verb} step {step}"))?;
    }
    let kept = steps
        .iter()
        .filter(|step| removed.binary_search(step).is_err());
    print(&format!(
        "{verb} {}, leaving {}",
        count(removed.len(), "step"),
        kept.count()
    ))?;
    Ok(ExitCode::SUCCESS)
}

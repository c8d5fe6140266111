//! `shardpoint prune`, and what the other commands make of a run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::{ErrorKind, HostPart, Keep, Run};
use anyhow::{Context, Result, ensure};
use clap::value_parser;
use serde_json::json;

use super::model;
use super::output::{count, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// The directory of a run
    run: PathBuf,
    /// Keep the newest N steps, beside those that the run's own rules keep or its mirror lacks
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    #[arg(required_unless_present = "step")]
    keep_last: Option<u64>,
    /// Keep the steps whose number is a multiple of N, in place of the run's own multiples
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    keep_every: Option<u64>,
    /// Remove this step and no other, whatever rule keeps it
    #[arg(long, value_name = "STEP", conflicts_with_all = ["keep_last", "keep_every"])]
    step: Vec<u64>,
    /// Only print what would be removed
    #[arg(long)]
    dry_run: bool,
}

/// The run at `path`, if there is one.
pub fn find(path: &Path) -> Result<Option<Run>> {
    let run = Run::builder(path).checkpointer(model::reader()?);
    // Any other error is ignored. The caller goes on to open the path as a model, and that says
    // what is wrong with it.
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

/// What `ls` has to say of one step.
enum StepStatus {
    /// The step is whole. The text gives the number of its arrays and their size.
    Complete(String),
    /// The step lacks something, which the text names.
    Incomplete(String),
    /// The step cannot be opened, which may be no fault of its own. The text says why.
    Unread(String),
    /// The step has been pruned since it was listed.
    Gone,
}

fn examine(run: &Run, step: u64, path: &Path) -> StepStatus {
    let summary = run.checkpointer().open(path).and_then(|saved| {
        // Another tool's checkpoint has no manifest that lists its files.
        if saved.layout().is_some() && path.ends_with(step.to_string()) {
            run.check_complete(step)?;
        }
        let bytes = saved.arrays().iter().map(|array| array.size_bytes() as u64);
        let size = bytesize::ByteSize(bytes.fold(0, u64::saturating_add));
        let part = saved
            .host_part(false)?
            .map(|own| format!("; {}", describe_part(&own)));
        let arrays = count(saved.arrays().len(), "array");
        Ok(format!("{arrays}, {size}{}", part.unwrap_or_default()))
    });
    match summary {
        Ok(summary) => StepStatus::Complete(summary),
        Err(_) if is_gone(run, step) => StepStatus::Gone,
        Err(error) if error.kind() == ErrorKind::Damaged => {
            StepStatus::Incomplete(error.to_string())
        }
        Err(error) => StepStatus::Unread(error.to_string()),
    }
}

/// Says what a host holds of a step, and what lies elsewhere.
pub fn describe_part(part: &HostPart) -> String {
    let files =
        |number, bytes| format!("{} ({})", count(number, "file"), bytesize::ByteSize(bytes));
    let here = files(part.files_here, part.bytes_here);
    if part.files_elsewhere == 0 {
        return format!("this host has all {here}");
    }
    let elsewhere = files(part.files_elsewhere, part.bytes_elsewhere);
    format!(
        "this host has {here}, and other hosts {elsewhere}, {}",
        part.other_hosts.join(", and ")
    )
}

/// Whether a step that was listed has since been removed, as a running job's are.
pub fn is_gone(run: &Run, step: u64) -> bool {
    run.steps().is_ok_and(|steps| !steps.contains(&step))
}

/// Prints the steps of a run, for `ls`.
pub fn list(run: &Run, as_json: bool) -> Result<ExitCode> {
    let examined =
        (run.checkpoints()?.into_iter()).map(|(step, path)| (step, examine(run, step, &path)));
    let steps = Vec::from_iter(examined.filter(|(_, status)| !matches!(status, StepStatus::Gone)));
    if as_json {
        let mut listing = json!({"steps": Vec::from_iter(steps.iter().map(|step| step.0))});
        let incomplete = (steps.iter()).filter(|step| matches!(step.1, StepStatus::Incomplete(_)));
        let incomplete = Vec::from_iter(incomplete.map(|step| step.0));
        if !incomplete.is_empty() {
            listing["incomplete"] = json!(incomplete);
        }
        print(&listing.to_string())?;
        return Ok(ExitCode::SUCCESS);
    }
    let width = steps.last().map_or(0, |step| step.0.to_string().len());
    for (step, status) in &steps {
        match status {
            StepStatus::Complete(text) | StepStatus::Unread(text) => {
                print(&format!("step {step:width$}  {text}"))?
            }
            StepStatus::Incomplete(why) => {
                print(&format!("step {step:width$}  incomplete: {why}"))?
            }
            StepStatus::Gone => {}
        }
    }
    print(&count(steps.len(), "step"))?;
    Ok(ExitCode::SUCCESS)
}

pub fn prune(arguments: &Arguments) -> Result<ExitCode> {
    let path = &arguments.run;
    let last = (arguments.keep_last).map_or_else(Keep::all, |last| Keep::last(last as usize));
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
    let named = BTreeSet::from_iter(arguments.step.iter().copied());
    for step in &named {
        ensure!(
            steps.contains(step),
            "cannot prune {path:?}: there is no step {step}"
        );
    }
    let verb = if arguments.dry_run {
        "would remove"
    } else {
        "removed"
    };
    let removed = match arguments.dry_run {
        _ if !named.is_empty() => Vec::from_iter(named.iter().copied()),
        true => run.prunable()?,
        false => run.prune()?,
    };
    for step in &removed {
        if named.contains(step) && !arguments.dry_run {
            run.delete(*step)?;
        }
        print(&format!("{verb} step {step}"))?;
    }
    if !named.is_empty() && !arguments.dry_run {
        // With `--step` the rule is to keep all, so this prune removes no step. It only frees the
        // frozen arrays that no remaining step needs.
        run.wait_until_finished()?;
        run.prune()?;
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

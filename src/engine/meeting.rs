//! The start of a save by several processes: nothing is written until all have come and agree.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::output::Output;
use super::replicas::{self, Scrutiny, Sums};
use crate::cluster::outline::{Holdings, Outline};
use crate::cluster::round::Round;
use crate::error::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
struct Proposal {
    attempt: String,
    digest: u64,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    /// Only if its digest is not the proposal's.
    outline: Option<Outline>,
    holdings: Holdings,
    values: Values,
    replicas: Option<Sums>,
}

/// What messages call each value that is stored once for all processes, and its checksum if
/// replicas are checked.
pub type Values = BTreeMap<String, Option<u32>>;

pub fn follow(round: &Round, output: &impl Output, replicas: Option<Sums>) -> Result<()> {
    let (proposal, own) = (round.receive::<Proposal>()?, output.description());
    output.join(&proposal.attempt)?;
    round.post(&Answer {
        outline: (proposal.digest != own.digest).then(|| own.outline.clone()),
        holdings: own.holdings.clone(),
        values: output.values(scrutiny(&replicas) == Some(Scrutiny::Whole))?,
        replicas,
    })?;
    round.receive()
}

pub fn lead(round: &Round, output: &impl Output, replicas: Option<Sums>) -> Result<()> {
    let own = output.description();
    round.post(&Proposal {
        attempt: output.lead(),
        digest: own.digest,
    })?;
    let values = output.values(scrutiny(&replicas) == Some(Scrutiny::Whole))?;
    let answers: Vec<Answer> = round.collect()?;
    for (process, answer) in (1..).zip(&answers) {
        let agrees = match &answer.outline {
            Some(outline) => Err(own.outline.difference(outline)),
            None if scrutiny(&answer.replicas) != scrutiny(&replicas) => Err(mismatch(
                "only one of it and process 0 checks replicas; all must, or none".to_owned(),
            )),
            None => compare(&values, &answer.values),
        };
        agrees.map_err(|error| error.with_process(process))?;
    }
    let holdings = [&own.holdings]
        .into_iter()
        .chain(answers.iter().map(|a| &a.holdings));
    own.outline.check_holdings(&Vec::from_iter(holdings))?;
    let sums = (replicas.into_iter()).chain(answers.into_iter().flat_map(|a| a.replicas));
    replicas::compare(&Vec::from_iter(sums), |array| own.outline.name(array))?;
    output.clear()?;
    round.post(&())
}

fn scrutiny(sums: &Option<Sums>) -> Option<Scrutiny> {
    sums.as_ref().map(|sums| sums.scrutiny)
}

/// Only the leader's values are stored, so a follower may lack some, but have no others.
fn compare(leaders: &Values, followers: &Values) -> Result<()> {
    let Some((value, _)) = (followers.iter()).find(|&(value, sum)| leaders.get(value) != Some(sum))
    else {
        return Ok(());
    };
    let fault = match leaders.contains_key(value) {
        true => format!("its {value} differs from that of process 0"),
        false => format!("it has the {value}, which process 0 lacks"),
    };
    Err(mismatch(fault).advise(replicas::ADVICE))
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}

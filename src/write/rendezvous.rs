//! The rendezvous at the start of a save: nothing is written until all processes have come and
//! agree.
//!
//! 1. Each process computes the [`LocalDigests`] of its arrays.
//! 2. The leader posts a [`Proposal`], and each follower replies with how it differs from that.
//! 3. The leader checks the replies, and lets all processes begin to write.
//!
//! If any process has no [`SharedPlan`] or another one than the leader, all agree on a new one, and
//! step 2 begins again. A process whose own arrays have changed does that before its snapshot, with
//! [`call_for_plan`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use super::active_save::ActiveSave;
use super::committer::Committer;
use super::compare::differences::{self, Comparison, Differences, Ownership, ValueDigests};
use super::compare::replicas::{self, ReplicaCheck, ReplicaSums};
use super::shared_plan::SharedPlan;
use super::storage_writer::StorageWriter;
use crate::array::array::Array;
use crate::cluster::round::Round;
use crate::cluster::signature::{HeldDevices, SaveSignature};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::Runtime;

/// What a save needs to meet the other processes.
#[derive(Clone)]
pub struct Rendezvous {
    pub round: Arc<Round>,
    pub is_leader: bool,
    pub checks_replicas: bool,
}

/// The digests and samples that a process has computed of its own arrays.
struct LocalDigests {
    replicas: ReplicaSums,
    /// The digest of each [compared](Ownership::Compared) array.
    compared: BTreeMap<String, u64>,
}

/// What the leader tells the followers.
#[derive(Serialize, Deserialize)]
enum Notice {
    /// All processes are to agree on a new plan.
    Plan,
    /// Each follower is to reply, with `None` if it has another plan.
    Proposal(Proposal),
    /// The writes may begin. If any follower has a value that the leader lacks, each is told what
    /// it writes.
    Go(Option<Differences>),
}

/// The leader's attempt, the digest of its signature, and the digests of its small values.
#[derive(Serialize, Deserialize)]
struct Proposal {
    attempt: String,
    plan_id: Option<String>,
    digest: u64,
    values: ValueDigests,
}

#[derive(Serialize, Deserialize)]
struct ProposalReply {
    /// The follower's signature. It is sent only if there is no shared plan, and its digest is not
    /// the proposal's.
    signature: Option<SaveSignature>,
    /// The follower's devices, unless there is a shared plan.
    held_devices: HeldDevices,
    checks_replicas: bool,
    comparison: Comparison,
    held_elsewhere: BTreeSet<String>,
}

/// Has the other processes agree on a new plan, and returns when this one may begin to.
pub fn call_for_plan(round: &Round, is_leader: bool) -> Result<()> {
    if is_leader {
        return round.post(&Notice::Plan);
    }
    while !matches!(round.receive()?, Notice::Plan) {
        round.post(&None::<()>)?;
    }
    Ok(())
}

/// Compares the sums of the leader and of each follower with all that have come before.
pub fn compare_replicas<W: StorageWriter + Committer>(
    save: &ActiveSave<W>,
    own: ReplicaSums,
    of_followers: Vec<ReplicaSums>,
) -> Result<()> {
    let is_alone = of_followers.is_empty();
    let mut table = save.replica_table.lock();
    for (process, sums) in [own].into_iter().chain(of_followers).enumerate() {
        let identify = |position: usize| match save.writer.shared_plan() {
            Some(plan) => plan.identify(process, position),
            None => (position, &*save.arrays[position].name),
        };
        let added = table.add(process, sums, identify, save.advice_on_replicas);
        added.map_err(|error| {
            if is_alone {
                error
            } else {
                error.with_process(process)
            }
        })?;
    }
    Ok(())
}

/// The error for a process that needs a shared plan where this one, which serializes, has none.
fn different_calls() -> Error {
    let message = "it called `serialize`, but another process called `save`";
    Error::new(ErrorKind::Mismatch, message)
}

impl Rendezvous {
    /// Digests `arrays` on this thread. Then it starts a thread that claims the path in a slow
    /// store and agrees with the other processes, while the caller takes its snapshot. A job of one
    /// process on a fast store needs no such thread, unless it has shared files to make. Either way,
    /// the write gate opens at the end. The thread then starts any copies to other hosts.
    pub fn start<W: StorageWriter + Committer>(
        &self,
        runtime: &Runtime,
        save: &Arc<ActiveSave<W>>,
        arrays: &[&Array<'_>],
    ) -> Option<JoinHandle<()>> {
        let status = &save.status;
        let started = status.failure.run(|| {
            let mut local_digests = self.digest_arrays(runtime, save, arrays)?;
            if self.round.is_alone() {
                let own = save.writer.local_plan();
                own.signature.check_held_devices(&[&own.held_devices])?;
                compare_replicas(
                    save,
                    std::mem::take(&mut local_digests.replicas),
                    Vec::new(),
                )?;
                save.record_differences(Differences::default());
                let is_slow = save.writer.capabilities().has_high_latency;
                if !is_slow && save.writer.shared_files().is_none() {
                    return Ok(None);
                }
            }
            let save = save.clone();
            let rendezvous = self.clone();
            let meet = move || {
                let failure = &save.status.failure;
                failure.run(|| rendezvous.meet(&save, local_digests));
                if let Some(files) = save.writer.shared_files() {
                    failure.run(|| files.lay_out(&rendezvous.round));
                }
                save.status.open_write_gate();
                if save.writer.is_replicated() {
                    failure.run(|| save.wait_for_spare_time());
                    let is_caller_free = save.status.sources.are_all_free();
                    failure.run(|| {
                        save.writer
                            .start_replicating(&rendezvous.round, is_caller_free)
                    });
                }
            };
            status
                .runtime_id
                .spawn_hook_thread("rendezvous", meet)
                .map(Some)
        });
        let thread = started.flatten();
        if thread.is_none() {
            status.open_write_gate();
        }
        thread
    }

    fn digest_arrays<W: StorageWriter + Committer>(
        &self,
        runtime: &Runtime,
        save: &ActiveSave<W>,
        arrays: &[&Array<'_>],
    ) -> Result<LocalDigests> {
        let digester = save.digester(runtime);
        let mut replicas = ReplicaSums::default();
        if self.checks_replicas || !self.round.is_alone() || !save.replica_checks.is_empty() {
            let joint = &arrays[save.positions_of(Ownership::Joint)];
            let check_of = |index| match save.replica_checks.get(index) {
                _ if save.late_digests.has(index) => ReplicaCheck::None,
                Some(&check) => check,
                None => ReplicaCheck::of(arrays[index]),
            };
            replicas = replicas::sum(
                &digester,
                &save.arrays,
                joint,
                self.checks_replicas,
                check_of,
            )?;
        }
        let compared = save.positions_of(Ownership::Compared);
        let compared = Vec::from_iter(compared.map(|a| (&*save.arrays[a].name, arrays[a])));
        let names = compared.iter().map(|&(name, _)| name.to_owned());
        Ok(LocalDigests {
            replicas,
            compared: names.zip(digester.values(&compared)?).collect(),
        })
    }

    fn meet<W: StorageWriter + Committer>(
        &self,
        save: &ActiveSave<W>,
        own: LocalDigests,
    ) -> Result<()> {
        if self.is_leader && save.writer.capabilities().has_high_latency {
            save.writer.claim()?;
        }
        if self.round.is_alone() {
            return save.writer.clear();
        }
        let plan = save.writer.shared_plan();
        let values = ValueDigests {
            arrays: own.compared,
            ..plan.map_or(Ok(ValueDigests::default()), SharedPlan::value_digests)?
        };
        let differences = match self.is_leader {
            true => self.lead(save, &values, own.replicas)?,
            false => self.follow(save, &values, &own.replicas)?,
        };
        plan.inspect(|plan| plan.note_differences(&differences));
        save.record_differences(differences);
        Ok(())
    }

    /// Answers the leader until it lets the writes begin, and returns what this process writes.
    fn follow<W: StorageWriter + Committer>(
        &self,
        save: &ActiveSave<W>,
        values: &ValueDigests,
        replicas: &ReplicaSums,
    ) -> Result<Differences> {
        let plan = save.writer.shared_plan();
        let own = save.writer.local_plan();
        let mut differences = Differences::default();
        loop {
            let proposal = match self.round.receive()? {
                Notice::Plan => {
                    plan.ok_or_else(different_calls)?.renew(&self.round)?;
                    continue;
                }
                Notice::Go(told) => return Ok(told.unwrap_or(differences)),
                Notice::Proposal(proposal) => proposal,
            };
            let id = plan.and_then(SharedPlan::id);
            if proposal.plan_id != id || plan.is_some() != id.is_some() {
                self.round.post(&None::<()>)?;
                continue;
            }
            save.writer.join(&proposal.attempt)?;
            let per_process = Vec::from_iter(save.names_of(Ownership::PerProcess));
            let comparison = Comparison::new(values, per_process, &proposal.values);
            differences = comparison.differences();
            let has_other_signature = plan.is_none() && proposal.digest != own.digest;
            let reply = ProposalReply {
                signature: has_other_signature.then(|| own.signature.clone()),
                held_devices: match plan {
                    Some(_) => HeldDevices::default(),
                    None => own.held_devices.clone(),
                },
                checks_replicas: self.checks_replicas,
                comparison,
                held_elsewhere: plan.map_or_else(BTreeSet::new, |p| p.held_elsewhere().clone()),
            };
            self.round.post(&Some((reply, replicas)))?;
        }
    }

    /// Proposes until every follower has the leader's plan, and returns their replies.
    fn propose<W: StorageWriter + Committer>(
        &self,
        save: &ActiveSave<W>,
        values: &ValueDigests,
    ) -> Result<Vec<(ProposalReply, ReplicaSums)>> {
        let plan = save.writer.shared_plan();
        let attempt = save.writer.admit_followers();
        loop {
            let plan_id = plan.and_then(SharedPlan::id);
            if plan.is_some() == plan_id.is_some() {
                self.round.post(&Notice::Proposal(Proposal {
                    attempt: attempt.clone(),
                    plan_id,
                    digest: save.writer.local_plan().digest,
                    values: values.clone(),
                }))?;
                let replies: Vec<Option<_>> = self.round.collect()?;
                if let Some(replies) = replies.into_iter().collect() {
                    return Ok(replies);
                }
            }
            let plan = plan.ok_or_else(different_calls)?;
            call_for_plan(&self.round, true)?;
            plan.renew(&self.round)?;
        }
    }

    /// Checks the followers' replies and lets the writes begin. It returns what differs in the job.
    fn lead<W: StorageWriter + Committer>(
        &self,
        save: &ActiveSave<W>,
        values: &ValueDigests,
        replicas: ReplicaSums,
    ) -> Result<Differences> {
        let (mut replies, sums): (Vec<_>, _) = self.propose(save, values)?.into_iter().unzip();
        let own = save.writer.local_plan();
        let comparisons = replies
            .iter_mut()
            .map(|reply| std::mem::take(&mut reply.comparison));
        let mut each = differences::settle(values, &Vec::from_iter(comparisons));
        for (process, reply) in (1..).zip(&replies) {
            if let Some(fault) = self.fault_of(reply, &own.signature) {
                return Err(fault.with_process(process));
            }
        }
        if let Some(plan) = save.writer.shared_plan() {
            let mut expected = vec![plan.held_elsewhere()];
            expected.extend(replies.iter().map(|reply| &reply.held_elsewhere));
            plan.place_values(&mut each, &expected)?;
        } else {
            let mut held_devices = vec![&own.held_devices];
            held_devices.extend(replies.iter().map(|reply| &reply.held_devices));
            own.signature.check_held_devices(&held_devices)?;
        }
        for (process, differences) in (1..).zip(&each[1..]).filter(|_| self.checks_replicas) {
            if let Some(fault) = differences.to_error(each[0].own.has_different_names) {
                return Err(fault.with_process(process));
            }
        }
        compare_replicas(save, replicas, sums)?;
        save.writer.clear()?;
        let of_followers = each.split_off(1);
        // A follower knows what it writes, unless it has values that the leader lacks. Some
        // follower is then the first to have each of those.
        match of_followers.iter().all(|own| own.first.is_empty()) {
            true => self.round.post(&Notice::Go(None))?,
            false => (self.round).scatter(of_followers.into_iter().map(Some).map(Notice::Go))?,
        }
        Ok(each.remove(0))
    }

    /// The reason why a follower cannot save together with the leader, if there is one.
    fn fault_of(&self, reply: &ProposalReply, signature: &SaveSignature) -> Option<Error> {
        if let Some(other) = &reply.signature {
            return Some(signature.difference(other));
        }
        if reply.checks_replicas != self.checks_replicas {
            let message = "only one of it and process 0 checks replicas; all must, or none";
            return Some(Error::new(ErrorKind::Mismatch, message));
        }
        None
    }
}

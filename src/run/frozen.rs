//! The start of a save with frozen arrays. It finds those that the run has stored already, and
//! stores the others as a checkpoint of their own.
//!
//! The mark "frozen" is only a hint. An array counts as stored if this process has written it or
//! compared it with the stored one, and its digest has not changed since.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::Run;
use super::directory::completeness::is_complete;
use super::directory::frozen::{ArrayKinds, FrozenScope};
use crate::array::array::Array;
use crate::checkpoint::state::{Frozen, State};
use crate::cluster::collective::Collective;
use crate::error::{Error, ErrorKind, Result, list_names};
use crate::format::checksum;
use crate::format::manifest::{FROZEN_DIR, Manifest};
use crate::open::Checkpoint;
use crate::open::unchanged::NamedArray;
use crate::runtime::interrupt;
use crate::store::Location;
use crate::write::compare::differences::Ownership;
use crate::write::compare::digests::digest_values;
use crate::write::dispatch::CopyMode;
use crate::write::options::SaveOptions;
use crate::write::queue::refuse_after;

/// The frozen arrays that this process knows to be stored, by name.
pub type VerifiedArrays = HashMap<String, VerifiedArray>;

#[derive(Clone, Copy)]
pub struct VerifiedArray {
    /// The number of the frozen checkpoint that has the array.
    number: u64,
    /// The digest of this process's part, when it was written or compared.
    digest: u64,
}

/// The number of the frozen checkpoint that has each array.
type CheckpointNumbers = BTreeMap<String, u64>;
/// The digest of this process's part of each array.
type Digests = BTreeMap<String, u64>;

/// What one process says of its frozen arrays before any is looked up.
#[derive(Serialize, Deserialize)]
struct Survey {
    /// The digests of the small undeclared arrays.
    small: Digests,
    /// The fingerprint of all names, shapes and dtypes.
    fingerprint: u64,
    unused_patterns: BTreeSet<String>,
}

fn kinds_of(state: &State<'_>) -> ArrayKinds {
    let arrays = state.arrays.iter();
    ArrayKinds::from_iter(
        arrays.map(|(name, own)| (name.clone(), (own.shape().to_vec(), own.dtype()))),
    )
}

impl Run {
    /// Makes sure that the frozen arrays of `state` are stored. Returns the state that is left for
    /// the step, and the number of bytes that this process wrote.
    pub(super) fn store_frozen<'a>(
        &self,
        step: u64,
        state: &State<'a>,
        options: &SaveOptions,
    ) -> Result<(State<'a>, u64)> {
        let mut rest = state.clone();
        let mut frozen = State::new();
        let is_frozen = |array: &Array<'_>| array.is_frozen && !array.is_per_process;
        frozen
            .arrays
            .extend(rest.arrays.extract_if(.., |_, array| is_frozen(array)));
        let cannot_save = |error: Error| match error.kind() {
            ErrorKind::EarlierSave => error,
            _ => error.context(format_args!("cannot save {:?}", self.path(step))),
        };
        self.checkpointer.check_may_wait()?;
        let mut verified = interrupt::lock(&self.verified_frozen)?;
        let earlier = self.checkpointer.saves.earlier_outcome()?;
        let found = self.collective(format!("save({step})"), |collective| {
            refuse_after(earlier, &format!("{:?} was not saved", self.path(step)))?;
            state.refusal.clone().map_or(Ok(()), Err)?;
            let named = Vec::from_iter(frozen.arrays.iter().map(|(name, array)| (&**name, array)));
            let values = digest_values(&self.checkpointer.runtime, &named)?;
            let mut digests = Digests::from_iter(frozen.arrays.keys().cloned().zip(values));
            let (differing, has_same_arrays) = self.survey(collective, state, &frozen, &digests)?;
            for name in differing {
                digests.remove(&name);
                rest.arrays.extend(frozen.arrays.remove_entry(&name));
            }
            let (mut stored, count) =
                self.find_candidates(collective, step, &frozen, has_same_arrays, &mut rest.frozen)?;
            let changed = self.find_changed(collective, &frozen, &stored, &digests, &verified)?;
            let changed = collective.decide(changed, |reports| {
                let changed = BTreeSet::from_iter(reports.into_iter().flatten());
                self.prepare_rewrite(collective, step, count, &changed, &mut rest.frozen)?;
                Ok(changed)
            })?;
            stored.retain(|name, _| !changed.contains(name));
            Ok((stored, count, digests))
        });
        let (stored, count, digests) = found.map_err(cannot_save)?;

        frozen.arrays.retain(|name, _| !stored.contains_key(name));
        let mut bytes = 0;
        if stored.len() < count {
            bytes = self.write_frozen(step, &frozen, options)?;
            let noted = self.collective(format!("save({step})"), |collective| {
                collective.decide((), |_| {
                    let written = Manifest::read(&self.tiers.primary().frozen().child(step))?;
                    rest.frozen.add(step, written, |_| true);
                    Ok(())
                })
            });
            noted.map_err(cannot_save)?;
        }
        *verified = VerifiedArrays::from_iter(digests.into_iter().map(|(name, digest)| {
            let number = stored.get(&name).copied().unwrap_or(step);
            (name, VerifiedArray { number, digest })
        }));
        Ok((rest, bytes))
    }

    /// Saves `state` as the frozen checkpoint of `step`, and returns the bytes that this process
    /// wrote.
    fn write_frozen(&self, step: u64, state: &State<'_>, options: &SaveOptions) -> Result<u64> {
        let frozen_dir = self.path(step).with_file_name(FROZEN_DIR);
        let path = frozen_dir.join(step.to_string());
        let options = SaveOptions {
            checks_replicas: options.checks_replicas,
            ..SaveOptions::new()
        };
        let save = self.begin_checkpoint(step, &path, state, options, CopyMode::Streaming)?;
        Ok(save.wait()?.bytes_written)
    }

    /// Compares the processes' `frozen` arrays, which were taken from `state`. It returns the small
    /// undeclared ones that differ, which go into the step to be stored for each process. It also
    /// returns whether all processes have the same names, shapes and dtypes.
    fn survey(
        &self,
        collective: &Collective,
        state: &State<'_>,
        frozen: &State<'_>,
        digests: &Digests,
    ) -> Result<(BTreeSet<String>, bool)> {
        let process = self.checkpointer.process();
        let mut small = digests.clone();
        small.retain(|name, _| Ownership::of(&frozen.arrays[name], process) == Ownership::Compared);
        let own = Survey {
            small,
            fingerprint: checksum::fingerprint(format!("{:?}", kinds_of(frozen)).as_bytes()),
            unused_patterns: state.unused_frozen_patterns.clone(),
        };
        collective.decide(own, |reports| {
            let mut unused = Vec::from_iter(&reports[0].unused_patterns);
            unused.retain(|&text| reports.iter().all(|own| own.unused_patterns.contains(text)));
            if !unused.is_empty() {
                let unused = list_names(&unused);
                let message = format!("`frozen` names {unused}, where the tree has no array");
                return Err(Error::invalid(message));
            }
            let mut firsts = HashMap::new();
            let mut differing = BTreeSet::new();
            for (name, digest) in reports.iter().flat_map(|own| &own.small) {
                if *firsts.entry(name).or_insert(digest) != digest {
                    differing.insert(name.clone());
                }
            }
            let is_as_first = |own: &Survey| own.fingerprint == reports[0].fingerprint;
            Ok((differing, reports.iter().all(is_as_first)))
        })
    }

    /// Admits the step, and returns the job's frozen arrays that the run has stored under the same
    /// name, shape and dtype, and how many the job has. The leader also describes them in `reused`.
    fn find_candidates(
        &self,
        collective: &Collective,
        step: u64,
        state: &State<'_>,
        has_same_arrays: bool,
        reused: &mut Frozen,
    ) -> Result<(CheckpointNumbers, usize)> {
        let is_sent = !has_same_arrays || self.checkpointer.process().is_leader();
        collective.decide(is_sent.then(|| kinds_of(state)), |reports| {
            let mut kinds = ArrayKinds::new();
            for (process, own) in reports.into_iter().enumerate() {
                for (name, kind) in own.into_iter().flatten() {
                    if kinds.get(&name).is_some_and(|earlier| *earlier != kind) {
                        let message = "an earlier process has it with another shape or dtype";
                        let error = Error::new(ErrorKind::Mismatch, message);
                        return Err(error.with_array(&name).with_process(process));
                    }
                    kinds.insert(name, kind);
                }
            }
            self.tiers.admit(step)?;
            *reused = self.tiers.primary().reusable_frozen(&kinds)?;
            let infos = reused.arrays.iter();
            let numbers = infos.filter_map(|info| Some((info.name.clone(), info.frozen?)));
            Ok((numbers.collect(), kinds.len()))
        })
    }

    /// The `candidates` of which this process's part is not as it is stored. An array that was
    /// `verified` is judged by its digest, and any other is compared with the stored values.
    fn find_changed(
        &self,
        collective: &Collective,
        state: &State<'_>,
        candidates: &CheckpointNumbers,
        digests: &Digests,
        verified: &VerifiedArrays,
    ) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        let mut unverified = BTreeMap::<_, Vec<NamedArray<'_, '_>>>::new();
        for (name, array) in &state.arrays {
            let Some(&number) = candidates.get(name) else {
                continue;
            };
            match verified
                .get(name)
                .filter(|earlier| earlier.number == number)
            {
                Some(earlier) if earlier.digest == digests[name] => {}
                Some(_) => changed.push(name.as_str()),
                None => unverified.entry(number).or_default().push((name, array)),
            }
        }
        let changed = changed.into_iter().map(str::to_owned);
        let Some(hosts) = &self.tiers.together.hosts else {
            let differing =
                self.compare_with_stored(self.tiers.primary().location(), &unverified)?;
            return Ok(changed.chain(differing).collect());
        };
        let mut changed = Vec::from_iter(changed);
        let numbers = BTreeSet::from_iter(unverified.keys().copied());
        let numbers: BTreeSet<u64> =
            collective.decide(numbers, |all| Ok(all.into_iter().flatten().collect()))?;
        let frozen = self.tiers.primary().frozen();
        let mut lost = BTreeSet::new();
        if !numbers.is_empty() {
            let keys = Vec::from_iter(numbers.iter().map(|&number| frozen.key_of(number)));
            let compare = |run: &Location| self.compare_with_stored(run, &unverified).map(Ok);
            match hosts.read(collective, &keys, None, compare)?.outcome {
                Ok(differing) => changed.extend(differing),
                Err(error) => {
                    log::error!("the run's frozen arrays cannot be vouched for: {error}");
                    lost = numbers;
                }
            }
        }
        // Process 0 has seen only its own host's files.
        for number in BTreeSet::from_iter(candidates.values().copied()) {
            let manifest = Manifest::read(&frozen.child(number));
            if !is_complete(manifest.and_then(|own| frozen.check_own_files(number, &own)))? {
                lost.insert(number);
            }
        }
        let of_lost = candidates
            .iter()
            .filter(|(_, number)| lost.contains(number));
        changed.extend(of_lost.map(|(name, _)| name.clone()));
        Ok(changed)
    }

    /// The arrays that differ from those in the frozen checkpoints of these numbers, below `run`.
    fn compare_with_stored(
        &self,
        run: &Location,
        arrays: &BTreeMap<u64, Vec<NamedArray<'_, '_>>>,
    ) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        for (&number, arrays) in arrays {
            let location = run.child(self.tiers.primary().frozen().key_of(number));
            let saved = Checkpoint::open_at(self.checkpointer.runtime.clone(), &location);
            let differing = saved.and_then(|saved| saved.differing(arrays));
            changed.extend(differing.unwrap_or_else(|error| {
                log::error!("the run's frozen arrays cannot be vouched for: {error}");
                arrays.iter().map(|&(name, _)| name).collect()
            }));
            // A comparison that was cut short says nothing about the arrays.
            interrupt::check()?;
        }
        Ok(changed.into_iter().map(str::to_owned).collect())
    }

    /// Takes the `changed` arrays out of `reused`. If any of the job's `count` arrays must be
    /// written, this first removes the frozen checkpoints that no step needs. Only the leader calls
    /// it.
    fn prepare_rewrite(
        &self,
        collective: &Collective,
        step: u64,
        count: usize,
        changed: &BTreeSet<String>,
        reused: &mut Frozen,
    ) -> Result<()> {
        if !changed.is_empty() {
            let names = list_names(&Vec::from_iter(changed));
            log::warn!(
                "step {step} writes these frozen arrays again, as they are not as stored: {names}"
            );
        }
        reused.arrays.retain(|info| !changed.contains(&info.name));
        let needed = BTreeSet::from_iter(reused.arrays.iter().filter_map(|info| info.frozen));
        reused.tags.retain(|tag| needed.contains(&tag.number));
        if reused.arrays.len() < count {
            // The hosts may be repairing the very checkpoints that are about to go.
            self.tiers.together.wait_for_upkeep(collective)?;
            let confirm = || self.tiers.check_writer();
            self.tiers.pruner.prune_frozen(FrozenScope::All, &confirm)?;
        }
        Ok(())
    }
}

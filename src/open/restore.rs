//! Restores the arrays of an open checkpoint, into new memory or into the caller's buffers.

use std::collections::BTreeMap;

use super::Checkpoint;
use super::read_once::Matched;
use super::request::{ArrayRequest, Restored, Targets};
use crate::array::host::HostArrayBuilder;
use crate::array::target::check_growth;
use crate::checkpoint::state::insert_unique;
use crate::error::{Error, ErrorKind, Result, list_names};
use crate::format::array_info::ArrayInfo;
use crate::read::view::ArrayView;
use crate::read::{self, ArrayRead, RestoreStats, StoredArray, TargetContents};

impl Checkpoint {
    /// Begins a request to read the array `name` into new memory.
    pub fn array(&self, name: &str) -> Result<ArrayRequest<'_>> {
        self.reading(|| {
            let missing =
                || Error::new(ErrorKind::NotFound, "the checkpoint lacks it").with_array(name);
            let position = self.position(name)?.ok_or_else(missing)?;
            Ok(ArrayRequest::new(self, &self.arrays()[position]))
        })
    }

    /// Reads every array into new memory, each in one piece.
    pub fn read_all(&self) -> Result<Restored> {
        self.reading(|| self.reader.check_unambiguous(None))?;
        let arrays = self.arrays().iter();
        self.read(arrays.map(|info| ArrayRequest::new(self, info)))
    }

    /// Reads these arrays into new memory, all at once.
    pub fn read<'c>(
        &self,
        requests: impl IntoIterator<Item = ArrayRequest<'c>>,
    ) -> Result<Restored> {
        self.reading(|| {
            let mut new = BTreeMap::new();
            for request in requests {
                let ArrayRequest {
                    info,
                    shape,
                    dtype,
                    sharding,
                    devices,
                    ..
                } = request;
                let array = if std::ptr::eq(request.checkpoint, self) {
                    check_growth(&info.shape, &shape)
                        .and_then(|()| HostArrayBuilder::new(dtype, shape, sharding, devices))
                } else {
                    Err(Error::invalid("the request was made on another checkpoint"))
                };
                let array = array.map_err(|error| error.with_array(&info.name))?;
                insert_unique(&mut new, request.name, (info, array))?;
            }
            let mut targets = Targets::partial();
            for (name, (info, array)) in &mut new {
                let target = array.target().saved_as(&info.name);
                targets.insert(name, target.allow_growth().allow_cast())?;
            }
            let stats = self.fill(&mut targets, TargetContents::Zeros)?;
            let arrays = new
                .into_iter()
                .map(|(name, (_, array))| (name, array.finish()));
            let arrays = arrays.collect();
            Ok(Restored { arrays, stats })
        })
    }

    /// Restores into the caller's buffers, all at once.
    ///
    /// Names, shapes and dtypes are checked before any buffer is touched. After any other error,
    /// what the buffers hold is not to be trusted.
    pub fn restore_into(&self, targets: &mut Targets<'_>) -> Result<RestoreStats> {
        self.reading(|| self.fill(targets, TargetContents::Any))
    }

    /// The position of the array `name` in [`arrays`](Self::arrays), if it is there. An array that
    /// has no right value for this job is an error.
    fn position(&self, name: &str) -> Result<Option<usize>> {
        self.reader.check_unambiguous(Some(name))?;
        Ok(self
            .arrays()
            .binary_search_by_key(&name, ArrayInfo::name)
            .ok())
    }

    fn fill(&self, targets: &mut Targets<'_>, contents: TargetContents) -> Result<RestoreStats> {
        self.runtime.id.check_may_restore()?;
        let positions = self.match_targets(targets)?;
        let matched = targets.targets.values_mut().zip(positions).collect();
        self.fill_once(matched, &|matched| self.fill_from_store(matched, contents))
    }

    fn fill_from_store(
        &self,
        targets: Vec<Matched<'_, '_>>,
        contents: TargetContents,
    ) -> Result<RestoreStats> {
        let mut reads = Vec::with_capacity(targets.len());
        for (target, position) in targets {
            let info = &self.arrays()[position];
            let stored = self.reader.stored_array(position)?;
            let mut view = ArrayView::whole(&info.shape, info.dtype);
            if let StoredArray::Zarr(array) = stored {
                view = view.in_order_of(array);
            }
            let read = ArrayRead::fill(&self.runtime, &info.name, stored, view, target, contents);
            reads.push(read?);
        }
        read::run(&self.runtime, &reads, usize::MAX, None)
    }

    /// The position of each target's array, if all names, shapes and dtypes fit.
    fn match_targets(&self, targets: &Targets<'_>) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        let mut missing = Vec::new();
        for (name, target) in &targets.targets {
            let name = target.saved_name.as_ref().unwrap_or(name);
            // Both lists are in the order of the names, so the next array is usually the one.
            let next = positions.last().map_or(0, |last| last + 1);
            let position = match self.arrays().get(next) {
                Some(info) if info.name == *name => {
                    self.reader.check_unambiguous(Some(name))?;
                    Some(next)
                }
                _ => self.position(name)?,
            };
            match position {
                Some(position) => positions.push(position),
                None => missing.push(name.as_str()),
            }
        }
        let mut faults = Vec::new();
        if !missing.is_empty() {
            faults.push(format!("the checkpoint lacks {}", list_names(&missing)));
        }
        let mut left_over = Vec::new();
        if !targets.is_partial {
            self.reader.check_unambiguous(None)?;
            let mut names: Vec<_> = self.arrays().iter().map(|info| Some(info.name())).collect();
            for &position in &positions {
                names[position] = None;
            }
            left_over.extend(names.into_iter().flatten());
        }
        let taken = positions
            .iter()
            .map(|&position| self.arrays()[position].name());
        let left_over = self.left_by_all(taken, left_over)?;
        if !left_over.is_empty() {
            let names = list_names(&left_over);
            faults.push(format!(
                "there is no target for {names} (a partial restore allows that)"
            ));
        }
        if !faults.is_empty() {
            return Err(Error::new(ErrorKind::Mismatch, faults.join("; ")));
        }
        for (target, &position) in targets.targets.values().zip(&positions) {
            let info = &self.arrays()[position];
            target
                .check_fit(&info.shape, info.dtype)
                .map_err(|error| error.with_array(&info.name))?;
        }
        Ok(positions)
    }
}

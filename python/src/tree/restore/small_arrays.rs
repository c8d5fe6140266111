//! Allocates small arrays on the host with one call each.
//!
//! A framework's adapter makes a target of any array, but takes longer than reading a small one
//! does. So a framework may offer an `Allocator` for the kinds that need nothing but memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardpoint::DType;

use crate::leaf::{Leaf, numpy};
use crate::tree::pytree::Object;

/// Python's `Allocator`, in the order of its fields.
#[derive(FromPyObject)]
struct Allocator<'py>(Object<'py>, Option<Object<'py>>, usize);

#[derive(Default)]
pub struct SmallArrays<'a, 'py> {
    /// The allocator, if there is one, for each kind and dtype that was met.
    allocators: HashMap<(Option<&'a str>, DType), Option<Allocator<'py>>>,
}

impl<'a, 'py> SmallArrays<'a, 'py> {
    /// Returns a new array and its leaf, or `None` if the `factory` must make the target.
    pub fn allocate(
        &mut self,
        factory: &Object<'py>,
        kind: Option<&'a str>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Option<(Object<'py>, Leaf)>> {
        let allocator = match self.allocators.entry((kind, dtype)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert((factory.call_method1("allocator", (kind, dtype.name()))?).extract()?)
            }
        };
        let size_bytes = shape.iter().product::<usize>() * dtype.size_bytes();
        let Some(Allocator(make, address_of, _)) =
            allocator.as_ref().filter(|own| size_bytes < own.2)
        else {
            return Ok(None);
        };
        let array = make.call1((PyTuple::new(factory.py(), shape)?,))?;
        let address = match address_of {
            Some(address_of) => Some(address_of.call1((&array,))?.extract()?),
            None => numpy::row_major(&array)?.map(|found| found.address),
        };
        // A tensor that PyTorch only pretends to allocate has no address.
        let Some(address) = address.filter(|&address| address != 0) else {
            return Ok(None);
        };
        // SAFETY: an allocator makes a row-major array of this shape and dtype on the host.
        let leaf = unsafe { Leaf::row_major(&array, address, None, dtype, shape.to_vec()) }?;
        Ok(Some((array, leaf)))
    }
}

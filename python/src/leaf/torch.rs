//! Describes ordinary tensors without running any Python code.
//!
//! PyTorch's adapter does the same for every tensor, but that would be most of the stall of a save
//! with `overlap`. So the adapter describes only the first tensor of each sort.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use shardpoint::DType;

use super::{Leaf, ShardData};
use crate::import::Import;

const ADAPTER: &str = "shardpoint._frameworks.torch.tensors";
static TENSOR: Import = Import::new("torch", "Tensor");
static PARAMETER: Import = Import::new("torch.nn", "Parameter");
static STRIDED: Import = Import::new("torch", "strided");
static IS_CUDA_INITIALIZED: Import = Import::new("torch.cuda", "is_initialized");

/// All that the dtype and the kind of an ordinary tensor depend on.
struct Sort {
    is_cuda: bool,
    is_parameter: bool,
    requires_grad: bool,
    dtype: Py<PyAny>,
}

/// Recognizes the contiguous tensors on the host or a GPU that are of no subclass but `Parameter`.
#[derive(Default)]
pub struct OrdinaryTensors {
    /// The dtype and the kind that the adapter has given to each sort.
    known: Vec<(Sort, DType, String)>,
}

/// A leaf, its kind, and whether it is mutable, as an adapter's `describe` returns them.
pub type Described = (Leaf, String, bool);

impl OrdinaryTensors {
    /// Returns what `adapter.describe(array)` does, for an array of any framework.
    pub fn describe(
        &mut self,
        adapter: &Bound<'_, PyAny>,
        array: &Bound<'_, PyAny>,
    ) -> PyResult<Described> {
        let by_adapter = || -> PyResult<Described> {
            (adapter.call_method1(intern!(array.py(), "describe"), (array,))?).extract()
        };
        let Some(sort) = sort_of(adapter, array)? else {
            return by_adapter();
        };
        let known = self.known.iter().find(|(own, ..)| {
            own.is_cuda == sort.is_cuda
                && own.is_parameter == sort.is_parameter
                && own.requires_grad == sort.requires_grad
                && own.dtype.is(&sort.dtype)
        });
        if let Some((_, dtype, kind)) = known {
            let leaf = leaf_of(array, *dtype, sort.is_cuda)?;
            return leaf.map_or_else(by_adapter, |leaf| Ok((leaf, kind.clone(), true)));
        }
        let (leaf, kind, is_mutable) = by_adapter()?;
        // The tensors of AMD's GPUs are called CUDA tensors too, but have a callback.
        let is_direct = |data: &ShardData| match sort.is_cuda {
            true => matches!(data, ShardData::Cuda(_)),
            false => matches!(data, ShardData::Host(_)),
        };
        if leaf.shards.iter().all(|shard| is_direct(&shard.data)) {
            self.known.push((sort, leaf.dtype, kind.clone()));
        }
        Ok((leaf, kind, is_mutable))
    }
}

/// Returns `None` unless `array` is an ordinary tensor whose elements lie in memory as they are.
fn sort_of(adapter: &Bound<'_, PyAny>, array: &Bound<'_, PyAny>) -> PyResult<Option<Sort>> {
    let py = array.py();
    // A program that has only other arrays must not import PyTorch.
    let Ok(module) = adapter.cast::<PyModule>() else {
        return Ok(None);
    };
    if module.name()? != ADAPTER {
        return Ok(None);
    }
    let attribute = |name: &Bound<'_, PyString>| array.getattr(name)?.is_truthy();
    let method = |name: &Bound<'_, PyString>| array.call_method0(name)?.is_truthy();
    let is_parameter = array.is_exact_instance(PARAMETER.get(py)?);
    let is_ordinary = (is_parameter || array.is_exact_instance(TENSOR.get(py)?))
        && array.getattr(intern!(py, "layout"))?.is(STRIDED.get(py)?)
        && !attribute(intern!(py, "is_nested"))?
        && method(intern!(py, "is_contiguous"))?
        && !method(intern!(py, "is_conj"))?
        && !method(intern!(py, "is_neg"))?;
    if !is_ordinary {
        return Ok(None);
    }
    let is_cuda = attribute(intern!(py, "is_cuda"))?;
    // The adapter waits for the copies that a GPU may be making to pinned memory.
    let is_pinned = || -> PyResult<bool> {
        Ok(IS_CUDA_INITIALIZED.get(py)?.call0()?.is_truthy()? && method(intern!(py, "is_pinned"))?)
    };
    if !is_cuda && (!attribute(intern!(py, "is_cpu"))? || is_pinned()?) {
        return Ok(None);
    }
    Ok(Some(Sort {
        is_cuda,
        is_parameter,
        requires_grad: attribute(intern!(py, "requires_grad"))?,
        dtype: array.getattr(intern!(py, "dtype"))?.unbind(),
    }))
}

/// Returns `None` if the storage of an ordinary tensor has been freed or shrunk.
fn leaf_of(tensor: &Bound<'_, PyAny>, dtype: DType, is_cuda: bool) -> PyResult<Option<Leaf>> {
    let py = tensor.py();
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let storage_bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let offset: usize = (tensor.call_method0(intern!(py, "storage_offset"))?).extract()?;
    if storage_bytes < (offset + shape.iter().product::<usize>()) * dtype.size_bytes() {
        return Ok(None);
    }
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let gpu = is_cuda.then(|| tensor.call_method0(intern!(py, "get_device"))?.extract());
    // SAFETY: the storage has all the elements, and keeps them.
    unsafe { Leaf::row_major(&storage, address, gpu.transpose()?, dtype, shape) }.map(Some)
}

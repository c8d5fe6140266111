//! Describes ordinary NumPy arrays without running any Python code.
//!
//! NumPy's adapter does the same for every array, but takes longer than saving a small one does.

use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyMemoryView};
use pyo3::{ffi, intern};
use shardpoint::DType;

use super::Leaf;
use crate::import::Import;

static NDARRAY: Import = Import::new("numpy", "ndarray");

/// The kind that NumPy's adapter gives to such an array.
pub const NUMPY_KIND: &str = r#"{"library": "numpy"}"#;
/// A tree has few dtypes, but unpickled arrays may each have an object of their own for theirs.
const MOST_DTYPES: usize = 32;

/// Recognizes the arrays that are of the class `ndarray` itself, row-major and in native byte order.
#[derive(Default)]
pub struct NumpyArrays {
    /// What each of NumPy's dtype objects that were met stands for, if anything.
    dtypes: Vec<(Py<PyAny>, Option<DType>)>,
}

/// What the buffer protocol says of a row-major array.
pub struct RowMajor {
    pub address: usize,
    shape: Vec<usize>,
    is_writable: bool,
}

/// Returns `None` if `array` is not row-major. The address holds for as long as the array lives.
pub fn row_major(array: &Bound<'_, PyAny>) -> PyResult<Option<RowMajor>> {
    let mut view = MaybeUninit::uninit();
    // SAFETY: the view is read only once it has been filled, and is released before it goes. Asking
    // for strides makes it have a shape. No format is asked for, as `bfloat16` has none.
    unsafe {
        if ffi::PyObject_GetBuffer(array.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_STRIDES) != 0 {
            return Err(PyErr::fetch(array.py()));
        }
        let view = view.assume_init_mut();
        let is_row_major = ffi::PyBuffer_IsContiguous(view, b'C' as _) == 1;
        let found = is_row_major.then(|| RowMajor {
            address: view.buf.expose_provenance(),
            shape: Vec::from_iter((0..view.ndim as usize).map(|at| *view.shape.add(at) as usize)),
            is_writable: view.readonly == 0,
        });
        ffi::PyBuffer_Release(view);
        Ok(found)
    }
}

/// Whether the array's memory is NumPy's own, or Python's. Any other may be read-only although the
/// array says otherwise.
fn has_true_flags(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = array.py();
    let mut owner = array.clone();
    while owner.is_exact_instance(NDARRAY.get(py)?) {
        owner = owner.getattr(intern!(py, "base"))?;
    }
    Ok(owner.is_none()
        || owner.is_exact_instance_of::<PyByteArray>()
        || owner.is_exact_instance_of::<PyMemoryView>())
}

impl NumpyArrays {
    /// Returns the leaf to save, or `None` if `array` is for its adapter to describe.
    pub fn source(&mut self, array: &Bound<'_, PyAny>) -> PyResult<Option<Leaf>> {
        self.leaf(array, false)
    }

    /// Returns the leaf that fills `array`, or `None` if that is for its adapter to decide.
    pub fn target(&mut self, array: &Bound<'_, PyAny>) -> PyResult<Option<Leaf>> {
        self.leaf(array, true)
    }

    fn leaf(&mut self, array: &Bound<'_, PyAny>, is_target: bool) -> PyResult<Option<Leaf>> {
        let py = array.py();
        if !array.is_exact_instance(NDARRAY.get(py)?) {
            return Ok(None);
        }
        let Some(dtype) = self.dtype(array.getattr(intern!(py, "dtype"))?)? else {
            return Ok(None);
        };
        let Some(found) = row_major(array)? else {
            return Ok(None);
        };
        if is_target && !(found.is_writable && has_true_flags(array)?) {
            return Ok(None);
        }
        // SAFETY: the array keeps its elements.
        unsafe { Leaf::row_major(array, found.address, None, dtype, found.shape) }.map(Some)
    }

    fn dtype(&mut self, object: Bound<'_, PyAny>) -> PyResult<Option<DType>> {
        if let Some((_, known)) = self.dtypes.iter().find(|(own, _)| own.is(&object)) {
            return Ok(*known);
        }
        if self.dtypes.len() == MOST_DTYPES {
            return Ok(None);
        }
        let name = object.getattr("name")?;
        let is_native = object.getattr("isnative")?.is_truthy()?;
        let dtype = (super::parse_dtype(name.extract()?).ok()).filter(|_| is_native);
        self.dtypes.push((object.unbind(), dtype));
        Ok(dtype)
    }
}

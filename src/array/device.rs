//! What the engine needs to know of an accelerator's memory.

use crate::error::{BoxError, Error, Result};

/// Locks host pages, so that a device copies to and from them directly.
pub trait Pinner: Sync {
    /// The pages stay locked until the result is dropped.
    ///
    /// # Safety
    ///
    /// Until then they stay mapped, and are not given back to the system.
    unsafe fn pin(&'static self, start: *mut u8, len_bytes: usize) -> Result<Pin, BoxError>;
}

pub type Pin = Box<dyn Send + Sync>;

/// The part of a buffer that says it is on a device.
#[derive(Clone, Copy)]
pub struct OnDevice<'a> {
    pub shape: &'a [usize],
    pub pinner: &'static dyn Pinner,
}

impl OnDevice<'_> {
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        match self.shape == shape {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "the device's memory has the shape {:?}, not {shape:?}",
                self.shape
            ))),
        }
    }
}

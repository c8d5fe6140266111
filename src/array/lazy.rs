//! Bytes that are made on demand, by something that may not be thread-safe.

use std::borrow::Cow;
use std::thread::{self, ThreadId};

use crate::error::{Error, Result};

pub trait MakeBytes {
    fn make_bytes(&self) -> Cow<'_, [u8]>;
}

/// May move between threads, so that a `State` can, but works only on the one that made it.
#[derive(Clone, Copy)]
pub struct Lazy<'a> {
    maker: &'a dyn MakeBytes,
    thread: ThreadId,
}

// SAFETY: the reference is followed only on the thread that it was taken on, and no other thread
// ever gets that thread's id.
unsafe impl Send for Lazy<'_> {}
// SAFETY: as above.
unsafe impl Sync for Lazy<'_> {}

impl<'a> Lazy<'a> {
    pub fn new(maker: &'a dyn MakeBytes) -> Self {
        let thread = thread::current().id();
        Self { maker, thread }
    }

    pub fn bytes(self) -> Result<Cow<'a, [u8]>> {
        if thread::current().id() != self.thread {
            return Err(Error::invalid(
                "an array from a view must be saved on the thread that called `Array::from_view`",
            ));
        }
        Ok(self.maker.make_bytes())
    }
}

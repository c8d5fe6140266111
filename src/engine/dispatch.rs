//! Cuts a save into pieces, takes a permit for each, and sends it to the pools.

use std::borrow::Cow;
use std::sync::Arc;

use crossbeam::sync::WaitGroup;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::Engine;
use super::job::Job;
use super::piece::Piece;
use super::state::State;
use super::threads::Task;
use crate::array::buffer::{SharedBytes, Storage};
use crate::array::raw::RawBytes;
use crate::array::region::{Region, steps};
use crate::array::source::{Elements, Holding, Reuse};
use crate::array::strided::Placement;
use crate::array::value::Array;
use crate::error::Result;
use crate::format::chunk_writer::ChunkWriter;
use crate::format::encoding::{Encoding, Footprint};
use crate::store::PAGE_BYTES;

/// How a piece gets from its source to the store.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// The copy pool copies it, and the source is free long before the I/O pool has written it.
    Snapshot,
    /// The source outlasts the write, so one I/O task does both, and copies only if it must.
    Through,
}

/// The writes of a save that are still to be started or joined when its caller returns.
pub struct Writes {
    job: Arc<Job>,
    /// Copied pieces wait here while the snapshot is taken, so that checksums and system calls do
    /// not take cores and memory bandwidth from the stalled caller.
    held_back: Mutex<Option<Vec<Piece>>>,
    shared: Mutex<Vec<SharedSlice>>,
    pending: WaitGroup,
}

/// A slice of a shared buffer, which the commit thread dispatches.
struct SharedSlice {
    array: usize,
    slice: usize,
    bytes: SharedBytes,
    placement: Placement,
    region: Region,
}

impl Writes {
    pub fn new(job: &Arc<Job>) -> Self {
        Self {
            job: job.clone(),
            held_back: Mutex::new(None),
            shared: Mutex::default(),
            pending: WaitGroup::new(),
        }
    }

    /// Returns once nothing that `state` borrows is needed any more.
    pub fn dispatch(&self, engine: &Engine, state: &State<'_>, route: Route) -> Result<()> {
        let io_pool = engine.io_pool.get()?;
        if route == Route::Snapshot && self.is_quick_snapshot(state) {
            *self.held_back.lock() = Some(Vec::new());
        }
        let pool = match route {
            Route::Snapshot => &engine.copy_pool,
            Route::Through => &engine.io_pool,
        };
        pool.scope(|spawn| {
            for (index, (name, array)) in state.arrays.iter().enumerate() {
                self.job.status.failure.check()?;
                let lazy = match array.buffer_of(0).0.storage {
                    Storage::Lazy(lazy) => lazy.bytes().map_err(|error| error.with_array(name))?,
                    _ => Cow::Borrowed(&[][..]),
                };
                match lazy {
                    Cow::Borrowed(lazy) => {
                        self.send_array(index, array, lazy, route, io_pool, spawn)
                    }
                    // These bytes are freed before the next array's are made.
                    Cow::Owned(lazy) => engine.copy_pool.scope(|spawn| {
                        self.send_array(index, array, &lazy, Route::Snapshot, io_pool, spawn)
                    }),
                }
                .map_err(|error| error.with_array(name))?;
            }
            Ok(())
        })
    }

    /// Starts what is left, and returns when every write has ended, well or not.
    pub fn join(self, engine: &Engine) {
        let shared = std::mem::take(&mut *self.shared.lock());
        self.job.status.failure.run(|| {
            let io_pool = engine.io_pool.get()?;
            self.let_go(io_pool);
            engine.io_pool.scope(|spawn| {
                shared.iter().try_for_each(|shared| {
                    let bytes = RawBytes::new((*shared.bytes).as_ref());
                    let holding = Holding {
                        elements: Elements::Memory(bytes, shared.placement.clone()),
                        region: shared.region.clone(),
                        element_bytes: self.job.arrays[shared.array].info.dtype.size(),
                    };
                    self.send_slice(
                        shared.array,
                        shared.slice,
                        holding,
                        Route::Through,
                        io_pool,
                        spawn,
                    )
                })
            })
        });
        drop(self.held_back);
        self.pending.wait();
    }

    /// Whether the snapshot is a plain memory copy that fits the budget.
    fn is_quick_snapshot(&self, state: &State<'_>) -> bool {
        let mut bytes = 0_usize;
        for (array, plan) in state.arrays.values().zip(&self.job.arrays) {
            for slice in &plan.slices {
                match array.buffer_of(slice.device).0.storage {
                    Storage::Shared(_) => {}
                    Storage::Source(_) | Storage::OwnedSource(_) => return false,
                    Storage::Borrowed(_) | Storage::Lazy(_) => {
                        bytes = bytes.saturating_add(slice.region.len() * array.dtype().size());
                    }
                }
            }
        }
        bytes <= self.job.allowance.limit_bytes()
    }

    fn let_go(&self, io_pool: &ThreadPool) {
        let held_back = self.held_back.lock().take();
        for piece in held_back.into_iter().flatten() {
            io_pool.spawn(|| piece.write(None));
        }
    }

    /// `lazy` has the array's bytes, if it makes them on demand.
    fn send_array<'s>(
        &'s self,
        index: usize,
        array: &'s Array<'_>,
        lazy: &'s [u8],
        route: Route,
        io_pool: &'s ThreadPool,
        spawn: &dyn Fn(Task<'s>),
    ) -> Result<()> {
        for (position, slice) in self.job.arrays[index].slices.iter().enumerate() {
            let (buffer, region) = array.buffer_of(slice.device);
            let placement = buffer.placement(&region.shape());
            let elements = match &buffer.storage {
                Storage::Shared(bytes) if route == Route::Snapshot => {
                    self.shared.lock().push(SharedSlice {
                        array: index,
                        slice: position,
                        bytes: bytes.clone(),
                        placement,
                        region,
                    });
                    continue;
                }
                Storage::Shared(bytes) => {
                    Elements::Memory(RawBytes::new((**bytes).as_ref()), placement)
                }
                Storage::Borrowed(bytes) => Elements::Memory(*bytes, placement),
                Storage::Lazy(_) => {
                    buffer.check_len(lazy.len(), array.shape())?;
                    Elements::Memory(RawBytes::new(lazy), placement)
                }
                Storage::Source(source) => Elements::Custom(*source),
                Storage::OwnedSource(source) => Elements::Custom(&**source),
            };
            let holding = Holding {
                elements,
                region,
                element_bytes: array.dtype().size(),
            };
            self.send_slice(index, position, holding, route, io_pool, spawn)?;
        }
        Ok(())
    }

    fn send_slice<'s>(
        &'s self,
        array: usize,
        slice: usize,
        holding: Holding<'s>,
        route: Route,
        io_pool: &'s ThreadPool,
        spawn: &dyn Fn(Task<'s>),
    ) -> Result<()> {
        let (job, holding) = (&self.job, Arc::new(holding));
        let plan = &job.arrays[array];
        let layout = &plan.layout;
        let footprint = |bytes| layout.encoding.write_footprint(bytes);
        let piece_bytes = job
            .allowance
            .piece_bytes(layout.encoding.unit_bytes(), footprint)?;
        for chunk in layout.grid.overlapping(&plan.slices[slice].region) {
            let region = layout.grid.region(chunk);
            let in_place = match (route, &layout.encoding) {
                (Route::Through, Encoding::Raw) => holding.in_place(&region),
                _ => None,
            };
            let in_place =
                in_place.filter(|bytes| bytes.as_ptr().addr().is_multiple_of(PAGE_BYTES));
            let chunk_bytes = region.len() * holding.element_bytes;
            // Only pieces own the writer, so that the last of them to end can finish the chunk.
            let writer = Arc::new(ChunkWriter::new(layout, chunk));
            let writers = std::iter::repeat_n(writer, chunk_bytes.div_ceil(piece_bytes));
            for (bytes, writer) in steps(0..chunk_bytes, piece_bytes).zip(writers) {
                job.status.failure.check()?;
                let in_place = in_place.map(|chunk| &chunk[bytes.clone()]);
                let footprint = match in_place {
                    Some(_) => Footprint {
                        staging_bytes: 0,
                        other_bytes: bytes.len(),
                    },
                    None => footprint(bytes.len()),
                };
                let mut piece = Piece {
                    lease: job.allowance.lease(footprint, &|| self.let_go(io_pool))?,
                    job: job.clone(),
                    array,
                    chunk,
                    writer,
                    bytes,
                    _pending: self.pending.clone(),
                };
                let holding = holding.clone();
                spawn(Box::new(move || match route {
                    Route::Through => {
                        if in_place.is_none() {
                            piece.copy(&holding, Reuse::Soon);
                        }
                        piece.write(in_place);
                    }
                    Route::Snapshot => {
                        piece.copy(&holding, Reuse::Later);
                        match &mut *self.held_back.lock() {
                            Some(held_back) => held_back.push(piece),
                            None => io_pool.spawn(|| piece.write(None)),
                        }
                    }
                }));
            }
        }
        Ok(())
    }
}

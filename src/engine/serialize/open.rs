//! Finds out what is already at the place of each spec, and refuses what cannot be written.

use std::collections::{BTreeMap, HashMap};

use super::plan::{Planned, zarr_of};
use crate::array::gather::Conversion;
use crate::engine::Engine;
use crate::engine::job::ArrayPlan;
use crate::engine::opened::{self, Opener, View};
use crate::error::{Error, ErrorKind, Result};
use crate::format::json;
use crate::format::zarr::array::ZarrArray;
use crate::plan::write::plan_chunks;
use crate::spec::driver::WriteMode;
use crate::spec::metadata::Version;
use crate::store::Location;

/// What the commit does about an array's metadata.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// It is there, or is assumed to be.
    Keep,
    Create,
    /// Another array is there, and is removed first.
    Replace,
}

pub struct Opened {
    pub plan: ArrayPlan,
    pub array: ZarrArray,
    pub view_shape: Vec<usize>,
    pub fate: Fate,
}

/// Only the leader, process 0, looks at the store. The others assume the metadata.
pub fn open(engine: &Engine, planned: Vec<Planned>, is_leader: bool) -> Result<Vec<Opened>> {
    let opener = Opener::new(engine);
    let opened = engine.io_pool.map(planned, |planned| {
        let name = planned.name.clone();
        open_one(&opener, planned, is_leader).map_err(|error| error.with_array(&name))
    })?;
    check_apart(&opened)?;
    Ok(opened)
}

fn open_one(opener: &Opener<'_>, planned: Planned, is_leader: bool) -> Result<Opened> {
    let mut spec = planned.public.spec.clone();
    let location = opener.location(&spec, zarr_of(&spec)?)?;
    let (mut found, mut fate) = (None, Fate::Create);
    let to_replace = |error: Error| match error.kind() {
        ErrorKind::Mismatch => {
            error.context("to replace what is there, set \"create\" and \"delete_existing\"")
        }
        _ => error,
    };
    match zarr_of(&spec)?.flags.write_mode()? {
        mode if mode == WriteMode::Assume || !is_leader => fate = Fate::Keep,
        WriteMode::CreateNew if holds_array(&location)? => {
            let message = "the array exists, and the spec sets \"create\" without \"open\"";
            return Err(Error::new(ErrorKind::Occupied, message));
        }
        WriteMode::Replace if holds_array(&location)? => fate = Fate::Replace,
        WriteMode::CreateOrOpen if holds_array(&location)? => {
            (spec, fate) = (planned.chosen()?, Fate::Keep);
            found = Some(opened::find(&location, zarr_of(&spec)?).map_err(to_replace)?);
        }
        _ => {}
    }
    let (zarr, is_found) = (zarr_of(&spec)?, found.is_some());
    let array = match found {
        Some(found) => {
            found.ok_or_else(|| Error::new(ErrorKind::NotFound, "it was just removed"))?
        }
        None if zarr.flags.assume_metadata => {
            ZarrArray::new(location, "", zarr.metadata.assume()?)?
        }
        None => ZarrArray::new(location, "", zarr.metadata.complete()?)?,
    };
    let view = View::of_zarr(&spec, zarr, &array).and_then(|view| check_fit(&planned, view));
    let mut view = view.map_err(|error| if is_found { to_replace(error) } else { error })?;
    view.dtypes.reverse();
    Ok(Opened {
        plan: ArrayPlan {
            name: planned.name,
            chunks: plan_chunks(&array.chunks, &view.mapping, &planned.slices),
            slices: planned.slices,
            conversion: Conversion {
                mapping: view.mapping,
                dtypes: view.dtypes,
                fill: array.fill.clone(),
                swap_bytes: array.swap_bytes,
            },
        },
        array,
        view_shape: view.shape,
        fate,
    })
}

/// Whether an array of either version is there. It fails for what no spec may write over.
fn holds_array(location: &Location) -> Result<bool> {
    let Some(json) = json::read_foreign(location, Version::V3.file())? else {
        return Ok(json::read_foreign(location, Version::V2.file())?.is_some());
    };
    let holds = match (
        json["attributes"]["shardpoint"].is_object(),
        json["node_type"] == "array",
    ) {
        (false, true) => return Ok(true),
        (true, _) => "part of a committed checkpoint, which nothing replaces",
        (false, false) => "a Zarr group, not an array",
    };
    Err(Error::new(
        ErrorKind::Occupied,
        format!("the path holds {holds}"),
    ))
}

fn check_fit(planned: &Planned, view: View) -> Result<View> {
    let is_spread = |&axis: &usize| {
        view.shape[axis] > 1
            && view
                .mapping
                .lines()
                .iter()
                .all(|line| line.axis != Some(axis))
    };
    let message = if view.shape != planned.shape {
        format!(
            "the array has the shape {:?}, but its place {:?}",
            planned.shape, view.shape
        )
    } else if view.dtype() != planned.dtype {
        let (own, theirs) = (planned.dtype, view.dtype());
        format!("the array is {own}, but its place {theirs}; a `cast` driver of {own} converts it")
    } else if let Some(axis) = (0..view.shape.len()).find(is_spread) {
        return Err(Error::invalid(format!(
            "the spec's transform sends all of axis {axis} to the same stored elements"
        )));
    } else {
        return Ok(view);
    };
    Err(Error::new(ErrorKind::Mismatch, message))
}

/// Several specs may write one array, but not one chunk.
fn check_apart(opened: &[Opened]) -> Result<()> {
    let mut places: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (position, Opened { array, .. }) in opened.iter().enumerate() {
        let Location { store, path } = &array.location;
        places
            .entry((store.is_local(), path.as_path()))
            .or_default()
            .push(position);
    }
    for (&(is_local, path), positions) in &places {
        let first = &opened[positions[0]];
        let clash = |a: usize, b: usize, how: &str| {
            Err(Error::invalid(format!("specs {a} and {b} {how}")).with_array(&first.plan.name))
        };
        let mut above = path.ancestors().skip(1);
        if let Some(outer) = above.find_map(|path| places.get(&(is_local, path))) {
            return clash(outer[0], positions[0], "name an array inside another");
        }
        let mut writers = HashMap::new();
        for &position in positions.iter().filter(|_| positions.len() > 1) {
            let Opened {
                plan, array, fate, ..
            } = &opened[position];
            if array.metadata.json != first.array.metadata.json || *fate != first.fate {
                return clash(
                    positions[0],
                    position,
                    "name one array, with different metadata or flags",
                );
            }
            for chunk in plan.chunks.iter().map(|chunk| chunk.chunk) {
                if let Some(other) = writers.insert(chunk, position) {
                    let key = array.chunk_key(chunk);
                    return clash(
                        other,
                        position,
                        &format!("would both write the chunk {key:?}"),
                    );
                }
            }
        }
    }
    Ok(())
}

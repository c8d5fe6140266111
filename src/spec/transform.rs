//! Maps from the indices of a view to those of the array under it.

use serde_json::{Value, json};

use super::dimension::{Dimension, INF};
use super::domain::IndexDomain;
use super::members::{self, Defaults, Members};
use super::text::json_traits;
use crate::array::mapping::{Line, Mapping};
use crate::error::{Error, Result};

/// A map from a domain of input indices to output indices, as TensorStore has it. Each output is
/// a constant, or `offset + stride * input` for one input axis. Index arrays are not supported.
///
/// ```
/// use shardpoint::spec::{Index, IndexDomain, IndexTransform, Indexing};
///
/// let whole = IndexTransform::identity(IndexDomain::from_shape([10, 4])?);
/// let column = whole.index(Index::parse("1::3, 2")?)?;
/// assert_eq!(column.domain().shape(), Some(vec![3]));
/// assert_eq!(column.apply([2])?, [7, 2]);
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct IndexTransform {
    pub(super) domain: IndexDomain,
    pub(super) outputs: Vec<Output>,
}

json_traits!(IndexTransform);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Output {
    pub offset: i64,
    /// The input axis, and its stride, which is not 0.
    pub input: Option<(usize, i64)>,
}

pub fn no_overflow(value: i128) -> Result<i64> {
    let refused = |_| Error::invalid(format!("the offset or stride {value} overflows 64 bits"));
    value.try_into().map_err(refused)
}

impl Output {
    pub fn copy(axis: usize) -> Self {
        Self {
            offset: 0,
            input: Some((axis, 1)),
        }
    }

    fn at(self, index: &[i64]) -> i128 {
        let moved = |(axis, stride): (usize, i64)| i128::from(stride) * i128::from(index[axis]);
        i128::from(self.offset) + self.input.map_or(0, moved)
    }

    fn from_json(json: &Value, rank: usize) -> Result<Self> {
        let mut members = Members::new(json, Defaults::Omit)?;
        members.refuse(&["index_array", "index_array_bounds"])?;
        let any = |value| members::integer(value, i64::MIN, i64::MAX);
        let offset = members.take("offset", any)?.unwrap_or(0);
        let axis = |value| members::integer(value, 0, rank as i64 - 1);
        let input = match (
            members.take("input_dimension", axis)?,
            members.take("stride", any)?,
        ) {
            (None, Some(_)) => return Err(members::missing("input_dimension")),
            (None, None) | (_, Some(0)) => None,
            (Some(axis), stride) => Some((axis as usize, stride.unwrap_or(1))),
        };
        members.finish()?;
        Ok(Self { offset, input })
    }

    fn to_json(self) -> Value {
        let mut json = json!({});
        if self.offset != 0 {
            json["offset"] = self.offset.into();
        }
        if let Some((axis, stride)) = self.input {
            json["input_dimension"] = axis.into();
            if stride != 1 {
                json["stride"] = stride.into();
            }
        }
        json
    }
}

impl IndexTransform {
    /// Maps each index of `domain` to itself.
    pub fn identity(domain: IndexDomain) -> Self {
        let outputs = (0..domain.rank()).map(Output::copy).collect();
        Self { domain, outputs }
    }

    /// Parses TensorStore's JSON form.
    pub fn from_json(json: &Value) -> Result<Self> {
        let mut members = Members::new(json, Defaults::Omit)?;
        let domain = IndexDomain::take(&mut members, "input_")?;
        let outputs = members.take("output", Ok)?;
        members.finish()?;
        let mut transform = Self::identity(domain.ok_or_else(|| members::missing("input_rank"))?);
        if let Some(outputs) = outputs {
            let output = |json| Output::from_json(json, transform.domain.rank());
            transform.outputs = (members::per_axis(outputs, output))
                .map_err(|error| members::in_member(error, "output"))?;
        }
        Ok(transform)
    }

    /// TensorStore's JSON form.
    pub fn to_json(&self) -> Value {
        let mut json = Value::from(self.domain.print("input_"));
        if !(self.outputs.iter().copied()).eq((0..self.domain.rank()).map(Output::copy)) {
            json["output"] = self.outputs.iter().map(|output| output.to_json()).collect();
        }
        json
    }

    /// The input indices.
    pub fn domain(&self) -> &IndexDomain {
        &self.domain
    }

    /// The number of output axes.
    pub fn output_rank(&self) -> usize {
        self.outputs.len()
    }

    /// The output for one index, which must lie inside the explicit bounds.
    pub fn apply(&self, index: impl AsRef<[i64]>) -> Result<Vec<i64>> {
        let constant = |&offset| Output {
            offset,
            input: None,
        };
        let point = Self {
            domain: IndexDomain(Vec::new()),
            outputs: index.as_ref().iter().map(constant).collect(),
        };
        let outputs = self.after(&point)?.outputs;
        Ok(outputs.iter().map(|output| output.offset).collect())
    }

    /// Applies `view` first and then this. Implicit bounds of the view give way to this domain's.
    pub(crate) fn after(&self, view: &Self) -> Result<Self> {
        let compose = |outer: &Output| {
            let Some((axis, stride)) = outer.input else {
                return Ok(*outer);
            };
            let (inner, stride) = (view.outputs[axis], i128::from(stride));
            let scaled = |(axis, inner)| Ok((axis, no_overflow(stride * i128::from(inner))?));
            Ok(Output {
                offset: no_overflow(i128::from(outer.offset) + stride * i128::from(inner.offset))?,
                input: inner.input.map(scaled).transpose()?,
            })
        };
        Ok(Self {
            domain: view.domain_within(&self.domain)?,
            outputs: self.outputs.iter().map(compose).collect::<Result<_>>()?,
        })
    }

    fn domain_within(&self, target: &IndexDomain) -> Result<IndexDomain> {
        if self.output_rank() != target.rank() {
            return Err(Error::invalid(format!(
                "indices of rank {} do not fit an array of rank {}",
                self.output_rank(),
                target.rank()
            )));
        }
        let mut dimensions = self.domain.0.clone();
        let is_empty = (dimensions.iter()).any(|d| d.is_empty() && d.implicit == [false; 2]);
        let mut allowed: Vec<Option<Dimension>> = vec![None; dimensions.len()];
        for (output, bounds) in self.outputs.iter().zip(&target.0) {
            let (index, (first, last)) = (output.offset, bounds.reach());
            if let Some((axis, stride)) = output.input {
                let allowed = allowed[axis].get_or_insert_with(Dimension::unbounded);
                allowed.narrow(&bounds.preimage(output.offset, stride)?);
            } else if !is_empty && !(first.max(1 - INF)..=last.min(INF - 1)).contains(&index) {
                let message = format!("the index {index} is outside the bounds {bounds}");
                return Err(Error::invalid(message));
            }
        }
        for (own, allowed) in dimensions.iter_mut().zip(allowed) {
            let Some(allowed) = allowed else { continue };
            let first = if own.implicit[0] {
                allowed.first
            } else {
                own.first
            };
            let last = if own.implicit[1] {
                allowed.last
            } else {
                own.last
            };
            (own.first, own.last) = (first, last.max(first - 1));
            if !is_empty {
                allowed.check_reaches(own)?;
            }
            own.implicit = [0, 1].map(|side| own.implicit[side] && allowed.implicit[side]);
        }
        Ok(IndexDomain(dimensions))
    }

    /// Where the elements of an array of this shape go, if its first is the domain's first. An axis
    /// without a lower bound begins at 0.
    pub(crate) fn mapping(&self, shape: &[usize]) -> Result<Mapping> {
        let origin = Vec::from_iter(self.domain.0.iter().map(|d| d.inclusive_min().unwrap_or(0)));
        let line = |output: &Output| {
            let axis = output.input.map(|input| input.0);
            if shape.contains(&0) {
                return Ok(Line {
                    start: 0,
                    step: 1,
                    axis,
                });
            }
            let (step, count) = match output.input {
                Some((axis, stride)) if shape[axis] > 1 => (stride, shape[axis]),
                _ => (1, 1),
            };
            let start = output.at(&origin);
            let end = start.saturating_add(i128::from(step) * (count as i128 - 1));
            if start.min(end) < 0 || start.max(end) >= INF.into() {
                return Err(Error::invalid(format!(
                    "the transform reaches the indices {start} to {end}, which no array has"
                )));
            }
            let (start, step) = (start as usize, step as isize);
            Ok(Line { start, step, axis })
        };
        let lines = self.outputs.iter().map(line).collect::<Result<_>>()?;
        Ok(Mapping::new(shape.len(), lines))
    }
}

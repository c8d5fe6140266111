//! Checks a spec's JSON, and brings it into the form that TensorStore prints.

use serde_json::{Value, json};

use super::context::CONTEXT;
use super::domain::IndexDomain;
use super::driver::{Driver, Flags, Inline, Zarr};
use super::kvstore::{self, KvStore};
use super::members::Absent::{Default, Unknown};
use super::members::{self, Defaults, Kind, Member, Members, agree, resource};
use super::metadata::ZarrMetadata;
use super::transform::IndexTransform;
use super::value::Spec;
use super::version::{Version, named_dtype};
use super::{codecs, scalar, url};
use crate::array::dtype::DType;
use crate::error::Result;
use crate::limits;

const STALENESS: Kind = Kind::Checked(|value, _| match value {
    Value::Bool(_) => Ok(value.clone()),
    Value::Number(seconds) => Ok(seconds.as_f64().into()),
    _ if value == "open" => Ok(value.clone()),
    _ => Err(members::expected("true, false, \"open\" or a time", value)),
});

const ZARR: &[Member] = &[
    Member("delete_existing", Kind::Bool, Default("false")),
    Member("assume_metadata", Kind::Bool, Default("false")),
    Member("assume_cached_metadata", Kind::Bool, Default("false")),
    Member("fill_missing_data_reads", Kind::Bool, Default("true")),
    Member(
        "store_data_equal_to_fill_value",
        Kind::Bool,
        Default("false"),
    ),
    Member("recheck_cached_data", STALENESS, Default("true")),
    Member("recheck_cached_metadata", STALENESS, Default("\"open\"")),
    resource("cache_pool"),
    resource("data_copy_concurrency"),
];

/// What a spec says of the array under its transform.
#[derive(std::default::Default)]
struct Schema {
    dtype: Option<DType>,
    rank: Option<usize>,
    domain: Option<IndexDomain>,
}

/// JSON that was built by a program has not met the parser's limit.
pub fn check_depth(json: &Value) -> Result<()> {
    let (mut level, mut depth) = (vec![json], 0);
    while !level.is_empty() {
        limits::check("levels of nesting", depth, limits::MAX_VALUE_DEPTH)?;
        let items = level.iter().filter_map(|value| value.as_array()).flatten();
        let members = level
            .iter()
            .filter_map(|value| value.as_object())
            .flat_map(|o| o.values());
        (level, depth) = (items.chain(members).collect(), depth + 1);
    }
    Ok(())
}

/// The rank that the casts around a spec give it.
#[derive(Clone, Copy, std::default::Default)]
pub struct Outer {
    rank: Option<usize>,
    /// Whether the nearest cast has it, so that it need not be printed again.
    is_implied: bool,
}

pub fn spec(json: &Value, defaults: Defaults, outer: Outer) -> Result<Spec> {
    if let Some(url) = json.as_str() {
        return spec(&url::to_json(url)?, defaults, outer);
    }
    let mut members = Members::new(json, defaults)?;
    let name = members.need("driver", members::text)?;
    members.check(&[CONTEXT])?;
    let mut schema = members.take("schema", parse_schema)?.unwrap_or_default();
    agree(
        "dtype",
        &mut schema.dtype,
        members.take("dtype", named_dtype)?,
    )?;
    let mut transform = members.take("transform", IndexTransform::from_json)?;
    let mut rank = members.take("rank", members::rank)?;

    if let Some(transform) = &transform {
        agree("rank", &mut rank, Some(transform.domain.rank()))?;
        rank = Some(transform.output_rank());
    }
    agree("rank", &mut schema.rank, rank)?;
    let inherited = outer.rank.filter(|_| transform.is_none());

    let (name, (driver, domain)) = match name {
        "zarr" | "zarr2" => (
            "zarr",
            zarr(&mut members, Version::V2, &mut schema, &transform)?,
        ),
        "zarr3" => (
            name,
            zarr(&mut members, Version::V3, &mut schema, &transform)?,
        ),
        "array" | "cast" if schema.domain.is_some() => {
            return Err(members::unsupported(&format!(
                "a schema's domain for the driver {name:?}"
            )));
        }
        "array" => (name, inline(&mut members, &mut schema)?),
        "cast" => (name, cast(&mut members, &mut schema, inherited)?),
        _ => {
            let message =
                format!("the driver {name:?}, which is none of zarr, zarr3, array and cast,");
            return Err(members::unsupported(&message));
        }
    };
    transform = transform.or(domain.map(IndexTransform::identity));
    let mut rank = transform.as_ref().map(|t| t.domain.rank()).or(schema.rank);
    agree("rank", &mut rank, outer.rank)?;
    if name != "cast" {
        schema.rank = schema.rank.or(inherited);
    }

    members.print("driver", name);
    members.print_unless("schema", schema.to_json(defaults), &json!({}));
    if let Some(dtype) = schema.dtype {
        members.print("dtype", dtype.name());
    }
    match (&transform, schema.rank) {
        (Some(transform), _) => members.print("transform", transform.to_json()),
        (None, Some(rank)) if !outer.is_implied || defaults == Defaults::Print => {
            members.print("rank", rank)
        }
        (None, _) => {}
    }
    let mut json = members.finish()?;
    json.sort_all_objects();
    Ok(Spec {
        json,
        has_schema_rank: schema.rank.is_some(),
        dtype: schema.dtype,
        rank,
        transform,
        driver,
    })
}

fn parse_schema(json: &Value) -> Result<Schema> {
    let mut members = Members::new(json, Defaults::Omit)?;
    members.refuse(&["chunk_layout", "codec", "fill_value", "dimension_units"])?;
    let mut schema = Schema {
        dtype: members.take("dtype", named_dtype)?,
        rank: members.take("rank", members::rank)?,
        domain: members.take("domain", IndexDomain::from_json)?,
    };
    members.finish()?;
    agree(
        "rank",
        &mut schema.rank,
        schema.domain.as_ref().map(IndexDomain::rank),
    )?;
    Ok(schema)
}

impl Schema {
    fn to_json(&self, defaults: Defaults) -> Value {
        let shown = defaults == Defaults::Print;
        let members = [
            ("domain", self.domain.as_ref().map(IndexDomain::to_json)),
            (
                "dtype",
                self.dtype.filter(|_| shown).map(|d| d.name().into()),
            ),
            ("rank", self.rank.filter(|_| shown).map(Value::from)),
        ];
        (members
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?))))
        .collect()
    }
}

/// A driver, and the domain of its array if that is known.
type Parsed = (Driver, Option<IndexDomain>);

fn zarr(
    members: &mut Members<'_>,
    version: Version,
    schema: &mut Schema,
    transform: &Option<IndexTransform>,
) -> Result<Parsed> {
    let defaults = members.defaults;
    let below = members.take("path", members::text)?;
    let check = |json, defaults| kvstore::check(json, defaults, Some(below.unwrap_or_default()));
    let kvstore = members.take("kvstore", |json| check(json, defaults))?;
    match &kvstore {
        Some(kvstore) => members.print("kvstore", kvstore.clone()),
        None if below.is_some_and(|path| !path.is_empty()) => {
            return Err(members::missing("kvstore"));
        }
        None => {}
    }
    let flags = flags(members)?;

    let mut given = members.take("metadata", Ok)?.cloned().unwrap_or(json!({}));
    if version == Version::V2 {
        members.refuse(&["field", "metadata_key", "open_as_void"])?;
        let mut separator =
            members.take("key_encoding", |v| codecs::SEPARATOR.check(v, defaults))?;
        agree(
            "separator",
            &mut separator,
            given.get("dimension_separator").cloned(),
        )?;
        if let (Some(separator), Some(given)) = (separator, given.as_object_mut()) {
            given.insert("dimension_separator".to_owned(), separator);
        }
    }
    let metadata = ZarrMetadata::parse(version, &given, defaults)
        .map_err(|error| members::in_member(error, "metadata"))?;
    let empty = ZarrMetadata::parse(version, &json!({}), defaults)?;
    members.print_unless("metadata", metadata.json.clone(), &empty.json);
    agree("dtype", &mut schema.dtype, metadata.dtype)?;

    // A version 2 dtype can have axes of its own, so without it or the rank the shape tells nothing.
    let telling = match (version, metadata.dtype) {
        (Version::V2, None) if schema.rank.is_none() || schema.rank != metadata.rank => empty,
        _ => metadata.clone(),
    };
    if version == Version::V2 || metadata.dtype.is_some() {
        agree("rank", &mut schema.rank, telling.rank)?;
    }
    let rank = telling.rank.or(schema.rank);
    let has_domain = (schema.rank == Some(0)
        && (version == Version::V3 || telling.rank.is_some() || telling.dtype.is_some()))
        || schema.domain.is_some()
        || telling.shape().is_some()
        || given.get("dimension_names").is_some();
    let zarr = Zarr {
        kvstore: kvstore.map(KvStore),
        metadata,
        schema_domain: schema.domain.clone(),
        flags,
    };
    let domain = rank
        .filter(|_| has_domain && transform.is_none())
        .map(|rank| zarr.domain(&telling, rank));
    let domain = domain.transpose()?;
    Ok((Driver::Zarr(Box::new(zarr)), domain))
}

fn flags(members: &mut Members<'_>) -> Result<Flags> {
    members.check(ZARR)?;
    members.check(&[
        Member("create", Kind::Bool, Unknown),
        Member("open", Kind::Bool, Unknown),
    ])?;
    let is_set = |name| members.is_set(name);
    let flags = Flags {
        create: is_set("create"),
        open: is_set("open") && is_set("create"),
        delete_existing: is_set("delete_existing"),
        assume_metadata: is_set("assume_metadata") || is_set("assume_cached_metadata"),
        fill_missing_data_reads: members.printed.get("fill_missing_data_reads")
            != Some(&json!(false)),
    };
    // To open is the default, so it is printed only beside `create`.
    if is_set("assume_metadata") {
        members.printed.remove("assume_cached_metadata");
        members.print_unless("assume_cached_metadata", json!(false), &json!(false));
    }
    for (name, is_set) in [("create", flags.create), ("open", flags.open)] {
        if !is_set {
            members.printed.remove(name);
        }
    }
    Ok(flags)
}

fn inline(members: &mut Members<'_>, schema: &mut Schema) -> Result<Parsed> {
    members.check(&[resource("data_copy_concurrency")])?;
    let dtype = schema.dtype.ok_or_else(|| members::missing("dtype"))?;
    let (shape, bytes, printed) =
        members.need("array", |json| scalar::parse_nested(dtype, json))?;
    members.print("array", printed);
    agree("rank", &mut schema.rank, Some(shape.len()))?;
    let (domain, bytes) = (IndexDomain::from_shape(&shape)?, bytes.into());
    Ok((
        Driver::Array(Inline {
            dtype,
            shape,
            bytes,
        }),
        Some(domain),
    ))
}

fn cast(
    members: &mut Members<'_>,
    schema: &mut Schema,
    inherited: Option<usize>,
) -> Result<Parsed> {
    let defaults = members.defaults;
    let outer = Outer {
        rank: schema.rank.or(inherited),
        is_implied: schema.rank.is_some(),
    };
    let mut base = members.need("base", |json| spec(json, defaults, outer))?;
    base.has_schema_rank |= base.transform.is_some();
    let mut domain = base.domain().cloned();
    // A rank of 0 gives a whole domain, through any number of casts.
    let rank = schema.rank.or(inherited.filter(|&rank| rank == 0));
    if let (None, Some(rank), Driver::Zarr(_)) = (&domain, rank, &base.driver) {
        // Alone, the base has nothing around it to give the rank.
        let mut alone = base.json.clone();
        alone["rank"] = rank.into();
        domain = spec(&alone, defaults, Outer::default())?.domain().cloned();
    }
    agree(
        "rank",
        &mut schema.rank,
        domain.as_ref().map(IndexDomain::rank),
    )?;
    members.print("base", base.json.clone());
    if let (None, Some(rank)) = (&base.transform, base.rank) {
        base.json["rank"] = rank.into();
    }
    Ok((Driver::Cast(Box::new(base)), domain))
}

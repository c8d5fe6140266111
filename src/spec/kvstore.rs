//! Where a spec's array is stored.

use serde_json::Value;

use super::context::{CONTEXT, DURATION};
use super::members::Absent::{Default, Refused, Unknown};
use super::members::{self, COUNT, Defaults, Kind, Member, Members, resource};
use super::text::json_traits;
use super::url;
use crate::error::{Error, Result};
use crate::store::stores::{Environment, S3_ENDPOINT, is_bucket_name};

const EMPTY: members::Absent = Default("\"\"");

const FILE: &[Member] = &[
    resource("file_io_concurrency"),
    resource("file_io_locking"),
    resource("file_io_mode"),
    resource("file_io_retries"),
    resource("file_io_sync"),
];
const MEMORY: &[Member] = &[
    Member("atomic", Kind::Bool, Default("true")),
    resource("memory_key_value_store"),
];
const S3: &[Member] = &[
    Member(
        "bucket",
        Kind::Checked(|name, _| bucket(name, |c| c.is_ascii_alphanumeric())),
        Refused,
    ),
    Member("endpoint", Kind::Text, Unknown),
    Member("host_header", Kind::Text, Unknown),
    Member("aws_region", Kind::Text, EMPTY),
    Member("requester_pays", Kind::Bool, Default("false")),
    Member("use_conditional_write", Kind::Bool, Unknown),
    resource("aws_credentials"),
    resource("data_copy_concurrency"),
    resource("s3_request_concurrency"),
    resource("s3_request_retries"),
];
const GCS_BUCKET: Kind =
    Kind::Checked(|name, _| bucket(name, |c| c.is_ascii_lowercase() || c.is_ascii_digit()));
const GCS: &[Member] = &[
    Member("bucket", GCS_BUCKET, Refused),
    resource("data_copy_concurrency"),
    resource("gcs_request_concurrency"),
    resource("gcs_request_retries"),
    resource("gcs_user_project"),
];
const GCS_GRPC: &[Member] = &[
    Member("bucket", GCS_BUCKET, Refused),
    Member("endpoint", Kind::Text, EMPTY),
    Member("num_channels", COUNT, Default("0")),
    Member("timeout", DURATION, Unknown),
    Member("wait_for_connection", DURATION, Unknown),
    resource("data_copy_concurrency"),
    resource("experimental_gcs_grpc_credentials"),
    resource("gcs_request_retries"),
    resource("gcs_user_project"),
];
const OCDBT_COMPRESSION: Kind = Kind::Checked(|value, defaults| match value {
    Value::Null => Ok(Value::Null),
    _ => Kind::Object(&[
        Member("id", Kind::OneOf(&["zstd"]), Refused),
        Member("level", super::codecs::ZSTD_LEVEL, Default("0")),
    ])
    .check(value, defaults),
});
const OCDBT_CONFIG: Kind = Kind::Object(&[
    Member("uuid", Kind::Text, Unknown),
    Member(
        "manifest_kind",
        Kind::OneOf(&["single", "numbered"]),
        Unknown,
    ),
    Member("max_inline_value_bytes", Kind::Integer(0, 1 << 20), Unknown),
    Member(
        "max_decoded_node_bytes",
        Kind::Integer(0, u32::MAX as i64),
        Unknown,
    ),
    Member("version_tree_arity_log2", Kind::Integer(1, 16), Unknown),
    Member("compression", OCDBT_COMPRESSION, Unknown),
]);
const OCDBT: &[Member] = &[
    Member("config", OCDBT_CONFIG, Default("{}")),
    Member("assume_config", Kind::Bool, Default("false")),
    Member("value_data_prefix", Kind::Text, Default("\"d/\"")),
    Member("btree_node_data_prefix", Kind::Text, Default("\"d/\"")),
    Member(
        "version_tree_node_data_prefix",
        Kind::Text,
        Default("\"d/\""),
    ),
    Member("target_data_file_size", COUNT, Unknown),
    Member(
        "experimental_read_coalescing_threshold_bytes",
        COUNT,
        Unknown,
    ),
    Member("experimental_read_coalescing_merged_bytes", COUNT, Unknown),
    Member("experimental_read_coalescing_interval", DURATION, Unknown),
    Member("coordinator", Kind::Resource("ocdbt_coordinator"), Unknown),
    resource("cache_pool"),
    resource("data_copy_concurrency"),
];

/// A TensorStore key-value store and a path in it, from JSON or a URL.
///
/// `file`, `memory`, `s3` and `gcs` stores open, and an `ocdbt` database in one of them can be
/// read. `gcs_grpc` parses and prints, but opening it is an error of kind [`Unsupported`](crate::ErrorKind::Unsupported).
///
/// ```
/// let store: shardpoint::spec::KvStore = "gs://models/run%201/w".parse()?;
/// assert_eq!((store.driver(), store.bucket(), store.path()), ("gcs", Some("models"), "run 1/w"));
/// # Ok::<(), shardpoint::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct KvStore(pub(super) Value);

json_traits!(KvStore);

impl KvStore {
    /// Parses an object or a URL.
    pub fn from_json(json: &Value) -> Result<Self> {
        super::parse::check_depth(json)?;
        check(json, Defaults::Omit, None).map(Self)
    }

    /// TensorStore's JSON form, without defaults.
    pub fn to_json(&self) -> Value {
        self.0.clone()
    }

    /// Such as `file` or `s3`.
    pub fn driver(&self) -> &str {
        self.0["driver"].as_str().unwrap_or_default()
    }

    /// The path in the store.
    pub fn path(&self) -> &str {
        self.0["path"].as_str().unwrap_or_default()
    }

    /// The bucket of an object store.
    pub fn bucket(&self) -> Option<&str> {
        self.0["bucket"].as_str()
    }

    /// The server of an object store, if it is not the usual one. An `s3` store that names none
    /// takes `AWS_ENDPOINT_URL_S3`, else `AWS_ENDPOINT_URL`, from the environment.
    fn endpoint_in(&self, environment: &Environment) -> Option<String> {
        let usual = environment
            .first(S3_ENDPOINT)
            .filter(|_| self.driver() == "s3");
        self.0["endpoint"].as_str().or(usual).map(str::to_owned)
    }

    /// The store that an `ocdbt` database lies in.
    pub fn base(&self) -> Option<Self> {
        self.0.get("base").cloned().map(Self)
    }

    /// The JSON, with the endpoint that the environment gives.
    pub(crate) fn with_endpoint(&self, environment: &Environment) -> Value {
        let mut json = self.to_json();
        if let Some(endpoint) = self.endpoint_in(environment) {
            json["endpoint"] = endpoint.into();
        }
        if let Some(base) = self.base() {
            json["base"] = base.with_endpoint(environment);
        }
        json
    }
}

/// The normal form of a store. With `below`, its path goes on with that and names a directory.
pub fn check(json: &Value, defaults: Defaults, below: Option<&str>) -> Result<Value> {
    if let Some(url) = json.as_str() {
        return check(&url::to_json(url)?, defaults, below);
    }
    let mut members = Members::new(json, defaults)?;
    let driver = members.need("driver", members::text)?;
    members.print("driver", driver);
    members.check(&[CONTEXT])?;
    members.check(match driver {
        "file" => FILE,
        "memory" => MEMORY,
        "s3" => S3,
        "gcs" => GCS,
        "gcs_grpc" => GCS_GRPC,
        "ocdbt" => OCDBT,
        _ => {
            return Err(members::unsupported(&format!(
                "the store driver {driver:?}"
            )));
        }
    })?;
    if driver == "ocdbt" {
        members.refuse(&["manifest"])?;
        let base = members.need("base", |base| check(base, defaults, Some("")))?;
        members.print("base", base);
    }
    let mut path = members
        .take("path", members::text)?
        .unwrap_or_default()
        .to_owned();
    for part in below.into_iter().flat_map(|below| [below, "/"]) {
        match (path.ends_with('/'), part.strip_prefix('/')) {
            _ if part.is_empty() || (path.is_empty() && part == "/") => {}
            (true, Some(rest)) => path.push_str(rest),
            (false, None) if !path.is_empty() => path.extend(["/", part]),
            _ => path.push_str(part),
        }
    }
    match driver {
        "file" => check_path(&path, &["", ".", ".."])?,
        "s3" => check_path(&path, &[".", ".."])?,
        _ => {}
    }
    members.print_unless("path", path.into(), &"".into());
    members.finish()
}

fn check_path(path: &str, refused: &[&str]) -> Result<()> {
    let mut names = path.strip_prefix('/').unwrap_or(path).split_terminator('/');
    if path.contains('\0') || names.any(|name| refused.contains(&name)) {
        return Err(Error::invalid(format!(
            "the path {path:?} has `.`, `..`, `//` or NUL in it, which TensorStore refuses"
        )));
    }
    Ok(())
}

fn bucket(value: &Value, is_plain: fn(char) -> bool) -> Result<Value> {
    let name = members::text(value)?;
    let is_valid = is_bucket_name(name, is_plain);
    (is_valid.then(|| name.into())).ok_or_else(|| members::expected("a bucket's name", value))
}

//! The store that a spec names, and how it asks for that to be used.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::context;
use super::kvstore::KvStore;
use super::members::{missing, unsupported};
use super::value::Spec;
use crate::error::Result;
use crate::store::Location;
use crate::store::memory::MemoryStore;
use crate::store::stores::{self, Address, GCS_USER_PROJECT, S3_ENDPOINT, Stores};

impl Spec {
    /// Where its array lies, or the OCDBT database that holds that. It sends no request.
    pub(crate) fn location(&self, stores: &Stores) -> Result<Location> {
        let kvstore = self.stores().pop().ok_or_else(|| missing("kvstore"))?;
        let path = kvstore.path();
        match kvstore.driver() {
            "file" if path.is_empty() => Err(missing("path")),
            "file" => stores::at(stores.disk.clone(), Path::new(path)),
            "memory" => stores::at(MemoryStore::global(), &Path::new("/").join(path)),
            "s3" | "gcs" => stores.in_bucket(&self.address(&kvstore)?, path),
            driver => Err(unsupported(&format!("opening the store {driver:?}"))),
        }
    }

    /// Its store, and each store that the one before lies in. All but the last are OCDBT databases.
    pub(crate) fn stores(&self) -> Vec<KvStore> {
        std::iter::successors(self.kvstore().cloned(), KvStore::base).collect()
    }

    /// The most operations on its store that the spec's context allows at once.
    pub(crate) fn concurrency(&self) -> Result<Option<usize>> {
        let kind = match self.stores().last().map(KvStore::driver) {
            Some("file") => "file_io_concurrency",
            Some("s3") => "s3_request_concurrency",
            Some("gcs") => "gcs_request_concurrency",
            _ => return Ok(None),
        };
        Ok(self.resource(kind)?["limit"]
            .as_u64()
            .map(|limit| limit as usize))
    }

    fn resource(&self, kind: &str) -> Result<Value> {
        let specs = self.layers().into_iter().rev().map(|layer| &layer.json);
        let stores = self.stores();
        context::resolve(
            kind,
            &Vec::from_iter(stores.iter().rev().map(|store| &store.0).chain(specs)),
        )
    }

    fn address(&self, kvstore: &KvStore) -> Result<Address> {
        let (json, aws, google) = (
            &kvstore.0,
            self.resource("aws_credentials")?,
            self.resource("gcs_user_project")?,
        );
        let text = |value: &Value| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let variables = [
            (S3_ENDPOINT[0], &json["endpoint"]),
            ("AWS_REGION", &json["aws_region"]),
            ("AWS_PROFILE", &aws["profile"]),
            ("AWS_CONFIG_FILE", &aws["config_file"]),
            ("AWS_SHARED_CREDENTIALS_FILE", &aws["credentials_file"]),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &aws["endpoint"]),
            (
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
                &aws["auth_token_file"],
            ),
            (GCS_USER_PROJECT, &google["project_id"]),
        ];
        Ok(Address {
            scheme: if kvstore.driver() == "s3" { "s3" } else { "gs" },
            bucket: kvstore.bucket().unwrap_or_default().to_owned(),
            variables: BTreeMap::from_iter(
                variables
                    .into_iter()
                    .filter_map(|(name, value)| Some((name, text(value)?))),
            ),
            credentials: text(&aws["type"]),
            host_header: text(&json["host_header"]),
            requester_pays: json["requester_pays"] == true,
            is_unconditional: json["use_conditional_write"] == false,
        })
    }
}

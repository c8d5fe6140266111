//! An input is the text of a spec or of a store. It is parsed and printed, and never opened: it may
//! name any path or server.

use std::path::Path;

use shardpoint::spec::{Indexing, KvStore};
use shardpoint::{DType, ErrorKind};

use super::{Harness, accepted};

pub struct Spec;

impl Harness for Spec {
    fn new(_: &Path) -> Self {
        Self
    }

    fn seeds(&self) -> Vec<Vec<u8>> {
        include_str!("specs.txt").lines().map(Vec::from).collect()
    }

    fn run(&self, input: &[u8]) -> bool {
        let text = String::from_utf8_lossy(input);
        let store = accepted(text.parse::<KvStore>()).inspect(|store| {
            assert_eq!(&KvStore::from_json(&store.to_json()).unwrap(), store);
        });
        let spec = accepted(text.parse::<shardpoint::Spec>()).inspect(|spec| {
            check_printing(spec);
            let rank = spec.rank().unwrap_or(0);
            let views = [
                spec.cast(DType::F32),
                spec.index([1..2]),
                spec.transposed(),
                spec.translate_to(vec![-3; rank]),
            ];
            (views.into_iter().filter_map(accepted)).for_each(|view| check_printing(&view));
            if let Some(transform) = spec.transform() {
                accepted(transform.apply(vec![1; rank]));
            }
        });
        store.is_some() || spec.is_some()
    }
}

/// What a spec prints parses again, to a spec of the same array.
fn check_printing(spec: &shardpoint::Spec) {
    for json in [spec.to_json(), spec.to_json_with_defaults()] {
        match shardpoint::Spec::from_json(&json) {
            Ok(again) => assert_eq!(
                (again.dtype(), again.rank()),
                (spec.dtype(), spec.rank()),
                "{json}"
            ),
            // URLs and casts add levels of nesting.
            Err(error) => assert_eq!(error.kind(), ErrorKind::Limit, "{json}: {error}"),
        }
    }
}

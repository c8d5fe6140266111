//! What the public types promise beside their methods.

use std::fmt::Debug;

use shardpoint::spec::{Dimension, Index, IndexDomain, IndexTransform, KvStore};
use shardpoint::*;

macro_rules! crosses_threads {
    ($($type:ty),* $(,)?) => {
        const fn holds<T: Send + Sync + Debug>() {}
        $(const _: () = holds::<$type>();)*
    };
}

crosses_threads![
    Array<'_>,
    ArrayHandle,
    ArrayInfo,
    ArrayRequest<'_>,
    Buffer<'_>,
    BufferMut<'_>,
    Checkpoint,
    Checkpointer,
    CheckpointerBuilder,
    DeserializeOptions,
    Dimension,
    Error,
    HostArray,
    HostShard,
    Index,
    IndexDomain,
    IndexTransform,
    Interrupt,
    Keep,
    KvStore,
    Mesh,
    Metadata,
    Process,
    Region,
    Restored,
    Run,
    RunBuilder,
    SaveHandle,
    Sharding,
    Spec,
    State<'_>,
    Target<'_>,
    Targets<'_>,
    Verification,
];

#[test]
fn a_compression_is_parsed_from_its_name_as_people_type_it() {
    for compression in [Compression::None, Compression::Zstd, Compression::Blosc] {
        let typed = format!(" {} ", compression.to_string().to_uppercase());
        assert_eq!(typed.parse::<Compression>().unwrap(), compression);
    }
    let says = "no compression \"gzip\"; give zstd";
    crate::support::assert_fails("gzip".parse::<Compression>(), ErrorKind::InvalidInput, says);
}

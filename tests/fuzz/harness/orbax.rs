//! An input is a JSON list, with the contents of each of `FILES` in a tree of Orbax's.

use std::fs;
use std::path::{Path, PathBuf};

use shardpoint::serde_json::{self, Value, json};

use super::wire::ZARRAY;
use super::{CHECKPOINTER, Harness, overwrite, read};

const FILES: [&str; 6] = [
    "_METADATA",
    "_CHECKPOINT_METADATA",
    "_sharding",
    "_strings.json",
    "array_metadatas/process_0",
    "p.w/.zarray",
];

pub struct Orbax(PathBuf);

impl Harness for Orbax {
    fn new(dir: &Path) -> Self {
        fs::create_dir(dir.join("array_metadatas")).unwrap();
        fs::write(dir.join("commit_success.txt"), "").unwrap();
        for array in ["p.w", "l.0"].map(|name| dir.join(name)) {
            fs::create_dir(&array).unwrap();
            for (file, bytes) in [(".zarray", ZARRAY), ("0", &[1, 2]), ("1", &[3, 4])] {
                fs::write(array.join(file), bytes).unwrap();
            }
        }
        Self(dir.to_owned())
    }

    fn seeds(&self) -> Vec<Vec<u8>> {
        let leaf = |outer, inner, key_type, value_type, is_empty| {
            json!({
                "key_metadata": [{"key": outer, "key_type": 2}, {"key": inner, "key_type": key_type}],
                "value_metadata": {"value_type": value_type, "skip_deserialize": is_empty},
            })
        };
        let tree = json!({
            "tree_metadata": {
                "('l', '0')": leaf("l", "0", 1, "np.ndarray", false),
                "('l', '1')": leaf("l", "1", 1, "None", true),
                "('p', 's')": leaf("p", "s", 2, "string", false),
                "('p', 'w')": leaf("p", "w", 2, "jax.Array", false),
            },
            "use_ocdbt": false,
            "use_zarr3": false,
            "store_array_data_equal_to_fill_value": true,
            "custom_metadata": {"epoch": 3},
        });
        let sharding = json!({
            "sharding_type": "NamedSharding",
            "shape": [2, 2],
            "axis_names": ["x", "y"],
            "partition_spec": [["x", "y"]],
        });
        let extra = json!({"param_name": "l.0", "ext_metadata": {"random_key_impl": "fry"}});
        let files = json!([
            tree,
            {"item_handlers": {"default": "PyTree"}, "custom_metadata": {"epoch": 4}},
            // The array's path in base64.
            {"cC53": sharding.to_string()},
            {"p.s": "text"},
            {"array_metadatas": [{"array_metadata": extra}]},
            serde_json::from_slice::<Value>(ZARRAY).unwrap(),
        ]);
        vec![files.to_string().into()]
    }

    fn run(&self, input: &[u8]) -> bool {
        let Ok(files) = serde_json::from_slice::<[Value; FILES.len()]>(input) else {
            return false;
        };
        for (file, json) in FILES.into_iter().zip(files) {
            overwrite(&self.0.join(file), json.to_string().as_bytes());
        }
        read(CHECKPOINTER.open(&self.0))
    }
}

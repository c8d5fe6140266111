//! Opens a step of Orbax's, or one tree of it.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::leaf::{self, Key, Leaf, NOTES_KEY, Note, Notes, STRING};
use super::{ARRAYS_FILE, STEP_FILE, STRINGS_FILE, TREE_FILE, is_unfinished, sharding};
use crate::array::sharding::Sharding;
use crate::error::{Error, ErrorKind, Result};
use crate::format::array_info::ArrayInfo;
use crate::format::metadata::Metadata;
use crate::format::zarr::array::ZarrArray;
use crate::format::zarr::folder::{Folder, has};
use crate::format::{json, names};
use crate::limits;
use crate::spec::version::Version;
use crate::store::ocdbt::{self, tree::Tree};
use crate::store::{Entry, EntryKind, Location, parallel};

/// What Orbax's handlers of JSON write.
const JSON_FILES: [&str; 3] = ["metadata", "metrics", "data.json"];
const MAX_ITEM_DEPTH: usize = 4;

#[derive(Deserialize)]
struct TreeFields {
    tree_metadata: BTreeMap<String, Leaf>,
    use_ocdbt: Option<bool>,
    #[serde(default)]
    use_zarr3: bool,
    #[serde(default)]
    store_array_data_equal_to_fill_value: bool,
    #[serde(default)]
    custom_metadata: Value,
}

/// A leaf that is read.
struct Found {
    keys: Vec<Key>,
    note: Note,
    value: Content,
}

enum Content {
    Array(Box<ZarrArray>, Option<Sharding>),
    Plain(Value),
}

/// All that a step holds.
#[derive(Default)]
struct Items {
    /// Each with its directory.
    trees: Vec<(String, Vec<Found>)>,
    values: Vec<(String, Value)>,
}

pub fn is_checkpoint(entries: &[Entry]) -> bool {
    has(entries, TREE_FILE) || has(entries, STEP_FILE)
}

pub fn open(location: &Location, entries: &[Entry]) -> Result<Folder> {
    if is_unfinished(location, entries) {
        return Err(Error::new(
            ErrorKind::NotFound,
            "there is no checkpoint: Orbax has not committed it",
        ));
    }
    let step = json::read_foreign(location, STEP_FILE)?.unwrap_or_default();
    let mut items = Items::default();
    items.add_custom(&step["custom_metadata"]);
    items
        .add(location, "", entries)
        .map_err(Error::in_storage)?;
    let listed = step["item_handlers"]
        .as_object()
        .into_iter()
        .flat_map(|handlers| handlers.keys());
    if let Some(item) = listed
        .into_iter()
        .find(|item| !has(entries, item) && !has(entries, TREE_FILE))
    {
        return Err(Error::damaged("the step lists this item, but it is missing").with_key(item));
    }
    if items.trees.is_empty() && items.values.is_empty() {
        return Err(Error::damaged("the file is missing").with_key(TREE_FILE));
    }
    items.into_folder()
}

impl Items {
    fn add_custom(&mut self, custom: &Value) {
        match custom {
            Value::Null => {}
            Value::Object(members) => self.values.extend(members.clone()),
            other => self
                .values
                .push(("custom_metadata".to_owned(), other.clone())),
        }
    }

    /// Adds what the directory `dir` of a step is: a tree, a JSON value, or more items.
    fn add(&mut self, step: &Location, dir: &str, entries: &[Entry]) -> Result<()> {
        let (location, in_dir) = (step.child(dir), |error: Error| {
            if dir.is_empty() {
                error
            } else {
                error.in_dir(dir)
            }
        });
        if let Some(json) = has(entries, TREE_FILE)
            .then(|| json::read_foreign(&location, TREE_FILE))
            .transpose()
            .map_err(in_dir)?
            .flatten()
        {
            let fields: TreeFields =
                json::from_value(json).map_err(|error| in_dir(error.with_key(TREE_FILE)))?;
            self.add_custom(&fields.custom_metadata);
            self.trees.push((
                dir.to_owned(),
                read_tree(&location, entries, fields).map_err(in_dir)?,
            ));
            return Ok(());
        }
        let has_arrays = has(entries, ocdbt::MANIFEST_FILE)
            || has(entries, "_sharding")
            || has(entries, Version::V2.file())
            || has(entries, Version::V3.file());
        if has_arrays
            || entries
                .iter()
                .any(|entry| entry.name == "checkpoint" && entry.kind == EntryKind::File)
        {
            return Err(in_dir(Error::damaged(
                "the file is missing: it is lost, or the checkpoint is older than Orbax 0.5 and must be \
                 restored and saved again by Orbax",
            ).with_key(TREE_FILE)));
        }
        let known = self.trees.len() + self.values.len();
        for entry in entries {
            let name = entry.name.to_string_lossy();
            let path = names::join(dir, &name);
            let inside = match (entry.kind != EntryKind::File)
                .then(|| step.store.list(&step.path.join(&path)))
            {
                // A link to a file.
                Some(Err(cause)) if cause.kind() == std::io::ErrorKind::NotADirectory => None,
                inside => inside
                    .transpose()
                    .map_err(|cause| Error::io("list it", cause).with_key(&path))?,
            };
            match inside {
                Some(inside)
                    if !name.starts_with('.') && path.split('/').count() <= MAX_ITEM_DEPTH =>
                {
                    self.add(step, &path, &inside)?
                }
                None if JSON_FILES.contains(&&*name) => {
                    let item = if dir.is_empty() { &*name } else { dir };
                    self.values.extend(
                        json::read_foreign(step, &path)?.map(|value| (item.to_owned(), value)),
                    );
                }
                _ => {}
            }
        }
        if !dir.is_empty() && self.trees.len() + self.values.len() == known {
            log::warn!(
                "leaving out {:?}, which is neither a tree of arrays nor JSON",
                location.path
            );
        }
        Ok(())
    }

    /// A leaf is named by its keys, with its item's name in front if there are several trees.
    fn into_folder(self) -> Result<Folder> {
        let is_alone = self.trees.len() == 1;
        let mut leaves = Vec::new();
        for (dir, found) in self.trees {
            let item = if is_alone {
                Vec::new()
            } else {
                leaf::keys_of(&dir)
            };
            leaves.extend(found.into_iter().map(|found| Found {
                keys: [item.clone(), found.keys].concat(),
                ..found
            }));
        }
        limits::check("arrays", leaves.len(), limits::MAX_ARRAYS)?;
        let mut uses = HashMap::<_, usize>::new();
        leaves
            .iter()
            .for_each(|found| *uses.entry(leaf::join(&found.keys, "/")).or_default() += 1);

        let (mut arrays, mut metadata, mut notes, mut taken) = (
            Vec::new(),
            Metadata::default(),
            Notes::new(),
            HashSet::new(),
        );
        for Found {
            keys,
            mut note,
            value,
        } in leaves
        {
            let mut name = leaf::join(&keys, "/");
            // `{"a/b": x, "a": {"b": y}}`
            if uses[&name] > 1 {
                name =
                    Vec::from_iter(keys.iter().map(|key| key.text().replace('/', "%2F"))).join("/");
            }
            limits::check_name(&name)?;
            if !taken.insert(name.clone()) {
                return Err(Error::damaged("two leaves have this name").with_array(&name));
            }
            note.keys = (keys != leaf::keys_of(&name)).then_some(keys);
            if note != Note::default() {
                notes.insert(name.clone(), note);
            }
            match value {
                Content::Plain(value) => metadata.set(name, value)?,
                Content::Array(array, sharding) => {
                    let mut info = ArrayInfo::of_zarr(&name, &array);
                    info.sharding =
                        sharding.filter(|sharding| sharding.check(&array.shape).is_ok());
                    arrays.push((info, Ok(*array)));
                }
            }
        }
        for (mut name, value) in self.values {
            while metadata.0.contains_key(&name) && metadata.get::<Value>(&name)? != value {
                name.push('_');
            }
            metadata.set(name, value)?;
        }
        if !notes.is_empty() {
            metadata.set(NOTES_KEY, notes)?;
        }
        Ok(Folder { arrays, metadata })
    }
}

fn read_tree(location: &Location, entries: &[Entry], fields: TreeFields) -> Result<Vec<Found>> {
    limits::check("arrays", fields.tree_metadata.len(), limits::MAX_ARRAYS)?;
    let side_file = |key| Ok::<_, Error>(json::read_foreign(location, key)?.unwrap_or_default());
    let (strings, extras, shardings) = (
        side_file(STRINGS_FILE)?,
        side_file(ARRAYS_FILE)?,
        sharding::parse(&side_file("_sharding")?),
    );
    let generators: HashMap<_, _> = (extras["array_metadatas"].as_array().into_iter().flatten())
        .map(|entry| &entry["array_metadata"])
        .filter_map(|entry| {
            entry["param_name"]
                .as_str()
                .zip(entry["ext_metadata"]["random_key_impl"].as_str())
        })
        .collect();

    let (mut found, mut stored) = (Vec::new(), BTreeMap::new());
    for leaf in fields.tree_metadata.values() {
        let (keys, kind) = (leaf.keys(), &leaf.value_metadata.value_type);
        let (path, name) = (leaf::join(&keys, "."), leaf::join(&keys, "/"));
        let is_array = !matches!(&**kind, STRING | "scalar") && leaf::empty_value(kind).is_none();
        let note = Note {
            keys: None,
            kind: (!is_array).then(|| kind.clone()),
            prng: generators.get(&*path).map(|&name| name.to_owned()),
        };
        let value = match leaf::empty_value(kind) {
            Some(empty) => empty,
            None if leaf.value_metadata.skip_deserialize => {
                let message = "an old Orbax kept it in the msgpack file `checkpoint`; restore and save it again with Orbax";
                return Err(Error::new(ErrorKind::Unsupported, message).with_array(&name));
            }
            None if kind == STRING => (strings.get(&path).cloned()).ok_or_else(|| {
                Error::damaged(format!("the string {name:?} is missing")).with_key(STRINGS_FILE)
            })?,
            None => {
                if let Some((other, _)) = stored.insert(path.clone(), (keys, note)) {
                    let other = leaf::join(&other, "/");
                    return Err(Error::damaged(format!(
                        "Orbax has stored both it and {other:?} as {path:?}, so one is lost"
                    ))
                    .with_array(&name));
                }
                continue;
            }
        };
        found.push(Found {
            keys,
            note,
            value: Content::Plain(value),
        });
    }

    let is_ocdbt = fields
        .use_ocdbt
        .unwrap_or(has(entries, ocdbt::MANIFEST_FILE));
    let arrays = match is_ocdbt && !stored.is_empty() {
        true => Tree::open(location)?.as_location(),
        false => location.clone(),
    };
    let version = if fields.use_zarr3 {
        Version::V3
    } else {
        Version::V2
    };
    let open = |(path, (keys, note)): (String, (Vec<Key>, Note))| {
        let missing =
            || Error::damaged("the file is missing").with_key(&names::join(&path, version.file()));
        let opened = names::check_stored_path(&path)
            .and_then(|()| ZarrArray::open(&arrays, &path, version)?.ok_or_else(missing));
        let mut array = opened.map_err(|error| error.with_array(&leaf::join(&keys, "/")))?;
        if fields.store_array_data_equal_to_fill_value {
            array.stores_all = Some("Orbax has stored them all");
        }
        Ok::<_, Error>(Found {
            keys,
            note,
            value: Content::Array(Box::new(array), shardings.get(&path).cloned()),
        })
    };
    found.extend(parallel::map_on(
        location.threads(),
        Vec::from_iter(stored),
        open,
    )?);
    Ok(found)
}

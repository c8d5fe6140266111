//! Takes a tree apart for a save.
//!
//! [`FlatTree::new`] names each array and describes the rest as a [`Node`], with the GIL.
//! [`FlatTree::state`] then makes the library's `State` without it. `frozen` finds the arrays that
//! the save's `frozen` names, `orbax` adds what Orbax needs to restore the tree, and `folder` has
//! what concerns Hugging Face's folders.

mod folder;
mod frozen;
mod orbax;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use pyo3::prelude::*;
use shardpoint::{Layout, Metadata, Process, State};

use super::names::{ROOT, join, list};
use super::node::{Branch, Container, Node, Notes, TreeDocument, VERSION};
use super::pytree::{Purpose, PyContainer, PyNode, PyTree, StateKind};
use crate::error::{self, invalid};
use crate::leaf::numpy::{NUMPY_KIND, NumpyArrays};
use crate::leaf::torch::OrdinaryTensors;
use crate::leaf::{ArrayIdentity, Leaf};

/// All that a save needs of a tree. Using it does not need the GIL.
pub struct FlatTree {
    document: TreeDocument,
    notes: Notes,
    arrays: Vec<(String, Leaf)>,
    frozen: HashSet<String>,
    /// The selectors of `frozen` that select nothing in this process.
    unused_selectors: BTreeSet<String>,
    per_process_parts: PerProcessParts,
    metrics: Vec<(String, Option<f64>)>,
    layout: Layout,
    blobs: folder::Files,
    /// Set if the tree is a model's folder, which stores no description. It has the name that each
    /// tied weight is stored under, if that is not its own.
    aliases: Option<BTreeMap<String, String>>,
}

/// The parts of a tree that are inside a `PerProcess`.
#[derive(Default)]
struct PerProcessParts {
    /// The node inside each `PerProcess`, by its name.
    nodes: BTreeMap<String, Node>,
    /// The kind of each of their arrays, by its name.
    kinds: BTreeMap<String, String>,
}

#[derive(Default)]
struct Flattener {
    has_other_processes: bool,
    is_for_folder: bool,
    /// Whether this process stores the configs of models. Only one does, so that none can differ.
    keeps_configs: bool,
    blobs: folder::Files,
    notes: Notes,
    arrays: Vec<(String, Leaf)>,
    per_process_parts: PerProcessParts,
    numpy: NumpyArrays,
    tensors: OrdinaryTensors,
    is_in_per_process: bool,
    is_in_parts: bool,
    taken_names: HashSet<String>,
    /// The position of each kind in `notes.kinds`, by its JSON.
    kinds: HashMap<String, usize>,
    /// The first name of each mutable array, by its memory and kind. A later name is tied to that
    /// one.
    first_names: HashMap<(ArrayIdentity, Option<usize>), String>,
}

impl FlatTree {
    pub fn new(tree: &Bound<'_, PyAny>, layout: Layout, process: &Process) -> PyResult<Self> {
        let py = tree.py();
        let is_alone = process.count() == 1;
        let is_for_folder = layout == Layout::Safetensors;
        let mut flattener = Flattener {
            has_other_processes: !is_alone,
            is_for_folder,
            keeps_configs: process.index() == 0,
            ..Flattener::default()
        };
        let purpose = Purpose::Save { is_alone };
        let mut tree = PyTree::new(tree, purpose)?;
        let mut aliases = None;
        if is_for_folder && let Some(model) = folder::of_model(&tree)? {
            tree = PyTree::new(&model.arrays, purpose)?;
            flattener.blobs = model.files;
            flattener.notes.buffers.extend(model.buffers);
            aliases = Some(model.aliases);
        }
        let root = flattener.node(tree, None)?;
        if aliases.is_some() {
            folder::check_names_suffice(py, &root, None, "of a model")?;
        } else if is_for_folder && !is_alone {
            // A header has one description, which is left out if the processes' trees differ.
            folder::check_names_suffice(py, &root, None, "in a job of several processes")?;
        }
        let Flattener {
            notes,
            arrays,
            per_process_parts,
            blobs,
            ..
        } = flattener;
        Ok(Self {
            document: TreeDocument {
                version: VERSION,
                root,
            },
            notes,
            arrays,
            frozen: HashSet::new(),
            unused_selectors: BTreeSet::new(),
            per_process_parts,
            metrics: Vec::new(),
            layout,
            blobs,
            aliases,
        })
    }

    pub fn set_metrics(&mut self, metrics: Vec<(String, Option<f64>)>) -> PyResult<()> {
        if let Some((key, _)) = metrics
            .iter()
            .find(|(key, _)| key.starts_with("shardpoint."))
        {
            return Err(invalid(format!(
                "the name of the metric {key:?} is reserved"
            )));
        }
        self.notes.metrics = metrics.iter().map(|(key, _)| key.clone()).collect();
        self.metrics = metrics;
        Ok(())
    }

    /// Marks as frozen the arrays at or under these names or patterns. Each must select an array in
    /// some process of the job, which the library checks if it compares frozen arrays.
    pub fn freeze(&mut self, selectors: &[String], process: &Process) -> PyResult<()> {
        if selectors.is_empty() {
            return Ok(());
        }
        let names = self.arrays.iter().map(|(name, _)| &**name);
        (self.frozen, self.unused_selectors) = frozen::select(names, selectors)?;
        match Vec::from_iter(&self.unused_selectors) {
            unused if unused.is_empty() || process.count() > 1 => Ok(()),
            unused => Err(invalid(format!(
                "`frozen` names {}, where the tree has no array",
                list(&unused)
            ))),
        }
    }

    /// Each array's name, its leaf, and whether it is frozen.
    pub fn leaves_mut(&mut self) -> impl Iterator<Item = (&str, &mut Leaf, bool)> {
        (self.arrays.iter_mut()).map(|(name, leaf)| (&**name, leaf, self.frozen.contains(name)))
    }

    /// Returns what this process gives to the library's save.
    pub fn state(&self, process: &Process) -> shardpoint::Result<State<'_>> {
        let mut state = State::new();
        state.set_unused_frozen_patterns(self.unused_selectors.clone());
        for (name, leaf) in &self.arrays {
            if leaf.is_held_elsewhere() && process.count() > 1 {
                state.expect_elsewhere(name);
                continue;
            }
            let mut array = leaf.array()?;
            if self.per_process_parts.kinds.contains_key(name) {
                array = array.per_process();
            }
            if self.frozen.contains(name) {
                array = array.frozen();
            }
            state.insert(name, array)?;
        }
        for (name, bytes) in &self.blobs {
            state.set_blob(name, &**bytes)?;
        }
        state.set_metadata(Metadata::PYTHON_NOTES, &self.notes)?;
        if let Some(aliases) = &self.aliases {
            for (alias, name) in aliases {
                state.set_metadata(alias, name)?;
            }
            return Ok(state);
        }
        match self.layout {
            Layout::Orbax => {
                orbax::annotate(&self.document.root, &self.notes, process, &mut state)?
            }
            // A key of the tree such as `format` would mean something else in a header.
            Layout::Safetensors => {}
            _ => self.copy_values(&mut state)?,
        }
        for (key, value) in &self.metrics {
            // Each process has its own loss, and only that of the first process with one counts.
            match process.index() == 0 {
                true => state.set_metadata(key, value)?,
                false => state.offer_metric(key, *value)?,
            }
        }
        state.set_metadata(Metadata::PYTHON_TREE, &self.document)?;
        if !self.per_process_parts.nodes.is_empty() {
            state.set_process_metadata(Metadata::PYTHON_TREE, &self.per_process_parts.nodes)?;
            state.set_process_metadata(Metadata::PYTHON_NOTES, &self.per_process_parts.kinds)?;
        }
        Ok(state)
    }

    /// Repeats the numbers and texts at the top of the tree, such as the step, for other readers.
    fn copy_values(&self, state: &mut State<'_>) -> shardpoint::Result<()> {
        const MAX_BYTES: usize = 256;
        let Node::Branch(root) = &self.document.root else {
            return Ok(());
        };
        for (key, item) in root.keys.iter().zip(&root.items) {
            match (key, item) {
                (Node::Text(key), _) if key.len() > MAX_BYTES || key.starts_with("shardpoint.") => {
                }
                (Node::Text(_), Node::Text(text)) if text.len() > MAX_BYTES => {}
                (
                    Node::Text(key),
                    Node::Text(_) | Node::SmallInt(_) | Node::Bool(_) | Node::None,
                ) => {
                    state.set_metadata(key, item)?;
                }
                (Node::Text(key), Node::Float { text }) => {
                    state.set_metadata(key, text.parse::<f64>().ok())?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Flattener {
    fn node(&mut self, tree: PyTree<'_>, name: Option<&str>) -> PyResult<Node> {
        let at = |error| error::at(tree.object.py(), name.unwrap_or_default(), error);
        match tree.node {
            PyNode::Plain(node) => Ok(node),
            PyNode::Array(adapter) => self
                .array(&adapter, &tree.object, name.unwrap_or(ROOT))
                .map_err(at),
            PyNode::Stateful(inner, handler) => {
                let node = self.node(*inner, name)?;
                if handler.kind == StateKind::Module {
                    (self.notes.modules).insert(name.unwrap_or_default().to_owned());
                    self.add_configs(&handler.object, name).map_err(at)?;
                }
                if handler.kind == StateKind::Module
                    && self.has_other_processes
                    && !self.is_in_per_process
                {
                    let keys = handler.object.call_method0("buffer_keys").map_err(at)?;
                    let keys: Vec<String> = keys.extract()?;
                    (self.notes.buffers).extend(keys.iter().map(|key| join(name, key)));
                }
                Ok(node)
            }
            PyNode::PerProcess(_) if self.is_in_per_process => {
                Err(at(invalid("it is inside another `PerProcess`")))
            }
            PyNode::PerProcess(inner) => {
                self.is_in_per_process = true;
                let node = self.node(*inner, name)?;
                self.is_in_per_process = false;
                let is_free = |name: &String| !self.per_process_parts.nodes.contains_key(name);
                let name = first_free(name.unwrap_or(ROOT), is_free);
                self.per_process_parts.nodes.insert(name.clone(), node);
                Ok(Node::PerProcess { name })
            }
            PyNode::Branch(PyContainer {
                mut shell,
                items,
                labels,
                ..
            }) => {
                for (position, item) in items.into_iter().enumerate() {
                    let name = match labels.get(&position) {
                        Some(label) => Some(join(name, label)),
                        None => shell.name_of(name, position),
                    };
                    let outer = self.is_in_parts;
                    self.is_in_parts |= shell.is_parts();
                    shell.items.push(self.node(item, name.as_deref())?);
                    self.is_in_parts = outer;
                }
                self.note_statistics(&shell);
                Ok(Node::Branch(shell))
            }
            PyNode::LazyLike => unreachable!("only a `like` has a `LazyLike`"),
        }
    }

    /// Keeps the configs of the module `name`, if it is a model of Hugging Face's.
    fn add_configs(&mut self, handler: &Bound<'_, PyAny>, name: Option<&str>) -> PyResult<()> {
        if handler.getattr("hub_model")?.is_none() {
            return Ok(());
        }
        if self.is_for_folder {
            return Err(invalid(
                "`from_pretrained` could not load a model that lies inside a tree; with the layout \
                 \"safetensors\", give the model itself or a list of its parts",
            ));
        }
        if self.keeps_configs && !self.is_in_per_process {
            for (file, bytes) in folder::configs_of(handler)? {
                self.blobs.entry(join(name, &file)).or_insert(bytes);
            }
        }
        Ok(())
    }

    fn array(
        &mut self,
        adapter: &Bound<'_, PyAny>,
        array: &Bound<'_, PyAny>,
        name: &str,
    ) -> PyResult<Node> {
        let (leaf, kind, is_mutable): (Leaf, String, bool) = match self.numpy.source(array)? {
            Some(leaf) => (leaf, NUMPY_KIND.to_owned(), true),
            None => self.tensors.describe(adapter, array)?,
        };
        if self.is_in_parts && !self.is_in_per_process && self.taken_names.contains(name) {
            // Two parts of a model may share a tensor, which is then stored once.
            let key = leaf
                .identity()
                .map(|own| (own, self.kinds.get(&kind).copied()));
            if key.is_some_and(|key| {
                self.first_names
                    .get(&key)
                    .is_some_and(|first| first == name)
            }) {
                self.note_kind(kind)?;
                return Ok(Node::Array {
                    name: name.to_owned(),
                    same_as: None,
                });
            }
        }
        let name = first_free(name, |name| self.taken_names.insert(name.clone()));
        let kind = if self.is_in_per_process {
            if leaf.is_sharded_over_processes() {
                return Err(invalid("a sharded array cannot be inside `PerProcess`"));
            }
            self.per_process_parts.kinds.insert(name.clone(), kind);
            None
        } else {
            Some(self.note_kind(kind)?)
        };
        let same_as = leaf.identity().filter(|_| is_mutable).and_then(|identity| {
            let first = self
                .first_names
                .entry((identity, kind))
                .or_insert_with(|| name.clone());
            (*first != name).then(|| first.clone())
        });
        self.arrays.push((name.clone(), leaf));
        Ok(Node::Array { name, same_as })
    }

    /// Notes the running statistics in a bare `state_dict()` as buffers. Such a dict does not say
    /// which of its tensors are buffers, but PyTorch's normalization layers use fixed names.
    fn note_statistics(&mut self, branch: &Branch) {
        const STATISTICS: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];
        // A `state_dict()` carries the versions of its modules as an attribute.
        let is_state_dict =
            branch.container == Container::OrderedDict && branch.attributes.is_some();
        if !is_state_dict || !self.has_other_processes || self.is_in_per_process {
            return;
        }
        for item in &branch.items {
            if let Node::Array { name, .. } = item
                && STATISTICS.contains(&name.rsplit(['.', '/']).next().unwrap_or(name))
            {
                self.notes.buffers.insert(name.clone());
            }
        }
    }

    /// Records the kind of the next array, and returns its position among the distinct kinds.
    fn note_kind(&mut self, kind: String) -> PyResult<usize> {
        let position = match self.kinds.entry(kind) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let parsed = serde_json::from_str(new.key());
                (self.notes.kinds).push(parsed.map_err(|cause| invalid(cause.to_string()))?);
                *new.insert(self.notes.kinds.len() - 1)
            }
        };
        self.notes.arrays.push(position);
        Ok(position)
    }
}

/// Returns `wanted`, with a number added if it is taken. Different keys can spell one name, as in
/// `{"a/b": x, "a": {"b": y}}`.
fn first_free(wanted: &str, is_free: impl FnMut(&String) -> bool) -> String {
    let others = (2..).map(|number| format!("{wanted}~{number}"));
    let mut names = [wanted.to_owned()].into_iter().chain(others);
    names.find(is_free).expect("there is no end of names")
}

//! Matches `like` with the saved tree.
//!
//! A member of `like` is found by its key in the matching container, or else by its whole name. So a
//! flat dict finds the arrays of a nested one.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use shardpoint::ErrorKind;

use super::counterparts::Counterparts;
use super::live::{Form, Live, Members, Purpose};
use super::node::{Branch, Container, Node};
use super::plan::{Recipe, Wishes};
use super::rooms::{Room, Rooms};
use super::saved::{Processes, Saved};
use super::{join, list, plain, prefixes};
use crate::error::{self, invalid};
use crate::import::Import;

static BUILD: Import = Import::new("shardpoint._containers", "build");
static OWN: Import = Import::new("shardpoint._per_process", "PerProcess");
static OF_OTHERS: Import = Import::new("shardpoint._per_process", "of_another_job");

struct Walk<'a, 'py> {
    py: Python<'py>,
    saved: &'a Saved,
    wishes: &'a Wishes,
    rooms: Rooms<'a, 'py>,
    /// Each saved node by its name, unless two have that name.
    by_name: OnceCell<HashMap<String, Option<&'a Node>>>,
    /// The saved nodes that are restored with all that they hold.
    used: HashSet<*const Node>,
    used_renames: HashSet<&'a str>,
    missing: Vec<String>,
    left_over: Vec<String>,
}

pub fn walk(py: Python<'_>, saved: &Saved, wishes: &Wishes) -> PyResult<(Recipe, Vec<Room>)> {
    let mut walk = Walk {
        py,
        saved,
        wishes,
        rooms: Rooms::new(py, saved, wishes)?,
        by_name: OnceCell::new(),
        used: HashSet::new(),
        used_renames: HashSet::new(),
        missing: Vec::new(),
        left_over: Vec::new(),
    };
    let recipe = walk.like(
        &Live::new(wishes.like.bind(py), Purpose::Like)?,
        Some(&saved.root),
        None,
    )?;
    walk.find_left_over(&saved.root, None);
    walk.check()?;
    Ok((recipe, walk.rooms.into_checked()?))
}

impl<'a, 'py> Walk<'a, 'py> {
    fn ready(&self, value: impl IntoPyObjectExt<'py>) -> PyResult<Recipe> {
        value.into_py_any(self.py).map(Recipe::Ready)
    }

    fn call(&self, function: &Import, arguments: Vec<Recipe>) -> PyResult<Recipe> {
        Ok(Recipe::Call(
            function.get(self.py)?.clone().unbind(),
            arguments,
        ))
    }

    fn mismatch(&self, name: Option<&str>, message: &str) -> PyErr {
        error::at(
            self.py,
            name.unwrap_or_default(),
            error::new(ErrorKind::Mismatch, message),
        )
    }

    fn named(&self, name: &str) -> Option<&'a Node> {
        fn index<'a>(
            node: &'a Node,
            name: Option<&str>,
            all: &mut HashMap<String, Option<&'a Node>>,
        ) {
            let own = if let Node::Array { name, .. } = node {
                Some(&**name)
            } else {
                name
            };
            if let Some(own) = own {
                all.entry(own.to_owned())
                    .and_modify(|other| *other = None)
                    .or_insert(Some(node));
            }
            if let Node::Branch(branch) = node {
                for (position, item) in branch.items.iter().enumerate() {
                    index(item, Some(&join(name, &branch.key(position).text())), all);
                }
            }
        }
        let all = self.by_name.get_or_init(|| {
            let mut all = HashMap::new();
            index(&self.saved.root, None, &mut all);
            all
        });
        *all.get(name)?
    }

    /// The name that `name` was saved under, if that is another.
    fn renamed(&mut self, name: &str) -> PyResult<Option<String>> {
        let Wishes {
            rename, saved_as, ..
        } = self.wishes;
        let old = match rename {
            Some(rename) => rename.call1(self.py, (name,))?.extract(self.py)?,
            None if saved_as.is_empty() => None,
            None => prefixes(name)
                .flat_map(|prefix| [name.get(..=prefix.len()).unwrap_or(prefix), prefix])
                .find_map(|prefix| saved_as.get_key_value(prefix))
                .map(|(new, old)| {
                    self.used_renames.insert(new);
                    self.continued(old, &name[new.len()..])
                }),
        };
        Ok(old.filter(|old| old != name))
    }

    /// A name from a new beginning. One that ends inside a key, as at PyTorch's `model/_orig_mod`,
    /// is followed by the other separator than one that ends with a key.
    fn continued(&self, beginning: &str, rest: &str) -> String {
        let plain = format!("{beginning}{rest}");
        let others = ['/', '.'].into_iter().filter_map(|separator| {
            Some(format!(
                "{beginning}{separator}{}",
                rest.strip_prefix(['/', '.'])?
            ))
        });
        let mut names = [plain.clone()].into_iter().chain(others);
        names
            .find(|name| self.named(name).is_some())
            .unwrap_or(plain)
    }

    /// `beside` is the saved node in the same place.
    fn like(
        &mut self,
        like: &Live<'py>,
        beside: Option<&'a Node>,
        name: Option<&str>,
    ) -> PyResult<Recipe> {
        let old = name.map(|name| self.renamed(name)).transpose()?.flatten();
        let saved = match (&old, name) {
            (Some(old), _) => self.named(old),
            (None, name) => beside.or_else(|| self.named(name?)),
        };
        self.matched(like, saved, name, old.as_deref().or(name))
    }

    fn matched(
        &mut self,
        like: &Live<'py>,
        saved: Option<&'a Node>,
        name: Option<&str>,
        old: Option<&str>,
    ) -> PyResult<Recipe> {
        let own = name.unwrap_or_default();
        match (&like.form, saved) {
            (Form::Stateful(inner, load), _) => {
                let call = Recipe::Call(
                    load.clone().unbind(),
                    vec![self.matched(inner, saved, name, old)?],
                );
                Ok(Recipe::Named(own.to_owned(), call.into()))
            }
            // It has nothing to restore, and other tools store it as `None` or not at all.
            (Form::Branch(members), None | Some(Node::None))
                if members.items.is_empty() && members.shell.container.has_fields() =>
            {
                self.used.extend(saved.map(std::ptr::from_ref));
                self.ready(&like.object)
            }
            (Form::Branch(members), _) if !members.items.is_empty() || saved.is_some() => {
                self.branch(like, members, saved, name)
            }
            (form, None) => {
                self.missing.push(old.unwrap_or_default().to_owned());
                match form {
                    Form::Guide => self.ready(like.object.getattr("own")?),
                    _ => self.ready(&like.object),
                }
            }
            (Form::Array(_), Some(node)) => {
                self.used.insert(node);
                self.rooms.add(own, node, Some(&like.object))
            }
            (Form::PerProcess(inner), Some(node @ Node::PerProcess { name: key })) => {
                self.used.insert(node);
                self.per_process(key, Some(inner), name)
            }
            (Form::PerProcess(_), Some(_)) => {
                Err(self.mismatch(name, "`like` has a `PerProcess` there, but none was saved"))
            }
            (form, Some(node)) => {
                self.used.insert(node);
                let guide = matches!(form, Form::Guide).then_some(&like.object);
                self.as_saved(node, name, guide)
            }
        }
    }

    fn branch(
        &mut self,
        like: &Live<'py>,
        members: &Members<'py>,
        saved: Option<&'a Node>,
        name: Option<&str>,
    ) -> PyResult<Recipe> {
        let Members { shell, items, .. } = members;
        // Without arrays it is a value, such as a history or a fresh optimizer's state, and comes
        // back with the members that it was saved with.
        let is_selection = name.is_none() && self.wishes.partial;
        let is_value = !like.has_arrays && !is_selection;
        let theirs = match saved {
            Some(Node::Branch(branch)) => Some(Counterparts::new(branch)),
            Some(node) if is_value => {
                self.used.insert(node);
                return self.as_saved(node, name, None);
            }
            _ => None,
        };
        if let Some((theirs, node)) = theirs.as_ref().zip(saved)
            && is_value
            && (items.is_empty() || !node.has_arrays())
            && (!shell.container.has_fields() || items.is_empty())
            && (name.is_some() || self.wishes.rename.is_none() && self.wishes.saved_as.is_empty())
        {
            self.used.insert(node);
            return self.value(members, theirs, name);
        }
        let mut parts = Vec::new();
        for (position, item) in items.iter().enumerate() {
            let found = theirs
                .as_ref()
                .and_then(|theirs| Some(&theirs.branch.items[theirs.find(shell, position)?]));
            parts.push(self.like(item, found, Some(&join(name, &shell.key(position).text())))?);
        }
        let attributes = theirs.and_then(|theirs| theirs.branch.attributes.as_deref());
        self.rebuild(members, shell, parts, attributes)
    }

    /// All that was saved, in the classes that `like` has.
    fn value(
        &mut self,
        like: &Members<'py>,
        theirs: &Counterparts<'a>,
        name: Option<&str>,
    ) -> PyResult<Recipe> {
        let saved = theirs.branch;
        let ours = like.items.iter().enumerate();
        let ours: HashMap<_, _> = ours
            .filter_map(|(at, item)| Some((theirs.find(&like.shell, at)?, item)))
            .collect();
        let mut parts = Vec::new();
        for (position, item) in saved.items.iter().enumerate() {
            let name = join(name, &saved.key(position).text());
            parts.push(match ours.get(&position) {
                Some(own) => self.matched(own, Some(item), Some(&name), Some(&name))?,
                None => self.as_saved(item, Some(&name), None)?,
            });
        }
        let (container, attributes) = (like.shell.container, saved.attributes.as_deref());
        let fits = match container.has_fields() {
            true => parts.is_empty(),
            false => container.has_keys() == saved.container.has_keys(),
        };
        match fits {
            true => self.rebuild(like, saved, parts, attributes),
            false => self.build(saved, saved, parts, attributes),
        }
    }

    /// A container of `like`'s class, with the keys of `keyed`.
    fn rebuild(
        &mut self,
        like: &Members<'py>,
        keyed: &Branch,
        items: Vec<Recipe>,
        attributes: Option<&Node>,
    ) -> PyResult<Recipe> {
        match &like.rebuild {
            Some(rebuild) => Ok(Recipe::Call(
                rebuild.clone().unbind(),
                self.members(keyed, items, attributes)?,
            )),
            None => self.build(&like.shell, keyed, items, attributes),
        }
    }

    fn build(
        &self,
        shell: &Branch,
        keyed: &Branch,
        items: Vec<Recipe>,
        attributes: Option<&Node>,
    ) -> PyResult<Recipe> {
        if shell.container == Container::List {
            return Ok(Recipe::List(items));
        }
        let container = serde_json::to_value(shell.container).map_err(plain::malformed)?;
        let mut arguments = vec![
            self.ready(container.as_str())?,
            self.ready(shell.class.as_deref())?,
        ];
        arguments.extend(self.members(keyed, items, attributes)?);
        self.call(&BUILD, arguments)
    }

    /// Keys, items and attributes.
    fn members(
        &self,
        keyed: &Branch,
        items: Vec<Recipe>,
        attributes: Option<&Node>,
    ) -> PyResult<Vec<Recipe>> {
        let keys = keyed
            .keys
            .iter()
            .map(|key| self.plain(key))
            .collect::<PyResult<_>>()?;
        Ok(vec![
            Recipe::List(keys),
            Recipe::List(items),
            self.plain(attributes.unwrap_or(&Node::None))?,
        ])
    }

    fn plain(&self, node: &Node) -> PyResult<Recipe> {
        let Node::Branch(branch) = node else {
            return plain::to_python(self.py, node).map(Recipe::Ready);
        };
        let items = branch
            .items
            .iter()
            .map(|item| self.plain(item))
            .collect::<PyResult<_>>()?;
        self.build(branch, branch, items, branch.attributes.as_deref())
    }

    fn as_saved(
        &mut self,
        node: &'a Node,
        name: Option<&str>,
        guide: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Recipe> {
        let at = |py, error| error::at(py, name.unwrap_or_default(), error);
        if let Some(guide) = guide.filter(|_| !node.has_arrays() && !node.has_per_process()) {
            let value = self.plain(node)?.make(self.py, &[])?;
            (guide.call_method1("check", (&value,))).map_err(|error| at(self.py, error))?;
            return self.ready(value);
        }
        match node {
            Node::Array { .. } | Node::Inline { .. } => {
                let (dtype, shape) = self.rooms.kind_of(node)?;
                let grows = self.wishes.allow_growth;
                let like = guide
                    .map(|guide| guide.call_method1("like", (dtype.name(), shape, grows)))
                    .transpose()
                    .map_err(|error| at(self.py, error))?;
                self.rooms.add(
                    name.unwrap_or_default(),
                    node,
                    like.as_ref().filter(|like| !like.is_none()),
                )
            }
            Node::PerProcess { name: key } => self.per_process(key, None, name),
            Node::Branch(branch) => {
                let mut items = Vec::new();
                for (position, item) in branch.items.iter().enumerate() {
                    let key = branch.key(position);
                    let guide = guide.map(|guide| {
                        guide.call_method1("member", (self.plain(&key)?.make(self.py, &[])?,))
                    });
                    items.push(self.as_saved(
                        item,
                        Some(&join(name, &key.text())),
                        guide.transpose()?.as_ref(),
                    )?);
                }
                self.build(branch, branch, items, branch.attributes.as_deref())
            }
            _ => self.plain(node),
        }
    }

    fn per_process(
        &mut self,
        key: &str,
        like: Option<&Live<'py>>,
        name: Option<&str>,
    ) -> PyResult<Recipe> {
        let absent = self.mismatch(
            name,
            "a process did not save its own value, or a copy has left it out",
        );
        let is_value = |node: &&Node| !node.has_per_process();
        match &self.saved.processes {
            Processes::Own(own) => {
                let node = own.get(key).filter(is_value).ok_or(absent)?;
                let value = match like {
                    Some(like) => {
                        let value = self.matched(like, Some(node), name, name)?;
                        self.find_left_over(node, name);
                        value
                    }
                    None => self.as_saved(node, name, None)?,
                };
                self.call(&OWN, vec![value])
            }
            Processes::All(all) => {
                if like.is_some_and(|like| like.has_stateful()) {
                    log::warn!(
                        target: "shardpoint",
                        "{:?} is not loaded, as a job of {} processes saved it; choose from the `all` of its `PerProcess`",
                        name.unwrap_or_default(),
                        all.len()
                    );
                }
                let nodes: Option<Vec<_>> = all
                    .iter()
                    .map(|own| own.get(key).filter(is_value))
                    .collect();
                let values = nodes
                    .ok_or(absent)?
                    .into_iter()
                    .map(|node| self.as_saved(node, name, None));
                let values = Recipe::List(values.collect::<PyResult<_>>()?);
                self.call(&OF_OTHERS, vec![values])
            }
        }
    }

    fn find_left_over(&mut self, node: &Node, name: Option<&str>) {
        match node {
            _ if self.wishes.partial || self.used.contains(&std::ptr::from_ref(node)) => {}
            Node::Branch(branch) if !branch.items.is_empty() || name.is_none() => {
                for (position, item) in branch.items.iter().enumerate() {
                    let key = branch.key(position);
                    if name.is_some() || !self.saved.optional.contains(&*key.text()) {
                        self.find_left_over(item, Some(&join(name, &key.text())));
                    }
                }
            }
            _ => self.left_over.push(name.unwrap_or_default().to_owned()),
        }
    }

    fn check(&self) -> PyResult<()> {
        let mut unused = Vec::from_iter(
            self.wishes
                .saved_as
                .keys()
                .filter(|new| !self.used_renames.contains(&***new)),
        );
        if !unused.is_empty() {
            unused.sort();
            return Err(invalid(format!(
                "`saved_as` names {}, which `like` lacks",
                list(&unused)
            )));
        }
        let mut faults = Vec::new();
        let (missing, left_over) = (list(&self.missing), list(&self.left_over));
        if !self.missing.is_empty() && !self.wishes.allow_missing {
            faults.push(format!("the checkpoint lacks {missing} (`allow_missing=True` keeps what `like` has, and `saved_as` renames)"));
        } else if !self.missing.is_empty() {
            log::warn!(target: "shardpoint", "{:?} lacks {missing}, which stay as in `like`", self.saved.path);
        }
        if !self.left_over.is_empty() {
            faults.push(format!(
                "`like` lacks {left_over} (`partial=True` allows that)"
            ));
        }
        match faults.is_empty() {
            true => Ok(()),
            false => Err(error::new(
                ErrorKind::Mismatch,
                format!("cannot read {:?}: {}", self.saved.path, faults.join("; ")),
            )),
        }
    }
}

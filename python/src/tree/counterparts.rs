//! Finds the items of a saved container that stand for those of one in `like`.

use std::collections::HashMap;

use super::node::{Branch, Node};

pub struct Counterparts<'a> {
    pub branch: &'a Branch,
    by_key: HashMap<&'a Node, usize>,
}

impl<'a> Counterparts<'a> {
    pub fn new(branch: &'a Branch) -> Self {
        Self {
            branch,
            by_key: branch.keys.iter().zip(0..).collect(),
        }
    }

    /// The position of what stands for the item at `position` of `like`.
    pub fn find(&self, like: &Branch, position: usize) -> Option<usize> {
        let (ours, theirs) = (self.branch.container, like.container);
        if ours.is_sequence() && theirs.is_sequence() && !(ours.has_keys() && theirs.has_keys()) {
            return Some(position).filter(|&position| position < self.branch.items.len());
        }
        self.by_key.get(&*like.key(position)).copied()
    }
}

//! How much a page holds, and whether one more intent fits. Pure.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::entry::Entry;
use super::page::PackedSegments;

/// Keeps each write small, however many intents are stuck.
const MOST_INTENTS: usize = 160;
/// Kubernetes allows an object 256 KiB of annotations.
const MOST_BYTES: usize = 248 << 10;
/// For the marks that an intent may yet get.
const MARGIN: usize = 256;

#[derive(Clone, Default)]
pub struct Load {
    intents: usize,
    bytes: usize,
    lists: BTreeSet<Rc<str>>,
}

impl Load {
    fn new_list<'a>(&self, entry: &'a Entry) -> Option<&'a PackedSegments> {
        entry.record.segments.as_deref().filter(|list| !self.lists.contains(list.digest.as_str()))
    }

    /// An upper bound: base64 can make text that does not compress a third longer.
    fn bytes_with(&self, entry: &Entry) -> usize {
        self.bytes
            + (entry.length + MARGIN) * 4 / 3
            + self.new_list(entry).map_or(0, |list| list.packed.len() + 64)
    }

    pub fn has_room_for(&self, entry: &Entry) -> bool {
        self.intents < MOST_INTENTS && self.bytes_with(entry) <= MOST_BYTES
    }

    pub fn add(&mut self, entry: &Entry) {
        self.bytes = self.bytes_with(entry);
        self.intents += 1;
        if let Some(list) = self.new_list(entry) {
            self.lists.insert(list.digest.as_str().into());
        }
    }
}

//! Which PVs are attached, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::model::Attachment;
use crate::runtime::digest;

#[derive(Default)]
pub struct Attachments {
    /// From digests of the PV's and the attachment's names to the node.
    attached: BTreeMap<(u64, u64), Rc<String>>,
    nodes: BTreeSet<Rc<String>>,
}

fn key(attachment: &Attachment) -> Option<(u64, u64)> {
    Some((digest(attachment.spec.source.persistent_volume_name.as_ref()?), digest(&attachment.metadata.name)))
}

impl Attachments {
    pub fn put(&mut self, attachment: Attachment) {
        let Some(key) = key(&attachment) else { return };
        let name = attachment.spec.node_name;
        let node = self.nodes.get(&name).cloned().unwrap_or_else(|| Rc::new(name));
        self.nodes.insert(node.clone());
        self.attached.insert(key, node);
    }

    pub fn remove(&mut self, attachment: &Attachment) {
        let node = key(attachment).and_then(|key| self.attached.remove(&key));
        // The set's own reference and this one.
        if let Some(node) = node.filter(|node| Rc::strong_count(node) == 2) {
            self.nodes.remove(&node);
        }
    }

    pub fn node_of(&self, volume: &str) -> Option<&str> {
        let volume = digest(volume);
        self.attached.range((volume, 0)..=(volume, u64::MAX)).next().map(|(_, node)| node.as_str())
    }
}

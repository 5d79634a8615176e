//! The objects that bear our labels, by key. Pure.
//!
//! They come from the watch and from the replies to our own writes, in either order.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::desired::CapacityKey;
use super::object::Published;
use crate::model::StorageCapacity;
use crate::model::digest;

/// Far more deletions than can overtake one reply.
const TOMBSTONES: usize = 256;
/// Objects differ by their owner, of which there are two during a rollout.
const SHARED_METADATA: usize = 8;

#[derive(Default)]
pub struct Existing {
    /// In the order of first sight.
    objects: BTreeMap<CapacityKey, Vec<Entry>>,
    list: u32,
    /// Digests of the UIDs of the objects last deleted, which a late reply must not bring back.
    tombstones: VecDeque<u64>,
    shared: Vec<Rc<ObjectMeta>>,
}

struct Entry {
    object: Published,
    list: u32,
}

impl Existing {
    pub fn begin_list(&mut self) {
        self.list = self.list.wrapping_add(1);
    }

    /// Forgets what was not put since `begin_list`, and returns the keys concerned.
    pub fn end_list(&mut self) -> Vec<CapacityKey> {
        let mut changed = Vec::new();
        self.objects.retain(|key, entries| {
            if entries.extract_if(.., |entry| entry.list != self.list).count() > 0 {
                changed.push(key.clone());
            }
            !entries.is_empty()
        });
        changed
    }

    /// From a list or a watch. An object leaves those also by losing a label, and so may come back.
    pub fn put(&mut self, object: StorageCapacity) -> CapacityKey {
        let (key, mut object) = (CapacityKey::of(&object), Published::from(object));
        object.common = self.share(object.common);
        let entries = self.objects.entry(key.clone()).or_insert_with(|| Vec::with_capacity(1));
        let entry = Entry { object, list: self.list };
        match entries.iter_mut().find(|known| known.object.uid == entry.object.uid) {
            // A new list always wins, since versions go back when etcd is restored.
            Some(known) if known.list == entry.list && is_older(&entry.object, &known.object) => {}
            Some(known) => *known = entry,
            None => entries.push(entry),
        }
        key
    }

    /// From the reply to a write, so that the next attempt need not wait for the watch.
    pub fn put_written(&mut self, object: StorageCapacity) {
        if !self.tombstones.contains(&digest(object.metadata.uid.as_deref().unwrap_or_default())) {
            self.put(object);
        }
    }

    pub fn remove(&mut self, key: &CapacityKey, uid: &str) {
        self.tombstones.truncate(TOMBSTONES - 1);
        self.tombstones.push_front(digest(uid));
        let Some(entries) = self.objects.get_mut(key) else { return };
        entries.retain(|entry| &*entry.object.uid != uid);
        if entries.is_empty() {
            self.objects.remove(key);
        }
    }

    /// The first is the one in use, if the key is desired.
    pub fn of(&self, key: &CapacityKey) -> impl Iterator<Item = &Published> {
        self.objects.get(key).into_iter().flatten().map(|entry| &entry.object)
    }

    /// Each key that has objects, and how many.
    pub fn counts(&self) -> impl Iterator<Item = (&CapacityKey, usize)> {
        self.objects.iter().map(|(key, entries)| (key, entries.len()))
    }

    fn share(&mut self, metadata: Rc<ObjectMeta>) -> Rc<ObjectMeta> {
        if let Some(known) = self.shared.iter().find(|known| **known == metadata) {
            return known.clone();
        }
        self.shared.truncate(SHARED_METADATA - 1);
        self.shared.insert(0, metadata.clone());
        metadata
    }
}

/// Versions that are not numbers cannot be compared, and then the last one heard counts.
fn is_older(one: &Published, other: &Published) -> bool {
    matches!((one.version.parse::<u128>(), other.version.parse::<u128>()), (Ok(one), Ok(other)) if one < other)
}

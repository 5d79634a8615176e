//! The API server's storage: objects, versions, finalizers, and the history that watches read.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tracing::trace;

use super::clock::now;
use crate::cluster::Change;
use crate::model::{Key, Kind, Meta, Object, Record};
use crate::runtime::Signal;

#[derive(Default)]
pub struct Store {
    objects: RefCell<BTreeMap<Kind, BTreeMap<Key, Object>>>,
    /// An object's version is its place in here, counted from 1.
    pub history: RefCell<Vec<(Kind, Key, Change<Object>)>>,
    /// No watch can start before this version.
    pub compacted: Cell<usize>,
    /// How many times all watches were closed.
    pub cuts: Cell<u32>,
    signals: RefCell<BTreeMap<Kind, Rc<Signal>>>,
}

pub fn meta_of(object: &mut Object) -> Option<&mut Meta> {
    Some(match object {
        Object::Claim(it) => &mut it.metadata,
        Object::Pv(it) => &mut it.metadata,
        Object::Node(it) => &mut it.metadata,
        Object::Class(it) => &mut it.metadata,
        Object::CsiNode(it) => &mut it.metadata,
        Object::Attachment(it) => &mut it.metadata,
        Object::AttributesClass(it) => &mut it.metadata,
        Object::Snapshot(it) => &mut it.metadata,
        Object::SnapshotContent(it) => &mut it.metadata,
        Object::Grant(it) => &mut it.metadata,
        Object::Secret(_) | Object::Lease(_) | Object::StorageCapacity(_) => return None,
    })
}

impl Store {
    pub fn version(&self) -> usize {
        self.history.borrow().len()
    }

    pub fn signal(&self, kind: Kind) -> Rc<Signal> {
        self.signals.borrow_mut().entry(kind).or_default().clone()
    }

    pub fn cut_watches(&self) {
        self.cuts.set(self.cuts.get() + 1);
        self.signals.borrow().values().for_each(|signal| signal.raise());
    }

    pub fn object(&self, kind: Kind, key: &Key) -> Option<Object> {
        self.objects.borrow().get(&kind)?.get(key).cloned()
    }

    pub fn objects(&self, kind: Kind) -> Vec<(Key, Object)> {
        self.objects.borrow().get(&kind).cloned().into_iter().flatten().collect()
    }

    pub fn get<R: Record>(&self, key: &Key) -> Option<R> {
        self.object(R::KIND, key).and_then(R::from_object)
    }

    pub fn all<R: Record>(&self) -> Vec<R> {
        let objects = self.objects.borrow();
        objects
            .get(&R::KIND)
            .into_iter()
            .flat_map(BTreeMap::values)
            .cloned()
            .filter_map(R::from_object)
            .collect()
    }

    /// Creates or replaces an object that has its name in its metadata.
    pub fn put<R: Record>(&self, record: R) {
        let mut object = record.into();
        let key = meta_of(&mut object).unwrap().key();
        self.put_object(R::KIND, key, object);
    }

    pub fn put_object(&self, kind: Kind, key: Key, mut object: Object) {
        let version = (self.version() + 1).to_string();
        let mut is_gone = false;
        if let Object::Lease(lease) = &mut object {
            lease.metadata.uid.get_or_insert_with(|| version.clone());
            lease.metadata.resource_version = Some(version);
        } else if let Some(meta) = meta_of(&mut object) {
            if meta.uid.is_empty() {
                (meta.uid, meta.creation_timestamp) = (format!("u{version}"), Some(now().into()));
            }
            meta.resource_version = version;
            is_gone = meta.is_deleting() && meta.finalizers.is_empty();
        }
        self.commit(kind, key, object, is_gone);
    }

    /// An object with finalizers is only marked.
    pub fn delete(&self, kind: Kind, key: &Key) {
        let Some(mut object) = self.object(kind, key) else { return };
        match meta_of(&mut object) {
            Some(meta) if meta.is_deleting() => {}
            Some(meta) => {
                meta.deletion_timestamp = Some(now().into());
                self.put_object(kind, key.clone(), object);
            }
            None => self.commit(kind, key.clone(), object, true),
        }
    }

    fn commit(&self, kind: Kind, key: Key, object: Object, is_gone: bool) {
        trace!(?kind, %key, is_gone, state = super::objects::summary(&object), "Stored");
        let mut objects = self.objects.borrow_mut();
        let change = if is_gone {
            objects.entry(kind).or_default().remove(&key);
            Change::Deleted(object)
        } else {
            objects.entry(kind).or_default().insert(key.clone(), object.clone());
            Change::Modified(object)
        };
        self.history.borrow_mut().push((kind, key, change));
        self.signal(kind).raise();
    }
}

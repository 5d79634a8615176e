//! Brings each feed's changes into the view, and wakes the work that they concern.

use std::rc::Rc;

use tokio::time::Instant;

use super::{Context, Trigger};
use crate::cluster::watcher::Update;
use crate::controller::cache::Attachments;
use crate::model::Reason;
use crate::model::{Attachment, Claim, Class, CsiNode, Kind, Map, Node, Pv, names};
use crate::plan::source::Source;
use crate::runtime::digest;

impl Context {
    pub(super) fn apply_claim(&self, update: Update<Claim>) {
        match update {
            Update::ListBegins => self.cache.borrow_mut().claims.begin_list(),
            Update::Put(claim) => {
                let meta = &claim.metadata;
                match (meta.has_finalizer(names::CLONE_FINALIZER), meta.is_deleting()) {
                    (true, true) if self.clients.capabilities.clones => {
                        self.sources.wake(Source::Claim(meta.key()))
                    }
                    (false, false) if !claim.is_pending() => {
                        self.claims.notify(&Trigger::Bound(digest(meta.key())))
                    }
                    _ => {}
                }
                self.set_claim(claim.metadata.uid.as_str().into(), Some(claim));
            }
            Update::Deleted(claim) => self.set_claim(claim.metadata.uid.into(), None),
            Update::ListEnds => {
                let vanished = self.cache.borrow().claims.vanished();
                vanished.into_iter().for_each(|uid| self.set_claim(uid, None));
            }
            Update::Status => {}
        }
    }

    fn set_claim(&self, uid: Rc<str>, claim: Option<Claim>) {
        let change = self.cache.borrow_mut().claims.set(&uid, claim, &self.clients.ownership, Instant::now());
        if let Some((source, ours)) = change.released {
            self.note_released(source, ours);
        }
        if change.annotations_changed {
            self.notify(Trigger::Annotations(digest(&uid)));
        }
        if change.needs_attempt {
            self.claims.wake(uid);
        }
    }

    pub(super) fn apply_volume(&self, update: Update<Pv>) {
        match update {
            Update::ListBegins => {
                // PVs may have come and gone in the gap.
                if self.cache.borrow_mut().volumes.begin_list() {
                    self.raise_doubt();
                }
            }
            Update::Put(volume) => {
                let may_patch = !self.clients.permissions.lacks("patch", Kind::Pv);
                if self.cache.borrow_mut().volumes.put(&volume, &self.clients.ownership, may_patch) {
                    self.volumes.wake(volume.metadata.name.into());
                }
            }
            Update::Deleted(volume) => self.remove_volume(&volume),
            Update::ListEnds => {
                let cache = &mut *self.cache.borrow_mut();
                cache.volumes.end_list().into_iter().for_each(|name| self.volumes.wake(name));
                for row in cache.claims.rows().filter(|row| row.waiting == Some(Reason::Binding)) {
                    if !cache.volumes.has_name(&self.clients.config.naming.volume(&row.claim.metadata.uid)) {
                        self.claims.wake(row.claim.metadata.uid.as_str().into());
                    }
                }
            }
            Update::Status => {}
        }
    }

    fn remove_volume(&self, volume: &Pv) {
        let name = volume.metadata.name.as_str();
        if self.cache.borrow_mut().volumes.remove(volume, &self.clients.capabilities.name) {
            self.volumes.wake(name.into());
        }
        if !(volume.is_released() && volume.has_delete_policy()) {
            self.note_kept(volume);
        }
        if let Some(uid) = volume.claim_uid().filter(|uid| self.cache.borrow().claims.wanted(uid).is_some()) {
            self.raise_doubt();
            self.claims.wake(uid.into());
        }
        self.notify(Trigger::VolumeDeleted(digest(name)));
    }

    pub(super) fn apply_class(&self, update: Update<Class>) {
        let classes = &mut self.cache.borrow_mut().classes;
        let changes = match update {
            Update::ListBegins => return classes.begin_list(),
            Update::Put(class) => {
                // Touching a class is how an operator asks for its capacity to be looked at.
                if self.watchers.classes.is_listed() {
                    self.usage.note_class(&class.metadata.name);
                }
                vec![(class.metadata.name.as_str().into(), Some(class))]
            }
            Update::Deleted(class) => vec![(class.metadata.name.into(), None)],
            Update::ListEnds => classes.vanished().into_iter().map(|name| (name, None)).collect(),
            Update::Status => return,
        };
        for (name, class) in changes {
            if classes.set(&name, class) {
                self.notify(Trigger::Class(digest(name)));
            }
        }
    }

    pub(super) fn apply_attachment(&self, update: Update<Attachment>) {
        let attachments = &mut self.cache.borrow_mut().attachments;
        match update {
            Update::ListBegins => *attachments = Attachments::default(),
            Update::Put(attachment) => attachments.put(attachment),
            Update::Deleted(attachment) => {
                attachments.remove(&attachment);
                if let Some(volume) = &attachment.spec.source.persistent_volume_name {
                    self.notify(Trigger::Detached(digest(volume)));
                }
            }
            Update::ListEnds | Update::Status => {}
        }
    }

    pub(super) fn apply_registration(&self, update: Update<CsiNode>) {
        let set = |name: &str, keys| {
            if self.cache.borrow_mut().nodes.set_registration(name, keys) {
                self.note_node(name);
            }
        };
        match &update {
            Update::ListBegins => self.cache.borrow_mut().nodes.begin_registration_list(),
            Update::Put(node) => {
                set(&node.metadata.name, Some(node.topology_keys(&self.clients.capabilities.name)))
            }
            Update::Deleted(node) => set(&node.metadata.name, None),
            Update::ListEnds => {
                let vanished = self.cache.borrow().nodes.vanished_registrations();
                vanished.iter().for_each(|name| set(name, None));
            }
            Update::Status => {}
        }
        if self.cache.borrow_mut().nodes.keep_new_keys() {
            self.watchers.nodes.list_again();
        }
    }

    pub(super) fn apply_node(&self, update: Update<Node>) {
        let set = |name: &str, labels: Option<Map>| {
            if self.cache.borrow_mut().nodes.set_node(name, labels) {
                self.note_node(name);
            }
        };
        match update {
            Update::ListBegins => self.cache.borrow_mut().nodes.begin_node_list(),
            Update::Put(node) => set(&node.metadata.name, Some(node.metadata.labels)),
            Update::Deleted(node) => set(&node.metadata.name, None),
            Update::ListEnds => {
                let vanished = self.cache.borrow().nodes.vanished_nodes();
                vanished.iter().for_each(|name| set(name, None));
            }
            Update::Status => {}
        }
    }

    fn note_node(&self, name: &str) {
        self.notify(Trigger::Node(digest(name)));
        self.notify(Trigger::AnyNode);
    }
}

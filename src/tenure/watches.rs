//! Brings each feed's changes into the view, and wakes the work that they concern.

use std::rc::Rc;

use futures::FutureExt;
use tokio::time::Instant;

use super::{Tenure, Topic};
use crate::cluster::Scope;
use crate::cluster::feed::{Feed, Update};
use crate::cluster::needs::{uses_topology, watches_nodes};
use crate::model::{Attachment, Claim, Class, CsiNode, Kind, Map, Node, Record, Volume, names};
use crate::observe::health::Concern;
use crate::plan::source::Source;
use crate::view::{Attachments, Waiting};
use crate::work::{digest, run_all};

impl Tenure {
    /// Keeps the view current and answers scans. It writes nothing, and never returns.
    pub async fn watch(&self) {
        let (base, feeds) = (&*self.base, &self.feeds);
        // Once the journal has our stamp no earlier leader can start a volume, so the list misses none of theirs.
        let claims = async {
            self.journal.until_loaded_or_failed().await;
            self.follow(&feeds.claims, Self::apply_claim).await;
        };
        // A waiting claim needs neither of these long lists, so they give way to that of the claims.
        let volumes = async {
            feeds.claims.until_listed_or_failed().await;
            base.rights.changed.until(|| base.rights.are_basics_asked()).await;
            self.follow(&feeds.volumes, Self::apply_volume).await;
        };
        let attachments = async {
            feeds.claims.until_listed_or_failed().await;
            self.follow(&feeds.attachments, Self::apply_attachment).await;
        };
        // The registrations say which labels are worth keeping.
        let nodes = async {
            feeds.registrations.until_listed_or_failed().await;
            self.follow(&feeds.nodes, Self::apply_node).await;
        };
        let mut tasks = vec![
            self.follow(&feeds.classes, Self::apply_class).boxed_local(),
            claims.boxed_local(),
            volumes.boxed_local(),
            self.scans.answer(&base.api, &base.profile.name).boxed_local(),
        ];
        if self.follows(Kind::Attachment) {
            tasks.push(attachments.boxed_local());
        }
        if self.follows(Kind::Node) {
            tasks.push(self.follow(&feeds.registrations, Self::apply_registration).boxed_local());
            tasks.push(nodes.boxed_local());
        }
        run_all(tasks).await;
    }

    /// The feeds that `watch` keeps current, for this driver and configuration.
    pub fn followed_feeds(&self) -> impl Iterator<Item = &Feed> {
        self.feeds.all().into_iter().filter(|feed| self.follows(feed.kind))
    }

    fn follows(&self, kind: Kind) -> bool {
        match kind {
            Kind::Attachment => self.base.profile.attaches,
            Kind::Node | Kind::CsiNode => watches_nodes(&self.base.config, &self.base.profile),
            _ => true,
        }
    }

    async fn follow<R: Record>(&self, feed: &Feed, apply: fn(&Self, Update<R>)) {
        let each = |update| match update {
            Update::Status => self.note_status(R::KIND),
            update => apply(self, update),
        };
        feed.follow(&self.base.api, &Scope::default(), each).await;
    }

    fn note_status(&self, kind: Kind) {
        // Without topology only capacity tracking follows the nodes, and it reports for itself.
        let needs_nodes = uses_topology(&self.base.config, &self.base.profile);
        let is_vital = |feed: &&Feed| needs_nodes || !matches!(feed.kind, Kind::Node | Kind::CsiNode);
        let troubles: Vec<String> =
            self.feeds.all().into_iter().filter(is_vital).filter_map(Feed::complaint).collect();
        self.base.health.set("watches", (!troubles.is_empty()).then(|| Concern::Fault(troubles.join("; "))));
        self.announce(Topic::Feed(kind));
    }

    fn apply_claim(&self, update: Update<Claim>) {
        match update {
            Update::ListBegins => self.view.borrow_mut().claims.begin_list(),
            Update::Put(claim) => {
                let meta = &claim.metadata;
                match (meta.has_finalizer(names::CLONE_FINALIZER), meta.is_deleting()) {
                    (true, true) if self.base.profile.clones => self.sources.wake(Source::Claim(meta.key())),
                    (false, false) if !claim.is_pending() => {
                        self.claims.announce(&Topic::Bound(digest(meta.key())))
                    }
                    _ => {}
                }
                self.set_claim(claim.metadata.uid.as_str().into(), Some(claim));
            }
            Update::Deleted(claim) => self.set_claim(claim.metadata.uid.into(), None),
            Update::ListEnds => {
                let vanished = self.view.borrow().claims.vanished();
                vanished.into_iter().for_each(|uid| self.set_claim(uid, None));
            }
            Update::Status => {}
        }
    }

    fn set_claim(&self, uid: Rc<str>, claim: Option<Claim>) {
        let change = self.view.borrow_mut().claims.set(&uid, claim, &self.base.ownership, Instant::now());
        if let Some((source, ours)) = change.released {
            self.note_released(source, ours);
        }
        if change.annotations_changed {
            self.announce(Topic::Annotations(digest(&uid)));
        }
        if change.needs_attempt {
            self.claims.wake(uid);
        }
    }

    fn apply_volume(&self, update: Update<Volume>) {
        match update {
            Update::ListBegins => {
                // PVs may have come and gone in the gap.
                if self.view.borrow_mut().volumes.begin_list() {
                    self.raise_doubt();
                }
            }
            Update::Put(volume) => {
                let may_patch = !self.base.rights.lacks("patch", Kind::Volume);
                if self.view.borrow_mut().volumes.put(&volume, &self.base.ownership, may_patch) {
                    self.volumes.wake(volume.metadata.name.into());
                }
            }
            Update::Deleted(volume) => self.remove_volume(&volume),
            Update::ListEnds => {
                let view = &mut *self.view.borrow_mut();
                view.volumes.end_list().into_iter().for_each(|name| self.volumes.wake(name));
                for row in view.claims.rows().filter(|row| row.waiting == Some(Waiting::Binding)) {
                    if !view.volumes.has_name(&self.base.config.naming.volume(&row.claim.metadata.uid)) {
                        self.claims.wake(row.claim.metadata.uid.as_str().into());
                    }
                }
            }
            Update::Status => {}
        }
    }

    fn remove_volume(&self, volume: &Volume) {
        let name = volume.metadata.name.as_str();
        if self.view.borrow_mut().volumes.remove(volume, &self.base.profile.name) {
            self.volumes.wake(name.into());
        }
        if !(volume.is_released() && volume.has_delete_policy()) {
            self.note_kept(volume);
        }
        if let Some(uid) = volume.claim_uid().filter(|uid| self.view.borrow().claims.wanted(uid).is_some()) {
            self.raise_doubt();
            self.claims.wake(uid.into());
        }
        self.announce(Topic::VolumeDeleted(digest(name)));
    }

    fn apply_class(&self, update: Update<Class>) {
        let classes = &mut self.view.borrow_mut().classes;
        let changes = match update {
            Update::ListBegins => return classes.begin_list(),
            Update::Put(class) => {
                // Touching a class is how an operator asks for its capacity to be looked at.
                if self.feeds.classes.is_listed() {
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
                self.announce(Topic::Class(digest(name)));
            }
        }
    }

    fn apply_attachment(&self, update: Update<Attachment>) {
        let attachments = &mut self.view.borrow_mut().attachments;
        match update {
            Update::ListBegins => *attachments = Attachments::default(),
            Update::Put(attachment) => attachments.put(attachment),
            Update::Deleted(attachment) => {
                attachments.remove(&attachment);
                if let Some(volume) = &attachment.spec.source.persistent_volume_name {
                    self.announce(Topic::Detached(digest(volume)));
                }
            }
            Update::ListEnds | Update::Status => {}
        }
    }

    fn apply_registration(&self, update: Update<CsiNode>) {
        let set = |name: &str, keys| {
            if self.view.borrow_mut().nodes.set_registration(name, keys) {
                self.note_node(name);
            }
        };
        match &update {
            Update::ListBegins => self.view.borrow_mut().nodes.begin_registration_list(),
            Update::Put(node) => set(&node.metadata.name, Some(node.topology_keys(&self.base.profile.name))),
            Update::Deleted(node) => set(&node.metadata.name, None),
            Update::ListEnds => {
                let vanished = self.view.borrow().nodes.vanished_registrations();
                vanished.iter().for_each(|name| set(name, None));
            }
            Update::Status => {}
        }
        if self.view.borrow_mut().nodes.keep_new_keys() {
            self.feeds.nodes.list_again();
        }
    }

    fn apply_node(&self, update: Update<Node>) {
        let set = |name: &str, labels: Option<Map>| {
            if self.view.borrow_mut().nodes.set_node(name, labels) {
                self.note_node(name);
            }
        };
        match update {
            Update::ListBegins => self.view.borrow_mut().nodes.begin_node_list(),
            Update::Put(node) => set(&node.metadata.name, Some(node.metadata.labels)),
            Update::Deleted(node) => set(&node.metadata.name, None),
            Update::ListEnds => {
                let vanished = self.view.borrow().nodes.vanished_nodes();
                vanished.iter().for_each(|name| set(name, None));
            }
            Update::Status => {}
        }
    }

    fn note_node(&self, name: &str) {
        self.announce(Topic::Node(digest(name)));
        self.announce(Topic::AnyNode);
    }
}

//! Which feeds are followed, in what order they start, and what their state says about our health.

use futures::FutureExt;

use super::{Context, Trigger};
use crate::cluster::Scope;
use crate::cluster::needs::watches_nodes;
use crate::cluster::watcher::{Update, Watcher};
use crate::model::Reason;
use crate::model::{Kind, Record};
use crate::runtime::health::Condition;
use crate::runtime::run_all;

/// The name of the feeds' fault in `Health`.
pub const HEALTH_PART: Reason = Reason::Api;

impl Context {
    /// Keeps the view current and answers scans. It writes nothing, and never returns.
    pub async fn watch(&self) {
        let (clients, watchers) = (&*self.clients, &self.watchers);
        // Once the journal has our stamp no earlier leader can start a volume, so the list misses none of theirs.
        let claims = async {
            self.journal.until_loaded_or_failed().await;
            self.follow(&watchers.claims, Self::apply_claim).await;
        };
        // A waiting claim needs neither of these long lists, so they give way to that of the claims.
        let volumes = async {
            watchers.claims.until_listed_or_failed().await;
            clients.permissions.changed.until(|| clients.permissions.are_basics_asked()).await;
            self.follow(&watchers.volumes, Self::apply_volume).await;
        };
        let attachments = async {
            watchers.claims.until_listed_or_failed().await;
            self.follow(&watchers.attachments, Self::apply_attachment).await;
        };
        // The registrations say which labels are worth keeping.
        let nodes = async {
            watchers.registrations.until_listed_or_failed().await;
            self.follow(&watchers.nodes, Self::apply_node).await;
        };
        let mut tasks = vec![
            self.follow(&watchers.classes, Self::apply_class).boxed_local(),
            claims.boxed_local(),
            volumes.boxed_local(),
            self.scans.answer(&clients.api, &clients.capabilities.name).boxed_local(),
        ];
        if self.follows(Kind::Attachment) {
            tasks.push(attachments.boxed_local());
        }
        if self.follows(Kind::Node) {
            tasks.push(self.follow(&watchers.registrations, Self::apply_registration).boxed_local());
            tasks.push(nodes.boxed_local());
        }
        run_all(tasks).await;
    }

    /// The feeds that `watch` keeps current, for this driver and configuration.
    pub fn followed_watchers(&self) -> impl Iterator<Item = &Watcher> {
        self.watchers.all().into_iter().filter(|feed| self.follows(feed.kind))
    }

    fn follows(&self, kind: Kind) -> bool {
        match kind {
            Kind::Attachment => self.clients.capabilities.attaches,
            Kind::Node | Kind::CsiNode => watches_nodes(&self.clients.config, &self.clients.capabilities),
            _ => true,
        }
    }

    async fn follow<R: Record>(&self, feed: &Watcher, apply: fn(&Self, Update<R>)) {
        let each = |update| match update {
            Update::Status => self.note_status(R::KIND),
            update => apply(self, update),
        };
        feed.follow(&self.clients.api, &Scope::default(), each).await;
    }

    fn note_status(&self, kind: Kind) {
        // Without topology only capacity tracking follows the nodes, and it reports for itself.
        let needs_nodes = self.clients.uses_topology();
        let is_vital = |feed: &&Watcher| needs_nodes || !matches!(feed.kind, Kind::Node | Kind::CsiNode);
        let troubles: Vec<String> =
            self.watchers.all().into_iter().filter(is_vital).filter_map(Watcher::last_error).collect();
        self.clients
            .health
            .set(HEALTH_PART, (!troubles.is_empty()).then(|| Condition::NotReady(troubles.join("; "))));
        self.notify(Trigger::Watcher(kind));
    }
}

//! Which feeds are followed, in what order they start, and what their state says about our health.

use futures::FutureExt;

use super::{Tenure, Topic};
use crate::cluster::Scope;
use crate::cluster::feed::{Feed, Update};
use crate::cluster::needs::watches_nodes;
use crate::model::{Kind, Record};
use crate::observe::health::Concern;
use crate::work::run_all;

/// The name of the feeds' fault in `Health`.
pub const HEALTH_PART: &str = "watches";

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
        let needs_nodes = self.base.uses_topology();
        let is_vital = |feed: &&Feed| needs_nodes || !matches!(feed.kind, Kind::Node | Kind::CsiNode);
        let troubles: Vec<String> =
            self.feeds.all().into_iter().filter(is_vital).filter_map(Feed::complaint).collect();
        self.base
            .health
            .set(HEALTH_PART, (!troubles.is_empty()).then(|| Concern::Fault(troubles.join("; "))));
        self.announce(Topic::Feed(kind));
    }
}

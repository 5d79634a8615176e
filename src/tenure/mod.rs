//! What the workers share during one spell of work: the view, its feeds, the journal and the queues.
//!
//! All of it is forgotten when the lead is lost. News flows one way: `changes` brings it into the view and
//! announces it as a `Topic`, which wakes the queued work that listens for it.

mod base;
mod changes;
mod doubt;
mod feeds;
mod gauges;
mod relay;
mod scan;
mod tally;
mod topic;
mod usage;
mod watches;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::time::Instant;

pub use self::base::Base;
use self::feeds::Feeds;
pub use self::gauges::clear_gauges;
use self::scan::Scans;
pub use self::tally::Blocked;
use self::tally::Tally;
pub use self::topic::Topic;
use self::usage::Usage;
pub use self::watches::HEALTH_PART;
use crate::cluster::ApiResult;
use crate::cluster::election::Epoch;
use crate::journal::Journal;
use crate::model::{Claim, Meta, Snapshot};
use crate::plan::source::Source;
use crate::view::View;
use crate::work::{Queue, digest};

pub struct Tenure {
    pub base: Rc<Base>,
    pub journal: Journal,
    pub view: RefCell<View>,
    pub feeds: Feeds,
    pub scans: Scans,
    /// When there last was a reason to doubt the view.
    doubted: Cell<Option<Instant>>,
    pub tally: RefCell<Tally>,
    pub usage: Usage,
    /// By the claim's UID, which may outlive the claim.
    pub claims: Queue<Rc<str>, Topic>,
    /// By the PV's name.
    pub volumes: Queue<Rc<str>, Topic>,
    /// The data sources whose finalizer may have to go.
    pub sources: Queue<Source, Topic>,
}

impl Tenure {
    pub fn new(base: Rc<Base>, epoch: Option<Epoch>) -> Self {
        let config = &base.config;
        Self {
            journal: Journal::new(config.journal, base.owner(), &config.lease_namespace, epoch, base.clock),
            view: RefCell::default(),
            feeds: Feeds::new(config),
            scans: Scans::default(),
            doubted: Cell::new(None),
            tally: RefCell::default(),
            usage: Usage::new(config.capacity.is_some()),
            claims: Queue::new("claims", config.retry).within(config.api_rate),
            volumes: Queue::new("volumes", config.retry).within(config.api_rate),
            sources: Queue::new("sources", config.retry),
            base,
        }
    }

    pub fn announce(&self, topic: Topic) {
        self.claims.announce(&topic);
        self.volumes.announce(&topic);
        self.sources.announce(&topic);
        if matches!(topic, Topic::Class(_) | Topic::AnyNode | Topic::Feed(_)) {
            self.usage.layout_changed.raise();
        }
    }

    /// Something has stopped reading this source. Snapshots are not watched, so those of `ours` are looked at now.
    pub fn note_released(&self, source: Source, ours: bool) {
        self.announce(Topic::Readers(digest(source.key())));
        if ours && matches!(source, Source::Snapshot(_)) {
            self.sources.wake(source);
        }
    }

    pub async fn read_source(&self, source: &Source) -> ApiResult<Option<Meta>> {
        let api = &self.base.api;
        Ok(match source {
            Source::Snapshot(key) => api.get::<Snapshot>(key).await?.map(|snapshot| snapshot.metadata),
            Source::Claim(key) => api.get::<Claim>(key).await?.map(|claim| claim.metadata),
        })
    }

    /// Lets the attempts that are running end, and starts no others.
    pub fn close(&self) {
        self.claims.close();
        self.volumes.close();
        self.sources.close();
    }
}

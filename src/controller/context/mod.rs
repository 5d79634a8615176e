//! What the workers share during one spell of work: the view, its feeds, the journal and the queues.
//!
//! All of it is forgotten when the lead is lost. News flows one way: `changes` brings it into the view and
//! announces it as a `Trigger`, which wakes the queued work that listens for it.

mod changes;
mod clients;
mod doubt;
mod gauges;
mod relay;
mod scan;
mod stats;
mod trigger;
mod usage;
mod watchers;
mod watches;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::time::Instant;

pub use self::clients::Clients;
pub use self::gauges::clear_gauges;
use self::scan::Scans;
use self::stats::Stats;
pub use self::trigger::Trigger;
use self::usage::CapacityChanges;
use self::watchers::Watchers;
pub use self::watches::HEALTH_PART;
use crate::cluster::ApiResult;
use crate::cluster::election::Epoch;
use crate::controller::cache::Cache;
use crate::journal::Journal;
use crate::model::{Claim, Meta, Snapshot};
use crate::plan::source::Source;
use crate::runtime::{Queue, digest};

pub struct Context {
    pub clients: Rc<Clients>,
    pub journal: Journal,
    pub cache: RefCell<Cache>,
    pub watchers: Watchers,
    pub scans: Scans,
    /// When there last was a reason to doubt the view.
    doubted: Cell<Option<Instant>>,
    pub stats: RefCell<Stats>,
    pub usage: CapacityChanges,
    /// By the claim's UID, which may outlive the claim.
    pub claims: Queue<Rc<str>, Trigger>,
    /// By the PV's name.
    pub volumes: Queue<Rc<str>, Trigger>,
    /// The data sources whose finalizer may have to go.
    pub sources: Queue<Source, Trigger>,
}

impl Context {
    pub fn new(clients: Rc<Clients>, epoch: Option<Epoch>) -> Self {
        let config = &clients.config;
        Self {
            journal: Journal::new(
                config.journal,
                clients.owner(),
                &config.lease_namespace,
                epoch,
                clients.clock,
            ),
            cache: RefCell::default(),
            watchers: Watchers::new(config),
            scans: Scans::default(),
            doubted: Cell::new(None),
            stats: RefCell::default(),
            usage: CapacityChanges::new(config.capacity.is_some()),
            claims: Queue::new("claims", config.retry).within(config.api_rate),
            volumes: Queue::new("volumes", config.retry).within(config.api_rate),
            sources: Queue::new("sources", config.retry),
            clients,
        }
    }

    pub fn notify(&self, trigger: Trigger) {
        self.claims.notify(&trigger);
        self.volumes.notify(&trigger);
        self.sources.notify(&trigger);
        if matches!(trigger, Trigger::Class(_) | Trigger::AnyNode | Trigger::Watcher(_)) {
            self.usage.layout_changed.raise();
        }
    }

    /// Something has stopped reading this source. Snapshots are not watched, so those of `ours` are looked at now.
    pub fn note_released(&self, source: Source, ours: bool) {
        self.notify(Trigger::Readers(digest(source.key())));
        if ours && matches!(source, Source::Snapshot(_)) {
            self.sources.wake(source);
        }
    }

    pub async fn read_source(&self, source: &Source) -> ApiResult<Option<Meta>> {
        let api = &self.clients.api;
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

//! Keeps one CSIStorageCapacity object for each pair of class and topology segment.
//!
//! `wanted` says which pairs there should be, and `inventory` which objects there are. `triggers` queues a pair when
//! the two differ or its figures may be old, and `refresh` puts that one pair right. No trouble here reaches
//! provisioning: it becomes a note in `/readyz`, and is tried again.

mod gauges;
mod inventory;
mod labels;
mod object;
mod owner;
mod refresh;
mod store;
#[cfg(test)]
mod tests;
mod triggers;
mod wanted;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use tokio::time::sleep;
use tracing::warn;

pub use self::gauges::measure;
use self::inventory::Inventory;
use self::object::Template;
use self::store::Store;
use self::wanted::{Pair, Wanted};
use crate::cluster::Client;
use crate::cluster::watcher::Watcher;
use crate::controller::context::Context;
use crate::model::Kind;
use crate::model::Reason;
use crate::model::config::{Capacity, RetryDelays};
use crate::runtime::health::Condition;
use crate::runtime::{Queue, Requeue, Signal, backoff, run_all};

/// The name of this feature's note in `Health`.
pub const HEALTH_PART: Reason = Reason::Capacity;

/// Lasts for one spell of work.
pub struct Publisher {
    cx: Rc<Context>,
    settings: Capacity,
    /// Under the rate limit for capacity.
    client: Client,
    feed: Watcher,
    /// `None` until the classes, the segments and the objects have all been listed.
    wanted: RefCell<Option<Rc<Wanted>>>,
    inventory: RefCell<Inventory>,
    queue: Queue<Pair, ()>,
    /// The classes that await a sweep over all their segments.
    due: RefCell<BTreeSet<Rc<str>>>,
    /// The pairs that the sweep has queued, until their attempt begins.
    swept: RefCell<BTreeSet<Pair>>,
    /// Why each pair's last attempt failed.
    failures: RefCell<BTreeMap<Pair, String>>,
    changed: Signal,
}

impl Publisher {
    pub fn new(cx: Rc<Context>, settings: Capacity, client: Client) -> Self {
        let config = &cx.clients.config;
        Self {
            feed: Watcher::new(Kind::StorageCapacity, cx.watchers.longest_delay),
            queue: Queue::new("csistoragecapacity", config.retry),
            wanted: RefCell::default(),
            inventory: RefCell::default(),
            due: RefCell::default(),
            swept: RefCell::default(),
            failures: RefCell::default(),
            changed: Signal::default(),
            cx,
            settings,
            client,
        }
    }

    /// Never returns.
    pub async fn run(&self) {
        let clients = &self.cx.clients;
        let template = Template {
            labels: labels::own(&clients.capabilities.name, clients.config.node_name()),
            owner: self.find_owner().await,
        };
        let store = Store::new(&self.client, &self.settings.namespace);
        let tasks = [
            self.follow_objects(&template).boxed_local(),
            self.follow_cluster().boxed_local(),
            self.follow_usage().boxed_local(),
            self.poll().boxed_local(),
            self.sweep().boxed_local(),
            self.queue
                .serve(self.settings.workers, |pair| self.attempt(pair, &template, &store))
                .boxed_local(),
        ];
        run_all(tasks).await;
    }

    /// Waits for it, since an object without its owner would outlive the driver.
    async fn find_owner(&self) -> Option<OwnerReference> {
        let (pod, level) = self.settings.owner.as_ref()?;
        let delays = RetryDelays { longest: Requeue::LONGEST_POLL, ..self.cx.clients.config.retry };
        let (mut failures, mut told) = (0, String::new());
        loop {
            match owner::look_up(&self.client, &self.settings.namespace, pod, *level).await {
                Ok(owner) => {
                    self.note(None);
                    return Some(owner);
                }
                Err(cause) if cause == told => {}
                Err(cause) => {
                    warn!(
                        pod,
                        cause, "Cannot find the owner for capacity objects; trying again until it works"
                    );
                    self.note(Some(format!("cannot look up owner(s) of pod {pod}: {cause}")));
                    told = cause;
                }
            }
            sleep(backoff(delays, failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    fn wanted(&self) -> Option<Rc<Wanted>> {
        self.wanted.borrow().clone()
    }

    /// Names one cause, and always the same one, so that the note does not change with every attempt.
    fn report(&self) {
        let watchers = &self.cx.watchers;
        let unwatched =
            [&self.feed, &watchers.registrations, &watchers.nodes].into_iter().find_map(Watcher::last_error);
        self.note(unwatched.or_else(|| self.failures.borrow().values().next().cloned()));
    }

    fn note(&self, cause: Option<String>) {
        self.cx.clients.health.set(HEALTH_PART, cause.map(Condition::Degraded));
    }
}

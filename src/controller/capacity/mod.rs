//! Keeps one CSIStorageCapacity object for each key: a class and a topology segment.
//!
//! `desired` says which keys there should be, and `existing` which objects there are. `triggers` queues a key when
//! the two differ or its figures may be old, and `refresh` puts that one key right. No trouble here reaches
//! provisioning: `/readyz` reports it as degraded, and is tried again.

mod desired;
mod existing;
mod object;
mod owner;
mod refresh;
#[cfg(test)]
mod tests;
mod triggers;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::LazyLock;

use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use prometheus::Gauge;
use tokio::time::sleep;
use tracing::warn;

use self::desired::{CapacityKey, Desired};
use self::existing::Existing;
use self::object::Template;
use self::refresh::{RefreshError, Store};
use crate::cluster::Client;
use crate::cluster::watcher::Watcher;
use crate::controller::context::Context;
use crate::model::Kind;
use crate::model::Reason;
use crate::model::config::{Capacity, RetryDelays};
use crate::runtime::health::Condition;
use crate::runtime::metrics::gauge;
use crate::runtime::{Queue, Requeue, Signal, backoff, run_all};

/// The name of this feature's condition in `Health`.
pub const HEALTH_PART: Reason = Reason::Capacity;

/// The Go sidecar's. They exist only once they have been measured, so only with the feature on.
static GAUGES: LazyLock<[Gauge; 3]> = LazyLock::new(|| {
    [
        gauge(
            "csistoragecapacities_desired_goal",
            "[ALPHA] Pairs of class and segment that should have an object.",
        ),
        gauge("csistoragecapacities_desired_current", "[ALPHA] Those pairs that have one."),
        gauge(
            "csistoragecapacities_obsolete",
            "[ALPHA] Objects that belong to no such pair, and are to be deleted.",
        ),
    ]
});

/// Lasts for one leader term.
pub struct Publisher {
    cx: Rc<Context>,
    settings: Capacity,
    /// Under the rate limit for capacity.
    client: Client,
    watcher: Watcher,
    /// `None` until the classes, the segments and the objects have all been listed.
    desired: RefCell<Option<Rc<Desired>>>,
    existing: RefCell<Existing>,
    queue: Queue<CapacityKey, ()>,
    /// The classes that await a sweep over all their segments.
    due: RefCell<BTreeSet<Rc<str>>>,
    /// The keys that the sweep has queued, until their attempt begins.
    swept: RefCell<BTreeSet<CapacityKey>>,
    /// Why each key's last attempt failed.
    failures: RefCell<BTreeMap<CapacityKey, RefreshError>>,
    changed: Signal,
}

impl Publisher {
    pub fn new(cx: Rc<Context>, settings: Capacity, client: Client) -> Self {
        let config = &cx.clients.config;
        Self {
            watcher: Watcher::new(Kind::StorageCapacity, cx.watchers.longest_delay),
            queue: Queue::new("csistoragecapacity", config.retry),
            desired: RefCell::default(),
            existing: RefCell::default(),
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
            labels: object::labels(&clients.capabilities.name, clients.config.node_name()),
            owner: self.find_owner().await,
        };
        let store = Store::new(&self.client, &self.settings.namespace);
        let tasks = [
            triggers::follow_objects(self, &template).boxed_local(),
            triggers::follow_cluster(self).boxed_local(),
            triggers::follow_capacity_changes(self).boxed_local(),
            triggers::poll(self).boxed_local(),
            triggers::sweep(self).boxed_local(),
            self.queue
                .serve(self.settings.workers, |key| refresh::reconcile(self, key, &template, &store))
                .boxed_local(),
        ];
        run_all(tasks).await;
    }

    /// Waits for it, since an object without its owner would outlive the driver.
    async fn find_owner(&self) -> Option<OwnerReference> {
        let (pod, level) = self.settings.owner.as_ref()?;
        let delays = RetryDelays { longest: Requeue::LONGEST_POLL, ..self.cx.clients.config.retry };
        let (mut failures, mut logged) = (0, None);
        loop {
            match owner::look_up(&self.client, &self.settings.namespace, pod, *level).await {
                Ok(owner) => {
                    self.set_degraded(None);
                    return Some(owner);
                }
                Err(cause) if logged.as_ref() == Some(&cause) => {}
                Err(cause) => {
                    warn!(
                        pod,
                        %cause, "Cannot find the owner for capacity objects; trying again until it works"
                    );
                    self.set_degraded(Some(format!("cannot look up owner(s) of pod {pod}: {cause}")));
                    logged = Some(cause);
                }
            }
            sleep(backoff(delays, failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    fn desired(&self) -> Option<Rc<Desired>> {
        self.desired.borrow().clone()
    }

    /// Names one cause, and always the same one, so that the condition does not change with every attempt.
    fn report(&self) {
        let watchers = &self.cx.watchers;
        let unwatched =
            [&self.watcher, &watchers.csi_nodes, &watchers.nodes].into_iter().find_map(Watcher::last_error);
        self.set_degraded(
            unwatched.or_else(|| self.failures.borrow().values().next().map(ToString::to_string)),
        );
    }

    fn set_degraded(&self, cause: Option<String>) {
        self.cx.clients.health.set(HEALTH_PART, cause.map(Condition::Degraded));
    }
}

/// Brings the gauges up to date, for a scrape. A replica that does no work has no publisher.
pub fn measure(publisher: Option<&Publisher>) {
    publisher.inspect(|publisher| publisher.queue.measure());
    for (gauge, count) in GAUGES.iter().zip(publisher.and_then(counts).unwrap_or_default()) {
        gauge.set(count as f64);
    }
}

fn counts(publisher: &Publisher) -> Option<[usize; 3]> {
    let desired = publisher.desired()?;
    let (mut current, mut obsolete) = (0, 0);
    for (key, objects) in publisher.existing.borrow().counts() {
        if desired.has(key) {
            current += 1;
        } else {
            obsolete += objects;
        }
    }
    Some([desired.count(), current, obsolete])
}

//! What queues a key.
//!
//! A missing or surplus object, or a change of usage in one segment, queues its keys at once. Whatever concerns a
//! whole class is a sweep, which has only a few keys in the queue at a time, so that it never delays the former.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Publisher;
use super::desired::{CapacityKey, Desired};
use super::object::Template;
use crate::cluster::Scope;
use crate::cluster::watcher::{Update, Watcher};
use crate::model::StorageCapacity;
use crate::plan::topology::term_of;
use crate::runtime::metrics::QueueMetrics;

/// Finding the segments walks every node, so changes that come close together share one walk.
const BETWEEN_WALKS: Duration = Duration::from_millis(250);

pub async fn follow_objects(publisher: &Publisher, template: &Template) {
    let scope = Scope {
        namespace: Some(publisher.settings.namespace.clone()),
        name: None,
        labels: template.labels.clone().into_iter().collect(),
    };
    let api = publisher.cx.clients.api.through(Rc::new(publisher.client.clone()));
    publisher.watcher.follow(&api, &scope, |update| apply(publisher, update)).await;
}

fn apply(publisher: &Publisher, update: Update<StorageCapacity>) {
    let touched = match update {
        Update::ListBegins => return publisher.existing.borrow_mut().begin_list(),
        Update::Put(object) => vec![publisher.existing.borrow_mut().put(object)],
        Update::Deleted(object) => {
            let key = CapacityKey::of(&object);
            publisher.existing.borrow_mut().remove(&key, &object.metadata.uid.unwrap_or_default());
            vec![key]
        }
        Update::ListEnds => publisher.existing.borrow_mut().end_list(),
        Update::Status => {
            publisher.report();
            return publisher.changed.raise();
        }
    };
    touched.into_iter().for_each(|key| wake_if_mismatched(publisher, key));
}

/// A desired key should have one object, and any other none.
pub fn wake_if_mismatched(publisher: &Publisher, key: CapacityKey) {
    let count = publisher.existing.borrow().of(&key).count();
    if publisher.desired().is_some_and(|desired| count != usize::from(desired.has(&key))) {
        publisher.queue.wake(key);
    }
}

pub async fn follow_cluster(publisher: &Publisher) {
    // The Go sidecar has a queue for this, which dashboards watch.
    let metrics = publisher.cx.clients.config.node.is_none().then(|| QueueMetrics::new("csitopology"));
    publisher.changed.until(|| publisher.watcher.is_listed()).await;
    loop {
        let (changed, began) = (publisher.cx.capacity_changes.layout_changed.raised(), Instant::now());
        if let Some(desired) = desired_now(publisher) {
            set_desired(publisher, Rc::new(desired));
        }
        if let Some(metrics) = &metrics {
            metrics.added.inc();
            metrics.worked.observe(began.elapsed().as_secs_f64());
        }
        publisher.report();
        sleep(BETWEEN_WALKS).await;
        changed.await;
    }
}

/// `None` while a list is under way: half of one would have good objects deleted.
fn desired_now(publisher: &Publisher) -> Option<Desired> {
    let (clients, watchers, cache) =
        (&publisher.cx.clients, &publisher.cx.watchers, publisher.cx.cache.borrow());
    let segments = match clients.config.node {
        _ if !watchers.classes.is_listed() => return None,
        Some(_) => [clients.capabilities.local_segment.as_ref().map(term_of).unwrap_or_default()].into(),
        None if [&watchers.csi_nodes, &watchers.nodes].into_iter().all(Watcher::is_listed) => {
            cache.nodes.segments()
        }
        None => return None,
    };
    Some(Desired::new(
        cache.classes.iter(),
        segments,
        &clients.capabilities.name,
        publisher.settings.for_immediate_binding,
    ))
}

fn set_desired(publisher: &Publisher, desired: Rc<Desired>) {
    let before = publisher.desired.replace(Some(desired.clone()));
    let is_changed =
        |key: &CapacityKey| before.as_ref().is_none_or(|before| before.has(key) != desired.has(key));
    let existing = publisher.existing.borrow();
    let keys = existing.counts().map(|(key, _)| key.clone()).chain(desired.keys());
    keys.filter(is_changed).for_each(|key| wake_if_mismatched(publisher, key));
    // A failure is forgotten by the key's next attempt.
    publisher
        .failures
        .borrow()
        .keys()
        .filter(|key| is_changed(key))
        .for_each(|key| publisher.queue.wake(key.clone()));
    make_due(publisher, desired.classes_since(before.as_deref()).cloned());
}

pub async fn follow_capacity_changes(publisher: &Publisher) {
    loop {
        let (classes, segments) = publisher.cx.capacity_changes.changes().await;
        let Some(desired) = publisher.desired() else { continue };
        segments
            .iter()
            .flat_map(|segment| desired.keys_in(segment))
            .for_each(|key| publisher.queue.wake(key));
        make_due(publisher, desired.classes().filter(|class| classes.contains(&***class)).cloned());
    }
}

pub async fn poll(publisher: &Publisher) {
    loop {
        sleep(publisher.settings.poll_interval).await;
        if let Some(desired) = publisher.desired() {
            make_due(publisher, desired.classes().cloned());
        }
    }
}

fn make_due(publisher: &Publisher, classes: impl Iterator<Item = Rc<str>>) {
    publisher.due.borrow_mut().extend(classes);
    publisher.changed.raise();
}

/// A class that falls due again meanwhile waits for the others, so none starves.
pub async fn sweep(publisher: &Publisher) {
    loop {
        publisher.changed.until(|| !publisher.due.borrow().is_empty()).await;
        for class in publisher.due.take() {
            let Some(desired) = publisher.desired() else { break };
            for key in desired.keys_of(&class) {
                publisher.changed.until(|| publisher.swept.borrow().len() < publisher.settings.workers).await;
                publisher.swept.borrow_mut().insert(key.clone());
                publisher.queue.wake(key);
            }
        }
    }
}

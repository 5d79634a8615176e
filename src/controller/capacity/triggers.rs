//! What queues a pair.
//!
//! A missing or surplus object, or a change of usage in one segment, queues its pairs at once. Whatever concerns a
//! whole class is a sweep, which has only a few pairs in the queue at a time, so that it never delays the former.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Publisher;
use super::object::Template;
use super::wanted::{Pair, Wanted};
use crate::cluster::Scope;
use crate::cluster::watcher::{Update, Watcher};
use crate::model::StorageCapacity;
use crate::plan::topology::term_of;
use crate::runtime::metrics::QueueMetrics;

/// A survey walks every node, so changes that come close together share one.
const BETWEEN_SURVEYS: Duration = Duration::from_millis(250);

impl Publisher {
    pub(super) async fn follow_objects(&self, template: &Template) {
        let scope = Scope {
            namespace: Some(self.settings.namespace.clone()),
            name: None,
            labels: template.labels.clone().into_iter().collect(),
        };
        let api = self.cx.clients.api.through(Rc::new(self.client.clone()));
        self.feed.follow(&api, &scope, |update| self.apply(update)).await;
    }

    fn apply(&self, update: Update<StorageCapacity>) {
        let touched = match update {
            Update::ListBegins => return self.inventory.borrow_mut().begin_list(),
            Update::Put(object) => vec![self.inventory.borrow_mut().put(object)],
            Update::Deleted(object) => {
                let pair = Pair::of(&object);
                self.inventory.borrow_mut().remove(&pair, &object.metadata.uid.unwrap_or_default());
                vec![pair]
            }
            Update::ListEnds => self.inventory.borrow_mut().end_list(),
            Update::Status => {
                self.report();
                return self.changed.raise();
            }
        };
        touched.into_iter().for_each(|pair| self.wake_if_amiss(pair));
    }

    /// A wanted pair should have one object, and any other none.
    pub(super) fn wake_if_amiss(&self, pair: Pair) {
        let count = self.inventory.borrow().of(&pair).count();
        if self.wanted().is_some_and(|wanted| count != usize::from(wanted.has(&pair))) {
            self.queue.wake(pair);
        }
    }

    pub(super) async fn follow_cluster(&self) {
        // The Go sidecar has a queue for this, which dashboards watch.
        let metrics = self.cx.clients.config.node.is_none().then(|| QueueMetrics::new("csitopology"));
        self.changed.until(|| self.feed.is_listed()).await;
        loop {
            let (changed, began) = (self.cx.capacity_changes.layout_changed.raised(), Instant::now());
            if let Some(wanted) = self.survey() {
                self.want(Rc::new(wanted));
            }
            if let Some(metrics) = &metrics {
                metrics.added.inc();
                metrics.worked.observe(began.elapsed().as_secs_f64());
            }
            self.report();
            sleep(BETWEEN_SURVEYS).await;
            changed.await;
        }
    }

    /// `None` while a list is under way: half of one would have good objects deleted.
    fn survey(&self) -> Option<Wanted> {
        let (clients, watchers, cache) = (&self.cx.clients, &self.cx.watchers, self.cx.cache.borrow());
        let segments = match clients.config.node {
            _ if !watchers.classes.is_listed() => return None,
            Some(_) => [clients.capabilities.local_segment.as_ref().map(term_of).unwrap_or_default()].into(),
            None if [&watchers.registrations, &watchers.nodes].into_iter().all(Watcher::is_listed) => {
                cache.nodes.segments()
            }
            None => return None,
        };
        Some(Wanted::new(
            cache.classes.iter(),
            segments,
            &clients.capabilities.name,
            self.settings.for_immediate_binding,
        ))
    }

    fn want(&self, wanted: Rc<Wanted>) {
        let before = self.wanted.replace(Some(wanted.clone()));
        let is_news = |pair: &Pair| before.as_ref().is_none_or(|before| before.has(pair) != wanted.has(pair));
        let inventory = self.inventory.borrow();
        let pairs = inventory.counts().map(|(pair, _)| pair.clone()).chain(wanted.pairs());
        pairs.filter(is_news).for_each(|pair| self.wake_if_amiss(pair));
        // A failure is forgotten by the pair's next attempt.
        self.failures
            .borrow()
            .keys()
            .filter(|pair| is_news(pair))
            .for_each(|pair| self.queue.wake(pair.clone()));
        self.make_due(wanted.classes_since(before.as_deref()).cloned());
    }

    pub(super) async fn follow_usage(&self) {
        loop {
            let (classes, segments) = self.cx.capacity_changes.changes().await;
            let Some(wanted) = self.wanted() else { continue };
            segments
                .iter()
                .flat_map(|segment| wanted.pairs_in(segment))
                .for_each(|pair| self.queue.wake(pair));
            self.make_due(wanted.classes().filter(|class| classes.contains(&***class)).cloned());
        }
    }

    pub(super) async fn poll(&self) {
        loop {
            sleep(self.settings.poll_interval).await;
            if let Some(wanted) = self.wanted() {
                self.make_due(wanted.classes().cloned());
            }
        }
    }

    fn make_due(&self, classes: impl Iterator<Item = Rc<str>>) {
        self.due.borrow_mut().extend(classes);
        self.changed.raise();
    }

    /// A class that falls due again meanwhile waits for the others, so none starves.
    pub(super) async fn sweep(&self) {
        loop {
            self.changed.until(|| !self.due.borrow().is_empty()).await;
            for class in self.due.take() {
                let Some(wanted) = self.wanted() else { break };
                for pair in wanted.pairs_of(&class) {
                    self.changed.until(|| self.swept.borrow().len() < self.settings.workers).await;
                    self.swept.borrow_mut().insert(pair.clone());
                    self.queue.wake(pair);
                }
            }
        }
    }
}

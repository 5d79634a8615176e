//! One attempt at one pair: its surplus objects go, and the one in use gets the driver's figures.

use tracing::{debug, warn};

use super::Publisher;
use super::object::{Published, Template};
use super::store::Store;
use super::wanted::Pair;
use crate::cluster::{ApiError, ErrorKind};
use crate::plan::topology::describe;
use crate::runtime::Requeue;

enum Setback {
    /// Someone else has changed the object, as the watch is about to show.
    Overtaken,
    Failed(String, Requeue),
}

impl Setback {
    fn api(verb: &str, error: &ApiError) -> Self {
        // No watch reports a new right or namespace.
        let next = if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) {
            Requeue::Poll
        } else {
            Requeue::Retry
        };
        Self::Failed(format!("cannot {verb} a CSIStorageCapacity: {error}"), next)
    }
}

impl Publisher {
    pub(super) async fn attempt(&self, pair: Pair, template: &Template, store: &Store<'_>) -> Requeue {
        // Without the watch, a create whose reply is lost would be repeated and never found.
        self.changed.until(|| self.feed.is_current()).await;
        if self.swept.borrow_mut().remove(&pair) {
            self.changed.raise();
        }
        // Neither may keep the other from being tried.
        let pruned = self.prune(&pair, store).await;
        let next = match self.refresh(&pair, template, store).await.and(pruned) {
            Ok(()) => {
                self.failures.borrow_mut().remove(&pair);
                Requeue::Done
            }
            Err(Setback::Overtaken) => Requeue::Retry,
            Err(Setback::Failed(cause, next)) => {
                if self.failures.borrow_mut().insert(pair.clone(), cause.clone()).as_ref() != Some(&cause) {
                    let (class, segment) = (&*pair.class, pair.segment.as_deref().map(describe));
                    warn!(class, segment, cause, "Cannot publish capacity; trying again until it works");
                }
                next
            }
        };
        self.report();
        next
    }

    async fn prune(&self, pair: &Pair, store: &Store<'_>) -> Result<(), Setback> {
        while let Some(object) = self.surplus(pair) {
            store.delete(&object).await.map_err(|error| Setback::api("delete", &error))?;
            debug!(name = &*object.name, "Deleted a capacity object");
            self.inventory.borrow_mut().remove(pair, &object.uid);
        }
        Ok(())
    }

    fn surplus(&self, pair: &Pair) -> Option<Published> {
        let kept = self.wanted()?.has(pair).into();
        self.inventory.borrow().of(pair).nth(kept).cloned()
    }

    async fn refresh(&self, pair: &Pair, template: &Template, store: &Store<'_>) -> Result<(), Setback> {
        let Some(question) = self.wanted().and_then(|wanted| wanted.question(pair)) else { return Ok(()) };
        let driver = &self.cx.clients.driver;
        let session = driver.changed.until_some(|| driver.connection().ok()).await;
        let reply = session.capacity(question).await;
        let reply =
            reply.map_err(|error| Setback::Failed(format!("GetCapacity failed: {error}"), Requeue::Retry))?;

        let revised = template.revise(pair, self.inventory.borrow().of(pair).next(), reply.into());
        let Some(object) = revised else { return Ok(()) };
        let stored = store.put(&object).await.map_err(|error| match (&object.metadata.name, error.kind) {
            (Some(_), ErrorKind::Conflict | ErrorKind::NotFound) => Setback::Overtaken,
            (Some(_), _) => Setback::api("update", &error),
            (None, _) => Setback::api("create", &error),
        })?;
        debug!(name = stored.metadata.name, bytes = reply.available_capacity, "Published capacity");
        self.inventory.borrow_mut().put_written(stored);
        // The pair may have stopped being wanted meanwhile.
        self.wake_if_amiss(pair.clone());
        Ok(())
    }
}

//! One attempt at one pair: its surplus objects go, and the one in use gets the driver's figures.

use tracing::{debug, warn};

use super::Publisher;
use super::object::{Published, Template};
use super::store::Store;
use super::wanted::Pair;
use crate::cluster::{ApiError, Fault};
use crate::plan::topology::describe;
use crate::work::Next;

enum Setback {
    /// Someone else has changed the object, as the watch is about to show.
    Overtaken,
    Failed(String, Next),
}

impl Setback {
    fn api(verb: &str, error: &ApiError) -> Self {
        // No watch reports a new right or namespace.
        let next =
            if matches!(error.fault, Fault::Forbidden | Fault::NotFound) { Next::Poll } else { Next::Retry };
        Self::Failed(format!("cannot {verb} a CSIStorageCapacity: {error}"), next)
    }
}

impl Publisher {
    pub(super) async fn attempt(&self, pair: Pair, template: &Template, store: &Store<'_>) -> Next {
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
                Next::Done
            }
            Err(Setback::Overtaken) => Next::Retry,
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
        let link = &self.tenure.base.link;
        let session = link.changed.until_some(|| link.session().ok()).await;
        let reply = session.capacity(question).await;
        let reply =
            reply.map_err(|error| Setback::Failed(format!("GetCapacity failed: {error}"), Next::Retry))?;

        let revised = template.revise(pair, self.inventory.borrow().of(pair).next(), reply.into());
        let Some(object) = revised else { return Ok(()) };
        let stored =
            store.put(&object).await.map_err(|error| match (&object.metadata.name, error.fault) {
                (Some(_), Fault::Conflict | Fault::NotFound) => Setback::Overtaken,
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

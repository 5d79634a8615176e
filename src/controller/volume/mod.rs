//! What our PVs need: the finalizer that fits their policy, and deletion once they are released.
//!
//! The view only says which PV to look at. Every decision rests on a fresh read.

mod delete;
mod finalizer;
mod hold;
mod preview;
mod secret;

use std::rc::Rc;

use tokio::time::Instant;
use tracing::warn;

use self::hold::Hold;
pub use self::preview::{Preview, preview};
use crate::controller::context::{Clients, Context, Trigger};
use crate::model::Reason;
use crate::model::{Key, Kind, Pv};
use crate::plan::ownership::Action;
use crate::plan::safeguard::Safeguard;
use crate::plan::volume::volume_reference;
use crate::runtime::Requeue;
use crate::runtime::metrics::METRICS;

/// What is remembered of a PV between attempts.
#[derive(Default)]
struct Memory {
    attached_since: Option<Instant>,
    /// The UID of the PV whose volume the driver has deleted.
    deleted: Option<String>,
}

struct Attempt<'a> {
    cx: &'a Context,
    clients: &'a Clients,
    name: Rc<str>,
    memory: Memory,
}

/// Returns once the queue is closed and the running attempts have ended.
pub async fn serve(cx: &Context) {
    let attempt = async |name: Rc<str>, memory: Memory| {
        let mut attempt = Attempt { cx, clients: &cx.clients, name, memory };
        (attempt.run().await, attempt.memory)
    };
    cx.volumes.serve_with_memory(cx.clients.config.workers, &attempt).await;
}

impl Attempt<'_> {
    async fn run(&mut self) -> Requeue {
        let _right_of_way = self.clients.events.right_of_way();
        let expected = self.cx.cache.borrow().volumes.action(&self.name);
        let read = if expected.is_some() { self.read().await } else { Ok(None) };
        let (volume, action, outcome) = match read {
            Ok(Some(volume)) => {
                // If the two differ the watch is behind, and will ask for another attempt when it has caught up.
                let action = expected.filter(|_| {
                    self.clients.ownership.action(&volume) == expected || !Safeguard::FreshRead.is_on()
                });
                let outcome = self.step(action, &volume).await;
                (Some(volume), action, outcome)
            }
            other => (None, expected, other.map(drop)),
        };
        self.cx.stats.borrow_mut().blocked.remove(&self.name);
        outcome.map_or_else(|hold| self.report(hold, action, volume.as_ref()), |()| Requeue::Done)
    }

    async fn step(&mut self, action: Option<Action>, volume: &Pv) -> Result<(), Hold> {
        match action {
            None => Ok(()),
            Some(Action::AddFinalizer) => self.set_finalizer(volume, true).await,
            Some(Action::RemoveFinalizer) => self.let_go(volume).await,
            Some(Action::Delete) => self.delete(volume).await,
            Some(Action::Explain) => Err(finalizer::never_released(volume)),
        }
    }

    async fn read(&self) -> Result<Option<Pv>, Hold> {
        self.clients
            .api
            .get(&Key::global(&*self.name))
            .await
            .map_err(|error| Hold::api("cannot read the PV", &error))
    }

    fn wake_on(&self, trigger: Trigger) {
        self.cx.volumes.wake_on(&self.name, trigger);
    }

    fn report(
        &self,
        Hold { blocked, warning, next }: Hold,
        action: Option<Action>,
        volume: Option<&Pv>,
    ) -> Requeue {
        if blocked == Reason::Api {
            self.wake_on(Trigger::Permissions);
            self.wake_on(Trigger::Watcher(Kind::Pv));
        }
        let is_deletion =
            action == Some(Action::Delete) || volume.is_some_and(|volume| volume.metadata.is_deleting());
        if is_deletion {
            self.cx.stats.borrow_mut().blocked.insert(self.name.clone(), blocked);
        }
        let Some(warning) = warning else { return next };
        warn!(volume = &*self.name, action = ?action.unwrap_or(Action::Delete), error = warning, "Cannot tend a PV");
        if let Some(volume) = volume.filter(|_| is_deletion) {
            METRICS.delete_failures.with_label_values(&[&volume.spec.storage_class_name]).inc();
            self.clients.events.warning(volume_reference(&volume.metadata), "VolumeFailedDelete", warning);
        }
        next
    }
}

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
use crate::model::{Key, Kind, Volume};
use crate::observe::metrics::METRICS;
use crate::plan::ownership::Chore;
use crate::plan::volume::volume_reference;
use crate::safeguard::Safeguard;
use crate::tenure::{Base, Blocked, Tenure, Topic};
use crate::work::Next;

/// What is remembered of a PV between attempts.
#[derive(Default)]
struct Memory {
    attached_since: Option<Instant>,
    /// The UID of the PV whose volume the driver has deleted.
    deleted: Option<String>,
}

struct Attempt<'a> {
    tenure: &'a Tenure,
    base: &'a Base,
    name: Rc<str>,
    memory: Memory,
}

/// Returns once the queue is closed and the running attempts have ended.
pub async fn serve(tenure: &Tenure) {
    let attempt = async |name: Rc<str>, memory: Memory| {
        let mut attempt = Attempt { tenure, base: &tenure.base, name, memory };
        (attempt.run().await, attempt.memory)
    };
    tenure.volumes.serve_with_memory(tenure.base.config.workers, &attempt).await;
}

impl Attempt<'_> {
    async fn run(&mut self) -> Next {
        let _right_of_way = self.base.events.right_of_way();
        let expected = self.tenure.view.borrow().volumes.chore(&self.name);
        let read = if expected.is_some() { self.read().await } else { Ok(None) };
        let (volume, chore, outcome) = match read {
            Ok(Some(volume)) => {
                // If the two differ the watch is behind, and will ask for another attempt when it has caught up.
                let chore = expected.filter(|_| {
                    self.base.ownership.chore(&volume) == expected || !Safeguard::FreshRead.is_on()
                });
                let outcome = self.step(chore, &volume).await;
                (Some(volume), chore, outcome)
            }
            other => (None, expected, other.map(drop)),
        };
        self.tenure.tally.borrow_mut().blocked.remove(&self.name);
        outcome.map_or_else(|hold| self.report(hold, chore, volume.as_ref()), |()| Next::Done)
    }

    async fn step(&mut self, chore: Option<Chore>, volume: &Volume) -> Result<(), Hold> {
        match chore {
            None => Ok(()),
            Some(Chore::AddFinalizer) => self.set_finalizer(volume, true).await,
            Some(Chore::RemoveFinalizer) => self.let_go(volume).await,
            Some(Chore::Delete) => self.delete(volume).await,
            Some(Chore::Explain) => Err(finalizer::never_released(volume)),
        }
    }

    async fn read(&self) -> Result<Option<Volume>, Hold> {
        self.base
            .api
            .get(&Key::global(&*self.name))
            .await
            .map_err(|error| Hold::api("cannot read the PV", &error))
    }

    fn listen(&self, topic: Topic) {
        self.tenure.volumes.listen(&self.name, topic);
    }

    fn report(
        &self,
        Hold { blocked, warning, next }: Hold,
        chore: Option<Chore>,
        volume: Option<&Volume>,
    ) -> Next {
        if blocked == Blocked::Api {
            self.listen(Topic::Rights);
            self.listen(Topic::Feed(Kind::Volume));
        }
        let is_deletion =
            chore == Some(Chore::Delete) || volume.is_some_and(|volume| volume.metadata.is_deleting());
        if is_deletion {
            self.tenure.tally.borrow_mut().blocked.insert(self.name.clone(), blocked);
        }
        let Some(warning) = warning else { return next };
        warn!(volume = &*self.name, chore = ?chore.unwrap_or(Chore::Delete), error = warning, "Cannot tend a PV");
        if let Some(volume) = volume.filter(|_| is_deletion) {
            METRICS.delete_failures.with_label_values(&[&volume.spec.storage_class_name]).inc();
            self.base.events.warning(volume_reference(&volume.metadata), "VolumeFailedDelete", warning);
        }
        next
    }
}

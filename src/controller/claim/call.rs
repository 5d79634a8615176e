//! Sends the pinned request, and acts on the outcome.

use std::rc::Rc;

use tonic::Code;

use super::pin::{Origin, Pin};
use super::{Attempt, Hold, Made, Stage};
use crate::journal::Closing;
use crate::model::CallError;
use crate::model::Reason;
use crate::model::csi;
use crate::plan::intent::Intent;
use crate::plan::outcome::{Failure, classify};
use crate::plan::volume;
use crate::runtime::Requeue;

impl Attempt<'_> {
    pub(super) async fn call(&mut self, pin: &Rc<Pin>) -> Result<Stage, Hold> {
        let (journal, is_repeat) = (&self.cx.journal, pin.is_sent());
        self.connection()?;
        if pin.calls.get() > 0
            && let Ok(secret) = self.read_secret(&pin.intent).await
        {
            pin.secret.replace(secret);
        }
        // Without an election another pod may have settled the intent, and even deleted the volume.
        if is_repeat && self.clients.config.election.is_none() && journal.availability().outage().is_none() {
            self.look_again().await?;
            if journal.is_contested(&pin.ticket) {
                // A restored page hides the other pod's closing.
                if self.is_fulfilled(&pin.intent).await? {
                    journal.close(&pin.ticket, Closing::Settled);
                    return Ok(Stage::Ended(Hold::SERVED));
                }
                journal.store_again(&pin.ticket).await;
            }
        }
        if journal.status(&pin.ticket).is_none() {
            return Ok(self.give_up(pin).await);
        }
        if self.cx.claims.is_closed() {
            return Err(Hold::quiet(Reason::Queued, Requeue::Retry));
        }

        let (session, secret) = (self.connection()?, pin.secret.borrow().clone());
        journal.note_sent(&pin.ticket);
        pin.calls.set(pin.calls.get().saturating_add(1));
        match session.create_volume(pin.intent.request(&pin.parameters), &secret, pin.intent.in_tree).await {
            Ok(Some(reply)) if !reply.volume_id.is_empty() => Ok(self.accept(pin, reply)),
            Ok(_) => Err(self.still_open(pin, "the driver answered OK without a volume id", "")),
            Err(error) => self.refused(pin, &error, is_repeat).await,
        }
    }

    async fn is_fulfilled(&self, intent: &Intent) -> Result<bool, Hold> {
        let volume = self.read_volume(&intent.volume).await?;
        Ok(volume.is_some_and(|volume| self.clients.ownership.fulfils(&volume, intent)))
    }

    fn accept(&self, pin: &Rc<Pin>, reply: csi::Volume) -> Stage {
        let maker = self.clients.ownership.maker(&self.clients.identity);
        match volume::build(&pin.intent, &reply, &maker, self.claim_version()) {
            Ok(mut volume) => {
                if let Origin::Recovered { class_policy } = &pin.origin
                    && volume.has_delete_policy()
                {
                    volume.spec.persistent_volume_reclaim_policy.clone_from(class_policy);
                }
                Stage::Save(pin.clone(), Rc::new(Made { reply, volume }))
            }
            Err(cause) => Stage::Discard(pin.clone(), Rc::new(reply), cause),
        }
    }

    async fn refused(&mut self, pin: &Pin, error: &CallError, is_repeat: bool) -> Result<Stage, Hold> {
        let (journal, intent) = (&self.cx.journal, &pin.intent);
        let was_open = is_repeat || journal.status(&pin.ticket).is_some_and(|status| status.shared);
        let failure = classify(error, intent, was_open);
        if failure == Failure::Open {
            let limit = format!(" within --timeout={:?}", self.clients.config.timeout);
            let limit = if error.code == Code::DeadlineExceeded { limit.as_str() } else { "" };
            return Err(self.still_open(pin, &error.to_string(), limit));
        }

        if was_open {
            self.lose_sight_of(pin, "a final error ended a request that had gone unanswered");
        }
        journal.close(&pin.ticket, if was_open { Closing::Settled } else { Closing::NothingMade });
        Ok(match (failure, &intent.node) {
            (Failure::Reschedule, Some(node)) => Stage::Reschedule(node.clone(), error.to_string()),
            (Failure::Infeasible, _) => {
                let warning = format!(
                    "Volume provisioning failed with infeasible error. Retries will be delayed. {error}"
                );
                Stage::Ended(
                    Hold::failed(Reason::DriverError, warning)
                        .then(Requeue::After(self.clients.config.retry.longest)),
                )
            }
            _ => Stage::Ended(Hold::failed(Reason::DriverError, error.to_string())),
        })
    }

    fn still_open(&self, pin: &Pin, cause: &str, limit: &str) -> Hold {
        let (tries, volume) = (pin.calls.get(), &pin.intent.volume);
        let warning = format!(
            "{cause}; try {tries} of CreateVolume was not settled{limit}. The volume {volume} may exist, so the same \
             request will be repeated"
        );
        Hold::failed(Reason::DriverError, warning)
    }

    /// Someone else has closed the intent: another pod, or an operator.
    async fn give_up(&mut self, pin: &Pin) -> Stage {
        if pin.calls.get() > 0 && self.is_fulfilled(&pin.intent).await != Ok(true) {
            self.lose_sight_of(pin, "its intent was dropped while the request was unanswered");
        }
        Stage::Examine
    }
}

//! Takes up an intent from the journal: closes it, rebuilds its request, or parks it.

use std::rc::Rc;

use super::pin::{Origin, Pin};
use super::{Attempt, Hold, Stage};
use crate::journal::{Closing, IntentId};
use crate::model::Reason;
use crate::model::config::RecoveredVolumes;
use crate::plan::intent::Intent;
use crate::plan::secrets;
use crate::runtime::Requeue;

impl Attempt<'_> {
    pub(super) async fn recover(&mut self, ticket: &IntentId, intent: &Rc<Intent>) -> Result<Stage, Hold> {
        let journal = &self.cx.journal;
        if self.clients.config.recovered_volumes == RecoveredVolumes::Retain {
            journal.suspect(ticket);
        }
        let namesake = self.read_volume(&intent.volume).await?;
        if namesake.as_ref().is_some_and(|volume| self.clients.ownership.fulfils(volume, intent)) {
            journal.close(ticket, Closing::Settled);
            return Ok(Stage::Ended(Hold::SERVED));
        }
        match self.rebuild(ticket, intent).await {
            Ok(pin) => {
                tracing::info!(volume = intent.volume, claim = %intent.claim, "Resuming a request from the journal");
                journal.park(ticket, None);
                Ok(Stage::Record(pin))
            }
            Err(Hold { waiting, warning: Some(cause), next }) if waiting != Reason::Api => {
                // Only a suspect intent may stop holding that PV.
                if namesake.is_some() {
                    journal.suspect(ticket);
                }
                self.park(ticket, intent, &cause, next)
            }
            Err(hold) => Err(hold),
        }
    }

    async fn rebuild(&self, ticket: &IntentId, intent: &Rc<Intent>) -> Result<Rc<Pin>, Hold> {
        let name = &intent.class;
        let unfit =
            |cause: &str| Hold::invalid(format!("its storageclass {name} {cause}")).then(Requeue::IDLE);
        let class = self.find_class(name)?.ok_or_else(|| unfit("is gone"))?;
        let is_in_tree = class.provisioner != self.clients.capabilities.name;
        if !self.clients.ownership.answers_to(&class.provisioner) || is_in_tree != intent.in_tree {
            return Err(unfit("now has another provisioner"));
        }
        let class = self.clients.ownership.translate(&class).map_err(Hold::invalid)?;
        if !secrets::fits(&class.parameters, &intent.volume, &intent.claim, &intent.secrets) {
            return Err(unfit("does not name the Secrets that the request had"));
        }
        let (secret, parameters) = self.read_class_parts(intent, &class).await?;
        if intent.request_digest(&parameters) != intent.digest {
            let next = if intent.attributes_class.is_some() { Requeue::Poll } else { Requeue::IDLE };
            return Err(
                unfit("or its attributes class no longer has the parameters that were sent").then(next)
            );
        }
        let origin = Origin::Recovered { class_policy: class.reclaim_policy().into() };
        Ok(Pin::new(ticket.clone(), intent.clone(), parameters, secret, origin))
    }

    /// Keeps an intent that cannot be acted on. It is looked at again at `next`, or when what it listens for happens.
    pub(super) fn park(
        &self,
        ticket: &IntentId,
        intent: &Intent,
        cause: &str,
        next: Requeue,
    ) -> Result<Stage, Hold> {
        let journal = &self.cx.journal;
        let Some(status) = journal.status(ticket) else {
            self.clients.warn_of_orphan(intent, &format!("its intent was dropped, and {cause}"));
            return Ok(Stage::Ended(Hold::quiet(Reason::Queued, Requeue::Retry)));
        };
        if status.parked.is_none() {
            tracing::warn!(volume = intent.volume, claim = %intent.claim, cause, "An intent is parked");
        }
        journal.park(ticket, Some(cause));
        let volume = &intent.volume;
        let warning = format!(
            "volume {volume} may exist, and its request is parked: {cause}. It resumes when that is put right; to \
             give the volume up instead, run `csi-provisioner intents forget {volume} --yes`"
        );
        Err(Hold::failed(Reason::Parked, warning).then(next))
    }
}

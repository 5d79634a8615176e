//! Waits until the journal has the intent, so that no crash can hide the volume that is about to be made.

use std::rc::Rc;

use super::pin::Pin;
use super::{Attempt, Hold, Stage};
use crate::journal::Custody;
use crate::model::Claim;
use crate::plan::intent::Intent;
use crate::safeguard::Safeguard;
use crate::view::Waiting;
use crate::work::Next;

impl Attempt<'_> {
    pub(super) async fn record(&mut self, pin: &Rc<Pin>) -> Result<Stage, Hold> {
        match self.tenure.journal.custody(&pin.ticket).await {
            Custody::Gone => return Ok(Stage::Examine),
            Custody::InMemory(cause) if !pin.is_sent() => self.do_without_journal(&cause)?,
            Custody::InMemory(_) | Custody::Stored => {}
        }
        // Any PV that appears from now on keeps its finalizer until the intent is closed. So if there is none yet
        // and the claim is still unbound, the request cannot return a disk that has been in use.
        let has_doubt = self.tenure.doubts_its_view() && Safeguard::StaleClaims.is_on();
        if !pin.is_sent() && (has_doubt || self.base.config.naming.uid_length.is_some()) {
            self.require_no_volume(&pin.intent.volume).await?;
            let is_unchanged = |claim: Claim| claim.selected_node() == pin.intent.node.as_deref();
            if !self.read_unbound_claim(&pin.intent).await?.is_some_and(is_unchanged) {
                return Err(Hold::quiet(Waiting::Queued, Next::Retry));
            }
        }
        Ok(Stage::Call(pin.clone()))
    }

    /// The intent's claim, read afresh. `None` if it is gone or bound.
    pub(super) async fn read_unbound_claim(&self, intent: &Intent) -> Result<Option<Claim>, Hold> {
        let read = self.base.api.get::<Claim>(&intent.claim).await;
        let claim = read.map_err(|error| Hold::api("cannot read the claim", &error))?;
        Ok(claim.filter(|claim| claim.metadata.uid == intent.claim_uid && claim.is_unbound()))
    }
}

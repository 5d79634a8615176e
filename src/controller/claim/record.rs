//! Opens an intent and waits until the journal has it, so that no crash can hide the volume about to be made.

use std::rc::Rc;

use tokio::time::Instant;

use super::pin::{Origin, Pin};
use super::prepare::Prepared;
use super::{Attempt, Hold, Stage};
use crate::controller::context::Trigger;
use crate::journal::Custody;
use crate::model::Claim;
use crate::model::Reason;
use crate::plan::guard::MOMENT;
use crate::plan::safeguard::Safeguard;
use crate::runtime::{Requeue, digest};

/// The view is behind, and will ask for another attempt when it has caught up.
const OVERTAKEN: Hold = Hold::quiet(Reason::Queued, Requeue::Retry);

impl Attempt<'_> {
    /// Whoever finds an intent acts on it, so none may be stored for a claim that has had a volume before.
    pub(super) async fn open(
        &mut self,
        Prepared { intent, parameters, secret, .. }: Prepared,
    ) -> Result<Stage, Hold> {
        let (journal, began) = (&self.cx.journal, Instant::now());
        if self.cx.doubts_its_view() && Safeguard::StaleClaims.is_on() {
            self.require_no_volume(&intent.volume).await?;
            let is_unchanged = |claim: &Claim| claim.selected_node() == intent.node.as_deref();
            self.read_unbound_claim(&intent).await?.filter(is_unchanged).ok_or(OVERTAKEN)?;
            if journal.noticed_company_within(began.elapsed()) {
                return Err(OVERTAKEN.then(Requeue::SOON));
            }
        }
        if journal.open_for(&self.uid).is_some() || !self.is_wanted() {
            return Err(OVERTAKEN);
        }
        if self.clients.config.naming.uid_length.is_some()
            && journal.any_open(|other| other.volume == intent.volume)
        {
            self.wake_on(Trigger::Settled(digest(&intent.volume)));
            return Err(Hold::invalid(format!(
                "another claim is being given the volume name {}; raise --volume-name-uuid-length",
                intent.volume
            )));
        }
        let intent = Rc::new(intent);
        let ticket = journal.open(intent.clone());
        Ok(Stage::Record(Pin::new(ticket, intent, parameters, secret, Origin::Own(Instant::now()))))
    }

    pub(super) async fn record(&self, pin: &Rc<Pin>) -> Result<Stage, Hold> {
        match (self.cx.journal.custody(&pin.ticket).await, &pin.origin) {
            (Custody::Gone, _) => return Ok(Stage::Examine),
            (Custody::InMemory(cause), Origin::Own(opened)) => {
                self.do_without_journal(&cause)?;
                // No page has told us what others did while we waited.
                if opened.elapsed() > MOMENT {
                    return Err(OVERTAKEN.then(Requeue::SOON));
                }
            }
            (Custody::InMemory(_) | Custody::Stored, _) => {}
        }
        Ok(Stage::Call(pin.clone()))
    }
}

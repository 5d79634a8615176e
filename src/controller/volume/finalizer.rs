//! Our finalizer on a PV. It keeps the PV until its volume is deleted, and until its intent is closed.

use super::{Attempt, Hold};
use crate::cluster::ErrorKind;
use crate::controller::context::Trigger;
use crate::journal::custody::LONGEST_NEGLECT;
use crate::model::Reason;
use crate::model::{Pv, names};
use crate::plan::safeguard::Safeguard;
use crate::runtime::{Requeue, digest};

impl Attempt<'_> {
    /// Fails if the PV has changed since it was read, as its policy may have.
    pub(super) async fn set_finalizer(&self, volume: &Pv, present: bool) -> Result<(), Hold> {
        let meta = &volume.metadata;
        match self.clients.api.patch_pv(meta, &crate::model::PvPatch::finalizer(present)).await {
            Err(error) if error.kind == ErrorKind::Conflict => Err(Hold::quiet(Reason::Api, Requeue::SOON)),
            Err(error) if error.kind != ErrorKind::NotFound => {
                Err(Hold::api("cannot change the PV's finalizer", &error))
            }
            _ => Ok(()),
        }
    }

    /// For a PV whose volume is to be kept.
    pub(super) async fn let_go(&self, volume: &Pv) -> Result<(), Hold> {
        // By then that node has either closed the intent, or will find it suspect.
        if self.clients.ownership.made_by_another_node(volume)
            && let Some(left) = volume.metadata.left_after_deletion(LONGEST_NEGLECT, (self.clients.clock)())
        {
            return Err(Hold::quiet(Reason::Journal, Requeue::After(left)));
        }
        self.require_no_intent()?;
        // Another pod may have written an intent, or a backup been restored, since the pages were last read.
        if !self.cx.journal.look_again().await {
            return Err(Hold::quiet(Reason::Api, Requeue::Poll));
        }
        self.require_no_intent()?;
        self.require_no_stranded_intent()?;
        self.set_finalizer(volume, false).await
    }

    /// Before a PV goes and its volume stays. We can neither close such an intent nor mark it as suspect.
    pub(super) fn require_no_stranded_intent(&self) -> Result<(), Hold> {
        let Some(left) = self.cx.journal.stranded_for(&self.name) else { return Ok(()) };
        self.wake_on(Trigger::Journal);
        let (volume, seconds) = (&*self.name, left.as_secs());
        tracing::info!(
            volume,
            seconds,
            "A PV is held, since its intent is on a journal page that is out of reach"
        );
        Err(Hold::quiet(Reason::Journal, Requeue::After(left)))
    }

    /// An intent that outlived its PV would take the volume for its own.
    pub(super) fn require_no_intent(&self) -> Result<(), Hold> {
        let journal = &self.cx.journal;
        if journal.is_loading() {
            self.wake_on(Trigger::Journal);
            return Err(Hold::quiet(Reason::Api, Requeue::IDLE));
        }
        let intents = journal.holding(&self.name);
        if intents.is_empty() || !Safeguard::FinalizerHold.is_on() {
            return Ok(());
        }
        self.wake_on(Trigger::Journal);
        self.wake_on(Trigger::Settled(digest(&self.name)));
        journal.hurry();
        // One that is still open can most likely be closed, now that the PV is there.
        for intent in intents.iter().filter(|intent| journal.open_for(&intent.claim_uid).is_some()) {
            self.cx.claims.wake(intent.claim_uid.as_str().into());
        }
        Err(Hold::quiet(Reason::Journal, Requeue::Poll))
    }
}

pub fn never_released(volume: &Pv) -> Hold {
    let warning = format!(
        "the PV is being deleted while {}, so its volume is not deleted and the finalizer {} stays. To keep the \
         volume and let the PV go, set its reclaim policy to Retain",
        volume.status.phase,
        names::VOLUME_FINALIZER
    );
    Hold::failed(Reason::NotReleased, warning, Requeue::IDLE)
}

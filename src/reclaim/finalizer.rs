//! Our finalizer on a PV. It keeps the PV until its volume is deleted, and until its intent is closed.

use super::{Attempt, Hold};
use crate::cluster::Fault;
use crate::journal::custody::LONGEST_NEGLECT;
use crate::model::{Volume, names};
use crate::safeguard::Safeguard;
use crate::tenure::{Blocked, Topic};
use crate::work::{Next, digest};

impl Attempt<'_> {
    /// Fails if the PV has changed since it was read, as its policy may have.
    pub(super) async fn set_finalizer(&self, volume: &Volume, present: bool) -> Result<(), Hold> {
        let meta = &volume.metadata;
        match self.base.api.set_volume_finalizer(meta, Some(&meta.resource_version), present).await {
            Err(error) if error.fault == Fault::Conflict => Err(Hold::quiet(Blocked::Api, Next::SOON)),
            Err(error) if error.fault != Fault::NotFound => {
                Err(Hold::api("cannot change the PV's finalizer", &error))
            }
            _ => Ok(()),
        }
    }

    /// For a PV whose volume is to be kept.
    pub(super) async fn let_go(&self, volume: &Volume) -> Result<(), Hold> {
        // By then that node has either closed the intent, or will find it suspect.
        if self.base.ownership.made_by_another_node(volume)
            && let Some(left) = volume.metadata.left_after_deletion(LONGEST_NEGLECT, (self.base.clock)())
        {
            return Err(Hold::quiet(Blocked::Intent, Next::After(left)));
        }
        self.require_no_intent()?;
        // Another pod may have written an intent, or a backup been restored, since the pages were last read.
        if !self.tenure.journal.look_again().await {
            return Err(Hold::quiet(Blocked::Api, Next::Poll));
        }
        self.require_no_intent()?;
        self.require_no_stranded_intent()?;
        self.set_finalizer(volume, false).await
    }

    /// Before a PV goes and its volume stays. We can neither close such an intent nor mark it as suspect.
    pub(super) fn require_no_stranded_intent(&self) -> Result<(), Hold> {
        let Some(left) = self.tenure.journal.stranded_for(&self.name) else { return Ok(()) };
        self.listen(Topic::Journal);
        let (volume, seconds) = (&*self.name, left.as_secs());
        tracing::info!(
            volume,
            seconds,
            "A PV is held, since its intent is on a journal page that is out of reach"
        );
        Err(Hold::quiet(Blocked::Intent, Next::After(left)))
    }

    /// An intent that outlived its PV would take the volume for its own.
    pub(super) fn require_no_intent(&self) -> Result<(), Hold> {
        let journal = &self.tenure.journal;
        if journal.is_loading() {
            self.listen(Topic::Journal);
            return Err(Hold::quiet(Blocked::Api, Next::IDLE));
        }
        let intents = journal.holding(&self.name);
        if intents.is_empty() || !Safeguard::FinalizerHold.is_on() {
            return Ok(());
        }
        self.listen(Topic::Journal);
        self.listen(Topic::Settled(digest(&self.name)));
        journal.hurry();
        // One that is still open can most likely be closed, now that the PV is there.
        for intent in intents.iter().filter(|intent| journal.open_for(&intent.claim_uid).is_some()) {
            self.tenure.claims.wake(intent.claim_uid.as_str().into());
        }
        Err(Hold::quiet(Blocked::Intent, Next::Poll))
    }
}

pub fn never_released(volume: &Volume) -> Hold {
    let warning = format!(
        "the PV is being deleted while {}, so its volume is not deleted and the finalizer {} stays. To keep the \
         volume and let the PV go, set its reclaim policy to Retain",
        volume.status.phase,
        names::VOLUME_FINALIZER
    );
    Hold::failed(Blocked::NotReleased, warning, Next::IDLE)
}

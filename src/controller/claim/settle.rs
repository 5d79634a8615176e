//! What becomes of a volume that the driver has made: a PV, or deletion. Both stand behind the guard.

use std::rc::Rc;

use tracing::info;

use super::pin::{Origin, Pin};
use super::{Attempt, Hold, Made, Stage};
use crate::cluster::ErrorKind;
use crate::controller::context::Trigger;
use crate::journal::Closing;
use crate::model::Reason;
use crate::model::csi;
use crate::model::{Kind, names};
use crate::plan::disk::VolumeHandle;
use crate::plan::guard::{MOMENT, Verdict, judge};
use crate::plan::safeguard::Safeguard;
use crate::plan::volume::retained;
use crate::runtime::{Requeue, digest};

impl Attempt<'_> {
    pub(super) async fn save(&mut self, pin: &Rc<Pin>, made: &Made) -> Result<Stage, Hold> {
        let driver = &self.clients.capabilities.name;
        // An in-tree PV may spell the disk in another way.
        let disks = VolumeHandle::of_volume(driver, &made.volume)
            .into_iter()
            .chain([VolumeHandle::of_id(driver, &made.reply.volume_id)]);
        let disks: Vec<VolumeHandle> = disks.collect();
        let is_awaited =
            self.is_plainly_awaited(pin) || self.read_unbound_claim(&pin.intent).await?.is_some();
        let mut volume = match if is_awaited { Verdict::Proceed } else { self.guard(pin, &disks).await? } {
            Verdict::Proceed => made.volume.clone(),
            Verdict::Keep => retained(made.volume.clone()),
            // An earlier try of ours has landed after all, and the claim is bound to it or gone.
            Verdict::Tracked(other)
                if other == pin.intent.volume && self.cx.stats.borrow().unsaved.contains(&self.uid) =>
            {
                self.tell_of_volume(&made.volume, true);
                return self.stand_back(pin, Verdict::Tracked(other));
            }
            other => return self.stand_back(pin, other),
        };
        if self.clients.permissions.lacks("patch", Kind::Pv) {
            // We could never remove it.
            volume.metadata.finalizers.retain(|each| each != names::VOLUME_FINALIZER);
        }

        let name = &volume.metadata.name;
        let unsaved = format!("volume {name} has been made, but its PV cannot be saved yet");
        match self.clients.api.create_pv(&volume).await {
            Ok(()) => {}
            Err(error) if error.kind == ErrorKind::AlreadyExists => {
                let namesake = self.read_volume(name).await?.ok_or_else(|| Hold::api(&unsaved, &error))?;
                let is_for_this_claim = namesake.claim_uid() == Some(&self.uid);
                match judge(driver, &pin.intent, &disks, &[Rc::new(namesake)], true) {
                    Verdict::Tracked(_) if is_for_this_claim => {}
                    other => return self.stand_back(pin, other),
                }
            }
            // Each try for a claim that is gone lists all PVs, so a refusal gets the whole backoff.
            Err(error) if !is_awaited && error.kind != ErrorKind::Unavailable => {
                return Err(Hold::api(unsaved, &error).then(Requeue::Retry));
            }
            Err(error) => return Err(Hold::api(unsaved, &error)),
        }
        self.cx.journal.close(&pin.ticket, Closing::Settled);
        self.cx.cache.borrow_mut().volumes.note_name(name);
        self.account_for(&volume);
        self.tell_of_volume(&volume, is_awaited);
        Ok(Stage::Ended(Hold::SERVED))
    }

    /// The usual case, which needs no further read: one quick call, in one attempt, for a claim that is in view.
    fn is_plainly_awaited(&self, pin: &Pin) -> bool {
        matches!(pin.origin, Origin::Own(opened) if opened >= self.began && opened.elapsed() < MOMENT)
            && self.cx.journal.status(&pin.ticket).is_some_and(|status| !status.suspect && !status.shared)
            && self.is_wanted()
            && !self.cx.doubts_its_view()
    }

    pub(super) async fn discard(
        &mut self,
        pin: &Rc<Pin>,
        reply: &csi::Volume,
        cause: &str,
    ) -> Result<Stage, Hold> {
        let with_cause = |hold: Hold| hold.prefixed(cause);
        match self
            .guard(pin, &[VolumeHandle::of_id(&self.clients.capabilities.name, &reply.volume_id)])
            .await
            .map_err(with_cause)?
        {
            Verdict::Proceed if !self.cx.journal.is_contested(&pin.ticket) => {}
            Verdict::Proceed | Verdict::Keep => {
                self.cx.journal.suspect(&pin.ticket);
                let cause = format!("{cause}, and the volume is not deleted because it may hold data");
                return self.park(&pin.ticket, &pin.intent, &cause, Requeue::IDLE);
            }
            Verdict::Tracked(other) => {
                let warning = format!("{cause}; the volume is kept, since the PV {other} has it");
                self.stand_back(pin, Verdict::Tracked(other))?;
                return Ok(Stage::Ended(Hold::failed(Reason::DriverError, warning)));
            }
            clash => return self.stand_back(pin, clash),
        }
        let secret = pin.secret.borrow().clone();
        self.connection()?.delete_volume(&reply.volume_id, &secret, false).await.map_err(|error| {
            let id = &reply.volume_id;
            let warning = format!(
                "{cause}; the volume is orphaned until deleting {id} succeeds, which is retried: {error}"
            );
            Hold::failed(Reason::DriverError, warning)
        })?;
        self.cx.journal.close(&pin.ticket, Closing::Deleted);
        Ok(Stage::Ended(Hold::failed(Reason::DriverError, format!("{cause}; the volume has been deleted"))))
    }

    /// The PVs first and the journal second: a kept PV goes only after its intent, so one of the two shows it.
    async fn guard(&self, pin: &Pin, disks: &[VolumeHandle]) -> Result<Verdict, Hold> {
        let name = &pin.intent.volume;
        self.wake_on(Trigger::VolumeDeleted(digest(name)));
        let found = self.cx.scans.find(name, disks).await;
        let mut others = found
            .map_err(|error| Hold::api(format_args!("cannot tell whether a PV has volume {name}"), &error))?;
        others.retain(|_| Safeguard::OtherVolumes.is_on());
        self.look_again().await?;
        let is_suspect = self.cx.journal.status(&pin.ticket).is_none_or(|status| status.suspect);
        Ok(judge(&self.clients.capabilities.name, &pin.intent, disks, &others, is_suspect))
    }

    /// Another PV is in the way, so nothing is saved or deleted.
    fn stand_back(&self, pin: &Pin, verdict: Verdict) -> Result<Stage, Hold> {
        let (journal, intent) = (&self.cx.journal, &pin.intent);
        if let Verdict::Clash(cause) = verdict {
            journal.suspect(&pin.ticket);
            return self.park(&pin.ticket, intent, &cause, Requeue::IDLE);
        }
        if let Verdict::Tracked(other) = verdict {
            info!(volume = intent.volume, pv = other, "The volume already has a PV");
        }
        // The view may still show the claim as waiting.
        self.cx.raise_doubt();
        journal.close(&pin.ticket, Closing::Settled);
        Ok(Stage::Ended(Hold::quiet(Reason::Queued, Requeue::Retry)))
    }
}

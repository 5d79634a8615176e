//! The end of an attempt, and all that is said about it: events, logs and metrics.

use std::time::Duration;

use tracing::{debug, info, warn};

use super::{Attempt, Hold, Stage};
use crate::journal::Closing;
use crate::model::{Claim, Key, Kind, Reference, Volume};
use crate::observe::metrics::METRICS;
use crate::plan::intent::claim_reference;
use crate::plan::source::{self, Source};
use crate::tenure::Topic;
use crate::view::Waiting;
use crate::work::{Next, digest};

impl Attempt<'_> {
    /// The stage at which the next attempt begins.
    pub(super) fn pause(&self, stage: Stage, hold: &Hold) -> Stage {
        let (journal, unsaved) = (&self.tenure.journal, &mut self.tenure.tally.borrow_mut().unsaved);
        unsaved.remove(&self.uid);
        let stage = match stage {
            // A request is pinned only from its first sending. Until then it should follow the claim.
            Stage::Record(pin) | Stage::Call(pin) if !pin.is_sent() => {
                journal.close(&pin.ticket, Closing::NothingMade);
                Stage::Examine
            }
            // The volume may be gone, and its id another's, so the driver is asked again first.
            Stage::Discard(pin, ..) => Stage::Call(pin),
            stage => stage,
        };
        if let Some(intent) = stage.intent() {
            self.listen(Topic::Settled(digest(&intent.volume)));
        }
        let is_parked = hold.waiting == Waiting::Parked;
        match stage {
            Stage::Record(_) | Stage::Call(_) if !is_parked => return stage,
            Stage::Save(..) if !is_parked => {
                unsaved.insert(self.uid.clone());
                return stage;
            }
            Stage::Recover(..) if !is_parked => return Stage::Examine,
            _ => {}
        }
        // Pods that overlapped can leave one claim two intents.
        let other = journal.open_for(&self.uid).and_then(|(ticket, _)| journal.marks(&ticket));
        if other.is_some_and(|marks| marks.parked.is_none() || !is_parked) {
            self.tenure.claims.wake(self.uid.clone());
        }
        Stage::Examine
    }

    pub(super) fn report(&mut self, Hold { waiting, warning, next }: Hold) -> Next {
        self.tenure.view.borrow_mut().claims.set_waiting(&self.uid, waiting);
        match waiting {
            Waiting::Api => self.listen(Topic::Feed(Kind::Claim)),
            Waiting::Rights => self.listen(Topic::Rights),
            Waiting::Journal => self.listen(Topic::Journal),
            _ => {}
        }
        if let Some(warning) = warning {
            warn!(claim = %self.claim_key(), error = warning, "Cannot provision");
            METRICS.provision_failures.with_label_values(&self.labels()).inc();
            self.base.events.warning(self.reference(), "ProvisioningFailed", warning);
            // A claim that fails must not keep a snapshot from being deleted.
            if let Some(snapshot @ Source::Snapshot(_)) = self.claim.as_deref().and_then(source::used_by) {
                self.tenure.note_released(snapshot, true);
            }
        }
        if next == Next::Done || waiting == Waiting::Elsewhere {
            self.write_off("its claim stopped waiting for it after a request that had gone unanswered");
        }
        next
    }

    /// A failure in or after CreateVolume, or a rescheduling, suggests that the capacity published for the class is wrong.
    pub(super) fn doubt_capacity(&self, stage: &Stage, hold: &Hold) {
        if hold.waiting == Waiting::DriverError || matches!(stage, Stage::Save(..) | Stage::Reschedule(..)) {
            let of_intent = self.intent.as_ref().map(|intent| intent.class.as_str());
            let class = of_intent.or(self.claim.as_deref().map(Claim::class_name));
            self.tenure.usage.note_class(class.unwrap_or_default());
        }
    }

    /// The claim has this PV, which may be the volume that we had lost sight of.
    pub(super) fn account_for(&mut self, volume: &Volume) {
        self.memory.unaccounted.take_if(|intent| self.base.ownership.fulfils(volume, intent));
    }

    /// No further request will return the volume that we had lost sight of, if there is one.
    pub(super) fn write_off(&mut self, cause: &str) {
        if let Some(intent) = self.memory.unaccounted.take() {
            self.base.warn_of_orphan(&intent, cause);
        }
    }

    pub(super) fn tell(&self, reason: &'static str, message: String) {
        debug!(claim = %self.claim_key(), reason, "{message}");
        self.base.events.normal(self.reference(), reason, message);
    }

    pub(super) fn tell_of_populator(&self) {
        let message = "Assuming an external populator will provision the volume".into();
        self.base.events.normal_from(
            "external-provisioner".into(),
            self.reference(),
            "Provisioning",
            message,
        );
    }

    pub(super) fn caution(&self, message: String) {
        warn!(claim = %self.claim_key(), "{message}");
        self.base.events.warning(self.reference(), "ProvisioningCaution", message);
    }

    pub(super) fn count_success(&self) {
        info!(claim = %self.claim_key(), volume = self.intent.as_ref().map(|intent| &intent.volume), "Provisioned");
        let labels = self.labels();
        METRICS.provisioned.with_label_values(&labels).inc();
        METRICS.provision_seconds.with_label_values(&labels).observe(self.began.elapsed().as_secs_f64());
        if self.claim.is_some() {
            METRICS.claim_to_volume.observe(self.waited().as_secs_f64());
        }
    }

    /// For how long the claim has been in view.
    pub(super) fn waited(&self) -> Duration {
        self.tenure.view.borrow().claims.wanted(&self.uid).map_or(self.began, |row| row.since).elapsed()
    }

    fn claim_key(&self) -> Key {
        let of_intent = || self.intent.as_ref().map(|intent| intent.claim.clone()).unwrap_or_default();
        self.claim.as_ref().map_or_else(of_intent, |claim| claim.metadata.key())
    }

    fn reference(&self) -> Reference {
        let version = self.claim.as_ref().map_or("", |claim| &claim.metadata.resource_version);
        claim_reference(&self.claim_key(), &self.uid, version)
    }

    /// The class and the kind of source, as the Go sidecar's metrics have them.
    fn labels(&self) -> [&str; 2] {
        match &self.claim {
            Some(claim) => [
                claim.spec.storage_class_name.as_deref().unwrap_or_default(),
                claim.spec.data_source.as_ref().map_or("", |source| &source.kind),
            ],
            None => [self.intent.as_ref().map_or("", |intent| &intent.class), ""],
        }
    }
}

//! All that is said about an attempt: events, logs and metrics.

use std::time::Duration;

use tracing::{debug, info, warn};

use super::{Attempt, Hold, Stage};
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{Claim, Key, Kind, Pv, Reference};
use crate::plan::intent::claim_reference;
use crate::plan::source::{self, Source};
use crate::plan::volume::{RETAINED_BECAUSE, volume_reference};
use crate::runtime::Requeue;
use crate::runtime::metrics::METRICS;

impl Attempt<'_> {
    pub(super) fn report(&mut self, Hold { waiting, warning, next }: Hold) -> Requeue {
        self.cx.cache.borrow_mut().claims.set_waiting(&self.uid, waiting);
        match waiting {
            Reason::Api => self.wake_on(Trigger::Watcher(Kind::Claim)),
            Reason::Permissions => self.wake_on(Trigger::Permissions),
            Reason::Journal => self.wake_on(Trigger::Journal),
            _ => {}
        }
        if let Some(warning) = warning {
            warn!(claim = %self.claim_key(), error = warning, "Cannot provision");
            METRICS.provision_failures.with_label_values(&self.labels()).inc();
            self.clients.events.warning(self.reference(), "ProvisioningFailed", warning);
            // A claim that fails must not keep a snapshot from being deleted.
            if let Some(snapshot @ Source::Snapshot(_)) = self.claim.as_deref().and_then(source::used_by) {
                self.cx.note_released(snapshot, true);
            }
        }
        if next == Requeue::Done || waiting == Reason::Elsewhere {
            self.write_off("its claim stopped waiting for it after a request that had gone unanswered");
        }
        next
    }

    /// A failure in or after CreateVolume, or a rescheduling, suggests that the capacity published for the class is wrong.
    pub(super) fn doubt_capacity(&self, stage: &Stage, hold: &Hold) {
        if hold.waiting == Reason::DriverError || matches!(stage, Stage::Save(..) | Stage::Reschedule(..)) {
            let of_intent = self.intent.as_ref().map(|intent| intent.class.as_str());
            let class = of_intent.or(self.claim.as_deref().map(Claim::class_name));
            self.cx.usage.note_class(class.unwrap_or_default());
        }
    }

    pub(super) fn tell(&self, reason: &'static str, message: String) {
        debug!(claim = %self.claim_key(), reason, "{message}");
        self.clients.events.normal(self.reference(), reason, message);
    }

    pub(super) fn tell_of_volume(&self, volume: &Pv, is_awaited: bool) {
        let (name, ownership) = (&volume.metadata.name, &self.clients.ownership);
        self.count_success();
        self.cx.usage.note_volume(volume);
        if is_awaited {
            self.tell("ProvisioningSucceeded", format!("Successfully provisioned volume {name}"));
        }
        if let Some(cause) = volume.metadata.annotation(RETAINED_BECAUSE) {
            warn!(volume = name, cause, "A recovered volume was saved with policy Retain");
            METRICS.recovered_as_retain.inc();
            let message = format!(
                "volume {name} was saved with policy Retain because {cause}. If it holds nothing of value, set the \
                 PV's reclaim policy to Delete"
            );
            self.clients.events.warning(
                volume_reference(&volume.metadata),
                "VolumeRecoveredAsRetain",
                message,
            );
        }
        if ownership.node.is_some() && volume.affinity_terms().is_none() {
            self.caution(format!(
                "the PV {name} has no node affinity, so any node may take its deletion on and the volume may leak; \
                 the driver should report its topology"
            ));
        }
        ownership
            .plugin
            .and_then(|plugin| plugin.deletion_warning(volume))
            .into_iter()
            .for_each(|each| self.caution(each));
    }

    pub(super) fn tell_of_populator(&self) {
        let message = "Assuming an external populator will provision the volume".into();
        self.clients.events.normal_from(
            "external-provisioner".into(),
            self.reference(),
            "Provisioning",
            message,
        );
    }

    pub(super) fn caution(&self, message: String) {
        warn!(claim = %self.claim_key(), "{message}");
        self.clients.events.warning(self.reference(), "ProvisioningCaution", message);
    }

    fn count_success(&self) {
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
        self.cx.cache.borrow().claims.wanted(&self.uid).map_or(self.began, |row| row.since).elapsed()
    }

    fn claim_key(&self) -> Key {
        let of_intent = || self.intent.as_ref().map(|intent| intent.claim.clone()).unwrap_or_default();
        self.claim.as_ref().map_or_else(of_intent, |claim| claim.metadata.key())
    }

    fn reference(&self) -> Reference {
        claim_reference(&self.claim_key(), &self.uid, self.claim_version())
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

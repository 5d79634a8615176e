//! Standing by and leading, in turn.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::work::Leadership;
use super::{End, Sidecar};
use crate::cluster::election::{Elector, Lead};
use crate::config::Election;
use crate::model::Key;
use crate::observe::metrics::METRICS;
use crate::tenure::Base;

const LONGEST_RELEASE: Duration = Duration::from_secs(3);
/// Keeps two replicas that depose each other from doing so in a busy loop.
const PAUSE_WHEN_DEPOSED: Duration = Duration::from_millis(250);

impl Sidecar {
    /// Losing the Lease is no reason to return.
    pub(super) async fn lead(&self, base: &Rc<Base>, settings: &Election) -> End {
        let key = Key::new(&self.config.lease_namespace, base.owner().election());
        let identity = (self.around.identity)(&self.around.hostname, &key);
        let elector = Elector {
            api: &base.api.through(self.around.election_backend.clone()),
            settings,
            key,
            identity: &identity.name,
            clock: base.clock,
            health: &base.health,
            outranked_by: RefCell::new(None),
        };
        METRICS.leading.with_label_values(&[""]).set(0.0);
        loop {
            let end = tokio::select! {
                biased;
                () = self.stop.cancelled() => Err(End::Stopped),
                () = base.link.until_profile_is_not(&base.profile) => Err(End::CapabilitiesChanged),
                lead = campaign(base, &elector) => Ok(lead),
            };
            let end = match end {
                Ok(lead) => self.hold_office(base, &elector, &lead).await,
                Err(end) => end,
            };
            if end == End::Stopped || !base.link.is_up() {
                _ = timeout(LONGEST_RELEASE, elector.release()).await;
            }
            let End::Deposed(cause) = end else { return end };
            warn!(cause, "Stopped leading; standing by");
            sleep(PAUSE_WHEN_DEPOSED).await;
        }
    }

    async fn hold_office(&self, base: &Rc<Base>, elector: &Elector<'_>, lead: &Lead) -> End {
        let announce = |is_leading: bool, what: &str| {
            METRICS.leading.with_label_values(&[""]).set(u8::from(is_leading).into());
            let component = format!("{}/{}", base.profile.name.replace('/', "-"), self.around.hostname);
            base.events.normal_from(
                component,
                lead.reference(),
                "LeaderElection",
                format!("{} {what}", elector.identity),
            );
        };
        let deposed = async {
            tokio::select! {
                biased;
                cause = elector.keep(lead) => cause,
                () = base.link.until_down_for(elector.settings.lease_duration) => "the driver is unavailable".into(),
            }
        };
        announce(true, "became leader");
        let end = self.work(base, Some(Leadership { elector, epoch: lead.epoch() }), deposed).await;
        announce(false, "stopped leading");
        end
    }
}

/// A replica without a working driver must not take the Lease from one that has one.
async fn campaign(base: &Base, elector: &Elector<'_>) -> Lead {
    loop {
        base.link.changed.until(|| base.link.is_up()).await;
        tokio::select! {
            biased;
            lead = elector.acquire(&base.rights) => return lead,
            () = base.link.changed.until(|| !base.link.is_up()) => {}
        }
    }
}

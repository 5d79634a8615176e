//! Standing by and leading, in turn.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::work::Leadership;
use super::{End, Sidecar};
use crate::cluster::election::{Elector, Lead};
use crate::controller::context::Clients;
use crate::model::Key;
use crate::model::config::Election;
use crate::runtime::metrics::METRICS;

const LONGEST_RELEASE: Duration = Duration::from_secs(3);
/// Keeps two replicas that depose each other from doing so in a busy loop.
const PAUSE_WHEN_DEPOSED: Duration = Duration::from_millis(250);

impl Sidecar {
    /// Losing the Lease is no reason to return.
    pub(super) async fn lead(&self, clients: &Rc<Clients>, settings: &Election) -> End {
        let key = Key::new(&self.config.lease_namespace, clients.owner().election());
        let identity = (self.environment.identity)(&self.environment.hostname, &key);
        let elector = Elector {
            api: &clients.api.through(self.environment.election_backend.clone()),
            settings,
            key,
            identity: &identity.name,
            clock: clients.clock,
            health: &clients.health,
            outranked_by: RefCell::new(None),
        };
        METRICS.leading.with_label_values(&[""]).set(0.0);
        loop {
            let end = tokio::select! {
                biased;
                () = self.stop.cancelled() => Err(End::Stopped),
                () = clients.driver.until_capabilities_are_not(&clients.capabilities) => Err(End::CapabilitiesChanged),
                lead = campaign(clients, &elector) => Ok(lead),
            };
            let end = match end {
                Ok(lead) => self.hold_office(clients, &elector, &lead).await,
                Err(end) => end,
            };
            if end == End::Stopped || !clients.driver.is_up() {
                _ = timeout(LONGEST_RELEASE, elector.release()).await;
            }
            let End::Deposed(cause) = end else { return end };
            warn!(cause, "Stopped leading; standing by");
            sleep(PAUSE_WHEN_DEPOSED).await;
        }
    }

    async fn hold_office(&self, clients: &Rc<Clients>, elector: &Elector<'_>, lead: &Lead) -> End {
        let notify = |is_leading: bool, what: &str| {
            METRICS.leading.with_label_values(&[""]).set(u8::from(is_leading).into());
            let component =
                format!("{}/{}", clients.capabilities.name.replace('/', "-"), self.environment.hostname);
            clients.events.normal_from(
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
                () = clients.driver.until_down_for(elector.settings.lease_duration) => "the driver is unavailable".into(),
            }
        };
        notify(true, "became leader");
        let end = self.work(clients, Some(Leadership { elector, epoch: lead.epoch() }), deposed).await;
        notify(false, "stopped leading");
        end
    }
}

/// A replica without a working driver must not take the Lease from one that has one.
async fn campaign(clients: &Clients, elector: &Elector<'_>) -> Lead {
    loop {
        clients.driver.changed.until(|| clients.driver.is_up()).await;
        tokio::select! {
            biased;
            lead = elector.acquire(&clients.permissions) => return lead,
            () = clients.driver.changed.until(|| !clients.driver.is_up()) => {}
        }
    }
}

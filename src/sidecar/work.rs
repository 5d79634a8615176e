//! One spell of work: from taking the lead, or from the handshake where there is no election, until it ends.

use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{End, Sidecar};
use crate::capacity::{self, Publisher};
use crate::cluster::election::{Elector, Epoch};
use crate::cluster::status::Status;
use crate::config::VERSION;
use crate::observe::metrics::METRICS;
use crate::tenure::{self, Base, Tenure};
use crate::work::{finish_all, run_all};
use crate::{journal, provision, reclaim, release};

/// With what follows it, this fits into a pod's usual grace period of 30 s.
const LONGEST_DRAIN: Duration = Duration::from_secs(20);
const LONGEST_FLUSH: Duration = Duration::from_secs(3);

pub struct Leadership<'a> {
    pub elector: &'a Elector<'a>,
    pub epoch: Epoch,
}

impl Sidecar {
    /// All work stops at once when `deposed` gives a cause.
    pub(super) async fn work(
        &self,
        base: &Rc<Base>,
        leadership: Option<Leadership<'_>>,
        deposed: impl Future<Output = String>,
    ) -> End {
        let tenure = Rc::new(Tenure::new(base.clone(), leadership.as_ref().map(|held| held.epoch.clone())));
        let elector = leadership.map(|held| held.elector);
        tenure.journal.inherit(self.legacy.take());
        self.tenure.replace(Rc::downgrade(&tenure));
        METRICS.active.set(1.0);

        let end = tokio::select! {
            biased;
            cause = deposed => End::Deposed(cause),
            () = base.link.until_profile_is_not(&base.profile) => End::CapabilitiesChanged,
            later = tenure.journal.keep(&base.api, &base.health, self.config.journal) => {
                if let Some(elector) = elector {
                    elector.outranked_by.replace(Some(later));
                }
                End::Deposed("a later leader has written to the journal".into())
            }
            () = self.serve_until_drained(&tenure) => End::Stopped,
            never = run_all(self.upkeep(&tenure, elector)) => match never {},
        };

        let legacy = tenure.journal.legacy();
        for record in &legacy.unstored {
            base.warn_of_orphan(
                &record.intent,
                "work stopped while its request was unsettled, and the journal lacks it",
            );
        }
        self.legacy.replace(legacy);
        for part in [journal::HEALTH_PART, tenure::HEALTH_PART, capacity::HEALTH_PART] {
            base.health.set(part, None);
        }
        end
    }

    fn upkeep<'a>(&self, tenure: &'a Rc<Tenure>, elector: Option<&Elector>) -> Vec<LocalBoxFuture<'a, ()>> {
        let base = &*tenure.base;
        let status = Status {
            owner: base.owner(),
            version: VERSION.into(),
            host: self.around.hostname.clone(),
            election: elector.map(|elector| (elector.key.name.clone(), elector.identity.into())),
            journal: base.config.journal.name().into(),
            ..Status::default()
        };
        let mut tasks = vec![
            tenure.watch().boxed_local(),
            tenure.relay().boxed_local(),
            status.publish(&base.api, &base.config.lease_namespace, &base.health).boxed_local(),
        ];
        if let Some(interval) = base.config.snapshot_sweep_interval.filter(|_| base.profile.snapshots) {
            tasks.push(release::sweep(tenure, interval).boxed_local());
        }
        if let (Some(settings), Some(client)) = (&base.config.capacity, &self.around.capacity) {
            let publisher = Rc::new(Publisher::new(tenure.clone(), settings.clone(), client.clone()));
            self.publisher.replace(Rc::downgrade(&publisher));
            tasks.push(async move { publisher.run().await }.boxed_local());
        }
        tasks
    }

    async fn serve_until_drained(&self, tenure: &Tenure) {
        let workers = [
            provision::serve(tenure).boxed_local(),
            reclaim::serve(tenure).boxed_local(),
            release::serve(tenure).boxed_local(),
        ];
        let deadline = async {
            self.stop.cancelled().await;
            info!("Taking no new work, and finishing what is under way");
            tenure.close();
            sleep(LONGEST_DRAIN).await;
        };
        tokio::select! {
            biased;
            () = deadline => warn!("Some calls are still running, and are left to the next sidecar"),
            () = finish_all(workers) => {}
        }
        _ = timeout(LONGEST_FLUSH, tenure.journal.flush(None)).await;
    }
}

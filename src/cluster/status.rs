//! The working replica's state, published on a Lease for `explain` to quote.
//!
//! Events need the very rights that may be gone, while the right to write Leases often survives.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::debug;

use super::api::Api;
use super::election::blank_lease;
use super::error::{ApiResult, ErrorKind};
use super::lease_names::{LeaseScope, ROLE_LABEL};
use crate::model::{Key, Lease};
use crate::runtime::health::Health;

const ANNOTATION: &str = "csi-provisioner/status";
/// Lets start-up settle, and keeps a flapping cause from becoming a stream of writes.
const SETTLE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    #[serde(flatten)]
    pub owner: LeaseScope,
    pub version: String,
    /// The host name, which is the pod's name unless it uses the host's network.
    pub host: String,
    /// The election Lease in the same namespace, and the identity with which it was held.
    pub election: Option<(String, String)>,
    /// `auto`, `required` or `off`.
    pub journal: String,
    /// Why `/readyz` fails.
    pub faults: Vec<String>,
    pub notes: Vec<String>,
}

impl Status {
    pub fn read(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(ANNOTATION)?).ok()
    }

    /// Writes on change only, and never returns.
    pub async fn publish(mut self, api: &Api, namespace: &str, health: &Health) {
        let key = Key::new(namespace, self.owner.status());
        loop {
            sleep(SETTLE).await;
            let changed = health.changed();
            (self.faults, self.notes) = (health.faults(), health.notes());
            match self.write(api, &key).await {
                Ok(()) => changed.await,
                Err(error) => {
                    debug!(%error, "The status could not be published");
                    match error.kind {
                        // The right to write Leases would come with a change in the health notes.
                        ErrorKind::Forbidden => changed.await,
                        _ => sleep(SETTLE * 5).await,
                    }
                }
            }
        }
    }

    async fn write(&self, api: &Api, key: &Key) -> ApiResult<()> {
        let mut lease = api.get::<Lease>(key).await?.unwrap_or_else(|| blank_lease(key));
        if Self::read(&lease).as_ref() == Some(self) {
            return Ok(());
        }
        let text = serde_json::to_string(self).unwrap_or_default();
        lease.metadata.labels.get_or_insert_default().insert(ROLE_LABEL.into(), "status".into());
        lease.metadata.annotations.get_or_insert_default().insert(ANNOTATION.into(), text);
        api.put_lease(&lease).await.map(drop)
    }
}

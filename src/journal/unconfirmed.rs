//! Volumes that may exist and cannot be asked for again, and the Lease of their own that lists them.
//!
//! One stays on its page until that Lease has it, so that no crash loses it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::packing::{pack, unpack};
use super::page::{FORMAT, FORMAT_KEY, MOST_BYTES, Record, Unusable, annotations_of};
use super::{Availability, Closing, IntentId, Journal};
use crate::cluster::election::blank_lease;
use crate::cluster::lease_names::{LeaseScope, ROLE_LABEL};
use crate::cluster::{Api, ApiError, ApiResult, ErrorKind};
use crate::model::{Key, Lease, Map, is_default};

const LIST_KEY: &str = "csi-provisioner/unconfirmed";
const MOST_VOLUMES: usize = 1000;
/// While any are listed, to notice those that an operator has forgotten.
const READ_PERIOD: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnconfirmedList {
    #[serde(flatten)]
    pub scope: LeaseScope,
    /// Oldest first.
    pub volumes: Vec<Unconfirmed>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Unconfirmed {
    /// The intent's.
    pub id: u32,
    /// When the intent was opened, in Unix seconds.
    pub opened: i64,
    pub volume: String,
    pub claim: Key,
    pub claim_uid: String,
    pub class: String,
    /// The segment that the request preferred.
    #[serde(skip_serializing_if = "is_default")]
    pub topology: Map,
    pub cause: String,
}

impl Unconfirmed {
    /// `None` unless the record is marked as unconfirmed.
    pub fn of(record: &Record) -> Option<Self> {
        let intent = &record.intent;
        let preferred = intent.placement.as_ref().and_then(|placement| placement.preferred());
        Some(Self {
            cause: record.status.unconfirmed.clone()?,
            id: record.id,
            opened: record.opened,
            volume: intent.volume.clone(),
            claim: intent.claim.clone(),
            claim_uid: intent.claim_uid.clone(),
            class: intent.class.clone(),
            topology: preferred.into_iter().flat_map(|segment| segment.iter().cloned()).collect(),
        })
    }
}

impl UnconfirmedList {
    pub fn read(lease: &Lease) -> Result<Self, Unusable> {
        let text = annotations_of(lease)?.get(LIST_KEY).ok_or(Unusable::Foreign)?;
        unpack(text).map_err(|error| Unusable::Corrupt(format!("{LIST_KEY}: {error}")))
    }

    /// Leaves all else on the Lease as it is.
    pub fn write_to(&self, lease: &mut Lease) {
        lease.metadata.labels.get_or_insert_default().insert(ROLE_LABEL.into(), "unconfirmed".into());
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.insert(FORMAT_KEY.into(), FORMAT.to_string());
        annotations.insert(LIST_KEY.into(), pack(self));
    }

    /// Adds those that are not yet listed. Returns the oldest, which have had to make room.
    pub fn add(&mut self, new: impl IntoIterator<Item = Unconfirmed>) -> Vec<Unconfirmed> {
        for volume in new {
            if !self.volumes.iter().any(|each| each.id == volume.id && each.claim_uid == volume.claim_uid) {
                self.volumes.push(volume);
            }
        }
        let mut dropped =
            Vec::from_iter(self.volumes.drain(..self.volumes.len().saturating_sub(MOST_VOLUMES)));
        while !self.volumes.is_empty() && pack(self).len() > MOST_BYTES {
            dropped.extend(self.volumes.drain(..self.volumes.len().div_ceil(20)));
        }
        dropped
    }
}

/// Moves unconfirmed volumes from the pages to their Lease. Never returns.
pub async fn move_to_lease(journal: &Journal, api: &Api, scope: LeaseScope, namespace: &str) {
    let key = Key::new(namespace, scope.unconfirmed());
    let on_pages = || journal.records(|record| record.status.unconfirmed.is_some());
    let (mut is_read, mut has_warned) = (false, false);
    loop {
        // Lets one write carry many.
        sleep(PAUSE).await;
        let mut records = on_pages();
        let is_due = !is_read || !records.is_empty() || journal.listed_unconfirmed.get() > 0;
        let outcome = match journal.availability() {
            Availability::InUse if is_due => Some(list(api, &key, &scope, &records).await),
            _ => None,
        };
        if let Some(Ok(listed)) = outcome {
            journal.listed_unconfirmed.set(listed);
            records.drain(..).for_each(|record| journal.close(&IntentId::of(&record), Closing::Final));
        }
        records.sort_by_key(|record| record.opened);
        for record in records.iter().rev().skip(MOST_VOLUMES) {
            warn_of_dropping(&record.intent.volume, &record.intent.claim);
            journal.close(&IntentId::of(record), Closing::Final);
        }
        match outcome {
            Some(Err(error)) if error.kind != ErrorKind::Conflict => {
                if !records.is_empty() && !std::mem::replace(&mut has_warned, true) {
                    warn!(lease = %key, %error, "Unconfirmed volumes stay on the journal's pages");
                }
                is_read |= error.kind != ErrorKind::Unavailable;
                sleep(READ_PERIOD).await;
            }
            Some(Err(_)) => {}
            Some(Ok(_)) | None => {
                is_read |= outcome.is_some();
                let is_news = || {
                    let pages = journal.pages.borrow();
                    let waiting =
                        pages.entries.iter_open().filter(|entry| entry.record.status.unconfirmed.is_some());
                    waiting.count() > records.len().min(MOST_VOLUMES)
                };
                _ = timeout(READ_PERIOD, journal.work.until(is_news)).await;
            }
        }
    }
}

/// Returns how many volumes the Lease lists now.
async fn list(api: &Api, key: &Key, scope: &LeaseScope, records: &[Record]) -> ApiResult<usize> {
    let (mut lease, mut list) = match api.get::<Lease>(key).await? {
        Some(lease) => {
            let list = UnconfirmedList::read(&lease)
                .map_err(|cause| ApiError::new(ErrorKind::Invalid, cause.to_string()))?;
            (lease, list)
        }
        None => (blank_lease(key), UnconfirmedList { scope: scope.clone(), volumes: Vec::new() }),
    };
    if !records.is_empty() {
        let dropped = list.add(records.iter().filter_map(Unconfirmed::of));
        list.write_to(&mut lease);
        api.put_lease(&lease).await?;
        dropped.iter().for_each(|dropped| warn_of_dropping(&dropped.volume, &dropped.claim));
    }
    Ok(list.volumes.len())
}

fn warn_of_dropping(volume: &str, claim: &Key) {
    warn!(volume, %claim, "An unconfirmed volume is no longer listed, to make room for newer ones; it may be orphaned");
}

//! Volumes that may exist and cannot be asked for again, and their form in a Lease of their own.

use serde::{Deserialize, Serialize};

use super::packing::{pack, unpack};
use super::page::{FORMAT, FORMAT_KEY, Record, Unusable, annotations_of};
use crate::cluster::lease_names::{LeaseScope, ROLE_LABEL};
use crate::model::{Key, Lease, Map, is_default};

const LIST_KEY: &str = "csi-provisioner/unconfirmed";
const MOST_VOLUMES: usize = 1000;
/// Kubernetes allows an object 256 KiB of annotations.
const MOST_BYTES: usize = 248 << 10;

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

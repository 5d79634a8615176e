//! What is kept of an object, and what is written to one. Pure.

use std::rc::Rc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};

use super::desired::CapacityKey;
use crate::model::csi;
use crate::model::quantity;
use crate::model::{Map, Quantity, StorageCapacity};

const DRIVER_NAME: &str = "csi.storage.k8s.io/drivername";
const MANAGED_BY: &str = "csi.storage.k8s.io/managed-by";
const MANAGER: &str = "external-provisioner";
const LONGEST_VALUE: usize = 63;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes {
    available: Option<i64>,
    largest_volume: Option<i64>,
}

impl From<csi::GetCapacityResponse> for Sizes {
    fn from(reply: csi::GetCapacityResponse) -> Self {
        Self { available: Some(reply.available_capacity), largest_volume: reply.maximum_volume_size }
    }
}

/// With its key, this is enough to write the object back whole.
#[derive(Clone, Debug)]
pub struct Published {
    pub name: Box<str>,
    pub uid: Box<str>,
    pub version: Box<str>,
    sizes: Sizes,
    /// The rest of the metadata, which is the same for nearly all objects.
    pub common: Rc<ObjectMeta>,
}

impl From<StorageCapacity> for Published {
    fn from(object: StorageCapacity) -> Self {
        let bytes = |size: Option<Quantity>| quantity::parse(&size?.text).ok();
        // The server keeps these through an update that lacks them.
        let mut common =
            ObjectMeta { creation_timestamp: None, managed_fields: None, self_link: None, ..object.metadata };
        Self {
            name: common.name.take().unwrap_or_default().into(),
            uid: common.uid.take().unwrap_or_default().into(),
            version: common.resource_version.take().unwrap_or_default().into(),
            sizes: Sizes {
                available: bytes(object.capacity),
                largest_volume: bytes(object.maximum_volume_size),
            },
            common: Rc::new(common),
        }
    }
}

/// What all of our objects have.
pub struct Template {
    pub labels: Map,
    pub owner: Option<OwnerReference>,
}

impl Template {
    /// The object to write, which has a name if it exists. `None` if it is right as it is.
    pub fn revise(
        &self,
        key: &CapacityKey,
        existing: Option<&Published>,
        sizes: Sizes,
    ) -> Option<StorageCapacity> {
        let mut metadata = match existing {
            Some(old) => ObjectMeta {
                name: Some(old.name.to_string()),
                uid: Some(old.uid.to_string()),
                resource_version: Some(old.version.to_string()),
                ..ObjectMeta::clone(&old.common)
            },
            None => ObjectMeta {
                generate_name: Some("csisc-".into()),
                labels: Some(self.labels.clone()),
                ..ObjectMeta::default()
            },
        };
        let is_owner_new = self.give_owner(&mut metadata);
        if !is_owner_new && existing.is_some_and(|old| old.sizes == sizes) {
            return None;
        }
        let spelled = |bytes| Quantity { text: quantity::format(bytes) };
        Some(StorageCapacity {
            metadata,
            storage_class_name: key.class.to_string(),
            node_topology: key.segment.as_ref().map(|segment| LabelSelector {
                match_labels: Some(segment.iter().cloned().collect()),
                match_expressions: None,
            }),
            capacity: sizes.available.map(spelled),
            maximum_volume_size: sizes.largest_volume.map(spelled),
        })
    }

    /// Says whether that changed anything. An earlier controller goes, since the API server allows only one.
    fn give_owner(&self, metadata: &mut ObjectMeta) -> bool {
        let Some(owner) = &self.owner else { return false };
        let owners = metadata.owner_references.get_or_insert_default();
        if owners.iter().any(|each| each.uid == owner.uid && each.controller == Some(true)) {
            return false;
        }
        owners.retain(|each| each.uid != owner.uid && each.controller != Some(true));
        owners.push(owner.clone());
        true
    }
}

/// The labels that make an object ours. They must equal the Go sidecar's, or neither adopts the other's objects.
pub fn labels(driver: &str, node: Option<&str>) -> Map {
    let manager = node.map_or_else(|| MANAGER.into(), manager_on);
    Map::from([(DRIVER_NAME.into(), driver.into()), (MANAGED_BY.into(), manager)])
}

/// The node's name stays whole for as long as anything of the manager's name fits before it.
pub fn manager_on(node: &str) -> String {
    let whole = format!("{MANAGER}-{node}");
    if whole.len() <= LONGEST_VALUE {
        return whole;
    }
    let tail = format!("-{:08x}-{node}", fnv1a(MANAGER));
    match MANAGER.get(..LONGEST_VALUE.saturating_sub(tail.len())) {
        Some("") | None => format!("{MANAGER}-{:08x}", fnv1a(&whole)),
        Some(head) => format!("{head}{tail}"),
    }
}

fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(2_166_136_261, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619))
}

//! From the driver's reply to a PV.

use super::affinity;
use super::in_tree::Plugin;
use super::intent::{Intent, claim_reference};
use crate::model::csi;
use crate::model::quantity;
use crate::model::{
    CsiSource, Map, Meta, Pv, Quantity, Reference, SecretReference, VolumeSource, VolumeSpec, names,
};

/// On a PV that the guard gave the policy Retain, so that the reason outlasts events and logs.
pub const RETAINED_BECAUSE: &str = "csi-provisioner/retained-because";

/// Who makes the PV.
pub struct Provisioner<'a> {
    pub driver: &'a str,
    /// For the `csiProvisionerIdentity` attribute.
    pub identity: &'a str,
}

/// An error means that the volume is of no use to the claim, and should be deleted.
pub fn build(
    intent: &Intent,
    reply: &csi::Volume,
    maker: &Provisioner,
    claim_version: &str,
) -> Result<Pv, String> {
    let bytes = if reply.capacity_bytes == 0 { intent.bytes } else { reply.capacity_bytes };
    if bytes < intent.bytes {
        return Err(format!("created volume capacity {bytes} less than requested capacity {}", intent.bytes));
    }
    if intent.content.is_some() && reply.content_source.is_none() {
        return Err(
            "volume content source missing: the driver did not confirm that it copied the data source".into(),
        );
    }
    let plugin = Plugin::for_driver(maker.driver).filter(|_| intent.in_tree);
    let spec = VolumeSpec {
        capacity: [("storage".into(), Quantity { text: quantity::format(bytes) })].into(),
        source: VolumeSource {
            csi: Some(Box::new(csi_source(intent, reply, maker))),
            ..VolumeSource::default()
        },
        access_modes: intent.access_modes.clone(),
        claim_ref: Some(claim_reference(&intent.claim, &intent.claim_uid, claim_version)),
        persistent_volume_reclaim_policy: intent.reclaim_policy.clone(),
        storage_class_name: intent.class.clone(),
        mount_options: intent.mount_options.clone(),
        volume_mode: Some(if intent.block { "Block" } else { "Filesystem" }.into()),
        node_affinity: affinity::from_reply(&reply.accessible_topology).filter(|_| intent.topology),
        volume_attributes_class_name: intent.attributes_class.clone(),
    };
    let metadata = Meta {
        name: intent.volume.clone(),
        annotations: annotations(intent, plugin.map_or(maker.driver, |plugin| plugin.in_tree_name())),
        finalizers: vec![names::VOLUME_FINALIZER.into()],
        ..Meta::default()
    };
    let volume = Pv { metadata, spec, ..Pv::default() };
    match plugin {
        Some(plugin) => plugin.to_in_tree(volume).map_err(|error| error.to_string()),
        None => Ok(volume),
    }
}

/// For a volume that may hold someone's data.
pub fn retained(mut volume: Pv) -> Pv {
    if volume.has_delete_policy() {
        let cause =
            "it was recovered from an intent that may have outlived an earlier PV, so it may hold data";
        volume.spec.persistent_volume_reclaim_policy = "Retain".into();
        volume.metadata.annotations.insert(RETAINED_BECAUSE.into(), cause.into());
    }
    volume
}

fn annotations(intent: &Intent, provisioner: &str) -> Map {
    let mut annotations = Map::from([(names::PROVISIONED_BY.into(), provisioner.into())]);
    let mut note = |name_key: &str, namespace_key: &str, secret: SecretReference| {
        annotations.extend([(name_key.into(), secret.name), (namespace_key.into(), secret.namespace)]);
    };
    // Written even when empty, which tells deletion not to ask the class.
    let deletion = intent.secrets.provisioner.clone().unwrap_or_default();
    note(names::DELETION_SECRET_NAME, names::DELETION_SECRET_NAMESPACE, deletion);
    if let Some(modify) = intent.secrets.controller_modify.clone() {
        note(names::MODIFY_SECRET_NAME, names::MODIFY_SECRET_NAMESPACE, modify);
    }
    annotations
}

fn csi_source(intent: &Intent, reply: &csi::Volume, maker: &Provisioner) -> CsiSource {
    let mut volume_attributes = reply.volume_context.clone();
    volume_attributes.entry(names::PROVISIONER_IDENTITY.into()).or_insert_with(|| maker.identity.into());
    let secrets = intent.secrets.clone();
    CsiSource {
        driver: maker.driver.into(),
        volume_handle: reply.volume_id.clone(),
        read_only: intent.read_only,
        fs_type: intent.fs_type.clone(),
        volume_attributes,
        controller_publish_secret_ref: secrets.controller_publish,
        node_stage_secret_ref: secrets.node_stage,
        node_publish_secret_ref: secrets.node_publish,
        controller_expand_secret_ref: secrets.controller_expand,
        node_expand_secret_ref: secrets.node_expand,
    }
}

pub fn volume_reference(volume: &Meta) -> Reference {
    Reference {
        kind: "PersistentVolume".into(),
        api_version: "v1".into(),
        name: volume.name.clone(),
        uid: volume.uid.clone(),
        resource_version: volume.resource_version.clone(),
        ..Reference::default()
    }
}

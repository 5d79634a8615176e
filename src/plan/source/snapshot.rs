//! The checks before a restore from a VolumeSnapshot.

use super::protection::is_readable;
use crate::model::quantity;
use crate::model::syntax;
use crate::model::{Claim, Snapshot, SnapshotContent, names};

const ALLOW_MODE_CHANGE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

/// The VolumeSnapshotContent to fetch next.
pub fn content_name<'a>(claim: &Claim, snapshot: &'a Snapshot) -> Result<&'a str, String> {
    let name = &snapshot.metadata.name;
    if !is_readable(&claim.metadata, &snapshot.metadata, names::SNAPSHOT_FINALIZER) {
        return Err(format!("snapshot {name} is being deleted; restore from another"));
    }
    let content = snapshot.status.bound_volume_snapshot_content_name.as_deref();
    content.filter(|content| !content.is_empty()).ok_or_else(|| {
        format!("snapshot {name} not bound to a VolumeSnapshotContent yet; see the snapshot's events")
    })
}

pub fn snapshot_handle(
    claim: &Claim,
    snapshot: &Snapshot,
    content: &SnapshotContent,
    driver: &str,
    prevent_mode_conversion: bool,
) -> Result<String, String> {
    let name = &snapshot.metadata.name;
    if !content.spec.volume_snapshot_ref.is_to(&snapshot.metadata) {
        return Err(format!(
            "snapshotcontent {} for snapshot {name} is bound to a different snapshot; see its spec.volumeSnapshotRef",
            content.metadata.name
        ));
    }
    if content.spec.driver != driver {
        return Err(format!(
            "snapshot {name} is not handled by CSI driver of StorageClass {}: use a class of the driver {:?}",
            claim.class_name(),
            content.spec.driver
        ));
    }
    if snapshot.status.ready_to_use != Some(true) {
        return Err(format!("snapshot {name} is not Ready; see the snapshot's status and events"));
    }
    let handle = content.status.snapshot_handle.clone().ok_or_else(|| {
        format!(
            "snapshot handle {name} is not available in the status of snapshotcontent {}",
            content.metadata.name
        )
    })?;
    check_size(claim, snapshot)?;
    if prevent_mode_conversion {
        check_mode(claim, content)?;
    }
    Ok(handle)
}

fn check_size(claim: &Claim, snapshot: &Snapshot) -> Result<(), String> {
    let Some(restore_size) = &snapshot.status.restore_size else { return Ok(()) };
    let name = &snapshot.metadata.name;
    let requested = claim
        .requested_storage()
        .map_or_else(|| Err("it requests no storage".into()), quantity::parse)
        .map_err(|cause| format!("error getting capacity for PVC {}: {cause}", claim.metadata.name))?;
    let needed = quantity::parse(&restore_size.text)
        .map_err(|cause| format!("restoreSize of snapshot {name}: {cause}"))?;
    if requested < needed {
        return Err(format!(
            "requested volume size {requested} is less than the size {needed} for the source snapshot {name}; \
             recreate the claim with at least {}",
            quantity::format(needed)
        ));
    }
    Ok(())
}

fn check_mode(claim: &Claim, content: &SnapshotContent) -> Result<(), String> {
    let modes = content.spec.source_volume_mode.as_ref().zip(claim.spec.volume_mode.as_ref());
    let Some((source_mode, _)) = modes.filter(|(source, wanted)| source != wanted) else { return Ok(()) };
    let cause = match content.metadata.annotation(ALLOW_MODE_CHANGE) {
        Some(text) => match syntax::boolean(text) {
            Some(true) => return Ok(()),
            Some(false) => format!("{ALLOW_MODE_CHANGE} is set to false"),
            None => format!("failed to convert {text:?} to a boolean in the annotation {ALLOW_MODE_CHANGE}"),
        },
        None => format!("{ALLOW_MODE_CHANGE} annotation is not present"),
    };
    Err(format!(
        "requested volume {} modifies the mode of the source volume but does not have permission to do so: {cause} \
         on snapshotcontent {}; set it to true, or recreate the claim with volumeMode {source_mode}",
        claim.metadata.key(),
        content.metadata.name
    ))
}

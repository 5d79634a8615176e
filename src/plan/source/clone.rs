//! The checks before one claim is cloned from another.

use super::protection::is_readable;
use crate::model::quantity;
use crate::model::{Claim, Pv, names};

/// The PV to fetch next.
pub fn source_volume_name<'a>(claim: &Claim, source: &'a Claim) -> Result<&'a str, String> {
    let name = &source.metadata.name;
    if source.status.phase != "Bound" {
        return Err(format!(
            "the PVC DataSource {name} must have a status of Bound, but is {:?}",
            source.status.phase
        ));
    }
    if !is_readable(&claim.metadata, &source.metadata, names::CLONE_FINALIZER) {
        return Err(format!("the PVC DataSource {name} is currently being deleted; clone another"));
    }
    for (role, each) in [("source", source), ("requested", claim)] {
        if each.spec.storage_class_name.is_none() {
            return Err(format!(
                "the {role} PVC ({}) storageclass cannot be empty: set its spec.storageClassName",
                each.metadata.name
            ));
        }
    }
    let (requested, needed) = (requested_bytes(claim)?, requested_bytes(source)?);
    if requested < needed {
        return Err(format!(
            "the new PVC's request of {} must be greater than or equal in size to that of the source {name}; \
             recreate the claim with at least {}",
            quantity::format(requested),
            quantity::format(needed)
        ));
    }
    if source.is_unbound() {
        return Err(format!("volume name is empty in source PVC {name}"));
    }
    Ok(&source.spec.volume_name)
}

/// `source_volume` is `None` if that PV does not exist.
pub fn clone_handle(
    claim: &Claim,
    source: &Claim,
    source_volume: Option<&Pv>,
    driver: &str,
) -> Result<String, String> {
    let invalid = |cause: &str| {
        format!("claim in dataSource not bound or invalid: its PV {} {cause}", source.spec.volume_name)
    };
    let volume = source_volume.ok_or_else(|| invalid("was not found"))?;
    let csi =
        volume.spec.source.csi.as_ref().ok_or_else(|| invalid("is not a CSI volume, so cannot be cloned"))?;
    if csi.driver != driver {
        return Err(invalid(&format!("belongs to the driver {:?}; use a class of that driver", csi.driver)));
    }
    if !volume.spec.claim_ref.as_ref().is_some_and(|reference| reference.is_to(&source.metadata)) {
        return Err(invalid("does not name it in spec.claimRef"));
    }
    if volume.status.phase != "Bound" {
        return Err(invalid(&format!("is {:?}, not Bound", volume.status.phase)));
    }
    let [source_mode, wanted_mode] = [&volume.spec.volume_mode, &claim.spec.volume_mode]
        .map(|mode| mode.as_deref().unwrap_or("Filesystem"));
    if source_mode != wanted_mode {
        return Err(format!(
            "the source PVC and destination PVCs must have the same volume mode for cloning: recreate the claim with \
             volumeMode {source_mode}, not {wanted_mode}"
        ));
    }
    Ok(csi.volume_handle.clone())
}

fn requested_bytes(claim: &Claim) -> Result<i64, String> {
    let bytes = claim.requested_storage().map_or(Ok(0), quantity::parse);
    bytes.map_err(|cause| format!("error getting capacity for PVC {}: {cause}", claim.metadata.name))
}

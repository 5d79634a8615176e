//! Portworx.

use super::class;
use super::identity::VolumeHandle;
use super::rules::{Rules, plain_disk};
use crate::model::Class;

const SECRET_USES: [&str; 6] =
    ["provisioner", "controller-publish", "node-stage", "node-publish", "controller-expand", "node-expand"];

pub const RULES: Rules = Rules {
    driver: "pxd.portworx.com",
    in_tree_name: "kubernetes.io/portworx-volume",
    has_source: |source| source.portworx_volume.is_some(),
    translate_class,
    set_source: |volume, csi| {
        volume.spec.source.portworx_volume = Some(plain_disk(csi));
        Ok(())
    },
    volume_id: |volume| Some(Ok(volume.spec.source.portworx_volume.as_ref()?.volume_id.clone())),
    csi_affinity: None,
    disk_of_id: VolumeHandle::named,
    disk_of_source: |volume| {
        Some(VolumeHandle::named(&volume.spec.source.portworx_volume.as_ref()?.volume_id))
    },
};

fn translate_class(class: &mut Class) -> Result<(), String> {
    for part in ["name", "namespace"] {
        let origin = format!("openstorage.io/auth-secret-{part}");
        let Some(value) = class::take(&mut class.parameters, &origin)? else { continue };
        for purpose in SECRET_USES {
            let key = format!("csi.storage.k8s.io/{purpose}-secret-{part}");
            class::imply(&mut class.parameters, &origin, &key, &value)?;
        }
    }
    Ok(())
}

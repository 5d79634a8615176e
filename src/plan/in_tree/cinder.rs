//! OpenStack Cinder.

use super::identity::VolumeHandle;
use super::rules::{Rules, plain_disk};
use super::{class, zones};

const ZONE_KEY: &str = "topology.cinder.csi.openstack.org/zone";

pub const RULES: Rules = Rules {
    driver: "cinder.csi.openstack.org",
    in_tree_name: "kubernetes.io/cinder",
    has_source: |source| source.cinder.is_some(),
    translate_class: |class| {
        class::rename_zone_keys(class, ZONE_KEY);
        class::reserve_fstype(class)
    },
    set_source: |volume, csi| {
        volume.spec.source.cinder = Some(plain_disk(csi));
        zones::publish_zones(volume, ZONE_KEY);
        Ok(())
    },
    volume_id: |volume| Some(Ok(volume.spec.source.cinder.as_ref()?.volume_id.clone())),
    csi_affinity: Some(|affinity, labels| zones::to_driver_zones(affinity, labels, ZONE_KEY)),
    disk_of_id: VolumeHandle::named,
    disk_of_source: |volume| Some(VolumeHandle::named(&volume.spec.source.cinder.as_ref()?.volume_id)),
};

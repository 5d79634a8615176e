//! Which disk an id or a PV stands for. An in-tree plugin and its driver spell the same disk differently.

use super::in_tree::Plugin;
pub use super::in_tree::VolumeHandle;
use crate::model::Pv;

impl VolumeHandle {
    pub fn of_id(driver: &str, id: &str) -> Self {
        Plugin::for_driver(driver).map_or_else(|| Self::named(id), |plugin| plugin.disk_of_id(id))
    }

    /// `None` unless the PV has this driver's CSI source, or the source of the plugin that it replaces.
    pub fn of_volume(driver: &str, volume: &Pv) -> Option<Self> {
        match &volume.spec.source.csi {
            Some(csi) => (csi.driver == driver).then(|| Self::of_id(driver, &csi.volume_handle)),
            None => Plugin::for_driver(driver)?.disk_of_source(volume),
        }
    }
}

//! What each plugin defines.

use super::identity::VolumeHandle;
use crate::model::{Class, CsiSource, Map, PlainDisk, Pv, SelectorTerm, VolumeSource};

/// The terms of a PV's affinity, if it has one.
pub type Affinity = Option<Vec<SelectorTerm>>;

pub struct Rules {
    pub driver: &'static str,
    pub in_tree_name: &'static str,
    pub has_source: fn(&VolumeSource) -> bool,
    pub translate_class: fn(&mut Class) -> Result<(), String>,
    /// Gives a new PV the in-tree source, labels and affinity that stand for this CSI source.
    pub set_source: fn(&mut Pv, CsiSource) -> Result<(), String>,
    /// `None` if the PV lacks this plugin's source.
    pub volume_id: fn(&Pv) -> Option<Result<String, String>>,
    /// Rewrites a PV's affinity to the driver's keys, given the PV's labels.
    pub csi_affinity: Option<fn(&mut Affinity, &Map)>,
    pub disk_of_id: fn(&str) -> VolumeHandle,
    /// Works even where `volume_id` fails, since a PV that cannot be deleted still holds data.
    pub disk_of_source: fn(&Pv) -> Option<VolumeHandle>,
}

pub fn plain_disk(csi: CsiSource) -> Box<PlainDisk> {
    Box::new(PlainDisk { volume_id: csi.volume_handle, fs_type: csi.fs_type, read_only: csi.read_only })
}

pub fn parse_partition(text: &str) -> Result<i32, String> {
    text.parse().map_err(|_| format!("the partition {text:?} in the volume context is not an integer"))
}

/// A non-empty value of the volume context, whose key may be in any case.
pub fn context_value(csi: &CsiSource, name: &str) -> Option<String> {
    let mut context = csi.volume_attributes.iter();
    context
        .find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_empty())
        .map(|(_, value)| value.clone())
}

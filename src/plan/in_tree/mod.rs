//! Serving the classes and PVs of the in-tree plugins that CSI drivers have replaced.

mod aws;
mod azure_disk;
mod azure_file;
mod cinder;
mod class;
mod gce;
mod identity;
mod portworx;
mod rules;
mod vsphere;
mod zones;

pub use self::identity::VolumeHandle;
use self::rules::Rules;
use crate::model::{Class, Pv, SelectorTerm, VolumeSource};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plugin {
    Gce,
    Aws,
    AzureDisk,
    AzureFile,
    Cinder,
    Vsphere,
    Portworx,
}

impl Plugin {
    const ALL: [Self; 7] =
        [Self::Gce, Self::Aws, Self::AzureDisk, Self::AzureFile, Self::Cinder, Self::Vsphere, Self::Portworx];

    pub fn for_driver(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|plugin| plugin.driver() == name)
    }

    pub fn for_in_tree_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|plugin| plugin.in_tree_name() == name)
    }

    pub fn of_source(source: &VolumeSource) -> Option<Self> {
        Self::ALL.into_iter().find(|plugin| (plugin.rules().has_source)(source))
    }

    pub fn driver(self) -> &'static str {
        self.rules().driver
    }

    pub fn in_tree_name(self) -> &'static str {
        self.rules().in_tree_name
    }

    /// The class as the driver understands it. Its `provisioner` stays the in-tree name.
    pub fn translate_class(self, class: &Class) -> Result<Class, String> {
        let mut class = class.clone();
        (self.rules().translate_class)(&mut class)
            .map_err(|cause| format!("failed to translate storage class {}: {cause}", class.metadata.name))?;
        Ok(class)
    }

    /// Replaces the CSI source of a new PV with this plugin's.
    pub fn to_in_tree(self, mut volume: Pv) -> Result<Pv, String> {
        let csi = volume.spec.source.csi.take().ok_or_else(|| "it has no CSI source".to_owned());
        csi.and_then(|csi| (self.rules().set_source)(&mut volume, *csi)).map_err(|cause| {
            format!("failed to translate the volume to a {} PV: {cause}", self.in_tree_name())
        })?;
        Ok(volume)
    }

    /// The id by which the driver deletes the volume behind an in-tree PV, or behind a CSI PV of its own.
    pub fn volume_id(self, volume: &Pv) -> Result<String, String> {
        let source = &volume.spec.source;
        let id = match source.csi.as_ref().filter(|csi| csi.driver == self.driver()) {
            Some(csi) => csi.volume_handle.clone(),
            None => (self.rules().volume_id)(volume).ok_or_else(|| self.foreign_source(source))??,
        };
        if id.is_empty() {
            return Err(format!("invalid CSI PV: its {} source names no volume", self.in_tree_name()));
        }
        Ok(id)
    }

    /// Says why `volume_id` may not address the right volume.
    pub fn deletion_warning(self, volume: &Pv) -> Option<String> {
        azure_file::lost_account(volume).filter(|_| self == Self::AzureFile)
    }

    /// The PV's affinity in the keys that the driver reports. `None` if it is not tied to any nodes.
    pub fn csi_affinity(self, volume: &Pv) -> Option<Vec<SelectorTerm>> {
        let mut terms = volume.affinity_terms().map(<[_]>::to_vec);
        if let Some(translate) =
            self.rules().csi_affinity.filter(|_| (self.rules().has_source)(&volume.spec.source))
        {
            translate(&mut terms, &volume.metadata.labels);
        }
        terms
    }

    pub(super) fn disk_of_id(self, id: &str) -> VolumeHandle {
        (self.rules().disk_of_id)(id)
    }

    pub(super) fn disk_of_source(self, volume: &Pv) -> Option<VolumeHandle> {
        (self.rules().disk_of_source)(volume)
    }

    fn foreign_source(self, source: &VolumeSource) -> String {
        let owner = Self::of_source(source).map_or("another plugin", Self::in_tree_name);
        format!(
            "invalid CSI PV: its annotations hand it to {}, but its source belongs to {owner}; correct the \
             annotations",
            self.driver()
        )
    }

    fn rules(self) -> &'static Rules {
        match self {
            Self::Gce => &gce::RULES,
            Self::Aws => &aws::RULES,
            Self::AzureDisk => &azure_disk::RULES,
            Self::AzureFile => &azure_file::RULES,
            Self::Cinder => &cinder::RULES,
            Self::Vsphere => &vsphere::RULES,
            Self::Portworx => &portworx::RULES,
        }
    }
}

//! What a new volume is filled from, and whether its claim may read that.

mod clone;
mod grant;
mod protection;
mod reference;
mod snapshot;

use serde::{Deserialize, Serialize};

pub use self::clone::{clone_handle, source_volume_name};
pub use self::grant::check_grants;
pub use self::protection::may_outlast;
pub use self::reference::foreign_namespace;
use self::reference::{CLAIM_KIND, Named, SNAPSHOT_KIND};
pub use self::snapshot::{content_name, snapshot_handle};
use crate::model::Capabilities;
use crate::model::{Claim, Key, Kind, names};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Snapshot(Key),
    Claim(Key),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Empty,
    From(Source),
    /// Another controller provisions this claim.
    Populator,
}

impl Source {
    pub fn key(&self) -> &Key {
        let (Self::Snapshot(key) | Self::Claim(key)) = self;
        key
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Snapshot(_) => Kind::Snapshot,
            Self::Claim(_) => Kind::Claim,
        }
    }

    /// The finalizer that keeps the source while a volume is filled from it.
    pub fn finalizer(&self) -> &'static str {
        match self {
            Self::Snapshot(_) => names::SNAPSHOT_FINALIZER,
            Self::Claim(_) => names::CLONE_FINALIZER,
        }
    }

    /// By group and kind together: a populator's resource may have either kind in a group of its own.
    fn of(named: &Named) -> Option<Self> {
        match (named.group, named.kind) {
            (names::SNAPSHOT_GROUP | "", SNAPSHOT_KIND) => Some(Self::Snapshot(named.key())),
            ("", CLAIM_KIND) => Some(Self::Claim(named.key())),
            _ => None,
        }
    }
}

/// The source that this claim keeps protected, whether or not it could be provisioned from it, and by whom.
pub fn used_by(claim: &Claim) -> Option<Source> {
    reference::all(claim).find_map(|named| Source::of(&named))
}

/// Grants are left to `check_grants`.
pub fn classify(claim: &Claim, cross_namespace_gate: bool, driver: &Capabilities) -> Result<Content, String> {
    let Some(named) = reference::all(claim).next() else { return Ok(Content::Empty) };
    if named.has_namespace && !cross_namespace_gate {
        return Err("dataSourceRef namespace specified but the CrossNamespaceVolumeDataSource feature is disabled: \
                    recreate the claim without that namespace, or turn that feature gate on in the provisioner"
            .into());
    }
    if named.name.is_empty() {
        return Err(format!(
            "the PVC source not found for PVC {}: its data source has no name",
            claim.metadata.name
        ));
    }
    let lacking = |what, capability| {
        Err(format!("CSI driver does not support {what}: controller {capability} capability is not reported"))
    };
    match Source::of(&named) {
        None => Ok(Content::Populator),
        Some(Source::Snapshot(_)) if named.group.is_empty() => Err(format!(
            "the PVC source does not belong to the right APIGroup: recreate the claim with apiGroup {} in its data \
             source",
            names::SNAPSHOT_GROUP
        )),
        Some(Source::Snapshot(_)) if !driver.snapshots => {
            lacking("snapshot restore", "CREATE_DELETE_SNAPSHOT")
        }
        Some(Source::Claim(_)) if !driver.clones => lacking("clone operations", "CLONE_VOLUME"),
        Some(source) => Ok(Content::From(source)),
    }
}

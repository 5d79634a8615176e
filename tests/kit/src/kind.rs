//! The kinds of object that tests touch, and where the API server keeps them.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
}

impl Kind {
    pub const fn namespaced(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural, namespaced: true }
    }

    pub const fn global(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { api_version, name, plural, namespaced: false }
    }

    /// The API group and its version. The core group is `""`.
    pub fn group_version(self) -> (&'static str, &'static str) {
        self.api_version.split_once('/').unwrap_or(("", self.api_version))
    }

    /// The collection's path. An empty namespace means all of them; cluster-scoped kinds ignore it.
    pub fn path(self, namespace: &str) -> String {
        let Self { api_version, plural, .. } = self;
        let root = if api_version == "v1" { "api" } else { "apis" };
        if self.namespaced && !namespace.is_empty() {
            format!("/{root}/{api_version}/namespaces/{namespace}/{plural}")
        } else {
            format!("/{root}/{api_version}/{plural}")
        }
    }

    pub fn path_of(self, namespace: &str, name: &str) -> String {
        format!("{}/{name}", self.path(namespace))
    }
}

const STORAGE: &str = "storage.k8s.io/v1";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io/v1";

pub const NAMESPACE: Kind = Kind::global("v1", "Namespace", "namespaces");
pub const NODE: Kind = Kind::global("v1", "Node", "nodes");
pub const POD: Kind = Kind::namespaced("v1", "Pod", "pods");
pub const SECRET: Kind = Kind::namespaced("v1", "Secret", "secrets");
pub const EVENT: Kind = Kind::namespaced("v1", "Event", "events");
pub const SERVICE_ACCOUNT: Kind = Kind::namespaced("v1", "ServiceAccount", "serviceaccounts");
pub const PV: Kind = Kind::global("v1", "PersistentVolume", "persistentvolumes");
pub const CLAIM: Kind = Kind::namespaced("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const REPLICA_SET: Kind = Kind::namespaced("apps/v1", "ReplicaSet", "replicasets");
pub const DEPLOYMENT: Kind = Kind::namespaced("apps/v1", "Deployment", "deployments");
pub const LEASE: Kind = Kind::namespaced("coordination.k8s.io/v1", "Lease", "leases");
pub const CLASS: Kind = Kind::global(STORAGE, "StorageClass", "storageclasses");
pub const CSI_NODE: Kind = Kind::global(STORAGE, "CSINode", "csinodes");
pub const CAPACITY: Kind = Kind::namespaced(STORAGE, "CSIStorageCapacity", "csistoragecapacities");
pub const ATTACHMENT: Kind = Kind::global(STORAGE, "VolumeAttachment", "volumeattachments");
pub const ATTRIBUTES_CLASS: Kind = Kind::global(STORAGE, "VolumeAttributesClass", "volumeattributesclasses");
pub const CLUSTER_ROLE: Kind = Kind::global(RBAC, "ClusterRole", "clusterroles");
pub const CLUSTER_ROLE_BINDING: Kind = Kind::global(RBAC, "ClusterRoleBinding", "clusterrolebindings");
pub const ROLE: Kind = Kind::namespaced(RBAC, "Role", "roles");
pub const ROLE_BINDING: Kind = Kind::namespaced(RBAC, "RoleBinding", "rolebindings");
pub const POLICY: Kind = Kind::global(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
pub const POLICY_BINDING: Kind =
    Kind::global(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");
pub const CRD: Kind =
    Kind::global("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
pub const SNAPSHOT: Kind = Kind::namespaced(SNAPSHOTS, "VolumeSnapshot", "volumesnapshots");
pub const SNAPSHOT_CONTENT: Kind = Kind::global(SNAPSHOTS, "VolumeSnapshotContent", "volumesnapshotcontents");
pub const REFERENCE_GRANT: Kind =
    Kind::namespaced("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");

use super::{fails, map};
use crate::plan::parameters::{for_driver, fstype};

#[test]
fn reserved_keys_are_stripped_and_deprecated_ones_stay() {
    let passed = "type=${pv.name};FSType=xfs;csiProvisionerSecretName=old";
    let mut parameters = map(&format!("{passed};csi.storage.k8s.io/fstype=xfs"));
    let uses = ["provisioner-", "controller-publish-", "node-stage-", "node-publish-", "controller-expand-"];
    for stem in uses.into_iter().chain(["node-expand-", "controller-modify-", ""]) {
        parameters.extend(map(&format!("csi.storage.k8s.io/{stem}secret-name=a")));
        parameters.extend(map(&format!("csi.storage.k8s.io/{stem}secret-namespace=a")));
    }
    assert_eq!(for_driver(&parameters), Ok(map(passed)));
}

#[test]
fn other_reserved_keys_are_refused() {
    for key in ["pvc/name", "pvc/namespace", "pv/name", "fsType", "snapshotter-secret-name", ""] {
        let key = format!("csi.storage.k8s.io/{key}");
        fails(for_driver(&map(&format!("{key}=a"))), &["found unknown parameter key", &key]);
    }
}

#[test]
fn fstype_comes_from_one_key_or_the_default() {
    for (parameters, expected) in
        [("", "ext4"), ("fstype=", "ext4"), ("FsTyPe=xfs", "xfs"), ("csi.storage.k8s.io/fstype=xfs", "xfs")]
    {
        assert_eq!(fstype(&map(parameters), "ext4").unwrap(), expected);
    }
    for parameters in ["fstype=xfs;fsType=xfs", "fstype=;csi.storage.k8s.io/fstype=xfs"] {
        fails(fstype(&map(parameters), ""), &["fstype specified in parameters with both"]);
    }
}

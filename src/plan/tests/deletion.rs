use std::rc::Rc;

use serde_json::json;

use super::{map, record, selector};
use crate::model::{Claim, Key, NodeAffinity, NodeSelector, Pv, Time, names};
use crate::plan::deletion::{NotReleased, check_released, has_same_disk, only_share_a_path, still_needed_by};
use crate::plan::handle::VolumeHandle;
use crate::plan::ownership::Ownership;

const DRIVER: &str = "driver.csi.test";

fn pv(name: &str, policy: &str, phase: &str, claim_uid: &str) -> Pv {
    record(json!({
        "metadata": {"name": name, "finalizers": [names::VOLUME_FINALIZER]},
        "spec": {
            "csi": {"driver": DRIVER, "volumeHandle": "disk"},
            "claimRef": {"namespace": "shop", "name": "data", "uid": claim_uid},
            "persistentVolumeReclaimPolicy": policy,
        },
        "status": {"phase": phase},
    }))
}

#[test]
fn released_holds_only_if_the_claim_is_gone_or_bound_to_another_pv() {
    let claim = |uid, bound_to| -> Claim {
        record(
            json!({"metadata": {"namespace": "shop", "name": "data", "uid": uid}, "spec": {"volumeName": bound_to}}),
        )
    };
    let (released, exists) =
        (pv("a", "Delete", "Released", "1"), Err(NotReleased::ClaimExists(Key::new("shop", "data"))));
    assert_eq!(check_released(&released, None), Ok(()));
    assert_eq!(check_released(&released, Some(&claim("2", "a"))), Ok(()));
    assert_eq!(check_released(&released, Some(&claim("1", "b"))), Ok(()));
    assert_eq!(check_released(&released, Some(&claim("1", "a"))), exists);
    assert_eq!(check_released(&released, Some(&claim("1", ""))), exists);
    assert_eq!(check_released(&pv("a", "Delete", "Released", ""), None), Err(NotReleased::NoUid));
}

#[test]
fn another_pv_needs_the_disk_unless_it_is_truly_released_under_delete() {
    let needs = |other: Pv, is_released| still_needed_by(&[Rc::new(other)], |_| is_released).is_some();
    assert!(!needs(pv("b", "Delete", "Released", "1"), true));
    assert!(needs(pv("b", "Delete", "Released", "1"), false));
    assert!(needs(pv("b", "Delete", "Bound", "1"), true));
    assert!(needs(pv("b", "Retain", "Released", "1"), true));

    let mut let_go = pv("b", "Delete", "Released", "1");
    (let_go.metadata.deletion_timestamp, let_go.metadata.finalizers) = (Some(Time::default()), Vec::new());
    assert!(needs(let_go.clone(), true));
    let others = [Rc::new(let_go), Rc::new(pv("c", "Retain", "Bound", "1"))];
    assert_eq!(still_needed_by(&others, |_| true), others.get(1));
}

#[test]
fn equal_ids_are_different_disks_only_on_another_node_of_a_node_deployment() {
    let (handles, mut other) = ([VolumeHandle::of_id(DRIVER, "disk")], pv("b", "Retain", "Bound", "1"));
    let on_node = |name: &str| Ownership::new(DRIVER, Some(name), Some(&map(&format!("node={name}"))));
    assert!(has_same_disk(&on_node("a"), &handles, &other));
    let required = Some(NodeSelector { node_selector_terms: selector(&["node In b"]) });
    other.spec.node_affinity = Some(NodeAffinity { required });
    assert!(!has_same_disk(&on_node("a"), &handles, &other));
    assert!(has_same_disk(&on_node("b"), &handles, &other));
    assert!(has_same_disk(&Ownership::new(DRIVER, None, None), &handles, &other));
}

#[test]
fn a_vsphere_path_is_shared_unless_the_driver_made_both_pvs_under_delete() {
    let made = |name: &str, policy| {
        let mut pv = pv(name, policy, "Bound", "1234abcd");
        pv.metadata.annotations.insert(names::PROVISIONED_BY.into(), "kubernetes.io/vsphere-volume".into());
        pv.spec.source = record(json!({"vsphereVolume": {"volumePath": "[ds] a.vmdk"}}));
        pv
    };
    let ours = made("pvc-1234abcd", "Delete");
    assert!(only_share_a_path(&ours, &made("other-1234abcd", "Delete")));
    assert!(!only_share_a_path(&ours, &made("other-1234abcd", "Retain")));
    assert!(!only_share_a_path(&ours, &made("import", "Delete")));
    let csi = Pv { spec: pv("", "Delete", "", "1234abcd").spec, ..ours };
    assert!(!only_share_a_path(&csi, &csi));
}

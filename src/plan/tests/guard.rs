use std::rc::Rc;

use serde_json::json;

use super::record;
use crate::model::{Pv, names};
use crate::plan::guard::still_used_by;

const DRIVER: &str = "driver.csi.test";

/// Each stands for the same disk.
fn volume(name: &str, claim_uid: &str, phase: &str) -> Pv {
    record(json!({
        "metadata": {"name": name, "annotations": {names::PROVISIONED_BY: DRIVER}},
        "spec": {
            "csi": {"driver": DRIVER, "volumeHandle": "disk"},
            "claimRef": {"uid": claim_uid},
            "persistentVolumeReclaimPolicy": "Delete",
        },
        "status": {"phase": phase},
    }))
}

#[test]
fn a_copied_pv_keeps_its_disk_even_if_its_name_ends_as_its_claims_uid_begins() {
    let doomed = volume("pvc-99999999-9999", "99999999-9999", "Released");
    for (name, keeps) in
        [("pvc-1234abcd-5678", false), ("pvc-1234abcd56", false), ("copy-1", true), ("copy", true)]
    {
        let others = [Rc::new(volume(name, "1234abcd-5678", "Bound"))];
        assert_eq!(still_used_by(DRIVER, &doomed, &others).is_some(), keeps, "{name}");
    }
}

//! The main job: a claim gets a volume, and the volume goes with the claim.

use testkit::kind::{ATTACHMENT, CLAIM, PV};
use testkit::{Call, Capability, Code, Fault, Json, holds_for, json, seconds, wait};

use crate::world;

#[test]
fn a_claim_gets_a_volume_that_goes_with_it() {
    let world = world();
    world.class().parameter("type", "ssd").parameter("csi.storage.k8s.io/fstype", "xfs").create();
    world.start(&[]);
    let claim = world.claim("data").size("3Gi").create();

    let pv = world.bound("data");
    let request = &world.driver.creates()[0];
    assert_eq!(request.name, format!("pvc-{}", claim.uid()));
    assert_eq!(request.capacity_range.unwrap().required_bytes, 3 << 30);
    assert_eq!(json!(request.parameters), json!({"type": "ssd"}));
    assert_eq!(pv.name(), request.name);
    assert_eq!(pv["spec"]["capacity"]["storage"], "3Gi");
    assert_eq!(pv["spec"]["csi"]["fsType"], "xfs");
    assert_eq!(pv["spec"]["csi"]["volumeHandle"], world.driver.disks()[0].id);
    assert_eq!(pv.annotation("pv.kubernetes.io/provisioned-by"), Some(&*world.driver.name()));
    world.event("data", "ProvisioningSucceeded");

    world.delete(CLAIM, "data");
    world.nothing_left();
}

#[test]
fn a_retained_volume_outlives_its_claim_and_its_pv() {
    let world = world();
    world.class().retain().create();
    world.start(&[]);
    world.claim("data").create();
    let pv = world.bound("data");

    world.remove(CLAIM, "data");
    wait("the PV to be released", || world.get(PV, pv.name()).unwrap().phase() == "Released");
    world.remove(PV, pv.name());
    holds_for(seconds(2), "no volume is deleted", || world.driver.deletes().is_empty());
    assert_eq!(world.driver.disk_count(), 1);
}

#[test]
fn the_volume_is_made_in_the_selected_nodes_zone() {
    let world = world();
    world.node("1", "a");
    let node = world.node("2", "b");
    world.class().late_binding().create();
    world.start(&[]);
    world.claim("data").on_node(&node).create();

    let pv = world.bound("data");
    assert_eq!(world.driver.disks()[0].zone, "b");
    let in_zone = json!({"key": world.zone_key, "operator": "In", "values": ["b"]});
    assert_eq!(
        pv["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"],
        json!([{"matchExpressions": [in_zone]}])
    );
}

#[test]
fn secrets_reach_the_driver_and_not_the_log() {
    let world = world();
    world.secret("data-login", &[("password", "correct-horse")]);
    world
        .class()
        .parameter("csi.storage.k8s.io/provisioner-secret-name", "${pvc.name}-login")
        .parameter("csi.storage.k8s.io/provisioner-secret-namespace", "${pvc.namespace}")
        .create();
    let sidecar = world.start(&["-v=5"]);
    world.claim("data").create();
    world.bound("data");
    world.delete(CLAIM, "data");
    world.nothing_left();

    assert_eq!(world.driver.creates()[0].secrets["password"], "correct-horse");
    assert_eq!(world.driver.deletes()[0].secrets["password"], "correct-horse");
    assert!(!sidecar.log().contains("correct-horse"));
}

#[test]
fn an_uncertain_answer_is_followed_by_the_same_request() {
    let world = world();
    world.class().create();
    world.driver.inject_times(2, Call::Create, Fault::MakeThenFail(Code::Unavailable));
    world.start(&["--retry-interval-start=100ms"]);
    world.claim("data").create();

    world.bound("data");
    world.warned("data", "injected fault");
    let requests = world.driver.creates();
    assert!(requests.len() >= 3 && requests.iter().all(|request| *request == requests[0]), "{requests:#?}");
    assert_eq!(world.driver.disks_made(), 1);
}

#[test]
fn a_volume_that_is_too_small_is_deleted_and_made_again() {
    let world = world();
    world.class().create();
    world.driver.inject_times(1, Call::Create, Fault::ShortSize);
    world.start(&["--retry-interval-start=100ms"]);
    world.claim("data").create();

    assert_eq!(world.bound("data")["spec"]["capacity"]["storage"], "1Gi");
    assert_eq!((world.driver.disks_made(), world.driver.disk_count()), (2, 1));
}

#[test]
fn deletion_waits_for_detachment() {
    let world = world();
    world.driver.enable(Capability::PublishUnpublishVolume);
    world.class().create();
    world.start(&[]);
    world.claim("data").create();
    let pv = world.bound("data");
    let attachment = world.attach(pv.name());

    world.remove(CLAIM, "data");
    wait("the PV to be released", || world.get(PV, pv.name()).unwrap().phase() == "Released");
    holds_for(seconds(2), "no volume is deleted", || world.driver.deletes().is_empty());
    world.delete(ATTACHMENT, &attachment);
    world.nothing_left();
}

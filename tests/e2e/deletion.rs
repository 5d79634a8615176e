//! When a volume is deleted, and when it must not be.

use testkit::kind::{ATTACHMENT, CLAIM, PV};
use testkit::{Call, Capability, Code, Fault, Json, holds_for, json, seconds, wait};

use crate::staging::{FAST_RETRIES, VOLUME_FINALIZER, bound_volume};
use crate::world;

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

#[test]
fn a_pv_that_is_deleted_before_its_claim_still_takes_its_volume() {
    let world = world();
    world.class().create();
    world.start(&[]);
    let pv = bound_volume(&world, "data");

    world.delete(PV, &pv);
    holds_for(seconds(1), "the bound volume is kept", || world.driver.deletes().is_empty());
    world.delete(CLAIM, "data");
    world.nothing_left();
}

#[test]
fn the_finalizer_follows_the_reclaim_policy() {
    let world = world();
    world.class().create();
    world.start(&[]);
    let pv = bound_volume(&world, "data");

    for (policy, is_protected) in [("Retain", false), ("Delete", true)] {
        world.patch(PV, &pv, json!({"spec": {"persistentVolumeReclaimPolicy": policy}}));
        wait(&format!("the finalizers to fit {policy}"), || {
            world.get(PV, &pv).unwrap().finalizers().contains(&VOLUME_FINALIZER) == is_protected
        });
    }
}

#[test]
fn a_failed_deletion_is_reported_and_keeps_the_pv_until_it_succeeds() {
    let world = world();
    world.class().create();
    world.driver.inject(Call::Delete, Fault::Fail(Code::Internal));
    world.start(FAST_RETRIES);
    let pv = bound_volume(&world, "data");

    world.delete(CLAIM, "data");
    world.warned(&pv, "injected fault");
    assert!(world.get(PV, &pv).is_some());
    world.driver.heal();
    world.nothing_left();
}

#[test]
fn a_disk_that_another_pv_stands_for_is_kept() {
    let world = world();
    world.class().create();
    let sidecar = world.start(&[]);
    let pv = bound_volume(&world, "data");
    sidecar.kill();
    let mut spec = world.get(PV, &pv).unwrap()["spec"].take();
    spec.merge(json!({"claimRef": null, "persistentVolumeReclaimPolicy": "Retain"}));
    world.create(PV, &format!("{}-twin", world.name), json!({"spec": spec}));

    world.delete(CLAIM, "data");
    world.start(&[]);
    world.gone(PV, &pv);
    assert!(world.driver.deletes().is_empty());
}

#[test]
fn correcting_a_pvs_secret_has_its_deletion_tried_again() {
    let world = world();
    world.class().create();
    world.secret("login", &[("password", "p")]);
    world.start(&["--retry-interval-start=5m"]);
    let volume = bound_volume(&world, "data");
    world.driver.inject_times(1, Call::Delete, Fault::Fail(Code::Unauthenticated));
    world.remove(CLAIM, "data");
    world.warned(&volume, "Unauthenticated");

    let key = "volume.kubernetes.io/provisioner-deletion-secret";
    let annotations = json!({format!("{key}-name"): "login", format!("{key}-namespace"): world.name});
    world.patch(PV, &volume, json!({"metadata": {"annotations": annotations}}));
    world.nothing_left();
}

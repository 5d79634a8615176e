//! A volume that comes back for a claim that no longer wants it is kept, and deleted only with proof.

use testkit::csi::CreateVolumeResponse;
use testkit::kind::{CLAIM, CLASS, LEASE, PV};
use testkit::{Call, Cluster, ClusterOptions, Code, Fault, Json, Sidecar, Value, World};
use testkit::{PATIENCE, holds_for, json, seconds, wait};

use crate::staging::{FAST_RETRIES, INTENTS, KEPT, NO_TIMEOUT, VOLUME_FINALIZER};
use crate::staging::{abandoned_disk, abandoned_under, assert_is_kept, await_metric, await_no_intent};
use crate::staging::{bound_volume, stays_kept, stored_intents};
use crate::staging::{handle, in_mid_call, kept_pvs, reclaim_policy, retain_and_remove, set_policy};
use crate::{binary, world};

const METADATA: &[&str] = &["--extra-create-metadata"];
const REPLAYS: &str = "csi_provisioner_replayed_watches_total";

fn world_with_class() -> World {
    let world = world();
    world.class().create();
    world
}

/// The disk is gone, and it was for a promoted PV that it went.
#[track_caller]
fn assert_promoted(world: &World, sidecar: &Sidecar) {
    world.nothing_left();
    await_metric(sidecar, "csi_provisioner_promoted_volumes_total", &[], 1.0);
    assert_eq!(sidecar.metric("csi_provisioner_recovered_as_retain_total", &[]), Some(0.0));
    await_metric(sidecar, "csi_provisioner_intents", &[], 0.0);
}

/// Returns once the sidecar watches, so that it sees the next claim being made.
fn watching(world: &World, flags: &[&str]) -> Sidecar {
    let sidecar = world.start(flags);
    bound_volume(world, "witness");
    world.delete(CLAIM, "witness");
    world.nothing_left();
    sidecar
}

/// Leaves a sidecar that has saved a kept PV and is refused its promotion.
fn before_promotion(world: &World) -> (Sidecar, String) {
    world.refuse_updates("request.resource.resource == 'persistentvolumes'");
    let volume = abandoned_disk(world);
    let sidecar = world.start(FAST_RETRIES);
    wait("the kept PV to be released", || world.get(PV, &volume).is_some_and(|pv| pv.phase() == "Released"));
    (sidecar, volume)
}

#[test]
fn a_volume_is_kept_first_and_promoted_in_one_write() {
    let world = world_with_class();
    let mut changes = world.api().watch(PV, "");
    let (sidecar, volume) = in_mid_call(&world, &[]);
    let uid = world.get(CLAIM, "data").unwrap().uid().to_owned();
    world.remove(CLAIM, "data");
    sidecar.answers("/readyz", 200);
    // A first, quick answer is matched with the cache, which may still hold the claim.
    world.driver.restart();
    world.driver.heal();
    assert_promoted(&world, &sidecar);

    let mut states =
        std::iter::from_fn(|| changes.next(PATIENCE)).map(|(_, pv)| pv).filter(|pv| pv.name() == volume);
    let first = states.next().unwrap();
    assert_is_kept(&first);
    assert_eq!(first["spec"]["claimRef"]["name"], "data");
    let promoted =
        states.find(|pv| pv["spec"] != first["spec"] || pv["metadata"]["labels"][KEPT].is_null()).unwrap();
    assert_eq!((reclaim_policy(&promoted), promoted["spec"]["claimRef"]["uid"].text()), ("Delete", &*uid));
    assert!(
        promoted["metadata"]["labels"][KEPT].is_null() && promoted.finalizers().contains(&VOLUME_FINALIZER)
    );
    assert_eq!(promoted.annotation("csi-provisioner/retained-because"), None);
}

#[test]
fn a_restarted_sidecar_gets_its_proof_from_a_replay() {
    let world = world_with_class();
    let sidecar = watching(&world, &[NO_TIMEOUT]);
    world.driver.inject(Call::Create, Fault::MakeThenHang);
    world.claim("data").create();
    wait("the disk", || world.driver.disk_count() == 1);
    sidecar.kill();
    world.remove(CLAIM, "data");
    world.driver.heal();

    let sidecar = world.start(&[]);
    assert_promoted(&world, &sidecar);
    assert!(sidecar.metric(REPLAYS, &[]) > Some(0.0));
}

#[test]
fn a_claim_that_is_older_than_every_sidecar_has_proof_too() {
    let world = world_with_class();
    world.claim("data").handed_over().create();
    world.driver.inject(Call::Create, Fault::MakeThenHang);
    let sidecar = world.start(&[NO_TIMEOUT]);
    wait("the disk", || world.driver.disk_count() == 1);
    sidecar.kill();
    world.remove(CLAIM, "data");
    world.driver.heal();

    assert_promoted(&world, &world.start(&[]));
}

#[test]
fn without_a_journal_the_running_watches_give_proof() {
    let world = world_with_class();
    let sidecar = watching(&world, &[FAST_RETRIES, &["--journal=off"]].concat());
    world.driver.inject(Call::Create, Fault::MakeThenFail(Code::Unavailable));
    world.claim("data").create();
    world.warned("data", "injected fault");
    world.remove(CLAIM, "data");
    world.driver.heal();

    assert_promoted(&world, &sidecar);
    assert_eq!(sidecar.metric(REPLAYS, &[]), Some(0.0));
}

#[test]
fn proof_outlasts_a_cut_in_the_running_watches() {
    let world = world_with_class();
    let relay = world.relay();
    let (sidecar, _) = in_mid_call(&world, FAST_RETRIES);
    relay.down();
    sidecar.answers("/readyz", 503);
    world.remove(CLAIM, "data");
    world.driver.heal();
    relay.up();
    world.nothing_left();
}

#[test]
fn without_the_right_to_patch_a_proven_volume_is_deleted_directly() {
    let world = world_with_class();
    world.revoke(PV, "patch");
    abandoned_disk(&world);

    world.start(&[]);
    world.nothing_left();
    await_no_intent(&world);
    assert_eq!(world.driver.deletes().len(), 1);
}

#[test]
fn a_kill_before_promotion_leaves_the_pv_kept_and_the_next_sidecar_goes_on() {
    let world = world_with_class();
    let (sidecar, volume) = before_promotion(&world);
    sidecar.kill();
    assert_is_kept(&world.get(PV, &volume).unwrap());
    assert_eq!(stored_intents(&world).len(), 1);

    world.admit_updates();
    assert_promoted(&world, &world.start(&[]));
}

#[test]
fn a_class_that_now_retains_gives_an_ordinary_retained_pv() {
    let world = world_with_class();
    let volume = abandoned_disk(&world);
    world.remove(CLASS, &world.name);
    world.class().retain().create();

    world.start(&[]);
    await_no_intent(&world);
    assert_eq!(reclaim_policy(&world.get(PV, &volume).unwrap()), "Retain");
    assert!(kept_pvs(&world).is_empty() && world.driver.deletes().is_empty());
}

#[test]
fn a_pv_by_hand_that_came_and_went_unseen_may_have_been_any_disk() {
    let world = world_with_class();
    abandoned_disk(&world);
    world.pv(&world.name, "another spelling").create();
    world.remove(PV, &world.name);

    let sidecar = world.start(&[]);
    let pv = stays_kept(&world);
    let cause = pv.annotation("csi-provisioner/retained-because").unwrap();
    assert!(cause.contains("by hand"), "{cause}");
    await_metric(&sidecar, "csi_provisioner_kept_volumes", &[("reason", "recovered")], 1.0);
}

#[test]
fn an_earlier_pv_by_hand_or_one_of_another_driver_takes_no_proof_away() {
    let world = world_with_class();
    world.pv(&format!("{}-earlier", world.name), "another disk").create();
    abandoned_disk(&world);
    let foreign = json!({"csi": {"driver": "other.csi.test"}});
    world.pv(&world.name, &world.driver.disks()[0].id).spec(foreign).create();

    world.start(&[]);
    wait("the disk to be deleted", || world.driver.disk_count() == 0);
}

/// The PV is another driver's, so only the binding stands against the deletion.
#[test]
fn a_claim_that_was_ever_bound_gives_no_proof() {
    let world = world_with_class();
    in_mid_call(&world, &[]).0.kill();
    let claim = world.get(CLAIM, "data").unwrap();
    world
        .pv(&world.name, "share")
        .spec(json!({"csi": {"driver": "other.csi.test"}}))
        .for_claim(&claim)
        .create();
    retain_and_remove(&world);
    world.driver.heal();

    world.start(&[]);
    stays_kept(&world);
}

#[test]
fn an_id_or_a_context_with_the_claims_name_may_be_a_shared_folder() {
    let in_context = |reply: &mut CreateVolumeResponse| {
        reply.volume.as_mut().unwrap().volume_context.insert("subdir".into(), "exports/data".into());
    };
    for in_id in [true, false] {
        let world = world_with_class();
        if in_id {
            world.driver.configure(|driver| driver.volume_id = |_, name| format!("server#data#{name}"));
        }
        abandoned_under(&world, METADATA);
        if !in_id {
            world.driver.inject(Call::Create, Fault::EditReply(in_context));
        }
        world.start(METADATA);
        stays_kept(&world);
    }
}

#[test]
fn a_name_that_is_only_echoed_or_part_of_a_word_takes_no_proof_away() {
    let world = world_with_class();
    world.driver.configure(|driver| driver.volume_id = |_, name| format!("database/{name}"));
    abandoned_under(&world, METADATA);
    let echo = |reply: &mut CreateVolumeResponse| {
        let context = &mut reply.volume.as_mut().unwrap().volume_context;
        context.insert("csi.storage.k8s.io/pvc/name".into(), "data".into());
    };
    world.driver.inject(Call::Create, Fault::EditReply(echo));

    assert_promoted(&world, &world.start(METADATA));
}

#[test]
fn a_reused_name_counts_only_if_the_driver_was_told_the_name() {
    for flags in [METADATA, &[]] {
        let world = world_with_class();
        abandoned_under(&world, flags);
        world.claim("data").class("elsewhere").create();
        world.remove(CLAIM, "data");

        // What counts is the request that was sent, not today's flags.
        let sidecar = world.start(&[]);
        if flags.is_empty() { assert_promoted(&world, &sidecar) } else { drop(stays_kept(&world)) }
    }
}

#[test]
fn a_name_needs_sixteen_digits_of_the_uid() {
    for digits in [15, 16] {
        let world = world_with_class();
        let flag = format!("--volume-name-uuid-length={digits}");
        abandoned_under(&world, &[&flag]);
        let sidecar = world.start(&[&flag]);
        if digits == 16 { assert_promoted(&world, &sidecar) } else { drop(stays_kept(&world)) }
    }
}

#[test]
fn a_volume_kept_on_request_binds_to_nothing_and_goes_when_its_policy_says_so() {
    let world = world_with_class();
    let volume = abandoned_disk(&world);
    let sidecar = world.start(&["--recovered-volumes=retain"]);
    let pv = stays_kept(&world);
    await_metric(&sidecar, "csi_provisioner_recovered_as_retain_total", &[], 1.0);

    world.claim("data").create();
    assert_ne!(world.bound("data").name(), volume);
    set_policy(&world, &volume, "Delete");
    world.gone(PV, &volume);
    assert_eq!(Vec::from_iter(world.driver.deletes().iter().map(|call| &call.volume_id)), [handle(&pv)]);
    await_metric(&sidecar, "csi_provisioner_kept_volumes", &[], 0.0);
}

#[test]
fn a_kept_pv_stays_if_it_is_edited_or_was_ever_free_to_be_bound() {
    for is_undone in [false, true] {
        let world = world_with_class();
        let (sidecar, volume) = before_promotion(&world);
        sidecar.kill();
        if is_undone {
            let claim = world.get(PV, &volume).unwrap()["spec"]["claimRef"].take();
            world.patch(PV, &volume, json!({"spec": {"claimRef": null}}));
            world.patch(PV, &volume, json!({"spec": {"claimRef": claim}}));
        } else {
            world.patch(PV, &volume, json!({"metadata": {"annotations": {"note": "looking into this"}}}));
        }

        world.admit_updates();
        world.start(&[]);
        stays_kept(&world);
    }
}

#[test]
fn a_kept_pv_that_is_claimed_between_two_tries_at_promotion_stays() {
    let world = world_with_class();
    let (_sidecar, volume) = before_promotion(&world);
    world.claim("rescue").spec(json!({"volumeName": volume})).create();
    world.patch(PV, &volume, json!({"spec": {"claimRef": null}}));
    world.bound("rescue");
    world.remove(CLAIM, "rescue");

    world.admit_updates();
    await_no_intent(&world);
    assert_eq!(reclaim_policy(&world.get(PV, &volume).unwrap()), "Retain");
    assert_eq!(world.driver.deletes(), []);
}

#[test]
fn lost_history_costs_the_proof_of_older_claims_only() {
    let world = World::on(Cluster::start(ClusterOptions::bare()), binary());
    world.class().create();
    abandoned_disk(&world);
    world.cluster.restart_api_server();
    let sidecar = world.start(FAST_RETRIES);
    stays_kept(&world);

    world.driver.inject(Call::Create, Fault::MakeThenFail(Code::Unavailable));
    let later = format!("pvc-{}", world.claim("later").handed_over().create().uid());
    world.warned("later", "injected fault");
    sidecar.kill();
    world.remove(CLAIM, "later");
    world.driver.heal();
    world.start(&[]);
    wait("a promotion", || world.get(PV, &later).is_some_and(|pv| reclaim_policy(&pv) == "Delete"));
    assert_eq!(kept_pvs(&world).len(), 1);
}

/// A writer of Leases asks again for a disk that was in use, and points at a history in which nothing used it.
#[test]
fn a_forged_intent_cannot_delete_a_disk_that_was_in_use() {
    for blames_decoy in [false, true] {
        let world = world_with_class();
        let (sidecar, _) = in_mid_call(&world, &[]);
        let mut intent = stored_intents(&world).remove(0);
        world.driver.heal();
        retain_and_remove(&world);
        await_no_intent(&world);
        sidecar.kill();

        let page = world.journal_pages().remove(0);
        let mark = world.patch(LEASE, page.name(), json!({"metadata": {"labels": {"forged": "soon"}}}));
        let version = &mark["metadata"]["resourceVersion"];
        assert!(!intent["since"].is_null(), "{intent}");
        intent["since"] =
            if intent["since"].is_string() { version.clone() } else { version.text().parse().unwrap() };
        let decoy = world.claim("data").class("elsewhere").create();
        world.remove(CLAIM, "data");
        if blames_decoy {
            intent["claimUid"] = decoy.uid().into();
        }
        world.patch(
            LEASE,
            page.name(),
            json!({"metadata": {"annotations": {INTENTS: json!([intent]).to_string()}}}),
        );

        world.start(&[]);
        stays_kept(&world);
    }
}

#[test]
fn a_kept_pv_whose_name_is_taken_gets_a_suffix() {
    let world = world_with_class();
    let volume = abandoned_disk(&world);
    let other = world.pv(&volume, "another disk").create();

    world.start(&[]);
    assert_has_suffix(&stays_kept(&world), &volume);
    assert_eq!(world.get(PV, &volume).unwrap()["spec"], other["spec"]);
}

#[track_caller]
fn assert_has_suffix(pv: &Value, volume: &str) {
    let suffix = pv.name().strip_prefix(&format!("{volume}-kept-"));
    assert!(
        suffix.is_some_and(|hex| hex.len() == 8 && u32::from_str_radix(hex, 16).is_ok()),
        "{}",
        pv.name()
    );
}

#[test]
fn a_disk_that_has_a_pv_gets_no_second() {
    let world = world_with_class();
    abandoned_disk(&world);
    world.pv(&world.name, &world.driver.disks()[0].id).create();

    world.start(&[]);
    await_no_intent(&world);
    assert_eq!((world.pvs().len(), world.driver.deletes().len()), (1, 0));
}

#[test]
fn a_rejected_volume_that_may_have_been_imported_is_kept_out_of_its_claims_way() {
    let world = world_with_class();
    let (sidecar, volume) = in_mid_call(&world, &[]);
    sidecar.kill();
    world.pv(&world.name, "another spelling").create();
    world.driver.heal();
    let shrink = |reply: &mut CreateVolumeResponse| reply.volume.as_mut().unwrap().capacity_bytes = 1 << 20;
    world.driver.inject(Call::Create, Fault::EditReply(shrink));

    world.start(FAST_RETRIES);
    let pv = wait("a kept PV", || kept_pvs(&world).pop());
    assert_is_kept(&pv);
    assert_has_suffix(&pv, &volume);
    world.warned("data", "less than requested");
    holds_for(seconds(2), "the disk stays, with one PV", || {
        world.driver.deletes().is_empty() && kept_pvs(&world).len() == 1
    });
    assert_eq!(world.get(CLAIM, "data").unwrap().phase(), "Pending");
}

#[test]
fn after_a_restart_a_rejected_volume_is_deleted_and_its_claim_served() {
    let world = world_with_class();
    in_mid_call(&world, &[]).0.kill();
    world.driver.heal();
    let shrink = |reply: &mut CreateVolumeResponse| reply.volume.as_mut().unwrap().capacity_bytes = 1 << 20;
    world.driver.inject_times(1, Call::Create, Fault::EditReply(shrink));

    world.start(FAST_RETRIES);
    world.bound("data");
    wait("the kept PV to go", || kept_pvs(&world).is_empty());
    assert_eq!((world.driver.disks_made(), world.driver.disk_count()), (2, 1));
}

#[test]
fn a_rejected_volume_of_a_deleted_claim_goes_the_way_of_any_other() {
    let world = world_with_class();
    abandoned_disk(&world);
    let shrink = |reply: &mut CreateVolumeResponse| reply.volume.as_mut().unwrap().capacity_bytes = 1 << 20;
    world.driver.inject(Call::Create, Fault::EditReply(shrink));

    assert_promoted(&world, &world.start(&[]));
}

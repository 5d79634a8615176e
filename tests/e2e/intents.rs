//! The `intents` subcommand.

use testkit::kind::{CLAIM, LEASE, SECRET};
use testkit::{Json, Value, World, holds_for, json, seconds, wait};

use crate::staging::{abandoned_disk, await_metric, class_with_secret, in_mid_call};
use crate::world;

/// The exit code and the reason, and the whole report.
fn intents(world: &World, args: &[&str]) -> ((i32, String), Value) {
    let output = world.run(&[&["intents", "-o", "json"], args].concat());
    let report = output.json();
    ((output.code.unwrap(), report["reason"].text().to_owned()), report)
}

#[track_caller]
fn await_verdict(world: &World, args: &[&str], code: i32, reason: &str) -> Value {
    wait(&format!("intents {args:?} to exit with {code} and say {reason}"), || {
        let (verdict, report) = intents(world, args);
        (verdict == (code, reason.to_owned())).then_some(report)
    })
}

#[track_caller]
fn run_fix(world: &World, report: &Value) {
    let output = world.run(&Vec::from_iter(report["fix"]["command"].text().split(' ').skip(1)));
    assert_eq!(output.code, Some(0), "{output:#?}");
}

fn header(page: &Value) -> Value {
    serde_json::from_str(page.annotation("csi-provisioner/header").unwrap()).unwrap()
}

#[test]
fn an_intent_is_listed_with_its_claim_and_zone_even_without_the_right_to_list() {
    let world = world();
    world.node("1", "a");
    world.class().create();
    let (_, volume) = in_mid_call(&world, &[]);

    let items = await_verdict(&world, &[], 0, "IntentsOpen")["items"].take();
    let [item] = items.items() else { panic!("{items}") };
    assert_eq!(
        [&item["volume"], &item["state"], &item["claimState"]].map(Json::text),
        [&*volume, "open", "live"]
    );
    assert_eq!(item["topology"], json!({&world.zone_key: "a"}));
    await_verdict(&world, &["--driver=another.csi.test"], 2, "NoJournal");

    world.remove(CLAIM, "data");
    world.revoke(LEASE, "list");
    await_verdict(&world, &[], 2, "Forbidden");
    let text = world.run(&["intents", "--driver", &world.driver.name()]).stdout;
    assert!(text.contains(&volume) && text.contains("/data (gone)"), "{text}");
    assert!(world.run_as_admin(&["intents", "-n", &world.name]).stdout.contains(&volume));
}

#[test]
fn an_empty_journal_is_told_from_none_from_one_that_is_off_and_from_a_corrupt_one() {
    let world = world();
    await_verdict(&world, &[], 2, "NoJournal");
    let sidecar = world.start(&[]);
    await_verdict(&world, &[], 0, "NoIntents");

    sidecar.kill();
    world.start(&["--journal=off"]);
    await_verdict(&world, &["--wait-empty"], 2, "JournalOff");
    let damage = json!({"metadata": {"annotations": {"csi-provisioner/header": "?"}}});
    world.patch(LEASE, world.journal_pages()[0].name(), damage);
    await_verdict(&world, &["--wait-empty"], 1, "PageUnusable");
}

#[test]
fn wait_empty_returns_once_the_last_intent_is_settled() {
    let world = world();
    world.class().create();
    in_mid_call(&world, &[]);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| intents(&world, &["--wait-empty"]).0);
        holds_for(seconds(2), "it waits", || !waiting.is_finished());
        world.driver.heal();
        assert_eq!(waiting.join().unwrap(), (0, "NoIntents".to_owned()));
    });
    assert_eq!(world.pvs().len(), 1);
}

#[test]
fn forget_needs_confirming_and_vouches_for_nothing() {
    let world = world();
    world.class().create();
    let volume = abandoned_disk(&world);
    let before = world.journal_pages();

    assert_eq!(intents(&world, &["forget", &volume]).0, (2, "NotConfirmed".to_owned()));
    assert_eq!(intents(&world, &["forget", "pvc-other", "--yes"]).0, (1, "NoSuchIntent".to_owned()));
    assert_eq!(world.journal_pages(), before);

    let (verdict, report) = intents(&world, &["forget", &volume, "--yes"]);
    assert_eq!(verdict, (0, "Forgotten".to_owned()));
    assert!(report["message"].text().contains("leaked"), "{report}");
    let mut expected = header(&before[0]);
    expected["writes"] = json!(expected["writes"].as_u64().unwrap() + 1);
    assert_eq!(header(&world.journal_pages()[0]), expected);
    assert_eq!(intents(&world, &[]).0, (0, "NoIntents".to_owned()));
}

#[test]
fn a_live_leader_lets_go_of_a_forgotten_intent_and_serves_the_claim_afresh() {
    let world = world();
    class_with_secret(&world).create();
    let (sidecar, volume) = in_mid_call(&world, &["--leader-election"]);
    sidecar.kill();
    world.driver.heal();
    world.remove(SECRET, "login");
    let sidecar = world.start(&["--leader-election"]);
    let report = await_verdict(&world, &[], 1, "IntentParked");
    assert!(report["items"][0]["parkedBecause"].text().contains("login"), "{report}");

    run_fix(&world, &report);
    // Its next write meets the change, long before its next routine look would.
    let plain = format!("{}-plain", world.name);
    world.class().named(&plain).create();
    world.claim("other").class(&plain).create();
    world.bound("other");
    await_metric(&sidecar, "csi_provisioner_intents", &[], 0.0);
    world.secret("login", &[("password", "p")]);
    assert_eq!(world.bound("data").name(), volume);
}

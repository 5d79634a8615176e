//! Credentials for the driver.

use testkit::kind::{CLAIM, SECRET};
use testkit::{Call, Code, Draft, Fault, World, json, wait};

use crate::staging::FAST_RETRIES;
use crate::world;

fn class_with_login(world: &World) -> Draft<'_> {
    world
        .class()
        .parameter("csi.storage.k8s.io/provisioner-secret-name", "${pvc.name}-login")
        .parameter("csi.storage.k8s.io/provisioner-secret-namespace", "${pvc.namespace}")
}

#[test]
fn secrets_reach_the_driver_and_not_the_log() {
    let world = world();
    world.secret("data-login", &[("password", "correct-horse")]);
    class_with_login(&world).create();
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
fn a_missing_secret_is_named_with_its_parameter_and_awaited() {
    let world = world();
    class_with_login(&world).create();
    world.start(FAST_RETRIES);
    world.claim("data").create();

    let warning = world.warned("data", "\"data-login\" not found");
    assert!(warning.contains("csi.storage.k8s.io/provisioner-secret-name"), "{warning}");
    assert!(world.driver.creates().is_empty());
    world.secret("data-login", &[("password", "late")]);
    world.bound("data");
}

#[test]
fn an_open_request_outlives_its_secret_and_the_journal_holds_no_value() {
    let world = world();
    world.secret("data-login", &[("password", "correct-horse")]);
    class_with_login(&world).parameter("key", "battery-staple").create();
    world.driver.inject(Call::Create, Fault::MakeThenFail(Code::Unavailable));
    world.start(FAST_RETRIES);
    world.claim("data").create();
    let disk = wait("the disk", || world.driver.disks().pop());

    let pages = json!(world.journal_pages()).to_string();
    assert!(pages.contains(&disk.name), "{pages}");
    assert!(!pages.contains("correct-horse") && !pages.contains("battery-staple"), "{pages}");
    world.remove(SECRET, "data-login");
    let before = world.driver.calls(Call::Create);
    wait("further tries", || world.driver.calls(Call::Create) > before + 1);
    world.driver.heal();
    world.bound("data");
    assert!(world.driver.creates().iter().all(|request| request.secrets["password"] == "correct-horse"));
}

#[test]
fn the_nodes_secret_is_only_referred_to() {
    let world = world();
    let class = world.class().parameter("csi.storage.k8s.io/node-stage-secret-name", "${pv.name}-key");
    class.parameter("csi.storage.k8s.io/node-stage-secret-namespace", "keys").create();
    world.start(&[]);
    world.claim("data").create();

    let (pv, request) = (world.bound("data"), &world.driver.creates()[0]);
    let expected = json!({"name": format!("{}-key", request.name), "namespace": "keys"});
    assert_eq!(pv["spec"]["csi"]["nodeStageSecretRef"], expected);
    assert!(request.secrets.is_empty() && request.parameters.is_empty());
}

//! Situations from which many tests start.

use testkit::kind::{CLAIM, DEPLOYMENT};
use testkit::{Call, Fault, Json, Sidecar, Value, World, json, wait};

pub const FAST_RETRIES: &[&str] = &["--retry-interval-start=100ms", "--retry-interval-max=500ms"];
/// The call stays open for as long as any test waits.
pub const NO_TIMEOUT: &str = "--timeout=5m";
pub const VOLUME_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

/// Makes the claim, and returns its PV's name once it is bound.
#[track_caller]
pub fn bound_volume(world: &World, claim: &str) -> String {
    world.claim(claim).create();
    world.bound(claim).name().to_owned()
}

/// Starts a sidecar and the claim `data`. Returns the volume's name once the driver has made it and not answered.
#[track_caller]
pub fn in_mid_call(world: &World, flags: &[&str]) -> (Sidecar, String) {
    world.driver.inject(Call::Create, Fault::MakeThenHang);
    let sidecar = world.sidecar().arg(NO_TIMEOUT).args(flags).start();
    world.claim("data").create();
    (sidecar, wait("the disk", || world.driver.disks().pop()).name)
}

/// Leaves a disk that only the journal knows of, and no sidecar. Returns the volume's name.
#[track_caller]
pub fn abandoned_disk(world: &World) -> String {
    let (sidecar, volume) = in_mid_call(world, &[]);
    sidecar.kill();
    world.remove(CLAIM, "data");
    world.driver.heal();
    volume
}

#[track_caller]
pub fn await_metric(sidecar: &Sidecar, name: &str, labels: &[(&str, &str)], value: f64) {
    wait(&format!("{name}{labels:?} to be {value}"), || sidecar.metric(name, labels) == Some(value));
}

pub fn reclaim_policy(pv: &Value) -> &str {
    pv["spec"]["persistentVolumeReclaimPolicy"].text()
}

/// A driver's controller pod, as manifests have it, under the sidecar's account. Nothing runs it.
pub fn sidecar_pod(flags: &[&str]) -> Value {
    let node = json!({"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
    let env = json!([{"name": "ADDRESS", "value": "/csi/csi.sock"}, node]);
    let args = [&["--csi-address=$(ADDRESS)"], flags].concat();
    let sidecar =
        json!({"name": "csi-provisioner", "image": "csi-provisioner:v6.3.0", "args": args, "env": env});
    json!({"serviceAccountName": "provisioner", "containers": [{"name": "driver", "image": "driver"}, sidecar]})
}

pub fn sidecar_deployment(world: &World, name: &str, flags: &[&str]) {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": sidecar_pod(flags)});
    world.create(
        DEPLOYMENT,
        name,
        json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}),
    );
}
